"""Next-character prediction on the standard library's docstrings, padded to one length.

The lines differ much in length. Keras's built-in accumulation counts every micro-batch equally
and drifts from the large batch; `AdamAccumulated` stays on it.

    python examples/text.py drift.png
"""

import importlib
import inspect
import sys
from typing import Any

import keras
import numpy as np

import fused_optimizers as fo

MODULES = "argparse collections decimal difflib heapq inspect logging pathlib statistics tarfile"
LENGTH = 72


def sentences(rows: int) -> list[str]:
    lines = set()
    for module in map(importlib.import_module, MODULES.split()):
        for _, member in inspect.getmembers(module):
            is_own = getattr(member, "__module__", None) == module.__name__
            if is_own and isinstance(member.__doc__, str):
                lines.update(line.strip() for line in member.__doc__.splitlines())
    usable = sorted(line for line in lines if len(line) > 1 and line.isascii())
    return [usable[i] for i in np.random.default_rng(0).choice(len(usable), rows, replace=False)]


def data(rows: int) -> tuple[np.ndarray, np.ndarray]:
    """ASCII codes, with 0 for padding. The target is the input, one character on."""
    codes = np.zeros((rows, LENGTH + 1), "int32")
    for row, line in zip(codes, sentences(rows), strict=True):
        text = line.encode()[: LENGTH + 1]
        row[: len(text)] = list(text)
    return np.where(codes[:, 1:], codes[:, :-1], 0), codes[:, 1:]


class DenseEmbedding(keras.layers.Embedding):
    """Has a dense gradient, so that the large batch is a fair reference.

    On TensorFlow, stock Adam squares the repeated rows of a sparse gradient one by one.
    """

    def call(self, inputs: Any) -> Any:
        return keras.ops.one_hot(inputs, self.input_dim) @ self.embeddings


def model(optimizer: keras.Optimizer, seed: int = 0) -> keras.Model:
    keras.utils.set_random_seed(seed)
    result = keras.Sequential(
        [
            keras.Input((LENGTH,), dtype="int32"),
            DenseEmbedding(128, 16, mask_zero=True),
            keras.layers.Dense(48, "tanh"),
            keras.layers.Dense(128),
        ]
    )
    result.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return result


def drift(rows: int = 512, epochs: int = 12) -> dict[str, list[float]]:
    """After each epoch: the distance from the large batch's weights, over their own movement."""
    x, y = data(rows)
    large = model(keras.optimizers.Adam(0.01))
    small = {
        "Keras's built-in": model(keras.optimizers.Adam(0.01, gradient_accumulation_steps=16)),
        "AdamAccumulated": model(fo.AdamAccumulated(16, 0.01)),
    }

    def weights(trained: keras.Model) -> np.ndarray:
        return np.concatenate([w.ravel() for w in trained.get_weights()])

    start = weights(large)
    distances: dict[str, list[float]] = {name: [] for name in small}
    for _ in range(epochs):
        large.fit(x, y, batch_size=32, shuffle=False, verbose=0)
        moved = np.linalg.norm(weights(large) - start)
        for name, trained in small.items():
            trained.fit(x, y, batch_size=2, shuffle=False, verbose=0)
            distances[name].append(float(np.linalg.norm(weights(trained) - weights(large)) / moved))
    return distances


def plot(distances: dict[str, list[float]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure((6.4, 3.6), layout="constrained")
    axes = figure.add_subplot(xlabel="epoch", ylabel="distance / distance moved", yscale="log")
    axes.set_title("Padded text, 16 micro-batches of 2: distance from batch 32")
    for name, values in distances.items():
        axes.plot(range(1, len(values) + 1), values, marker=".", label=name)
    axes.legend()
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    result = drift()
    for label, series in result.items():
        print(f"{label}: {series[-1]:.1e}")
    if len(sys.argv) > 1:
        plot(result, sys.argv[1])
