"""The forms in which float32 numbers are stored, each as a pair of functions on tensors.

`pack` takes a dither in [0, 1), adds it, and rounds down. So a step that is smaller than the gap
between two codes counts on average, where rounding to the nearest would lose it every time.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np
from keras import ops

from ..backends import backend
from ..backends.base.slices import GROUP
from ..backends.base.tensors import dtype_of, is_float
from ..protocols import Operand, Tensor, Variable
from .rules import stock_rules

math_ops = backend.math_ops
NEAREST = 0.5
# 2**32 over the plastic number and over its square, as int32: the R2 low-discrepancy sequence.
_BY_PLACE, _BY_STEP = -1052792407, -1847521883
_SMALLEST, _LARGEST = 2.0**-100, 2.0**127


def dither(start: Any, shape: tuple[int, ...], step: Tensor) -> Tensor:
    """Return a number in [0, 1) for each place from `start` on. It needs no seed."""
    places = ops.reshape(ops.arange(math.prod(shape), dtype="int32"), shape)
    turns = (places + ops.cast(start, "int32")) * _BY_PLACE + ops.cast(step, "int32") * _BY_STEP
    return ops.cast(turns & -(2**16), "float32") * 2.0**-32 + 0.5


class Format:
    """Stores a number as it is."""

    def unpack(self, *stored: Tensor) -> Tensor:
        return stored[0]

    def pack(self, value: Tensor, dither: Operand) -> list[Tensor]:
        return [value]

    @property
    def is_dithered(self) -> bool:
        return False

    @property
    def bytes(self) -> float:
        """What one number takes."""
        return 4


PLAIN = Format()


def _power_of_two(value: Tensor) -> Tensor:
    """Return the largest that is not above the value's magnitude."""
    return backend.bitcast(backend.bitcast(value, "int32") & 0x7F800000, "float32")


def _gap(value: Tensor, dtype: str) -> Tensor:
    """Return the distance between two numbers of a 16-bit type that have this value's exponent."""
    limits = ml_dtypes.finfo(dtype)
    return math_ops.clip(
        _power_of_two(value), max(float(limits.tiny), _SMALLEST), _LARGEST
    ) * float(limits.eps)


@dataclass(frozen=True)
class WithResidual(Format):
    """Stores a 16-bit weight, and an integer residual that holds the next bits.

    The residual counts parts of the gap to the next weight, so it stays within the rounding of any
    weight that the user assigns.
    """

    dtype: str
    # The residual's dtype. An int32 one holds 16 bits too.
    residual: str

    @property
    def bits(self) -> int:
        return 8 if self.residual == "int8" else 16

    @property
    def is_dithered(self) -> bool:
        return self.bits < 16

    @property
    def bytes(self) -> float:
        return 2 + np.dtype(self.residual).itemsize

    def unpack(self, *stored: Tensor) -> Tensor:
        weight, residual = (ops.cast(x, "float32") for x in stored)
        share = residual * 2.0**-self.bits
        # Just below a power of two, the gap is half as wide.
        return weight + share * _gap(weight + share * _gap(weight, self.dtype), self.dtype)

    def pack(self, value: Tensor, dither: Operand) -> list[Tensor]:
        """Round by arithmetic, since a compiler may skip a cast to 16 bits and back."""
        gap, parts = _gap(value, self.dtype), 2.0**self.bits
        below = math_ops.floor(gaps := value / gap)
        residual = math_ops.floor(
            (gaps - below) * parts + (dither if self.is_dithered else NEAREST)
        )
        is_above = ops.cast(residual >= parts / 2, "float32")
        weight = ops.cast((below + is_above) * gap, self.dtype)
        return [weight, ops.cast(residual - is_above * parts, self.residual)]

    def residual_for(self, weight: Tensor, other: Tensor) -> Tensor:
        """Convert a residual of another dtype, or a float that is added to the weight."""
        bits = None if is_float(other) else WithResidual(self.dtype, dtype_of(other)).bits
        weight, other = (ops.cast(x, "float32") for x in (weight, other))
        share = other * 2.0**-bits if bits else other / _gap(weight + other, self.dtype)
        half = 2.0 ** (self.bits - 1)
        residual = ops.minimum(ops.round(share * (2 * half)), half - 1)
        return ops.cast(ops.where(math_ops.abs(share) <= 0.5, residual, 0.0), self.residual)


@dataclass(frozen=True)
class Mirrored(Format):
    """Stores a float32 number and its rounded copy. What the user assigns to the copy counts."""

    dtype: str

    @property
    def bytes(self) -> float:
        return 6

    def unpack(self, *stored: Tensor) -> Tensor:
        exact, copy = stored[0], ops.cast(stored[1], "float32")
        return ops.where(math_ops.abs(exact - copy) <= _gap(copy, self.dtype) / 2, exact, copy)

    def pack(self, value: Tensor, dither: Operand) -> list[Tensor]:
        return [value, ops.cast(value, self.dtype)]


def _grouped(x: Tensor) -> Tensor:
    """Put each group on the last axis. Leading axes stay, so that a sharded one needs no gather."""
    shape = tuple(x.shape)
    if lacking := -math.prod(shape) % GROUP:
        return ops.reshape(ops.pad(ops.ravel(x), [(0, lacking)]), (-1, GROUP))
    kept = max(n for n in range(len(shape)) if math.prod(shape[n:]) % GROUP == 0)
    return ops.reshape(x, (*shape[:kept], -1, GROUP))


def _ungrouped(groups: Tensor, shape: Any) -> Tensor:
    size = math.prod(shape := tuple(shape))
    return ops.reshape(ops.ravel(groups)[:size] if size % GROUP else groups, shape)


@dataclass(frozen=True)
class Codes(Format):
    """Stores an integer code for each number, and a scale for each group.

    A code is a root of the number's share of the scale, so that small numbers get codes too. The
    defaults suit any state: they span nine decades, and only zero has the code zero.
    """

    dtype: str = "int8"
    # How many square roots are taken.
    roots: int = 2
    # The smallest code of a number that is not zero.
    least: float = 1.0
    # In place of the dither: 0 rounds each magnitude down, and 1 rounds it up.
    rounding: float | None = None

    @property
    def is_dithered(self) -> bool:
        return self.rounding is None

    @property
    def bytes(self) -> float:
        return np.dtype(self.dtype).itemsize + 4 / GROUP

    @property
    def _most(self) -> float:
        return float(np.iinfo(self.dtype).max)

    def unpack(self, *stored: Tensor) -> Tensor:
        share = _grouped(ops.cast(stored[0], "float32")) * (1 / self._most)
        for _ in range(self.roots):
            share = share * (share if self.dtype == "uint8" else math_ops.abs(share))
        return _ungrouped(share * ops.reshape(stored[1], (*share.shape[:-1], 1)), stored[0].shape)

    def pack(self, value: Tensor, dither: Operand) -> list[Tensor]:
        magnitudes = math_ops.abs(_grouped(value))
        # A power of two seldom changes, so a number that stays is not rounded anew. NaN passes.
        largest = ops.max(magnitudes, -1, keepdims=True)
        scales = 2 * math_ops.clip(_power_of_two(largest), 2.0**-120, _LARGEST / 4) + 0 * largest
        share = _ungrouped(magnitudes * (1 / scales), value.shape)
        for _ in range(self.roots):
            share = math_ops.sqrt(share)
        codes = math_ops.floor(
            share * self._most + (dither if self.rounding is None else self.rounding)
        )
        codes = math_ops.clip(codes, self.least, self._most) * math_ops.sign(value)
        return [ops.cast(codes, self.dtype), ops.ravel(scales)]


# A rule divides a first moment by the root of a second. So that root has the same codes, twice as
# fine, and a floor above the coarse ones, where rounding down would make a rare word jump.
_FIRST, _SECOND = Codes(least=0.0), Codes("uint8", roots=3, least=16.0)
# The formats of the state of Keras's rules, by the rule and the state's name. The first one counts.
_OF_STATE = {
    # The rule takes the root of `velocity - average_gradient**2`, which must not fall below zero.
    ("centered", "velocity"): Codes("int16", rounding=1.0),
    ("centered", "average_gradient"): Codes("int16", rounding=0.0),
    # This gives the weight itself, and nothing damps its roundings.
    ("Ftrl", "linear"): Codes("int16", roots=0),
    # This is a second copy of the weight.
    ("ScheduleFreeAdamW", "momentum"): Codes("int16", roots=0),
    ("Adamax", "norm"): replace(_SECOND, roots=2),
    ("Adam", "velocity_hat"): _SECOND,
    ("Ftrl", "accumulator"): _SECOND,
    ("Adagrad", "accumulator"): _SECOND,
    ("Adadelta", "accumulated_grad"): _SECOND,
    ("Adadelta", "accumulated_delta_var"): _SECOND,
    **{(rule, "momentum"): _FIRST for rule in ("Adam", "Adamax", "Nadam", "Lamb", "Muon")},
    **{
        (rule, "velocity"): _SECOND
        for rule in ("Adam", "Nadam", "Lamb", "Muon", "RMSprop", "Adafactor", "ScheduleFreeAdamW")
    },
}


def _known_to(optimizer: Any) -> list[tuple[str, Codes]]:
    kinds = [base.__name__ for base in type(optimizer).__mro__ if base in stock_rules().values()]
    kinds += ["centered"] * ("RMSprop" in kinds and bool(optimizer.centered))
    return [(name, codes) for (kind, name), codes in _OF_STATE.items() if kind in kinds]


def codes_for(optimizer: Any, name: str) -> Codes:
    """Return the format of the state that the rule adds under this name."""
    return next((codes for own, codes in _known_to(optimizer) if own == name), Codes())


def codes_in_a_file(optimizer: Any, variable: Variable, dtype: str) -> Codes:
    """Return the format of saved codes for this variable, whose name ends in that of its state."""
    known = (codes for name, codes in _known_to(optimizer) if variable.name.endswith(name))
    return next((codes for codes in known if codes.dtype == dtype), Codes())
