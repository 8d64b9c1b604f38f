"""A small Mixtral from KerasHub, whose routers' balance needs the whole batch."""

from collections.abc import Iterator
from functools import partial

import keras
import keras_hub
import numpy as np

import fused_optimizers as fo

from .contenders import BACKEND, fit_seconds
from .memory import apart, held_megabytes, peak_of, returning_freed_memory
from .timing import Row
from .workloads import LOSS

ROWS, TOKENS, WORDS = 16, 128, 8000
WAYS = {"stock": None, "one line": {}, "both options": {"recompute": True, "positions": 128}}


def _measure(way: str) -> Row:
    keras.utils.set_random_seed(0)
    backbone = keras_hub.models.MixtralBackbone(WORDS, 4, 4, 256, 896, 2, num_experts=8)
    model = keras_hub.models.MixtralCausalLM(backbone, preprocessor=None)
    optimizer = keras.optimizers.Adam() if way == "stock" else fo.AdamAccumulated(1)
    model.compile(optimizer, LOSS, weighted_metrics=None, jit_compile=BACKEND == "jax")
    if (options := WAYS[way]) is not None:
        fo.split_batches(model, 2, **options)
    tokens = np.random.default_rng(0).integers(0, WORDS, (ROWS, TOKENS + 1), "int32")
    x = {"token_ids": tokens[:, :-1], "padding_mask": np.ones((ROWS, TOKENS), "int32")}
    step, times = partial(fit_seconds, model, (x, tokens[:, 1:]), ROWS), list[float]()
    step()
    if BACKEND == "torch":  # Keras keeps the last gradients, which are no state
        model.zero_grad()
    held = held_megabytes()
    return {"MB": peak_of(lambda: times.append(step())) - held, "s": times[0]}


def experts() -> Iterator[Row]:
    """4 blocks of 8 experts, on 16 rows of 128 tokens, 2 at a time. MB are above the state."""
    with returning_freed_memory():
        rows = {way: apart(_measure, way) for way in WAYS}
    for way, row in rows.items():
        ratios = {f"{name} of stock": row[name] / rows["stock"][name] for name in row}
        yield {"way": way} | row | ratios
