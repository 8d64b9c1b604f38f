"""The files in `output_dir`. Each appears whole or not at all."""

import csv
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from ruamel.yaml import YAML
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from .errors import ConfigError, blaming

CHECKPOINT, CONFIG, MODEL = "checkpoint.npz", "config.yaml", "model.keras"
HISTORY, PLOT = "history.csv", "history.png"
# The checkpoint is written first and removed last: while any file is there, the run can resume.
FILES = (MODEL, PLOT, HISTORY, CONFIG, CHECKPOINT)
CHECKPOINT_VERSION = 1

History = list[dict[str, float]]


class Output:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def check(self, inputs: list[Path], resume: bool, overwrite: bool) -> None:
        """Raise unless a run may write here."""
        existing = next(path for path in (self.folder, *self.folder.parents) if path.exists())
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise ConfigError("output_dir", f"{existing} is not a folder that can be written to.")
        for path in inputs:
            if path.parent == self.folder and path.name in FILES:
                raise ConfigError("output_dir", f"the run would overwrite its own input {path}.")
        found = [name for name in FILES if (self.folder / name).exists()]
        if found and not overwrite and not (resume and CHECKPOINT in found):
            resuming = "continue it with --resume, " if CHECKPOINT in found else ""
            raise ConfigError(
                "output_dir",
                f"{self.folder} holds a run already ({found[0]}): {resuming}replace it with "
                "--overwrite, or choose another folder.",
            )

    def clear(self, names: tuple[str, ...] = FILES) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        for name in names:
            (self.folder / name).unlink(missing_ok=True)

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        partial = self.folder / f".partial-{name}"
        try:
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.replace(self.folder / name)
        finally:
            partial.unlink(missing_ok=True)

    def write_checkpoint(self, progress: dict[str, Any], groups: dict[str, list[Any]]) -> None:
        arrays: dict[str, Any] = {}
        for group, values in groups.items():
            for i, value in enumerate(map(np.asarray, values)):
                # .npz has no bfloat16, and float32 holds every value of it.
                arrays[f"{group}/{i}"] = (
                    value.astype("float32") if value.dtype.kind == "V" else value
                )
        sizes = {group: len(values) for group, values in groups.items()}
        text = json.dumps({"version": CHECKPOINT_VERSION, "groups": sizes, **progress})
        with self.writing(CHECKPOINT) as path:
            np.savez(path, progress=np.array(text), **arrays)

    def read_checkpoint(self) -> tuple[dict[str, Any], dict[str, list[Any]]] | None:
        path = self.folder / CHECKPOINT
        if not path.exists():
            return None
        with (
            blaming("output_dir", f"cannot read {path}"),
            np.load(path, allow_pickle=False) as file,
        ):
            progress = json.loads(str(file["progress"]))
            if progress["version"] > CHECKPOINT_VERSION:
                raise ValueError(
                    f"expected format version {CHECKPOINT_VERSION}; found the newer "
                    f"{progress['version']}. Upgrade fused_optimizers."
                )
            sizes = progress["groups"]
            return progress, {g: [file[f"{g}/{i}"] for i in range(sizes[g])] for g in sizes}

    def write_config(self, config: dict[str, Any]) -> None:
        with self.writing(CONFIG) as path:
            YAML().dump(_quoted(config), path)

    def write_history(self, history: History) -> None:
        with self.writing(HISTORY) as path, path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, _columns(history))
            writer.writeheader()
            writer.writerows(history)

    def write_plot(self, history: History) -> None:
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator

        names = [n for n in _columns(history) if n != "epoch" and not n.startswith("val_")]
        figure = Figure((4.5 * max(len(names), 1), 3.5), layout="constrained")
        for position, name in enumerate(names, 1):
            axes = figure.add_subplot(1, len(names), position, title=name, xlabel="epoch")
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            for column, label in ((name, "training"), (f"val_{name}", "validation")):
                if points := [(row["epoch"], row[column]) for row in history if column in row]:
                    axes.plot(*zip(*points, strict=True), marker=".", label=label)
            axes.legend()
        with self.writing(PLOT) as path:
            figure.savefig(path, dpi=110)


def _quoted(value: Any) -> Any:
    """Quote all text but plain words, so that no YAML version reads it as something else."""
    if isinstance(value, dict):
        return {_quoted(key): _quoted(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_quoted, value))
    if isinstance(value, str) and not (value.isidentifier() and len(value) > 3):
        return DoubleQuotedScalarString(value)
    return value


def _columns(history: History) -> list[str]:
    return list(dict.fromkeys(["epoch", *(name for row in history for name in row)]))
