"""Compare a model's step on one large batch with that step as it is split or accumulated."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import count
from typing import Any

import keras
import numpy as np
from keras import ops

from ... import compat
from ...backends import Runner, devices
from ...core.arguments import check_steps
from ...optimizers.conversion import find_all
from ...protocols import Model
from ...shadowing import shadowed
from ...warnings import AccumulationWarning
from .. import members, noise, rollback
from ..counting import CannotCombine
from ..hooks import hooks_of
from ..splitting import batch_norm, choice
from ..splitting.judge import Judge, Verdicts
from ..splitting.plan import listed
from ..splitting.splitter import Splitter
from ..splitting.verdict import Cause, Verdict
from . import runs
from .causes import LossComparison, norm, ratio, relative_error
from .report import Report
from .runs import Batch, Update
from .sample import Sample, take_sample

# Relative errors that rounding explains, by the least precise dtype that the model computes in.
_TOLERANCES = {"float64": 1e-5, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
_STEP = "train_step"
_REMEDY = "Give `fit` the whole large batch, with `split_batches(model, size)` and no other option."


def verify(
    model: Model,
    x: Any,
    y: Any = None,
    accumulation_steps: int | None = None,
    sample_weight: Any = None,
) -> Report:
    """Check whether this model's micro-batches give the large batch's gradient.

    The model's real `train_step` runs on the large batch, and as it is set up now: split, or
    accumulated, and weighed if `weigh_batches` was called. Nothing changes: updates are held back,
    and moving statistics, metrics and seeds are put back. Dropout and other noise are switched
    off, and reported.

    ```python
    print(verify(model, x[:256], y[:256]))
    print(verify(model, dataset))
    ```

    Args:
        model: A compiled model. It is built if it has no weights yet.
        x: What `fit` takes. Arrays, or a task's raw strings, are one large batch, which must fit
            in memory once; a few rows for each micro-batch are enough. A dataset's first
            `accumulation_steps` batches are the micro-batches. A generator loses those.
        y: The targets, or `None`.
        accumulation_steps: The number of micro-batches. By default, the optimizer's; under
            `split_batches`, the rows are then cut to its size.
        sample_weight: The sample weights.

    Returns:
        A report with `exact` and `relative_error`, which prints the causes and their remedies.
    """
    if not getattr(model, "compiled", False):
        raise ValueError("`verify` needs the model's loss: call `compile` first.")
    given, hooks = (x, y, sample_weight), hooks_of(model)
    splitter: Any = hooks and hooks.splitter
    if accumulation_steps is not None:
        accumulation_steps = check_steps(accumulation_steps)
    if splitter:
        steps = max((o.accumulation_steps for o in find_all(model.optimizer)), default=1)
        steps = min(steps, accumulation_steps or steps)
        sample = take_sample(model, given, steps, accumulation_steps)
        size = _size_for(sample, splitter, accumulation_steps)
    else:
        sample = take_sample(model, given, accumulation_steps or _own_steps(model))
        size = sample.parts[0].stop
    return _Comparison(model, sample, size, splitter).report()


def _size_for(sample: Sample, splitter: Splitter, micro_batches: int | None) -> int:
    rows, half = sample.parts[-1].stop, max(sample.parts[0].stop // 2, 1)
    size = -(-rows // micro_batches) if micro_batches else splitter.size or half
    if splitter.sizer and not micro_batches:  # its size may leave the sample whole
        size = min(size, half)
    if rows <= size and len(sample.parts) == 1 and not micro_batches:
        raise ValueError(
            f"`verify` needs more rows than the {size} of one micro-batch. Received: {rows} rows"
        )
    return size


def _own_steps(model: Model) -> int:
    optimizers = members.optimizers_of(model)
    found = {ours.accumulation_steps for each in optimizers for ours in find_all(each)}
    found = found or {each.gradient_accumulation_steps or 0 for each in optimizers} - {0}
    if len(found) != 1:
        raise ValueError(
            "Pass `accumulation_steps`, since the model's optimizer has no single value of its "
            f"own. Received: a model whose optimizer is {type(model.optimizer).__name__}"
        )
    return found.pop()


class _Comparison:
    """One gradient is kept, and the others are taken from it in place. So a model that can train
    can be checked."""

    def __init__(self, model: Model, sample: Sample, size: int, splitter: Splitter | None) -> None:
        self._model, self._sample, self._size, self._hooks = model, sample, size, hooks_of(model)
        self._splitter = splitter and splitter.for_verify(size)
        self._unsplit = self._hooks.steps[_STEP] if self._hooks else model.train_step
        self._is_own = (
            _STEP in self._hooks.own_steps if self._hooks else members.is_own(model, _STEP)
        )
        total = sample.parts[-1].stop
        self._batches = [runs.take_rows(sample.batch, rows, total) for rows in sample.parts]
        # For each update of the step: what the large batch's gradients lack of being matched.
        self._missing: list[dict[int, np.ndarray]] = []

    def report(self) -> Report:
        model = self._model
        runs.build(model, self._unsplit, self._sample.batch, self._is_own)
        if not model.trainable_variables:
            raise ValueError("`verify` needs a model with trainable weights.")
        self._tolerance = max(_TOLERANCES.get(x.compute_dtype, 0) for x in compat.all_layers(model))
        with ExitStack() as stack:
            if self._hooks:
                self._hooks.prepare_logs()
                stack.enter_context(shadowed(self._hooks, splitter=self._splitter, _counter=None))
            stack.enter_context(
                warnings.catch_warnings(action="ignore", category=AccumulationWarning)
            )
            stack.enter_context(devices.full_precision())
            self._rewind = stack.enter_context(rollback.restoring(model))
            self._verdict = self._judge_the_model()
            stack.enter_context(noise.in_inference(noisy := noise.layers_of(model)))
            return self._compare(noisy)

    def _judge_the_model(self) -> Verdict | None:
        """The row check, before any noise is switched off: a layer may shuffle rows."""
        model, execution = self._model, runs.execution_of(self._model, self._sample.batch)
        plan = self._splitter.prepare(_STEP, execution) if self._splitter else None
        self._is_cut = plan is not None and not plan.one_pass and len(self._batches) == 1
        if self._is_cut:
            return None
        members.make_global_seeds(model)
        batch, state = self._sample.batch, execution.state
        judge = Judge(model, Verdicts(), 1, self._size, batch, batch, state)
        with Runner.readable(model, state):
            keywords = {"training": True} if compat.takes_training(model) else {}
            return choice.verdict_on_model(model, judge, batch[0], keywords)

    # The runs

    def _start(self) -> None:
        self._rewind()
        self._model.reset_metrics()

    def _run_whole(self) -> tuple[Any, np.ndarray]:
        """Its logs, and what it does to the weights beside its updates."""

        def keep(update: Update) -> None:
            self._missing.append({place: np.array(x) for place, x in update.gradients})

        self._start()
        logs = runs.run(self._model, self._unsplit, self._sample.batch, keep)
        return logs, self._weights()

    def _weights(self) -> np.ndarray:
        return np.array([norm([runs.as_array(weight)]) for weight in self._model.weights])

    def _noise(self) -> float:
        """How far the large batch's gradient moves with the next seeds."""
        seeds = [(v, ops.copy(v.value)) for v in members.seeds_in(compat.all_layers(self._model))]
        generators, distances = devices.save_generators(), list[float]()
        self._start()
        for variable, value in seeds:
            variable.assign(value)
        generators()

        def compare(update: Update) -> None:
            first = self._missing[min(len(distances), len(self._missing) - 1)]
            distances.append(norm(x - first[i] for i, x in update.gradients if i in first))

        runs.run(self._model, self._unsplit, self._sample.batch, compare)
        return norm([distances])

    def _run_parts(
        self, step: Callable[..., Any], receive: Callable[[int, int, Update], None]
    ) -> Any:
        """`receive` gets each update, after the number of its micro-batch and its own."""
        self._start()
        for part, batch in enumerate(self._batches):

            def call(part: int = part, batch: Batch = batch) -> Any:
                numbers = count()
                return runs.run(self._model, step, batch, lambda x: receive(part, next(numbers), x))

            with ExitStack() as stack:
                for ours in find_all(self._model.optimizer):  # as if it had got the earlier ones
                    stack.enter_context(
                        shadowed(ours._window, emptiness=partial(tuple, [np.bool_(not part)] * 2))
                    )
                if self._splitter and step is not self._unsplit:
                    execution = runs.execution_of(self._model, batch)
                    logs = self._splitter.attempt(_STEP, execution, call)
                else:
                    logs = call()
        return logs

    def _accumulate(self, step: Callable[..., Any]) -> tuple[Any, np.ndarray]:
        """Take the micro-batches' gradients from the large batch's. Returns logs and shares."""
        shares, sums = np.ones((len(self._missing), len(self._batches))), set()

        def weigh(part: int, number: int, update: Update) -> None:
            if number < len(shares):
                shares[number, part] = update.weight if np.isfinite(update.weight) else 0
                sums.update([number] * update.sums)

        def subtract(part: int, number: int, update: Update) -> None:
            if number < len(shares) and (share := float(shares[number, part])):
                for place, x in update.gradients:
                    rest = self._missing[number].setdefault(place, np.zeros_like(x))
                    rest -= share * x

        if len(self._batches) > 1:
            self._run_parts(step, weigh)
            for number, row in enumerate(shares):
                row /= 1 if number in sums else row.sum() or 1
        return self._run_parts(step, subtract), shares[0]

    def _size_of_missing(self) -> float:
        return norm(x for update in self._missing for x in update.values())

    def _compare(self, noisy: list[Any]) -> Report:
        model, refusal = self._model, None
        start = self._weights()
        logs, weights = self._run_whole()
        if not self._missing:
            raise ValueError("`verify` needs a `train_step` that calls an optimizer of the model.")
        if not np.isfinite(size := self._size_of_missing()):
            raise ValueError(
                "The large batch's own gradient is not finite, so nothing can be compared."
            )
        self._noise_level = ratio(self._noise(), size)
        try:
            own_logs, shares = self._accumulate(model.train_step)
        except CannotCombine as error:
            refusal = str(error)
            own_logs, shares = self._accumulate(self._unsplit)
        error_size, own_weights = ratio(self._size_of_missing(), size), self._weights()

        causes = [*filter(None, [refusal]), *self._layer_causes()]
        is_off = not error_size <= self._tolerance
        if is_off and len(self._batches) > 1 and not self._is_own:
            causes += self._loss_causes(shares, has_others=len(causes) > bool(refusal))
        if self._is_own and not self._is_cut:
            causes += self._step_causes()
        is_quiet = self._noise_level <= self._tolerance
        if is_off and not causes:
            causes += self._passes_causes()
        if is_quiet and not causes:
            causes += self._state_causes(start, weights, own_weights)
        if is_off and not causes and not error_size <= 3 * self._noise_level:
            causes.append(self._other_cause())
        if is_quiet and not causes and len(self._batches) == 1:
            causes += self._log_causes(logs, own_logs)
        notes = self._sample.notes + _notes(model, noisy, self._noise_level > self._tolerance)
        return Report(not causes, error_size, tuple(causes), tuple(notes), refusal)

    # The causes

    def _layer_causes(self) -> list[str]:
        verdict = self._verdict
        if verdict and verdict.cause in (Cause.MIXES, Cause.STATE):
            return [f"{verdict.why}, and it gets one micro-batch at a time. {_REMEDY}"]
        if verdict and verdict.batch_norms:
            return [
                "BatchNormalization takes each micro-batch's own statistics: "
                f"{listed(verdict.batch_norms)}. Use GroupNormalization, or freeze it. {_REMEDY}"
            ]
        return []

    def _loss_causes(self, shares: np.ndarray, has_others: bool) -> list[str]:
        model, is_weighed = self._model, bool(self._hooks)
        self._start()
        whole = runs.losses(model, self._sample.batch)
        self._start()
        parts = [runs.losses(model, batch) for batch in self._batches]
        sums = any(optimizer.reduction == "sum" for optimizer in find_all(model.optimizer))
        losses = LossComparison(
            model, whole, parts, self._sample.parts, shares, sums, self._tolerance
        )
        # After a layer at fault, every value differs anyway.
        added = [] if has_others else losses.of_added_losses(self._noise_level, is_weighed)
        return [*losses.of_the_loss(), *added]

    def _step_causes(self) -> list[str]:
        """What noise would hide: a `train_step` that mixes rows at random, or updates in turns."""
        if len(self._missing) > 1:
            return [
                "The model's `train_step` makes several updates, and each needs the one before it, "
                f"on the whole batch. {_REMEDY}"
            ]
        total, inputs = self._sample.parts[-1].stop, []
        for order in (np.arange(total), np.arange(total) % -(-total // 2)):
            self._start()
            batch = keras.tree.map_structure(
                lambda x, order=order: x if x is None else ops.take(x, order, 0), self._sample.batch
            )
            inputs.append(runs.inputs_of_calls(self._model, self._unsplit, batch))
        pairs = ((a[: total // 2], b[: total // 2]) for a, b in zip(*inputs, strict=False))
        if any(a.dtype.kind == "f" and relative_error(a, b) > self._tolerance for a, b in pairs):
            return [f"The model's `train_step` mixes rows before it calls a model. {_REMEDY}"]
        return []

    def _passes_causes(self) -> list[str]:
        passes = self._splitter.options.batch_norm_passes if self._splitter else 1
        layers = compat.all_layers(self._model)
        if not (self._is_cut and passes != "exact" and batch_norm.served(self._model, layers, 1)):
            return []
        return [
            f"With `batch_norm_passes={passes}`, BatchNormalization only comes near the large "
            'batch\'s. Give it more passes, or `"exact"`.'
        ]

    def _other_cause(self) -> str:
        if self._is_cut:
            return "A cut call couples rows, in a way that a few rows do not show."
        own = next((f"own `{m}`" for m in (_STEP, "compute_loss") if self._has_own(m)), "loss")
        return (
            f"The model's {own} does not give the mean over its micro-batches. It may couple rows, "
            "sum over them, or work on the gradient. If it only averages over something else than "
            f"rows, give that number as `count=`. {_REMEDY}"
        )

    def _has_own(self, method: str) -> bool:
        return self._is_own if method == _STEP else members.is_own(self._model, method)

    def _state_causes(self, start: np.ndarray, whole: np.ndarray, parts: np.ndarray) -> list[str]:
        """Of the weights' norms, before the step and after it."""
        allowed = 10 * self._tolerance * np.abs(whole - start) + self._tolerance / 10 * whole
        names = [
            compat.name_of(self._model.weights[i])
            for i in np.flatnonzero(np.abs(parts - whole) > allowed)
        ]
        if not names:
            return []
        return [
            f"The step changes '{names[0]}' at each micro-batch, not once for the batch. {_REMEDY}"
        ]

    def _log_causes(self, whole: Any, parts: Any) -> list[str]:
        pairs = zip(keras.tree.flatten_with_path(whole), keras.tree.flatten(parts), strict=False)
        return [
            f"The logged value {'.'.join(map(str, path))!r} is not the large batch's. {_REMEDY}"
            for (path, a), b in pairs
            if a is not None and self._tolerance <= _TOLERANCES["float32"]
            if not np.allclose(runs.as_array(b), runs.as_array(a), 10 * self._tolerance, 1e-5, True)
        ]


def _notes(model: Model, noisy: list[Any], still_noisy: bool) -> list[str]:
    notes = []
    if noisy:
        names = ", ".join(f"{layer.name} ({type(layer).__name__})" for layer in noisy)
        notes.append(
            f"Dropout or other noise was switched off for this check: {names}. In training, "
            "micro-batches draw other random numbers than the large batch, which is no fault."
        )
    if still_noisy:
        notes.append(
            "The model draws noise that cannot be switched off, so the error includes that noise, "
            "and a fault smaller than it can go unseen."
        )
    if any(not o._window.has_buffer and hasattr(o, "beta_2") for o in find_all(model.optimizer)):
        notes.append("With `buffer=False`, Adam's update is AdamA's even on an exact gradient.")
    return notes
