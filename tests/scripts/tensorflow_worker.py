"""One worker of the MultiWorkerMirroredStrategy recipe, counting the all-reduces that run."""

import sys
import time
from pathlib import Path

import keras
import multi_worker
import numpy as np
import tensorflow as tf
from tensorflow.python.ops import collective_ops

import fused_optimizers as fo

folder, index, pause_at = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
strategy = multi_worker.join(index, sys.argv[4:])
all_reduce, reduced, by_step = collective_ops.all_reduce_v2, [], []


def counted(tensor, *arguments, **options):
    tf.py_function(lambda size: reduced.append(int(size)), [tf.size(tensor)], [])
    return all_reduce(tensor, *arguments, **options)


def report(step):
    by_step.append((step, sum(reduced)))
    reduced.clear()
    if step == pause_at:
        (folder / f"paused-{index}").touch()
        time.sleep(120)


collective_ops.all_reduce_v2 = counted
model = multi_worker.train(strategy, folder / "run.weights.h5", report)
np.savez(folder / f"result-{index}.npz", *model.get_weights(), by_step)

collective_ops.all_reduce_v2 = all_reduce
with strategy.scope():
    kernel = keras.Variable("ones", (64, 64), "float16")
    (optimizer := fo.SGDAccumulated(1, 2.0**-13, 0.5, state_bits=8)).build([kernel])
step = tf.function(lambda: strategy.run(lambda: optimizer.apply([tf.fill((64, 64), index + 0.0)])))
for _ in range(17):
    step()
np.savez(folder / f"8-bits-{index}.npz", kernel.numpy())
