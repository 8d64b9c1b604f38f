"""A model's step on torch, which `fit` may have wrapped in DistributedDataParallel."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch

from ... import compat
from ...protocols import Model
from ..base import step
from ..base.loop import Loop


class Runner(step.Runner):
    def __init__(
        self, model: Model, step: Callable[..., Any], arguments: tuple[Any, ...], loop: Loop
    ) -> None:
        super().__init__(model, step, arguments, loop)
        if model.jit_compile and not model.run_eagerly:  # Keras's own compiling ends at our hook
            self.step = torch.compile(step)

    @staticmethod
    def call_eagerly(model: Model, function: Callable[..., Any], *arguments: Any) -> Any:
        with ExitStack() as stack:
            for weight in filter(torch.is_tensor, map(compat.stored_value, model.weights)):
                stack.callback(setattr, weight, "grad", weight.grad)
                weight.grad = None
            if compat.ranks_of(model):
                stack.enter_context(compat.without_other_ranks(model))
            return function(*arguments)

    @staticmethod
    def clear_gradients(model: Model) -> None:
        """Go by Keras's list. `zero_grad` misses one of two weights that have the same path."""
        for weight in filter(torch.is_tensor, map(compat.stored_value, model.trainable_weights)):
            weight.grad = None

    def alone(self) -> AbstractContextManager[Any]:
        is_ranked = compat.ranks_of(self.model) is not None
        return compat.apart_from_other_ranks(self.model) if is_ranked else nullcontext()

    def call(self, arguments: tuple[Any, ...]) -> Any:
        result = super().call(arguments)
        if torch.is_grad_enabled():  # the part is then the gradients' only holder
            self.model.zero_grad()
            self.clear_gradients(self.model)
        return result
