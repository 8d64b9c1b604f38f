"""Long rows of a language model: what `recompute` and `positions` save, and what they cost."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import keras
import numpy as np

import fused_optimizers as fo

from .contenders import BACKEND, MODES, fit_seconds
from .memory import apart, held_megabytes, is_on_cpu, peak_of, returning_freed_memory
from .timing import Row, in_turns
from .workloads import DISTILGPT2, LOSS, Workload

WAYS = ("stock", "RematScope", "ours")
BUDGET_MB = 2000
TOKENS, POSITIONS, ROUNDS = (1024, 128, 2) if is_on_cpu() else (4096, 512, 5)
ANSWERS = Workload("answers", 2, 256, 32_000, rows=2, tokens=TOKENS // 2, k=2, is_tied=True)


def _step(way: str, mode: str, tokens: int) -> partial[float]:
    """A function that makes one update, and returns its seconds."""
    work = replace(DISTILGPT2, rows=1, k=1, tokens=tokens)
    model = work.model(remat=way == "RematScope")
    optimizer = fo.AdamAccumulated(1) if way == "ours" else keras.optimizers.Adam()
    model.compile(optimizer, LOSS, jit_compile=mode in ("xla", "jit"))
    if way == "ours":
        fo.split_batches(model, 1, recompute=True, positions=POSITIONS)
    return partial(fit_seconds, model, work.data(1), 1)


def _megabytes(way: str, mode: str, tokens: int) -> Row:
    """Above what a CPU's process holds between steps. The first step also checks and compiles."""
    step = _step(way, mode, tokens)
    first = peak_of(step)
    if BACKEND == "torch":  # Keras keeps the last gradients, which are no state
        step.args[0].zero_grad()
    held = held_megabytes()
    return {"MB": peak_of(step) - held, "first step MB": first - held}


def _tuning_step(positions: int | None, mode: str, share: float) -> partial[float]:
    """An update in which only the last `share` of each row has a weight."""
    model, (x, y) = ANSWERS.model(), ANSWERS.data(1)
    model.compile(fo.AdamAccumulated(1), LOSS, jit_compile=mode in ("xla", "jit"))
    fo.split_batches(model, ANSWERS.rows, positions=positions)
    weights = np.zeros(y.shape, "float32") + (np.arange(y.shape[1]) >= y.shape[1] * (1 - share))
    return partial(fit_seconds, model, (x, y, weights), len(x))


def _answers(mode: str) -> Iterator[Row]:
    for share in (0.25, 1.0):
        ways = {"plain split": None, "positions": POSITIONS}
        times = in_turns({way: _tuning_step(ways[way], mode, share) for way in ways}, 5)
        row = {"mode": mode, "tokens": ANSWERS.tokens, "way": f"positions, {share:.0%} weighted"}
        ratio = times["positions"] / times["plain split"]
        yield row | {"ms": times["positions"], "time of the plain split": ratio}


def long_rows() -> Iterator[Row]:
    """One row at distilgpt2's shape, in MB above the weights and state; and prompts and answers."""
    for mode in MODES:
        with returning_freed_memory():
            sizes = {way: apart(_megabytes, way, mode, TOKENS) for way in WAYS}
        times = in_turns({way: _step(way, mode, TOKENS) for way in WAYS}, ROUNDS)
        for way in WAYS:
            row = {"mode": mode, "tokens": TOKENS, "way": way, **sizes[way], "ms": times[way]}
            yield row | {
                "memory of stock": sizes[way]["MB"] / sizes["stock"]["MB"],
                "time of stock": times[way] / times["stock"],
            }
        yield from _answers(mode)


def longest_row() -> Iterator[Row]:
    """The longest row, in steps of 512 tokens, within 2,000 MB above the weights and state."""
    for way, tokens in (("stock", 512), ("ours", 2048)):
        row: Row = {"way": way}
        with returning_freed_memory():
            while (size := apart(_megabytes, way, MODES[-1], tokens)["MB"]) <= BUDGET_MB:
                row |= {"tokens": tokens, "MB": size}
                tokens += 512
        yield row | {"MB at 512 more": size}
