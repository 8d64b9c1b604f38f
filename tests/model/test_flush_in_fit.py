"""A flush inside `fit` is compiled as the steps are, so it needs no more memory than they do."""

import gc

import keras
import numpy as np
import pytest
from helpers.support import assert_same_training, fit, mlp, regression

import fused_optimizers as fo


class FlushAfter(keras.callbacks.Callback):
    def __init__(self, batch):
        super().__init__()
        self.batch = batch

    def on_train_batch_end(self, batch, logs=None):
        if batch == self.batch:
            self.model.optimizer.flush()


@pytest.mark.backends("jax")
@pytest.mark.quick
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"steps_per_epoch": 5, "callbacks": [fo.callbacks.FlushAtEpochEnd()]},
        {"steps_per_epoch": 5, "callbacks": [FlushAfter(4)]},
    ],
    ids=["the data's end", "our callback", "the user's"],
)
def test_on_jax_the_state_never_exists_twice(options, monkeypatch):
    import jax

    def live():
        arrays = (x for x in jax.live_arrays() if not x.is_deleted())
        return sum({x.unsafe_buffer_pointer(): x.nbytes for x in arrays}.values())

    gc.collect()
    held, before, assign = [], live(), keras.Variable.assign
    model = keras.Sequential([keras.Input((256,)), *(keras.layers.Dense(256) for _ in range(4))])
    model.compile(fo.AdamAccumulated(4), "mse")
    monkeypatch.setattr(keras.Variable, "assign", lambda v, x: (assign(v, x), held.append(live())))
    model.fit(rows := np.ones((6, 256), "float32"), rows, 1, verbose=0, **options)
    assert int(model.optimizer.iterations.numpy()) == 2
    assert 4 <= (max(held) - before) / (4 * model.count_params()) < 4.5


@pytest.mark.backends("tensorflow", "jax")
def test_a_flush_is_traced_once_and_gives_the_large_batch():
    calls = []

    def transform(gradients, variables):
        calls.append(None)
        return gradients

    x, y = regression(20)
    small = mlp(fo.SGDAccumulated(3, 0.1, 0.9, gradient_transform=transform))
    large = mlp(keras.optimizers.SGD(0.1, 0.9))
    start = large.get_weights()
    fit(small, x, y, 4, 1)
    traces = len(calls)
    assert_same_training(fit(small, x, y, 4, 3), fit(large, x, y, 12, 4), start)
    assert len(calls) == traces


@pytest.mark.backends("jax")
def test_a_flush_that_fails_leaves_the_model_its_state():
    def transform(gradients, variables):
        if fails:
            raise KeyboardInterrupt
        return gradients

    x, y = regression(24)
    model, fails = mlp(fo.SGDAccumulated(3, 0.1, gradient_transform=transform)), False
    fit(model, x, y, 4, 1)
    large, fails = mlp(keras.optimizers.SGD(0.1)), True
    start = large.get_weights()
    with pytest.raises(KeyboardInterrupt):
        fit(model, x[:20], y[:20], 4, 1)
    fit(large, x, y, 12, 1)
    assert_same_training(model.get_weights(), fit(large, x[:12], y[:12], 12, 1), start)
