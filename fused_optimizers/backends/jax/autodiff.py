"""A cut call's gradient on JAX, which differentiates a `scan` of `jax.checkpoint` by itself.

Only a gradient that takes several passes, as BatchNormalization's does, needs these methods.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import numpy as jnp
from jax.experimental import sparse

from ...protocols import Tensor
from ..base.autodiff import Autodiff, Gradient
from ..base.loop import Tensors


class JaxAutodiff(Autodiff):
    differentiates_loops = True

    def is_dense(self, tensor: Any) -> bool:
        return not isinstance(tensor, sparse.JAXSparse)

    def assigned(self, old: Tensor, new: Tensor) -> Tensor:
        return new  # in Keras on JAX, the gradient goes through an assignment

    def products(
        self,
        function: Callable[[Tensors], tuple[Tensors, Any]],
        sources: Tensors,
        cotangents: Tensors,
        sums: Tensors | None = None,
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

        attached.defvjp(lambda sources, outputs, saved: (outputs, saved), backward)
        return attached(sources, outputs, saved)


autodiff = JaxAutodiff()
