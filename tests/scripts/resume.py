"""In a new process: open each saved model in a folder, give it the later gradients, and save."""

import pickle
import sys
from pathlib import Path

import keras
import numpy as np
from helpers.checkpointing import CASES, advance, fresh, state_of

folder = Path(sys.argv[1])


def opened(case, route):
    if route == "keras":
        return keras.saving.load_model(folder / f"{case}.keras")
    if route == "pickle":
        return pickle.loads((folder / f"{case}.pickle").read_bytes())
    model = fresh(case)  # its optimizer is not built yet
    if route == "tf":
        import tensorflow as tf

        tf.train.Checkpoint(model).read(str(folder / case)).expect_partial()
    else:
        model.load_weights(folder / (f"{case}.weights.h5" if route == "h5" else f"{case}.keras"))
    return model


for case in (case for case in CASES if (folder / f"{case}.keras").exists()):
    for route in sys.argv[2:]:
        model = advance(opened(case, route), range(8, 12))
        np.savez(folder / f"{case}-{route}.npz", *state_of(model))
