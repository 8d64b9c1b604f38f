"""Run the benchmarks, print their tables, and optionally write them as JSON."""

import argparse
import importlib
import json
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from .timing import Row

BACKENDS = ("tensorflow", "jax", "torch")
# Each suite's module, and the back ends that it runs on.
SUITES = {
    "overhead": ("overhead", BACKENDS),
    "conv_overhead": ("overhead", BACKENDS),
    "real_overhead": ("overhead", BACKENDS),
    "peak": ("memory", BACKENDS),
    "peak_of_state": ("memory", BACKENDS),
    "first_fit": ("first_fit", ("tensorflow",)),
    "window": ("window", BACKENDS),
    "scaling": ("window", BACKENDS),
    "family": ("window", BACKENDS),
    "statistics": ("window", BACKENDS),
    "embedding": ("embedding", ("tensorflow",)),
    "activations": ("memory", BACKENDS),
    "state": ("memory", BACKENDS),
    "fine_tune": ("fine_tune", ("tensorflow",)),
    "curves": ("curves", ("jax",)),
    "start": ("start", BACKENDS),
    "batch_norm": ("batch_norm", ("torch",)),
    "long_rows": ("long_rows", BACKENDS),
    "longest_row": ("long_rows", ("jax",)),
    "experts": ("experts", ("tensorflow", "jax")),
    "padding": ("padding", BACKENDS),
    "workers": ("workers", ("tensorflow",)),
    "adam_a": ("convergence", ("jax",)),
    "normalisation": ("convergence", ("jax",)),
}


def _run(name: str) -> tuple[str, str, list[Row]]:
    import keras

    suite = getattr(importlib.import_module(f"benchmarks.{SUITES[name][0]}"), name)
    rows, placed = list(suite()), keras.ops.zeros(1).device
    return suite.__doc__, str(getattr(placed, "device_kind", placed)).split("/device:")[-1], rows


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if value >= 100 else f"{value:.3g}"
    return "" if value is None else str(value)


def _table(rows: list[Row]) -> str:
    columns = list(dict.fromkeys(name for row in sorted(rows, key=len)[::-1] for name in row))
    lines = [columns, *([_cell(row.get(name)) for name in columns] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    choices = f"all, or {', '.join(SUITES)}"
    parser.add_argument("suites", nargs="*", default=["overhead"], help=choices)
    parser.add_argument("--backend", choices=BACKENDS, action="append", help="by default, all")
    parser.add_argument("--json", type=Path, help="write the rows to this file too")
    arguments = parser.parse_args()
    every = [
        name
        for name in SUITES
        if name not in ("fine_tune", "curves", "start", "experts") or find_spec("keras_hub")
    ]
    names = every if arguments.suites == ["all"] else arguments.suites
    if unknown := set(names) - set(SUITES):
        parser.error(f"unknown suite {unknown.pop()}")
    sys.path.append(str(Path(__file__).parent.parent / "examples"))
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    # A suite and its cases are processes that share a GPU.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    # A spawned process cannot import a package's `__main__` under that name.
    run = importlib.import_module("benchmarks.__main__")._run
    results = []
    for name in names:
        for backend in (b for b in SUITES[name][1] if b in (arguments.backend or BACKENDS)):
            os.environ["KERAS_BACKEND"] = backend
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                title, device, rows = pool.submit(run, name).result()
            print(f"\n{name} on {backend}, {device}. {title}\n\n{_table(rows)}", flush=True)
            results.append({"suite": name, "backend": backend, "device": device, "rows": rows})
            if arguments.json:
                arguments.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
