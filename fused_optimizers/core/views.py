"""The variables through which a rule sees stored weights and state as float32.

A rule reads and assigns a `View` as it does any variable. A read unpacks, and an assignment packs.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import keras
import numpy as np
from keras import ops

from .. import compat
from ..backends import backend
from ..backends.base.tensors import dtype_of, is_float
from ..protocols import Operand, Tensor, Variable
from ..shadowing import shadowed
from .formats import PLAIN, Format, WithResidual


class Store(Protocol):
    """Lists what the views need of their `Storage`."""

    is_open: bool
    is_running: bool

    def dither(self, packed: Sequence["Stored"], start: Any, shape: tuple[int, ...]) -> Operand: ...
    def note_assignment(self, stored: "Stored") -> None: ...


class Stored:
    """Holds one float32 array in the variables of its format."""

    def __init__(self, storage: Store, format: Format, variables: list[Variable]) -> None:
        self.storage, self.format, self.variables = storage, format, variables
        self.shape = tuple(variables[0].shape)
        # The unpacked value, for as long as it counts in place of the stored one.
        self.held: Tensor | None = None

    def read(self) -> list[Tensor]:
        with shadowed(self.storage, is_open=False), shadowed(self, held=None):
            return [backend.tensor_of(variable) for variable in self.variables]

    def write(self, values: Sequence[Tensor]) -> None:
        self.held = None
        with shadowed(self.storage, is_open=False):
            for variable, value in zip(self.variables, values, strict=True):
                variable.assign(value)

    def unpacked(self) -> Tensor:
        return self.format.unpack(*self.read())

    def value(self) -> Tensor:
        if self.held is not None:
            return self.held
        value = self.unpacked()
        if backend.has_mutable_tensors and self.storage.is_open:  # a rule may change it in place
            self.held = value
        return value

    def assign(self, value: Any) -> Tensor:
        value = ops.cast(backend.tensor_of(value), "float32")
        if self.storage.is_running and self.held is not None:
            self.held = value
        else:
            self.write(self.format.pack(value, self.storage.dither([self], 0, self.shape)))
        return value


class View(keras.Variable):
    """Is a variable of the optimizer's, which acts as its float32 value during an update."""

    stored: Stored

    @property
    def is_unpacked(self) -> bool:
        stored = self.stored
        return stored.held is not None or (stored.storage.is_open and stored.format is not PLAIN)

    @property
    def value(self) -> Any:
        return self.stored.value() if self.is_unpacked else super().value

    @property
    def dtype(self) -> str:
        return "float32" if self.is_unpacked else str(super().dtype)

    @property
    def shape(self) -> Any:
        return super().shape if self.stored.held is None else self.stored.held.shape

    def assign(self, value: Any) -> Any:
        """At other times, floats are packed too. So a float32 state loads into codes."""
        self.stored.storage.note_assignment(self.stored)
        if self.is_unpacked or ("int" in self.dtype and _is_float(value)):
            return self.stored.assign(value)
        return super().assign(value)


class StandIn(View):
    """Stands for a model's weight in the rule. It has the weight's names and attributes."""

    is_unpacked = True

    def __init__(self, weight: Variable, stored: Stored) -> None:
        self.weight, self.stored = weight, stored

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("weight"), name)

    @property
    def name(self) -> str:
        return str(self.weight.name)


class Residual(keras.Variable):
    """Holds a weight's next bits. It also takes a residual of another width, or a float one."""

    stored: Stored

    def assign(self, value: Any) -> Any:
        dtype = dtype_of(value) if hasattr(value, "dtype") else self.dtype
        if dtype != self.dtype and isinstance(format := self.stored.format, WithResidual):
            value = format.residual_for(self.stored.read()[0], backend.tensor_of(value))
        return super().assign(value)

    # `tf.train.Checkpoint` refuses another dtype, so it gets float32, as format 2 has.

    def _serialize_to_tensors(self) -> dict[str, Tensor]:
        return {compat.VARIABLE_VALUE: ops.cast(self.value, "float32")}

    def _restore_from_tensors(self, tensors: dict[str, Tensor]) -> None:
        value = tensors[compat.VARIABLE_VALUE]
        are_whole = backend.known(ops.all(value == ops.round(value)))
        self.assign(ops.cast(value, self.dtype) if are_whole is None or are_whole else value)


def _is_float(value: Any) -> bool:
    return is_float(value if hasattr(value, "dtype") else np.asarray(value))


def weight_for(operand: Any) -> Variable:
    return operand.weight if isinstance(operand, StandIn) else operand
