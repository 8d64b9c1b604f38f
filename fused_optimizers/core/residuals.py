"""Updates 16-bit weights in float32, and keeps what their rounding loses for the next update."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import keras
from keras import ops

from .. import compat
from ..backends import backend
from ..compat import is_overwritten, name_of
from ..protocols import Optimizer, Tensor, Variable


def has_16_bits(variable: Variable) -> bool:
    return keras.backend.standardize_dtype(variable.dtype) in ("float16", "bfloat16")


def _value(variable: Variable) -> Tensor:
    return backend.values([variable])[0]


def _refined(rounded: Variable, exact: Tensor) -> Tensor:
    """Return `exact` where it rounds to the variable, and what the user has assigned elsewhere."""
    held = ops.cast(_value(rounded), "float32")
    is_current = ops.equal(ops.cast(backend.rounded(exact, rounded.dtype), "float32"), held)
    return ops.where(is_current, exact, held)


def _zeros_like(variable: Variable, dtype: str, name: str) -> Variable:
    options = {"trainable": False, "autocast": False, "layout": compat.layout_of(variable)}
    with backend.beside(variable):
        return keras.Variable("zeros", tuple(variable.shape), dtype, name=name, **options)


class Residuals:
    """Holds one float32 variable for each 16-bit weight, which the rule takes for that weight.

    During the build and each update, that variable is the weight's stand-in: it has the weight's
    name, and its value in float32. So any rule makes float32 moments and computes in float32. At
    all other times it holds only the residual, and the model's weight is the one that counts.

    An EMA is float32 too. `SwapEMAWeights` needs it in the weight's type, so it gets a rounded one.
    """

    def __init__(self, optimizer: Optimizer, weights: Sequence[Variable]) -> None:
        self._optimizer, self._weights = optimizer, list(weights)
        # All three go by the weight's position.
        self._residuals: dict[int, Variable] = {}
        self._averages: dict[int, Variable] = {}
        self._rounded_averages: dict[int, Variable] = {}
        for i, weight in enumerate(weights):
            if has_16_bits(weight) and not is_overwritten(weight):
                with backend.name_scope_of(weight):
                    name = weight.name.split("/")[-1].split(":")[0]
                    self._residuals[i] = _zeros_like(weight, "float32", name)
        self._weight_of = {id(r): self._weights[i] for i, r in self._residuals.items()}
        self._residual_of = {id(self._weights[i]): r for i, r in self._residuals.items()}
        # The rule updates these: each weight, or its stand-in.
        self.operands = list(map(self.operand_for, weights))
        # Keras looks state up by a key. This maps each stand-in's key to that of its weight.
        self.keys: dict[Any, Any] = {
            compat.variable_key(optimizer, r): compat.variable_key(optimizer, self._weights[i])
            for i, r in self._residuals.items()
        }

    @property
    def variables(self) -> list[Variable]:
        return [*self._residuals.values(), *self._rounded_averages.values()]

    def operand_for(self, weight: Variable) -> Variable:
        return self._residual_of.get(id(weight), weight)

    def weight_for(self, operand: Variable) -> Variable:
        return self._weight_of.get(id(operand), operand)

    @contextmanager
    def building(self) -> Iterator[None]:
        """Give the stand-ins the weights' values while the rule is built, and then track them."""
        self._widen()
        yield
        averages = compat.averages(self._optimizer)
        for i, residual in self._residuals.items():
            residual.assign(ops.zeros_like(_value(residual)))
            if averages:
                weight, self._averages[i] = self._weights[i], averages[i]
                name = name_of(weight).replace("/", "_").replace(":", "_") + "_rounded_average"
                with keras.name_scope(self._optimizer.name, caller=self._optimizer):
                    self._rounded_averages[i] = _zeros_like(weight, weight.dtype, name)
        for variable in self.variables:
            compat.track(self._optimizer, variable)

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Widen the weights into their stand-ins for one update, and round them back after it."""
        self._widen()
        for i, average in self._averages.items():
            average.assign(self._average(i))
        try:
            yield
        finally:  # an update that failed before its first write leaves everything as it was
            for i, residual in self._residuals.items():
                self._round(i, _value(residual))
            for i, rounded in self._rounded_averages.items():
                rounded.assign(backend.rounded(_value(self._averages[i]), rounded.dtype))

    def _widen(self) -> None:
        for i, residual in self._residuals.items():
            weight = self._weights[i]
            compat.liken(residual, weight)
            exact = ops.cast(_value(weight), "float32") + _value(residual)
            residual.assign(_refined(weight, exact))

    def _round(self, i: int, exact: Tensor) -> None:
        weight = self._weights[i]
        rounded = backend.rounded(exact, weight.dtype)
        weight.assign(rounded)
        self._residuals[i].assign(exact - ops.cast(rounded, "float32"))

    def _average(self, i: int) -> Tensor:
        return _refined(self._rounded_averages[i], _value(self._averages[i]))

    def take_average(self, i: int) -> None:
        """Outside an update, put the EMA into the 16-bit weight at this position."""
        self._round(i, self._average(i))

    def as_in_stock(self, variables: Sequence[Variable]) -> list[Variable]:
        """Return these variables of the optimizer, with each EMA replaced by its rounded copy."""
        rounded = {id(self._averages[i]): x for i, x in self._rounded_averages.items()}
        return [rounded.get(id(variable), variable) for variable in variables]

    def start_for(self, assignments: Sequence[tuple[Variable, Any]]) -> list[tuple[Variable, Any]]:
        """Return the further assignments for a loaded state that has no residuals."""
        given = {id(variable): value for variable, value in assignments}
        zeros = [(r, ops.zeros(r.shape, "float32")) for r in self._residuals.values()]
        return zeros + [
            (x, given[id(self._averages[i])]) for i, x in self._rounded_averages.items()
        ]
