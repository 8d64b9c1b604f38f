"""What `split_batches` costs beside the large batch. Each case runs in a process of its own."""

import time
from collections.abc import Iterator

from .memory import apart, peak_megabytes
from .timing import Row

# Layers, their width, positions in a row, and rows in the batch.
MODELS = {"activations dominate": (12, 256, 256, 256), "weights dominate": (12, 2048, 1, 32)}
K = 8


def _case(name: str, way: str) -> Row:
    import keras
    import numpy as np

    import fused_optimizers as fo

    depth, width, length, rows = MODELS[name]
    dense = [keras.layers.Dense(width, "tanh") for _ in range(depth)]
    pooling = keras.layers.GlobalAveragePooling1D()
    model = keras.Sequential([keras.Input((length, width)), *dense, pooling])
    optimizer, batch_size = keras.optimizers.Adam(), rows
    if way == "AdamAccumulated":
        optimizer, batch_size = fo.AdamAccumulated(K), rows // K
    elif way == "built-in":
        optimizer, batch_size = keras.optimizers.Adam(gradient_accumulation_steps=K), rows // K
    model.compile(optimizer, "mse")
    if way in ("split_batches", "whole_batch_loss"):
        fo.split_batches(model, rows // K, whole_batch_loss=way == "whole_batch_loss")
    x = np.random.default_rng(0).standard_normal((rows, length, width), "float32")
    starts: list[float] = []
    ends: list[float] = []
    clock = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda *_: starts.append(time.perf_counter()),
        on_epoch_end=lambda *_: ends.append(time.perf_counter()),
    )
    model.fit(x, x[:, 0], batch_size, epochs=6, verbose=0, callbacks=[clock])
    seconds = float(np.median(np.subtract(ends, starts)[1:]))
    return {"model": name, "way": way, "peak MB": peak_megabytes(), "update s": seconds}


def splitting() -> Iterator[Row]:
    """`fit` with Adam, on the large batch and on 8 micro-batches."""
    for name in MODELS:
        ways = ("large batch", "split_batches", "whole_batch_loss", "AdamAccumulated", "built-in")
        rows = [apart(_case, name, way) for way in ways]
        for row in rows:
            large, split = (row["update s"] / other["update s"] for other in rows[:2])
            yield row | {"time of large batch": large, "time of split": split}
