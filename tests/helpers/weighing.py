"""Models whose losses divide by different things, and their comparison with the large batch."""

import keras
from keras import layers, losses, ops

import fused_optimizers as fo
from helpers.support import (
    as_oracle,
    assert_same_training,
    fit,
)


def compare(make, x, y, count=None, reduction="mean", **fitting):
    small = make(fo.SGDAccumulated(3, 0.05, reduction=reduction))
    large = as_oracle(make(keras.optimizers.SGD(0.05)))
    fo.weigh_batches(small, count)
    large(x)
    start = large.get_weights()
    assert_same_training(fit(small, x, y, 4, **fitting), fit(large, x, y, 12, **fitting), start)
    return small


def two_heads(optimizer, second="tokens"):
    keras.utils.set_random_seed(1)
    tokens = keras.Input((6,), dtype="int32")
    hidden = layers.Embedding(9, 4, mask_zero=True)(tokens)
    other = hidden if second == "tokens" else layers.GlobalAveragePooling1D()(hidden)
    model = keras.Model(
        tokens, [layers.Dense(4, name="a")(hidden), layers.Dense(4, name="b")(other)]
    )
    model.compile(optimizer, [losses.SparseCategoricalCrossentropy(True)] * 2)
    return model


class Penalty(layers.Layer):
    def __init__(self, reduce=ops.mean):
        super().__init__()
        self.reduce, self.supports_masking = reduce, True

    def call(self, x):
        self.add_loss(self.reduce(ops.square(x)))
        return x


class Subclassed(keras.Model):
    def __init__(self, optimizer):
        super().__init__()
        self.dense = layers.Dense(2, kernel_initializer="ones", kernel_regularizer="l2")
        self.penalty = Penalty()
        self.compile(optimizer, "mse")

    def call(self, x):
        return self.penalty(self.dense(x))
