"""Runs an optimizer on JAX, with its state in a `StatelessScope` and one `lax.cond` as gate."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import keras
import numpy as np
from jax import numpy as jnp

from ... import compat
from ...protocols import Optimizer, Tensor, Variable
from ...shadowing import shadowed
from ..base.optimizer import Action, XlaBackend
from ..base.slices import SliceFunction, Slices


class JaxBackend(XlaBackend):
    def known(self, value: Any) -> np.ndarray | None:
        if isinstance(value, keras.Variable):
            if compat.stateless_scope() is None and compat.is_purged(value):
                return None
            value = value.value
        if isinstance(value, jax.core.Tracer):
            return None
        if isinstance(value, jax.Array) and value.is_deleted():  # donated to a step that failed
            return None
        return np.asarray(value)

    def unshare(self, variables: Iterable[Variable]) -> None:
        # `fit` donates its state, and no array can be donated twice.
        addresses = set()
        for variable in variables:
            if compat.stateless_scope() is None and compat.is_purged(variable):
                continue
            value = variable.value
            if isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer):
                address = value.addressable_data(0).unsafe_buffer_pointer()
                if address in addresses:
                    variable.assign(jnp.copy(value))
                addresses.add(address)

    def square(self, gradient: Tensor) -> Tensor:
        if not isinstance(gradient, jax.Array) or gradient.ndim < 2:
            return super().square(gradient)
        # Older XLA writes the squares out before it sums them, which a dot product avoids. It is
        # taken by rows: there, one long float32 product loses several digits.
        rows = gradient.astype("float32")
        return jnp.vecdot(rows, rows, precision="highest").sum()

    def when(self, condition: Tensor, action: Action, writes: Sequence[Variable]) -> None:
        if self.known(condition) is not None:
            super().when(condition, action, writes)
            return
        outer = compat.values_in_scope()
        current = [variable.value for variable in writes]

        def taken() -> list[Tensor]:
            with keras.StatelessScope() as scope:
                scope.state_mapping.update(outer)
                action()
                return [variable.value for variable in writes]

        results = jax.lax.cond(condition, taken, lambda: current)
        for variable, value in zip(writes, results, strict=True):
            variable.assign(value)

    def unstack(self, flags: jax.Array) -> list[Tensor]:
        # Without the barrier each index is fused into its users, and no two kernels are alike.
        return list(jax.lax.optimization_barrier(list(flags)))

    def guard(self, condition: Tensor, action: Action, assigner: Optimizer | None) -> None:
        # A selection fuses with the arithmetic, where a branch per variable would copy it. It
        # is made at each assignment, so that no later one needs a value already overwritten.
        scope = compat.stateless_scope()
        assign = scope.add_update

        def select(update: tuple[Variable, Tensor]) -> None:
            variable, value = update
            assign((variable, jnp.where(condition, value, variable.value)))

        with shadowed(scope, add_update=select):
            action()

    def bitcast(self, tensor: Any, dtype: str) -> Tensor:
        return jax.lax.bitcast_convert_type(tensor, dtype)

    def is_on_cpu(self, tensor: Tensor) -> bool:
        return bool(jax.default_backend() == "cpu")

    def _over_slices(
        self, function: SliceFunction, flat: list[Tensor], count: int, slices: Slices
    ) -> list[Tensor]:
        is_traced = any(isinstance(x, jax.core.Tracer) for x in flat)
        return (self._in_a_loop if is_traced else super()._over_slices)(
            function, flat, count, slices
        )

    def _take(self, flat: Any, start: Any, size: int) -> Tensor:
        return jax.lax.dynamic_slice_in_dim(flat, start, size)

    def _put(self, flat: Any, start: Any, part: Any) -> Tensor:
        return jax.lax.dynamic_update_slice_in_dim(flat, part, start, 0)


backend = JaxBackend()
