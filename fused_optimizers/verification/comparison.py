"""Compare a model's step on one large batch with that step as it is split or accumulated."""

import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import keras
import numpy as np
from keras import ops

from .. import compat
from ..backends import Runner, devices
from ..core.arguments import check_steps
from ..model import members, noise, rollback
from ..model.counting import CannotCombine
from ..model.hooks import hooks_of
from ..model.inexactness import WHOLE_BATCH, Inexactness
from ..optimizers.conversion import find_all
from ..protocols import Model
from ..shadowing import shadowed
from ..splitting import batch_norm
from ..splitting.check.checker import Checker, Verdicts
from ..splitting.check.verdict import Verdict
from ..splitting.plan import choice
from ..splitting.plan.plan import SplitOptions, listed
from ..splitting.splitter import Splitter
from ..warnings import AccumulationWarning
from . import runs
from .runs import Batch, OptimizerCall
from .sample import Sample, take_sample

# Relative errors that rounding explains, by the least precise dtype that the model computes in.
_TOLERANCES = {"float64": 1e-5, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
_STEP = "train_step"
_REMEDY = WHOLE_BATCH.replace("Or give", "Give")


@dataclass(frozen=True, repr=False)
class Report:
    """The result of `verify`. Print it to see the causes and their remedies.

    Attributes:
        exact: Whether the micro-batches give the large batch's gradient, noise aside.
        relative_error: The norm of the two gradients' difference, over the large batch's norm.
        causes: Why they differ, as far as that is known, each with its remedy.
        notes: Which weights differ most, and what is no fault, such as dropout.
    """

    exact: bool
    relative_error: float
    causes: tuple[str, ...]
    notes: tuple[str, ...]
    # The error, if any, with which `weigh_batches` or `split_batches` would stop the first step.
    _weighing_error: str | None = None

    def __repr__(self) -> str:
        verdict = "Exact" if self.exact else "Not exact"
        lines = [
            f"{verdict}: the accumulated gradient's relative error is {self.relative_error:.1e}."
        ]
        lines += [f"- {cause}" for cause in self.causes]
        lines += [f"Note: {note}" for note in self.notes]
        return "\n".join(lines)


def verify(
    model: Model,
    x: Any,
    y: Any = None,
    accumulation_steps: int | None = None,
    sample_weight: Any = None,
) -> Report:
    """Check whether this model's micro-batches give the large batch's gradient.

    The model's real `train_step` runs on the large batch, and as it is set up now: split, or
    accumulated, and weighed as `fit` would weigh it. Nothing changes: updates are held back,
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
    if splitter.is_auto and not micro_batches:  # its size may leave the sample whole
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


def _norm(arrays: Iterable[Any]) -> float:
    """Return the norm of all the arrays as one vector, in float64."""
    flat = (np.ravel(array) for array in arrays)
    return float(sum(np.einsum("i,i", x, x, dtype="float64") for x in flat)) ** 0.5


def _ratio(difference: float, size: float) -> float:
    return difference / size if size else (np.inf if difference else 0.0)


class _Comparison:
    """Keeps the large batch's gradient, and subtracts each micro-batch's from it in place.

    That needs little more memory than training does.
    """

    def __init__(self, model: Model, sample: Sample, size: int, splitter: Splitter | None) -> None:
        self._model, self._sample, self._size, self._hooks = model, sample, size, hooks_of(model)
        self._splitter = splitter and splitter.for_verify(size)
        self._unsplit = self._hooks.stock(_STEP) if self._hooks else model.train_step
        self._is_own = self._hooks.has_own(_STEP) if self._hooks else members.is_own(model, _STEP)
        self._batches = [
            keras.tree.map_structure(lambda x, rows=rows: x if x is None else x[rows], sample.batch)
            for rows in sample.parts
        ]
        self._inexactness = Inexactness(model)
        # For each update of the step, by the variable's place: what is left of the gradient.
        self._missing: list[dict[int, np.ndarray]] = []
        self._names: list[list[str]] = []

    def report(self) -> Report:
        model = self._model
        runs.build(model, self._unsplit, self._sample.batch, self._is_own)
        if not model.trainable_variables:
            raise ValueError("`verify` needs a model with trainable weights.")
        self._tolerance = max(_TOLERANCES.get(x.compute_dtype, 0) for x in compat.all_layers(model))
        with ExitStack() as stack:
            if self._hooks:
                self._hooks.prepare_logs()
                fresh = {"inexactness": self._inexactness, "_counter": None}
                stack.enter_context(shadowed(self._hooks, splitter=self._splitter, **fresh))
            stack.enter_context(
                warnings.catch_warnings(action="ignore", category=AccumulationWarning)
            )
            stack.enter_context(devices.full_precision())
            self._rewind = stack.enter_context(rollback.restoring(model))
            self._verdict = self._check_the_model()
            stack.enter_context(noise.in_inference(noisy := noise.layers_of(model)))
            return self._compare(noisy)

    def _check_the_model(self) -> Verdict | None:
        """Run the row check of `split_batches`. Noise stays on, since it may shuffle rows."""
        model, execution = self._model, runs.execution_of(self._model, self._sample.batch)
        plan = self._splitter.prepare(_STEP, execution) if self._splitter else None
        self._is_cut = plan is not None and not plan.one_pass and len(self._batches) == 1
        if self._is_cut:
            return None
        members.make_global_seeds(model)
        batch, state = self._sample.batch, execution.state
        checker = Checker(model, Verdicts(), 1, self._size, batch, batch, state)
        with Runner.readable(model, state):
            return choice.verdict_on_model(model, checker, batch, trains=True)

    # The runs

    def _start(self) -> None:
        self._rewind()
        self._model.reset_metrics()

    def _run_whole(self) -> tuple[Any, np.ndarray]:
        """Keep the large batch's gradients. Return its logs, and the weights' norms after it."""

        def keep(update: OptimizerCall) -> None:
            self._missing.append({place: np.array(x) for place, x in update.gradients})
            self._names.append(update.names)

        self._start()
        logs = runs.run(self._model, self._unsplit, self._sample.batch, keep)
        return logs, self._weights()

    def _weights(self) -> np.ndarray:
        return np.array([_norm([runs.as_array(weight)]) for weight in self._model.weights])

    def _noise(self) -> float:
        """Measure how far the large batch's gradient moves with the next seeds."""
        seeds = [(v, ops.copy(v.value)) for v in members.seeds_in(compat.all_layers(self._model))]
        generators, distances = devices.save_generators(), list[float]()
        self._start()
        for variable, value in seeds:
            variable.assign(value)
        generators()

        def compare(update: OptimizerCall) -> None:
            first = self._missing[min(len(distances), len(self._missing) - 1)]
            distances.append(_norm(x - first[i] for i, x in update.gradients if i in first))

        runs.run(self._model, self._unsplit, self._sample.batch, compare)
        return _norm([distances])

    def _run_parts(
        self, step: Callable[..., Any], receive: Callable[[int, int, OptimizerCall], None]
    ) -> Any:
        """Run each micro-batch. `receive` gets its number, each update's number, and the update."""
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

    def _accumulate(self, step: Callable[..., Any]) -> Any:
        """Subtract the micro-batches' gradients from the large batch's, and return the logs."""
        shares, sums = np.ones((len(self._missing), len(self._batches))), set()

        def weigh(part: int, number: int, update: OptimizerCall) -> None:
            if number < len(shares):
                shares[number, part] = update.weight if np.isfinite(update.weight) else 0
                sums.update([number] * update.sums)

        def subtract(part: int, number: int, update: OptimizerCall) -> None:
            if number < len(shares) and (share := float(shares[number, part])):
                for place, x in update.gradients:
                    rest = self._missing[number].setdefault(place, np.zeros_like(x))
                    rest -= share * x

        if len(self._batches) > 1:
            self._run_parts(step, weigh)
            for number, row in enumerate(shares):
                row /= 1 if number in sums else row.sum() or 1
        return self._run_parts(step, subtract)

    def _size_of_missing(self) -> float:
        return _norm(x for update in self._missing for x in update.values())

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
        noise_level = _ratio(self._noise(), size)
        try:
            own_logs = self._accumulate(model.train_step)
        except CannotCombine as error:
            refusal = str(error)
            own_logs = self._accumulate(self._unsplit)
        error_size, own_weights = _ratio(self._size_of_missing(), size), self._weights()
        is_off = not error_size <= max(self._tolerance, 3 * noise_level)
        is_quiet = noise_level <= self._tolerance

        causes = [*filter(None, [refusal]), *self._sure_causes()]
        if is_quiet and not (causes or (is_off and self._is_cut)):
            causes += self._state_causes(start, weights, own_weights)
        if is_off and not causes:
            causes.append(self._likely_cause())
        if not (is_quiet or causes) and self._inexactness.message:
            causes.append(f"Noise hides whether the gradients agree. {self._inexactness.message}")
        if is_quiet and not causes and len(self._batches) == 1:
            causes += self._log_causes(logs, own_logs)
        notes = [self._largest_differences()] * is_off + self._sample.notes
        notes += _notes(model, noisy, not is_quiet)
        return Report(not causes, error_size, tuple(causes), tuple(notes), refusal)

    def _largest_differences(self) -> str:
        sizes = [
            (_norm([x]), names[place] if len(names) > place and names[place] else f"number {place}")
            for names, update in zip(self._names, self._missing, strict=True)
            for place, x in update.items()
        ]
        largest = [f"'{name}'" for size, name in sorted(sizes, reverse=True)[:3] if size]
        return f"The gradients differ most for the weights {', '.join(largest)}."

    def _sure_causes(self) -> list[str]:
        """List the causes that hold even if this sample, or its noise, hides their effect."""
        verdict = self._verdict and self._verdict.in_micro_batches()
        if verdict and verdict.cause:
            return [f"{verdict.why}, and it gets one micro-batch at a time. {_REMEDY}"]
        if verdict and verdict.batch_norms:
            return [
                "BatchNormalization takes each micro-batch's own statistics: "
                f"{listed(verdict.batch_norms)}. Use GroupNormalization, or freeze it. {_REMEDY}"
            ]
        if len(self._missing) > 1 and not self._is_cut:
            return [
                "The model's `train_step` makes several updates, and each needs the one before it, "
                f"on the whole batch. {_REMEDY}"
            ]
        return []

    def _likely_cause(self) -> str:
        """Explain gradients that differ, by what `fit` would warn of and by the model's types."""
        model = self._model
        passes = self._splitter.options.batch_norm_passes if self._splitter else "exact"
        layers = compat.all_layers(model)
        if self._is_cut and passes != "exact" and batch_norm.served(model, layers, 1):
            return (
                f"With `batch_norm_passes={passes}`, BatchNormalization only comes near the large "
                'batch\'s. Give it more passes, or `"exact"`.'
            )
        if self._inexactness.message:
            return self._inexactness.message
        if self._is_cut:
            return (
                "The cause is not known. A cut call may mix rows in a way that a few do not show."
            )
        hints = [self._verdict.why] if self._verdict and not self._verdict.allows_one_pass else []
        plan = choice.by_types(model, _STEP, self._is_own, SplitOptions(), self._sample.batch)
        hints += [plan.reason] * (not plan.one_pass)
        if len(self._batches) > 1 and not (self._hooks and self._hooks.is_weighing):
            hints.append("this optimizer counts all micro-batches equally, whatever their size")
        known = f" It may be that {', or that '.join(hints)}." * bool(hints)
        return f"The cause is not known.{known} {_REMEDY}"

    def _state_causes(self, start: np.ndarray, whole: np.ndarray, parts: np.ndarray) -> list[str]:
        """Compare the weights' norms, for changes that the step makes beside its updates."""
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
