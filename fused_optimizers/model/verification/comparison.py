"""Compare one large batch's gradient with that of its micro-batches."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import keras
import numpy as np

from ... import compat
from ...core.arguments import check_steps
from ...optimizers.conversion import find_all
from ...protocols import Model
from .. import regularizers
from ..counting import WHOLE_BATCH
from ..seam import Splitter, counter_of, seam_of
from ..splitting.limits import Notices
from ..splitting.whole_loss import CutCalls
from . import passes
from .causes import Evidence, norm, ratio
from .report import Report
from .sample import Sample, take_sample

# Relative errors that rounding explains, by the least precise dtype that the model computes in.
_TOLERANCES = {"float64": 1e-5, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}


def verify(
    model: Model,
    x: Any,
    y: Any = None,
    accumulation_steps: int | None = None,
    sample_weight: Any = None,
) -> Report:
    """Check whether this model's micro-batches give the large batch's gradient.

    The model is judged as it is set up now: its loss, its optimizer's `reduction`, and
    `weigh_batches` or `split_batches` if one was called. Nothing changes: weights, moving
    statistics, the optimizer and seeds stay as they were. Dropout and other noise are switched
    off, and reported.

    ```python
    print(verify(model, x[:256], y[:256]))
    print(verify(model, dataset))
    ```

    Args:
        model: A compiled model that trains by the gradient of `compute_loss`. It is built if it
            has no weights yet.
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
    given, splitter = (x, y, sample_weight), _splitter(model)
    if accumulation_steps is not None:
        accumulation_steps = check_steps(accumulation_steps)
    if splitter and (accumulation_steps is None or splitter.whole_batch_loss):
        steps = max((o.accumulation_steps for o in find_all(model.optimizer)), default=1)
        sample = take_sample(model, given, steps)
        size = -(-sample.parts[0].stop // accumulation_steps) if accumulation_steps else None
        cut = sample.cut_to(size or _size_for(sample, splitter))
        sample = sample if splitter.whole_batch_loss else cut
    else:
        sample = cut = take_sample(model, given, accumulation_steps or _own_steps(model))
    if not model.built:
        model(sample.batch[0])
    if not model.trainable_variables:
        raise ValueError("`verify` needs a model with trainable weights.")
    noisy = passes.noise_layers(model)
    with passes.untouched(model) as rewind, passes.silenced(noisy):
        return _compare(model, sample, cut.parts, noisy, rewind)


def _splitter(model: Model) -> Splitter | None:
    seam = seam_of(model)
    return seam.splitter if seam else None


def _size_for(sample: Sample, splitter: Splitter) -> int:
    """The split's size. "auto" may have none yet, or one that leaves the sample whole."""
    half = max(sample.parts[0].stop // 2, 1)
    return min(splitter.size or half, half) if splitter.is_auto else splitter.size or half


def _own_steps(model: Model) -> int:
    found = {optimizer.accumulation_steps for optimizer in find_all(model.optimizer)}
    found = found or {getattr(model.optimizer, "gradient_accumulation_steps", None) or 0} - {0}
    if len(found) != 1:
        raise ValueError(
            "Pass `accumulation_steps`, since the model's optimizer has no single value of its "
            f"own. Received: a model whose optimizer is {type(model.optimizer).__name__}"
        )
    return found.pop()


def _compare(
    model: Model,
    sample: Sample,
    layer_rows: list[slice],
    noisy: list[Any],
    rewind: Callable[[], None],
) -> Report:
    batch, rows = sample.batch, sample.parts
    batches = [passes.take_rows(batch, some, rows[-1].stop) for some in rows]
    optimizers = find_all(model.optimizer)
    counter = counter_of(model)
    sums = counter.sums if counter else any(o.reduction == "sum" for o in optimizers)
    tolerance = max(_TOLERANCES.get(layer.compute_dtype, 0) for layer in compat.all_layers(model))

    def as_in_training(some: slice) -> AbstractContextManager[Any]:
        if (splitter := _splitter(model)) is None:
            return nullcontext()
        if splitter.whole_batch_loss:
            return CutCalls(model, layer_rows[0].stop, Notices(names_batch_norm=False))
        share = (some.stop - some.start) / rows[-1].stop
        return regularizers.of_activity_like_the_loss(model, sums, share)

    # Every pass starts from the same weights, but not from the same seeds. One gradient is kept,
    # and the others are taken from it in place, so that a model that can train can be checked.
    missing = [np.array(part) for part in passes.gradient(model, batch)]
    size = norm(missing)
    if not np.isfinite(size):
        raise ValueError(
            "The large batch's own gradient is not finite, so nothing can be compared."
        )
    rewind()
    noise = ratio(norm(map(np.subtract, passes.gradient(model, batch), missing)), size)
    rewind()
    whole = passes.forward(model, batch, record_calls=True)
    rewind()
    parts = []
    for some, part in zip(rows, batches, strict=True):
        with as_in_training(some):
            parts.append(passes.forward(model, part))
    rewind()
    shares = np.array([part.weight for part in parts])
    shares = shares if sums else shares / (shares.sum() or 1)
    with ExitStack() as later:
        for share, some, part in zip(shares.tolist(), rows, batches, strict=True):
            if not share:
                continue
            with as_in_training(some):
                for rest, gradient in zip(missing, passes.gradient(model, part), strict=True):
                    rest -= share * gradient
            if sums and counter:  # only the first has the regularizers
                later.enter_context(compat.wrap_regularizers(model, lambda _: []))
    rewind()
    error = ratio(norm(missing), size)

    notes = sample.notes + _notes(model, noisy, noise > tolerance)
    refusal = next((part.weighing_error for part in parts if part.weighing_error), None)
    causes = [refusal] if refusal else []
    if error > tolerance or np.isnan(error):
        evidence = Evidence(model, whole, parts, rows, layer_rows, shares, sums, tolerance, noise)
        causes += evidence.causes()
        if not causes and not error <= 3 * noise:
            causes = [
                "The layers and the compiled loss show no cause, so the model's own `compute_loss` "
                "probably averages over something else than rows, sums, or couples rows. Make it a "
                "mean over rows, or give its divisor as `weigh_batches(model, count=...)`. "
                + WHOLE_BATCH
            ]
    if counter:
        causes = [c.replace("`weigh_batches(model, count=...)`", counter.remedy) for c in causes]
    if any(not o._window.has_buffer and hasattr(o, "beta_2") for o in optimizers):
        notes.append("With `buffer=False`, Adam's update is AdamA's even on an exact gradient.")
    return Report(not causes, error, tuple(causes), tuple(notes), refusal)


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
    if type(model).train_step is not keras.Model.train_step:
        notes.append("The model has its own `train_step`. Only `compute_loss` was checked.")
    return notes
