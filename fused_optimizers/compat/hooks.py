"""Refuse a new Keras that has dropped a private name whose loss would raise nothing."""

import inspect
import re
import sys
from functools import cache
from typing import Any

import keras

from .. import __version__
from .layers import LOGITS
from .optimizers import AVERAGES, EXCLUDED_KEYS, EXCLUDED_PATTERN
from .versions import NEWEST_TESTED, VERSION

_BACKEND = keras.backend.backend()
# What we override, or read with a default, by the class or function whose files use it.
_HOOKS: dict[Any, tuple[str, ...]] = {
    keras.optimizers.Optimizer: (
        *("_get_current_learning_rate", "_backend_apply_gradients", "_apply_weight_decay"),
        *("_backend_update_step", AVERAGES, EXCLUDED_KEYS, EXCLUDED_PATTERN),
        "_update_model_variables_moving_average",
        "_overwrite_model_variables_with_average_value",
        *["_all_reduce_sum_gradients"] * (_BACKEND == "tensorflow"),
    ),
    keras.Variable: ("_path", "_constraint", "autocast_scope", *["_layout"] * (_BACKEND == "jax")),
    keras.Layer: (
        "_get_regularization_losses",
        "_loss_ids",
        "current_call_ctx",
        "_losses_override",
    ),
    keras.Model: (
        "_get_metrics_result_or_logs",
        *["ddp_model"] * (_BACKEND == "torch" and VERSION >= (3, 16)),
    ),
    keras.activations.softmax: (LOGITS,),
    keras.Function: ("_run_through_graph",),
    keras.layers.BatchNormalization: ("_moments",),
    keras.losses.MeanSquaredError: ("_fn_kwargs",),
}


@cache
def require_hooks() -> None:
    """Raise if a Keras that is newer than the tested ones no longer uses one of `_HOOKS`."""
    for cls, names in _HOOKS.items() if VERSION > NEWEST_TESTED else ():
        bases = (
            base for base in getattr(cls, "__mro__", [cls]) if base.__module__.startswith("keras.")
        )
        source = "".join(inspect.getsource(sys.modules[base.__module__]) for base in bases)
        for name in (name for name in names if not re.search(rf'[."]{name}\b', source)):
            raise RuntimeError(
                f"fused_optimizers {__version__} relies on `{cls.__name__}.{name}`, which Keras "
                f"{keras.__version__} no longer uses. Upgrade fused_optimizers, or run: "
                "pip install 'keras=={}.{}.*'".format(*NEWEST_TESTED)
            )
