"""One call of a model's step, watched for the weight of its micro-batch.

`Step` finds the weight. `WeighedStep` hands it to the optimizer, and a split batch's `MicroStep`
to the sum over its micro-batches.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any, Self

import keras
from keras import ops

from .. import compat
from ..backends import Runner, backend, devices
from ..core.window import Window
from ..protocols import Model, Tensor
from ..shadowing import wrapped
from .counting import CannotCombine, Counter, usable
from .loss_terms import Term, rows_of, watching
from .window_step import WindowStep


def times(loss: Any, factor: Any) -> Tensor:
    loss = ops.convert_to_tensor(loss)
    return loss * ops.cast(factor, loss.dtype)


def regularizers_times(model: Model, factor: Any) -> AbstractContextManager[None]:
    """A sum over micro-batches must hold the regularizers of the weights once."""

    @backend.untraced
    def scaled(stock: Callable[[], list[Tensor]]) -> list[Tensor]:
        return [times(loss, factor) for loss in stock()]

    return compat.wrap_regularizers(model, scaled)


class Step(ExitStack):
    """One replica's step, while it runs or is traced. Its hooks end with it."""

    training = True

    def __init__(self, model: Model, counter: Counter, arguments: tuple[Any, ...]) -> None:
        super().__init__()
        self._model, self._counter, self._arguments = model, counter, arguments
        # The loss's terms and arguments, once it has been computed.
        self._terms: list[Term] = []
        self._batch: list[Any] = []
        self._weight: Any = None
        self._has_weight = self._called_loss = self._is_lazy = False
        self._hooked_trackers: set[int] = set()

    def begin(self, is_own: bool) -> Self:
        """A step that `is_own` may edit its batch, or skip the loss. So that is not run ahead."""
        self._is_lazy = self.training and is_own and Runner.hides_the_loss_in_grad
        try:
            self._hook()
            if self.training and not self._is_lazy:
                Runner.run_loss_ahead(self._model, self._arguments)
        except BaseException:
            self.close()
            raise
        return self

    def _hook(self) -> None:
        self.callback(compat.forget_losses, self._model)
        self.enter_context(wrapped(self._model, "compute_loss", self._compute_loss))
        self._weigh_logs()

    # The weight

    def weight(self) -> Any:
        """This replica's or rank's own weight."""
        if not self._has_weight and self._called_loss:  # under `jax.grad`
            self._is_lazy, (x, y, _, sample_weight) = False, self._batch
            x = keras.utils.unpack_x_y_sample_weight(self._arguments[-1])[0] if x is None else x
            Runner.run_loss_ahead(self._model, (self._arguments[0], (x, y, sample_weight)))
        elif not self._has_weight and self._counter.count:
            x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(self._arguments[-1])
            self._weight, self._has_weight = self._counter.count(x, y, None, sample_weight), True
        if not self._has_weight:
            raise CannotCombine(
                "A micro-batch's weight is found in `compute_loss`, which this model's "
                f"`{'train' if self.training else 'test'}_step` has not called. Call it, or pass "
                f"`count=`, the number that the loss averages over: {self._counter.remedy}."
            )
        return self._weight

    def _weight_if_any(self) -> Any:
        return self.weight() if self._has_weight or self._counter.count else None

    @backend.untraced
    def _compute_loss(self, stock: Callable[..., Tensor], *given: Any, **keywords: Any) -> Tensor:
        if self._has_weight:
            return stock(*given, **keywords)
        names = ("x", "y", "y_pred", "sample_weight")
        batch = list(map((dict(zip(names, given, strict=False)) | keywords).get, names))
        count, terms = self._counter.count, []

        def report(term: Term) -> None:  # each output's tracker is updated next
            terms.append(term)
            self._weight = self._weight if count or self._counter.sums else term.count()
            self._weigh_logs()

        self._weight, self._has_weight = count and count(*batch), True
        with watching(self._model, report):
            loss = stock(*given, **keywords)
        if not count:
            self._weight = self._counter.weight(terms, *batch)
        self._check_terms(terms, batch)
        self._terms, self._batch, self._called_loss = terms, batch, True
        self._has_weight = not self._is_lazy or isinstance(self._weight, int | float | None)
        return loss

    def _check_terms(self, terms: list[Term], batch: list[Any]) -> None:
        """For a subclass that doubts the weight."""

    # The logged loss

    def _trackers(self) -> list[Any]:
        return compat.loss_trackers(self._model)

    def _weigh_logs(self) -> None:
        for tracker in self._trackers():
            if id(tracker) not in self._hooked_trackers:
                self._hooked_trackers.add(id(tracker))
                self.enter_context(wrapped(tracker, "update_state", partial(self._log, tracker)))

    def _log(
        self, tracker: Any, update: Callable[..., Any], values: Tensor, sample_weight: Any = None
    ) -> None:
        raise NotImplementedError


class WeighedStep(Step):
    """A `train_step` that is one micro-batch of the optimizer's window."""

    def __init__(
        self, model: Model, counter: Counter, windows: list[Window], arguments: tuple[Any, ...]
    ) -> None:
        super().__init__(model, counter, arguments)
        self._windows = windows

    def _hook(self) -> None:
        super()._hook()
        model, windows = self._model, self._windows
        self._total_weight = devices.weigh_ranks(model, self.weight, self)
        with Runner.readable(model, self._arguments[0]):
            self._in_window = WindowStep(windows)
        self.enter_context(self._in_window.weighed_by(self._total_weight))
        for optimizer in compat.inner_optimizers(model.optimizer):
            if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
                replica = windows[0].replicas.current
                self.enter_context(wrapped(optimizer, "check_finite", self._is_finite, replica))
        if self._counter.sums:  # over micro-batches, and over ranks
            ranks = devices.replicas(model) / devices.loss_divisor(model)
            share = self._in_window.share_of_regularizers() / ranks
            self.enter_context(regularizers_times(model, share))

    def _check_terms(self, terms: list[Term], batch: list[Any]) -> None:
        self._counter.warn_of_one_number(terms, *batch[:3])

    @backend.untraced
    def _log(
        self, tracker: Any, update: Callable[..., Any], values: Tensor, sample_weight: Any = None
    ) -> None:
        model, value = self._model, ops.cast(values, "float32")
        if len(value.shape) or len(getattr(sample_weight, "shape", ())):
            update(values, sample_weight=sample_weight)
            return
        if self._counter.sums:
            value, weight = devices.summed(model, [value])[0] / devices.loss_divisor(model), None
        else:
            weight = self._weight_if_any()
            weight, counts = usable(rows_of(self._arguments[-1]) if weight is None else weight)
            value = value if counts is None else ops.where(counts, value, 0.0)  # it may be 0 / 0
            if devices.replicas(model) > 1:
                weight = ops.cast(weight, "float32")
                total, weight = devices.summed(model, [value * weight, weight])
                value = ops.divide_no_nan(total, weight)
        self._in_window.log(tracker, value, weight, sample_weight)

    @backend.untraced
    def _is_finite(self, stock: Callable[..., Tensor], gradients: list[Tensor]) -> Tensor:
        """A micro-batch of weight zero may have NaN gradients, which are no overflow."""
        weight = self._total_weight() if self._has_weight or self._counter.count else None
        finite = stock(gradients)
        return finite if weight is None else ops.logical_or(finite, ops.equal(weight, 0))
