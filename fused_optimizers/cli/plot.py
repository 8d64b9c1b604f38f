"""Draws the history, with one panel for each log."""

import math
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from .output import History, columns

_ABREAST = 4


def draw(history: History, path: Path) -> None:
    names = list(dict.fromkeys(name.removeprefix("val_") for name in columns(history)[1:]))
    across, down = max(min(len(names), _ABREAST), 1), max(math.ceil(len(names) / _ABREAST), 1)
    figure = Figure((4.5 * across, 3.5 * down), layout="constrained")
    for position, name in enumerate(names, 1):
        axes = figure.add_subplot(down, across, position, xlabel="epoch")
        axes.set_title(name, parse_math=False)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        for column, label in ((name, "training"), (f"val_{name}", "validation")):
            if points := [(row["epoch"], row[column]) for row in history if column in row]:
                axes.plot(*zip(*points, strict=True), marker=".", label=label)
        axes.legend()
    figure.savefig(path, dpi=110)
