"""Check a micro-batch's gradients and weight, before any state changes."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from ..backends import backend
from ..compat import name_of
from ..protocols import Tensor, Variable

_LARGEST_WEIGHT = float(np.finfo("float32").max)
# Stands for a gradient that an `InPlaceSum` has put into its buffer.
IN_BUFFER: Any = object()


def is_tensor(gradient: Tensor | None) -> bool:
    return gradient is not None and gradient is not IN_BUFFER


def checked_gradients(
    gradients: Sequence[Any], variables: Sequence[Variable], source: str = "`grads`"
) -> list[Tensor | None]:
    """Return the gradients as tensors. Each variable must have one of the right shape."""
    if len(gradients) != len(variables):
        raise ValueError(
            f"{source} must hold one gradient per variable. "
            f"Received: {len(gradients)} gradients for {len(variables)} variables"
        )
    tensors = [
        backend.gradient(gradient, variable) if is_tensor(gradient) else gradient
        for gradient, variable in zip(gradients, variables, strict=True)
    ]
    for gradient, variable in zip(tensors, variables, strict=True):
        if is_tensor(gradient) and not _has_shape(gradient, tuple(variable.shape)):
            raise ValueError(
                f"{source} must give each variable a gradient of its own shape, and "
                f"'{name_of(variable)}' has shape {tuple(variable.shape)}. "
                f"Received: a gradient of shape {_shape_of(gradient)}"
            )
    return tensors


def _shape_of(gradient: Any) -> tuple[int | None, ...] | None:
    """Return the shape as far as it is known now. For sparse rows, that of the dense gradient."""
    if not hasattr(gradient, "dense_shape"):
        return None if getattr(gradient.shape, "rank", 0) is None else tuple(gradient.shape)
    rows = _shape_of(gradient.values)
    dense = None if gradient.dense_shape is None else backend.known(gradient.dense_shape)
    return rows and (None if dense is None else int(dense[0]), *rows[1:])


def _has_shape(gradient: Tensor, expected: tuple[int, ...]) -> bool:
    shape = _shape_of(gradient)
    if shape is None or shape == expected:
        return True
    return len(shape) == len(expected) and all(
        size in (None, wanted) for size, wanted in zip(shape, expected, strict=True)
    )


def checked_weight(weight: Any) -> Any:
    """Return the weight as a float if its value is known, and otherwise as a scalar tensor."""
    if weight is None:
        return None
    is_number = hasattr(weight, "dtype") or isinstance(weight, int | float)
    if not is_number or tuple(getattr(weight, "shape", ())) != ():
        raise ValueError(f"`weight` must be one number. Received: weight={weight!r}")
    value = backend.known(weight)
    if value is None:
        return keras.ops.convert_to_tensor(weight)
    if not 0 <= float(value) <= _LARGEST_WEIGHT:
        raise ValueError(f"`weight` must be finite and >= 0. Received: weight={value}")
    return float(value)
