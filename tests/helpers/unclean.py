"""Layers that must see the whole batch, each for another cause. All keep their input's shape."""

import keras
from keras import layers, ops


class SameShape(layers.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.supports_masking = True

    def compute_output_shape(self, shape):
        return shape


class Centring(SameShape):
    def call(self, x):
        return x - ops.mean(x, 0, keepdims=True)


class BehindAZeroGate(SameShape):
    def build(self, shape):
        self.gate = self.add_weight((), "zeros")

    def call(self, x):
        votes = ops.mean(ops.cast(x > 0, "float32"), 0)  # which no NaN gets through
        return x + self.gate * votes


class ByNumberOfRows(SameShape):
    def call(self, x):
        return x / ops.sqrt(ops.cast(ops.shape(x)[0], "float32"))


class FirstRowOnly(SameShape):
    def call(self, x):
        return ops.concatenate([x[:1] + x[-1:], x[1:]]) - ops.concatenate([x[:1], 0 * x[1:]])


class Capacity(SameShape):
    """No expert is full with four rows."""

    def call(self, x):
        chosen = ops.cast(x > 0, "int32")
        return x * ops.cast(ops.cumsum(chosen, 0) * chosen < 5, "float32")


class Shuffling(SameShape):
    """It mixes rows for a third of its draws."""

    def __init__(self, **options):
        super().__init__(**options)
        self.seeds = keras.random.SeedGenerator(3)

    def call(self, x):
        draw = keras.random.uniform((), seed=self.seeds)
        return ops.where(draw < 0.33, (x + ops.roll(x, 1, 0)) / 2, x)


class Codebook(SameShape):
    def build(self, shape):
        self.code = self.add_weight(shape[-1:], "zeros", trainable=False)

    def call(self, x, training=False):
        if training:
            mean = ops.mean(ops.reshape(x, (-1, x.shape[-1])), 0)
            self.code.assign(0.5 * self.code + ops.stop_gradient(mean))
        return x - self.code


class Balance(SameShape):
    def call(self, x):
        self.add_loss(ops.sum(ops.square(ops.mean(ops.softmax(3 * x), 0))))
        return x


class SummedPenalty(SameShape):
    def call(self, x):
        self.add_loss(ops.sum(x * x) / 50)
        return x


class Squeezing(SameShape):
    def call(self, x):
        return x * ops.ndim(ops.squeeze(x)) / 2


UNCLEAN = {
    "centring": Centring,
    "zero gate": BehindAZeroGate,
    "number of rows": ByNumberOfRows,
    "first row": FirstRowOnly,
    "capacity": Capacity,
    "shuffling": Shuffling,
    "codebook": Codebook,
    "balance": Balance,
    "summed penalty": SummedPenalty,
    "squeezing": Squeezing,
}
