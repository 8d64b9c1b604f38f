"""One window of optimizer calls alone: ours, Keras's built-in accumulation and the floor."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import keras
import numpy as np

import fused_optimizers
from fused_optimizers.core.rules import stock_rules

from . import contenders
from .contenders import BACKEND, MODES
from .timing import Row, medians, seconds

LARGE = [(442, 442)] * 128  # 25M weights
MEDIUM = [(442, 442)] * 32
SMALL_TENSORS = [(32, 32), (32,)] * 200
SETTINGS = {"SGD": {"momentum": 0.9}}
MOMENTS = {"Adam": 2, "AdamW": 2, "SGD": 1, "RMSprop": 1}


def measure(
    label: str,
    rule: str,
    shapes: list[tuple[int, ...]],
    mode: str,
    k: int = 8,
    rounds: int = 5,
    weighted: bool = False,
    peers: bool = False,
) -> Row:
    random = np.random.default_rng(0)

    def draw() -> list[np.ndarray]:
        return [random.standard_normal(shape, "float32") for shape in shapes]

    start = draw()
    # Offset from zero, where the sign of a mean gradient, and so Adam's step, is a matter of luck.
    gradients = [[keras.ops.convert_to_tensor(abs(g) + 0.1) for g in draw()] for _ in range(2)]
    settings = SETTINGS.get(rule, {})
    ours = getattr(fused_optimizers, f"{rule}Accumulated")(k, **settings)
    builtin = stock_rules()[rule](gradient_accumulation_steps=k, **settings)
    entries = {
        "ours": contenders.from_keras(ours, start, mode, weighted),
        "built-in": contenders.from_keras(builtin, start, mode),
    }
    if peers and BACKEND != "tensorflow":
        entries["peer"] = (contenders.optax_adam if BACKEND == "jax" else contenders.torch_adam)(
            start, k
        )
    first = {name: seconds(partial(entry.window, gradients, k)) for name, entry in entries.items()}
    actions: dict[str, Any] = {
        name: partial(entry.window, gradients, k) for name, entry in entries.items()
    }
    add, adds = contenders.flat_add(sum(array.size for array in start)), []
    # The best time counts: a framework's threads keep spinning for a while after its turn.
    actions["add"] = lambda: adds.extend(1000 * seconds(add) for _ in range(5))
    ms = medians(actions, rounds)

    row = {"case": label, "mode": mode, "ours ms": ms["ours"], "built-in ms": ms["built-in"]}
    row["speed-up"] = ms["built-in"] / ms["ours"]
    if rule in MOMENTS and shapes is not SMALL_TENSORS:  # those fit in the cache
        row["ours / floor"] = ms["ours"] / (min(adds) * (3 * k + 2 * MOMENTS[rule]) / 3)
    if "peer" in ms:
        row["speed-up over peer"] = ms["peer"] / ms["ours"]
    row["first window s"], row["built-in first s"] = first["ours"], first["built-in"]
    row["disagreement"] = disagreement(rule, entries, start)
    return row


def disagreement(rule: str, entries: dict[str, Any], start: list[np.ndarray]) -> float | None:
    """The distance from the built-in's weights, over the distance that those moved."""
    if rule == "ScheduleFreeAdamW" and BACKEND != "jax":
        return None  # the stock class is wrong there

    def distance(these: list[np.ndarray], those: list[np.ndarray]) -> float:
        return float(sum(np.sum((a - b) ** 2) for a, b in zip(these, those, strict=True))) ** 0.5

    theirs = entries["built-in"].weights()
    ratio = distance(entries["ours"].weights(), theirs) / distance(start, theirs)
    if not ratio < 1e-2:
        raise SystemExit(f"{rule}: our weights differ from the built-in's by {ratio} of their move")
    return ratio


def window() -> Iterator[Row]:
    """Optimizer calls alone, k=8, 25M float32 weights in 128 tensors."""
    for mode in MODES:
        yield measure("Adam", "Adam", LARGE, mode, rounds=9, peers=True)
        yield measure("Adam, weighted", "Adam", LARGE, mode, weighted=True)
        for rule in ("AdamW", "SGD", "RMSprop"):
            yield measure(rule, rule, LARGE, mode)


def scaling() -> Iterator[Row]:
    """Adam on other sizes, other k, and many small tensors."""
    for mode in MODES:
        yield measure("400 small tensors", "Adam", SMALL_TENSORS, mode, rounds=15)
        yield measure("10M weights", "Adam", [(280, 280)] * 128, mode)
        yield measure("100M weights", "Adam", [(884, 884)] * 128, mode, rounds=3)
        yield measure("10M weights, k=256", "Adam", [(280, 280)] * 128, mode, k=256, rounds=1)


def family() -> Iterator[Row]:
    """The other classes, k=8, 6M weights in 32 tensors."""
    for mode in MODES:
        for rule in stock_rules():
            if rule not in MOMENTS:
                yield measure(rule, rule, MEDIUM, mode, rounds=3 if rule == "Muon" else 7)


def statistics() -> Iterator[Row]:
    """What `track_statistics` adds to Adam's window of optimizer calls: k=8, 25M weights."""
    random = np.random.default_rng(0)
    start, *given = ([random.standard_normal(s, "float32") for s in LARGE] for _ in range(3))
    gradients = [list(map(keras.ops.convert_to_tensor, each)) for each in given]
    for mode in MODES:
        actions = {}
        for name in ("off", "on"):
            optimizer = fused_optimizers.AdamAccumulated(8, track_statistics=name == "on")
            actions[name] = partial(
                contenders.from_keras(optimizer, start, mode).window, gradients, 8
            )
        ms = medians(actions, 15)
        yield {"mode": mode, "off ms": ms["off"], "on / off": ms["on"] / ms["off"]}
