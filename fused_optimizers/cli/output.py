"""Writes the files in `output_dir`. Each appears whole or not at all."""

import csv
import json
import os
import shutil
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from ruamel.yaml import YAML
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from .errors import ConfigError, WriteError, blaming

CHECKPOINT, CONFIG, MODEL = "checkpoint.npz", "config.yaml", "model.keras"
HISTORY, PLOT = "history.csv", "history.png"
# The checkpoint is written first and never removed: while any file is there, the run can resume.
FILES = (MODEL, PLOT, HISTORY, CONFIG, CHECKPOINT)
# Version 2 may stand inside an epoch: it has `position`, and the group `metrics`.
# In version 3, that group counts each loss by rows, and holds the open window's loss.
CHECKPOINT_VERSION = 3
_IF_DAMAGED = "Put a copy of it back, or start again with --overwrite."
_LOCK = ".lock"

History = list[dict[str, float]]


def require_writable(key: str, folder: Path) -> None:
    """Raise unless `folder` can be written to, or made."""
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise ConfigError(key, f"{existing} is not a folder that can be written to.")


class Output:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        # What an earlier run left, which stays until this one has something to save.
        self._stale: tuple[str, ...] = ()

    @contextmanager
    def claimed(self, inputs: list[Path], resume: bool, overwrite: bool) -> Iterator[None]:
        """Keep other runs out. The system frees the lock of a process that is killed."""
        require_writable("output_dir", self.folder)
        new = [path for path in (self.folder, *self.folder.parents) if not path.exists()]
        lock = filelock.FileLock(self.folder / _LOCK)
        with blaming("output_dir", f"cannot lock {self.folder}"):
            self.folder.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire(blocking=False)
            except filelock.Timeout:
                raise ConfigError(
                    "output_dir",
                    f"another run is writing to {self.folder}. Wait for it to end, or choose "
                    "another folder.",
                ) from None
        try:
            self._check(inputs, resume, overwrite)
            self._stale = (MODEL, PLOT) if resume else FILES[:-1]
            yield
        finally:
            with suppress(OSError):  # a run that saved nothing leaves nothing
                (self.folder / _LOCK).unlink()
                for folder in new:
                    folder.rmdir()
            lock.release()

    def _check(self, inputs: list[Path], resume: bool, overwrite: bool) -> None:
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

    def require_space(self, size: int) -> None:
        for name in FILES:  # of a run that was killed while it wrote
            self._partial(name).unlink(missing_ok=True)
        if (free := shutil.disk_usage(self.folder).free) < size:
            raise ConfigError(
                "output_dir",
                f"a checkpoint takes {size / 1e6:,.1f} MB, and the disk of {self.folder} has "
                f"{free / 1e6:,.1f} MB free.",
            )

    def _partial(self, name: str) -> Path:
        return self.folder / f".partial-{name}"

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        partial = self._partial(name)
        try:
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            for stale in self._stale:
                (self.folder / stale).unlink(missing_ok=True)
            self._stale = ()
            partial.replace(self.folder / name)
        except OSError as error:
            raise WriteError(f"cannot write {self.folder / name}: {cause_of(error)}") from error
        finally:
            partial.unlink(missing_ok=True)

    def write_checkpoint(self, progress: dict[str, Any], groups: Mapping[str, list[Any]]) -> None:
        """Write `groups` of arrays or variables, which are copied from their device one by one."""
        sizes = {group: len(values) for group, values in groups.items()}
        text = json.dumps({"version": CHECKPOINT_VERSION, "groups": sizes, **progress})
        named = {f"{g}/{i}": value for g in groups for i, value in enumerate(groups[g])}
        with self.writing(CHECKPOINT) as path, zipfile.ZipFile(path, "w") as archive:
            for name, value in ({"progress": text} | named).items():
                array = np.asarray(value.numpy() if hasattr(value, "numpy") else value)
                if array.dtype.kind == "V":  # .npz has no bfloat16, and float32 holds all of it
                    array = array.astype("float32")
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)

    def read_checkpoint(self) -> tuple[dict[str, Any], dict[str, list[Any]]] | None:
        path = self.folder / CHECKPOINT
        if not path.exists():
            return None
        with (
            blaming("output_dir", f"{path} is damaged. {_IF_DAMAGED} Reading it gave"),
            path.open("rb") as content,
            np.lib.npyio.NpzFile(content, allow_pickle=False) as file,
        ):
            progress = json.loads(str(file["progress"]))
            if progress["version"] > CHECKPOINT_VERSION:
                raise ConfigError(
                    "output_dir",
                    f"cannot read {path}: expected format version {CHECKPOINT_VERSION}; found the "
                    f"newer {progress['version']}. Upgrade fused_optimizers.",
                )
            sizes = progress["groups"]
            return progress, {g: [file[f"{g}/{i}"] for i in range(sizes[g])] for g in sizes}

    def write_config(self, config: dict[str, Any]) -> None:
        with self.writing(CONFIG) as path, path.open("w", encoding="utf-8") as file:
            YAML().dump(_quoted(config), file)

    def write_history(self, history: History) -> None:
        with self.writing(HISTORY) as path, path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, columns(history))
            writer.writeheader()
            writer.writerows(history)


def cause_of(error: OSError) -> str:
    return f"{os.strerror(error.errno) if error.errno else error}."


def _quoted(value: Any) -> Any:
    """Quote all text but plain words, so that no YAML version reads it as something else."""
    if isinstance(value, dict):
        return {_quoted(key): _quoted(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_quoted, value))
    if isinstance(value, str) and not (value.isidentifier() and len(value) > 3):
        return DoubleQuotedScalarString(value)
    return value


def columns(history: History) -> list[str]:
    return list(dict.fromkeys(["epoch", *(name for row in history for name in row)]))
