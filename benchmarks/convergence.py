"""What the inexact choices cost in training: AdamA, and BatchNormalization."""

import statistics
from collections.abc import Iterator

import digits
import keras
import numpy as np
import text

import fused_optimizers as fo

from .timing import Row

SEEDS = range(5)
CROSSENTROPY = "sparse_categorical_crossentropy"


def _spread(values: list[float]) -> str:
    return f"{statistics.mean(values):.3f} ± {statistics.stdev(values):.3f}"


def _digits(optimizer: keras.Optimizer, k: int, seed: int) -> float:
    rows, model = digits.data(), digits.model(seed=seed)
    model.compile(optimizer, CROSSENTROPY)
    model.fit(rows["x"][:1280], rows["y"][:1280], 128 // k, 15, verbose=0)
    return float(model.evaluate(rows["x_val"], rows["y_val"], 512, verbose=0))


def _text(optimizer: keras.Optimizer, k: int, seed: int) -> float:
    (x, y), model = text.data(704), text.model(optimizer, seed)
    model.fit(x[:512], y[:512], 64 // k, 12, verbose=0)
    return float(model.evaluate(x[512:], y[512:], 512, verbose=0))


def adam_a() -> Iterator[Row]:
    """Validation loss, mean ± standard deviation over 5 seeds; rate 0.01 unless divided."""
    for name, train in (("digits", _digits), ("text", _text)):
        for k in (4, 32):
            row: Row = {"data": name, "k": k}
            for label, rate, buffer in (
                ("Adam", 0.01, True),
                ("AdamA", 0.01, False),
                ("AdamA, rate / √k", 0.01 / k**0.5, False),
            ):
                losses = []
                for seed in SEEDS:
                    keras.utils.set_random_seed(seed)
                    losses.append(train(fo.AdamAccumulated(k, rate, buffer=buffer), k, seed))
                row[label] = _spread(losses)
            yield row


def normalisation() -> Iterator[Row]:
    """The digits, 10 epochs of Adam: 16 micro-batches of 8 against batch 128."""
    rows = digits.data()
    x, y = rows["x"][:1280], rows["y"][:1280]
    norms = {
        "BatchNormalization": lambda: keras.layers.BatchNormalization(momentum=0.9),
        "with match_batch_norm": lambda: keras.layers.BatchNormalization(momentum=0.9),
        "frozen BatchNormalization": lambda: keras.layers.BatchNormalization(trainable=False),
        "GroupNormalization": lambda: keras.layers.GroupNormalization(4),
    }
    for name, norm in norms.items():
        small, large = digits.model(norm()), digits.model(norm())
        small.compile(fo.AdamAccumulated(16, 5e-3), CROSSENTROPY)
        large.compile(keras.optimizers.Adam(5e-3), CROSSENTROPY)
        if "match" in name:
            fo.match_batch_norm(small, 16)
        small.fit(x, y, 8, 10, verbose=0, shuffle=False)
        large.fit(x, y, 128, 10, verbose=0, shuffle=False)
        row: Row = {"layer": name}
        for label, group in (
            ("weights", "trainable_weights"),
            ("statistics", "non_trainable_weights"),
        ):
            pair = ([np.zeros(1), *(w.numpy() for w in getattr(m, group))] for m in (small, large))
            row[f"largest difference in {label}"] = digits.largest_difference(*pair)
        yield row | {"accuracy": digits.accuracy(small), "at batch 128": digits.accuracy(large)}
