"""Find why a step's micro-batches may not add up to the large batch, and say so once."""

import math
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops

from .. import compat
from ..backends import Runner, backend
from ..backends.base.step import WithoutAssignments
from ..optimizers.conversion import find_all
from ..protocols import Model
from ..shadowing import wrapped
from ..warnings import AccumulationWarning
from .loss_terms import Term

WHOLE_BATCH = (
    "Or give `fit` the whole large batch, with `split_batches(model, size)` and no other option."
)
OWN_STEP = (
    "The model has its own `train_step`, so its micro-batches count equally, and may not add up "
    "to the large batch. If its loss is a mean over independent rows or tokens, say so with "
    f"`weigh_batches(model)`. {WHOLE_BATCH}"
)
OWN_OPTIMIZERS = (
    "The model has its own `train_step` and optimizers, so its micro-batches count equally, and "
    "may not add up to the large batch. If its losses are means over independent rows, say so "
    f"with `optimizer.apply(grads, variables, weight=rows)`. {WHOLE_BATCH}"
)
LOST_COUNT = (
    "This optimizer was saved from a model that weighed its micro-batches by a `count`, which no "
    f"file keeps. Call `weigh_batches(model, count=...)` again. {WHOLE_BATCH}"
)
# The rows of the made-up batch on which a loss is tried, and the most numbers in its predictions.
_ROWS, _MOST_NUMBERS = 5, 1 << 22


class Doubts:
    """Keeps the first cause that one compiled model has shown."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self.message: str | None = None
        self._is_said = self._has_watched = False

    @backend.untraced
    def note(self, message: str) -> None:
        self.message = self.message or message
        self.say()

    def say(self) -> None:
        """Give the warning once k is above 1. A window of one micro-batch is the large batch."""
        if not self.message or self._is_said:
            return
        if any(ours._state.chosen_steps > 1 for ours in find_all(self._model.optimizer)):
            self._is_said = True
            warnings.warn(self.message, AccumulationWarning, stacklevel=2)

    def watching_layers(self) -> ExitStack:
        """Return a scope that sees, in a step's first call, which layers keep statistics."""
        stack = ExitStack()
        if not (self._has_watched and Runner.is_eager()):
            self._has_watched = True
            for layer in compat.all_layers(self._model):
                if isinstance(layer, keras.layers.BatchNormalization):
                    stack.enter_context(compat.wrap_moments(layer, partial(self._moments, layer)))
                elif isinstance(layer, keras.layers.SpectralNormalization):
                    iterate = partial(self._power_iteration, layer)
                    stack.enter_context(wrapped(layer, "normalized_weights", iterate))
        return stack

    def _power_iteration(self, layer: Any, stock: Any) -> Any:
        self.note(
            f"'{layer.name}' (SpectralNormalization) changes its kernel at each micro-batch, and "
            f"the large batch does so once. Use `accumulation_steps=1`. {WHOLE_BATCH}"
        )
        return stock()

    def _moments(self, layer: Any, stock: Any, *arguments: Any, **keywords: Any) -> Any:
        self.note(
            f"'{layer.name}' (BatchNormalization) takes each micro-batch's own statistics, and "
            f"not the large batch's. Use GroupNormalization, or freeze it. {WHOLE_BATCH}"
        )
        return stock(*arguments, **keywords)


def goes_by_row(term: Term) -> bool:
    """Tell whether a loss gives each row a value of its own, or their mean, as far as a try shows.

    The try runs in a thread of its own, where no trace, tape or hook of the step is active.
    """
    if term.values is None:
        return False
    is_stock = all(map(compat.is_of_keras, (term.loss, getattr(term.loss, "fn", term.loss))))
    if is_stock and term.is_elementwise and compat.axis_of(term.loss) == -1:
        return True
    with ThreadPoolExecutor(1) as pool:
        agrees = pool.submit(_parts_agree, term).result()
    return term.is_elementwise if agrees is None else agrees


def _parts_agree(term: Term) -> bool | None:
    """Compare a made-up batch with its two parts. The result is `None` if that cannot be done."""
    if not all(hasattr(x, "shape") for x in (term.y_true, term.y_pred)):
        return None
    true, predicted = ((_ROWS, *(n or 6 for n in x.shape[1:])) for x in (term.y_true, term.y_pred))
    if math.prod(predicted) > _MOST_NUMBERS:
        return None
    random = np.random.default_rng(0)
    y_pred = random.uniform(0.1, 0.9, predicted)
    # Later rows have more padding, in each of the values that people mark it with.
    is_padding = np.linspace(0, 0.9, _ROWS) > random.uniform(size=true).T
    is_padding[..., -1].flat[0] = True
    results = []
    for padding in (0, -1, -100, np.nan):
        pair = np.where(is_padding.T, padding, 1), y_pred
        try:
            whole, again, first, rest = (
                _values(term.loss, *(x[rows] for x in pair))
                for rows in (slice(None), slice(None), slice(2), slice(2, None))
            )
        except Exception:  # a user's loss may refuse made-up numbers in any way
            continue
        if np.isfinite(whole).all() and np.array_equal(whole, again):
            if not whole.ndim:
                joined = (2 * first + (_ROWS - 2) * rest) / _ROWS
            else:
                joined = np.concatenate([first.ravel(), rest.ravel()])
            near = partial(np.allclose, rtol=1e-3, atol=1e-5 * np.abs(whole).max())
            results.append(joined.size == whole.size and near(joined.ravel(), whole.ravel()))
    return all(results) if results else None


def _values(loss: Any, *pair: np.ndarray) -> np.ndarray:
    with WithoutAssignments():
        values = loss.call(*(ops.convert_to_tensor(x, loss.dtype) for x in pair))
    return np.asarray(ops.convert_to_numpy(values)).astype("float64")
