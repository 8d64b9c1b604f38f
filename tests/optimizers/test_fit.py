"""Whole `fit` runs against the stock optimizer on the large batch."""

import warnings

import keras
import numpy as np
import pytest
from helpers.support import (
    BACKEND,
    as_oracle,
    assert_identical,
    assert_same_training,
    fit,
    ignore_open_window,
    mlp,
    ours,
    padded_text,
    regression,
    require_of_keras,
    spread,
    stock,
    tagger,
)

import fused_optimizers as fo
from fused_optimizers.callbacks import AccumulationScheduler, FlushAtEpochEnd
from fused_optimizers.core.pending import Fault, mark

X, Y = regression()


def compare(rule="Adam", options=None, compile_options=None, callbacks=list, make=mlp, **fitting):
    options = {"learning_rate": 0.02, **(options or {})}
    small = make(ours(rule, 4, **options), **compile_options or {})
    large = as_oracle(make(stock(rule, **options)))
    start = large.get_weights()
    expected = fit(large, X, Y, 16, callbacks=callbacks(), **fitting)
    assert_same_training(fit(small, X, Y, 4, callbacks=callbacks(), **fitting), expected, start)
    return small, large


@pytest.mark.parametrize(
    "compile_options",
    [
        {"run_eagerly": True},
        {"jit_compile": False},
        {"jit_compile": True},
        {"steps_per_execution": 3},
    ],
    ids=str,
)
@pytest.mark.slow
def test_each_way_of_compiling(compile_options):
    require_of_keras(**compile_options)
    compare("AdamW", {"clipvalue": 0.1}, compile_options)


def test_train_on_batch():
    small, large = mlp(fo.SGDAccumulated(2, 0.1)), mlp(keras.optimizers.SGD(0.1))
    start = large.get_weights()
    large.train_on_batch(X[:8], Y[:8])
    small.train_on_batch(X[:4], Y[:4])
    small.train_on_batch(X[4:8], Y[4:8])
    assert_same_training(small.get_weights(), large.get_weights(), start)


@pytest.mark.backends("jax", "torch")
def test_callbacks_that_set_the_rate():
    def callbacks():
        return [
            keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
            keras.callbacks.ReduceLROnPlateau("loss", 0.5, patience=0, min_delta=9),
        ]

    small, _ = compare("SGD", callbacks=callbacks, epochs=3)
    np.testing.assert_allclose(small.optimizer.lr.numpy(), 0.02 * 0.9**3 / 4, rtol=1e-6)


def test_ema_is_swapped_in_for_validation():
    small, large = compare(
        options={"use_ema": True, "ema_momentum": 0.8},
        callbacks=lambda: [keras.callbacks.SwapEMAWeights()],
        validation_data=(X, Y),
    )
    logs = [model.history.history["val_loss"] for model in (small, large)]
    np.testing.assert_allclose(*logs, rtol=1e-5)


@ignore_open_window
@pytest.mark.parametrize("swap_on_epoch", [False, True])
def test_ema_does_not_wipe_the_model_before_the_first_update(swap_on_epoch):
    model = mlp(fo.AdamAccumulated(100, use_ema=True, carry_over=True))
    model.optimizer.build(model.trainable_variables)
    model.set_weights([weight + 1 for weight in model.get_weights()])
    start, loss = model.get_weights(), model.evaluate(X, Y, verbose=0)
    swap = keras.callbacks.SwapEMAWeights(swap_on_epoch)
    assert_identical(fit(model, X, Y, 16, callbacks=[swap], validation_data=(X, Y)), start)
    np.testing.assert_allclose(model.history.history["val_loss"], loss, rtol=1e-6)


@pytest.mark.backends("jax", "torch")
def test_weight_decay_exclusions_and_frozen_layers():
    def make(optimizer):
        optimizer.exclude_from_weight_decay(var_names=["bias"])
        model = mlp(middle=[keras.layers.Dense(6, trainable=False, kernel_initializer="identity")])
        model.compile(optimizer, "mse")
        return model

    compare("AdamW", {"weight_decay": 2.0}, make=make)


@pytest.mark.backends("jax", "torch")
def test_lora():
    def make(optimizer):
        model = mlp()
        model.layers[0].enable_lora(2)
        model.compile(optimizer, "mse")
        return model

    compare(make=make)


def test_float8_layers_train():
    model = mlp()
    model.layers[0].quantize("float8")
    model.compile(fo.AdamAccumulated(4, 0.02), "mse")
    fit(model, X, Y, 4, epochs=3)
    losses = model.history.history["loss"]
    assert losses[-1] < losses[0]
    history = model.layers[0].inputs_amax_history.numpy()
    assert np.count_nonzero(history) == 9  # one entry per update
    np.testing.assert_allclose(history.max(), np.abs(X).max())


@pytest.mark.keras_since(3, 15)
def test_multi_optimizer():
    def make(adam, sgd):
        routes = keras.optimizers.OptimizerMap(adam, {".*bias": sgd})
        return mlp(keras.optimizers.MultiOptimizer(routes))

    small = make(fo.AdamAccumulated(4, 0.02), fo.SGDAccumulated(4, 0.1))
    large = make(keras.optimizers.Adam(0.02), keras.optimizers.SGD(0.1))
    start, data = large.get_weights(), (X[:45], Y[:45])
    actual = fit(small, *data, 4)
    assert_same_training(actual, fit(large, *data, 16), start)


@pytest.mark.parametrize("jit_compile", [False, True] if BACKEND == "tensorflow" else ["auto"])
def test_embeddings(jit_compile):
    x, y = padded_text()
    small, large = (
        tagger(fo.SGDAccumulated(3, 0.5), False),
        tagger(keras.optimizers.SGD(0.5), False),
    )
    small.jit_compile = small.jit_compile if jit_compile == "auto" else jit_compile
    start = large.get_weights()
    assert_same_training(fit(small, x, y, 4), fit(large, x, y, 12), start)


@pytest.mark.keras_since(3, 14)
def test_schedule_free_is_not_reset_at_every_step_of_a_subclassed_model():
    class Unbuilt(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = keras.layers.Dense(2, kernel_initializer="ones")

        def call(self, x):
            return self.dense(x)

    small, large = Unbuilt(), Unbuilt()
    small.compile(fo.ScheduleFreeAdamWAccumulated(4, 0.1), "mse")
    large.compile(stock("ScheduleFreeAdamW", learning_rate=0.1), "mse", run_eagerly=True)
    large(X)
    start = large.get_weights()
    assert_same_training(fit(small, X, Y, 4), fit(large, X, Y, 16), start)


@pytest.mark.parametrize(
    ("policy", "tolerance"), [("mixed_float16", 5e-3), ("mixed_bfloat16", 3e-2)]
)
def test_mixed_precision(policy, tolerance):
    # The tolerance is a few roundings of a 16-bit gradient: 1e-3 and 8e-3 each.
    keras.config.set_dtype_policy(policy)
    x, y = X[:45].copy(), Y[:45].copy()
    small, large = mlp(fo.SGDAccumulated(4, 0.1)), mlp(keras.optimizers.SGD(0.1))
    for model in (small, large):
        model.optimizer.initial_scale = 128.0
    start, expected = large.get_weights(), fit(large, x, y, 16)
    assert_same_training(fit(small, x, y, 4), expected, start, tolerance)


@pytest.mark.parametrize("steps_per_execution", spread([1, 3], 3))
@pytest.mark.quick
def test_109_rows_equal_the_large_batch_in_any_order_of_callbacks(steps_per_execution, tmp_path):
    require_of_keras(steps_per_execution=steps_per_execution)
    x, y = regression(109)
    options = {"learning_rate": 0.02, "use_ema": True, "ema_momentum": 0.5}
    small = mlp(fo.AdamAccumulated(4, **options), steps_per_execution=steps_per_execution)
    large = mlp(keras.optimizers.Adam(**options))
    start = large.get_weights()

    def train(model, batch_size, path):
        callbacks = [keras.callbacks.SwapEMAWeights(), keras.callbacks.ModelCheckpoint(path)]
        fit(model, x, y, batch_size, 3, callbacks=callbacks, validation_data=(x, y))
        return model.get_weights() + keras.saving.load_model(path).get_weights()

    actual = train(small, 8, tmp_path / "small.keras")
    assert_same_training(actual, train(large, 32, tmp_path / "large.keras"), start * 2)
    for key in ("loss", "val_loss"):
        np.testing.assert_allclose(small.history.history[key], large.history.history[key], 1e-5)


def test_an_open_window_carries_over_and_is_announced_once():
    small, large = mlp(fo.SGDAccumulated(4, 0.1, carry_over=True)), mlp(keras.optimizers.SGD(0.1))
    start = large.get_weights()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", fo.AccumulationWarning)
        fit(small, X[:24], Y[:24], 4, 1)
    [warning] = [w for w in caught if issubclass(w.category, fo.AccumulationWarning)]
    assert warning.category is fo.OpenWindowWarning
    assert all(part in str(warning.message) for part in ("2 of 4", "flush()", "FlushAtEpochEnd"))
    assert_same_training(fit(small, X[24:], Y[24:], 4, 1), fit(large, X, Y, 16, 1), start)


@pytest.mark.backends("jax", "torch")
def test_a_fit_without_an_update_warns():
    with pytest.warns(fo.OpenWindowWarning, match="without one update"):
        fit(mlp(fo.AdamAccumulated(100, carry_over=True)), X, Y, 16)
    with pytest.warns(fo.AccumulationWarning, match="without one update"):
        fit(mlp(fo.AdamAccumulated(3, skip_nonfinite=True)), X * np.nan, Y, 16)


@pytest.mark.parametrize("schedule", [{0: 1, 2: 4}, lambda epoch: 1 if epoch < 2 else 4])
def test_the_scheduler_warms_the_batch_up(schedule):
    small, large = mlp(fo.SGDAccumulated(9, 0.1)), mlp(keras.optimizers.SGD(0.1))
    start = large.get_weights()
    fit(large, X, Y, 4)
    actual = fit(small, X, Y, 4, 4, callbacks=[AccumulationScheduler(schedule)])
    assert_same_training(actual, fit(large, X, Y, 16), start)


def test_a_fit_after_a_failed_update_says_so():
    model = mlp(fo.SGDAccumulated(2, carry_over=True))
    fail = keras.callbacks.LambdaCallback(
        on_train_end=lambda _: model.optimizer._window.pending.assign(mark(Fault.UNAPPLIED, 2))
    )
    with pytest.warns(fo.AccumulationWarning, match="no update after a failure"):
        fit(model, X, Y, 24, 1, callbacks=[fail])


def test_callbacks_take_the_optimizers_of_a_model_that_keeps_several():
    model, other = mlp(keras.optimizers.SGD()), fo.SGDAccumulated(4, 1.0)
    variable = keras.Variable([0.0])
    other.accumulate([np.ones(1, "float32")], [variable])
    with pytest.raises(ValueError, match=r"pass `optimizers=\[...\]`"):
        fit(model, X, Y, 16, callbacks=[FlushAtEpochEnd()])
    callbacks = [FlushAtEpochEnd([other]), AccumulationScheduler({0: 7}, optimizers=[other])]
    fit(mlp(keras.optimizers.SGD()), X, Y, 16, callbacks=callbacks)
    assert (variable.numpy(), other.accumulation_steps) == (-1, 7)


@pytest.mark.parametrize("schedule", [{0: 0}, {-1: 2}, {"0": 2}, 4])
def test_a_bad_schedule_is_refused(schedule):
    with pytest.raises(ValueError, match="Received"):
        AccumulationScheduler(schedule)
