"""Fine-tune distilgpt2 on rows of 1,024 tokens, with bfloat16 weights and LoRA.

Prints the loss after each epoch, and the process's peak of memory. With `plain`, each row is
computed at once, without `recompute` and `positions`.

    pip install keras-hub 'keras<3.16' 'tokenizers<1' huggingface-hub safetensors
    python examples/distilgpt2.py [plain]
"""

import resource
import sys
from pydoc_data.topics import topics

import keras
import keras_hub

import fused_optimizers as fo

PRESET = "hf://distilbert/distilgpt2"
# The preprocessor gives padding a sample weight of 0, so this is a mean over real tokens.
LOSS = keras.losses.SparseCategoricalCrossentropy(True, reduction="mean_with_sample_weight")

if __name__ == "__main__":
    keras.utils.set_random_seed(0)
    task = keras_hub.models.CausalLM.from_preset(PRESET, dtype="bfloat16")
    task.backbone.enable_lora(8)
    task.compile(optimizer=fo.AdamAccumulated(1, learning_rate=2e-3), loss=LOSS)
    options = {} if "plain" in sys.argv else {"recompute": True, "positions": 128}
    split = fo.split_batches(task, 1, **options)
    chapters = sorted(topics.values(), key=len)[-2:]  # of Python's language reference
    task.fit(chapters, batch_size=2, epochs=4, verbose=2)
    unit = 1 if sys.platform == "darwin" else 1024
    print(split, f"Peak: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6:.0f} MB")
