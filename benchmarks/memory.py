"""Peak memory. Each case runs in a process of its own, since a peak cannot be reset."""

import ctypes
import gc
import math
import multiprocessing
import os
import re
import resource
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager
from itertools import chain
from pathlib import Path
from typing import Any
from unittest import mock

from .timing import Row


def apart(case: Callable[..., Row], *arguments: Any) -> Row:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(case, *arguments).result()


def peak_megabytes() -> float:
    """Of the accelerator, if there is one; otherwise of the process."""
    import keras

    if not is_on_cpu():
        return _peak_on(keras.ops.zeros(1).device, keras.backend.backend()) / 1e6
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    # On Linux, `getrusage` would count the peak of the process that started this one.
    [kilobytes] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes) / 1e6


def returning_freed_memory() -> AbstractContextManager[Any]:
    """A scope whose new processes give back what they free, which glibc and oneDNN would keep."""
    return mock.patch.dict(os.environ, MALLOC_MMAP_THRESHOLD_="131072", TF_ENABLE_ONEDNN_OPTS="0")


def peak_of(action: Callable[[], object]) -> float:
    """The megabytes that are held at most during the action. On a CPU, it needs Linux.

    JAX cannot reset an accelerator's peak, so there it is the peak since the process began.
    """
    import keras

    if is_on_cpu():
        Path("/proc/self/clear_refs").write_text("5")
    elif (backend := keras.backend.backend()) == "tensorflow":
        sys.modules[backend].config.experimental.reset_memory_stats("GPU:0")
    elif backend == "torch":
        sys.modules[backend].cuda.reset_peak_memory_stats()
    action()
    return peak_megabytes()


def held_megabytes() -> float:
    import keras

    gc.collect()
    if keras.backend.backend() == "jax" and not is_on_cpu():
        return keras.ops.zeros(1).device.memory_stats()["bytes_in_use"] / 1e6
    ctypes.CDLL(None).malloc_trim(0)
    return peak_of(lambda: None)


def is_on_cpu() -> bool:
    import keras

    return "cpu" in str(keras.ops.zeros(1).device).lower()


def _peak_on(device: Any, backend: str) -> int:
    framework = sys.modules[backend]
    if backend == "tensorflow":
        return framework.config.experimental.get_memory_info("GPU:0")["peak"]
    if backend == "torch":
        return framework.cuda.max_memory_allocated(device)
    return device.memory_stats()["peak_bytes_in_use"]


def _recipe(savings: list[str]) -> Row:
    import less_memory

    row: Row = {"savings": " + ".join(savings) or "none", "imports MB": peak_megabytes()}
    less_memory.train(savings)
    return row | {"peak MB": peak_megabytes()}


def activations() -> Iterator[Row]:
    """Four rows of 1,024 tokens in examples/less_memory.py, with one more saving each time."""
    savings = ["split", "recompute", "positions"]
    rows = [apart(_recipe, savings[:number]) for number in range(len(savings) + 1)]
    for row in rows:
        yield row | {"of the large batch": row["peak MB"] / rows[0]["peak MB"]}


def _peak(way: str, mode: str) -> Row:
    import keras
    import numpy as np

    import fused_optimizers as fo

    def fit(width: int) -> int:
        dense = [keras.layers.Dense(width, "tanh") for _ in range(24)]
        model = keras.Sequential([keras.Input((width,)), *dense])
        optimizer, rows = {
            "built-in": (keras.optimizers.Adam(gradient_accumulation_steps=4), 2),
            "Accumulated(k)": (fo.AdamAccumulated(4), 2),
            "short last window": (fo.AdamAccumulated(5), 2),
            "split": (fo.AdamAccumulated(1), 8),
            "split, cut calls": (fo.AdamAccumulated(1), 8),
            "split, stock Adam": (keras.optimizers.Adam(), 8),
        }[way]
        model.compile(optimizer, "mse", jit_compile=mode in ("xla", "jit"))
        if way.startswith("split"):
            fo.split_batches(model, 2, whole_batch_loss="cut" in way or None)
        x = np.random.default_rng(0).standard_normal((24, width), "float32")
        model.fit(x, x, rows, verbose=0)
        return int(model.count_params())

    fit(8)  # loads the compiler
    before = peak_megabytes()
    megabytes = 4e-6 * fit(2048)
    return {way: (peak_megabytes() - before) / megabytes}


def peak() -> Iterator[Row]:
    """The peak of `fit` in copies of the weights: Adam, 101M weights, 4 micro-batches of 2 rows.

    For the short last window, the data end 2 micro-batches into the third window of 5.
    """
    from .contenders import MODES

    os.environ["MALLOC_MMAP_THRESHOLD_"] = "131072"  # so that glibc gives back what is freed
    for mode in MODES:
        row: Row = {"mode": mode}
        ways = ("built-in", "Accumulated(k)", "short last window")
        for way in (*ways, "split", "split, cut calls", "split, stock Adam"):
            row |= apart(_peak, way, mode)
        yield row


def _uneven_model(dtype: str, bits: int, mode: str, width: int) -> Any:
    """It has 24 squares of this width, of which the last layer has 8."""
    import keras

    import fused_optimizers as fo

    dense = [keras.layers.Dense(n * width, "tanh", dtype=dtype) for n in [1] * 16 + [8]]
    model = keras.Sequential([keras.Input((width,)), *dense])
    optimizer = fo.AdamAccumulated(1, state_bits=8 if bits == 8 else 32)
    model.compile(optimizer, "mse", jit_compile=mode in ("xla", "jit"))
    return model


def _peak_bytes(dtype: str, bits: int, mode: str) -> Row:
    import numpy as np

    import fused_optimizers as fo

    def fit(width: int) -> int:
        fo.split_batches(model := _uneven_model(dtype, bits, mode, width), 2)
        x = np.random.default_rng(0).standard_normal((8, width), "float32")
        model.fit(x, np.tile(x, 8), 4, verbose=0)
        return int(model.count_params())

    fit(64)  # loads the compiler
    before = peak_megabytes()
    weights = fit(2048)
    return {"bytes a weight": 1e6 * (peak_megabytes() - before) / weights}


def _update_seconds(dtype: str, bits: int, mode: str) -> Row:
    """The fastest of three updates, each from the same sums."""
    import keras

    model, times = _uneven_model(dtype, bits, mode, 2048), []
    (optimizer := model.optimizer).build(model.weights)
    optimizer.accumulate([v.value for v in model.weights])
    groups = model.trainable_variables, optimizer.variables
    if mode == "jit":
        compiled = sys.modules["jax"].jit(
            lambda weights, state: optimizer.stateless_flush(state, weights), donate_argnums=(0, 1)
        )

        def update() -> None:
            results = compiled(*([v.value for v in group] for group in groups))
            for variable, value in zip(chain(*groups), chain(*results), strict=True):
                variable.assign(value)
    elif mode == "eager":
        update = optimizer.flush
    else:
        update = sys.modules["tensorflow"].function(optimizer.flush, jit_compile=mode == "xla")
    for _ in range(4):
        optimizer._window.pending.assign(1)
        began = time.perf_counter()
        update()
        keras.ops.convert_to_numpy(model.weights[-1].value[0])
        times.append(time.perf_counter() - began)
    return {"update s": min(times[1:])}


def peak_of_state() -> Iterator[Row]:
    """The peak of `fit` with the one line: Adam, 101M weights, a third of them in one variable."""
    from .contenders import MODES

    ways = [(dtype, bits) for dtype in ("float32", "bfloat16") for bits in (32, 8)]
    for mode in MODES:
        times = [apart(_update_seconds, *way, mode) for way in ways]
        for (dtype, bits), row in zip(ways, times, strict=True):
            with mock.patch.dict(os.environ, MALLOC_MMAP_THRESHOLD_=str(2**21)):
                size = apart(_peak_bytes, dtype, bits, mode)
            ratio = {"of float32's": row["update s"] / times[0]["update s"]}
            yield {"mode": mode, "weights": dtype, "state_bits": bits} | size | row | ratio


def _large_model(rule: str, kind: str) -> Row:
    import keras
    import numpy as np

    import fused_optimizers as fo

    settings = {"momentum": 0.9} if rule == "SGD" else {}
    if kind == "built-in":
        optimizer = getattr(keras.optimizers, rule)(gradient_accumulation_steps=8, **settings)
    else:
        optimizer = getattr(fo, f"{rule}Accumulated")(8, buffer=kind != "buffer=False", **settings)
    dense = [keras.layers.Dense(2048, "tanh") for _ in range(24)]
    model = keras.Sequential([keras.Input((2048,)), *dense])
    model.compile(optimizer, "mse")
    if kind == "weighed":
        fo.weigh_batches(model, count=lambda x, *_: keras.ops.sum(keras.ops.abs(x)))
    x = np.random.default_rng(0).standard_normal((32, 2048), "float32")
    # One `fit`, with an epoch for each window: starting one can take as long as a window.
    ends: list[float] = []
    clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(time.perf_counter()))
    model.fit(x, x, 4, epochs=6, verbose=0, callbacks=[clock])
    copies = sum(math.prod(v.shape) for v in optimizer.variables) / model.count_params()
    return {
        "rule": rule,
        "optimizer": kind,
        "state, in copies": copies,
        "peak MB": peak_megabytes(),
        "window s": float(np.median(np.diff(ends))),
    }


def state() -> Iterator[Row]:
    """`fit` on 101M weights (403 MB), k=8, micro-batch 4."""
    for rule in ("Adam", "SGD"):
        kinds = ("built-in", "ours", "weighed", "buffer=False")
        rows = [apart(_large_model, rule, kind) for kind in kinds]
        for row in rows:
            yield row | {"peak of built-in": row["peak MB"] / rows[0]["peak MB"]}
