"""What a model's step works with: its networks, its optimizers and its state."""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import keras
from keras import ops

from .. import compat
from ..backends import backend, devices
from ..backends.base.memory import Stop
from ..protocols import Model, Variable
from ..shadowing import wrapped

PLAIN = (bool, int, float, str, type(None))


def is_tensor(value: Any) -> bool:
    return bool(ops.is_tensor(value)) and not isinstance(value, keras.Variable)


def is_own(model: Model, method: str) -> bool:
    """Tell whether the model's class or the model itself replaces Keras's method."""
    stock = getattr(keras.Model, method, None)
    return method in vars(model) or getattr(type(model), method, None) is not stock


def members(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    return list(value) if isinstance(value, list | tuple) else [value]


def _held(model: Model) -> list[Any]:
    """List the model's attributes, and the globals that its step and its losses name."""
    methods = ("train_step", "test_step", "compute_loss")
    code = [getattr(type(model), name) for name in methods]
    code += keras.tree.flatten(getattr(model, "loss", None))
    found = {id(x): x for value in compat.attributes_of(model) for x in members(value)}
    while code:
        if isinstance(item := code.pop(), keras.losses.Loss):
            named = [*vars(item).values(), type(item).call]
        elif isinstance(item, partial):
            named = [item.func, *item.args, *item.keywords.values()]
        elif inspect.isfunction(item) and not compat.is_of_keras(item):
            named = []
            with suppress(ValueError):  # a closure whose variable has no value yet
                closure = inspect.getclosurevars(item)
                named = [*closure.nonlocals.values(), *closure.globals.values()]
            named = [
                x for x in named if not inspect.isfunction(x) or x.__module__ == item.__module__
            ]
        else:
            continue
        new = {id(x): x for x in named if id(x) not in found}
        found |= new
        code += new.values()
    return list(found.values())


def roots_of(model: Model) -> list[Any]:
    """Return the model, and the layers outside it that its step is known to reach."""
    inner = set(map(id, [*compat.all_layers(model), compat.graph_of(model)]))
    return [model, *(x for x in _held(model) if isinstance(x, keras.Layer) and id(x) not in inner)]


def layers_in(callees: Sequence[Any]) -> list[Any]:
    """List the layers among the callees, and those at any depth in them."""
    roots = (callee for callee in callees if isinstance(callee, keras.Layer))
    found = {id(x): x for root in roots for x in compat.all_layers(root)}
    inner = {id(compat.graph_of(x)) for x in found.values() if isinstance(x, keras.Sequential)}
    return [x for key, x in found.items() if key not in inner]


def own_attributes(layer: Any) -> dict[str, Any]:
    """Return the attributes that the user's code keeps on a layer."""
    if compat.is_of_keras(layer):
        return {}
    return {name: vars(layer)[name] for name in vars(layer).keys() - compat.keras_attributes()}


def _held_at_any_depth(model: Model) -> list[Any]:
    """Add to `_held` what its layers hold, such as the optimizer of a compiled discriminator."""
    held = _held(model)
    layers = layers_in([model, *held])
    inner = (
        x for layer in layers for value in own_attributes(layer).values() for x in members(value)
    )
    compiled = (getattr(layer, "optimizer", None) for layer in layers)
    return list({id(x): x for x in (*held, *inner, *compiled)}.values())


def optimizers_of(model: Model) -> list[Any]:
    """List the optimizers through which a step may update, without those that they wrap."""
    held = [x for x in _held_at_any_depth(model) if isinstance(x, keras.optimizers.Optimizer)]
    inner = {id(x) for outer in held for x in compat.inner_optimizers(outer)[1:]}
    return [optimizer for optimizer in held if id(optimizer) not in inner]


def optimizers_in_use(model: Model) -> list[Any]:
    """List the optimizers, without the RMSprop that `compile` makes unasked beside a GAN's."""
    found = optimizers_of(model)
    has_others = len(found) > 1 or torch_optimizers_of(model)
    is_unasked = has_others and type(model.optimizer) is keras.optimizers.RMSprop
    return [x for x in found if not (is_unasked and x is model.optimizer)]


def torch_optimizers_of(model: Model) -> list[Any]:
    return [
        x
        for x in _held_at_any_depth(model)
        if type(x).__module__.startswith("torch.optim.") and hasattr(x, "param_groups")
    ]


@contextmanager
def updates_replaced(model: Model, update: Callable[..., None]) -> Iterator[None]:
    """Call `update(optimizer, gradients, variables, **options)` in place of each update."""

    @backend.untraced
    def apply(
        optimizer: Any, _: Any, grads: Any, trainable_variables: Any = None, **options: Any
    ) -> None:
        update(optimizer, list(grads), trainable_variables, **options)

    def stateless_apply(
        optimizer: Any,
        _: Any,
        optimizer_variables: Any,
        grads: Any,
        trainable_variables: Any,
        **options: Any,
    ) -> tuple[Any, Any]:
        update(optimizer, list(grads), None, **options)
        return trainable_variables, optimizer_variables

    def step(optimizer: Any, *_: Any, **__: Any) -> None:
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        update(optimizer, [weight.grad for weight in weights], weights)

    with ExitStack() as stack:
        for optimizer in optimizers_of(model):
            stack.enter_context(wrapped(optimizer, "apply", partial(apply, optimizer)))
            stack.enter_context(
                wrapped(optimizer, "stateless_apply", partial(stateless_apply, optimizer))
            )
        for optimizer in torch_optimizers_of(model):
            stack.enter_context(wrapped(optimizer, "step", partial(step, optimizer)))
        yield


def ending_at_the_last_update(model: Model) -> AbstractContextManager[None]:
    """Return a scope that holds back a step's updates, and stops it at the last one."""
    left = len(optimizers_in_use(model)) + len(torch_optimizers_of(model))

    def update(*_: Any, **__: Any) -> None:
        nonlocal left
        if (left := left - 1) <= 0:
            raise Stop

    return updates_replaced(model, update)


def seeds_in(layers: Sequence[Any]) -> list[Variable]:
    return [v for layer in layers for v in compat.own_seeds(layer)] + compat.global_seed_states()


def make_global_seeds(model: Model) -> None:
    """Make Keras's global generator now. The first draw would make it inside a cut call."""
    rewind = devices.save_generators()
    with devices.variable_scope(model):
        compat.global_seed_state()
    rewind()


def own_weights(layer: Any) -> list[Variable]:
    return [variable for group in compat.own_weights(layer) for variable in group]


def state_of(layers: Sequence[Any]) -> list[Variable]:
    """List the weights that calls may change, such as moving statistics, but no int8 kernel."""
    return [v for layer in layers for v in compat.own_weights(layer)[1] if "int8" not in v.dtype]


def count_numbers(variables: Sequence[Variable]) -> int:
    return sum(math.prod(variable.shape) for variable in variables)
