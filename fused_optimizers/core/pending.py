"""The count of pending micro-batches, which also tells if a call failed half-way.

Before a call first writes, it replaces the count with a negative mark, and its last write puts a
count back. So whatever stops it, the next call finds out, and so does a checkpoint.
"""

from contextlib import AbstractContextManager, nullcontext
from enum import IntEnum
from typing import Any

from ..backends import backend
from ..protocols import Tensor, Variable

xp = backend.xp


class Fault(IntEnum):
    PARTIAL_FOLD = 1
    UNAPPLIED = 2
    PARTIAL_UPDATE = 3


_OURS = "fused_optimizers.unwrap(model.optimizer)"
_MESSAGES = {
    Fault.PARTIAL_FOLD: "failed while a micro-batch was being added, so the open window holds "
    f"part of it. The weights are unharmed. Drop the window with `{_OURS}.discard()`, or load a "
    "checkpoint.",
    Fault.UNAPPLIED: "failed in an update, before it changed any weight. The window is whole, "
    f"with that call's micro-batch in it. Apply it with `{_OURS}.flush()`, or drop it with "
    f"`{_OURS}.discard()`.",
    Fault.PARTIAL_UPDATE: "failed while weights or moments were being written, so only some of "
    f"them may have changed. Load a checkpoint, or call `{_OURS}.discard()` to go on as "
    "they are.",
}


def mark(fault: Fault, count: Tensor) -> Tensor:
    return -(4 * count + int(fault))


def _fault_in(entry: Tensor) -> Tensor:
    return xp.maximum(-entry, 0) % 4


class PendingCount:
    def __init__(self, pending: Variable, owner: str) -> None:
        self._pending = pending
        self._messages = {f: f"An earlier call of '{owner}' {m}" for f, m in _MESSAGES.items()}

    def value(self) -> Tensor:
        entry = backend.read(self._pending)
        return xp.where(entry < 0, -entry // 4, entry)

    def fault(self) -> str | None:
        """Return the message for an earlier failure, if there was one and this is no trace."""
        entry = backend.known(self._pending)
        return self._messages[Fault(-entry % 4)] if entry is not None and entry < 0 else None

    def has(self, fault: Fault) -> bool:
        return bool(_fault_in(backend.read(self._pending)) == int(fault))

    def open(self, retrying: bool = False) -> Tensor:
        """Read the count. After a failure this raises, or gives a negative one under XLA."""
        entry = backend.read(self._pending)
        if retrying:
            entry = xp.where(_fault_in(entry) == int(Fault.UNAPPLIED), -entry // 4, entry)
        backend.refuse(_fault_in(entry), {int(f): m for f, m in self._messages.items()})
        return entry

    def record(self, entry: Tensor) -> None:
        """Write `entry`, after all writes before this one."""
        with backend.after(backend.progress()):
            backend.write(self._pending, entry)

    def holding(self, entry: Tensor, *inputs: Any) -> AbstractContextManager[Any]:
        """Record what is true if the block fails. That waits for `inputs`, and the block for it."""
        if backend.is_atomic():
            return nullcontext()
        with backend.after(*inputs):
            self.record(entry)
        return backend.after(backend.progress())
