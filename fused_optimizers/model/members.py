"""What a model's step works with: its networks, its optimizers and its state."""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import keras

from .. import compat
from ..backends import backend
from ..protocols import Model, Variable
from ..shadowing import wrapped


def is_own(model: Model, method: str) -> bool:
    """Whether the model's class or the model itself replaces Keras's method."""
    stock = getattr(keras.Model, method, None)
    return method in vars(model) or getattr(type(model), method, None) is not stock


def _members(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    return list(value) if isinstance(value, list | tuple) else [value]


def _held(model: Model) -> list[Any]:
    """The model's attributes, and what its own code names: globals, as a perceptual loss has."""
    methods = ("train_step", "test_step", "compute_loss")
    code = [getattr(type(model), name) for name in methods]
    code += keras.tree.flatten(getattr(model, "loss", None))
    found = {id(x): x for value in compat.attributes_of(model) for x in _members(value)}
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


def networks_of(model: Model) -> list[Any]:
    """The model, and every other model that its step is known to reach."""
    roots = [model, *(x for x in _held(model) if isinstance(x, keras.Model))]
    layers = (layer for root in roots for layer in compat.all_layers(root))
    return list({id(x): x for x in layers if isinstance(x, keras.Model)}.values())


def optimizers_of(model: Model) -> list[Any]:
    """Those through which a step may update, without any that they wrap."""
    held = [x for x in _held(model) if isinstance(x, keras.optimizers.Optimizer)]
    inner = {id(x) for outer in held for x in compat.inner_optimizers(outer)[1:]}
    return [optimizer for optimizer in held if id(optimizer) not in inner]


def optimizers_in_use(model: Model) -> list[Any]:
    """Beside a GAN's optimizers, `compile` makes an RMSprop that nobody has asked for."""
    found = optimizers_of(model)
    has_others = len(found) > 1 or torch_optimizers_of(model)
    is_unasked = has_others and type(model.optimizer) is keras.optimizers.RMSprop
    return [x for x in found if not (is_unasked and x is model.optimizer)]


def torch_optimizers_of(model: Model) -> list[Any]:
    return [
        x
        for x in _held(model)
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


def seeds_of(model: Model) -> list[Variable]:
    weights = set(map(id, model.weights))
    return [v for v in model.variables if id(v) not in weights] + compat.global_seed_states()


def state_of(layers: Sequence[Any]) -> list[Variable]:
    """The weights that calls may change, as they do moving statistics. Quantized kernels stay."""
    return [v for layer in layers for v in compat.own_weights(layer)[1] if "int8" not in v.dtype]


def size_of(variables: Sequence[Variable]) -> int:
    return sum(math.prod(variable.shape) for variable in variables)


def listed(layers: Sequence[Any]) -> str:
    """For a message."""
    names = list(
        dict.fromkeys(f"{x.name} ({type(getattr(x, 'module', x)).__name__})" for x in layers)
    )
    return ", ".join(names[:5]) + ", ..." * (len(names) > 5)
