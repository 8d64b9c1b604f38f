"""Make the dedicated classes known to Keras."""

import inspect
from typing import TypeVar

import keras

from ..core.rules import rule_of
from .accumulating import Accumulating

Dedicated = TypeVar("Dedicated", bound=type[Accumulating])

# The dedicated class of each stock class.
CLASSES: dict[type, type[Accumulating]] = {}


def dedicated(cls: Dedicated) -> Dedicated:
    """Register `cls` for loading, and complete its docstring with the shared arguments."""
    rule = rule_of(cls)
    CLASSES[rule] = cls
    keras.saving.register_keras_serializable("fused_optimizers")(cls)
    # A config written by hand has the bare name.
    keras.saving.get_custom_objects().setdefault(cls.__name__, cls)
    if cls.__doc__ and Accumulating.__doc__:
        shared = inspect.cleandoc(Accumulating.__doc__).partition("Args:")[2]
        shared = shared.replace(
            "The optimizer's own arguments", f"The arguments of {rule.__name__}"
        )
        cls.__doc__ = f"{inspect.cleandoc(cls.__doc__)}\n\nArgs:{shared}"
    return cls
