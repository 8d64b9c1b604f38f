"""Micro-batches on torch: sums and rows are written in place."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..base import loop
from ..base.loop import Contribution
from ..base.tensors import Tensors, wide_dtype


def add_in_place(sums: Tensors, terms: Tensors, scale: float) -> Tensors:
    """Add each term to its sum. Returns the sums that begin with this term."""
    if held := [i for i in terms if i in sums]:
        torch._foreach_add_([sums[i] for i in held], [terms[i] for i in held], alpha=scale)
    new: dict[Any, Any] = {i: x for i, x in terms.items() if i not in sums}
    return {i: x.to(getattr(torch, wide_dtype(x))) * scale for i, x in new.items()}


class Loop(loop.Loop):
    @contextmanager
    def _freeing_afterwards(self) -> Iterator[None]:
        """Collect the reference cycles in which `keras.tree` leaves outputs with torch 2.11.

        Collecting the young objects is cheap. A collection in between would make some of them old,
        and one such output holds the whole graph.
        """
        pauses = gc.isenabled() and torch.is_grad_enabled()
        if pauses:
            gc.disable()
        try:
            yield
        finally:
            if pauses:
                gc.enable()
        gc.collect(1)

    def _append(self, held: Any, rows: Tensor, start: int) -> Any:
        # A list of small tensors would pin a CPU's heap between the freed activations.
        held = rows.new_empty((self.rows, *rows.shape[1:])) if held is None else held
        held[start : start + len(rows)] = rows
        return held

    def _joined(self, held: Any) -> Tensor:
        return held

    def add_gradients(self, sums: Tensors, part: Contribution) -> Tensors:
        return add_in_place(sums, self.finite_gradients(part), float(part.scale))

    def finite_gradients(self, part: Contribution) -> Tensors:
        gradients: dict[Any, Tensor] = part.values.gradients
        if part.counts is None or part.counts:
            return gradients
        return {i: g.nan_to_num(0.0, 0.0, 0.0) for i, g in gradients.items()}
