"""The active back end. Only its framework is imported."""

from importlib import import_module

import keras

from .base import Backend

_name = keras.backend.backend()
if _name not in ("tensorflow", "jax", "torch"):
    raise ImportError(
        "fused_optimizers needs a Keras back end that can train: tensorflow, jax or torch. "
        f"Received: backend={_name}"
    )

backend: Backend = import_module(f"{__name__}.{_name}").backend
