"""A model's step on JAX: a pure function of its state, which we hold in a `StatelessScope`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import jax
import keras

from ... import compat
from ...protocols import Model, Tensor, Variable
from ...shadowing import shadowed
from ..base import step
from ..base.loop import Contribution, Loop, LoopBody, LoopResult
from ..base.step import Execution
from ..base.tensors import Tensors
from .convolutions import with_fast_convolutions
from .optimizer import backend


def paired(model: Model, state: Any) -> list[tuple[Variable, Tensor]]:
    groups = zip(compat.state_groups(model, len(state)), state, strict=True)
    return [pair for group, values in groups for pair in zip(group, values, strict=True)]


class _PureBody(LoopBody):
    """Wraps a body whose state is in a scope, so that a loop can pass that state in and out."""

    def __init__(
        self, body: LoopBody, model: Model, variables: list[Variable], scope: Tensors
    ) -> None:
        self._job, self._ids, self._scope = body, list(map(id, variables)), scope
        self.sum, metrics = body.sum, set(map(id, model.metrics_variables))
        seeds = set(map(id, model.variables)) - set(map(id, model.weights))
        self.metrics = {place for place, key in enumerate(self._ids) if key in metrics}
        self.seeds = {place for place, key in enumerate(self._ids) if key in seeds}

    def state(self) -> Tensors:
        return {place: self._scope[key] for place, key in enumerate(self._ids)}

    def run(self, state: Tensors, micro_batch: Any) -> Contribution:
        outer = dict(self._scope)
        try:
            self._scope.update({self._ids[place]: value for place, value in state.items()})
            before, part = self.state(), self._job.run({}, micro_batch)
            after = self.state()
        finally:
            self._scope.clear()
            self._scope.update(outer)
        return part._replace(changes={i: x for i, x in after.items() if x is not before[i]})


class Runner(step.Runner):
    hides_the_loss_in_grad = True

    def __init__(
        self, model: Model, step: Callable[..., Any], arguments: tuple[Any, ...], loop: Loop
    ) -> None:
        super().__init__(model, step, arguments, loop)
        state = arguments[0]
        self._predicts = len(state) == 2
        self._groups = compat.state_groups(model, len(state))
        self._values = self.enter_context(self.readable(model, state)).state_mapping

    # Keras's compiled functions

    @staticmethod
    def compile(model: Model, name: str, make: Callable[[], Any]) -> Any:
        if jax.default_backend() != "cpu" or model.run_eagerly or not model.jit_compile:
            return make()
        with shadowed(model, **{name: with_fast_convolutions(getattr(model, name))}):
            return make()

    @staticmethod
    def keeping_state(model: Model, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(state: Any, *arguments: Any) -> Any:
            try:
                return function(state, *arguments)
            except BaseException:
                compat.unpurge(model, state)
                raise

        return call

    @staticmethod
    def like_a_step(
        model: Model, action: Callable[[], None], variables: Sequence[Variable]
    ) -> Callable[[], None]:
        """Donate the values. `fit` refers to them, so assigning new ones would free nothing."""
        if model.run_eagerly or not model.jit_compile:
            return action

        @partial(jax.jit, donate_argnums=0)
        def pure(values: list[Tensor]) -> list[Tensor]:
            with keras.StatelessScope(list(zip(variables, values, strict=True))):
                action()
                return [variable.value for variable in variables]

        def call() -> None:
            backend.unshare(variables)
            for variable, value in zip(variables, pure([v.value for v in variables]), strict=True):
                variable.assign(value)

        return call

    @staticmethod
    def executions(model: Model, name: str, *arguments: Any) -> Iterator[Execution]:
        state, iterator = arguments
        items, batches = compat.next_execution(model, iterator)
        if items:
            yield Execution(lambda function: function(state, iter(items)), batches, state)

    @staticmethod
    def readable(model: Model, state: Any) -> AbstractContextManager[Any]:
        return keras.StatelessScope(paired(model, state))

    @staticmethod
    def is_eager() -> bool:
        return False  # under `jax.grad`, even without `jit`

    @staticmethod
    def is_traced(model: Model) -> bool:
        return True

    @staticmethod
    def state_of(model: Model) -> Any:
        return tuple(
            [variable.value for variable in group] for group in compat.state_groups(model, 4)
        )

    @staticmethod
    def logs_of(model: Model, result: Any) -> Any:
        jax.effects_barrier()
        for variable, value in paired(model, result[1]):
            variable.assign(value)
        return result[0]

    @staticmethod
    def export(tensors: Tensors, receive: Callable[[Tensors], None]) -> None:
        jax.debug.callback(receive, tensors)

    # A step's loss

    @staticmethod
    def run_loss_ahead(model: Any, arguments: tuple[Any, ...]) -> None:
        # A value made under `jax.grad` cannot be used outside it. The compiler drops all of this
        # second forward pass but the masks.
        (trainable, non_trainable, optimizer, metrics), data = arguments
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        model.compute_loss_and_updates(
            trainable, non_trainable, metrics, x, y, sample_weight, True, optimizer
        )

    # One micro-batch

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

    # The batch

    def scan(self, body: LoopBody) -> LoopResult:
        variables = [variable for group in self._groups for variable in group]
        pure = _PureBody(body, self.model, variables, self._values)
        outcome = self.loop.scan(pure, pure.state())
        self._write([variables[i] for i in outcome.changes], list(outcome.changes.values()))
        return outcome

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
