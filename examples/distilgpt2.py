"""Fine-tune KerasHub's distilgpt2 on raw strings of uneven length, fully and with LoRA.

Prints how far accumulation ends from the large batch, over the distance that the weights moved.

    pip install keras-hub 'keras<3.16' 'tokenizers<1' huggingface-hub safetensors
    python examples/distilgpt2.py
"""

import keras
import keras_hub
import numpy as np
import text

import fused_optimizers as fo

PRESET = "hf://distilbert/distilgpt2"
BATCH, K = 16, 4
# Attention's key biases have a gradient of pure rounding noise, which Adam at its default epsilon
# would scale up to whole steps.
SETTINGS = {"learning_rate": 1e-4, "epsilon": 1e-5}


def task(lora: bool) -> keras.Model:
    keras.utils.set_random_seed(0)
    # Without dropout, since micro-batches draw other masks than the large batch does.
    backbone = keras_hub.models.Backbone.from_preset(PRESET, dropout=0.0)
    model = keras_hub.models.CausalLM.from_preset(PRESET, backbone=backbone)
    model.preprocessor.sequence_length = 24
    if lora:
        model.backbone.enable_lora(4)
    return model


def compile_for_tokens(model: keras.Model, optimizer: keras.Optimizer) -> None:
    """The preprocessor gives padding a sample weight of 0, so this is a mean over real tokens."""
    loss = keras.losses.SparseCategoricalCrossentropy(True, reduction="mean_with_sample_weight")
    model.compile(optimizer=optimizer, loss=loss)


def distances(model: keras.Model, lines: list[str]) -> dict[str, float]:
    start = [variable.numpy() for variable in model.trainable_variables]

    def movement(optimizer: keras.Optimizer, batch_size: int) -> np.ndarray:
        pairs = list(zip(model.trainable_variables, start, strict=True))
        for variable, value in pairs:
            variable.assign(value)
        compile_for_tokens(model, optimizer)
        if isinstance(optimizer, fo.Accumulating):
            fo.weigh_batches(model)
        model.fit(lines, batch_size=batch_size, shuffle=False, verbose=0)
        return np.concatenate([(variable.numpy() - value).ravel() for variable, value in pairs])

    large = movement(keras.optimizers.Adam(**SETTINGS), BATCH)
    optimizers = {
        "Keras's built-in": keras.optimizers.Adam(gradient_accumulation_steps=K, **SETTINGS),
        "AdamAccumulated": fo.AdamAccumulated(K, **SETTINGS),
    }
    return {
        name: float(np.linalg.norm(movement(optimizer, BATCH // K) - large) / np.linalg.norm(large))
        for name, optimizer in optimizers.items()
    }


if __name__ == "__main__":
    for label, lora in (("all weights", False), ("LoRA", True)):
        for name, distance in distances(task(lora), text.sentences(3 * BATCH)).items():
            print(f"{label}, {name}: {distance:.1e}", flush=True)
