"""The noise scale beside the loss at several batch sizes, and a k that follows it.

A small model predicts the next character of Python's language reference, which comes with Python.
Run as a script, it prints the results and draws the plot of docs/recipes.md.
"""

import sys
from pydoc_data.topics import topics

import keras
import numpy as np

import fused_optimizers as fo

CONTEXT, MICRO_BATCH, STAGE = 16, 32, 16_384
LARGEST_K = 128
Logs = dict[str, list[float]]


def data() -> tuple[np.ndarray, np.ndarray]:
    """Each character with those before it, shuffled."""
    text = " ".join(" ".join(topics.values()).split()).encode("ascii", "ignore")
    rows = np.lib.stride_tricks.sliding_window_view(np.frombuffer(text, "uint8"), CONTEXT + 1)
    rows = np.random.default_rng(0).permutation(np.unique(rows, axis=0)).astype("int32")
    return rows[:, :-1], rows[:, -1]


def train(k: int | None, stages: int = 16, seed: int = 0) -> Logs:
    """One pass over the data, with a log after each stage. If `k` is `None`, it follows."""
    keras.utils.set_random_seed(seed)
    model = keras.Sequential(
        [
            keras.Input((CONTEXT,), dtype="int32"),
            keras.layers.Embedding(128, 16),
            keras.layers.Flatten(),
            keras.layers.Dense(256, "gelu"),
            keras.layers.Dense(128),
        ]
    )
    optimizer = fo.AdamAccumulated(k or 2, track_statistics=True)
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))

    def follow(epoch: int) -> int:
        scale = float(optimizer.noise_scale)  # in micro-batches
        return 2 if np.isnan(scale) else int(2 ** np.round(np.log2(np.clip(scale, 2, LARGEST_K))))

    def rate(epoch: int) -> float:
        return 1e-3 * optimizer.accumulation_steps**0.5

    callbacks = [fo.callbacks.UpdateLogger(), keras.callbacks.LearningRateScheduler(rate)]
    if k is None:
        callbacks.insert(0, fo.callbacks.AccumulationScheduler(follow))
    (x, y), logs = data(), []
    options = {"verbose": 0, "callbacks": callbacks, "validation_batch_size": 4096}
    for rows in np.arange(stages * STAGE).reshape(stages, -1):
        held_out = x[-STAGE:], y[-STAGE:]
        history = model.fit(x[rows], y[rows], MICRO_BATCH, validation_data=held_out, **options)
        logs.append(history.history)
    return {key: [stage[key][0] for stage in logs] for key in logs[0]}


def plot(runs: dict[str, Logs], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure((10, 3.8), layout="constrained")
    noise, loss = figure.subplots(1, 2, sharex=True)
    for name, logs in runs.items():
        seen = STAGE * np.arange(1, len(logs["loss"]) + 1) / 1000
        style = {"color": "black", "linestyle": "--"} if "follow" in name else {}
        noise.plot(seen, MICRO_BATCH * np.array(logs["noise_scale"]), **style)
        loss.plot(seen, logs["val_loss"], label=name, **style)
    noise.set(xlabel="thousand rows seen", ylabel="noise scale, in rows", yscale="log")
    loss.set(xlabel="thousand rows seen", ylabel="held-out loss")
    loss.legend()
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    ways = {f"batch {k * MICRO_BATCH}": k for k in (2, 8, 32, 128)} | {"following the scale": None}
    results = {name: [train(k, seed=seed) for seed in range(3)] for name, k in ways.items()}
    for name, runs in results.items():
        losses, updates = ([run[key][-1] for run in runs] for key in ("val_loss", "updates"))
        print(f"{name}: {np.mean(losses):.3f} ± {np.std(losses, ddof=1):.3f}, updates {updates}")
    plot({name: runs[0] for name, runs in results.items()}, (sys.argv[1:] or ["noise.png"])[0])
