"""A forward pass in micro-batches on JAX: the runner's scan, with `jax.checkpoint` in it."""

from collections.abc import Callable
from typing import Any

import jax
from jax import numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from ... import compat
from ...protocols import Model, Tensor
from .jax_runner import JaxRunner


class JaxRecomputer(JaxRunner):
    def __init__(
        self, model: Model, step: Callable[..., Any], arguments: tuple[Any, ...], size: int
    ) -> None:
        groups = (model.trainable_variables, model.non_trainable_variables)
        state = [list(map(compat.stored_value, group)) for group in groups]
        super().__init__(model, step, (state, *arguments), size)
        self._start = dict(self._values)

    def __exit__(self, *failure: Any) -> None:
        super().__exit__(*failure)
        for variable in () if failure[0] else self.model.non_trainable_variables:
            if self._values[id(variable)] is not self._start[id(variable)]:
                variable.assign(self._values[id(variable)])

    def probe(self, function: Callable[[Any], Any], rows: int) -> None:
        with self._keeping_values():
            jax.eval_shape(function, self.micro_batch(0, rows))

    def map(self, function: Callable[[Any], Any]) -> Any:
        # Through float32 copies, the gradients of 16-bit weights add up in float32.
        narrow = {id(v): v.dtype for v in self.model.trainable_variables if "16" in v.dtype}
        self._values |= {key: self._values[key].astype("float32") for key in narrow}

        def as_stored(micro_batch: Any) -> Any:
            wide = {key: self._values[key] for key in narrow}
            self._values |= {key: wide[key].astype(dtype) for key, dtype in narrow.items()}
            outputs = function(micro_batch)
            self._values |= wide
            return outputs

        return super().map(as_stored)

    def _is_eager(self) -> bool:
        return False

    def _compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return super()._compiled(jax.checkpoint(function))

    def _held_back(self, values: Any) -> Any:
        return values  # older JAX cannot differentiate a barrier, and `checkpoint` has its own

    def _for_devices(self, state: list[Tensor]) -> tuple[list[Tensor], Any]:
        """With a view of the weights for each device, their gradients cross after the loop."""
        mesh, axis = self._by_device.mesh, self._by_device.spec[0]

        def views(value: Tensor) -> Tensor:
            spec = PartitionSpec(axis, *[PartitionSpec.UNCONSTRAINED] * len(value.shape))
            stacked = jnp.broadcast_to(value, (self._devices, *value.shape))
            return jax.lax.with_sharding_constraint(stacked, NamedSharding(mesh, spec))

        count = len(self.model.trainable_variables)
        axes = [0] * count + [None] * (len(state) - count)
        return [*map(views, state[:count]), *state[count:]], axes
