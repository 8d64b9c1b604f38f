"""Whether one call of a layer may be cut into micro-batches, and if not, why."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, NamedTuple, Self

from ...protocols import Variable


class Cause(Enum):
    """Says why a call sees the whole batch. Each value ends a sentence about a layer."""

    MIXES = "mixes rows"
    SHAPE = "gives a result without a row for each row"
    AXIS = "gives its rows along another axis than the first"
    LOSS = "adds a loss without a row for each row"
    NO_MEAN = "adds a loss that is no mean over rows"
    STATE = "changes its state at each call"
    OTHER_STATE = "changes its state at each call, outside Keras's variables"
    IN_PLACE = "changes its input in place"
    OUTLIVES = "leaves a tensor on an object outside it"
    GRADIENT = "has a gradient of its own"
    BRANCHES = "branches on a tensor's value"
    DRAWS = "gives another result when it is run again"
    FAILS = "does not run on a few rows"
    OUTSIDE = "reads a value of the step that is not a tensor among its arguments"
    STATISTICS = "normalises by the batch's statistics"
    FLOAT8 = "trains in float8, whose scales do not add up"
    COMPILED = "keeps a compiled function, in which its weights are fixed"


# One pass runs a row only once, and each layer beside those that share its tensors.
_ALLOWED_IN_ONE_PASS = (Cause.IN_PLACE, Cause.OUTLIVES)
# A block that is recomputed gets all its rows, and its variables as they were.
_ALLOWED_IN_A_BLOCK = (
    *(Cause.MIXES, Cause.SHAPE, Cause.AXIS, Cause.LOSS, Cause.NO_MEAN, Cause.STATE),
    *(Cause.GRADIENT, Cause.BRANCHES, Cause.STATISTICS),
)


class Finding(NamedTuple):
    culprit: Any
    cause: Cause


@dataclass(frozen=True)
class Verdict:
    """Holds what the check of one call has found. Without findings, the call is clean."""

    # The layer or the operation that is called.
    callee: Any
    findings: tuple[Finding, ...] = ()
    # The keys of the inputs that are cut. The others go whole to each micro-batch.
    cut: tuple[str, ...] = ()
    # For a node of a graph, the same inputs by the `id` of their `KerasTensor`.
    tensors: frozenset[int] = frozenset()
    # How many of its rows belong to one row of the batch: more than 1 for flattened positions.
    positions: int = 1
    # For each result whose rows lie along another axis, as an expert bank's do: its key and axis.
    row_axes: tuple[tuple[str, int], ...] = ()
    # The variables that it may read. While it stands for a kind, only those that are not its own.
    reads: tuple[Variable, ...] = ()
    # Whether it uses the framework's own rematerialisation.
    rematerialises: bool = False
    # Whether it adds a loss, or leaves a tensor in an attribute.
    has_effects: bool = False
    # The BatchNormalization layers that train in it.
    batch_norms: tuple[Any, ...] = ()

    @property
    def _main(self) -> Finding | None:
        return min(self.findings, key=lambda x: x.cause in _ALLOWED_IN_ONE_PASS, default=None)

    @property
    def cause(self) -> Cause | None:
        return self._main.cause if self._main else None

    @property
    def culprit(self) -> Any:
        return self._main.culprit if self._main else None

    @property
    def allows_one_pass(self) -> bool:
        return self.cause in (None, *_ALLOWED_IN_ONE_PASS)

    @property
    def why(self) -> str:
        assert self.cause
        return f"{label(self.culprit)} {self.cause.value}"

    def only(self, *causes: Cause) -> Self:
        return replace(self, findings=tuple(x for x in self.findings if x.cause in causes))

    def without(self, *causes: Cause) -> Self:
        return self.only(*(cause for cause in Cause if cause not in causes))

    def in_micro_batches(self) -> Self:
        """Keep the findings that change the result if the call gets one micro-batch at a time."""
        return self.only(Cause.MIXES, Cause.STATE, Cause.OTHER_STATE, Cause.STATISTICS)

    def as_block(self) -> Self:
        """Keep the findings that rule out a second run."""
        return self.without(*_ALLOWED_IN_A_BLOCK)

    def moved(self, parts: Sequence[Any], to: Sequence[Any]) -> Self:
        """Return the verdict on another call of this kind, given the parts of both."""
        other = dict(zip(map(id, parts), to, strict=True))
        return replace(
            self,
            callee=other[id(self.callee)],
            findings=tuple(Finding(other.get(id(x), x), cause) for x, cause in self.findings),
            batch_norms=tuple(other[id(x)] for x in self.batch_norms),
        )


def whole(callee: Any, cause: Cause, culprit: Any = None) -> Verdict:
    return Verdict(callee, (Finding(callee if culprit is None else culprit, cause),))


def label(layer: Any) -> str:
    return f"'{layer.name}' ({type(getattr(layer, 'module', layer)).__name__})"
