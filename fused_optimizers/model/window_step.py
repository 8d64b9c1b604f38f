"""A training step as one micro-batch of the optimizer's window.

A weighed step and a split batch both go through this: it gives the optimizer the step's weight,
counts the regularizers of a summed loss once, and makes the logged loss that of the whole window.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from keras import ops

from .. import compat
from ..backends import backend
from ..core.window import Window
from ..protocols import Model, Tensor, Variable

WINDOW_TOTALS = "window_totals"


def prepare_logs(model: Model) -> None:
    """Make the variables for the window's logs now, since a step on JAX cannot."""
    for tracker in compat.loss_trackers(model):
        _window_totals(tracker)
    compat.note_new_state(model)


def has_logs(model: Model) -> bool:
    """Tell whether `prepare_logs` has run since the latest `compile`."""
    return WINDOW_TOTALS in vars(compat.loss_trackers(model)[0])


def _window_totals(tracker: Any) -> Variable:
    """Return the open window's loss, its weight and its rows."""
    if WINDOW_TOTALS not in vars(tracker):
        with backend.building():
            totals = tracker.add_variable((3,), "zeros", tracker.dtype, name=WINDOW_TOTALS)
        vars(tracker)[WINDOW_TOTALS] = totals
    return vars(tracker)[WINDOW_TOTALS]


class WindowStep:
    """Made before the step, since it reads how the window stands. There may be several windows."""

    def __init__(self, windows: Sequence[Window]) -> None:
        self.windows = windows
        self._opens_window, self._is_first_to_count = windows[0].emptiness()

    def share_of_regularizers(self) -> Tensor:
        """Return 1 in the window's first step that counts, and 0 in the others."""
        return ops.cast(self._is_first_to_count, "float32")

    @contextmanager
    def weighed_by(self, weight: Callable[[], Any], is_positive: bool = False) -> Iterator[None]:
        """Give the optimizer this weight for a call inside the block. See `Window.weighed_by`."""
        with ExitStack() as stack:
            for window in self.windows:
                stack.enter_context(window.weighed_by(weight, is_positive))
            yield

    def log(self, tracker: Any, value: Tensor, weight: Any, rows: Any) -> None:
        """Keras logs the mean of the batches' losses, by their rows. Here the batch is the window.

        Without a `weight` the loss is a sum, and without `rows` each batch counts 1.
        """
        totals = _window_totals(tracker)
        before = ops.where(self._opens_window, 0.0, totals.value)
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
