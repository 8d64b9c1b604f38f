"""Sparse gradients of a large table, on TensorFlow."""

from collections.abc import Iterator
from functools import partial

import keras
import numpy as np
import tensorflow as tf

import fused_optimizers as fo

from .contenders import MODES, from_keras
from .timing import Row, medians
from .window import disagreement

SHAPE = (1_000_000, 64)


def embedding() -> Iterator[Row]:
    """Adam, k=8, on a 1M x 64 table; each micro-batch touches 4,096 rows, some of them twice."""
    random = np.random.default_rng(0)
    start = [random.standard_normal(SHAPE, "float32")]
    gradients = [
        [
            tf.IndexedSlices(
                tf.constant(random.random((4096, 64), "float32") + 0.1),
                tf.constant(random.integers(0, SHAPE[0], 4096)),
                tf.constant(SHAPE),
            )
        ]
        for _ in range(8)
    ]
    for mode in MODES:
        entries = {
            "ours": from_keras(fo.AdamAccumulated(8), start, mode),
            "built-in": from_keras(
                keras.optimizers.Adam(gradient_accumulation_steps=8), start, mode
            ),
        }
        ms = medians({name: partial(e.window, gradients, 8) for name, e in entries.items()}, 5)
        yield {
            "mode": mode,
            "ours ms": ms["ours"],
            "built-in ms": ms["built-in"],
            "speed-up": ms["built-in"] / ms["ours"],
            "disagreement": disagreement("Adam", entries, start),
        }
