"""Give a call its verdict from those of its members, and from a trial of its own code.

Two runs that only give shapes, on one row and on a few, show what the call calls, and which of
those inputs have rows. Each member is then looked up in the table or, once for each kind, tried by
itself. What is left is the call's own code, which `rows` compares with the members left out.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import keras

from ... import compat
from ...backends import autodiff
from ...backends.base.tensors import Tensors, has_rows, is_float
from ..cut import arrays
from ..cut.forward import Forward
from . import kinds, outside, table
from .rows import Member, RowComparison, shapes_key
from .trial import (
    CannotRun,
    Context,
    Trial,
    is_dense,
    output_specs,
    spec_of,
    standing_in,
)
from .verdict import Cause, Finding, Verdict, whole

# A member's finding of these kinds may be made good by the code around it. A layer that flattens
# the rows, for example, is followed by one that restores them.
_LOCAL = (Cause.SHAPE, Cause.AXIS, Cause.FAILS, Cause.OUTSIDE, Cause.OUTLIVES, Cause.IN_PLACE)


@dataclass(eq=False)
class _Call:
    """Records one call of a part, in a run that only gives shapes."""

    part: Any
    forward: Forward
    arguments: dict[str, Any]
    parent: "_Call | None"
    is_rematerialised: bool
    # For one that the table does not list: its kind and its signature.
    key: Any = None
    outputs: tuple[Any, Tensors] | None = None
    # Whether its verdict covers all that it calls.
    is_settled: bool = False


class ShapeRun:
    """Runs a call for its shapes and masks. Of equal members, only the first runs."""

    def __init__(self, trial: Trial) -> None:
        self._trial, self.calls = trial, dict[tuple[int, int], _Call]()
        self._counts, self._parent = Counter[int](), None
        self._outputs: dict[Any, Any] = {}

    def __call__(self, part: Any, call: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
        trial = self._trial
        is_own = trial.forward.in_call and len(trial.stack) == 1 and not table.is_listed(part)
        if is_own or table.is_container(part):
            return call(*arguments, **keywords)
        forward = Forward([part], call, (arguments, keywords), in_call=True)
        given = forward.inputs.values()
        has_values = all(is_dense(x) and autodiff.has_value(x) for x in given)
        is_traced = not all(map(autodiff.has_value, given))
        forward.inputs = {k: spec_of(x) if is_dense(x) else x for k, x in forward.inputs.items()}
        is_inside = is_traced or trial.operations.is_rematerialised()
        record = _Call(part, forward, {}, self._parent, is_inside)
        self._counts[id(part)] += 1
        self.calls[id(part), self._counts[id(part)]] = record
        if table.is_listed(part):
            named = table.arguments_of(part, arguments, keywords).items()
            record.arguments = {k: spec_of(x) if arrays.is_array(x) else x for k, x in named}
            record.outputs = output_specs(part, arguments, keywords) if has_values else None
        else:
            record.key = kinds.kind_of(kinds.parts_of([part])), kinds.signature_of(forward)
            known = self._outputs.get(record.key) or trial.context.known.get(record.key)
            record.outputs = known if has_values else None
        if record.outputs:
            return standing_in(record.outputs)
        outer, self._parent = self._parent, record  # type: ignore[assignment]
        form, made = arrays.unpack(outputs := call(*arguments, **keywords), "output")
        self._parent = outer
        are_floats = all(is_dense(x) and is_float(x) for x in made.values())
        is_plain = all(map(arrays.is_plain, keras.tree.flatten(form)))
        if has_values and made and are_floats and is_plain and record.key:
            record.outputs = form, {key: spec_of(x) for key, x in made.items()}
            if not _holds_tensors(forward):
                self._outputs[record.key] = record.outputs
        return outputs


def _holds_tensors(forward: Forward) -> bool:
    """Tell whether a layer has a tensor in an attribute, which its caller may be about to read."""
    held = (x for layer in forward.layers for x in compat.settings_of(layer).values())
    return any(map(arrays.is_tensor, held))


def by_type(forward: Forward) -> Verdict | None:
    """Return the verdict on a call whose layers cannot be run twice, or else `None`."""
    for layer in forward.layers:
        if any(map(compat.is_overwritten, compat.own_weights(layer)[0])):
            return whole(forward.callee, Cause.FLOAT8, layer)
        if autodiff.is_compiled(layer):
            return whole(forward.callee, Cause.COMPILED, layer)
    return None


def verdict_on(forward: Forward, cut: tuple[str, ...], context: Context) -> Verdict:
    """Check a call whose inputs under these keys have rows. Calls of one kind share the work."""
    if not forward.in_call:
        return _Check(forward, cut, context).verdict()
    parts = kinds.parts_of(forward.callees)
    # Of two equal layers, only the later may find a tensor that a third has left outside.
    found = tuple(id(x.thing) for x in outside.holders_for(forward.layers) if x.tensors())
    key = (
        kinds.kind_of(parts),
        kinds.signature_of(forward, () if found else cut),
        cut,
        context.rows,
        found,
    )
    if key not in context.known:
        context.known[key] = _Check(forward, cut, context).verdict(), parts
    verdict, first = context.known[key]
    return verdict.moved(first, parts)


class _Check:
    def __init__(self, forward: Forward, cut: tuple[str, ...], context: Context) -> None:
        self._trial, self._context = Trial(forward, cut, context), context
        self._comparison = RowComparison(self._trial)
        callee = forward.callee
        is_known = table.is_container(callee) or table.is_listed(callee)
        self._has_own_code = not (
            isinstance(callee, keras.Operation) and (is_known or not forward.in_call)
        )
        # Whether the members' verdicts leave something open.
        self._is_open = any(map(table.runs_code_around_call, forward.callees))

    def verdict(self) -> Verdict:
        trial, comparison, forward = self._trial, self._comparison, self._trial.forward
        leaves = keras.tree.flatten(forward.form)
        if not all(
            arrays.is_plain(x) or isinstance(x, keras.Variable | slice | type(...)) for x in leaves
        ):
            return whole(forward.callee, Cause.OUTSIDE)
        if verdict := by_type(forward):
            return verdict
        try:
            alone, together = trial.first_that_runs(self._find_members)
            if any(x.cause is Cause.COMPILED for x in comparison.findings):
                autodiff.forget_traces()  # or the member that keeps it would not show
            for key, call in together.calls.items():
                self._check_member(call, alone.calls.get(key))
            if self._has_own_code or self._is_open:
                comparison.compare()
        except CannotRun as error:
            comparison.findings.append(Finding(error.culprit, Cause.FAILS))
        if any(x.cause is Cause.COMPILED for x in comparison.findings):
            autodiff.forget_traces()
        return comparison.verdict()

    def _find_members(self) -> tuple[ShapeRun, ShapeRun]:
        trial, reads = self._trial, []
        is_stock = all(table.is_listed(x) or table.is_container(x) for x in trial.parts)
        for _ in range(2 * (autodiff.keeps_traces and not is_stock)):
            trial.hook = ShapeRun(trial)
            trial.run(trial.one_row(trial.inputs()))
            reads.append(set(trial.read))
        runs = ShapeRun(trial), ShapeRun(trial)
        self._comparison.compare_shapes(*runs)
        if reads and reads[1] < reads[0]:  # JAX has kept a trace, with the weights in it
            self._comparison.findings.insert(0, Finding(trial.forward.callee, Cause.COMPILED))
        return runs

    def _check_member(self, call: _Call, alone: _Call | None) -> None:
        comparison, part, inputs = self._comparison, call.part, call.forward.inputs
        if call.parent and call.parent.is_settled:
            call.is_settled = True
            return
        lengths = {key: x.shape[0] for key, x in inputs.items() if has_rows(x)}
        others = alone.forward.inputs if alone else {}
        cut = tuple(k for k in lengths if k in others and others[k].shape[:1] != (lengths[k],))
        shapes = [tuple(inputs[key].shape) for key in cut]
        shared = [tuple(x.shape) for key, x in inputs.items() if key not in cut]
        described = table.CallShapes(call.arguments, shapes, shared)
        is_even = len({lengths[key] for key in cut}) == 1
        if not (alone and is_even) or any(
            inputs[k].shape[1:] != others[k].shape[1:] for k in inputs
        ):
            self._is_open = True  # it runs as a part of the code around it
            return
        if (axes := table.mixed_axes(part, described)) is not None:
            cause = table.cause_in(part, described, axes)
            norms = (part,) * table.takes_statistics(part, described)
            verdict = replace(whole(part, cause) if cause else Verdict(part), batch_norms=norms)
        elif table.is_listed(part):  # with these arguments, only a run can tell
            self._is_open = True
            return
        else:
            verdict = verdict_on(call.forward, cut, self._context)
        has_own_rows = shapes[0][0] == self._context.rows
        local = _LOCAL if has_own_rows else (*_LOCAL, Cause.MIXES)
        comparison.inherit(verdict.without(*local), call.is_rematerialised)
        call.is_settled = not verdict.only(*local).findings and (
            has_own_rows or not verdict.has_effects
        )
        self._is_open |= not call.is_settled or (self._trial.writes_outside and axes is None)
        is_pure = not (verdict.findings or verdict.has_effects or self._trial.writes_outside)
        if call.outputs and alone.outputs and call.is_settled and (is_pure or axes is not None):
            for each in (call, alone):
                assert each.outputs
                comparison.members[shapes_key(part, each.forward.inputs)] = Member(
                    cut, each.outputs
                )
                if each.key:
                    self._context.known[each.key] = each.outputs


def shapes_of(trial: Trial, is_short: bool) -> tuple[Any, Tensors]:
    """Run a call on one row for the shapes of its outputs. Return those, and their tensors."""

    def run() -> tuple[Any, Tensors]:
        trial.hook = ShapeRun(trial)
        tensors = trial.run(trial.one_row(trial.inputs(), 0)).tensors
        return arrays.pack(trial.forward.output_form, tensors)[0], tensors

    return trial.first_that_runs(run, *(x for x in trial.attempts() if is_short or not x.is_short))
