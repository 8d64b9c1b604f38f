"""Four ways to fit a model into less memory, which can be combined.

python examples/less_memory.py accumulate remat mixed lora
"""

import sys
from collections.abc import Collection
from contextlib import nullcontext
from typing import Any

import keras
import numpy as np

import fused_optimizers as fo


class Block(keras.Layer):
    """`RematScope` acts on single layers, and on TensorFlow only on calls without keywords."""

    def __init__(self, layers: list[keras.Layer]) -> None:
        super().__init__()
        self.layers = layers

    def build(self, shape: tuple[int, ...]) -> None:
        for layer in self.layers:
            layer.build(shape)

    def call(self, x: Any) -> Any:
        for layer in self.layers:
            x = layer(x)
        return x


def train(savings: Collection[str], width: int = 512, length: int = 128) -> keras.Model:
    """One update at batch 256 on a model whose activations outweigh its weights."""
    keras.utils.set_random_seed(0)
    keras.config.set_dtype_policy("mixed_bfloat16" if "mixed" in savings else "float32")
    # Under the scope, a block keeps only its input, and recomputes the rest when it is needed.
    blocks = []
    for _ in range(4):
        inner = [keras.layers.Dense(width, "gelu") for _ in range(3)]
        with keras.RematScope("full") if "remat" in savings else nullcontext():
            blocks.append(Block(inner))
    model = keras.Sequential(
        [
            keras.Input((length, 8)),
            keras.layers.Dense(width),
            *blocks,
            keras.layers.GlobalAveragePooling1D(),
            keras.layers.Dense(1, dtype="float32"),
        ]
    )
    if "lora" in savings:  # a frozen kernel has no gradient, no moments and no buffer
        for layer in (layer for block in blocks for layer in block.layers):
            layer.enable_lora(4)
    k = 8 if "accumulate" in savings else 1
    # Without XLA, TensorFlow takes minutes over bfloat16 on a CPU that has no instructions for it.
    jit = "mixed" in savings and keras.backend.backend() == "tensorflow"
    optimizer = fo.AdamAccumulated(k) if k > 1 else keras.optimizers.Adam()
    model.compile(optimizer, "mse", jit_compile=jit or "auto")
    x = np.random.default_rng(0).standard_normal((256, length, 8), "float32")
    model.fit(x, x[:, 0, :1] + 1, batch_size=256 // k, shuffle=False, verbose=0)
    return model


if __name__ == "__main__":
    print("Loss:", train(sys.argv[1:]).history.history["loss"][0])
