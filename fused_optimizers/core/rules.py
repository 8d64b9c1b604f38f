"""Finds the rule of an accumulating class: the optimizer class that it derives from."""

from functools import cache

import keras

from ..compat import WRAPPERS

# A subclass may override these and still update exactly as its stock class does.
_NOT_IN_THE_UPDATE = {"__init__", "build", "get_config", "from_config", "apply_gradients"}


class Mixin(keras.optimizers.Optimizer):
    """Marks our own base classes, which come before the rule in a class's bases."""


def rule_of(cls: type) -> type:
    """Return the class that supplies the update: `Adam` for `AdamAccumulated`."""
    return next(
        base
        for base in cls.__mro__
        if issubclass(base, keras.optimizers.Optimizer) and not issubclass(base, Mixin)
    )


@cache
def stock_rules() -> dict[str, type]:
    """Return Keras's own optimizers by name, without the base class and the wrappers."""
    return {
        name: cls
        for name, cls in vars(keras.optimizers).items()
        if isinstance(cls, type) and issubclass(cls, keras.optimizers.Optimizer)
        if cls not in (keras.optimizers.Optimizer, *WRAPPERS)
    }


def updates_as_stock(cls: type) -> bool:
    """Tell whether an update runs only Keras's code and ours, so that a kernel may replace it."""
    rule = rule_of(cls)
    foreign = [
        base
        for base in cls.__mro__
        if base not in rule.__mro__ and not base.__module__.startswith("fused_optimizers.")
    ]
    return rule in stock_rules().values() and not any(
        callable(value) and hasattr(rule, name) and name not in _NOT_IN_THE_UPDATE
        for base in foreign
        for name, value in vars(base).items()
    )


def is_elementwise(rule: type) -> bool:
    """Tell whether a stock rule updates each number by itself, with no norm or product."""
    return rule.__name__ not in ("Adafactor", "Lamb", "Muon")
