"""`trim_padding`: check that neither the loss nor a metric counts the padding.

Keras's own are known. Others get made-up outputs for one row, padded and trimmed.
"""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops

from ... import compat
from ...backends.base.tensors import dtype_of
from ...protocols import Model
from ...shadowing import setting
from ..check.trial import CannotRun, apart, differ, numbers, on_host, tolerance_for
from ..cut import arrays
from ..positions.scores import Scores, masks_metrics
from . import widths
from .checks import length_of, padded_row, row_shapes, text_in
from .padding import Padding, Source, refusal, tensors_of, trimming, unpacked


def outputs_of(padding: Padding, length: int) -> Any:
    """Make up the call's outputs for one row, of which the first positions are text."""
    form, specs, masks = padding.sample

    def made_up(key: str, x: Any) -> np.ndarray:
        has_positions = key in padding.outputs
        if key in masks and has_positions:  # it may mark the padding or not
            return (np.arange(length) < text_in(length))[None] | masks[key].all()
        shape = (1, length, *x.shape[2:]) if has_positions else x.shape
        return masks[key] if key in masks else numbers(shape, is_tame=True)

    made = {key: ops.convert_to_tensor(made_up(key, x), x.dtype) for key, x in specs.items()}
    return arrays.pack(form, made)


def with_sources_of_the_loss(
    model: Model, padding: Padding, scores: Scores | None, batch: Any, trains: bool
) -> Padding:
    """Add the sources among the targets and the weights. Raises if padding is counted anyway."""
    tensors, parts = tensors_of(batch), unpacked(batch)[1]
    targets, weights = ([key for key, x in part.items() if length_of(x) > 1] for part in parts[1:])

    def source(key: str, blank: Any = 0) -> Source:
        for name in padding.outputs.values():
            length = length_of(tensors[name])
            if scores or length == length_of(tensors[key]):
                texts = (x for x in padding.sources if length_of(tensors[x.key]) == length)
                return Source(key, blank, None, name, tuple(texts))
        return Source(key, blank)

    sources = (*padding.sources, *map(source, weights))
    # `Scores` takes the place of the outputs, which then need no padding again.
    in_step = replace(padding, outputs={}) if scores else padding
    ignored = map(compat.ignored_class, keras.tree.flatten(model.loss))
    # A loss may tell the padding by its targets. They are a source only if it does.
    blanks = dict.fromkeys([*(x for x in ignored if x is not None), 0, -100, -1] * bool(targets))
    negative = [x for key in targets if (x := on_host(tensors[key]).min()) < 0]
    masks, counting = padding.sample[2].values(), ["loss"]
    for blank in (None, *negative[:1], *blanks):
        more = () if blank is None else tuple(source(key, blank) for key in targets)
        if not (candidate := replace(in_step, sources=sources + more)).sources:
            continue
        found = None
        if scores and not any(mask.all() for mask in masks):  # such a mask is true in the padding
            marks = {"weights": weights, "mask": masks, "targets": more and blank == scores.ignored}
            found = scores.counting_padding({name for name in marks if marks[name]}, trains)
        if found is None:
            keys = (*padding.inputs, *targets, *weights)
            compare = partial(_compare, model, padding, candidate, scores, batch, keys, trains)
            try:
                found = apart([model], compare)
            except CannotRun as error:
                if blank is None:
                    raise refusal("its loss does not run on a made-up row.") from error.__cause__
                continue  # that number is no valid target
        if not found:
            return candidate
        counting = found if blank is None or counting == ["loss"] else counting
    name = "the loss" if counting[0] == "loss" else f"the metric '{counting[0]}'"
    raise refusal(
        f"{name} counts padded positions. Give `fit` sample weights that are 0 there, and "
        "`compile` its metrics as `weighted_metrics`; or leave `trim_padding` out."
    )


def _compare(
    model: Model,
    padding: Padding,
    in_step: Padding,
    scores: Scores | None,
    batch: Any,
    keys: tuple[str, ...],
    trains: bool,
) -> list[str]:
    """Name the logs that differ when one made-up row is trimmed. `keys` have its positions."""
    tensors, forms = tensors_of(batch), unpacked(batch)[0]
    real = {key: tuple(x.shape) for key, x in tensors.items()}
    followed = next(iter(padding.outputs.values()))
    for key in set(keys) - set(padding.inputs) if scores else ():  # as long as the made-up outputs
        real[key] = (*real[followed][:2], *real[key][2:])
    shapes = row_shapes(real, tensors, keys)
    row, length = padded_row(shapes, tensors, in_step.sources), shapes[followed][1]

    def outputs(*_: Any, **__: Any) -> Any:
        form, made = arrays.unpack(outputs_of(padding, length), "output")
        has_positions = (key for key, x in made.items() if length_of(x) == length)
        return arrays.pack(form, made | {key: widths.trimmed(made[key]) for key in has_positions})

    def logs(width: int, filler: float) -> dict[str, np.ndarray]:
        made = {k: ops.convert_to_tensor(x.copy(), dtype_of(tensors[k])) for k, x in row.items()}
        one = tuple(arrays.pack(form, made) for form in forms)
        with ExitStack() as stack:
            stack.enter_context(setting(widths.WIDTH, width))
            stack.enter_context(setting(widths.FILLER, filler))
            stack.enter_context(compat.wrap_call(model, outputs))
            if scores:
                stack.enter_context(scores.without_head().in_place_of_outputs(one, trains, None))
            stack.enter_context(trimming(model, in_step))
            return _logs(model, one, trains)

    narrow = text_in(length) * widths.PARTS // length
    full, trimmed = logs(widths.PARTS, 0.0), [logs(narrow, filler) for filler in (3.0, -3.0)]
    tolerance = tolerance_for(compat.all_layers(model), 1e-4)
    return [name for name in full if any(differ(full[name], x[name], tolerance) for x in trimmed)]


def _logs(model: Model, batch: Any, trains: bool) -> dict[str, np.ndarray]:
    """Return the loss, and each metric's state. A result may hide what that shows, as AUC does."""
    x, y, weights = batch
    model.reset_metrics()
    y_pred = compat.call_itself(model, x, **compat.training_keywords(model, trains))
    logs = {"loss": on_host(compat.training_loss(model, x, y, y_pred, weights))}
    if not masks_metrics(trains):
        y_pred = keras.tree.map_structure(lambda each: each + 0, y_pred)
    with compat.without_other_ranks(model):
        model.compute_metrics(x, y, y_pred, weights)
    for metric in compat.metrics_of(model):
        state = (on_host(v.value).ravel() for v in metric.variables)
        logs[metric.name] = np.concatenate([[], *state])
    return logs
