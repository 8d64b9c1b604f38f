"""The private state of Keras's variables, and the scopes in which they are read."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from copy import copy
from typing import Any

import keras
from keras.src.backend.common.global_state import get_global_attribute, set_global_attribute
from keras.src.backend.common.stateless_scope import get_stateless_scope

from ..protocols import Variable
from .frameworks import lazy

# The innermost `StatelessScope`, or `None`.
stateless_scope = get_stateless_scope
_seed_generator = lazy("keras.src.random.seed_generator:global_seed_generator")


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


def global_seed_state() -> Variable:
    """Return the state behind `keras.random` calls that have no seed."""
    return _seed_generator().state


def global_seed_states() -> list[Variable]:
    """List that state if it exists. Keras's getter would make it, and raises in a JAX trace."""
    generator = get_global_attribute("global_seed_generator")
    return [generator.state] if generator else []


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
