"""What a step needs of memory, found without changing anything. This default watches tensors.

To read the real peak of one row would be simpler. But a row that does not fit would then pass the
limit, and on a CPU the system ends such a process without an error to catch.
"""

import ctypes
import math
import platform
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import keras

from ...protocols import Model, Variable
from .step import Execution
from .tensors import has_rows


class Stop(BaseException):
    """Ends a dry run. Keras's layers reword an `Exception`, and a user's step may catch one."""


class Footprint:
    """Records the tensors of one step, as they are made and freed."""

    def __init__(self, budget: float = math.inf) -> None:
        self.budget, self.live, self.peak = budget, 0, 0
        self._events: list[tuple[tuple[int, ...], int]] = []

    def change(self, shape: Sequence[int], size: int) -> None:
        self._events.append((tuple(shape), size))
        self.live += size
        self.peak = max(self.peak, self.live)

    def watch(self, holder: Any, shape: Sequence[int], size: int) -> None:
        self.change(shape, size)
        weakref.finalize(holder, self.change, shape, -size)

    def scaled(self, factor: float, other: "Footprint | None") -> float:
        """Return the peak at `factor` times the rows. Shapes that `other` has too do not grow."""
        counts = [
            Counter(shape for shape, size in f._events if size > 0) for f in (self, other) if f
        ]
        live = peak = 0.0
        for shape, size in self._events:
            is_fixed = other is not None and counts[0][shape] == counts[1][shape]
            live += size if is_fixed else size * factor
            peak = max(peak, live)
        return peak


@dataclass
class StepSetting:
    """Describes one kind of step to the memory estimator."""

    model: Model
    # Those that it updates through, and whether they are stock ones.
    optimizers: list[Any]
    is_stock: bool
    # Whether its calls are cut.
    cuts: bool
    # Functions of a size and the step's arguments. One is the split step. The other lets only so
    # many rows through the networks, and makes no update.
    split_step: Callable[..., Any]
    sampled_step: Callable[..., Any]


def return_freed_memory() -> None:
    """Have glibc give back what it keeps of freed memory, which counts as the process's."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def trimming_the_heap(seconds: float = 0.25) -> Iterator[None]:
    """Return freed memory repeatedly, or a step would run on top of what its compiler freed."""

    def repeat() -> None:
        while not is_done.wait(seconds):
            return_freed_memory()

    is_done = threading.Event()
    threading.Thread(target=repeat, daemon=True).start()
    try:
        yield
    finally:
        is_done.set()


def bytes_of(variables: Sequence[Variable]) -> int:
    return sum(math.prod(v.shape) * (8 if "64" in v.dtype else 4) for v in variables)


class MemoryEstimator:
    """Estimates what one kind of step needs for one batch. All sizes are those of one device."""

    # What the update holds beside the gradients, in copies of the weights.
    update_copies = 1.0
    # What the allocator holds for each byte of live activations, since its heap has holes.
    slack_on_cpu = 1.75

    def __init__(self, setting: StepSetting, batch: Any, state: Any) -> None:
        self._setting, self._model, self._batch, self._state = setting, setting.model, batch, state
        self.devices = 1
        # The most memory that the dry runs themselves have held.
        self.took = 0.0

    @staticmethod
    def is_out_of_memory(error: Exception) -> bool:
        return isinstance(error, MemoryError)

    @staticmethod
    def may_repeat(setting: StepSetting, execution: Execution) -> bool:
        """Tell whether a step that has run out of memory can be run again."""
        return True

    def shapes(self) -> list[tuple[int, ...]]:
        arrays = filter(has_rows, keras.tree.flatten(self._batch))
        return [tuple(size or 0 for size in leaf.shape) for leaf in arrays]

    def device_memory(self) -> tuple[float, float] | None:
        """Return an accelerator's bytes in use and its capacity, or `None` on a CPU."""
        raise NotImplementedError

    def reserve(self) -> float:
        """Return the bytes to keep free for the compiler, which has yet to run."""
        return 0.0

    def need(self, size: int, room: float) -> float:
        """Return the bytes that the step adds. No dry run takes more than `room`."""
        self._room = room
        one, two = self._footprints
        weights = bytes_of(self._model.trainable_variables) if self._setting.optimizers else 0
        if one.peak > room:
            return one.peak + weights
        slack = 1.5 if self.device_memory() else self.slack_on_cpu
        peak = two.scaled(size * slack / 2, one) if two else one.scaled(size * slack, None)
        phases = peak + weights, (1 + self.update_copies) * weights
        return max(phases) + min(phases) / 3  # one cannot use all that the other has freed

    @cached_property
    def _footprints(self) -> tuple[Footprint, Footprint | None]:
        one = self._measure(1, self._room)
        has_two = 2 * one.peak <= self._room and self.shapes()[0][0] > 1
        return one, self._measure(2, self._room) if has_two else None

    def _measure(self, rows: int, budget: float) -> Footprint:
        raise NotImplementedError
