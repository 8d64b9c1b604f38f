"""The model tools on JAX."""

from contextlib import AbstractContextManager
from typing import Any

import jax
import keras
from jax import numpy as jnp

from ... import compat
from ...protocols import Tensor
from .base import Framework, first_devices
from .jax_recomputer import JaxRecomputer
from .jax_runner import JaxRunner
from .jax_trial import JaxTrial


class JAX(Framework):
    confines_the_loss = True
    runner = JaxRunner
    recomputer = JaxRecomputer
    trial = JaxTrial

    def model_gradients(
        self, model: keras.Model, x: Any, y: Any, sample_weight: Any
    ) -> list[Tensor]:
        trainable, others = model.trainable_variables, model.non_trainable_variables

        def loss(values: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
            mapping = list(zip(trainable, values, strict=True))
            with keras.StatelessScope(mapping, collect_losses=True):
                y_pred = compat.training_call(model, x)
                total = compat.training_loss(model, x, y, y_pred, sample_weight)
                return jnp.sum(total), [variable.value for variable in others]

        gradients, state = jax.grad(loss, has_aux=True)([v.value for v in trainable])
        for variable, value in zip(others, state, strict=True):
            variable.assign(value)
        return list(gradients)

    def run_loss_ahead(self, model: keras.Model, step_arguments: tuple[Any, ...]) -> None:
        # A value made under `jax.grad` cannot be used outside it. The compiler drops all of this
        # second forward pass but the masks.
        (trainable, non_trainable, optimizer, metrics), data = step_arguments
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        model.compute_loss_and_updates(
            trainable, non_trainable, metrics, x, y, sample_weight, True, optimizer
        )

    def optimizer_state(
        self, model: keras.Model, step_arguments: tuple[Any, ...]
    ) -> AbstractContextManager[Any]:
        (_, _, values, _), _ = step_arguments
        return keras.StatelessScope(list(zip(model.optimizer.variables, values, strict=True)))

    def full_precision(self) -> AbstractContextManager[Any]:
        return jax.default_matmul_precision("highest")

    def data_parallel(self, count: int | None) -> tuple[AbstractContextManager[Any], int]:
        devices = first_devices(keras.distribution.list_devices(), count)
        return keras.distribution.DataParallel(devices=devices).scope(), len(devices)


framework = JAX()
