"""Name what it is about a compiled loss that micro-batches miss, and the remedy for each cause."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from ...protocols import Model
from ..counting import WHOLE_BATCH
from ..loss_terms import Term
from .runs import Losses, as_array, take_rows


def norm(arrays: Iterable[Any]) -> float:
    """Of all the arrays as one vector, in float64."""
    flat = (np.ravel(array) for array in arrays)
    return float(sum(np.einsum("i,i", x, x, dtype="float64") for x in flat)) ** 0.5


def ratio(difference: float, size: float) -> float:
    return difference / size if size else (np.inf if difference else 0.0)


def relative_error(value: Any, reference: Any) -> float:
    return ratio(norm([np.subtract(value, reference)]), norm([reference]))


@dataclass
class LossComparison:
    model: Model
    whole: Losses
    parts: list[Losses]
    rows: list[slice]
    # The factor by which the optimizer takes each micro-batch's gradient.
    shares: np.ndarray
    optimizer_sums: bool
    tolerance: float

    def of_the_loss(self) -> list[str]:
        return [*self._reductions(), *self._counts(), *self._coupling_losses()]

    def _differs(self, value: Any, reference: Any) -> bool:
        if np.shape(value) != np.shape(reference):
            return True
        return not relative_error(value, reference) <= self.tolerance

    def _by_term(self) -> Iterator[tuple[Term, list[Term]]]:
        for index, term in enumerate(self.whole.terms):
            yield term, [part.terms[index] for part in self.parts]

    def _sums(self, term: Term) -> bool:
        """Whether the loss sums over rows: by its reduction, or by itself."""
        if term.values is None or len(term.values.shape):
            return term.is_summed
        return not self._differs(sum(self._values_by_part(term)), as_array(term.values))

    def _values_by_part(self, term: Term) -> list[np.ndarray]:
        """The unreduced loss of each micro-batch, from the large batch's own predictions."""
        pair = keras.tree.map_structure(
            lambda tensor: keras.ops.cast(tensor, term.loss.dtype), (term.y_true, term.y_pred)
        )
        return [as_array(term.loss.call(*take_rows(pair, r, self.whole.rows))) for r in self.rows]

    def _averages_itself(self, term: Term) -> bool:
        """Whether a scalar is a mean of its parts, by shares that are neither rows nor learned."""
        if term.values is None or term.is_elementwise or len(self.rows) < 2:
            return False
        random, total = np.random.default_rng(0), self.whole.rows
        parts, wholes = [], []
        for _ in range(len(self.rows) + 3):  # more predictions than there are shares to find
            y_pred = keras.tree.map_structure(
                lambda t: t * keras.ops.cast(random.uniform(0.3, 1, tuple(t.shape)), t.dtype),
                term.y_pred,
            )
            pair = keras.tree.map_structure(
                lambda tensor: keras.ops.cast(tensor, term.loss.dtype), (term.y_true, y_pred)
            )
            values = [
                term.loss.call(*take_rows(pair, r, total)) for r in (*self.rows, slice(total))
            ]
            *some, whole = np.nan_to_num([as_array(value) for value in values])
            parts.append(some)
            wholes.append(whole)
        shares = np.linalg.lstsq(parts, wholes)[0]
        fits = relative_error(np.dot(parts, shares), wholes) < self.tolerance / 50
        by_rows = np.dot(parts, [part.rows / total for part in self.parts])
        return fits and abs(shares.sum() - 1) < 0.01 and self._differs(by_rows, wholes)

    def _reductions(self) -> Iterator[str]:
        for term in self.whole.terms:
            if self._sums(term) and not self.optimizer_sums:
                yield (
                    f"The loss '{term.name}' is summed over the batch, but the optimizer averages "
                    'micro-batches. Give the optimizer `reduction="sum"`, or average the loss.'
                )
            elif self.optimizer_sums and not self._sums(term):
                yield (
                    f"The loss '{term.name}' is a mean, but the optimizer sums micro-batches. "
                    'Give the optimizer `reduction="mean"`.'
                )

    def _counts(self) -> Iterator[str]:
        if self.optimizer_sums:
            return
        counts = {
            term.name: [float(as_array(part.count())) for part in parts]
            for term, parts in self._by_term()
            if not self._sums(term) and not self._averages_itself(term)
        }
        rows = [float(part.rows) for part in self.parts]
        if not self.whole.terms:
            counts = {self.model.name: rows}
        needed = {name: np.divide(sizes, sum(sizes) or 1) for name, sizes in counts.items()}
        if any(self._differs(a, b) for a in needed.values() for b in needed.values()):
            yield (
                f"The losses {', '.join(map(repr, needed))} have uneven counts of tokens that "
                "disagree, so no single weight per micro-batch suits them all. Give the outputs "
                f'the same mask, or sum the losses and use `reduction="sum"`. {WHOLE_BATCH}'
            )
            return
        for name, shares in list(needed.items())[:1]:
            if self._differs(self.shares, shares):
                by_rows = not self._differs(shares, np.divide(rows, sum(rows)))
                yield (
                    f"The micro-batches hold uneven counts of {'rows' if by_rows else 'tokens'} "
                    f"({min(counts[name]):g} to {max(counts[name]):g}), and are not weighted by "
                    "them. Call `weigh_batches(model)`, or correct its `count`."
                )

    def _coupling_losses(self) -> Iterator[str]:
        for term in self.whole.terms:
            if term.values is None or (self._sums(term) and not len(term.values.shape)):
                continue
            values = self._values_by_part(term)
            if len(term.values.shape):
                same_rows = all(v.shape[1:] == tuple(term.values.shape)[1:] for v in values)
                joined = np.concatenate(values) if same_rows else None
            else:
                joined = np.average(values, weights=[part.rows for part in self.parts])
            if self._averages_itself(term):
                yield (
                    f"The loss '{term.name}' does its own averaging, over uneven counts such as "
                    "unmasked tokens. Give its divisor as `weigh_batches(model, count=...)`, or "
                    f"make it return one value per position. {WHOLE_BATCH}"
                )
            elif joined is None or self._differs(joined, as_array(term.values)):
                yield (
                    f"The loss '{term.name}' couples rows, as contrastive and batch-wide losses "
                    "do: a micro-batch sees only its own. Use a loss that is a mean over rows, or "
                    f"keep the rows that belong together in one micro-batch. {WHOLE_BATCH}"
                )

    def of_added_losses(self, noise: float, is_weighed: bool) -> Iterator[str]:
        accumulated = np.dot(self.shares, [part.added for part in self.parts])
        allowed = max(self.tolerance, 3 * noise)
        if relative_error(accumulated, self.whole.added) > allowed:
            yield (
                "The auxiliary losses (`add_loss`, activity regularizers) come to "
                f"{accumulated:.4g} over the micro-batches and {self.whole.added:.4g} on the "
                "large batch. Make each a mean over the same rows or tokens as the main loss. "
                + WHOLE_BATCH
            )
        regularized = any(w.regularizer for w in self.model.trainable_weights)
        if self.optimizer_sums and regularized and not is_weighed:
            yield (
                'With `reduction="sum"`, the auxiliary losses of weight regularizers count once '
                "per micro-batch. Call `weigh_batches(model)`, or use `weight_decay`."
            )
