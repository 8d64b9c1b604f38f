"""Switch dropout and other noise off, so that two runs can be compared."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from .. import compat
from ..protocols import Model
from ..shadowing import shadowed


def layers_of(model: Model) -> list[Any]:
    """Return the layers that draw random numbers and can be told not to."""
    return [
        layer
        for layer in compat.all_layers(model)
        if compat.draws_noise(layer)
        and compat.takes_training(layer)
        and (not _strengths(layer) or any(getattr(layer, name) for name in _strengths(layer)))
        and not layer.non_trainable_weights  # it holds statistics that depend on `training` too
    ]


def is_dropout(layer: Any) -> bool:
    """Tell whether it is one of Keras's layers that do nothing to a row but add noise."""
    return compat.is_of_keras(layer) and bool(_strengths(layer))


def _strengths(layer: Any) -> list[str]:
    """Return the attributes that say how much noise the layer makes."""
    names = ("rate", "dropout", "recurrent_dropout", "stddev")
    return [name for name in names if isinstance(getattr(layer, name, None), int | float)]


@contextmanager
def in_inference(layers: list[Any]) -> Iterator[None]:
    def call(stock: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        return stock(*arguments, **keywords | {"training": False})

    with ExitStack() as stack:
        for layer in layers:
            # Recurrent layers draw their cells' masks without calling the cells.
            rates: dict[str, Any] = {
                n: 0.0 for n in ("dropout", "recurrent_dropout") if n in _strengths(layer)
            }
            stack.enter_context(shadowed(layer, **rates or {"call": partial(call, layer.call)}))
        yield
