"""Make the logged loss that of the large batch."""

from collections.abc import Callable
from typing import Any

from keras import ops

from .. import compat
from ..backends import backend
from ..protocols import Model, Tensor, Variable


def counted(value: Tensor, weight: Any) -> tuple[Tensor, Any]:
    """A loss and its weight, both zero if the micro-batch does not count: it may be 0 / 0."""
    if weight is None or (isinstance(weight, int | float) and weight > 0):
        return value, weight
    weight = ops.cast(weight, "float32")
    counts = ops.isfinite(weight) & (weight > 0)
    return ops.where(counts, value, ops.zeros_like(value)), ops.where(counts, weight, 0.0)


def prepare_for_sums(model: Model) -> None:
    for tracker in compat.loss_trackers(model):
        _window_totals(tracker)


def _window_totals(tracker: Any) -> Variable:
    """The loss and the rows of the open window."""
    if "window_totals" not in vars(tracker):
        with backend.building():
            totals = tracker.add_variable((2,), "zeros", tracker.dtype, name="window_totals")
        vars(tracker)["window_totals"] = totals
    return vars(tracker)["window_totals"]


def log_sum(
    tracker: Any, update: Callable[..., Any], value: Tensor, rows: Any, opens_window: Tensor
) -> None:
    """Keras logs the mean of the batches' sums, weighed by rows. Here the batch is the window."""
    totals = _window_totals(tracker)
    value, rows = ops.cast(value, totals.dtype), ops.cast(rows, totals.dtype)
    is_new = ops.logical_or(opens_window, ops.equal(tracker.count.value, 0))
    before = ops.where(is_new, 0.0, totals.value)
    totals.assign(before + ops.stack([ops.stop_gradient(value), rows]))
    # Times `rows`, this is by how much the window's loss times its rows has grown.
    update(before[0] + value * ops.divide_no_nan(before[1] + rows, rows), sample_weight=rows)
