"""A cut call's gradient on JAX, which differentiates a `scan` of `jax.checkpoint` by itself.

These methods serve the gradients that it cannot take so: that of BatchNormalization's passes, of a
recomputed block or head, and of a loop whose length depends on the data.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from itertools import count
from typing import Any

import jax
from jax import numpy as jnp
from jax.experimental import sparse
from jax.experimental.xla_metadata import set_xla_metadata

from ...shadowing import wrapped
from ..base.autodiff import Autodiff, Gradient, Operations, never
from ..base.sums import Sum
from ..base.tensors import Tensors
from .loop import is_traced

_TRACES = count()


class JaxAutodiff(Autodiff):
    differentiates_loops = keeps_traces = True
    _of_trials = next(_TRACES)

    def forget_traces(self) -> None:
        self._of_trials = next(_TRACES)

    def in_a_trial(self) -> AbstractContextManager[Any]:
        return set_xla_metadata(fused_optimizers_trace=str(self._of_trials))

    def tracing_anew(self) -> AbstractContextManager[Any]:
        """Set metadata that changes no operation, since JAX keeps one trace for each value."""
        return set_xla_metadata(fused_optimizers_trace=str(next(_TRACES)))

    def is_dense(self, tensor: Any) -> bool:
        return not isinstance(tensor, sparse.JAXSparse)

    def has_value(self, tensor: Any) -> bool:
        return not is_traced(tensor)

    def observing(self, operations: Operations) -> AbstractContextManager[Any]:
        """Note each running sum. A tensor from outside is a tracer, and fails the run anyway.

        JAX has no hook for eager operations, so this wraps the function, for this thread alone.
        """

        def cumsum(
            stock: Callable[..., Any], a: Any, axis: Any = None, *rest: Any, **named: Any
        ) -> Any:
            operations.on_running_sum(jnp.size(a, axis))
            return stock(a, axis, *rest, **named)

        return wrapped(jnp, "cumsum", cumsum)

    def after(self, tensor: Any, function: Callable[..., Any], *inputs: Tensors) -> Any:
        """Use the barrier of `jax.checkpoint`; or on a CPU, where XLA sees through it, a branch."""
        if not is_traced(tensor):
            return function(*inputs)
        if jax.default_backend() != "cpu":
            constants = jax.tree.map(self.constant, inputs)
            return function(*jax.lax.optimization_barrier((self.constant(tensor), constants))[1])
        run = jax.jit(lambda: function(*inputs))
        like = jax.eval_shape(run)
        return jax.lax.cond(never(tensor), lambda: jax.tree.map(jnp.zeros_like, like), run)

    def products(
        self,
        function: Callable[[Tensors], tuple[Tensors, Any]],
        sources: Tensors,
        cotangents: Tensors,
        total: Sum | None = None,
    ) -> tuple[Tensors, Any]:
        def used_outputs(sources: Tensors) -> tuple[Tensors, Any]:
            outputs, rest = function(sources)
            return {key: outputs[key] for key in cotangents if key in outputs}, rest

        outputs, pull_back, rest = jax.vjp(used_outputs, sources, has_aux=True)
        return pull_back({key: cotangents[key] for key in outputs})[0], rest

    def attach(
        self, outputs: Tensors, sources: Tensors, saved: Tensors, gradient: Gradient
    ) -> Tensors:
        keys = list(sources)

        @jax.custom_vjp
        def attached(sources: Tensors, outputs: Tensors, saved: Tensors) -> Tensors:
            return outputs

        def backward(saved: dict[Any, Any], cotangents: Tensors) -> tuple[Any, ...]:
            found = gradient(saved, cotangents)
            gradients = {k: found[k] if k in found else jnp.zeros_like(saved[k]) for k in keys}
            return gradients, None, None

        # Through `attached` again, the outputs keep their gradient under a second `jax.grad`.
        attached.defvjp(lambda *given: (attached(*given), given[-1]), backward)
        return attached(sources, outputs, saved)


autodiff = JaxAutodiff()
