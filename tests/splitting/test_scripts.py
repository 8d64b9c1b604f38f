"""The one line on scripts in the style of Keras's examples, against the same script without it."""

import keras
import numpy as np
import pytest
from gradients import input_gradient, update, value_and_gradients
from helpers.splitting import Probe, assert_as_unsplit, compiled, contrastive, some_modes
from helpers.steps import (
    GAN,
    SAM,
    VAE,
    Adversarial,
    Bank,
    Context,
    Diffusion,
    Logging,
    MeanTeacher,
    Mixup,
    Script,
    Siamese,
    SimCLR,
    Tied,
    X,
    Y,
    network,
)
from helpers.support import FAST_MODE, MODES, assert_same_training, mlp, spread
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers, ops

import fused_optimizers as fo

SIZE = 4


def assert_exact(make, mode=FAST_MODE, x=X, y=Y, cuts=True, **fit):
    """`make` gives the model and its loss."""

    def build(optimizer):
        keras.utils.set_random_seed(0)
        model, loss = make()
        return compiled(model, optimizer, loss, mode)

    optimizers = {name: keras.optimizers.SGD(0.02, 0.5) for name in ("optimizer", "stock")}
    data = {
        "validation_data": (
            keras.tree.map_structure(lambda a: a[:9], x),
            None if y is None else y[:9],
        )
    }
    small, _ = assert_as_unsplit(build, x, y, 11, SIZE, most_rows=SIZE, **optimizers | data | fit)
    assert small.split.whole_batch_loss is cuts
    return small


# Losses


def dice(y, p):
    y = ops.cast(y > 0, "float32")
    entropy = ops.mean(keras.losses.binary_crossentropy(y, p))
    return entropy + 1 - 2 * ops.sum(p * y) / ops.sum(p + y)


def by_boxes(y, boxes):
    found = ops.cast(y > 0.5, "float32")
    return ops.sum(found * ops.abs(boxes - y)) / ops.maximum(ops.sum(found), 1)


def cox(y, risk):
    at_risk = ops.cast(y[:, :1] <= y[:, 0], "float32")
    return ops.log(ops.matmul(at_risk, ops.exp(risk[:, 0]))) - risk[:, 0]


class Centred(keras.losses.MeanSquaredError):
    def call(self, y, out):
        return super().call(y, out - ops.mean(out, 0))


LOSSES = {
    "dice": lambda: dice,
    "boxes": lambda: by_boxes,
    "cox": lambda: cox,
    "a subclass of a stock loss": Centred,
    "stock Dice": keras.losses.Dice,
    "a stock loss along the rows": lambda: keras.losses.CosineSimilarity(axis=0),
}


@pytest.mark.parametrize("name", spread(LOSSES, "dice"))
def test_a_loss_of_the_whole_batch(name):
    y = np.abs(Y) if "Dice" in name else Y

    def make():
        parts = [keras.Input((5,)), network(), layers.Dense(2, "sigmoid")]
        return keras.Sequential(parts), LOSSES[name]()

    assert_exact(make, y=y)


@pytest.mark.backends("tensorflow")
@pytest.mark.parametrize("source", ["keras", "tensorflow"])
@pytest.mark.parametrize("activation", ["sigmoid", "softmax"])
@pytest.mark.quick
def test_a_cross_entropy_reads_the_logits_of_a_saturated_output(source, activation):
    import tensorflow as tf

    def make():
        last = getattr(keras.activations if source == "keras" else tf.nn, activation)
        bias = keras.initializers.Constant([20.0, -20.0])
        parts = [keras.Input((5,)), network(), layers.Dense(2, bias_initializer=bias)]
        name = "binary_crossentropy" if activation == "sigmoid" else "categorical_crossentropy"
        loss = keras.losses.get(name)
        model = keras.Sequential([*parts, layers.Activation(last)])
        # So that the weights move even where the stock loss is clipped.
        parts[-1].kernel.regularizer = keras.regularizers.L2(0.1)
        return model, lambda y, out: loss(y, out)

    # Keras finds the logits of TensorFlow's own activations only in a graph.
    y = np.eye(2, dtype="float32")[(Y[:, 0] > 0) * 1]
    assert_exact(make, FAST_MODE, y=y, oracle=lambda model: model)


@pytest.mark.parametrize("cuts", [False, True])
@pytest.mark.quick
def test_a_script_that_has_drawn_random_numbers_without_a_seed(cuts):
    def make():
        model = network()
        keras.random.normal((1,))  # Keras makes its global generator, which no JAX trace may use
        return model, dice if cuts else "mse"

    assert_exact(make, MODES[-1], cuts=cuts)
    keras.random.normal((1,))


@pytest.mark.parametrize("reduction", ["sum_over_batch_size", "sum"])
@pytest.mark.once
def test_a_flat_output(reduction):
    def make():
        model = keras.Sequential([keras.Input((5,)), network(), layers.Lambda(lambda x: x[:, 0])])
        return model, keras.losses.MeanSquaredError(reduction)

    assert_exact(make, y=Y[:, 0])


def test_a_loss_that_runs_a_network_of_its_own():
    features = network(3, 2)

    def perceptual(y, out):
        return ops.mean(ops.square(features(y) - features(out)), 1)

    assert_exact(lambda: (network(), perceptual))


class Adding(layers.Layer):
    def __init__(self, term, **options):
        super().__init__(**options)
        self.term = term

    def call(self, x):
        self.add_loss(self.term(x))
        return x


TERMS = {
    "mean": lambda x: ops.mean(x**2),
    "sum": lambda x: ops.sum(x**2) / 20,
    "rows": lambda x: ops.sum(x**2, 1) / 20,
    "positions": lambda x: ops.ravel(x**2) / 20,
}


@pytest.mark.parametrize("terms", [list(TERMS), ["rows"]], ids=["all", "rows"])
@pytest.mark.parametrize("reduction", spread(["sum_over_batch_size", "sum"], "sum_over_batch_size"))
def test_added_losses_of_every_kind(reduction, terms):
    def make():
        middle = [Adding(TERMS[name]) for name in terms]
        return network(middle=middle), keras.losses.MeanSquaredError(reduction)

    assert_exact(make, cuts=terms != ["rows"])


@pytest.mark.once
def test_an_added_sum_that_is_zero_at_first():
    class Growing(layers.Layer):
        def build(self, shape):
            self.gate = self.add_weight(shape[1:], "zeros")

        def call(self, x):
            self.add_loss(ops.sum(ops.square(x * self.gate)))
            return x * (1 + 5 * self.gate)

    assert_exact(lambda: (network(middle=[Growing()]), "mse"))


@pytest.mark.once
def test_ctc_added_for_each_row():
    class CTC(layers.Layer):
        def call(self, labels, logits):
            rows = ops.ones_like(labels[:, 0])
            self.add_loss(ops.ctc_loss(labels, logits, 2 * rows, 5 * rows) / 10)
            return logits

    def make():
        image, labels = keras.Input((5,)), keras.Input((2,), dtype="int32")
        logits = layers.Reshape((5, 3))(network(15)(image))
        return keras.Model([image, labels], CTC()(labels, logits)), None

    labels = 1 + (Y > 0).astype("int32")
    assert_exact(make, x=[X, labels], y=None, cuts=False, validation_data=None)


class Towers(keras.Model):
    """Compares its rows in `compute_loss`, or in `call` as CLIP does, or for `add_loss`."""

    def __init__(self, where):
        super().__init__()
        self.where, self.queries, self.items = where, network(3), network(3, 2)
        self.built = True

    def call(self, x):
        pair = self.queries(x[0]), self.items(x[1])
        if self.where == "add_loss":
            self.add_loss(ops.mean(contrastive(*pair)))
        return ops.matmul(pair[0], ops.transpose(pair[1])) if self.where == "call" else pair


class TowersWithLoss(Towers):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        if self.where == "call":
            return ops.mean(ops.logsumexp(y_pred, 1) - ops.diagonal(y_pred))
        return ops.mean(contrastive(*y_pred))


@pytest.mark.parametrize("where", spread(["compute_loss", "call", "add_loss"], "add_loss"))
def test_two_towers(where):
    kind = Towers if where == "add_loss" else TowersWithLoss
    assert_exact(lambda: (kind(where), None), x=(X, Y), y=None, validation_data=None)


# Steps


SCRIPTS = [VAE, Diffusion, SimCLR, Siamese, Mixup, SAM, MeanTeacher, Adversarial, Tied, Bank]


@pytest.mark.parametrize(
    "script",
    spread(
        [*SCRIPTS, Context, Logging], Bank, Context, tensorflow=[SAM, Tied], jax=[VAE, Adversarial]
    ),
)
def test_a_step_of_its_own(script):
    assert_exact(lambda: (script(), "mse" if script is Logging else None))


@some_modes
@pytest.mark.quick
def test_two_optimizers_and_a_gradient_of_a_gradient(mode):
    assert_exact(lambda: (GAN(), None), mode)


@pytest.mark.parametrize("script", spread([SAM, GAN], GAN))
@pytest.mark.usefixtures("auto_takes_4_rows")
@pytest.mark.backends("tensorflow", "torch")
def test_auto(script):
    def make(optimizer):
        keras.utils.set_random_seed(0)
        return compiled(script(), optimizer, None, FAST_MODE)

    assert_as_unsplit(make, X, Y, 11, "auto")


@pytest.mark.backends("tensorflow", "torch")  # on JAX, Keras gives a layer no metric's state
def test_a_layer_that_logs_a_metric():
    class Tracking(layers.Layer):
        def __init__(self):
            super().__init__()
            self.mean, self.total = (
                keras.metrics.Mean(name="mean"),
                keras.metrics.Mean(name="total"),
            )

        def call(self, x):
            self.mean.update_state(ops.mean(x**2))
            self.total.update_state(ops.sum(x**2))
            return x

    assert_exact(lambda: (network(middle=[Tracking()]), "mse"))


def test_a_call_that_takes_a_gradient_by_itself():
    class Physical(keras.Model):
        def __init__(self):
            super().__init__()
            self.net = network(1)
            self.built = True

        def call(self, x):
            return input_gradient(self.net, x)[:, :2]

    assert_exact(lambda: (Physical(), contrastive))


@pytest.mark.backends("jax")
def test_a_stateless_step_that_calls_its_sub_models_so():
    import jax

    class Stateless(Script):
        def setup(self):
            self.head = network(2, 2, [layers.Dropout(0.0001, seed=1)])

        def train_step(self, state, data):
            (weights, others, moments, metrics), (x, y) = state, data

            def loss(weights):
                hidden, _ = self.net.stateless_call(weights[:4], [], x)
                outputs, seeds = self.head.stateless_call(weights[4:], others[1:], hidden)
                _, seeds = self.head.stateless_call(weights[4:], seeds, hidden, training=True)
                return ops.mean(contrastive(y, outputs)), seeds

            (value, seeds), found = jax.value_and_grad(loss, has_aux=True)(weights)
            weights, moments = self.optimizer.stateless_apply(moments, found, weights)
            return {"value": value}, (weights, [others[0], *seeds], moments, metrics)

    small = assert_exact(lambda: (Stateless(), None))
    assert small.non_trainable_variables[1].numpy()[1] == 4 * 3  # batches, and their micro-batches


@pytest.mark.backends("torch")
def test_a_step_with_backward_and_an_optimizer_of_torch_s():
    import torch

    class Native(Script):
        def setup(self):
            self.wrapped = keras.Sequential(
                [
                    keras.Input((2,)),
                    layers.TorchModuleWrapper(torch.nn.Linear(2, 2), output_shape=(None, 2)),
                ]
            )
            vars(self)["sgd"] = torch.optim.SGD([v.value for v in self.trainable_variables], 0.1)

        def learn(self, x, y):
            self.sgd.zero_grad()
            (loss := ops.mean(contrastive(y, self.wrapped(self.net(x))))).backward()
            self.sgd.step()
            return loss.detach()

    assert_exact(lambda: (Native(), None))


@pytest.mark.backends("torch")
def test_large_weights_whose_gradients_are_added_as_they_come():
    def make():
        return network(middle=[layers.Dense(256, "tanh"), layers.Dense(256, "tanh")]), contrastive

    assert_exact(make)


# Generated steps

# No row is another's negative: the two would have equal slopes, and rounding would pick the `max`.
VIEWS = [lambda x: x, lambda x: ops.roll(x, 1, 0) * x, lambda x: ops.concatenate([x, x[:5] / 2])]
REDUCTIONS = [
    lambda out: ops.mean(out**2),
    lambda out: ops.sum(ops.sin(out)) / 5,
    lambda out: ops.sum(out**2 * ops.cast(out > 0, "float32")) / (1 + ops.sum(ops.sigmoid(out))),
    lambda out: ops.mean(ops.logsumexp(ops.matmul(out, ops.transpose(out)), 1)),
    lambda out: ops.max(out) + ops.std(out),
]
A_TERM = st.tuples(
    st.sampled_from(VIEWS),
    st.sampled_from(["net", "both", "itself", "slopes"]),
    st.sampled_from(REDUCTIONS),
)


@settings(max_examples=20)
@given(
    updates=st.lists(st.lists(A_TERM, min_size=1, max_size=2), min_size=1, max_size=2),
    added=st.sampled_from([None, *TERMS.values()]),
    batch_size=st.sampled_from([11, 22]),
    size=st.integers(1, 12),
)
@pytest.mark.slow
@pytest.mark.once
def test_any_step(updates, added, batch_size, size):
    class Generated(Script):
        def setup(self):
            self.head = network(2, 2, [Adding(added)] if added else [])

        def term(self, x, view, path, reduce):
            if path == "slopes":
                return reduce(input_gradient(self.net, view(x)))
            out = (self if path == "itself" else self.net)(view(x))
            if path != "both":
                return reduce(out)
            return reduce(self.head(out)) + sum(map(ops.sum, self.head.losses))

        def learn(self, x, y):
            weights = self.trainable_variables
            for terms in updates:
                loss, found = value_and_gradients(
                    lambda terms=terms: sum(self.term(x, *term) for term in terms), weights
                )
                pairs = zip(found, weights, strict=True)
                found = [ops.zeros(v.shape) if g is None else g for g, v in pairs]
                update(self.optimizer, found, weights)
            return loss

    def make(optimizer):
        keras.utils.set_random_seed(0)
        return compiled(Generated(), optimizer, None, FAST_MODE)

    optimizers = {name: keras.optimizers.SGD(0.02) for name in ("optimizer", "stock")}
    assert_as_unsplit(make, X, Y, batch_size, size, **optimizers)


@pytest.mark.quick
def test_an_ordinary_model_keeps_one_pass_and_says_so(caplog):
    assert_exact(lambda: (mlp(middle=[layers.LayerNormalization(), Probe()]), "mse"), cuts=False)
    [line] = [record.message for record in caplog.records if record.name == "fused_optimizers"]
    assert "batch 11 = 2 x 4 + 3 rows, one pass, since the step is Keras's own" in line


class Scale(layers.Layer):
    def build(self, shape):
        self.factors = self.add_weight(shape[-1:], "ones", name="factors")

    def call(self, x):
        return keras.ops.tanh(x * self.factors)


@pytest.mark.backends("torch")
@pytest.mark.parametrize("way", ["one pass", "cut calls", "the class"])
def test_two_weights_with_one_path_each_get_their_own_gradient(way):
    """Keras's `zero_grad` misses one of them. The reference has two paths."""
    x, y = np.random.default_rng(0).normal(size=(2, 8, 3)).astype("float32")

    def trained(optimizer, names, batch_size, **split):
        class Chain(keras.Model):
            def call(self, x):
                return self.parts[1](self.parts[0](x))

        model, parts = Chain(), [Scale(name=name) for name in names]
        for part in parts:
            part.build(x.shape)
        model.parts = parts
        model.compile(optimizer, "mse")
        if split:
            fo.split_batches(model, 2, **split)
        model.fit(x, y, batch_size, epochs=2, shuffle=False, verbose=0)
        assert len({v.path for v in model.weights}) == len(set(names))
        return model.get_weights()

    if way == "the class":
        ours = trained(fo.SGDAccumulated(4, 0.5), "aa", 2)
    else:
        ours = trained(keras.optimizers.SGD(0.5), "aa", 8, whole_batch_loss=way == "cut calls")
    assert_same_training(ours, trained(keras.optimizers.SGD(0.5), "ab", 8), np.ones((2, 3)))
