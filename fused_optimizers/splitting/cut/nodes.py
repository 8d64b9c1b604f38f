"""Run some or all nodes of a Functional graph."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import keras

from ... import compat

# By the `id` of a `KerasTensor`.
Values = dict[int, Any]


def inputs_of(node: Any) -> list[int]:
    return list(dict.fromkeys(map(id, node.input_tensors)))


class Nodes:
    """Runs a graph's nodes, for one of its calls. `operation_fn` is as Keras gives it."""

    def __init__(self, graph: Any, operation_fn: Callable[[Any], Any] = lambda x: x) -> None:
        self._graph, self._operation_fn = graph, operation_fn
        self.all = compat.nodes_of(graph)
        # How many nodes and outputs take each tensor.
        self._uses = Counter(map(id, graph.outputs))
        self._uses.update(key for node in self.all for key in inputs_of(node))

    def values_of(self, inputs: Any) -> Values:
        return dict(zip(map(id, self._graph.inputs), keras.tree.flatten(inputs), strict=True))

    def outputs_in(self, values: Values) -> Any:
        return compat.outputs_of(self._graph, [values[id(x)] for x in self._graph.outputs])

    def edges(self, nodes: Sequence[Any]) -> tuple[list[int], list[int]]:
        """Return the tensors that these nodes take from the rest of the graph, and give to it."""
        taken = Counter(key for node in nodes for key in inputs_of(node))
        made = dict.fromkeys(id(x) for node in nodes for x in node.outputs)
        return [k for k in taken if k not in made], [k for k in made if self._uses[k] > taken[k]]

    def apply(self, nodes: Sequence[Any], values: Values) -> None:
        """Add the nodes' outputs to `values`, and drop each tensor after its last use."""
        taken = Counter[int]()
        for node in nodes:
            arguments, keywords = node.arguments.fill_in(values)
            outputs = self._operation_fn(node.operation)(*arguments, **keywords)
            values.update(zip(map(id, node.outputs), keras.tree.flatten(outputs), strict=False))
            taken.update(inputs_of(node))
            for key in (key for key in inputs_of(node) if taken[key] == self._uses[key]):
                del values[key]

    def as_function(
        self, nodes: Sequence[Any], apply: Callable[[Sequence[Any], Values], None] | None = None
    ) -> Callable[..., list[Any]]:
        """Return the nodes as a function from the first of their `edges` to the second."""
        inputs, outputs = self.edges(nodes)

        def call(*tensors: Any) -> list[Any]:
            (apply or self.apply)(nodes, values := dict(zip(inputs, tensors, strict=True)))
            return [values.get(key) for key in outputs]

        return call


def run_graph(
    graph: Any, inputs: Any, apply: Callable[..., None] = Nodes.apply, **options: Any
) -> Any:
    """Run a graph as Keras does, but without keeping every tensor to the end."""
    nodes = Nodes(graph, **options)
    apply(nodes, nodes.all, values := nodes.values_of(inputs))
    return nodes.outputs_in(values)
