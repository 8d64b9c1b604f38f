"""Micro-batches on JAX: one `lax.scan` for each device."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib import import_module
from typing import Any

import jax
import keras
from jax import numpy as jnp
from jax.experimental import sparse
from jax.sharding import PartitionSpec

from ...protocols import Tensor
from ..base import loop
from ..base.loop import LoopBody, LoopResult, Tensors, Totals, is_float, map_rows
from .devices import devices

# Steps between the seeds of devices, far from the small numbers that other layers have.
_SEED_STRIDE = 0x9E3779B9


def is_traced(structure: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(structure))


def devices_for(rows: int) -> tuple[int, Any, str | None]:
    """The number of devices among which the rows are divided, their mesh, and its axis."""
    if (distribution := keras.distribution.distribution()) is None:
        return 1, None, None
    mesh, axis = distribution.device_mesh.backend_mesh, distribution.batch_dim_name
    if axis is None or rows % mesh.shape[axis]:
        return 1, None, None
    return mesh.shape[axis], mesh, axis


def _shard_map(function: Any, mesh: Any, axis: Any, **specs: Any) -> Any:
    """Along one axis, and leaving the others to the compiler.

    Unlike `vmap`, it serves cuDNN's kernels. With its check on, JAX would sum the gradients of
    the weights over the devices at each micro-batch.
    """
    if hasattr(jax, "shard_map"):
        return jax.shard_map(function, mesh=mesh, axis_names={axis}, check_vma=False, **specs)
    older = import_module("jax.experimental.shard_map").shard_map
    others = frozenset(mesh.axis_names) - {axis}
    return older(function, mesh, check_rep=False, auto=others, **specs)


class Loop(loop.Loop):
    def __init__(self, batch: Any, size: int) -> None:
        super().__init__(batch, size)
        self.devices, self._mesh, self._axis = devices_for(self.rows)

    def take(self, leaf: Any, start: Any, size: Any) -> Any:
        if isinstance(leaf, sparse.BCOO):
            starts = (start, *(jnp.zeros_like(start) for _ in leaf.shape[1:]))
            return sparse.bcoo_dynamic_slice(leaf, starts, (size, *leaf.shape[1:]))
        return jax.lax.dynamic_slice_in_dim(leaf, start, size)

    def concatenate(self, parts: Sequence[Any]) -> Any:
        if isinstance(parts[0], sparse.BCOO):
            return sparse.bcoo_concatenate(parts, dimension=0)
        return jnp.concatenate(parts)

    def scan(self, body: LoopBody, state: Mapping[Any, Tensor]) -> LoopResult:
        with devices.on_own_rows():
            if self.devices > 1:
                return self._on_devices(body, dict(state))
            if body.is_differentiated or is_traced((self.batch, state)):
                return self._on_one_device(body, dict(state), self.batch)
            return super().scan(body, state)

    def _on_one_device(self, body: LoopBody, state: Tensors, batch: Any) -> LoopResult:
        run = jax.jit(jax.checkpoint(body.run) if body.is_differentiated else body.run)

        def advance(carry: tuple[Totals, Tensors], micro_batch: Any) -> Any:
            totals, changes = carry
            part = run(state | changes, micro_batch)
            return (self.add(totals, part), part.changes), part.rows

        def cut(first: Any, size: int) -> Any:
            return map_rows(lambda leaf: self.take(leaf, first, size), batch)

        rows = self.rows_in(batch)
        size = min(self.size, rows)
        count, left = divmod(rows, size) if rows else (1, 0)
        like = jax.eval_shape(run, state, cut(0, size))
        changes = {
            key: state[key] if key in state else body.first_value(key, x)
            for key, x in like.changes.items()
        }
        carry, stacks = jax.lax.scan(
            lambda carry, first: advance(carry, cut(first, size)),
            (body.zero_totals(like.values), changes),
            jnp.arange(count) * size,
        )
        joined = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), stacks)
        if left:
            last = carry, cut(count * size, left)
            # Without a barrier, the compiler could run the last micro-batch beside the others.
            # `checkpoint` has its own, and older JAX cannot differentiate one.
            last = last if body.is_differentiated else jax.lax.optimization_barrier(last)
            carry, tail = advance(*last)
            joined = jax.tree.map(lambda *parts: jnp.concatenate(parts), joined, tail)
        return LoopResult(carry[0], joined, carry[1])

    def repeat(self, advance: Callable[[Any], tuple[Any, Any]], value: Any, times: int) -> Any:
        if not is_traced((self.batch, value)):
            return super().repeat(advance, value, times)

        def body(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            value, is_done = advance(carry[1])
            return carry[0] + 1, value, jnp.asarray(is_done)

        start = (0, value, jnp.asarray(False))
        return jax.lax.while_loop(lambda carry: (carry[0] < times) & ~carry[2], body, start)[1]

    # Devices

    def over_devices(self, value: Tensor) -> Tensor:
        return jax.lax.psum(value, self._axis) if self.devices > 1 else value

    def _on_devices(self, body: LoopBody, state: Tensors) -> LoopResult:
        """Each device runs through its own rows. Gradients cross once, after the loop."""

        def own(key: Any, value: Any, device: Any) -> Tensor:
            if key in body.metrics:  # each counts its own rows, as on other back ends
                return jnp.where(device == 0, value, jnp.zeros_like(value))
            if key in body.seeds:
                return value.at[0].add((device * jnp.uint32(_SEED_STRIDE)).astype(value.dtype))
            return value

        def common(key: Any, value: Any, device: Any) -> Tensor:
            if key in body.metrics:
                return self.over_devices(value)
            if is_float(value):
                return jax.lax.pmean(value, self._axis)
            first = jnp.where(device == 0, value, jnp.zeros_like(value))
            return jax.lax.psum(first, self._axis).astype(value.dtype)

        def on_device(state: Tensors, batch: Any, places: Any) -> LoopResult:
            state = {key: own(key, x, places[0]) for key, x in state.items()}
            totals, rows, changes = self._on_one_device(body, state, batch)
            summed = jax.tree.map(self.over_devices, totals._replace(ranges={}))
            ranges = jax.tree.map(partial(jax.lax.pmax, axis_name=self._axis), totals.ranges)
            changes = {key: common(key, x, places[0]) for key, x in changes.items()}
            return LoopResult(summed._replace(ranges=ranges), rows, changes)

        whole: Any = PartitionSpec()
        by_rows: Any = PartitionSpec(self._axis)
        specs = jax.tree.map(lambda leaf: by_rows if jnp.ndim(leaf) else whole, self.batch)
        mapped = _shard_map(
            on_device,
            self._mesh,
            self._axis,
            in_specs=(whole, specs, by_rows),
            out_specs=LoopResult(whole, by_rows, whole),
        )
        return jax.jit(mapped)(state, self.batch, jnp.arange(self.devices, dtype="uint32"))
