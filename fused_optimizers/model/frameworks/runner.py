"""Run a model's step on the micro-batches of one batch. This default is a loop in Python."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, NamedTuple, Protocol

import keras
from keras import ops

from ... import compat
from ...protocols import Model, Tensor, Variable


class Totals(NamedTuple):
    """What micro-batches come to. Gradients are keyed by their place in `Job.variables`."""

    gradients: dict[int, Any]
    # The "gradients" of float8 scales: new ranges, of which the widest counts.
    ranges: dict[int, Any]
    # Small tensors that add up as they are.
    numbers: dict[str, Tensor]


class Part(NamedTuple):
    """One micro-batch."""

    values: Totals
    # The factor for its gradients.
    scale: Any
    # Whether it has a weight, or `None` if it surely has. If not, its gradients may hold NaN.
    counts: Any


class Job(Protocol):
    @property
    def variables(self) -> list[Variable]:
        """Known after the first call of `run`."""

    def run(self, micro_batch: Any) -> Part: ...

    def start(self, places: list[int]) -> dict[int, Tensor] | None:
        """The sums with which a traced loop starts for these gradients; `None` for zeros."""

    def take(self, part: Part) -> Part:
        """The part, without the gradients that the job sums by itself."""


def has_rows(leaf: Any) -> bool:
    return len(getattr(leaf, "shape", ())) > 0


def map_rows(function: Callable[..., Any], *structures: Any) -> Any:
    """Apply `function` to each array. `None` and scalars stay whole."""
    return keras.tree.map_structure(
        lambda *leaves: function(*leaves) if has_rows(leaves[0]) else leaves[0], *structures
    )


def wide_dtype(tensor: Any) -> str:
    return "float64" if keras.backend.standardize_dtype(tensor.dtype) == "float64" else "float32"


def harmless(value: Tensor, counts: Any) -> Tensor:
    """`value`, without the NaN of a micro-batch whose mean is 0 / 0."""
    if counts is None:
        return value
    return ops.where(ops.logical_or(counts, ops.isfinite(value)), value, ops.zeros_like(value))


def scaled(gradient: Tensor, scale: Any) -> Tensor:
    gradient = ops.cast(gradient, wide_dtype(gradient))
    return gradient * ops.cast(scale, gradient.dtype)


def snapshot(model: Model) -> Callable[[], None]:
    """What puts back the state that micro-batches change on their way: all but the weights."""
    layers = compat.all_layers(model)
    state = [v for layer in layers if layer.trainable for v in compat.own_weights(layer)[1]]
    state = [v for v in state if "int8" not in v.dtype]  # quantized kernels, which stay
    weights = set(map(id, model.weights))
    state += [v for v in model.variables if id(v) not in weights]  # seeds
    before = {id(v): (v, ops.copy(v.value)) for v in (*state, *model.metrics_variables)}

    def undo() -> None:
        for metric in model.metrics:  # one that the failed step has built
            if any(id(variable) not in before for variable in metric.variables):
                metric.reset_state()
        for variable, value in before.values():
            variable.assign(value)

    return undo


class Runner(ExitStack):
    """Serves one call of `step`. Inside its block, variables read and assign as in eager code."""

    # The processes whose gradients `across_ranks` sums.
    ranks = 1
    # Whether it has `streaming`. A graph needs no such help.
    streams = False

    def __init__(
        self, model: Model, step: Callable[..., Any], arguments: tuple[Any, ...], size: int
    ) -> None:
        super().__init__()
        self.model, self.step, self.batch, self.size = model, step, arguments[-1], size
        arrays = list(filter(has_rows, keras.tree.flatten(self.batch)))
        if len({leaf.shape[0] for leaf in arrays} - {None}) > 1 or not arrays:
            raise ValueError(
                "`split_batches` cuts each array of a batch along its first dimension, so that "
                "must be the same for all. Keep what belongs to no row, such as a table, in the "
                f"model. Received: arrays of shapes {[tuple(leaf.shape) for leaf in arrays]}"
            )
        self.rows = self.rows_in(self.batch)

    def rows_in(self, batch: Any) -> Any:
        """An int, or a tensor if the trace does not know it."""
        return next(filter(has_rows, keras.tree.flatten(batch))).shape[0]

    def cuts(self) -> bool:
        """Whether a device may get more than one micro-batch."""
        return not isinstance(self.rows, int) or self.rows > self.size

    def is_spread(self) -> bool:
        """Whether other processes or devices hold sums of their own, to be joined by us."""
        return self.ranks > 1

    # One call

    def arguments(self, batch: Any) -> tuple[Any, ...]:
        return (batch,)

    def alone(self) -> AbstractContextManager[Any]:
        """A scope for `call`, in which it waits for no other process: they may call less often."""
        return nullcontext()

    def call(self, arguments: tuple[Any, ...]) -> Any:
        """The step's logs or predictions."""
        return self.step(*arguments)

    def keep(self, tracker: Any, value: Tensor) -> Callable[[], Tensor]:
        """Inside `call`, hold a value meant for a `Mean` metric. The result reads it afterwards."""
        value = ops.stop_gradient(value)
        return lambda: value

    def streaming(
        self, variables: Sequence[Variable], take: Callable[[int, Tensor], bool]
    ) -> AbstractContextManager[Any]:
        """A scope for `call`, in which `take` may get each gradient, with its place, at its birth.

        One that it accepts is freed, and the step sees `None`.
        """
        raise NotImplementedError

    def apply(self, optimizer: Any, gradients: list[Any], variables: Sequence[Variable]) -> None:
        optimizer.apply(gradients, variables)

    def result(self, value: Any) -> Any:
        """What Keras expects of the step, given its logs or predictions."""
        return value

    # All micro-batches

    def take(self, leaf: Any, start: Any, size: Any) -> Any:
        return leaf[start : start + size]

    def micro_batch(self, start: Any, size: Any) -> Any:
        return map_rows(lambda leaf: self.take(leaf, start, size), self.batch)

    def _micro_batches(self) -> Iterator[Any]:
        for start in range(0, max(self.rows, 1), self.size):
            yield self.micro_batch(start, min(self.size, self.rows - start))

    def map(self, predict: Callable[[Any], Any]) -> Any:
        """The outputs for each micro-batch, joined."""
        outputs = map(predict, self._micro_batches())
        return map_rows(lambda *parts: ops.concatenate(parts), *outputs)

    def probe(self, function: Callable[[Any], Any], rows: int) -> None:
        """For a recomputer: call `function` on this many rows, and change nothing."""
        raise NotImplementedError

    def fold(self, job: Job) -> Totals:
        undo = snapshot(self.model)
        self.push(lambda failure, *_: undo() if failure else None)
        totals = Totals({}, {}, {})
        for micro_batch in self._micro_batches():
            totals = self.add(totals, job.take(job.run(micro_batch)))
        return totals

    def zeros(self, job: Job, like: Totals) -> Totals:
        """The start of a traced loop over parts of these shapes."""

        def of_variables(parts: dict[int, Tensor]) -> dict[int, Tensor]:
            return {i: ops.zeros(job.variables[i].shape, wide_dtype(g)) for i, g in parts.items()}

        numbers = {
            name: ops.zeros(tuple(x.shape), wide_dtype(x)) for name, x in like.numbers.items()
        }
        sums = job.start(list(like.gradients))
        sums = of_variables(like.gradients) if sums is None else sums
        return Totals(sums, of_variables(like.ranges), numbers)

    def add(self, totals: Totals, part: Part) -> Totals:
        def merged(combine: Callable[..., Tensor], held: Any, new: Any) -> Any:
            return held | {k: combine(held[k], x) if k in held else x for k, x in new.items()}

        ranges = {
            i: harmless(ops.cast(x, "float32"), part.counts) for i, x in part.values.ranges.items()
        }
        return Totals(
            totals.gradients | self.add_gradients(totals.gradients, part),
            merged(ops.maximum, totals.ranges, ranges),
            merged(ops.add, totals.numbers, part.values.numbers),
        )

    def add_gradients(self, sums: dict[int, Tensor], part: Part) -> dict[int, Tensor]:
        """The new sum for each of the part's gradients. `sums` may be overwritten."""
        terms = {i: scaled(g, part.scale) for i, g in self.harmless_gradients(part).items()}
        return {i: sums[i] + term if i in sums else term for i, term in terms.items()}

    def harmless_gradients(self, part: Part) -> dict[int, Tensor]:
        return {i: harmless(g, part.counts) for i, g in part.values.gradients.items()}

    def across_ranks(
        self, totals: Totals, variables: Sequence[Variable], factor: Any, numbers: list[Any]
    ) -> tuple[dict[int, Tensor], list[Any]]:
        """The sums over all processes of `factor` times the gradients, and of `numbers`."""
        raise NotImplementedError

    def summed_over_ranks(self, values: list[Tensor]) -> list[Tensor]:
        return values
