"""What the large batch's BatchNormalization costs in a deep network, and how near passes come."""

import re
import warnings
from collections.abc import Iterator

import keras
import numpy as np

import fused_optimizers as fo

from .timing import Row, seconds

PIXELS = 160


def batch_norm() -> Iterator[Row]:
    """An untrained ResNet50V2 on 32 random images of 160 x 160, in micro-batches of 8."""
    random = np.random.default_rng(0)
    images, labels = random.random((32, PIXELS, PIXELS, 3), "float32"), random.integers(0, 10, 32)
    keras.utils.set_random_seed(0)
    model = keras.applications.ResNet50V2(weights=None, input_shape=images.shape[1:], classes=10)
    model.compile(keras.optimizers.SGD(1.0), "sparse_categorical_crossentropy")
    start = model.get_weights()

    def weights() -> np.ndarray:
        return np.concatenate([weight.numpy().ravel() for weight in model.trainable_weights])

    def step(rows: slice = slice(None)) -> tuple[float, np.ndarray]:
        """Its time, and its gradient."""
        model.set_weights(start)
        before, batch = weights(), (images[rows].copy(), labels[rows].copy())
        return seconds(lambda: model.train_on_batch(*batch)), before - weights()

    def row(name: str, time: float, found: np.ndarray) -> Row:
        error = float(np.linalg.norm(found - wanted) / np.linalg.norm(wanted))
        return {"way": name, "seconds": time, "times the large batch": time / unit, "error": error}

    _, wanted = step()
    reversed_rows = step(slice(None, None, -1))
    unit = min(reversed_rows[0], step()[0])
    yield row("the large batch, with its rows reversed", *reversed_rows)
    for passes in (1, 3, "exact"):
        fo.split_batches(model, 8, batch_norm_passes=passes)
        with warnings.catch_warnings(action="ignore"):
            model.train_on_batch(images[:8], labels[:8])  # makes the plan
        with warnings.catch_warnings(record=True, action="always") as caught:
            measured = step()
        taken = re.findall(r"took (\d+) passes", " ".join(str(x.message) for x in caught))
        yield row(f"batch_norm_passes={passes!r}", *measured) | {"passes": (*taken, passes)[0]}
