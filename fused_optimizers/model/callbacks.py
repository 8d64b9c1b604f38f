"""Callbacks that flush or resize the window during `fit`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras

from ..core.arguments import check_steps, require
from ..optimizers.accumulating import Accumulating
from ..optimizers.conversion import find_all

Logs = dict[str, Any] | None


def as_list(optimizers: Any) -> list[Any] | None:
    if isinstance(optimizers, keras.optimizers.Optimizer):
        return [optimizers]
    return None if optimizers is None else list(optimizers)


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
    """Applies the open window at the end of every epoch, also where the data go on.

    `fit` itself does so where the data end. This is for `steps_per_epoch` on a stream, and for
    optimizers that the model does not hold. It acts before validation and before any callback's
    `on_epoch_end`; for a model that holds none of ours, list it first.

    Args:
        optimizers: The optimizers to flush, for a model that keeps several. By default
            `model.optimizer`, or those that it wraps.
    """

    def __init__(self, optimizers: Sequence[Any] | None = None) -> None:
        super().__init__(optimizers)
        self._in_epoch = False

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._in_epoch = True

    def on_test_begin(self, logs: Logs = None) -> None:
        self._flush()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._flush()

    def _flush(self) -> None:
        if self._in_epoch:
            self._in_epoch = False
            for optimizer in self._optimizers():
                optimizer.flush()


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
                is_epoch = hasattr(epoch, "__index__") and not isinstance(epoch, bool)
                require(is_epoch and epoch >= 0, "An epoch must be an integer >= 0.", epoch=epoch)
                check_steps(steps)
        else:
            rule = "`schedule` must be a mapping, or a function, from the epoch to k."
            require(callable(schedule), rule, schedule=schedule)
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
