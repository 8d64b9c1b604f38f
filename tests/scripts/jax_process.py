"""One of two JAX processes that train a split model: FOLDER INDEX ADDRESS."""

import sys

import jax

folder, index, address = sys.argv[1], int(sys.argv[2]), sys.argv[3]
jax.config.update("jax_cpu_collectives_implementation", "gloo")
jax.config.update("jax_enable_compilation_cache", False)
jax.distributed.initialize(address, 2, index, coordinator_bind_address=address)

import keras  # noqa: E402
import numpy as np  # noqa: E402
from helpers.ranks import MIDDLES, mlp_with, regression_rows  # noqa: E402

import fused_optimizers as fo  # noqa: E402

keras.distribution.set_distribution(keras.distribution.DataParallel(auto_shard_dataset=False))
own_rows = [array[index * 6 : index * 6 + 6] for array in regression_rows()]
own_rows.append(np.ones(6, "float32"))  # Keras 3.10 cannot distribute absent sample weights
for name in MIDDLES:
    split = fo.split_batches(model := mlp_with(name), 2)
    for _ in range(2):
        model.train_on_batch(*own_rows)
    np.savez(f"{folder}/{name}-{index}.npz", *model.get_weights(), plan=str(split))
