"""Every private name of Keras or a framework that we use, and every difference between versions.

No upper bound protects these names. Most would raise by themselves if they were gone, and
`require_hooks` checks the rest.
"""

import inspect
import pkgutil
import re
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from copy import copy
from functools import cache, partial
from itertools import islice
from typing import Any

import keras
import numpy as np
from keras.src.backend.common.global_state import get_global_attribute, set_global_attribute
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.backend.common.stateless_scope import get_stateless_scope
from keras.src.backend.common.symbolic_scope import in_symbolic_scope
from keras.src.optimizers.base_optimizer import BaseOptimizer

from . import __version__
from .protocols import Model, Optimizer, Tensor, Variable
from .shadowing import intercepted, shadowed, wrapped

# Versions

VERSION = tuple(map(int, re.findall(r"\d+", keras.__version__)[:2]))
NEWEST_TESTED = (3, 16)
# Whether an activity regularizer's term is divided by the batch's rows.
AVERAGES_ACTIVITY = VERSION >= (3, 14)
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


# Private names

AVERAGES = "_model_variables_moving_average"
MODEL_VARIABLES, OWN_VARIABLES = "_trainable_variables", "_variables"
VARIABLE_VALUE = "VARIABLE_VALUE"
# Whether the stages of an update take the framework's variable out of Keras's.
STAGES_UNWRAP = keras.backend.backend() == "tensorflow"
_EXCLUDED_KEYS = "_exclude_from_weight_decay"
_EXCLUDED_PATTERN = "_exclude_from_weight_decay_pattern"
# What we override, or read with a default. If Keras stopped using one, nothing would raise.
_HOOKS = {
    keras.optimizers.Optimizer: (
        *("_get_current_learning_rate", "_backend_apply_gradients", "_apply_weight_decay"),
        *("_backend_update_step", AVERAGES, _EXCLUDED_KEYS, _EXCLUDED_PATTERN),
        "_update_model_variables_moving_average",
        *["_all_reduce_sum_gradients"] * (keras.backend.backend() == "tensorflow"),
    ),
    keras.Variable: ("_path", "_constraint", *["_layout"] * (keras.backend.backend() == "jax")),
    keras.Layer: ("_get_regularization_losses", "_loss_ids", "current_call_ctx"),
    keras.Model: ("_get_metrics_result_or_logs",),
    keras.Function: ("_run_through_graph",),
    keras.layers.BatchNormalization: ("_moments",),
    keras.losses.MeanSquaredError: ("_fn_kwargs",),
}


@cache
def require_hooks() -> None:
    """Raise if a Keras that is newer than the tested ones no longer uses one of `_HOOKS`."""
    for cls, names in _HOOKS.items() if VERSION > NEWEST_TESTED else ():
        bases = (base for base in cls.__mro__ if base.__module__.startswith("keras."))
        source = "".join(inspect.getsource(sys.modules[base.__module__]) for base in bases)
        for name in (name for name in names if not re.search(rf'[."]{name}\b', source)):
            raise RuntimeError(
                f"fused_optimizers {__version__} relies on `{cls.__name__}.{name}`, which Keras "
                f"{keras.__version__} no longer uses. Upgrade fused_optimizers, or run: "
                "pip install 'keras=={}.{}.*'".format(*NEWEST_TESTED)
            )


def _lazy(path: str) -> Callable[..., Any]:
    """Import a function at its first call, so that only a feature that needs it depends on it."""
    find = cache(partial(pkgutil.resolve_name, path))
    return lambda *arguments, **keywords: find()(*arguments, **keywords)


# The innermost `StatelessScope`, or `None`.
stateless_scope = get_stateless_scope
mask_of, set_mask, is_symbolic = get_keras_mask, set_keras_mask, in_symbolic_scope
_seed_generator = _lazy("keras.src.random.seed_generator:global_seed_generator")
_data_adapter = _lazy("keras.src.trainers.data_adapters:get_data_adapter")
_legacy_weights = _lazy(
    "keras.src.legacy.saving.legacy_h5_format:load_optimizer_weights_from_hdf5_group"
)
# What `compile` makes of a loss function. It takes that function's keywords, and saves them.
loss_from_function = _lazy("keras.src.losses.losses:LossFunctionWrapper")
# The attribute in which Keras's sigmoid and softmax leave their input, for TensorFlow's losses.
LOGITS = "_keras_logits"

# The frameworks' own private names

add_op_callback = _lazy("tensorflow.python.framework.op_callbacks:add_op_callback")
remove_op_callback = _lazy("tensorflow.python.framework.op_callbacks:remove_op_callback")
is_watched_by_a_tape = _lazy("tensorflow.python.eager.record:should_record_backprop")
variable_watcher = _lazy("tensorflow.python.eager.record:VariableWatcher")
enclosing_xla_context = _lazy("tensorflow:__internal__.get_enclosing_xla_context")
xla_slice = _lazy("tensorflow.compiler.tf2xla.python.xla:dynamic_slice")
xla_update_slice = _lazy("tensorflow.compiler.tf2xla.python.xla:dynamic_update_slice")
xla_barrier = _lazy("tensorflow.compiler.tf2xla.python.xla:optimization_barrier")
fused_adam, fused_sgd = _lazy("torch:_fused_adam_"), _lazy("torch:_fused_sgd_")
backward_task = _lazy("torch._C:_current_graph_task_id")


# The functions under which a custom gradient's forward half runs, by module and name. Those marked
# `False` only rematerialise their function, with its plain gradient.
CUSTOM_GRADIENTS = {
    ("tensorflow.python.ops.custom_gradient", "_eager_mode_decorator"): True,
    ("tensorflow.python.ops.custom_gradient", "_graph_mode_decorator"): True,
    ("tensorflow.python.ops.custom_gradient", "inner"): False,
    ("jax._src.custom_derivatives", "__call__"): True,
    ("torch.autograd.function", "apply"): True,
    ("torch.utils.checkpoint", "forward"): False,
}
# The functions that the frameworks put between a public one and its caller.
DECORATORS = {"error_handler", "op_dispatch_handler", "reraise_with_filtered_traceback"}


def version_of(tensor: Any) -> int:
    """Count how often a torch tensor has been changed in place."""
    return tensor._version


def was_changed(copied: Any) -> bool:
    """Tell whether a tensor from `own_copy` has been changed in place since."""
    has_version = keras.backend.backend() == "torch" and keras.ops.is_tensor(copied)
    return has_version and not copied.is_inference() and version_of(copied) > 0


def dispatch_mode() -> Any:
    """Return torch's base class for watching each operation."""
    return pkgutil.resolve_name("torch.utils._python_dispatch:TorchDispatchMode")


def running_functions_eagerly() -> AbstractContextManager[None]:
    """Run each `tf.function` as Python, in this thread. TensorFlow's own switch is for all."""
    cls = pkgutil.resolve_name("tensorflow:__internal__.function.Function")

    def put(getter: Any) -> None:
        cls._run_functions_eagerly = property(getter)

    return intercepted(lambda: cls._run_functions_eagerly.fget, put, lambda *_: True)


def at_the_end_of_backward(callback: Callable[[], None]) -> None:
    """Have torch call this when the running backward pass has queued all its work."""
    pkgutil.resolve_name("torch.autograd:Variable._execution_engine").queue_callback(callback)


def set_attribute(operation: Any, name: str, value: Any) -> None:
    """Set an attribute of an operation in a TensorFlow graph."""
    operation._set_attr(name, value)


def body_of(loop: Any) -> Any:
    """Return the graph that a TensorFlow `While` operation repeats, if it is still at hand."""
    return getattr(loop, "_body_graph", None)


def keep_gradient_in_its_graph(output: Any) -> None:
    """Let a `tf.custom_gradient` be freed with its graph, and with it the model that it reads.

    TensorFlow keeps each one in a registry for as long as the process lives.
    """
    registry = pkgutil.resolve_name("tensorflow.python.framework.ops:gradient_registry")._registry
    entry = registry[output.op.get_attr("_gradient_op_type").decode()]
    output.graph.add_to_collection("fused_optimizers_gradients", entry["type"])
    entry["type"] = weakref.proxy(entry["type"])


def gradient_hooks(tensor: Any) -> tuple[Any, Any]:
    """Return a torch tensor's hooks before and after `.grad` is set: live dicts, or `None`."""
    return tensor._backward_hooks, tensor._post_accumulate_grad_hooks


def torch_device() -> Any:
    """Return the device on which Keras makes new tensors."""
    return keras.ops.zeros(()).device


# Optimizers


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
    pattern = getattr(optimizer, _EXCLUDED_PATTERN, None)
    return (pattern.pattern if pattern else None), set(getattr(optimizer, _EXCLUDED_KEYS, ()))


def set_decay_exclusions(optimizer: Optimizer, pattern: str | None, keys: Iterable[Any]) -> None:
    optimizer.__dict__[_EXCLUDED_PATTERN] = re.compile(pattern) if pattern else None
    optimizer.__dict__[_EXCLUDED_KEYS] = set(keys)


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


# Variables and scopes


def values_in_scope() -> dict[int, Any]:
    """Copy what the innermost `StatelessScope` holds, by variable's `id`. Scopes do not nest."""
    return dict(getattr(stateless_scope(), "state_mapping", {}))


def name_of(variable: Variable) -> str:
    return str(getattr(variable, "path", None) or variable.name)


def is_overwritten(variable: Variable) -> bool:
    """Tell whether the variable takes its "gradient" as its new value, as float8 scales do."""
    return bool(getattr(variable, "overwrite_with_gradient", False))


def set_path(variable: Any, path: str) -> None:
    variable._path = path


def with_dtype(variable: Any, dtype: str) -> Any:
    """Return a reference for new state that has this dtype, and is otherwise as the variable's."""
    if not isinstance(variable, keras.Variable):  # a `tf.Variable`
        name = variable.name.replace("/", "_").replace(":", "_")
        set_path(variable := keras.Variable(variable, name=name), name)
    reference = object.__new__(type(variable))
    vars(reference).update(vars(variable), _dtype=dtype, _autocast=False)
    return reference


def make_anew(variable: Any, dtype: str) -> None:
    """Give a variable that nothing has used yet another dtype, and the value zero."""
    variable._dtype = dtype
    variable._initialize_with_initializer(keras.initializers.Zeros())


def decay_weight(method: Any, stand_in: Callable[[Any], Any], weight: Any) -> None:
    """Apply a rule's weight decay to a stand-in, without a back end's own in-place form of it."""
    if method.__module__.startswith("keras.src.backend"):
        method = partial(BaseOptimizer._apply_weight_decay, method.__self__)
        weight = weight.value if STAGES_UNWRAP and isinstance(weight, keras.Variable) else weight
    method([stand_in(weight)])


def is_sharded(variable: Variable) -> bool:
    layout = layout_of(variable)
    return any(getattr(layout, "axes", None) or getattr(layout, "spec", ()))


def layout_of(variable: Variable) -> Any:
    return getattr(variable, "_layout", None)


def is_purged(variable: Any) -> bool:
    """Tell whether JAX's `fit` holds the variable's value, so that it cannot be read."""
    return variable._value is None


def values_of(variables: Iterable[Any]) -> list[Any]:
    """Read the variables faster than `value` does, which on torch costs as much as a kernel."""
    if stateless_scope() is None:
        return [v.value if "stored" in vars(v) else v._value for v in variables]
    return [variable.value for variable in variables]


def saved_name(store: Any) -> str | None:
    """Return the `name` of the object whose state an HDF5 store holds."""
    group = store._h5_entry_group if type(store).__name__.endswith("H5IOStore") else None
    name: str | None = getattr(group, "attrs", {}).get("name")
    return name


def legacy_optimizer_weights(file: Any) -> list[Any]:
    """Read the optimizer's arrays from an open Keras 2 file, with Keras's own safety checks."""
    return [np.asarray(array) for array in _legacy_weights(file)]


def global_seed_state() -> Variable:
    """Return the state behind `keras.random` calls that have no seed."""
    return _seed_generator().state


def global_seed_states() -> list[Variable]:
    """List that state if it exists. Keras's getter would make it, and raises in a JAX trace."""
    generator = get_global_attribute("global_seed_generator")
    return [generator.state] if generator else []


# Models


def ranks_of(model: Any) -> Any:
    """Return the process group of `fit`'s DistributedDataParallel (since 3.16), or `None`."""
    return getattr(getattr(model, "ddp_model", None), "process_group", None)


def state_groups(model: Any, count: int) -> list[list[Variable]]:
    """List the variables behind the state that JAX's steps get, group by group."""
    groups = [model.trainable_variables, model.non_trainable_variables]
    groups += [model.optimizer.variables] if count == 4 else []
    return groups + ([model.metrics_variables] if count > 2 else [])


def unpurge(model: Any, state: Any) -> None:
    """Give the variables their values back. JAX's `fit` keeps them if its first step raises."""
    for variables, values in zip(state_groups(model, len(state)), state, strict=True):
        for variable, value in zip(variables, values, strict=False):
            if is_purged(variable) and not value.is_deleted():
                variable.assign(value)


def note_synced(model: Any) -> None:
    """Tell JAX's `fit` that the variables hold its state, so that it reads that from them."""
    if hasattr(model, "_jax_state_synced"):
        model._jax_state_synced = True


def forget_losses(model: Any) -> None:
    """Clear what an abandoned step left. On JAX, the next would drop its `add_loss` terms."""
    vars(model).get("_losses_override", []).clear()


def pinning_no_state(model: Any) -> AbstractContextManager[None]:
    """Keep Keras 3.10 from constraining the sharding of all state at the end of a step on JAX.

    That would make all of it look changed. `pinned` does it once, after the micro-batches.
    """

    def unchanged(
        trainable_variables: Any = None,
        non_trainable_variables: Any = None,
        optimizer_variables: Any = None,
        metrics_variables: Any = None,
    ) -> tuple[Any, ...]:
        return trainable_variables, non_trainable_variables, optimizer_variables, metrics_variables

    return shadowed(model, _enforce_jax_state_sharding=unchanged)


def pinned(model: Any, state: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return the state of a training step, sharded as Keras wants it for the next."""
    pin = getattr(model, "_enforce_jax_state_sharding", lambda *groups: groups)
    return tuple(pin(*state))


def note_new_state(model: Any) -> None:
    """Make `fit` record the shardings again, since a variable was added after it did."""
    getattr(model, "_record_training_state_sharding_spec", lambda: None)()


def _own_results(model: Any) -> AbstractContextManager[None]:
    """Under DistributedDataParallel, keep the metrics' results from being exchanged."""
    bases = keras.Model.__mro__
    local = [vars(c)["get_metrics_result"] for c in bases if "get_metrics_result" in vars(c)][-1]

    def results(stock: Callable[[], Any]) -> Any:
        is_stock = type(model).get_metrics_result is keras.Model.get_metrics_result
        return local(model) if is_stock else stock()

    return wrapped(model, "get_metrics_result", results)


@contextmanager
def apart_from_other_ranks(model: Any) -> Iterator[None]:
    """Under DistributedDataParallel, keep a step from exchanging its gradients and metrics."""
    with model.ddp_model.no_sync(), _own_results(model):
        yield


@contextmanager
def without_other_ranks(model: Any) -> Iterator[None]:
    """Return a scope for a step that only this rank makes, unknown to the other ranks."""
    with shadowed(model, ddp_model=None), _own_results(model):
        yield


def next_execution(model: Any, iterator: Iterator[Any]) -> tuple[list[Any], list[Any]]:
    """Take from JAX's `iterator` what one compiled call takes. Return it, and its batches.

    Since 3.16, the batches of `steps_per_execution` come as one: stacked, or in a list.
    """
    if VERSION < (3, 16) or model.steps_per_execution == 1:
        items = list(islice(iterator, model.steps_per_execution))
        return items, items
    items = list(islice(iterator, 1))
    if items and isinstance(items[0], list):
        return items, list(items[0])
    return items, keras.tree.map_structure(lambda x: x if x is None else x[0], items)


def building_from(model: Any, cut: Callable[[Any], Any]) -> dict[str, Any]:
    """Return the attributes with which `fit` builds the model's state from `cut(batch)`."""
    build = model._symbolic_build

    def extended(iterator: Any = None, data_batch: Any = None) -> None:
        if not all(layer.built for layer in all_layers(model)):  # `build` may read the batch's size
            build(iterator, data_batch)
            return
        taken = [data_batch]

        def cut_batch(batch: Any) -> Any:
            taken.append(batch)
            return cut(batch)

        def steps() -> Iterator[Any]:
            for *numbers, batches in iterator:
                yield *numbers, map(cut_batch, batches)

        try:
            build(None if iterator is None else steps(), cut(data_batch))
        except Exception:  # a model may refuse so few rows in any way; a real fault comes again
            build(None, taken[-1])

    return {"_symbolic_build": extended}


def arrays_as_batch(x: Any, y: Any, sample_weight: Any, rows: int) -> Any:
    """Return arrays of any kind as the one batch that `fit` would make of them."""
    return next(iter(_data_adapter(x, y, sample_weight, batch_size=rows).get_numpy_iterator()))


@contextmanager
def _hooking(compiled: Any, hooks: Callable[[], Iterable[Any]]) -> Iterator[None]:
    """Enter the scopes that `hooks` gives, and again when Keras builds the losses or metrics."""

    def build(stock: Callable[..., None] = lambda: None, *arguments: Any) -> None:
        stock(*arguments)
        for hook in hooks():
            stack.enter_context(hook)

    with ExitStack() as stack:
        if compiled is not None:
            build()
            stack.enter_context(wrapped(compiled, "build", build))
        yield


def watching_losses(model: Any, watch: Callable[..., Tensor]) -> AbstractContextManager[None]:
    """Send this thread's calls of each output's loss to `watch`.

    It gets the output's name, the loss, a function that calls it, and that call's arguments.
    """
    compiled = model._compile_loss

    def watched(name: str, loss: Any, call: Callable[..., Tensor], *arguments: Any) -> Tensor:
        def call_loss(y_true: Any, y_pred: Any, sample_weight: Any) -> Tensor:
            return call(y_true, y_pred, own_copy(sample_weight))

        return watch(name, loss, call_loss, *arguments)

    def get(position: int) -> Any:
        return compiled._flat_losses[position].loss

    def put(position: int, loss: Any) -> None:
        compiled._flat_losses[position] = compiled._flat_losses[position]._replace(loss=loss)

    def hooks() -> Iterator[Any]:
        for position, entry in enumerate(compiled._flat_losses or ()):
            wrapper = partial(watched, entry.name, inspect.unwrap(entry.loss))
            yield intercepted(partial(get, position), partial(put, position), wrapper)

    return _hooking(compiled, hooks)


def loss_trackers(model: Any) -> list[Any]:
    """Return the metrics behind the logged loss: the total's and each output's."""
    per_output = model._compile_loss.metrics if model._compile_loss is not None else []
    return [model._loss_tracker, *per_output]


def wrap_regularizers(model: Model, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Wrap the call that lists the losses of the weights' regularizers."""
    return wrapped(model, "_get_regularization_losses", wrapper)


def watching_metric_functions(model: Any, watch: Callable[..., Tensor]) -> Any:
    """Send the calls of each function in `compile(metrics=...)` to `watch`, with its metric."""

    def hooks() -> Iterator[Any]:
        for metric in model._compile_metrics.metrics:
            if type(metric) is keras.metrics.MeanMetricWrapper:
                yield wrap_metric_function(metric, partial(watch, metric))

    return _hooking(model._compile_metrics, hooks)


def metrics_of(model: Any) -> list[Any]:
    """List the metrics that `compile` was given, once they are built."""
    return [] if model._compile_metrics is None else list(model._compile_metrics.metrics)


def is_weighted(model: Any, metric: Any) -> bool:
    """Tell whether one of those metrics gets the sample weights."""
    groups = filter(None, model._compile_metrics._flat_weighted_metrics)
    return any(x is metric for group in groups for x in group.metrics)


def watching_metrics(model: Any, watch: Callable[..., Any]) -> AbstractContextManager[None]:
    """Send each of those metrics' updates to `watch`, with the metric."""

    def hooks() -> Iterator[Any]:
        return (wrapped(x, "update_state", partial(watch, x)) for x in metrics_of(model))

    return _hooking(model._compile_metrics, hooks)


def metrics_as_given(model: Any) -> list[tuple[Any, bool]]:
    """Return each metric as `compile` got it, and whether it is weighted."""
    if (compiled := model._compile_metrics) is None:
        return []
    groups = {False: compiled._user_metrics, True: compiled._user_weighted_metrics}
    pairs = (
        (x, is_weighted) for is_weighted in groups for x in keras.tree.flatten(groups[is_weighted])
    )
    return [pair for pair in pairs if pair[0] is not None]


def own_seeds(layer: Any) -> list[Variable]:
    return [generator.state for generator in layer._seed_generators]


@cache
def keras_attributes() -> frozenset[str]:
    """Return the attributes in which Keras and the framework keep their own records of a layer."""
    made = {"_build_shapes_dict", "_jax_state", "_jax_state_synced", "stop_training", "compiled"}
    model = keras.Model(name="model")
    if keras.backend.backend() == "tensorflow":  # as any save or load does, for each layer
        model._maybe_initialize_trackable()
    return frozenset(vars(model).keys() | made)


def training_in_context() -> bool:
    """Return the `training` that the running layer passes on to those that it calls."""
    return getattr(get_global_attribute("current_call_ctx"), "training", None) is True


def wrap_call(
    layer: Any, wrapper: Callable[..., Any], *caller: Any
) -> AbstractContextManager[None]:
    """Wrap the method in which a layer computes."""
    is_quantized = getattr(layer, "quantization_mode", None) is not None
    return wrapped(layer, "quantized_call" if is_quantized else "call", wrapper, *caller)


def call_itself(layer: Any, *arguments: Any, **keywords: Any) -> Any:
    """Call the method that `wrap_call` wraps, with this thread's wrappers."""
    is_quantized = getattr(layer, "quantization_mode", None) is not None
    return (layer.quantized_call if is_quantized else layer.call)(*arguments, **keywords)


def has_own_call(layer: Any) -> bool:
    """Tell whether someone has given this one layer another `call` than its class's."""
    call = vars(layer).get("call")
    while hasattr(call, "wrappers"):
        call = call.__wrapped__
    return call is not None and getattr(call, "__func__", None) is not type(layer).call


def settings_of(part: Any) -> dict[str, Any]:
    """Return the attributes that may change what a layer or an operation computes."""
    hidden = keras_attributes() | {"seed", "call", "quantized_call", "add_loss", "_moments"}
    is_graph = isinstance(part, keras.Function | keras.Sequential)
    hidden |= _graph_attributes() if is_graph else frozenset()
    own = {name: x for name, x in vars(part).items() if name not in hidden}
    if has_own_call(part):
        own["call"] = inspect.unwrap(vars(part)["call"], stop=lambda x: not hasattr(x, "wrappers"))
    if isinstance(part, keras.Layer):
        flags = part.trainable, part.supports_masking, part.autocast, is_rematerialised(part)
        own["of Keras"] = (*flags, part.dtype_policy.name, part.activity_regularizer)
    return own


@cache
def _graph_attributes() -> frozenset[str]:
    x = keras.Input((1,), name="x")
    graph = keras.Model(x, keras.ops.negative(x), name="graph")
    return frozenset(vars(graph).keys() | {"_functional"})


def is_rematerialised(layer: Any) -> bool:
    """Tell whether the layer was made in a `RematScope`."""
    return getattr(layer, "_remat_mode", None) is not None


def has_fixed_length(text_vectorization: Any) -> bool:
    config = text_vectorization.get_config()
    return config["output_mode"] != "int" or bool(config["output_sequence_length"])


def wrap_add_loss(layer: Any, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    return wrapped(layer, "add_loss", wrapper)


@contextmanager
def same_noise_for_all_rows() -> Iterator[None]:
    """Make `keras.random` give this thread fixed numbers, the same along their first axis."""

    def draw(stock: Callable[..., Any], shape: Any, *arguments: Any, **keywords: Any) -> Any:
        shape = tuple(map(int, shape))
        first = stock((1, *shape[1:])[: len(shape)], *arguments, **keywords | {"seed": 0})
        return keras.ops.broadcast_to(first, shape)

    random = pkgutil.resolve_name("keras.src.backend:random")
    with ExitStack() as stack:
        stack.enter_context(wrapped(random, "dropout", lambda _, inputs, *a, **k: inputs))
        for name in ("normal", "truncated_normal", "uniform", "randint"):
            stack.enter_context(wrapped(random, name, draw))
        yield


def graph_of(layer: Any) -> Any:
    """Return a Functional model itself, or the one through which a `Sequential` runs its layers."""
    graph = layer._functional if isinstance(layer, keras.Sequential) else layer
    return graph if isinstance(graph, keras.Function) else None


def wrap_graph(layer: Any, run: Callable[..., Any], *caller: Any) -> AbstractContextManager[None]:
    """Make `run(graph, inputs)` run the nodes of a layer that is Functional or Sequential."""
    if (graph := graph_of(layer)) is None:
        return nullcontext()
    return wrapped(graph, "_run_through_graph", lambda _, *a, **k: run(graph, *a, **k), *caller)


def nodes_of(graph: Any) -> list[Any]:
    """List the graph's nodes in the order in which Keras runs them."""
    by_depth = graph._nodes_by_depth
    nodes = (node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth])
    return [node for node in nodes if node.operation and not node.is_input]


def outputs_of(graph: Any, tensors: list[Any]) -> Any:
    return keras.tree.pack_sequence_as(graph._outputs_struct, tensors)


@contextmanager
def owners_of_losses(layers: Sequence[Any]) -> Iterator[Callable[[Tensor], Any]]:
    """Yield a function that finds the layer behind a loss that a `StatelessScope` collects here."""
    with ExitStack() as stack:
        for layer in layers:  # an id that outlived its tensor could come to name another's loss
            stack.enter_context(shadowed(layer, _loss_ids=set()))
        yield lambda loss: next((x for x in layers if id(loss) in x._loss_ids), layers[0])


def wrap_moments(layer: Any, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Wrap the call in which a BatchNormalization finds the mean and variance of (inputs, mask)."""
    return wrapped(layer, "_moments", wrapper)


def axis_of(loss_or_metric: Any) -> Any:
    """Return the `axis` of one of Keras's losses or metrics. Older configs leave it out."""
    function = getattr(loss_or_metric, "_fn", loss_or_metric)
    parameter = inspect.isfunction(function) and inspect.signature(function).parameters.get("axis")
    default = parameter.default if isinstance(parameter, inspect.Parameter) else -1
    return getattr(loss_or_metric, "_fn_kwargs", {}).get("axis", default)


def ignored_class(loss_or_metric: Any) -> int | None:
    return getattr(loss_or_metric, "_fn_kwargs", {}).get("ignore_class")


def loss_and_metrics(model: Any, y: Any, y_pred: Any) -> tuple[list[Any], list[Any]]:
    """Return the objects that `compile`'s losses and metrics become for outputs like these."""
    loss, metrics = model._compile_loss, model._compile_metrics
    for compiled in (x for x in (loss, metrics) if x is not None and not x.built):
        compiled.build(y, y_pred)
    entries = [] if loss is None else loss._flat_losses
    return [inspect.unwrap(x.loss) for x in entries], [] if metrics is None else metrics.metrics


def metric_function(metric: Any) -> partial[Tensor]:
    """Return the function of (y_true, y_pred) that a `MeanMetricWrapper` averages."""
    function = metric._fn
    while hasattr(function, "wrappers"):
        function = function.__wrapped__
    return partial(function, **metric._fn_kwargs)


def wrap_metric_function(metric: Any, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    return wrapped(metric, "_fn", wrapper)


def attributes_of(model: Any) -> list[Any]:
    """List the model's attributes, but not the inner model of a `Sequential`."""
    return [value for name, value in vars(model).items() if name != "_functional"]


def is_of_keras(thing: Any) -> bool:
    """Tell whether this function, or this object's exact type, is Keras's own."""
    owner = thing if inspect.isfunction(thing) else type(thing)
    return str(owner.__module__).startswith("keras.src.")


def own_weights(layer: Any) -> tuple[list[Variable], list[Variable]]:
    """Return the weights that this layer itself made as trainable, and its other weights."""
    return list(layer._trainable_variables), list(layer._non_trainable_variables)


def lora_variables(layer: Any) -> tuple[list[Variable], list[Variable]]:
    """Return the variables that merging a layer's LoRA changes, and its two factors, if any."""
    name = "embeddings" if hasattr(layer, "lora_embeddings_a") else "kernel"
    groups = (f"_{name}", f"{name}_scale", f"{name}_zero"), (f"lora_{name}_a", f"lora_{name}_b")
    base, factors = ([getattr(layer, x, None) for x in group] for group in groups)
    return [x for x in base if isinstance(x, keras.Variable)], [x for x in factors if x is not None]


def own_value(variable: Any) -> Any:
    """Return what the variable holds, whatever a `StatelessScope` has put in its place."""
    return variable._value


def stored_value(variable: Any) -> Any:
    """Return the variable's `value`, without the cast that mixed precision makes inside a layer."""
    scope = stateless_scope()
    value = None if scope is None else scope.get_current_value(variable)
    return own_value(variable) if value is None else value


def present_scopes() -> Callable[[], AbstractContextManager[None]]:
    """Return a function whose scope brings back the running layer's call, in any thread."""
    names = ("current_call_ctx", "autocast_scope", "torch_device", "flash_attention")
    now = {name: get_global_attribute(name) for name in names}
    if seeds := get_global_attribute("global_seed_generator"):
        now["global_seed_generator"] = seeds

    @contextmanager
    def again() -> Iterator[None]:
        with ExitStack() as stack:
            for name, value in now.items():
                stack.callback(set_global_attribute, name, get_global_attribute(name))
                # Layers write their `training` into the call's context.
                set_global_attribute(name, copy(value) if name == "current_call_ctx" else value)
            yield

    return again


def training_loss(model: Any, x: Any, y: Any, y_pred: Any, sample_weight: Any) -> Tensor:
    return model._compute_loss(x, y, y_pred, own_copy(sample_weight), training=True)


def build_for(model: Any, batch: Any) -> None:
    """Build the model, its loss, its metrics and its optimizer, as `fit` would."""
    model._symbolic_build(data_batch=batch)


def all_layers(model: Any) -> list[Any]:
    """Return the model and every layer in it, at any depth."""
    return list(model._flatten_layers())


def draws_noise(layer: Any) -> bool:
    return bool(layer._seed_generators)


def takes_training(layer: Any) -> bool:
    return bool(layer._call_has_training_arg)


# `fit`


def replace_in_models(method: Callable[..., Any]) -> None:
    """Put a method in the place of its namesake, in the base of `keras.Model` that defines that.

    It cannot go on `keras.Model` itself: `load_model` compiles only a model whose `compile` is
    that base's.
    """
    name = method.__name__
    setattr(next(base for base in keras.Model.__mro__ if name in vars(base)), name, method)


class EpochData:
    """Tells where `fit` stands in its data. It counts steps from where the data began."""

    def __init__(self, iterator: Any) -> None:
        self.iterator = iterator

    @property
    def steps_per_epoch(self) -> int | None:
        return self.iterator.steps_per_epoch

    def is_at_the_last_batch(self) -> bool:
        """Tell whether the running step takes the last batch; `False` if that is not known."""
        return bool(0 < (self.iterator._num_batches or 0) <= self.iterator._steps_seen)

    def has_ended(self) -> bool:
        """Tell, after an epoch's steps, whether Keras began the data anew or found them empty."""
        epochs = self.iterator
        is_anew = epochs._steps_seen == 0 or epochs._current_iterator is None
        return self.is_at_the_last_batch() or bool(epochs._num_batches and is_anew)

    def least_length(self) -> int:
        """Count the batches once they have ended. Keras's own count includes the failed step."""
        epochs = self.iterator
        learned = epochs._num_batches - epochs.steps_per_execution
        return int(epochs.data_adapter.num_batches or learned)


def watching_data(model: Any, note: Callable[[EpochData], None]) -> AbstractContextManager[None]:
    """Report the data of `fit` and `evaluate`, from the call in which they build the model."""

    def build(stock: Callable[..., None], iterator: Any = None, data_batch: Any = None) -> None:
        if iterator is not None:
            note(EpochData(iterator))
        stock(iterator=iterator, data_batch=data_batch)

    # TensorFlow's `fit`, and since 3.16 JAX's, first asks whether to build at all.
    name = "_maybe_symbolic_build" if hasattr(model, "_maybe_symbolic_build") else "_symbolic_build"
    return wrapped(model, name, build)


def wrap_end_of_steps(model: Model, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Wrap the call that follows the steps of an epoch, or of `evaluate`, before any callback."""
    return wrapped(model, "_get_metrics_result_or_logs", wrapper)


# The command


def find_direction(callback: Any, model: Model) -> None:
    """Raise now what a callback would at an epoch's end, if it cannot tell min from max."""
    if getattr(callback, "monitor_op", ...) is None:  # in 3.10, only EarlyStopping waits so long
        clone = copy(callback)
        clone.set_model(model)
        clone._set_monitor_op()


class FitLoop(ExitStack):
    """Watches one `fit` that gets these callbacks. Keras cannot begin an epoch half-way.

    No callback can skip a step or reach the data, so this takes `fit`'s epoch iterator from the
    call in which `fit` builds the model.

    An epoch is an iterator of executions: tuples of step numbers, of which the first is the
    execution's first step, and lastly the batches' iterator. Only a step takes batches from that.
    """

    def __init__(self, model: Any, callbacks: keras.callbacks.CallbackList) -> None:
        super().__init__()
        self._model, self._callbacks = model, callbacks
        self._epochs: Any = None
        self._logs: Any = None
        self.enter_context(watching_data(model, self._note_epochs))
        self.enter_context(wrapped(callbacks, "on_train_batch_end", self._note_logs))

    def _note_epochs(self, data: EpochData) -> None:
        if self._epochs is None:  # a later one is the validation's
            self._epochs = data.iterator
            self.epoch: Callable[[], Iterator[Any]] = data.iterator._enumerate_iterator

    def _note_logs(self, stock: Callable[..., None], batch: int, logs: Any = None) -> None:
        self._logs = logs
        stock(batch, logs)

    def run_instead(self, epoch: Callable[[], Iterator[Any]]) -> None:
        self._epochs._enumerate_iterator = epoch

    def ending_with_the_data(self) -> AbstractContextManager[None]:
        """Return a scope that ends at a `StopIteration`, from which Keras learns the length."""
        return self._epochs.catch_stop_iteration()

    def take(self, batches: Iterator[Any]) -> list[Any]:
        """Return what one execution takes from `batches`."""
        if keras.backend.backend() == "jax":
            return next_execution(self._model, batches)[0]
        return list(islice(batches, self._model.steps_per_execution))

    def settled_logs(self) -> Any:
        """Return the last step's logs, once every callback has had them."""
        for future in self._callbacks._futures:
            future.result()
        return self._logs

    @contextmanager
    def skipping_step(self, logs: Any) -> Iterator[None]:
        """Make a step give `logs` and do nothing else. An epoch without a step would have none."""

        def step(first: Any = None, *_: Any) -> Any:
            return (logs, first) if keras.backend.backend() == "jax" else logs

        with (
            shadowed(self._model, train_function=step),
            shadowed(self._callbacks, on_train_batch_begin=step, on_train_batch_end=step),
        ):
            yield
