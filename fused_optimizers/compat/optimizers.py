"""The private state and methods of Keras's optimizers."""

import re
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import keras
import numpy as np
from keras.src.optimizers.base_optimizer import BaseOptimizer

from ..protocols import Optimizer, Variable
from ..shadowing import shadowed
from .frameworks import lazy

AVERAGES = "_model_variables_moving_average"
MODEL_VARIABLES, OWN_VARIABLES = "_trainable_variables", "_variables"
VARIABLE_VALUE = "VARIABLE_VALUE"
# Whether the stages of an update take the framework's variable out of Keras's.
STAGES_UNWRAP = keras.backend.backend() == "tensorflow"
EXCLUDED_KEYS = "_exclude_from_weight_decay"
EXCLUDED_PATTERN = "_exclude_from_weight_decay_pattern"
_legacy_weights = lazy(
    "keras.src.legacy.saving.legacy_h5_format:load_optimizer_weights_from_hdf5_group"
)


def model_variables(optimizer: Any) -> list[Variable]:
    """Return the variables that the optimizer was built on."""
    # An older LossScaleOptimizer keeps no list of its own.
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    return list(optimizer._trainable_variables or inner._trainable_variables)


def as_if_built(optimizer: Any, variables: list[Variable]) -> AbstractContextManager[None]:
    """Return a block in which an optimizer without state has `model_variables`."""
    return nullcontext() if optimizer.built else shadowed(optimizer, _trainable_variables=variables)


def positions(optimizer: Any, variables: Sequence[Variable]) -> list[int]:
    """Return each variable's place in `model_variables`. Raises for an unknown one."""
    try:
        return [optimizer._get_variable_index(variable) for variable in variables]
    except KeyError:
        optimizer._check_variables_are_known(variables)
        raise


def track(optimizer: Any, variable: Variable) -> None:
    optimizer._track_variable(variable)


def untrack(optimizer: Any, variable: Variable) -> None:
    optimizer._untrack_variable(variable)


def averages(optimizer: Optimizer) -> list[Variable]:
    """Return the EMA of each model variable (`None` for a float8 one); empty without EMA."""
    return list(vars(optimizer).get(AVERAGES, []))


def slots(optimizer: Optimizer, kind: str) -> Any:
    """Return a stock rule's list of one kind of per-variable state, such as "velocities"."""
    return getattr(optimizer, kind if hasattr(optimizer, kind) else f"_{kind}")


def rate_source(optimizer: Any) -> Any:
    """Return the learning rate as it is held: a variable, a schedule or a callable."""
    return optimizer._learning_rate


def config_with_live_rate(
    optimizer: Optimizer, get_config: Callable[[], dict[str, Any]]
) -> dict[str, Any]:
    """Return `get_config()`, but with a schedule or callable as it is, not serialized."""
    source = rate_source(optimizer)
    if isinstance(source, keras.Variable):
        return dict(get_config())
    with shadowed(optimizer, _learning_rate=0.0):
        return {**get_config(), "learning_rate": source}


def builtin_window(optimizer: Any) -> tuple[Variable, list[Variable]]:
    """Return the micro-batch counter and the gradient sums of `gradient_accumulation_steps`."""
    return optimizer._iterations, list(optimizer._accumulated_gradients)


def decay_exclusions(optimizer: Optimizer) -> tuple[str | None, set[Any]]:
    """Return the name pattern and the variables' keys of `exclude_from_weight_decay`."""
    pattern = getattr(optimizer, EXCLUDED_PATTERN, None)
    return (pattern.pattern if pattern else None), set(getattr(optimizer, EXCLUDED_KEYS, ()))


def set_decay_exclusions(optimizer: Optimizer, pattern: str | None, keys: Iterable[Any]) -> None:
    optimizer.__dict__[EXCLUDED_PATTERN] = re.compile(pattern) if pattern else None
    optimizer.__dict__[EXCLUDED_KEYS] = set(keys)


def variable_key(optimizer: Any, variable: Variable) -> Any:
    return optimizer._var_key(variable)


def last_restore_of(optimizer: Any) -> int:
    """Return a number that changes when a `tf.train.Checkpoint` restores the optimizer."""
    return int(vars(optimizer).get("_self_update_uid", -1))


def scope_of(optimizer: Any) -> AbstractContextManager[Any]:
    """Return the scope of the `tf.distribute` strategy that the optimizer was made in."""
    on_tensorflow = keras.backend.backend() == "tensorflow"
    strategy = optimizer._distribution_strategy if on_tensorflow else None
    if strategy is None or type(strategy).__name__.startswith("_Default"):
        return nullcontext()
    return strategy.scope()


def without_broadcast(extended: Any) -> AbstractContextManager[Any]:
    """Return a scope in which each worker of a strategy makes a variable's first value itself."""
    return shadowed(extended, _num_workers=1) if "_num_workers" in vars(extended) else nullcontext()


def torch_kernel(rule: type) -> Callable[..., None] | None:
    """Return Keras's multi-tensor update, a function of (optimizer, gradients, weights, rate)."""
    name = f"keras.src.backend.torch.optimizers.torch_{rule.__name__.lower()}"
    variant = getattr(sys.modules.get(name), rule.__name__, None)  # imported by any optimizer
    return getattr(variant, "_parallel_update_step", None)  # the result is the same without it


def decay_weight(method: Any, stand_in: Callable[[Any], Any], weight: Any) -> None:
    """Apply a rule's weight decay to a stand-in, without a back end's own in-place form of it."""
    if method.__module__.startswith("keras.src.backend"):
        method = partial(BaseOptimizer._apply_weight_decay, method.__self__)
        weight = weight.value if STAGES_UNWRAP and isinstance(weight, keras.Variable) else weight
    method([stand_in(weight)])


def saved_name(store: Any) -> str | None:
    """Return the `name` of the object whose state an HDF5 store holds."""
    group = store._h5_entry_group if type(store).__name__.endswith("H5IOStore") else None
    name: str | None = getattr(group, "attrs", {}).get("name")
    return name


def legacy_optimizer_weights(file: Any) -> list[Any]:
    """Read the optimizer's arrays from an open Keras 2 file, with Keras's own safety checks."""
    return [np.asarray(array) for array in _legacy_weights(file)]
