"""The plan of cuts: what is unclean sees the whole batch, and all else a micro-batch."""

import keras
import numpy as np
import pytest
from gradients import portable, update, value_and_gradients
from helpers.splitting import (
    Probe,
    assert_as_unsplit,
    compiled,
    contrastive,
    ignore_little_saving,
    modes,
)
from helpers.support import (
    BACKEND,
    FAST_MODE,
    arrays,
    assert_same_training,
    padded_text,
    regression,
    spread,
)
from helpers.unclean import UNCLEAN, Centring, SameShape
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers, ops

import fused_optimizers as fo
from fused_optimizers import compat

X, Y = regression(22)
TOKENS, TAGS = padded_text(22)
SIZE = 4


class Watched(layers.Dense):
    """A clean layer that records the rows that it gets."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.probe = Probe()
        self.probe.built = True

    def call(self, x):
        return super().call(x if compat.is_symbolic() else self.probe(x * 1))


def chain(*middle, **last):
    return keras.Sequential([keras.Input((5,)), Watched(6, "tanh"), *middle, Watched(2, **last)])


def token_loss():
    return keras.losses.SparseCategoricalCrossentropy(True)


def assert_exact(
    make, loss="mse", x=X, y=Y, mode=FAST_MODE, size=SIZE, most=None, metrics=None, **fit
):
    """Returns what `print(split)` shows."""

    def build(optimizer):
        keras.utils.set_random_seed(0)
        return compiled(make(), optimizer, loss, mode, metrics=metrics)

    batch_size, most = fit.pop("batch_size", 11), most or max(size, 2)
    return str(assert_as_unsplit(build, x, y, batch_size, size, most_rows=most, **fit)[0].split)


@pytest.mark.parametrize(
    "name", spread(UNCLEAN, "number of rows", "capacity", "codebook", "balance")
)
def test_an_unclean_layer_before_a_zero_kernel(name):
    def make():
        return chain(UNCLEAN[name](name="culprit"), kernel_initializer="zeros")

    plan = assert_exact(make, validation_data=(X, Y))
    assert f"'culprit' ({UNCLEAN[name].__name__})" in plan.splitlines()[0]


@pytest.mark.quick
def test_the_plan_and_the_log_line_say_what_runs(caplog):
    def make():
        inner = keras.Sequential([Watched(6, name="a"), Centring(name="centre")], name="inner")
        return keras.Sequential([keras.Input((5,)), inner, Watched(2, name="b")], name="outer")

    cause = "'centre' (Centring) mixes rows"
    assert assert_exact(make).splitlines() == [
        f"Split(micro_batch_size=4): batch 11 = 2 x 4 + 3 rows, cut calls, since {cause}.",
        "In micro-batches: 'a' (Watched), 'b' (Watched).",
        f"'outer' sees the whole batch, since {cause}.",
        f"'inner' sees the whole batch, since {cause}.",
        f"{cause}, so it sees the whole batch.",
    ]
    [line] = [record.message for record in caplog.records if record.name == "fused_optimizers"]
    assert line.endswith("through 'outer' (Sequential), 'inner' (Sequential), 'centre' (Centring).")
    assert "first batch" in str(fo.split_batches(make(), 4))


@pytest.mark.parametrize("dtype", spread(["int32", "float32"], "int32"))
@pytest.mark.parametrize("middle", spread([None, "centring", "summed penalty"], "centring"))
@pytest.mark.backends("tensorflow", "torch")
def test_masks_pass_from_stretch_to_stretch_also_after_a_batch_without_padding(middle, dtype):
    def make():
        table = layers.Embedding(9, 4, "glorot_normal", mask_zero=True)
        between = [UNCLEAN[middle]()] if middle else []
        parts = [table, Watched(4, "tanh"), *between, layers.GRU(3, return_sequences=True)]
        return keras.Sequential([keras.Input((6,), dtype=dtype), *parts, Watched(4)])

    tokens = np.concatenate([np.maximum(TOKENS[:11], 1), TOKENS[:11]]).astype(dtype)
    assert ("one pass" in assert_exact(make, token_loss(), tokens, TAGS)) == (middle is None)


@pytest.mark.quick
@pytest.mark.backends("tensorflow", "torch")
def test_a_graph_with_raw_operations_keyword_tensors_and_several_outputs():
    def make():
        a, b = keras.Input((5,)), keras.Input((2,))
        left, right = Watched(6, "tanh")(a), Watched(6)(b)
        scores = ops.matmul(left, ops.transpose(right))
        mixed = layers.Reshape((3, 2))(ops.matmul(ops.softmax(scores), right) + left)
        attention = layers.MultiHeadAttention(1, 2)
        seen, weights = attention(mixed, value=mixed * 2, return_attention_scores=True)
        heads = {"seen": seen, "weights": weights}.items()
        return keras.Model([a, b], [Watched(2, name=k)(layers.Flatten()(x)) for k, x in heads])

    assert_exact(make, ["mse", "mae"], [X, Y], [Y, -Y])


def test_one_tensor_in_two_places_of_a_cut_call():
    def make():
        inputs = keras.Input((5,))
        hidden = Watched(6)(inputs)
        return keras.Model(inputs, Watched(2)(ops.tanh(hidden) * UNCLEAN["balance"]()(hidden)))

    assert_exact(make)


class Switch(layers.Layer):
    """As in the keras.io Switch Transformer, it is written for a fixed number of tokens."""

    def __init__(self, tokens, experts=2):
        super().__init__()
        self.tokens, self.capacity = tokens, tokens // experts
        self.route = layers.Dense(experts, "softmax")
        self.experts = [Watched(4, "tanh") for _ in range(experts)]

    def build(self, shape):
        for layer in (self.route, *self.experts):
            layer.build((None, shape[-1]))

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        flat = ops.reshape(x, (self.tokens, 4))
        shares = self.route(flat)
        chosen = ops.one_hot(ops.argmax(shares, -1), len(self.experts))
        self.add_loss(ops.mean(ops.mean(chosen, 0) * ops.mean(shares, 0)))
        places = ops.cast(ops.cumsum(chosen, 0) * chosen, "int32")
        slots = ops.cast(places[..., None] == ops.arange(1, self.capacity + 1), "float32")
        given = ops.unstack(ops.einsum("td,tec->ecd", flat, slots))
        made = ops.stack([expert(part) for expert, part in zip(self.experts, given, strict=True)])
        return ops.reshape(ops.einsum("ecd,tec->td", made, slots * shares[..., None]), (-1, 6, 4))


@pytest.mark.backends("jax", "torch")
def test_a_mixture_of_experts_for_a_fixed_batch_has_its_experts_cut():
    def make():
        parts = [layers.Embedding(9, 4, "glorot_normal"), Switch(11 * 6), layers.Dense(4)]
        return keras.Sequential([keras.Input((6,), dtype="int32"), *parts])

    # An expert takes the tokens of half the rows, and so 3 for each row of a micro-batch.
    plan = assert_exact(make, token_loss(), TOKENS, TAGS, FAST_MODE, most=3 * SIZE, whole=3)
    assert plan.splitlines()[1].count("(Watched)") == 2


def test_a_subclassed_model_for_a_fixed_batch_that_its_first_batch_builds():
    class Fixed(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = Watched(2, kernel_initializer=keras.initializers.GlorotUniform(1))

        def call(self, x):
            return self.dense(ops.reshape(x, (11, 5)))

    def make(optimizer):
        return compiled(Fixed(), optimizer, "mse", FAST_MODE)

    assert_as_unsplit(make, X, Y, 11, SIZE)


@pytest.mark.parametrize("size", [1, 5])
def test_squeeze_meets_a_micro_batch_of_one_row(size):
    def make():
        squeeze = layers.Lambda(ops.squeeze, output_shape=())
        return keras.Sequential([keras.Input((5,)), Watched(1), squeeze])

    assert_exact(make, y=Y[:, 0], size=size)


def assert_same_steps(make, batches, mode=FAST_MODE, loss="mse"):
    """For batches whose arrays differ in length, which only `train_on_batch` takes."""
    runs = []
    for size in (SIZE, None):
        keras.utils.set_random_seed(0)
        model = compiled(make(), keras.optimizers.SGD(0.1), loss, mode)
        start = model.get_weights()
        fo.split_batches(model, size)
        Probe.rows.clear()
        logs = [model.train_on_batch(*batch) for batch in batches]
        assert size is None or 0 < max(Probe.rows) <= size
        runs.append((model.get_weights(), logs))
    assert_same_training(runs[0][0], runs[1][0], start)
    np.testing.assert_allclose(runs[0][1], runs[1][1], 1e-4)


@pytest.mark.backends("tensorflow", "torch")
def test_a_graph_network_whose_inputs_have_different_lengths():
    class Messages(keras.Model):
        def __init__(self):
            super().__init__()
            self.node, self.edge, self.head = Watched(4, "tanh"), Watched(4, "tanh"), Watched(2)

        def call(self, inputs):
            features, edges, graphs = inputs
            nodes = self.node(features)
            sent = self.edge(ops.take(nodes, edges[:, 0], 0))
            nodes = nodes + ops.segment_sum(sent, edges[:, 1], ops.shape(features)[0])
            return self.head(ops.segment_sum(nodes, graphs, 4))

    def batch(nodes, edges):
        pairs = np.random.default_rng(edges).integers(0, nodes, (edges, 2), "int32")
        return (X[:nodes], pairs, np.arange(nodes, dtype="int32") % 4), Y[:4]

    def make():
        (model := Messages())(batch(9, 9)[0])
        return model

    assert_same_steps(make, [batch(13, 13), batch(13, 30), batch(22, 17), batch(9, 10)], FAST_MODE)


@pytest.mark.backends("jax", "torch")
def test_labelled_and_unlabelled_batches_of_different_sizes_through_bare_layers():
    class SimCLR(keras.Model):
        def __init__(self):
            super().__init__()
            self.encoder, self.head = Watched(3, "tanh"), Watched(2)
            self.head(self.encoder(X[:1]))
            self.built = True

        def call(self, x):
            return self.head(self.encoder(x[1]))

        @portable
        def train_step(self, data):
            (unlabelled, labelled), y = data[:2]

            def objective():
                views = (self.encoder(unlabelled * factor) for factor in (1, 0.5))
                errors = ops.subtract(self.head(self.encoder(labelled)), y)
                return ops.mean(contrastive(*views)) + ops.mean(errors**2)

            loss, found = value_and_gradients(objective, self.trainable_variables)
            update(self.optimizer, found, self.trainable_variables)
            return {"objective": loss}

    assert_same_steps(SimCLR, [((X[:n], X[-m:]), Y[:m]) for n, m in [(15, 6), (10, 7)]], FAST_MODE)


def test_a_stateful_rnn():
    def make():
        rnn = layers.SimpleRNN(3, stateful=True)
        parts = [Watched(6), layers.Reshape((3, 2)), rnn, Watched(2)]
        return keras.Sequential([keras.Input((5,), batch_size=11), *parts])

    assert_exact(make, whole=1)


class Keeping(layers.Layer):
    def __init__(self, what):
        super().__init__()
        self.dense, self.what, self.list = Watched(2), what, []

    def call(self, x):
        x = self.dense(x)
        if self.what == "list":
            self.list.append(x)
        else:
            self.kept = x if self.what == "rows" else ops.std(x)
        return ops.tanh(x)


@pytest.mark.backends("tensorflow", "torch")  # on JAX, Keras itself cannot keep such a tensor
@pytest.mark.parametrize("what", ["rows", "scalar", "list"])
def test_a_tensor_that_a_layer_leaves_for_the_loss(what):
    class Reading(keras.Model):
        def __init__(self):
            super().__init__()
            self.inner = Keeping(what)
            self.inner.dense.build((None, 5))
            self.inner.built = self.built = True

        def call(self, x):
            return self.inner(x)

        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            kept = self.inner.list.pop() if what == "list" else self.inner.kept
            return ops.mean((y - y_pred) ** 2) + ops.max(kept)

    assert_exact(Reading, None)


@modes
def test_a_layer_that_reads_a_tensor_from_a_closure(mode):
    class Closing(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense, shared = Watched(2), {}
            self.scale = layers.Lambda(lambda x: x * shared["spread"], output_shape=(2,))
            self.share = shared.__setitem__
            self.dense.build((None, 5))
            self.built = True

        def call(self, x):
            self.share("spread", ops.std(x := self.dense(x)))
            return self.scale(x)

    assert_exact(Closing, mode=mode)


@pytest.mark.backends("tensorflow", "torch")
def test_a_switch_that_a_callback_turns_in_an_eager_step():
    class Late(SameShape):
        def __init__(self):
            super().__init__()
            self.is_on = False

        def call(self, x):
            return x - ops.mean(x, 0) if self.is_on else x

    runs = []
    for size in (SIZE, None):
        keras.utils.set_random_seed(0)
        model = compiled(chain(late := Late()), keras.optimizers.SGD(0.1), "mse", "eager")
        start = model.get_weights()
        fo.split_batches(model, size)
        for late.is_on in (False, True, False):
            model.train_on_batch(X, Y)
        runs.append(model.get_weights())
    assert_same_training(*runs, start)


@pytest.mark.backends("tensorflow")
def test_an_augmenter_that_draws_from_tensorflow_s_generator():
    import tensorflow as tf

    class Augmenting(SameShape):
        def call(self, x):
            return x * tf.random.uniform(tf.shape(x))

    dense = Watched(1, use_bias=False, kernel_initializer="ones")
    model = keras.Sequential([keras.Input((1,)), dense, Augmenting()])
    split = fo.split_batches(
        compiled(model, keras.optimizers.SGD(1.0), lambda y, p: p, FAST_MODE), 3
    )
    loss = model.train_on_batch(np.ones((8, 1)), np.ones((8, 1)))
    assert 1 - model.get_weights()[0].item() == pytest.approx(loss, rel=1e-5)
    assert "run again" in str(split) and "In micro-batches" in str(split)


@pytest.mark.backends("tensorflow")
def test_a_call_that_is_a_tf_function():
    import tensorflow as tf

    def make():
        class Compiled(layers.Layer):
            def build(self, shape):
                self.scale = self.add_weight(shape[1:], "ones")

            @tf.function
            def call(self, x):
                return x * self.scale

        return chain(Compiled())

    for loss in ("mse", contrastive):
        assert_exact(make, loss)


@pytest.mark.parametrize("axis", [0, -2])
@pytest.mark.once
def test_a_stock_loss_and_a_stock_metric_along_the_rows(axis):
    assert "cut calls" in assert_exact(chain, keras.losses.CosineSimilarity(axis))
    for kind in (keras.metrics.PearsonCorrelation, keras.metrics.CosineSimilarity):

        def make(optimizer, kind=kind):
            keras.utils.set_random_seed(0)
            return compiled(chain(), optimizer, "mse", FAST_MODE, metrics=[kind(axis=axis)])

        small, _ = assert_as_unsplit(make, X, Y, 11, SIZE)
        assert "one pass" in str(small.split) and "metrics see the whole" in str(small.split)


LOSSES_AS_METRICS = {
    "dice": (keras.losses.dice, True),
    "Tversky": (keras.losses.Tversky(), True),
    "a sum": (keras.losses.MeanSquaredError("sum"), True),
    "a wrapped function": (keras.metrics.MeanMetricWrapper(keras.losses.tversky), True),
    "a wrapped axis": (
        keras.metrics.MeanMetricWrapper(keras.losses.cosine_similarity, axis=0),
        True,
    ),
    "a mean": (keras.losses.Huber(), False),
    "a function by row": (keras.losses.huber, False),
}


@pytest.mark.parametrize("name", spread(LOSSES_AS_METRICS, "dice"))
def test_a_loss_as_a_metric(name):
    metric, needs_the_batch = LOSSES_AS_METRICS[name]
    plan = assert_exact(lambda: chain(activation="sigmoid"), y=np.float32(Y > 0), metrics=[metric])
    assert "one pass" in plan and ("metrics see the whole" in plan) == needs_the_batch


@pytest.mark.once
def test_a_mean_loss_as_a_metric_beside_a_loss_that_counts_other_positions():
    def make():
        return keras.Sequential(
            [keras.Input((6,), dtype="int32"), layers.Embedding(9, 4), Watched(4)]
        )

    loss = keras.losses.SparseCategoricalCrossentropy(True, ignore_class=0)
    assert_exact(make, loss, TOKENS, TAGS, metrics=[token_loss()])


@pytest.mark.once
def test_many_layers_of_one_type_are_counted_and_not_listed():
    def make():
        pairs = ((Watched(6, name=f"w{i}"), Centring(name=f"c{i}")) for i in range(5))
        return chain(*(layer for pair in pairs for layer in pair))

    lines = assert_exact(make).splitlines()
    assert lines[1].startswith("In micro-batches: 7 x Watched ('") and len(lines) == 4
    assert lines[3].endswith("so it sees the whole batch. So do 4 more of its type.")


def test_predictions_of_a_model_that_mixes_rows():
    model = chain(Centring(), layers.Lambda(lambda x: ops.mean(x**2, 0, keepdims=True)))
    expected = model.predict_on_batch(X)
    fo.split_batches(model, SIZE)
    np.testing.assert_allclose(model.predict_on_batch(X), expected, atol=1e-6)


@pytest.mark.quick
@pytest.mark.backends("jax", "torch")
def test_a_loss_that_is_declared_to_be_a_sum():
    def make():
        regularizers = {"kernel_regularizer": "l2", "activity_regularizer": "l2"}
        return chain(layers.Dense(3, **regularizers))

    def loss(y, y_pred):
        return ops.sum(ops.square(y - y_pred)) / 20

    assert "one pass" in assert_exact(make, loss, count="sum", validation_data=(X, Y))
    with pytest.raises(ValueError, match="Keras averages this one"):
        assert_exact(make, "mse", count="sum")


@pytest.mark.once
def test_a_model_that_stays_mostly_whole_gets_one_warning():
    class Monolith(SameShape):
        def build(self, shape):
            self.kernel = self.add_weight((6, 60), "glorot_uniform")

        def call(self, x):
            return ops.matmul(x - ops.mean(x, 0), self.kernel)[:, :6]

    with pytest.warns(fo.AccumulationWarning, match="little memory.*Monolith") as caught:
        assert_exact(lambda: chain(Monolith()), validation_data=(X, Y))
    assert sum(w.category is fo.AccumulationWarning for w in caught) == 1


@pytest.mark.once
def test_an_error_says_what_saw_the_whole_batch_and_what_to_declare():
    def loss(y, y_pred):
        if y.shape[0] == len(X) and not keras.backend.is_keras_tensor(y) and is_built:
            raise MemoryError
        return y_pred

    is_built, model = False, compiled(chain(Centring(name="centre")), "sgd", loss, "eager")
    fo.split_batches(model, SIZE)
    model.train_on_batch(X[:8], Y[:8])
    is_built = True
    with pytest.raises(MemoryError) as caught:
        model.train_on_batch(X, Y)
    [note] = [note for note in caught.value.__notes__ if "split_batches" in note]
    assert all(word in note for word in ("'centre'", "whole_batch_loss=False", 'count="sum"'))


def test_an_error_in_a_micro_batch_names_the_layer():
    class Picky(SameShape):
        def call(self, x):
            if x.shape[0] == 3:
                raise ValueError("not three")
            return x

    model = compiled(chain(Centring(), Picky(name="picky")), "sgd", "mse", FAST_MODE)
    fo.split_batches(model, SIZE)
    with pytest.raises(ValueError, match="not three") as caught:
        model.train_on_batch(X[:11], Y[:11])
    assert "`split_batches` was running 'picky'" in " ".join(caught.value.__notes__)


# Random graphs

CLEAN = {
    "dense": lambda: Watched(6, "tanh"),
    "zero kernel": lambda: Watched(6, kernel_initializer="zeros"),
    "regularized": lambda: Watched(6, "tanh", activity_regularizer=keras.regularizers.L2(0.01)),
    "layer norm": layers.LayerNormalization,
    "own activation": lambda: Watched(6, lambda x: ops.tanh(x) / 2),
    "batch norm": lambda: layers.BatchNormalization(epsilon=0.5),
}
RAW = {
    "sum": lambda a, b: a + b,
    "product": lambda a, b: ops.tanh(a) * b,
    "pairwise": lambda a, b: ops.matmul(ops.softmax(ops.matmul(a, ops.transpose(b))), b),
    "largest": lambda a, b: a - ops.max(b, 0),
}
STOCK_ALONG_THE_ROWS = {
    "softmax": lambda: layers.Softmax(0),
    "unit norm": lambda: layers.UnitNormalization(0),
    "activation": lambda: layers.Activation(lambda x: x - ops.mean(x, 0)),
}
KINDS = CLEAN | UNCLEAN | STOCK_ALONG_THE_ROWS
A_LAYER = st.sampled_from(sorted(KINDS))
A_NODE = st.tuples(
    st.sampled_from(sorted(RAW)) | A_LAYER | st.lists(A_LAYER, min_size=1, max_size=3),
    st.integers(1, 3),
    st.integers(1, 3),
)


class Subclassed(keras.Model):
    def __init__(self, parts):
        super().__init__()
        self.parts = parts

    def compute_output_shape(self, shape):
        return shape

    def build(self, shape):
        for part in self.parts:
            part.build(shape)
            part.built = True

    def call(self, x):
        for part in self.parts:
            x = x + part(x) / 2
        return x


@settings(max_examples=20 if BACKEND == "torch" else 2)
@given(
    nodes=st.lists(A_NODE, min_size=1, max_size=5),
    size=st.integers(1, 6),
    loss=st.sampled_from(["mse", contrastive]),
)
@ignore_little_saving
@pytest.mark.slow
def test_any_graph(nodes, size, loss):
    def make():
        inputs = keras.Input((5,))
        made = [Watched(6, "tanh")(inputs)] * 3
        for kind, first, second in nodes:
            if isinstance(kind, list):
                nested = keras.Sequential if second > 1 else Subclassed
                made.append(nested([KINDS[name]() for name in kind])(made[-first]))
            elif kind in RAW:
                made.append(RAW[kind](made[-first], made[-second]))
            else:
                made.append(KINDS[kind]()(made[-first]))
        return keras.Model(inputs, Watched(2)(ops.tanh(made[-1] + made[-2])))

    x, y = arrays(1, [(22, 5), (22, 2)])
    assert_exact(make, loss, x, y, size=size, metrics=["mae"], validation_data=(x[:11], y[:11]))


class Bank(layers.Layer):
    """Runs all experts on all tokens, and gives (experts, tokens, width), as KerasHub's does."""

    def __init__(self, mixes):
        super().__init__()
        self.mixes, self.probe = mixes, Probe()

    def build(self, shape):
        self.kernels = self.add_weight((3, shape[-1], shape[-1]))

    def call(self, x):
        made = ops.tanh(ops.einsum("th,ehm->etm", self.probe(x), self.kernels))
        return made - ops.mean(made, 1, keepdims=True) / 2 if self.mixes else made


class Routed(layers.Layer):
    def __init__(self, mixes):
        super().__init__()
        self.route, self.bank = layers.Dense(3, "softmax"), Bank(mixes)

    def build(self, shape):
        self.route.build(shape), self.bank.build(shape)

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        shares = self.route(x)
        self.add_loss(ops.sum(ops.mean(shares, 0) ** 2))
        return ops.einsum("te,eth->th", shares, self.bank(x))


@ignore_little_saving
@pytest.mark.parametrize("size", [3, pytest.param("auto", marks=pytest.mark.backends("torch"))])
@pytest.mark.parametrize("mixes", [False, pytest.param(True, marks=pytest.mark.once)])
def test_a_layer_whose_rows_come_out_along_another_axis_is_cut(mixes, size, request):
    def make(optimizer):
        keras.utils.set_random_seed(1)
        model = keras.Sequential([keras.Input((4,)), layers.Dense(4), Routed(mixes)])
        return compiled(model, optimizer, "mse", FAST_MODE)

    if size == "auto":
        request.getfixturevalue("auto_takes_4_rows")
    x, y = np.random.default_rng(0).normal(size=(2, 14, 4)).astype("float32")
    model, _ = assert_as_unsplit(make, x, y, 7, size)
    assert ("(Bank) mixes rows" in str(model.split)) == mixes
    assert ("(Bank)" in str(model.split).splitlines()[1]) != mixes
