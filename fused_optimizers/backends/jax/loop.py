"""Micro-batches on JAX: a compiled loop on each device."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from importlib import import_module
from typing import Any

import jax
import keras
from jax import numpy as jnp
from jax.experimental import sparse
from jax.sharding import PartitionSpec

from ...protocols import Tensor
from ...shadowing import wrapped
from ..base import loop
from ..base.loop import Contribution, LoopBody, LoopResult, Schedule, Section
from ..base.tensors import Tensors, is_float
from .devices import ON_OWN_ROWS, devices

# Steps between the seeds of devices, far from the small numbers that other layers have.
_SEED_STRIDE = 0x9E3779B9


def is_traced(structure: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(structure))


def devices_for(rows: int) -> tuple[int, Any, str | None]:
    """Return the number of devices among which the rows are divided, their mesh, and its axis."""
    if (distribution := keras.distribution.distribution()) is None or ON_OWN_ROWS.get():
        return 1, None, None
    mesh, axis = distribution.device_mesh.backend_mesh, distribution.batch_dim_name
    if axis is None or rows % mesh.shape[axis]:
        return 1, None, None
    return mesh.shape[axis], mesh, axis


def _shard_map(function: Any, mesh: Any, axis: Any, **specs: Any) -> Any:
    """Map the function over one axis of the mesh, and leave the others to the compiler.

    Unlike `vmap`, it serves cuDNN's kernels. With its check on, JAX would sum the gradients of
    the weights over the devices at each micro-batch.
    """
    if hasattr(jax, "shard_map"):
        return jax.shard_map(function, mesh=mesh, axis_names={axis}, check_vma=False, **specs)
    older = import_module("jax.experimental.shard_map").shard_map
    others = frozenset(mesh.axis_names) - {axis}
    return older(function, mesh, check_rep=False, auto=others, **specs)


def _differentiable_attention() -> AbstractContextManager[None]:
    """Return a scope whose attention leaves cuDNN if that would refuse its gradient.

    cuDNN refuses a mask of odd length only when it is differentiated. Keras then falls back to XLA,
    but a loop's body is differentiated after it was traced, and so outside Keras's `try`.
    """

    def attention(stock: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if options.get("implementation") == "cudnn" and arguments:
            of_query = partial(lambda rest, query: stock(query, *rest, **options), arguments[1:])
            try:
                jax.eval_shape(lambda query: jax.vjp(of_query, query)[0], arguments[0])
            except NotImplementedError:
                options["implementation"] = "xla"
        return stock(*arguments, **options)

    return wrapped(jax.nn, "dot_product_attention", attention)


class Loop(loop.Loop):
    def __init__(self, batch: Any, size: int, schedule: Schedule | None = None) -> None:
        super().__init__(batch, size, schedule)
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
            return (self._on_devices if self.devices > 1 else super().scan)(body, dict(state))

    def _scan(self, body: LoopBody, state: Tensors, sections: list[Section] | None) -> LoopResult:
        if not (body.is_differentiated or is_traced((self.batch, state))):
            return super()._scan(body, state, sections)
        sections = sections or self._sections()

        @cache
        def compiled(scope: Callable[[], Any]) -> Callable[..., Contribution]:
            def run(state: Tensors, micro_batch: Any) -> Contribution:
                with (
                    scope(),
                    _differentiable_attention() if body.is_differentiated else nullcontext(),
                ):
                    return body.run(state, micro_batch)

            return jax.jit(jax.checkpoint(run) if body.is_differentiated else run)

        def advance(section: Section, first: Any, i: Any, so_far: LoopResult) -> LoopResult:
            start = first + i * section.size
            micro_batch = self.micro_batch(start, section.size)
            if (
                section is not sections[0]
                and isinstance(section.number, int)
                and not body.is_differentiated
            ):
                # The compiler could run a lone micro-batch beside the others. `checkpoint` has a
                # barrier of its own, and older JAX cannot differentiate one.
                so_far, micro_batch = jax.lax.optimization_barrier((so_far, micro_batch))
            part = compiled(section.scope)(state | so_far.changes, micro_batch)
            write = partial(jax.lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
            rows = jax.tree.map(write, so_far.rows, part.rows)
            return LoopResult(body.add(so_far.totals, part), rows, part.changes)

        # Untrimmed rows come first, since the check has its verdicts for their shape.
        plain = next((x for x in sections if x.scope is nullcontext), sections[0])
        like = jax.eval_shape(compiled(plain.scope), state, self.micro_batch(0, plain.size))
        changes = {
            key: state[key] if key in state else body.first_value(key, x)
            for key, x in like.changes.items()
        }
        rows = {key: jnp.zeros((self.rows, *x.shape[1:]), x.dtype) for key, x in like.rows.items()}
        so_far, first = LoopResult(body.first_totals(like.values), rows, changes), 0
        for section in sections:
            so_far = jax.lax.fori_loop(0, section.number, partial(advance, section, first), so_far)
            first += section.number * section.size
        return so_far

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
        """Run each device through its own rows, and sum their gradients once, after the loop."""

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
            totals, rows, changes = loop.Loop.scan(self._over(batch), body, state)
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
