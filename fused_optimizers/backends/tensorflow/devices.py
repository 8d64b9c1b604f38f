"""TensorFlow's strategies, and its precision."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import numpy as np
import tensorflow as tf

from ...protocols import Model
from ...shadowing import Shared
from ..base.devices import Devices, first_devices


def _without_tf32() -> ExitStack:
    settings, scope = tf.config.experimental, ExitStack()
    enable = settings.enable_tensor_float_32_execution
    scope.callback(enable, settings.tensor_float_32_execution_enabled())
    enable(False)
    return scope


_FULL_PRECISION = Shared(_without_tf32)


class TensorFlowDevices(Devices):
    def replicas(self, model: Model) -> int:
        return int(model.distribute_strategy.num_replicas_in_sync)

    def loss_divisor(self, model: Model) -> int:
        return self.replicas(model)

    def local_batch(self, model: Model, batch: Any) -> Any:
        return model.distribute_strategy.experimental_local_results(batch)[0]

    def summed(self, model: Model, values: Sequence[Any]) -> list[Any]:
        if self.replicas(model) == 1:
            return list(values)
        # Copies, since a constant may lie on no replica's device.
        placed = [tf.identity(tf.stop_gradient(value)) for value in values]
        return list(tf.distribute.get_replica_context().all_reduce("SUM", placed))

    def variable_scope(self, model: Model) -> AbstractContextManager[Any]:
        scope: AbstractContextManager[Any] = model.distribute_strategy.scope()
        return scope

    def full_precision(self) -> AbstractContextManager[Any]:
        return _FULL_PRECISION

    def present(self) -> Callable[[], AbstractContextManager[Any]] | None:
        others = [x for x in tf.config.list_logical_devices() if x.device_type != "CPU"]
        return ExitStack if others else None

    def buffers(self, layer: Any) -> list[Any]:
        held = (x.state if isinstance(x, tf.random.Generator) else x for x in vars(layer).values())
        return [x for x in held if isinstance(x, tf.Variable) and not x.trainable]

    def save_buffers(self, layers: Sequence[Any]) -> Callable[[], None]:
        """Return a function that restores the buffers. Only the eager row check needs one."""
        held = (x for layer in layers for x in self.buffers(layer) if tf.executing_eagerly())
        before = [(x, x.numpy()) for x in held]

        def restore() -> None:
            for buffer, value in before:
                if not np.array_equal(buffer.numpy(), value):
                    buffer.assign(value)

        return restore

    def find(self) -> None:
        tf.config.list_physical_devices()

    def data_parallel(self, count: int | None) -> tuple[AbstractContextManager[Any], int]:
        kind = "GPU" if tf.config.list_physical_devices("GPU") else "CPU"
        if kind == "CPU" and count:
            [cpu] = tf.config.list_physical_devices("CPU")
            parts = [tf.config.LogicalDeviceConfiguration()] * count
            tf.config.set_logical_device_configuration(cpu, parts)
        devices = first_devices(tf.config.list_logical_devices(kind), count)
        return tf.distribute.MirroredStrategy(devices).scope(), len(devices)


devices = TensorFlowDevices()
