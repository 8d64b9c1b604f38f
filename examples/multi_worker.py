"""A resumable custom loop under MultiWorkerMirroredStrategy. Start it once for each worker:

python examples/multi_worker.py run.weights.h5 0 127.0.0.1:23456 127.0.0.1:23457 &
python examples/multi_worker.py run.weights.h5 1 127.0.0.1:23456 127.0.0.1:23457
"""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import digits
import keras
import tensorflow as tf

import fused_optimizers as fo

K, ROWS, STEPS = 4, 8, 80


def join(index: int, addresses: list[str]) -> Any:
    task = {"type": "worker", "index": index}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": addresses}, "task": task})
    return tf.distribute.MultiWorkerMirroredStrategy()


def train(strategy: Any, checkpoint: Path, report: Callable[[int], None] = print) -> keras.Model:
    index, workers = strategy.cluster_resolver.task_id, strategy.num_replicas_in_sync
    with strategy.scope():
        model, optimizer = digits.model(), fo.SGDAccumulated(K, 0.2, 0.9, clipvalue=0.05)
        model.compile(optimizer)
        optimizer.build(model.trainable_variables)
        if checkpoint.exists():
            model.load_weights(checkpoint)
    loss = keras.losses.SparseCategoricalCrossentropy()  # divides by the number of replicas

    def step(x: tf.Tensor, y: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            value = loss(y, model(x, training=True))
        optimizer.apply(tape.gradient(value, model.trainable_variables))

    run = tf.function(lambda x, y: strategy.run(step, (x, y)))
    rows = digits.data()
    done = int(optimizer.iterations.numpy()) * K + int(optimizer.pending_steps)
    for position in range(done, STEPS):
        start = (position * workers + index) * ROWS
        run(rows["x"][start : start + ROWS], rows["y"][start : start + ROWS])
        if (position + 1) % 10 == 0:
            # Saving sums the workers' buffers, so all of them must do it. One file is kept.
            partial = checkpoint.with_name(f"{index}-{checkpoint.name}")
            model.save_weights(partial)
            partial.replace(checkpoint) if index == 0 else partial.unlink()
        report(position + 1)
    return model


if __name__ == "__main__":
    train(join(int(sys.argv[2]), sys.argv[3:]), Path(sys.argv[1]))
