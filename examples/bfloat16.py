"""Fine-tune distilgpt2 with bfloat16 weights, with stock Adam and with ours, and in float32.

Prints the loss on the same sentences before each update, and after the last.

    pip install keras-hub 'keras<3.16' 'tokenizers<1' huggingface-hub safetensors
    python examples/bfloat16.py
"""

import keras
import keras_hub
import text
from distilgpt2 import LOSS, PRESET

import fused_optimizers as fo

ROWS, UPDATES, RATE = 4, 8, 2e-5


def losses(dtype: str, optimizer: keras.optimizers.Optimizer) -> list[float]:
    backbone = keras_hub.models.Backbone.from_preset(PRESET, dropout=0.0, dtype=dtype)
    model = keras_hub.models.CausalLM.from_preset(PRESET, backbone=backbone)
    model.preprocessor.sequence_length = 16
    model.compile(optimizer=optimizer, loss=LOSS)
    run = model.fit(text.sentences(ROWS), batch_size=ROWS, epochs=UPDATES + 1, verbose=0)
    return run.history["loss"]


if __name__ == "__main__":
    for dtype, optimizer in (
        ("float32", lambda: keras.optimizers.Adam(RATE)),
        ("bfloat16", lambda: keras.optimizers.Adam(RATE)),
        ("bfloat16", lambda: fo.AdamAccumulated(1, RATE)),
    ):
        made = optimizer()
        series = " ".join(f"{loss:.3f}" for loss in losses(dtype, made))
        print(f"{dtype}, {type(made).__name__}: {series}", flush=True)
