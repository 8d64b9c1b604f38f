"""The one seam on a model: its `train_step`, wrapped on the instance."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

import keras
from keras import ops

from .. import compat
from ..backends import backend
from ..core.window import Window
from ..optimizers.conversion import find_all
from ..protocols import Model, Tensor
from ..shadowing import wrapped
from . import averaging, logs
from .counting import Count, Counter
from .frameworks import framework
from .loss_terms import Term, rows_of, watching


def seam_of(model: Model) -> "Seam | None":
    return getattr(vars(model).get("train_step"), "seam", None)


class Seam:
    """Lasts as long as the model, and runs each `train_step` inside a `Step`."""

    counter: Counter

    def __init__(self, model: Model) -> None:
        self._model = model
        self._count: Count | None = None
        self._compiled: tuple[Any, Any] = (None, None)
        self._windows: list[Window] = []
        train_step = model.train_step

        def step(*arguments: Any) -> Any:
            with self._begin(arguments):
                return train_step(*arguments)

        vars(step)["seam"] = self
        vars(model)["train_step"] = step
        compat.after_each_build(model, self._make_state)

    def weigh_by(self, count: Count | None) -> None:
        self._count, self._compiled = count, (None, None)
        self.connect()

    def connect(self) -> bool:
        """Follow the latest `compile`. Returns whether it has an accumulating optimizer."""
        current = (self._model.optimizer, compat.loss_trackers(self._model)[0])
        if any(new is not old for new, old in zip(current, self._compiled, strict=True)):
            windows = [optimizer._window for optimizer in find_all(self._model.optimizer)]
            for window in windows:
                window.expect_weights()
            reductions = {window.optimizer.reduction for window in windows}
            self.counter = Counter(self._model, self._count, reductions)
            self._windows, self._compiled = windows, current
        return bool(self._windows)

    def _make_state(self) -> None:
        if self.connect() and self.counter.sums:
            logs.prepare_for_sums(self._model)

    @backend.untraced
    def _begin(self, arguments: tuple[Any, ...]) -> AbstractContextManager[Any]:
        if not self.connect():  # compiled again, with a stock optimizer
            return nullcontext()
        return Step(self._model, self.counter, self._windows, arguments)


class Step(ExitStack):
    """One replica's `train_step`, while it runs or is traced. Its hooks end with it."""

    def __init__(
        self, model: Model, counter: Counter, windows: list[Window], arguments: tuple[Any, ...]
    ) -> None:
        super().__init__()
        self._model, self._counter, self._arguments = model, counter, arguments
        # The loss's terms and arguments, once it has been computed.
        self._terms: list[Term] = []
        self._batch: list[Any] = []
        self._weight: Any = None
        self._has_weight = self._called_loss = False
        self._trackers: set[int] = set()
        # With `count`, a step of the model's own need not call the loss.
        self._is_lazy = bool(counter.count) and type(model).train_step is not keras.Model.train_step
        try:
            self._hook(windows)
            if not self._is_lazy:
                framework.run_loss_ahead(model, arguments)
        except BaseException:
            self.close()
            raise

    def _hook(self, windows: list[Window]) -> None:
        model, sums = self._model, self._counter.sums
        self.push(self._end)
        self.enter_context(wrapped(model, "compute_loss", self._compute_loss))
        self._weigh_logs()
        self._ranks, weight = framework.across_ranks(model, self.weight, self)
        self._total_weight = weight or self.weight
        for window in windows:
            self.enter_context(window.weighed_by(self._total_weight))
        for optimizer in compat.inner_optimizers(model.optimizer):
            if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
                replica = windows[0].replicas.current
                self.enter_context(wrapped(optimizer, "check_finite", self._is_finite, replica))
        if sums:
            with framework.optimizer_state(model, self._arguments):
                self._opens_window, self._is_first_to_count = windows[0].emptiness()
            self.enter_context(compat.wrap_regularizers(model, self._regularizers))

    def _end(self, failure: type[BaseException] | None, *_: Any) -> None:
        if self._batch and not failure and not self._counter.has_tried:
            self._counter.has_tried = True
            averaging.warn_if_rows_may_be_wrong(self._terms, *self._batch[:3])

    # The weight

    def weight(self) -> Any:
        """This replica's or rank's own weight."""
        if not self._has_weight and self._counter.count:
            if self._called_loss:  # under `jax.grad`
                self._is_lazy = False
                framework.run_loss_ahead(self._model, self._arguments)
            else:
                x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(self._arguments[-1])
                self._weight = self._counter.count(x, y, None, sample_weight)
                self._has_weight = True
        if not self._has_weight:
            raise ValueError(
                "`weigh_batches` finds the weight in `compute_loss`, which this model's "
                "`train_step` has not called. Call it, or pass `count=` to `weigh_batches`."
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
        self._terms, self._batch, self._called_loss = terms, batch, True
        self._has_weight = not (self._is_lazy and framework.confines_the_loss)
        return loss

    # What else follows from the weight

    def _weigh_logs(self) -> None:
        for tracker in compat.loss_trackers(self._model):
            if id(tracker) not in self._trackers:
                self._trackers.add(id(tracker))
                self.enter_context(wrapped(tracker, "update_state", partial(self._log, tracker)))

    @backend.untraced
    def _log(
        self, tracker: Any, update: Callable[..., Any], values: Tensor, sample_weight: Any = None
    ) -> None:
        values, weight = logs.counted(values, self._weight_if_any())
        if self._counter.sums:
            rows = rows_of(self._arguments[-1]) if sample_weight is None else sample_weight
            logs.log_sum(tracker, update, values * self._ranks, rows, self._opens_window)
        else:
            update(values, sample_weight=sample_weight if weight is None else weight)

    @backend.untraced
    def _is_finite(self, stock: Callable[..., Tensor], gradients: list[Tensor]) -> Tensor:
        """A micro-batch of weight zero may have NaN gradients, which are no overflow."""
        weight = self._total_weight() if self._has_weight or self._counter.count else None
        finite = stock(gradients)
        return finite if weight is None else ops.logical_or(finite, ops.equal(weight, 0))

    @backend.untraced
    def _regularizers(self, stock: Callable[[], list[Tensor]]) -> list[Tensor]:
        """A sum over micro-batches, and over ranks, must hold them once."""
        share = ops.cast(self._is_first_to_count, "float32") / self._ranks
        return [loss * ops.cast(share, loss.dtype) for loss in map(ops.convert_to_tensor, stock())]
