"""`split_batches(model, "auto")`: find a size that fits, and a smaller one when it stops to."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import keras

from ... import compat
from ...backends import backend
from ...protocols import Model
from ...shadowing import wrapped
from ..frameworks import framework
from ..frameworks.runner import snapshot
from ..frameworks.trial import Piece, Setting, Trial
from . import limits, memory

_logger = logging.getLogger("fused_optimizers")
_REMEDIES = (
    "Shorter inputs, `keras.RematScope` and mixed precision save activations. LoRA, frozen layers "
    "and an optimizer with less state save the rest."
)


def largest_that_fits(start: int, rows: int, excess: Callable[[int], float]) -> int:
    """A size up to `start` without `excess`, and preferably a divisor of `rows`; else 0.

    `excess(0)` is known without a trial. Memory grows about linearly with the size, so each
    trial is where the line through the last two crosses the limit.
    """
    size, last = start, (0, excess(0))
    for trials in range(start):
        if (over := excess(size)) <= 0:
            return size
        if size == 1:
            break
        slope = (over - last[1]) / (size - last[0])
        hope = size - over / slope if 0 < slope < math.inf else size / 2
        last, size = (size, over), max(int(min(hope, size / 2 if trials > 1 else size - 1)), 1)
        least = min(math.ceil(2 * size / 3), math.ceil(rows / math.ceil(rows / size)))
        size = next((d for d in range(size, least - 1, -1) if rows % d == 0), size)
    return 0


class Sizer:
    """Holds a size for each kind of step, since only training keeps its activations."""

    def __init__(self, model: Model, memory_limit: int | None, whole_batch_loss: bool) -> None:
        self._model, self._memory_limit, self._whole = model, memory_limit, whole_batch_loss
        self._sizes: dict[str, int] = {}
        # The steps whose size was set by memory, not by their batch.
        self._limited: set[str] = set()
        self._reported: int | None = None
        # The process's memory outside any step, and the most that a step has needed.
        self._floor, self._reusable = math.inf, 0.0
        self._updating: Any = None

    def size_for(self, name: str) -> int | None:
        return self._sizes.get(name)

    def cuts(self, name: str) -> bool:
        return name in self._limited

    @property
    def size(self) -> int | None:
        """That of training, once there is one."""
        return self._sizes.get("train_step") or next(iter(self._sizes.values()), None)

    def fitting(
        self, name: str, step: Callable[..., Any], make: Callable[[], Callable[..., Any]]
    ) -> Callable[..., Any]:
        """In place of the function that `make` compiles for this step at the present size."""
        model = self._model
        optimizers = list(limits.optimizers_in(model).values()) if name == "train_step" else []
        setting = Setting(model, name, step, optimizers, self._whole, partial(self._at_size, name))
        checked: list[list[tuple[int, ...]]] = []
        compiled = {self._sizes.get(name): make()}

        def function(piece: Piece) -> Callable[..., Any]:
            if (key := self._sizes.get(name)) not in compiled:
                compiled.clear()
                with framework.trial.readable(setting, piece):
                    compiled[key] = make()
            return compiled[key]

        @backend.untraced
        def fitted(*arguments: Any) -> Any:
            results = []
            for piece in framework.trial.pieces(setting, *arguments):
                self._prepare(setting, piece, checked)
                results.append(self._run(setting, piece, function))
                self._agree(name)
            return next(reversed(results))  # `StopIteration` tells Keras that the data have ended

        return fitted

    @contextmanager
    def _at_size(self, name: str, size: int) -> Iterator[None]:
        sizes, self._sizes = self._sizes, self._sizes | {name: size}
        try:
            yield
        finally:
            self._sizes = sizes

    # Before a batch

    def _prepare(self, setting: Setting, piece: Piece, checked: list[Any]) -> None:
        """Try each batch that is larger, in any dimension, than those before it."""
        try:
            for batch in piece.batches:
                trial = framework.trial(setting, batch, piece.state)
                shapes = trial.shapes()
                if shapes and not any(_covers(earlier, shapes) for earlier in checked):
                    self._search(setting, trial)
                    checked.append(shapes)
                self._sizes.setdefault(setting.name, 1)  # the step will say what is wrong
        except MemoryError:
            framework.trial.least_of_ranks(self._model, 0)
            raise
        self._agree(setting.name)

    def _search(self, setting: Setting, trial: Trial) -> None:
        name, rows = setting.name, max(trial.shapes()[0][0], 1)
        needs: dict[int, float] = {0: 0.0}
        most = self._memory(trial)[1]
        # On a CPU, the process holds what all its devices do.
        devices = 1 if trial.device_memory() else trial.devices

        def beside() -> float:
            state = memory.of_unbuilt_state(self._model, setting.optimizers) * devices
            return self._memory(trial)[0] + state + trial.reserve()

        def excess(size: int) -> float:
            if size not in needs:
                try:
                    needs[size] = devices * trial.need(size, (most - beside()) / devices)
                except Exception as error:
                    if not trial.is_out_of_memory(error):
                        raise
                    needs[size] = math.inf
                self._reusable = max(self._reusable, trial.took)
            return beside() + needs[size] - most

        self._floor = min(self._floor, self._memory(trial)[0])
        start = min(rows, self._sizes[name]) if name in self._limited else rows
        if not (size := largest_that_fits(start, rows, excess)):
            needed = beside() + needs[1]
            amount = f"about {needed / 1e6:,.0f} MB" if math.isfinite(needed) else "more"
            raise MemoryError(
                f"Not even one row fits: this `{name}` needs {amount} for one, of which "
                f"{beside() / 1e6:,.0f} MB are the weights, the optimizer's state and what else is "
                f"held, and the limit is {most / 1e6:,.0f} MB. {_REMEDIES} The "
                "estimate is cautious: `split_batches(model, 1)` does without it."
            )
        self._floor, self._reusable = beside(), max(self._reusable, needs[size])
        if size < start:
            self._limit(name, size)
        elif name not in self._limited:
            self._sizes[name] = max(size, self._sizes.get(name, 0))

    def _memory(self, trial: Trial) -> tuple[float, float]:
        """The bytes in use outside a step, and the most that there may be."""
        if on_device := trial.device_memory():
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

    def _agree(self, name: str) -> None:
        if not (least := framework.trial.least_of_ranks(self._model, self._sizes[name])):
            raise MemoryError(f"Not even one row fits on another rank. {_REMEDIES}")
        if least < self._sizes[name]:
            self._limit(name, least)
        if self.size != self._reported:
            self._reported = self.size
            _logger.warning("split_batches chose micro-batches of %d rows.", self.size)

    # A batch

    def _run(self, setting: Setting, piece: Piece, function: Callable[[Piece], Any]) -> Any:
        name, is_stateful = setting.name, piece.state is None
        if is_stateful and setting.optimizers and self._updating is None:
            with framework.variable_scope(self._model):
                self._updating = keras.Variable(
                    0.0, trainable=False, aggregation="only_first_replica"
                )
        while True:
            undo = snapshot(self._model) if is_stateful else lambda: None
            try:
                result = piece.call(function(piece))
            except Exception as error:
                has_written = self._updating is not None and bool(self._updating.numpy())
                if not framework.trial.is_out_of_memory(error) or has_written:
                    raise
                if not framework.trial.may_repeat(setting, piece):
                    raise
                undo()
                rows = max(
                    framework.trial(setting, b, piece.state).shapes()[0][0] for b in piece.batches
                )
                if (size := min(self._sizes[name], rows)) <= 1:
                    error.add_note(f"Not even one row fits. {_REMEDIES}")
                    raise
                self._limit(name, size // 2)
            else:
                return result
            finally:
                if self._updating is not None:
                    self._updating.assign(0.0)

    @contextmanager
    def marking_the_update(self) -> Iterator[None]:
        """Around a `train_step`. Once weights are being written, its batch is not done again."""

        @backend.untraced
        def apply(stock: Callable[..., Any], grads: Any, *rest: Any, **keywords: Any) -> Any:
            with backend.after(*(grads := list(grads))):
                self._updating.assign(1.0)
                mark = keras.ops.convert_to_tensor(self._updating) + 0
            with backend.after(mark):
                return stock(grads, *rest, **keywords)

        with ExitStack() as stack:
            for optimizer in limits.optimizers_in(self._model).values():
                if self._updating is not None:
                    stack.enter_context(wrapped(optimizer, "apply", apply))
            yield


def _covers(large: list[tuple[int, ...]], small: list[tuple[int, ...]]) -> bool:
    sizes = [[size for shape in shapes for size in shape] for shapes in (large, small)]
    return len(sizes[0]) == len(sizes[1]) and all(a >= b for a, b in zip(*sizes, strict=True))
