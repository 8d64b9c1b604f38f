"""Micro-batches on JAX: one `lax.scan` for each device, over state in a `StatelessScope`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import keras
from jax import numpy as jnp
from jax.experimental import sparse
from jax.sharding import NamedSharding, PartitionSpec

from ... import compat
from ...protocols import Model, Tensor, Variable
from .runner import Job, Runner, Totals, map_rows

# New values of variables, by their place in the state.
Changes = dict[int, Tensor]
# Steps between the seeds of devices, far from the small numbers that other layers have.
_SEED_STRIDE = 0x9E3779B9


def _groups(model: Model, state: Any) -> list[list[Variable]]:
    """The variables behind the state of `predict_step`, `test_step` or `train_step`."""
    groups = [model.trainable_variables, model.non_trainable_variables]
    groups += [model.optimizer.variables] if len(state) == 4 else []
    return groups + ([model.metrics_variables] if len(state) > 2 else [])


def paired(model: Model, state: Any) -> list[tuple[Variable, Tensor]]:
    groups = zip(_groups(model, state), state, strict=True)
    return [pair for group, values in groups for pair in zip(group, values, strict=True)]


class JaxRunner(Runner):
    def __init__(
        self, model: Model, step: Callable[..., Any], arguments: tuple[Any, ...], size: int
    ) -> None:
        super().__init__(model, step, arguments, size)
        state = arguments[0]
        self._predicts = len(state) == 2
        self._groups = _groups(model, state)
        pairs = paired(model, state)
        self._variables = [variable for variable, _ in pairs]
        self._values = self.enter_context(keras.StatelessScope(pairs)).state_mapping
        self._devices, self._by_device = devices_for(self.rows)

    def cuts(self) -> bool:
        return bool(self.rows > self.size * self._devices)

    def is_spread(self) -> bool:
        return self._devices > 1

    # One call

    def _read(self, variables: Sequence[Variable]) -> list[Tensor]:
        return [self._values[id(variable)] for variable in variables]

    def _write(self, variables: Sequence[Variable], values: Sequence[Tensor]) -> None:
        for variable, old, new in zip(variables, self._read(variables), values, strict=True):
            if new is not old:
                variable.assign(new)

    def arguments(self, batch: Any) -> tuple[Any, ...]:
        return tuple(map(self._read, self._groups)), batch

    def call(self, arguments: tuple[Any, ...]) -> Any:
        self._before = dict(self._values)
        with compat.pinning_no_state(self.model):
            value, state = self.step(*arguments)
        groups = self._groups[1:] if self._predicts else self._groups
        for group, values in zip(groups, [state] if self._predicts else state, strict=True):
            self._write(group, values)
        return value

    def keep(self, tracker: Any, value: Tensor) -> Callable[[], Tensor]:
        # The step's state is the only way out of `jax.grad`.
        tracker.total.assign(value)

        def read() -> Tensor:
            key = id(tracker.total)
            kept, self._values[key] = self._values[key], self._before[key]
            return kept

        return read

    def apply(self, optimizer: Any, gradients: list[Any], variables: Sequence[Variable]) -> None:
        own = optimizer.variables
        weights, state = optimizer.stateless_apply(
            self._read(own), gradients, self._read(variables)
        )
        self._write([*variables, *own], [*weights, *state])

    def result(self, value: Any) -> Any:
        state = tuple(map(self._read, self._groups))
        state = compat.pinned(self.model, state) if len(state) == 4 else state
        return value, state[1] if self._predicts else state

    # All micro-batches

    def take(self, leaf: Any, start: Any, size: Any) -> Any:
        if isinstance(leaf, sparse.BCOO):
            starts = (start, *(jnp.zeros_like(start) for _ in leaf.shape[1:]))
            return sparse.bcoo_dynamic_slice(leaf, starts, (size, *leaf.shape[1:]))
        return jax.lax.dynamic_slice_in_dim(leaf, start, size)

    def _is_eager(self) -> bool:
        leaves = jax.tree.leaves((self.batch, self._read(self._variables)))
        return self._devices == 1 and not any(isinstance(x, jax.core.Tracer) for x in leaves)

    def fold(self, job: Job) -> Totals:
        if self._is_eager():
            return super().fold(job)

        def on_device(batch: Any, state: list[Tensor]) -> tuple[Totals, Changes]:
            def start(part: Any) -> Totals:
                return self.zeros(job, part.values)

            totals, _, changes = self._scan(
                job.run, lambda totals, part: (self.add(totals, part), None), start, batch, state
            )
            return totals, changes

        def join(totals: Totals) -> Totals:  # the only place where gradients cross devices
            summed = jax.tree.map(lambda x: x.sum(0), totals)
            return summed._replace(ranges={i: x.max(0) for i, x in totals.ranges.items()})

        totals: Totals = self._on_devices(on_device, join)
        return totals

    def map(self, predict: Callable[[Any], Any]) -> Any:
        if self._is_eager():
            return super().map(predict)

        def merged(outputs: Any) -> Any:
            return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), outputs)

        def on_device(batch: Any, state: list[Tensor]) -> tuple[Any, Changes]:
            _, stacks, changes = self._scan(
                predict, lambda _, outputs: (None, outputs), lambda _: None, batch, state
            )
            return jax.tree.map(lambda *x: jnp.concatenate(x), *map(merged, stacks)), changes

        return self._on_devices(on_device, merged)

    def _scan(
        self,
        run: Callable[[Any], Any],
        add: Callable[[Any, Any], tuple[Any, Any]],
        start: Callable[[Any], Any],
        batch: Any,
        state: list[Tensor],
    ) -> tuple[Any, list[Any], Changes]:
        """The last total, the outputs of `add` in one or two stacks, and the state that changed."""

        @self._compiled
        def pure(state: list[Tensor], micro_batch: Any) -> tuple[Any, Changes]:
            with self._keeping_values():
                self._values.update(zip(map(id, self._variables), state, strict=True))
                before, part = self._read(self._variables), run(micro_batch)
                after = self._read(self._variables)
            return part, {i: new for i, new in enumerate(after) if new is not before[i]}

        def advance(carry: Any, micro_batch: Any) -> Any:
            total, changes = carry
            part, new = pure([changes.get(i, x) for i, x in enumerate(state)], micro_batch)
            total, output = add(total, part)
            return (total, changes | new), output

        def cut(first: Any, size: int) -> Any:
            return map_rows(lambda leaf: self.take(leaf, first, size), batch)

        rows = self.rows_in(batch)
        size = min(self.size, rows)
        count, left = divmod(rows, size) if rows else (1, 0)
        part, changes = jax.eval_shape(pure, state, cut(0, size))
        carry, stack = jax.lax.scan(
            lambda carry, first: advance(carry, cut(first, size)),
            (start(part), {i: state[i] for i in changes}),
            jnp.arange(count) * size,
        )
        stacks = [stack]
        if left:
            carry, last = advance(*self._held_back((carry, cut(count * size, left))))
            stacks.append(jax.tree.map(lambda x: x[None], last))
        return carry[0], stacks, carry[1]

    @contextmanager
    def _keeping_values(self) -> Iterator[None]:
        outer = dict(self._values)
        try:
            yield
        finally:
            self._values.clear()
            self._values.update(outer)

    def _compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Traced once for each size of micro-batch."""
        compiled: Callable[..., Any] = jax.jit(function)
        return compiled

    def _held_back(self, values: Any) -> Any:
        """Without this, the compiler could run the last micro-batch beside the others."""
        return jax.lax.optimization_barrier(values)

    # Devices

    def _for_devices(self, state: list[Tensor]) -> tuple[list[Tensor], Any]:
        """The state, and its axes of devices."""
        return state, None

    def _on_devices(self, function: Callable[..., Any], join: Callable[[Any], Any]) -> Any:
        """Run `function` on each device's own rows. `join` gets its results stacked by device."""
        state = self._read(self._variables)
        if self._devices == 1:
            result, changes = function(self.batch, state)
            self._write([self._variables[i] for i in changes], list(changes.values()))
            return result
        model = self.model
        metrics = set(map(id, model.metrics_variables))
        seeds = set(map(id, model.variables)) - set(map(id, model.weights))

        def own(variable: Variable, value: Any, device: Any) -> Tensor:
            if id(variable) in metrics:  # each counts its own rows, as on other back ends
                return jnp.where(device == 0, value, jnp.zeros_like(value))
            if id(variable) in seeds:
                return value.at[0].add((device * jnp.uint32(_SEED_STRIDE)).astype(value.dtype))
            return value

        def on_device(batch: Any, state: list[Tensor], device: Any) -> Any:
            pairs = zip(self._variables, state, strict=True)
            return function(batch, [own(*pair, device) for pair in pairs])

        def by_device(leaf: Any) -> Any:
            shape = (self._devices, leaf.shape[0] // self._devices, *leaf.shape[1:])
            return jax.lax.with_sharding_constraint(leaf.reshape(shape), self._by_device)

        batch = map_rows(by_device, self.batch)
        axes = jax.tree.map(lambda leaf: 0 if jnp.ndim(leaf) else None, batch)
        state, state_axes = self._for_devices(state)
        mapped = jax.vmap(on_device, (axes, state_axes, 0), spmd_axis_name=self._by_device.spec[0])
        result, changes = mapped(batch, state, jnp.arange(self._devices, dtype="uint32"))
        for variable, values in ((self._variables[i], x) for i, x in changes.items()):
            if id(variable) in metrics:
                variable.assign(values.sum(0))
            else:
                variable.assign(values.mean(0) if "float" in variable.dtype else values[0])
        return join(result)


def devices_for(rows: int) -> tuple[int, Any]:
    """The number of devices among which the rows are divided, and the sharding that does it."""
    if (distribution := keras.distribution.distribution()) is None:
        return 1, None
    mesh, axis = distribution.device_mesh.backend_mesh, distribution.batch_dim_name
    if axis is None or rows % mesh.shape[axis]:
        return 1, None
    return mesh.shape[axis], NamedSharding(mesh, PartitionSpec(axis))
