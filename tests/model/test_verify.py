"""`verify`: one model for each cause, clean models, and no trace left. And `match_batch_norm`."""

import gc
import re
import tracemalloc

import keras
import numpy as np
import pytest
from helpers.support import (
    BACKEND,
    BACKENDS,
    assert_identical,
    fit,
    flat,
    in_halves,
    mlp,
    padded_text,
    regression,
    tagger,
    values,
)
from helpers.weighing import Penalty, Subclassed, two_heads
from keras import layers, ops

import fused_optimizers as fo

X, Y = regression(16)
TOKENS, TAGS = padded_text(16)


class Centre(layers.Layer):
    def call(self, x):
        return x - ops.mean(x, axis=0)


class Sampling(layers.Layer):
    """Noise that ignores `training`, from the global generator or its own."""

    def __init__(self):
        super().__init__()
        self.seeds = keras.random.SeedGenerator(3)

    def call(self, x):
        return x + keras.random.normal(ops.shape(x), stddev=0.3, seed=self.seeds)


class BatchWide(Subclassed):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return ops.mean(ops.square(ops.mean(y_pred - y, axis=0)))


def contrastive(y, y_pred):
    scores = y_pred @ ops.transpose(y)
    return ops.logsumexp(scores, axis=1) - ops.sum(y_pred * y, axis=1)


def adam(**options):
    return fo.AdamAccumulated(4, **options)


def built_in():
    """Keras's own accumulation, which counts micro-batches equally."""
    return keras.optimizers.SGD(1.0, gradient_accumulation_steps=4)


def weighed(model):
    fo.weigh_batches(model)
    return model


def recurrent():
    model = keras.Sequential(
        [
            keras.Input((6,), dtype="int32"),
            layers.Embedding(9, 4, mask_zero=True),
            layers.GRU(4, dropout=0.5, recurrent_dropout=0.5),
            layers.Dense(2),
        ]
    )
    model.compile(adam(), "mse")
    return model


def attention():
    inputs = keras.Input((5,))
    hidden = layers.Dense(4)(layers.Reshape((5, 1))(inputs))
    hidden = layers.MultiHeadAttention(2, 2, dropout=0.5)(hidden, hidden)
    model = keras.Model(inputs, layers.Dense(2)(layers.Flatten()(hidden)))
    model.compile(adam(), "mse")
    return model


def nested_norm():
    return keras.Sequential([layers.BatchNormalization(name="inner_norm")], name="block")


SUMMED = keras.losses.MeanSquaredError("sum")
FAULTY = {
    "BatchNormalization.*: 'inner_norm'.*Use GroupNormalization": lambda: (
        mlp(adam(), middle=[layers.Dropout(0.5), nested_norm()]),
        X,
        Y,
    ),
    r"'middle' \(Centre\) mixes rows": lambda: (mlp(adam(), middle=[Centre(name="middle")]), X, Y),
    "not known.*counts all micro-batches equally": lambda: (tagger("adam"), TOKENS, TAGS),
    "No single weight": lambda: (two_heads(adam(), "rows"), TOKENS, [TAGS, TAGS[:, 0]]),
    'averages.*reduction="sum"': lambda: (mlp(adam(reduction="sum")), X, Y),
    "adds a loss that is no mean": lambda: (mlp(adam(), middle=[Penalty(ops.sum)]), X, Y),
    "'contrastive' is taken over the batch": lambda: (mlp(adam(), contrastive), X, Y),
    "not known.*own `compute_loss`": lambda: (BatchWide(adam()), X, Y),
    "SpectralNormalization. changes its state": lambda: (
        mlp(adam(), middle=[layers.SpectralNormalization(layers.Dense(6))]),
        X,
        Y,
    ),
}
CLEAN = {
    "plain": lambda: (mlp(adam()), X, Y),
    "stock optimizer": lambda: (mlp("adam"), X, Y),
    "row norms": lambda: (
        mlp(adam(), middle=[layers.GroupNormalization(2), layers.LayerNormalization()]),
        X,
        Y,
    ),
    "frozen norm": lambda: (mlp(adam(), middle=[layers.BatchNormalization(trainable=False)]), X, Y),
    "weighed text": lambda: (tagger(adam()), TOKENS, TAGS),
    "weighed rows": lambda: (mlp(adam()), X[:13], Y[:13]),
    "two heads": lambda: (weighed(two_heads(adam())), TOKENS, [TAGS, TAGS]),
    "summed": lambda: (mlp(adam(), SUMMED), X, Y),
    "regularized": lambda: (Subclassed(adam()), X, Y),
}
NOISY = {
    "dropout": lambda: (mlp(adam(), middle=[layers.Dropout(0.5), layers.GaussianNoise(1.0)]), X, Y),
    "recurrent": lambda: (recurrent(), TOKENS, Y),
    "attention": lambda: (attention(), X, Y),
}


@pytest.mark.parametrize("cause", in_halves(FAULTY))
def test_each_cause_is_named_alone(cause):
    report = fo.verify(*FAULTY[cause](), 4)
    assert not report.exact
    assert report.relative_error > 1e-2
    assert len(report.causes) == 1
    assert re.search(cause, str(report))


@pytest.mark.parametrize("name", in_halves(CLEAN | NOISY))
def test_a_clean_model_raises_no_alarm(name):
    report = fo.verify(*(CLEAN | NOISY)[name](), 4)
    assert (report.exact, report.causes) == (True, ())
    assert report.relative_error < 1e-5
    assert ("noise" in str(report)) == (name in NOISY)


@pytest.mark.once
def test_the_weights_that_differ_most_are_named():
    small, large = tagger(built_in()), tagger(keras.optimizers.SGD(1.0))
    report = fo.verify(small, TOKENS, TAGS)
    pairs = zip(fit(small, TOKENS, TAGS, 4, 1), fit(large, TOKENS, TAGS, 16, 1), strict=True)
    order = np.argsort([-np.linalg.norm(a - b) for a, b in pairs])
    assert ", ".join(f"'{small.weights[i].path}'" for i in order) in str(report)


@pytest.mark.backends("tensorflow", "torch")
def test_mixed_precision_raises_no_alarm():
    keras.config.set_dtype_policy("mixed_float16")
    assert fo.verify(mlp(adam()), X, Y, 4).exact


@pytest.mark.backends("tensorflow", "torch")
def test_noise_that_cannot_be_switched_off_is_no_fault_and_hides_none():
    report = fo.verify(mlp(adam(), middle=[Sampling()]), X, Y, 4)
    assert report.exact
    assert "cannot be switched off" in str(report)
    assert "inner_norm" in str(fo.verify(mlp(adam(), middle=[Sampling(), nested_norm()]), X, Y, 4))


def test_the_relative_error_is_that_of_the_gradient():
    small, large = tagger(built_in()), tagger(keras.optimizers.SGD(1.0))
    report, start = fo.verify(small, TOKENS, TAGS, 4), flat(large.get_weights())
    actual, expected = flat(fit(small, TOKENS, TAGS, 4, 1)), flat(fit(large, TOKENS, TAGS, 16, 1))
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected - start)
    np.testing.assert_allclose(report.relative_error, error, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:.*BatchNormalization")
def test_verify_changes_nothing():
    def train(check):
        middle = [layers.Dropout(0.5), Sampling(), layers.BatchNormalization()]
        model = weighed(mlp(adam(), middle=middle))
        model.train_on_batch(X, Y)
        if check:
            fo.verify(model, X, Y, 4)
        metrics = values(model.metrics_variables)
        for _ in range(3):
            model.train_on_batch(X, Y)
        return metrics + values(model.variables) + model.optimizer.get_weights()

    keras.utils.set_random_seed(0)
    expected = train(check=False)
    keras.utils.set_random_seed(0)
    assert_identical(train(check=True), expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((X, Y[:8], 4), r"\[8, 16\] rows"), ((X, Y, 32), "at least"), ((X, Y, 0), "steps=0")],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        fo.verify(mlp(adam()), *arguments)


@pytest.mark.filterwarnings("ignore:.*BatchNormalization")
@pytest.mark.backends("tensorflow", "torch")
def test_match_batch_norm_gives_the_large_batch_pace(tmp_path):
    def make(optimizer):
        block = keras.Sequential([layers.BatchNormalization(momentum=0.9)])
        model = keras.Sequential([keras.Input((5,)), block, layers.Dense(2)])
        model.compile(optimizer, "mse")
        return model

    x = np.tile(X[:4] + 3, (4, 1))  # every micro-batch has the large batch's statistics
    small, large = make(adam()), make("adam")
    fit(small, x, Y, 4, 1)  # traces the step with the old momentum
    small.set_weights(large.get_weights())
    for steps in (8, 4, 4):
        fo.match_batch_norm(small, steps)
    actual, expected = fit(small, x, Y, 4, 3)[2:4], fit(large, x, Y, 16, 3)[2:4]
    np.testing.assert_allclose(actual, expected, rtol=1e-5)
    small.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    fo.match_batch_norm(loaded, 4)
    assert loaded.layers[0].layers[0].momentum == 0.9**0.25


class Batches(keras.utils.PyDataset):
    def __init__(self, batches):
        super().__init__(workers=2)
        self.batches = batches

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return self.batches[index]


def tf_dataset(x, y, size):
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices((x, y)).batch(size).repeat()


def data_loader(x, y, size):
    from torch.utils.data import DataLoader

    return DataLoader(list(zip(x, y, strict=True)), size)


def generator(x, y, size):
    return ((x[i : i + size], y[i : i + size]) for i in range(0, len(x), size))


DATASETS = [tf_dataset, generator, lambda *data: Batches(list(generator(*data)))]
DATASETS += [data_loader] * ("torch" in BACKENDS)


@pytest.mark.parametrize("dataset", in_halves(DATASETS))
def test_the_first_batches_of_a_dataset_are_the_micro_batches(dataset):
    x, y = padded_text(24)
    small, large = tagger(built_in()), tagger(keras.optimizers.SGD(1.0))
    report, start = fo.verify(small, dataset(x, y, 4)), flat(large.get_weights())
    actual, expected = (flat(fit(m, x[:16], y[:16], n, 1)) for m, n in ((small, 4), (large, 16)))
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected - start)
    np.testing.assert_allclose(report.relative_error, error, rtol=1e-4)
    assert isinstance(report, fo.Report)


@pytest.mark.once
def test_batches_of_uneven_shapes_and_too_few_batches():
    ragged = [(x[:, : 3 + i], y[:, : 3 + i]) for i, (x, y) in enumerate(generator(TOKENS, TAGS, 4))]
    report = fo.verify(weighed(tagger(adam())), Batches(ragged))
    assert report.exact
    assert "padded with zeros" in str(report)
    assert not fo.verify(tagger(built_in()), Batches([(TOKENS, TAGS)])).exact
    assert not fo.verify(mlp(built_in()), generator(X, Y, 5)).exact


@pytest.mark.backends("tensorflow", "torch")
def test_nested_inputs():
    inputs = {"a": keras.Input((5,)), "b": keras.Input((2,))}
    model = keras.Model(inputs, layers.Dense(2)(inputs["a"]) * inputs["b"])
    model.compile(keras.optimizers.Adam(gradient_accumulation_steps=4), "mse")
    x = {"a": X.astype("float64"), "b": Y}
    assert fo.verify(model, x, Y).exact
    assert fo.verify(model, tf_dataset(x, Y, 2)).exact
    assert not fo.verify(model, {n: a[:13] for n, a in x.items()}, Y[:13]).exact


@pytest.mark.backends("tensorflow")
def test_a_model_that_takes_strings():
    words = layers.TextVectorization(vocabulary=["a", "b"], output_mode="count")
    model = keras.Sequential([keras.Input((), dtype="string"), words, layers.Dense(2)])
    model.compile(adam(), "mse")
    assert fo.verify(model, tf_dataset(["a b", "a", "b b c", "c"] * 4, Y, 2)).exact


def test_what_is_missing_or_too_much_is_named():
    with pytest.raises(ValueError, match="Pass `accumulation_steps`"):
        fo.verify(mlp("adam"), X, Y)
    with pytest.raises(ValueError, match="holds its own targets"):
        fo.verify(mlp(adam()), generator(X, Y, 4), 4)
    with pytest.raises(ValueError, match="no batches"):
        fo.verify(mlp(adam()), Batches([]))


def test_sample_weights_beside_a_mask():
    model, (tokens, tags) = tagger(fo.SGDAccumulated(3)), padded_text(12)
    fo.weigh_batches(model)
    report = fo.verify(model, tokens, tags, sample_weight=np.full(tokens.shape, 0.5, "float32"))
    assert report.exact
    assert not report.notes


@pytest.mark.slow
def test_the_check_keeps_few_copies_of_the_model():
    """One to restore, and one gradient. `tracemalloc` sees NumPy's arrays, not the back end's."""
    width, depth = 256, 24
    model = keras.Sequential([keras.Input((width,)), *(layers.Dense(width) for _ in range(depth))])
    model.compile("sgd", "mse")
    x = np.random.default_rng(0).standard_normal((8, width), "float32")
    fo.verify(model, x, x, 4)  # imports and compiles
    tracemalloc.start()
    try:
        assert fo.verify(model, x, x, 4).exact
        gc.collect()
        held, peak = tracemalloc.get_traced_memory()
        # TensorFlow may adopt an array that is assigned. Replacing the weights shows their share.
        for variable in model.weights:
            variable.assign(keras.ops.zeros(variable.shape))
        gc.collect()
        adopted = held - tracemalloc.get_traced_memory()[0] if BACKEND == "tensorflow" else 0
    finally:
        tracemalloc.stop()
    assert peak - adopted < 3 * 4 * model.count_params()


def test_each_pass_starts_from_the_same_weights():
    class Doubling(layers.Layer):
        def build(self, shape):
            self.scale = self.add_weight((), "ones")
            self.factor = self.add_weight((), "ones", trainable=False)

        def call(self, x, training=False):
            if training:
                self.factor.assign(2 * self.factor)
            return x * self.scale * self.factor

    model = keras.Sequential([keras.Input(X.shape[1:]), Doubling()])
    model.compile("sgd", "mse")
    report = fo.verify(model, X, 0 * X, 2)

    def gradient(x, factor):
        return 2 * factor**2 * np.mean(x**2)

    accumulated = (gradient(X[:8], 2) + gradient(X[8:], 4)) / 2
    assert report.relative_error == pytest.approx(accumulated / gradient(X, 2) - 1, rel=1e-5)
    assert "changes its state" in str(report)
    assert "noise" not in str(report)
