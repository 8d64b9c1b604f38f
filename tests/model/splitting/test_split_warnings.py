"""What cannot be exact is named once, what cannot be cut still runs, and `verify` agrees."""

import warnings

import keras
import numpy as np
import pytest
from gradients import second_optimizer, update, value_and_gradients
from keras import layers, ops
from splitting import Probe, assert_as_unsplit, compiled, contrastive, modes
from support import BACKEND, FAST_MODE, assert_identical, fit, mlp, values
from test_scripts import (
    GAN,
    SAM,
    VAE,
    Adding,
    Diffusion,
    Logging,
    MeanTeacher,
    Mixup,
    Script,
    X,
    Y,
    network,
)
from test_whole_loss import Odd

import fused_optimizers as fo

both_ways = pytest.mark.parametrize("loss", ["mse", contrastive], ids=["one pass", "cut"])


def warnings_of(model, size=4, x=X, y=Y, **options):
    fo.split_batches(model, size, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(model, x, y, 11, validation_data=(x, y))
    return [str(w.message) for w in caught if w.category is fo.AccumulationWarning]


class Shuffling(layers.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.seeds = keras.random.SeedGenerator(0)

    def call(self, x, training=False):
        order = ops.argsort(keras.random.uniform(ops.shape(x)[:1], seed=self.seeds))
        return (x + ops.take(x, order, 0)) / 2 if training else x


class Codebook(layers.Layer):
    def build(self, shape):
        self.code = self.add_weight(shape[1:], "zeros", trainable=False)

    def call(self, x, training=False):
        shifted = x - self.code
        if training:
            self.code.assign(0.9 * self.code + 0.1 * ops.stop_gradient(ops.mean(x, 0)))
        return shifted


def balancing(x):
    shares = ops.mean(ops.softmax(3 * x), 0)
    return ops.sum(shares * shares)


def mixing_images(kind):
    parts = [layers.Reshape((4, 4, 1)), kind(name="culprit", seed=1), layers.Flatten()]
    return [layers.Dense(16), *parts]


FAULTS = {
    "centring": (lambda: [layers.Lambda(lambda x: x - ops.mean(x, 0), name="culprit")], "couple"),
    "by place": (
        lambda: [layers.Lambda(lambda x: x / ops.sum(x[:, :1] ** 0), name="culprit")],
        "couple",
    ),
    "shuffling": (lambda: [Shuffling(name="culprit")], "couple rows"),
    "MixUp": (lambda: mixing_images(layers.MixUp), "couple rows"),
    "CutMix": (lambda: mixing_images(layers.CutMix), "couple rows"),
    "balancing": (lambda: [Adding(balancing, name="culprit")], "neither a mean nor a sum"),
    "a norm": (lambda: [Adding(ops.norm, name="culprit")], "neither a mean nor a sum"),
    "codebook": (lambda: [Codebook(name="culprit")], "change their own weights"),
}


@pytest.mark.parametrize(
    ("fault", "loss", "size"),
    [
        *((fault, "mse", 4) for fault in FAULTS),
        *((fault, contrastive, 1) for fault in ("centring", "shuffling", "balancing", "codebook")),
    ],
)
def test_what_cannot_be_exact_is_named_once(fault, loss, size):
    middle, text = FAULTS[fault]
    [message] = warnings_of(mlp("sgd", loss, [layers.Dropout(0.2), *middle()]), size)
    assert "culprit (" in message and text in message


@pytest.mark.quick
def test_a_fault_in_a_sub_model_of_a_step_is_named():
    class Faulty(VAE):
        def setup(self):
            self.decoder = network(5, 1, FAULTS["centring"][0]())

    [message] = warnings_of(compiled(Faulty(), "sgd", None, FAST_MODE))
    assert "couple rows: culprit" in message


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
@pytest.mark.parametrize(("reduce", "expected"), [(ops.mean, 1), (ops.sum, 22 * 6)])
def test_noise_raises_no_alarm_and_hides_no_sum(reduce, expected, loss):
    model = mlp(keras.optimizers.SGD(1e-3), loss, [layers.Dropout(0.5), layer := Sampling(reduce)])
    fo.split_batches(model, 2)
    model.train_on_batch(X, Y)
    assert (1 - float(layer.scale.numpy())) / 1e-3 == pytest.approx(expected, rel=0.4)


def test_layers_outside_any_model_are_named():
    class Bare(Script):
        def setup(self):
            self.wide = layers.Dense(40, name="bare")
            self.wide.build((None, 5))

        def objective(self, x, y):
            return super().objective(self.wide(x)[:, :5], y)

    def make(optimizer):
        keras.utils.set_random_seed(0)
        return compiled(Bare(), optimizer, None, FAST_MODE)

    with pytest.warns(fo.AccumulationWarning, match=r"see the whole batch: bare") as caught:
        assert_as_unsplit(make, X, Y, 11, 4)
    assert sum(w.category is fo.AccumulationWarning for w in caught) == 1


# The way back to one pass


def mean_square(y, y_pred):
    return ops.mean(ops.square(y - y_pred))


@pytest.fixture
def little_room(monkeypatch):
    """The outputs of 6 rows fit, and those of 11 do not."""
    monkeypatch.setattr("fused_optimizers.model.splitting.cut_calls.LARGE_OUTPUTS", 60)


@modes
def test_large_outputs_take_one_pass_with_a_warning(mode, little_room):
    def make(optimizer):
        return compiled(mlp(middle=[Probe()]), optimizer, mean_square, mode)

    with pytest.warns(fo.AccumulationWarning, match="whole_batch_loss=False.*count=") as caught:
        small, _ = assert_as_unsplit(make, X, Y, 11, 4, most_rows=4)
    assert sum(w.category is fo.AccumulationWarning for w in caught) == 1
    assert small.split.whole_batch_loss is False
    for asked in (False, True):
        assert_as_unsplit(make, X, Y, 11, 4, split={"whole_batch_loss": asked})


def test_outputs_that_grow_large_later(little_room):
    model = mlp("sgd", mean_square)
    split = fo.split_batches(model, 4)
    assert split.whole_batch_loss is None
    model.train_on_batch(X[:6], Y[:6])
    assert split.whole_batch_loss
    if BACKEND != "tensorflow":  # whose second trace knows no size
        with pytest.warns(fo.AccumulationWarning, match="one pass"):
            model.train_on_batch(X, Y)
        assert split.whole_batch_loss is False


def test_large_outputs_are_cut_all_the_same_where_one_pass_cannot_serve(little_room):
    def make(optimizer):
        keras.utils.set_random_seed(0)
        return compiled(GAN(), optimizer, None, FAST_MODE)

    small, _ = assert_as_unsplit(make, X, Y, 11, 4)
    assert small.split.whole_batch_loss


@pytest.mark.parametrize(
    "oddity",
    [
        "compares",
        pytest.param("keeps", marks=pytest.mark.backends("tensorflow", "torch")),
        pytest.param("draws", marks=pytest.mark.backends("tensorflow")),
    ],
)
def test_what_cannot_be_cut_takes_one_pass_with_a_warning(oddity):
    model = compiled(Odd(oddity), "sgd", None, FAST_MODE)
    model(X[:1])
    messages = warnings_of(model)
    assert sum("takes one pass" in message for message in messages) == 1
    assert int(model.optimizer.iterations.numpy()) == 4


@pytest.mark.backends("tensorflow", "torch")
def test_random_numbers_of_numpy_s_are_repeated_or_named():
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

    loss, weight = trained(np.random.random)
    assert 1 - weight.item() == pytest.approx(loss, rel=1e-5)
    with pytest.warns(fo.AccumulationWarning, match="another result when it is run again"):
        trained(np.random.default_rng(0).random)


# Weights that change between a call and its gradient


@pytest.mark.backends("tensorflow", "torch")
@modes
@pytest.mark.parametrize("through_data", [False, True][: 1 + (BACKEND == "torch")])
def test_a_weight_that_changes_before_its_gradient(mode, through_data):
    class Hasty(Script):
        def objective(self, x, y):
            loss, kernel = super().objective(x, y), self.net.layers[-1].kernel
            kernel.value.data.mul_(0.5) if through_data else kernel.assign(0.5 * kernel)
            return loss

    def make(optimizer):
        keras.utils.set_random_seed(0)
        return compiled(Hasty(), optimizer, None, mode)

    if BACKEND == "tensorflow":
        assert_as_unsplit(make, X, Y, 11, 4)
    else:
        with pytest.raises(RuntimeError, match="changed in place"):
            warnings_of(make("sgd"))


@modes
def test_a_gan_with_spectral_normalization(mode):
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
        return compiled(Spectral(), optimizer, None, mode)

    assert_as_unsplit(make, X, Y, 11, 4)


# verify


class RandomMixup(Script):
    def objective(self, x, y):
        order = ops.argsort(keras.random.uniform(ops.shape(x)[:1], seed=self.seeds))
        return super().objective(*((a + ops.take(a, order, 0)) / 2 for a in (x, y)))


@pytest.mark.parametrize("script", [VAE, SAM, Mixup, GAN])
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
        (Mixup, "mixes rows"),
        (RandomMixup, "mixes rows"),
        (MeanTeacher, "at each micro-batch"),
        (GAN, "several updates"),
        (Diffusion, None),
    ],
)
def test_verify_runs_the_real_step_on_micro_batches(script, cause):
    keras.utils.set_random_seed(0)
    report = fo.verify(compiled(script(), fo.SGDAccumulated(2), None, FAST_MODE), X[:8], Y[:8])
    assert report.exact == (cause is None)
    assert cause is None or (cause in str(report) and "`split_batches(model, size)`" in str(report))


@pytest.mark.quick
def test_verify_compares_the_logs():
    model = compiled(Logging(), "sgd", "mse", FAST_MODE)
    fo.split_batches(model, 4, whole_batch_loss=False)
    [cause] = fo.verify(model, X[:8], Y[:8]).causes
    assert "'perplexity'" in cause
