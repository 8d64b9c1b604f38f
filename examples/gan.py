"""A WGAN-GP (Gulrajani et al., arXiv 1704.00028) on Fashion-MNIST, split with one line.

Its `train_step` knows nothing of micro-batches. It has two optimizers, three updates and a gradient
of a gradient. Run as a script, this prints the distance from the unsplit run, and both peaks.
"""

from typing import Any

import fashion
import keras
import numpy as np
from gradients import input_gradient, portable, second_optimizer, update, value_and_gradients
from keras import layers, ops

import fused_optimizers as fo

NOISE, CRITIC_UPDATES, PENALTY = 64, 2, 10.0


def generator(width: int) -> keras.Model:
    return keras.Sequential(
        [
            keras.Input((NOISE,)),
            layers.Dense(7 * 7 * width, "silu"),
            layers.Reshape((7, 7, width)),
            layers.Conv2DTranspose(width, 4, 2, "same", activation="silu"),
            layers.Conv2DTranspose(width, 4, 2, "same", activation="silu"),
            layers.Conv2D(1, 3, padding="same", activation="tanh"),
        ]
    )


def critic(width: int) -> keras.Model:
    convolutions = (layers.Conv2D(width, 3, n, "same", activation="silu") for n in (1, 2, 2))
    score = layers.Dense(1, use_bias=False)
    return keras.Sequential([keras.Input((28, 28, 1)), *convolutions, layers.Flatten(), score])


class WGAN(keras.Model):
    def __init__(self, width: int, critic_optimizer: keras.Optimizer) -> None:
        super().__init__()
        self.generator, self.critic = generator(width), critic(width)
        self.seeds = keras.random.SeedGenerator(0)
        weights = self.critic.trainable_variables
        self.critic_optimizer = second_optimizer(self, critic_optimizer, weights)
        self.built = True

    def call(self, images: Any) -> Any:
        return self.critic(images)

    def fakes(self, rows: Any) -> Any:
        return self.generator(keras.random.normal((rows, NOISE), seed=self.seeds), training=True)

    def critic_loss(self, real: Any, fake: Any) -> Any:
        share = keras.random.uniform((ops.shape(real)[0], 1, 1, 1), seed=self.seeds)
        slopes = input_gradient(self.critic, real + share * (fake - real))
        lengths = ops.sqrt(ops.sum(ops.square(slopes), (1, 2, 3)))
        distance = ops.mean(self.critic(fake)) - ops.mean(self.critic(real))
        return distance + PENALTY * ops.mean(ops.square(lengths - 1))

    @portable
    def train_step(self, real: Any) -> dict[str, Any]:
        rows, weights = ops.shape(real)[0], self.critic.trainable_variables
        for _ in range(CRITIC_UPDATES):
            fake = ops.stop_gradient(self.fakes(rows))
            of_critic, found = value_and_gradients(
                lambda fake=fake: self.critic_loss(real, fake), weights
            )
            update(self.critic_optimizer, found, weights)
        weights = self.generator.trainable_variables
        of_generator, found = value_and_gradients(
            lambda: -ops.mean(self.critic(self.fakes(rows))), weights
        )
        update(self.optimizer, found, weights)
        return {"critic": of_critic, "generator": of_generator}


def train(images: np.ndarray, batch_size: int, size: int | None, width: int = 32) -> np.ndarray:
    """Returns by how much each weight has moved."""
    keras.utils.set_random_seed(0)
    adams = [keras.optimizers.Adam(2e-4, 0.5, 0.9) for _ in range(2)]
    model = WGAN(width, adams[0])
    adams[1].build(model.generator.trainable_variables)
    model.compile(adams[1])
    fo.split_batches(model, size)  # the one line

    def weights() -> np.ndarray:
        return np.concatenate([weight.numpy().ravel() for weight in model.trainable_weights])

    start = weights()
    model.fit(images, batch_size=batch_size, shuffle=False, verbose=0)
    return weights() - start


if __name__ == "__main__":
    images, _ = fashion.load("train", 5 * 512)
    (whole, peak), (split, own_peak) = (
        fashion.in_a_new_process(train, images, 512, size) for size in (None, 16)
    )
    distance = np.linalg.norm(split - whole) / np.linalg.norm(whole)
    print(f"Distance from the unsplit run, over how far that moved: {distance:.1e}")
    print(f"Peak at batch 512: {peak:.0f} MB unsplit, {own_peak:.0f} MB with 16 rows at a time")
