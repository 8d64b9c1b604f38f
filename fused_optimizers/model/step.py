"""One call of a model's step, watched for the weight of its micro-batch.

`Step` finds the weight. `WeighedStep` hands it to the optimizer, and a split batch's `MicroStep`
to the sum over its micro-batches.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, Self

import keras
from keras import ops

from .. import compat
from ..backends import Runner, backend, devices
from ..backends.base.tensors import dtype_of
from ..core.window import Window
from ..protocols import Model, Tensor, Variable
from ..shadowing import wrapped
from .counting import CannotCombine, Counter, usable
from .inexactness import WHOLE_BATCH, Inexactness
from .loss_terms import Term, added_losses, rows_of, watching

# Stands for the weight of a batch without rows, by which the update can still divide.
_LEAST_WEIGHT = 1e-20
# The names of the variables that hold the open window's logged loss, and its metrics.
WINDOW_TOTALS, METRIC_TOTALS = "window_totals", "window_totals_of_metrics"


def times(loss: Any, factor: Any) -> Tensor:
    loss = ops.convert_to_tensor(loss)
    return loss * ops.cast(factor, loss.dtype)


def regularizers_times(model: Model, factor: Any) -> AbstractContextManager[None]:
    """Scale the weights' regularizers, which a sum over micro-batches must hold only once."""

    @backend.untraced
    def scaled(stock: Callable[[], list[Tensor]]) -> list[Tensor]:
        return [times(loss, factor) for loss in stock()]

    return compat.wrap_regularizers(model, scaled)


class Step(ExitStack):
    """Watches one replica's step while it runs or is traced. Its hooks end with it."""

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
        """Put the hooks on. The loss is not run ahead of an own step, which may edit its batch."""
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
        """Return this replica's or rank's own weight."""
        if not self._has_weight and self._called_loss:  # under `jax.grad`
            self._is_lazy, (x, y, _, sample_weight) = False, self._batch
            x = keras.utils.unpack_x_y_sample_weight(self._arguments[-1])[0] if x is None else x
            Runner.run_loss_ahead(self._model, (self._arguments[0], (x, y, sample_weight)))
        elif not self._has_weight and self._counter.count:
            x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(self._arguments[-1])
            self._weight = self._counter.divisor(None, (x, y, None, sample_weight))
            self._has_weight = True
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
        self._before_loss()
        count, self._terms = self._counter.count, []
        terms = self._terms

        def report(term: Term) -> None:  # each output's tracker is updated next
            terms.append(term)
            self._weight = self._weight if count else self._counter.divisor(term, batch)
            self._weigh_logs()

        self._weight, self._has_weight = count and self._counter.divisor(None, batch), True
        with watching(self._model, report):
            loss = stock(*given, **keywords)
        if not count:
            self._weight = self._counter.weight(terms, batch)
        self._after_loss(terms, batch)
        self._batch, self._called_loss = batch, True
        self._has_weight = not self._is_lazy or isinstance(self._weight, int | float | None)
        return loss

    def _before_loss(self) -> None:
        """Let a subclass look at what the forward pass has added to the loss."""

    def _after_loss(self, terms: list[Term], batch: list[Any]) -> None:
        """Let a subclass act once the loss's terms and the weight are known."""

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
    """Watches a `train_step` that is one micro-batch of the optimizer's window.

    `as_sum` is called if the loss turns out to be a sum, and gives the counter for that.
    """

    def __init__(
        self,
        model: Model,
        counter: Counter,
        windows: list[Window],
        arguments: tuple[Any, ...],
        inexactness: Inexactness,
        as_sum: Callable[[], Counter] | None,
    ) -> None:
        super().__init__(model, counter, arguments)
        self._windows, self._inexactness, self._as_sum = windows, inexactness, as_sum

    def _hook(self) -> None:
        super()._hook()
        model, windows = self._model, self._windows
        self._total_weight = devices.weigh_ranks(model, self.weight, self)
        with Runner.readable(model, self._arguments[0]):
            self._in_window = WindowStep(windows)
        self.enter_context(self._in_window.weighed_by(self._total_weight))
        if not self._is_lazy:  # a step of one's own on JAX may give a metric only its own state
            self.enter_context(compat.watching_metric_functions(model, self._metric_function))
        for optimizer in compat.inner_optimizers(model.optimizer):
            if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
                replica = windows[0].replicas.current
                self.enter_context(wrapped(optimizer, "check_finite", self._is_finite, replica))
        if self._counter.sums:
            self._count_regularizers_once()

    def _count_regularizers_once(self) -> None:
        """Scale the weights' regularizers so that they count once over micro-batches and ranks."""
        ranks = devices.replicas(self._model) / devices.loss_divisor(self._model)
        share = self._in_window.share_of_regularizers() / ranks
        self.enter_context(regularizers_times(self._model, share))

    def _before_loss(self) -> None:
        """Check the terms from `add_loss`. Keras sums one with a value for each row, as CTC's."""
        model, counter = self._model, self._counter
        has_own_loss = type(model).compute_loss is not keras.Model.compute_loss
        if counter.count or counter.has_seen_added_losses or has_own_loss:
            return
        counter.has_seen_added_losses = True
        if not (added := added_losses(model)):
            return
        leaves = keras.tree.flatten(self._arguments[-1])
        rows = next(tuple(x.shape)[:1] for x in leaves if len(getattr(x, "shape", ())))
        by_row = [tuple(getattr(loss, "shape", ()))[:1] == rows for loss in added]
        regularizes = any(x.activity_regularizer is not None for x in compat.all_layers(model))
        if counter.sums:
            disagree = regularizes and compat.AVERAGES_ACTIVITY
        elif self._as_sum and model.loss is None and all(by_row):
            self._counter, disagree = self._as_sum(), False
            self._count_regularizers_once()
        else:
            disagree = any(by_row) or (regularizes and not compat.AVERAGES_ACTIVITY)
        if disagree:
            self._inexactness.note(
                "One part of the loss sums over the batch's rows and another averages, so no "
                "weight per micro-batch suits both. Make each term from `add_loss` or an activity "
                f"regularizer divide as the main loss does. {WHOLE_BATCH}"
            )

    def _goes_by_shapes(self) -> bool:
        """Tell whether the weight follows from the batch's shapes alone, on the only replica."""
        has_count = self._counter.count or self._counter.sums
        has_mask = any(term.basis() for term in self._terms)
        return not (has_count or has_mask) and devices.replicas(self._model) == 1

    def _after_loss(self, terms: list[Term], batch: list[Any]) -> None:
        self._counter.warn_of_one_number(terms, *batch[:3])
        is_traced = not (self._is_lazy or isinstance(self._weight, int | float))
        if is_traced and self._goes_by_shapes():
            # A weight that is surely positive spares the update its guards.
            self._weight = ops.maximum(ops.cast(self._weight, "float32"), _LEAST_WEIGHT)
            self.enter_context(self._in_window.weighed_by(self._total_weight, is_positive=True))

    @backend.untraced
    def _log(
        self, tracker: Any, update: Callable[..., Any], values: Tensor, sample_weight: Any = None
    ) -> None:
        # Keras weighs the logged losses by rows, which is right if the window does so too.
        is_by_rows = sample_weight is not None and self._has_weight and self._goes_by_shapes()
        if is_by_rows or any(len(getattr(x, "shape", ())) for x in (values, sample_weight)):
            update(values, sample_weight=sample_weight)
            return
        model, value = self._model, ops.cast(values, "float32")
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
    def _metric_function(
        self, metric: Any, function: Callable[..., Tensor], y: Any, y_pred: Any, **keywords: Any
    ) -> Tensor:
        value = function(y, y_pred, **keywords)
        if len(getattr(value, "shape", ())):
            return value
        self._in_window.log_metric(self._model, metric, value, rows_of(y_pred))
        return ops.zeros((0,))  # for which the metric counts nothing

    @backend.untraced
    def _is_finite(self, stock: Callable[..., Tensor], gradients: list[Tensor]) -> Tensor:
        """Take no NaN for an overflow in a micro-batch of weight zero, whose mean is 0 / 0."""
        weight = self._total_weight() if self._has_weight or self._counter.count else None
        finite = stock(gradients)
        return finite if weight is None else ops.logical_or(finite, ops.equal(weight, 0))


def prepare_logs(model: Model) -> None:
    """Make the variables for the window's logs now, since a step on JAX cannot."""
    for tracker in compat.loss_trackers(model):
        _totals(tracker)
    if compat.metrics_as_given(model):
        _metric_totals(model)
    compat.note_new_state(model)


def has_logs(model: Model) -> bool:
    """Tell whether `prepare_logs` has run since the latest `compile`."""
    return any(v.name == WINDOW_TOTALS for v in compat.loss_trackers(model)[0].variables)


def _totals(tracker: Any, name: str = WINDOW_TOTALS, *leading: int) -> Variable:
    """Return the variable for the open window's value, its weight and its rows."""
    for variable in (v for v in tracker.variables if v.name == name):
        return variable
    with backend.building():
        return tracker.add_variable((*leading, 3), "zeros", tracker.dtype, name=name)


def _metric_totals(model: Model) -> Variable:
    """Return those of all metrics. The loss's tracker holds them, so the user's stay as made."""
    return _totals(
        compat.loss_trackers(model)[0], METRIC_TOTALS, len(compat.metrics_as_given(model))
    )


class WindowStep:
    """Makes a weighed step, or a split batch, one micro-batch of the optimizer's windows.

    It gives the optimizer the step's weight, counts the regularizers of a summed loss once, and
    logs the loss of the whole window. Make it before the step, since it reads the window's state.
    """

    def __init__(self, windows: Sequence[Window]) -> None:
        self.windows = windows
        self._opens_window, self._is_first_to_count = windows[0].emptiness()

    def share_of_regularizers(self) -> Tensor:
        """Return 1 in the window's first step that counts, and 0 in the others."""
        return ops.cast(self._is_first_to_count, "float32")

    @contextmanager
    def weighed_by(self, weight: Callable[[], Any], is_positive: bool = False) -> Iterator[None]:
        """Give the optimizer this weight for a call inside the block. See `Window.weighed_by`."""
        with ExitStack() as stack:
            for window in self.windows:
                stack.enter_context(window.weighed_by(weight, is_positive))
            yield

    def log(self, tracker: Any, value: Tensor, weight: Any, rows: Any) -> None:
        """Log the loss as if the whole window were one batch, which Keras weighs by its rows.

        Without a `weight` the loss is a sum, and without `rows` each batch counts 1.
        """
        totals = _totals(tracker)
        totals.assign(self._logged(tracker, totals.value, value, weight, rows))

    def log_metric(self, model: Model, metric: Any, value: Tensor, rows: Any) -> None:
        """Log a metric that gives one number for a batch, as the mean over the window's rows."""
        totals = _metric_totals(model)
        place = list(map(id, compat.metrics_of(model))).index(id(metric))
        new = self._logged(metric, totals.value[place], value, rows, None)
        totals.assign(ops.slice_update(totals.value, (place, 0), new[None]))

    def _logged(
        self, tracker: Any, totals: Tensor, value: Tensor, weight: Any, rows: Any
    ) -> Tensor:
        """Replace what the tracker holds of the window, and return the window's new totals."""
        dtype, before = dtype_of(totals), ops.where(self._opens_window, 0.0, totals)
        value = ops.stop_gradient(ops.cast(value, dtype))
        if weight is None:
            mean, total = before[0] + value, before[1]
        else:
            weight = ops.cast(weight, dtype)
            total = before[1] + weight
            mean = before[0] + (value - before[0]) * ops.divide_no_nan(weight, total)
        if rows is None:  # the tracker holds nothing of a window that began before its reset
            held, rows = ops.minimum(before[2], ops.cast(tracker.count, dtype)), ops.ones_like(mean)
        else:
            held, rows = before[2], before[2] + ops.cast(rows, dtype)
        tracker.total.assign_add(ops.cast(mean * rows - before[0] * held, tracker.dtype))
        tracker.count.assign_add(ops.cast(rows - held, tracker.dtype))
        return ops.stack([mean, total, rows])
