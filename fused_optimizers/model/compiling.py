"""What importing the package adds to Keras, which does not tell an optimizer its model."""

import weakref
from functools import partial, wraps
from typing import Any

import keras

from .. import compat
from ..optimizers.conversion import find_all
from ..saving import lora
from ..saving.model_loading import guard_loading, keep_lora_factors
from . import fitting, members
from .hooks import StepHooks, hooks_of
from .inexactness import Inexactness, RowTests

# The model's attribute that refers, weakly, to the optimizer for which it was hooked.
_HOOKED_FOR = "_hooked_for_optimizer"


def install(tests: RowTests) -> None:
    """Wrap three methods of Keras's models, and let its wrappers pass `accumulation_steps` on."""
    model, Inexactness.tests = keras.Model, tests
    stock_compile, stock_fit, stock_train_on_batch = model.compile, model.fit, model.train_on_batch

    @wraps(stock_compile)
    def compile(self: Any, *arguments: Any, **keywords: Any) -> Any:
        result = stock_compile(self, *arguments, **keywords)
        _attach(self)
        return result

    @wraps(stock_fit)
    def fit(self: Any, *arguments: Any, **keywords: Any) -> Any:
        _follow_assignment(self)
        # A GAN gets its optimizers after Keras's `compile` has returned, so it has no hooks.
        warns_of_step = not hooks_of(self) and members.is_own(self, "train_step")
        return fitting.fit(self, partial(stock_fit, self), warns_of_step, *arguments, **keywords)

    @wraps(stock_train_on_batch)
    def train_on_batch(self: Any, *arguments: Any, **keywords: Any) -> Any:
        _follow_assignment(self)
        return stock_train_on_batch(self, *arguments, **keywords)

    for method in (compile, fit, train_on_batch):
        compat.replace_in_models(method)
    for wrapper in compat.WRAPPERS:
        wrapper.accumulation_steps = property(_steps_inside, _set_steps_inside)


def _attach(model: Any) -> None:
    is_ours = bool(find_all(model.optimizer))
    if is_ours:
        guard_loading(model)
        vars(model)[_HOOKED_FOR] = weakref.ref(model.optimizer)
    else:
        vars(model).pop(_HOOKED_FOR, None)
    if is_ours or members.is_own(model, "train_step"):
        keep_lora_factors(model, fitting.optimizers_of)
    if is_ours:  # the weights may have been loaded before
        lora.restart_zeros(lora.adapters_of(model), find_all(model.optimizer))
    if hooks := hooks_of(model):
        hooks.after_compile()
    elif is_ours and not compat.uses_nnx():
        StepHooks(model).split_by(None)


def _follow_assignment(model: Any) -> None:
    """Treat an assignment to `model.optimizer` as a new `compile`, if either optimizer is ours."""
    optimizer, hooked = getattr(model, "optimizer", None), vars(model).get(_HOOKED_FOR)
    is_new = hooked() is not optimizer if hooked else find_all(optimizer)
    if is_new and model.compiled:
        _attach(model)
        model.train_function = None  # its trace holds the other optimizer


def _steps_inside(wrapper: Any) -> Any:
    if find_all(wrapper):
        steps = {optimizer.accumulation_steps for optimizer in find_all(wrapper)}
        if len(steps) == 1:
            return steps.pop()
    elif "accumulation_steps" in vars(wrapper):
        return vars(wrapper)["accumulation_steps"]
    raise AttributeError(f"This {type(wrapper).__name__} has no single `accumulation_steps`.")


def _set_steps_inside(wrapper: Any, steps: Any) -> None:
    for optimizer in find_all(wrapper):
        optimizer.accumulation_steps = steps
    if not find_all(wrapper):  # an attribute like any other, as it is without this package
        vars(wrapper)["accumulation_steps"] = steps
