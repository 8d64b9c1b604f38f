"""Read and check array data. Nothing here imports a framework."""

import mmap
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from . import sources
from .errors import ConfigError, blaming, pick

TRAINING = ("x", "y", "sample_weight")
VALIDATION = ("x_val", "y_val", "sample_weight_val")
# A smaller array of an .npz file is read, so that the file may be written anew during the run.
MAPPED_FROM_BYTES = 16 * 2**20


def read(source: str, folder: Path) -> dict[str, Any]:
    """The arrays of an .npz file or a folder of .npy files."""
    if (path := sources.located(source, folder)).is_dir():
        found = _of_folder(path)
    else:
        found = _of_archive(sources.file("data", source, folder, (".npz",)))
    nested: dict[str, Any] = {}
    for name, array in sorted(found.items()):
        column, _, part = name.partition("/")
        if part and column in found:
            raise ConfigError("data", f"{path.name} has both '{column}' and '{name}'.")
        nested[column] = nested.get(column, {}) | {part: array} if part else array
    arrays = named(nested, path.name)
    check(arrays, path.name)
    return arrays


def _of_folder(folder: Path) -> dict[str, Any]:
    if not (files := sources.arrays_in(folder)):
        raise ConfigError(
            "data",
            f"{folder} holds no .npy file. For a folder of images or texts, name a function such "
            "as keras.utils:image_dataset_from_directory.",
        )
    arrays = {}
    for name, path in files.items():
        with blaming("data", f"cannot read {path}, which numpy.save must write without objects"):
            arrays[name] = np.lib.format.open_memmap(path, "r")
    return arrays


def _of_archive(path: Path) -> dict[str, Any]:
    if not zipfile.is_zipfile(path):
        raise ConfigError("data", f"{path.name} is not an .npz archive. Write it with numpy.savez.")
    arrays = {}
    with (
        blaming("data", f"cannot read {path.name}"),
        path.open("rb") as file,
        zipfile.ZipFile(file) as archive,
    ):
        for entry in archive.infolist():
            with archive.open(entry) as member:
                is_stored = entry.compress_type == zipfile.ZIP_STORED
                if is_stored and entry.file_size >= MAPPED_FROM_BYTES:
                    array = _mapped(file, member)
                else:
                    array = np.lib.format.read_array(member, allow_pickle=False)
            arrays[entry.filename.removesuffix(".npy")] = array
    return arrays


def _mapped(file: Any, member: Any) -> Any:
    """A member that `file` holds uncompressed, and has been moved to by opening it."""
    start = file.tell()
    is_plain = np.lib.format.read_magic(member) == (1, 0)
    header = np.lib.format.read_array_header_1_0(member) if is_plain else None
    if header is None or header[2].hasobject:
        member.seek(0)
        return np.lib.format.read_array(member, allow_pickle=False)
    (shape, is_fortran, dtype), offset = header, start + member.tell()
    while member.read(2**20):  # at its end, zipfile compares the checksum
        pass
    return np.memmap(file, dtype, "r", offset, shape, "F" if is_fortran else "C")


def rows_of(column: Any, rows: Any) -> Any:
    """A copy of some rows. A mapped file's pages are given back, or the process would keep all."""
    taken, owner = np.asarray(column[rows]), column
    while getattr(owner, "base", None) is not None and not isinstance(owner, np.memmap):
        owner = owner.base
    # Mode "c" keeps its changes in those pages alone, and Windows has no such call.
    if isinstance(owner, np.memmap) and owner.mode != "c" and hasattr(mmap, "MADV_DONTNEED"):
        while isinstance(owner, np.ndarray):
            owner = owner.base
        if isinstance(owner, mmap.mmap):
            owner.madvise(mmap.MADV_DONTNEED)
    return taken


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
    if "y_val" in arrays and "y" not in arrays:
        raise ConfigError("data", f"{origin} has 'y_val', but no array 'y'.")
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
