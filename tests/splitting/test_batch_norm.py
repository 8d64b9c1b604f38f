"""`batch_norm_passes` against stock BatchNormalization on the large batch."""

import warnings

import keras
import numpy as np
import pytest
from gradients import input_gradient
from helpers.splitting import Probe, assert_as_unsplit, compiled, contrastive, some_modes
from helpers.steps import VAE, Script, network
from helpers.support import BACKEND, FAST_MODE, flat, mlp, padded_text, regression, spread
from keras import layers, ops

import fused_optimizers as fo

X, Y = regression(22)


def norm(**options):
    return layers.BatchNormalization(momentum=0.5, **options)


def deep(depth=3):
    keras.utils.set_random_seed(0)
    middle = [x for _ in range(depth) for x in (norm(), layers.Dense(6, "tanh"))]
    return mlp(middle=[Probe(), *middle])


def assert_exact(make, x=X, y=Y, loss="mse", mode=FAST_MODE, size=3, **fit):
    def build(optimizer):
        keras.utils.set_random_seed(0)
        return compiled(make(), optimizer, loss, mode)

    return assert_as_unsplit(build, x, y, 11, size, **fit)[0]


@some_modes
@pytest.mark.default_flags
def test_weights_moving_statistics_and_logs_with_uneven_micro_batches(mode):
    assert_exact(
        lambda: deep(3 if BACKEND == "torch" else 2), mode=mode, most_rows=3, validation_data=(X, Y)
    )


@pytest.mark.backends("tensorflow")
def test_a_trace_that_knows_no_size():
    import tensorflow as tf

    def make(optimizer):
        return compiled(deep(2), optimizer, "mse", "graph")

    data = tf.data.Dataset.from_tensor_slices((X, Y)).batch(9)
    assert_as_unsplit(make, data, None, None, 2)


@pytest.mark.once
def test_shared_nested_and_frozen_layers_and_any_axis():
    def make():
        shared, x = norm(center=False, scale=False), keras.Input((5,))
        inner = keras.Sequential([layers.Reshape((3, 2)), norm(axis=1), layers.Flatten()])
        hidden = shared(layers.Dense(6, "tanh")(shared(layers.Dense(6, "tanh")(x))))
        return keras.Model(x, layers.Dense(2)(norm(trainable=False)(inner(hidden))))

    assert_exact(make, loss=contrastive, size=1)


@pytest.mark.backends("tensorflow", "torch")
def test_masks_with_a_micro_batch_of_padding():
    def make():
        table = layers.Embedding(9, 4, mask_zero=True, embeddings_initializer="normal")
        return keras.Sequential([keras.Input((6,), dtype="int32"), table, norm(), layers.Dense(4)])

    tokens, tags = padded_text(22)
    tokens[:3] = 0
    assert_exact(make, tokens, tags, keras.losses.SparseCategoricalCrossentropy(True))


@pytest.mark.once
def test_the_sub_models_of_a_step():
    class Normalized(VAE):
        def setup(self):
            self.decoder = network(5, 1, [norm()])

        def objective(self, x, y):
            rebuilt = [self.decoder(z, training=True) for z in ops.split(self.net(x), 2, 1)]
            return ops.mean(ops.square(rebuilt[0] * rebuilt[1] - x))

    assert_exact(Normalized, loss=None)


@pytest.mark.usefixtures("auto_takes_4_rows")
@pytest.mark.once
def test_auto_keeps_it():
    assert_exact(lambda: deep(1), size="auto")


def gradient(passes, size=2, depth=3):
    model = compiled(deep(depth), keras.optimizers.SGD(1.0), "mse", FAST_MODE)
    fo.split_batches(model, size, batch_norm_passes=passes)
    start = flat([v.numpy() for v in model.trainable_weights])
    model.train_on_batch(X[:16], Y[:16])
    return start - flat([v.numpy() for v in model.trainable_weights])


@pytest.mark.once
def test_each_pass_comes_nearer_and_one_more_than_the_layers_arrive():
    found, wanted = [gradient(passes) for passes in (1, 3, 4, 5)], gradient(1, None)
    errors = [np.linalg.norm(each - wanted) / np.linalg.norm(wanted) for each in found]
    assert errors[0] > 0.3 > errors[1] > errors[2] > errors[3]
    assert errors[3] < 1e-4


@pytest.mark.backends("torch")
@pytest.mark.parametrize(("passes", "runs"), [(3, 3 + 2), ("exact", 2 * (3 + 1))])
def test_how_often_the_rows_run(passes, runs):
    model = compiled(deep(), "sgd", "mse", FAST_MODE)
    fo.split_batches(model, 2, batch_norm_passes=passes)
    model.train_on_batch(X[:8], Y[:8])
    Probe.rows.clear()
    model.train_on_batch(X[:8], Y[:8])
    assert sum(Probe.rows) == 8 * runs


@pytest.mark.backends("tensorflow", "jax")
@pytest.mark.slow
def test_more_passes_are_traced_no_more_often():
    traces = []
    for passes in (4, 5):
        Probe.traces = 0
        found = gradient(passes)
        traces.append(Probe.traces)
    assert traces[0] == traces[1] > 0
    wanted = gradient(1, None)
    assert np.linalg.norm(found - wanted) < 1e-4 * np.linalg.norm(wanted)


@pytest.mark.once
def test_a_large_mean_leaves_the_variance_accurate():
    x = (X[:16] + 3000).astype("float32")
    model = keras.Sequential([keras.Input((5,)), layers.BatchNormalization(momentum=0.0)])
    fo.split_batches(compiled(model, "sgd", "mse", FAST_MODE), 2)
    model.train_on_batch(x, X[:16])
    np.testing.assert_allclose(model.get_weights()[3], x.astype("float64").var(0), rtol=1e-3)


@pytest.mark.parametrize("seed", spread([None, 1], None))
def test_dropout_draws_the_same_masks_in_every_pass(seed):
    """Only then are the outputs, which the last pass gives, normalised by their own statistics."""

    def moments(y, out):
        return ops.sum(ops.abs(ops.mean(out, 0)) + ops.abs(ops.var(out, 0) - 1))

    model = keras.Sequential(
        [keras.Input((5,)), layers.Dropout(0.5, seed=seed), norm(epsilon=1e-9)]
    )
    fo.split_batches(compiled(model, keras.optimizers.SGD(0.0), moments, FAST_MODE), 4)
    assert model.train_on_batch(X[:16], X[:16]) < 1e-4


@pytest.mark.backends("jax", "torch")
def test_mixed_precision():
    keras.config.set_dtype_policy("mixed_float16")
    found, wanted = gradient_in_float16("exact", 4), gradient_in_float16(1, None)
    assert np.linalg.norm(found - wanted) < 2e-2 * np.linalg.norm(wanted)


def gradient_in_float16(passes, size):
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(1.0), 64.0)
    model = compiled(deep(2), optimizer, "mse", FAST_MODE)
    fo.split_batches(model, size, batch_norm_passes=passes)
    start = flat(model.get_weights())
    model.train_on_batch(X[:16], Y[:16])
    return start - flat(model.get_weights())


@pytest.mark.once
def test_verify_knows_of_it():
    model = compiled(deep(), "sgd", "mse", FAST_MODE)
    fo.split_batches(model, 2)
    assert fo.verify(model, X[:8], Y[:8]).exact
    fo.split_batches(model, 2, batch_norm_passes=2)
    [cause] = fo.verify(model, X[:8], Y[:8]).causes
    assert "batch_norm_passes=2" in cause


def test_a_gradient_of_a_gradient(monkeypatch):
    def moments(x, axes, keepdims):
        """Mend the oracle: TensorFlow 2.19 stops the mean's gradient in the variance."""
        return ops.mean(x, axes, keepdims), ops.var(x, axes, keepdims)

    if BACKEND == "tensorflow":
        monkeypatch.setattr("tensorflow.nn.moments", moments)

    class Penalized(Script):
        def setup(self):
            self.critic = network(1, 5, [norm(), layers.Dense(3, "tanh"), norm()])

        def score(self, x):
            if BACKEND != "jax":
                return self.critic(x, training=True)
            groups = self.critic.trainable_variables, self.critic.non_trainable_variables
            values = ([variable.value for variable in group] for group in groups)
            return self.critic.stateless_call(*values, x, training=True)[0]

        def objective(self, x, y):
            slopes = input_gradient(lambda x: ops.sin(self.score(x)) + self.net(x)[:, :1], x)
            return ops.mean(slopes**2)

    assert_exact(Penalized, loss=None, most_rows=3)


@pytest.mark.keras_since(3, 14)
@pytest.mark.once
def test_a_layer_with_renorm_sees_the_whole_batch_and_the_others_take_passes():
    def make():
        return mlp(middle=[Probe(), norm(), layers.Dense(4, "tanh"), norm(renorm=True), Probe()])

    assert str(assert_exact(make, most_rows=3).split).count("sees the whole batch.") == 1


@pytest.mark.parametrize("loss", ["mse", contrastive], ids=["planned", "found in the step"])
def test_one_warning_comes_before_the_passes(loss):
    model = compiled(deep(), "sgd", loss, FAST_MODE)
    fo.split_batches(model, 2)
    with warnings.catch_warnings(), pytest.raises(fo.AccumulationWarning) as raised:
        warnings.simplefilter("error", fo.AccumulationWarning)
        model.fit(X, Y, 11, verbose=0)
    raised.match(r"20 times.*split_batches\(model, 11, recompute=True\).*freeze.*passes=1")
    assert int(model.optimizer.iterations.numpy()) == 0
    with warnings.catch_warnings():
        warnings.simplefilter("error", fo.AccumulationWarning)
        model.fit(X, Y, 11, verbose=0)


@pytest.mark.backends("jax")
def test_the_compiled_step_calls_nothing_on_the_host():
    """A callback needs a CPU device, and keeps the step out of the compilation cache."""
    import jax

    model = compiled(deep(), "sgd", "mse", "jit")
    fo.split_batches(model, 2)
    model.train_on_batch(X, Y)
    state = fo.backends.Runner.state_of(model)
    steps = jax.jit(model.train_step).lower(state, (X, Y)).as_text()
    assert "while" in steps and "callback" not in steps


@pytest.mark.backends("torch")
def test_a_deep_network_stops_long_before_it_has_had_a_pass_for_each_layer():
    def make(optimizer):
        keras.utils.set_random_seed(0)
        x = inputs = keras.Input((5,))
        for _ in range(16):
            x = x + layers.Dense(5, "tanh")(norm()(x)) / 4
        return compiled(
            keras.Model(inputs, layers.Dense(2)(Probe()(x))), optimizer, "mse", FAST_MODE
        )

    x, y = regression(64)
    small, _ = assert_as_unsplit(make, x, y, 64, 16)
    Probe.rows.clear()
    small.train_on_batch(x, y)
    assert 4 <= len(Probe.rows) / 4 <= 2 * 11  # passes, forward and backward, of 4 micro-batches


@pytest.mark.once
@pytest.mark.parametrize("passes", [0, 2.0, True, "3", "Exact", None])
def test_a_bad_number(passes):
    with pytest.raises(ValueError, match="Received: batch_norm_passes="):
        fo.split_batches(mlp(), 2, batch_norm_passes=passes)


@pytest.mark.once
def test_what_it_cannot_do():
    with pytest.raises(ValueError, match="leave `whole_batch_loss` out"):
        fo.split_batches(mlp(), 2, batch_norm_passes=3, whole_batch_loss=False)
