"""Make the logged loss that of the large batch, when a window of steps makes one batch."""

from typing import Any

from keras import ops

from .. import compat
from ..backends import backend
from ..protocols import Model, Tensor, Variable

WINDOW_TOTALS = "window_totals"


def prepare(model: Model) -> None:
    """On JAX, a step cannot make a variable."""
    for tracker in compat.loss_trackers(model):
        _window_totals(tracker)
    compat.note_new_state(model)


def _window_totals(tracker: Any) -> Variable:
    """The open window's loss, its weight and its rows."""
    if WINDOW_TOTALS not in vars(tracker):
        with backend.building():
            totals = tracker.add_variable((3,), "zeros", tracker.dtype, name=WINDOW_TOTALS)
        vars(tracker)[WINDOW_TOTALS] = totals
    return vars(tracker)[WINDOW_TOTALS]


def counted(value: Tensor, weight: Any) -> tuple[Tensor, Any]:
    """A loss and its weight, both zero if the micro-batch does not count: it may be 0 / 0."""
    if isinstance(weight, int | float) and weight > 0:
        return value, weight
    weight = ops.cast(weight, "float32")
    counts = ops.isfinite(weight) & (weight > 0)
    return ops.where(counts, value, ops.zeros_like(value)), ops.where(counts, weight, 0.0)


def log_in_window(tracker: Any, value: Tensor, weight: Any, rows: Any, opens_window: Any) -> None:
    """Keras logs the mean of the batches' losses, by their rows. Here the batch is the window.

    Without a `weight` the loss is a sum, and without `rows` each batch counts 1.
    """
    totals = _window_totals(tracker)
    before = ops.where(opens_window, 0.0, totals.value)
    value = ops.stop_gradient(ops.cast(value, totals.dtype))
    if weight is None:
        loss, total = before[0] + value, before[1]
    else:
        weight = ops.cast(weight, totals.dtype)
        total = before[1] + weight
        loss = before[0] + (value - before[0]) * ops.divide_no_nan(weight, total)
    rows = ops.ones_like(loss) if rows is None else before[2] + ops.cast(rows, totals.dtype)
    totals.assign(ops.stack([loss, total, rows]))
    tracker.total.assign_add(loss * rows - before[0] * before[2])
    tracker.count.assign_add(rows - before[2])
