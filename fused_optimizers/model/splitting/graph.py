"""Run a Functional or Sequential graph that is not clean throughout.

Its clean nodes wait, joined into stretches by the rows that they pass to each other. A stretch runs
as one cut call when an unclean node, or the graph's output, needs its result.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import keras

from ... import compat
from ...backends.base.loop import has_rows
from . import arrays
from .forward import Forward
from .judge import Judge, signature_of
from .verdict import Verdict

# By the `id` of a `KerasTensor`.
Values = dict[int, Any]


class Calls(Protocol):
    judge: Judge

    def inside(self, call: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any: ...
    def cut(self, forward: Forward, verdict: Verdict) -> Any: ...
    def by_type(self, forward: Forward) -> Verdict | None: ...


@dataclass(eq=False)
class _Stretch:
    # The nodes, by their place in the graph, with their verdicts.
    nodes: dict[int, Verdict]
    # The tensors that hold its rows: those that it makes, and those that it cuts.
    made: set[int]
    rows: set[int]


def _inputs_of(node: Any) -> list[int]:
    return list(dict.fromkeys(map(id, node.input_tensors)))


class GraphRun:
    """Stands in for one call of the graph's `_run_through_graph`."""

    def __init__(self, calls: Calls, graph: Any, operation_fn: Callable[[Any], Any]) -> None:
        self._calls, self._graph, self._operation_fn = calls, graph, operation_fn
        self._nodes = compat.nodes_of(graph)
        self._waiting: list[_Stretch] = []
        # How many nodes and outputs take each tensor.
        self._uses = Counter(map(id, graph.outputs))
        self._uses.update(key for node in self._nodes for key in _inputs_of(node))

    def run(self, inputs: Any) -> Any:
        graph, of_graphs = self._graph, self._calls.judge.verdicts.of_graphs
        signature = signature_of(graph, arrays.unpack(inputs, "input")[0])
        # While nodes are judged, a waiting node's outputs are a few rows that stand for all.
        self._values = dict(zip(map(id, graph.inputs), keras.tree.flatten(inputs), strict=True))
        known, verdicts = of_graphs.get(signature), []
        for place, node in enumerate(self._nodes):
            verdict = known[place] if known else self._judge(node)
            verdicts.append(verdict)
            if verdict and not verdict.cause:
                self._postpone(place, verdict)
            else:
                self._finish(_inputs_of(node))
                self._apply([node], self._values)
        of_graphs[signature] = verdicts
        self._finish([key for stretch in self._waiting for key in stretch.made])
        return compat.outputs_of(graph, [self._values[id(x)] for x in graph.outputs])

    def _apply(self, nodes: Iterable[Any], values: Values) -> None:
        for node in nodes:
            arguments, keywords = node.arguments.fill_in(values)
            outputs = self._operation_fn(node.operation)(*arguments, **keywords)
            values.update(zip(map(id, node.outputs), keras.tree.flatten(outputs), strict=False))

    def _forward(self, nodes: Sequence[Any], inputs: list[int], outputs: list[int]) -> Forward:
        def call(*tensors: Any) -> list[Any]:
            self._apply(nodes, values := dict(zip(inputs, tensors, strict=True)))
            return [values.get(key) for key in outputs]

        given = tuple(self._values[key] for key in inputs)
        return Forward([x.operation for x in nodes], partial(self._calls.inside, call), (given, {}))

    def _judge(self, node: Any) -> Verdict | None:
        """`None` for a node that gets no rows. `Verdict.cut` refers to the node's own inputs."""
        judge, outputs = self._calls.judge, list(map(id, node.outputs))
        forward = self._forward([node], _inputs_of(node), outputs)
        if not any(has_rows(x) and judge.length_of(x) > 1 for x in forward.inputs.values()):
            return None
        if verdict := self._calls.by_type(forward):
            return verdict
        verdict, samples = judge.judge(forward)
        self._values.update(zip(outputs, samples or (), strict=False))
        slots = zip(_inputs_of(node), forward.form[0], strict=True)
        rows = (key for key, slot in slots if getattr(slot, "key", None) in verdict.cut)
        return replace(verdict, tensors=frozenset(rows))

    def _postpone(self, place: int, verdict: Verdict) -> None:
        node = self._nodes[place]
        self._finish([key for key in _inputs_of(node) if key not in verdict.tensors])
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
            nodes = [self._nodes[place] for place in sorted(stretch.nodes)]
            taken = Counter(key for node in nodes for key in _inputs_of(node))
            inputs = [key for key in taken if key not in stretch.made]
            made = (id(x) for node in nodes for x in node.outputs)
            outputs = [key for key in made if self._uses[key] > taken[key]]
            forward = self._forward(nodes, inputs, outputs)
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
