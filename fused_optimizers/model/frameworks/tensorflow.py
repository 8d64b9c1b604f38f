"""The model tools on TensorFlow."""

from contextlib import AbstractContextManager, ExitStack
from typing import Any

import keras
import tensorflow as tf

from ... import compat
from ...backends import backend
from ...protocols import Tensor
from .base import Framework, first_devices
from .tensorflow_recomputer import TensorFlowRecomputer
from .tensorflow_runner import TensorFlowRunner
from .tensorflow_trial import TensorFlowTrial


class TensorFlow(Framework):
    runner = TensorFlowRunner
    recomputer = TensorFlowRecomputer
    trial = TensorFlowTrial

    def model_gradients(
        self, model: keras.Model, x: Any, y: Any, sample_weight: Any
    ) -> list[Tensor]:
        def on_replica() -> list[Tensor | None]:
            with tf.GradientTape() as tape:
                y_pred = compat.training_call(model, x)
                loss = compat.training_loss(model, x, y, y_pred, sample_weight)
            gradients = tape.gradient(loss, model.trainable_variables)
            return [None if g is None else tf.convert_to_tensor(g) for g in gradients]

        strategy = model.distribute_strategy  # a mirrored variable has a gradient only inside it
        return list(
            strategy.experimental_local_results(strategy.run(backend.untraced(on_replica)))[0]
        )

    def variable_scope(self, model: keras.Model) -> AbstractContextManager[Any]:
        scope: AbstractContextManager[Any] = model.distribute_strategy.scope()
        return scope

    def full_precision(self) -> AbstractContextManager[Any]:
        settings, scope = tf.config.experimental, ExitStack()
        enable = settings.enable_tensor_float_32_execution
        scope.callback(enable, settings.tensor_float_32_execution_enabled())
        enable(False)
        return scope

    def find_devices(self) -> None:
        tf.config.list_physical_devices()

    def data_parallel(self, count: int | None) -> tuple[AbstractContextManager[Any], int]:
        kind = "GPU" if tf.config.list_physical_devices("GPU") else "CPU"
        if kind == "CPU" and count:
            [cpu] = tf.config.list_physical_devices("CPU")
            parts = [tf.config.LogicalDeviceConfiguration()] * count
            tf.config.set_logical_device_configuration(cpu, parts)
        devices = first_devices(tf.config.list_logical_devices(kind), count)
        return tf.distribute.MirroredStrategy(devices).scope(), len(devices)


framework = TensorFlow()
