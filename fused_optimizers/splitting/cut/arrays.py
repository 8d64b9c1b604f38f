"""A nested structure as a dict of its arrays, and the way back.

The dict also holds what Keras attaches to an array: its mask, and on TensorFlow its logits.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import count
from typing import Any

import keras
import numpy as np
from keras import ops

from ... import compat
from ...backends import autodiff
from ...backends.base.tensors import Tensors
from ...model.members import is_tensor as is_tensor
from ...protocols import Tensor


def is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray):
        return leaf.dtype.kind in "biufc"
    return is_tensor(leaf)


@dataclass(frozen=True)
class Slot:
    """Stands where an array was."""

    key: str
    rank: int
    has_mask: bool = False
    # What made it from logits, if those are kept.
    activation: str | None = None

    @property
    def keys(self) -> list[str]:
        attached = {"": True, " mask": self.has_mask, " logits": self.activation}
        return [self.key + ending for ending, is_there in attached.items() if is_there]


def is_plain(leaf: Any) -> bool:
    """Tell whether a leaf of a form is an array's slot, or a constant that can hide no array."""
    return isinstance(leaf, Slot | int | float | str | bytes | np.generic | np.dtype | None)


def unpack(structure: Any, name: str, with_attached: bool = True) -> tuple[Any, Tensors]:
    """Return the structure with a `Slot` for each array, and the arrays by their keys."""
    arrays: Tensors = {}
    numbers = count()

    def slot(leaf: Any) -> Any:
        if not is_array(leaf):
            return leaf
        key = f"{name} {next(numbers):03}"
        arrays[key] = ops.convert_to_tensor(leaf) if isinstance(leaf, np.ndarray) else leaf
        if not with_attached:
            return Slot(key, len(leaf.shape))
        mask, (activation, logits) = compat.mask_of(leaf), autodiff.logits_of(leaf)
        attached = {f"{key} mask": mask, f"{key} logits": logits}
        arrays.update({key: x for key, x in attached.items() if x is not None})
        return Slot(key, len(leaf.shape), mask is not None, activation)

    return keras.tree.map_structure(slot, structure), arrays


def slots_in(form: Any) -> list[Slot]:
    return [leaf for leaf in keras.tree.flatten(form) if isinstance(leaf, Slot)]


def map_arrays(function: Callable[[Tensor], Tensor], structure: Any) -> Any:
    """Apply the function to each array, and to the mask and the logits that it carries."""
    form, found = unpack(structure, "")
    return pack(form, {key: function(x) for key, x in found.items()})


def pack(form: Any, arrays: Mapping[Any, Tensor]) -> Any:
    def array(leaf: Any) -> Any:
        if not isinstance(leaf, Slot):
            return leaf
        x = arrays[leaf.key]
        if leaf.activation:
            x = autodiff.with_logits(x, leaf.activation, arrays[f"{leaf.key} logits"])
        if leaf.has_mask:
            compat.set_mask(x, arrays[f"{leaf.key} mask"])
        return x

    return keras.tree.map_structure(array, form)
