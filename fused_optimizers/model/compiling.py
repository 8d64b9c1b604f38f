"""What importing the package adds to Keras, which does not tell an optimizer its model."""

from functools import partial, wraps
from typing import Any

import keras

from .. import compat
from ..optimizers.conversion import find_all
from . import fitting, members
from .hooks import ModelHooks, hooks_of
from .inexactness import Inexactness, RowTests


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
        hooks, stock = hooks_of(self), partial(stock_fit, self)
        if hooks and hooks.fitting:  # a callback has called it
            return stock(*arguments, **keywords)
        return fitting.fit(self, hooks, stock, *arguments, **keywords)

    @wraps(stock_train_on_batch)
    def train_on_batch(self: Any, *arguments: Any, **keywords: Any) -> Any:
        _follow_assignment(self)
        return stock_train_on_batch(self, *arguments, **keywords)

    for method in (compile, fit, train_on_batch):
        compat.replace_in_models(method)
    for wrapper in compat.WRAPPERS:
        wrapper.accumulation_steps = property(_steps_inside, _set_steps_inside)


def _attach(model: Any) -> None:
    hooks = hooks_of(model)
    if hooks or find_all(model.optimizer) or members.is_own(model, "train_step"):
        (hooks or ModelHooks(model)).after_compile()


def _follow_assignment(model: Any) -> None:
    """Treat an assignment to `model.optimizer` as a new `compile`, if either optimizer is ours."""
    hooks, optimizer = hooks_of(model), getattr(model, "optimizer", None)
    is_new = (optimizer if find_all(optimizer) else None) is not (hooks and hooks.optimizer)
    if model.compiled and (is_new or not hooks):  # it may have been compiled before the import
        _attach(model)
        if is_new:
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
