"""A GAN that equals its large batch: one whole window for each phase.

Alternating the two players at every micro-batch does not. The generator's micro-batches would see
the discriminator before its update, and separate real and fake steps would share one window.
"""

from functools import partial
from typing import Any

import keras
import numpy as np
from gradients import gradients
from keras import ops

import fused_optimizers as fo


def network(outputs: int) -> keras.Model:
    return keras.Sequential(
        [keras.Input((2,)), keras.layers.Dense(8, "tanh"), keras.layers.Dense(outputs)]
    )


def train(k: int, rounds: int = 20) -> list[np.ndarray]:
    """With k=1 this is the large batch, on stock Adam. Returns both players' weights."""
    keras.utils.set_random_seed(0)
    generator, discriminator, random = network(2), network(1), np.random.default_rng(0)
    for_generator, for_discriminator = (
        fo.AdamAccumulated(k, 0.01) if k > 1 else keras.optimizers.Adam(0.01) for _ in range(2)
    )

    def taken_for(label: int, points: Any) -> Any:
        return ops.mean(ops.softplus(discriminator(points) * (1 - 2 * label)))

    phases = [
        (for_discriminator, discriminator, lambda real, noise: taken_for(1, real)),
        (for_discriminator, discriminator, lambda real, noise: taken_for(0, generator(noise))),
        (for_generator, generator, lambda real, noise: taken_for(1, generator(noise))),
    ]
    for _ in range(rounds):
        real, noise = random.normal([[[3, -1]], [[0, 0]]], 1, (2, 32, 2)).astype("float32")
        for optimizer, player, loss in phases:
            for micro_batch in zip(np.split(real, k), np.split(noise, k), strict=True):
                variables = player.trainable_variables
                optimizer.apply(gradients(partial(loss, *micro_batch), variables), variables)
    return generator.get_weights() + discriminator.get_weights()


if __name__ == "__main__":
    pairs = zip(train(4), train(1), strict=True)
    print(f"Largest weight difference: {max(np.abs(a - b).max() for a, b in pairs):.1e}")
