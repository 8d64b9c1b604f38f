"""`positions`: find a graph's head, which can run on any positions by themselves.

The head is the last projection and the nodes after it. The trunk is the rest of the graph.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops

from ... import compat
from ...backends import autodiff, backend
from ...backends.base.tensors import Tensors, dtype_of, is_float
from ...model import members
from ...protocols import Model, Tensor
from ...shadowing import setting
from ..check import table
from ..check.calls import verdict_on
from ..check.trial import CannotRun, Context, apart, numbers, on_host
from ..check.verdict import Cause, label
from ..cut import arrays
from ..cut.forward import Forward
from ..cut.nodes import Nodes
from ..cut.recomputation import RECOMPUTES_BLOCKS
from .parts import in_one_row

# The most numbers in one tensor of a trial.
MOST_NUMBERS = 1 << 21
# The length at which a slice is tried, if the graph leaves it open.
_LONG = 1 << 14
_REMEDY = "End the model with a projection and layers that treat each position alone."


class CannotServe(Exception):
    """Holds the reason why a model's outputs are needed for a whole row, and what to write."""

    def __init__(self, reason: str, remedy: str = _REMEDY) -> None:
        super().__init__(f"{reason}. {remedy}")


class _PositionsMeet(CannotServe):
    """The call may still only select positions."""


def require_by_position(callee: Any, call: Callable[..., Any], sample: Any, *loss: str) -> None:
    """Raise unless neither positions nor rows meet in the call. `sample` is one row of inputs.

    For a loss, the last argument is the remedy.
    """
    flat = tuple(arrays.map_arrays(lambda x: x[0], sample))
    name = f"the loss '{callee.name}'" if loss else label(callee)
    # As many positions as little memory allows, since those that meet may be far apart.
    width = max(math.prod(x.shape[1:]) for x in arrays.unpack(flat, "")[1].values())
    width = max([width, *(max(v.shape, default=1) for v in getattr(callee, "weights", ()))])
    for axis, count in ((0, min(max(MOST_NUMBERS // width, 16), 1024)), (1, 4)):
        forward = Forward([callee], partial(in_one_row, call, axis), (flat, {}))
        context = Context(count, real=lambda x: x)
        verdict = verdict_on(forward, tuple(forward.inputs), context)
        if verdict.has_effects:
            raise CannotServe(f"{name} adds a loss of its own, or keeps a tensor", *loss)
        if verdict.cause in (Cause.GRADIENT, Cause.BRANCHES):
            raise CannotServe(f"{name} {verdict.cause.value}", *loss)
        if not verdict.allows_one_pass or verdict.batch_norms:
            raise _PositionsMeet(f"{name} does not go position by position", *loss)


def _require_node_by_position(nodes: Nodes, node: Any, tensors: dict[int, Any]) -> None:
    part, axes = node.operation, None
    if table.is_listed(part) and not getattr(part, "activity_regularizer", None):
        call = table.call_in_training(node)
        axes = None if table.takes_statistics(part, call) else table.mixed_axes(part, call)
    if axes is None:
        sample = [_made_up(tensors[key]) for key in nodes.edges([node])[0]]
        require_by_position(part, nodes.as_function([node]), sample)
    elif axes & {0, 1}:
        raise _PositionsMeet(f"{label(part)} does not go position by position")


def _made_up(tensor: Any) -> Tensor:
    """Make up one row of four positions for this symbolic tensor."""
    if len(tensor.shape) < 2 or None in tensor.shape[2:]:
        raise CannotServe(f"its last layers take an input of the shape {tensor.shape}")
    made = numbers((1, 4, *tensor.shape[2:]), is_tame=True)
    return ops.convert_to_tensor(made if is_float(tensor) else made > 0, tensor.dtype)


def _training(operation: Any) -> Any:
    trains = isinstance(operation, keras.Layer) and compat.takes_training(operation)
    return partial(operation, training=True) if trains else operation


def without_mask(x: Tensor) -> Tensor:
    return x * 1


def _selected(nodes: Nodes, node: Any, length: Any) -> Tensor:
    """Return the numbers of the positions that a slice takes from a row of this length."""
    places = ops.reshape(ops.arange(length, dtype="int32"), (1, -1, 1))
    return nodes.as_function([node])(places, *[None] * len(node.input_tensors[1:]))[0][0, :, 0]


def _only_selects(nodes: Nodes, node: Any) -> bool:
    """Tell whether a node does nothing but take some positions, as a slice or a cropping does."""
    first, *others = node.input_tensors  # Keras may pass the mask as a second input
    shapes = [tuple(x.shape) for x in (first, *node.outputs)]
    owns = (getattr(node.operation, name, None) for name in ("weights", "activity_regularizer"))
    if list(map(len, shapes)) != [3, 3] or shapes[0][2] != shapes[1][2] or any(owns):
        return False
    if not node.arguments.args or any(x.dtype != "bool" for x in others):
        return False
    length, passes_masks = shapes[0][1] or _LONG, getattr(node.operation, "supports_masking", False)

    width = min(shapes[0][2] or 3, max(MOST_NUMBERS // (2 * length), 3))

    def by_the_node(x: Tensor) -> Tensor:
        mask = x[..., 0] > 0
        if passes_masks or compat.mask_of(first) is not None:
            compat.set_mask(x, mask)
        [made] = nodes.as_function([node])(x, *[mask] * len(others))
        return made

    def results(select: Callable[[Tensor], Tensor], count: int) -> list[np.ndarray]:
        """Return the values and the gradient, for numbers of any size that a layer might clip."""
        x, upstream = (
            ops.cast(numbers((2, n, width)) * np.exp(4 * numbers((2, n, width), 1)), first.dtype)
            for n in (length, count)
        )

        def function(sources: Tensors) -> tuple[Tensors, Tensors]:
            made = select(sources["x"])
            return {"y": made}, arrays.unpack(made, "")[1]  # with any mask, which we would drop

        found, made = autodiff.products(function, {"x": autodiff.detached(x)}, {"y": upstream})
        return list(map(on_host, (*made.values(), *found.values())))

    def compare() -> bool:
        places = _selected(nodes, node, length)
        ways = by_the_node, partial(ops.take, indices=places, axis=1)
        made, taken = (results(select, places.shape[0]) for select in ways)
        is_alike = places.shape[0] > 0 and len(made) == len(taken)
        return is_alike and all(map(partial(np.array_equal, equal_nan=True), made, taken))

    with suppress(CannotRun):
        return apart([node.operation], compare)
    return False


class Head:
    """Raises `CannotServe` if the model has none."""

    def __init__(self, model: Model, size: int) -> None:
        self._model, self.size, graph = model, size, compat.graph_of(model)
        if graph is None or not table.is_container(model) or model.activity_regularizer:
            raise CannotServe(
                "only a Functional or Sequential model shows where its head begins",
                "Make it one, as in `keras.Model(tokens, head(trunk(tokens)))`.",
            )
        if compat.has_code_around_call(model):
            raise CannotServe(
                "the model's own `__call__`, or a hook on it, may read all outputs at once",
                "Move that code into a layer.",
            )
        if [len(x.shape) for x in graph.outputs] != [3]:
            raise CannotServe(
                "the model needs one output, of the shape (rows, positions, classes)",
                "If its outputs are small, `recompute=True` is all that it needs.",
            )
        nodes, self._nodes = Nodes(graph, _training), list[Any]()
        # The nodes that only select positions. They act on the head's inputs instead.
        self._slices = list[Any]()
        tensors = {id(x): x for node in nodes.all for x in node.input_tensors}
        wide = set(map(id, graph.outputs))
        for node in (x for x in reversed(nodes.all) if wide.intersection(map(id, x.outputs))):
            try:
                _require_node_by_position(nodes, node, tensors)
            except _PositionsMeet:
                is_on_each_path = set(nodes.edges(self._nodes)[0]) <= set(map(id, node.outputs))
                if not (is_on_each_path and _only_selects(nodes, node)):
                    raise
                self._slices.insert(0, node)
            self._nodes.insert(0, node)
            weights = [v for x in members.layers_in([node.operation]) for v in x.weights]
            if all(len(v.shape) < 2 for v in weights):  # the projection comes earlier
                wide |= {id(x) for x in node.input_tensors if len(x.shape) == 3}
        inputs = [tensors[key] for key in nodes.edges(self._nodes)[0]]
        self.operations = [node.operation for node in self._nodes]
        self.trunk = keras.Model(graph.input, inputs, name=model.name)
        self._graph, self._mask_sources = graph, dict[tuple[bool, ...], list[int] | None]()

    def sample(self) -> Any:
        """Make up the model's outputs for four positions."""
        return self.as_outputs(*map(_made_up, self._graph.outputs))

    def as_outputs(self, tensor: Tensor) -> Any:
        return compat.outputs_of(self._graph, [tensor])

    def call(
        self, stock: Callable[..., Any], arguments: Any, keywords: Any, finish: Callable[..., Any]
    ) -> Any:
        """Stand in for the model's call, which returns `finish(the head, the head's inputs)`."""

        @backend.untraced
        def run_graph(graph: Any, _: Any, **options: Any) -> Any:
            hidden = keras.tree.flatten(self.trunk.call(*arguments, **keywords))
            for node in self._slices:
                places = _selected(Nodes(graph), node, ops.shape(hidden[0])[1])
                hidden = arrays.map_arrays(partial(ops.take, indices=places, axis=1), hidden)
            return self.as_outputs(finish(self._function(**options), hidden))

        with compat.wrap_graph(self._model, run_graph):
            return stock(*arguments, **keywords)

    def _function(self, operation_fn: Callable[[Any], Any] = lambda x: x) -> Callable[..., Tensor]:
        def applied(operation: Any) -> Any:
            if not any(operation is node.operation for node in self._slices):
                return operation_fn(operation)
            return lambda first, *_, **__: without_mask(first)

        run = Nodes(self._graph, applied).as_function(self._nodes)
        return setting(RECOMPUTES_BLOCKS, False)(lambda *hidden: run(*hidden)[0])

    def masks_passed(self, hidden: Sequence[Tensor]) -> list[Tensor] | None:
        """List the input's mask that the outputs get, if any. `None`: the head makes its own."""
        masks = list(map(compat.mask_of, hidden))
        kind = tuple(mask is not None for mask in masks)
        if any(len(mask.shape) != 2 for mask in masks if mask is not None):
            return None
        if kind not in self._mask_sources:
            self._mask_sources[kind] = self._find_mask_source(hidden, kind)
        places = self._mask_sources[kind]
        return None if places is None else [masks[place] for place in places]

    def _find_mask_source(self, hidden: Sequence[Tensor], kind: Sequence[bool]) -> list[int] | None:
        length = len(hidden) + 1
        masks = np.eye(length, dtype=bool)[:, None]
        specs = [((1, length, *x.shape[2:]), dtype_of(x)) for x in hidden]

        def compare() -> list[int] | None:
            given = [ops.ones(*spec) for spec in specs]
            for x, mask, has_mask in zip(given, masks, kind, strict=False):
                if has_mask:
                    compat.set_mask(x, ops.convert_to_tensor(mask))
            if (made := compat.mask_of(self._function(_training)(*given))) is None:
                return []
            return [
                i for i in range(len(hidden)) if np.array_equal(on_host(made), masks[i])
            ] or None

        with suppress(CannotRun):
            return apart(self.operations, compare, with_layers=False)
        return None
