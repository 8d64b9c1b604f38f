"""The loss and the metrics at each position, computed in the model's call in place of its outputs.

Keras then weighs, masks and reduces the loss's values as it always does. So the outputs need not
exist for a whole row: `positions` makes them a few at a time, and `trim_padding` leaves some out.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from copy import copy
from functools import partial, reduce
from typing import Any, NamedTuple, Self

import keras
import numpy as np
from keras import ops

from ... import compat
from ...backends import Runner, Sum, autodiff, backend, devices
from ...backends.base.tensors import Tensors, has_rows
from ...model import counting, members
from ...model.counting import Count
from ...protocols import Model, Tensor
from ...shadowing import shadowed, wrapped
from ..check import table
from ..check.trial import CannotRun, apart, differ, on_host
from ..cut import arrays
from ..cut.recomputation import MakeSum
from ..trim_padding import widths
from . import metrics
from .head import CannotServe, Head, require_by_position, without_mask
from .metrics import Marks, MetricByPosition
from .parts import Foresight, in_parts

_BY_POSITION = "Make it return one value for each position, from that position's outputs alone."


class Backward(NamedTuple):
    """Holds what the head needs of a step that will take the loss's gradient."""

    # Multiplies by what the step multiplies its loss with.
    scale_loss: Callable[[Tensor], Tensor]
    make_sum: MakeSum


def _with_mask(tensor: Tensor, mask: Tensor | None) -> Tensor:
    if mask is not None:
        compat.set_mask(tensor, mask)
    return tensor


def masks_metrics(trains: bool) -> bool:
    """Tell whether metrics get the outputs' mask. On JAX, it stays behind in `jax.grad`."""
    return not (trains and Runner.hides_the_loss_in_grad)


class Scores:
    """Computes the scores of a model with one output of the shape (rows, positions, classes).

    `outputs` is a sample of it, with 4 positions. Raises `CannotServe` if the loss or a metric
    does not go position by position.
    """

    def __init__(
        self, model: Model, batch: Any, outputs: Any, count: Count | None, head: Head | None = None
    ) -> None:
        self.model, self.head = model, head
        _, y, weights = keras.utils.unpack_x_y_sample_weight(batch)
        targets, predictions = keras.tree.flatten(y), keras.tree.flatten(outputs)
        for method in ("compute_loss", "compute_metrics", "compute_loss_and_updates"):
            if members.is_own(model, method):
                raise CannotServe(
                    f"the model's own `{method}` may read all outputs at once",
                    "Give `compile` that loss or metric instead.",
                )
        has_classes = [len(x.shape) for x in predictions] == [3]
        if len(targets) != 1 or len(getattr(targets[0], "shape", ())) < 2 or not has_classes:
            raise CannotServe(
                "it needs one output, and one array with a target for each position",
                "Give `fit` targets of the shape (rows, positions).",
            )
        with devices.variable_scope(model):
            losses, compiled = compat.loss_and_metrics(model, y, outputs)
        is_changed = (
            compat.has_own_method(x, "__call__") or compat.replaced_methods(x) for x in losses
        )
        if len(losses) != 1 or any(is_changed):
            raise CannotServe(
                "it needs one loss, whose reduction is Keras's",
                "Give `compile` one loss, whose class overrides `call` and not `__call__`.",
            )
        self.loss = losses[0]
        # What a loss that gives one number divides by.
        self.count: Count | None = None
        sample = _first_positions(batch, targets[0].shape[1]), predictions[0]
        self.ignored = compat.ignored_class(self.loss)
        # Whether the loss masks positions by a rule that only a run of it shows.
        self.has_own_mask = False
        # Keras squeezes a lone output to the targets' rank, and then averages over the positions.
        is_squeezed = predictions[0].shape[-1] == 1 and len(targets[0].shape) == 2
        self._is_known = not is_squeezed and table.goes_by_row(
            self.loss, sample[1], and_by_position=True
        )
        if not self._is_known:
            self._try_the_loss(sample, count)
        if callable(count) and count(*_for_count(*sample)) != count(*_for_count(sample[0], None)):
            raise CannotServe(
                "`count` reads the outputs, which never exist for a whole row",
                "Make it count from the targets or the sample weights.",
            )
        first = devices.gathered(targets[0])
        self.metrics = [
            MetricByPosition(
                x, (first, _one(weights) if is_weighted else None), sample[1], self.ignored
            )
            for x in compiled
            for is_weighted in [compat.is_weighted(model, x)]
        ]

    def _try_the_loss(self, sample: tuple[Any, Tensor], count: Count | None) -> None:
        values = self._loss_values(*sample)
        has_mask = compat.mask_of(values) is not None
        self.ignored = self.ignored if has_mask else None
        self.has_own_mask = has_mask and self.ignored is None
        if self.head and not has_rows(values):
            self.count = count
            self._require_sum_over_positions(*sample)
        elif np.prod(values.shape) != 4:
            raise CannotServe(
                f"the loss '{self.loss.name}' gives {tuple(values.shape)} values for 4 positions",
                _BY_POSITION,
            )
        else:
            require_by_position(self.loss, self._loss_values, sample, _BY_POSITION)

    def counting_padding(self, marks: set[str], trains: bool) -> list[str] | None:
        """Name the loss and the metrics that obey none of these `Marks`. `None`: try them."""
        if not (self._is_known and all(x.is_known for x in self.metrics)):
            return None
        of_metrics = marks if masks_metrics(trains) else marks - {"mask"}
        names = [x.metric.name for x in self.metrics if not x.obeys & of_metrics]
        return names if marks else ["loss", *names]

    # The values for some positions. `batch` holds those of x, y and the sample weights.

    def _loss_values(self, batch: Any, outputs: Tensor) -> Tensor:
        pair = (ops.convert_to_tensor(x, self.loss.dtype) for x in (_one(batch[1]), outputs))
        return type(self.loss).call(self.loss, *pair)

    def divisor(self, batch: Any, outputs: Tensor) -> Tensor:
        count = counting.divisor(self.count or "sum", None, _for_count(batch, outputs))
        return ops.cast(1 if count is None else count, self.loss.dtype)

    def _shares(self, batch: Any, outputs: Tensor) -> Tensor:
        """Spread the sum behind a loss that is one number evenly over the positions."""
        count = self.divisor(batch, outputs)
        outputs = arrays.map_arrays(partial(_without_gradient, count == 0), outputs)
        total = ops.where(count == 0, 0, self._loss_values(batch, outputs) * count)
        ones = ops.ones_like(outputs[:, :, 0], total.dtype)
        return ones * total / ops.sum(ones)

    def _require_sum_over_positions(self, batch: Any, outputs: Tensor) -> None:
        flat = arrays.map_arrays(lambda x: on_host(x)[0], (batch, outputs))

        def total(shape: tuple[int, int], start: int = 0) -> np.ndarray:
            def part(x: Any) -> Tensor:
                x = x[start : start + shape[0] * shape[1]]
                return ops.convert_to_tensor(x.reshape(*shape, *x.shape[1:]))

            return on_host(ops.sum(self._shares(*arrays.map_arrays(part, flat))))

        def adds_up() -> bool:
            whole, *others = total((1, 4)), total((2, 2)), total((1, 1)) + total((1, 3), 1)
            return not any(differ(whole, np.asarray(x), 1e-3) for x in others)

        with suppress(CannotRun):
            if self.count is not None and apart([self.loss], adds_up):
                return
        raise CannotServe(
            f"the loss '{self.loss.name}' gives one number",
            "Make it give a value for each position, or declare with `count=` what it divides "
            "their sum by.",
        )

    def values(self, batch: Any, outputs: Tensor) -> Tensor:
        """Return the loss's value for each position."""
        values = (self._shares if self.count else self._loss_values)(batch, outputs)
        return arrays.map_arrays(partial(ops.reshape, newshape=ops.shape(outputs)[:2]), values)

    def without_head(self) -> Self:
        """Return a copy that scores the outputs which the model's call gives."""
        other = copy(self)
        other.head = None
        return other

    @contextmanager
    def in_place_of_outputs(
        self, batch: Any, trains: bool, backward: Backward | None
    ) -> Iterator[None]:
        """Make the model's call return a stand-in, for one step on this batch."""
        step = _ScoredStep(self, batch, trains, backward)
        with ExitStack() as stack:
            stack.enter_context(autodiff.around_the_step())
            stack.enter_context(compat.wrap_call(self.model, step.call))
            stack.enter_context(wrapped(self.loss, "call", step.loss_values))
            for each in self.metrics:
                stack.enter_context(wrapped(each.metric, "update_state", _does_nothing))
            yield


@backend.untraced
def _does_nothing(*_: Any, **__: Any) -> None:
    return None


class _ScoredStep:
    """Hands the scores of one step from the model's call to the loss's.

    The metrics are updated in the loss's call too, since nothing else leaves `jax.grad`.
    """

    def __init__(self, scores: Scores, batch: Any, trains: bool, backward: Backward | None) -> None:
        self._scores, self._backward = scores, backward
        self._batch = tuple(keras.utils.unpack_x_y_sample_weight(batch))
        self._y, self._weights = map(_one, self._batch[1:])
        self._masks_metrics = masks_metrics(trains)
        self._values: Any = None
        self._gains: Tensors | None = None

    @backend.untraced
    def call(self, stock: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if compat.is_symbolic():
            return stock(*arguments, **keywords)
        if head := self._scores.head:
            return head.call(stock, arguments, keywords, partial(self._in_parts, head))
        return keras.tree.map_structure(self._at_once, stock(*arguments, **keywords))

    @backend.untraced
    def loss_values(self, _: Any, __: Any, stand_in: Tensor) -> Tensor:
        if self._gains is not None:
            metrics.add_all(self._scores.metrics, self._gains)
        values, self._gains = self._values, None
        if not self._scores.count:
            return values
        return ops.sum(values) / self._scores.divisor(self._batch, stand_in)

    def _at_once(self, outputs: Tensor) -> Tensor:
        return self._stand_in(*self._score(outputs, self._part(outputs)))

    def _in_parts(
        self, head: Head, function: Callable[..., Tensor], hidden: list[Tensor]
    ) -> Tensor:
        masks = None if self._scores.has_own_mask else head.masks_passed(hidden)
        foresight = None if masks is None else self._foresee(head, hidden[0], *masks)
        (values, mask), gains = in_parts(
            head.operations,
            lambda hidden, part: self._score(function(*hidden), part),
            hidden,
            self._part(hidden[0]),
            head.size,
            foresight,
            self._backward.make_sum if self._backward else Sum,
        )
        return self._stand_in((values, masks[0] if masks else mask), gains)

    def _part(self, like: Tensor) -> Any:
        """Return the batch and the metrics' weights, for the positions that `like` has."""
        given = self._batch if self._scores.count else (None, self._y, None)
        weights = self._weights_by_position() if self._scores.metrics else None
        weights = weights if weights is None else weights[:, : ops.shape(like)[1]]
        return _by_position(given, self._y, ops.shape(like)[1]), weights

    def _weights_by_position(self) -> Tensor | None:
        """Give each position its row's weight, if the sample weights are by row."""
        if self._weights is None:
            return None
        rows, length = ops.shape(self._y)[:2]
        return ops.broadcast_to(ops.reshape(self._weights, (rows, -1)), (rows, length))

    def _score(self, outputs: Tensor, part: Any) -> tuple[Any, Tensors]:
        """Return the loss's values and the outputs' mask; and the metrics' gains."""
        (batch, weights), length = part, ops.shape(self._y)[1]
        constant = arrays.map_arrays(ops.stop_gradient, outputs)
        if not self._masks_metrics and compat.mask_of(constant) is not None:
            constant = without_mask(constant)
        gains = [x.gains(_one(batch[1]), constant, weights, length) for x in self._scores.metrics]
        return (self._scores.values(batch, outputs), compat.mask_of(outputs)), metrics.by_key(gains)

    def _stand_in(self, scored: Any, gains: Tensors | None) -> Tensor:
        """Keep the scores for the loss's call, and return an output with their shape and mask."""
        values, mask = arrays.map_arrays(
            partial(widths.padded, width=ops.shape(self._y)[1]), scored
        )
        is_kept = self._is_kept()
        self._values, self._gains = _with_mask(values, is_kept), gains
        return _with_mask(ops.zeros_like(values, "float32")[..., None], mask)

    def _is_kept(self) -> Tensor | None:
        """Return the mask of the loss's `ignore_class`."""
        if (ignored := self._scores.ignored) is None:
            return None
        return ops.reshape(ops.not_equal(self._y, ignored), ops.shape(self._y)[:2])

    def _foresee(self, head: Head, like: Tensor, mask: Tensor | None = None) -> Foresight:
        """Let Keras reduce a loss of zeros. Its gradient tells how much each position counts."""
        x, y, weights = self._batch
        shape = ops.shape(like)[:2]
        blank = ops.zeros(shape, self._scores.loss.dtype)

        def loss_of(sources: Tensors) -> tuple[Tensors, None]:
            outputs = head.as_outputs(self._stand_in((sources["values"], mask), None))
            loss = compat.training_loss(self._scores.model, x, y, outputs, weights)
            return {"loss": ops.sum(loss)}, None

        with shadowed(self, _values=None):
            one = {"loss": ops.ones((), keras.config.floatx())}
            found, _ = autodiff.products(loss_of, {"values": blank}, one, Sum())
        cotangents = autodiff.constant(backend.dense(found["values"]))
        counts = None if weights is None else ops.not_equal(self._weights_by_position(), 0)
        marks = Marks(counts, mask if self._masks_metrics else None, self._is_kept())
        marks = Marks(*(x if x is None else x[:, : shape[1]] for x in marks))
        needs = (metric.needs(marks) for metric in self._scores.metrics)
        is_needed = reduce(ops.logical_or, needs, ops.not_equal(cotangents, 0))
        return Foresight(
            is_needed, self._backward.scale_loss(cotangents) if self._backward else None
        )


def _one(structure: Any) -> Any:
    return keras.tree.flatten(structure)[0]


def _for_count(batch: Any, outputs: Tensor | None) -> tuple[Any, ...]:
    """Return the arguments of `count`. Without outputs, it gets zeros in their place."""
    blank = ops.zeros((1, 4, 1)) if outputs is None else outputs
    return batch[0], batch[1], blank, batch[2]


def _by_position(batch: Any, y: Tensor, width: Any) -> Any:
    """Cut each array to its first positions. One that has no positions becomes `None`."""

    def cut(x: Any) -> Any:
        return x[:, :width] if tuple(getattr(x, "shape", ()))[1:2] == tuple(y.shape)[1:2] else None

    return keras.tree.map_structure(cut, batch)


def _first_positions(batch: Any, length: int) -> Any:
    """Return four positions of the batch's first row, with values."""
    batch = tuple(keras.utils.unpack_x_y_sample_weight(batch))
    places = np.arange(4) % length
    whole = arrays.map_arrays(devices.gathered, batch)
    part = _by_position(whole, _one(whole[1]), length)
    return arrays.map_arrays(lambda x: ops.take(x[:1], places, 1), part)


def _without_gradient(where: Tensor, x: Tensor) -> Tensor:
    """Stop the gradient where a mean has no positions, since it is 0 / 0 there."""
    return ops.where(where, ops.stop_gradient(x), x)
