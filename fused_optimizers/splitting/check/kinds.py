"""Tell which calls are of one kind, so that thirty equal blocks need one trial."""

import inspect
from collections.abc import Sequence
from functools import partial
from typing import Any

import keras
import numpy as np

from ... import compat
from ...backends.base.tensors import dtype_of
from ...model import members
from ..cut import arrays
from ..cut.forward import Forward


def parts_of(callees: Sequence[Any]) -> list[Any]:
    """List the callees, the layers at any depth in them, and the operations of their graphs."""
    layers = members.layers_in(callees)
    graphs = filter(None, map(compat.graph_of, layers))
    operations = (node.operation for graph in graphs for node in compat.nodes_of(graph))
    return list({id(x): x for x in (*callees, *layers, *operations)}.values())


class _Same:
    """Is equal only for the very same object, which it keeps alive."""

    def __init__(self, thing: Any) -> None:
        self.thing = thing

    def __hash__(self) -> int:
        return id(self.thing)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.thing is self.thing


def _summary(own: dict[int, int], thing: Any, depth: int = 6) -> Any:
    """Return what decides how a value acts in a call. `own` numbers the parts and the weights."""
    inner = partial(_summary, own, depth=depth - 1)
    if id(thing) in own:
        return "own", own[id(thing)]
    if isinstance(thing, (*members.PLAIN, np.generic, arrays.Slot)):
        return type(thing), thing
    if not depth or isinstance(thing, keras.Operation | keras.Variable):
        return _Same(thing)
    if isinstance(thing, keras.initializers.Initializer | keras.random.SeedGenerator):
        return type(thing)
    if isinstance(thing, dict | list | tuple) and len(thing) <= 1000:
        return tuple(map(inner, thing.items() if isinstance(thing, dict) else thing))
    if isinstance(thing, np.ndarray):
        return thing.shape, thing.dtype.str, hash(thing.tobytes())
    if isinstance(thing, slice | keras.KerasTensor):
        return str(getattr(thing, "shape", thing))
    if inspect.ismethod(thing):
        return inner((thing.__func__, thing.__self__))
    if inspect.isfunction(thing) and not compat.is_of_keras(thing):
        cells = [getattr(x, "cell_contents", None) for x in thing.__closure__ or ()]
        # A container in a closure is shared with other code, so its present entries say nothing.
        held = (_Same(x) if isinstance(x, dict | list) else inner(x) for x in cells)
        defaults = inner((thing.__defaults__, thing.__kwdefaults__))
        return _Same(thing.__code__), _Same(thing.__globals__), defaults, *held
    if compat.is_of_keras(thing) and not inspect.isfunction(thing):
        return type(thing), inner(getattr(thing, "__dict__", None))
    return _Same(thing)


def _wiring(own: dict[int, int], graph: Any) -> Any:
    """Return which node takes which tensor, and with which constants."""
    nodes = compat.nodes_of(graph)
    tensors = [*graph.inputs, *(x for node in nodes for x in node.outputs)]
    own = own | {id(x): -place for place, x in enumerate(tensors, 1)}
    calls = [(node.operation, node.arguments.args, node.arguments.kwargs) for node in nodes]
    return tuple(_summary(own, x) for x in (*calls, list(graph.outputs)))


def kind_of(parts: Sequence[Any]) -> Any:
    """Return a key that is equal for layers with equal code, settings and members."""
    weights = [v for x in parts if isinstance(x, keras.Layer) for v in members.own_weights(x)]
    own = {id(x): place for place, x in enumerate((*parts, *weights))}
    return (
        tuple((type(x), _summary(own, compat.settings_of(x))) for x in parts),
        tuple(_wiring(own, graph) for graph in filter(None, map(compat.graph_of, parts))),
        tuple((tuple(v.shape), v.dtype, v.trainable) for v in weights),
    )


def signature_of(forward: Forward, cut: Sequence[str] = ()) -> Any:
    """Return a key for a call's constants, shapes and dtypes, but not for the rows in `cut`."""
    leaves = keras.tree.flatten_with_path(forward.form)
    given = tuple((path, _summary({}, x)) for path, x in leaves if x is not None)
    shapes = tuple((tuple(x.shape)[k in cut :], dtype_of(x)) for k, x in forward.inputs.items())
    return given, shapes, forward.training
