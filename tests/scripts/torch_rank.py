"""One rank: the DistributedDataParallel recipe, counting its all-reduces, and then `fit`."""

import sys
from datetime import timedelta
from pathlib import Path

import digits
import numpy as np
import torch_ddp
from torch import distributed

import fused_optimizers as fo

folder, rank = Path(sys.argv[1]), int(sys.argv[2])
distributed.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=120), 2, rank)
all_reduce, sizes = distributed.all_reduce, []
distributed.all_reduce = lambda tensor: (sizes.append(tensor.numel()), all_reduce(tensor))
weights = torch_ddp.train().get_weights()
distributed.all_reduce = all_reduce
np.savez(folder / f"result-{rank}.npz", *weights, sizes)

model, rows = digits.model(), digits.data()
model.compile(fo.SGDAccumulated(4, 0.2, 0.9, clipvalue=0.05), "sparse_categorical_crossentropy")
x, y = (rows[name][:1280].reshape(80, 2, 8, -1)[:, rank].reshape(640, -1) for name in "xy")
model.fit(x, y, batch_size=8, shuffle=False, verbose=0)
np.savez(folder / f"fit-{rank}.npz", *model.get_weights())
distributed.destroy_process_group()
