"""A metric's update, a few positions at a time.

A metric adds up over positions if each of its variables gains a sum over them, or a sum of the
rows' means. Each part of the positions then gives a gain, and the step adds the gains once.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from ... import compat
from ...backends.base.tensors import Tensors, dtype_of, is_float, widened
from ...protocols import Tensor
from ..check import table
from ..check.trial import CannotRun, apart, differ, on_host
from .head import MOST_NUMBERS, CannotServe

_REMEDY = (
    "Give `compile` a function that returns a value for each position, or a metric whose "
    "`update_state` adds such values to its variables. Or compute it from `predict`."
)


class Marks(NamedTuple):
    """Holds what may say that a position does not count, and `None` for what is not there."""

    weights: Tensor | None = None
    mask: Tensor | None = None
    # Where the target is not the loss's `ignore_class`.
    targets: Tensor | None = None


def _gains(metric: Any, *updates: Sequence[Any]) -> list[Tensor]:
    """Return what these updates add to each variable. The variables stay as they are."""
    with keras.StatelessScope():
        metric.reset_state()
        before = [v.value for v in metric.variables]
        for targets, outputs, weights in updates:
            type(metric).update_state(
                metric, targets, outputs, sample_weight=compat.own_copy(weights)
            )
        pairs = zip(metric.variables, before, strict=True)
        return [widened(v.value) - widened(first) for v, first in pairs]


class MetricByPosition:
    """Raises `CannotServe` if the metric does not add up over positions.

    `batch` holds the first batch's targets and the metric's sample weights, and `outputs` is a
    sample. `ignored` is the loss's `ignore_class`.
    """

    def __init__(self, metric: Any, batch: tuple[Any, Any], outputs: Tensor, ignored: Any) -> None:
        self.metric, self._is_weighted = metric, batch[1] is not None
        self.is_known = _is_known(metric, outputs)
        # For each variable, whether it gains the rows' means; and the marks that the metric obeys.
        if self.is_known:
            heeds_mask = self._is_weighted or compat.MASKS_UNWEIGHTED_METRICS
            self._are_means = [True, True]
            self.obeys = {*["weights"] * self._is_weighted, *["mask"] * heeds_mask}
        else:
            self._are_means, self.obeys = _MetricTrial(metric, *batch, outputs, ignored).run()

    def needs(self, marks: Marks) -> Tensor | bool:
        """Tell which positions may change the metric."""
        needed: Any = True
        for name, mark in marks._asdict().items():
            if name in self.obeys and mark is not None:
                needed = ops.logical_and(needed, mark)
        return needed

    def gains(self, targets: Tensor, outputs: Tensor, weights: Tensor | None, length: Any) -> Any:
        """Return the gains for some positions of rows that have this length."""
        gains = _gains(self.metric, (targets, outputs, weights if self._is_weighted else None))
        share = ops.cast(ops.shape(outputs)[1], "float32") / ops.cast(length, "float32")
        pairs = zip(gains, self._are_means, strict=True)
        return [x * ops.cast(share, x.dtype) if is_mean else x for x, is_mean in pairs]

    def add(self, gains: Sequence[Tensor]) -> None:
        for variable, gain in zip(self.metric.variables, gains, strict=True):
            gain = ops.stop_gradient(gain if is_float(variable) else ops.round(gain))
            variable.assign_add(ops.cast(gain, variable.dtype))


def _is_known(metric: Any, outputs: Tensor) -> bool:
    """Tell whether it is Keras's mean of one of Keras's functions of a position's classes."""
    is_plain = compat.averages_a_function(metric) and compat.ignored_class(metric) is None
    return is_plain and bool(table.goes_by_row(metric, outputs, and_by_position=True))


class _MetricTrial:
    """Updates a metric with two made-up rows, and with their positions in shuffled parts.

    The first row is all right, and the second is half right and ends in padding. So a value of a
    whole row, or a mean over a row's text, comes out differently in parts.
    """

    def __init__(
        self, metric: Any, targets: Tensor, weights: Tensor | None, outputs: Tensor, ignored: Any
    ) -> None:
        self._metric, self._ignored, classes = metric, ignored, outputs.shape[-1]
        self._dtypes = dtype_of(targets), dtype_of(outputs), "float32", "bool"
        self._length = length = min(max(MOST_NUMBERS // (4 * classes), 8), 512) * 2
        self._random = random = np.random.default_rng(0)
        self._is_text = np.arange(length) < np.array([[length], [length // 2]])
        labels = random.integers(0, max(classes, 2), (2, length, 1))
        is_wrong = np.array([0, 1])[:, None, None] * (np.arange(length)[:, None] % 2)
        guesses = (labels + is_wrong) % max(classes, 2)
        names = np.arange(classes) + (classes == 1)  # a lone output is the chance of class 1
        self._outputs = random.uniform(0.1, 0.2, (2, length, classes)).astype("f") / classes
        self._outputs += (guesses == names) * np.float32(0.8)
        shape = tuple(targets.shape)[2:]
        is_one_hot = shape == (classes,)
        self._targets = labels == names if is_one_hot else labels.reshape(2, -1, *[1] * len(shape))
        self._targets = np.broadcast_to(self._targets, (2, length, *shape)).astype("float32")
        # The usual ids of padding, and those in which the batch's rows end.
        ends = on_host(targets[:, -1]).ravel()[:4]
        self._blanks = (
            [0] if is_one_hot else [0, *{min(x, classes - 1) for x in (1, 2, classes)}, *ends]
        )
        self._weights = None
        if weights is not None:
            self._weights = random.uniform(0.5, 1.5, (2, length, 1)[: len(weights.shape)])
            self._weights = self._weights[:, :1] if weights.shape[1:2] == (1,) else self._weights

    def run(self) -> tuple[list[bool], set[str]]:
        """Return which variables gain the rows' means, and the marks that the metric obeys."""
        name = f"the metric '{self._metric.name}'"
        try:
            means, obeyed = apart([self._metric], lambda: (self._means(), set(self._obeyed())))
        except CannotRun as error:
            reason = f"{name} does not run on a few made-up positions"
            raise CannotServe(reason, _REMEDY) from error.__cause__
        if means is None:
            raise CannotServe(f"{name} does not add up over positions", _REMEDY)
        return means, obeyed

    def _means(self) -> list[bool] | None:
        """Tell which variables gain the rows' means. `None`: the metric does not add up."""
        padded = self._padded(self._blanks), self._outputs, self._weights, None
        whole, twice = self._gains(padded), self._gains(padded, padded)
        if any(differ(2 * x, y, 1e-3) for x, y in zip(whole, twice, strict=True)):
            return None
        kinds = self._kinds(padded)
        for other in self._variants():
            with suppress(Exception):  # the metric may refuse these, as it then does unsplit
                if np.isfinite(np.concatenate([x.ravel() for x in self._gains(other)])).all():
                    kinds = [a & b for a, b in zip(kinds, self._kinds(other), strict=True)]
        # A variable that has gained nothing is taken to be like the others, if those are alike.
        shown = {kind for each in kinds if len(each) == 1 for kind in each}
        kinds = [each & shown for each in kinds]
        if not kinds or any(len(each) != 1 for each in kinds):
            return None
        return [each.pop() for each in kinds]

    def _padded(self, blanks: Sequence[Any]) -> np.ndarray:
        targets = self._targets.copy()
        tail = np.resize(blanks, self._length // 2)
        targets[~self._is_text] = tail.reshape(-1, *[1] * (targets.ndim - 2))
        return targets

    def _variants(self) -> Iterator[tuple[Any, ...]]:
        """Mark the padding in the other ways: by a negative target, its weights, or a mask."""
        for blank in {-1, -100, self._ignored} - {None}:
            yield self._padded([blank]), self._outputs, self._weights, None
        if self._weights is not None and self._weights.shape[:2] == self._is_text.shape:
            weights = self._weights * self._is_text.reshape(self._weights.shape)
            yield self._targets, self._outputs, weights, None
        yield self._targets, self._outputs, self._weights, self._is_text

    def _obeyed(self) -> Iterator[str]:
        """Name each mark under which no position changes the metric."""
        targets, outputs, weights = self._targets, self._outputs, self._weights
        cases: dict[str, Any] = {"mask": (targets, outputs, weights, np.zeros_like(self._is_text))}
        if weights is not None:
            cases["weights"] = targets, outputs, 0 * weights, None
        if self._ignored is not None:
            cases["targets"] = np.full_like(targets, self._ignored), outputs, weights, None
        for name, case in cases.items():
            with suppress(Exception):
                if not any(x.any() for x in self._gains(case)):
                    yield name

    def _kinds(self, case: tuple[Any, ...]) -> list[set[bool]]:
        """For each variable, tell whether the parts add up as means (`True`), and as sums."""
        targets, outputs, weights, mask = case
        length, whole = self._length, self._gains(case)
        if weights is not None:  # a row's weight is that of each of its positions
            weights = np.broadcast_to(weights.reshape(2, -1), (2, length))
        order = np.split(self._random.permutation(2 * length), [1, length])
        places = [order[0][None], order[1][None], order[2].reshape(2, -1)]
        flat = [
            x if x is None else x.reshape(2 * length, *x.shape[2:])
            for x in (targets, outputs, weights, mask)
        ]
        parts = [self._gains([x if x is None else x[each] for x in flat]) for each in places]
        factors = {False: [1.0] * 3, True: [each.shape[1] / length for each in places]}

        def adds_up(i: int, is_mean: bool) -> bool:
            total = sum(part[i] * x for part, x in zip(parts, factors[is_mean], strict=True))
            return not differ(np.asarray(total, whole[i].dtype), whole[i], 1e-3)

        return [{kind for kind in factors if adds_up(i, kind)} for i in range(len(whole))]

    def _gains(self, *cases: Sequence[Any]) -> list[np.ndarray]:
        updates = []
        for case in cases:
            pairs = zip(case, self._dtypes, strict=True)
            *update, mask = (x if x is None else ops.cast(np.array(x, "f"), d) for x, d in pairs)
            if mask is not None:
                compat.set_mask(update[1], mask)
            updates.append(update)
        return list(map(on_host, _gains(self._metric, *updates)))


def by_key(gains: Sequence[Sequence[Tensor]]) -> Tensors:
    """Name the gains of all metrics, in an order that sorting keeps."""
    return {f"gain {i:04}": x for i, x in enumerate(x for each in gains for x in each)}


def add_all(metrics: Sequence[MetricByPosition], gains: Tensors) -> None:
    """Add gains that `by_key` has named."""
    values = iter([gains[key] for key in sorted(gains)])
    for each in metrics:
        each.add([next(values) for _ in each.metric.variables])
