"""Small functions on tensors, which are the same for all frameworks."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from ...protocols import Tensor

Tensors = dict[Any, Tensor]


def has_rows(leaf: Any) -> bool:
    return len(getattr(leaf, "shape", ())) > 0


def map_rows(function: Callable[..., Any], *structures: Any) -> Any:
    """Apply `function` to each array. `None` and scalars stay whole."""
    return keras.tree.map_structure(
        lambda *leaves: function(*leaves) if has_rows(leaves[0]) else leaves[0], *structures
    )


def dtype_of(tensor: Any) -> str:
    return str(keras.backend.standardize_dtype(tensor.dtype))


def is_float(tensor: Any) -> bool:
    """Tell whether it can have a gradient."""
    return dtype_of(tensor).startswith(("float", "bfloat", "complex"))


def wide_dtype(tensor: Any) -> str:
    dtype = dtype_of(tensor)
    return dtype if dtype.startswith(("float64", "complex")) else "float32"


def widened(value: Any) -> Tensor:
    value = ops.convert_to_tensor(value)
    return ops.cast(value, wide_dtype(value))


def zeros(shape: Any, like: Any) -> Tensor:
    return ops.zeros(tuple(shape), wide_dtype(like))


def finite_or_zero(value: Tensor, counts: Any) -> Tensor:
    """Replace by 0 the NaN of a micro-batch whose mean is 0 / 0."""
    if counts is None:
        return value
    zero = ops.zeros((), dtype_of(value))  # a graph would keep a constant of the full shape
    return ops.where(ops.logical_or(counts, ops.isfinite(value)), value, zero)
