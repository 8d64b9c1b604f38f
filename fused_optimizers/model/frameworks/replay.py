"""Run a forward pass so that it can be run again, with the same seeds and statistics."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from ... import compat
from ...core.micro_batch import name_of
from ...protocols import Tensor, Variable

# Values that stand in for variables, by the variable's `id`.
State = dict[int, Tensor]


class _Recording(keras.StatelessScope):
    def __init__(self, assigned: dict[int, Variable]) -> None:
        super().__init__()
        self._assigned = assigned

    def add_update(self, update: tuple[Variable, Tensor]) -> None:
        variable, value = update
        if variable.trainable:
            raise ValueError(
                "`whole_batch_loss=True` runs each micro-batch twice, and the model changes its "
                f"trainable weight '{name_of(variable)}' in between, as SpectralNormalization "
                "does. Change it in the weight's `constraint` instead."
            )
        self._assigned[id(variable)] = variable
        super().add_update((variable, ops.stop_gradient(value)))


class Replay:
    """`function`, as one of (state, micro-batch) that assigns to no variable.

    The empty state means the variables as they were when this was made, also after `commit`.
    """

    def __init__(self, function: Callable[[Any], list[Tensor]]) -> None:
        self._function, self._scopes = function, compat.present_scopes()
        self._start: State = dict(getattr(compat.stateless_scope(), "state_mapping", {}))
        self._assigned: dict[int, Variable] = {}

    def __call__(self, state: State, micro_batch: Any) -> tuple[list[Tensor], State]:
        assigned: dict[int, Variable] = {}
        with self._scopes(), _Recording(assigned) as scope:
            scope.state_mapping.update(self._start | state)
            outputs = self._function(micro_batch)
        self._assigned |= assigned
        return outputs, state | {key: scope.state_mapping[key] for key in assigned}

    def commit(self, state: State) -> None:
        for key in state.keys() & self._assigned.keys():
            variable = self._assigned[key]
            self._start[key] = ops.copy(ops.convert_to_tensor(compat.stored_value(variable)))
            variable.assign(state[key])
