"""What the two torch ranks train on, and the one process that they are compared with."""

import keras
import numpy as np

from helpers.support import arrays, mlp, padded_text, regression
from helpers.unclean import Centring

SETTINGS = {"learning_rate": 0.1, "momentum": 0.9, "weight_decay": 0.1}
a, b = zip(*map(arrays, range(1, 5)), strict=True)
# Each micro-batch's (gradients, weight) on the two ranks, for windows of two.
UNEVEN = [
    (([a[0], None], 1), ([None, b[0]], 3)),
    (([a[1], None], 2), ([None, b[1]], 1)),
    (([a[2], b[2]], 0), ([a[3], None], 2)),
    (([a[2] * np.nan, b[2]], 0), ([a[0], None], 5)),
    *[(([a[0], b[0]], 0), ([a[1], b[1]], 0))] * 2,
]
REDUCTIONS = ("mean", "sum")
TOKENS, TAGS = padded_text()
TOKENS[[0, 1, 4, 5, 8, 9, 14, 15]] = 0  # the first rank's first window is all padding
# Each rank's rows: three micro-batches and two; and nothing but padding on the first rank.
SHARES = {"rows": ([0, 1, 2, 3, 23], [5, 6, 7, 22]), "padding": ([0, 1, 4], [2, 20, 21])}
SHARDED = [
    ("SGD", SETTINGS),
    ("Adam", {"learning_rate": 0.1, "epsilon": 0.1}),
    ("RMSprop", {"learning_rate": 0.1, "epsilon": 0.1, "global_clipnorm": 1.0}),
]


def tagger(optimizer, reduction):
    keras.utils.set_random_seed(1)
    embedding = keras.layers.Embedding(9, 4, mask_zero=True)
    output = keras.layers.Dense(4, kernel_regularizer=keras.regularizers.L2(0.1))
    model = keras.Sequential([keras.Input((6,), dtype="int32"), embedding, output])
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(True, reduction=reduction))
    return model


def train_and_test(model, batch):
    logs = [model.train_on_batch(*batch) for _ in range(2)]
    model.reset_metrics()
    return [*logs, model.test_on_batch(*batch)]


def dense(optimizer):
    model = keras.Sequential([keras.Input((5,)), keras.layers.Dense(2, kernel_initializer="ones")])
    model.compile(optimizer, "mse")
    return model


MIDDLES = {
    "clean": list,
    "unclean": lambda: [Centring(), keras.layers.Dense(3), keras.layers.BatchNormalization()],
}


def regression_rows():
    return regression(12)


def mlp_with(name):
    keras.utils.set_random_seed(0)
    return mlp(keras.optimizers.SGD(0.1), middle=MIDDLES[name]())
