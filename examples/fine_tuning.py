"""Train the head, unfreeze the rest and compile again, without dropping a window."""

import digits
import keras

import fused_optimizers as fo


def train(k: int) -> keras.Model:
    """With k=1 this is the large batch, on stock Adam."""
    rows, model = digits.data(), digits.model()
    for base_trains, rate in ((False, 1e-2), (True, 1e-3)):
        model.layers[0].trainable = base_trains
        # Each phase needs a new optimizer, and the old one's open window goes with it. So the
        # window is flushed before `compile`: here, at the end of every epoch.
        optimizer = fo.AdamAccumulated(k, rate) if k > 1 else keras.optimizers.Adam(rate)
        model.compile(optimizer, "sparse_categorical_crossentropy")
        callbacks = []
        if k > 1:
            fo.weigh_batches(model)
            callbacks.append(fo.callbacks.FlushAtEpochEnd())
        model.fit(rows["x"], rows["y"], 128 // k, 2, 0, callbacks, shuffle=False)
    return model


if __name__ == "__main__":
    difference = digits.largest_difference(train(4).get_weights(), train(1).get_weights())
    print(f"Largest weight difference: {difference:.1e}")
