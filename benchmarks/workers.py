"""Two MultiWorkerMirroredStrategy processes on the loopback interface (Linux)."""

import multiprocessing
import socket
import statistics
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from .timing import Row, seconds

ROWS, STEPS = 16, 16


def _bytes_sent() -> int:
    return int(Path("/sys/class/net/lo/statistics/tx_bytes").read_text())


def _worker(index: int, addresses: list[str]) -> list[Row]:
    import keras
    import multi_worker
    import tensorflow as tf

    import fused_optimizers as fo

    strategy = multi_worker.join(index, addresses)

    def epoch_of(k: int) -> partial[None]:
        with strategy.scope():
            dense = [keras.layers.Dense(1024, "tanh") for _ in range(4)]
            model, optimizer = (
                keras.Sequential([keras.Input((1024,)), *dense]),
                fo.AdamAccumulated(k),
            )
            optimizer.build(model.trainable_variables)

        def step() -> None:
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(model(tf.random.normal((ROWS, 1024))))) / 2
            optimizer.apply(tape.gradient(loss, model.trainable_variables))

        run = tf.function(lambda: strategy.run(step))
        return partial(lambda: [run() for _ in range(STEPS)])

    epochs = {k: epoch_of(k) for k in (1, 8)}
    measured: dict[int, list[tuple[float, int]]] = {k: [] for k in epochs}
    for _ in range(6):
        for k, epoch in epochs.items():
            before = _bytes_sent()
            measured[k].append((seconds(epoch), _bytes_sent() - before))
    samples = 2 * ROWS * STEPS
    return [
        {
            "k": k,
            "ms per sample": 1000 * statistics.median(t for t, _ in runs[1:]) / samples,
            "kB per sample": statistics.median(b for _, b in runs[1:]) / samples / 1000,
        }
        for k, runs in measured.items()
    ]


def workers() -> Iterator[Row]:
    """Two workers, Adam on 4.2M weights (16.8 MB), 16 rows per worker and micro-batch."""
    with ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2)]
        addresses = [f"127.0.0.1:{server.getsockname()[1]}" for server in servers]
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        rows = pool.starmap_async(_worker, [(0, addresses), (1, addresses)], 1).get(600)[0]
    for row in rows:
        yield row | {
            "speed-up over k=1": rows[0]["ms per sample"] / row["ms per sample"],
            "bytes of k=1": row["kB per sample"] / rows[0]["kB per sample"],
        }
