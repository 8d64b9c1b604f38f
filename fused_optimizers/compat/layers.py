"""The private state and methods of Keras's layers and graphs."""

import inspect
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache
from typing import Any

import keras
from keras.src.backend.common.global_state import get_global_attribute
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.backend.common.symbolic_scope import in_symbolic_scope

from ..protocols import Tensor, Variable
from ..shadowing import shadowed, wrapped

mask_of, set_mask, is_symbolic = get_keras_mask, set_keras_mask, in_symbolic_scope
# The attribute in which Keras's sigmoid and softmax leave their input, for TensorFlow's losses.
LOGITS = "_keras_logits"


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


def without_our_wrappers(function: Any) -> Any:
    return inspect.unwrap(function, stop=lambda x: not hasattr(x, "wrappers"))


def replaced_methods(part: Any) -> dict[str, Any]:
    """Return what the user has put on this one object in the place of its class's methods."""
    found = {}
    for name, value in vars(part).items():
        if callable(value) and inspect.isfunction(method := getattr(type(part), name, None)):
            function = getattr(value := without_our_wrappers(value), "__func__", value)
            # Keras wraps `build`, under the name and the module of the user's method.
            module = getattr(function, "__globals__", {}).get("__name__", "")
            is_wrapper = name != "call" and module.startswith(("keras.", "fused_optimizers."))
            if not (function is method or is_wrapper):
                found[name] = value
    return found


def has_own_method(part: Any, name: str) -> bool:
    """Tell whether a subclass, or the object itself, replaces this method of Keras's."""
    method = getattr(type(part), name, None)
    return not (method is None or is_of_keras(method)) or name in replaced_methods(part)


def has_code_around_call(layer: Any) -> bool:
    """Tell whether the user's code gets the inputs or the outputs outside the layer's `call`."""
    # KerasHub's tasks only refuse strings there.
    is_task = type(layer).__call__.__module__ == "keras_hub.src.utils.pipeline_model"
    hooks = (getattr(layer, name, None) for name in ("_forward_hooks", "_forward_pre_hooks"))
    return (has_own_method(layer, "__call__") and not is_task) or any(hooks)


def settings_of(part: Any) -> dict[str, Any]:
    """Return the attributes that may change what a layer or an operation computes."""
    hidden = keras_attributes() | {"seed", "call", "quantized_call", "add_loss", "_moments"}
    is_graph = isinstance(part, keras.Function | keras.Sequential)
    hidden |= _graph_attributes() if is_graph else frozenset()
    own = {name: x for name, x in vars(part).items() if name not in hidden}
    own |= replaced_methods(part)
    if isinstance(part, keras.Layer):
        flags = part.trainable, part.supports_masking, part.autocast, is_rematerialised(part)
        own["around its call"] = has_code_around_call(part)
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


def has_own_moments(layer: Any) -> bool:
    return has_own_method(layer, "_moments")


def attributes_of(model: Any) -> list[Any]:
    """List the model's attributes, but not the inner model of a `Sequential`."""
    return [value for name, value in vars(model).items() if name != "_functional"]


def is_of_keras(thing: Any) -> bool:
    """Tell whether this function, or this object's exact type, is Keras's own."""
    owner = thing if inspect.isfunction(thing) else type(thing)
    return str(owner.__module__).startswith("keras.src.")


def is_activation_of_keras(thing: Any) -> bool:
    """Tell whether it is a function of `keras.activations` or `keras.ops.nn`."""
    modules = "keras.src.activations", "keras.src.ops.nn"
    return inspect.isfunction(thing) and thing.__module__.startswith(modules)


def own_weights(layer: Any) -> tuple[list[Variable], list[Variable]]:
    """Return the weights that this layer itself made as trainable, and its other weights."""
    return list(layer._trainable_variables), list(layer._non_trainable_variables)


def lora_variables(layer: Any) -> tuple[list[Variable], list[Variable]]:
    """Return the variables that merging a layer's LoRA changes, and its two factors, if any."""
    name = "embeddings" if hasattr(layer, "lora_embeddings_a") else "kernel"
    groups = (f"_{name}", f"{name}_scale", f"{name}_zero"), (f"lora_{name}_a", f"lora_{name}_b")
    base, factors = ([getattr(layer, x, None) for x in group] for group in groups)
    return [x for x in base if isinstance(x, keras.Variable)], [x for x in factors if x is not None]


def all_layers(model: Any) -> list[Any]:
    """Return the model and every layer in it, at any depth."""
    return list(model._flatten_layers())


def draws_noise(layer: Any) -> bool:
    return bool(layer._seed_generators)


def takes_training(layer: Any) -> bool:
    return bool(layer._call_has_training_arg)


def training_keywords(layer: Any, training: bool | None) -> dict[str, Any]:
    return {"training": training} if takes_training(layer) else {}
