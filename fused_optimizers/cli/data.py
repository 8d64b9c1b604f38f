"""Reads and checks the training and validation data, and gives them the form that `fit` takes."""

import mmap
import re
import sys
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras.utils import unpack_x_y_sample_weight

from ..protocols import Model
from . import sources
from .errors import ConfigError, blaming, pick
from .objects import Builder, takes
from .schema import Call, Run

# x, y and sample_weight
Batch = tuple[Any, Any, Any]
TRAINING = ("x", "y", "sample_weight")
VALIDATION = ("x_val", "y_val", "sample_weight_val")
# A smaller array of an .npz file is read, so that the file may be written anew during the run.
MAPPED_FROM_BYTES = 16 * 2**20
# These are `tf.data`'s own values.
_AUTOTUNE = _ENDLESS = -1


def load(run: Run, folder: Path, replicas: int) -> "Data":
    if isinstance(run.data, str) and not sources.is_function(run.data):
        found = read(run.data, folder)
    else:
        found = _from_function(run.data, folder, step_rows(run, replicas))
    if _is_dataset(found["x"]):
        return _from_datasets(found, run)
    return _from_arrays(found, run, replicas)


def step_rows(run: Run, replicas: int, size: int | None = None) -> int:
    """Count one step's rows over all replicas, which a split `batch_size` includes already."""
    return (size or run.fit.batch_size) * (1 if run.fit.micro_batch_size else replicas)


def _from_arrays(found: dict[str, Any], run: Run, replicas: int) -> "Data":
    fit = run.fit
    if fit.steps_per_epoch:
        raise ConfigError(
            "fit.steps_per_epoch", "an epoch of arrays is all their rows. Leave this out."
        )
    training, validation = (_columns(found, group) for group in (TRAINING, VALIDATION))
    if fit.validation_split:
        rows = len(keras.tree.flatten(training)[0])
        kept = int(rows * (1 - fit.validation_split))
        if validation or not 0 < kept < rows:
            reason = "the data has 'x_val' already" if validation else "it leaves a part empty"
            raise ConfigError("fit.validation_split", f"cannot be used: {reason}.")
        validation = map_columns(lambda column: column[kept:], training)
        training = map_columns(lambda column: column[:kept], training)
    batches = ArrayBatches(training, step_rows(run, replicas), run.seed if fit.shuffle else None)
    size = step_rows(run, replicas, fit.validation_batch_size)
    checks = ArrayBatches(validation, size, None) if validation else None
    for part in filter(None, (batches, checks)):
        if part.rows % replicas and keras.backend.backend() == "jax":
            raise ConfigError(
                "data",
                f"JAX splits every batch evenly, and {part.rows} rows over {replicas} "
                "devices leave a remainder. Drop the rows that are left over.",
            )
    return Data(batches, checks, len(batches))


def _columns(found: dict[str, Any], names: tuple[str, ...]) -> tuple[Any, ...]:
    """Return these arrays in order, with `None` for a missing target before a sample weight."""
    columns = [found.get(name) for name in names]
    while columns and columns[-1] is None:
        columns.pop()
    return tuple(columns)


def _from_datasets(found: dict[str, Any], run: Run) -> "Data":
    for name in ("validation_split", "validation_batch_size"):
        if getattr(run.fit, name):
            raise ConfigError(f"fit.{name}", "this applies to arrays, and the data is a dataset.")
    steps = _length(found["x"])
    for name, key in (("x", "steps_per_epoch"), ("x_val", "validation_steps")):
        if name in found and _length(found[name]) == _ENDLESS and not getattr(run.fit, key):
            raise ConfigError(f"fit.{key}", "this key is required for a dataset with no end.")
    return Data(
        found["x"], found.get("x_val"), run.fit.steps_per_epoch or (steps if steps > 0 else None)
    )


def _length(dataset: Any) -> int:
    """Count the batches. The result is negative if they have no end or no known number."""
    if not isinstance(dataset, keras.utils.PyDataset):
        return int(dataset.cardinality())
    with blaming("data"):
        return _ENDLESS if dataset.num_batches is None else dataset.num_batches


# Files


def read(source: str, folder: Path) -> dict[str, Any]:
    """Return the arrays of an .npz file or a folder of .npy files."""
    path = sources.of_arrays(source, folder)
    found = _of_folder(path) if path.is_dir() else _of_archive(path)
    nested: dict[str, Any] = {}
    for name, array in sorted(found.items()):
        column, _, part = name.partition("/")
        if part and column in found:
            raise ConfigError("data", f"{path.name} has both '{column}' and '{name}'.")
        nested[column] = nested.get(column, {}) | {part: array} if part else array
    arrays = _by_proper_name(nested, path.name)
    _check_rows(arrays, path.name)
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
    """Memory-map an uncompressed member that was just opened, so that `file` is at its start."""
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


def _by_proper_name(arrays: dict[str, Any], origin: str) -> dict[str, Any]:
    """Key the arrays by their names in lower case, and refuse one that would go unused."""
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


def _check_rows(arrays: dict[str, Any], origin: str) -> None:
    validates = any(name in arrays for name in VALIDATION)
    for name in ("x_val", "y_val")[: 1 + ("y" in arrays)] if validates else ():
        if name not in arrays:
            raise ConfigError("data", f"{origin} has validation data, but no array '{name}'.")
    if "y_val" in arrays and "y" not in arrays:
        raise ConfigError("data", f"{origin} has 'y_val', but no array 'y'.")
    for group in (TRAINING, VALIDATION):
        rows = []
        for name in filter(arrays.__contains__, group):
            for leaf in keras.tree.flatten(arrays[name]):
                if not getattr(leaf, "shape", ()) or leaf.shape[0] == 0:
                    raise ConfigError("data", f"'{name}' in {origin} is not an array with rows.")
                rows.append((name, leaf.shape[0]))
        if len({count for _, count in rows}) > 1:
            lengths = ", ".join(f"'{name}' has {count} rows" for name, count in rows)
            raise ConfigError("data", f"the arrays in {origin} differ in length: {lengths}.")


# Functions


def _is_dataset(value: Any) -> bool:
    return isinstance(value, keras.utils.PyDataset) or hasattr(value, "as_numpy_iterator")


def _from_function(source: str | Call, folder: Path, batch_size: int) -> dict[str, Any]:
    """Call the data function, and key its results by the names that an .npz file has."""
    if isinstance(source, str):
        load = sources.function("data", source, folder)
        with blaming("data", f"{source} failed"):
            result = load(batch_size)
        return _of_result(result, source)
    builder = Builder(folder)
    load, arguments = builder.resolve("data", source)
    if "batch_size" in arguments:
        raise ConfigError("data.arguments.batch_size", "fit.batch_size sets this. Leave it out.")
    supplied = {"batch_size": batch_size} if takes(load, "batch_size") else {}
    found = _of_result(builder.call("data", source, load, arguments | supplied), source.function)
    if _is_dataset(found["x"]) and not supplied:
        raise ConfigError("data", f"{source.function} makes a dataset, so it must take batch_size.")
    return found


def _is_plain(value: Any) -> bool:
    """Tell whether this list holds only texts or numbers, and so is one array, not several."""
    if not isinstance(value, list) or not value:
        return False
    return np.isscalar(value[0]) or _is_plain(value[0])


def _as_arrays(value: Any) -> Any:
    """Convert each leaf to NumPy without copying an array, and each list of arrays to a tuple."""
    if _is_plain(value):
        return np.array(value, object if isinstance(value[0], str | bytes) else None)
    if isinstance(value, dict):
        return {name: _as_arrays(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return tuple(map(_as_arrays, value))
    return keras.ops.convert_to_numpy(value) if keras.ops.is_tensor(value) else np.asarray(value)


def _of_result(result: Any, origin: str) -> dict[str, Any]:
    is_several = isinstance(result, tuple | list) and not (result and np.isscalar(result[0]))
    parts = list(result) if is_several else [result]
    if len(parts) == 2 and all(isinstance(part, tuple) for part in parts):
        raise ConfigError(
            "data",
            f"{origin} returns two tuples, which may be x and y, or training and validation. "
            "Return a dict with the names x, y, x_val and y_val.",
        )
    is_arrays = all(
        isinstance(part, list | tuple | dict | None) or hasattr(part, "shape") for part in parts
    )
    if isinstance(result, dict):
        found = _by_proper_name(result, origin)
    elif parts and _is_dataset(parts[0]) and len(parts) <= 2:
        found = _by_proper_name(dict(zip(("x", "x_val"), parts, strict=False)), origin)
    elif result is not None and 1 <= len(parts) <= 3 and is_arrays:
        found = _by_proper_name(dict(zip(TRAINING, parts, strict=False)), origin)
    else:
        raise ConfigError(
            "data",
            f"{origin} must return x, (x, y), (x, y, sample_weight), a dict with the names of an "
            ".npz file, a tf.data.Dataset, a PyDataset, or a pair of datasets for training and "
            f"validation; found {type(result).__name__}.",
        )
    if any(map(_is_dataset, found.values())):
        if set(found) - {"x", "x_val"} or not all(map(_is_dataset, found.values())):
            raise ConfigError("data", f"{origin} mixes datasets and arrays.")
        return found
    with blaming("data"):
        found = _as_arrays(found)
    _check_rows(found, origin)
    return found


# Batches


@dataclass
class Data:
    training: Any
    validation: Any
    # Batches in an epoch, if that is known.
    steps: int | None

    @property
    def keras_shuffles(self) -> bool:
        """Tell whether `fit(shuffle=True)` is what shuffles this data."""
        is_ours = isinstance(self.training, ArrayBatches)
        return isinstance(self.training, keras.utils.PyDataset) and not is_ours

    def sample(self, rows: int) -> Batch:
        """Return the first rows of arrays, or those of a dataset's first batch."""
        if isinstance(self.training, ArrayBatches):
            with blaming("data", "the first rows cannot be read"):
                return unpack_x_y_sample_weight(
                    self.training.take(np.arange(min(rows, self.training.rows)))
                )
        return first_rows(self._first_batch, rows)

    @cached_property
    def _first_batch(self) -> Batch:
        return first_batch(self.training)


class ArrayBatches(keras.utils.PyDataset):
    """Batches arrays in an order that the seed and the epoch decide, so that a run can resume."""

    def __init__(self, columns: tuple[Any, ...], batch_size: int, seed: int | None) -> None:
        super().__init__()
        self.rows = len(keras.tree.flatten(columns)[0])
        self._columns, self._batch_size, self._seed = columns, batch_size, seed
        self.set_epoch(0)

    def set_epoch(self, epoch: int, first_batch: int = 0) -> None:
        if self._seed is None:
            order = np.arange(self.rows)
        else:
            order = np.random.default_rng([self._seed, epoch]).permutation(self.rows)
        self._order = order[first_batch * self._batch_size :]

    def __len__(self) -> int:
        return -(-len(self._order) // self._batch_size)

    def __getitem__(self, index: int) -> Any:
        return self.take(self._order[index * self._batch_size : (index + 1) * self._batch_size])

    def take(self, rows: Any) -> Any:
        return map_columns(lambda column: _as_fit_takes(_rows_of(column, rows)), self._columns)


def _rows_of(column: Any, rows: Any) -> Any:
    """Copy some rows, and release a mapped file's pages, which the process would else keep."""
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


def map_columns(function: Callable[[Any], Any], columns: Any) -> Any:
    return keras.tree.map_structure(lambda c: None if c is None else function(c), columns)


def is_text(column: Any) -> bool:
    if not isinstance(column, np.ndarray) or not column.size:
        return False
    return isinstance(column.flat[0], str | bytes)


def as_text(column: Any) -> Any:
    """Convert an array of text to a TensorFlow tensor, the only form in which Keras takes text."""
    if is_text(column) and keras.backend.backend() == "tensorflow":
        return keras.ops.convert_to_tensor(column.astype(object), "string")
    return column


def as_list(column: Any) -> Any:
    """Convert an array of text to a list of `str`, as a KerasHub preprocessor needs it."""
    if not is_text(column):
        return column
    texts = [text.decode() if isinstance(text, bytes) else text for text in column.flat]
    return np.array(texts, object).reshape(column.shape).tolist()


def _as_fit_takes(rows: Any) -> Any:
    if is_text(rows):
        return as_text(rows)
    dtype = rows.dtype.newbyteorder("=")
    return rows.astype(keras.config.floatx() if dtype == "float64" else dtype, copy=False)


def first_batch(dataset: Any) -> Batch:
    with blaming("data", "the first batch cannot be read"), _reading(dataset):
        if isinstance(dataset, keras.utils.PyDataset):
            batch = dataset[0]
        elif (batch := next(dataset.as_numpy_iterator(), None)) is None:
            raise ConfigError("data", "the dataset has no batches.")
        if not all(np.ndim(leaf) for leaf in keras.tree.flatten(batch) if leaf is not None):
            raise ConfigError("data", "the dataset must be batched.")
        return map_columns(as_text, unpack_x_y_sample_weight(batch))


def first_rows(batch: Batch, rows: int) -> Batch:
    return map_columns(lambda column: column[:rows], batch)


# Training


def preprocessed(model: Any, batch: Any) -> Any:
    """Run a KerasHub task's preprocessor, which is no part of its `call`."""
    if not hasattr(model, "preprocess_samples"):
        return batch
    columns = unpack_x_y_sample_weight(batch)
    return model.preprocess_samples(*map_columns(as_list, columns))


def as_model_takes(model: Model, batch: Batch) -> Batch:
    def tensor(column: Any) -> Any:
        if is_text(column):
            raise ValueError(
                f"{keras.backend.backend()} has no tensors of text. Use a KerasHub task with its "
                "preprocessor, tokenize in the data function, or set backend: tensorflow."
            )
        return keras.ops.convert_to_tensor(column)

    return map_columns(tensor, unpack_x_y_sample_weight(preprocessed(model, batch)))


class Loaded(keras.utils.PyDataset):
    """Names the batch that a `PyDataset` fails on, and runs a task's preprocessor on the others."""

    def __init__(self, dataset: Any, task: Any) -> None:
        super().__init__(dataset.workers, dataset.use_multiprocessing, dataset.max_queue_size)
        self._dataset, self._task = dataset, task
        self.on_epoch_begin, self.on_epoch_end = dataset.on_epoch_begin, dataset.on_epoch_end

    @property
    def num_batches(self) -> int | None:
        return self._dataset.num_batches

    def __getitem__(self, index: int) -> Any:
        with blaming("data", f"batch {index + 1} cannot be read"):
            return preprocessed(self._task, self._dataset[index])


def train_on(model: Any, data: Data, **arguments: Any) -> None:
    """Call `fit`. A KerasHub task's own takes no `PyDataset`, so we preprocess in its place."""
    is_task = hasattr(model, "preprocess_samples")

    def ready(dataset: Any) -> Any:
        if isinstance(dataset, keras.utils.PyDataset):
            return Loaded(dataset, model if is_task else None)
        if is_task and dataset is not None:
            return dataset.map(model.preprocess_samples, _AUTOTUNE).prefetch(_AUTOTUNE)
        return dataset

    fit = partial(keras.Model.fit, model) if is_task else model.fit
    with _reading(data.training, data.validation):
        fit(ready(data.training), validation_data=ready(data.validation), **arguments)


@contextmanager
def _reading(*datasets: Any) -> Iterator[None]:
    """Report an error of the data's loader as a fault of the data. TensorFlow rewraps those."""
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:
        if ours := re.search(r"data: (batch \d+ cannot be read: .*)", str(error)):
            raise ConfigError("data", ours[1]) from error
        if "IteratorGetNext" not in str(error):
            raise
        paths = [path for dataset in datasets for path in getattr(dataset, "file_paths", ())]
        if bad := list(filter(_is_unreadable, paths)):
            listed = ", ".join(bad[:5]) + f", and {len(bad) - 5} more" * (len(bad) > 5)
            message = f"these files cannot be decoded: {listed}. Repair or remove them."
            raise ConfigError("data", message) from error
        with blaming("data", "a batch cannot be read"):
            raise


def _is_unreadable(path: str) -> bool:
    """Try to decode an image or a sound, since Keras's loaders do not name the file that failed."""
    tf = sys.modules["tensorflow"]
    decode = tf.audio.decode_wav if path.lower().endswith(".wav") else tf.image.decode_image
    try:
        decode(tf.io.read_file(path))
    except tf.errors.OpError:
        return True
    return False
