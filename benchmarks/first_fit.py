"""The first `fit`, which traces and compiles. Each case runs in a process of its own."""

import time
from collections.abc import Iterator

from .memory import apart, peak_megabytes
from .timing import Row


def _case(way: str, mode: str) -> Row:
    import keras
    import numpy as np

    import fused_optimizers as fo

    dense = [keras.layers.Dense(32, "tanh") for _ in range(200)]
    model = keras.Sequential([keras.Input((32,)), *dense])
    optimizer = keras.optimizers.Adam() if way == "stock" else fo.AdamAccumulated(4)
    model.compile(optimizer, "mse", jit_compile=mode == "xla")
    if way == "weighed":
        fo.weigh_batches(model, count=lambda x, *_: keras.ops.sum(keras.ops.abs(x)))
    x = np.random.default_rng(0).standard_normal((32, 32), "float32")
    start = time.process_time()
    model.fit(x, x, 4, verbose=0)
    return {"mode": mode, "way": way, "CPU s": time.process_time() - start, "MB": peak_megabytes()}


def first_fit() -> Iterator[Row]:
    """CPU time and peak memory of a first `fit` of 8 steps, with 400 variables."""
    for mode in ("graph", "xla"):
        rows = [apart(_case, way, mode) for way in ("stock", "ours", "weighed")]
        for row in rows:
            yield row | {"of stock": row["CPU s"] / rows[0]["CPU s"]}
