"""`trim_padding`: what marks a call's padding, and how the call runs without it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import keras
from keras import ops

from ... import compat
from ...backends import backend
from ...backends.base.loop import Schedule
from ...backends.base.tensors import Tensors
from ...protocols import Model, Tensor
from ...shadowing import setting, wrapped
from ..cut import arrays
from . import widths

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
    # For targets and weights: the input that the outputs follow, though a slice may shorten them;
    # and the sources of that length among the inputs.
    input: str | None = None
    texts: tuple["Source", ...] = ()
    # Whether the call pools its positions, which may take the first one for text.
    is_pooled: bool = False

    def widths(self, tensors: Tensors) -> Tensor:
        """Return the width that each row needs, in parts of the padded length."""
        mask = self._mask(tensors)
        length = ops.shape(tensors[self.input] if self.input else mask)[1]
        places = ops.arange(length - ops.shape(mask)[1] + 1, length + 1, dtype="int32")
        needed = widths.of_rows(ops.max(ops.cast(mask, "int32") * places, 1), length)
        # The output for a padded input may depend on the length, as that of a masked query does.
        are_text = [_lies_in(mask, source._mask(tensors)) for source in self.texts]
        are_text += [mask[:, 0]] * self.is_pooled
        is_safe = reduce(ops.logical_or, are_text) if are_text else True
        return ops.where(is_safe, needed, widths.PARTS)

    def _mask(self, tensors: Tensors) -> Tensor:
        x = tensors[self.key]
        mask = (
            self.layer.compute_mask(x, None) if self.layer else ops.cast(x, "float32") != self.blank
        )
        return ops.any(mask, list(range(2, len(mask.shape)))) if len(mask.shape) > 2 else mask


def _lies_in(marked: Tensor, text: Tensor) -> Tensor:
    """Tell for each row whether its marked outputs are of text, whichever end a slice has cut."""
    own, length = ops.shape(marked)[1], ops.shape(text)[1]
    last = ops.arange(length - own, length, dtype="int32")  # negative for an added prefix
    ends = (ops.maximum(x, 0) for x in (last, ops.minimum(last, last - last[0])))
    is_text = ops.logical_and(*(ops.take(text, places, 1) for places in ends))
    return ops.all(ops.logical_or(is_text, ops.logical_not(marked)), 1)


@dataclass(frozen=True)
class Padding:
    """Says how one call is trimmed. Keys are those of `arrays.unpack`."""

    sources: tuple[Source, ...]
    # The inputs that are trimmed; and for each output with positions, the input that it follows.
    inputs: tuple[str, ...]
    outputs: dict[str, str]
    # The rows and the length of the batch that was checked.
    usual: tuple[int, int]
    # For the check's row: the form of the call's outputs, their specs, and their masks' values.
    sample: Any = None

    def lengths(self, tensors: Tensors) -> Tensor:
        """Return each row's last position that any source marks, in parts of the padded length."""
        return reduce(ops.maximum, (source.widths(tensors) for source in self.sources))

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


def unpacked(batch: Any) -> tuple[list[Any], list[Tensors]]:
    """Unpack x, y and the sample weights. Those of x get their keys in the model's call."""
    parts = keras.utils.unpack_x_y_sample_weight(batch)
    pairs = list(map(arrays.unpack, parts, ("input", "target", "weight")))
    return [form for form, _ in pairs], [tensors for _, tensors in pairs]


def tensors_of(batch: Any) -> Tensors:
    return {key: x for part in unpacked(batch)[1] for key, x in part.items()}
