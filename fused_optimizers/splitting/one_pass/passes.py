"""One pass: run the whole step on each micro-batch, and then update and log once."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import keras
import numpy as np
from keras import ops

from ... import compat
from ...backends import Loop, Runner, Sum, backend, devices
from ...backends.base import step as base
from ...backends.base.loop import Contribution, LoopBody, LoopResult, Totals
from ...backends.base.tensors import Tensors, has_rows
from ...core.checks import is_given
from ...core.statistics import Parts
from ...core.window import IN_BUFFER
from ...model import loss_terms, members
from ...model.counting import Counter
from ...model.step import WindowStep, times
from ...optimizers.conversion import find_all
from ...protocols import Model, Tensor
from ...shadowing import wrapped
from ..check.verdict import Cause
from ..cut import arrays
from ..cut.forward import has_changed
from ..plan.plan import SplitPlan
from ..trim_padding import padding
from .micro_step import BatchRecord, MicroStep, TrainingMicroStep, refusal
from .sums import BatchSum, BufferSum

_LARGEST_HALF = float(np.finfo("float16").max)


def optimizer_of(model: Model, plan: SplitPlan) -> Any:
    """Return the optimizer through which `train_step` updates."""
    # A sub-model may keep the optimizer of its own training. The step must then leave that alone.
    inner = {id(getattr(layer, "optimizer", None)) for layer in members.layers_in(plan.roots)[1:]}
    found = [x for x in plan.optimizers if x is model.optimizer or id(x) not in inner]
    found = found if plan.has_own_step else [model.optimizer]
    if len(found) > 1 and not find_all(model.optimizer):  # `compile` makes one unasked
        found = [optimizer for optimizer in found if optimizer is not model.optimizer]
    if len(found) != 1:
        names = ", ".join(optimizer.name for optimizer in found)
        raise refusal(f"its `train_step` has several optimizers ({names}), or none.")
    return found[0]


def counter_for(model: Model, plan: SplitPlan, is_weighed: bool, call: str) -> Counter:
    ours = find_all(optimizer_of(model, plan) if plan.trains else model.optimizer)
    count = plan.options.count
    reductions = loss_terms.reductions_of(model, count)
    # A window of several batches must combine them as the batch does its micro-batches.
    spanning = [o for o in ours if plan.trains and (is_weighed or o._state.chosen_steps > 1)]
    if spanning or not reductions:
        reductions = {optimizer.reduction for optimizer in spanning or ours} or {"mean"}
    count = None if reductions == {"sum"} and callable(count) else count
    return Counter(model, count, reductions, call, bool(spanning))


def run(
    model: Model,
    step: Callable[..., Any],
    arguments: tuple[Any, ...],
    size: int,
    record: BatchRecord,
) -> Any:
    devices.check_weights(model)
    trimming = record.plan.padding
    schedule = trimming.schedule(size, padding.tensors_of) if trimming else None
    with Runner(model, step, arguments, Loop(arguments[-1], size, schedule)) as runner:
        kind = TrainingPass if record.plan.trains else EvaluationPass
        return runner.result(kind(runner, record).finish())


class EvaluationPass(LoopBody):
    """Runs `test_step` over a batch's micro-batches."""

    def __init__(self, runner: base.Runner, record: BatchRecord) -> None:
        self._model, self._runner, self._record = runner.model, runner, record
        self._sums, self._replicas = record.counter.sums, devices.replicas(runner.model)
        self.sum, self._loss_divisor = Sum(), devices.loss_divisor(runner.model)
        record.all_rows = runner.loop.rows
        if self._replicas > 1:
            record.all_rows = self._rows_of_all_replicas()
        record.regularizers = float(self._loss_divisor)

    def _rows_of_all_replicas(self) -> Any:
        running = self._record.running
        if not (running.is_retry and Runner.is_eager()):  # the other ranks do not start again
            rows = ops.cast(self._runner.loop.rows, "float32")
            [running.all_rows] = devices.summed(self._model, [rows])
        return running.all_rows

    def run(self, state: Tensors, micro_batch: Any) -> Contribution:
        return MicroStep(self._runner, self._record, micro_batch).run()

    def finish(self) -> Any:
        """Run the whole batch, and return its logs."""
        record = self._record
        with ExitStack() as stack:
            for layer in members.layers_in(record.plan.roots):
                stack.enter_context(wrapped(layer, "add_loss", partial(self._add_loss, layer)))
            totals, outputs, _ = self._scan()
        # A failure must stop all that follows.
        with backend.after(*keras.tree.flatten(totals), backend.progress()):
            logs = self._close(self._over_replicas(totals))
            if not record.plan.keeps_outputs:
                return logs
            x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(self._runner.loop.batch)
            y_pred = arrays.pack(record.outputs, outputs)
            return self._model.compute_metrics(x, y, y_pred, sample_weight=sample_weight)

    def _scan(self) -> LoopResult:
        return self._runner.scan(self)

    @backend.untraced
    def _add_loss(self, layer: Any, stock: Callable[[Any], None], losses: Any) -> None:
        """Scale a term of `add_loss` so that it comes out right when micro-batches are combined."""
        record = self._record
        for loss in keras.tree.flatten(losses):
            if compat.is_symbolic() or not ops.is_tensor(loss):
                stock(loss)
                continue
            if has_rows(loss):
                is_mean = False
            elif layer.activity_regularizer is not None:
                is_mean = compat.AVERAGES_ACTIVITY
            elif record.plan.is_declared:
                is_mean = not self._sums
            else:
                raise has_changed(layer, Cause.LOSS)
            if self._sums:
                stock(times(loss, (record.share if is_mean else 1) * self._loss_divisor))
            else:
                stock(loss if is_mean else times(loss, 1 / record.share))

    def _over_replicas(self, totals: Totals) -> Totals:
        """Sum the totals over replicas, so that each weighs and logs as one device would."""
        own = {f"{name} rows" for name in self._record.trackers}
        own |= {"squares", "parts", "weight of parts"} if self._loss_divisor > 1 else set()
        names = sorted(totals.numbers.keys() - own)
        sums = devices.summed(self._model, [totals.numbers[name] for name in names])
        return totals._replace(numbers=totals.numbers | dict(zip(names, sums, strict=True)))

    def _close(self, totals: Totals) -> Any:
        numbers, record = totals.numbers, self._record

        def value_of(name: str) -> Any:
            if name not in numbers:
                return numbers.get(f"{name} mean")
            return numbers[name] / ops.cast(self._divisor(totals), numbers[name].dtype)

        for name, tracker in record.trackers.items():
            is_loss = any(tracker is each for each in compat.loss_trackers(self._model))
            value = value_of(name) / (self._loss_divisor if is_loss and self._sums else 1)
            self._log(tracker, is_loss, value, numbers.get(f"{name} rows"), totals)
        result_of, leaves = cache(lambda source: source()), []
        for place in range(len(keras.tree.flatten(record.logs))):
            source, key = record.results.get(place, (None, None))
            result = value_of(f"log {place}") if source is None else result_of(source)
            leaves.append(result if key is None else result[key])
        return keras.tree.pack_sequence_as(record.logs, leaves)

    def _divisor(self, totals: Totals) -> Any:
        return 1.0 if self._sums else totals.numbers["divisor"]

    def _log(self, tracker: Any, is_loss: bool, value: Tensor, rows: Any, totals: Totals) -> None:
        keras.metrics.Mean.update_state(tracker, value, rows)


class TrainingPass(EvaluationPass):
    """Runs `train_step` over a batch's micro-batches, and then calls the optimizer once."""

    def __init__(self, runner: base.Runner, record: BatchRecord) -> None:
        super().__init__(runner, record)
        self._optimizer = optimizer_of(self._model, record.plan)
        ours = find_all(self._optimizer)
        if any(not o._window.has_buffer and o._state.chosen_steps > 1 for o in ours):
            raise ValueError(
                "`split_batches` cannot give this model's large batch: with `buffer=False`, the "
                "batches of a window cannot be weighed. Make `batch_size` the whole large batch, "
                "with `accumulation_steps=1`, or use `buffer=True`."
            )
        self._windows = [o._window for o in ours if o._window.has_buffer]
        self._in_window = WindowStep(self._windows) if self._windows else None
        if self._in_window and self._sums:
            record.regularizers = self._in_window.share_of_regularizers() * self._loss_divisor
        is_alone = self._replicas == 1 and runner.loop.devices == 1 and not record.spares_buffers
        has_buffers = is_alone and BufferSum.is_possible(self._optimizer, self._sums)
        self.sum: BatchSum = (BufferSum if has_buffers else BatchSum)(self._optimizer)

    def run(self, state: Tensors, micro_batch: Any) -> Contribution:
        tracks = any(window.statistics for window in self._windows)
        return TrainingMicroStep(self._runner, self._record, micro_batch, self.sum, tracks).run()

    def _scan(self) -> LoopResult:
        # A step of the model's own may look at its gradients first. `recompute` and `positions`
        # have built the model, so its weights are known before the optimizer's build.
        plan = self._record.plan
        is_built = self._optimizer.built or plan.blocks or plan.head
        early = self._model.trainable_weights if is_built and not plan.has_own_step else []
        return self.sum.collect(super()._scan, early)

    def _close(self, totals: Totals) -> Any:
        if self.sum.variables:
            self._update(totals)
        return super()._close(totals)

    def _update(self, totals: Totals) -> None:
        variables = self.sum.variables
        if isinstance(self.sum, BufferSum):
            gradients = dict.fromkeys(self.sum.places, IN_BUFFER) | totals.ranges
        else:
            gradients = self._mean_gradients(totals)
        if isinstance(self._optimizer, keras.optimizers.LossScaleOptimizer):
            gradients = self._overflowing_as_unsplit(gradients, set(totals.ranges))
        with ExitStack() as stack:
            if self._in_window:
                weight, is_weighed = partial(self._window_weight, totals), self._record.is_weighed
                stack.enter_context(self._in_window.weighed_by(weight, not is_weighed))
            for window in self._windows:
                if window.statistics and "squares" in totals.numbers:
                    stack.enter_context(window.statistics.made_of(self._parts(totals.numbers)))
            ordered = [
                ops.cast(gradient, variable.dtype) if is_given(gradient) else gradient
                for i, variable in enumerate(variables)
                for gradient in [gradients.get(i)]
            ]
            self._runner.apply(self._optimizer, ordered, variables)

    def _parts(self, numbers: Tensors) -> Parts:
        squares, count, weight = (numbers[n] for n in ("squares", "parts", "weight of parts"))
        scale = self._optimizer.scale_loss(ops.ones((), "float32"))
        factor = (1 if self._sums else self._loss_divisor) / scale
        basis = weight if self._sums else None
        return Parts(self.sum.variables, squares * factor * factor, count, weight, basis)

    def _window_weight(self, totals: Totals) -> Any:
        if self._sums or self._windows[0].optimizer.reduction == "sum":
            return None
        weight = totals.numbers["weight" if self._record.is_weighed else "divisor"]
        return ops.cast(weight, "float32") / self._loss_divisor

    def _mean_gradients(self, totals: Totals) -> Tensors:
        """Return this replica's part of the batch's gradients."""
        divisor = self._divisor(totals) / self.sum.unit / (1 if self._sums else self._loss_divisor)
        means = backend.divide(list(totals.gradients.values()), divisor, in_place=True)
        gradients = dict(zip(totals.gradients, means, strict=True)) | totals.ranges
        return devices.exchanged(self._model, gradients, self.sum.variables)

    def _overflowing_as_unsplit(self, gradients: dict[int, Tensor], kept: set[int]) -> Any:
        """Put infinity where a float16 sum would overflow, so the loss scale moves as unsplit."""
        halves = {
            id(variable)
            for layer in compat.all_layers(self._model)
            if layer.autocast and layer.compute_dtype == "float16"
            for variable in compat.own_weights(layer)[0]
        }
        return gradients | {
            i: ops.where(ops.abs(gradient) > _LARGEST_HALF, np.inf, gradient)
            for i, gradient in gradients.items()
            if id(self.sum.variables[i]) in halves and i not in kept
        }

    def _log(self, tracker: Any, is_loss: bool, value: Tensor, rows: Any, totals: Totals) -> None:
        if is_loss and self._in_window and self._optimizer is self._model.optimizer:
            weight = None if self._sums else totals.numbers["divisor"]
            self._in_window.log(tracker, value, weight, rows)
        elif self._in_window and any(tracker is x for x in compat.metrics_of(self._model)):
            self._in_window.log_metric(self._model, tracker, value, self._record.all_rows)
        else:
            super()._log(tracker, is_loss, value, rows, totals)


def predict(model: Model, step: Callable[..., Any], arguments: tuple[Any, ...], size: int) -> Any:
    """Run `predict_step` on each micro-batch, and join the outputs."""
    devices.check_weights(model)
    with Runner(model, step, arguments, Loop(arguments[-1], size)) as runner:
        if not runner.loop.cuts():
            return runner.result(runner.call(arguments))
        body = _Prediction(runner)
        rows = runner.scan(body).rows
        return runner.result(arrays.pack(body.form, rows))


class _Prediction(LoopBody):
    def __init__(self, runner: base.Runner) -> None:
        self._runner, self.sum = runner, Sum()

    def run(self, state: Tensors, micro_batch: Any) -> Contribution:
        with self._runner.alone():
            outputs = self._runner.call(self._runner.arguments(micro_batch))
        self.form, found = arrays.unpack(outputs, "output", with_attached=False)
        rows = Loop.rows_in(micro_batch)
        for shape in (tuple(x.shape) for x in found.values()):
            if not shape or (isinstance(rows, int) and shape[0] not in (None, rows)):
                raise ValueError(
                    f"`split_batches` cannot join this model's predictions: an output of shape "
                    f"{shape} does not have one row for each row of the input."
                )
        return Contribution(Totals({}, {}, {}), found, {})
