"""A loss and a layer that fail on a marked row."""

import time

from keras import layers, ops

from helpers.support import (
    BACKEND,
)


def checked_mse(y, y_pred):
    """Raises for a target of 99, after the forward pass."""

    def check(y):
        if (y == 99).any():
            time.sleep(0.05)  # in a graph, whatever does not wait for the loss runs meanwhile
            raise ValueError("bad row")
        return y

    if BACKEND == "tensorflow":
        import tensorflow as tf

        y = tf.ensure_shape(tf.numpy_function(check, [y], y.dtype, stateful=False), y.shape)
    else:
        check(y)
    return ops.mean(ops.square(y - y_pred), axis=-1)


def out_of_memory():
    if BACKEND == "tensorflow":
        return MemoryError()  # which leaves `tf.py_function` as a ResourceExhaustedError
    if BACKEND == "torch":
        import torch

        return torch.OutOfMemoryError("CUDA out of memory")
    return RuntimeError("RESOURCE_EXHAUSTED: Out of memory")


class Cramped(layers.Layer):
    """Runs out of memory at a micro-batch of more than 5 rows that holds a 99."""

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        def check(x):
            if len(x) > 5 and (x == 99).any():
                raise out_of_memory()
            return x

        if BACKEND == "torch":
            return x if x.is_meta else check(x)
        import tensorflow as tf

        return tf.ensure_shape(tf.numpy_function(check, [x], x.dtype), x.shape)
