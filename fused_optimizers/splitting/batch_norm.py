"""The large batch's BatchNormalization, from micro-batches.

Rows meet only in a layer's mean and variance, which are tiny. So each call of a layer has two
tables with an entry for each micro-batch: its moments, and its gradient for the pooled ones. In the
forward passes, a micro-batch normalises by the others' stored moments and its own fresh ones. In
the backward passes the moments stay fixed, and it carries the others' stored gradients into its own
rows. The large batch's values are the fixed point. Each pass makes at least one more layer exact:
the moments from the first layer on, the gradients from the last.

Entries are replaced as a pass goes. Replacing them all between passes diverges.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from enum import Enum, auto
from functools import partial
from itertools import count, takewhile
from typing import Any, Literal, NoReturn

import keras
import numpy as np
from keras import ops

from .. import compat
from ..backends import Loop, Sum, autodiff, backend, devices
from ..backends.base import loop as base
from ..backends.base.tensors import Tensors, dtype_of
from ..model import members
from ..protocols import Model, Tensor
from ..shadowing import setting
from .cut.forward import Forward
from .cut.recomputation import (
    RECOMPUTES_BLOCKS,
    Function,
    Recomputation,
    Result,
    VectorJacobianProduct,
    Wrapper,
    attached,
)

# The most passes that the user allows.
Passes = int | Literal["exact"]
_INDEX = "micro-batch"
_ROUNDING_OF_16_BITS = {"float16": 2.0**-10, "bfloat16": 2.0**-7}


def served(model: Model, layers: Sequence[Any], passes: int | str) -> list[Any]:
    """List the BatchNormalization layers that may train in a cut call."""
    norms = [x for x in layers if isinstance(x, keras.layers.BatchNormalization) and x.trainable]
    if passes == 1:
        return norms
    is_spread = devices.replicas(model) > 1
    norms = [x for x in norms if not compat.has_own_moments(x)]  # which may not pool
    return [x for x in norms if not (getattr(x, "renorm", False) or (x.synchronized and is_spread))]


class _PerCall(Enum):
    """Names the tensors that each call of a BatchNormalization has. Calls count from 0."""

    # The two tables.
    MOMENTS = auto()
    GRADIENTS = auto()
    # The pooled mean and variance, and the number of values behind them.
    POOLED = auto()
    COUNT = auto()
    # A micro-batch's share of the moments, and a zero whose gradient is its entry in `GRADIENTS`.
    SHARE = auto()
    PROBE = auto()

    def key(self, call: int) -> str:
        return f"{self.name} {call:04}"

    def calls_in(self, tensors: Tensors) -> list[int]:
        return list(takewhile(lambda call: self.key(call) in tensors, count()))

    def among(self, tensors: Tensors) -> Tensors:
        return {key: tensors[key] for key in map(self.key, self.calls_in(tensors))}


_MOMENTS, _GRADIENTS, _POOLED, _COUNT, _SHARE, _PROBE = _PerCall


class _Pooled(Wrapper):
    """Runs a call so that its BatchNormalization uses the statistics of all micro-batches."""

    def __init__(self, forward: Forward, loop: base.Loop) -> None:
        super().__init__(forward)
        self.forward, self.loop, self._layers = forward, loop, forward.batch_norms
        self._table_keys: set[str] = set()
        # Each micro-batch advances the moving statistics from the call's values, and the last wins.
        forward.advance_once |= set(map(forward.key_of, members.state_of(self._layers)))

    def saved(self, values: Tensors) -> Tensors:
        return self.forward.saved(values)

    def blank(self, entry: Any) -> Tensor:
        return ops.zeros((self.loop.count, *entry.shape[-2:]), dtype_of(entry))

    def first_value(self, key: str, like: Any) -> Tensor:
        return self.blank(like) if key in self._table_keys else super().first_value(key, like)

    def is_own(self, values: Tensors) -> Tensor:
        """Return a mask for the running micro-batch's entry of a table."""
        return ops.equal(ops.arange(self.loop.count, dtype="int32"), values[_INDEX])[:, None, None]

    def __call__(self, values: Tensors, rows: Tensors, total: Sum | None = None) -> Result:
        tables: Tensors = {}
        is_own = self.is_own(values)

        @backend.untraced
        def moments(
            layer: Any, _: Any, inputs: Tensor, mask: Tensor | None
        ) -> tuple[Tensor, Tensor]:
            key, own = _MOMENTS.key(len(tables)), self._moments(inputs, mask, layer.axis)
            table = ops.where(is_own, own, values[key] if key in values else self.blank(own))
            tables[key] = autodiff.constant(table)
            mean, variance = ops.unstack(_pool(table))
            return mean, variance

        with _with_moments(self.forward, moments):
            result = self.forward(values, rows)
        self._table_keys.update(tables)
        changes = result.changes | tables | {_INDEX: values[_INDEX] + 1}
        return Result(result.rows, result.sums, changes)

    def _moments(self, inputs: Tensor, mask: Tensor | None, axis: int) -> Tensor:
        """Return each channel's count, mean and variance. Squares are taken around the mean."""

        def total(x: Tensor) -> Tensor:
            return self.loop.over_devices(_total(x, mask, axis))

        sums = total(inputs)
        if mask is None:
            each = ops.cast(ops.size(inputs) // inputs.shape[axis] * self.loop.devices, sums.dtype)
            count = ops.ones_like(sums) * each
        else:
            count = total(ops.ones_like(inputs))
        mean = sums / ops.maximum(count, 1)
        variance = total(ops.square(inputs - _along(mean, inputs, axis))) / ops.maximum(count, 1)
        return ops.stack([count, mean, variance])


def _with_moments(forward: Forward, moments: Callable[..., Any]) -> ExitStack:
    stack = ExitStack()
    # A block's second run would miss these moments.
    stack.enter_context(setting(RECOMPUTES_BLOCKS, False))
    for layer in forward.batch_norms:
        stack.enter_context(compat.wrap_moments(layer, partial(moments, layer)))
    return stack


def _total(x: Tensor, mask: Tensor | None, axis: int) -> Tensor:
    """Return the sum for each channel."""
    x = x if mask is None else ops.where(ops.cast(ops.expand_dims(mask, -1), "bool"), x, 0)
    return ops.sum(x, [i for i in range(len(x.shape)) if i != axis % len(x.shape)])


def _along(by_channel: Tensor, like: Tensor, axis: int) -> Tensor:
    rank = len(like.shape)
    return ops.reshape(by_channel, [-1 if i == axis % rank else 1 for i in range(rank)])


def _pool(table: Tensor) -> Tensor:
    """Return the mean and variance of all entries' rows together."""
    counts, means, variances = table[:, 0], table[:, 1], table[:, 2]
    shares = counts / ops.maximum(ops.sum(counts, 0), 1)
    mean = ops.sum(shares * means, 0)
    return ops.stack([mean, ops.sum(shares * (variances + ops.square(means - mean)), 0)])


def _fixed(values: Tensors) -> Tensors:
    """Pool each table of moments, and count the values behind it."""
    tables = list(enumerate(_MOMENTS.among(values).values()))
    counts = {_COUNT.key(call): ops.maximum(ops.sum(x[:, 0], 0), 1) for call, x in tables}
    return counts | {_POOLED.key(call): _pool(x) for call, x in tables}


class _Given(Wrapper):
    """Runs a call whose BatchNormalization layers find their pooled moments among its values.

    For the calls in `wanted` it also returns this micro-batch's share of the first two moments
    around that mean. With `loop`, the gradient of the moments flows through those shares.
    """

    def __init__(
        self, forward: Forward, wanted: Sequence[int], loop: base.Loop | None = None
    ) -> None:
        super().__init__(forward)
        self._forward, self._wanted, self._loop = forward, set(wanted), loop

    def saved(self, values: Tensors) -> Tensors:
        return self._forward.saved(values)

    def __call__(self, values: Tensors, rows: Tensors, total: Sum | None = None) -> Result:
        shares, numbers = Tensors(), count()

        @backend.untraced
        def moments(layer: Any, _: Any, inputs: Tensor, mask: Tensor | None) -> Any:
            used = values[_POOLED.key(call := next(numbers))]
            if call in self._wanted:
                offsets = inputs - _along(used[0], inputs, layer.axis)
                totals = [_total(x, mask, layer.axis) for x in (offsets, offsets * offsets)]
                shares[_SHARE.key(call)] = share = ops.stack(totals) / values[_COUNT.key(call)]
            if self._loop:
                shares[_SHARE.key(call)] = share = self._loop.over_devices(share)
                used = used + (share - autodiff.constant(share)) + values[_PROBE.key(call)]
            return used[0], used[1]

        with _with_moments(self._forward, moments):
            result = self._forward(values, rows)
        return Result(result.rows, result.sums | shares, result.changes)


class _PooledVectorJacobianProduct(Wrapper):
    """Adds to the vector-Jacobian product what other micro-batches pass through the statistics."""

    def __init__(
        self, pooled: _Pooled, calls: list[int], sources: list[str], outputs: list[str]
    ) -> None:
        probes, shares = (list(map(kind.key, calls)) for kind in (_PROBE, _SHARE))
        given = _Given(pooled.forward, calls, pooled.loop)
        self.product = VectorJacobianProduct(given, sources + probes, outputs + shares)
        super().__init__(self.product)
        self._pooled, self._calls = pooled, calls

    def __call__(self, values: Tensors, rows: Tensors, total: Sum | None = None) -> Result:
        is_own, added = self._pooled.is_own(values), {}
        for call in self._calls:
            others = ops.sum(ops.where(is_own, 0, values[_GRADIENTS.key(call)]), 0)
            added[self.product.cotangent_key(_SHARE.key(call))] = others
            added[_PROBE.key(call)] = ops.zeros_like(others)
        result = self.product(values | added, rows, total)
        for call in self._calls:
            entry = result.sums.pop(_PROBE.key(call), added[_PROBE.key(call)])
            table = _GRADIENTS.key(call)
            result.changes[table] = ops.where(is_own, entry, values[table])
        result.changes[_INDEX] = values[_INDEX] + 1
        return result


def _layer_by_layer(forward: Forward, values: Tensors, rows: Tensors, size: int) -> Tensors:
    """Compute the outputs with one cut call for each layer. It is slow, but has any gradient."""
    for call, key in enumerate(_POOLED.among(values)):
        with forward.replaying():
            result = Recomputation(size)(_Given(forward, [call]), values, rows)
        shift, square = ops.unstack(result.sums[_SHARE.key(call)])
        values = values | {key: ops.stack([values[key][0] + shift, square - ops.square(shift)])}
    with forward.replaying():
        result = Recomputation(size)(_Given(forward, []), values, rows)
    return result.rows | result.sums


def _detached(tensors: Tensors) -> Tensors:
    """Detach the tensors before a loop, or TensorFlow's tape would keep each turn's results."""
    return {key: autodiff.detached(x) for key, x in tensors.items()}


def _change(old: Tensors, new: Tensors) -> Tensor:
    """Return the largest relative change of a table's counts, means, variances or gradients."""

    def of(key: str) -> Tensor:
        change, size = (ops.sum(ops.square(x), (0, 2)) for x in (new[key] - old[key], new[key]))
        return ops.max(ops.cast(ops.divide_no_nan(change, size), "float32"))

    return ops.sqrt(ops.max(ops.stack(list(map(of, old)))))


def _rounding(layers: Sequence[Any], calls: int) -> float:
    """Return the relative change that is only rounding. Each layer amplifies earlier ones'.

    For the 49 layers of ResNet50V2 in float32 this is 3e-4. There, reversing the rows of the large
    batch changes its own gradient by 6e-3.
    """
    dtypes = {layer.compute_dtype for layer in layers}
    own = np.finfo("float64" if dtypes == {"float64"} else "float32").eps
    of_16_bits = (_ROUNDING_OF_16_BITS.get(dtype, 0) for dtype in dtypes)
    return float(max(own * min(max(calls, 3), 64) ** 2, *of_16_bits))


class _InPasses(Recomputation):
    """Makes n passes forward and n - 1 backward. Only the last takes the weights' gradients."""

    def __init__(self, pooled: _Pooled, size: int, passes: Passes) -> None:
        super().__init__(size)
        self._pooled, self._passes = pooled, passes

    def _repeat(
        self,
        advance: Callable[[Any], tuple[Any, Tensors, Tensors]],
        value: Any,
        calls: int,
        less: int,
    ) -> Any:
        """Repeat a pass until the tables settle. `advance` also gives the old and new tables."""
        most, rounding = self._passes, _rounding(self._pooled.forward.batch_norms, calls)

        def turn(carried: tuple[Any, Any]) -> tuple[Any, Any]:
            self._pooled.forward.host.rewind()
            last, change = carried
            value, old, new = advance(last)
            if most != "exact":
                return (value, change), False
            # The changes shrink by about one factor, which foretells the next. A batch that has
            # overflowed gives NaN, and no further pass would mend that.
            before, change = change, _change(old, new)
            to_come = change * change / ops.maximum(before, change)
            return (value, change), ops.logical_not(to_come > rounding)

        times = calls if most == "exact" else min(most - less, calls)
        start = value, ops.zeros((), "float32")
        return self._pooled.loop.repeat(turn, start, times)[0] if times else value

    def forward(self, function: Function, values: Tensors, rows: Tensors) -> tuple[Result, Tensors]:
        values, rows = _detached(values), _detached(rows)

        def advance(last: Result) -> tuple[Result, Tensors, Tensors]:
            old = _MOMENTS.among(last.changes)
            result = self.one_pass(function, values | old, rows)
            return result, old, result.changes

        first = self.one_pass(function, values, rows)
        result = self._repeat(advance, first, len(_MOMENTS.among(first.changes)), 1)
        return result, _MOMENTS.among(result.changes)

    def backward(
        self,
        function: Function,
        sources: list[str],
        values: Tensors,
        rows: Tensors,
        cotangents: Result,
    ) -> Result:
        if not (calls := _MOMENTS.calls_in(values)):
            return Recomputation(self.size).backward(function, sources, values, rows, cotangents)
        outputs = [*cotangents.rows, *cotangents.sums]
        some, last = (
            _PooledVectorJacobianProduct(self._pooled, calls, s, outputs) for s in ([], sources)
        )
        by_row, whole = (
            {last.product.cotangent_key(k): x for k, x in xs.items()} for xs in cotangents[:2]
        )
        given = values | whole | _fixed(values), rows | by_row
        values, rows = map(_detached, given)

        def advance(old: Tensors) -> tuple[Tensors, Tensors, Tensors]:
            new = _GRADIENTS.among(self.one_pass(some, values | old, rows).changes)
            return new, old, new

        blank = {_GRADIENTS.key(c): ops.zeros_like(values[_MOMENTS.key(c)][:, 1:]) for c in calls}
        tables = self._repeat(advance, blank, len(calls), 2)
        self._pooled.forward.host.rewind()
        result = self.one_pass(last, values | tables, rows)
        keys = {key: last.product.cotangent_key(key) for key in outputs}
        second = partial(self._second_order, sources, keys, list(rows))
        return attached(result, given[0] | given[1], {}, second)

    @backend.untraced
    def _second_order(
        self,
        first_sources: list[str],
        cotangent_keys: dict[str, str],
        by_row: list[str],
        sources: list[str],
        saved: Tensors,
        cotangents: Tensors,
    ) -> Tensors:
        """Take the gradient of the gradient, as for a penalty. The passes cannot give it."""
        given = _detached(saved)
        skipped = set(cotangent_keys.values())

        def outputs(tensors: Tensors, chosen: Tensors) -> tuple[Tensors, None]:
            used = {key: x for key, x in (tensors | chosen).items() if key not in skipped}
            rows = {key: used.pop(key) for key in by_row if key in used}
            return _layer_by_layer(self._pooled.forward, used, rows, self.size), None

        def gradients(chosen: Tensors) -> tuple[Tensors, None]:
            tensors = given | chosen
            found, _ = autodiff.products(
                partial(outputs, tensors),
                {key: tensors[key] for key in first_sources},
                {key: tensors[name] for key, name in cotangent_keys.items()},
            )
            return {
                k: ops.cast(x, dtype_of(cotangents[k])) for k, x in found.items() if k in cotangents
            }, None

        found, _ = autodiff.products(gradients, {key: given[key] for key in sources}, cotangents)
        constants = {key: autodiff.constant(x) for key, x in found.items()}
        return attached(Result({}, constants, {}), saved, {}, _refuse).sums


def _refuse(*_: Any) -> NoReturn:
    raise ValueError(
        "`split_batches` gives gradients up to the second order through a training "
        "BatchNormalization. Freeze that layer, or use LayerNormalization in its place."
    )


def in_passes(
    forward: Forward, values: Tensors, rows: Tensors, size: int, passes: Passes
) -> Result:
    pooled = _Pooled(forward, Loop(rows, size))
    values = values | {_INDEX: ops.zeros((), "int32")}
    return _InPasses(pooled, size, passes).with_gradient(pooled, values, rows)
