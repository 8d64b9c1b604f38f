"""`UpdateLogger`: what the optimizer did, in the logs of `fit`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import keras
from keras.callbacks import Callback, LambdaCallback, ProgbarLogger

from .. import compat
from ..optimizers.accumulating import Accumulating
from .callbacks import Logs, as_list


class UpdateLogger(Callback):
    """Adds `updates` and `learning_rate` to the logs.

    With `track_statistics` it adds `gradient_norm`, `noise_scale` and `skipped_steps` too; with
    `skip_nonfinite`, the last of these. They are in each epoch's logs, and in each batch's if
    another callback reads those. With several optimizers, a key ends in the optimizer's name.

    Its place among the callbacks does not matter.

    ```python
    model.compile(AdamAccumulated(8, track_statistics=True), loss="mse")
    model.fit(x, y, epochs=5, callbacks=[UpdateLogger()]).history["noise_scale"]
    ```

    Args:
        optimizers: The optimizers to log, for a model that keeps several. By default
            `model.optimizer`, or those that it wraps. A stock optimizer will do.
    """

    def __init__(self, optimizers: Sequence[Any] | None = None) -> None:
        super().__init__()
        self._given = as_list(optimizers)
        self._values: dict[str, Any] = {}
        self._has_read_this_epoch = False

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._has_read_this_epoch = False

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if not self._has_read_this_epoch:
            self._has_read_this_epoch = True
            self._read()
        self._restate(epoch, logs)

    def _restate(self, _: int, logs: Logs) -> None:
        if logs is not None:
            logs.update(self._values)

    def _add(self, number: int, logs: Logs) -> None:
        self._read()
        self._restate(number, logs)

    def _withdraw(self, _: int, logs: Logs) -> None:
        for key in self._values:
            (logs or {}).pop(key, None)

    def _read(self) -> None:
        model = self.model  # on JAX, this brings the state back from the compiled step
        optimizers = [
            inner
            for optimizer in self._given or [model.optimizer]
            for inner in compat.inner_optimizers(optimizer)
            if not isinstance(inner, compat.WRAPPERS)
        ]
        self._values = {
            key + f"_{optimizer.name}" * (len(optimizers) > 1): value
            for optimizer in optimizers
            for key, value in logs_of(optimizer).items()
        }


def surrounded(callbacks: list[Callback]) -> list[Callback]:
    """Put a callback that adds each logger's keys before these, since each sees only earlier keys.

    A second one follows them. It restores the rate, which Keras's schedulers log without `decay`,
    and removes a batch's keys, which the progress bar would average.
    """
    has_reader = any(map(_reads_batches, callbacks))  # each step then waits for the device
    for logger in [c for c in callbacks if isinstance(c, UpdateLogger)]:
        first: dict[str, Any] = {"on_epoch_end": partial(UpdateLogger.on_epoch_end, logger)}
        last: dict[str, Any] = {"on_epoch_end": logger._restate}
        if has_reader:
            first["on_train_batch_end"], last["on_train_batch_end"] = logger._add, logger._withdraw
        callbacks = [LambdaCallback(**first), *callbacks, LambdaCallback(**last)]
    return callbacks


def logs_of(optimizer: Any) -> dict[str, Any]:
    is_ours = isinstance(optimizer, Accumulating)
    rate = optimizer._decayed_rate() if is_ours else optimizer.learning_rate
    logs = {"updates": optimizer.iterations, "learning_rate": rate}
    if is_ours and optimizer.track_statistics:
        logs |= {"gradient_norm": optimizer.gradient_norm, "noise_scale": optimizer.noise_scale}
    if is_ours and (optimizer.track_statistics or optimizer.skip_nonfinite):
        logs["skipped_steps"] = optimizer.skipped_steps
    return {key: keras.ops.convert_to_numpy(value).item() for key, value in logs.items()}


def _reads_batches(callback: Callback) -> bool:
    if isinstance(callback, ProgbarLogger) or getattr(callback, "async_safe", False):
        return False
    if any(getattr(callback, name, None) == "epoch" for name in ("save_freq", "update_freq")):
        return False  # ModelCheckpoint and TensorBoard, by default
    return any(
        getattr(getattr(callback, name), "__func__", None) is not getattr(Callback, name)
        for name in ("on_batch_end", "on_train_batch_end")
    )
