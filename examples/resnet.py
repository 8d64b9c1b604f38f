"""Train a small ResNet on Fashion-MNIST at batch 32, with only 2 images in memory at a time.

Its BatchNormalization needs all 32. Run as a script, this prints the accuracy, the time and the
peak of memory for the large batch, and for 1, 3 and "exact" `batch_norm_passes`.
"""

import statistics
import time
import warnings
from collections.abc import Callable

import fashion
import keras
import numpy as np
from keras import layers

import fused_optimizers as fo

BATCH_SIZE, UPDATES, SEEDS = 32, 300, range(3)


def resnet(
    shape: tuple[int, ...], widths: tuple[int, ...], norm: Callable[[], keras.Layer]
) -> keras.Model:
    """A residual block for each width, which halves the image if it is wider than the last."""

    def convolved(x: keras.KerasTensor, width: int, stride: int) -> keras.KerasTensor:
        return norm()(layers.Conv2D(width, 3, stride, "same", use_bias=False)(x))

    images = keras.Input(shape)
    x = layers.ReLU()(convolved(images, widths[0], 1))
    for width in widths[1:]:
        stride = 1 + (width > x.shape[-1])
        inner = convolved(layers.ReLU()(convolved(x, width, stride)), width, 1)
        x = layers.ReLU()(inner + (layers.Conv2D(width, 1, 2)(x) if stride > 1 else x))
    return keras.Model(images, layers.Dense(10)(layers.GlobalAveragePooling2D()(x)))


def train(
    images: np.ndarray, labels: np.ndarray, passes: int | str | None, seed: int
) -> tuple[keras.Model, float]:
    """Returns the model, and the seconds for one update. Without `passes`, nothing is split."""
    keras.utils.set_random_seed(seed)
    model = resnet(images.shape[1:], (8, 16, 32), lambda: layers.BatchNormalization(momentum=0.9))
    rate = keras.optimizers.schedules.CosineDecay(1e-2, len(images) // BATCH_SIZE)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(rate), loss, metrics=["accuracy"])
    if passes:
        fo.split_batches(model, 2, batch_norm_passes=passes)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "BatchNormalization needs")
        model.train_on_batch(images[:BATCH_SIZE], labels[:BATCH_SIZE])  # compiles
        start, rest = time.perf_counter(), (images[BATCH_SIZE:], labels[BATCH_SIZE:])
        model.fit(*rest, BATCH_SIZE, shuffle=False, verbose=0)
    return model, (time.perf_counter() - start) * BATCH_SIZE / len(rest[0])


def run(passes: int | str | None, seed: int) -> tuple[float, float]:
    model, seconds = train(*fashion.load("train", UPDATES * BATCH_SIZE), passes, seed)
    return model.evaluate(*fashion.load("t10k", 10_000), BATCH_SIZE, verbose=0)[1], seconds


if __name__ == "__main__":
    for passes in (None, 1, 3, "exact"):
        results, peaks = zip(
            *(fashion.in_a_new_process(run, passes, seed) for seed in SEEDS), strict=True
        )
        accuracies, seconds = zip(*results, strict=True)
        print(
            f"{f'batch_norm_passes={passes}' if passes else 'the large batch'}: accuracy "
            f"{statistics.mean(accuracies):.3f} ± {statistics.stdev(accuracies):.3f}, "
            f"{1000 * statistics.median(seconds):.0f} ms for an update, peak {max(peaks):.0f} MB",
            flush=True,
        )
