"""How near `batch_norm_passes` comes to the large batch's gradient in a deep network."""

import warnings
from collections.abc import Iterator
from functools import partial

import fashion
import keras
import numpy as np

import fused_optimizers as fo

from .timing import Row


def batch_norm() -> Iterator[Row]:
    """An untrained ResNet50V2 on 16 images of Fashion-MNIST, in micro-batches of 2."""
    warnings.filterwarnings("ignore", "BatchNormalization couples rows")
    images, labels = fashion.load("train", 16)
    images = np.pad(images, [(0, 0), (2, 2), (2, 2), (0, 0)])
    keras.utils.set_random_seed(0)
    model = keras.applications.ResNet50V2(weights=None, input_shape=(32, 32, 1), classes=10)
    model.compile(keras.optimizers.SGD(1.0), "sparse_categorical_crossentropy")
    start = model.get_weights()

    def weights() -> np.ndarray:
        return np.concatenate([weight.numpy().ravel() for weight in model.trainable_weights])

    before, step = weights(), partial(model.train_on_batch, images, labels)
    step()
    wanted = before - weights()
    for passes in (1, 3, 5, 10, 15, 20):
        fo.split_batches(model, 2, batch_norm_passes=passes)
        model.set_weights(start)
        step()
        error = np.linalg.norm(before - weights() - wanted) / np.linalg.norm(wanted)
        yield {"passes": passes, "relative error": float(error)}
