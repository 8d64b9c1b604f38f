"""Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017), and a way to measure one run's memory."""

import gzip
import multiprocessing
import resource
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import keras
import numpy as np

# Debian's package dataset-fashion-mnist, which saves the download.
INSTALLED = Path("/usr/share/datasets/fashion-mnist")


def load(part: str, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """The first images of "train" or "t10k", from -1 to 1, and their classes."""
    if INSTALLED.is_dir():
        images, labels = (
            np.frombuffer(gzip.decompress((INSTALLED / name).read_bytes()), "uint8", offset=header)
            for name, header in (
                (f"{part}-images-idx3-ubyte.gz", 16),
                (f"{part}-labels-idx1-ubyte.gz", 8),
            )
        )
    else:
        images, labels = keras.datasets.fashion_mnist.load_data()[part != "train"]
    images = images.reshape(-1, 28, 28, 1)[:rows]
    return images.astype("float32") / 127.5 - 1, labels[:rows].astype("int32")


def _with_peak(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    result, unit = function(*arguments), 1 if sys.platform == "darwin" else 1024
    return result, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def in_a_new_process(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    """The function's result, and the process's peak of memory in MB."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_with_peak, function, *arguments).result()
