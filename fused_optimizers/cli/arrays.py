"""Check array data. Nothing here imports a framework."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from .errors import ConfigError, blaming, pick

TRAINING = ("x", "y", "sample_weight")
VALIDATION = ("x_val", "y_val", "sample_weight_val")


def read_npz(path: Path) -> dict[str, Any]:
    if not zipfile.is_zipfile(path):
        raise ConfigError("data", f"{path.name} is not an .npz archive. Write it with numpy.savez.")
    with blaming("data", f"cannot read {path.name}"), np.load(path, allow_pickle=False) as archive:
        arrays = named(dict(archive), path.name)
    if "y" not in arrays:
        raise ConfigError("data", f"{path.name} has no array 'y'.")
    check(arrays, path.name)
    return arrays


def named(arrays: dict[str, Any], origin: str) -> dict[str, Any]:
    """The arrays under their proper names. One that would go unused is an error."""
    result = {}
    for name, value in arrays.items():
        proper = pick("data", str(name), TRAINING + VALIDATION, f"array in {origin},")
        if proper in result:
            raise ConfigError("data", f"{origin} has the array '{proper}' twice.")
        if value is not None:
            result[proper] = value
    if "x" not in result:
        raise ConfigError("data", f"{origin} has no array 'x'.")
    return result


def leaves(value: Any) -> list[Any]:
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return [leaf for item in items for leaf in leaves(item)]
    return [value]


def check(arrays: dict[str, Any], origin: str) -> None:
    validates = any(name in arrays for name in VALIDATION)
    for name in ("x_val", "y_val")[: 1 + ("y" in arrays)] if validates else ():
        if name not in arrays:
            raise ConfigError("data", f"{origin} has validation data, but no array '{name}'.")
    for group in (TRAINING, VALIDATION):
        rows = []
        for name in filter(arrays.__contains__, group):
            for leaf in leaves(arrays[name]):
                if not getattr(leaf, "shape", ()) or leaf.shape[0] == 0:
                    raise ConfigError("data", f"'{name}' in {origin} is not an array with rows.")
                rows.append((name, leaf.shape[0]))
        if len({count for _, count in rows}) > 1:
            lengths = ", ".join(f"'{name}' has {count} rows" for name, count in rows)
            raise ConfigError("data", f"the arrays in {origin} differ in length: {lengths}.")
