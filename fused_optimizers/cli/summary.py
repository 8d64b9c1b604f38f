"""The plan that the command prints."""

import math

import keras

from ..model.callbacks import AccumulationScheduler
from .data import ArrayBatches
from .preparation import Prepared


def _updates(prepared: Prepared, steps: int) -> list[int]:
    """The number of updates in each epoch, for epochs of `steps` micro-batches."""
    fit, k = prepared.run.fit, prepared.optimizer.accumulation_steps
    schedulers = [c for c in prepared.callbacks if isinstance(c, AccumulationScheduler)]
    counts, pending = [], 0
    for epoch in range(fit.epochs):
        for scheduler in schedulers:
            k = scheduler._steps_at(epoch) or k
        count, pending = divmod(min(pending, k - 1) + steps, k)
        if fit.flush_at_epoch_end and pending:
            count, pending = count + 1, 0
        counts.append(count)
    return counts


def _size(variables: list[keras.Variable]) -> str:
    count = sum(math.prod(v.shape) * _bytes_of(v.dtype) for v in variables)
    power = min(int(math.log(max(count, 1), 1000)), 3)
    return f"{count / 1000**power:.3g} {('B', 'kB', 'MB', 'GB')[power]}"


def _bytes_of(dtype: str) -> int:
    return int("".join(filter(str.isdigit, dtype.split("_")[0])) or 8) // 8


def describe(prepared: Prepared) -> str:
    fit, optimizer, data = prepared.run.fit, prepared.optimizer, prepared.data
    replicas = f" x {prepared.replicas} replicas" if prepared.replicas > 1 else ""
    lines = [
        f"{type(optimizer).__name__} on {prepared.run.backend}: batch {fit.batch_size}{replicas} x "
        f"{optimizer.accumulation_steps} accumulation steps = effective batch "
        f"{fit.effective_batch_size}"
    ]
    if any(isinstance(callback, AccumulationScheduler) for callback in prepared.callbacks):
        lines.append("AccumulationScheduler changes the accumulation steps by epoch.")
    if data.steps is None:
        lines.append("The epoch's length is not known, and so neither is the number of updates.")
    else:
        counts = _updates(prepared, data.steps)
        each = " to ".join(map(str, sorted({min(counts), max(counts)})))
        rows = f"{data.training.rows} rows, " if isinstance(data.training, ArrayBatches) else ""
        lines.append(
            f"Per epoch: {rows}{data.steps} micro-batches, {each} updates. "
            f"In all: {fit.epochs} epochs, {sum(counts)} updates."
        )
    weighing = "are weighed by their size" if fit.weigh_batches else "count equally"
    ending = "is flushed" if fit.flush_at_epoch_end else "carries over into the next"
    reason = (
        "" if optimizer._window.has_buffer else "With buffer: false, there is no gradient buffer. "
    )
    lines.append(f"{reason}Micro-batches {weighing}, and an epoch's last window {ending}.")
    lines.append(
        f"Optimizer state: {_size(optimizer.variables)}, for "
        f"{_size(prepared.model.trainable_variables)} of trainable weights."
    )
    return "\n".join(lines)
