"""The active back end. Only its framework is imported.

Each framework's folder has the same files, and `base` has their interfaces and defaults:

- `optimizer`: the fold and the gate of a window.
- `loop`: the loop over the micro-batches of one batch.
- `sums`: the sum of their gradients.
- `step`: how Keras calls a model's step, and how the step holds its state.
- `autodiff`: what a cut call needs in order to have a gradient.
- `memory`: what a step needs, for "auto".
- `devices`: replicas, precision and random state.
"""

from importlib import import_module
from typing import TYPE_CHECKING

import keras

from .base.autodiff import Autodiff
from .base.devices import Devices
from .base.loop import Loop as BaseLoop
from .base.memory import MemoryEstimator as BaseEstimator
from .base.optimizer import Backend
from .base.step import Runner as BaseRunner

_name = keras.backend.backend()
if _name not in ("tensorflow", "jax", "torch"):
    raise ImportError(
        "fused_optimizers needs a Keras back end that can train: tensorflow, jax or torch. "
        f"Received: backend={_name}"
    )

backend: Backend = import_module(f"{__name__}.{_name}.optimizer").backend
autodiff: Autodiff = import_module(f"{__name__}.{_name}.autodiff").autodiff
devices: Devices = import_module(f"{__name__}.{_name}.devices").devices
Loop: type[BaseLoop] = import_module(f"{__name__}.{_name}.loop").Loop
Runner: type[BaseRunner] = import_module(f"{__name__}.{_name}.step").Runner
MemoryEstimator: type[BaseEstimator] = import_module(f"{__name__}.{_name}.memory").MemoryEstimator
if TYPE_CHECKING:  # which accepts no variable as a base class
    from .base.sums import Sum as Sum
else:
    Sum = import_module(f"{__name__}.{_name}.sums").Sum
