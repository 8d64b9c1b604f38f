"""The model tools on torch."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import cache
from typing import Any

import keras
import torch

from ... import compat
from ...backends import backend
from ...core.micro_batch import is_overwritten
from ...protocols import Tensor
from .base import Framework
from .torch_recomputer import TorchRecomputer
from .torch_runner import TorchRunner
from .torch_trial import TorchTrial


class Torch(Framework):
    runner = TorchRunner
    recomputer = TorchRecomputer
    trial = TorchTrial

    def model_gradients(
        self, model: keras.Model, x: Any, y: Any, sample_weight: Any
    ) -> list[Tensor]:
        with torch.enable_grad():
            y_pred = compat.training_call(model, x)
            loss = compat.training_loss(model, x, y, y_pred, sample_weight)
            weights = [variable.value for variable in model.trainable_variables]
            return list(torch.autograd.grad(torch.sum(loss), weights, allow_unused=True))

    def across_ranks(
        self, model: keras.Model, weight: Callable[[], Any], step: ExitStack
    ) -> tuple[int, Callable[[], Any] | None]:
        if (group := compat.ranks_of(model)) is None:
            return 1, None
        ranks, variables = group.size(), model.trainable_variables

        @cache
        def factor_and_total() -> tuple[float, float | None]:
            if (own := weight()) is None:
                return ranks, None
            own = float(backend.cast(own, "float64"))
            # As NaN, a bad weight makes all ranks raise together.
            total = torch.tensor(own if own >= 0 else torch.nan, dtype=torch.float64)
            total = total.to(variables[0].value.device)
            torch.distributed.all_reduce(total, group=group)
            return own and ranks * own / total.item(), total.item()

        def scaled(gradient: Any) -> Any:  # before DistributedDataParallel's own hook
            factor, _ = factor_and_total()
            return gradient * factor if factor else torch.zeros_like(gradient)

        for variable in variables:
            if variable.value.requires_grad and not is_overwritten(variable):
                step.callback(variable.value.register_hook(scaled).remove)
        return ranks, lambda: factor_and_total()[1]

    def full_precision(self) -> AbstractContextManager[Any]:
        backends, scope = torch.backends, ExitStack()
        if hasattr(backends, "fp32_precision"):  # since torch 2.9
            cudnn = backends.cudnn
            for part in (backends.cuda.matmul, backends.mkldnn.matmul, cudnn.conv, cudnn.rnn):
                scope.callback(setattr, part, "fp32_precision", part.fp32_precision)
                part.fp32_precision = "ieee"
        else:
            scope.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            scope.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
            torch.set_float32_matmul_precision("highest")
            backends.cudnn.allow_tf32 = False
        return scope

    def reseed(self, seed: int) -> None:
        torch.manual_seed(seed)

    def keeping_random_state(self) -> AbstractContextManager[Any]:
        return torch.random.fork_rng()


framework = Torch()
