"""Small language models, and padded rows for them."""

import keras
import numpy as np
from keras import layers, ops

from helpers.rows import is_in_a_step
from helpers.splitting import assert_as_unsplit, compiled
from helpers.support import BACKEND, FAST_MODE

WORDS, LENGTH = 11, 16


def rows(count=12, length=LENGTH, seed=0):
    """Tokens, targets and sample weights. Most rows are short, and one is full."""
    generator = np.random.default_rng(seed)
    lengths = np.minimum(generator.geometric(0.25, count), length)
    lengths[count // 2] = length
    mask = np.arange(length) < lengths[:, None]
    tokens, targets = generator.integers(1, WORDS, (2, count, length)) * mask
    weights = generator.uniform(0.5, 1.5, mask.shape) * mask
    return tokens.astype("int32"), targets.astype("int32"), weights.astype("float32")


class Shapes(layers.Layer):
    """Records the shape of each call or trace of a step."""

    def __init__(self, **options):
        super().__init__(**options)
        self.supports_masking = True
        vars(self)["note"] = (seen := []).append
        vars(self)["seen"] = lambda: seen

    def call(self, x):
        if is_in_a_step():
            self.note(tuple(x.shape))
        return x * 1


class Attention(layers.Layer):
    """Has no weights, and so takes a fraction of `MultiHeadAttention`'s time to compile."""

    supports_masking = True

    def call(self, x, values, attention_mask=None, use_causal_mask=False):
        scores, places = ops.matmul(x, ops.swapaxes(values, 1, 2)), ops.arange(ops.shape(x)[1])
        for mask in (attention_mask, places[:, None] >= places if use_causal_mask else None):
            scores = scores if mask is None else ops.where(mask, scores, -1e9)
        return ops.matmul(ops.softmax(scores), values)


class Block(layers.Layer):
    def __init__(self, dropout=0.0, causal=True, heads=BACKEND == "torch", **options):
        super().__init__(**options)
        self.supports_masking, self.causal = True, causal
        self.attention = layers.MultiHeadAttention(2, 4) if heads else Attention()
        self.norm = layers.LayerNormalization() if heads else layers.Identity()
        self.dense = layers.Dense(8, "tanh")
        self.dropout, self.shapes = layers.Dropout(dropout, seed=3), Shapes()

    def call(self, x, mask=None):
        keys = None if mask is None else mask[:, None, :]
        x = x + self.attention(x, x, attention_mask=keys, use_causal_mask=self.causal)
        return x + self.dropout(self.shapes(self.dense(self.norm(x))))


def trunk(mask_zero=True, depth=2, **block):
    tokens = keras.Input((None,), dtype="int32")
    x = layers.Embedding(WORDS, 8, mask_zero=mask_zero, name="words")(tokens)
    for i in range(depth):
        x = Block(name=f"block_{i}", **block)(x)
    return tokens, x


def language_model(*after, **options):
    tokens, x = trunk(**options)
    x = Shapes(name="logits")(layers.Dense(WORDS, name="projection")(x))
    for layer in after:
        x = layer(x)
    return keras.Model(tokens, x)


def token_loss(**options):
    return keras.losses.SparseCategoricalCrossentropy(**{"from_logits": True} | options)


def mean_over_tokens(y, logits):
    """One number, as the keras.io examples write it."""
    mask = ops.cast(y != 0, "float32")
    losses = keras.losses.sparse_categorical_crossentropy(y, logits, from_logits=True)
    return ops.sum(losses * mask) / ops.sum(mask)


def count_of_tokens(x, y, y_pred, sample_weight):
    return ops.sum(ops.cast(y != 0, "float32"))


def assert_exact(
    make, data, size, split, loss=token_loss, mode=FAST_MODE, batch=None, metrics=dict, **fit
):
    """Training and validation give stock Keras's weights and logs. Returns the split model."""

    def made(optimizer):
        keras.utils.set_random_seed(1)
        return compiled(make(), optimizer, loss(), mode, **metrics())

    x, y, *weights = data
    fit |= {"sample_weight": weights[0]} if weights else {}
    split, batch = dict(split), batch or len(keras.tree.flatten(x)[0])
    count = split.pop("count", None)
    return assert_as_unsplit(made, x, y, batch, size, count=count, split=split, **fit)[0]


def accuracy():
    return {"weighted_metrics": ["accuracy"]}
