"""Keeps 16-bit weights and 8-bit state in their stored form, and runs an update's stages on them.

A stage unpacks a slice, runs the rule on it in float32, and packs it again.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import keras
import numpy as np
from keras import ops

from .. import compat
from ..backends import backend
from ..backends.base.slices import GROUP
from ..backends.base.tensors import dtype_of
from ..compat import is_overwritten, name_of
from ..protocols import Operand, Optimizer, Tensor, Variable
from ..shadowing import shadowed
from . import formats
from .formats import PLAIN, Codes, Format, Mirrored, WithResidual
from .views import Residual, StandIn, Stored, View, weight_for

# Smaller variables keep float32 state. They hold few of a model's weights.
_LEAST_FOR_CODES = 4096
# The names of the scales begin so.
SCALES = "state_scales_"


def has_16_bits(variable: Variable) -> bool:
    return dtype_of(variable) in ("float16", "bfloat16") and not is_overwritten(variable)


def _has_codes(weight: Variable, bits: int) -> bool:
    return bits == 8 and math.prod(weight.shape) >= _LEAST_FOR_CODES and not is_overwritten(weight)


def is_stored(weight: Variable, bits: int) -> bool:
    return has_16_bits(weight) or _has_codes(weight, bits)


def format_of(optimizer: Any, weight: Variable, name: str | None, bits: int) -> Format:
    """Return the format of the weight's state of this name, or for `None` of the weight itself."""
    if name is None or name == "average":
        if not has_16_bits(weight):
            return PLAIN
        if name:
            return Mirrored(dtype_of(weight))
        residual = "int32" if backend.is_split_over_ranks(weight) else "int16"
        return WithResidual(dtype_of(weight), "int8" if _has_codes(weight, bits) else residual)
    return formats.codes_for(optimizer, name) if _has_codes(weight, bits) else PLAIN


def _zeros_like(variable: Variable, dtype: str, name: str) -> Any:
    options = {"trainable": False, "autocast": False, "layout": compat.layout_of(variable)}
    with backend.beside(variable):
        return keras.Variable("zeros", tuple(variable.shape), dtype, name=name, **options)


class Storage:
    """Holds the stored form of an optimizer's weights and state. All dicts go by position."""

    def __init__(self, optimizer: Optimizer, weights: Sequence[Variable], bits: int) -> None:
        self._optimizer, self._bits, self._all = optimizer, bits, list(weights)
        # Whether views act as float32; whether `run` is running; whether the rule is being built.
        self.is_open = self.is_running = self._is_building = False
        # A further number for the dither, where state is packed several times in a window.
        self.micro_batch: Any = 0
        self.weights: dict[int, Stored] = {}
        self.moments: dict[int, list[Stored]] = {}
        self.averages: dict[int, Stored] = {}
        for i, weight in enumerate(weights):
            if is_stored(weight, bits):
                self.weights[i], self.moments[i] = self._stored_weight(weight), []
        self._positions = {id(self._all[i]): i for i in self.weights}
        # The rule updates these: each weight, or a stand-in for a 16-bit one.
        self.operands = [
            StandIn(x, self.weights[i]) if has_16_bits(x) else x for i, x in enumerate(weights)
        ]
        self._codes: list[Stored] = []

    def _stored_weight(self, weight: Variable) -> Stored:
        if dtype_of(weight) not in ("float32", "float16", "bfloat16") or (
            _has_codes(weight, self._bits) and backend.is_split_over_ranks(weight)
        ):
            raise ValueError(
                "`state_bits=8` serves float32, bfloat16 and float16 weights, and on torch only "
                f"those that are not sharded. Leave it out. Received: the {dtype_of(weight)} "
                f"weight '{name_of(weight)}'"
            )
        stored = Stored(self, format_of(self._optimizer, weight, None, self._bits), [weight])
        if isinstance(stored.format, WithResidual):
            residual = _zeros_like(weight, stored.format.residual, "residual")
            compat.set_path(residual, name_of(weight))
            stored.variables.append(_as(Residual, residual, stored))
        return stored

    # The build

    @contextmanager
    def building(self) -> Iterator[None]:
        """Build the rule in this block. The further variables are listed after the rule's own."""
        with shadowed(self, _is_building=True), self.open():
            yield
        for variable in self.variables:
            compat.track(self._optimizer, variable)

    def add_state(
        self,
        add: Callable[..., Any],
        reference_variable: Variable,
        name: str | None = None,
        initializer: Any = "zeros",
    ) -> Variable:
        """Serve `add_variable_from_reference`. State that comes after the build is float32."""
        weight = weight_for(reference_variable)
        if (i := self._positions.get(id(weight))) is None:
            return add(weight, name, initializer)
        variable = add(compat.with_dtype(weight, "float32"), name, initializer)
        if not self._is_building:
            return variable
        # Keras makes its EMA first. A rule may have state of its own with that name.
        is_ema = name == "average" and self._optimizer.use_ema and i not in self.averages
        kind = name if name and (is_ema or name != "average") else ""
        format = format_of(self._optimizer, weight, kind, self._bits)
        stored = Stored(self, format, [variable])
        with keras.name_scope(self._optimizer.name, caller=self._optimizer), backend.beside(weight):
            if isinstance(format, Mirrored):
                rounded = variable.name.removesuffix("average") + "rounded_average"
                stored.variables.append(_zeros_like(weight, format.dtype, rounded))
            elif isinstance(format, Codes):
                self._add_codes(stored, format, is_zero=initializer == "zeros")
        if is_ema:
            self.averages[i] = stored
        else:
            self.moments[i].append(stored)
        return _as(View, variable, stored)

    def _add_codes(self, stored: Stored, format: Codes, is_zero: bool) -> None:
        [variable], groups = stored.variables, -(-math.prod(stored.shape) // GROUP)
        first = None if is_zero else format.pack(backend.snapshot(variable), formats.NEAREST)
        compat.make_anew(variable, format.dtype)
        # A layout map must not take the scales for the weight, so they do not have its name.
        name = f"{SCALES}{len(self._codes)}"
        stored.variables.append(
            keras.Variable("zeros", (groups,), "float32", trainable=False, name=name)
        )
        self._codes.append(stored)
        if first:
            stored.write(first)

    def note_assignment(self, stored: Stored) -> None:
        """Keep in float32 what the rule assigns in its build, since that is a copy of a weight."""
        if self._is_building and self.is_open and stored in self._codes:
            self._codes.remove(stored)
            stored.format, stored.held, stored.variables = PLAIN, None, stored.variables[:1]
            compat.make_anew(stored.variables[0], "float32")

    @property
    def for_16_bits(self) -> list[Variable]:
        """The residuals, and then the rounded averages."""
        return [
            v for x in (*self.weights.values(), *self.averages.values()) for v in x.variables[1:]
        ]

    @property
    def variables(self) -> list[Variable]:
        return self.for_16_bits + [stored.variables[1] for stored in self._codes]

    # The update

    def operand_for(self, weight: Variable) -> Variable:
        i = self._positions.get(id(weight))
        return weight if i is None else self.operands[i]

    @contextmanager
    def open(self) -> Iterator[None]:
        """Make the views act as float32 in this block."""
        with shadowed(self, is_open=True):
            try:
                yield
                self.release(*self.weights)
            finally:
                for stored in self._of(*self.weights):
                    stored.held = None

    def _of(self, *positions: int) -> Iterator[Stored]:
        for i in (i for i in positions if i in self.weights):
            yield from (self.weights[i], *self.moments[i], *filter(None, [self.averages.get(i)]))

    def release(self, *positions: int) -> None:
        """Pack what a rule has read of these weights and their state, and may have changed."""
        for stored in self._of(*positions):
            if stored.held is not None:
                stored.assign(stored.held)

    def dither(self, packed: Sequence[Stored], start: Any, shape: tuple[int, ...]) -> Operand:
        if not (self.is_open and any(stored.format.is_dithered for stored in packed)):
            return formats.NEAREST
        updates = ops.cast(backend.tensor_of(self._optimizer.iterations), "int32")
        return formats.dither(start, shape, updates + ops.cast(self.micro_batch, "int32") * 7919)

    def run(
        self,
        function: Callable[..., Any],
        changed: Sequence[Stored],
        read: Sequence[Stored] = (),
        tensors: Sequence[Tensor] = (),
        *,
        is_elementwise: bool,
        guard: Tensor | None = None,
    ) -> None:
        """Unpack these arrays of one weight, call `function(*tensors)`, and pack those it changes.

        If the function `is_elementwise`, that goes a slice at a time. Unless the `guard` holds, the
        stored values stay.
        """
        for stored in (x for x in (*changed, *read) if x.held is not None):
            stored.assign(stored.held)

        def on_slice(start: Any, arrays: list[Tensor]) -> list[Tensor]:
            given = iter(arrays)
            with ExitStack() as stack:
                for stored in (*changed, *read):
                    held = stored.format.unpack(*(next(given) for _ in stored.variables))
                    stack.enter_context(shadowed(stored, held=held))
                with shadowed(self, is_running=True):
                    function(*given)
                dither = self.dither(changed, start, tuple(arrays[0].shape))
                new = [x for stored in changed for x in stored.format.pack(stored.value(), dither)]
            if guard is None:
                return new
            return [ops.where(guard, x, old) for x, old in zip(new, arrays, strict=False)]

        with backend.after(backend.progress()):  # a graph would unpack all weights at once
            arrays = [x for stored in (*changed, *read) for x in stored.read()] + list(tensors)
            count = sum(len(stored.variables) for stored in changed)
            if is_elementwise and not compat.is_sharded(changed[0].variables[0]):
                results = iter(backend.in_slices(on_slice, arrays, count))
            else:
                results = iter(on_slice(0, arrays))
            for stored in changed:
                stored.write([next(results) for _ in stored.variables])

    def take_average(self, position: int) -> None:
        weight, average = self.weights[position], self.averages[position]
        self.run(lambda: weight.assign(average.value()), [weight], [average], is_elementwise=True)

    # Saving

    def as_in_stock(self, variables: Sequence[Variable]) -> list[Variable]:
        """Return these variables of the optimizer, with each EMA replaced by its rounded copy."""
        rounded = {id(x.variables[0]): x.variables[-1] for x in self.averages.values()}
        return [rounded.get(id(variable), variable) for variable in variables]

    def start_for(self, assignments: Sequence[tuple[Variable, Any]]) -> list[tuple[Variable, Any]]:
        """Return the further assignments for a loaded state that has no residuals."""
        given = {id(variable): value for variable, value in assignments}
        residuals = (v for stored in self.weights.values() for v in stored.variables[1:])
        averages = (x.variables for x in self.averages.values() if x.variables[1:])
        zeros = [(v, np.zeros(v.shape, v.dtype)) for v in residuals]
        return zeros + [(rounded, given[id(exact)]) for exact, rounded in averages]


def _as(cls: type, variable: Any, stored: Stored) -> Variable:
    """Give a variable that Keras has made, named and placed one of the classes above."""
    vars(variable)["stored"] = stored
    variable.__class__ = cls
    return variable
