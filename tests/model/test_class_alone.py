"""With nothing but one of our classes, `fit` gives the large batch's result or says why not."""

import copy
import pickle
import warnings

import keras
import numpy as np
import pytest
from helpers.support import (
    BACKEND,
    assert_same_training,
    fit,
    ignore_open_window,
    mlp,
    padded_text,
    regression,
    tagger,
)
from helpers.weighing import Penalty, two_heads
from keras import layers, losses, ops

import fused_optimizers as fo

X, Y = regression(30)
TOKENS, TAGS = padded_text(30)
only_on_torch = pytest.mark.backends("torch")


def assert_as_the_large_batch(small, large, x=X, y=Y, **options):
    """Windows of 4 + 4 + 4 rows, and of 4 + 2 where the data end. Any warning of ours fails."""
    start = large.get_weights()
    assert_same_training(fit(small, x, y, 4, **options), fit(large, x, y, 12, **options), start)
    for name, values in large.history.history.items():
        assert small.history.history[name] == pytest.approx(values, rel=1e-5), name


def pair(make, rate=0.02, **options):
    return make(fo.SGDAccumulated(3, rate, **options)), make(keras.optimizers.SGD(rate))


def regularized(loss, *middle):
    def make(optimizer):
        dense = layers.Dense(6, kernel_initializer="identity", kernel_regularizer="l2")
        return mlp(optimizer, loss, [dense, *(layer() for layer in middle)], metrics=["mae"])

    return make


def ctc_style(optimizer):
    class PerRow(layers.Layer):
        def call(self, x):
            self.add_loss(ops.mean(ops.square(x - 1), axis=1, keepdims=True))
            return x

    dense = layers.Dense(6, kernel_initializer="identity", kernel_regularizer="l2")
    model = mlp(middle=[dense, PerRow()])
    model.layers[-1].trainable = False
    model.compile(optimizer)
    return model


EXACT = {
    "rows": (regularized("mse", Penalty), X, Y),
    "padding": (tagger, TOKENS, TAGS),
    "a sum": (regularized(losses.MeanSquaredError("sum")), X, Y),
    "add_loss by row": (ctc_style, X, None),
    "two heads": (two_heads, TOKENS, [TAGS, TAGS[::-1]]),
    "a function by row": (regularized(lambda y, p: ops.sum(ops.abs(y - p), -1)), X, Y),
    "a function that averages": (regularized(lambda y, p: ops.mean(ops.abs(y - p))), X, Y),
    "frozen statistics": (
        regularized("mse", lambda: layers.BatchNormalization(trainable=False)),
        X,
        Y,
    ),
}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[only_on_torch] * (i > 3) + [pytest.mark.quick] * (i == 1))
        for i, name in enumerate(EXACT)
    ],
)
def test_the_weights_and_logs_are_the_large_batch_s_without_a_warning(name):
    make, x, y = EXACT[name]
    assert_as_the_large_batch(*pair(make), x, y)


@only_on_torch
@pytest.mark.parametrize("again", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_model_that_went_through_a_file(again):
    assert_as_the_large_batch(*map(again, pair(tagger)), TOKENS, TAGS)


@pytest.mark.parametrize("first", [keras.optimizers.SGD, lambda: fo.SGDAccumulated(1)], ids="ab")
def test_an_optimizer_that_is_assigned_after_compile_and_training(first):
    small, large = mlp(first()), mlp(keras.optimizers.SGD(0.1))
    start = large.get_weights()
    fit(small, X, Y, 4, 1)
    small.set_weights(start)
    small.optimizer = fo.SGDAccumulated(3, 0.1)
    assert_as_the_large_batch(small, large)


@only_on_torch
def test_train_on_batch_weighs_for_an_assigned_optimizer():
    small, large = mlp("sgd"), mlp(keras.optimizers.SGD(0.1))
    start, small.optimizer = large.get_weights(), fo.SGDAccumulated(2, 0.1)
    for rows in (slice(9), slice(9, 10)):
        small.train_on_batch(X[rows], Y[rows])
    assert_same_training(small.get_weights(), fit(large, X[:10], Y[:10], 10, 1), start)


def test_fit_called_through_the_class():
    small, large = pair(mlp)
    start = large.get_weights()
    keras.Model.fit(small, X, Y, 4, 2, 0, shuffle=False)
    assert_same_training(small.get_weights(), fit(large, X, Y, 12), start)


@only_on_torch
def test_a_stock_optimizer_gets_no_hooks():
    assert not {"fit", "train_step"} & vars(mlp("sgd")).keys()
    model = mlp(fo.SGDAccumulated(2))
    model.compile("sgd", "mse")
    assert not {"fit", "train_step"} & vars(model).keys()


@pytest.mark.backends("tensorflow", "torch")
def test_a_window_that_was_saved_open_and_unweighed_ends_on_its_own_scale(tmp_path):
    small, large = pair(mlp, 0.1)
    start, probe = large.get_weights(), mlp(keras.optimizers.SGD(1.0))
    probe.train_on_batch(X[:4], Y[:4])
    gradients = [a - b for a, b in zip(start, probe.get_weights(), strict=True)]
    small.optimizer.apply(gradients, small.trainable_variables)
    small.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_same_training(fit(loaded, X[4:], Y[4:], 4, 1), fit(large, X, Y, 12, 1), start)


@only_on_torch
def test_a_weight_of_one_is_not_taken_for_an_unweighed_window():
    small, large = pair(mlp, 0.1)
    start = large.get_weights()
    for rows in (slice(1), slice(1, 9), slice(9, 12)):
        small.train_on_batch(X[rows], Y[rows])
    assert_same_training(small.get_weights(), fit(large, X[:12], Y[:12], 12, 1), start)


# Where the data end


def stream(rows, passes=1):
    x, y = np.tile(X[:rows], (passes, 1)), np.tile(Y[:rows], (passes, 1))
    if BACKEND == "tensorflow":  # there Keras 3.10 reads a generator's first batches twice
        import tensorflow as tf

        return tf.data.Dataset.from_tensor_slices((x, y)).filter(lambda *_: True).batch(4)
    return ((x[i : i + 4], y[i : i + 4]) for i in range(0, len(x), 4))


@pytest.mark.filterwarnings("ignore:Your input ran out")
def test_data_of_unknown_length_end_before_validation():
    small, large = pair(mlp, 0.1)
    start, options = large.get_weights(), {"validation_data": (X, Y), "validation_batch_size": 30}
    actual = fit(small, stream(30), None, None, 1, **options)
    assert_same_training(actual, fit(large, X, Y, 12, 1, **options), start)
    np.testing.assert_allclose(*(m.history.history["val_loss"] for m in (small, large)), 1e-5)


@only_on_torch
def test_the_last_batch_s_callbacks_see_the_update():
    model, seen = mlp(fo.SGDAccumulated(3)), []
    note = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: seen.append(int(model.optimizer.iterations.numpy()))
    )
    fit(model, X[:16], Y[:16], 4, 1, callbacks=[note])
    assert seen == [0, 0, 1, 2]


@only_on_torch
@pytest.mark.parametrize("is_stream", [False, True])
def test_data_that_go_on_past_steps_per_epoch_are_not_flushed(is_stream):
    small, large = pair(mlp, 0.1)
    start = large.get_weights()
    data = (stream(24, 9), None, None) if is_stream else (X[:24], Y[:24], 4)
    with pytest.warns(fo.AccumulationWarning, match="steps_per_epoch=2.*3 times") as caught:
        actual = fit(small, *data, 3, steps_per_epoch=2, validation_data=(X, Y))
    assert sum(w.category is fo.AccumulationWarning for w in caught) == 1
    assert_same_training(actual, fit(large, X[:24], Y[:24], 12, 1), start)


@only_on_torch
def test_the_callback_flushes_a_stream_before_validation():
    small, large = pair(mlp, 0.1)
    start, options = large.get_weights(), {"validation_data": (X, Y), "validation_batch_size": 30}
    callbacks = [keras.callbacks.TerminateOnNaN(), fo.callbacks.FlushAtEpochEnd()]
    actual = fit(small, stream(8, 9), None, None, steps_per_epoch=2, callbacks=callbacks, **options)
    assert_same_training(actual, fit(large, X[:8], Y[:8], 8, **options), start)
    np.testing.assert_allclose(*(m.history.history["val_loss"] for m in (small, large)), 1e-5)


@only_on_torch
@ignore_open_window
def test_carry_over_is_saved_and_spans_epochs():
    small, large = map(copy.deepcopy, pair(mlp, 0.1, carry_over=True))
    start, tiled = large.get_weights(), (np.tile(a[:8], (3, 1)) for a in (X, Y))
    assert_same_training(fit(small, X[:8], Y[:8], 4, 3), fit(large, *tiled, 12, 1), start)


def warnings_of(model, x, y):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", fo.AccumulationWarning)
        fit(model, x, y, 4)
    return [str(w.message) for w in caught if issubclass(w.category, fo.AccumulationWarning)]


@only_on_torch
def test_an_epoch_shorter_than_a_window_is_named_once():
    [message] = warnings_of(mlp(fo.SGDAccumulated(9)), X, Y)
    assert "8 of 9" in message and "carry_over=True" in message


# What cannot add up


class OwnStep(keras.Sequential):
    def train_step(self, *arguments):
        return super().train_step(*arguments)


def own_step(optimizer):
    model = OwnStep(mlp().layers)
    model.compile(optimizer, "mse")
    return model


def contrastive(y, y_pred):
    return ops.logsumexp(y_pred @ ops.transpose(y), axis=1) - ops.sum(y_pred * y, axis=1)


def per_row_penalty():
    return Penalty(lambda x: ops.mean(x, axis=1))


def spectral():
    return layers.SpectralNormalization(layers.Dense(6))


INEXACT = {
    "BatchNormalization": (regularized("mse", layers.BatchNormalization), X, Y),
    "SpectralNormalization": (regularized("mse", spectral), X, Y),
    "'dice'": (regularized(losses.Dice()), X, Y),
    "different masks": (lambda o: two_heads(o, "rows"), TOKENS, [TAGS, TAGS[:, 0]]),
    "own `train_step`": (own_step, X, Y),
    "'contrastive'": (regularized(contrastive), X, Y),
    "sums over the batch's rows": (regularized("mse", per_row_penalty), X, Y),
}


@pytest.mark.parametrize(
    "cause", [pytest.param(c, marks=[only_on_torch] * (i > 3)) for i, c in enumerate(INEXACT)]
)
def test_what_cannot_add_up_trains_on_with_one_warning(cause):
    make, x, y = INEXACT[cause]
    [message] = warnings_of(model := make(fo.SGDAccumulated(3)), x, y)
    assert cause in message and "split_batches" in message
    assert int(model.optimizer.iterations.numpy()) == 6


@only_on_torch
def test_a_window_of_one_micro_batch_gets_no_warning():
    assert not warnings_of(
        regularized("mse", layers.BatchNormalization)(fo.SGDAccumulated(1)), X, Y
    )


@only_on_torch
def test_optimizers_that_a_model_keeps_itself_are_flushed_and_named():
    class Gan(keras.Sequential):
        def compile(self, kept):
            super().compile()
            self.kept = kept

        def train_step(self, data):
            self.zero_grad()
            (loss := ops.mean(ops.square(self(data[0]) - data[1]))).backward()
            self.kept.apply([v.value.grad for v in self.weights], self.weights)
            return {"loss": loss.detach()}

    small, large = Gan(mlp().layers), mlp(keras.optimizers.SGD(0.1))
    small.compile(fo.SGDAccumulated(3, 0.1))
    start = large.get_weights()
    [message] = warnings_of(small, X[:20], Y[:20])
    assert "split_batches" in message
    assert_same_training(small.get_weights(), fit(large, X[:20], Y[:20], 12), start)


# Under loss scaling


def test_an_overflow_skips_its_whole_window_and_shifts_no_later_one():
    keras.config.set_dtype_policy("mixed_float16")
    x, y = regression(66)
    y[[0, 32, 61]] = 1e9  # in a window's first micro-batch, in its last, and in the short window
    small, large = pair(mlp, 0.1)
    for model in (small, large):
        model.optimizer.initial_scale = 128.0
    start = large.get_weights()
    # The tolerance is a few roundings of a float16 gradient.
    assert_same_training(fit(small, x, y, 4, 1), fit(large, x, y, 12, 1), start, 5e-3)
    assert int(fo.unwrap(small.optimizer).iterations.numpy()) == 3


def test_a_wrapper_passes_accumulation_steps_on():
    wrapper = keras.optimizers.LossScaleOptimizer(fo.SGDAccumulated(2))
    wrapper.accumulation_steps = 5
    assert wrapper.inner_optimizer.accumulation_steps == wrapper.accumulation_steps == 5
    with pytest.raises(ValueError, match="accumulation_steps"):
        wrapper.accumulation_steps = 0


def test_the_warning_of_a_short_epoch_as_an_error_loses_no_weight():
    x, y = regression(12)
    small, large = mlp(fo.SGDAccumulated(4, 0.1)), mlp(keras.optimizers.SGD(0.1))
    start = large.get_weights()
    with pytest.raises(fo.AccumulationWarning, match="shorter than one window"):
        fit(small, x, y, 4, 1)
    assert_same_training(small.get_weights(), fit(large, x, y, 12, 1), start)
