"""The differences between the versions of Keras."""

import re
from typing import Any

import keras
import numpy as np

VERSION = tuple(map(int, re.findall(r"\d+", keras.__version__)[:2]))
NEWEST_TESTED = (3, 16)
# Whether an activity regularizer's term is divided by the batch's rows.
AVERAGES_ACTIVITY = VERSION >= (3, 14)
# Whether a mean metric heeds the outputs' mask also without sample weights.
MASKS_UNWEIGHTED_METRICS = VERSION >= (3, 12)
# Before 3.13, Muon is another rule with other arguments.
_RULES_SINCE = {"Muon": (3, 13), "ScheduleFreeAdamW": (3, 14)}
# The optimizers that only hold others. MultiOptimizer came with 3.15.
WRAPPERS = tuple(
    getattr(keras.optimizers, name)
    for name in ("LossScaleOptimizer", "MultiOptimizer")
    if hasattr(keras.optimizers, name)
)


def inner_optimizers(optimizer: Any) -> list[Any]:
    """List the optimizer and all those that it wraps."""
    inner = getattr(optimizer, "inner_optimizer", None)
    held = [inner] if inner is not None else getattr(optimizer, "optimizers", ())
    return [optimizer, *(found for each in held for found in inner_optimizers(each))]


def has_rule(name: str) -> bool:
    return _RULES_SINCE.get(name, ()) <= VERSION and hasattr(keras.optimizers, name)


def require_rule(name: str) -> None:
    if name in _RULES_SINCE and not has_rule(name):
        needed = "{}.{}".format(*_RULES_SINCE[name])
        raise ImportError(
            f"{name}Accumulated needs the {name} of Keras {needed} or later. Found keras "
            f"{keras.__version__}. Run: pip install --upgrade 'keras>={needed}'"
        )


def _rule(name: str) -> Any:
    """Return the stock class, or a stand-in that says which Keras is needed when it is called."""
    if has_rule(name):
        return getattr(keras.optimizers, name)

    class Absent(keras.optimizers.Optimizer):
        def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
            require_rule(name)

    Absent.__name__ = name
    return Absent


Muon: Any = _rule("Muon")
ScheduleFreeAdamW: Any = _rule("ScheduleFreeAdamW")


def own_copy(arrays: Any) -> Any:
    """Copy nested arrays on torch, where a layer's `x /= 255` changes its caller's tensor.

    Before 3.15, a masked loss does the same to the sample weights.
    """
    if keras.backend.backend() != "torch":
        return arrays

    def of_leaf(x: Any) -> Any:
        return x.clone() if keras.ops.is_tensor(x) else x.copy() if type(x) is np.ndarray else x

    return keras.tree.map_structure(of_leaf, arrays)


def uses_nnx() -> bool:
    """Tell whether Keras's NNX mode, which came with 3.11, is on."""
    return VERSION >= (3, 11) and bool(keras.config.is_nnx_enabled())
