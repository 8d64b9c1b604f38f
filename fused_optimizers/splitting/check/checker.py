"""Give each call of a step its verdict, once, and choose the inputs by which it is cut."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import keras
import numpy as np

from ... import compat
from ...backends import Loop, Runner, autodiff
from ...backends.base.tensors import has_rows
from ...model import rollback
from ...protocols import Model
from .. import batch_norm
from ..cut import arrays
from ..cut.forward import Forward
from .calls import shapes_of, verdict_on
from .trial import CannotRun, Context, Trial
from .verdict import Cause, Finding, Verdict, whole

# The most rows that a trial runs at once.
MOST_ROWS = 4


@dataclass
class Verdicts:
    """Records what was found for the calls of one step. An entry is never changed."""

    # By a layer's `call_key`. A graph has a verdict for each node, or `None`.
    of_calls: dict[Any, Verdict] = field(default_factory=dict)
    of_graphs: dict[Any, list[Verdict | None]] = field(default_factory=dict)
    # Whether each block can be recomputed.
    of_blocks: dict[Any, Verdict] = field(default_factory=dict)
    # For `trim_padding`: how each cut call is trimmed, or `None`.
    paddings: dict[Any, Any] = field(default_factory=dict)
    # The call that was being cut when the latest error was raised.
    failed: str | None = None

    def all(self) -> list[Verdict]:
        nodes = (verdict for graph in self.of_graphs.values() for verdict in graph)
        return [*self.of_calls.values(), *filter(None, nodes)]


def call_key(callee: Any, form: Any) -> tuple[Any, ...]:
    """Return a key that is equal for the calls of one layer that share a verdict.

    A layer's `__call__` adds `mask=None`, and `stateless_call` does not. Those are one call.
    """

    def summary(leaf: Any) -> Any:
        if isinstance(leaf, arrays.Slot | str):
            return leaf
        return bool(leaf) if isinstance(leaf, int | float) else type(leaf)

    leaves = ((p, summary(x)) for p, x in keras.tree.flatten_with_path(form) if x is not None)
    return id(callee), compat.training_in_context(), *leaves


class Checker:
    """Checks the calls that a step makes on one batch, and keeps the results in `verdicts`.

    `batch` is what the step gets. `real` is that batch with values, and `state` is JAX's. `known`
    holds the verdicts by kind of call, which other steps share.
    """

    def __init__(
        self,
        model: Model,
        verdicts: Verdicts,
        passes: int | str,
        size: int,
        batch: Any,
        real: Any = None,
        state: Any = None,
        known: dict[Any, Any] | None = None,
    ) -> None:
        self._model, self.verdicts, self._passes, self._state = model, verdicts, passes, state
        given, with_values = (list(filter(has_rows, keras.tree.flatten(x))) for x in (batch, real))
        self._shape = tuple((with_values or given or [np.zeros(1)])[0].shape)
        # By a tensor's `id`: the tensor, so that no other gets that `id`; its values; its length.
        self._sources: dict[int, tuple[Any, Any, int]] = {
            id(x): (x, value, value.shape[0]) for x, value in zip(given, with_values, strict=False)
        }
        rows, length = min(max(size, 2), MOST_ROWS), (*self._shape, 0)[1] or 8
        known = {} if known is None else known
        self.context = Context(rows, length, self._real, self._real_value, known)
        # The highest rank of a tensor with the batch's rows.
        self._rank = 0

    def of_call(self, forward: Forward, *allowed: Cause) -> Verdict:
        signature = call_key(forward.callee, forward.form)
        if signature not in self.verdicts.of_calls:
            self.verdicts.of_calls[signature] = self.check(forward).without(*allowed)
        return self.verdicts.of_calls[signature]

    def of_block(self, forward: Forward) -> Verdict:
        """Check that the block can be run again. If so, its verdict has no `cause`."""
        signature = *map(id, forward.callees), call_key(forward.callee, forward.form)
        if signature not in self.verdicts.of_blocks:
            # A block may run in a micro-batch, whose arrays are shorter than those they stand for.
            verdict = self.check(forward, lambda x: x.shape[0] or self.length_of(x))
            self.verdicts.of_blocks[signature] = verdict.as_block()
        return self.verdicts.of_blocks[signature]

    def of_node(self, forward: Forward) -> tuple[Verdict, Sequence[Any]]:
        """Return the verdict, and for a clean node one row of each output, which stands for all."""
        if (verdict := self.check(forward)).cause:
            return verdict, ()
        try:
            outputs, tensors = shapes_of(self.trial(forward, verdict.cut), is_short=False)
        except CannotRun as error:
            return whole(forward.callee, Cause.FAILS, error.culprit), ()
        length = self.length_of(forward.inputs[verdict.cut[0]])
        self._sources |= {id(x): (x, x, length) for x in tensors.values()}
        return verdict, outputs

    def trial(self, forward: Forward, cut: Sequence[str]) -> Trial:
        return Trial(forward, cut, self.context)

    def check(self, forward: Forward, length_of: Callable[[Any], int] | None = None) -> Verdict:
        proposal = self._proposal(forward, length_of or self.length_of)
        if not self._build(forward, proposal):
            return whole(forward.callee, Cause.FAILS)
        verdict = verdict_on(forward, proposal.cut, self.context)
        served = set(map(id, batch_norm.served(self._model, verdict.batch_norms, self._passes)))
        others = (Finding(x, Cause.STATISTICS) for x in verdict.batch_norms if id(x) not in served)
        return replace(
            verdict,
            findings=(*verdict.findings, *others),
            cut=proposal.cut,
            positions=proposal.positions,
            reads=(*_weights_of(forward), *verdict.reads),
        )

    def length_of(self, tensor: Any) -> int:
        length = self._sources[id(tensor)][2] if id(tensor) in self._sources else tensor.shape[0]
        return (self._shape[0] or MOST_ROWS) if length is None else length

    def _proposal(self, forward: Forward, length_of: Callable[[Any], int]) -> Verdict:
        """Choose the inputs to cut: those as long as the batch, or else as long as the first."""
        lengths = {key: length_of(x) for key, x in forward.inputs.items() if has_rows(x)}
        rows, longer = self._shape[0] or 1, [n for n in lengths.values() if n > 1]
        length = rows if rows in longer else next(iter(longer or lengths.values()))
        cut = tuple(key for key in lengths if lengths[key] == length)
        rank = max(len(forward.inputs[key].shape) for key in cut)
        self._rank = max(self._rank, rank if length == rows else 0)
        positions = max(length // rows, 1) if rank < self._rank else 1
        return Verdict(forward.callee, cut=cut, positions=positions, reads=_weights_of(forward))

    def _build(self, forward: Forward, verdict: Verdict) -> bool:
        """Build the layers in the step's own thread, where its name scope and strategy hold."""
        if all(layer.built for layer in forward.layers):
            return True
        rows = {k: Loop(forward.inputs[k], 1).pick([0] * self.context.rows) for k in verdict.cut}
        try:
            with forward.replaying(), rollback.keeping_tensors(forward.layers):
                forward.run(forward.inputs | rows)
        except Exception:  # the step itself will tell, if it is the user's fault
            return False
        finally:
            forward.find_layers()
        return True

    def _real(self, tensor: Any) -> Any:
        if id(tensor) in self._sources:
            return self._sources[id(tensor)][1]
        is_spec = isinstance(tensor, keras.KerasTensor)
        return tensor if not is_spec and autodiff.has_value(tensor) else None

    def _real_value(self, variable: Any) -> Any:
        if self._state is None:
            return compat.own_value(variable)
        with Runner.readable(self._model, self._state):
            return compat.stored_value(variable)


def _weights_of(forward: Forward) -> tuple[Any, ...]:
    return tuple({id(v): v for layer in forward.layers for v in layer.weights}.values())


class AssumingClean(Checker):
    """Takes each call for clean, for "auto" to see whether a row fits before any is run."""

    def of_call(self, forward: Forward, *allowed: Cause) -> Verdict:
        return self._proposal(forward, self.length_of)

    of_block = of_call
