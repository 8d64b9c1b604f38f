"""The sum of the gradients on torch, which is written in place."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ... import compat
from ..base import sums
from ..base.tensors import Tensors, wide_dtype


def is_worth_a_hook(weight: Tensor) -> bool:
    """A hook takes as long as adding this many numbers. Smaller gradients are added in one call."""
    return weight.requires_grad and weight.numel() >= 1 << 16


class Sum(sums.Sum):
    adds_in_backward = True

    def _add(self, gradients: dict[Any, Tensor], scale: Any) -> None:
        held, scale = self.held, float(scale)
        if begun := [key for key in gradients if key in held]:
            torch._foreach_add_(
                [held[k] for k in begun], [gradients[k] for k in begun], alpha=scale
            )
        new = {key: x for key, x in gradients.items() if key not in held}
        held.update({key: x.to(getattr(torch, wide_dtype(x))) * scale for key, x in new.items()})

    def _finite(self, gradients: dict[Any, Tensor], counts: Any) -> Tensors:
        return gradients if counts else {k: x.nan_to_num(0, 0, 0) for k, x in gradients.items()}

    def adding_in_backward(self, weights: Mapping[Any, Tensor]) -> AbstractContextManager[Any]:
        def add(key: Any, weight: Tensor) -> None:
            if weight.grad is not None:
                self.add({key: weight.grad})
                weight.grad = None

        hooks = ExitStack()
        for key, weight in weights.items():
            if is_worth_a_hook(weight):
                hooks.callback(weight.register_post_accumulate_grad_hook(partial(add, key)).remove)
        return hooks

    @staticmethod
    def is_watched(weight: Tensor) -> bool:
        return any(compat.gradient_hooks(weight))
