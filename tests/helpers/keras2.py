"""Write a file as Keras 2.3 wrote it for keras-gradient-accumulation's `AdamAccumulated`."""

import json

import h5py
import numpy as np

from helpers.support import arrays

SHAPES = [(5, 3), (3,)]


def write_model(path, micro_batches=16, metrics=(), **changes):
    """One Dense layer, at k=4."""
    dense = {"name": "dense", "batch_input_shape": [None, 5], "dtype": "float32", "units": 3}
    dense["kernel_initializer"] = {"class_name": "VarianceScaling", "config": {"mode": "fan_avg"}}
    layers = [{"class_name": "Dense", "config": dense}]
    settings = {"accumulation_steps": 4, "learning_rate": 0.01, "beta_1": 0.9, "beta_2": 0.999}
    settings |= {"decay": 0.0, "epsilon": 1e-7, "amsgrad": False, **changes}
    training = {
        "optimizer_config": {"class_name": "AdamAccumulated", "config": settings},
        "loss": "mse",
        "metrics": list(metrics),
        **dict.fromkeys(("weighted_metrics", "sample_weight_mode", "loss_weights")),
    }
    moments = {
        "m": [0.02 * a for a in arrays(2, SHAPES)],
        "v": [1e-4 * a**2 for a in arrays(3, SHAPES)],
        "vhat": [np.zeros(1, "float32")] * 2,
    }
    state = {"AdamAccumulated/iterations:0": np.int64(micro_batches)}
    for kind, values in moments.items():
        state |= {f"training/AdamAccumulated/{kind}_{i}_1:0": v for i, v in enumerate(values)}
    weights = dict(zip(("dense/kernel:0", "dense/bias:0"), arrays(1, SHAPES), strict=True))

    with h5py.File(path, "w") as file:
        for name, members in (("model_weights/dense", weights), ("optimizer_weights", state)):
            file.create_group(name).update(members)
            file[name].attrs["weight_names"] = np.array(list(members), "S")
        for group in (file, file["model_weights"]):
            group.attrs.update(backend="tensorflow", keras_version="2.3.1")
        file["model_weights"].attrs["layer_names"] = np.array(["dense"], "S")
        model = {"class_name": "Sequential", "config": {"name": "seq", "layers": layers}}
        file.attrs.update(model_config=json.dumps(model), training_config=json.dumps(training))
    return path
