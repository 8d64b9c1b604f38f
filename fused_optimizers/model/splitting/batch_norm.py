"""The large batch's BatchNormalization, from micro-batches.

Rows meet only in a layer's mean and variance, which are tiny. So each call of a layer has two
tables with an entry for each micro-batch: its moments, and its gradient for the pooled ones. A
micro-batch normalises by the others' stored moments and its own fresh ones, and carries the others'
stored gradients into its own rows. The large batch's values are the fixed point. Each pass makes at
least one more layer exact: the moments from the first layer on, the gradients from the last.

Entries are replaced as a pass goes. Replacing them all between passes diverges.
"""

import numbers
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Literal, NoReturn

import keras
from keras import ops

from ... import compat
from ...backends import Loop, autodiff, backend
from ...backends.base import loop as base
from ...backends.base.loop import Tensors, dtype_of
from ...protocols import Tensor
from ...shadowing import wrapped
from .forward import Forward
from .recompute import Function, Recomputation, Result, VectorJacobianProduct, Wrapper, attached
from .warn_once import WarnOnce

Passes = int | Literal["exact"]
# The relative change of a table below which only rounding is left.
_SETTLED = {"float32": 1e-6, "float64": 1e-14}
_INDEX, _MOMENTS, _GRADIENTS = "micro-batch", "moments ", "gradients "


def check_passes(passes: Any) -> Passes:
    if isinstance(passes, str) and passes == "exact":
        return "exact"
    if isinstance(passes, bool) or not isinstance(passes, numbers.Integral) or int(passes) < 1:
        raise ValueError(
            '`batch_norm_passes` must be an integer >= 1, or "exact". '
            f"Received: batch_norm_passes={passes!r}"
        )
    return int(passes)


def training_layers(layers: Sequence[Any]) -> list[Any]:
    return [x for x in layers if isinstance(x, keras.layers.BatchNormalization) and x.trainable]


def check_layers(layers: Sequence[Any]) -> None:
    for layer in training_layers(layers):
        if getattr(layer, "renorm", False):
            raise ValueError(
                f"`batch_norm_passes` does not support `renorm=True`, which '{layer.name}' has. "
                "It is not needed where the statistics are the large batch's: switch it off."
            )


@contextmanager
def warning(layers: Sequence[Any], warner: WarnOnce) -> Iterator[None]:
    """Around calls in which each micro-batch has statistics of its own."""
    training: dict[str, None] = {}

    @backend.untraced
    def call(name: str, stock: Callable[..., Any], *given: Any, **keywords: Any) -> Any:
        if keywords.get("training"):
            training[name] = None
        return stock(*given, **keywords)

    with ExitStack() as stack:
        for layer in training_layers(layers) if warner.is_due("BatchNormalization") else ():
            stack.enter_context(wrapped(layer, "call", partial(call, layer.name)))
        yield
    if training:
        warner.warn(describe(list(training)), "BatchNormalization")


def describe(names: list[str]) -> str:
    listed = ", ".join(names[:5]) + ", ..." * (len(names) > 5)
    return (
        "BatchNormalization couples rows: each micro-batch is normalised by its own statistics, "
        f"so training is not the large batch's: {listed}. Use GroupNormalization or "
        "LayerNormalization, freeze it, or give `split_batches` the option "
        '`batch_norm_passes=3`, or `"exact"`.'
    )


def _tables(tensors: Tensors, *kinds: str) -> Tensors:
    return {key: x for key, x in tensors.items() if key.startswith(kinds)}


class _Pooled(Wrapper):
    """A call whose BatchNormalization layers use the statistics of all micro-batches."""

    def __init__(self, forward: Forward, loop: base.Loop) -> None:
        super().__init__(forward)
        self.forward, self.loop, self._layers = forward, loop, training_layers(forward.layers)
        # Each micro-batch advances the moving statistics from the call's values, and the last wins.
        moving = (v for layer in self._layers for v in compat.own_weights(layer)[1])
        forward.advance_once |= set(map(forward.key_of, moving))

    def saved(self, values: Tensors) -> Tensors:
        return self.forward.saved(values)

    def blank(self, entry: Any) -> Tensor:
        return ops.zeros((self.loop.count, *entry.shape[-2:]), dtype_of(entry))

    def first_value(self, key: str, like: Any) -> Tensor:
        return self.blank(like) if key.startswith(_MOMENTS) else super().first_value(key, like)

    def is_own(self, values: Tensors) -> Tensor:
        """Picks this micro-batch's entry of a table."""
        return ops.equal(ops.arange(self.loop.count, dtype="int32"), values[_INDEX])[:, None, None]

    def __call__(self, values: Tensors, rows: Tensors, sums: Tensors | None = None) -> Result:
        tables: Tensors = {}
        pooled: Tensors = {}
        is_own = self.is_own(values)

        @backend.untraced
        def moments(
            layer: Any, _: Any, inputs: Tensor, mask: Tensor | None
        ) -> tuple[Tensor, Tensor]:
            call, own = f"{len(tables):04}", self._moments(inputs, mask, layer.axis)
            table = values[_MOMENTS + call] if _MOMENTS + call in values else self.blank(own)
            table = ops.where(is_own, own, table)
            tables[_MOMENTS + call] = autodiff.constant(table)
            used = _pool(table)
            if f"probe {call}" in values:  # a zero, whose gradient is this micro-batch's entry
                pooled[f"pooled {call}"], used = used, used + values[f"probe {call}"]
            return used[0], used[1]

        with ExitStack() as stack:
            for layer in self._layers:
                stack.enter_context(compat.wrap_moments(layer, partial(moments, layer)))
            result = self.forward(values, rows)
        changes = result.changes | tables | {_INDEX: values[_INDEX] + 1}
        return Result(result.rows, result.sums | pooled, changes)

    def _moments(self, inputs: Tensor, mask: Tensor | None, axis: int) -> Tensor:
        """The count, mean and variance for each channel. Squares are taken around the mean."""
        axes = [i for i in range(len(inputs.shape)) if i != axis % len(inputs.shape)]

        def total(x: Tensor) -> Tensor:
            x = x if mask is None else ops.where(ops.cast(ops.expand_dims(mask, -1), "bool"), x, 0)
            return self.loop.over_devices(ops.sum(x, axes, keepdims=True))

        sums = total(inputs)
        if mask is None:
            each = ops.cast(ops.size(inputs) // inputs.shape[axis] * self.loop.devices, sums.dtype)
            count = ops.ones_like(sums) * each
        else:
            count = total(ops.ones_like(inputs))
        mean = sums / ops.maximum(count, 1)
        variance = total(ops.square(inputs - mean)) / ops.maximum(count, 1)
        return ops.reshape(ops.stack([count, mean, variance]), (3, inputs.shape[axis]))


def _pool(table: Tensor) -> Tensor:
    """The mean and variance of all entries' rows together."""
    counts, means, variances = table[:, 0], table[:, 1], table[:, 2]
    shares = counts / ops.maximum(ops.sum(counts, 0), 1)
    mean = ops.sum(shares * means, 0)
    return ops.stack([mean, ops.sum(shares * (variances + ops.square(means - mean)), 0)])


class _PooledVectorJacobianProduct(Wrapper):
    """The vector-Jacobian product, with what the other micro-batches add through the statistics."""

    def __init__(
        self, pooled: _Pooled, calls: list[str], sources: list[str], outputs: list[str]
    ) -> None:
        probes, statistics = ([f"{kind} {call}" for call in calls] for kind in ("probe", "pooled"))
        self.product = VectorJacobianProduct(pooled, sources + probes, outputs + statistics)
        super().__init__(self.product)
        self._pooled, self._calls = pooled, calls

    def __call__(self, values: Tensors, rows: Tensors, sums: Tensors | None = None) -> Result:
        is_own, added = self._pooled.is_own(values), {}
        for call in self._calls:
            others = ops.sum(ops.where(is_own, 0, values[_GRADIENTS + call]), 0)
            added[self.product.cotangent_key(f"pooled {call}")] = others
            added[f"probe {call}"] = ops.zeros_like(others)
        result = self.product(values | added, rows, sums)
        for call in self._calls:
            entry = result.sums.pop(f"probe {call}", added[f"probe {call}"])
            result.changes[_GRADIENTS + call] = ops.where(is_own, entry, values[_GRADIENTS + call])
        return result


def _has_settled(old: Tensors, new: Tensors) -> Tensor:
    def moves(key: str) -> Tensor:
        change, size = (ops.sum(ops.square(x), (0, 2)) for x in (new[key] - old[key], new[key]))
        return ops.any(change > _SETTLED[dtype_of(size)] ** 2 * size)

    return ops.logical_not(ops.any(ops.stack(list(map(moves, old)))))


class _InPasses(Recomputation):
    """n passes forward and n - 1 backward. Only the last needs the weights' gradients."""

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
        """`advance` gives the next value, and tables from before and after."""

        def turn(value: Any) -> tuple[Any, Any]:
            self._pooled.forward.host.rewind()
            value, old, new = advance(value)
            return value, self._passes == "exact" and _has_settled(old, new)

        times = calls if self._passes == "exact" else min(self._passes - less, calls)
        return self._pooled.loop.repeat(turn, value, times) if times else value

    def forward(self, function: Function, values: Tensors, rows: Tensors) -> tuple[Result, Tensors]:
        def advance(last: Result) -> tuple[Result, Tensors, Tensors]:
            old = _tables(last.changes, _MOMENTS)
            result = self.one_pass(function, values | old, rows)
            return result, old, result.changes

        first = self.one_pass(function, values, rows)
        result = self._repeat(advance, first, len(_tables(first.changes, _MOMENTS)), 1)
        return result, _tables(result.changes, _MOMENTS)

    def backward(
        self,
        function: Function,
        sources: list[str],
        values: Tensors,
        rows: Tensors,
        cotangents: Result,
    ) -> Result:
        moments = _tables(values, _MOMENTS)
        if not moments:
            return super().backward(function, sources, values, rows, cotangents)
        calls, outputs = (
            [key.removeprefix(_MOMENTS) for key in moments],
            [*cotangents.rows, *cotangents.sums],
        )
        some, last = (
            _PooledVectorJacobianProduct(self._pooled, calls, s, outputs) for s in ([], sources)
        )
        by_row, whole = (
            {last.product.cotangent_key(k): x for k, x in xs.items()} for xs in cotangents[:2]
        )
        values, rows = values | whole, rows | by_row

        def advance(old: Tensors) -> tuple[Tensors, Tensors, Tensors]:
            new = _tables(self.one_pass(some, values | old, rows).changes, _MOMENTS, _GRADIENTS)
            return new, _tables(old, _GRADIENTS), new

        blank = {_GRADIENTS + c: ops.zeros_like(moments[_MOMENTS + c][:, 1:]) for c in calls}
        tables = self._repeat(advance, moments | blank, len(calls), 2)
        self._pooled.forward.host.rewind()
        return attached(self.one_pass(last, values | tables, rows), values | rows, {}, _refuse)


def _refuse(*_: Any) -> NoReturn:
    raise ValueError(
        "`batch_norm_passes` gives no gradient of a gradient through a training "
        "BatchNormalization, as a gradient penalty needs. Use LayerNormalization in that network."
    )


def in_passes(
    forward: Forward, values: Tensors, rows: Tensors, size: int, passes: Passes
) -> Result:
    if not training_layers(forward.layers):
        return Recomputation(size)(forward, values, rows)
    check_layers(forward.layers)
    pooled = _Pooled(forward, Loop(rows, size))
    values = values | {_INDEX: ops.zeros((), "int32")}
    return _InPasses(pooled, size, passes).with_gradient(pooled, values, rows)
