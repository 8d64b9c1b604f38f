"""A window of several steps logs the loss of the large batch."""

import keras
import numpy as np
import pytest
from helpers.support import as_oracle, assert_same_training, fit, regression, spread
from keras import ops

import fused_optimizers as fo

X = regression(32)[0]
LABELS = np.random.default_rng(0).integers(0, 3, 32)
WAYS = ["weighed", "one pass", "cut"]


def assert_as_the_large_batch(way, y, loss, kind=keras.Sequential, **options):
    def make(optimizer):
        keras.utils.set_random_seed(0)
        model = kind([keras.Input((5,)), keras.layers.Dense(3)])
        model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(True, **loss))
        return model

    small, large = make(fo.SGDAccumulated(2, 0.1)), as_oracle(make(keras.optimizers.SGD(0.1)))
    start = large.get_weights()
    if way == "weighed":
        fo.weigh_batches(small)
    else:
        fo.split_batches(small, 3, whole_batch_loss=way == "cut")
    assert_same_training(fit(small, X, y, 8, **options), fit(large, X, y, 16, **options), start)
    assert small.history.history["loss"] == pytest.approx(large.history.history["loss"], rel=1e-5)


@pytest.mark.parametrize("way", WAYS)
def test_a_batch_without_targets(way):
    y = np.where((np.arange(32) < 8) | (np.arange(32) > 26), -1, LABELS)
    assert_as_the_large_batch(way, y, {"ignore_class": -1})


@pytest.mark.parametrize("way", spread(WAYS, "weighed"))
def test_class_weights_under_a_mean_by_weight(way):
    loss, weights = {"reduction": "mean_with_sample_weight"}, {0: 0.1, 1: 1.0, 2: 7.0}
    assert_as_the_large_batch(way, np.sort(LABELS), loss, class_weight=weights)


@pytest.mark.parametrize("way", spread(WAYS, jax=WAYS))
def test_a_step_that_edits_its_batch(way):
    class Ignoring(keras.Sequential):
        def train_step(self, *arguments):
            x, y = arguments[-1][:2]
            return super().train_step(*arguments[:-1], (x, ops.maximum(y, 0)))

    y = np.where(np.arange(32) % 16 < 5, -1, 1 + LABELS % 2)
    assert_as_the_large_batch(way, y, {"ignore_class": 0}, Ignoring)
