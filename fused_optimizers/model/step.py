"""One call of a model's step, watched for the weight of its micro-batch."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, Self

import keras
from keras import ops

from .. import compat
from ..backends import backend
from ..core.window import Window
from ..protocols import Model, Tensor
from ..shadowing import wrapped
from . import averaging, logs, regularizers
from .counting import Counter
from .frameworks import framework
from .loss_terms import Term, rows_of, watching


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

    def begin(self, may_skip_loss: bool) -> Self:
        """A step that `may_skip_loss` does not have it run ahead, until it has called it."""
        self._is_lazy = self.training and may_skip_loss and framework.confines_the_loss
        try:
            self._hook()
            if self.training and not self._is_lazy:
                framework.run_loss_ahead(self._model, self._arguments)
        except BaseException:
            self.close()
            raise
        return self

    def _hook(self) -> None:
        self.push(self._end)
        self.enter_context(wrapped(self._model, "compute_loss", self._compute_loss))
        self._weigh_logs()

    def _end(self, failure: type[BaseException] | None, *_: Any) -> None:
        if self._batch and not failure and not self._counter.has_tried:
            self._counter.has_tried = True
            averaging.warn_if_rows_may_be_wrong(self._terms, self._batch, self._counter.remedy)

    # The weight

    def weight(self) -> Any:
        """This replica's or rank's own weight."""
        if not self._has_weight and self._called_loss:  # under `jax.grad`
            self._is_lazy = False
            framework.run_loss_ahead(self._model, self._arguments)
        elif not self._has_weight and self._counter.count:
            x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(self._arguments[-1])
            self._weight, self._has_weight = self._counter.count(x, y, None, sample_weight), True
        if not self._has_weight:
            raise ValueError(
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
        self._terms, self._batch, self._called_loss = terms, batch, True
        self._has_weight = not self._is_lazy
        return loss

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
        self._ranks, weight = framework.across_ranks(model, self.weight, self)
        self._total_weight = weight or self.weight
        for window in windows:
            self.enter_context(window.weighed_by(self._total_weight))
        for optimizer in compat.inner_optimizers(model.optimizer):
            if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
                replica = windows[0].replicas.current
                self.enter_context(wrapped(optimizer, "check_finite", self._is_finite, replica))
        if self._counter.sums:
            with framework.optimizer_state(model, self._arguments):
                self._opens_window, is_first_to_count = windows[0].emptiness()
            # A sum over micro-batches, and over ranks, must hold the regularizers once.
            share = ops.cast(is_first_to_count, "float32") / self._ranks
            self.enter_context(regularizers.of_weights_times(model, share))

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
