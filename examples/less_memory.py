"""Five ways to fit a language model into less memory, which can be combined.

python examples/less_memory.py split recompute positions bfloat16 lora
"""

import sys
from collections.abc import Collection
from typing import Any

import keras
import numpy as np
from keras import layers

import fused_optimizers as fo

ROWS = 4


class Block(keras.Layer):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention = layers.MultiHeadAttention(4, width // 4)
        self.wide, self.narrow = layers.Dense(4 * width, "gelu"), layers.Dense(width)

    def call(self, x: Any) -> Any:
        x = x + self.attention(x, x, use_causal_mask=True)
        return x + self.narrow(self.wide(x))


def train(
    savings: Collection[str], width: int = 256, length: int = 1024, words: int = 16_000
) -> keras.Model:
    """Make one update on a model whose activations outweigh its weights."""
    keras.utils.set_random_seed(0)
    keras.config.set_dtype_policy("bfloat16" if "bfloat16" in savings else "float32")
    embedding, blocks = layers.Embedding(words, width), [Block(width) for _ in range(6)]
    tokens = keras.Input((length,), dtype="int32")
    model = keras.Sequential([tokens, embedding, *blocks, layers.Dense(words)])
    if "lora" in savings:  # a frozen kernel has no gradient, no moments and no buffer
        for layer in (embedding, model.layers[-1]):
            layer.enable_lora(4)
    # Our class also trains 16-bit weights, which stock Adam does not move.
    optimizer = fo.AdamAccumulated(1) if savings else keras.optimizers.Adam()
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    # Without XLA, TensorFlow takes minutes over bfloat16 on a CPU that has no instructions for it.
    jit = "bfloat16" in savings and keras.backend.backend() == "tensorflow"
    model.compile(optimizer, loss, jit_compile=jit or "auto")
    if savings:
        fo.split_batches(
            model,
            1 if "split" in savings else ROWS,
            recompute="recompute" in savings,
            positions=128 if "positions" in savings else None,
        )
    text = np.random.default_rng(0).permutation(ROWS * (length + 1)).reshape(ROWS, -1) % words
    model.fit(text[:, :-1], text[:, 1:], batch_size=ROWS, verbose=0)
    return model


if __name__ == "__main__":
    print("Loss:", train(sys.argv[1:]).history.history["loss"][0])
