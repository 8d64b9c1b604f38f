"""What a declared pass gets wrong is named once, and `verify` agrees."""

import warnings

import keras
import numpy as np
import pytest
from gradients import second_optimizer, update, value_and_gradients
from helpers.splitting import assert_as_unsplit, compiled, contrastive
from helpers.steps import (
    GAN,
    SAM,
    VAE,
    Diffusion,
    Logging,
    MeanTeacher,
    Mixup,
    Script,
    X,
    Y,
    network,
)
from helpers.support import BACKEND, FAST_MODE, assert_identical, fit, mlp, spread, values
from helpers.unclean import UNCLEAN
from keras import layers, ops

import fused_optimizers as fo

both_ways = pytest.mark.parametrize("loss", ["mse", contrastive], ids=["one pass", "cut"])


def warnings_of(model, size=4, x=X, y=Y, **options):
    fo.split_batches(model, size, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(model, x, y, 11, validation_data=(x, y))
    return [str(w.message) for w in caught if w.category is fo.AccumulationWarning]


@pytest.mark.parametrize(
    ("name", "cause"),
    [("centring", "mixes rows"), ("codebook", "changes its state"), ("balance", "same count")],
)
@pytest.mark.once
def test_a_declared_pass_names_an_unclean_layer_once(name, cause):
    model = mlp("sgd", "mse", [layers.Dropout(0.2), UNCLEAN[name](name="culprit")])
    [message] = warnings_of(model, whole_batch_loss=False)
    assert "'culprit' (" in message and cause in message


class Sampling(layers.Layer):
    """Its noise cannot be switched off, and reaches its `add_loss`."""

    def __init__(self, reduce):
        super().__init__()
        self.seeds, self.reduce = keras.random.SeedGenerator(0), reduce
        self.scale = self.add_weight((), "ones")

    def call(self, x):
        noise = keras.random.normal(ops.shape(x), seed=self.seeds)
        self.add_loss(self.scale * self.reduce(ops.square(noise)))
        return x + 0.1 * noise


@both_ways
@pytest.mark.parametrize(
    ("reduce", "expected"), [pytest.param(ops.mean, 1, marks=pytest.mark.once), (ops.sum, 22 * 6)]
)
def test_noise_raises_no_alarm_and_hides_no_sum(reduce, expected, loss):
    model = mlp(keras.optimizers.SGD(1e-3), loss, [layers.Dropout(0.5), layer := Sampling(reduce)])
    fo.split_batches(model, 2)
    model.train_on_batch(X, Y)
    assert (1 - float(layer.scale.numpy())) / 1e-3 == pytest.approx(expected, rel=0.4)


@pytest.mark.backends("tensorflow", "torch")
def test_random_numbers_of_numpy_s_are_repeated_or_drawn_once():
    class Dropping(layers.Layer):
        def compute_output_shape(self, shape):
            return shape

        def call(self, x):
            return x * ops.convert_to_tensor(self.draw(x.shape), "float32")

    def trained(draw):
        kernel = layers.Dense(1, use_bias=False, kernel_initializer="ones")
        model = keras.Sequential([keras.Input((1,)), kernel, dropping := Dropping()])
        vars(dropping)["draw"] = draw
        compiled(model, keras.optimizers.SGD(1.0), lambda y, out: ops.sum(out), "eager")
        fo.split_batches(model, 3)
        return model.train_on_batch(np.ones((8, 1)), np.ones((8, 1))), model.get_weights()[0]

    for draw in (np.random.random, np.random.default_rng(0).random):
        loss, weight = trained(draw)
        assert 1 - weight.item() == pytest.approx(loss, rel=1e-5)


# Weights that change between a call and its gradient


@pytest.mark.backends("tensorflow", "torch")
@pytest.mark.parametrize("through_data", [False, True][: 1 + (BACKEND == "torch")])
def test_a_weight_that_changes_before_its_gradient(through_data):
    class Hasty(Script):
        def objective(self, x, y):
            loss, kernel = super().objective(x, y), self.net.layers[-1].kernel
            kernel.value.data.mul_(0.5) if through_data else kernel.assign(0.5 * kernel)
            return loss

    def make(optimizer):
        keras.utils.set_random_seed(0)
        return compiled(Hasty(), optimizer, None, FAST_MODE)

    if BACKEND == "tensorflow":
        assert_as_unsplit(make, X, Y, 11, 4)
    else:
        with pytest.raises(RuntimeError, match="changed in place"):
            warnings_of(make("sgd"))


@pytest.mark.backends("tensorflow", "torch")
def test_a_gan_with_spectral_normalization():
    class Spectral(GAN):
        def setup(self):
            self.critic = network(1, 2, [layers.SpectralNormalization(layers.Dense(4))])
            weights = self.critic.trainable_variables
            self.second = second_optimizer(self, keras.optimizers.SGD(0.05), weights)

        def learn(self, x, y):
            def score(points):
                return ops.mean(ops.softplus(self.critic(points, training=True)))

            fake = ops.stop_gradient(self.net(x))
            for optimizer, player, loss in (
                (self.second, self.critic, lambda: score(ops.concatenate([fake, -y]))),
                (self.optimizer, self.net, lambda: -score(self.net(x))),
            ):
                value, found = value_and_gradients(loss, player.trainable_variables)
                update(optimizer, found, player.trainable_variables)
            return value

    def make(optimizer):
        keras.utils.set_random_seed(0)
        return compiled(Spectral(), optimizer, None, FAST_MODE)

    assert_as_unsplit(make, X, Y, 11, 4)


# verify


class RandomMixup(Script):
    def objective(self, x, y):
        order = ops.argsort(keras.random.uniform(ops.shape(x)[:1], seed=self.seeds))
        return super().objective(*((a + ops.take(a, order, 0)) / 2 for a in (x, y)))


@pytest.mark.parametrize("script", spread([VAE, SAM, Mixup, GAN], GAN))
def test_verify_finds_a_cut_step_exact_and_changes_nothing(script):
    model = compiled(script(), "sgd", None, FAST_MODE)
    fo.split_batches(model, 4)
    before = values(model.variables + model.metrics_variables)
    report = fo.verify(model, X[:8], Y[:8])
    assert report.exact and report.relative_error < 1e-5
    assert_identical(values(model.variables + model.metrics_variables), before)
    assert int(model.optimizer.iterations.numpy()) == 0


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (SAM, "own `train_step`"),
        (Mixup, "own `train_step`"),
        (RandomMixup, "Noise hides"),
        (MeanTeacher, "at each micro-batch"),
        (GAN, "several updates"),
        (Diffusion, "Noise hides"),
    ],
)
@pytest.mark.once
def test_verify_runs_the_real_step_on_micro_batches(script, cause):
    keras.utils.set_random_seed(0)
    report = fo.verify(compiled(script(), fo.SGDAccumulated(2), None, FAST_MODE), X[:8], Y[:8])
    assert not report.exact
    assert cause in str(report) and "`split_batches(model, size)`" in str(report)


@pytest.mark.quick
def test_verify_compares_the_logs():
    model = compiled(Logging(), "sgd", "mse", FAST_MODE)
    fo.split_batches(model, 4, whole_batch_loss=False)
    [cause] = fo.verify(model, X[:8], Y[:8]).causes
    assert "'perplexity'" in cause
