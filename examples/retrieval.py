"""A two-tower model finds the rest of a standard library docstring, given its first words.

The other rows of the batch are the negatives, so plain accumulation trains with fewer of them.
Prints the recall on unseen docstrings, for the large batch and for both ways to split it.

    python examples/retrieval.py
"""

import ast
import re
import sysconfig
from collections import Counter
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers, ops

import fused_optimizers as fo

BATCH, MICRO_BATCH = 256, 4
WORDS, QUERY, REST, UNSEEN = 2000, 8, 24, 500
WAYS = ("the large batch", "plain accumulation", "whole_batch_loss")


def docstrings() -> list[tuple[str, ...]]:
    root, found = Path(sysconfig.get_path("stdlib")), set()
    for path in (*root.glob("*.py"), *root.glob("*/*.py")):
        if path.parent.name not in ("test", "site-packages"):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.FunctionDef | ast.ClassDef):
                    found.add(tuple(re.findall("[a-z]+", (ast.get_docstring(node) or "").lower())))
    return sorted(words for words in found if len(words) >= 2 * QUERY)


def data() -> np.ndarray:
    """A row of word numbers for each docstring, with 0 for padding and for rare words."""
    texts = docstrings()
    common = Counter(word for words in texts for word in words).most_common(WORDS - 1)
    numbers = {word: number for number, (word, _) in enumerate(common, 1)}
    rows = np.zeros((len(texts), QUERY + REST), "int32")
    for row, words in zip(rows, texts, strict=True):
        row[: len(words)] = [numbers.get(word, 0) for word in words[: len(row)]]
    return np.random.default_rng(0).permutation(rows)


def two_towers() -> keras.Model:
    words, embedding = keras.Input((QUERY + REST,), dtype="int32"), layers.Embedding(WORDS, 64)

    def tower(part: Any) -> Any:
        present = ops.cast(ops.expand_dims(part > 0, -1), "float32")
        return layers.UnitNormalization()(ops.sum(embedding(part) * present, 1))

    return keras.Model(words, ops.stack([tower(words[:, :QUERY]), tower(words[:, QUERY:])], 1))


def in_batch_negatives(_: Any, vectors: Any) -> Any:
    queries, rests = vectors[:, 0], vectors[:, 1]
    scores = 10 * ops.matmul(queries, ops.transpose(rests))
    return ops.logsumexp(scores, 1) - 10 * ops.sum(queries * rests, 1)


def recall(rows: np.ndarray, way: str, seed: int, epochs: int = 6) -> list[float]:
    """How often the right rest is the nearest of all unseen ones, and among the 10 nearest."""
    keras.utils.set_random_seed(seed)
    model, seen = two_towers(), rows[UNSEEN:]
    model.compile(keras.optimizers.Adam(0.01), in_batch_negatives)
    if way != "the large batch":
        fo.split_batches(model, MICRO_BATCH, whole_batch_loss=False if way == WAYS[1] else None)
    model.fit(seen, np.zeros(len(seen)), BATCH, epochs=epochs, verbose=0)
    queries, rests = model.predict(rows[:UNSEEN], UNSEEN, verbose=0).transpose(1, 0, 2)
    scores = queries @ rests.T
    ranks = (scores > scores.diagonal()[:, None]).sum(1)
    return [float(np.mean(ranks < first)) for first in (1, 10)]


if __name__ == "__main__":
    pairs = data()
    for name in WAYS:
        results = np.transpose([recall(pairs, name, seed) for seed in range(3)])
        at_1, at_10 = (f"{row.mean():.3f} ± {row.std():.3f}" for row in results)
        print(f"{name}: recall at 1 is {at_1}, and at 10 {at_10}", flush=True)
