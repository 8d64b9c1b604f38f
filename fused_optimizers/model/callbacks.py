"""Callbacks that flush or resize the window during `fit`."""

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras

from .. import compat
from ..core.arguments import check_steps
from ..optimizers.accumulating import Accumulating
from ..optimizers.conversion import find_all
from ..warnings import AccumulationWarning

Logs = dict[str, Any] | None


def as_list(optimizers: Any) -> list[Any] | None:
    if isinstance(optimizers, keras.optimizers.Optimizer):
        return [optimizers]
    return None if optimizers is None else list(optimizers)


def calling_list(callback: keras.callbacks.Callback) -> Any:
    """The `CallbackList` that calls `callback`, if any. Keras tells it nothing of the others."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        caller: Any = frame.f_locals.get("self")
        if caller is not callback:
            is_list = isinstance(caller, keras.callbacks.CallbackList)
            return caller if is_list and callback in caller.callbacks else None
    return None


class _WindowCallback(keras.callbacks.Callback):
    def __init__(self, optimizers: Sequence[Any] | None = None) -> None:
        super().__init__()
        self._given = as_list(optimizers)

    def _optimizers(self) -> list[Accumulating]:
        model = self.model  # on JAX, this brings the state back from the compiled step
        found = []
        for optimizer in [model.optimizer] if self._given is None else self._given:
            if not find_all(optimizer):
                raise ValueError(
                    f"{type(self).__name__} needs an accumulating optimizer. For a model that "
                    f"keeps its own, pass `optimizers=[...]`. Received: {type(optimizer).__name__}"
                )
            found += find_all(optimizer)
        return found

    def on_train_begin(self, logs: Logs = None) -> None:
        self._optimizers()


class FlushAtEpochEnd(_WindowCallback):
    """Applies each epoch's last, short window, as the large batch's last, short batch is.

    It acts before validation and before any callback's `on_epoch_end`. If the epoch's length is
    not known, that holds only when it is listed first, and it warns if it is not.

    Args:
        optimizers: The optimizers to flush, for a model that keeps several. By default
            `model.optimizer`, or those that it wraps.
    """

    def __init__(self, optimizers: Sequence[Any] | None = None) -> None:
        super().__init__(optimizers)
        self._in_epoch = False
        self._may_be_late = False
        self._warned = False
        self._list: Any = None
        # While the epoch's last batch runs: what turns asynchronous dispatch back on.
        self._last_batch: Callable[[], None] | None = None
        # A subclass may do more at a batch's end.
        self.async_safe = type(self) is FlushAtEpochEnd

    def set_params(self, params: dict[str, Any]) -> None:
        super().set_params(params)
        if caller := calling_list(self):
            self._list, self._may_be_late = caller, caller.callbacks[0] is not self

    def on_train_begin(self, logs: Logs = None) -> None:
        super().on_train_begin(logs)
        self._warned = False
        self._steps_per_execution = self.model.steps_per_execution
        if not self.params.get("steps"):
            self._warn_if_late("The epoch's length is not known")

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._in_epoch = True
        self._last_batch = None

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        steps = self.params.get("steps")
        if steps and batch + self._steps_per_execution >= steps:
            self._last_batch = compat.dispatch_in_order(self._list) if self._list else lambda: None

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        if undo := self._last_batch:
            self._last_batch = None
            self._flush()
            undo()

    def on_test_begin(self, logs: Logs = None) -> None:
        self._flush_at_the_latest()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._flush_at_the_latest()

    def _flush_at_the_latest(self) -> None:
        if self._in_epoch and any(int(o.pending_steps) for o in self._optimizers()):
            self._warn_if_late("The epoch ended before its last step")
        self._flush()

    def _flush(self) -> None:
        if self._in_epoch:
            self._in_epoch = False
            for optimizer in self._optimizers():
                optimizer.flush()

    def _warn_if_late(self, reason: str) -> None:
        if self._may_be_late and not self._warned:
            self._warned = True
            warnings.warn(
                f"{reason}, so the callbacks listed before FlushAtEpochEnd act before the last "
                "window is applied. List FlushAtEpochEnd first.",
                AccumulationWarning,
                stacklevel=3,
            )


class AccumulationScheduler(_WindowCallback):
    """Sets `accumulation_steps` at the start of each epoch, to warm the batch size up.

    ```python
    AccumulationScheduler({0: 1, 2: 4, 5: 16})
    AccumulationScheduler(lambda epoch: min(2**epoch, 16))
    ```

    Args:
        schedule: A mapping from an epoch, counted from 0, to the k that holds from then on, or
            a function from the epoch to k.
        optimizers: As for `FlushAtEpochEnd`.
    """

    def __init__(
        self,
        schedule: Mapping[int, int] | Callable[[int], int],
        optimizers: Sequence[Any] | None = None,
    ) -> None:
        super().__init__(optimizers)
        if isinstance(schedule, Mapping):
            for epoch, steps in schedule.items():
                if isinstance(epoch, bool) or not hasattr(epoch, "__index__") or epoch < 0:
                    raise ValueError(f"An epoch must be an integer >= 0. Received: epoch={epoch!r}")
                check_steps(steps)
        elif not callable(schedule):
            raise ValueError(
                "`schedule` must be a mapping or a function from the epoch to "
                f"`accumulation_steps`. Received: schedule={schedule!r}"
            )
        self.schedule = schedule

    def _steps_at(self, epoch: int) -> int | None:
        if not isinstance(self.schedule, Mapping):
            return check_steps(self.schedule(epoch))
        begun = [start for start in self.schedule if start <= epoch]
        return self.schedule[max(begun)] if begun else None

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        if (steps := self._steps_at(epoch)) is not None:
            for optimizer in self._optimizers():
                optimizer.accumulation_steps = steps
