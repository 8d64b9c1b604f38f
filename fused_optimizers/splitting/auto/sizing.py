"""Find the largest micro-batch that fits, and a smaller one if memory runs out all the same."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import keras

from ... import compat
from ...backends import MemoryEstimator, devices
from ...backends.base import memory as base
from ...backends.base.memory import StepSetting
from ...backends.base.step import Execution
from ...protocols import Model
from . import memory

_REMEDIES = (
    "`recompute` and `positions` were tried where they serve. Shorter inputs and mixed precision "
    "save more activations. LoRA, frozen layers and an optimizer with less state save the rest."
)
_FEWER_BITS = (
    "`AdamAccumulated(1, state_bits=8)` and our other classes keep the moments in a quarter of the "
    "memory, which changes the result a little. "
)


def largest_that_fits(start: int, rows: int, excess: Callable[[int], float]) -> int:
    """Find a size up to `start` without `excess`, preferably a divisor of `rows`; else 0.

    `excess(0)` is known without measuring. Memory grows about linearly with the size, so each
    next size is where the line through the last two crosses the limit.
    """
    size, last = start, (0, excess(0))
    for tries in range(start):
        if (over := excess(size)) <= 0:
            return size
        if size == 1:
            break
        slope = (over - last[1]) / (size - last[0])
        crossing = size - over / slope if 0 < slope < math.inf else size / 2
        last, size = (size, over), max(int(min(crossing, size / 2 if tries > 1 else size - 1)), 1)
        least = min(math.ceil(2 * size / 3), math.ceil(rows / math.ceil(rows / size)))
        size = next((d for d in range(size, least - 1, -1) if rows % d == 0), size)
    return 0


class Sizer:
    """Holds a size for each kind of step, since only training keeps its activations."""

    def __init__(self, model: Model, memory_limit: int | None) -> None:
        self._model, self._memory_limit = model, memory_limit
        self._sizes: dict[str, int] = {}
        # The steps whose size was set by memory, not by their batch.
        self._limited: set[str] = set()
        # By step: the shapes of the batches that have been tried.
        self._tried: dict[str, list[list[tuple[int, ...]]]] = defaultdict(list)
        # The process's memory outside any step, and the most that a step has needed.
        self._floor, self._reusable = math.inf, 0.0
        self._updating: Any = None

    def size_for(self, name: str) -> int | None:
        return self._sizes.get(name)

    @property
    def size(self) -> int | None:
        """The size for training, or until there is one, that of another step."""
        return self._sizes.get("train_step") or next(iter(self._sizes.values()), None)

    # Before a batch

    def prepare(self, name: str, setting: StepSetting, execution: Execution) -> None:
        """Try each batch that is larger, in any dimension, than those before it."""
        for batch in execution.batches:
            estimator = MemoryEstimator(setting, batch, execution.state)
            shapes = estimator.shapes()
            if shapes and not any(_covers(earlier, shapes) for earlier in self._tried[name]):
                self._search(name, setting, estimator)
                self._tried[name].append(shapes)
            self._sizes.setdefault(name, 1)  # the step will say what is wrong

    def forget(self, name: str) -> None:
        """Drop the size of a step that has changed, so that it gets a new search."""
        self._tried.pop(name, None)
        self._sizes.pop(name, None)
        self._limited.discard(name)

    def _search(self, name: str, setting: StepSetting, estimator: base.MemoryEstimator) -> None:
        rows = max(estimator.shapes()[0][0], 1)
        needs: dict[int, float] = {0: 0.0}
        most = self._memory(estimator)[1]
        # On a CPU, the process holds what all its devices do.
        copies = 1 if estimator.device_memory() else estimator.devices

        def beside() -> float:
            state = memory.of_unbuilt_state(self._model, setting.optimizers) * copies
            return self._memory(estimator)[0] + state + estimator.reserve()

        def excess(size: int) -> float:
            if size not in needs:
                try:
                    needs[size] = copies * estimator.need(size, (most - beside()) / copies)
                except Exception as error:
                    if not estimator.is_out_of_memory(error):
                        raise
                    needs[size] = math.inf
                self._reusable = max(self._reusable, estimator.took)
            return beside() + needs[size] - most

        self._floor = min(self._floor, self._memory(estimator)[0])
        start = min(rows, self._sizes[name]) if name in self._limited else rows
        if not (size := largest_that_fits(start, rows, excess)):
            needed = beside() + needs[1]
            amount = f"about {needed / 1e6:,.0f} MB" if math.isfinite(needed) else "more"
            optimizers = [x for each in setting.optimizers for x in compat.inner_optimizers(each)]
            has_32_bits = optimizers and all(getattr(x, "state_bits", 32) == 32 for x in optimizers)
            raise MemoryError(
                f"Not even one row fits: this `{name}` needs {amount} for one, of which "
                f"{beside() / 1e6:,.0f} MB are the weights, the optimizer's state and what else is "
                f"held, and the limit is {most / 1e6:,.0f} MB. {_REMEDIES} "
                f"{_FEWER_BITS if has_32_bits else ''}The estimate is cautious: "
                "`split_batches(model, 1)` does without it."
            )
        self._floor, self._reusable = beside(), max(self._reusable, needs[size])
        if size < start:
            self._limit(name, size)
        elif name not in self._limited:
            self._sizes[name] = max(size, self._sizes.get(name, 0))

    def _memory(self, estimator: base.MemoryEstimator) -> tuple[float, float]:
        """Return the bytes in use outside a step, and the most that there may be."""
        if on_device := estimator.device_memory():
            used, most = on_device
        else:
            used, free = memory.of_process()
            ranks = compat.ranks_of(self._model)
            most = used + free / (ranks.size() if ranks and not self._memory_limit else 1)
            # Allocators keep what earlier steps have freed, and use it again.
            used -= min(max(used - self._floor, 0), self._reusable)
        return used, min(most, self._memory_limit or math.inf)

    def _limit(self, name: str, size: int) -> None:
        self._sizes[name] = size
        self._limited.add(name)

    def agree(self, name: str) -> None:
        if not (least := devices.least(self._model, self._sizes[name])):
            raise MemoryError(f"Not even one row fits on another rank. {_REMEDIES}")
        if least < self._sizes[name]:
            self._limit(name, least)

    # A batch that runs out of memory all the same

    def begin(self, trains: bool) -> None:
        """Clear the update's mark before a batch. Once that is set, there is no second try."""
        if trains and self._updating is None and keras.backend.backend() != "jax":
            with devices.variable_scope(self._model):
                self._updating = keras.Variable(
                    0.0, trainable=False, aggregation="only_first_replica"
                )
        if self._updating is not None:
            self._updating.assign(0.0)

    def mark_the_update(self) -> Any:
        """Note, inside the step, that its update begins. A graph's must wait for the result."""
        if self._updating is None:
            return None
        self._updating.assign(1.0)
        return keras.ops.convert_to_tensor(self._updating) + 0

    def halve(
        self,
        name: str,
        setting: StepSetting,
        execution: Execution,
        error: Exception,
        shrink_one_row: Callable[[], bool],
    ) -> bool:
        """Halve the size after an error, and tell whether to run the batch again."""
        has_written = self._updating is not None and bool(self._updating.numpy())
        if name not in self._sizes or has_written or not MemoryEstimator.is_out_of_memory(error):
            return False
        if not MemoryEstimator.may_repeat(setting, execution):
            return False
        state, batches = execution.state, execution.batches
        rows = max(MemoryEstimator(setting, batch, state).shapes()[0][0] for batch in batches)
        if (size := min(self._sizes[name], rows)) <= 1 and not shrink_one_row():
            error.add_note(f"Not even one row fits. {_REMEDIES}")
            return False
        self._limit(name, max(size // 2, 1))
        return True


def _covers(large: list[tuple[int, ...]], small: list[tuple[int, ...]]) -> bool:
    sizes = [[size for shape in shapes for size in shape] for shapes in (large, small)]
    return len(sizes[0]) == len(sizes[1]) and all(a >= b for a, b in zip(*sizes, strict=True))
