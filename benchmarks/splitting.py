"""What `split_batches` costs beside the large batch. Each case runs in a process of its own."""

import time
from collections.abc import Iterator
from functools import partial

from .memory import apart, peak_megabytes
from .timing import Row

K = 8
WAYS = ("large batch", "one pass", "cut calls", "AdamAccumulated", "built-in")


def _case(way: str) -> Row:
    import keras
    import numpy as np

    import fused_optimizers as fo

    depth, width, length, rows = 12, 256, 256, 256
    dense = [keras.layers.Dense(width, "tanh") for _ in range(depth)]
    pooling = keras.layers.GlobalAveragePooling1D()
    model = keras.Sequential([keras.Input((length, width)), *dense, pooling])
    optimizer, batch_size = keras.optimizers.Adam(), rows
    if way == "AdamAccumulated":
        optimizer, batch_size = fo.AdamAccumulated(K), rows // K
    elif way == "built-in":
        optimizer, batch_size = keras.optimizers.Adam(gradient_accumulation_steps=K), rows // K
    model.compile(optimizer, "mse")
    if way in ("one pass", "cut calls"):
        fo.split_batches(model, rows // K, whole_batch_loss=way == "cut calls")
    x = np.random.default_rng(0).standard_normal((rows, length, width), "float32")
    starts: list[float] = []
    ends: list[float] = []
    clock = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda *_: starts.append(time.perf_counter()),
        on_epoch_end=lambda *_: ends.append(time.perf_counter()),
    )
    model.fit(x, x[:, 0], batch_size, epochs=6, verbose=0, callbacks=[clock])
    seconds = float(np.median(np.subtract(ends, starts)[1:]))
    return {"way": way, "peak MB": peak_megabytes(), "update s": seconds}


def splitting() -> Iterator[Row]:
    """`fit` with Adam, on the large batch and on 8 micro-batches."""
    rows = list(map(partial(apart, _case), WAYS))
    for row in rows:
        yield row | {"time of large batch": row["update s"] / rows[0]["update s"]}
