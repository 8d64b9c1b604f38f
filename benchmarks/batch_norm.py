"""What the large batch's BatchNormalization costs in a deep network, and how near passes come."""

import warnings
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

import fused_optimizers as fo

from .memory import apart, held_megabytes, is_on_cpu, peak_of
from .timing import Row, seconds

PIXELS = 96 if is_on_cpu() else 224

WAYS = {
    "the large batch, with its rows reversed": None,
    "batch_norm_passes=1": (8, {"batch_norm_passes": 1}),
    "batch_norm_passes=3": (8, {"batch_norm_passes": 3}),
    "the default": (8, {}),
    "recompute=True, on the whole batch": (32, {"recompute": True}),
}


def _step(split: Any, rows: slice = slice(None)) -> Row:
    """The time, the memory and the gradient of one step."""
    random = np.random.default_rng(0)
    images, labels = random.random((32, PIXELS, PIXELS, 3), "float32"), random.integers(0, 10, 32)
    keras.utils.set_random_seed(0)
    model = keras.applications.ResNet50V2(weights=None, input_shape=images.shape[1:], classes=10)
    model.compile(keras.optimizers.SGD(1.0), "sparse_categorical_crossentropy")
    start, batch = model.get_weights(), (images[rows].copy(), labels[rows].copy())

    def weights() -> np.ndarray:
        return np.concatenate([weight.numpy().ravel() for weight in model.trainable_weights])

    before = weights()
    if split:
        fo.split_batches(model, split[0], **split[1])
    model.train_on_batch(images[:8], labels[:8])  # makes the plan
    model.set_weights(start)
    held, times = held_megabytes(), list[float]()
    warnings.filterwarnings("ignore", "BatchNormalization needs")
    peak = peak_of(lambda: times.append(seconds(lambda: model.train_on_batch(*batch))))
    row = {"seconds": times[0], "MB": peak - held}
    return row | {"gradient": before - weights()}


def batch_norm() -> Iterator[Row]:
    """An untrained ResNet50V2 on 32 random images, in micro-batches of 8."""
    large = apart(_step, None)
    for way, split in WAYS.items():
        order = slice(None, None, 1 if split else -1)
        row = {"pixels": PIXELS, "way": way} | apart(_step, split, order)
        error = np.linalg.norm(row.pop("gradient") - large["gradient"])
        yield row | {
            "times the large batch": row["seconds"] / large["seconds"],
            "error": float(error / np.linalg.norm(large["gradient"])),
        }
