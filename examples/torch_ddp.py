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


@keras.saving.register_keras_serializable("example")
def average_over_ranks(gradients: list[Any], variables: list[Any]) -> list[Any]:
    flat = torch.cat([gradient.flatten() for gradient in gradients])
    distributed.all_reduce(flat)
    parts = (flat / distributed.get_world_size()).split([g.numel() for g in gradients])
    return [part.view_as(gradient) for part, gradient in zip(parts, gradients, strict=True)]


def train() -> keras.Model:
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    model, rows = digits.model(), digits.data()
    replica = DistributedDataParallel(model)  # starts every rank from rank 0's weights
    optimizer = fo.SGDAccumulated(
        K, 0.2, 0.9, clipvalue=0.05, gradient_transform=average_over_ranks
    )
    loss, variables = keras.losses.SparseCategoricalCrossentropy(), model.trainable_variables
    for position in range(STEPS):
        mine = slice(start := (position * ranks + rank) * ROWS, start + ROWS)
        model.zero_grad()
        # `no_sync` on every micro-batch: DDP reduces `.grad`, and the window is in our buffer.
        with replica.no_sync():
            loss(rows["y"][mine], replica(torch.as_tensor(rows["x"][mine]))).backward()
        optimizer.apply([variable.value.grad for variable in variables], variables)
    return model


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    trained = train()
    distributed.destroy_process_group()
    print(f"Accuracy: {digits.accuracy(trained):.4f}")
