"""A custom loop under DistributedDataParallel that communicates once per update.

KERAS_BACKEND=torch torchrun --nproc-per-node 2 examples/torch_ddp.py
"""

from typing import Any

import digits
import keras
import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

import fused_optimizers as fo

K, ROWS, STEPS = 4, 8, 80


class SharedWindow:
    """One window over all ranks. They may differ in their weights and in their `None`s."""

    def __init__(self, optimizer: fo.Accumulating, variables: list[Any]) -> None:
        self.optimizer, self.variables = optimizer, variables
        # For each variable, whether it has a gradient; and last, the weight.
        self.tally = torch.zeros(len(variables) + 1)

    def apply(self, gradients: list[Any], weight: float = 1) -> None:
        self.optimizer.accumulate(gradients, self.variables, weight=weight)
        if weight > 0:
            self.tally += torch.tensor([*(g is not None for g in gradients), weight])
        if self.optimizer.pending_steps >= self.optimizer.accumulation_steps:
            self.flush()

    def flush(self) -> None:
        """Every rank takes part, also one whose own window has nothing to apply."""
        means = self.optimizer.accumulated_gradients
        sums = [mean.flatten() * self.tally[-1] for mean in means]
        flat = torch.cat([*sums, self.tally.to(sums[0].device)])
        distributed.all_reduce(flat)
        *sums, tally = flat.split([*map(len, sums), len(self.tally)])
        *seen, weight = tally.tolist()
        self.optimizer.discard()
        self.tally.zero_()
        if any(seen):
            parts = zip(sums, means, seen, strict=True)
            gradients = [total.view_as(like) / weight if n else None for total, like, n in parts]
            self.optimizer.accumulate(gradients, self.variables)
            self.optimizer.flush()


def train() -> keras.Model:
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    model, rows = digits.model(), digits.data()
    replica = DistributedDataParallel(model)  # starts every rank from rank 0's weights
    loss, variables = keras.losses.SparseCategoricalCrossentropy(), model.trainable_variables
    window = SharedWindow(fo.SGDAccumulated(K, 0.2, 0.9, clipvalue=0.05), variables)
    for position in range(STEPS):
        mine = slice(start := (position * ranks + rank) * ROWS, start + ROWS)
        model.zero_grad()
        # `no_sync` on every micro-batch: DDP reduces `.grad`, and the window is in our buffer.
        with replica.no_sync():
            loss(rows["y"][mine], replica(torch.as_tensor(rows["x"][mine]))).backward()
        window.apply([variable.value.grad for variable in variables], weight=ROWS)
    return model


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    trained = train()
    distributed.destroy_process_group()
    print(f"Accuracy: {digits.accuracy(trained):.4f}")
