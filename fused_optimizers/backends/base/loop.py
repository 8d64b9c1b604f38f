"""The loop over the micro-batches of one batch. This default is a loop in Python."""

from collections.abc import Callable, Mapping, Sequence, Set
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from typing import Any, NamedTuple, Self

import keras
from keras import ops

from ...protocols import Tensor
from ...shadowing import shadowed
from .sums import Sum
from .tensors import Tensors, dtype_of, finite_or_zero, has_rows, map_rows, zeros


class Totals(NamedTuple):
    """Holds the sums over micro-batches."""

    gradients: Tensors
    # The "gradients" of float8 scales: new ranges, of which the widest counts.
    ranges: Tensors
    # Small tensors that add up as they are.
    numbers: Tensors


class Contribution(NamedTuple):
    """Holds the results of one micro-batch."""

    values: Totals
    # Arrays with a row for each of its rows.
    rows: Tensors
    # New values for the state, which the next micro-batch gets.
    changes: Tensors
    # The factor for its gradients.
    scale: Any = 1.0
    # Whether it has a weight, or `None` if it surely has. If not, its gradients may hold NaN.
    counts: Any = None


class LoopResult(NamedTuple):
    """Holds the results of all micro-batches: their totals, their rows joined, the last changes."""

    totals: Totals
    rows: Tensors
    changes: Tensors


class Section(NamedTuple):
    """Micro-batches of one size, which follow each other. Their number may be a tensor."""

    number: Any
    size: Any
    # A scope in which the body runs them.
    scope: Callable[[], AbstractContextManager[Any]] = nullcontext


# Gives, for one device's rows, the order in which to take them and the sections that cover them.
# The results for rows that no section covers are zeros.
Schedule = Callable[[Any], tuple[Tensor, list[Section]]]


class LoopBody:
    """Runs one micro-batch. A compiler calls `run` once for each size of micro-batch."""

    # The keys of the state that holds seeds, and the sums of metrics. Each device has its own.
    seeds: Set[Any] = frozenset()
    metrics: Set[Any] = frozenset()
    # Whether JAX will differentiate the loop itself.
    is_differentiated = False
    # Gets each micro-batch's gradients.
    sum: Sum

    def run(self, state: Tensors, micro_batch: Any) -> Contribution:
        raise NotImplementedError

    def first_value(self, key: Any, like: Any) -> Tensor:
        """Return the start value for a change to something that the state does not hold."""
        return ops.zeros(tuple(like.shape), like.dtype)

    def first_totals(self, like: Totals) -> Totals:
        """Return what a compiled loop starts from."""
        ranges, numbers = ({key: zeros(x.shape, x) for key, x in xs.items()} for xs in like[1:])
        return Totals(self.sum.start(like.gradients), ranges, numbers)

    def add(self, totals: Totals, part: Contribution) -> Totals:
        def merged(combine: Callable[..., Tensor], held: Any, new: Any) -> Any:
            return held | {k: combine(held[k], x) if k in held else x for k, x in new.items()}

        ranges = {
            i: finite_or_zero(ops.cast(x, "float32"), part.counts)
            for i, x in part.values.ranges.items()
        }
        with shadowed(self.sum, held=(gradients := dict(totals.gradients))):
            self.sum.add(part.values.gradients, part.scale, part.counts)
        return Totals(
            gradients,
            merged(ops.maximum, totals.ranges, ranges),
            merged(ops.add, totals.numbers, part.values.numbers),
        )


class Loop:
    # The devices among which this loop divides the rows. Replicas have a loop each.
    devices = 1

    def __init__(self, batch: Any, size: int, schedule: Schedule | None = None) -> None:
        self.batch, self.size, self.schedule = batch, size, schedule
        arrays = list(filter(has_rows, keras.tree.flatten(batch)))
        if len({leaf.shape[0] for leaf in arrays} - {None}) > 1 or not arrays:
            raise ValueError(
                "`split_batches` cuts each array of a batch along its first dimension, so that "
                "must be the same for all. Keep what belongs to no row, such as a table, in the "
                f"model. Received: arrays of shapes {[tuple(leaf.shape) for leaf in arrays]}"
            )
        self.rows = self.rows_in(batch)

    @staticmethod
    def rows_in(batch: Any) -> Any:
        """Return the batch's rows: an int, or a tensor if the trace does not know them."""
        return next(filter(has_rows, keras.tree.flatten(batch))).shape[0]

    @property
    def count(self) -> Any:
        """The number of micro-batches that one device runs."""
        return (self.rows // self.devices + self.size - 1) // self.size

    def cuts(self) -> bool:
        """Tell whether a device may get more than one micro-batch."""
        return bool(self.schedule) or not isinstance(self.rows, int) or self.count > 1

    # Rows

    def take(self, leaf: Any, start: Any, size: Any) -> Any:
        return leaf[start : start + size]

    def micro_batch(self, start: Any, size: Any) -> Any:
        return map_rows(lambda leaf: self.take(leaf, start, size), self.batch)

    def concatenate(self, parts: Sequence[Any]) -> Any:
        return ops.concatenate(parts)

    def pick(self, places: Sequence[int]) -> Any:
        """Return a batch of these rows."""
        return map_rows(
            lambda leaf: self.concatenate([self.take(leaf, i, 1) for i in places]), self.batch
        )

    # The loop

    def scan(self, body: LoopBody, state: Mapping[Any, Tensor]) -> LoopResult:
        if self.schedule is None:
            return self._scan(body, dict(state), None)
        order, sections = self.schedule(self.batch)
        in_order = self._over(map_rows(lambda leaf: ops.take(leaf, order, 0), self.batch))
        result, back = in_order._scan(body, dict(state), sections), ops.argsort(order)
        return result._replace(rows={key: ops.take(x, back, 0) for key, x in result.rows.items()})

    def _over(self, batch: Any) -> Self:
        other = copy(self)
        other.batch, other.rows = batch, self.rows_in(batch)
        return other

    def _sections(self) -> list[Section]:
        """List the full micro-batches, and then a short one. An empty batch is one of them."""
        size = min(self.size, self.rows)
        number, left = divmod(self.rows, size) if size else (1, 0)
        return [Section(number, size)] + [Section(1, left)] * bool(left)

    def _scan(self, body: LoopBody, state: Tensors, sections: list[Section] | None) -> LoopResult:
        totals, rows, changes, start = Totals({}, {}, {}), dict[Any, Any](), Tensors(), 0
        sections = sections or self._sections()
        for _, size, scope in (each for each in sections for _ in range(int(each.number))):
            body.sum.held = totals.gradients
            with self._freeing_afterwards(), scope():
                part = body.run(state | changes, self.micro_batch(start, size))
                totals, changes = body.add(totals, part), changes | part.changes
                rows = {key: self._append(rows.get(key), x, start) for key, x in part.rows.items()}
                blank = {key: (x.shape[1:], dtype_of(x)) for key, x in part.rows.items()}
                del part  # or its gradients would outlive the next micro-batch's
            start += size
        body.sum.held = {}
        for key, (shape, dtype) in blank.items() if start < self.rows else ():
            rows[key] = self._append(
                rows[key], ops.zeros((self.rows - start, *shape), dtype), start
            )
        return LoopResult(totals, {key: self._joined(x) for key, x in rows.items()}, changes)

    def _freeing_afterwards(self) -> AbstractContextManager[None]:
        """Return a scope for one micro-batch, at whose end its activations are freed."""
        return nullcontext()

    def _append(self, held: Any, rows: Tensor, start: int) -> Any:
        return [*(held or ()), rows]

    def _joined(self, held: Any) -> Tensor:
        return self.concatenate(held)

    def repeat(self, advance: Callable[[Any], tuple[Any, Any]], value: Any, times: int) -> Any:
        """Advance `value` at most `times` times. `advance` gives the next, and whether to stop."""
        for _ in range(times):
            value, is_done = advance(value)
            if is_done:
                break
        return value

    def over_devices(self, value: Tensor) -> Tensor:
        """Sum a value over this loop's devices, from inside `LoopBody.run`."""
        return value
