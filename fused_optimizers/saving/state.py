"""Read and restore an optimizer's flat list of state: all of it, or none."""

import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from .. import compat
from ..backends.base.slices import GROUP
from ..backends.base.tensors import is_float
from ..core.formats import codes_in_a_file
from ..core.moments import with_buffer
from ..core.rules import rule_of, stock_rules
from ..core.statistics import BLANK
from ..core.views import Residual, View
from ..core.window import Window
from ..protocols import Optimizer, Variable
from ..warnings import AccumulationWarning
from . import lora, stock
from .header import VERSION, Header

Assignments = list[tuple[Variable, Any]]


@dataclass
class _DeferredState:
    """Holds a state that was loaded into an unbuilt optimizer, until its build."""

    scalars: list[Variable]  # these exist already, and hold their loaded values
    before: list[np.ndarray]  # what they held, in case the rest does not fit
    rest: list[np.ndarray]


def _array(value: Any) -> np.ndarray:
    return value if isinstance(value, np.ndarray) else np.array(keras.ops.convert_to_numpy(value))


def _have_the_shapes(arrays: list[np.ndarray], variables: list[Variable]) -> bool:
    return [array.shape for array in arrays] == [tuple(variable.shape) for variable in variables]


class State:
    """Checks a saved list of arrays against an optimizer, and assigns it if all of it fits."""

    def __init__(self, optimizer: Optimizer, window: Window, steps: int, tracks: bool) -> None:
        self._optimizer = optimizer
        self._window = window
        self._header = Header.of(optimizer, window.has_buffer).with_statistics(tracks)
        fields = [window.add_counter(*field) for field in self._header._asdict().items()]
        self.format_version = fields[0]
        if tracks:
            with_buffer(window, "`track_statistics`").track_statistics()
        self._own_scalars = len(window.variables)
        self._waiting: _DeferredState | None = None
        # The k that the user asked for. The variable may hold a checkpoint's by now, since
        # Keras's wrappers assign to it before we see the file.
        self.chosen_steps = steps
        # For the save or the load that a model has begun: LoRA's factors, and who takes them.
        self.factors: lora.Arrays = {}
        self.on_factors: Callable[[lora.Arrays], None] | None = None
        # The variables whose loaded state is to be cleared, once there is a build.
        self._to_reset: list[Variable] = []

    def save(self, store: Any) -> None:
        factors, self.factors = self.factors, {}
        for position, array in enumerate(self.arrays()):
            store[str(position)] = array
        for key, factor in factors.items():
            store[key] = factor

    def reset(self, variables: Sequence[Variable]) -> None:
        """Give these variables of the model the state with which a new optimizer would begin."""
        if self._optimizer.built:
            stock.reset(self._window, variables)
        else:
            self._to_reset += variables

    def arrays(self) -> Iterator[np.ndarray]:
        waiting = self._waiting
        for variable in waiting.scalars if waiting else self._optimizer.variables:
            yield np.array(variable.numpy())
        yield from waiting.rest if waiting else ()

    def require_nothing_waiting(self, call: str) -> None:
        if self._waiting:
            raise ValueError(
                f"`{call}` needs the loaded state, which waits for the optimizer to be built. "
                "Call `model.optimizer.build(model.trainable_variables)` first."
            )

    def restore(self, values: Sequence[Any]) -> None:
        """Take a list from `get_weights`."""
        arrays = [_array(value) for value in values]
        if Header.find(arrays) is None:
            raise self._mismatch(
                f"{len(self._optimizer.variables)} arrays from `get_weights()`",
                f"{len(arrays)} arrays without its format version. For a stock optimizer's "
                "state, use `fused_optimizers.accumulated(optimizer, k)`",
            )
        self._take(arrays, from_file=False)

    def load(self, store: Any) -> bool:
        """Take the store of a Keras file, also a stock optimizer's. Tell if it had any state."""
        on_factors, self.on_factors = self.on_factors, None
        keys = set(store.keys())
        factors = {key: _array(store[key]) for key in keys if key.startswith(lora.PREFIX)}
        has_state = self._load(store, keys - factors.keys())
        if on_factors:
            on_factors(factors)
        return has_state

    def _load(self, store: Any, keys: set[str]) -> bool:
        if not keys:  # the weights of a model that was not compiled
            if self._optimizer.built:
                warnings.warn(
                    f"The file holds no state for the optimizer '{self._optimizer.name}', which "
                    "keeps its own.",
                    AccumulationWarning,
                    stacklevel=3,
                )
            return False
        if keys != set(map(str, range(len(keys)))):
            raise self._mismatch("arrays numbered from 0", f"the keys {sorted(keys)}")
        arrays = [_array(store[str(position)]) for position in range(len(keys))]
        if Header.find(arrays) is None:
            self._check_writer(compat.saved_name(store))
        self._take(arrays, from_file=True)
        return True

    def after_build(self) -> None:
        waiting, self._waiting = self._waiting, None
        if stock.storage_of(self._optimizer):
            self._header = self._header.with_version(VERSION)
            if not waiting:
                self._note_version()
        if waiting:
            # The scalars are read again: the rate or k may have been set since the load.
            arrays = [np.array(variable.numpy()) for variable in waiting.scalars] + waiting.rest
            self._assign(list(zip(waiting.scalars, waiting.before, strict=True)))
            self._assign(self._match(arrays, self._variables_for(arrays)))
            self.reset(self._to_reset)
        self._to_reset = []

    def _take(self, arrays: list[np.ndarray], from_file: bool) -> None:
        header = Header.find(arrays)
        self._check_header(header)
        self._to_reset = []
        arrays = self._with_statistics_as_here(arrays)
        variables = self._variables_for(arrays)
        if not self._optimizer.built:
            count = len(variables)
            assignments = self._pair(arrays[:count], variables)
            before = [np.array(variable.numpy()) for variable in variables]
            self._waiting = (
                _DeferredState(variables, before, arrays[count:]) if arrays[count:] else None
            )
        elif from_file and self._saved_unbuilt(arrays):
            assignments = self._pair(arrays, variables[: len(arrays)])
        else:
            assignments = self._match(arrays, variables)
        steps = next((v for variable, v in assignments if variable is self._window.steps), None)
        if steps is not None and int(steps) != self.chosen_steps:
            warnings.warn(
                f"The checkpoint has accumulation_steps={int(steps)}, which replaces this "
                f"optimizer's {self.chosen_steps}. To change it, assign "
                "`fused_optimizers.unwrap(model.optimizer).accumulation_steps` after loading.",
                AccumulationWarning,
                stacklevel=4,
            )
            self.chosen_steps = int(steps)
        self._assign(assignments)
        if header is None and not self._optimizer.built:
            self._window.pending.assign(0)
        if header is None and self._window.statistics:
            self._assign(list(zip(self._window.statistics.variables, BLANK, strict=True)))

    def _with_statistics_as_here(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        """Add or drop the statistics' arrays to match this optimizer. They change no weight."""
        position, header = Header.position(arrays), Header.find(arrays)
        tracks = self._header.has_statistics
        if position is None or header is None or header.has_statistics == tracks:
            return arrays
        head = [*arrays[: position + 2], np.array(self._header.features)]
        rest = arrays[position + 3 :]
        return head + ([*map(np.asarray, BLANK), *rest] if tracks else rest[len(BLANK) :])

    def _variables_for(self, arrays: list[np.ndarray]) -> list[Variable]:
        if Header.find(arrays) is None:
            return stock.stock_variables(self._optimizer, self._window)
        return list(self._optimizer.variables)

    def _saved_unbuilt(self, arrays: list[np.ndarray]) -> bool:
        """Tell whether an unbuilt optimizer wrote the file, and this one has not trained either."""
        count = self._stock_scalars() + (0 if Header.find(arrays) is None else self._own_scalars)
        counters = (arrays[0], self._optimizer.iterations, self._window.pending)
        return len(arrays) == count and not any(_array(counter).any() for counter in counters)

    def _stock_scalars(self) -> int:
        """Count the variables that the stock optimizer has before its build."""
        return [v is self._window.steps for v in self._optimizer.variables].index(True)

    def _match(self, arrays: list[np.ndarray], variables: list[Variable]) -> Assignments:
        """Pair the arrays with a built optimizer's variables, which may store them otherwise."""
        header, storage = Header.find(arrays), stock.storage_of(self._optimizer)
        if header is None:
            self._refuse_unknown_arrays(len(arrays) - len(variables))
            assignments = [*self._pair(arrays, variables), (self._window.pending, 0)]
        else:
            own = storage.variables if storage else []
            others = stock.without(variables, own)
            start = [v is self._window.weight for v in others].index(True)
            end = start + max(len(arrays) - len(others), 0) * (header.version > 1)
            if _have_the_shapes(arrays[start:end], own):
                return self._pair(arrays, variables)
            state, further = self._unpacked(arrays[:start], others, arrays[start:end])
            assignments = self._pair(state + arrays[end:], others)
            if storage and _have_the_shapes(further, storage.for_16_bits):
                return assignments + self._pair(further, storage.for_16_bits)
        # The file has no residuals, or those of a model with other dtypes.
        return assignments + (storage.start_for(assignments) if storage else [])

    def _unpacked(
        self, state: list[np.ndarray], variables: list[Variable], further: list[np.ndarray]
    ) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Turn a file's codes into floats. Their scales, which end `further`, are taken off it."""
        coded = [
            n
            for n, (array, variable) in enumerate(zip(state, variables, strict=False))
            if array.dtype in ("int8", "uint8", "int16")
            and (is_float(variable) or isinstance(variable, View))
        ]
        groups = [(-(-state[n].size // GROUP),) for n in coded]
        kept = max(len(further) - len(coded), 0)
        if groups != [scales.shape for scales in further[kept:]]:
            raise self._mismatch("the scales of each array of 8-bit state", "other arrays")
        state = list(state)
        for n, scales in zip(coded, further[kept:], strict=True):
            pair = map(keras.ops.convert_to_tensor, (state[n], scales))
            codes = codes_in_a_file(self._optimizer, variables[n], state[n].dtype.name)
            state[n] = _array(codes.unpack(*pair))
        return state, further[:kept]

    def _refuse_unknown_arrays(self, surplus: int) -> None:
        if surplus and surplus == len(self._window.targets):
            raise ValueError(
                "The file has one more array per variable than this optimizer's stock class, and "
                "cannot tell whether they are an EMA, a momentum or the sums of "
                "`gradient_accumulation_steps`. The optimizer is unchanged. Load the file with the "
                "stock optimizer that wrote it, and convert that with "
                "`fused_optimizers.accumulated(optimizer, k)`; in a `LossScaleOptimizer`, it is "
                "the `inner_optimizer`."
            )

    def _pair(self, arrays: list[np.ndarray], variables: list[Variable]) -> Assignments:
        if len(arrays) != len(variables):
            raise self._mismatch(f"{len(variables)} arrays", f"{len(arrays)}")
        for position, (variable, array) in enumerate(zip(variables, arrays, strict=True)):
            shape, dtype = tuple(variable.shape), keras.backend.standardize_dtype(variable.dtype)
            is_whole = array.dtype.kind in "iu"
            converts = isinstance(variable, Residual) or (
                isinstance(variable, View) and not is_whole
            )
            has_the_kind = converts or is_whole == ("int" in dtype)
            if shape != array.shape or array.dtype.kind in "OSU" or not has_the_kind:
                raise self._mismatch(
                    f"array {position} ('{variable.name}') to be {dtype} of shape {shape}",
                    f"{array.dtype} of shape {array.shape}",
                )
            if variable is self._window.steps and array < 1:
                raise self._mismatch("accumulation_steps >= 1", f"{array}")
        return list(zip(variables, arrays, strict=True))

    def _assign(self, assignments: Assignments) -> None:
        stock.assign_all(assignments)
        self._note_version()

    def _note_version(self) -> None:
        """Put a built optimizer's own format version back, which a loaded state overwrites."""
        if self._optimizer.built:
            self.format_version.assign(self._header.format_version)

    def _check_header(self, header: Header | None) -> None:
        if header is not None and header.version > VERSION:
            raise self._mismatch(
                f"format version {VERSION}",
                f"the newer format version {header.version}. Upgrade fused_optimizers",
            )
        own = self._header
        if header and header.with_statistics(own.has_statistics).with_version(own.version) != own:
            raise self._mismatch(f"the state of {own.describe()}", header.describe())

    def _check_writer(self, name: str | None) -> None:
        """Refuse a stock file whose default name, such as "adamax_1", shows another rule."""
        stem = re.sub(r"_\d+$", "", name or "").replace("_", "").lower()
        writer = {rule.lower(): rule for rule in stock_rules()}.get(stem)
        rule = rule_of(type(self._optimizer))
        if writer and rule in stock_rules().values() and writer != rule.__name__:
            raise self._mismatch(f"the state of {rule.__name__}", f"that of {writer} ('{name}')")

    def _mismatch(self, expected: str, found: str) -> ValueError:
        return ValueError(
            f"The saved state does not fit {type(self._optimizer).__name__}, which is unchanged. "
            f"Expected {expected}; found {found}. To load only a model's weights, load them "
            "before `compile`."
        )
