"""`positions` with any metric and with slices, and the positions at which the head runs."""

import keras
import numpy as np
import pytest
from helpers.language import (
    LENGTH,
    WORDS,
    assert_exact,
    language_model,
    rows,
    token_loss,
    trunk,
)
from helpers.splitting import SETTINGS, compiled, traced_modes
from helpers.support import BACKEND, FAST_MODE, KERAS, assert_same_training, in_halves, spread
from keras import layers, ops

import fused_optimizers as fo

DATA = TOKENS, TARGETS, WEIGHTS = rows(6)
# The first half of each row is a prompt.
ANSWERS = WEIGHTS * (np.arange(LENGTH) >= (WEIGHTS > 0).sum(1, keepdims=True) // 2)
FIVE = {"positions": 5}
on_torch = pytest.mark.backends("torch")


def plain():
    return language_model(mask_zero=False, depth=1)


def masked():
    return language_model(depth=1)


def entropy(y, logits):
    return keras.losses.sparse_categorical_crossentropy(y, logits, True)


def is_right(y, logits):
    return ops.cast(ops.argmax(logits, -1) == ops.cast(y, "int32"), "float32")


class MeanPerplexity(keras.metrics.Mean):
    """Gains each row's mean."""

    def update_state(self, y_true, y_pred, sample_weight=None):
        super().update_state(entropy(y_true, y_pred), sample_weight)

    def result(self):
        return ops.exp(super().result())


class TokenPerplexity(keras.metrics.Metric):
    """Gains sums over the tokens that are not 0, and counts them in an integer."""

    def __init__(self):
        super().__init__(name="of_tokens")
        self.total = self.add_variable((), "zeros")
        self.count = self.add_variable((), "zeros", "int32")

    def update_state(self, y_true, y_pred, sample_weight=None):
        is_text = ops.cast(y_true != 0, "float32")
        self.total.assign_add(ops.sum(entropy(y_true, y_pred) * is_text))
        self.count.assign_add(ops.cast(ops.sum(is_text), "int32"))

    def result(self):
        return ops.exp(self.total / ops.cast(self.count, "float32"))


def right_in_each_row(y, logits):
    return ops.mean(is_right(y, logits), 1)


def iou():
    return keras.metrics.MeanIoU(WORDS, "iou", sparse_y_pred=False)


METRICS = {
    "weighted": (plain, DATA, lambda: {"weighted_metrics": [MeanPerplexity(), iou()]}),
    "unweighted": (masked, DATA, lambda: {"metrics": [TokenPerplexity(), iou(), "accuracy"]}),
    "masked": (masked, DATA[:2], lambda: {"metrics": [is_right, MeanPerplexity()]}),
    "a row's mean": (plain, DATA, lambda: {"metrics": [right_in_each_row]}),
    "rows' weights": (
        plain,
        (TOKENS, TARGETS, WEIGHTS[:, :1]),
        lambda: {"weighted_metrics": [MeanPerplexity(), "accuracy"]},
    ),
}


@pytest.mark.parametrize("whole", [False, pytest.param(True, marks=on_torch)])
@pytest.mark.parametrize(
    "case", spread(METRICS, "weighted", tensorflow=["unweighted"], jax=["masked"])
)
def test_a_metric_that_adds_up_over_positions(case, whole):
    make, data, metrics = METRICS[case]
    split = FIVE | ({"whole_batch_loss": True} if whole else {})
    assert_exact(make, data, 4, split, metrics=metrics, validation_data=data)


@on_torch
def test_a_mean_weighs_batches_of_different_lengths_by_their_rows():
    logs = []
    for split in (False, True):
        keras.utils.set_random_seed(1)
        model = compiled(plain(), "sgd", token_loss(), "eager", metrics=[MeanPerplexity()])
        if split:
            fo.split_batches(model, 2, **FIVE)
        batches = iter([(TOKENS[:, :3], TARGETS[:, :3]), (TOKENS[:2], TARGETS[:2])])
        logs.append(model.evaluate((x for x in batches), steps=2, verbose=0))
    assert logs[1] == pytest.approx(logs[0], rel=1e-5)


class Worst(keras.metrics.Metric):
    def __init__(self):
        super().__init__(name="worst")
        self.value = self.add_variable((), "zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.value.assign(ops.maximum(self.value, ops.max(entropy(y_true, y_pred))))

    def result(self):
        return self.value


class Latest(Worst):
    def update_state(self, y_true, y_pred, sample_weight=None):
        self.value.assign(ops.sum(entropy(y_true, y_pred)))


def over_text(blank, axis):
    def mean(y, logits):
        is_text = ops.cast(y != blank, "float32")
        return ops.divide_no_nan(
            ops.sum(is_right(y, logits) * is_text, axis), ops.sum(is_text, axis)
        )

    return lambda: mean


NO_SUMS = {
    "a maximum": Worst,
    "the latest batch": Latest,
    "a whole row": lambda: lambda y, logits: ops.min(is_right(y, logits), 1),
    "the first positions": lambda: lambda y, logits: is_right(y, logits)[:, :40],
    "the next position": lambda: lambda y, logits: is_right(y[:, 1:], logits[:, :-1]),
    "a batch's text": over_text(0, None),
    "a row's text": over_text(0, 1),
    "a row's text, padded with 1": over_text(1, 1),
    "a row's text, padded with -100": over_text(-100, 1),
}


@pytest.mark.once
@pytest.mark.parametrize("case", NO_SUMS)
def test_a_metric_that_does_not_add_up_is_refused_with_a_remedy(case):
    model = compiled(plain(), "sgd", token_loss(), FAST_MODE, metrics=[NO_SUMS[case]()])
    fo.split_batches(model, 2, **FIVE)
    with pytest.raises(ValueError, match=r"the metric .* a value for each position"):
        model.train_on_batch(TOKENS, TARGETS + (TARGETS == 0) * 5)


def after_the_head(*steps):
    def make():
        tokens, x = trunk(depth=1)
        x = layers.Dense(WORDS)(x)
        for step in steps:
            x = step(x)
        return keras.Model(tokens, x)

    return make


SLICES = {
    "a slice": (after_the_head(lambda x: x[:, 4:, :]), np.s_[4:]),
    "a function": (after_the_head(lambda x: layers.Lambda(lambda z: z[:, :-1])(x)), np.s_[1:]),
    "two, around a layer": (
        after_the_head(lambda x: x[:, ::2], ops.tanh, lambda x: layers.Cropping1D((1, 2))(x)),
        np.s_[:5],
    ),
}


@pytest.mark.filterwarnings("ignore:Layer .* does not support masking")
@pytest.mark.parametrize("case", in_halves(SLICES))
def test_positions_that_are_selected_after_the_head(case):
    make, kept = SLICES[case]
    model = assert_exact(make, (TOKENS, TARGETS[:, kept], WEIGHTS[:, kept]), 4, FIVE)
    assert "5 positions at a time" in str(model.split)


@pytest.mark.once
@pytest.mark.filterwarnings("ignore:Layer .* does not support masking")
@pytest.mark.parametrize(
    "function",
    [
        lambda z: z[:, 1:] - z[:, :-1],
        lambda z: ops.clip(z[:, 1:], -30, 30),
        lambda z: ops.flip(z[:, 1:], -1),
    ],
)
def test_a_slice_that_does_more_is_refused(function):
    model = compiled(after_the_head(layers.Lambda(function))(), "sgd", token_loss(), FAST_MODE)
    fo.split_batches(model, 2, **FIVE)
    with pytest.raises(ValueError, match="does not go position by position"):
        model.train_on_batch(TOKENS, TARGETS[:, 1:])


def own_mask(y, logits):
    return keras.losses.sparse_categorical_crossentropy(y, logits, True, ignore_class=0)


def ignoring():
    return token_loss(ignore_class=0)


TEXT, ALL, PROMPTED = (WEIGHTS > 0).sum(), WEIGHTS.size, (TOKENS, TARGETS, ANSWERS)
# The positions that a metric without sample weights counts. Before 3.12 it reads no mask.
SEEN = TEXT if KERAS >= (3, 12) else ALL
# The model, its data, its loss, its metrics, and the positions at which its head must run.
NEEDS = {
    "weights": (plain, PROMPTED, token_loss, {}, (ANSWERS > 0).sum()),
    "weights and a mask": (masked, PROMPTED, token_loss, {}, (ANSWERS > 0).sum()),
    "a mask": (masked, DATA[:2], token_loss, {}, TEXT),
    "ignore_class": (plain, DATA[:2], ignoring, {}, TEXT),
    "a weighted metric": (plain, DATA, token_loss, {"weighted_metrics": [MeanPerplexity]}, TEXT),
    "a metric of the prompt": (masked, PROMPTED, token_loss, {"metrics": ["accuracy"]}, SEEN),
    "a metric of the same text": (plain, DATA[:2], ignoring, {"metrics": [TokenPerplexity]}, TEXT),
    "a metric of all": (plain, DATA, token_loss, {"metrics": [MeanPerplexity]}, ALL),
    "one without weights": (plain, DATA, token_loss, {"weighted_metrics": [TokenPerplexity]}, ALL),
    "a loss with its own mask": (plain, DATA[:2], lambda: own_mask, {}, 2 * ALL),
}  # fmt: skip


@on_torch
@pytest.mark.parametrize("optimizer", ["stock", "ours"])
@pytest.mark.parametrize("case", NEEDS)
def test_the_head_runs_once_and_only_where_it_counts(case, optimizer):
    make, data, loss, metrics, positions = NEEDS[case]

    def made():
        return {k: [x() if isinstance(x, type) else x for x in xs] for k, xs in metrics.items()}

    ours = fo.SGDAccumulated(1, **SETTINGS) if optimizer == "ours" else None
    model = assert_exact(make, data, 4, FIVE, loss, metrics=made, optimizer=ours)
    (seen := model.get_layer("logits").seen()).clear()
    model.train_on_batch(*data)
    assert sum(shape[1] for shape in seen) == positions


class Counted(layers.Layer):
    """Counts the positions at which a compiled step really runs it."""

    supports_masking = True

    def __init__(self):
        super().__init__(name="counted")
        vars(self)["note"], vars(self)["total"] = (seen := []).append, lambda: sum(seen)

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        if BACKEND == "jax":
            import jax

            jax.debug.callback(lambda z: self.note(z.shape[1]), x)
            return x * 1
        import tensorflow as tf

        tf.py_function(lambda size: self.note(int(size)), [tf.shape(x)[1]], [])
        return x * 1


@pytest.mark.backends("jax", "tensorflow")
def test_a_compiled_step_follows_each_batch_s_weights_without_compiling_again():
    model = compiled(
        language_model(Counted(), mask_zero=False, depth=0), "sgd", token_loss(), FAST_MODE
    )
    fo.split_batches(model, 6, positions=8)
    counted, traces = model.get_layer("counted"), model.get_layer("logits").seen()
    model.train_on_batch(*DATA)
    runs, compiled_once = [], len(traces)
    for count in (3, 40, ALL):
        weights, before = (np.arange(ALL) < count).reshape(WEIGHTS.shape), counted.total()
        model.train_on_batch(TOKENS, TARGETS, weights.astype("float32"))
        runs.append(counted.total() - before)
    # On JAX, the counter keeps the compiler from dropping the run that only finds the weight.
    assert runs == [(1 + (BACKEND == "jax")) * x for x in (8, 40, ALL)]
    assert len(traces) == compiled_once


@traced_modes
@pytest.mark.default_flags
def test_micro_batches_with_no_few_and_all_positions_and_a_short_batch(mode):
    weights = ANSWERS.copy()
    weights[:2], weights[2:4] = 0, 1
    loss = lambda: token_loss(reduction="mean_with_sample_weight")  # noqa: E731
    metrics, ours = METRICS["weighted"][2], fo.SGDAccumulated(1, **SETTINGS)
    assert_exact(plain, (TOKENS, TARGETS, weights), 2, FIVE, loss, mode, 5, metrics, optimizer=ours)


SCALED = {
    "a factor": lambda kind, *k: kind(*k, **SETTINGS, loss_scale_factor=64.0),
    "a dynamic scale": lambda kind, *k: keras.optimizers.LossScaleOptimizer(
        kind(*k, **SETTINGS), 16.0, 1
    ),
}


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("case", spread(SCALED, "a dynamic scale"))
def test_a_scaled_and_weighted_loss(case, whole):
    optimizers = SCALED[case](fo.SGDAccumulated, 1), SCALED[case](keras.optimizers.SGD)
    split, weight = FIVE | {"whole_batch_loss": whole or None}, lambda: {"loss_weights": [3.0]}
    assert_exact(
        masked, DATA, 4, split, metrics=weight, optimizer=optimizers[0], stock=optimizers[1]
    )


@on_torch
def test_the_loss_s_scale_keeps_a_float16_head_s_gradient():
    """Without the scale, gradients of 1e-8 would be zeros in float16."""
    keras.config.set_dtype_policy("mixed_float16")
    steps = []
    for split in (False, True):
        keras.utils.set_random_seed(1)
        model = compiled(language_model(depth=0), keras.optimizers.SGD(1e6), token_loss(), "eager")
        if split:
            fo.split_batches(model, 6, **FIVE)
        model.train_on_batch(TOKENS, TARGETS, WEIGHTS * 1e-7)
        steps.append(model.get_layer("projection").bias.numpy())
    assert np.linalg.norm(steps[1] - steps[0]) < 0.01 * np.linalg.norm(steps[0])


@on_torch
def test_a_head_that_makes_its_own_mask():
    class Hiding(layers.Layer):
        def compute_mask(self, inputs, previous_mask=None):
            return inputs[..., 0] > inputs[..., 1]

        def call(self, x):
            return x * 1

    assert_exact(lambda: language_model(Hiding(), depth=0), DATA, 4, FIVE)


@on_torch
def test_a_head_of_torch_s_own():
    import torch

    def make():
        tokens, x = trunk(mask_zero=False, depth=0)
        linear = layers.TorchModuleWrapper(
            torch.nn.Linear(8, WORDS), output_shape=(None, None, WORDS)
        )
        return keras.Model(tokens, linear(x))

    model, seen = assert_exact(make, DATA, 4, FIVE, optimizer=fo.SGDAccumulated(1, **SETTINGS)), []
    model.layers[-1].module.register_forward_hook(lambda _, __, x: seen.append(x.shape[1]))
    model.train_on_batch(*DATA)
    assert sum(seen) == TEXT


@pytest.mark.backends("tensorflow")
def test_a_head_that_reads_tensorflow_s_variable_itself():
    import tensorflow as tf

    class Direct(layers.Layer):
        def build(self, shape):
            kernel = self.add_weight((8, WORDS)).value
            vars(self)["product"] = lambda x: tf.matmul(x, kernel)

        def compute_output_shape(self, shape):
            return (*shape[:-1], WORDS)

        def call(self, x):
            return self.product(x)

    def make():
        tokens, x = trunk(mask_zero=False, depth=0)
        return keras.Model(tokens, Direct()(x))

    assert_exact(make, DATA, 4, FIVE)


@on_torch
def test_all_three_options_beside_8_bit_state():
    """SGD's first update uses its gradient before that is packed, so it is the stock one."""
    ours = fo.SGDAccumulated(1, **SETTINGS, state_bits=8)
    models = []
    for optimizer in (ours, keras.optimizers.SGD(**SETTINGS)):
        keras.utils.set_random_seed(1)
        tokens, x = trunk(depth=2)
        wide = layers.Dense(WORDS)(layers.Dense(1024, "tanh")(x))
        models.append(compiled(keras.Model(tokens, wide), optimizer, token_loss(), "eager"))
    start = models[0].get_weights()
    fo.split_batches(models[0], 2, recompute=True, positions=5, trim_padding=True)
    for model in models:
        model.train_on_batch(*DATA)
    assert any("int8" in v.dtype for v in ours.variables)
    assert_same_training(*(model.get_weights() for model in models), start)


@pytest.mark.parametrize("whole", [None, True])
def test_a_window_of_batches_with_uneven_answers(whole):
    def trained(optimizer, batch_size, split):
        keras.utils.set_random_seed(1)
        model = compiled(masked(), optimizer, token_loss(), FAST_MODE)
        start = model.get_weights()
        if split:
            fo.split_batches(model, 2, **FIVE, whole_batch_loss=whole)
        model.fit(*PROMPTED[:2], batch_size, sample_weight=ANSWERS, shuffle=False, verbose=0)
        return model.get_weights(), start

    ours, _ = trained(fo.SGDAccumulated(2, 0.5), 3, True)
    assert_same_training(ours, *trained(keras.optimizers.SGD(0.5), 6, False))
