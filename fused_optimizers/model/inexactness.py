"""Find why a step's micro-batches may not add up to the large batch, and say so once."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, ClassVar, Protocol

import keras

from .. import compat
from ..backends import Runner, backend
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


class RowTests(Protocol):
    """Finds out where rows meet. The check of `split_batches` does that."""

    def loss_goes_by_row(self, term: Term) -> bool:
        """Tell whether a loss gives each row a value of its own, or their mean."""

    def watching(self, model: Model, sums: bool, note: Callable[[str], None]) -> ExitStack:
        """Return a scope that checks the model's call and its metrics, as a step meets them."""


class Inexactness:
    """Keeps the first cause that one compiled model has shown."""

    # Importing the package sets this, since the check imports this folder.
    tests: ClassVar[RowTests]

    def __init__(self, model: Model) -> None:
        self._model = model
        self.message: str | None = None
        self._is_said = self._has_watched = self._has_tried = False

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
        """Return a scope that sees, in a step's first call, where rows meet or state advances."""
        stack, ours = ExitStack(), find_all(self._model.optimizer)
        if not self._has_tried and any(x._state.chosen_steps > 1 for x in ours):
            self._has_tried, sums = True, any(x.reduction == "sum" for x in ours)
            stack.enter_context(self.tests.watching(self._model, sums, self.note))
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
