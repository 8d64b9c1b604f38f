"""distilgpt2's loss with 32-bit and with 8-bit state, and the manual's chart of it."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from .memory import apart, peak_megabytes
from .timing import Row

BATCH, MICRO_BATCH, TOKENS, UPDATES, RATE = 4, 2, 32, 200, 5e-5
# Each point of a curve is the mean of so many updates.
WINDOW = 10
CHART = Path(__file__).parent.parent / "docs" / "curves.png"


def _train(bits: int) -> Row:
    import keras_hub
    import text
    from distilgpt2 import LOSS, PRESET

    import fused_optimizers as fo

    backbone = keras_hub.models.Backbone.from_preset(PRESET, dropout=0.0)
    task = keras_hub.models.CausalLM.from_preset(PRESET, backbone=backbone)
    task.preprocessor.sequence_length = TOKENS
    optimizer = fo.AdamAccumulated(1, RATE, state_bits=8 if bits == 8 else 32)
    task.compile(optimizer=optimizer, loss=LOSS, weighted_metrics=[])
    fo.split_batches(task, MICRO_BATCH)
    rows, losses = text.sentences(UPDATES * BATCH), []
    for start in range(0, len(rows), BATCH):
        task.reset_metrics()
        losses.append(task.train_on_batch(rows[start : start + BATCH], return_dict=True)["loss"])
    peak = peak_megabytes()
    first = keras_hub.models.Backbone.from_preset(PRESET).get_weights()
    moved = [np.ravel(a - b) for a, b in zip(backbone.get_weights(), first, strict=True)]
    return {"state_bits": bits, "peak MB": peak, "losses": losses, "moved": np.concatenate(moved)}


def curves() -> Iterator[Row]:
    """distilgpt2 with Adam and the one line: 200 updates, each on 4 new lines of docstrings."""
    from matplotlib.figure import Figure

    rows, figure = [apart(_train, bits) for bits in (32, 8)], Figure((6, 2.5), layout="constrained")
    axes, reference = figure.subplots(), rows[0]["moved"].astype("float64")
    for row, style in zip(rows, ("-", "--"), strict=True):
        losses = np.reshape(row.pop("losses"), (-1, WINDOW)).mean(1)
        label = f"state_bits={row['state_bits']}, peak {row['peak MB']:,.0f} MB"
        axes.plot(np.arange(WINDOW, UPDATES + 1, WINDOW), losses, style, label=label)
        distance = np.linalg.norm(row.pop("moved") - reference) / np.linalg.norm(reference)
        yield row | {"last losses": f"{losses[-1]:.4f}", "distance": float(distance)}
    axes.set(xlabel="Update", ylabel="Loss")
    axes.legend(frameon=False)
    figure.savefig(CHART, dpi=100)
