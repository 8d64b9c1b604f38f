"""The plan that the command prints."""

import math

import keras

from ..model.callbacks import AccumulationScheduler
from ..model.hooks import hooks_of
from .data import ArrayBatches
from .preparation import Prepared


def _flushes(prepared: Prepared) -> bool:
    """Tell whether each epoch's last window is applied, as it is where the data end."""
    fit = prepared.run.fit
    return fit.flush_at_epoch_end or not (prepared.optimizer.carry_over or fit.steps_per_epoch)


def _updates(prepared: Prepared, steps: int) -> list[int]:
    """Return the number of updates in each epoch, for epochs of `steps` micro-batches."""
    fit, k = prepared.run.fit, prepared.optimizer.accumulation_steps
    schedulers = [c for c in prepared.callbacks if isinstance(c, AccumulationScheduler)]
    counts, pending, flushes = [], 0, _flushes(prepared)
    for epoch in range(fit.epochs):
        for scheduler in schedulers:
            k = scheduler._steps_at(epoch) or k
        count, pending = divmod(min(pending, k - 1) + steps, k)
        if flushes and pending:
            count, pending = count + 1, 0
        counts.append(count)
    return counts


def bytes_in(variables: list[keras.Variable]) -> int:
    return sum(math.prod(v.shape) * _bytes_of(v.dtype) for v in variables)


def _size(variables: list[keras.Variable]) -> str:
    count = bytes_in(variables)
    power = min(int(math.log(max(count, 1), 1000)), 3)
    return f"{count / 1000**power:.3g} {('B', 'kB', 'MB', 'GB')[power]}"


def _bytes_of(dtype: str) -> int:
    return int("".join(filter(str.isdigit, dtype.split("_")[0])) or 8) // 8


def _batch(prepared: Prepared) -> str:
    fit, k = prepared.run.fit, prepared.optimizer.accumulation_steps
    window = f" x {k} accumulation steps = effective batch {fit.effective_batch_size}"
    if not (size := fit.micro_batch_size):
        replicas = f" x {prepared.replicas} replicas" * (prepared.replicas > 1)
        return f"batch {fit.batch_size}{replicas}{window}"
    parts = "the largest size that fits" if size == "auto" else size
    replicas = f" on each of {prepared.replicas} replicas" * (prepared.replicas > 1)
    loss = f", with the loss on all {fit.batch_size} rows" * bool(fit.whole_batch_loss)
    loss += f", with batch_norm_passes {fit.batch_norm_passes}" * bool(fit.batch_norm_passes)
    return f"batch {fit.batch_size}{window * (k > 1)}, in micro-batches of {parts}{replicas}{loss}"


def describe(prepared: Prepared) -> str:
    fit, optimizer, data = prepared.run.fit, prepared.optimizer, prepared.data
    lines = [
        f"{type(optimizer).__name__} on {prepared.run.backend}: {_batch(prepared)}",
        prepared.machine.describe(prepared.model),
    ]
    if any(isinstance(callback, AccumulationScheduler) for callback in prepared.callbacks):
        lines.append("AccumulationScheduler changes the accumulation steps by epoch.")
    if data.steps is None:
        lines.append("The epoch's length is not known, and so neither is the number of updates.")
    else:
        counts = _updates(prepared, data.steps)
        each = " to ".join(map(str, sorted({min(counts), max(counts)})))
        rows = f"{data.training.rows} rows, " if isinstance(data.training, ArrayBatches) else ""
        unit = "batches" if fit.micro_batch_size else "micro-batches"
        lines.append(
            f"Per epoch: {rows}{data.steps} {unit}, {each} updates. "
            f"In all: {fit.epochs} epoch{'s' * (fit.epochs > 1)}, {sum(counts)} updates."
        )
    hooks = hooks_of(prepared.model)
    weighing = "are weighed by their size" if hooks and hooks.is_weighing else "count equally"
    ending = "is flushed" if _flushes(prepared) else "carries over into the next"
    reason = (
        "" if optimizer._window.has_buffer else "With buffer: false, there is no gradient buffer. "
    )
    if not fit.micro_batch_size or optimizer.accumulation_steps > 1:
        lines.append(f"{reason}Micro-batches {weighing}, and an epoch's last window {ending}.")
    lines.append(
        f"Optimizer state: {_size(optimizer.variables)}, for "
        f"{_size(prepared.model.trainable_variables)} of trainable weights."
    )
    return "\n".join(lines)
