"""`recompute`: find a model's blocks, and run each again for its gradient.

Only what passes between blocks is kept (Chen et al. 2016, arXiv 1604.06174). A block is a layer, or
a stretch of a graph's nodes. It runs as a cut call of one part, so its rows may meet.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, groupby
from typing import Any, Self

import keras

from .. import compat
from ..backends import autodiff, backend
from ..backends.base.tensors import has_rows, is_float
from ..model import members
from ..shadowing import setting
from .check.checker import Checker
from .check.verdict import label
from .cut.forward import WholeForward
from .cut.nodes import Nodes, Values, inputs_of, run_graph
from .cut.recomputation import RECOMPUTES_BLOCKS, InOnePart, MakeSum

# More nodes than the branch of any usual residual block has.
_LONGEST_BRANCH = 24


@dataclass(frozen=True, eq=False)
class Stretch:
    """Consecutive nodes of the graph of `owner`."""

    owner: Any
    nodes: Sequence[Any]


def block_label(block: Any) -> str:
    if not isinstance(block, Stretch):
        return label(block)
    return f"'{block.nodes[0].operation.name}' to '{block.nodes[-1].operation.name}'"


# Finding them


def find(roots: Sequence[Any]) -> list[Any]:
    """List the blocks in these layers. Where nothing repeats, each large layer is one."""
    found = [block for root in roots for block in _blocks_in(root)]
    return found or [x for root in roots for x in _outermost(root)]


def _outermost(layer: Any) -> list[Any]:
    """List the large layers. A nested model gives those of its own, if it has any."""
    parts = _large_parts(layer)
    return [x for part in parts for x in (compat.graph_of(part) and _outermost(part)) or [part]]


def _large_parts(layer: Any) -> list[Any]:
    """List the layers directly inside this one that keep activations of their own."""
    if graph := compat.graph_of(layer):
        parts = [node.operation for node in compat.nodes_of(graph)]
        holders = [x for x in parts if len(members.layers_in([x])) > 1]
        return [x for x in holders if isinstance(x, keras.Model) or not compat.is_of_keras(x)]
    parts = members.layers_in([layer])[1:]
    deeper = {id(x) for part in parts for x in members.layers_in([part])[1:]}
    return [
        x
        for x in parts
        if id(x) not in deeper and (len(members.layers_in([x])) > 1 or _is_large_by_itself(x))
    ]


def _is_large_by_itself(layer: Any) -> bool:
    """Tell whether its code is not Keras's, and it is no norm, whose weights are all vectors."""
    is_norm = {len(v.shape) < 2 for v in layer.weights} == {True}
    return not is_norm and (hasattr(layer, "module") or not compat.is_of_keras(layer))


def _blocks_in(layer: Any) -> list[Any]:
    """List the repeated parts. One that holds more blocks itself, like a tower, gives those."""
    parts, found = _large_parts(layer), {}
    repeats = Counter(map(type, parts))
    for part in parts:
        inner = _blocks_in(part)
        found[id(part)] = [part] if repeats[type(part)] >= max(len(inner), 2) else inner
    blocks = [block for each in found.values() for block in each]
    return blocks + _stretches(layer, lambda x: bool(found.get(id(x))))


def _size(tensor: Any) -> int:
    return math.prod(size or 64 for size in tensor.shape[1:]) if is_float(tensor) else 0


def _stretches(layer: Any, has_blocks: Callable[[Any], bool]) -> list[Stretch]:
    """Divide a flat graph at its narrow points, into stretches that are worth recomputing."""
    if not (graph := compat.graph_of(layer)):
        return []
    nodes = Nodes(graph)
    sizes = {id(x): _size(x) for node in nodes.all for x in node.outputs}
    last = {key: place for place, node in enumerate(nodes.all) for key in inputs_of(node)}
    ending = Counter(place for key, place in last.items() if sizes.get(key))
    begun = [sum(bool(sizes[id(x)]) and id(x) in last for x in n.outputs) for n in nodes.all]
    # How many activations pass each point between two nodes.
    widths = list(accumulate(number - ending[place] for place, number in enumerate(begun)))
    # With n narrow points, stretches of sqrt(n) parts need the least memory.
    least = max(math.sqrt(sum(width <= 1 for width in widths)), 3)
    found, start = [], 0
    for place, node in enumerate(nodes.all[:-1]):  # the gradient needs the last nodes at once
        inner = members.layers_in([node.operation])
        if has_blocks(node.operation) or any(isinstance(x, keras.layers.Embedding) for x in inner):
            start = place + 1
            continue
        before = widths[start - 1] if start else 1
        if widths[place] > max(
            before, min(widths[place : place + _LONGEST_BRANCH][:-1], default=0)
        ):
            continue
        part = nodes.all[start : place + 1]
        held = sum(
            sizes[id(x)] * max(len(members.layers_in([each.operation])), 1)
            for each in part
            for x in each.outputs
        )
        if held and held >= least * sum(sizes[key] for key in nodes.edges(part)[1]):
            found.append(Stretch(layer, part))
            start = place + 1
    return found


# Running them


class RecomputedBlocks(ExitStack):
    """Hooks the blocks for one step, so that each of their calls runs again for its gradient."""

    def __init__(self, blocks: Sequence[Any], checker: Checker, make_sum: MakeSum) -> None:
        super().__init__()
        self._blocks, self.checker, self._make_sum = blocks, checker, make_sum
        stretches = [x for x in blocks if isinstance(x, Stretch)]
        self._stretch_of = {id(node): x for x in stretches for node in x.nodes}
        self._owners = {id(x.owner): x.owner for x in stretches}
        # Gives a scope in which a second run finds other hooks as they are now.
        self.as_now: Callable[[], Callable[[], AbstractContextManager[Any]]] = lambda: ExitStack

    def __enter__(self) -> Self:
        self.enter_context(autodiff.around_the_step())
        for layer in (x for x in self._blocks if not isinstance(x, Stretch)):
            call = partial(self._call, [layer], True)
            self.enter_context(compat.wrap_call(layer, call, autodiff.caller))
        run = backend.untraced(partial(run_graph, apply=self.apply))
        for layer in self._owners.values():
            self.enter_context(compat.wrap_graph(layer, run, autodiff.caller))
        return self

    def apply(self, nodes: Nodes, some: Sequence[Any], values: Values) -> None:
        """Run some nodes of a graph. Those that belong to one stretch are recomputed together."""
        for stretch, group in groupby(some, lambda node: self._stretch_of.get(id(node))):
            part = list(group)
            (inputs, outputs), call = nodes.edges(part), nodes.as_function(part)
            if stretch:
                call = partial(self._call, [node.operation for node in part], False, call)
            values.update(zip(outputs, call(*(values[key] for key in inputs)), strict=True))

    @backend.untraced
    def _call(
        self,
        callees: list[Any],
        in_call: bool,
        stock: Callable[..., Any],
        /,
        *arguments: Any,
        **keywords: Any,
    ) -> Any:
        if compat.is_symbolic() or not RECOMPUTES_BLOCKS.get():
            return stock(*arguments, **keywords)
        # As a decorator, the scope also holds for the second run. No block in it runs a third time.
        call = setting(RECOMPUTES_BLOCKS, False)(stock)
        forward = WholeForward(callees, call, (arguments, keywords), in_call)
        has_inputs = any(map(has_rows, forward.inputs.values()))
        if not has_inputs or (verdict := self.checker.of_block(forward)).cause:
            return stock(*arguments, **keywords)
        forward.read_directly(verdict)
        forward.around_replay = self.as_now()
        inputs = {key: autodiff.as_rows(x) for key, x in forward.inputs.items()}
        run = InOnePart(self._make_sum)
        return forward.finish(run.with_gradient(forward, forward.values(verdict.reads), inputs))
