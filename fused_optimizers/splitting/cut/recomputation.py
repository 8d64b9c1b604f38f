"""Run a function in micro-batches, and run each again for its gradient.

The outputs are joined, and no activation is kept (Gao et al. 2021, arXiv 2101.06983). The gradient
is the same operation on the function's vector-Jacobian product. So gradients of the inputs, and
gradients of gradients, need no code of their own.
"""

from collections.abc import Callable, Set
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

from keras import ops

from ...backends import Loop, Sum, autodiff, backend
from ...backends.base.autodiff import Gradient
from ...backends.base.loop import Contribution, LoopBody, Schedule, Totals
from ...backends.base.tensors import Tensors, dtype_of, is_float, widened
from ...protocols import Tensor
from ...shadowing import shadowed

# False where the blocks of `recompute` must run as they do without it.
RECOMPUTES_BLOCKS = ContextVar("recomputes_blocks", default=True)
# Makes the sum for the gradients of a function's values.
MakeSum = Callable[[Tensors], Sum]


class Result(NamedTuple):
    # Outputs with a row for each row; outputs that add up; and new values of the state.
    rows: Tensors
    sums: Tensors
    changes: Tensors


class Function:
    """Is a function of `values`, which each micro-batch gets whole, and of its own `rows`."""

    layers: list[Any]

    def __call__(self, values: Tensors, rows: Tensors, total: Sum | None = None) -> Result:
        """Run it. `total` is given if nothing will differentiate the result: see `products`."""
        raise NotImplementedError

    @property
    def seeds(self) -> Set[str]:
        """The keys of the values that are seeds."""
        raise NotImplementedError

    def first_value(self, key: str, like: Any) -> Tensor:
        """Return the start value for a change to something that `values` does not hold."""
        return ops.zeros(tuple(like.shape), like.dtype)

    def narrow_weights(self, values: Tensors) -> list[str]:
        """Return the keys of the values that are trainable, and have 16 bits."""
        return []

    def saved(self, values: Tensors) -> Tensors:
        """Pick, after a run, the values that a later run needs."""
        return values

    def replaying(self) -> AbstractContextManager[Any]:
        """Return a block in which it runs as it did the first time."""
        raise NotImplementedError


class Wrapper(Function):
    """Runs another function, and passes the questions about it on."""

    def __init__(self, function: Function) -> None:
        self.function, self.layers = function, function.layers

    @property
    def seeds(self) -> Set[str]:
        return self.function.seeds

    def first_value(self, key: str, like: Any) -> Tensor:
        return self.function.first_value(key, like)

    def replaying(self) -> AbstractContextManager[Any]:
        return self.function.replaying()


class VectorJacobianProduct(Wrapper):
    """Computes a function's gradients, and takes those of its outputs as further inputs.

    If it `keeps_results`, it gives the function's own results too.
    """

    def __init__(
        self,
        function: Function,
        sources: list[str],
        outputs: list[str],
        keeps_results: bool = False,
    ) -> None:
        super().__init__(function)
        self._sources, self.outputs, self._keeps_results = sources, outputs, keeps_results
        self._order: int = function._order + 1 if isinstance(function, VectorJacobianProduct) else 1

    def cotangent_key(self, output: str) -> str:
        return f"cotangent {self._order} of {output}"

    def __call__(self, values: Tensors, rows: Tensors, total: Sum | None = None) -> Result:
        tensors = values | rows

        def outputs(sources: Tensors) -> tuple[Tensors, Result]:
            given = tensors | sources
            result = self.function({k: given[k] for k in values}, {k: given[k] for k in rows})
            kept = result if self._keeps_results else Result({}, {}, result.changes)
            return result.rows | result.sums, kept

        found, kept = autodiff.products(
            outputs,
            {key: tensors[key] for key in self._sources},
            {key: tensors[self.cotangent_key(key)] for key in self.outputs},
            total,
        )
        by_row = {key: backend.dense(found.pop(key)) for key in rows if key in found}
        found = found if total else _each(widened, found)
        return Result(kept.rows | by_row, kept.sums | found, kept.changes)


def _each(function: Any, tensors: Tensors) -> Tensors:
    return {key: function(x) for key, x in tensors.items()}


class _Pass(LoopBody):
    def __init__(self, function: Function, total: Sum, is_differentiated: bool = False) -> None:
        self._function, self.sum, self.is_differentiated = function, total, is_differentiated
        self.seeds = function.seeds

    def run(self, state: Tensors, micro_batch: Tensors) -> Contribution:
        if self.is_differentiated:
            rows, sums, changes = self._function(state, micro_batch)
        else:
            result = self._function(state, _each(autodiff.detached, micro_batch), self.sum)
            rows, sums, changes = (_each(autodiff.constant, group) for group in result)
        return Contribution(Totals(sums, {}, {}), rows, changes)

    def first_value(self, key: Any, like: Any) -> Tensor:
        return self._function.first_value(key, like)


class Recomputation:
    def __init__(
        self, size: int, schedule: Schedule | None = None, make_sum: MakeSum = Sum
    ) -> None:
        self.size, self._schedule, self._make_sum = size, schedule, make_sum

    def __call__(self, function: Function, values: Tensors, rows: Tensors) -> Result:
        if self._schedule or not autodiff.differentiates_loops:
            return self.with_gradient(function, values, rows)
        # Through float32 copies, the gradients of 16-bit weights add up in float32.
        values = values | {key: widened(values[key]) for key in function.narrow_weights(values)}
        body = _Pass(function, Sum(values), is_differentiated=True)
        totals, joined, changes = Loop(rows, self.size).scan(body, values)
        return Result(joined, totals.gradients, changes)

    def one_pass(self, function: Function, values: Tensors, rows: Tensors) -> Result:
        """Run the function over all micro-batches, without a gradient."""
        body, values = _Pass(function, self._make_sum(values)), _each(autodiff.detached, values)
        loop = Loop(_each(autodiff.detached, rows), self.size, self._schedule)
        totals, joined, changes = loop.scan(body, values)
        return Result(joined, totals.gradients, changes)

    def forward(self, function: Function, values: Tensors, rows: Tensors) -> tuple[Result, Tensors]:
        """Return the result, and what else `backward` needs among its values."""
        return self.one_pass(function, values, rows), {}

    def backward(
        self,
        function: Function,
        sources: list[str],
        values: Tensors,
        rows: Tensors,
        cotangents: Result,
    ) -> Result:
        """Return the gradients of the sources, given those of some outputs."""
        product = VectorJacobianProduct(function, sources, [*cotangents.rows, *cotangents.sums])
        by_row, whole = (
            {product.cotangent_key(k): x for k, x in xs.items()} for xs in cotangents[:2]
        )
        return self.with_gradient(product, values | whole, rows | by_row)

    def with_gradient(self, function: Function, values: Tensors, rows: Tensors) -> Result:
        weights: Tensors = {}
        with autodiff.watching(function.layers, weights):
            result, notes = self.forward(function, values, rows)
        saved = weights | function.saved(values) | rows
        gradient = partial(self._gradient, function, list(rows), list(result.rows))
        return attached(result, saved, notes, gradient)

    @backend.untraced
    def _gradient(
        self,
        function: Function,
        inputs: list[str],
        outputs: list[str],
        sources: list[str],
        saved: Tensors,
        cotangents: Tensors,
    ) -> Tensors:
        values, rows = _parted(saved, inputs)
        whole, by_row = _parted(cotangents, outputs)
        with function.replaying():
            found = self.backward(function, sources, values, rows, Result(by_row, whole, {}))
        return found.rows | {k: ops.cast(x, dtype_of(saved[k])) for k, x in found.sums.items()}


class InOnePart(Recomputation):
    """Runs the function on all its rows at once. It saves only the activations in between."""

    def __init__(self, make_sum: MakeSum) -> None:
        super().__init__(0, None, make_sum)

    def one_pass(self, function: Function, values: Tensors, rows: Tensors) -> Result:
        body = _Pass(function, self._make_sum(values))

        def run(values: Tensors, rows: Tensors) -> Result:
            with shadowed(body.sum, held=(sums := Tensors())):
                part = body.run(_each(autodiff.detached, values), rows)
                body.sum.add(part.values.gradients)
            sums = {key: ops.cast(x, dtype_of(values[key])) for key, x in sums.items()}
            return Result(part.rows, sums, part.changes)

        if not isinstance(function, VectorJacobianProduct):
            return run(values, rows)
        cotangent = (values | rows)[function.cotangent_key(function.outputs[0])]
        return autodiff.after(cotangent, run, values, rows)


def _parted(tensors: Tensors, keys: list[str]) -> tuple[Tensors, Tensors]:
    """Divide the tensors into those under other keys, and those under these."""
    others = {k: x for k, x in tensors.items() if k not in keys}
    return others, {k: tensors[k] for k in keys if k in tensors}


def attached(result: Result, saved: Tensors, notes: Tensors, gradient: Any) -> Result:
    """Give the result a gradient. `gradient` is a `Gradient` that first takes the sources' keys."""
    sources = autodiff.sources(saved)
    outputs = {key: x for key, x in (result.rows | result.sums).items() if is_float(x)}
    if not (sources and outputs):
        return result
    of_sources: Gradient = partial(gradient, list(sources))
    outputs = autodiff.attach(outputs, sources, saved | notes, of_sources)
    rows, sums = ({key: outputs.get(key, x) for key, x in xs.items()} for xs in result[:2])
    return Result(rows, sums, result.changes)
