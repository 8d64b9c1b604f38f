"""Cut calls: the step runs once, on the whole batch, and one rule holds for each call of a layer.

A clean call is cut. Any other call runs as it does unsplit, and the rule holds for what it calls.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import keras
from keras import ops

from ... import compat
from ...backends import Loop, autodiff, backend, devices
from ...backends.base.tensors import Tensors, has_rows
from ...model import members
from ...protocols import Model
from ...shadowing import shadowed
from .. import batch_norm
from ..check.calls import by_type
from ..check.checker import call_key
from ..check.verdict import Cause, Verdict, label, whole
from ..recompute import RecomputedBlocks
from ..trim_padding import checks, padding
from ..trim_padding.padding import Padding
from . import arrays
from .forward import Forward
from .nodes import Nodes, inputs_of
from .recomputation import Recomputation


@dataclass(frozen=True)
class Cutting:
    """Says how the calls of one step are cut."""

    size: int
    # Why calls are cut, for an error.
    way: str
    passes: batch_norm.Passes
    # Is called before the first pass, with the BatchNormalization layers that need passes.
    before_passes: Callable[[Sequence[Any]], None]
    trims: bool = False
    # Whether the batch is known to be one micro-batch, though its trace does not know its rows.
    is_one_part: bool = False


class CutCalls(ExitStack):
    """Hooks `roots` and the layers in them for one step, and cuts each clean call."""

    def __init__(
        self, model: Model, roots: Sequence[Any], blocks: RecomputedBlocks, cutting: Cutting
    ) -> None:
        super().__init__()
        self._model, self._roots, self._cutting = model, roots, cutting
        self.blocks, self.checker = blocks, blocks.checker
        self._is_inside, self._hooked = False, set[int]()
        blocks.as_now = lambda: partial(shadowed, self, _is_inside=self._is_inside)

    def __enter__(self) -> Self:
        devices.check_weights(self._model)
        self.callback(compat.forget_losses, self._model)
        self.enter_context(autodiff.around_the_step())
        self._hook(self._roots)
        return self

    def _hook(self, roots: Sequence[Any]) -> None:
        for layer in members.layers_in(roots):
            if id(layer) not in self._hooked:
                self._hooked.add(id(layer))
                call = partial(self._call, layer)
                self.enter_context(compat.wrap_call(layer, call, autodiff.caller))

    def inside(self, call: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Make a call whose own calls are left alone."""
        with self._leaving_calls_alone():
            return call(*arguments, **keywords)

    def _leaving_calls_alone(self) -> AbstractContextManager[None]:
        return shadowed(self, _is_inside=True)

    @backend.untraced
    def _call(self, layer: Any, stock: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if self._is_inside or compat.is_symbolic():  # Keras is tracing it for its shapes
            return stock(*arguments, **keywords)
        given = list(filter(has_rows, arrays.unpack((arguments, keywords), "")[1].values()))
        if given and not self._cutting.trims and not any(map(self._is_cut, given)):
            return self.inside(stock, *arguments, **keywords)
        verdict = None
        if given:
            forward = Forward([layer], partial(self.inside, stock), (arguments, keywords), True)
            if verdict := by_type(forward) or self._lone_batch_norm(forward):
                self.checker.verdicts.of_calls.setdefault(call_key(layer, None), verdict)
            elif not (verdict := self.if_trimmed(self.checker.of_call(forward, Cause.AXIS))).cause:
                forward.row_axes = dict(verdict.row_axes)
                return self.cut(forward, verdict, self.padding(forward, verdict))
        self._hook([layer])  # `build` may have added layers
        keeps_a_trace = verdict and verdict.cause is Cause.COMPILED
        scope = autodiff.tracing_anew() if keeps_a_trace else nullcontext()
        with scope, compat.wrap_graph(layer, self._run_graph):
            return stock(*arguments, **keywords)

    @backend.untraced
    def _run_graph(self, graph: Any, inputs: Any, **options: Any) -> Any:
        return GraphRun(self, graph, **options).run(inputs)

    def _is_cut(self, x: Any) -> bool:
        is_whole = self._cutting.is_one_part and x.shape[0] is None
        return not is_whole and Loop(x, self._cutting.size).cuts()

    def if_trimmed(self, verdict: Verdict) -> Verdict:
        """Leave BatchNormalization out of the cut calls, since its passes cannot be trimmed."""
        if verdict.cause or not (self._cutting.trims and verdict.batch_norms):
            return verdict
        return whole(verdict.callee, Cause.STATISTICS, verdict.batch_norms[0])

    def padding(self, forward: Forward, verdict: Verdict) -> Padding | None:
        """Find how to trim the call. It must pool its positions, since the step may read any."""
        if not self._cutting.trims:
            return None
        known = self.checker.verdicts.paddings
        signature = *map(id, forward.callees), call_key(forward.callee, forward.form)
        if signature not in known:
            rows = self.checker.length_of(forward.inputs[verdict.cut[0]])
            trial = self.checker.trial(forward, verdict.cut)
            try:
                found = checks.of_call(trial, rows)
            except ValueError:  # whatever it reads, the first obstacle is that it does not pool
                if forward.in_call and checks.keeps_positions(trial):
                    raise self._reads_any_position(forward) from None
                raise
            if found and found.outputs and forward.in_call:
                raise self._reads_any_position(forward)
            known[signature] = None if found and found.outputs else found
        return known[signature]

    def _reads_any_position(self, forward: Forward) -> ValueError:
        return padding.refusal(
            f"it takes {self._cutting.way}. The step may then read what {label(forward.callee)} "
            "gives for padded positions. Leave `trim_padding` out. Or, if no layer needs the whole "
            "batch, declare one pass for Keras's own step: give the loss's divisor as `count=`, or "
            "`whole_batch_loss=False` for a mean over rows."
        )

    def _lone_batch_norm(self, forward: Forward) -> Verdict | None:
        """Leave a lone BatchNormalization uncut. Its input is whole, so passes save nothing."""
        layer, (_, keywords) = forward.callee, forward.form
        is_norm = isinstance(layer, keras.layers.BatchNormalization)
        trains = is_norm and layer.trainable and keywords.get("training")
        return whole(layer, Cause.STATISTICS) if trains else None

    def cut(self, forward: Forward, verdict: Verdict, trimming: Padding | None = None) -> Any:
        """Run a clean call in micro-batches, and return its outputs for the whole batch."""
        rows = {key: autodiff.as_rows(forward.inputs[key]) for key in verdict.cut}
        size = self._cutting.size * verdict.positions
        is_even = len({x.shape[0] for x in rows.values()} - {None}) <= 1
        schedule = trimming.schedule(size) if trimming else None
        if not (is_even and Loop(rows, size, schedule).cuts()):
            return forward.call_on(forward.inputs)
        if trimming:
            forward.call = partial(trimming.call, forward.call)
        try:
            return self._in_micro_batches(forward, verdict, rows, Recomputation(size, schedule))
        except Exception:
            self.checker.verdicts.failed = label(forward.callee)
            raise

    def _in_micro_batches(
        self, forward: Forward, verdict: Verdict, rows: Tensors, run: Recomputation
    ) -> Any:
        size, passes = run.size, self._cutting.passes
        forward.rows, forward.batch_norms = Loop(rows, size).rows, verdict.batch_norms
        forward.read_directly(verdict)
        # A rematerialised layer in it runs once more, while the gradient is taken.
        forward.around_replay = self._leaving_calls_alone
        values = forward.values(verdict.reads)
        values |= {key: x for key, x in forward.inputs.items() if key not in rows}
        if verdict.batch_norms and passes != 1:
            self._cutting.before_passes(verdict.batch_norms)
            return forward.finish(batch_norm.in_passes(forward, values, rows, size, passes))
        return forward.finish(run(forward, values, rows))


class SampledCalls(CutCalls):
    """Runs one micro-batch for "auto", and repeats its outputs to give the loss its full size."""

    def _in_micro_batches(
        self, forward: Forward, verdict: Verdict, rows: Tensors, run: Recomputation
    ) -> Any:
        loop = Loop(rows, size := run.size)
        outputs = forward.call_on(forward.inputs | loop.micro_batch(0, size))
        form, tensors = arrays.unpack(outputs, "output")
        places = ops.arange(loop.rows) % size
        tensors = {k: ops.take(x, places, forward.row_axes.get(k, 0)) for k, x in tensors.items()}
        return arrays.pack(form, tensors)


@dataclass(eq=False)
class _Stretch:
    # The nodes, by their place in the graph, with their verdicts.
    nodes: dict[int, Verdict]
    # The tensors that hold its rows: those that it makes, and those that it cuts.
    made: set[int]
    rows: set[int]


class GraphRun:
    """Runs, once, a Functional or Sequential graph that is not clean throughout.

    Its clean nodes wait, joined into stretches by the rows that they pass to each other. A stretch
    runs as one cut call when an unclean node, or the graph's output, needs its result.
    """

    def __init__(self, calls: CutCalls, graph: Any, **options: Any) -> None:
        self._calls, self._graph, self._nodes = calls, graph, Nodes(graph, **options)
        self._waiting: list[_Stretch] = []

    def run(self, inputs: Any) -> Any:
        of_graphs = self._calls.checker.verdicts.of_graphs
        signature = call_key(self._graph, arrays.unpack(inputs, "input")[0])
        # While nodes are checked, a waiting node's outputs are one row that stands for all.
        self._values = self._nodes.values_of(inputs)
        known, verdicts = of_graphs.get(signature), []
        for place, node in enumerate(self._nodes.all):
            verdict = known[place] if known else self._verdict_on(node)
            verdicts.append(verdict)
            if verdict and not verdict.cause:
                self._postpone(place, verdict)
            else:
                self._finish(inputs_of(node))
                self._nodes.apply([node], self._values)
        of_graphs[signature] = verdicts
        self._finish([key for stretch in self._waiting for key in stretch.made])
        return self._nodes.outputs_in(self._values)

    def _forward(self, nodes: Sequence[Any], apply: Any = None) -> Forward:
        call = partial(self._calls.inside, self._nodes.as_function(nodes, apply))
        keys, names = self._nodes.edges(nodes)[0], {id(x): x.name for x in self._graph.inputs}
        given = tuple(self._values[key] for key in keys)
        forward = Forward([node.operation for node in nodes], call, (given, {}))
        forward.names = [names.get(key, "") for key in keys]
        return forward

    def _verdict_on(self, node: Any) -> Verdict | None:
        """Check one node, or return `None` if it gets no rows."""
        checker, forward = self._calls.checker, self._forward([node])
        outputs = self._nodes.edges([node])[1]
        if not any(has_rows(x) and checker.length_of(x) > 1 for x in forward.inputs.values()):
            return None
        if verdict := by_type(forward):
            return verdict
        verdict, samples = checker.of_node(forward)
        verdict = self._calls.if_trimmed(verdict)
        self._values.update(zip(outputs, () if verdict.cause else samples, strict=False))
        slots = zip(inputs_of(node), forward.form[0], strict=True)
        rows = (key for key, slot in slots if getattr(slot, "key", None) in verdict.cut)
        return replace(verdict, tensors=frozenset(rows))

    def _postpone(self, place: int, verdict: Verdict) -> None:
        node = self._nodes.all[place]
        self._finish([key for key in inputs_of(node) if key not in verdict.tensors])
        made = set(map(id, node.outputs))
        stretch = _Stretch({place: verdict}, made, made | verdict.tensors)
        for other in [x for x in self._waiting if x.made & verdict.tensors]:
            self._waiting.remove(other)
            stretch.nodes |= other.nodes
            stretch.made |= other.made
            stretch.rows |= other.rows
        self._waiting.append(stretch)

    def _finish(self, needed: list[int]) -> None:
        """Run the stretches that make any of these tensors."""
        for stretch in [x for x in self._waiting if x.made.intersection(needed)]:
            self._waiting.remove(stretch)
            nodes = [self._nodes.all[place] for place in sorted(stretch.nodes)]
            inputs, outputs = self._nodes.edges(nodes)
            forward = self._forward(nodes, partial(self._calls.blocks.apply, self._nodes))
            slots = zip(inputs, forward.form[0], strict=True)
            cut = [name for key, slot in slots if key in stretch.rows for name in slot.keys]
            verdicts = [stretch.nodes[place] for place in sorted(stretch.nodes)]
            verdict = Verdict(
                forward.callee,
                cut=tuple(cut),
                positions=min(x.positions for x in verdicts),
                reads=tuple(v for x in verdicts for v in x.reads),
                rematerialises=any(x.rematerialises for x in verdicts),
                batch_norms=tuple({id(n): n for x in verdicts for n in x.batch_norms}.values()),
            )
            made = self._calls.cut(forward, verdict, self._calls.padding(forward, verdict))
            self._values.update(zip(outputs, made, strict=True))
