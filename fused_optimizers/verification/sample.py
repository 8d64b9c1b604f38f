"""One large batch and its micro-batches, from anything that `fit` takes."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate, islice, pairwise
from typing import Any

import keras
import numpy as np

from .. import compat
from ..protocols import Model
from .runs import Batch


@dataclass
class Sample:
    batch: Batch
    # The rows of each micro-batch.
    parts: list[slice]
    notes: list[str]


def take_sample(model: Model, given: Batch, steps: int, count: int | None = None) -> Sample:
    """Take a sample in `steps` parts. Of a dataset, take as many batches, or `count`."""
    if _is_dataset(given[0]):
        batches = [_preprocessed(model, batch) for batch in _first_batches(given, count or steps)]
    else:
        batch = _preprocessed(model, given)
        batches = [_unpacked(compat.arrays_as_batch(*batch, _rows(batch)))]
    sizes = [_rows(batch) for batch in batches]
    total = sum(sizes)
    if total < (least := max(steps, count or 1)):
        raise ValueError(
            f"`verify` needs at least accumulation_steps={least} rows. Received: {total} rows"
        )
    size = -(-total // steps)  # as `fit` cuts: equal micro-batches, and a short last one
    ends = accumulate(sizes) if len(batches) == steps else [*range(size, total, size), total]
    notes: list[str] = []
    whole = keras.tree.map_structure(lambda *leaves: _joined(leaves, notes), *batches)
    return Sample(whole, [slice(*pair) for pair in pairwise([0, *ends])], notes[:1])


def _is_dataset(x: Any) -> bool:
    is_array = keras.tree.is_nested(x) or isinstance(x, str | bytes) or hasattr(x, "shape")
    return isinstance(x, keras.utils.PyDataset) or (isinstance(x, Iterable) and not is_array)


def _first_batches(given: Batch, steps: int) -> list[Batch]:
    dataset, y, sample_weight = given
    if y is not None or sample_weight is not None:
        raise ValueError(
            "A dataset holds its own targets and sample weights, so pass neither `y` nor "
            "`sample_weight`, and give `accumulation_steps` by name. "
            f"Received: x={type(dataset).__name__}, y={type(y).__name__}"
        )
    if isinstance(dataset, keras.utils.PyDataset):
        count = steps if dataset.num_batches is None else dataset.num_batches
        dataset = map(dataset.__getitem__, range(count))
    if not (batches := [_unpacked(batch) for batch in islice(dataset, steps)]):
        raise ValueError("`verify` needs data. Received: a dataset with no batches")
    return batches


def _unpacked(batch: Any) -> Batch:
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
    return x, y, sample_weight


def _preprocessed(model: Model, batch: Batch) -> Batch:
    """Run a KerasHub task's preprocessor, as its `fit` does outside the model's `call`."""
    if hasattr(model, "preprocess_samples"):
        return _unpacked(model.preprocess_samples(*batch))
    return batch


def _rows(batch: Batch) -> int:
    leaves = [leaf for leaf in keras.tree.flatten(batch) if leaf is not None]
    lengths = {int((*getattr(leaf, "shape", ()), 0)[0]) for leaf in leaves}
    if len(lengths) != 1 or 0 in lengths:
        raise ValueError(
            "`x`, `y` and `sample_weight` must be arrays with the same number of rows, and a "
            f"dataset must be batched. Received: {sorted(lengths)} rows"
        )
    return lengths.pop()


def _joined(leaves: tuple[Any, ...], notes: list[str]) -> Any:
    if leaves[0] is None:
        return None
    arrays = [
        np.asarray(keras.ops.convert_to_numpy(leaf) if keras.ops.is_tensor(leaf) else leaf)
        for leaf in leaves
    ]
    widest = np.max([array.shape for array in arrays], axis=0)[1:]
    if any(array.shape[1:] != tuple(widest) for array in arrays):
        notes.append("The batches differ in shape, so they were padded with zeros to the largest.")
        arrays = [np.pad(a, [(0, 0), *((0, n) for n in widest - a.shape[1:])]) for a in arrays]
    joined = np.concatenate(arrays)
    if joined.dtype.kind in "OSU":
        return keras.ops.convert_to_tensor(joined, "string")
    is_double = joined.dtype == "float64"
    return keras.ops.convert_to_tensor(joined, keras.config.floatx() if is_double else None)
