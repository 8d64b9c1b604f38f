"""One step on a large batch: run its micro-batches, and then update and log once."""

from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import keras
import numpy as np
from keras import ops

from ... import compat
from ...backends import backend
from ...core.loan import Loan
from ...core.micro_batch import IN_BUFFER, is_tensor
from ...core.statistics import Parts
from ...optimizers.conversion import find_all
from ...protocols import Tensor, Variable
from .. import logs
from ..frameworks.runner import Part, Runner, Totals
from . import limits
from .borrowing import Borrower, may_borrow
from .micro_step import MicroStep, Rules, Sheet, TrainingMicroStep

_LARGEST_HALF = float(np.finfo("float16").max)


def predict(runner: Runner) -> Any:
    def outputs_for(micro_batch: Any) -> Any:
        with runner.alone():
            outputs = runner.call(runner.arguments(micro_batch))
        rows = runner.rows_in(micro_batch)
        for shape in (tuple(x.shape) for x in keras.tree.flatten(outputs) if x is not None):
            if not shape or (isinstance(rows, int) and shape[0] not in (None, rows)):
                raise limits.refusal(
                    f"an output of shape {shape} does not have one row for each row of the input."
                )
        return outputs

    return runner.map(backend.untraced(outputs_for))


class Batch:
    """A `test_step`. The runner calls `run` for each micro-batch, or once to trace it."""

    def __init__(self, runner: Runner, rules: Rules) -> None:
        self._model, self._runner, self._rules, self._sheet = runner.model, runner, rules, Sheet()

    @property
    def variables(self) -> list[Variable]:
        return self._sheet.variables

    def run(self, micro_batch: Any) -> Part:
        return MicroStep(self._runner, self._rules, self._sheet, micro_batch).run()

    def start(self, places: list[int]) -> dict[int, Tensor] | None:
        return None

    def take(self, part: Part) -> Part:
        return part

    def finish(self) -> Any:
        """Run the whole batch, and return its logs."""
        totals = self._fold()
        # A failure must stop all that follows.
        with backend.after(*keras.tree.flatten(totals), backend.progress()):
            return self._close(totals)

    def _fold(self) -> Totals:
        return self._runner.fold(self)

    def _close(self, totals: Totals) -> Any:
        numbers, sheet = totals.numbers, self._sheet

        def value_of(name: str) -> Any:
            if name not in numbers:
                return numbers.get(f"{name} mean")
            return numbers[name] / ops.cast(self._divisor(totals), numbers[name].dtype)

        for name, tracker in sheet.trackers.items():
            self._log(tracker, value_of(name), numbers.get(f"{name} rows"), totals)
        result_of, leaves = cache(lambda source: source()), []
        for place in range(len(keras.tree.flatten(sheet.logs))):
            source, key = sheet.results.get(place, (None, None))
            result = value_of(f"log {place}") if source is None else result_of(source)
            leaves.append(result if key is None else result[key])
        return keras.tree.pack_sequence_as(sheet.logs, leaves)

    def _divisor(self, totals: Totals) -> Any:
        return 1.0 if self._rules.counter.sums else totals.numbers["divisor"]

    def _log(self, tracker: Any, value: Tensor, rows: Any, totals: Totals) -> None:
        keras.metrics.Mean.update_state(tracker, value, rows)


class TrainingBatch(Batch):
    """A `train_step`. The optimizer is called once for the batch, as it is unsplit."""

    def __init__(self, runner: Runner, rules: Rules) -> None:
        super().__init__(runner, rules)
        self._optimizer = limits.optimizer_of(self._model, rules.is_own)
        ours = find_all(self._optimizer)
        if any(not o._window.has_buffer and o._state.chosen_steps > 1 for o in ours):
            raise limits.refusal(
                "with `buffer=False`, the batches of a window cannot be weighed. Make `batch_size` "
                "the whole large batch, with `accumulation_steps=1`, or use `buffer=True`."
            )
        self._windows = [o._window for o in ours if o._window.has_buffer]
        # Whether the batch is one of a window's. If not, devices combine as they do unsplit.
        self._is_one_of_several: Any = False
        self._opens_window: Any = True
        self._due: Any = 1.0
        if self._windows:
            window = self._windows[0]
            steps, pending = backend.read(window.steps), backend.read(window.pending)
            self._is_one_of_several = rules.is_weighed or (steps > 1) | (pending > 0)
            if rules.counter.sums:
                self._opens_window, is_first_to_count = window.emptiness()
                ranks = runner.ranks if runner.ranks > 1 and self._is_one_of_several else 1
                self._due = ops.cast(is_first_to_count, "float32") / ranks
        self._borrower: Borrower | None = None
        if may_borrow(self._optimizer, runner, rules.counter.sums):
            self._borrower = Borrower(self._optimizer, runner, self._sheet)

    def run(self, micro_batch: Any) -> Part:
        runner, rules, borrower = self._runner, self._rules, self._borrower
        step = TrainingMicroStep(
            runner, rules, self._sheet, micro_batch, self._optimizer, self._due
        )
        step.tracks = any(window.statistics for window in self._windows)
        # A step of the model's own may look at its gradients first.
        if borrower and not rules.is_own and borrower.expect_a_stream():
            step.take = borrower.take
        return step.run()

    def start(self, places: list[int]) -> dict[int, Tensor] | None:
        return self._borrower.start(places) if self._borrower else None

    def take(self, part: Part) -> Part:
        return self._borrower.take(part) if self._borrower else part

    def _fold(self) -> Totals:
        if self._borrower is None:
            return super()._fold()
        with self._borrower:
            totals = super()._fold()
            self._borrower.finish(totals.gradients)
        return totals

    @property
    def _loan(self) -> Loan | None:
        return self._borrower.loan if self._borrower else None

    def _close(self, totals: Totals) -> Any:
        if self.variables:
            self._update(totals)
        return super()._close(totals)

    def _update(self, totals: Totals) -> None:
        if self._loan:
            gradients = dict.fromkeys(self._loan.places, IN_BUFFER) | totals.ranges
            weight = self._weight(totals)
        else:
            gradients, weight = self._mean_gradients(totals)
        if isinstance(self._optimizer, keras.optimizers.LossScaleOptimizer):
            gradients = self._overflowing_as_unsplit(gradients, set(totals.ranges))
        with ExitStack() as stack:
            for window in self._windows:
                source = partial(self._window_weight, weight, window.replicas.count)
                stack.enter_context(window.weighed_by(source, not self._rules.is_weighed))
                if window.statistics and "squares" in totals.numbers:
                    parts = self._parts(totals.numbers, window.replicas.count)
                    stack.enter_context(window.statistics.made_of(parts))
            ordered = [
                ops.cast(gradient, variable.dtype) if is_tensor(gradient) else gradient
                for i, variable in enumerate(self.variables)
                for gradient in [gradients.get(i)]
            ]
            self._runner.apply(self._optimizer, ordered, self.variables)

    def _parts(self, numbers: dict[str, Tensor], replicas: int) -> Parts:
        runner, sums = self._runner, self._rules.counter.sums
        tally = [numbers[name] for name in ("squares", "parts", "weight of parts")]
        squares, count, weight = runner.summed_over_ranks(tally)
        # Keras divides a replica's mean loss by their number, and averages torch's ranks.
        factor = (1 if sums else replicas) / self._optimizer.scale_loss(ops.ones((), "float32"))
        basis = weight / (runner.ranks if runner.ranks > 1 and not self._is_one_of_several else 1)
        return Parts(
            self.variables, squares * factor * factor, count, weight, basis if sums else None
        )

    def _weight(self, totals: Totals) -> Any:
        return totals.numbers["weight" if self._rules.is_weighed else "divisor"]

    def _mean_gradients(self, totals: Totals) -> tuple[dict[int, Tensor], Any]:
        """The batch's gradients and weight, over all processes."""
        runner, divisor = self._runner, self._divisor(totals) / self._sheet.unit
        weight = self._weight(totals)
        gradients = totals.gradients | totals.ranges
        if runner.ranks > 1 and self._is_one_of_several:
            gradients, (total, weight) = runner.across_ranks(
                totals, self.variables, self._sheet.unit, [self._divisor(totals), weight]
            )
            divisor = 1.0 if self._rules.counter.sums else total
        elif runner.ranks > 1:
            factor = 1 / (float(divisor) * runner.ranks)
            gradients, divisor = runner.across_ranks(totals, self.variables, factor, [])[0], 1.0
        summed = [i for i in gradients if i not in totals.ranges]
        means = backend.divide([gradients[i] for i in summed], divisor, in_place=True)
        return gradients | dict(zip(summed, means, strict=True)), weight

    def _window_weight(self, weight: Any, replicas: int) -> Any:
        if self._rules.counter.sums or self._windows[0].optimizer.reduction == "sum":
            return None
        weight = ops.cast(weight, "float32")
        return weight if self._loan else ops.where(self._is_one_of_several, weight, 1 / replicas)

    def _overflowing_as_unsplit(self, gradients: dict[int, Tensor], kept: set[int]) -> Any:
        """Unsplit, a float16 layer's gradient is summed in float16, and the loss scale follows."""
        halves = {
            id(variable)
            for layer in compat.all_layers(self._model)
            if layer.autocast and layer.compute_dtype == "float16"
            for variable in compat.own_weights(layer)[0]
        }
        return gradients | {
            i: ops.where(ops.abs(gradient) > _LARGEST_HALF, np.inf, gradient)
            for i, gradient in gradients.items()
            if id(self.variables[i]) in halves and i not in kept
        }

    def _log(self, tracker: Any, value: Tensor, rows: Any, totals: Totals) -> None:
        """With `weigh_batches` too, the loss is logged as that logs it."""
        update = partial(keras.metrics.Mean.update_state, tracker)
        is_loss = any(tracker is each for each in compat.loss_trackers(self._model))
        if not (self._rules.is_weighed and is_loss):
            update(value, rows)
        elif self._rules.counter.sums:
            rows = self._runner.rows if rows is None else rows
            logs.log_sum(tracker, update, value * self._runner.ranks, rows, self._opens_window)
        else:
            update(*logs.counted(value, totals.numbers["weight"]))
