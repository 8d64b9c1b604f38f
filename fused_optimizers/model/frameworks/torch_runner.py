"""Micro-batches on torch: sums in place, and one all-reduce for the ranks."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ... import compat
from ...protocols import Model, Variable
from .runner import Part, Runner, Totals, wide_dtype

# A hook takes as long as adding this many numbers. Smaller gradients are added in one call.
_WORTH_A_HOOK = 1 << 16


def add_in_place(
    sums: dict[int, Tensor], terms: dict[int, Tensor], scale: float
) -> dict[int, Tensor]:
    """Add each term to its sum. Returns the sums that begin with this term."""
    if held := [i for i in terms if i in sums]:
        torch._foreach_add_([sums[i] for i in held], [terms[i] for i in held], alpha=scale)
    return {
        i: x.to(getattr(torch, wide_dtype(x))) * scale for i, x in terms.items() if i not in sums
    }


class TorchRunner(Runner):
    streams = True

    def __init__(
        self, model: Model, step: Callable[..., Any], arguments: tuple[Any, ...], size: int
    ) -> None:
        super().__init__(model, step, arguments, size)
        if any(hasattr(v.value, "to_local") for v in model.trainable_variables):
            raise ValueError(
                "On torch, `split_batches` does not support sharded weights, as under "
                "`ModelParallel`. Use an accumulating optimizer with `batch_size` the micro-batch."
            )
        self._group = compat.ranks_of(model)
        self.ranks = 1 if self._group is None else self._group.size()
        if model.jit_compile and not model.run_eagerly:  # Keras's own compiling ends at our seam
            self.step = torch.compile(step)

    def alone(self) -> AbstractContextManager[Any]:
        return nullcontext() if self._group is None else compat.apart_from_other_ranks(self.model)

    def call(self, arguments: tuple[Any, ...]) -> Any:
        result = super().call(arguments)
        if torch.is_grad_enabled():  # the part is then the gradients' only holder
            self.model.zero_grad()
        return result

    def streaming(
        self, variables: Sequence[Variable], take: Callable[[int, Tensor], bool]
    ) -> AbstractContextManager[Any]:
        def offer(place: int, weight: Tensor) -> None:
            if weight.grad is not None and take(place, weight.grad):
                weight.grad = None

        hooks = ExitStack()
        for place, weight in enumerate(map(compat.stored_value, variables)):
            if weight.requires_grad and weight.numel() >= _WORTH_A_HOOK:
                hook = weight.register_post_accumulate_grad_hook(partial(offer, place))
                hooks.callback(hook.remove)
        return hooks

    def add_gradients(self, sums: dict[int, Tensor], part: Part) -> dict[int, Tensor]:
        return add_in_place(sums, self.harmless_gradients(part), float(part.scale))

    def harmless_gradients(self, part: Part) -> dict[int, Tensor]:
        if part.counts is None or part.counts:
            return part.values.gradients
        return {i: g.nan_to_num(0.0, 0.0, 0.0) for i, g in part.values.gradients.items()}

    def across_ranks(
        self, totals: Totals, variables: Sequence[Variable], factor: Any, numbers: list[Any]
    ) -> tuple[dict[int, Tensor], list[Any]]:
        own = totals.gradients | totals.ranges
        like = max((v.value for v in variables), key=torch.Tensor.element_size).detach()
        sizes = [variable.value.numel() for variable in variables]
        flat = like.new_zeros(
            sum(sizes) + len(sizes) + len(numbers), dtype=getattr(torch, wide_dtype(like))
        )
        *parts, present, sums = flat.split([*sizes, len(sizes), len(numbers)])
        for i, gradient in own.items():
            parts[i].add_(gradient.ravel(), alpha=1 / self.ranks if i in totals.ranges else factor)
        present.copy_(torch.tensor([i in own for i in range(len(sizes))]))
        sums.copy_(torch.tensor(list(map(float, numbers)), dtype=sums.dtype))
        torch.distributed.all_reduce(flat, group=self._group)
        given = (i for i, count in enumerate(present.tolist()) if count)
        return {i: parts[i].view(variables[i].shape) for i in given}, sums.tolist()

    def summed_over_ranks(self, values: list[Tensor]) -> list[Tensor]:
        if self._group is None:
            return values
        flat = torch.cat([value.ravel() for value in values])
        torch.distributed.all_reduce(flat, group=self._group)
        parts = flat.split([value.numel() for value in values])
        return [part.view_as(value) for part, value in zip(parts, values, strict=True)]
