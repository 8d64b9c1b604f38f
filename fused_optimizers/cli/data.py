"""The training and validation data, in the form that `fit` takes."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import keras
import numpy as np

from ..protocols import Model
from . import arrays, sources
from .batches import ArrayBatches, Loaded, as_text, is_text, map_columns, preprocessed
from .calls import Resolved
from .errors import ConfigError, blaming
from .schema import Call, Run

# x, y and sample_weight
Batch = tuple[Any, Any, Any]
_AUTOTUNE = -1


@dataclass
class Data:
    training: Any
    validation: Any
    # Batches in an epoch, if that is known.
    steps: int | None

    @property
    def keras_shuffles(self) -> bool:
        """Whether `fit(shuffle=True)` is what shuffles this data."""
        is_ours = isinstance(self.training, ArrayBatches)
        return isinstance(self.training, keras.utils.PyDataset) and not is_ours

    def sample(self, rows: int) -> Batch:
        """The first rows of arrays, or those of a dataset's first batch."""
        if isinstance(self.training, ArrayBatches):
            with blaming("data", "the first rows cannot be read"):
                return _unpacked(self.training.take(np.arange(min(rows, self.training.rows))))
        return first_rows(self._first_batch, rows)

    @cached_property
    def _first_batch(self) -> Batch:
        return first_batch(self.training)


def _unpacked(batch: Any) -> Batch:
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
    return x, y, sample_weight


def first_batch(dataset: Any) -> Batch:
    with blaming("data", "the first batch cannot be read"), _reading(dataset):
        if isinstance(dataset, keras.utils.PyDataset):
            batch = dataset[0]
        elif (batch := next(dataset.as_numpy_iterator(), None)) is None:
            raise ConfigError("data", "the dataset has no batches.")
        if not all(np.ndim(leaf) for leaf in keras.tree.flatten(batch) if leaf is not None):
            raise ConfigError("data", "the dataset must be batched.")
        return map_columns(as_text, _unpacked(batch))


def first_rows(batch: Batch, rows: int) -> Batch:
    return map_columns(lambda column: column[:rows], batch)


def as_model_takes(model: Model, batch: Batch) -> Batch:
    def tensor(column: Any) -> Any:
        if is_text(column):
            raise ValueError(
                f"{keras.backend.backend()} has no tensors of text. Use a KerasHub task with its "
                "preprocessor, tokenize in the data function, or set backend: tensorflow."
            )
        return keras.ops.convert_to_tensor(column)

    return map_columns(tensor, _unpacked(preprocessed(model, batch)))


def train_on(model: Model, data: Data, **arguments: Any) -> None:
    """`model.fit`. A KerasHub task's own takes no `PyDataset`, so its work is done here."""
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
    """For Keras's loaders of images and sounds, which tell their files but not which has failed."""
    tf = sys.modules["tensorflow"]
    decode = tf.audio.decode_wav if path.lower().endswith(".wav") else tf.image.decode_image
    try:
        decode(tf.io.read_file(path))
    except tf.errors.OpError:
        return True
    return False


def _is_dataset(value: Any) -> bool:
    return isinstance(value, keras.utils.PyDataset) or hasattr(value, "as_numpy_iterator")


def from_function(source: str | Call, folder: Path, batch_size: int) -> dict[str, Any]:
    """What the data function returns, under the names that an .npz file has."""
    if isinstance(source, str):
        load = sources.function("data", source, folder)
        with blaming("data", f"{source} failed"):
            result = load(batch_size)
        return _named(result, source)
    call = Resolved("data", source, folder)
    if "batch_size" in call.arguments:
        raise ConfigError("data.arguments.batch_size", "fit.batch_size sets this. Leave it out.")
    supplied = {"batch_size": batch_size} if call.takes("batch_size") else {}
    found = _named(call(**supplied), source.function)
    if _is_dataset(found["x"]) and not supplied:
        raise ConfigError("data", f"{source.function} makes a dataset, so it must take batch_size.")
    return found


def _is_plain(value: Any) -> bool:
    """Whether this is a list of texts or numbers, or of such lists: an array, not a structure."""
    if not isinstance(value, list) or not value:
        return False
    return np.isscalar(value[0]) or _is_plain(value[0])


def _as_arrays(value: Any) -> Any:
    """Without a copy of what is an array already. A structure's lists become tuples."""
    if _is_plain(value):
        return np.array(value, object if isinstance(value[0], str | bytes) else None)
    if isinstance(value, dict):
        return {name: _as_arrays(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return tuple(map(_as_arrays, value))
    return keras.ops.convert_to_numpy(value) if keras.ops.is_tensor(value) else np.asarray(value)


def _named(result: Any, origin: str) -> dict[str, Any]:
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
        found = arrays.named(result, origin)
    elif parts and _is_dataset(parts[0]) and len(parts) <= 2:
        found = arrays.named(dict(zip(("x", "x_val"), parts, strict=False)), origin)
    elif result is not None and 1 <= len(parts) <= 3 and is_arrays:
        found = arrays.named(dict(zip(arrays.TRAINING, parts, strict=False)), origin)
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
    arrays.check(found, origin)
    return found


def step_rows(run: Run, replicas: int, size: int | None = None) -> int:
    """The rows of one step over all replicas. A batch that is split is the large batch already."""
    return (size or run.fit.batch_size) * (1 if run.fit.micro_batch_size else replicas)


def prepare(found: dict[str, Any], run: Run, replicas: int) -> Data:
    if _is_dataset(found["x"]):
        return _from_datasets(found, run)
    fit = run.fit
    if fit.steps_per_epoch:
        raise ConfigError("fit.steps_per_epoch", "an epoch of array data is all of its rows.")
    training, validation = (
        _columns(found, group) for group in (arrays.TRAINING, arrays.VALIDATION)
    )
    if fit.validation_split:
        rows = len(arrays.leaves(training)[0])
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
                "devices leave a remainder.",
            )
    return Data(batches, checks, len(batches))


def _columns(found: dict[str, Any], names: tuple[str, ...]) -> tuple[Any, ...]:
    """By position, so that a sample weight is never taken for a missing target."""
    columns = [found.get(name) for name in names]
    while columns and columns[-1] is None:
        columns.pop()
    return tuple(columns)


def _from_datasets(found: dict[str, Any], run: Run) -> Data:
    for name in ("validation_split", "validation_batch_size"):
        if getattr(run.fit, name):
            raise ConfigError(f"fit.{name}", "this applies to arrays, and the data is a dataset.")
    steps = _length(found["x"])
    if steps == -1 and not run.fit.steps_per_epoch:
        raise ConfigError("fit.steps_per_epoch", "this key is required for a dataset with no end.")
    if "x_val" in found and _length(found["x_val"]) == -1 and not run.fit.validation_steps:
        raise ConfigError("fit.validation_steps", "this key is required for a dataset with no end.")
    return Data(
        found["x"], found.get("x_val"), run.fit.steps_per_epoch or (steps if steps > 0 else None)
    )


def _length(dataset: Any) -> int:
    """In batches: -1 if it has no end, and -2 if it cannot tell."""
    if not isinstance(dataset, keras.utils.PyDataset):
        return int(dataset.cardinality())
    with blaming("data"):
        return -1 if dataset.num_batches is None else dataset.num_batches
