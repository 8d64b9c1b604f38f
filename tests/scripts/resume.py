"""In a new process: open each saved model in a folder, give it the later gradients, and save."""

import pickle
import sys
from pathlib import Path

import keras
import numpy as np
from checkpointing import CASES, advance, fresh, state_of

folder = Path(sys.argv[1])
for case in (case for case in CASES if (folder / f"{case}.weights.h5").exists()):
    models = {"h5": fresh(case)}
    models["h5"].load_weights(folder / f"{case}.weights.h5")  # before the optimizer is built
    if (folder / f"{case}.keras").exists():
        models["keras"] = keras.saving.load_model(folder / f"{case}.keras")
    if (folder / f"{case}.pickle").exists():
        models["pickle"] = pickle.loads((folder / f"{case}.pickle").read_bytes())
    if (folder / f"{case}.index").exists():
        import tensorflow as tf

        models["tf"] = fresh(case)
        tf.train.Checkpoint(models["tf"]).read(str(folder / case)).expect_partial()
    for route, model in models.items():
        np.savez(folder / f"{case}-{route}.npz", *state_of(advance(model, range(8, 12))))
