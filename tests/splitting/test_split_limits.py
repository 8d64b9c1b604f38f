"""`split_batches` with a step of the model's own, with failures, and with what it refuses."""

import copy
import pickle
import warnings

import keras
import numpy as np
import pytest
from helpers.failing import checked_mse
from helpers.rows import assert_rows, watching_inputs
from helpers.splitting import SETTINGS, assert_as_unsplit, compiled, modes, traced_modes
from helpers.support import (
    BACKEND,
    FAST_MODE,
    assert_identical,
    assert_same_training,
    fit,
    mlp,
    padded_text,
    regression,
    spread,
)
from keras import layers, ops

import fused_optimizers as fo

X, Y = regression(45)


def rows(x, *_):
    return ops.shape(x)[0]


class Distiller(keras.Model):
    """Its steps never call `compute_loss`, and log as Keras's own examples do."""

    def __init__(self, updates=1, moves_teacher=False):
        super().__init__()
        self.student, self.teacher = mlp(), mlp(middle=[layers.Dense(3)])
        self.teacher.trainable = False
        self.tracker = keras.metrics.Mean(name="distance")
        self.updates, self.moves_teacher = updates, moves_teacher

    def call(self, x):
        return self.student(x)

    def distance(self, x):
        return ops.mean(ops.square(self.student(x) - self.teacher(x)))

    def after(self, loss):
        if self.moves_teacher:
            self.teacher.weights[0].assign(self.student.weights[0])
        self.tracker.update_state(loss)
        return {"running": self.tracker.result(), "latest": loss}

    def train_step(self, *arguments):
        x, variables = arguments[-1][0], self.trainable_variables
        if BACKEND == "jax":
            return self.stateless_step(arguments[0], x)
        if BACKEND == "torch":
            import torch

            loss = self.distance(x)
            gradients = torch.autograd.grad(loss, [v.value for v in variables])
        else:
            import tensorflow as tf

            with tf.GradientTape() as tape:
                loss = self.distance(x)
            gradients = tape.gradient(loss, variables)
        for _ in range(self.updates):
            self.optimizer.apply_gradients(zip(gradients, variables, strict=True))
        return self.after(ops.stop_gradient(loss))

    def stateless_step(self, state, x):
        import jax

        trainable, frozen, moments, metrics = state
        variables = self.trainable_variables + self.non_trainable_variables

        def distance(trainable):
            with keras.StatelessScope(zip(variables, [*trainable, *frozen], strict=True)):
                return self.distance(x)

        loss, gradients = jax.value_and_grad(distance)(trainable)
        for _ in range(self.updates):
            trainable, moments = self.optimizer.stateless_apply(moments, gradients, trainable)
        values = [*trainable, *frozen, *metrics]
        with keras.StatelessScope(zip(variables + self.metrics_variables, values, strict=True)):
            logs = self.after(loss)
            frozen = [v.value for v in self.non_trainable_variables]
            return logs, (trainable, frozen, moments, [v.value for v in self.metrics_variables])


def distiller(optimizer, mode=FAST_MODE, **options):
    model = compiled(Distiller(**options), optimizer, "mse", mode)
    model(X[:1])
    return model


@traced_modes
@pytest.mark.parametrize("ours", spread([False, True], True))
def test_a_step_of_the_model_s_own_updates_once_and_logs_the_whole_batch(mode, ours):
    optimizer = fo.SGDAccumulated(1, **SETTINGS) if ours else None
    assert_as_unsplit(lambda o: distiller(o, mode), X, Y, 19, 4, optimizer, count=rows)


@pytest.mark.once
def test_a_step_that_adds_to_the_stock_one():
    class Logging(keras.Sequential):
        def train_step(self, *arguments):
            result = super().train_step(*arguments)
            logs = result[0] if BACKEND == "jax" else result
            logs["target"] = ops.mean(arguments[-1][1])
            return result

    def make(optimizer):
        model = Logging([keras.Input((5,)), *mlp().layers])
        model.compile(optimizer, "mse", metrics=["mae"])
        return model

    one_pass = {"whole_batch_loss": False}
    assert_as_unsplit(make, X, Y, 19, 4, fo.SGDAccumulated(1, **SETTINGS), split=one_pass)


@pytest.mark.parametrize(
    ("options", "count", "message"),
    [
        ({"updates": 2}, rows, "more than one update"),
        ({"updates": 0}, rows, "did not call the optimizer"),
        ({"moves_teacher": True}, rows, "changes '.*kernel' after the optimizer's call"),
        ({}, None, r"`split_batches\(model, 4, count=...\)`"),
    ],
)
def test_steps_that_one_pass_cannot_serve_change_nothing(options, count, message):
    model = distiller(fo.SGDAccumulated(1), **options)
    before = model.get_weights()
    fo.split_batches(model, 4, count=count, whole_batch_loss=False)
    with pytest.raises(ValueError, match=message):
        model.train_on_batch(X, Y)
    assert_identical(model.get_weights(), before)


@pytest.mark.once
def test_one_pass_needs_one_optimizer():
    gan = distiller("rmsprop")
    gan.critic, gan.maker = (fo.AdamAccumulated(1, name=name) for name in ("critic", "maker"))
    fo.split_batches(gan, 4, count=rows)
    with pytest.raises(ValueError, match=r"several optimizers \(critic, maker\).*Leave out"):
        gan.train_on_batch(X, Y)


@pytest.mark.backends("tensorflow", "torch")
@pytest.mark.parametrize("mode", sorted({"eager", FAST_MODE}))
@pytest.mark.parametrize("k", spread([None, 1, 3], 1, 3))
def test_a_batch_that_fails_changes_nothing_and_can_be_tried_again(k, mode):
    optimizer = fo.SGDAccumulated(k, **SETTINGS) if k else keras.optimizers.SGD(**SETTINGS)
    small, large = (
        compiled(mlp(), optimizer, checked_mse, mode),
        mlp(keras.optimizers.SGD(**SETTINGS)),
    )
    start = large.get_weights()
    fo.split_batches(small, 4)

    def state():  # the buffers of an empty window mean nothing
        is_open = k and int(optimizer.pending_steps)
        own = [v for v in optimizer.variables if is_open or not v.name.endswith("_buffer")]
        return [v.numpy().copy() for v in (*small.weights, *own)]

    for place in (0, 5, 9):
        small.train_on_batch(X[:10], Y[:10])
        before, y = state(), Y[:10].copy()
        y[place] = 99
        with pytest.raises(Exception, match="bad row"):
            small.train_on_batch(X[:10], y)
        assert_identical(state(), before)
    for _ in range(3 // (k or 1)):
        large.train_on_batch(X[:10], Y[:10])
    assert_same_training(small.get_weights(), large.get_weights(), start)


@pytest.mark.backends("tensorflow", "torch")
def test_an_eager_failure_puts_moving_statistics_back():
    model = compiled(mlp(middle=[layers.BatchNormalization()]), "sgd", checked_mse, "eager")
    before, y = model.get_weights(), Y.copy()
    y[-1] = 99
    fo.split_batches(model, 4)
    with pytest.raises(Exception, match="bad row"):
        model.train_on_batch(X, y)
    assert_identical(model.get_weights(), before)


@pytest.mark.parametrize("state", ["training", "frozen", "held in inference"])
@pytest.mark.once
def test_a_declared_pass_names_batch_norm_once_if_it_trains(state):
    norm, x = layers.BatchNormalization(name="norm", trainable=state != "frozen"), keras.Input((5,))
    hidden = Held(norm)(x) if state == "held in inference" else norm(x)
    model = keras.Model(x, layers.Dense(2)(hidden))
    model.compile("sgd", "mse")
    fo.split_batches(model, 4, whole_batch_loss=False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(model, X, Y, 21, validation_data=(X, Y))
    messages = [str(w.message) for w in caught if w.category is fo.AccumulationWarning]
    assert len(messages) == (state == "training")
    assert all("'norm'" in text and "batch_norm_passes=1" in text for text in messages)


class Held(layers.Layer):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def call(self, x):
        return self.layer(x, training=False)


@pytest.mark.once
def test_match_batch_norm_keeps_the_large_batch_s_pace():
    small, large = (
        mlp(keras.optimizers.SGD(0.0), middle=[layers.BatchNormalization(momentum=0.5)])
        for _ in range(2)
    )
    fo.split_batches(small, 4, batch_norm_passes=1)
    fo.match_batch_norm(small, 3)
    for model in (small, large):
        model.train_on_batch(np.tile(X[:4], (3, 1)), Y[:12])
    assert np.abs(large.get_weights()[4]).max() > 0.01
    np.testing.assert_allclose(small.get_weights()[4], large.get_weights()[4], atol=1e-6)


@pytest.mark.once
@pytest.mark.parametrize("size", [0, -1, 2.0, True, "8", [8]])
def test_a_size_that_is_no_positive_integer(size):
    with pytest.raises(ValueError, match="`micro_batch_size` must be an integer >= 1"):
        fo.split_batches(mlp("sgd"), size)


@modes
def test_first_dimensions_that_disagree(mode):
    model = compiled(mlp(), "sgd", "mse", mode)
    fo.split_batches(model, 4, whole_batch_loss=False)
    with pytest.raises(ValueError, match=r"first dimension.*\(9, 5\), \(8, 2\)"):
        model.train_on_batch(X[:9], Y[:8])
    if BACKEND == "tensorflow" and mode != "eager":
        for length in (9, 8, 7):  # the next trace knows no size
            model.train_on_batch(X[:length], Y[:length])
        before = model.get_weights()
        with pytest.raises(Exception, match=r"first.dimension"):
            model.train_on_batch(X[:12], Y[:13])
        assert_identical(model.get_weights(), before)


@pytest.mark.once
def test_the_errors_of_weighing_name_this_call():
    tokens, tags = padded_text(8)
    x = keras.Input((6,), dtype="int32")
    hidden = layers.Embedding(9, 4, mask_zero=True)(x)
    model = keras.Model(x, [hidden, layers.GlobalAveragePooling1D()(hidden)])
    model.compile("sgd", ["sparse_categorical_crossentropy"] * 2)
    fo.split_batches(model, 4, whole_batch_loss=False)
    with pytest.raises(ValueError, match=r"No single weight.*split_batches\(model, 4, count="):
        model.train_on_batch(tokens, [tags, tags[:, 0]])
    for optimizer, loss, message in [
        (fo.SGDAccumulated(2, reduction="sum"), "mse", 'reduction="mean"'),
        (fo.AdamAccumulated(2, buffer=False), "mse", "with `buffer=False`"),
    ]:
        model = mlp(optimizer, loss)
        fo.split_batches(model, 4)
        with pytest.raises(ValueError, match=message):
            model.train_on_batch(X, Y)


def additions(model):
    """Name the model's attributes that stand in for a method, or hold anything of ours."""
    return {
        name
        for name, value in vars(model).items()
        if callable(getattr(type(model), name, None)) or "fused_opt" in type(value).__module__
    }


def test_undoing_leaves_nothing_behind():
    model = mlp("sgd")
    before, split = additions(model), fo.split_batches(model, 4)
    fit(model, X[:8], Y[:8], 8, 1)
    assert additions(model) > before
    fo.split_batches(model, None)
    assert (split.micro_batch_size, split.whole_batch_loss) == (None, None)
    assert additions(model) == before


@pytest.mark.once
def test_a_new_compile_takes_off_the_hooks_of_the_last():
    scaled = keras.optimizers.LossScaleOptimizer(fo.SGDAccumulated(2))
    before, model = additions(mlp("sgd")), mlp(scaled)
    assert {"train_step", "set_state_tree", "save_own_variables"} < additions(model)
    assert "load_own_variables" in vars(scaled)
    model.compile("sgd", "mse")
    assert additions(model) == before and "load_own_variables" not in vars(scaled)


@pytest.mark.once
@pytest.mark.parametrize("name", ["make_train_function", "train_step", "save_own_variables"])
def test_a_user_s_wrapper_around_a_hook_hides_nothing_and_outlives_it(name, tmp_path):
    def wrapper(*arguments):
        calls.append(name)
        return hook(*arguments)

    calls, model, large = [], mlp(fo.SGDAccumulated(1, 0.1)), mlp(keras.optimizers.SGD(0.1))
    start, split = large.get_weights(), fo.split_batches(model, 4)
    hook, vars(model)[name] = getattr(model, name), wrapper
    fo.split_batches(model, None), model.compile(keras.optimizers.SGD(0.1), "mse")
    with watching_inputs() as shapes:
        assert_same_training(fit(model, X, Y, 15, 1), fit(large, X, Y, 15, 1), start)
    model.save_weights(tmp_path / "model.weights.h5")
    assert calls and vars(model)[name] is wrapper and split.micro_batch_size is None
    assert not any(x[0] == 4 for each in shapes.values() for x in each)


@pytest.mark.once
@pytest.mark.parametrize("again", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_a_split_model_has_hooks_of_its_own(again):
    model, large = mlp(fo.SGDAccumulated(1, 0.1)), mlp(keras.optimizers.SGD(0.1))
    start, split = large.get_weights(), fo.split_batches(model, 4)
    fo.split_batches(twin := again(model), 5)
    with watching_inputs() as shapes:
        trained = fit(twin, X, Y, 15, 1)
    assert_same_training(trained, fit(large, X, Y, 15, 1), start)
    assert_rows(shapes, 5)
    assert_identical(model.get_weights(), start)
    assert split.micro_batch_size == 4


@pytest.mark.parametrize("source", ["split", "weigh", "evaluate", "optimizer"])
def test_the_model_is_whole_after_an_error_of_ours(source):
    broken = {"gradient_transform": lambda *_: None} if source == "optimizer" else {}
    optimizer = fo.SGDAccumulated(1, reduction="sum" if source == "weigh" else "mean", **broken)
    model = mlp(optimizer)
    start = model.get_weights()
    if source == "weigh":
        fo.weigh_batches(model)
    elif not broken:
        fo.split_batches(model, 4, count=lambda *_: -1)
    with pytest.raises(ValueError, match=r"`weight`|`gradient_transform`|reduction="):
        (model.evaluate if source == "evaluate" else model.fit)(X, Y, 15, verbose=0)
    assert_identical(model.get_weights(), start)
    assert int(optimizer.iterations.numpy()) == 0
