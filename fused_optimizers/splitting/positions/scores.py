"""The loss and the metrics at each position, computed in the model's call in place of its outputs.

Keras then weighs, masks and reduces those values as it always does. So the outputs need not exist
for a whole row: `positions` makes them a few at a time, and `trim_padding` leaves some out.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from functools import partial
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from ... import compat
from ...backends import autodiff, backend, devices
from ...backends.base.loop import has_rows
from ...model import members
from ...model.counting import Count
from ...protocols import Model, Tensor
from ...shadowing import wrapped
from ..check import table
from ..check.trial import Context, Trial
from ..cut import arrays
from ..cut.forward import Forward
from ..trim_padding import widths
from .head import CannotServe, Head, require_by_position


def _with_mask(tensor: Tensor, mask: Tensor | None) -> Tensor:
    if mask is not None:
        compat.set_mask(tensor, mask)
    return tensor


class Scores:
    """Computes the scores of a model with one output of the shape (rows, positions, classes).

    `outputs` is a sample of it, with 4 positions. Raises `CannotServe` if the loss or a metric
    does not go position by position.
    """

    def __init__(
        self, model: Model, batch: Any, outputs: Any, count: Count | None, head: Head | None = None
    ) -> None:
        self._model, self.head = model, head
        y = keras.utils.unpack_x_y_sample_weight(batch)[1]
        targets, predictions = keras.tree.flatten(y), keras.tree.flatten(outputs)
        for method in ("compute_loss", "compute_metrics", "compute_loss_and_updates"):
            if members.is_own(model, method):
                raise CannotServe(f"the model's own `{method}` may read all outputs at once")
        if len(targets) != 1 or len(getattr(targets[0], "shape", ())) < 2 or len(predictions) != 1:
            raise CannotServe("it needs one output, and one array with a target for each position")
        with devices.variable_scope(model):
            losses, self._metrics = compat.loss_and_metrics(model, y, outputs)
        if len(losses) != 1 or type(losses[0]).__call__ is not keras.losses.Loss.__call__:
            raise CannotServe("it needs one loss, whose reduction is Keras's")
        self._loss, self._count = losses[0], None
        sample = _first_positions(batch, targets[0].shape[1]), predictions[0]
        if has_rows(self._loss_values(*sample)) or not head:
            if not _is_known(self._loss, table.is_loss_by_row(self._loss), *sample):
                require_by_position(self._loss, self._loss_values, sample, "the loss")
        else:
            self._count = count
            self._require_sum_over_positions(*sample)
        if callable(count) and count(*_for_count(*sample)) != count(*_for_count(sample[0], None)):
            raise CannotServe("`count` reads the outputs, which never exist for a whole row")
        for metric in self._metrics:
            if type(metric).update_state is not keras.metrics.MeanMetricWrapper.update_state:
                raise CannotServe(f"the metric '{metric.name}' is no mean of a value per position")
            function = compat.metric_function(metric).func
            is_listed = table.is_metric_by_row(function) and not isinstance(function, keras.Loss)
            if not _is_known(metric, is_listed, *sample):
                require_by_position(metric, partial(_metric_values, metric), sample, "the metric")

    # The values for some positions. `batch` holds those of x, y and the sample weights.

    def _loss_values(self, batch: Any, outputs: Tensor) -> Tensor:
        loss = self._loss
        pair = (ops.convert_to_tensor(x, loss.dtype) for x in (_targets(batch), outputs))
        return type(loss).call(loss, *pair)

    def _divisor(self, batch: Any, outputs: Tensor) -> Tensor:
        count = self._count(*_for_count(batch, outputs)) if callable(self._count) else 1
        return ops.cast(count, self._loss.dtype)

    def _shares(self, batch: Any, outputs: Tensor) -> Tensor:
        """Spread the sum behind a loss that is one number evenly over the positions."""
        count = self._divisor(batch, outputs)
        outputs = arrays.map_arrays(partial(_without_gradient, count == 0), outputs)
        total = ops.where(count == 0, 0, self._loss_values(batch, outputs) * count)
        ones = ops.ones_like(outputs[:, :, 0], total.dtype)
        return ones * total / ops.sum(ones)

    def _require_sum_over_positions(self, batch: Any, outputs: Tensor) -> None:
        def total(flat: Any, shape: tuple[int, int], start: int = 0) -> Tensor:
            def part(x: Tensor) -> Tensor:
                return ops.reshape(x[start : start + shape[0] * shape[1]], (*shape, *x.shape[1:]))

            return ops.sum(self._shares(*arrays.map_arrays(part, flat)))

        def totals(*flat: Any) -> list[Tensor]:
            apart = total(flat, (1, 1)) + total(flat, (1, 3), 1)
            return [total(flat, (1, 4)), total(flat, (2, 2)), apart]

        flat = arrays.map_arrays(lambda x: x[0], (batch, outputs))
        trial = Trial(Forward([self._loss], totals, (flat, {})), (), Context(real=lambda x: x))
        if not (self._count and trial.gives_equal_results(1e-3)):
            raise CannotServe(
                f"the loss '{self._loss.name}' gives one number. Make it give a value for each "
                "position, or declare with `count=` what it divides their sum by"
            )

    def _score(self, batch: Any, outputs: Tensor) -> tuple[Any, ...]:
        """Return the loss's values, the outputs' mask, and each metric's values."""
        loss = (self._shares if self._count else self._loss_values)(batch, outputs)
        constant = arrays.map_arrays(ops.stop_gradient, outputs)
        metrics = [_metric_values(metric, batch, constant) for metric in self._metrics]
        shaped = partial(ops.reshape, newshape=ops.shape(outputs)[:2])
        return arrays.map_arrays(shaped, (loss, compat.mask_of(outputs), metrics))

    def without_head(self) -> Self:
        """Return a copy that scores the outputs which the model's call gives."""
        other = copy(self)
        other.head = None
        return other

    # In the step

    @contextmanager
    def in_place_of_outputs(self, batch: Any) -> Iterator[None]:
        """Make the model's call return the scores, for one step on this batch."""
        batch = tuple(keras.utils.unpack_x_y_sample_weight(batch))
        y, losses, places = _targets(batch), [], {}

        def stand_in(loss: Tensor, mask: Tensor | None, metrics: Sequence[Tensor]) -> Tensor:
            """Pack the metrics' values as the model's output, their only way out of `jax.grad`."""
            losses.append(_restored(self._loss, loss, y))
            columns = [ops.zeros_like(losses[-1], "float32")]
            for metric, values in zip(self._metrics, metrics, strict=True):
                own_mask = compat.mask_of(values := _restored(metric, values, y))
                places[id(metric)] = len(columns), own_mask is not None
                columns += [ops.cast(x, "float32") for x in (values, own_mask) if x is not None]
            mask = None if mask is None else widths.padded(mask, ops.shape(y)[1])
            return _with_mask(ops.stop_gradient(ops.stack(columns, -1)), mask)

        @backend.untraced
        def call(stock: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
            def scored(run: Callable[..., Any], inputs: Any) -> Tensor:
                width = ops.shape(keras.tree.flatten(inputs)[0])[1]
                part = _by_position(batch if self._count else (None, y, None), y, width)
                return stand_in(*run(self._score, part, inputs))

            if compat.is_symbolic():
                return stock(*arguments, **keywords)
            if self.head:
                return self.head.call(stock, arguments, keywords, scored)
            score = partial(scored, lambda score, part, outputs: score(part, outputs))
            return keras.tree.map_structure(score, stock(*arguments, **keywords))

        def loss_values(_: Any, __: Any, scores: Tensor) -> Tensor:
            if not self._count:
                return losses[-1]
            return ops.sum(losses[-1]) / self._divisor(batch, scores)

        def metric_values(metric: Any, _: Any, __: Any, scores: Tensor, **___: Any) -> Tensor:
            place, has_mask = places[id(metric)]
            return _with_mask(scores[..., place], scores[..., place + 1] > 0 if has_mask else None)

        with ExitStack() as stack:
            stack.enter_context(autodiff.around_the_step())
            stack.enter_context(compat.wrap_call(self._model, call))
            stack.enter_context(wrapped(self._loss, "call", backend.untraced(loss_values)))
            for metric in self._metrics:
                function = backend.untraced(partial(metric_values, metric))
                stack.enter_context(compat.wrap_metric_function(metric, function))
            yield


def _is_known(loss_or_metric: Any, is_listed: bool, batch: Any, outputs: Tensor) -> bool:
    """Tell whether it is one of Keras's that reduce only the classes. CTC reduces the positions."""
    is_ctc = isinstance(loss_or_metric, keras.losses.CTC) or "ctc" in loss_or_metric.name
    reduces = any(table.reduces(loss_or_metric, outputs, axis) for axis in (0, 1))
    return is_listed and len(outputs.shape) == 3 and not (reduces or is_ctc)


def _targets(batch: Any) -> Tensor:
    return keras.tree.flatten(batch[1])[0]


def _metric_values(metric: Any, batch: Any, outputs: Tensor) -> Tensor:
    return compat.metric_function(metric)(_targets(batch), outputs)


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
    part = _by_position(whole, _targets(whole), length)
    return arrays.map_arrays(lambda x: ops.take(x[:1], places, 1), part)


def _restored(owner: Any, values: Tensor, y: Tensor) -> Tensor:
    """Pad a loss's or a metric's values to the targets' width, with its `ignore_class` mask."""
    values = arrays.map_arrays(partial(widths.padded, width=ops.shape(y)[1]), values)
    if compat.mask_of(values) is None or (ignored := compat.ignored_class(owner)) is None:
        return values
    return _with_mask(values, ops.reshape(ops.not_equal(y, ignored), ops.shape(values)))


def _without_gradient(where: Tensor, x: Tensor) -> Tensor:
    """Stop the gradient where a mean has no positions, since it is 0 / 0 there."""
    return ops.where(where, ops.stop_gradient(x), x)
