"""The window's buffers, lent out as the sum of one micro-batch that comes in parts."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from keras import ops

from .. import compat
from ..backends import backend
from ..protocols import Tensor, Variable
from .window import Window


class Loan(ExitStack):
    """Inside its block, the buffers take gradients that the window has not counted yet.

    The next `apply` counts them, when it gets `IN_BUFFER` in the place of each. Gradients and
    sums are keyed by their place in `variables`.
    """

    def __init__(self, window: Window, variables: Sequence[Variable]) -> None:
        super().__init__()
        self._window, self._positions = window, compat.positions(window.optimizer, variables)
        # The places whose buffers hold a part of this micro-batch.
        self.places: set[int] = set()
        self.enter_context(window.replicas.lock)
        pending = window.ledger.open()
        self._is_empty: Any = pending == 0
        self.push(lambda failure, *_: None if failure else window.ledger.record(pending))
        self.enter_context(window.ledger.holding(window.if_torn(pending)))

    @staticmethod
    def is_safe(window: Window, steps: int) -> bool:
        """Whether a failure half-way costs nothing: it is undone, or the window was empty."""
        if not window.has_buffer or window.replicas.count > 1 or window.optimizer.skip_nonfinite:
            return False
        pending = backend.known(backend.read(window.pending))
        return backend.is_atomic() or (steps == 1 if pending is None else bool(pending == 0))

    def _buffers(self, places: Sequence[int]) -> list[Variable]:
        return [self._window.buffers[self._positions[place]] for place in places]

    # In place

    def clear(self, places: Sequence[int]) -> None:
        """Ahead of a traced loop, which cannot treat its first turn differently for free."""
        self.places.update(places)
        backend.fold(self._buffers(places), [None] * len(places), None, self._is_empty)

    def add(self, gradients: dict[int, Tensor], scale: Tensor) -> None:
        stale = [place for place in gradients if place not in self.places]
        begun = [place for place in gradients if place in self.places]
        self.places.update(stale)
        groups: list[tuple[list[int], Any]] = [(stale, self._is_empty), (begun, False)]
        for places, first in groups:
            if places:
                backend.fold(self._buffers(places), [gradients[i] for i in places], scale, first)

    # By value, for a compiler that keeps a loop's sums in one place by itself

    def borrow(self, places: Sequence[int], unit: float) -> dict[int, Tensor]:
        """The start of the sums, in multiples of `unit`."""
        self.places.update(places)
        held = backend.values(self._buffers(places))
        return {
            place: ops.where(self._is_empty, 0.0, total * (1 / unit))
            for place, total in zip(places, held, strict=True)
        }

    def give_back(self, sums: dict[int, Tensor], unit: float) -> None:
        for buffer, total in zip(self._buffers(list(sums)), sums.values(), strict=True):
            buffer.assign(total * unit)
