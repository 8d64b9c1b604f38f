"""`whole_batch_loss=True` against the same call unsplit, on a stock optimizer."""

import keras
import numpy as np
import pytest
from helpers.failing import checked_mse
from helpers.splitting import (
    SETTINGS,
    Probe,
    assert_as_unsplit,
    compiled,
    contrastive,
    modes,
)
from helpers.support import (
    BACKEND,
    FAST_MODE,
    KERAS,
    MODES,
    assert_identical,
    assert_same_training,
    fit,
    mlp,
    padded_text,
    regression,
    spread,
    tagger,
    values,
)
from keras import layers, ops

import fused_optimizers as fo

X, Y = regression(45)
TOKENS, TAGS = padded_text(23)
WHOLE = {"whole_batch_loss": True}


def split(model, size):
    fo.split_batches(model, size, **WHOLE)
    return model


@pytest.mark.parametrize("mode", [mode for mode in MODES if mode != FAST_MODE] or MODES)
@pytest.mark.default_flags
def test_in_batch_negatives(mode):
    def make(optimizer):
        return compiled(mlp(middle=[Probe()]), optimizer, contrastive, mode, metrics=["mae"])

    data = (X[:21], Y[:21])
    small, large = assert_as_unsplit(make, X, Y, 21, 4, split=WHOLE, validation_data=data)
    expected = large.predict(X, 21, verbose=0)
    Probe.rows.clear()
    split(small, 4)
    np.testing.assert_allclose(small.predict(X, 21, verbose=0), expected, atol=1e-5)
    small.train_on_batch(*data)
    small.test_on_batch(*data)
    assert max(Probe.rows) == 4


@pytest.mark.backends("tensorflow")
@pytest.mark.parametrize("mode", ["graph", "xla"])
def test_a_trace_that_knows_no_size(mode):
    import tensorflow as tf

    data = tf.data.Dataset.from_tensor_slices((X, Y)).batch(21)

    def make(optimizer):
        return compiled(mlp(), optimizer, contrastive, mode)

    assert_as_unsplit(make, data, None, None, 4, split=WHOLE)


@pytest.mark.backends("jax", "torch")
def test_outputs_with_different_masks_and_one_without_a_loss():
    def make(optimizer):
        keras.utils.set_random_seed(0)
        inputs = [keras.Input((6,), dtype="int32") for _ in range(2)]
        hidden = [layers.Embedding(9, 4, mask_zero=True)(x) for x in (*inputs, inputs[0])]
        model = keras.Model(
            inputs, [layers.Dense(4, name=f"out{i}")(x) for i, x in enumerate(hidden)]
        )
        losses = [keras.losses.SparseCategoricalCrossentropy(True) for _ in range(2)]
        # Keras 3.10 logs each output by the batch size that its trace knows, or else by 1.
        model.compile(
            optimizer, [*losses, None], run_eagerly=BACKEND == "tensorflow" and KERAS < (3, 16)
        )
        return model

    x, y = [TOKENS, TOKENS[::-1].copy()], [TAGS] * 3
    small, _ = assert_as_unsplit(make, x, y, 12, 5)
    assert small.split.whole_batch_loss
    model = make("sgd")
    fo.split_batches(model, 5, whole_batch_loss=False)
    with pytest.raises(ValueError, match=r"(?s)No single weight.*no other option"):
        fit(model, x, y, 12)


class Towers(keras.Model):
    """Has a temperature that only its loss uses, and returns a scalar beside its rows."""

    def __init__(self):
        super().__init__()
        keras.utils.set_random_seed(0)
        self.query, self.item = layers.Dense(3, "tanh"), layers.Dense(3)
        self.heat = self.add_weight(shape=(), initializer="ones")
        self.shift = self.add_weight(shape=(), initializer="ones")

    def call(self, x):
        return {"q": self.query(x[0]), "i": self.item(x[1]), "shift": self.shift * 2}

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return ops.mean(contrastive(y_pred["i"], y_pred["q"] * self.heat + y_pred["shift"]))


@pytest.mark.backends("jax", "torch")
def test_a_model_s_own_loss_with_a_weight_of_its_own():
    def make(optimizer):
        return compiled(Towers(), optimizer, None, FAST_MODE)

    small, _ = assert_as_unsplit(make, [X, Y], None, 20, 3, split=WHOLE)
    assert abs(float(small.heat.numpy()) - 1) > 1e-2


class Penalty(layers.Layer):
    def call(self, x):
        self.add_loss(ops.mean(ops.square(x)))
        self.add_loss(0.01 * ops.sum(ops.abs(x), 1))  # Keras sums this over the rows
        return x


@pytest.mark.parametrize("reduction", ["sum_over_batch_size", "sum"])
@pytest.mark.once
def test_added_losses_and_regularizers(reduction):
    def make(optimizer):
        l2 = keras.regularizers.L2(0.05)
        middle = [Penalty(), layers.Dense(3, activity_regularizer=l2, kernel_regularizer=l2)]
        keras.utils.set_random_seed(0)
        middle[1].kernel_initializer = keras.initializers.GlorotUniform(1)
        return mlp(optimizer, keras.losses.MeanSquaredError(reduction), middle)

    stock = {"optimizer": keras.optimizers.SGD(0.005), "stock": keras.optimizers.SGD(0.005)}
    small, _ = assert_as_unsplit(make, X, Y, 19, 4, split=WHOLE, **stock)
    assert fo.verify(small, X[:7], Y[:7]).exact


class Scaled(layers.Layer):
    """Its output is the kept inputs times the kernel."""

    def __init__(self, seed):
        super().__init__()
        self.dropout = layers.Dropout(0.5, seed=seed)
        self.kernel = self.add_weight(shape=(40,), initializer="ones")

    def call(self, x):
        return self.dropout(x) * self.kernel  # `training` comes from the call's context


class Noisy(keras.Model):
    def __init__(self, seed):
        super().__init__()
        self.scaled = Scaled(seed)
        self.calls = self.add_weight(shape=(), initializer="zeros", trainable=False)
        self.seen = self.add_weight(shape=(8, 40), initializer="zeros", trainable=False)

    def call(self, x, training=False):
        self.calls.assign_add(1)
        return self.scaled(x, training=training)

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        self.seen.assign(ops.stop_gradient(y_pred))
        return ops.sum(ops.multiply(y_pred, y))


@modes
@pytest.mark.filterwarnings("ignore:.*saves this model little memory")
@pytest.mark.parametrize("seed", spread([None, 3], None))
def test_both_passes_draw_the_same_masks_and_state_advances_once(mode, seed):
    model = Noisy(seed)
    x, y = np.ones((8, 40), "float32"), np.arange(1, 9, dtype="float32")[:, None]
    model(x)
    plan = fo.split_batches(compiled(model, keras.optimizers.SGD(1.0), None, mode), 3)
    masks = []
    for _ in range(2):
        model.scaled.kernel.assign(np.ones(40))
        model.calls.assign(0)
        model.train_on_batch(x, y)
        kernel, calls, seen = values([model.scaled.kernel, model.calls, model.seen])
        np.testing.assert_allclose(1 - kernel, (seen * y).sum(0))
        assert calls == 1
        masks += map(tuple, seen)
    assert len(set(masks)) == 16
    assert "In micro-batches: 'scaled" in str(plan)


def test_mixed_float16():
    keras.config.set_dtype_policy("mixed_float16")
    small, large = (compiled(mlp(), "sgd", contrastive, FAST_MODE) for _ in range(2))
    start = large.get_weights()
    assert_same_training(fit(split(small, 4), X, Y, 15), fit(large, X, Y, 15), start, 1e-2)


def test_the_gradients_of_16_bit_weights_add_up_in_float32():
    dense = layers.Dense(1, use_bias=False, kernel_initializer="zeros", dtype="bfloat16")
    model = keras.Sequential([keras.Input((1,)), dense])
    compiled(model, keras.optimizers.SGD(1.0), lambda y, p: -p * 512, FAST_MODE)
    with pytest.warns(fo.AccumulationWarning, match=r"in bfloat16.*SGDAccumulated\(1\)"):
        split(model, 1).train_on_batch(np.ones((512, 1)), np.ones((512, 1)))
    assert float(model.get_weights()[0][0, 0]) == 512  # a sum in bfloat16 stops at 256


def test_k_batches_are_weighed():
    large, small = tagger(keras.optimizers.SGD(0.3)), tagger(fo.SGDAccumulated(2, 0.3))
    start = large.get_weights()
    actual = fit(split(small, 4), TOKENS, TAGS, 12)
    assert_same_training(actual, fit(large, TOKENS, TAGS, 24), start)


@pytest.mark.backends("tensorflow", "torch")
@pytest.mark.parametrize("mode", ["eager", "graph"] if BACKEND == "tensorflow" else ["eager"])
def test_a_batch_that_fails_changes_no_weight(mode):
    model = split(compiled(mlp(), keras.optimizers.SGD(**SETTINGS), checked_mse, mode), 4)
    model.train_on_batch(X[:9], Y[:9])
    before, y = values(model.weights + model.optimizer.variables), Y[:9].copy()
    y[-1] = 99
    with pytest.raises(Exception, match="bad row"):
        model.train_on_batch(X[:9], y)
    assert_identical(values(model.weights + model.optimizer.variables), before)


@pytest.mark.once
def test_verify_names_the_remedy_and_then_finds_it_exact():
    model = mlp("sgd", contrastive)
    fo.split_batches(model, 4, whole_batch_loss=False)
    assert "no other option" in str(fo.verify(model, X[:9], Y[:9]))
    fo.split_batches(model, 4)
    assert fo.verify(model, X[:9], Y[:9]).exact
    assert fo.verify(model, X[:9], Y[:9], 3).exact

    class Balancing(layers.Layer):
        def call(self, x):
            self.add_loss(ops.sum(ops.square(ops.mean(x, 0))))
            return x

    for layer in (layers.BatchNormalization(), Balancing()):
        assert fo.verify(split(mlp("sgd", contrastive, [layer]), 4), X[:9], Y[:9]).exact


@pytest.mark.backends("tensorflow", "torch")
def test_a_layer_that_rewrites_a_trainable_weight_does_so_once():
    def make(optimizer):
        keras.utils.set_random_seed(0)
        middle = [layers.SpectralNormalization(layers.Dense(3))]
        return compiled(mlp(middle=middle), optimizer, "mse", FAST_MODE)

    small, _ = assert_as_unsplit(make, X, Y, 19, 4)
    assert small.split.whole_batch_loss


@pytest.mark.backends("torch")
def test_torch_s_batch_norm_sees_the_whole_batch_once():
    import torch

    def make(optimizer):
        norms.append(torch.nn.BatchNorm1d(6))
        wrapper = layers.TorchModuleWrapper(norms[-1], output_shape=(None, 6))
        model = mlp(optimizer, "mse", [Probe(), wrapper])
        norms[-1].reset_running_stats()
        return model

    norms = []
    assert_as_unsplit(make, X, Y, 15, 4, most_rows=4)
    assert int(norms[0].num_batches_tracked) == int(norms[1].num_batches_tracked) == 6
    assert torch.allclose(norms[0].running_var, norms[1].running_var)
