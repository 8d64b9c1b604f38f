"""Move state between a stock optimizer and its accumulating class."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras.optimizers.schedules import InverseTimeDecay, LearningRateSchedule

from .. import compat
from ..core.moments import with_buffer
from ..core.rules import rule_of
from ..core.window import Window
from ..protocols import Optimizer, Variable
from ..warnings import AccumulationWarning


def without(variables: Sequence[Variable], unwanted: Sequence[Any]) -> list[Variable]:
    ids = set(map(id, unwanted))
    return [variable for variable in variables if id(variable) not in ids]


def stock_variables(optimizer: Optimizer, window: Window) -> list[Variable]:
    """The part of an accumulating optimizer's state that its stock class has too."""
    return without(optimizer.variables, window.variables)


def _copy(sources: Sequence[Variable], targets: Sequence[Variable]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.assign(source.numpy())


def copy_exclusions(source: Optimizer, target: Optimizer) -> None:
    compat.set_decay_exclusions(target, *compat.decay_exclusions(source))


def from_stock(source: Optimizer, optimizer: Optimizer, window: Window) -> None:
    """Build `optimizer` on the variables of the built `source`, and copy the state."""
    optimizer.build(compat.model_variables(source))
    steps = source.gradient_accumulation_steps
    counter, sums = compat.builtin_window(source) if steps else (None, [])
    _copy(without(source.variables, sums), stock_variables(optimizer, window))
    if steps and counter is not None:
        if isinstance(compat.rate_source(source), LearningRateSchedule):
            warnings.warn(
                "Under `gradient_accumulation_steps` the learning-rate schedule counted "
                f"micro-batches. It now counts updates, so divide its step counts by {steps}.",
                AccumulationWarning,
                stacklevel=4,
            )
        arrays = [total.numpy() for total in sums]
        for variable, value in _builtin_window(window, int(counter.numpy()), steps, arrays):
            variable.assign(value)


def _builtin_window(
    window: Window, micro_batches: int, steps: int, sums: list[np.ndarray]
) -> list[tuple[Variable, Any]]:
    """Assignments for the state of `gradient_accumulation_steps`, which counts micro-batches."""
    optimizer = window.optimizer
    updates, pending = divmod(micro_batches, steps)
    assignments: list[tuple[Variable, Any]] = [
        (optimizer.iterations, updates),
        (window.pending, pending),
    ]
    if pending:
        window = with_buffer(window, "taking over an open window", "it has no buffer to put it in")
        assignments += window.adopting(sums, pending)
    return assignments


def builtin_window_from_file(
    window: Window, micro_batches: int, sums: list[np.ndarray]
) -> list[tuple[Variable, Any]]:
    """The same for a weights file, which records neither k nor what its arrays are."""
    steps = int(window.steps.numpy())
    pending = micro_batches % steps
    unknown = (
        "The file has one more array per variable than this optimizer's stock class. That is how "
        "`gradient_accumulation_steps` saves, but the file cannot tell its value, nor those sums "
        "from an EMA or a momentum."
    )
    remedy = (
        "load the file with the stock optimizer that wrote it, and convert that with "
        "`fused_optimizers.accumulated(optimizer, k)`; in a `LossScaleOptimizer`, it is the "
        "`inner_optimizer`."
    )
    if any(total.any() for total in sums) != bool(pending):
        raise ValueError(
            f"{unknown} Expected {'non-zero' if pending else 'zero'} sums after {micro_batches} "
            f"micro-batches at accumulation_steps={steps}; found otherwise. The optimizer is "
            f"unchanged. Instead, {remedy}"
        )
    assignments = _builtin_window(window, micro_batches, steps, sums)
    warnings.warn(
        f"{unknown} It was read as gradient_accumulation_steps={steps}: {micro_batches // steps} "
        f"updates and {pending} micro-batches pending. If that is wrong, {remedy}",
        AccumulationWarning,
        stacklevel=2,
    )
    return assignments


def to_stock(window: Window, decay: float, stock_config: Callable[[], dict[str, Any]]) -> Optimizer:
    optimizer = window.optimizer
    if fault := window.pending_count.fault():
        raise ValueError(fault)
    if pending := int(window.pending.numpy()):
        raise ValueError(
            f"A stock optimizer cannot hold the {pending} micro-batches of the open window. "
            "Apply them with its `flush()` or drop them with its `discard()` first."
        )
    config = compat.config_with_live_rate(optimizer, stock_config)
    config.pop("name", None)
    rate = compat.rate_source(optimizer)
    sources = stock_variables(optimizer, window)
    if decay:
        if not isinstance(rate, keras.Variable):
            raise ValueError(
                "Keras 3 ignores `decay`, and has no schedule for `decay` on top of another. "
                f"Put the decay into your own schedule. Received: decay={decay}"
            )
        schedule = InverseTimeDecay(config["learning_rate"], 1, decay)
        config["learning_rate"], sources = schedule, without(sources, [rate])
    if optimizer.gradient_transform is not None or optimizer.skip_nonfinite:
        warnings.warn(
            "The stock optimizer has no `gradient_transform` and no `skip_nonfinite`, so it "
            "trains without them.",
            AccumulationWarning,
            stacklevel=3,
        )
    with compat.scope_of(optimizer):
        result = rule_of(type(optimizer))(**config)
        copy_exclusions(optimizer, result)
        if optimizer.built:
            result.build(window.targets)
        if optimizer.built and optimizer.iterations.numpy():  # else both are as they start
            _copy(sources, result.variables)
    return result
