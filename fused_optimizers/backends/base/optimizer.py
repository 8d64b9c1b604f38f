"""Declares what an optimizer needs of a framework, with defaults that suit a fusing compiler."""

import math
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import numpy as np
from keras import ops

from ... import compat
from ...protocols import Optimizer, Tensor, Variable
from .slices import GROUP, SliceFunction, Slices
from .tensors import dtype_of

Function = TypeVar("Function", bound=Callable[..., Any])
Action = Callable[[], None]


class Replicas:
    """Coordinates the copies of a model that have a window each. By default there is one copy."""

    count = 1

    def __init__(self) -> None:
        # Held for each call of the optimizer, so that threads may share it.
        self.lock: AbstractContextManager[Any] = threading.RLock()

    def current(self) -> int:
        """Return the calling replica's index, or without a strategy the calling thread's id."""
        return threading.get_ident()

    def is_running_one(self) -> bool:
        """Tell whether the caller runs as one replica, inside `strategy.run`."""
        return False

    def check_context(self) -> None:
        """Raise if a micro-batch cannot be folded from here."""

    def meet(self) -> Any:
        """Wait until every replica is here, and return their `Backend.progress`."""
        return None

    def together(self, action: Action) -> None:
        """Run `action` once for all replicas. A per-replica sum reads as its total there."""
        action()

    def each(self, action: Action) -> None:
        """From inside `together`, run `action` on every replica."""
        action()

    def total(self, values: list[Tensor]) -> list[Tensor]:
        """On a replica, sum each value over the replicas."""
        return values


class Backend:
    # The namespace for arithmetic on the window's counters.
    xp: Any = ops
    # The namespace with the fastest `abs`, `clip`, `floor`, `sign` and `sqrt` of a tensor.
    math_ops: Any = ops
    # Whether `divide` overwrites the sums when it may.
    divides_in_place = False
    # Whether a tensor can be changed in place.
    has_mutable_tensors = False

    def untraced(self, function: Function) -> Function:
        """Decorate a function that the framework must run as plain Python, not rewrite."""
        return function

    def entry(self, method: Function) -> Function:
        """Decorate an optimizer's method: it is `untraced`, and records no gradients."""
        return self.untraced(method)

    def replicas(self, optimizer: Optimizer) -> Replicas:
        return Replicas()

    def building(self) -> AbstractContextManager[Any]:
        """Return the scope in which to make state and give it its first value."""
        return nullcontext()

    def beside(self, variable: Variable) -> AbstractContextManager[Any]:
        """Return a scope that puts new state, which is all zeros, on the device of `variable`."""
        return nullcontext()

    def unshare(self, variables: Iterable[Variable]) -> None:
        """Give each variable an array of its own, if an assignment does not copy."""

    # Failure

    def is_atomic(self) -> bool:
        """Tell whether the running call changes either all of its state or none, as under XLA."""
        return compat.stateless_scope() is not None

    def is_deferred(self) -> bool:
        """Tell whether a graph is being recorded that runs in any order that its data allow."""
        return False

    def progress(self) -> Any:
        """In such a graph, return a token for the side effects so far on this device."""
        return None

    def after(self, *inputs: Any) -> AbstractContextManager[Any]:
        """In such a graph, return a scope that runs only after these tensors and tokens."""
        return nullcontext()

    def refuse(self, code: Tensor, messages: dict[int, str]) -> None:
        """Raise the message for `code`, if it has one and the framework can raise here."""
        known = self.known(code)
        if known is not None and int(known) in messages:
            raise RuntimeError(messages[int(known)])

    # Counters

    def counter_scope(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def read(self, counter: Variable) -> Tensor:
        return ops.convert_to_tensor(counter.value)

    def write(self, counter: Variable, value: Tensor) -> None:
        counter.assign(value)

    def cast(self, value: Any, dtype: str) -> Tensor:
        return ops.cast(value, dtype)

    def known(self, value: Any) -> np.ndarray | None:
        """Return the value on the host, or `None` if it exists only when a trace runs."""
        return np.asarray(ops.convert_to_numpy(value))

    def snapshot(self, variable: Variable) -> Tensor:
        """Return the present value, which later assignments leave unchanged."""
        return ops.copy(variable.value)

    # Gradients

    def values(self, variables: Sequence[Variable]) -> list[Tensor]:
        return [self.read(variable) for variable in variables]

    def gradient(self, value: Any, variable: Variable) -> Tensor:
        """Convert `value` to a tensor that `fold` takes."""
        return ops.convert_to_tensor(value, sparse=False)

    def dense(self, gradient: Tensor) -> Tensor:
        """Make a sparse result of `gradient` dense, with duplicate rows summed."""
        return gradient

    def shape_checks(
        self, gradients: Sequence[Tensor | None], variables: Sequence[Variable]
    ) -> list[Tensor]:
        """Return tensors that fail at run time if a shape unknown to the trace is wrong."""
        return []

    def all_finite(self, gradients: Sequence[Tensor]) -> Tensor:
        return ops.all(ops.stack([ops.all(ops.isfinite(g)) for g in gradients]))

    def squares(self, gradients: Sequence[Tensor]) -> Tensor:
        """Return the squared norm of each gradient, as a float32 vector on the device."""
        return ops.stack(list(map(self.square, gradients))) if gradients else ops.zeros((0,))

    def square(self, gradient: Tensor) -> Tensor:
        return ops.sum(ops.square(ops.cast(gradient, "float32")))

    def fold(
        self,
        buffers: Sequence[Variable],
        gradients: Sequence[Tensor | None],
        scale: Tensor | None,
        first: Tensor,
    ) -> None:
        """Add `scale * gradient` to each buffer, which counts as zero if `first`.

        A `scale` of `None` is 1. Stale buffers and gradients of scale zero may hold NaN, so
        they are left out by selection: NaN survives a multiplication by zero.
        """
        for buffer, gradient in zip(buffers, gradients, strict=True):
            total = ops.where(first, 0.0, buffer.value)
            if gradient is not None:
                total += self.scaled(ops.cast(gradient, buffer.dtype), scale)
            buffer.assign(total)

    def clear(self, buffers: Sequence[Variable], condition: Tensor) -> None:
        """Set the buffers to zero if `condition` holds."""
        for buffer in buffers:
            buffer.assign(ops.where(condition, 0.0, buffer.value))

    def scaled(self, gradient: Tensor, scale: Tensor | None) -> Tensor:
        if scale is None:
            return gradient
        return ops.where(scale > 0, gradient * ops.cast(scale, gradient.dtype), 0.0)

    def divide(self, sums: list[Tensor], divisor: Tensor, in_place: bool = False) -> list[Tensor]:
        """Divide each sum by `divisor`. `in_place` allows the sums to be overwritten."""
        # XLA fuses a product into each of its users, but writes a quotient out to memory.
        inverse = 1 / divisor
        return [total * ops.cast(inverse, total.dtype) for total in sums]

    def blend(
        self,
        moments: Sequence[Variable],
        gradients: Sequence[Tensor],
        keep: Sequence[Tensor],
        scale: Tensor,
        squared: bool,
    ) -> None:
        """Set each moment to `keep * moment + scale * gradient`, or the gradient's square."""
        for moment, gradient, kept in zip(moments, gradients, keep, strict=True):
            gradient = ops.cast(gradient, moment.dtype)
            term = ops.square(gradient) if squared else gradient
            moment.assign(
                moment.value * ops.cast(kept, moment.dtype) + term * ops.cast(scale, moment.dtype)
            )

    # The gate and the update

    def when(self, condition: Any, action: Action, writes: Sequence[Variable]) -> None:
        """Run `action`, which assigns only to `writes`, in a branch that `condition` takes."""
        if condition:
            action()

    def unstack(self, flags: Tensor) -> list[Tensor]:
        """Split a traced vector into one condition for each call of `guard`."""
        return list(ops.unstack(flags))

    def guard(self, condition: Tensor, action: Action, assigner: Optimizer | None) -> None:
        """Let the assignments of `action` stand only if `condition` holds, as it mostly does.

        `assigner` is given if all of them go through that optimizer's `assign` methods.
        """
        self.when(condition, action, ())

    def fused(self, action: Action, variables: Sequence[Variable]) -> None:
        """Run `action`, which is plain arithmetic on `variables`, in as few passes as possible."""
        action()

    def kernel(self, rule: type) -> Callable[..., None] | None:
        """Return a faster update for a stock rule, of (optimizer, sums, variables, rate, divisor).

        The gradients are the sums over the divisor. The sums may be overwritten, unless a
        `gradient_transform` returned them; the divisor is then `None`.
        """
        return None

    def stateless_inputs(self, values: Sequence[Tensor]) -> list[Tensor]:
        """Return the caller's state in a form that a stateless call may overwrite."""
        return list(values)

    # State in its stored form

    def tensor_of(self, value: Any) -> Tensor:
        """Return a variable's present value, or convert an array."""
        return ops.convert_to_tensor(value)

    def bitcast(self, tensor: Tensor, dtype: str) -> Tensor:
        raise NotImplementedError

    def is_split_over_ranks(self, variable: Variable) -> bool:
        """Tell whether it is a DTensor of torch's, which has no groups and no 16-bit integers."""
        return False

    def is_on_cpu(self, tensor: Tensor) -> bool:
        raise NotImplementedError

    def slices_of(self, tensor: Tensor) -> Slices:
        """A slice fits a CPU's cache, or keeps an accelerator busy. It changes no result."""
        return Slices.of(math.prod(tensor.shape), 1 << (18 if self.is_on_cpu(tensor) else 22))

    def in_slices(self, function: SliceFunction, arrays: list[Tensor], count: int) -> list[Tensor]:
        """Run the function over the arrays, and return the new values of the first `count`."""
        is_indexed = 0 < math.prod(arrays[0].shape) < 2**31  # places are int32
        if not is_indexed or (slices := self.slices_of(arrays[0])).number == 1:
            return function(0, arrays)
        results = self._over_slices(function, list(map(ops.ravel, arrays)), count, slices)
        return [ops.reshape(x, like.shape) for x, like in zip(results, arrays, strict=False)]

    def _over_slices(
        self, function: SliceFunction, flat: list[Tensor], count: int, slices: Slices
    ) -> list[Tensor]:
        """Join the results of a few slices, each of which waits for the last."""
        slices = Slices.of(slices.size, max(slices.width, slices.size // 8 + GROUP))
        parts: list[list[Tensor]] = [[]]
        for number in range(slices.number):
            with self.after(*parts[-1]):
                given = [slices.part(number, x) for x in flat]
                parts.append(function(number * slices.width, given))
        return [ops.concatenate(column) for column in zip(*parts[1:], strict=True)]


class XlaBackend(Backend):
    """Adds the loop over slices that XLA runs in place."""

    def _take(self, flat: Tensor, start: Any, size: int) -> Tensor:
        """Take a slice. One that would pass the end is moved back."""
        raise NotImplementedError

    def _put(self, flat: Tensor, start: Any, part: Tensor) -> Tensor:
        raise NotImplementedError

    def _in_a_loop(
        self, function: SliceFunction, flat: list[Tensor], count: int, slices: Slices
    ) -> list[Tensor]:
        as_bits = [dtype_of(x) == "bfloat16" and self.is_on_cpu(x) for x in flat[:count]]
        widths = list(map(slices.width_in, flat))

        def viewed(arrays: list[Tensor], dtype: str) -> list[Tensor]:
            """On a CPU, XLA would widen a whole bfloat16 array in order to write a slice of it."""
            pairs = zip(arrays, as_bits, strict=True)
            return [self.bitcast(x, dtype) if is_viewed else x for x, is_viewed in pairs]

        def taken(number: Any, arrays: list[Tensor], widths: list[int]) -> list[Tensor]:
            return [self._take(x, number * n, n) for x, n in zip(arrays, widths, strict=False)]

        def written(number: Any, arrays: list[Tensor], given: list[Tensor]) -> list[Tensor]:
            new = function(number * slices.width, viewed(given[:count], "bfloat16") + given[count:])
            triples = zip(arrays, viewed(new, "int16"), widths, strict=False)
            return [self._put(x, number * n, part) for x, part, n in triples]

        # A turn reads the slice for the next one. If it read its own, XLA would copy each array.
        def turn(number: Any, carried: tuple[list[Tensor], list[Tensor]]) -> Any:
            given = carried[1] + taken(number, flat[count:], widths[count:])
            arrays = written(number, carried[0], given)
            return arrays, taken(number + 1, arrays, widths)

        arrays = viewed(flat[:count], "int16")
        arrays = ops.fori_loop(0, slices.full, turn, (arrays, taken(0, arrays, widths)))[0]
        if slices.full < slices.number:
            rest = [slices.part(slices.full, x) for x in (*arrays, *flat[count:])]
            arrays = written(slices.full, arrays, rest)
        return viewed(arrays, "bfloat16")
