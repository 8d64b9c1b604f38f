"""The model and data of digits.yaml.

Run as a script after `fused-optimizers train examples/digits.yaml`, it trains the same model with
stock Adam on the large batch, and compares the two.
"""

from pathlib import Path

import keras
import numpy as np
from ruamel.yaml import YAML
from sklearn.datasets import load_digits


def data(batch_size: int | None = None) -> dict[str, np.ndarray]:
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    x, y = (images[order] / 16).astype("float32"), labels[order]
    return {"x": x[:1400], "y": y[:1400], "x_val": x[1400:], "y_val": y[1400:]}


def model(*after_hidden: keras.Layer, seed: int = 0) -> keras.Model:
    first, last = (keras.initializers.GlorotUniform(2 * seed + i) for i in (1, 2))
    return keras.Sequential(
        [
            keras.Input((64,)),
            keras.layers.Dense(64, "tanh", kernel_initializer=first),
            *after_hidden,
            keras.layers.Dense(10, "softmax", kernel_initializer=last),
        ]
    )


def accuracy(trained: keras.Model) -> float:
    rows = data()
    return float(np.mean(trained.predict(rows["x_val"], verbose=0).argmax(-1) == rows["y_val"]))


def largest_difference(these: list[np.ndarray], those: list[np.ndarray]) -> float:
    return max(float(np.abs(a - b).max()) for a, b in zip(these, those, strict=True))


def compare(output: Path) -> tuple[float, float]:
    """Print the comparison. Returns the weights' difference, and how far they moved."""
    config = YAML(typ="safe").load(output / "config.yaml")
    fit, rows, large = config["fit"], data(), model()
    start = large.get_weights()
    adam = keras.optimizers.Adam(**config["compile"]["optimizer"]["config"])
    large.compile(adam, config["compile"]["loss"])
    size = fit["effective_batch_size"]
    large.fit(rows["x"], rows["y"], size, fit["epochs"], verbose=0, shuffle=False)
    small = keras.saving.load_model(output / "model.keras", compile=False)
    difference = largest_difference(small.get_weights(), large.get_weights())
    moved = largest_difference(large.get_weights(), start)
    print(f"Adam, batch {size}: accuracy {accuracy(large):.4f}")
    print(f"AdamAccumulated, batch {fit['batch_size']}: accuracy {accuracy(small):.4f}")
    print(f"Largest weight difference: {difference:.1e} (the weights moved by up to {moved:.2f})")
    return difference, moved


if __name__ == "__main__":
    compare(Path(__file__).parent / "out")
