"""Sum a batch's gradients in the optimizer's buffers, which saves a copy of the model."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any, cast

from keras import ops

from ... import compat
from ...backends import Runner, autodiff, backend
from ...backends.base.tensors import Tensors
from ...core.buffer import BufferWindow
from ...optimizers.accumulating import Accumulating
from ...protocols import Variable


def is_possible(optimizer: Any, loss_sums: bool) -> bool:
    if not (
        isinstance(optimizer, Accumulating)
        # Others' code must get the gradients themselves.
        and type(optimizer).apply is Accumulating.apply
        and type(optimizer).stateless_apply is Accumulating.stateless_apply
        and (optimizer.reduction == "mean" or loss_sums)
        and optimizer._window.has_buffer
        and not optimizer.skip_nonfinite
    ):
        return False
    # A failure half-way must cost nothing: it is undone, or the window was empty.
    pending = backend.known(backend.read(optimizer._window.pending))
    is_empty = optimizer._state.chosen_steps == 1 if pending is None else bool(pending == 0)
    return backend.is_atomic() or is_empty


class InPlaceSum(ExitStack):
    """Adds a batch's gradients to the buffers, before the window has counted them.

    The next `apply` counts them, when it gets `IN_BUFFER` in the place of each. Gradients and sums
    are keyed by their place in `variables()`, which is known once the step has run or been traced.
    """

    def __init__(
        self, optimizer: Accumulating, variables: Callable[[], Sequence[Variable]]
    ) -> None:
        super().__init__()
        self._optimizer, self._variables = optimizer, variables
        self._window = cast(BufferWindow, optimizer._window)  # see `is_possible`
        self._positions: list[int] | None = None
        # The places whose buffers hold a part of this batch.
        self.places: set[int] = set()
        # Those that have had a dense gradient from inside the step.
        self._dense: set[int] = set()
        # Whether a compiler's loop carries the sums, which it keeps in one place by itself.
        self.is_carried = False

    def open(self) -> list[int]:
        if self._positions is None:
            window = self._window
            self._optimizer.build(self._variables())
            self._positions = compat.positions(self._optimizer, self._variables())
            self.enter_context(window.replicas.lock)
            pending = window.pending_count.open()
            self._is_empty: Any = pending == 0
            self.push(lambda failure, *_: None if failure else window.pending_count.record(pending))
            self.enter_context(window.pending_count.holding(window.if_partly_written(pending)))
        return self._positions

    def _buffers(self, places: Iterable[int]) -> list[Variable]:
        positions = self.open()
        return [self._window.buffers[positions[place]] for place in places]

    def start(self, places: list[int], unit: float) -> Tensors:
        """Return the sums that a traced loop is to start from, in multiples of `unit`."""
        self.is_carried = backend.is_atomic() and not self.places
        if not (places := sorted({*places, *self.places})):
            return {}
        buffers = self._buffers(places)
        self.places.update(places)
        if not self.is_carried:  # such a loop cannot treat its first turn differently for free
            backend.clear(buffers, self._is_empty)
            return {}
        return {
            place: ops.where(self._is_empty, 0.0, total * (1 / unit))
            for place, total in zip(places, backend.values(buffers), strict=True)
        }

    def add(self, gradients: Tensors, scale: Any) -> None:
        self.open()
        # Outside XLA, one sparse addition makes TensorFlow copy the buffer for each dense one.
        dense = set() if backend.is_atomic() else self._dense
        gradients = {i: backend.dense(g) if i in dense else g for i, g in gradients.items()}
        stale = [place for place in gradients if place not in self.places]
        begun = [place for place in gradients if place in self.places]
        self.places.update(stale)
        groups: list[tuple[list[int], Any]] = [(stale, self._is_empty), (begun, False)]
        for places, first in groups:
            if places:
                backend.fold(self._buffers(places), [gradients[i] for i in places], scale, first)

    def add_early(self, gradients: Tensors, scale: Any) -> None:
        """Add from inside the step. A loop traces that before `start`, which clears the buffers."""
        self._dense.update(i for i, g in gradients.items() if autodiff.is_dense(g))
        if not Runner.is_eager():
            self.places.update(gradients)
        self.add(gradients, scale)

    def finish(self, carried: Tensors, unit: float) -> None:
        for place, total in carried.items():
            self._buffers([place])[0].assign(total * unit)
