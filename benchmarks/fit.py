"""Whole `fit` runs, where computing the gradients takes most of the time."""

from collections.abc import Iterator
from functools import partial

import keras
import numpy as np
from keras import layers

import fused_optimizers as fo

from .contenders import MODES
from .timing import Row, medians, seconds


def transformer(optimizer: keras.Optimizer, mode: str) -> keras.Model:
    keras.utils.set_random_seed(0)
    tokens = keras.Input((32,), dtype="int32")
    hidden = layers.Embedding(2000, 256)(tokens)
    for _ in range(4):
        normed = layers.LayerNormalization()(hidden)
        hidden += layers.MultiHeadAttention(4, 64)(normed, normed, use_causal_mask=True)
        hidden += layers.Dense(256)(layers.Dense(1024, "gelu")(layers.LayerNormalization()(hidden)))
    model = keras.Model(tokens, layers.Dense(2000)(hidden))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, jit_compile=mode in ("xla", "jit"))
    return model


def fit() -> Iterator[Row]:
    """An epoch of 32 micro-batches of 2 x 32 tokens, k=8, on a 4M-weight transformer."""
    tokens = np.random.default_rng(0).integers(0, 2000, (64, 33))
    for mode in MODES:
        models = {
            "ours": transformer(fo.AdamAccumulated(8), mode),
            "built-in": transformer(keras.optimizers.Adam(gradient_accumulation_steps=8), mode),
        }
        epochs = {
            name: partial(model.fit, tokens[:, :-1], tokens[:, 1:], 2, verbose=0, shuffle=False)
            for name, model in models.items()
        }
        first = {name: seconds(epoch) for name, epoch in epochs.items()}
        ms = medians(epochs, 5)
        ours, builtin = (model.history.history["loss"][0] for model in models.values())
        yield {
            "mode": mode,
            "ours ms": ms["ours"],
            "built-in ms": ms["built-in"],
            "speed-up": ms["built-in"] / ms["ours"],
            "first epoch s": first["ours"],
            "built-in first s": first["built-in"],
            "loss disagreement": abs(ours / builtin - 1),
        }
