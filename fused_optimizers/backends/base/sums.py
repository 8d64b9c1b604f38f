"""The sum of the micro-batches' gradients. Every gradient reaches it through `Sum.add`."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from keras import ops

from ...protocols import Tensor
from .tensors import Tensors, finite_or_zero, widened, zeros


def scaled(gradient: Tensor, scale: Any) -> Tensor:
    gradient = widened(gradient)
    is_one = isinstance(scale, float) and scale == 1
    return gradient if is_one else gradient * ops.cast(scale, gradient.dtype)


class Sum:
    """Adds up gradients by key, in float32 or wider.

    A loop calls `add` after each micro-batch. Code that has a gradient sooner may call it then,
    and free that gradient. `sources` gives the shapes, which a sparse gradient does not tell.
    """

    # Whether a backward pass can call `add`. JAX's is a pure function.
    adds_in_backward = False

    def __init__(self, sources: Mapping[Any, Any] | None = None) -> None:
        self.sources = sources or {}
        # The sums so far. A compiled loop carries them, and sets this before each `add`.
        self.held: Tensors = {}

    def start(self, like: Tensors) -> Tensors:
        """Return what a compiled loop holds before its first micro-batch."""
        return {key: zeros(self.sources.get(key, x).shape, x) for key, x in like.items()}

    def add(self, gradients: Tensors, scale: Any = 1.0, counts: Any = None) -> None:
        """Add `scale` times each gradient. Unless `counts` is true or `None`, NaN counts as 0."""
        if gradients:
            self._add(gradients if counts is None else self._finite(gradients, counts), scale)

    def _add(self, gradients: Tensors, scale: Any) -> None:
        for key, gradient in gradients.items():
            term = scaled(gradient, scale)
            self.held[key] = self.held[key] + term if key in self.held else term

    def _finite(self, gradients: Tensors, counts: Any) -> Tensors:
        return {key: finite_or_zero(x, counts) for key, x in gradients.items()}

    def adding_in_backward(self, weights: Mapping[Any, Any]) -> AbstractContextManager[Any]:
        """Return a scope that adds each weight's gradient as soon as it exists.

        The step then sees `None` in its place. A graph needs no such help.
        """
        return nullcontext()

    @staticmethod
    def is_watched(weight: Any) -> bool:
        """Tell whether the user's code waits for this weight's gradient, with all its terms."""
        return False
