"""`weigh_batches`: make `fit` tell the optimizer how much each micro-batch counts."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras

from .. import compat
from ..backends import backend
from ..optimizers.accumulating import Accumulating
from ..optimizers.conversion import find_all
from ..protocols import Model, Tensor
from .loss_terms import Term, added_losses, rows_of, watching

Count = Callable[[Any, Any, Any, Any], Any]


def weigh_batches(model: Model, count: Count | None = None) -> None:
    """Make `fit` and `train_on_batch` weigh each micro-batch by the size of its loss.

    Without this all micro-batches count equally, which is wrong for a short last batch and for
    padded sequences. The logged training loss is weighted in the same way. The weighing
    continues after a new `compile`. After `load_model`, call this again; a warning says so.

    ```python
    model.compile(AdamAccumulated(4), loss="sparse_categorical_crossentropy")
    weigh_batches(model)
    ```

    Args:
        model: A compiled model whose optimizer is, or wraps, an accumulating one.
        count: A function of `(x, y, y_pred, sample_weight)` that gives the weight. By default
            it is the number of terms that the loss averages over: rows, unmasked positions, or
            the weights' sum for `mean_with_sample_weight`. If the loss has parts that average
            over different things, no single weight is right, and the first step raises.
    """
    optimizer = getattr(model, "optimizer", None)
    if not find_all(optimizer):
        raise ValueError(
            "Call `weigh_batches` after `compile`, on a model with an accumulating optimizer. "
            f"Received: a model whose optimizer is {type(optimizer).__name__}"
        )
    if count is not None and not callable(count):
        raise ValueError(
            "`count` must be a function of (x, y, y_pred, sample_weight). "
            f"Received: count={count!r}"
        )
    if compat.uses_nnx():
        raise ValueError("`weigh_batches` does not support Keras's NNX mode.")
    weigher = weigher_of(model) or Weigher(model)
    weigher.count = count
    weigher.connect()
    model.train_function = None  # a step traced before knows no weights


def weigher_of(model: Model) -> "Weigher | None":
    return getattr(vars(model).get("train_step"), "weigher", None)


@dataclass
class _Step:
    """One replica's `train_step`, while it runs or is traced."""

    has_loss: bool = False
    # Until `has_loss`, that of the loss's latest term.
    weight: Any = None


class Weigher:
    """Wraps one model's `train_step` and `compute_loss`, on the instance.

    The weight goes to the optimizer by a side door, because the stock step passes none and
    `LossScaleOptimizer` accepts none.
    """

    def __init__(self, model: Model) -> None:
        self.count: Count | None = None
        self._model = model
        self._optimizers: list[Accumulating] = []
        self._connected: tuple[Any, Any] = (None, None)
        self._steps: dict[int, _Step] = {}
        self._proportions: list[float] | None = None
        train_step, compute_loss = model.train_step, model.compute_loss

        def weighed_step(*arguments: Any) -> Any:
            if not self._begin_step(arguments):
                return train_step(*arguments)
            try:
                return train_step(*arguments)
            finally:
                self._end_step()

        @backend.untraced
        @functools.wraps(compute_loss)
        def watched_loss(*arguments: Any, **keywords: Any) -> Tensor:
            step = self._step()
            if step is None or step.has_loss:
                return compute_loss(*arguments, **keywords)
            loss, step.weight = self.loss_and_weight(compute_loss, *arguments, **keywords)
            step.has_loss = True
            return loss

        vars(weighed_step)["weigher"] = self
        model.__dict__.update(train_step=weighed_step, compute_loss=watched_loss)

    def connect(self) -> None:
        """Hook up the optimizer and the loss trackers, which each `compile` replaces."""
        current = (self._model.optimizer, compat.loss_trackers(self._model)[0])
        if all(new is old for new, old in zip(current, self._connected, strict=True)):
            return
        optimizers = find_all(self._model.optimizer)
        for optimizer in optimizers:
            optimizer._window.check_call("weight")
        for optimizer in optimizers:
            optimizer._weight_source = self._weight
        self._optimizers, self._connected, self._proportions = optimizers, current, None

    def _replica(self) -> int:
        return self._optimizers[0]._window.replicas.current() if self._optimizers else 0

    def _step(self) -> _Step | None:
        return self._steps.get(self._replica())

    @backend.untraced
    def _begin_step(self, arguments: tuple[Any, ...]) -> bool:
        self.connect()
        if not self._optimizers:  # compiled again, with a stock optimizer
            return False
        self._steps[self._replica()] = _Step()
        try:
            backend.run_loss_ahead(self._model, arguments)
        except BaseException:
            self._end_step()
            raise
        return True

    @backend.untraced
    def _end_step(self) -> None:
        del self._steps[self._replica()]

    def _weight(self) -> Any:
        step = self._step()
        if step is not None and not step.has_loss:
            raise ValueError(
                "`weigh_batches` finds the weight in `compute_loss`, which this model's "
                "`train_step` has not called. Call it, or pass `weight=` to `optimizer.apply`."
            )
        return None if step is None else step.weight

    def _weigh_tracker(self, tracker: Any) -> None:
        update_state = tracker.update_state
        if hasattr(update_state, "weigher"):
            return

        @backend.untraced
        def weighed(values: Tensor, sample_weight: Any = None) -> Any:
            step = self._step()
            if step is not None and self._optimizers[0].reduction == "mean":
                sample_weight = sample_weight if step.weight is None else step.weight
            return update_state(values, sample_weight=sample_weight)

        vars(weighed)["weigher"] = self
        vars(tracker)["update_state"] = weighed

    def loss_and_weight(
        self, compute_loss: Callable[..., Tensor], *arguments: Any, **keywords: Any
    ) -> tuple[Tensor, Any]:
        batch = dict(zip(("x", "y", "y_pred", "sample_weight"), arguments, strict=False)) | keywords
        x, y, y_pred, sample_weight = map(batch.get, ("x", "y", "y_pred", "sample_weight"))
        given = None if self.count is None else self.count(x, y, y_pred, sample_weight)
        terms: list[Term] = []
        step = self._step() or _Step()

        def report(term: Term) -> None:
            terms.append(term)
            step.weight = term.count() if given is None else given
            for tracker in compat.loss_trackers(self._model):
                self._weigh_tracker(tracker)

        with watching(self._model, report):
            loss = compute_loss(*arguments, **keywords)
        self._weigh_tracker(compat.loss_trackers(self._model)[0])
        if self.count is not None:
            return loss, given
        self._check_single_weight(terms, y_pred)
        if self._optimizers[0].reduction == "sum":
            return loss, None
        return loss, step.weight if terms else rows_of(y_pred if x is None else x)

    def _check_single_weight(self, terms: list[Term], y_pred: Any) -> None:
        summed = {term.is_summed for term in terms if term.values is not None}
        sums = {optimizer.reduction == "sum" for optimizer in self._optimizers}
        if len(summed) > 1:
            raise _no_single_weight("one output's loss is a sum and another's is a mean")
        if len(summed | sums) > 1:
            kind, wanted = ("sums", "sum") if summed == {True} else ("averages", "mean")
            raise ValueError(
                f"The loss {kind} over the batch, so no weight gives the large batch's gradient "
                f'unless the optimizer has `reduction="{wanted}"`.'
            )
        if sums == {True}:
            return
        names = " and ".join(f"'{term.name}'" for term in terms)
        bases = {term.basis() for term in terms}
        if len(bases) > 1 or not self._stay_in_proportion(terms):
            raise _no_single_weight(
                f"the losses {names} average over different masks, weights or lengths"
            )
        if bases - {None} and added_losses(self._model):
            raise _no_single_weight(
                f"the loss {names} averages over unmasked or weighted positions, and a term from "
                "`add_loss` or an activity regularizer does not"
            )
        masks = map(compat.mask_of, keras.tree.flatten(y_pred))
        if not terms and any(mask is not None for mask in masks):
            raise _no_single_weight(
                "the output is masked, and only the model's own loss knows what it divides by"
            )

    def _stay_in_proportion(self, terms: list[Term]) -> bool:
        """Whether all outputs' counts keep one ratio, as they do unless a length varies."""
        shapes = [term.row_shape() for term in terms]
        sizes = [math.prod(size or 1 for size in shape) for shape in shapes]
        if len({shape.count(None) for shape in shapes}) > 1:
            return False
        proportions = [size / sizes[0] for size in sizes]
        self._proportions = self._proportions or proportions
        return proportions == self._proportions


def _no_single_weight(reason: str) -> ValueError:
    return ValueError(
        f"No single weight per micro-batch gives the large batch's gradient: {reason}. Make the "
        "parts of the loss average over the same positions, or choose a weight yourself with "
        "`weigh_batches(model, count=...)`."
    )
