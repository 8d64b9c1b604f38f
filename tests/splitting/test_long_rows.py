"""`recompute` and `positions` give stock Keras's weights and logs."""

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
from helpers.splitting import compiled, ignore_little_saving
from helpers.support import BACKEND, FAST_MODE, KERAS, MODES, in_halves, spread
from keras import layers, ops

import fused_optimizers as fo
from fused_optimizers.backends import MemoryEstimator

DATA = TOKENS, TARGETS, WEIGHTS = rows(6)
IMAGES = tuple(
    np.random.default_rng(0).normal(size=s).astype("float32") for s in ((6, 6, 6, 2), (6, 2))
)
BOTH = {"recompute": True, "positions": 5}
on_torch = pytest.mark.backends("torch")


def runs_in_one_step(layer, model, x, y):
    """The calls of a layer in an eager step, after the checks."""
    model.train_on_batch(x, y)
    layer.seen().clear()
    model.train_on_batch(x, y)
    return layer.seen()


def test_both_options_with_padding_weights_a_metric_and_validation():
    model = assert_exact(
        language_model, DATA, 2, BOTH, batch=5, metrics=accuracy, validation_data=DATA
    )
    assert "Recomputed: 'block_0' (Block), 'block_1' (Block)." in str(model.split)
    assert "5 positions at a time: 'projection' (Dense), 'logits'" in str(model.split)
    assert max(shape[0] * shape[1] for shape in model.get_layer("logits").seen() if shape[1]) <= 5


@on_torch
def test_each_block_runs_twice():
    model = assert_exact(language_model, DATA, 6, {"recompute": True})
    assert len(runs_in_one_step(model.get_layer("block_0").shapes, model, TOKENS, TARGETS)) == 2


@on_torch
def test_the_checks_keep_no_row_s_activations(monkeypatch):
    import torch

    graphs, call = [], Shapes.call

    def noting(self, x):
        graphs.append(x.requires_grad and torch.is_grad_enabled() and not x.is_meta)
        return call(self, x)

    model = compiled(keras.Model(*trunk(depth=2)), "sgd", token_loss(), "eager")
    fo.split_batches(model, 1, recompute=True, trim_padding=True)
    monkeypatch.setattr(Shapes, "call", noting)
    model.train_on_batch(TOKENS[3:4], TARGETS[3:4] % 8)
    assert sum(graphs) == 2  # each block's second run


def test_dropout_s_masks_are_replayed():
    """In one part, the seeds give the masks that they give unsplit."""
    assert_exact(lambda: language_model(dropout=0.5, heads=True), DATA, 6, {"recompute": True})


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.words, self.blocks = layers.Embedding(WORDS, 8), [Block(), Block()]
        self.dense = layers.Dense(WORDS)

    def call(self, x):
        x = self.words(x)
        for block in self.blocks:
            x = block(x)
        return self.dense(x)


class OwnStep(Subclassed):
    @portable
    def train_step(self, data):
        x, y = data

        def loss():
            return self.compute_loss(x, y, self(x, training=True))

        value, gradients = value_and_gradients(loss, self.trainable_variables)
        update(self.optimizer, gradients, self.trainable_variables)
        return {"loss": value}


def test_blocks_are_found_in_a_subclassed_model_with_its_own_step():
    def make():
        model = OwnStep()
        model(TOKENS)
        return model

    model = assert_exact(make, DATA[:2], 4, {"recompute": True})
    assert model.split.whole_batch_loss and str(model.split).count("(Block)") == 2


@on_torch
def test_blocks_are_found_in_a_nested_model_and_a_list_names_them():
    def make():
        tokens = keras.Input((None,), dtype="int32")
        return keras.Model(tokens, layers.Dense(WORDS)(keras.Model(*trunk(), name="inner")(tokens)))

    model = assert_exact(make, DATA, 2, BOTH)
    assert "'block_0' (Block), 'block_1' (Block)." in str(model.split)
    first, second = (model.get_layer("inner").get_layer(f"block_{i}") for i in (0, 1))
    fo.split_batches(model, 6, recompute=[second])
    runs = [len(runs_in_one_step(x.shapes, model, TOKENS, TARGETS)) for x in (first, second)]
    assert runs == [1, 2]


def resnet(*middle):
    images = keras.Input((6, 6, 2))
    x = layers.Conv2D(4, 1)(images)
    for i in range(2):
        y = layers.BatchNormalization(momentum=0.5, name=f"norm_{i}")(x)
        y = layers.Conv2D(4, 3, padding="same")(Shapes(name=f"probe_{i}")(ops.tanh(y)))
        x = layers.Add(name=f"add_{i}")([x, y])
    x = layers.GlobalAveragePooling2D()(x)
    for layer in middle:
        x = layer(x)
    return keras.Model(images, layers.Dense(2)(x))


@pytest.mark.parametrize("mode", MODES[-1:])
def test_a_resnet_gets_the_whole_batch_s_statistics_without_passes(mode):
    model = assert_exact(resnet, IMAGES, 4, {"recompute": True}, lambda: "mse", mode, batch=4)
    assert "to 'add_0', 'norm_1' to 'add_1'." in str(model.split) and "passes=" not in str(
        model.split
    )
    if mode == "eager":
        first = (x[:4] for x in IMAGES)
        assert runs_in_one_step(model.get_layer("probe_1"), model, *first) == [(4, 6, 6, 4)] * 2


@pytest.mark.once
def test_recompute_beside_passes():
    assert_exact(resnet, IMAGES, 4, {"recompute": True}, lambda: "mse")


class Counting(layers.Layer):
    """Mixes rows, adds a loss, and counts its calls in a weight that its output reads."""

    def build(self, shape):
        self.calls = self.add_weight((), "ones", trainable=False)
        self.dense = layers.Dense(8)
        self.dense.build(shape)

    def call(self, x):
        x = ops.tanh(self.dense(x - ops.mean(x, 0)) * (self.calls + 0))
        self.calls.assign_add(0.5)
        self.add_loss(ops.mean(x) ** 2)
        return x


@ignore_little_saving
@pytest.mark.backends("jax", "torch")
def test_a_block_s_state_advances_once():
    def make():
        return keras.Sequential(
            [*language_model(depth=0).layers[:2], Counting(), Counting(), layers.Dense(WORDS)]
        )

    model = assert_exact(make, DATA, 2, BOTH)
    assert str(model.split).count("(Counting), ") == 1 and "keep their" not in str(model.split)


@pytest.mark.backends("torch", "jax")
def test_a_block_that_reads_a_tensor_from_outside_keeps_its_activations():
    class Reader(layers.Layer):
        def call(self, x):
            return ops.tanh(x + self.source())

    class Model(Subclassed):
        def __init__(self):
            super().__init__()
            self.blocks = [Reader(), Reader()]

        def call(self, x):
            x = first = self.words(x)
            for block in self.blocks:
                vars(block)["source"] = lambda: first
                x = block(x)
            return self.dense(x)

    with pytest.warns(fo.AccumulationWarning, match="keep their activations, since 'reader"):
        assert_exact(Model, DATA, 2, {"recompute": True})


class Tied(layers.Layer):
    def __init__(self, words):
        super().__init__()
        self.words, self.supports_masking = words, True

    def call(self, x):
        return ops.matmul(x, ops.transpose(self.words.embeddings))


def tied_and_capped():
    tokens, x = trunk(depth=2)
    words = keras.Model(tokens, x).get_layer("words")
    return keras.Model(tokens, ops.tanh(Tied(words)(layers.LayerNormalization()(x)) / 2) * 2)


def with_lora():
    model = language_model()
    for layer in model._flatten_layers():
        if isinstance(layer, layers.Dense):
            layer.enable_lora(2)
    return model


def ignoring(**options):
    return lambda: token_loss(ignore_class=0, **options)


def unmasked():
    return language_model(mask_zero=False)


CASES = {
    "tied and capped": (tied_and_capped, DATA, token_loss, {}),
    "one number": (unmasked, DATA[:2], lambda: mean_over_tokens, {"count": count_of_tokens}),
    "ignore_class": (unmasked, DATA[:2], ignoring(), {}),
    "softmax": (
        lambda: language_model(layers.Activation("softmax")),
        DATA,
        # Before 3.15, Keras's own gradient is NaN at a position that ignores probabilities.
        lambda: token_loss(from_logits=False, ignore_class=0 if KERAS >= (3, 15) else None),
        {},
    ),
    "cut calls": (language_model, DATA, token_loss, {"whole_batch_loss": True}),
    "lora": (with_lora, DATA, token_loss, {}),
    "sum": (language_model, (TOKENS, TARGETS, WEIGHTS / 50), ignoring(reduction="sum"), {}),
    "weights' mean": (unmasked, DATA, ignoring(reduction="mean_with_sample_weight"), {}),
}


@pytest.mark.parametrize(
    "case", spread(CASES, tensorflow=["softmax", "cut calls"], jax=["one number"])
)
def test_a_head_and_its_loss(case):
    make, data, loss, options = CASES[case]
    model = assert_exact(make, data, 4, BOTH | options, loss, metrics=accuracy)
    assert "5 positions at a time" in str(model.split)


@pytest.mark.parametrize("kind", in_halves(["mixed_bfloat16", "int8"]))
def test_lower_precision_gives_the_step_that_it_gives_unsplit(kind):
    keras.config.set_dtype_policy("float32" if kind == "int8" else kind)
    steps = []
    for split in (False, True):
        keras.utils.set_random_seed(1)
        model = with_lora()
        if kind == "int8":
            for i in (0, 1):
                model.get_layer(f"block_{i}").dense.quantize("int8")
        compiled(model, keras.optimizers.SGD(1.0), token_loss(), FAST_MODE)
        if split:
            fo.split_batches(model, 6, **BOTH)
        flat = lambda: np.concatenate([np.ravel(v.numpy()) for v in model.trainable_weights])  # noqa: B023, E731
        start = flat()
        model.train_on_batch(TOKENS, TARGETS)
        steps.append(flat() - start)
    rounding = 1e-4 if kind == "int8" else 2 * 2.0**-7
    assert np.linalg.norm(steps[1] - steps[0]) < rounding * np.linalg.norm(steps[0])


class OverPositions(layers.Layer):
    def call(self, x):
        return ops.softmax(x, axis=1)


class OverRows(layers.Layer):
    def call(self, x):
        return x - ops.mean(x, 0)


class OwnLoss(keras.Model):
    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        return ops.mean(y_pred)


REFUSED = {
    "only a Functional or Sequential": (Subclassed, {}),
    "'over_positions.*does not go position by position": (
        lambda: language_model(OverPositions()),
        {},
    ),
    "'over_rows.*does not go position by position": (lambda: language_model(OverRows()), {}),
    "one output, of the shape": (lambda: language_model(layers.GlobalMaxPooling1D()), {}),
    "own `compute_loss`": (lambda: OwnLoss((model := language_model()).input, model.output), {}),
    "'mean_over_tokens' gives one number": (language_model, {"loss": mean_over_tokens}),
    "the loss 'lambda' does not go": (
        language_model,
        {"loss": lambda y, p: ops.cumsum(p[..., 0], 1)},
    ),
    "the loss 'lambda' gives \\(1, 4, 11\\) values": (language_model, {"loss": lambda y, p: p}),
}


@pytest.mark.once
@pytest.mark.filterwarnings("ignore:Layer 'over")
@pytest.mark.parametrize("cause", REFUSED)
def test_what_positions_cannot_serve_is_named(cause):
    make, options = REFUSED[cause]
    model = make()
    model.compile("sgd", **{"loss": token_loss()} | options)
    fo.split_batches(model, 2, positions=5)
    remedy = r"\. [A-Z].*\. Or leave `positions` out"
    with pytest.raises(
        ValueError, match=f"`positions=5` cannot serve this model: .*{cause}.*{remedy}"
    ):
        model.train_on_batch(TOKENS, TARGETS)
    assert int(model.optimizer.iterations.numpy()) == 0


@pytest.mark.once
def test_a_count_that_does_not_fit_the_loss_is_refused():
    model = compiled(unmasked(), "sgd", mean_over_tokens, FAST_MODE)
    fo.split_batches(model, 2, positions=5, count=lambda x, y, p, w: ops.shape(y)[0])
    with pytest.raises(ValueError, match="gives one number"):
        model.train_on_batch(TOKENS, TARGETS + 1 - (TARGETS > 0))


@pytest.mark.once
@pytest.mark.parametrize(
    "options",
    [
        {"recompute": 1},
        {"recompute": [layers.Dense(1)]},
        {"positions": 0},
        {"positions": True},
        {"trim_padding": 1},
    ],
    ids=str,
)
def test_a_bad_argument_is_named(options):
    with pytest.raises(ValueError, match=f"`{next(iter(options))}` must be .* Received"):
        fo.split_batches(language_model(), 2, **options)


def fitting_only_with(monkeypatch, needs):
    """Let "auto" see `needs(size, whether blocks are recomputed)` bytes, and a limit of 1e15."""

    def need(self, size, room):
        plan = self._setting.sampled_step.args[0]
        return needs(size, bool(plan.blocks))

    monkeypatch.setattr(MemoryEstimator, "need", need)


@pytest.mark.backends("torch", "jax")
def test_auto_turns_both_on_when_one_row_does_not_fit(monkeypatch):
    fitting_only_with(monkeypatch, lambda size, recomputes: 0 if recomputes and size < 3 else 1e15)
    model = assert_exact(language_model, DATA, "auto", {})
    assert "Recomputed" in str(model.split) and "128 positions" in str(model.split)


@pytest.mark.parametrize("fits", [True, pytest.param(False, marks=on_torch)])
def test_auto_prefers_the_whole_batch_to_passes(monkeypatch, fits):
    fitting_only_with(monkeypatch, lambda size, on: 0 if size < 4 or (on and fits) else 1e15)
    model = assert_exact(resnet, IMAGES, "auto", {}, lambda: "mse")
    assert (model.split.micro_batch_size == 6) == ("Recomputed" in str(model.split)) == fits


@pytest.mark.backends("jax")
@pytest.mark.cpu
def test_xla_keeps_the_two_runs_apart():
    """XLA's own plan of the step must shrink. With `jax.checkpoint` alone it does not."""
    length = 16 * LENGTH
    tokens = np.ones((1, length), "int32")

    def need(**options):
        model = compiled(language_model(depth=6), "sgd", token_loss(), FAST_MODE)
        fo.split_batches(model, 1, **options), model.train_on_batch(tokens, tokens)
        import jax

        groups = model.trainable_variables, model.non_trainable_variables
        groups += model.optimizer.variables, model.metrics_variables
        state = tuple([v.value for v in group] for group in groups)
        step = jax.jit(model.train_step).lower(state, (tokens, tokens)).compile()
        return step.memory_analysis().temp_size_in_bytes

    assert BACKEND == "jax" and need(recompute=True) < need() / 2


class Norm(layers.Layer):
    def build(self, shape):
        self.scale = self.add_weight(shape[-1:], "ones")

    def call(self, x):
        return x * ops.rsqrt(ops.mean(x**2, -1, keepdims=True) + 1) * self.scale


class Normed(layers.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.norms, self.dense = [Norm() for _ in range(4)], layers.Dense(8, "tanh")

    def call(self, x):
        return x + self.norms[3](self.norms[2](self.dense(self.norms[1](self.norms[0](x)))))


@on_torch
@pytest.mark.parametrize("depth", [1, 2])
def test_a_block_s_norms_are_not_taken_for_the_blocks(depth):
    def make():
        tokens, x = trunk(mask_zero=False, depth=0)
        for i in range(depth):
            x = Normed(name=f"normed_{i}")(x)
        backbone = keras.Model(tokens, x)
        return keras.Model(tokens, layers.Dense(WORDS)(backbone(tokens)))

    model = assert_exact(make, DATA, 2, {"recompute": True})
    names = ", ".join(f"'normed_{i}' (Normed)" for i in range(depth))
    assert f"Recomputed: {names}." in str(model.split)
