"""Micro-batches on torch: rows are written in place."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..base import loop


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
