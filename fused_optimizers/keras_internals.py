"""Every use of a private Keras name. tests/test_keras_internals.py fails when one moves."""

import re
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, cast

import keras
import numpy as np
from keras.src.backend.common import get_keras_mask, set_keras_mask
from keras.src.backend.common.stateless_scope import get_stateless_scope
from keras.src.legacy.saving.legacy_h5_format import load_optimizer_weights_from_hdf5_group
from keras.src.random.seed_generator import global_seed_generator

from .shadowing import shadowed

Tensor = Any
Variable = Any
Optimizer = Any
Model = Any

# Optimizers

# The stages of the stock `apply`, by our name and by Keras's.
STAGES = {
    "rate": "_get_current_learning_rate",
    "descend": "_backend_apply_gradients",  # clipping, weight decay, the rule and EMA
    "decay_weights": "_apply_weight_decay",
    "step_all": "_backend_update_step",
    "step_one": "update_step",
    "all_reduce": "_all_reduce_sum_gradients",  # TensorFlow only
}
AVERAGES = "_model_variables_moving_average"
_EXCLUDED_KEYS = "_exclude_from_weight_decay"
_EXCLUDED_PATTERN = "_exclude_from_weight_decay_pattern"


def staged(optimizer: Optimizer, **wrappers: Callable[..., Any]) -> AbstractContextManager[None]:
    """Wrap stages of the stock `apply`. Each wrapper gets the stock stage as first argument."""
    stages = {
        STAGES[stage]: partial(wrapper, getattr(optimizer, STAGES[stage]))
        for stage, wrapper in wrappers.items()
    }
    return shadowed(optimizer, **stages)


def is_staged(optimizer: Optimizer) -> bool:
    """Whether an update is running or being traced."""
    return STAGES["descend"] in vars(optimizer)


class OptimizerBase(keras.optimizers.Optimizer):
    """Tells a subclass when code outside an update, such as `SwapEMAWeights`, reads the EMA."""

    def _before_averages_are_read(self, averages: list[Variable]) -> None:
        raise NotImplementedError

    @property
    def _model_variables_moving_average(self) -> Any:
        if AVERAGES not in vars(self):
            raise AttributeError(AVERAGES)
        averages = vars(self)[AVERAGES]
        if not is_staged(self):
            self._before_averages_are_read(averages)
        return averages

    @_model_variables_moving_average.setter
    def _model_variables_moving_average(self, averages: Any) -> None:
        self.__dict__[AVERAGES] = averages


def model_variables(optimizer: Optimizer) -> list[Variable]:
    """The variables that the optimizer was built on."""
    return list(optimizer._trainable_variables)


def positions(optimizer: Optimizer, variables: Sequence[Variable]) -> list[int]:
    """Where each variable stands in `model_variables`. Raises for an unknown one."""
    try:
        return [optimizer._get_variable_index(variable) for variable in variables]
    except KeyError:
        optimizer._check_variables_are_known(variables)
        raise


def track(optimizer: Optimizer, variable: Variable) -> None:
    optimizer._track_variable(variable)


def averages(optimizer: Optimizer) -> list[Variable]:
    """The EMA of each model variable (`None` for a float8 one); empty without EMA."""
    return list(vars(optimizer).get(AVERAGES, []))


def slots(optimizer: Optimizer, kind: str) -> Any:
    """A stock rule's list of one kind of per-variable state, such as "velocities"."""
    own = vars(optimizer)
    return own[kind] if kind in own else own[f"_{kind}"]


def rate_source(optimizer: Optimizer) -> Any:
    """The learning rate as it is held: a variable, a schedule or a callable."""
    return optimizer._learning_rate


def config_with_live_rate(
    optimizer: Optimizer, get_config: Callable[[], dict[str, Any]]
) -> dict[str, Any]:
    """`get_config()`, with a schedule or callable as the object: it need not be serializable."""
    source = rate_source(optimizer)
    if isinstance(source, keras.Variable):
        return dict(get_config())
    with shadowed(optimizer, _learning_rate=0.0):
        return {**get_config(), "learning_rate": source}


def builtin_window(optimizer: Optimizer) -> tuple[Variable, list[Variable]]:
    """The micro-batch counter and the gradient sums of `gradient_accumulation_steps`."""
    return optimizer._iterations, list(optimizer._accumulated_gradients)


def decay_exclusions(optimizer: Optimizer) -> tuple[str | None, set[Any]]:
    """What `exclude_from_weight_decay` was given: a name pattern, and keys of variables."""
    pattern = getattr(optimizer, _EXCLUDED_PATTERN, None)
    return (pattern.pattern if pattern else None), set(getattr(optimizer, _EXCLUDED_KEYS, ()))


def set_decay_exclusions(optimizer: Optimizer, pattern: str | None, keys: Iterable[Any]) -> None:
    optimizer.__dict__[_EXCLUDED_PATTERN] = re.compile(pattern) if pattern else None
    optimizer.__dict__[_EXCLUDED_KEYS] = set(keys)


def variable_key(optimizer: Optimizer, variable: Variable) -> Any:
    return optimizer._var_key(variable)


def scope_of(optimizer: Optimizer) -> AbstractContextManager[Any]:
    """The scope of the `tf.distribute` strategy, if any, under which the optimizer was made."""
    strategy = getattr(optimizer, "_distribution_strategy", None)
    if strategy is None or type(strategy).__name__.startswith("_Default"):
        return nullcontext()
    return cast(AbstractContextManager[Any], strategy.scope())


def torch_kernel(rule: type) -> Callable[..., None] | None:
    """Keras's multi-tensor update for `rule`, taking (optimizer, gradients, variables, rate)."""
    name = f"keras.src.backend.torch.optimizers.torch_{rule.__name__.lower()}"
    variant = getattr(sys.modules.get(name), rule.__name__, None)  # imported by any optimizer
    return getattr(variant, "_parallel_update_step", None)


# Variables and scopes


def layout_of(variable: Variable) -> Any:
    return getattr(variable, "_layout", None)


def is_purged(variable: Variable) -> bool:
    """Whether JAX's `fit` holds the variable's value, so that it cannot be read."""
    return variable._value is None


def values_of(variables: Iterable[Variable]) -> list[Tensor]:
    """Each variable's `value`, which on torch costs more than a small kernel does."""
    if get_stateless_scope() is None:
        return [variable._value for variable in variables]
    return [variable.value for variable in variables]


def stateless_scope() -> Any:
    """The innermost `StatelessScope`, or `None`."""
    return get_stateless_scope()


def saved_name(store: Any) -> str | None:
    """The `name` of the object whose state an HDF5 store holds."""
    attributes = getattr(getattr(store, "_h5_entry_group", None), "attrs", {})
    name: str | None = attributes.get("name")
    return name


def legacy_optimizer_weights(file: Any) -> list[Any]:
    """The optimizer's arrays in an open Keras 2 file, read with Keras's own safety checks."""
    return [np.asarray(array) for array in load_optimizer_weights_from_hdf5_group(file)]


def global_seed_state() -> Variable:
    """The state behind `keras.random` calls that have no seed."""
    return global_seed_generator().state


# Models

LOSS_CALL = "_call_loss"  # (loss, y_true, y_pred, sample_weight, output name) -> value


def mask_of(tensor: Tensor) -> Tensor | None:
    return get_keras_mask(tensor)


def set_mask(tensor: Tensor, mask: Tensor) -> None:
    set_keras_mask(tensor, mask)


def compiled_loss(model: Model) -> Any:
    return model._compile_loss


def loss_trackers(model: Model) -> list[Any]:
    """The metrics behind the logged loss: the total's and each output's."""
    per_output = model._compile_loss.metrics if model._compile_loss is not None else []
    return [model._loss_tracker, *per_output]


def training_call(model: Model, x: Any) -> Any:
    """The forward pass, as the stock `train_step` runs it."""
    return model(x, training=True) if takes_training(model) else model(x)


def training_loss(model: Model, x: Any, y: Any, y_pred: Any, sample_weight: Any) -> Tensor:
    return model._compute_loss(x, y, y_pred, sample_weight, training=True)


def build_for(model: Model, batch: Any) -> None:
    """Build the model, its loss, its metrics and its optimizer, as `fit` would."""
    model._symbolic_build(data_batch=batch)


def all_layers(model: Model) -> list[Any]:
    """The model and every layer in it, at any depth."""
    return list(model._flatten_layers())


def draws_noise(layer: Any) -> bool:
    return bool(layer._seed_generators)


def takes_training(layer: Any) -> bool:
    return bool(layer._call_has_training_arg)
