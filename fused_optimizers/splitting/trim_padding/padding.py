"""`trim_padding`: find what marks a call's padding, and check that the padding has no effect.

The check makes a row that is mostly padding out of a real one, so it does not depend on the first
batch having any. That row must give the same results padded and trimmed.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from ... import compat
from ...backends import Loop, Runner, autodiff, backend, devices
from ...backends.base.loop import Schedule, Tensors, dtype_of, has_rows, is_float
from ...model import noise, rollback
from ...protocols import Model, Tensor
from ...shadowing import setting, wrapped
from ..check.row_check import TOLERANCES, keeping_no_activations, on_host, weights_without_zeros
from ..check.verdict import label
from ..cut import arrays
from ..cut.forward import Forward
from . import widths

_NAMES = ("padding_mask", "attention_mask")
# The width of the row that is checked, and how far float32 may round its results apart.
_SHORT, _TOLERANCE = widths.PARTS // 4, 1e-4
UNMARKED = (
    "nothing marks the padding of a call that can be trimmed. Use `mask_zero=True`, a `Masking` "
    "layer, an input named `padding_mask`, or sample weights for each position."
)


def refusal(reason: str) -> ValueError:
    return ValueError(f"`trim_padding=True` cannot give this model's result: {reason}")


class Source(NamedTuple):
    """Names an array that tells padding from text."""

    key: str
    # The value that it has in the padding.
    blank: Any = 0
    # The layer that makes a mask of it, if any does.
    layer: Any = None

    def mask(self, tensors: Tensors) -> Tensor:
        x = tensors[self.key]
        mask = (
            self.layer.compute_mask(x, None) if self.layer else ops.cast(x, "float32") != self.blank
        )
        return ops.any(mask, list(range(2, len(mask.shape)))) if len(mask.shape) > 2 else mask


@dataclass(frozen=True)
class Padding:
    """Says how one call is trimmed. Keys are those of `arrays.unpack`."""

    sources: tuple[Source, ...]
    # The inputs that are trimmed; and for each output with positions, the input that it follows.
    inputs: tuple[str, ...]
    outputs: dict[str, str]
    # The rows and the length of the batch that was checked.
    usual: tuple[int, int]
    # What the call gave for the trimmed row of the check, at four of its positions.
    sample: Any = None

    def lengths(self, tensors: Tensors) -> Tensor:
        """Return each row's last position that any source marks, in parts of the padded length."""
        longest: Any = 1
        for mask in (source.mask(tensors) for source in self.sources):
            length = ops.shape(mask)[1]
            ends = ops.cast(mask, "int32") * ops.arange(1, length + 1, dtype="int32")
            longest = ops.maximum(widths.of_rows(ops.max(ends, 1), length), longest)
        return longest

    def schedule(self, size: int, tensors_of: Callable[[Any], Tensors] = dict) -> Schedule:
        growth = 1 if self.outputs else widths.PARTS  # outputs that are padded again take room
        return lambda x: widths.schedule(self.lengths(tensors_of(x)), size, growth, *self.usual)

    @backend.untraced
    def call(self, stock: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """Make the call at the running micro-batch's width, and pad its `outputs` again."""
        if widths.WIDTH.get() == widths.PARTS or compat.is_symbolic():
            return stock(*arguments, **keywords)
        form, given = arrays.unpack((arguments, keywords), "input")
        short = {key: widths.trimmed(given[key]) for key in self.inputs if key in given}
        arguments, keywords = arrays.pack(form, given | short)
        form, made = arrays.unpack(stock(*arguments, **keywords), "output")
        for slot in arrays.slots_in(form):
            if source := self.outputs.get(slot.key):
                left_out = ops.shape(given[source])[1] - ops.shape(short[source])[1]
                for key in slot.keys:  # with its mask and its logits
                    made[key] = widths.padded(made[key], ops.shape(made[key])[1] + left_out)
        return arrays.pack(form, made)


@contextmanager
def trimming(model: Model, padding: Padding) -> Iterator[None]:
    """Trim the call that Keras's step makes of the model, but no call that a loss makes."""

    @backend.untraced
    def compute_loss(stock: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        with setting(widths.WIDTH, widths.PARTS):
            return stock(*arguments, **keywords)

    with compat.wrap_call(model, padding.call), wrapped(model, "compute_loss", compute_loss):
        yield


def _unpacked(batch: Any) -> tuple[list[Any], list[Tensors]]:
    """Unpack x, y and the sample weights. Those of x get their keys in the model's call."""
    parts = keras.utils.unpack_x_y_sample_weight(batch)
    pairs = list(map(arrays.unpack, parts, ("input", "target", "weight")))
    return [form for form, _ in pairs], [tensors for _, tensors in pairs]


def tensors_of(batch: Any) -> Tensors:
    return {key: x for part in _unpacked(batch)[1] for key, x in part.items()}


# The check of a call


@contextmanager
def _without_noise(forward: Forward) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(devices.full_precision())
        stack.enter_context(forward.replaying())
        stack.enter_context(rollback.keeping_attributes(forward.layers))
        stack.enter_context(noise.in_inference(noise.layers_of(forward.callee)))
        stack.enter_context(keeping_no_activations(forward.layers))
        yield


def _length(x: Any) -> int:
    return x.shape[1] if len(x.shape) > 1 else 0


def _sources_of(forward: Forward, tensors: Tensors) -> list[Source]:
    """Find the inputs that are named or attached as masks, or that a layer makes a mask of."""
    slots = [x for x in keras.tree.flatten_with_path(forward.form) if isinstance(x[1], arrays.Slot)]
    names = [x.name for x in getattr(compat.graph_of(forward.callee), "inputs", ())]
    found = [Source(slot.keys[1]) for _, slot in slots if slot.has_mask]
    for place, (path, slot) in enumerate(slots):
        if any(name in str((path, names[place : place + 1])) for name in _NAMES):
            found.append(Source(slot.key))

    def call(layer: Any, stock: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        given = arguments[0] if arguments and arrays.is_array(arguments[0]) else np.zeros(0)
        for key, x in tensors.items():
            is_same = tuple(x.shape) == tuple(given.shape) and autodiff.has_value(given)
            if is_same and np.allclose(on_host(x), on_host(given), 1e-2, 0):
                mask = layer.compute_mask(given, None)
                if mask is not None and tuple(mask.shape) == tuple(x.shape)[:2]:
                    found.append(Source(key, getattr(layer, "mask_value", 0), layer))
        return stock(*arguments, **keywords)

    with ExitStack() as stack:
        for layer in forward.layers[1:] or forward.layers:
            makes_masks = isinstance(layer, keras.layers.Embedding | keras.layers.Masking)
            if makes_masks or not compat.is_of_keras(layer):
                stack.enter_context(compat.wrap_call(layer, partial(call, layer)))
        forward.run(tensors)
    return [source for source in found if _length(tensors[source.key]) > 1]


def _short_row(tensors: Tensors, sources: Sequence[Source], keys: Sequence[str]) -> Tensors:
    """Rebuild the row with text in its first positions, and padding in all others."""
    row = {key: on_host(x).copy() for key, x in tensors.items()}
    lengths = {key: -(-_SHORT * _length(row[key]) // widths.PARTS) for key in keys}
    for key in keys:
        own = [
            on_host(x.mask(tensors))[0] for x in sources if _length(row[x.key]) == _length(row[key])
        ]
        text = np.flatnonzero(np.any(own, 0)) if np.any(own) else np.arange(_length(row[key]))
        row[key] = row[key][:, np.resize(text, _length(row[key]))]
    for key in row.keys() - {source.key for source in sources}:
        if row[key].dtype.kind in "iu":  # it may name positions, as a masked language model's does
            row[key] %= min(lengths.values())
    for source in sources:
        row[source.key][:, lengths[source.key] :] = source.blank
    return {key: ops.convert_to_tensor(x, dtype_of(tensors[key])) for key, x in row.items()}


def _differ(padded: Any, trimmed: Any, tolerance: float) -> bool:
    """Tell whether they differ where both have positions."""
    a, b = (on_host(x).astype("float64") for x in (padded, trimmed))
    if a.ndim != b.ndim:
        return True
    a = a[tuple(map(slice, b.shape))]
    scale = np.nanmax(np.abs(a), initial=1e-30, where=np.isfinite(a))
    return a.shape != b.shape or not np.allclose(a, b, 0, tolerance * scale, equal_nan=True)


def _tolerance(forward: Forward) -> float:
    return max(TOLERANCES.get(x.compute_dtype, _TOLERANCE) for x in forward.layers)


def of_call(
    forward: Forward, rows: Tensors, others: Tensors, usual_rows: int, fallback: int = 0
) -> Padding | None:
    """Find how to trim a call, given some of its rows. Raises if it reads its padding.

    Without a source among its inputs, those of the length `fallback` are trimmed.
    """
    row = Loop(rows, 1).pick([0])
    with _without_noise(forward):
        sources = [x for x in _sources_of(forward, others | row) if x.key in row]
        lengths = {_length(row[source.key]) for source in sources} or {fallback} - {0}
        if not (keys := tuple(key for key, x in row.items() if _length(x) in lengths)):
            return None
        padding = Padding(tuple(sources), keys, {}, (usual_rows, max(lengths)))
        longest = int(ops.argmax(padding.lengths(rows))) if sources else 0
        row = _short_row(Loop(rows, 1).pick([longest]), sources, keys)
        with setting(widths.WIDTH, _SHORT):
            short = row | {key: widths.trimmed(row[key]) for key in keys}
        outputs, made = _compare(forward, weights_without_zeros(forward, True) | others, row, short)
    left_out = {_length(row[key]) - _length(short[key]): key for key in keys}
    if not left_out.keys() >= set(outputs.values()):
        raise refusal(f"the outputs of {label(forward.callee)} do not follow its inputs' length.")
    few = {
        k: ops.take(x, np.arange(4) % _length(x), 1) if _length(x) else x for k, x in made.items()
    }
    sample = arrays.pack(forward.output_form, few)[0]
    return replace(padding, outputs={key: left_out[n] for key, n in outputs.items()}, sample=sample)


def of_model(forward: Forward, batch: Any) -> Padding | None:
    """Find how to trim the model's call. A causal one may have no source but its targets."""
    tensors = tensors_of(batch)
    rows = {key: x for key, x in _unpacked(batch)[1][0].items() if has_rows(x)}
    others = {key: x for key, x in forward.inputs.items() if key not in rows}
    # The call may get its inputs in another dtype, or with masks that Keras has added.
    rows = {key: ops.cast(x, dtype_of(forward.inputs[key])) for key, x in rows.items()}
    fallback = max((_length(x) for key, x in tensors.items() if key not in rows), default=0)
    return of_call(forward, rows, others, Loop.rows_in(rows), fallback)


def _compare(
    forward: Forward, values: Tensors, row: Tensors, short: Tensors
) -> tuple[dict[str, int], Tensors]:
    """Run the row padded and trimmed, and raise on a change. Also says what its outputs lack."""
    # The layers that are running; and a few numbers of each call's output, to name the culprit.
    running, seen, tolerance = list[Any](), list[tuple[Any, Any]](), _tolerance(forward)

    def call(layer: Any, stock: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if any(compat.is_of_keras(x) and not isinstance(x, keras.Model) for x in running):
            return stock(*arguments, **keywords)
        running.append(layer)
        outputs = stock(*arguments, **keywords)
        for x in filter(autodiff.has_value, list(arrays.unpack(outputs, "")[1].values())[:1]):
            seen.append((layer, on_host(x[..., :8] if len(x.shape) > 2 else x).copy()))
        running.pop()
        return outputs

    with ExitStack() as stack:
        for layer in forward.layers:
            stack.enter_context(compat.wrap_call(layer, partial(call, layer)))
        full, before = forward.run(values | row), seen[:]
        try:
            part = forward.run(values | short)
        except Exception as error:
            raise refusal(
                f"{label([forward.callee, *running][-1])} needs rows of the full length."
            ) from error
    for (key, x), owner in zip(full.losses.items(), forward.owners, strict=True):
        if x.shape != part.losses[key].shape or _differ(x, part.losses[key], tolerance):
            raise refusal(f"{label(owner)} adds a loss that counts the padding.")
    for key, x in full.tensors.items():
        if x.shape[2:] != part.tensors[key].shape[2:] or _differ(x, part.tensors[key], tolerance):
            pairs = zip(before, seen[len(before) :], strict=False)
            changed = [x for (x, a), (_, b) in pairs if _differ(a, b, tolerance)]
            raise refusal(
                f"{label([*changed, forward.callee][0])} reads the padding. Give it a mask, as "
                "`mask_zero=True` or a `Masking` layer does, or leave `trim_padding` out."
            )
    lacking = {key: _length(x) - _length(part.tensors[key]) for key, x in full.tensors.items()}
    return {key: number for key, number in lacking.items() if number}, part.tensors


# The check of a step


def of_step(
    model: Model, padding: Padding, forward: Forward, batch: Any, scope: Callable[..., Any]
) -> Padding:
    """Add the sources among the targets and weights, and check the loss and the metrics.

    The step runs inside `scope(padding, batch)`.
    """
    tensors, (forms, parts) = tensors_of(batch), _unpacked(batch)
    targets, weights = ([key for key, x in part.items() if _length(x) > 1] for part in parts[1:])
    sources = (*padding.sources, *map(Source, weights))
    ignored = [
        x for x in map(compat.ignored_class, keras.tree.flatten(model.loss)) if x is not None
    ]
    # A loss may tell the padding by its targets. They are a source only if it does.
    blanks = [Source(k, [*ignored, min(on_host(tensors[k]).min(), 0)][0]) for k in targets]
    for candidates in filter(None, (sources, (*sources, *blanks))):
        padding = replace(padding, sources=candidates)
        row = Loop(tensors, 1).pick([int(ops.argmax(padding.lengths(tensors)))])
        short = _short_row(row, candidates, (*padding.inputs, *weights, *targets))
        with setting(widths.WIDTH, _SHORT):
            for key in (*weights, *(k for k in targets if not is_float(row[k]))):
                text = widths.trimmed(ones := ops.ones_like(row[key]))
                rest = short[key] if candidates is not sources or key in weights else ones
                short[key] = ops.concatenate([text, rest[:, text.shape[1] :]], 1)
        one = tuple(arrays.pack(form, short) for form in forms)
        logs = partial(_logs, model, forward, one, partial(scope, padding))
        full, *others = logs(widths.PARTS, 0.0), logs(_SHORT, 3.0), logs(_SHORT, -3.0)
        tolerance = _tolerance(forward)
        differing = [k for k in full if any(_differ(full[k], x[k], tolerance) for x in others)]
        if not differing:
            return padding
    name = "the loss" if differing[0] == "loss" else f"the metric '{differing[0]}'"
    raise refusal(
        f"{name} counts padded positions. Give `fit` sample weights that are 0 there, and "
        "`compile` its metrics as `weighted_metrics`; or leave `trim_padding` out."
    )


def _logs(
    model: Model, forward: Forward, batch: Any, scope: Callable[..., Any], width: int, filler: float
) -> dict[str, Any]:
    """Compute the loss and the metrics of one batch, and leave no trace."""
    x, y, weights = batch = compat.own_copy(batch)
    keywords = {"training": forward.form[1].get("training")} if compat.takes_training(model) else {}
    with ExitStack() as stack:
        stack.enter_context(_without_noise(forward))
        stack.enter_context(noise.in_inference(noise.layers_of(model)))
        stack.enter_context(devices.on_own_rows())
        outer = compat.values_in_scope()
        stack.enter_context(keras.StatelessScope(collect_losses=True)).state_mapping.update(outer)
        stack.enter_context(setting(widths.WIDTH, width))
        stack.enter_context(setting(widths.FILLER, filler))
        stack.enter_context(scope(batch))
        outputs = model(x, **keywords)
        loss = compat.training_loss(model, x, y, outputs, weights)
        if keywords.get("training") and Runner.hides_the_loss_in_grad:  # the mask stays behind
            outputs = keras.tree.map_structure(lambda each: each + 0, outputs)
        model.reset_metrics()
        with compat.without_other_ranks(model):
            return model.compute_metrics(x, y, outputs, weights) | {"loss": loss}
