"""The one seam on a model: its `train_step`, wrapped on the instance."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

from .. import compat
from ..backends import backend
from ..core.window import Window
from ..optimizers.conversion import find_all
from ..protocols import Model, Tensor
from ..shadowing import wrapped
from .counting import Count, Counter
from .frameworks import framework
from .loss_terms import Term, watching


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
        self._model, self._counter = model, counter
        self._has_loss = False
        # Until `_has_loss`, that of the loss's latest term.
        self._weight: Any = None
        self._trackers: set[int] = set()
        try:
            self.enter_context(wrapped(model, "compute_loss", self._compute_loss))
            for window in windows:
                self.enter_context(window.weighed_by(self.weight))
            framework.run_loss_ahead(model, arguments)
        except BaseException:
            self.close()
            raise

    def weight(self) -> Any:
        if not self._has_loss:
            raise ValueError(
                "`weigh_batches` finds the weight in `compute_loss`, which this model's "
                "`train_step` has not called. Call it, or pass `weight=` to `optimizer.apply`."
            )
        return self._weight

    @backend.untraced
    def _compute_loss(self, stock: Callable[..., Tensor], *given: Any, **keywords: Any) -> Tensor:
        if self._has_loss:
            return stock(*given, **keywords)
        names = ("x", "y", "y_pred", "sample_weight")
        batch = list(map((dict(zip(names, given, strict=False)) | keywords).get, names))
        count, terms = self._counter.count, []
        self._weight = count and count(*batch)

        def report(term: Term) -> None:  # each output's tracker is updated next
            terms.append(term)
            self._weight = self._weight if count else term.count()
            self._weigh_logs()

        with watching(self._model, report):
            loss = stock(*given, **keywords)
        if not count:
            self._weight = self._counter.weight(terms, *batch)
        self._has_loss = True
        self._weigh_logs()
        return loss

    def _weigh_logs(self) -> None:
        for tracker in compat.loss_trackers(self._model):
            if id(tracker) not in self._trackers and not self._counter.sums:
                self._trackers.add(id(tracker))
                self.enter_context(wrapped(tracker, "update_state", self._log))

    @backend.untraced
    def _log(self, update: Callable[..., Any], values: Tensor, sample_weight: Any = None) -> Any:
        return update(values, sample_weight=self._weight)
