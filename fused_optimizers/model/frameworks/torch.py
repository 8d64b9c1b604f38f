"""The model tools on torch."""

from contextlib import AbstractContextManager
from typing import Any

import keras
import torch

from ... import compat
from ...protocols import Tensor
from .base import Framework


class Torch(Framework):
    def model_gradients(
        self, model: keras.Model, x: Any, y: Any, sample_weight: Any
    ) -> list[Tensor]:
        with torch.enable_grad():
            y_pred = compat.training_call(model, x)
            loss = compat.training_loss(model, x, y, y_pred, sample_weight)
            weights = [variable.value for variable in model.trainable_variables]
            return list(torch.autograd.grad(torch.sum(loss), weights, allow_unused=True))

    def reseed(self, seed: int) -> None:
        torch.manual_seed(seed)

    def keeping_random_state(self) -> AbstractContextManager[Any]:
        return torch.random.fork_rng()


framework = Torch()
