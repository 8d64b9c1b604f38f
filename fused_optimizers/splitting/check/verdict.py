"""Whether one call of a layer may be cut into micro-batches, and if not, why."""

from dataclasses import dataclass
from enum import Enum
from typing import Any

from ...protocols import Variable


class Cause(Enum):
    """Says why a call sees the whole batch. Each value ends a sentence about a layer."""

    MIXES = "mixes rows"
    SHAPE = "gives a result without a row for each row"
    LOSS = "adds a loss without a row for each row"
    STATE = "changes its state at each call"
    IN_PLACE = "changes its input in place"
    OUTLIVES = "leaves a tensor on an object outside it"
    DRAWS = "gives another result when it is run again"
    FAILS = "does not run on a few rows"
    OUTSIDE = "reads a value of the step that is not a tensor among its arguments"
    STATISTICS = "normalises by the batch's statistics"
    FLOAT8 = "trains in float8, whose scales do not add up"
    COMPILED = "keeps a compiled function, in which its weights are fixed"


@dataclass(frozen=True)
class Verdict:
    """Holds what the check of one call has found. Without a `cause`, the call is clean."""

    # The layer or the operation that is called, and the one in it that has the cause.
    callee: Any
    culprit: Any = None
    cause: Cause | None = None
    # The keys of the inputs that are cut. The others go whole to each micro-batch.
    cut: tuple[str, ...] = ()
    # For a node of a graph, the same inputs by the `id` of their `KerasTensor`.
    tensors: frozenset[int] = frozenset()
    # How many of its rows belong to one row of the batch: more than 1 for flattened positions.
    positions: int = 1
    # The variables that it reads, which may be a sibling's.
    reads: tuple[Variable, ...] = ()
    # Those of them that must be read as they are, without a stand-in.
    direct: tuple[Variable, ...] = ()
    # The BatchNormalization layers that train in it.
    batch_norms: tuple[Any, ...] = ()

    @property
    def allows_one_pass(self) -> bool:
        """One pass runs a row only once, so the call may change its input or leave a tensor."""
        return self.cause in (None, Cause.IN_PLACE, Cause.OUTLIVES)

    @property
    def why(self) -> str:
        assert self.cause
        return f"{label(self.culprit)} {self.cause.value}"


def label(layer: Any) -> str:
    return f"'{layer.name}' ({type(getattr(layer, 'module', layer)).__name__})"
