"""Move state between a stock optimizer and its accumulating class."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import keras
import numpy as np
from keras.optimizers.schedules import InverseTimeDecay, LearningRateSchedule

from .. import compat
from ..core.buffer import BufferWindow
from ..core.moments import with_buffer
from ..core.rules import rule_of
from ..core.storage import Storage
from ..core.views import View
from ..core.window import Window
from ..protocols import Optimizer, Variable
from ..warnings import AccumulationWarning


def without(variables: Sequence[Variable], unwanted: Sequence[Any]) -> list[Variable]:
    ids = set(map(id, unwanted))
    return [variable for variable in variables if id(variable) not in ids]


def stock_variables(optimizer: Optimizer, window: Window) -> list[Variable]:
    """Return the part of an accumulating optimizer's state that its stock class has too."""
    storage = storage_of(optimizer)
    return without(optimizer.variables, window.variables + (storage.variables if storage else []))


def storage_of(optimizer: Any) -> Storage | None:
    return optimizer._storage if optimizer.built else None


def assign_all(assignments: Iterable[tuple[Variable, Any]]) -> None:
    """Assign each value in its variable's type, which widens 16-bit moments."""
    for variable, value in assignments:
        # Not every framework converts NumPy's bfloat16 to another type.
        is_bfloat16 = isinstance(value, np.ndarray) and value.dtype.name == "bfloat16"
        variable.assign(value.astype("float32") if is_bfloat16 else value)


def _copy(sources: Sequence[Variable], targets: Sequence[Variable]) -> None:
    pairs = zip(sources, targets, strict=True)
    assign_all((target, _unpacked(source)) for source, target in pairs)


def _unpacked(variable: Variable) -> np.ndarray:
    if isinstance(variable, View):
        return np.asarray(keras.ops.convert_to_numpy(variable.stored.unpacked()))
    return np.asarray(variable.numpy())


def copy_exclusions(source: Optimizer, target: Optimizer) -> None:
    compat.set_decay_exclusions(target, *compat.decay_exclusions(source))


def reset(window: Window, variables: Sequence[Variable]) -> None:
    """Clear these variables' moments and sums, and start their averages from their values."""
    optimizer, wanted = window.optimizer, set(map(id, variables))
    places = [i for i, variable in enumerate(window.targets) if id(variable) in wanted]
    if not (variables := [window.targets[i] for i in places]):
        return
    # Only the rule knows its first values, and how it lists its state: by place, or by a key.
    rule: Any = rule_of(type(optimizer))
    config = compat.config_with_live_rate(optimizer, partial(rule.get_config, optimizer))
    with compat.scope_of(optimizer):
        (new := rule(**config)).build(variables)
    for name, first in vars(new).items():
        if isinstance(first, list) and len(first) == len(places):
            pairs: Any = zip(places, first, strict=True)
        else:
            pairs = first.items() if isinstance(first, dict) else ()
        for key, state in pairs:
            if any(state is x for x in new.variables) and name != compat.OWN_VARIABLES:
                _copy([state], [vars(optimizer)[name][key]])
    for i in places:
        if averages := compat.averages(optimizer):
            average = averages[i]
            behind = average.stored.variables if isinstance(average, View) else [average]
            _copy([window.targets[i]] * len(behind), behind)
        if isinstance(window, BufferWindow):
            window.buffers[i].assign(np.zeros(window.buffers[i].shape))


def from_stock(source: Optimizer, optimizer: Optimizer, window: Window) -> None:
    """Build `optimizer` on the variables of the built `source`, and copy the state."""
    optimizer.build(compat.model_variables(source))
    steps = source.gradient_accumulation_steps
    counter, sums = compat.builtin_window(source) if steps else (None, [])
    _copy(without(source.variables, sums), stock_variables(optimizer, window))
    if storage := storage_of(optimizer):
        assign_all(storage.start_for([(x, x) for x in optimizer.variables]))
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
    """Return assignments that take over the open window of Keras's own accumulation."""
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
    if (storage := storage_of(optimizer)) and storage.for_16_bits:
        sources = storage.as_in_stock(sources)
        warnings.warn(
            "The stock optimizer rounds the moments of 16-bit weights to 16 bits and keeps no "
            "residuals, so it loses small steps. To train on with it, use float32 weights.",
            AccumulationWarning,
            stacklevel=3,
        )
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
