"""One update: the stock optimizer's own `apply`, run on the window's gradient."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import keras
from keras import ops

from .. import compat
from ..backends import backend
from ..backends.base import Replicas
from ..protocols import Optimizer, Tensor, Variable
from .micro_batch import checked_gradients
from .rules import rule_of, updates_as_stock


def is_overwritten(variable: Variable) -> bool:
    """Whether the variable takes its "gradient" as its new value, as float8 scales do."""
    return bool(getattr(variable, "overwrite_with_gradient", False))


@dataclass
class Update:
    """What a closing window asks for."""

    # The variables to update, by their position in the optimizer.
    positions: list[int]
    # Computes their gradients, on each replica.
    gradients: Callable[[], list[Tensor]]
    # For a variable of which a trace cannot tell whether the window gave it a gradient: whether
    # it did. If not, its gradient is zero, and it and its moments must be left alone.
    guards: dict[int, Tensor]
    # Stand-ins for the current learning rate and for the rule's `update_step`.
    rate: Tensor | None = None
    step: Callable[[Variable, Tensor], None] | None = None
    # The gradients before their division, and the divisor, if a kernel may divide as it goes.
    undivided: Callable[[], tuple[list[Tensor], Tensor]] | None = None


def current_rate(optimizer: Optimizer, decay: float) -> Any:
    rate = optimizer.learning_rate
    if not decay:
        return rate
    rate = ops.convert_to_tensor(rate)
    return rate / (1 + decay * ops.cast(optimizer.iterations, rate.dtype))


class Updater:
    """Runs `stock_apply`, so that each of its stages, and any override, acts once per update."""

    def __init__(
        self, optimizer: Optimizer, update: Update, stock_apply: Callable[..., Any]
    ) -> None:
        self._optimizer = optimizer
        self._update = update
        self._stock_apply = stock_apply
        self._gradients = update.gradients
        targets = compat.model_variables(optimizer)
        self._variables = [targets[i] for i in update.positions]
        self._guarded = [(targets[i], guard) for i, guard in update.guards.items()]
        self._as_stock = updates_as_stock(type(optimizer))
        # By replica: the guarded variables' values before their constraints.
        self._unconstrained: dict[int, list[tuple[Variable, Tensor, Tensor]]] = {}

    def run(self, replicas: Replicas, decay: float) -> None:
        self._replicas = replicas
        stages: dict[str, Callable[..., Any]] = {"descend": self._descend}
        rate = self._update.rate
        if rate is None:
            rate = current_rate(self._optimizer, decay)
        if not isinstance(rate, keras.Variable):
            # Evaluated once, and outside any inner compilation, which a schedule may not survive.
            stages["rate"] = lambda _: rate
        if self._guarded:
            stages["decay_weights"] = self._decay_weights
        if self._guarded or self._update.step:
            stages["step_one"] = self._step_one
        elif self._as_stock and (kernel := backend.kernel(rule_of(type(self._optimizer)))):
            stages["step_all"] = self._kernel_stage(kernel)
        if replicas.count > 1:
            stages["all_reduce"] = lambda _, pairs: pairs  # done already, before clipping

        with compat.staged(self._optimizer, **stages):
            if self._is_plain_arithmetic():
                state = self._variables + self._optimizer.variables
                backend.fused(lambda: replicas.each(self._apply), state)
            else:
                replicas.each(self._apply)

    def _kernel_stage(self, kernel: Callable[..., None]) -> Callable[..., None]:
        optimizer, divisor = self._optimizer, 1.0
        clips = optimizer.clipnorm or optimizer.clipvalue or optimizer.global_clipnorm
        if self._update.undivided and not clips:  # saves a pass over the model
            sums, divisor = self._update.undivided()
            self._gradients = lambda: sums
        return lambda _, *arguments: kernel(optimizer, *arguments, divisor)

    def _is_plain_arithmetic(self) -> bool:
        return (
            self._as_stock
            and self._optimizer.gradient_transform is None
            and all(
                variable.constraint is None
                or type(variable.constraint).__module__.startswith("keras.")
                for variable in self._variables
            )
        )

    def _apply(self) -> None:
        kept = self._remember(is_overwritten)
        self._stock_apply(self._gradients(), self._variables)
        self._put_back(kept + self._unconstrained.pop(self._replicas.current(), []))

    def _descend(
        self, stock: Callable[..., None], gradients: list[Tensor], variables: Sequence[Variable]
    ) -> None:
        if (transform := self._optimizer.gradient_transform) is not None:
            gradients = self._transformed(transform(list(gradients), list(variables)), variables)
        stock(gradients, variables)
        self._unconstrained[self._replicas.current()] = self._remember(
            lambda variable: variable.constraint is not None
        )

    def _transformed(self, result: Any, variables: Sequence[Variable]) -> list[Tensor]:
        source = "The result of `gradient_transform`"
        if not isinstance(result, list | tuple) or any(gradient is None for gradient in result):
            raise ValueError(f"{source} must be a list of tensors. Received: {result!r}")
        gradients = checked_gradients(result, variables, source)
        return [
            ops.cast(g, variable.dtype) for g, variable in zip(gradients, variables, strict=True)
        ]

    def _decay_weights(self, stock: Callable[..., None], variables: Sequence[Variable]) -> None:
        decays = not self._as_stock or self._optimizer.weight_decay is not None
        kept = self._remember(lambda _: decays or hasattr(self._optimizer, "adam_weight_decay"))
        stock(variables)
        self._put_back(kept)

    def _step_one(
        self, stock: Callable[..., None], gradient: Tensor, variable: Variable, rate: Tensor
    ) -> None:
        def step() -> None:
            if self._update.step:
                self._update.step(variable, rate)
            else:
                stock(gradient, variable, rate)

        [position] = compat.positions(self._optimizer, [variable])
        if position in self._update.guards:
            assigner = self._optimizer if self._as_stock else None
            backend.guard(self._update.guards[position], step, assigner)
        else:
            step()

    def _remember(
        self, wanted: Callable[[Variable], bool]
    ) -> list[tuple[Variable, Tensor, Tensor]]:
        return [(v, guard, backend.snapshot(v)) for v, guard in self._guarded if wanted(v)]

    def _put_back(self, kept: list[tuple[Variable, Tensor, Tensor]]) -> None:
        for variable, guard, value in kept:
            variable.assign(ops.where(guard, backend.snapshot(variable), value))
