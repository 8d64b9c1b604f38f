"""`trim_padding` gives stock Keras's weights and logs on the padded batch, or an error."""

import keras
import numpy as np
import pytest
from gradients import portable, update, value_and_gradients
from helpers.language import (
    LENGTH,
    WORDS,
    Block,
    Shapes,
    accuracy,
    assert_exact,
    count_of_tokens,
    language_model,
    mean_over_tokens,
    rows,
    token_loss,
    trunk,
)
from helpers.splitting import Waiting, compiled, contrastive
from helpers.support import BACKEND, FAST_MODE, spread
from keras import layers, ops

import fused_optimizers as fo
from fused_optimizers.model.hooks import hooks_of
from fused_optimizers.splitting.positions.scores import Scores

DATA = TOKENS, TARGETS, WEIGHTS = rows(17)
LABELS = np.random.default_rng(1).normal(size=(17, 3)).astype("float32")
TRIM = {"trim_padding": True}
on_torch = pytest.mark.backends("torch")


def small(*after, **options):
    return language_model(*after, depth=1, **options)


def unmasked():
    return small(mask_zero=False)


def shapes_in(model):
    return next(x for x in model._flatten_layers() if isinstance(x, Shapes)).seen()


def assert_trimmed(model, x, y, weights=None, most=0.5):
    """An eager step computes at most this share of the positions."""
    model.run_eagerly = True
    model.make_train_function(force=True), model.train_on_batch(x, y, weights)
    shapes_in(model).clear()
    model.train_on_batch(x, y, weights)
    assert 0 < min(shape[1] for shape in shapes_in(model)) <= most * LENGTH


def test_a_causal_model_with_a_metric_a_short_batch_and_validation():
    data = rows(17, 99)
    model = assert_exact(small, data, 1, TRIM, batch=8, metrics=accuracy, validation_data=data)
    assert "padding is trimmed" in str(model.split)
    narrow = [shape for shape in shapes_in(model) if shape[0] and shape[1] and shape[0] > 1]
    assert any(count * width <= 99 for count, width, _ in narrow)  # more rows, no more room
    shapes_in(model).clear()
    model.make_train_function(force=True), model.train_on_batch(*rows(8, 99, seed=1))
    assert {width % 8 for _, width, _ in shapes_in(model)[-2:] if width not in (None, 99)} <= {0}


@pytest.mark.backends("tensorflow")
@pytest.mark.default_flags
def test_under_xla():
    model = assert_exact(small, rows(7), 2, TRIM, mode="xla")
    assert min(shape[1] or LENGTH for shape in shapes_in(model)) < LENGTH


def test_a_compiled_step_is_traced_once_whatever_the_lengths():
    model = compiled(small(), "sgd", token_loss(), FAST_MODE)
    fo.split_batches(model, 2, **TRIM), model.train_on_batch(*rows(8))
    traces = len(shapes_in(model))
    for seed in (1, 2):
        model.train_on_batch(*rows(8, seed=seed))
    is_eager = keras.backend.backend() == "torch"
    assert (len(shapes_in(model)) == traces) != is_eager


@on_torch
def test_an_eager_step_keeps_to_its_memory_and_skips_most_padding():
    tokens, targets, _ = rows(64, 256)
    model = compiled(small(), "sgd", token_loss(), "eager")
    fo.split_batches(model, 2, **TRIM), model.train_on_batch(tokens, targets)
    shapes_in(model).clear()
    model.train_on_batch(tokens, targets)
    sizes = [count * width for count, width, _ in shapes_in(model)]
    assert max(sizes) <= 2 * 256 and sum(sizes) < 3 * np.count_nonzero(tokens)


def classifier(pooling=layers.GlobalAveragePooling1D, **options):
    tokens, x = trunk(depth=1, causal=False, **options)
    return keras.Model(tokens, layers.Dense(3)(pooling()(x)))


def recurrent():
    lstm = layers.Bidirectional(layers.LSTM(3))
    return keras.Sequential(
        [keras.Input((None, 2)), layers.Masking(-1.0), Shapes(), lstm, layers.Dense(3)]
    )


class Encoder(layers.Layer):
    def __init__(self):
        super().__init__()
        self.words, self.block = layers.Embedding(WORDS, 8), Block(causal=False)

    def call(self, tokens, padding):
        return self.block(self.words(tokens), mask=ops.cast(padding, "bool"))


def masked_language_model():
    names = ("tokens", "padding_mask", "places")
    inputs = {name: keras.Input((None,), dtype="int32", name=name) for name in names}
    x = Encoder()(inputs["tokens"], inputs["padding_mask"])
    x = ops.take_along_axis(x, inputs["places"][:, :, None], 1)
    return keras.Model(inputs, layers.Dense(WORDS)(x))


def translator():
    source, memory = trunk(depth=1, causal=False)
    target = keras.Input((None,), dtype="int32")
    x = layers.Embedding(WORDS, 8, mask_zero=True)(target)
    x = layers.MultiHeadAttention(1, 4)(x, memory)
    return keras.Model([source, target], layers.Dense(WORDS)(x))


class Tokens(keras.metrics.Metric):
    """A metric that is not known to add up, and whose value depends on the rows' order."""

    def __init__(self):
        super().__init__(name="tokens")
        self.total = self.add_variable((), "zeros")

    def update_state(self, y, y_pred, sample_weight=None):
        places = ops.arange(1, 1 + ops.shape(y)[0], dtype="float32")[:, None]
        self.total.assign_add(ops.sum(y_pred[..., 1] * sample_weight * places))

    def result(self):
        return self.total + 0


def with_gaps():
    """Left padding in some rows, and a gap in others."""
    tokens, targets = TOKENS.copy(), TARGETS.copy()
    tokens[::3], targets[::3] = tokens[::3, ::-1], targets[::3, ::-1]
    tokens[1, 9] = targets[1, 9] = 4
    return tokens, targets


def mse():
    return "mse"


def ignoring():
    return token_loss(ignore_class=0)


SHORT = rows(17, 10, seed=3)
PLACES = np.random.default_rng(0).integers(0, 99, (17, 3)) % (TOKENS > 0).sum(1, keepdims=True)
MASKED = {
    "tokens": TOKENS,
    "padding_mask": (TOKENS > 0).astype("int32"),
    "places": PLACES.astype("int32"),
}
SERIES = np.where(TOKENS[..., None] > 0, np.stack([TOKENS, TARGETS], -1) / 9, -1).astype("float32")
CASES = {
    "weights alone": (unmasked, DATA, token_loss, {}, accuracy),
    "two lengths": (translator, ([TOKENS, SHORT[0]], SHORT[1]), token_loss, {}, dict),
    "cut calls": (classifier, (TOKENS, LABELS), lambda: contrastive, {}, dict),
    "long rows": (language_model, DATA, token_loss, {"recompute": True, "positions": 5}, accuracy),
    "own metric": (small, DATA, token_loss, {}, lambda: {"weighted_metrics": [Tokens()]}),
    "padding_mask": (masked_language_model, (MASKED, TARGETS[:, :3]), token_loss, {}, dict),
    "Masking": (recurrent, (SERIES, LABELS), mse, {}, dict),
    "classifier": (classifier, (TOKENS, LABELS), mse, {}, dict),
    "gaps": (small, with_gaps(), token_loss, {}, dict),
    "ignore_class alone": (unmasked, DATA[:2], ignoring, {}, dict),
    "padding in the divisor": (unmasked, DATA, lambda: token_loss(ignore_class=3), {}, dict),
    "weights' mean": (
        unmasked,
        DATA,
        lambda: token_loss(reduction="mean_with_sample_weight"),
        {},
        dict,
    ),
    "sum": (small, (TOKENS, TARGETS, WEIGHTS / 50), lambda: token_loss(reduction="sum"), {}, dict),
    "one number": (unmasked, DATA[:2], lambda: mean_over_tokens, {"count": count_of_tokens}, dict),
}


@pytest.mark.parametrize(
    "case", spread(CASES, "cut calls", tensorflow=["padding_mask"], jax=["own metric"])
)
def test_a_kind_of_model(case):
    make, data, loss, options, metrics = CASES[case]
    model = assert_exact(make, data, 2, TRIM | options, loss, metrics=metrics)
    assert "padding is trimmed" in str(model.split)
    if keras.backend.backend() == "torch" and case != "long rows":
        assert_trimmed(model, *data)


SLICES = {"but the last": np.s_[:, :-1], "from the fourth": np.s_[:, 3:]}


@pytest.mark.parametrize("kept", spread(SLICES, "but the last"))
@pytest.mark.parametrize("options", [{}, {"positions": 5}], ids=str)
def test_outputs_that_are_sliced_keep_each_position_with_a_weight(kept, options):
    """The weights of a text that fills a width go past the outputs which that width gives."""

    def make():
        tokens = keras.Input((None,), dtype="int32")
        hidden = Shapes()(layers.Embedding(WORDS, 4, "glorot_normal")(tokens))
        return keras.Model(tokens, layers.Dense(WORDS)(hidden)[SLICES[kept]])

    def metrics():  # one that is tried, and one that is known
        iou = keras.metrics.MeanIoU(WORDS, "iou", "float32", sparse_y_pred=False)
        return {"weighted_metrics": ["accuracy"] if options else [iou]}

    is_text = np.arange(64) < np.array([8, 16, 64, 3, 32, 8, 16, 5])[:, None]
    tokens, targets = np.random.default_rng(0).integers(1, WORDS, (2, 8, 64), "int32") * is_text
    count = tokens[SLICES[kept]].shape[1]
    data = tokens, targets[:, :count], is_text[:, :count].astype("float32")
    model = assert_exact(make, data, 1, TRIM | options, metrics=metrics)
    assert min(shape[1] or 64 for shape in shapes_in(model)) < 64


@pytest.mark.filterwarnings("ignore:Layer '")
def test_a_row_with_a_weight_on_a_padded_input_is_not_trimmed():
    """A masked query attends to all positions alike, and the slice drops the outputs' mask."""

    def make():
        tokens = keras.Input((None,), dtype="int32")
        hidden = Shapes()(layers.Embedding(WORDS, 4, "glorot_normal", mask_zero=True)(tokens))
        hidden = OfMasked(mean_where_masked, lambda mask: mask)(hidden)
        return keras.Model(tokens, layers.Dense(WORDS)(hidden)[:, 1:])

    tokens, targets, weights = rows(8, 64)
    weights = np.concatenate([weights[:4, :-1], weights[4:, 1:]])
    model = assert_exact(make, (tokens, targets[:, 1:], weights), 1, TRIM)
    assert min(shape[1] or 64 for shape in shapes_in(model)) < 64


@pytest.mark.once
def test_an_empty_text_is_not_trimmed_where_the_first_position_is_pooled():
    def first(x, mask):
        places = ops.arange(ops.shape(x)[1], dtype="float32")[:, None] / 99
        return mean_where_masked(x + places, mask)[:, 0]

    tokens = TOKENS * (np.arange(17) % 4 > 0)[:, None]
    model = assert_exact(
        lambda: with_words(Shapes(), OfMasked(first)), (tokens, LABELS), 2, TRIM, mse
    )
    assert min(shape[1] or LENGTH for shape in shapes_in(model)) < LENGTH


def mean_where_masked(x, mask):
    return x * mask + 9 * ops.mean(x, 1, keepdims=True) * (1 - mask)


@on_torch
def test_auto():
    assert_trimmed(assert_exact(small, DATA, "auto", TRIM), *DATA, most=1)


class Towers(keras.Model):
    def __init__(self):
        super().__init__()
        self.tower = classifier()

    def call(self, x):
        return self.tower(x)

    @portable
    def train_step(self, data):
        def loss():
            return ops.mean(contrastive(*(self.tower(x, training=True) for x in data[:2])))

        value, gradients = value_and_gradients(loss, self.trainable_variables)
        update(self.optimizer, gradients, self.trainable_variables)
        return {"loss": value}


@on_torch
def test_the_calls_of_an_own_step_are_trimmed():
    model = assert_exact(Towers, (TOKENS, SHORT[0]), 2, TRIM, lambda: None)
    assert_trimmed(model, TOKENS, TOKENS)


class Unmasking(layers.Layer):
    """Sums over all positions. While the padding's embedding is zero, that hides nothing."""

    def call(self, x):
        return ops.sum(x, 1)

    def compute_mask(self, inputs, previous_mask):
        return None


def summing():
    words = layers.Embedding(WORDS, 4, "zeros", mask_zero=True)
    return keras.Sequential(
        [keras.Input((None,)), words, Unmasking(), layers.Dense(3, kernel_initializer="zeros")]
    )


def of_fixed_length():
    words = layers.Embedding(WORDS, 4, mask_zero=True)
    return keras.Sequential(
        [keras.Input((LENGTH,)), words, layers.Reshape((4 * LENGTH,)), layers.Dense(3)]
    )


def padded_by_name():
    inputs = {
        name: keras.Input((None,), dtype="int32", name=name) for name in ("tokens", "padding_mask")
    }
    return keras.Model(
        inputs, layers.Dense(WORDS)(Encoder()(inputs["tokens"], inputs["padding_mask"]) * 1)
    )


def regularized_pooling():
    return lambda x: layers.GlobalAveragePooling1D()(layers.ActivityRegularization(l2=1.0)(x))


class OfMasked(layers.Layer):
    """Applies a function to the vectors and their mask. The next layer gets `remask(mask)`."""

    def __init__(self, function, remask=lambda mask: None):
        super().__init__(name="culprit")
        self.function, self.remask = function, remask

    def call(self, x, mask=None):
        return self.function(x, ops.cast(mask, x.dtype)[..., None])

    def compute_mask(self, inputs, previous_mask):
        return self.remask(previous_mask)


def with_words(*middle, units=3):
    words = layers.Embedding(WORDS, 4, "glorot_normal", mask_zero=True)
    return keras.Sequential(
        [keras.Input((None,), dtype="int32"), words, *middle, layers.Dense(units)]
    )


def zeroed_maximum(x, mask):
    return ops.max(x * mask, 1)


def straight_through(x, mask):
    return ops.sum(x * mask, 1) + ops.mean(x, 1) - ops.stop_gradient(ops.mean(x, 1))


def scaled_past_100(x, mask):
    """As LongRoPE does, it changes all positions once the padded row has some length."""
    return x * ops.where(ops.cast(ops.shape(x)[1], "int32") > 100, 2.0, 1.0)


def widened(mask):
    return ops.logical_or(mask, ops.pad(mask, [(0, 0), (3, 0)])[:, :-3])


FULL = TOKENS + (TOKENS == 0)  # a lucky first batch, without any padding
BY_NAME = {"tokens": FULL, "padding_mask": np.ones_like(FULL)}
ONES = np.ones_like(WEIGHTS)
REFUSED = {
    "'unmasking.* reads the padding": (summing, "mse", (FULL, LABELS), {}),
    "'global_max.* reads the padding": (
        lambda: classifier(layers.GlobalMaxPooling1D),
        "mse",
        (FULL, LABELS),
        {},
    ),
    f"'{'multi_head' if BACKEND == 'torch' else 'attention'}.* reads the padding": (
        lambda: small(mask_zero=False, causal=False),
        token_loss(),
        (FULL, FULL, ONES),
        {},
    ),
    **{
        f"'culprit.* reads the padding|{name}": (
            lambda function=function: with_words(OfMasked(function)),
            "mse",
            (FULL, LABELS),
            {},
        )
        for name, function in {
            "a maximum of zeroed padding": zeroed_maximum,
            "a straight-through gradient": straight_through,
            "a place past the narrowest width": lambda x, mask: ops.sum(x[:, 9:10], 1),
        }.items()
    },
    "'culprit.* padded to the batch's length": (
        lambda: with_words(OfMasked(scaled_past_100, lambda mask: mask), units=WORDS),
        token_loss(),
        rows(4, 128)[:2],
        {},
    ),
    "the loss counts padded|a mask that goes past the text": (
        lambda: with_words(OfMasked(lambda x, mask: x * 1, widened), units=WORDS),
        token_loss(),
        (FULL, FULL),
        {},
    ),
    "'reshape.* needs rows of the full length": (of_fixed_length, "mse", (FULL, LABELS), {}),
    "the loss counts padded": (padded_by_name, token_loss(), (BY_NAME, FULL), {}),
    "the metric 'accuracy' counts padded": (
        unmasked,
        token_loss(),
        (FULL, FULL, ONES),
        {"metrics": ["accuracy"]},
    ),
    "adds a loss that counts": (
        lambda: classifier(regularized_pooling),
        "mse",
        (FULL, LABELS),
        {},
    ),
    "nothing marks the padding": (lambda: classifier(mask_zero=False), "mse", (FULL, LABELS), {}),
    "takes cut calls, since the loss .* The step may then read": (
        small,
        mean_over_tokens,
        (FULL, FULL),
        {},
    ),
    "takes cut calls, since .* nothing marks": (
        lambda: classifier(mask_zero=False),
        contrastive,
        (FULL, LABELS),
        {},
    ),
}
EVERYWHERE = [
    "'unmasking.* reads the padding",
    "the metric 'accuracy' counts padded",
    "'culprit.* reads the padding|a straight-through gradient",
    "'culprit.* padded to the batch's length",
]


@pytest.mark.filterwarnings("ignore:Layer '")
@pytest.mark.parametrize("cause", spread(REFUSED, *EVERYWHERE))
def test_what_reads_its_padding_is_named_before_any_update(cause):
    make, loss, data, options = REFUSED[cause]
    model = compiled(make(), "sgd", loss, FAST_MODE, **options)
    fo.split_batches(model, 2, **TRIM)
    with pytest.raises(ValueError, match=f"(?s)`trim_padding=True` cannot give.*({cause})"):
        model.train_on_batch(*data)
    assert int(model.optimizer.iterations.numpy()) == 0


class Penalised(layers.Layer):
    """Is tried at the real length, and must leave no loss, cache or stopped tensor from that."""

    def __init__(self):
        super().__init__()
        self.supports_masking = True

    def call(self, x):
        self.add_loss(ops.sum(x[:, 0] ** 2, 1) / 99)
        return x * ops.stop_gradient(ops.cos(ops.arange(ops.shape(x)[1], dtype="float32")))[:, None]


@pytest.mark.filterwarnings("ignore:Layer '")
def test_a_maximum_after_a_relu_and_a_stopped_gradient_of_the_text_are_served():
    def make():
        stop = OfMasked(lambda x, mask: zeroed_maximum(x + ops.stop_gradient(x), mask))
        return with_words(Penalised(), layers.Dense(4, "relu"), stop)

    model = assert_exact(make, (rows(17, 128)[0], LABELS), 2, TRIM, mse)
    assert "padding is trimmed" in str(model.split)


@pytest.mark.once
@pytest.mark.parametrize("masks", [True, False], ids=["mask", "no mask"])
@pytest.mark.parametrize("has_weights", [True, False], ids=["weights", "no weights"])
@pytest.mark.parametrize("ignored", [None, 0])
@pytest.mark.parametrize("argument", ["metrics", "weighted_metrics", None])
def test_what_is_known_of_keras_s_losses_and_metrics_is_what_a_trial_finds(
    masks, has_weights, ignored, argument, monkeypatch
):
    def outcome():
        model = keras.Sequential([layers.Embedding(WORDS, 4, mask_zero=masks), layers.Dense(WORDS)])
        metrics = {argument: ["accuracy"]} if argument else {}
        compiled(model, "sgd", token_loss(ignore_class=ignored), "eager", **metrics)
        fo.split_batches(model, 17, **TRIM)
        try:
            model.train_on_batch(*DATA[: 2 + has_weights])
        except ValueError as error:
            return str(error)
        plan = hooks_of(model).splitter.reporter.main.plan
        return [x[:2] for x in plan.padding.sources], [x.obeys for x in plan.scores.metrics]

    known = outcome()
    monkeypatch.setattr("fused_optimizers.splitting.positions.metrics._is_known", lambda *_: False)
    monkeypatch.setattr(Scores, "counting_padding", lambda *_: None)
    assert known == outcome()


@pytest.mark.backends("jax")
@pytest.mark.parametrize(("size", "widths"), [(2, {32, 64, 128}), (8, {16, 32, 64, 128})])
def test_a_width_that_would_save_little_is_not_compiled(size, widths):
    model = keras.Sequential(
        [layers.Embedding(WORDS, 4, mask_zero=True), Shapes(), layers.Dense(3)]
    )
    fo.split_batches(compiled(model, "sgd", "mse", FAST_MODE), size, **TRIM)
    model.train_on_batch(rows(4 * size, 128)[0], np.zeros((4 * size, 128, 3)))
    assert {shape[1] for shape in shapes_in(model)} == widths


@pytest.mark.backends("jax")
def test_a_training_metric_counts_the_padding_on_jax():
    """There, stock Keras drops the outputs' mask before it updates the metrics."""
    model = compiled(small(), "sgd", token_loss(), FAST_MODE, metrics=["accuracy"])
    fo.split_batches(model, 2, **TRIM)
    with pytest.raises(ValueError, match="the metric 'accuracy' counts padded"):
        model.train_on_batch(TOKENS, TARGETS)


@pytest.mark.backends("tensorflow")
def test_a_graph_runs_one_width_at_a_time_and_keeps_no_zeros_for_each():
    import tensorflow as tf

    waiting = Waiting()
    model = keras.Sequential([layers.Embedding(50, 4, mask_zero=True), waiting, layers.Dense(50)])
    model.build((None, None))
    tokens = (np.arange(64) < np.array([5, 5, 20, 20, 64, 64])[:, None]).astype("int32")
    fo.split_batches(compiled(model, "sgd", token_loss(), "graph"), 1, **TRIM)
    assert waiting.most_at_once(lambda: model.train_on_batch(tokens, tokens)) == 1
    graph = tf.function(model.train_step).get_concrete_function((tokens, tokens)).graph
    nodes = (node for x in graph.as_graph_def().library.function for node in x.node_def)
    constants = (node.attr["value"].tensor for node in nodes if node.op == "Const")
    assert [4, 50] not in ([dim.size for dim in x.tensor_shape.dim] for x in constants)
