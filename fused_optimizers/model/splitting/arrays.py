"""A nested structure as a dict of its arrays and their masks, and the way back."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from ... import compat
from ...backends.base.loop import Tensors
from ...protocols import Tensor


def is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray):
        return leaf.dtype.kind in "biufc"
    return bool(ops.is_tensor(leaf)) and not isinstance(leaf, keras.Variable)


@dataclass(frozen=True)
class Slot:
    """Stands where an array was."""

    key: str
    rank: int
    has_mask: bool


def unpack(structure: Any, name: str) -> tuple[Any, Tensors]:
    """The structure with a `Slot` for each array, and the arrays under keys that begin so."""
    arrays: Tensors = {}

    def slot(leaf: Any) -> Any:
        if not is_array(leaf):
            return leaf
        key, mask = f"{name} {len(arrays):03}", compat.mask_of(leaf)
        arrays[key] = ops.convert_to_tensor(leaf) if isinstance(leaf, np.ndarray) else leaf
        if mask is not None:
            arrays[f"{key} mask"] = mask
        return Slot(key, len(leaf.shape), mask is not None)

    return keras.tree.map_structure(slot, structure), arrays


def pack(form: Any, arrays: Mapping[Any, Tensor]) -> Any:
    def array(leaf: Any) -> Any:
        if not isinstance(leaf, Slot):
            return leaf
        if leaf.has_mask:
            compat.set_mask(arrays[leaf.key], arrays[f"{leaf.key} mask"])
        return arrays[leaf.key]

    return keras.tree.map_structure(array, form)
