"""The one back-end-specific line of a custom loop, for the examples that run on all three."""

from collections.abc import Callable
from typing import Any

import keras


def gradients(loss: Callable[[], Any], variables: list[keras.Variable]) -> list[Any]:
    """The gradient of `loss()` for each variable."""
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        with tf.GradientTape() as tape:
            value = loss()
        return tape.gradient(value, variables)
    if keras.backend.backend() == "torch":
        import torch

        return list(torch.autograd.grad(loss(), [variable.value for variable in variables]))
    import jax

    def of_values(values: list[Any]) -> Any:
        with keras.StatelessScope(list(zip(variables, values, strict=True))):
            return loss()

    return jax.grad(of_values)([variable.value for variable in variables])
