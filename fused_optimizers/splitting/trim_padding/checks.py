"""`trim_padding`: find what marks a call's padding, and check that the padding has no effect.

It makes up a row that is mostly padding, on which `runs` compares the call padded and trimmed.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import keras
import numpy as np

from ... import compat
from ...backends.base.tensors import Tensors, has_rows, is_float
from ..check import table
from ..check.calls import shapes_of
from ..check.trial import (
    CannotRun,
    Context,
    Trial,
    numbers,
    on_host,
    spec_of,
    without_listed_parts,
)
from ..check.verdict import label
from ..cut import arrays
from ..cut.forward import Forward
from . import widths
from .padding import Padding, Source, refusal, unpacked
from .runs import Refused, compare_runs

_NAMES = ("padding_mask", "attention_mask")
# The lengths that the check's row is given, if the model takes them.
_LENGTHS = range(37, 999, 4)


def length_of(x: Any) -> int:
    return x.shape[1] if len(x.shape) > 1 else 0


def text_in(length: int) -> int:
    """Return how many positions of the check's row are text: as few as a step may leave."""
    return min(widths.MULTIPLE, -(-length // 4))


# What marks the padding


def _sources_of(trial: Trial) -> list[Source]:
    """Find the inputs that are named or attached as masks, or that a layer makes a mask of."""
    forward, row = trial.forward, trial.one_row(trial.inputs(), 0)
    slots = [x for x in keras.tree.flatten_with_path(forward.form) if isinstance(x[1], arrays.Slot)]
    found = [Source(slot.keys[1]) for _, slot in slots if slot.has_mask]
    for place, (path, slot) in enumerate(slots):
        if any(name in str((path, forward.names[place : place + 1])) for name in _NAMES):
            found.append(Source(slot.key))
    for seed, key in enumerate(trial.cut):  # so that no two inputs are equal
        if length_of(row[key]) > 1 and row[key].dtype.kind == "i":
            row[key] = row[key] * (numbers(row[key].shape, seed) > -0.5)

    def call(part: Any, stock: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
        makes_masks = isinstance(part, keras.layers.Embedding | keras.layers.Masking)
        is_layer = isinstance(part, keras.Layer) and not table.is_container(part)
        given = arguments[0] if arguments and arrays.is_array(arguments[0]) else np.zeros(0)
        for key in trial.cut if makes_masks or (is_layer and not compat.is_of_keras(part)) else ():
            x = row[key]
            if x.shape == tuple(given.shape) and np.allclose(x, on_host(given), 1e-2, 0):
                mask = part.compute_mask(given, None)
                if mask is not None and tuple(mask.shape) == x.shape[:2]:
                    found.append(Source(key, getattr(part, "mask_value", 0), part))
        return without_listed_parts(part, stock, arguments, keywords)

    trial.hook = call
    trial.run(row)
    return [x for x in dict.fromkeys(found) if x.key in trial.cut and length_of(row[x.key]) > 1]


def padded_row(
    shapes: Mapping[str, tuple[int, ...]], specs: Tensors, sources: Sequence[Source]
) -> dict[str, np.ndarray]:
    """Make up one row. The sources have text in their first positions, and then padding."""
    row = {
        key: numbers(shape, seed, True) if is_float(specs[key]) else np.ones(shape, "int32")
        for seed, (key, shape) in enumerate(shapes.items())
    }
    for source in sources:
        row[source.key][:, text_in(length_of(row[source.key])) :] = source.blank
        if source.layer and is_float(specs[source.key]) and row[source.key].ndim == 2:
            row[source.key][:, : text_in(length_of(row[source.key]))] = 1  # tokens as floats
    return row


def row_shapes(
    real: Mapping[str, tuple[int, ...]], cut: Collection[str], shortened: Sequence[str]
) -> dict[str, tuple[int, ...]]:
    """Return the shapes of one row. Each length of text among `shortened` gets a short one."""
    lengths = dict(zip(sorted({real[key][1] for key in shortened}), _LENGTHS, strict=False))
    shapes = {key: (1, *x[1:]) if x and key in cut else x for key, x in real.items()}
    return shapes | {key: (1, lengths[real[key][1]], *real[key][2:]) for key in shortened}


def _first_that_runs(trial: Trial, function: Callable[[], Any]) -> Any:
    attempts = [x for x in trial.attempts() if not (x.is_short or (x.is_real and x.on_host))]
    try:
        return trial.first_that_runs(function, attempts[0]._replace(is_short=True), *attempts)
    except Refused as refused:
        raise refusal(*refused.args) from refused.__cause__
    except CannotRun as error:
        raise refusal(f"{label(error.culprit)} does not run on a made-up row.") from error.__cause__


# The check of a call


def of_call(trial: Trial, usual_rows: int, fallback: int = 0) -> Padding | None:
    """Find how to trim a call. Raises if it reads its padding.

    Without a source among its inputs, those of the length `fallback` are trimmed.
    """
    forward, real = trial.forward, {k: trial.shape_of(k, False) for k in trial.forward.inputs}
    sources = _first_that_runs(trial, partial(_sources_of, trial))
    lengths = {real[source.key][1] for source in sources} or {fallback} - {0}
    if not (keys := tuple(key for key in trial.cut if real[key][1:2] and real[key][1] in lengths)):
        return None

    def compare() -> Padding:
        shapes = row_shapes(real, trial.cut, keys * trial.attempt.is_short)
        row = padded_row(shapes, forward.inputs, sources)
        texts = {key: text_in(shapes[key][1]) for key in keys}
        short = row | {key: row[key][:, : texts[key]] for key in keys}
        left_out = {shapes[key][1] - texts[key]: key for key in keys}
        real_lengths = {number: real[key][1] for number, key in left_out.items()}
        full, part = compare_runs(trial, row, short, real_lengths)
        lacking = {
            key: length_of(x) - length_of(part.tensors[key]) for key, x in full.tensors.items()
        }
        are_alike = all(x.shape[2:] == part.tensors[k].shape[2:] for k, x in full.tensors.items())
        if not (are_alike and left_out.keys() | {0} >= set(lacking.values())):
            raise Refused(
                f"the outputs of {label(forward.callee)} do not follow its inputs' length."
            )
        outputs = {key: left_out[number] for key, number in lacking.items() if number}
        sample = forward.output_form[0], {k: spec_of(x) for k, x in full.tensors.items()}
        masks = {key: on_host(x) for key, x in full.tensors.items() if key.endswith("mask")}
        for key in masks.keys() & outputs.keys():  # it marks the padding only if all that is false
            masks[key] = masks[key] | masks[key][:, length_of(part.tensors[key]) :].any()
        marks = tuple(source._replace(is_pooled=not outputs) for source in sources)
        return Padding(marks, keys, outputs, (usual_rows, max(lengths)), (*sample, masks))

    return _first_that_runs(trial, compare)


def keeps_positions(trial: Trial) -> bool:
    """Tell whether the call gives vectors for as many positions as it takes."""
    lengths = {length_of(trial.forward.inputs[key]) or trial.context.length for key in trial.cut}
    with suppress(CannotRun):
        outputs = shapes_of(trial, is_short=False)[1].values()
        return any(len(x.shape) > 2 and x.shape[1] in lengths for x in outputs)
    return False


def of_model(forward: Forward, batch: Any, context: Context) -> Padding | None:
    """Find how to trim the model's call. A causal one may have no source but its targets."""
    inputs, targets, weights = ([*map(length_of, x.values()), 0] for x in unpacked(batch)[1])
    length = max(targets + weights)
    if length not in inputs and max(weights) > 1:  # the model slices its outputs
        length = max(inputs)
    rows = [key for key, x in forward.inputs.items() if has_rows(x)]
    return of_call(Trial(forward, rows, context), forward.inputs[rows[0]].shape[0], length)
