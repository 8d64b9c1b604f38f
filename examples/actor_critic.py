"""A worker's copy of the model plays episodes of any length; the shared model learns from each.

The task is a corridor of five cells with a reward at its right end.
"""

from functools import partial
from typing import Any

import keras
import numpy as np
from gradients import gradients
from keras import ops

import fused_optimizers as fo

CELLS = 5
Step = tuple[int, int, float]  # cell, action, discounted return


def network() -> keras.Model:
    """For each cell: the logits of left and right, and the cell's value."""
    return keras.Sequential(
        [keras.Input((CELLS,)), keras.layers.Dense(3, kernel_initializer="zeros")]
    )


def play(worker: keras.Model, random: np.random.Generator) -> list[Step]:
    policy = ops.convert_to_numpy(ops.softmax(worker(np.eye(CELLS))[:, :2]))
    cell, moves = 0, []
    while cell < CELLS - 1 and len(moves) < 12:
        action = int(random.random() < policy[cell, 1])
        moves.append((cell, action))
        cell = max(cell + 2 * action - 1, 0)
    reward = float(cell == CELLS - 1)
    return [(*move, reward * 0.9 ** (len(moves) - 1 - t)) for t, move in enumerate(moves)]


def loss(model: keras.Model, steps: list[Step]) -> Any:
    cells, actions, returns = map(np.array, zip(*steps, strict=True))
    output = model(np.eye(CELLS)[cells])
    advantage = ops.subtract(returns.astype("float32"), output[:, 2])
    surprise = ops.sparse_categorical_crossentropy(actions, output[:, :2], from_logits=True)
    return ops.mean(surprise * ops.stop_gradient(advantage) + ops.square(advantage) / 2)


def train(episodes: int = 40) -> tuple[keras.Model, list[list[Step]]]:
    shared, worker, random, played = network(), network(), np.random.default_rng(0), []
    optimizer = fo.AdamAccumulated(1, 0.1)  # `accumulate` never updates, so k plays no part
    for _ in range(episodes):
        worker.set_weights(shared.get_weights())
        played.append(play(worker, random))
        for step in played[-1]:
            grads = gradients(partial(loss, worker, [step]), worker.trainable_variables)
            optimizer.accumulate(grads, shared.trainable_variables)
        optimizer.flush()  # one update from the episode's mean gradient
    return shared, played


if __name__ == "__main__":
    print("Episode lengths:", *map(len, train()[1]))
