"""Remember that a `fit` was stopped inside a window, so that the next one can drop that window."""

import logging
import warnings
from typing import Any

from .. import compat
from ..backends import backend
from ..warnings import OpenWindowWarning
from .pending import Fault
from .window import Window

_logger = logging.getLogger("fused_optimizers")


class Interruption:
    """Holds where the window stood when `fit` was stopped. No file keeps that."""

    def __init__(self, window: Window) -> None:
        self._window = window
        self._place: tuple[Any, ...] | None = None

    def _present_place(self) -> tuple[Any, ...] | None:
        optimizer = self._window.optimizer
        updates, pending = map(backend.known, (optimizer.iterations, self._window.pending))
        if updates is None or not pending:
            return None
        return int(updates), int(pending), compat.last_restore_of(optimizer)

    def note(self) -> None:
        self._place = self._present_place()

    def forget(self) -> None:
        self._place = None

    def is_current(self) -> bool:
        """Tell whether the window is as it was left: nothing was added, applied or loaded since."""
        return self._place is not None and self._place == self._present_place()

    def drop_the_window(self) -> None:
        """Drop what that `fit` left. The large batch would not have begun that update."""
        window, is_current = self._window, self.is_current()
        self.forget()
        # With weights that are half written, the user must choose how to go on.
        if not is_current or window.pending_count.has(Fault.PARTIAL_UPDATE):
            return
        left = (
            f"An interrupted `fit` left {int(window.pending_count.value())} micro-batches in the "
            f"window of '{window.optimizer.name}'."
        )
        if window.has_buffer:
            window.discard()
            _logger.warning(f"{left} They are dropped. To keep them, pass `carry_over=True`.")
        else:
            warnings.warn(
                f"{left} With `buffer=False` they are in its moments, and enter the next update. "
                "To start clean, load a checkpoint or compile with a new optimizer.",
                OpenWindowWarning,
                stacklevel=2,
            )
