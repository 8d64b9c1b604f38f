"""What the tests of 16-bit weights share."""

import keras
import ml_dtypes
import numpy as np

from helpers.support import SHAPES, arrays, flat, values

DTYPES = ("bfloat16", "float16")
# The most that rounding can change a number, over its size.
ROUNDING = {"bfloat16": 2.0**-8, "float16": 2.0**-11, "float32": 0.0}


def exact_in_16_bits(seed, shapes=SHAPES):
    return [np.round(array * 16) / 16 for array in arrays(seed, shapes)]


def small_gradients(seed, shapes=SHAPES):
    """Both types hold them exactly, and float16 does not hold Adam's share of their squares."""
    return [array * 2**-10 for array in exact_in_16_bits(seed + 1, shapes)]


def assert_rounds_to(variables, references, roundings=1):
    for variable, actual, wanted in zip(
        variables, values(variables), values(references), strict=True
    ):
        limit = roundings * ROUNDING[variable.dtype]
        np.testing.assert_allclose(actual.astype("float32"), wanted, rtol=limit, atol=1e-6)


def exact(loop):
    """Read each weight with its residual, as docs/checkpoints.md describes the format."""
    residuals = {v.path: v.numpy() for v in loop.optimizer.variables if "int" in v.dtype}
    return [with_residual(v.numpy(), v.dtype, residuals.get(v.path)) for v in loop.variables]


def with_residual(weight, dtype, residual):
    weight = weight.astype("float64")
    if residual is None:
        return weight
    limits, share = ml_dtypes.finfo(dtype), residual / 2.0 ** (8 * residual.itemsize)
    inward = np.abs(weight) * np.where(share * weight < 0, 1 - 1e-9, 1)
    power = 2 ** np.floor(np.log2(np.maximum(inward, float(limits.tiny))))
    return weight + share * power * float(limits.eps)


def assert_follows(actual, expected):
    """Each weight is the reference's, rounded, and its residual makes up the difference."""
    assert_rounds_to(actual.variables, expected.variables)
    assert np.abs(flat(expected.weights) - flat(expected.start)).max() > 1e-4
    np.testing.assert_allclose(flat(exact(actual)), flat(expected.weights), rtol=0, atol=2e-6)


def model_in(dtypes, optimizer=None):
    """Two layers with these dtypes, and the same weights in all of them."""
    dense = [keras.layers.Dense(n, dtype=dtype) for n, dtype in zip((3, 2), dtypes, strict=True)]
    model = keras.Sequential([keras.Input((4,)), *dense])
    model.set_weights(exact_in_16_bits(0, [tuple(v.shape) for v in model.weights]))
    if optimizer is not None:
        model.compile(optimizer, "mse")
    return model


def gradients_of(model, seed):
    return small_gradients(seed, [tuple(v.shape) for v in model.weights])


def advance(model, seeds):
    """Give each gradient to the innermost optimizer."""
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    for seed in seeds:
        pairs = zip(gradients_of(model, seed), model.weights, strict=True)
        optimizer.apply([keras.ops.cast(g, v.dtype) for g, v in pairs], model.weights)
    return model
