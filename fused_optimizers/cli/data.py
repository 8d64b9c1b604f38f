"""The training and validation data, in the form that `fit` takes."""

from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from . import arrays
from .errors import ConfigError, blaming
from .schema import Run


class ArrayBatches(keras.utils.PyDataset):
    """Arrays in an order that depends on the seed and the epoch alone, so that a run can resume."""

    def __init__(self, columns: tuple[Any, ...], batch_size: int, seed: int | None) -> None:
        super().__init__()
        self.rows = len(arrays.leaves(columns)[0])
        self._columns, self._batch_size, self._seed = columns, batch_size, seed
        self.set_epoch(0)

    def set_epoch(self, epoch: int) -> None:
        if self._seed is None:
            self._order = np.arange(self.rows)
        else:
            self._order = np.random.default_rng([self._seed, epoch]).permutation(self.rows)

    def __len__(self) -> int:
        return -(-self.rows // self._batch_size)

    def __getitem__(self, index: int) -> Any:
        return self.take(self._order[index * self._batch_size : (index + 1) * self._batch_size])

    def take(self, rows: Any) -> Any:
        return keras.tree.map_structure(lambda column: column[rows], self._columns)


@dataclass
class Data:
    training: Any
    validation: Any
    # Micro-batches in an epoch, if that is known.
    steps: int | None

    @property
    def keras_shuffles(self) -> bool:
        """Whether `fit(shuffle=True)` is what shuffles this data."""
        is_ours = isinstance(self.training, ArrayBatches)
        return isinstance(self.training, keras.utils.PyDataset) and not is_ours

    def sample(self, rows: int) -> tuple[Any, Any, Any]:
        """The first rows of arrays, or the first batch of a dataset."""
        if isinstance(self.training, ArrayBatches):
            batch = self.training.take(slice(rows))
        elif isinstance(self.training, keras.utils.PyDataset):
            batch = self.training[0]
        else:
            batch = next(self.training.as_numpy_iterator())
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
        return x, y, sample_weight


def _is_dataset(value: Any) -> bool:
    return isinstance(value, keras.utils.PyDataset) or hasattr(value, "as_numpy_iterator")


def from_function(result: Any, origin: str) -> dict[str, Any]:
    """What a data function returned, under the names that an .npz file has."""
    parts = list(result) if isinstance(result, tuple | list) else [result]
    if isinstance(result, dict):
        found = arrays.named(result, origin)
    elif parts and _is_dataset(parts[0]) and len(parts) <= 2:
        found = arrays.named(dict(zip(("x", "x_val"), parts, strict=False)), origin)
    elif len(parts) in (2, 3) and not any(isinstance(part, tuple) for part in parts):
        found = arrays.named(dict(zip(arrays.TRAINING, parts, strict=False)), origin)
    else:
        raise ConfigError(
            "data",
            f"{origin} must return (x, y), (x, y, sample_weight), a dict with the names of an "
            ".npz file, a tf.data.Dataset, a PyDataset, or a pair of datasets for training and "
            f"validation; found {type(result).__name__}.",
        )
    if _is_dataset(found["x"]):
        if set(found) - {"x", "x_val"} or not _is_dataset(found.get("x_val", found["x"])):
            raise ConfigError("data", f"{origin} mixes datasets and arrays.")
        return found
    with blaming("data"):
        found = dict(keras.tree.map_structure(keras.ops.convert_to_numpy, found))
    arrays.check(found, origin)
    return found


def prepare(found: dict[str, Any], run: Run, replicas: int) -> Data:
    if _is_dataset(found["x"]):
        return _from_datasets(found, run)
    fit = run.fit
    if fit.steps_per_epoch:
        raise ConfigError("fit.steps_per_epoch", "an epoch of array data is all of its rows.")
    training, validation = (
        tuple(_in_floatx(found[name]) for name in group if name in found)
        for group in (arrays.TRAINING, arrays.VALIDATION)
    )
    if fit.validation_split:
        rows = len(arrays.leaves(training)[0])
        kept = int(rows * (1 - fit.validation_split))
        if validation or not 0 < kept < rows:
            reason = "the data has 'x_val' already" if validation else "it leaves a part empty"
            raise ConfigError("fit.validation_split", f"cannot be used: {reason}.")
        validation = keras.tree.map_structure(lambda column: column[kept:], training)
        training = keras.tree.map_structure(lambda column: column[:kept], training)
    batches = ArrayBatches(training, fit.batch_size * replicas, run.seed if fit.shuffle else None)
    size = (fit.validation_batch_size or fit.batch_size) * replicas
    checks = ArrayBatches(validation, size, None) if validation else None
    for part in filter(None, (batches, checks)):
        if part.rows % replicas and keras.backend.backend() == "jax":
            raise ConfigError(
                "data",
                f"JAX splits every batch evenly, and {part.rows} rows over {replicas} "
                "devices leave a remainder.",
            )
    return Data(batches, checks, len(batches))


def _in_floatx(column: Any) -> Any:
    """As `fit` casts arrays."""
    return keras.tree.map_structure(
        lambda a: a.astype(keras.config.floatx()) if a.dtype == "float64" else a, column
    )


def _from_datasets(found: dict[str, Any], run: Run) -> Data:
    for name in ("validation_split", "validation_batch_size"):
        if getattr(run.fit, name):
            raise ConfigError(f"fit.{name}", "this applies to arrays, and the data is a dataset.")
    training = found["x"]
    if isinstance(training, keras.utils.PyDataset):
        with blaming("data"):
            steps = -1 if training.num_batches is None else training.num_batches
    else:
        steps = int(training.cardinality())  # -1 if it has no end, -2 if it cannot tell
    if steps == -1 and not run.fit.steps_per_epoch:
        raise ConfigError("fit.steps_per_epoch", "this key is required for a dataset with no end.")
    return Data(
        training, found.get("x_val"), run.fit.steps_per_epoch or (steps if steps > 0 else None)
    )
