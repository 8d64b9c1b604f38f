"""What a model's loss averages over, as seen while Keras computes it."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import keras
from keras import ops

from .. import compat
from ..protocols import Model, Tensor
from ..shadowing import wrapped

SUMS = ("sum", "none", None)


def size_of(shape: Any) -> Any:
    """Return the product of a shape: an int, or a tensor if a trace does not know a dimension."""
    return math.prod(d if isinstance(d, int) else ops.cast(d, "int32") for d in shape)


def rows_of(x: Any) -> Any:
    return ops.shape(next(leaf for leaf in keras.tree.flatten(x) if leaf is not None))[0]


@dataclass
class Term:
    """One output's loss on one batch."""

    name: str
    loss: Any
    y_true: Any
    y_pred: Any
    sample_weight: Any
    # The loss before its reduction; `None` for a loss that overrides `__call__`.
    values: Tensor | None = None
    # The prediction's mask, as from `mask_zero`.
    mask: Tensor | None = None

    @property
    def is_summed(self) -> bool:
        return self.values is not None and self.loss.reduction in SUMS

    @property
    def _masks(self) -> tuple[Tensor | None, Tensor | None]:
        """The mask of the prediction (`mask_zero`), and that of the loss (`ignore_class`)."""
        return self.mask, compat.mask_of(self.values)

    @property
    def _weights(self) -> Tensor | None:
        """The sample weights, if the loss divides by their sum."""
        divides = self.loss.reduction == "mean_with_sample_weight"
        return self.sample_weight if divides else None

    @property
    def is_elementwise(self) -> bool:
        return self.values is not None and len(self.values.shape) > 0

    def basis(self) -> tuple[int | None, ...] | None:
        """Return the `id`s of the tensors that the count depends on, or `None` for none."""
        if not self.is_elementwise:
            return None
        in_mask, out_mask = self._masks
        sources = (in_mask, None if out_mask is None else self.y_true, self._weights)
        if all(source is None for source in sources):
            return None
        return tuple(None if source is None else id(source) for source in sources)

    def row_shape(self) -> tuple[int | None, ...]:
        return tuple(self.values.shape)[1:] if self.values is not None else ()

    def _counted(self) -> Tensor | None:
        """Return how much each position counts in the divisor, or `None` if all count 1."""
        masks = [mask for mask in (*self._masks, self._weights) if mask is not None]
        counted = None
        for mask in (ops.cast(mask, "float32") for mask in masks):
            counted = mask if counted is None else ops.multiply(*_with_equal_ranks(counted, mask))
        return counted

    def fill(self) -> Any:
        """Return the part of the positions that is no padding; 1 if all are."""
        if not self.is_elementwise or (counted := self._counted()) is None:
            return 1.0
        fill = ops.mean(ops.cast(ops.not_equal(counted, 0), "float32"))
        return ops.where(fill > 0, fill, 1.0)

    def count(self) -> Any:
        """Return the number that the loss divides its sum by."""
        if self.values is None or not self.is_elementwise:
            return rows_of(self.y_pred)
        size = size_of(ops.shape(self.values))
        if (counted := self._counted()) is None:
            return size
        if self.loss.reduction == "mean_with_sample_weight":
            return ops.sum(counted)
        # A mask with fewer elements than the loss stands for several of its terms each.
        each = ops.divide_no_nan(
            ops.cast(size, "float32"), ops.cast(size_of(ops.shape(counted)), "float32")
        )
        return ops.sum(counted) * each


def _with_equal_ranks(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    if len(a.shape) == len(b.shape) + 1 and a.shape[-1] == 1:
        return a, ops.expand_dims(b, -1)
    if len(b.shape) == len(a.shape) + 1 and b.shape[-1] == 1:
        return ops.expand_dims(a, -1), b
    return a, b


def watching(
    model: Model, report: Callable[[Term], None], stand_in: Callable[..., Tensor] | None = None
) -> AbstractContextManager[None]:
    """Report each term of the compiled loss as soon as it has been computed.

    `stand_in(loss, y_true, y_pred)` gives its values in place of the loss itself.
    """

    def watch(name: str, loss: Any, call_loss: Callable[..., Tensor], *arguments: Any) -> Tensor:
        term = Term(name, loss, *arguments)
        term.mask = compat.mask_of(term.y_pred)

        def keep_values(call: Callable[..., Tensor], *arguments: Any) -> Tensor:
            term.values = stand_in(loss, *arguments) if stand_in else call(*arguments)
            return term.values

        with wrapped(loss, "call", keep_values):
            value = call_loss(*arguments)
        report(term)
        return value

    return compat.watching_losses(model, watch)


def reductions_of(model: Model, count: Any) -> set[str]:
    """Return "sum" and "mean", as far as `count` says so or the compiled losses do that."""
    if count == "sum":
        return {"sum"}
    losses = [x for x in keras.tree.flatten(getattr(model, "loss", None)) if x is not None]
    return {"sum" if getattr(x, "reduction", "") in SUMS else "mean" for x in losses}


def added_losses(model: Model) -> list[Tensor]:
    """List the terms from `add_loss` and activity regularizers, without the weights' ones."""
    losses = list(model.losses)
    regularized = sum(weight.regularizer is not None for weight in model.trainable_weights)
    return losses[: len(losses) - regularized]
