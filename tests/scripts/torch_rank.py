"""One of two ranks: the DistributedDataParallel recipe, `fit`, and sharded weights."""

import itertools
import sys
from datetime import timedelta
from pathlib import Path

import digits
import keras
import numpy as np
import pytest
import torch
import torch_ddp
from helpers import ranks
from helpers.failing import Cramped
from helpers.noise import linear
from helpers.splitting import contrastive
from helpers.support import KERAS, Loop, arrays, fit, mlp, regression
from torch import distributed
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import fused_optimizers as fo

folder, rank = Path(sys.argv[1]), int(sys.argv[2])
distributed.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=120), 2, rank)


def save(name, results):
    np.savez(folder / f"{name}-{rank}.npz", *results)


def own(rows, size):
    """This rank's half of each micro-batch."""
    return rows.reshape(-1, 2, size, *rows.shape[1:])[:, rank].reshape(-1, *rows.shape[1:])


all_reduce, sizes = distributed.all_reduce, []
distributed.all_reduce = lambda tensor: (sizes.append(tensor.numel()), all_reduce(tensor))
save("result", [*torch_ddp.train().get_weights(), sizes])
distributed.all_reduce = all_reduce

loop = Loop(fo.SGDAccumulated(2, **ranks.SETTINGS))
window = torch_ddp.SharedWindow(loop.optimizer, loop.variables)
for gradients, weight in (shares[rank] for shares in ranks.UNEVEN):
    window.apply(gradients, weight)
save("uneven", loop.weights)

if KERAS >= (3, 16):  # before, Keras knows nothing of ranks
    model, rows = digits.model(), digits.data()
    model.compile(fo.SGDAccumulated(4, 0.2, 0.9, clipvalue=0.05), "sparse_categorical_crossentropy")
    save("fit", fit(model, own(rows["x"][:1280], 8), own(rows["y"][:1280], 8), 8, 1))

    for reduction in ranks.REDUCTIONS:
        model = ranks.tagger(fo.SGDAccumulated(3, 0.05, reduction=reduction), reduction)
        fo.weigh_batches(model)
        save(reduction, fit(model, own(ranks.TOKENS, 2), own(ranks.TAGS, 2), 2))

    def counted(tensor, **options):
        sizes.append(tensor.numel())
        return all_reduce(tensor, **options)

    def counting_hook(group, bucket):
        sizes.append(bucket.buffer().numel())
        return allreduce_hook(group, bucket)

    distributed.all_reduce = counted
    for reduction in ranks.REDUCTIONS:
        for name, shares in ranks.SHARES.items():
            model = ranks.tagger(keras.optimizers.SGD(0.05), reduction)
            fo.split_batches(model, 2)
            model.make_train_function()
            model.ddp_model.register_comm_hook(None, counting_hook)
            batch, sizes = (ranks.TOKENS[shares[rank]], ranks.TAGS[shares[rank]]), []
            logs = ranks.train_and_test(model, batch)
            save(f"{reduction}-{name}", model.get_weights())
            save(f"{reduction}-{name}-logs", [logs])
        save(f"{reduction}-sizes", [sizes])
        model = ranks.tagger(fo.SGDAccumulated(2, 0.05, reduction=reduction), reduction)
        fo.split_batches(model, 2)
        save(f"{reduction}-window", fit(model, own(ranks.TOKENS, 3), own(ranks.TAGS, 3), 3))
        model = ranks.tagger(fo.SGDAccumulated(2, 0.05, reduction=reduction), reduction)
        fo.split_batches(model, 2, whole_batch_loss=True)
        save(f"{reduction}-whole", fit(model, own(ranks.TOKENS, 3), own(ranks.TAGS, 3), 3))
    distributed.all_reduce = all_reduce

    for reduction, k in itertools.product(ranks.REDUCTIONS, (1, 2)):
        optimizer = fo.SGDAccumulated(k, 0.0, reduction=reduction, track_statistics=True)
        (model := linear()).compile(optimizer, keras.losses.MeanSquaredError(reduction))
        fo.split_batches(model, 3)
        fit(model, *(own(rows, 5) for rows in regression(40)), 5, 1)
        save(f"noise-{reduction}-{k}", [float(optimizer.noise_scale)])

    x, y = (own(rows, 10) for rows in regression(40))
    for size in (None, 3):
        model = mlp("sgd", contrastive)
        fo.split_batches(model, size, whole_batch_loss=True)
        save(f"contrastive-{size}", fit(model, x, y, 10))

    for size in (None, 3):
        model = mlp("sgd", middle=[keras.layers.BatchNormalization()])
        fo.split_batches(model, size, batch_norm_passes="exact")
        save(f"normalised-{size}", fit(model, x, y, 10))

    x[18, 0] = 99 * rank  # only one rank runs out of memory, and in its last batch
    for size in (None, "auto"):
        model = keras.Sequential([keras.Input((5,)), *[Cramped()] * bool(size), *mlp().layers])
        model.compile(keras.optimizers.SGD(0.01), "mse")
        split = fo.split_batches(model, size)
        save(f"cramped-{size}", [*fit(model, x, y, 10, 1), split.micro_batch_size or 5])
    fo.split_batches(model, "auto", memory_limit=1 if rank else None)
    with pytest.raises(MemoryError, match="needs about" if rank else "on another rank"):
        fit(model, x, y, 10)

    devices = ["cpu:0", "cpu:1"]
    mesh = keras.distribution.DeviceMesh((1, 2), ["batch", "model"], devices)
    layouts = keras.distribution.LayoutMap(mesh)
    layouts[".*kernel"] = (None, "model")
    sharded = keras.distribution.ModelParallel(layout_map=layouts, auto_shard_dataset=False)
    keras.distribution.set_distribution(sharded)
    for rule, options in ranks.SHARDED:
        model = ranks.dense(getattr(fo, f"{rule}Accumulated")(3, skip_nonfinite=True, **options))
        kernel, bias = model.trainable_variables
        assert kernel.value.to_local().shape == (5, 1)
        poisoned = [torch.zeros_like(variable.value) for variable in (kernel, bias)]
        poisoned[0].to_local()[0] = np.nan if rank else 0
        for _ in range(2):
            model.optimizer.apply(poisoned, [kernel, bias])
            fit(model, *arrays(0, [(8, 5), (8, 2)]), 4, 1)
        save(rule, model.get_weights())
    with pytest.raises(ValueError, match="only those that are not sharded"):
        wide = keras.Variable("ones", (64, 64), name="kernel")
        fo.AdamAccumulated(1, state_bits=8).build([wide])
    half = keras.Variable("ones", (5, 2), "bfloat16", name="kernel")
    optimizer = fo.SGDAccumulated(1, 2.0**-12, weight_decay=2.0**-20)
    for _ in range(32):
        optimizer.apply([torch.ones_like(half.value)], [half])
    save("bfloat16", [half.value.full_tensor().detach().float()])
distributed.destroy_process_group()
