"""The command's own datasets."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from . import arrays
from .errors import blaming


class ArrayBatches(keras.utils.PyDataset):
    """Arrays in an order that depends on the seed and the epoch alone, so that a run can resume."""

    def __init__(self, columns: tuple[Any, ...], batch_size: int, seed: int | None) -> None:
        super().__init__()
        self.rows = len(arrays.leaves(columns)[0])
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
        return map_columns(
            lambda column: _as_fit_takes(arrays.rows_of(column, rows)), self._columns
        )


def map_columns(function: Callable[[Any], Any], columns: Any) -> Any:
    return keras.tree.map_structure(lambda c: None if c is None else function(c), columns)


def is_text(column: Any) -> bool:
    if not isinstance(column, np.ndarray) or not column.size:
        return False
    return isinstance(column.flat[0], str | bytes)


def as_text(column: Any) -> Any:
    """Keras takes text only as TensorFlow's tensors."""
    if is_text(column) and keras.backend.backend() == "tensorflow":
        return keras.ops.convert_to_tensor(column.astype(object), "string")
    return column


def as_list(column: Any) -> Any:
    """A KerasHub preprocessor takes a list of `str`, but no array of them."""
    if not is_text(column):
        return column
    texts = [text.decode() if isinstance(text, bytes) else text for text in column.flat]
    return np.array(texts, object).reshape(column.shape).tolist()


def _as_fit_takes(rows: Any) -> Any:
    if is_text(rows):
        return as_text(rows)
    dtype = rows.dtype.newbyteorder("=")
    return rows.astype(keras.config.floatx() if dtype == "float64" else dtype, copy=False)


def preprocessed(model: Any, batch: Any) -> Any:
    """A KerasHub task runs its preprocessor outside its `call`."""
    if not hasattr(model, "preprocess_samples"):
        return batch
    columns = keras.utils.unpack_x_y_sample_weight(batch)
    return model.preprocess_samples(*map_columns(as_list, columns))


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
