"""Models of given sizes, with random weights and random data."""

from contextlib import nullcontext
from dataclasses import dataclass, replace

import keras
import numpy as np
from keras import layers
from resnet import resnet

from .memory import is_on_cpu


@dataclass
class Workload:
    name: str
    blocks: int
    width: int
    vocabulary: int
    # A micro-batch, and how many of them make an update.
    rows: int
    tokens: int
    k: int
    # Whether the embedding is also the output's kernel, as in GPT-2.
    is_tied: bool = False

    def model(self, remat: bool = False) -> keras.Model:
        keras.utils.set_random_seed(0)
        tokens = keras.Input((None,), dtype="int32")
        table = _Table(self.vocabulary, self.width)
        hidden = table(tokens)
        for _ in range(self.blocks):
            hidden = _Block(self.width, remat)(hidden)
        if self.is_tied:
            return keras.Model(tokens, table(hidden, reverse=True))
        return keras.Model(tokens, layers.Dense(self.vocabulary)(hidden))

    def data(self, updates: int) -> tuple[np.ndarray, np.ndarray]:
        shape = (updates * self.k * self.rows, self.tokens + 1)
        tokens = np.random.default_rng(0).integers(0, self.vocabulary, shape, "int32")
        return tokens[:, :-1], tokens[:, 1:]


@dataclass
class Images:
    name: str
    rows: int
    k: int

    def model(self) -> keras.Model:
        keras.utils.set_random_seed(0)
        return resnet((32, 32, 3), (32, 32, 64, 128), lambda: layers.GroupNormalization(8))

    def data(self, updates: int) -> tuple[np.ndarray, np.ndarray]:
        random, rows = np.random.default_rng(0), updates * self.k * self.rows
        return random.random((rows, 32, 32, 3), "float32"), random.integers(0, 10, rows, "int32")


class _Block(layers.Layer):
    def __init__(self, width: int, remat: bool) -> None:
        with keras.RematScope("full") if remat else nullcontext():  # for this layer alone
            super().__init__()
        self.norms = [layers.LayerNormalization(), layers.LayerNormalization()]
        self.attention = layers.MultiHeadAttention(width // 64, 64)
        self.wide, self.narrow = layers.Dense(4 * width, "gelu"), layers.Dense(width)

    def build(self, shape: tuple[int, ...]) -> None:
        for layer in (*self.norms, self.wide):
            layer.build(shape)
        self.attention.build(shape, shape)
        self.narrow.build((*shape[:-1], self.wide.units))

    def compute_output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape

    def call(self, hidden: keras.KerasTensor) -> keras.KerasTensor:
        normed = self.norms[0](hidden)
        hidden = hidden + self.attention(normed, normed, use_causal_mask=True)
        return hidden + self.narrow(self.wide(self.norms[1](hidden)))


class _Table(layers.Layer):
    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.table = self.add_weight((vocabulary, width), "uniform")

    def call(self, x: keras.KerasTensor, reverse: bool = False) -> keras.KerasTensor:
        if reverse:
            return keras.ops.matmul(x, keras.ops.transpose(self.table))
        return keras.ops.take(self.table, x, axis=0)


LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
SMALL = Workload("15M weights, 8 x (2 x 32)", 4, 512, 2000, rows=2, tokens=32, k=8)
RESNET = Images("ResNet, 8 x 4 images", rows=4, k=8)
DISTILGPT2 = Workload("distilgpt2, 4 x (4 x 128)", 6, 768, 50257, 4, 128, k=4, is_tied=True)
if not is_on_cpu():  # micro-batches that keep an accelerator busy
    DISTILGPT2 = replace(DISTILGPT2, name="distilgpt2, 4 x (8 x 512)", rows=8, tokens=512)
