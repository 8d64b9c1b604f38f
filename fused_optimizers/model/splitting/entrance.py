"""`split_batches`, and what it leaves on the model's seam."""

import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras

from ... import compat
from ...backends import backend
from ...optimizers.conversion import find_all
from ...protocols import Model
from ..counting import Count, Counter, check_count
from ..frameworks import framework
from ..seam import Seam, seam_of
from . import limits
from .batch import Batch, TrainingBatch, predict
from .micro_step import Rules
from .whole_loss import CutCalls


@dataclass(frozen=True)
class Split:
    """The result of `split_batches`."""

    micro_batch_size: int | None


def split_batches(
    model: Model,
    micro_batch_size: int | None,
    *,
    count: Count | None = None,
    whole_batch_loss: bool = False,
) -> Split:
    """Make the model take each batch in micro-batches, with the result of the whole batch.

    `fit`, `evaluate`, `predict` and the `*_on_batch` calls keep their batch size, and give the
    weights, history, callback calls and `iterations` that they give without this line. It lasts
    through a new `compile`. It is not saved, so call it again after `load_model`.

    ```python
    model.compile("adam", loss="mse")
    split_batches(model, 8)
    model.fit(x, y, batch_size=256)  # 8 rows in memory at a time
    ```

    Args:
        model: A Keras model. With a `train_step` of its own, it needs an accumulating optimizer.
        micro_batch_size: The most rows that one device holds at once. `None` undoes the call.
        count: A micro-batch's weight, as for `weigh_batches`.
        whole_batch_loss: Compute the loss once, on the outputs of the whole batch, as a
            contrastive loss needs. It costs a second forward pass.

    Returns:
        An object whose `micro_batch_size` is the size in use.
    """
    if not isinstance(model, keras.Model):
        raise ValueError(f"`model` must be a Keras model. Received: {type(model).__name__}")
    check_count(count)
    if not isinstance(whole_batch_loss, bool):
        raise ValueError(
            f"`whole_batch_loss` must be a bool. Received: whole_batch_loss={whole_batch_loss!r}"
        )
    size: Any = micro_batch_size
    if size is None:
        if seam := seam_of(model):
            seam.split_by(None)
        return Split(None)
    if isinstance(size, bool) or not isinstance(size, numbers.Integral) or size < 1:
        raise ValueError(
            "`micro_batch_size` must be an integer >= 1, or `None` to undo the call. "
            f"Received: micro_batch_size={size!r}"
        )
    seam = seam_of(model) or Seam(model)
    limits.check_layers(model)
    if getattr(model, "optimizer", None) is not None and not whole_batch_loss:
        limits.optimizer_of(model, "train_step" in seam.own_steps)
    seam.split_by(Splitter(model, seam, int(size), count, whole_batch_loss))
    return Split(int(size))


class Splitter:
    def __init__(
        self, model: Model, seam: Seam, size: int, count: Count | None, whole_batch_loss: bool
    ) -> None:
        self._model, self._seam, self.size, self.count = model, seam, size, count
        self.whole_batch_loss = whole_batch_loss
        self._notices = limits.Notices()
        self._counters: dict[Any, Counter] = {}
        self._compiled: Any = None

    def counter(self, training: bool) -> Counter:
        model, is_weighed = self._model, self._seam.connect()
        ours = find_all(model.optimizer)
        if training and "train_step" in self._seam.own_steps:
            ours = find_all(limits.optimizer_of(model, True))
        losses = [loss for loss in keras.tree.flatten(model.loss) if loss is not None]
        declared = {getattr(loss, "reduction", "mean") for loss in losses}
        reductions = {"sum" if each in ("sum", "none", None) else "mean" for each in declared}
        # A window of several batches must combine them as the batch does its micro-batches.
        steers = [o for o in ours if training and (is_weighed or o._state.chosen_steps > 1)]
        if steers or not reductions:
            reductions = {optimizer.reduction for optimizer in steers or ours} or {"mean"}
        count = self.count or (self._seam.count if is_weighed else None)
        count = None if reductions == {"sum"} else count
        if (compiled := compat.loss_trackers(model)[0]) is not self._compiled:
            self._compiled, self._counters = compiled, {}
        key = (frozenset(reductions), id(count))
        if key not in self._counters:
            call = f"split_batches(model, {self.size}"
            self._counters[key] = Counter(model, count, reductions, call)
        return self._counters[key]

    @backend.untraced
    def run(self, name: str, step: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        model, is_own, training = self._model, name in self._seam.own_steps, name == "train_step"
        limits.check_layers(model)
        if self.whole_batch_loss and name != "predict_step":
            calls = CutCalls(model, self.size, self._notices)
            with calls, self._seam.weighing(name, arguments):
                result = step(*arguments)
            calls.require_a_call()
            return result
        with framework.runner(model, step, arguments, self.size) as runner:
            if name == "predict_step":
                return runner.result(predict(runner))
            is_weighed = training and self._seam.connect()
            rules = Rules(self.counter(training), is_own, is_weighed, self._notices)
            return runner.result((TrainingBatch if training else Batch)(runner, rules).finish())
