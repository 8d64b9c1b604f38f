"""Under `mixed_float16`, make an overflow cost its whole window, as it does the large batch."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from .. import compat
from ..backends import Runner, backend
from ..core.window import Window
from ..optimizers.conversion import find_all
from ..protocols import Model

# Each `LossScaleOptimizer`, with the windows behind it.
Scaled = list[tuple[Any, list[Window]]]


def scaled_windows(model: Model) -> Scaled:
    """List the windows from which a `LossScaleOptimizer` hides overflowing micro-batches."""
    found = [
        (optimizer, [o._window for o in find_all(optimizer) if o._window.has_buffer])
        for optimizer in compat.inner_optimizers(getattr(model, "optimizer", None))
        if isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    ]
    return [(optimizer, windows) for optimizer, windows in found if windows]


def run(model: Model, scaled: Scaled, step: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """Run a `train_step`. The one trace that an overflow leaves is a lower loss scale."""
    before = _scales(model, scaled, arguments[0])
    return _skip(model, scaled, before, step(*arguments))


@backend.untraced
def _scales(model: Model, scaled: Scaled, state: Any) -> list[Any]:
    with Runner.readable(model, state):
        return [optimizer.scale_loss(ops.ones((), "float32")) for optimizer, _ in scaled]


@backend.untraced
def _skip(model: Model, scaled: Scaled, before: list[Any], result: Any) -> Any:
    state = result[1] if keras.backend.backend() == "jax" else None
    after = _scales(model, scaled, state)
    with Runner.readable(model, state):
        for (_, windows), old, new in zip(scaled, before, after, strict=True):
            for window in windows:
                window.skip_if(new < old)
        return result if state is None else (result[0], Runner.state_of(model))
