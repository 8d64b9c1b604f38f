"""What the tests of `state_bits=8` share."""

import keras
import numpy as np

from helpers.support import arrays, flat

# The kernel is large enough for codes, and its last group is short.
SHAPES = [(67, 62), (62,)]


def distance(actual, expected, start):
    """How far two runs ended apart, over how far the reference moved."""
    moved = np.linalg.norm(flat(expected) - flat(start))
    assert moved > 1e-2
    return np.linalg.norm(flat(actual) - flat(expected)) / moved


def first_weights(shapes=SHAPES):
    return [np.round(array * 16) / 128 for array in arrays(0, shapes)]  # exact in 16 bits


def gradients(seed, shapes=SHAPES):
    """They share a direction, span two decades, and are exact in 16 bits."""
    pairs = zip(arrays(1000, shapes), arrays(seed + 1, shapes), strict=True)
    sizes = (2.0 ** -(7 + np.arange(shape[-1]) % 7) for shape in shapes)
    return [(np.round((a + b) * 8) * x).astype("f") for (a, b), x in zip(pairs, sizes, strict=True)]


def model_in(dtype, optimizer=None):
    dense = keras.layers.Dense(SHAPES[0][1], dtype=dtype, name="dense")
    model = keras.Sequential([keras.Input(SHAPES[0][:1]), dense], name="model")
    model.set_weights(first_weights())
    if optimizer is not None:
        model.compile(optimizer, "mse")
    return model


def advance(model, seeds):
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    for seed in seeds:
        pairs = zip(gradients(seed), model.weights, strict=True)
        optimizer.apply([keras.ops.cast(g, v.dtype) for g, v in pairs], model.weights)
    return model


def has_codes(optimizer):
    return any("int8" in v.dtype and "kernel_" in v.name for v in optimizer.variables)
