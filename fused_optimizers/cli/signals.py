"""Ends a run at Ctrl-C or SIGTERM, without an exception, which a framework could swallow."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


class StopRequest:
    def __init__(self) -> None:
        self._process = os.getpid()
        self._can_wait = False
        # The signal that waits for a checkpoint.
        self.asked = 0
        self.advice = "Nothing has been saved yet."

    @contextmanager
    def listening(self) -> Iterator[None]:
        before = {n: signal.signal(n, self._receive) for n in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def wait_for_checkpoints(self, wait: bool) -> None:
        """Set whether a signal waits for the next checkpoint, as it does once there is new work."""
        self._can_wait = wait

    def _receive(self, number: int, _: FrameType | None) -> None:
        if os.getpid() != self._process:  # a dataset's worker, which serves until it is ended
            if number == signal.SIGTERM:
                os._exit(128 + number)
        elif self._can_wait and not self.asked:
            self.asked = number
            os.write(2, b"\nStopping after the next update. A second signal stops at once.\n")
        else:
            self._exit(number)

    def saved(self, place: str) -> None:
        """Note that a checkpoint was written, and end the process if a signal waited for that."""
        self.advice = f"Continue {place} with --resume."
        if self.asked:
            sys.stdout.flush()
            self._exit(self.asked)

    def _exit(self, number: int) -> None:
        # Every file is whole at every moment, so there is nothing to finish.
        os.write(2, f"\nStopped. {self.advice}\n".encode())
        os._exit(128 + number)
