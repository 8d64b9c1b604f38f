"""What a cut call needs of a framework in order to have a gradient."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from keras import ops

from ...protocols import Tensor
from .sums import Sum
from .tensors import Tensors, is_float

# From the saved tensors and the gradients of the outputs that were used, those of the sources.
Gradient = Callable[[Tensors, Tensors], Tensors]


def never(tensor: Tensor) -> Tensor:
    """Return False, in a way that a compiler cannot know until it has the tensor's values."""
    return ops.cos(ops.cast(ops.sum(ops.ravel(tensor)[:1]), "float32")) > 2


@dataclass
class Operations:
    """Records what `Autodiff.observing` sees of the operations of a run."""

    # Is told the length along which each running sum is taken.
    on_running_sum: Callable[[int], None]
    # Whether one has drawn from a generator that nothing can wind back.
    draws: bool = False
    # Whether the running code is inside the framework's own rematerialisation.
    is_rematerialised: Callable[[], bool] = lambda: False
    # Weak references to their inputs. Those that outlive the run came from outside it.
    inputs: list[Callable[[], Any]] = field(default_factory=list)
    # Weak references to their results. On JAX, a result that outlives its trace raises by itself.
    results: list[Callable[[], Any]] = field(default_factory=list)

    def survivors(self) -> list[Tensor]:
        return [x for reference in self.results if (x := reference()) is not None]

    def outside(self) -> list[Tensor]:
        return [x for reference in self.inputs if (x := reference()) is not None]


class Autodiff:
    # Whether the framework differentiates a loop without keeping its activations.
    differentiates_loops = False
    # Whether rematerialised code passes gradients only to real variables, not to their stand-ins.
    remat_needs_variables = False
    # Whether a run with values may leave a trace that a later step would use.
    keeps_traces = False

    # The thread for which this one works: itself, unless it runs another's backward pass.
    caller = staticmethod(threading.get_ident)

    def is_dense(self, tensor: Any) -> bool:
        return True

    def read(self, value: Any) -> Tensor:
        """Return a variable's value as a tensor, through which the variable gets its gradient."""
        return value

    def detached(self, tensor: Tensor) -> Tensor:
        """Return the same value, so that only `products` can differentiate by it."""
        return self.constant(tensor)

    def constant(self, tensor: Tensor) -> Tensor:
        return ops.stop_gradient(tensor) if self.is_dense(tensor) and is_float(tensor) else tensor

    def has_value(self, tensor: Any) -> bool:
        """Tell whether the tensor has numbers, which one of a trace does not."""
        raise NotImplementedError

    def is_compiled(self, layer: Any) -> bool:
        """Tell whether the layer is known to keep a trace, in which its variables are fixed."""
        return False

    def forget_traces(self) -> None:
        """Keep later trials from using what the framework has traced in earlier ones."""

    def in_a_trial(self) -> AbstractContextManager[Any]:
        """Return a scope whose traces, with their made-up weights, serve only other trials."""
        return nullcontext()

    def tracing_anew(self) -> AbstractContextManager[Any]:
        """Return a scope that uses no trace from outside it, and leaves none for later calls."""
        return nullcontext()

    def observing(self, operations: Operations) -> AbstractContextManager[Any]:
        """Return a scope for a run with values, whose operations are noted."""
        raise NotImplementedError

    def has_gradient_from_outside(self, operations: Operations) -> bool:
        """Tell whether the run has read a tensor that the step differentiates."""
        return False

    def logits_of(self, tensor: Any) -> tuple[str | None, Tensor | None]:
        """Return an activation and its input, if Keras's cross-entropies would read that."""
        return None, None

    def with_logits(self, tensor: Tensor, activation: str, logits: Tensor) -> Tensor:
        """Give the tensor back the logits that `logits_of` found."""
        return tensor

    def around_the_step(self) -> AbstractContextManager[Any]:
        """Return a scope for a step whose calls are cut."""
        return nullcontext()

    def sources(self, tensors: Tensors) -> Tensors:
        """Pick the tensors that may be asked for their gradient."""
        return {key: x for key, x in tensors.items() if self.is_dense(x) and is_float(x)}

    def weight_behind(self, source: Tensor) -> Any:
        """Return the framework's variable that `read` gave this tensor for, if it can tell."""
        return source

    def as_rows(self, tensor: Tensor) -> Tensor:
        """Prepare an input that is cut. If it is a weight too, the two get a gradient each."""
        return tensor

    def watching(self, layers: list[Any], weights: Tensors) -> AbstractContextManager[Any]:
        """Return a scope that adds to `weights` those in use that Keras does not know of."""
        return nullcontext()

    def present_settings(self) -> Callable[[], AbstractContextManager[Any]]:
        """Return a function whose scope brings back the framework's present settings."""
        return nullcontext

    def after(self, tensor: Tensor, function: Callable[..., Any], *inputs: Tensors) -> Any:
        """Call the function so that no compiler merges it with a run from before `tensor`."""
        return function(*inputs)

    def products(
        self,
        function: Callable[[Tensors], tuple[Tensors, Any]],
        sources: Tensors,
        cotangents: Tensors,
        total: Sum | None = None,
    ) -> tuple[Tensors, Any]:
        """Return the vector-Jacobian product for each source that has one, and the rest.

        `function(sources)` gives outputs under the keys of `cotangents`, and a rest. Without
        `total`, the products can be differentiated in turn. With it, the product for a weight may
        be added to that at once, and is then left out of the result.
        """
        raise NotImplementedError

    def attach(
        self, outputs: Tensors, sources: Tensors, saved: Tensors, gradient: Gradient
    ) -> Tensors:
        """Return the outputs as a function of the sources, whose gradient is `gradient`."""
        raise NotImplementedError
