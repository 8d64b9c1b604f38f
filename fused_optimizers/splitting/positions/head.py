"""`positions`: find a graph's head, and run it on a few positions at a time.

The head is the last projection and the nodes after it. It runs as a cut call whose rows are the
positions. The trunk is the rest of the graph.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import keras
from keras import ops

from ... import compat
from ...backends import Loop, backend
from ...backends.base.autodiff import never
from ...backends.base.loop import is_float
from ...model import members
from ...protocols import Model, Tensor
from ...shadowing import setting
from ..check import table
from ..check.calls import verdict_on
from ..check.trial import Context, numbers
from ..check.verdict import Cause, label
from ..cut import arrays
from ..cut.forward import Forward
from ..cut.nodes import Nodes
from ..cut.recomputation import RECOMPUTES_BLOCKS, Recomputation

# The most numbers in one tensor of a trial.
_MOST_NUMBERS = 1 << 21


class CannotServe(Exception):
    """Holds the reason why a model's outputs are needed for a whole row at once."""


def _in_one_row(function: Callable[..., Any], axis: int, *tensors: Any) -> Any:
    """Call the function with the rows of `tensors` as positions (axis 0) or as rows (axis 1)."""
    results = function(*arrays.map_arrays(partial(ops.expand_dims, axis=axis), tensors))
    rows = Loop.rows_in(tensors)

    def as_rows(x: Tensor) -> Tensor:
        return ops.reshape(x, (rows, *x.shape[2:]))

    return arrays.map_arrays(as_rows, results)


def require_by_position(callee: Any, call: Callable[..., Any], sample: Any, kind: str = "") -> None:
    """Raise unless neither positions nor rows meet in the call. `sample` is one row of inputs."""
    flat = tuple(arrays.map_arrays(lambda x: x[0], sample))
    name = f"{kind} '{callee.name}'" if kind else label(callee)
    # As many positions as little memory allows, since those that meet may be far apart.
    width = max(math.prod(x.shape[1:]) for x in arrays.unpack(flat, "")[1].values())
    width = max([width, *(max(v.shape, default=1) for v in getattr(callee, "weights", ()))])
    for axis, count in ((0, min(max(_MOST_NUMBERS // width, 16), 1024)), (1, 4)):
        forward = Forward([callee], partial(_in_one_row, call, axis), (flat, {}))
        context = Context(count, real=lambda x: x)
        verdict = verdict_on(forward, tuple(forward.inputs), context)
        if verdict.has_effects:
            raise CannotServe(f"{name} adds a loss of its own, or keeps a tensor")
        if verdict.cause in (Cause.GRADIENT, Cause.BRANCHES):
            raise CannotServe(f"{name} {verdict.cause.value}")
        if not verdict.allows_one_pass or verdict.batch_norms:
            raise CannotServe(f"{name} does not go position by position")


def _require_node_by_position(nodes: Nodes, node: Any, tensors: dict[int, Any]) -> None:
    part, axes = node.operation, None
    if table.is_listed(part) and not getattr(part, "activity_regularizer", None):
        call = table.call_in_training(node)
        axes = None if table.takes_statistics(part, call) else table.mixed_axes(part, call)
    if axes is None:
        sample = [_made_up(tensors[key]) for key in nodes.edges([node])[0]]
        require_by_position(part, nodes.as_function([node]), sample)
    elif axes & {0, 1}:
        raise CannotServe(f"{label(part)} does not go position by position")


def _made_up(tensor: Any) -> Tensor:
    """Make up one row of four positions for this symbolic tensor."""
    if len(tensor.shape) < 2 or None in tensor.shape[2:]:
        raise CannotServe(f"its last layers take an input of the shape {tensor.shape}")
    made = numbers((1, 4, *tensor.shape[2:]), is_tame=True)
    return ops.convert_to_tensor(made if is_float(tensor) else made > 0, tensor.dtype)


def _training(operation: Any) -> Any:
    trains = isinstance(operation, keras.Layer) and compat.takes_training(operation)
    return partial(operation, training=True) if trains else operation


def _before_its_gradient(scores: Tensor) -> Tensor:
    """Return the scores, with a gradient that has to wait for them.

    Only the logs need them otherwise. A graph would then run both passes at once, and XLA would
    copy the head's weights, in case the update overtook the forward pass.
    """
    return ops.where(never(scores), ops.zeros_like(scores), scores) if is_float(scores) else scores


class Head:
    """Raises `CannotServe` if the model has none."""

    def __init__(self, model: Model, size: int) -> None:
        self._model, self.size, graph = model, size, compat.graph_of(model)
        if graph is None or not table.is_container(model) or model.activity_regularizer:
            raise CannotServe("only a Functional or Sequential model shows where its head begins")
        if [len(x.shape) for x in graph.outputs] != [3]:
            raise CannotServe("the model needs one output, of the shape (rows, positions, classes)")
        nodes, self._nodes = Nodes(graph, _training), list[Any]()
        tensors = {id(x): x for node in nodes.all for x in node.input_tensors}
        wide = set(map(id, graph.outputs))
        for node in (x for x in reversed(nodes.all) if wide.intersection(map(id, x.outputs))):
            _require_node_by_position(nodes, node, tensors)
            self._nodes.insert(0, node)
            weights = [v for x in members.layers_in([node.operation]) for v in x.weights]
            if all(len(v.shape) < 2 for v in weights):  # the projection comes earlier
                wide |= {id(x) for x in node.input_tensors if len(x.shape) == 3}
        inputs = [tensors[key] for key in nodes.edges(self._nodes)[0]]
        self.operations = [node.operation for node in self._nodes]
        self.trunk = keras.Model(graph.input, inputs, name=model.name)
        self._graph = graph

    def sample(self) -> Any:
        """Make up the model's outputs for four positions."""
        return compat.outputs_of(self._graph, list(map(_made_up, self._graph.outputs)))

    def call(
        self, stock: Callable[..., Any], arguments: Any, keywords: Any, finish: Callable[..., Any]
    ) -> Any:
        """Stand in for the model's call, which returns `finish(run, the trunk's outputs)`.

        `run(score, batch, those outputs)` joins `score(batch, outputs)` over all positions.
        """

        @backend.untraced
        def run_graph(graph: Any, _: Any, **options: Any) -> Any:
            hidden = keras.tree.flatten(self.trunk.call(*arguments, **keywords))
            head = Nodes(graph, **options).as_function(self._nodes)
            return compat.outputs_of(graph, [finish(partial(self._in_parts, head), hidden)])

        with compat.wrap_graph(self._model, run_graph):
            return stock(*arguments, **keywords)

    def _in_parts(
        self, head: Callable[..., Any], score: Callable[..., Any], batch: Any, hidden: list[Tensor]
    ) -> Any:
        def scored(batch: Any, hidden: list[Tensor]) -> Any:
            with setting(RECOMPUTES_BLOCKS, False):
                return score(batch, *head(*hidden))

        shape = ops.shape(hidden[0])[:2]
        flat = arrays.map_arrays(lambda x: ops.reshape(x, (-1, *x.shape[2:])), (batch, hidden))
        forward = Forward(self.operations, partial(_in_one_row, scored, 0), (flat, {}))
        values = forward.values(v for layer in forward.layers for v in layer.weights)
        # JAX's own gradient of the loop would keep a transposed copy of a tied embedding.
        result = Recomputation(self.size).with_gradient(forward, values, forward.inputs)
        joined = forward.finish(result)
        return arrays.map_arrays(lambda x: ops.reshape(_before_its_gradient(x), shape), joined)
