"""The overhead: the time of `fit` on micro-batches over that of stock Adam on the large batch."""

from collections.abc import Callable, Iterator

import keras

import fused_optimizers as fo

from . import loops
from .contenders import BACKEND, MODES, fit_seconds
from .memory import is_on_cpu
from .timing import Row, in_turns, seconds
from .workloads import DISTILGPT2, LOSS, RESNET, SMALL, Images, Workload

WAYS = ("large batch", "built-in", "Accumulated(k)", "split", "cut calls", "floor")


def timer(work: Workload | Images, way: str, mode: str, updates: int) -> Callable[[], float]:
    """A function that makes this many updates, and returns the seconds for one."""
    model, (x, y) = work.model(), work.data(updates)
    if way in ("floor", "by hand"):
        update = loops.floor(model, mode) if way == "floor" else loops.torch_loop(model)
        xs, ys = (array.reshape(updates, work.k, work.rows, *array.shape[1:]) for array in (x, y))
        return lambda: seconds(lambda: list(map(update, xs, ys))) / updates
    optimizer, rows = {
        "large batch": (keras.optimizers.Adam(), work.k * work.rows),
        "built-in": (keras.optimizers.Adam(gradient_accumulation_steps=work.k), work.rows),
        "Accumulated(k)": (fo.AdamAccumulated(work.k), work.rows),
        "split": (fo.AdamAccumulated(1), work.k * work.rows),
        "cut calls": (fo.AdamAccumulated(1), work.k * work.rows),
    }[way]
    model.compile(optimizer, LOSS, jit_compile=mode in ("xla", "jit"))
    if way in ("split", "cut calls"):
        fo.split_batches(model, work.rows, whole_batch_loss=way == "cut calls" or None)
    return lambda: fit_seconds(model, (x, y), rows) / updates


def _rows(work: Workload | Images, updates: int, rounds: int) -> Iterator[Row]:
    for mode in MODES:
        ways = WAYS + ("by hand",) * (BACKEND == "torch")
        if isinstance(work, Images) and mode in ("xla", "jit"):
            ways = WAYS[:-1]  # XLA's convolutions are slow in the floor's loop
        ms = in_turns({way: timer(work, way, mode, updates) for way in ways}, rounds)
        row = {"work": work.name, "mode": mode, "large batch ms": ms["large batch"]}
        row |= {way: ms[way] / ms["large batch"] for way in ways[1:]}
        row |= {f"split / {way}": ms["split"] / ms[way] for way in ways[5:]}
        yield row | {"cut calls / split": ms["cut calls"] / ms["split"]}


def overhead() -> Iterator[Row]:
    """An update's time over the large batch's, with tiny micro-batches."""
    return _rows(SMALL, updates=3, rounds=7)


def conv_overhead() -> Iterator[Row]:
    """An update's time over the large batch's, for a ResNet with GroupNormalization."""
    return _rows(RESNET, updates=4, rounds=7)


def real_overhead() -> Iterator[Row]:
    """An update's time over the large batch's, for a model of distilgpt2's shape."""
    return _rows(DISTILGPT2, *((1, 2) if is_on_cpu() else (4, 3)))
