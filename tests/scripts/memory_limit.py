"""Train under a real limit, in a process of its own. Prints the sizes and the peak, as JSON."""

import json
import sys
from pathlib import Path

import keras
import numpy as np
import psutil
from helpers.splitting import contrastive
from keras import layers

import fused_optimizers as fo

kind, mode, room = sys.argv[1], sys.argv[2], float(sys.argv[3]) * 1e6
ROWS, shapes = 48, [(256, 8), (1024, 8)]
body = [layers.Dense(256, "gelu") for _ in range(8)]
if kind == "huge":
    ROWS, shapes = 2, [(200_000, 8)]
x = inputs = keras.Input((*[None] * (len(shapes[0]) - 1), shapes[0][-1]))
for layer in body:
    x = layer(x)
model = keras.Model(inputs, layers.Dense(4)(keras.ops.mean(x, list(range(1, len(shapes[0]))))))
whole = kind == "whole"
options = {"run_eagerly": mode == "eager", "jit_compile": mode in ("xla", "jit")}
model.compile("adam", contrastive if whole else "mse", **options)
limit = int(psutil.Process().memory_info().rss + room)
split = fo.split_batches(model, "auto", whole_batch_loss=whole, memory_limit=limit)
random, sizes, peaks, error = np.random.default_rng(0), [], [], None


def peak():
    """`ru_maxrss` would begin at the peak of the process that started this one."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


try:
    for shape in shapes:
        data = random.standard_normal((ROWS, *shape), "float32"), np.ones((ROWS, 4), "float32")
        model.fit(*data, ROWS, verbose=0)
        sizes.append(split.micro_batch_size)
        peaks.append(peak())
    fo.split_batches(model, 4 * sizes[-1], whole_batch_loss=whole)
    model.fit(*data, ROWS, verbose=0)
except MemoryError as caught:
    error = str(caught)
peaks.append(peak())
used = [round(1 + (each - limit) / room, 2) for each in peaks]
print(json.dumps({"sizes": sizes, "of the room": used, "error": error}))
