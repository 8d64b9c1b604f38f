"""`split_batches` against the same call without it, on a stock optimizer."""

import zipfile

import h5py
import keras
import numpy as np
import pytest
from helpers.splitting import (
    SETTINGS,
    Probe,
    assert_as_unsplit,
    compiled,
    modes,
    traced_modes,
)
from helpers.support import (
    BACKEND,
    FAST_MODE,
    KERAS,
    MODES,
    arrays,
    assert_same_training,
    fit,
    mlp,
    padded_text,
    regression,
    require_of_keras,
    spread,
    tagger,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers, ops

import fused_optimizers as fo

X, Y = regression(45)
TOKENS, TAGS = padded_text(23)


@pytest.mark.parametrize(("mode", "ours"), [(FAST_MODE, False), *((m, True) for m in MODES)])
@pytest.mark.quick
@pytest.mark.default_flags
def test_the_same_call_gives_the_same_run(mode, ours):
    def make(optimizer):
        return compiled(mlp(middle=[Probe()]), optimizer, "mse", mode, metrics=["mae"])

    optimizer = fo.SGDAccumulated(1, **SETTINGS) if ours else None
    Probe.rows.clear()
    small, large = assert_as_unsplit(
        make, X, Y, batch_size=21, size=4, optimizer=optimizer, validation_data=(X[:21], Y[:21])
    )
    expected = large.predict(X, 21, verbose=0), large.test_on_batch(X[:3], Y[:3])
    Probe.rows.clear()
    np.testing.assert_allclose(small.predict(X, 21, verbose=0), expected[0], atol=1e-5)
    np.testing.assert_allclose(small.predict_on_batch(X[:21]), expected[0][:21], atol=1e-5)
    np.testing.assert_allclose(small.test_on_batch(X[:3], Y[:3]), expected[1], 1e-4)
    small.train_on_batch(X[:21], Y[:21])
    assert max(Probe.rows) == 4


@traced_modes
@pytest.mark.parametrize(
    "reduction",
    spread(["sum_over_batch_size", "mean_with_sample_weight", "sum"], "mean_with_sample_weight"),
)
def test_tokens_and_regularizers_with_whole_micro_batches_of_padding(mode, reduction):
    tokens, weights = TOKENS.copy(), np.abs(arrays(0, [TOKENS.shape])[0])
    # A micro-batch, and a whole batch. On torch, older Keras itself makes NaN of the second.
    is_nan_unsplit = BACKEND == "torch" and KERAS < (3, 15) and "sample_weight" in reduction
    tokens[:3] = tokens[8 : 16 - is_nan_unsplit] = 0

    def make(optimizer):
        model = tagger(optimizer)
        model.layers[-1].kernel.regularizer = keras.regularizers.L2(0.05)
        loss = keras.losses.SparseCategoricalCrossentropy(True, reduction=reduction)
        return compiled(model, optimizer, loss, mode, weighted_metrics=["accuracy"])

    assert_as_unsplit(make, tokens, TAGS, batch_size=8, size=3, sample_weight=weights)


@settings(max_examples=30)
@given(
    rows=st.integers(1, 23),
    batch_size=st.integers(1, 23),
    size=st.integers(1, 9),
    masked=st.booleans(),
    reduction=st.sampled_from(["sum_over_batch_size", "mean_with_sample_weight", "sum"]),
    weights=st.none() | st.lists(st.sampled_from([0, 0.1, 1, 3]), min_size=23, max_size=23),
)
@pytest.mark.slow
@pytest.mark.once
def test_any_sizes_masks_and_weights(rows, batch_size, size, masked, reduction, weights):
    def make(optimizer):
        model = tagger(optimizer, masked, reduction=reduction)
        model.layers[-1].kernel.regularizer = keras.regularizers.L2(0.5)
        return model

    weights = weights and np.outer(weights, np.ones(6, "float32"))[:rows].astype("float32")
    assert_as_unsplit(make, TOKENS[:rows], TAGS[:rows], batch_size, size, sample_weight=weights)


@pytest.mark.backends("tensorflow", "torch")
def test_nested_inputs_and_outputs_with_an_entry_left_out():
    def make(optimizer):
        keras.utils.set_random_seed(1)
        a, b, c = keras.Input((5,)), keras.Input((2,)), keras.Input((1,), optional=True)
        hidden = layers.Dense(4, "tanh")(ops.concatenate([Optional()(a, c), b], 1))
        outputs = {name: layers.Dense(n, name=name)(hidden) for name, n in (("u", 2), ("v", 5))}
        model = keras.Model({"a": a, "rest": [b, c]}, outputs)
        model.compile(optimizer, {"u": "mse", "v": "mae"}, {"u": 1.0, "v": 0.3}, {"u": ["mae"]})
        return model

    class Optional(layers.Layer):
        def call(self, x, extra=None):
            return x if extra is None else x + extra

    x, y = {"a": X, "rest": [Y, None]}, {"u": Y, "v": X}
    small, large = make(keras.optimizers.SGD(0.1)), make(keras.optimizers.SGD(0.1))
    start = large.get_weights()
    fo.split_batches(small, 7)
    for call in ("train_on_batch", "test_on_batch"):
        logs = [getattr(model, call)(x, y) for model in (small, large)]
        np.testing.assert_allclose(*logs, 1e-4)
    assert_same_training(small.get_weights(), large.get_weights(), start)
    outputs = [model.predict_on_batch(x) for model in (small, large)]
    keras.tree.map_structure(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), *outputs)


def classifier(optimizer, **options):
    loss = keras.losses.SparseCategoricalCrossentropy(True)
    return mlp(optimizer, loss, metrics=["accuracy"], **options)


LABELS = (Y[:, 0] > 0).astype("int32")


@pytest.mark.once
def test_class_weights():
    assert_as_unsplit(classifier, X, LABELS, 15, 4, class_weight={0: 0.2, 1: 3.0})


def test_steps_per_execution():
    require_of_keras(steps_per_execution=2)
    assert_as_unsplit(lambda o: classifier(o, steps_per_execution=2), X, LABELS, 9, 4)


class Uneven(keras.utils.PyDataset):
    ENDS = (0, 11, 14, 34, 45)

    def __len__(self):
        return 4

    def __getitem__(self, i):
        return X[self.ENDS[i] : self.ENDS[i + 1]], LABELS[self.ENDS[i] : self.ENDS[i + 1]]


def test_a_py_dataset_of_uneven_batches():
    assert_as_unsplit(classifier, Uneven(), None, None, 4)


@pytest.mark.backends("torch")
def test_a_data_loader():
    from torch.utils.data import DataLoader

    assert_as_unsplit(classifier, DataLoader(list(zip(X, LABELS, strict=True)), 14), None, None, 4)


@pytest.mark.backends("tensorflow")
@pytest.mark.parametrize("mode", ["graph", "xla"])
def test_a_trace_that_knows_no_size(mode):
    import tensorflow as tf

    def make(optimizer):
        return tagger(optimizer) if mode == "graph" else xla(tagger(optimizer))

    def xla(model):
        model.jit_compile = True
        return model

    cuts = [(0, 11, 3), (11, 13, 4), (13, 23, 6), (0, 8, 5)]
    spec = tf.TensorSpec((None, None), "int32")
    batches = [(TOKENS[a:b, :length], TAGS[a:b, :length]) for a, b, length in cuts]
    dataset = tf.data.Dataset.from_generator(lambda: iter(batches), output_signature=(spec, spec))
    dataset = dataset.apply(tf.data.experimental.assert_cardinality(4))
    small, large = assert_as_unsplit(make, dataset, None, None, 4)
    for x, _ in batches:
        np.testing.assert_allclose(small.predict_on_batch(x), large.predict_on_batch(x), atol=1e-5)


@pytest.mark.backends("tensorflow", "jax")
def test_sparse_inputs():
    from scipy.sparse import csr_matrix

    x = csr_matrix(X * (X > 0))
    small, large = assert_as_unsplit(lambda optimizer: mlp(optimizer), x, Y, 15, 4)
    np.testing.assert_allclose(*(m.predict(x, 15, verbose=0) for m in (small, large)), atol=1e-5)


@pytest.mark.backends("tensorflow")
def test_ragged_strings():
    import tensorflow as tf

    class Bag(keras.Model):
        def __init__(self):
            super().__init__()
            self.table = self.add_weight(shape=(9, 2), initializer="normal")
            self.probe = Probe()

        def call(self, words):
            places = tf.strings.to_hash_bucket_fast(words, 9)
            return self.probe(tf.reduce_sum(tf.gather(self.table, places), 1))

    def make(optimizer):
        keras.utils.set_random_seed(1)
        (model := Bag())(words[:1])
        return compiled(model, optimizer, "mse", "graph")

    words = tf.ragged.constant([[str(t) for t in row if t] for row in TOKENS])
    dataset = tf.data.Dataset.from_tensor_slices((words, Y[:23])).ragged_batch(10)
    small, large = assert_as_unsplit(make, dataset, None, None, 4, most_rows=4, whole=None)
    np.testing.assert_allclose(*(m.predict(dataset, verbose=0) for m in (small, large)), atol=1e-5)


def test_a_model_and_a_metric_that_are_built_by_the_first_batch():
    def make(optimizer):
        start = keras.initializers.RandomNormal(seed=1)
        model = keras.Sequential([layers.Dense(2, "sigmoid", kernel_initializer=start)])
        model.compile(optimizer, "binary_crossentropy", metrics=[keras.metrics.F1Score("macro")])
        return model

    assert_as_unsplit(make, X, np.eye(2, dtype="float32")[LABELS], 15, 4)


@pytest.mark.parametrize("reduction", ["sum_over_batch_size", "sum"])
@pytest.mark.once
def test_an_activity_regularizer(reduction):
    def make(optimizer):
        loss = keras.losses.MeanSquaredError(reduction)
        return mlp(optimizer, loss, [layers.ActivityRegularization(l2=0.02)])

    small, _ = assert_as_unsplit(make, X[:10], Y[:10], 5, 2)
    assert fo.verify(small, X[:7], Y[:7]).exact


@pytest.mark.quick
@pytest.mark.parametrize("has_failed", spread([False, True], True))
def test_an_activity_regularizer_beside_a_padded_loss(has_failed):
    def make(optimizer):
        model = tagger(optimizer)
        model.layers[-1].activity_regularizer = keras.regularizers.L2(0.1)
        if has_failed and not made:
            fo.split_batches(model, 4, whole_batch_loss=False)
            with pytest.raises(ValueError, match="No single weight"):
                model.train_on_batch(TOKENS, TAGS)
        made.append(model)
        return model

    made = []
    assert_as_unsplit(make, TOKENS, TAGS, 23, 4)


@pytest.mark.once
def test_evaluate_with_a_loss_that_is_not_reduced():
    small, large = (mlp("sgd", keras.losses.MeanSquaredError(None)) for _ in range(2))
    fo.split_batches(small, 7)
    expected = large.evaluate(X, Y, 20, verbose=0)
    assert small.evaluate(X, Y, 20, verbose=0) == pytest.approx(expected, 1e-4)


@pytest.mark.backends("tensorflow", "torch")
def test_metrics_that_are_no_means():
    def make(optimizer):
        kinds = ("AUC", "Precision", "R2Score", "RootMeanSquaredError")
        metrics = [getattr(keras.metrics, kind)(name=kind) for kind in kinds]
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input(X.shape[1:]), layers.Dense(1, "sigmoid")])
        return compiled(model, optimizer, "binary_crossentropy", FAST_MODE, metrics=metrics)

    assert_as_unsplit(make, X, (Y[:, :1] > 0).astype("float32"), 15, 4, validation_split=0.2)


@pytest.mark.backends("jax", "torch")
def test_metrics_that_return_one_number():
    def bias(y, y_pred):
        return ops.mean(y_pred - y)

    def root(y, y_pred):
        return ops.sqrt(ops.mean(ops.square(y_pred - y)))

    def make(optimizer):
        return mlp(optimizer, metrics=[bias, root, "mae"])

    data = {"validation_data": (X, Y)}
    small, _ = assert_as_unsplit(make, X, Y, 21, 4, **data)
    assert small.split.whole_batch_loss is False


@pytest.mark.backends("jax", "torch")
def test_a_count_for_a_loss_and_a_metric_that_do_their_own_averaging():
    def masked(y, y_pred):
        kept = ops.cast(y > 0, "float32")
        each = keras.losses.sparse_categorical_crossentropy(y, y_pred, True)
        return ops.sum(each * kept) / ops.sum(kept)

    def make(optimizer):
        return compiled(tagger(optimizer, False), optimizer, masked, FAST_MODE, metrics=[masked])

    tags = TAGS.copy()
    tags[:4] = 0  # 0 / 0
    assert_as_unsplit(make, TOKENS, tags, 12, 4, count=lambda x, y, *_: ops.sum(y > 0))


@pytest.mark.parametrize("weighed", spread([False, True], False))
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_k_split_batches_make_one_update(reduction, weighed):
    def make(optimizer):
        model = tagger(optimizer, reduction=reduction)
        model.layers[-1].kernel.regularizer = keras.regularizers.L2(0.3)
        return model

    small = make(fo.SGDAccumulated(1, 0.02, 0.9, reduction=reduction))
    large = make(keras.optimizers.SGD(0.02, 0.9))
    start = large.get_weights()
    fo.split_batches(small, 2)
    if weighed:
        fo.weigh_batches(small)
    else:  # k changes after the step is traced
        for model in (small, large):
            fit(model, TOKENS[:20], TAGS[:20], 5, 1)
    small.optimizer.accumulation_steps = 2
    runs = [
        model.fit(TOKENS[:20], TAGS[:20], size, shuffle=False, verbose=0)
        for model, size in ((small, 5), (large, 10))
    ]
    assert_same_training(small.get_weights(), large.get_weights(), start)
    assert runs[0].history["loss"] == pytest.approx(runs[1].history["loss"], 1e-4)


@pytest.mark.once
def test_the_options_of_our_optimizers():
    def halved(gradients, variables):
        return [gradient / 2 for gradient in gradients]

    for optimizer, stock in [
        (fo.SGDAccumulated(1, 0.2, gradient_transform=halved), keras.optimizers.SGD(0.1)),
        (fo.AdamAccumulated(1, 0.01, buffer=False), keras.optimizers.Adam(0.01)),
    ]:
        assert_as_unsplit(mlp, X, Y, 15, 4, optimizer=optimizer, stock=stock)
    small, large = (
        mlp(fo.SGDAccumulated(1, 0.1, skip_nonfinite=True)),
        mlp(keras.optimizers.SGD(0.1)),
    )
    start, x = large.get_weights(), X.copy()
    x[3] = np.nan
    fo.split_batches(small, 5)
    assert_same_training(fit(small, x, Y, 15), fit(large, X[15:], Y[15:], 15), start)
    assert int(small.optimizer.skipped_steps) == 2


def test_an_overflow_skips_the_batches_that_it_skips_unsplit():
    keras.config.set_dtype_policy("mixed_float16")
    small, large = (
        compiled(mlp(), keras.optimizers.SGD(0.02), "mse", FAST_MODE, auto_scale_loss=True)
        for _ in range(2)
    )
    start, y = large.get_weights(), np.tile(Y[:32] + 3, (8, 1))
    y[200] = 3000
    fo.split_batches(small, 2)
    weights = [fit(model, np.tile(X[:32], (8, 1)), y, 32, 1) for model in (small, large)]
    counts = [
        (int(m.optimizer.iterations.numpy()), float(m.optimizer.dynamic_scale.numpy()))
        for m in (small, large)
    ]
    assert counts[0] == counts[1]
    assert 3 < counts[0][0] < 7
    assert_same_training(*weights, start, 1e-2)


@modes
@pytest.mark.filterwarnings("ignore:In one pass.*changes its state")
def test_each_micro_batch_draws_its_own_mask_and_passes_its_state_on(mode):
    class Recorder(layers.Layer):
        def build(self, shape):
            self.last = self.add_weight(shape=(3, shape[1]), initializer="zeros", trainable=False)

        def call(self, x):
            kept = ops.cast(x[:1] != 0, "float32")
            self.last.assign(ops.concatenate([self.last[1:], ops.stop_gradient(kept)]))
            return x

    recorder = Recorder()
    middle = [layers.Dense(64), layers.Dropout(0.5), recorder]
    model = compiled(mlp(middle=middle), "sgd", "mse", mode)
    fo.split_batches(model, 2, whole_batch_loss=False)
    model.train_on_batch(X[:5], Y[:5])
    masks = recorder.last.numpy()
    assert len(np.unique(masks, axis=0)) == 3
    assert masks.any(axis=1).all()


@pytest.mark.once
def test_it_lasts_through_compile_until_none_and_is_in_no_file(tmp_path):
    model = mlp(middle=[Probe()])
    assert fo.split_batches(model, np.int64(4)).micro_batch_size == 4
    for size, largest in ((4, 4), (None, 9)):
        if size is None:
            assert fo.split_batches(model, None).micro_batch_size is None
        else:
            model.compile("sgd", "mse")
        Probe.rows.clear()
        for call in (model.train_on_batch, model.test_on_batch):
            call(X[:9], Y[:9])
        model.predict_on_batch(X[:9])
        assert max(Probe.rows) == largest and (size or min(Probe.rows) == 9)
    contents = []
    for size in (None, 4):
        model = mlp("adam")
        fo.split_batches(model, size)
        model.train_on_batch(X[:9], Y[:9])
        model.save(tmp_path / "m.keras")
        with zipfile.ZipFile(tmp_path / "m.keras") as file:
            assert b"fused_optimizers" not in file.read("config.json")
            names = []
            h5py.File(file.open("model.weights.h5")).visit(names.append)
        contents.append(names)
    assert contents[0] == contents[1]


@pytest.mark.parametrize("call", ["train_on_batch", "test_on_batch", "predict_on_batch"])
def test_another_size_is_used_at_once(call):
    model = compiled(mlp(middle=[Probe()]), "sgd", "mse", FAST_MODE)
    for size in (4, 2, None):
        fo.split_batches(model, size)
        Probe.rows.clear()
        getattr(model, call)(*(X[:8], Y[:8])[: 1 if "predict" in call else 2])
        assert max(Probe.rows) == (size or 8)


@pytest.mark.parametrize("entrance", [fo.weigh_batches, lambda model: fo.split_batches(model, 3)])
def test_a_new_compile_with_the_same_shapes_is_traced_anew(entrance):
    ours, large = mlp(fo.SGDAccumulated(1)), mlp()
    start = large.get_weights()
    entrance(ours)
    for loss in ("mse", "mae"):
        ours.compile(fo.SGDAccumulated(1, 0.1), loss)
        large.compile(keras.optimizers.SGD(0.1), loss)
        assert_same_training(fit(ours, X, Y, 9), fit(large, X, Y, 9), start)


@pytest.mark.backends("tensorflow", "jax")
def test_the_model_is_traced_as_often_for_many_micro_batches_as_for_few():
    traces = []
    for rows in (9, 41):
        model = mlp("sgd", middle=[Probe()])
        fo.split_batches(model, 2)
        Probe.traces = 0
        model.train_on_batch(X[:rows], Y[:rows])
        traces.append(Probe.traces)
    assert traces[0] == traces[1] > 0


@pytest.mark.backends("torch")
@pytest.mark.slow
def test_torch_compile():
    require_of_keras(jit_compile=True)
    assert_as_unsplit(lambda optimizer: mlp(optimizer, jit_compile=True), X[:16], Y[:16], 8, 4)


@pytest.mark.once
def test_verify_cuts_to_the_split_s_size():
    model = tagger("sgd")
    fo.split_batches(model, 3)
    assert fo.verify(model, TOKENS, TAGS).exact
    with pytest.raises(ValueError, match="more rows than the 3"):
        fo.verify(model, TOKENS[:3], TAGS[:3])
    model = mlp("sgd", middle=[layers.BatchNormalization()])
    fo.split_batches(model, 3, batch_norm_passes=1)
    assert "each micro-batch's own statistics" in str(fo.verify(model, X, Y))
