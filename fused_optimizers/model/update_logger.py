"""`UpdateLogger`: what the optimizer did, in the logs of `fit`."""

from collections.abc import Sequence
from typing import Any

import keras
from keras.callbacks import (
    Callback,
    LambdaCallback,
    LearningRateScheduler,
    ProgbarLogger,
    ReduceLROnPlateau,
)

from .. import compat
from ..optimizers.accumulating import Accumulating
from .callbacks import FlushAtEpochEnd, Logs, as_list, calling_list


class UpdateLogger(Callback):
    """Adds `updates` and `learning_rate` to the logs, wherever it is listed.

    With `track_statistics` it adds `gradient_norm`, `noise_scale` and `skipped_steps` too; with
    `skip_nonfinite`, the last of these. They are in each epoch's logs, and in each batch's if
    another callback reads those. With several optimizers, a key ends in the optimizer's name.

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
        self._list: Any = None
        self._values: dict[str, Any] = {}
        self._logs_batches = True
        # A batch is logged only for a reader, which has turned asynchronous dispatch off.
        self.async_safe = type(self) is UpdateLogger

    def set_model(self, model: keras.Model) -> None:
        super().set_model(model)
        if (callbacks := calling_list(self)) not in (None, self._list):
            self._list = callbacks
            self._logs_batches = any(map(_reads_batches, callbacks.callbacks))
            callbacks.callbacks = self._arranged([c for c in callbacks.callbacks if c is not self])

    def _arranged(self, others: list[Callback]) -> list[Callback]:
        """A callback sees only what those before it have added."""
        lead = [c for c in others[:1] if isinstance(c, FlushAtEpochEnd)]
        arranged = [*lead, self]
        for callback in others[len(lead) :]:
            if isinstance(callback, ProgbarLogger):  # which would average them over the batches
                arranged.append(LambdaCallback(on_train_batch_end=self._withdraw))
            arranged.append(callback)
            if isinstance(callback, LearningRateScheduler | ReduceLROnPlateau):  # without `decay`
                arranged.append(LambdaCallback(on_epoch_end=self._restate))
        return arranged

    def _withdraw(self, _: int, logs: dict[str, Any]) -> None:
        for key in self._values:
            logs.pop(key, None)

    def _restate(self, _: int, logs: Logs) -> None:
        if logs is not None:
            logs.update(self._values)

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        if self._logs_batches:
            self._read()
            self._restate(batch, logs)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._read()
        self._restate(epoch, logs)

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
