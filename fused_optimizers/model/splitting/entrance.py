"""`split_batches`, and what it leaves on the model's seam."""

import math
import numbers
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Literal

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
from .sizing import Sizer
from .whole_loss import CutCalls


class Split:
    """The result of `split_batches`."""

    def __init__(self, splitter: "Splitter | None") -> None:
        self._splitter = splitter

    @property
    def micro_batch_size(self) -> int | None:
        """The size in use; `None` until "auto" has chosen one."""
        return self._splitter.size if self._splitter else None

    def __repr__(self) -> str:
        return f"Split(micro_batch_size={self.micro_batch_size})"


def _is_positive(value: Any, kind: Any) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool) and 1 <= value < math.inf


def split_batches(
    model: Model,
    micro_batch_size: int | Literal["auto"] | None,
    *,
    count: Count | None = None,
    whole_batch_loss: bool = False,
    memory_limit: int | None = None,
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
        micro_batch_size: The most rows that one device holds at once. `"auto"` finds the largest
            that fits, at the first batch. `None` undoes the call.
        count: A micro-batch's weight, as for `weigh_batches`.
        whole_batch_loss: Compute the loss once, on the outputs of the whole batch, as a
            contrastive loss needs. It costs a second forward pass.
        memory_limit: For `"auto"`, the most bytes that a device may hold; on a CPU, the process.
            By default, what is available.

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
    is_auto = isinstance(size, str) and size == "auto"
    if not (size is None or is_auto or _is_positive(size, numbers.Integral)):
        raise ValueError(
            '`micro_batch_size` must be an integer >= 1, "auto", or `None` to undo the call. '
            f"Received: micro_batch_size={size!r}"
        )
    if memory_limit is not None and not (is_auto and _is_positive(memory_limit, numbers.Real)):
        raise ValueError(
            '`memory_limit` must be a number of bytes, and needs `micro_batch_size="auto"`. '
            f"Received: memory_limit={memory_limit!r}, micro_batch_size={size!r}"
        )
    if size is None:
        if seam := seam_of(model):
            seam.split_by(None)
        return Split(None)
    seam = seam_of(model) or Seam(model)
    limits.check_layers(model)
    if getattr(model, "optimizer", None) is not None and not whole_batch_loss:
        limits.optimizer_of(model, "train_step" in seam.own_steps)
    size = Sizer(model, memory_limit, whole_batch_loss) if is_auto else int(size)
    seam.split_by(splitter := Splitter(model, seam, size, count, whole_batch_loss))
    return Split(splitter)


class Splitter:
    def __init__(
        self,
        model: Model,
        seam: Seam,
        size: int | Sizer,
        count: Count | None,
        whole_batch_loss: bool,
    ) -> None:
        self._model, self._seam, self._size, self.count = model, seam, size, count
        self.whole_batch_loss, self.is_auto = whole_batch_loss, isinstance(size, Sizer)
        self._notices = limits.Notices()
        self._counters: dict[Any, Counter] = {}
        self._compiled: Any = None

    @property
    def size(self) -> int | None:
        return self._size if isinstance(self._size, int) else self._size.size

    def compiled(self, name: str, step: Callable[..., Any], make: Callable[[], Any]) -> Any:
        """The function through which Keras is to call this step."""
        return make() if isinstance(self._size, int) else self._size.fitting(name, step, make)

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
            call = f"split_batches(model, {repr('auto') if self.is_auto else self.size}"
            self._counters[key] = Counter(model, count, reductions, call)
        return self._counters[key]

    @backend.untraced
    def run(self, name: str, step: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        if isinstance(sizer := self._size, int):
            return self._run(name, step, arguments, sizer)
        self._notices.names_batch_norm = sizer.cuts(name)  # a trace may not know its rows
        with sizer.marking_the_update() if name == "train_step" else nullcontext():
            # A step that is called directly, and not through Keras, has had no search.
            return self._run(name, step, arguments, sizer.size_for(name) or sizer.size or 1)

    def _run(self, name: str, step: Callable[..., Any], arguments: Any, size: int) -> Any:
        model, is_own, training = self._model, name in self._seam.own_steps, name == "train_step"
        limits.check_layers(model)
        if self.whole_batch_loss and name != "predict_step":
            calls = CutCalls(model, size, self._notices)
            with calls, self._seam.weighing(name, arguments):
                result = step(*arguments)
            calls.require_a_call()
            return result
        with framework.runner(model, step, arguments, size) as runner:
            if name == "predict_step":
                return runner.result(predict(runner))
            is_weighed = training and self._seam.connect()
            rules = Rules(self.counter(training), is_own, is_weighed, self._notices)
            return runner.result((TrainingBatch if training else Batch)(runner, rules).finish())
