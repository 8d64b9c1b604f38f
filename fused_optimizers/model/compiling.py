"""What importing the package adds to Keras. An optimizer is not told its model, so `compile` is."""

from functools import wraps
from typing import Any

from .. import compat
from ..optimizers.conversion import find_all
from ..saving.model_loading import guard_loading
from . import fitting, members
from .hooks import StepHooks, hooks_of


def install() -> None:
    """Wrap `keras.Model.compile`, and let Keras's wrappers pass `accumulation_steps` on."""
    stock = compat.Trainer.compile

    @wraps(stock)
    def compile(self: Any, *arguments: Any, **keywords: Any) -> Any:
        result = stock(self, *arguments, **keywords)
        _attach(self)
        return result

    compat.Trainer.compile = compile
    for wrapper in compat.WRAPPERS:
        wrapper.accumulation_steps = property(_steps_inside, _set_steps_inside)


def _attach(model: Any) -> None:
    is_ours = bool(find_all(model.optimizer))
    if is_ours:
        guard_loading(model)
    if hooks := hooks_of(model):
        hooks.after_compile()
    elif is_ours and not compat.uses_nnx():
        StepHooks(model).split_by(None)
    # A GAN gets its optimizers after Keras's `compile` has returned, so `fit` must look for them.
    elif is_ours or members.is_own(model, "train_step"):
        fitting.attach(model)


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
