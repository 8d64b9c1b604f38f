"""The private names of TensorFlow, JAX and torch."""

import pkgutil
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any

import keras

from ..shadowing import intercepted


def lazy(path: str) -> Callable[..., Any]:
    """Import a function at its first call, so that only a feature that needs it depends on it."""
    find = cache(partial(pkgutil.resolve_name, path))
    return lambda *arguments, **keywords: find()(*arguments, **keywords)


add_op_callback = lazy("tensorflow.python.framework.op_callbacks:add_op_callback")
remove_op_callback = lazy("tensorflow.python.framework.op_callbacks:remove_op_callback")
is_watched_by_a_tape = lazy("tensorflow.python.eager.record:should_record_backprop")
variable_watcher = lazy("tensorflow.python.eager.record:VariableWatcher")
enclosing_xla_context = lazy("tensorflow:__internal__.get_enclosing_xla_context")
xla_slice = lazy("tensorflow.compiler.tf2xla.python.xla:dynamic_slice")
xla_update_slice = lazy("tensorflow.compiler.tf2xla.python.xla:dynamic_update_slice")
xla_barrier = lazy("tensorflow.compiler.tf2xla.python.xla:optimization_barrier")
fused_adam, fused_sgd = lazy("torch:_fused_adam_"), lazy("torch:_fused_sgd_")
backward_task = lazy("torch._C:_current_graph_task_id")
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
