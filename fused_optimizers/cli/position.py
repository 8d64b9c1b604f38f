"""Take `fit` to the step at which a run stopped, and tell if a dataset came in the same order."""

import random
import warnings
import zlib
from collections.abc import Callable, Iterator
from itertools import chain, repeat
from typing import Any

import keras
import numpy as np

from .. import compat
from ..backends import devices
from .data import ArrayBatches
from .preparation import Prepared


def checksum(batch: Any, total: int = 0) -> int:
    for leaf in keras.tree.flatten(batch):
        inner = getattr(leaf, "values", None)  # of a ragged or sparse tensor, or of replicas
        if inner is not None and not callable(inner):
            total = checksum(inner, total)
        elif leaf is not None:
            array = np.asarray(
                keras.ops.convert_to_numpy(leaf) if keras.ops.is_tensor(leaf) else leaf
            )
            is_text = array.dtype.kind == "O"
            total = zlib.crc32(repr(array.tolist()).encode() if is_text else array.tobytes(), total)
    return total


class Position:
    """Starts `fit` at a saved step. It skips to that in arrays, and reads a dataset up to it."""

    def __init__(self, prepared: Prepared, after_step: Callable[[], None]) -> None:
        self._prepared, self._after_step = prepared, after_step
        self._stride = prepared.run.compile.steps_per_execution
        self._is_dataset = not isinstance(prepared.data.training, ArrayBatches)
        self._epoch = 0
        # The steps that this epoch has made, and the last one's logs if it was made before.
        self.step = 0
        self._logs: Any = None
        # For a dataset, by epoch: its steps, and the checksums of its executions 1, 2, 4, 8...
        self._records: dict[str, dict[str, Any]] = {}
        self._has_warned = False

    def state(self) -> dict[str, Any]:
        logs = self._loop.settled_logs() if self.step else {}
        logs = keras.tree.map_structure(lambda v: keras.ops.convert_to_numpy(v).tolist(), logs)
        return {"step": self.step, "logs": logs, "marks": self._records}

    def restore(self, state: dict[str, Any]) -> None:
        self.step, self._logs, self._records = state["step"], state["logs"], state["marks"]

    def following(self, callbacks: keras.callbacks.CallbackList) -> compat.FitLoop:
        """Return the context manager to put around the `fit` that gets these callbacks."""
        self._loop = compat.FitLoop(self._prepared.model, callbacks)
        return self._loop

    def begin_training(self, epochs_done: int) -> None:
        """Take over `fit`'s loop from `on_train_begin`, and replay a dataset's earlier epochs."""
        self._loop.run_instead(self._executions)
        if not self._is_dataset or not (epochs_done or self.step):
            return
        if epochs_done and "0" not in self._records:
            self._warn("an earlier release began this run, and kept no record of it")
        print("Going through the batches that the run has had.", flush=True)
        for epoch in (e for e in map(int, self._records) if e < epochs_done):
            # Each epoch opens the dataset anew, unless `steps_per_epoch` makes it go on.
            self._go_through(
                epoch, epoch == epochs_done - 1 or self._prepared.run.fit.steps_per_epoch
            )

    def _go_through(self, epoch: int, reads_all: Any) -> None:
        """Open the dataset as `fit` did in this epoch, since each opening changes its shuffle."""
        self.begin_epoch(epoch)
        with warnings.catch_warnings(), self._loop.ending_with_the_data():
            warnings.filterwarnings("ignore", "Your input ran out")
            for first, *_, batches in self._loop.epoch():
                if first >= self._records[str(epoch)]["steps"]:
                    raise StopIteration
                if reads_all or not first:
                    self._pass_over(first, batches)
                    self._reseed(first + self._stride)

    def begin_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        if self._is_dataset:
            self._records.setdefault(str(epoch), {"steps": 0, "checksums": {}})
        else:
            self._prepared.data.training.set_epoch(epoch, self.step)
        self._reseed(0)

    def end_epoch(self) -> None:
        self.step = 0

    def _reseed(self, step: int) -> None:
        """Seed the global generators anew at each step, so that no checkpoint needs their state."""
        entropy = [self._prepared.run.seed, self._epoch, step]
        seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
        devices.reseed(seed)
        if not (step and self._is_dataset):  # which may draw from these, ahead and in a thread
            random.seed(seed)
            np.random.seed(seed)

    def _executions(self) -> Iterator[Any]:
        done = self.step
        for *numbers, batches in self._loop.epoch():
            first, end = numbers[0], numbers[0] + self._stride
            if first >= done:
                yield *numbers, self._recorded(first, batches)
            elif self._is_dataset:
                self._pass_over(first, batches)
            if end == done:
                with self._loop.skipping_step(self._logs):
                    yield *numbers, repeat(None)
            if self._is_dataset or end >= done:
                self._reseed(end)
            if first >= done:
                self.step = end
                if self._is_dataset:
                    self._records[str(self._epoch)]["steps"] = end
                self._after_step()

    def _recorded(self, first: int, batches: Iterator[Any]) -> Iterator[Any]:
        """Record the checksum of executions 1, 2, 4, 8 and so on, and pass their batches on.

        Every run looks at the same ones, since on TensorFlow a look changes the path to the step.
        """
        count = first // self._stride + 1
        if not self._is_dataset or count.bit_count() > 1 or not (taken := self._loop.take(batches)):
            return batches
        self._records[str(self._epoch)]["checksums"][str(first)] = checksum(taken)
        return chain(taken, batches)

    def _pass_over(self, first: int, batches: Iterator[Any]) -> None:
        taken = self._loop.take(batches)
        expected = self._records[str(self._epoch)]["checksums"].get(str(first))
        if not taken or (expected is not None and expected != checksum(taken)):
            self._warn(f"batch {first + 1} of epoch {self._epoch + 1} is not what it was")

    def _warn(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"The dataset's order cannot be repeated: {reason}. The run goes on at the same "
                "step, but may see some rows twice and others not at all, and will not end with "
                "the weights of an unbroken run.",
                stacklevel=1,
            )
