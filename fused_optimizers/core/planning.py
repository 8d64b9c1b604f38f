"""The arithmetic from batch sizes to k and to numbers of updates."""

from dataclasses import dataclass

from .arguments import is_positive, require


@dataclass(frozen=True)
class Plan:
    """The result of `plan`. The counts are `None` if the number of rows was not given."""

    accumulation_steps: int
    micro_batches_per_epoch: int | None
    updates_per_epoch: int | None
    total_updates: int | None


def plan(
    *,
    batch_size: int,
    effective_batch_size: int,
    rows: int | None = None,
    epochs: int = 1,
    replicas: int = 1,
) -> Plan:
    """Work out k, and the numbers of updates by which a schedule must be sized.

    The counts are those of the large batch, and of `fit` without `carry_over`: an epoch's
    last, short window is one update.

    ```python
    run = plan(batch_size=8, effective_batch_size=32, rows=109, epochs=3)
    schedule = keras.optimizers.schedules.CosineDecay(1e-3, run.total_updates)  # 12
    optimizer = AdamAccumulated(run.accumulation_steps, schedule)  # 4
    ```

    Args:
        batch_size: The rows that one replica holds at a time. Keras's `fit` takes
            `batch_size * replicas`.
        effective_batch_size: The rows behind one update.
        rows: The rows in an epoch.
        epochs: The number of epochs.
        replicas: The number of devices that share each step.
    """
    sizes = {
        "batch_size": batch_size,
        "effective_batch_size": effective_batch_size,
        "rows": 1 if rows is None else rows,
        "epochs": epochs,
        "replicas": replicas,
    }
    for name, size in sizes.items():
        require(is_positive(size), f"`{name}` must be an integer >= 1.", **{name: size})
    step = batch_size * replicas
    steps, left_over = divmod(effective_batch_size, step)
    if left_over:
        below = max(steps, 1) * step
        unit = f"batch_size={batch_size}" + (f" times {replicas} replicas" if replicas > 1 else "")
        raise ValueError(
            f"`effective_batch_size` must be a multiple of {unit}; the nearest are {below} and "
            f"{below + step}. Received: effective_batch_size={effective_batch_size}"
        )
    if rows is None:
        return Plan(int(steps), None, None, None)
    updates = int(-(-rows // effective_batch_size))
    return Plan(int(steps), int(-(-rows // step)), updates, updates * int(epochs))
