"""How long a user waits for the first update of a real model. Each case has its own process."""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from .memory import apart, peak_megabytes
from .timing import Row

ROWS, MICRO_BATCH, TOKENS = 8, 2, 128
WAYS: dict[str, dict[str, Any] | None] = {
    "stock": None,
    "one line": {},
    "trim_padding": {"trim_padding": True},
    "all three options": {"trim_padding": True, "recompute": True, "positions": 128},
}


def _case(way: str) -> Row:
    import keras
    import keras_hub
    from distilgpt2 import LOSS, PRESET

    import fused_optimizers as fo

    task = keras_hub.models.CausalLM.from_preset(PRESET, preprocessor=None)
    task.compile(optimizer=keras.optimizers.Adam(1e-4), loss=LOSS)
    if (options := WAYS[way]) is not None:
        fo.split_batches(task, MICRO_BATCH, **options)
    random, times = np.random.default_rng(0), []
    for _ in range(4):
        mask = np.arange(TOKENS) < random.integers(8, TOKENS // 2 - 8, (ROWS, 1))
        tokens = random.integers(1, 50000, mask.shape, "int32") * mask
        began = time.perf_counter()
        task.train_on_batch({"token_ids": tokens, "padding_mask": mask}, tokens, mask.astype("f"))
        times.append(time.perf_counter() - began)
    return {"way": way, "first s": times[0], "later s": min(times[1:]), "MB": peak_megabytes()}


def start() -> Iterator[Row]:
    """distilgpt2 with stock Adam on 8 rows of 128 tokens, a quarter of them text, 2 at a time."""
    rows = [apart(_case, way) for way in WAYS]
    for row in rows:
        yield row | {"first, of stock": row["first s"] / rows[0]["first s"]}
