"""`fit` on the devices of one machine: MirroredStrategy on TensorFlow, DataParallel on JAX.

python examples/data_parallel.py
KERAS_BACKEND=jax JAX_NUM_CPU_DEVICES=2 python examples/data_parallel.py
"""

from typing import Any

import digits
import keras

import fused_optimizers as fo


def distribution() -> Any:
    if keras.backend.backend() == "jax":
        return keras.distribution.DataParallel()
    import tensorflow as tf

    return tf.distribute.MirroredStrategy()


def train(strategy: Any) -> keras.Model:
    rows = digits.data()
    with strategy.scope():
        model = digits.model()
        model.compile(fo.AdamAccumulated(4, 5e-3), "sparse_categorical_crossentropy")
        fo.weigh_batches(model)
        # `batch_size` counts the rows of all replicas together, so this is batch 128.
        flush = fo.callbacks.FlushAtEpochEnd()
        model.fit(rows["x"], rows["y"], 32, 3, verbose=0, callbacks=[flush], shuffle=False)
    return model


if __name__ == "__main__":
    print(f"Loss: {train(distribution()).history.history['loss'][-1]:.4f}")
