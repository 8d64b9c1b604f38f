"""Fine-tune KerasHub's distilgpt2 on raw strings of uneven length, fully and with LoRA.

For each way to accumulate, prints the peak of memory, and the distance from the large batch's
weights over the distance that those moved.

    pip install keras-hub 'keras<3.16' 'tokenizers<1' huggingface-hub safetensors
    python examples/distilgpt2.py
"""

import multiprocessing
import resource
import sys
from concurrent.futures import ProcessPoolExecutor

import keras
import keras_hub
import numpy as np
import text

import fused_optimizers as fo

PRESET = "hf://distilbert/distilgpt2"
BATCH, MICRO_BATCH, UPDATES = 64, 8, 2
# Attention's key biases have a gradient of pure rounding noise, which Adam at its default epsilon
# would scale up to whole steps.
SETTINGS = {"learning_rate": 1e-4, "epsilon": 1e-5}
# The preprocessor gives padding a sample weight of 0, so this is a mean over real tokens.
LOSS = keras.losses.SparseCategoricalCrossentropy(True, reduction="mean_with_sample_weight")


def task(lora: bool) -> keras.Model:
    keras.utils.set_random_seed(0)
    # Without dropout, since micro-batches draw other masks than the large batch does.
    backbone = keras_hub.models.Backbone.from_preset(PRESET, dropout=0.0)
    model = keras_hub.models.CausalLM.from_preset(PRESET, backbone=backbone)
    model.preprocessor.sequence_length = 24
    if lora:
        model.backbone.enable_lora(4)
    return model


def train(model: keras.Model, way: str) -> None:
    k = BATCH // MICRO_BATCH
    batch_size, optimizer = BATCH, keras.optimizers.Adam(**SETTINGS)
    if way == "AdamAccumulated":
        batch_size, optimizer = MICRO_BATCH, fo.AdamAccumulated(k, **SETTINGS)
    elif way == "Keras's built-in":
        batch_size = MICRO_BATCH
        optimizer = keras.optimizers.Adam(gradient_accumulation_steps=k, **SETTINGS)
    model.compile(optimizer=optimizer, loss=LOSS)
    if way == "split_batches":
        fo.split_batches(model, MICRO_BATCH)
    elif way == "AdamAccumulated":
        fo.weigh_batches(model)
    model.fit(text.sentences(UPDATES * BATCH), batch_size=batch_size, shuffle=False, verbose=0)


def weights_and_peak(lora: bool, way: str) -> tuple[np.ndarray, float]:
    model = task(lora)
    if way != "untrained":
        train(model, way)
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6
    return np.concatenate([v.numpy().ravel() for v in model.trainable_variables]), peak


def apart(lora: bool, way: str) -> tuple[np.ndarray, float]:
    """In a process of its own, since a peak cannot be reset. A spawned one would inherit ours."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(weights_and_peak, lora, way).result()


if __name__ == "__main__":
    for label, lora in (("all weights", False), ("LoRA", True)):
        large, peak = apart(lora, "large batch")
        print(f"{label}, the large batch: peak {peak:.0f} MB", flush=True)
        moved = np.linalg.norm(large - apart(lora, "untrained")[0])
        for way in ("split_batches", "AdamAccumulated", "Keras's built-in"):
            weights, peak = apart(lora, way)
            distance = np.linalg.norm(weights - large) / moved
            print(f"{label}, {way}: peak {peak:.0f} MB, distance {distance:.1e}", flush=True)
