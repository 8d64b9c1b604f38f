"""A real fine-tune through KerasHub, and the README's chart of it."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .memory import apart, peak_megabytes
from .timing import Row

BATCH, MICRO_BATCH, TOKENS, UPDATES = 16, 2, 128, 3
# Attention's key biases have a gradient of pure rounding noise, which Adam at its default epsilon
# would scale up to whole steps.
SETTINGS = {"learning_rate": 1e-4, "epsilon": 1e-5}
WAYS = ("the large batch", "gradient_accumulation_steps", "split_batches", "with trim_padding")
CHART = Path(__file__).parent.parent / "docs" / "fine_tune.png"


def _train(way: str) -> Row:
    import keras
    import keras_hub
    import retrieval
    from distilgpt2 import LOSS, PRESET

    import fused_optimizers as fo

    # Without dropout, since micro-batches draw other masks than the large batch does.
    backbone = keras_hub.models.Backbone.from_preset(PRESET, dropout=0.0)
    task = keras_hub.models.CausalLM.from_preset(PRESET, backbone=backbone)
    task.preprocessor.sequence_length = TOKENS

    def weights() -> np.ndarray:
        return np.concatenate([v.numpy().ravel() for v in task.trainable_variables])

    if way == "untrained":
        return {"weights": weights()}
    k = BATCH // MICRO_BATCH if way == WAYS[1] else None
    optimizer = keras.optimizers.Adam(gradient_accumulation_steps=k, **SETTINGS)
    task.compile(optimizer=optimizer, loss=LOSS)
    if way in WAYS[2:]:
        fo.split_batches(task, MICRO_BATCH, trim_padding=way == WAYS[3])
    texts, ends = retrieval.docstrings(), list[float]()
    places = np.random.default_rng(0).permutation(len(texts))[: UPDATES * BATCH]

    class Clock(keras.callbacks.Callback):
        def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
            ends.append(time.perf_counter())

    rows = [" ".join(texts[place]) for place in places]
    task.fit(rows, batch_size=BATCH // (k or 1), shuffle=False, verbose=0, callbacks=[Clock()])
    seconds = (ends[-1] - ends[(k or 1) - 1]) / (UPDATES - 1)  # the first update compiles
    return {"way": way, "peak MB": peak_megabytes(), "update s": seconds, "weights": weights()}


def _draw(rows: list[Row]) -> None:
    from matplotlib.figure import Figure

    figure = Figure((9, 2.3), layout="constrained")
    panels = (
        ("peak MB", "Peak memory, MB", "{:,.0f}"),
        ("update s", "Seconds for an update", "{:.1f}"),
        ("distance", "Distance from the large batch", "{:.3%}"),
    )
    colours = ["tab:gray", "tab:gray", "tab:blue", "tab:blue"]
    for axes, (key, title, form) in zip(figure.subplots(1, 3, sharey=True), panels, strict=True):
        values = [row[key] for row in rows]
        axes.bar_label(axes.barh(WAYS, values, color=colours), map(form.format, values), padding=3)
        axes.set(title=title, xticks=[], xlim=(0, 1.35 * max(values)), ylim=(3.5, -0.5))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(CHART, dpi=110)


def fine_tune() -> Iterator[Row]:
    """distilgpt2 with stock Adam: batch 16 of docstrings in 128 tokens, 2 rows at a time."""
    rows = [apart(_train, way) for way in WAYS]
    large = rows[0]["weights"]
    moved = np.linalg.norm(large - apart(_train, "untrained")["weights"])
    for row in rows:
        row["distance"] = float(np.linalg.norm(row.pop("weights") - large) / moved)
    _draw(rows)
    return iter(rows)
