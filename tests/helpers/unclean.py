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


@ops.custom_gradient
def _clipped(x):
    def gradient(*given, upstream=None):
        return ops.clip(given[0] if upstream is None else upstream, -0.02, 0.02)

    return x * 1.0, gradient


class Clipping(SameShape):
    def call(self, x):
        return _clipped(x)


class AfterAWarmUp(SameShape):
    """Its rows meet from step 1,000 on, through a selection that no NaN crosses before."""

    def build(self, shape):
        start = keras.initializers.Constant(1000)
        self.steps = self.add_weight((), start, "int32", trainable=False)

    def call(self, x):
        return ops.where(self.steps >= 1000, x - ops.mean(x, 0), x)


class Branching(SameShape):
    """No made-up input takes its branch for the usual ones."""

    def call(self, x):
        is_usual = ops.abs(ops.mean(x * 0) + ops.cast(ops.shape(x)[0], "float32") - 11) < 0.5
        return ops.cond(is_usual, lambda: x - ops.mean(x, 0), lambda: x)


class NoisyByNumberOfRows(SameShape):
    def __init__(self, **options):
        super().__init__(**options)
        self.seeds = keras.random.SeedGenerator(3)

    def call(self, x):
        noise = keras.random.normal(ops.shape(x), seed=self.seeds)
        return (x + 1e-9 * noise) / ops.cast(ops.shape(x)[0], "float32")


class Outliers(SameShape):
    """Its rows meet only beside one that is far larger than made-up ones."""

    def call(self, x):
        return ops.where(ops.max(ops.abs(x * 50)) > 400, x / 2, x) + ops.where(
            ops.max(x) > 0.9, 0.1, 0
        )


class AlongTheRows(layers.Softmax):
    """A subclass of a layer that the table lists."""

    def call(self, x):
        return ops.softmax(x, 0)


UNCLEAN = {
    "clipping": Clipping,
    "warm-up": AfterAWarmUp,
    "branching": Branching,
    "noise and rows": NoisyByNumberOfRows,
    "outliers": Outliers,
    "subclass": AlongTheRows,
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
