"""Padded text: what `trim_padding` gains, and what it costs a batch without padding."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import keras
import numpy as np
import retrieval

import fused_optimizers as fo

from .contenders import MODES, fit_seconds
from .memory import is_on_cpu
from .timing import Row, in_turns, seconds
from .workloads import DISTILGPT2, Workload

TEXT = Workload("docstrings", 4, 256, 8000, rows=4, tokens=256, k=8, is_tied=True)
UPDATES = 2
if not is_on_cpu():
    TEXT, UPDATES = replace(DISTILGPT2, rows=16, tokens=256), 4
LOSS = keras.losses.SparseCategoricalCrossentropy(True, reduction="mean_with_sample_weight")


def _rows() -> tuple[np.ndarray, ...]:
    """The words of random docstrings of the standard library, padded with 0."""
    texts, numbers = retrieval.docstrings(), dict[str, int]()
    rows = np.zeros((UPDATES * TEXT.k * TEXT.rows, TEXT.tokens + 1), "int32")
    for row, place in zip(rows, np.random.default_rng(0).permutation(len(texts)), strict=False):
        words = texts[place][: len(row)]
        row[: len(words)] = [numbers.setdefault(word, len(numbers) + 1) for word in words]
    return rows[:, :-1], rows[:, 1:], (rows[:, 1:] > 0).astype("float32")


def _timer(way: str, mode: str) -> Callable[[tuple[np.ndarray, ...]], float]:
    model, batch_size = TEXT.model(), TEXT.k * TEXT.rows
    optimizer = keras.optimizers.Adam() if way == "large batch" else fo.AdamAccumulated(1)
    if way == "built-in":
        optimizer, batch_size = keras.optimizers.Adam(gradient_accumulation_steps=TEXT.k), TEXT.rows
    model.compile(optimizer, LOSS, jit_compile=mode in ("xla", "jit"))
    if way in ("split", "trimmed"):
        fo.split_batches(model, TEXT.rows, trim_padding=way == "trimmed")
    return lambda data: fit_seconds(model, data, batch_size) / UPDATES


def padding() -> Iterator[Row]:
    """A transformer on docstrings padded to 256 words. Times are over the large batch's."""
    padded, (x, y) = _rows(), TEXT.data(UPDATES)
    full, fill = (x, y, np.ones(y.shape, "float32")), float(padded[2].mean())
    one = tuple(array[: TEXT.k * TEXT.rows] for array in padded)
    for mode in MODES:
        timers = {way: _timer(way, mode) for way in ("large batch", "built-in", "split", "trimmed")}
        first = {way: seconds(partial(timer, one)) for way, timer in timers.items()}
        turns = {way: partial(timer, padded) for way, timer in timers.items()}
        ms = in_turns(turns | {"full": partial(timers["trimmed"], full)}, 3)
        row = {"mode": mode, "fill": fill, "large batch ms": ms["large batch"]}
        row |= {way: ms[way] / ms["large batch"] for way in list(timers)[1:]}
        row |= {"trimmed / (fill x split)": ms["trimmed"] / (fill * ms["split"])}
        row |= {"no padding / split": ms["full"] / ms["split"]}
        yield row | {f"first s, {way}": first[way] for way in ("large batch", "split", "trimmed")}
