"""`positions`: find a graph's head, and run it on a few positions at a time.

The head is the last projection and the nodes after it. It runs as a cut call whose rows are the
positions. The trunk is the rest of the graph.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops

from ... import compat
from ...backends import Loop, backend
from ...backends.base.autodiff import never
from ...backends.base.loop import is_float
from ...model import members
from ...protocols import Model, Tensor
from ...shadowing import setting
from ..check.row_check import RowCheck, Unclean
from ..check.verdict import label
from ..cut import arrays
from ..cut.forward import Forward
from ..cut.nodes import Nodes
from ..cut.recomputation import RECOMPUTES_BLOCKS, Recomputation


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
    try:
        for axis in (0, 1):
            forward = Forward([callee], partial(_in_one_row, call, axis), (flat, {}))
            RowCheck(forward, forward.inputs, {}, ()).check()
            if any(layer.activity_regularizer for layer in forward.layers) or forward.owners:
                raise CannotServe(f"{label(callee)} adds a loss of its own")
    except Unclean as unclean:
        name = f"{kind} '{callee.name}'" if kind else label(callee)
        raise CannotServe(f"{name} does not go position by position") from unclean.__cause__


def _made_up(tensor: Any) -> Tensor:
    """Make up one row of four positions for this symbolic tensor."""
    if len(tensor.shape) < 2 or None in tensor.shape[2:]:
        raise CannotServe(f"its last layers take an input of the shape {tensor.shape}")
    numbers = np.random.default_rng(0).uniform(0.1, 0.9, (1, 4, *tensor.shape[2:]))
    return ops.convert_to_tensor(numbers if is_float(tensor) else numbers > 0, tensor.dtype)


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
        has_own_call = not compat.is_of_keras(inspect.getattr_static(type(model), "call"))
        if graph is None or has_own_call or model.activity_regularizer:
            raise CannotServe("only a Functional or Sequential model shows where its head begins")
        if [len(x.shape) for x in graph.outputs] != [3]:
            raise CannotServe("the model needs one output, of the shape (rows, positions, classes)")
        nodes, self._nodes = Nodes(graph, _training), list[Any]()
        tensors = {id(x): x for node in nodes.all for x in node.input_tensors}
        wide = set(map(id, graph.outputs))
        for node in (x for x in reversed(nodes.all) if wide.intersection(map(id, x.outputs))):
            sample = [_made_up(tensors[key]) for key in nodes.edges([node])[0]]
            require_by_position(node.operation, nodes.as_function([node]), sample)
            self._nodes.insert(0, node)
            weights = [v for x in members.layers_in([node.operation]) for v in x.weights]
            if all(len(v.shape) < 2 for v in weights):  # the projection comes earlier
                wide |= {id(x) for x in node.input_tensors if len(x.shape) == 3}
        inputs = [tensors[key] for key in nodes.edges(self._nodes)[0]]
        self.operations = [node.operation for node in self._nodes]
        self.trunk = keras.Model(graph.input, inputs, name=model.name)
        self._graph = graph

    def sample(self) -> Any:
        """Return the model's outputs for four made-up positions."""
        inputs = map(_made_up, self.trunk.outputs)
        return compat.outputs_of(self._graph, Nodes(self._graph).as_function(self._nodes)(*inputs))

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
