"""What a cut call needs of a framework in order to have a gradient."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from keras import ops

from ...protocols import Tensor
from .loop import Tensors, is_float

# From the saved tensors and the gradients of the outputs that were used, those of the sources.
Gradient = Callable[[Tensors, Tensors], Tensors]


class CannotCut(ValueError):
    """A call cannot be run in micro-batches and again for its gradient."""


class Autodiff:
    # Whether the framework differentiates a loop without keeping its activations.
    differentiates_loops = False

    def is_dense(self, tensor: Any) -> bool:
        return True

    def read(self, value: Any) -> Tensor:
        """A variable's value as a tensor, through which the variable gets its gradient."""
        return value

    def detached(self, tensor: Tensor) -> Tensor:
        """The same value, which `products` can differentiate by, and nothing else can."""
        return self.constant(tensor)

    def constant(self, tensor: Tensor) -> Tensor:
        return ops.stop_gradient(tensor) if self.is_dense(tensor) and is_float(tensor) else tensor

    def assigned(self, old: Tensor, new: Tensor) -> Tensor:
        """The new value of a weight that a call has assigned to, with the old one's gradient."""
        return self.constant(new) + (old - self.constant(old))

    def logits_of(self, tensor: Any) -> tuple[str | None, Tensor | None]:
        """An activation and its input, if Keras's cross-entropies would read that instead."""
        return None, None

    def with_logits(self, tensor: Tensor, activation: str, logits: Tensor) -> Tensor:
        """The inverse of `logits_of`."""
        return tensor

    def sources(self, tensors: Tensors) -> Tensors:
        """Those that may be asked for their gradient."""
        return {key: x for key, x in tensors.items() if self.is_dense(x) and is_float(x)}

    def watching(self, network: Any, weights: Tensors) -> AbstractContextManager[Any]:
        """Around a forward pass. Adds to `weights` those that Keras does not know of."""
        return nullcontext()

    def present_settings(self) -> Callable[[], AbstractContextManager[Any]]:
        """A way to come back to the framework's settings, later or in another thread."""
        return nullcontext

    def products(
        self,
        function: Callable[[Tensors], tuple[Tensors, Any]],
        sources: Tensors,
        cotangents: Tensors,
        sums: Tensors | None = None,
    ) -> tuple[Tensors, Any]:
        """The vector-Jacobian product for each source that has one, and the function's rest.

        `function(sources)` gives outputs under the keys of `cotangents`, and a rest. Without
        `sums`, the products can be differentiated in turn. With it, the product for a weight may
        be added to it in place, and is then left out of the result.
        """
        raise NotImplementedError

    def attach(
        self, outputs: Tensors, sources: Tensors, saved: Tensors, gradient: Gradient
    ) -> Tensors:
        """The outputs, as a function of the sources that has this gradient."""
        raise NotImplementedError
