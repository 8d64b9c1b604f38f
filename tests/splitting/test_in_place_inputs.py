"""On torch, `x *= 2` changes the caller's tensor. However often we run it, that happens once."""

import keras
import numpy as np
import pytest
from helpers.failing import Cramped
from helpers.language import WORDS, rows, token_loss
from helpers.splitting import SETTINGS
from helpers.support import assert_same_training, regression
from keras import layers, ops

import fused_optimizers as fo

pytestmark = pytest.mark.backends("torch")
X, Y = regression(12)


class Doubling(layers.Layer):
    def call(self, x):
        x *= 2
        return x


class DoublingStep(keras.Sequential):
    def train_step(self, batch):
        x, y = batch[:2]
        x *= 2
        return super().train_step((x, y))


class Block(layers.Layer):
    def __init__(self):
        super().__init__()
        self.dense = layers.Dense(4, "tanh")

    def call(self, x):
        x *= 2
        return self.dense(x)


def in_a_layer(*middle):
    return keras.Sequential([keras.Input((5,)), Doubling(), *middle, layers.Dense(Y.shape[1])])


def in_the_step():
    return DoublingStep([keras.Input((5,)), layers.Dense(Y.shape[1])])


class Residual(keras.Model):
    """Reads each block's input after the block has changed it."""

    def __init__(self):
        super().__init__()
        self.first, self.last = layers.Dense(4), layers.Dense(Y.shape[1])
        self.blocks = [Block(), Block()]
        self(X[:1].copy())

    def call(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = block(x) + x
        return self.last(x)


def assert_exact(make, size, x=X, y=Y, loss="mse", **options):
    """Two steps, on new arrays each, give stock Keras's weights. Returns the plan."""
    ends = []
    for rows_at_once in (None, size):
        keras.utils.set_random_seed(0)
        model = make()
        model.compile(keras.optimizers.SGD(**SETTINGS), loss)
        start = model.get_weights()
        split = rows_at_once and fo.split_batches(model, size, **options)
        for _ in range(2):
            model.train_on_batch(ops.convert_to_tensor(x.copy()), y)
        ends.append(model.get_weights())
    assert_same_training(ends[1], ends[0], start)
    return str(split)


@pytest.mark.parametrize("whole", [None, True])
@pytest.mark.parametrize("size", [5, "auto"])
@pytest.mark.parametrize("make", [in_a_layer, in_the_step, Residual])
@pytest.mark.filterwarnings("ignore::fused_optimizers.AccumulationWarning")
def test_the_weights_are_those_of_the_large_batch(make, size, whole):
    plan = assert_exact(make, size, whole_batch_loss=whole)
    assert ("one pass" in plan) == (not whole and make is not in_the_step)


def test_batch_normalization_after_it_gets_the_batch_s_statistics():
    with pytest.warns(fo.AccumulationWarning, match="passes"):
        plan = assert_exact(lambda: in_a_layer(layers.Dense(3), layers.BatchNormalization()), 5)
    assert "(Doubling) changes its input in place" in plan


def test_such_a_block_keeps_its_activations():
    with pytest.warns(fo.AccumulationWarning, match="changes its input in place"):
        assert_exact(Residual, 5, recompute=True)


@pytest.mark.parametrize("options", [{"trim_padding": True}, {"positions": 5}], ids=str)
def test_rows_with_positions(options):
    def make():
        parts = [Doubling(), layers.Dense(4), Doubling(), layers.Dense(WORDS)]
        return keras.Sequential([keras.Input((None, 1)), *parts])

    tokens, targets, _ = rows(8)
    series = tokens[..., None].astype("float32") / 9
    assert_exact(make, 2, series, targets, token_loss(ignore_class=0), **options)


def test_a_batch_that_is_done_again_is_as_it_was():
    x = X.copy()
    x[-2, 0] = 99 / 2
    middles = iter([[], [Cramped()]])
    assert "1 x 12" not in assert_exact(lambda: in_a_layer(*next(middles)), "auto", x)


@pytest.mark.parametrize("is_split", [False, True])
@pytest.mark.parametrize("make", [in_a_layer, in_the_step])
def test_verify_finds_it_exact(make, is_split):
    model, x = make(), X.copy()
    model.compile(fo.SGDAccumulated(1 if is_split else 3), "mse")
    fo.split_batches(model, 4 if is_split else None)
    report = fo.verify(model, x, Y)
    assert report.exact and report.relative_error < 1e-5 and not report.notes
    np.testing.assert_array_equal(x, X)
