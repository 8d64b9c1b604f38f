"""Give each call its verdict, once: get a few rows with values, and run the row check on them.

A step is mostly traced, and its tensors then have no values. So the check runs in a thread of its
own, where no trace, tape or hook of the step is active. An input that is the batch's own array gets
the batch's rows there, and any other traced input gets made-up numbers of its shape.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import keras
import numpy as np
from keras import ops

from ... import compat
from ...backends import Loop, Runner, autodiff, devices
from ...backends.base.loop import Tensors, dtype_of, has_rows, is_float
from ...model import rollback
from ...protocols import Model
from ...shadowing import shadowed
from .. import batch_norm
from ..cut import arrays
from ..cut.forward import Forward
from .row_check import ReplayCheck, RowCheck, Unclean
from .verdict import Cause, Verdict

Result = TypeVar("Result")
# The most rows that the check runs at once. It keeps no activations for a gradient.
MOST_ROWS = 4


class Source(NamedTuple):
    """Stands for a tensor of the step: it holds some of its rows, and how many it has."""

    rows: Any
    length: int | None


@dataclass
class Verdicts:
    """Records what was found for the calls of one step. An entry is never changed."""

    # By `signature_of` a layer's call. A graph has a verdict for each node, or `None`.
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


def signature_of(callee: Any, form: Any) -> tuple[Any, ...]:
    """Return a key that is equal for the calls that share a verdict.

    A layer's `__call__` adds `mask=None`, and `stateless_call` does not. Those are one call.
    """

    def summary(leaf: Any) -> Any:
        if isinstance(leaf, arrays.Slot | str):
            return leaf
        return bool(leaf) if isinstance(leaf, int | float) else type(leaf)

    leaves = ((p, summary(x)) for p, x in keras.tree.flatten_with_path(form) if x is not None)
    return id(callee), compat.training_in_context(), *leaves


def by_type(forward: Forward) -> Verdict | None:
    """Return the verdict on a call whose layers cannot be run twice, or else `None`."""
    for layer in forward.layers:
        if any(map(compat.is_overwritten, compat.own_weights(layer)[0])):
            return Verdict(forward.callee, layer, Cause.FLOAT8)
        if autodiff.is_compiled(layer):
            return Verdict(forward.callee, layer, Cause.COMPILED)
    return None


class Judge:
    """Judges the calls that a step makes on one batch, and keeps the results in `verdicts`.

    `batch` is what the step gets. `real` is that batch with values, and `state` is JAX's.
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
    ) -> None:
        self._model, self.verdicts, self._passes, self._state = model, verdicts, passes, state
        self._size, self._count = size, min(max(size, 2), MOST_ROWS)
        given, with_values = (list(filter(has_rows, keras.tree.flatten(x))) for x in (batch, real))
        self._shape = tuple((with_values or given or [np.zeros(1)])[0].shape)
        # By a tensor's `id`. The tensor is kept too, so that no other gets that `id`.
        self._sources = {
            id(x): (x, Source(value, value.shape[0]))
            for x, value in zip(given, with_values, strict=False)
        }
        # The highest rank of a tensor with the batch's rows.
        self._rank = 0

    def of_call(self, forward: Forward) -> Verdict:
        signature = signature_of(forward.callee, forward.form)
        if signature not in self.verdicts.of_calls:
            self.verdicts.of_calls[signature] = self.judge(forward)[0]
        return self.verdicts.of_calls[signature]

    def of_block(self, forward: Forward) -> Verdict:
        """Check that the block can be run again. If so, its verdict has no `cause`."""
        signature = *map(id, forward.callees), signature_of(forward.callee, forward.form)
        if signature not in self.verdicts.of_blocks:
            with shadowed(self, _count=min(self._size, 2)):
                verdict = by_type(forward) or self.judge(forward, ReplayCheck)[0]
            self.verdicts.of_blocks[signature] = verdict
        return self.verdicts.of_blocks[signature]

    def judge(self, forward: Forward, kind: type[RowCheck] = RowCheck) -> tuple[Verdict, Any]:
        """Return the verdict, and for a clean call a few rows of its outputs."""
        verdict, length = self._proposal(forward)
        leaves = keras.tree.flatten(forward.form)
        if not all(arrays.is_plain(x) or isinstance(x, keras.Variable) for x in leaves):
            return replace(verdict, culprit=forward.callee, cause=Cause.OUTSIDE), None

        def run(copy: Forward, sample: Tensors, whole: Tensors) -> tuple[Any, Forward, Tensors]:
            served = batch_norm.served(self._model, copy.layers, self._passes) * (kind is RowCheck)
            return (check := kind(copy, sample, whole, served)), copy, check.check()

        try:
            self._build(forward, verdict)
            check, checked, outputs = self.on_a_few_rows(forward, verdict, run)
            # A later call may replace such a tensor, before this one is run again.
            rows = {x.shape[0] for x in check.finds_tensors if has_rows(x)}
            finds_rows = bool(rows & {None, length} - {1})
            if not check.leaves_a_tensor and (
                finds_rows or autodiff.has_gradient_from_outside(check.operations)
            ):
                raise Unclean(forward.callee, Cause.OUTSIDE)
        except Unclean as unclean:
            return replace(verdict, culprit=unclean.culprit, cause=unclean.cause), None
        self._sources |= {id(x): (x, Source(x, length)) for x in outputs.values()}
        reads = tuple(checked.variables[key] for key in sorted(checked.read))
        hidden = (checked.variables[key] for key in sorted(check.rematerialised))
        direct = tuple(v for v in hidden if v.trainable and autodiff.remat_needs_variables)
        verdict = replace(verdict, reads=reads, direct=direct, batch_norms=tuple(check.batch_norms))
        if checked.changes_input:  # its caller would not see that change in a cut call
            verdict = replace(verdict, culprit=forward.callee, cause=Cause.IN_PLACE)
        if check.leaves_a_tensor:  # it would have no gradient, and only the last micro-batch's rows
            verdict = replace(verdict, culprit=forward.callee, cause=Cause.OUTLIVES)
        return verdict, arrays.pack(checked.output_form, outputs)[0]

    def length_of(self, tensor: Any) -> int:
        length = self._source(tensor).length
        return (self._shape[0] or MOST_ROWS) if length is None else length

    def _proposal(self, forward: Forward) -> tuple[Verdict, int]:
        """Choose the inputs to cut: those as long as the batch, or else as long as the first."""
        lengths = {key: self.length_of(x) for key, x in forward.inputs.items() if has_rows(x)}
        rows, longer = self._shape[0] or 1, [n for n in lengths.values() if n > 1]
        length = rows if rows in longer else next(iter(longer or lengths.values()))
        cut = tuple(key for key in lengths if lengths[key] == length)
        rank = max(len(forward.inputs[key].shape) for key in cut)
        self._rank = max(self._rank, rank if length == rows else 0)
        positions = max(length // rows, 1) if rank < self._rank else 1
        return Verdict(forward.callee, cut=cut, positions=positions), length

    def _build(self, forward: Forward, verdict: Verdict) -> None:
        """Build the layers in the step's own thread, where its name scope and strategy hold."""
        if all(layer.built for layer in forward.layers):
            return
        rows = {key: Loop(forward.inputs[key], 1).pick([0] * self._count) for key in verdict.cut}
        try:
            with forward.replaying(), rollback.keeping_tensors(forward.layers):
                forward.run(forward.inputs | rows)
        except Exception as error:
            raise Unclean(forward.callee, Cause.FAILS) from error
        finally:
            forward.find_layers()

    def on_a_few_rows(
        self, original: Forward, verdict: Verdict, function: Callable[..., Result]
    ) -> Result:
        """Call `function(forward, rows, other inputs)` with values, outside the step's thread."""

        def run() -> Result:
            has_state = self._state is not None
            with Runner.readable(self._model, self._state) if has_state else nullcontext():
                forward, inputs = original.outside_the_step(), original.inputs
                try:
                    sample = {key: self._few_rows(inputs[key]) for key in verdict.cut}
                    whole = {k: self._all_rows(x) for k, x in inputs.items() if k not in sample}
                except Exception as error:  # a trace's sparse or ragged tensor cannot be made up
                    raise Unclean(forward.callee, Cause.FAILS) from error
                return function(forward, sample, whole)

        with ThreadPoolExecutor(1) as pool:
            return pool.submit(run).result()

    # Values for a tensor

    def _source(self, tensor: Any) -> Source:
        if id(tensor) in self._sources:
            return self._sources[id(tensor)][1]
        length = tensor.shape[0] if has_rows(tensor) else None
        return Source(tensor if autodiff.has_value(tensor) else None, length)

    def _few_rows(self, tensor: Any) -> Any:
        if (rows := self._source(tensor).rows) is None:
            return self._made_up(tensor, self._count)
        loop = Loop(autodiff.constant(devices.gathered(rows)), 1)
        return loop.pick(np.linspace(0, loop.rows - 1, self._count, dtype=int).tolist())

    def _all_rows(self, tensor: Any) -> Any:
        rows, length = self._source(tensor)
        if rows is None:
            return self._made_up(tensor, self.length_of(tensor))
        rows = autodiff.constant(devices.gathered(rows))
        if length is None or rows.shape[0] == length:
            return rows
        return ops.take(rows, np.arange(length) % rows.shape[0], 0)

    def _made_up(self, tensor: Any, length: int) -> Any:
        """Make up floats between 0 and 1; or ones and then zeros, valid as tokens or masks."""
        unknown = (*self._shape, 0)[1] or 8
        sizes = [length, *(unknown if size is None else size for size in tensor.shape[1:])]
        shape = tuple(sizes[: len(tensor.shape)])
        if not autodiff.is_dense(tensor):
            raise ValueError("Only a dense tensor can be made up.")
        numbers: Any = np.random.default_rng(len(self._sources)).uniform(0.1, 0.9, shape)
        if not is_float(tensor):
            numbers = numbers > 0.3 if shape else np.array(True)
            numbers = np.sort(numbers)[..., ::-1].copy() if shape else numbers
        is_text = dtype_of(tensor) == "string"
        return ops.convert_to_tensor(numbers.astype(str) if is_text else numbers, dtype_of(tensor))


class Trusting(Judge):
    """Takes each call for clean, for "auto" to see whether a row fits before any is run."""

    def of_call(self, forward: Forward) -> Verdict:
        reads = (v for layer in forward.layers for v in layer.weights)
        return replace(self._proposal(forward)[0], reads=tuple(reads))

    of_block = of_call
