"""Run a Functional or Sequential graph that is not clean throughout.

Its clean nodes wait, joined into stretches by the rows that they pass to each other. A stretch runs
as one cut call when an unclean node, or the graph's output, needs its result.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

from ...backends.base.loop import has_rows
from . import arrays
from .blocks import RecomputedBlocks
from .forward import Forward
from .judge import Judge, by_type, signature_of
from .nodes import Nodes, inputs_of
from .verdict import Verdict


class Calls(Protocol):
    judge: Judge
    blocks: RecomputedBlocks

    def inside(self, call: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any: ...
    def cut(self, forward: Forward, verdict: Verdict) -> Any: ...


@dataclass(eq=False)
class _Stretch:
    # The nodes, by their place in the graph, with their verdicts.
    nodes: dict[int, Verdict]
    # The tensors that hold its rows: those that it makes, and those that it cuts.
    made: set[int]
    rows: set[int]


class GraphRun:
    """Stands in for one call of the graph's `_run_through_graph`."""

    def __init__(self, calls: Calls, graph: Any, **options: Any) -> None:
        self._calls, self._graph, self._nodes = calls, graph, Nodes(graph, **options)
        self._waiting: list[_Stretch] = []

    def run(self, inputs: Any) -> Any:
        of_graphs = self._calls.judge.verdicts.of_graphs
        signature = signature_of(self._graph, arrays.unpack(inputs, "input")[0])
        # While nodes are judged, a waiting node's outputs are a few rows that stand for all.
        self._values = self._nodes.values_of(inputs)
        known, verdicts = of_graphs.get(signature), []
        for place, node in enumerate(self._nodes.all):
            verdict = known[place] if known else self._judge(node)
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
        given = tuple(self._values[key] for key in self._nodes.edges(nodes)[0])
        return Forward([node.operation for node in nodes], call, (given, {}))

    def _judge(self, node: Any) -> Verdict | None:
        """Check one node, or return `None` if it gets no rows."""
        judge, forward = self._calls.judge, self._forward([node])
        outputs = self._nodes.edges([node])[1]
        if not any(has_rows(x) and judge.length_of(x) > 1 for x in forward.inputs.values()):
            return None
        if verdict := by_type(forward):
            return verdict
        verdict, samples = judge.judge(forward)
        self._values.update(zip(outputs, samples or (), strict=False))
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
                direct=tuple(v for x in verdicts for v in x.direct),
                batch_norms=tuple({id(n): n for x in verdicts for n in x.batch_norms}.values()),
            )
            self._values.update(zip(outputs, self._calls.cut(forward, verdict), strict=True))
