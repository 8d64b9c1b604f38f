"""`trim_padding`: find what marks a call's padding, and check that the padding has no effect.

A made-up row that is mostly padding must give the same results padded and trimmed. Its padding gets
huge values wherever a layer gives it any, so that no maximum or softmax overlooks it by luck.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops

from ... import compat
from ...backends import autodiff
from ...backends.base.tensors import Tensors, dtype_of, has_rows, is_float
from ...model import noise
from ..check import table
from ..check.calls import shapes_of
from ..check.trial import (
    CannotRun,
    Context,
    Trial,
    differ,
    is_dense,
    numbers,
    on_host,
    output_specs,
    spec_of,
    standing_in,
    tolerance_for,
    without_listed_parts,
)
from ..check.verdict import label
from ..cut import arrays
from ..cut.forward import Forward
from . import widths
from .padding import Padding, Source, refusal, unpacked

_NAMES = ("padding_mask", "attention_mask")
# The width of the row that is checked, and the lengths that it is given if the model takes them.
SHORT, _LENGTHS = widths.PARTS // 4, range(37, 999, 4)
# The factor for the padding's values. A mask of -10,000 still hides their products.
_HUGE = 30.0


class _Refused(BaseException):
    """Ends a trial. Keras's layers would reword an `Exception`, and the trial would go on."""


def length_of(x: Any) -> int:
    return x.shape[1] if len(x.shape) > 1 else 0


def text_in(length: int) -> int:
    return -(-SHORT * length // widths.PARTS)


def _corner(shape: Sequence[int]) -> tuple[slice, ...]:
    return tuple(map(slice, shape))


def _is_changed(padded: np.ndarray, trimmed: np.ndarray, tolerance: float) -> bool:
    """Tell whether they differ where both have positions."""
    return padded.ndim != trimmed.ndim or differ(padded[_corner(trimmed.shape)], trimmed, tolerance)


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
    except _Refused as refused:
        raise refusal(*refused.args) from refused.__cause__
    except CannotRun as error:
        raise refusal(f"{label(error.culprit)} does not run on a made-up row.") from error.__cause__


# The check of a call


class _Runs:
    """Runs a row trimmed and then padded, and compares the two at each layer."""

    def __init__(self, trial: Trial) -> None:
        self._trial, self._tolerance = trial, tolerance_for(trial.parts, 1e-4)
        self._first_changed: Any = None
        # By call: the trimmed run's inputs, and its outputs.
        self._trimmed: dict[Any, tuple[dict[str, np.ndarray], dict[str, np.ndarray]]] = {}

    def run(self, row: Mapping[str, Any], is_padded: bool) -> Any:
        self._calls, self._trial.hook = Counter[int](), partial(self._call, is_padded)
        with noise.in_inference(self._noisy()):
            return self._trial.run(row)

    def _noisy(self) -> list[Any]:
        callees = (x for x in self._trial.forward.callees if isinstance(x, keras.Layer))
        return list({id(x): x for callee in callees for x in noise.layers_of(callee)}.values())

    def _reads_it(self, part: Any) -> _Refused:
        return _Refused(
            f"{label(part)} reads the padding. Give it a mask, as `mask_zero=True` or a `Masking` "
            "layer does, or leave `trim_padding` out."
        )

    def _call(self, is_padded: bool, part: Any, call: Any, arguments: Any, keywords: Any) -> Any:
        self._calls[id(part)] += 1
        number, given = (id(part), self._calls[id(part)]), _values((arguments, keywords))
        specs, hidden = self._known(part, arguments, keywords, given)
        if not is_padded:
            outputs = standing_in(specs, _text) if specs else call(*arguments, **keywords)
            self._trimmed[number] = given, _values(outputs)
            return outputs
        inputs, made = self._trimmed.get(number, ({}, {}))
        if specs and made:
            self.require_same(given, inputs, [self._trial.forward.callee, *self._trial.stack][-2])
            self._require_hidden(part, hidden, given, inputs)
            return self._with_huge_padding(standing_in(specs, _text), made, is_made_up=True)
        outputs = call(*arguments, **keywords)
        # Later code may undo a change, as a softmax does ALiBi's shift by the row's length.
        if self._first_changed is None and self._differ(_values(outputs), made):
            self._first_changed = part
        is_own = isinstance(part, keras.Layer) and compat.own_weights(part) != ([], [])
        return self._with_huge_padding(outputs, made) if is_own else outputs

    def _known(self, part: Any, arguments: Any, keywords: Any, given: Any) -> tuple[Any, Any]:
        """For a layer that need not run, return its outputs' specs and what hides the padding."""
        if not (isinstance(part, keras.Layer) and table.is_listed(part) and given):
            return None, None
        named = table.arguments_of(part, arguments, keywords)
        described = table.CallShapes(named, [x.shape for x in given.values()])
        axes, hidden = table.mixed_axes(part, described), table.hides_padding(part, named)
        is_by_position = axes is not None and axes <= {described.rank - 1} and part.weights
        is_known = hidden is not None or (
            is_by_position and not table.takes_statistics(part, described)
        )
        specs = output_specs(part, arguments, keywords) if is_known else None
        return specs, axes if hidden is None else hidden

    def _differ(self, padded: Any, trimmed: Any) -> bool:
        keys = padded.keys() & trimmed.keys()
        return any(_is_changed(padded[key], trimmed[key], self._tolerance) for key in keys)

    def require_same(self, padded: Any, trimmed: Any, maker: Any) -> None:
        if self._differ(padded, trimmed):
            raise self._reads_it(maker if self._first_changed is None else self._first_changed)

    def _require_hidden(self, part: Any, hidden: Any, padded: Any, trimmed: Any) -> None:
        first = next(iter(padded))
        if isinstance(hidden, frozenset):  # the axes along which its values meet
            is_hidden = all(padded[first].shape[i] == trimmed[first].shape[i] for i in hidden)
        elif not (is_hidden := hidden is True):
            mask = on_host(hidden)
            same = (key for key, x in padded.items() if np.array_equal(x, mask) and key in trimmed)
            is_hidden = any(mask.sum() == trimmed[key].sum() for key in same)
        if not is_hidden:
            raise self._reads_it(part)

    def _with_huge_padding(self, outputs: Any, trimmed: Any, is_made_up: bool = False) -> Any:
        """Enlarge the padding's values. Zeros and additive masks keep their meaning."""
        form, made = arrays.unpack(outputs, "")
        for key, x in _values(outputs).items():
            text = trimmed.get(key)
            if text is not None and is_float(made[key]) and (is_made_up or x.ndim > 2):
                huge = (numbers(x.shape, 1) if is_made_up else x) * _HUGE
                corner = _corner(text.shape)
                huge[corner] = text if is_made_up else x[corner]
                made[key] = ops.convert_to_tensor(huge, dtype_of(made[key]))
        return arrays.pack(form, made)


def _text(spec: Any) -> np.ndarray:
    return numbers(spec.shape, is_tame=True)


def _values(structure: Any) -> dict[str, np.ndarray]:
    found = arrays.unpack(structure, "")[1].items()
    return {k: on_host(x) for k, x in found if is_dense(x) and autodiff.has_value(x)}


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
        row, runs = padded_row(shapes, forward.inputs, sources), _Runs(trial)
        short = row | {key: row[key][:, : text_in(shapes[key][1])] for key in keys}
        try:
            part = runs.run(short, is_padded=False)
        except Exception as error:
            if trial.attempt.is_short:
                raise
            raise _Refused(f"{label(trial.running)} needs rows of the full length.") from error
        full, tolerance = runs.run(row, is_padded=True), tolerance_for(trial.parts, 1e-4)
        runs.require_same(_values(full.tensors), _values(part.tensors), forward.callee)
        for (key, x), owner in zip(full.losses.items(), forward.owners, strict=True):
            if differ(on_host(x), on_host(part.losses[key]), tolerance):
                raise _Refused(f"{label(owner)} adds a loss that counts the padding.")
        left_out = {shapes[key][1] - length_of(short[key]): key for key in keys}
        lacking = {
            key: length_of(x) - length_of(part.tensors[key]) for key, x in full.tensors.items()
        }
        are_alike = all(x.shape[2:] == part.tensors[k].shape[2:] for k, x in full.tensors.items())
        if not (are_alike and left_out.keys() | {0} >= set(lacking.values())):
            raise _Refused(
                f"the outputs of {label(forward.callee)} do not follow its inputs' length."
            )
        outputs = {key: left_out[number] for key, number in lacking.items() if number}
        sample = forward.output_form[0], {k: spec_of(x) for k, x in full.tensors.items()}
        masks = {key: on_host(x) for key, x in full.tensors.items() if key.endswith("mask")}
        return Padding(tuple(sources), keys, outputs, (usual_rows, max(lengths)), (*sample, masks))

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
    others = [x for part in unpacked(batch)[1][1:] for x in part.values()]
    rows = [key for key, x in forward.inputs.items() if has_rows(x)]
    usual_rows = forward.inputs[rows[0]].shape[0]
    return of_call(
        Trial(forward, rows, context), usual_rows, max(map(length_of, others), default=0)
    )
