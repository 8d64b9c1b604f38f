"""The noise scale in NumPy, and a model whose gradients are known."""

import keras
import numpy as np
import pytest

from helpers.support import arrays, flat

KERNEL, BIAS = arrays(7, [(5, 2), (2,)])


def estimates(windows):
    """The last norm and the noise scale, for windows of (weight, gradients) pairs."""
    noise = signal = 0.0
    for window in windows:
        pairs = [(1 if w is None else w, flat(g)) for w, g in window if w != 0]
        total = sum(w for w, _ in pairs)
        mean = sum(w * g for w, g in pairs) / total
        if len(pairs) > 1:
            variance = sum(w * (g - mean) @ (g - mean) for w, g in pairs) / (len(pairs) - 1)
            noise = 0.98 * noise + variance
            signal = 0.98 * signal + mean @ mean - variance / total
    return np.linalg.norm(mean), noise / signal


def assert_statistics(optimizer, windows, norm_times=1, tolerance=1e-4):
    norm, scale = estimates(windows)
    assert scale > 0
    assert float(optimizer.gradient_norm) == pytest.approx(norm * norm_times, rel=tolerance)
    assert float(optimizer.noise_scale) == pytest.approx(scale, rel=tolerance)


def linear(**options):
    model = keras.Sequential([keras.Input((5,)), keras.layers.Dense(2, **options)])
    model.set_weights([KERNEL, BIAS])
    return model


def linear_windows(x, y, sizes, counts=None):
    """The windows of `linear` under "mse" at a rate of 0, each of micro-batches of these sizes."""
    counts = np.ones(len(x)) if counts is None else counts
    errors = (x.astype("float64") @ KERNEL + BIAS - y) * counts[:, None]

    def part(rows):
        weight = counts[rows].sum()
        gradients = [x[rows].T @ errors[rows], errors[rows].sum(0)]
        return weight, [g / max(weight, 1) for g in gradients]

    windows = np.arange(len(x)).reshape(-1, sum(sizes))
    return [list(map(part, np.split(rows, np.cumsum(sizes)[:-1]))) for rows in windows]
