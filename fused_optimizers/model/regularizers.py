"""Make regularizers count in the micro-batches as they do in the large batch."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from keras import ops

from .. import compat
from ..backends import backend
from ..protocols import Model, Tensor
from ..shadowing import wrapped


def _times(loss: Any, factor: Any) -> Tensor:
    loss = ops.convert_to_tensor(loss)
    return loss * ops.cast(factor, loss.dtype)


def of_weights_times(model: Model, factor: Any) -> AbstractContextManager[None]:
    @backend.untraced
    def scaled(stock: Callable[[], list[Tensor]]) -> list[Tensor]:
        return [_times(loss, factor) for loss in stock()]

    return compat.wrap_regularizers(model, scaled)


@contextmanager
def of_activity_like_the_loss(model: Model, sums: bool, share: Any) -> Iterator[None]:
    """For a micro-batch with this `share` of the rows, whose loss `sums` or averages."""

    @backend.untraced
    def scaled(stock: Callable[[Tensor], Tensor], output: Tensor) -> Tensor:
        return _times(stock(output), share if sums else 1 / share)

    with ExitStack() as stack:
        for layer in compat.all_layers(model) if sums == compat.AVERAGES_ACTIVITY else ():
            if layer.activity_regularizer is not None:
                stack.enter_context(wrapped(layer, "activity_regularizer", scaled))
        yield
