"""How much a micro-batch counts: the number that its loss divides by."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal

import keras
from keras import ops

from .. import compat
from ..core.arguments import is_word, require
from ..protocols import Model
from ..warnings import AccumulationWarning
from .inexactness import WHOLE_BATCH, Inexactness
from .loss_terms import Term, added_losses, rows_of

Count = Callable[[Any, Any, Any, Any], Any] | Literal["sum"]


class CannotCombine(ValueError):
    """The results of a step on micro-batches cannot be combined into the large batch's."""

    reason = "its losses do not add up over micro-batches"


def check_count(count: Any) -> None:
    rule = '`count` must be a function of (x, y, y_pred, sample_weight), or "sum".'
    require(count is None or callable(count) or is_word(count, "sum"), rule, count=count)


def divisor(count: Count | None, term: Term | None, batch: Sequence[Any]) -> Any:
    """Return the number that a loss divides its sum by, or `None` if it divides by nothing.

    That is what the user has declared; or else what Keras does for this term; or else the rows.
    `batch` holds x, y, y_pred and the sample weights.
    """
    if count is not None:
        return count(*batch) if callable(count) else None
    return term.count() if term else rows_of(batch[2] if batch[0] is None else batch[0])


def usable(weight: Any) -> tuple[Any, Any]:
    """Return the weight, or 0 for a bad one; and if it is positive (`None`: surely)."""
    if isinstance(weight, int | float) and weight > 0:
        return weight, None
    weight = ops.cast(weight, "float32")
    counts = ops.isfinite(weight) & (weight > 0)
    return ops.where(counts, weight, 0.0), counts


class Counter:
    """Counts for one compiled model.

    `reductions` are the ways in which its micro-batches are combined, and `call` is how the user's
    call begins, for messages. It `spans` batches unless all that it weighs come from one.
    """

    def __init__(
        self, model: Model, count: Count | None, reductions: set[str], call: str, spans: bool = True
    ) -> None:
        self._model, self._reductions, self.spans = model, reductions, spans
        self.count = count if callable(count) else None
        self._is_declared_sum = count == "sum"
        self.remedy = f"`{call}, count=...)`"
        self.sums = reductions == {"sum"}
        self._proportions: list[float] | None = None
        self._has_looked = self.has_seen_added_losses = False

    def divisor(self, term: Term | None, batch: Sequence[Any]) -> Any:
        return divisor(self.count or ("sum" if self.sums else None), term, batch)

    def weight(self, terms: list[Term], batch: Sequence[Any]) -> Any:
        """Return the divisor that all terms share. Raises if no single weight is right."""
        if not self.count:
            self._check_single_weight(terms, batch[2])
        return self.divisor(terms[-1] if terms else None, batch)

    def warn_of_one_number(self, terms: list[Term], x: Any, y: Any, y_pred: Any) -> None:
        """Warn of a loss that returns one number. It is weighed by rows, which may be wrong."""
        if self.count or self.sums or self._has_looked:
            return
        self._has_looked = True
        doubtful = [f"The loss '{term.name}'" for term in terms if not _is_known_to_average(term)]
        if not terms and (_has_tokens(y) or (_has_tokens(x) and _has_positions(y_pred))):
            doubtful = ["The model's own loss"]
        if doubtful:
            self._warn(
                f"{doubtful[0]} returns one number, so its micro-batches are weighed by their "
                "rows, which is right only for a mean over rows. Give its divisor as "
                f"{self.remedy}, with a function of (x, y, y_pred, sample_weight), or make it "
                f"return one value per position. {WHOLE_BATCH}"
            )

    def _warn(self, message: str) -> None:
        warnings.warn(message, AccumulationWarning, stacklevel=3)

    def _check_single_weight(self, terms: list[Term], y_pred: Any) -> None:
        shown = [term for term in terms if term.values is not None]
        summed = {x.is_summed or (self._is_declared_sum and not x.is_elementwise) for x in shown}
        if self._is_declared_sum and False in summed:
            raise CannotCombine(
                '`count="sum"` declares a loss that divides by nothing, and Keras averages this '
                'one. Give it `reduction="sum"`, or leave `count` out.'
            )
        summed |= {True} if self._is_declared_sum else set()
        sums = {reduction == "sum" for reduction in self._reductions}
        if len(summed) > 1:
            raise self._no_single_weight("one output's loss is a sum and another's is a mean")
        if len(summed | sums) > 1:
            kind, wanted = ("sums", "sum") if summed == {True} else ("averages", "mean")
            raise CannotCombine(
                f"The loss {kind} over the batch, so no weight gives the large batch's gradient "
                f'unless the optimizer has `reduction="{wanted}"`.'
            )
        if sums == {True}:
            return
        names = " and ".join(f"'{term.name}'" for term in terms)
        bases = {term.basis() for term in terms}
        if len(bases) > 1 or not self._stay_in_proportion(terms):
            raise self._no_single_weight(
                f"the losses {names} average over different masks, weights or lengths"
            )
        if bases - {None} and added_losses(self._model):
            raise self._no_single_weight(
                f"the loss {names} averages over unmasked or weighted positions, and a term from "
                "`add_loss` or an activity regularizer does not"
            )
        masks = map(compat.mask_of, keras.tree.flatten(y_pred))
        if not terms and any(mask is not None for mask in masks):
            raise self._no_single_weight(
                "the output is masked, and only the model's own loss knows what it divides by"
            )

    def _stay_in_proportion(self, terms: list[Term]) -> bool:
        """Tell whether all outputs' counts keep one ratio, as they do unless a length varies."""
        if not self.spans:
            return True
        shapes = [term.row_shape() for term in terms]
        sizes = [math.prod(size or 1 for size in shape) for shape in shapes]
        if len({shape.count(None) for shape in shapes}) > 1:
            return False
        proportions = [size / sizes[0] for size in sizes]
        self._proportions = self._proportions or proportions
        return proportions == self._proportions

    def _no_single_weight(self, reason: str) -> ValueError:
        error = CannotCombine(
            f"No single weight per micro-batch gives the large batch's gradient: {reason}. Make "
            "the parts of the loss average over the same positions, or choose a weight yourself "
            f"with {self.remedy}. {WHOLE_BATCH}"
        )
        error.reason = reason
        return error


class UnaskedCounter(Counter):
    """Counts for a model of which the user has declared nothing. It warns, and never raises."""

    def __init__(
        self, model: Model, reductions: set[str], is_sum: bool, inexactness: Inexactness
    ) -> None:
        super().__init__(model, "sum" if is_sum else None, reductions, "weigh_batches(model")
        self._inexactness = inexactness
        self._has_tried = False

    def weight(self, terms: list[Term], batch: Sequence[Any]) -> Any:
        try:
            return super().weight(terms, batch)
        except CannotCombine as error:
            message = str(error)
            if self.sums and not any(term.is_summed for term in terms):
                message = (
                    'The loss averages over the batch, and the optimizer has `reduction="sum"`.'
                )
            self._inexactness.note(
                message if WHOLE_BATCH in message else f"{message} {WHOLE_BATCH}"
            )
        return self.divisor(terms[0] if terms else None, batch)

    def warn_of_one_number(self, terms: list[Term], x: Any, y: Any, y_pred: Any) -> None:
        if self._has_tried:
            return
        self._has_tried = True
        if not terms:
            super().warn_of_one_number(terms, x, y, y_pred)
        for term in terms:
            if (
                term.is_elementwise or not self.sums
            ) and not self._inexactness.tests.loss_goes_by_row(term):
                self._warn(
                    f"The loss '{term.loss.name}' is taken over the batch as a whole, so its "
                    "micro-batches do not add up to the large batch. If it only divides by "
                    f'something else than rows, give that number, or "sum", as {self.remedy}. '
                    + WHOLE_BATCH
                )

    def _warn(self, message: str) -> None:
        self._inexactness.note(message)


def _is_known_to_average(term: Term) -> bool:
    """Tell whether it has a value for each row, or is Keras's mean over an output of one axis."""
    if term.is_elementwise:
        return True
    is_stock = compat.is_of_keras(getattr(term.loss, "fn", term.loss))
    return is_stock and term.values is not None and Inexactness.tests.loss_goes_by_row(term)


def _leaves(structure: Any) -> list[Any]:
    return [leaf for leaf in keras.tree.flatten(structure) if hasattr(leaf, "shape")]


def _has_tokens(structure: Any) -> bool:
    rows = (leaf for leaf in _leaves(structure) if any(n != 1 for n in tuple(leaf.shape)[1:]))
    return any("int" in keras.backend.standardize_dtype(leaf.dtype) for leaf in rows)


def _has_positions(structure: Any) -> bool:
    return any(len(leaf.shape) > 2 for leaf in _leaves(structure))
