"""`tf.distribute` on four logical CPU devices."""

import contextlib
import functools

import data_parallel
import digits
import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import compact, halves, language, projects, splitting, support
from helpers.noise import assert_statistics, linear, linear_windows
from helpers.splitting import SETTINGS, assert_as_unsplit, contrastive
from helpers.support import RULES, Loop, arrays, assert_identical, assert_same_training

import fused_optimizers as fo

# To a replica, these rules are as Adam is: they go element by element, with no state but moments.
LIKE_ADAM = ("AdamW", "RMSprop", "Adagrad", "Adadelta", "Adamax", "Lion", "Ftrl")


class Counting(tf.distribute.ReductionToOneDevice):
    """Records the size of each reduction when it runs, not when it is traced."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def reduce_implementation(self, reduce_op, per_replica_value, destinations, options):
        size = tf.size(per_replica_value.values[0])
        tf.py_function(lambda size: self.sizes.append(int(size)), [size], [])
        return super().reduce_implementation(reduce_op, per_replica_value, destinations, options)


@functools.cache
def mirrored(count, operations):
    # Two strategies in one process would give their default collectives the same keys.
    operations = operations or (None if count == 2 else tf.distribute.ReductionToOneDevice())
    return tf.distribute.MirroredStrategy([f"CPU:{i}" for i in range(count)], operations)


def assert_replicas_agree(strategy, variables):
    for variable in variables:
        if variable.synchronization != "on_read":
            first, *others = strategy.experimental_local_results(variable.value)
            assert_identical([other.numpy() for other in others], [first.numpy()] * len(others))


class Replicated:
    """A custom loop. A micro-batch is each replica's (mean gradient, weight)."""

    def __init__(self, make, count=2, compiled=True, operations=None):
        self.strategy, self.count = mirrored(count, operations), count
        with self.strategy.scope():
            self.optimizer, self.variables = make(), [keras.Variable(a) for a in arrays(0)]

        def step(gradients, weight):
            self.optimizer.apply(gradients, self.variables, **weight)

        self.step = lambda *inputs: self.strategy.run(step, inputs)
        self.step = tf.function(self.step) if compiled else self.step

    def apply(self, shares):
        def inputs(context):
            gradients, weight = shares[context.replica_id_in_sync_group]
            scaled = [g if g is None else tf.constant(g / self.count) for g in gradients]
            return scaled, {} if weight is None else {"weight": tf.constant(float(weight))}

        self.step(*self.strategy.experimental_distribute_values_from_function(inputs))

    def finish(self):
        assert_replicas_agree(self.strategy, self.variables + self.optimizer.variables)
        return support.values(self.variables)


def weighted_mean(shares):
    shares = [(g, 1 if weight is None else weight) for g, weight in shares if weight != 0]
    total = sum(weight for _, weight in shares)
    return [sum(g[i] * weight for g, weight in shares if g[i] is not None) / total for i in (0, 1)]


@pytest.mark.parametrize("rule", [rule for rule in RULES if rule not in LIKE_ADAM])
def test_every_class_with_weights_that_differ_by_replica(rule):
    options = {"learning_rate": 0.1, "clipvalue": 0.5, "weight_decay": 0.1, **RULES[rule]}
    options |= {"use_ema": True, "ema_momentum": 0.5, "ema_overwrite_frequency": 2}
    shares = [(arrays(seed), weight) for seed, weight in enumerate([1, 5, 0, 2, 3, 0, 4, 4, 1, 9])]
    loop = Replicated(lambda: support.ours(rule, 2, **options))
    for first in range(0, 10, 2):
        loop.apply(shares[first : first + 2])
    loop.optimizer.flush()
    reference = Loop(support.stock(rule, **options))
    reference.run(weighted_mean(shares[first : first + 4]) for first in (0, 4, 8))
    assert_same_training(loop.finish(), reference.weights, reference.start)


@pytest.mark.parametrize("compiled", [False, True])
def test_manual_control_missing_gradients_and_a_nan_on_one_replica(compiled):
    loop = Replicated(lambda: fo.SGDAccumulated(4, 1.0, skip_nonfinite=True), compiled=compiled)
    loop.apply([(arrays(8), None), (arrays(9), None)])
    loop.optimizer.discard()
    kept = [(arrays(1), None), (arrays(2), None), *(([None, arrays(s)[1]], None) for s in (3, 4))]
    loop.apply(kept[:2])
    loop.apply([(arrays(5), None), ([g * np.nan for g in arrays(6)], None)])
    loop.apply(kept[2:])
    expected = support.flat(weighted_mean(kept))
    inside = loop.strategy.run(lambda: loop.optimizer.accumulated_gradients)
    for seen in (loop.optimizer.accumulated_gradients, [g.values[1] for g in inside]):
        np.testing.assert_allclose(support.flat(seen), expected, atol=1e-6)
    tf.function(lambda: loop.strategy.run(loop.optimizer.flush))()
    assert_same_training(loop.finish(), [support.flat(arrays(0)) - expected], arrays(0))
    assert (int(loop.optimizer.skipped_steps), int(loop.optimizer.pending_steps)) == (1, 0)


@pytest.mark.parametrize("weight", [None, 3])
def test_gradients_cross_replicas_once_per_update(weight):
    operations = Counting()
    loop = Replicated(lambda: fo.AdamAccumulated(4, clipnorm=1.0), operations=operations)
    for step in range(1, 9):
        operations.sizes.clear()
        loop.apply([(arrays(1), weight), (arrays(2), weight)])
        assert (operations.sizes.count(12), operations.sizes.count(3)) == (step % 4 == 0,) * 2
        assert step % 4 == 0 or operations.sizes == []


@pytest.mark.parametrize("weights", [[None] * 6, [1, 7, 2, 0, 3, 5]])
@pytest.mark.parametrize(("count", "route"), [(1, "weights"), (4, "tf.train.Checkpoint")])
def test_an_open_window_continues_on_other_replicas(count, weights, route, tmp_path):
    first, second = (Replicated(lambda: fo.SGDAccumulated(2, 1.0), n) for n in (2, count))
    shares = [(arrays(seed), weight) for seed, weight in enumerate(weights)]
    first.apply(shares[:2])
    if route == "weights":
        second.optimizer.set_weights(first.optimizer.get_weights())
    else:
        path = tf.train.Checkpoint(optimizer=first.optimizer).write(str(tmp_path / "c"))
        second.optimizer.build(second.variables)
        tf.train.Checkpoint(optimizer=second.optimizer).read(path).assert_consumed()
    second.apply(shares[2 : 2 + count])
    windows = shares[: 2 + count]
    if weights[0] is None:  # each micro-batch counts once, however many replicas shared it
        windows = [(weighted_mean(part), 1) for part in (shares[:2], shares[2 : 2 + count])]
    reference = Loop(keras.optimizers.SGD(1.0)).run([weighted_mean(windows)])
    assert_same_training(second.finish(), reference.weights, reference.start)


@pytest.mark.parametrize("scaled", [False, True])
def test_fit_on_padded_text_with_an_empty_replica(scaled, tmp_path):
    x, y = support.padded_text(25)  # the last batch has one row
    options = {"learning_rate": 0.5, "momentum": 0.9, "use_ema": True, "ema_momentum": 0.5}
    strategy, large = mirrored(2, None), support.tagger(keras.optimizers.SGD(**options))
    start = large.get_weights()
    with strategy.scope():
        optimizer = fo.SGDAccumulated(3, skip_nonfinite=scaled, **options)
        small = support.tagger(
            keras.optimizers.LossScaleOptimizer(optimizer) if scaled else optimizer
        )
    small.set_weights(start)
    fo.weigh_batches(small)
    actual = support.fit(small, x, y, 4, callbacks=[fo.callbacks.FlushAtEpochEnd()])
    assert_same_training(actual, support.fit(large, x, y, 12), start)
    assert_replicas_agree(strategy, small.variables + optimizer.variables)
    small.save(tmp_path / "m.keras")
    loaded = fo.unwrap(keras.saving.load_model(tmp_path / "m.keras").optimizer)
    assert_identical(loaded.get_weights(), optimizer.get_weights())


def test_weighing_a_loss_in_which_the_replicas_meet():
    def loss(y_true, y_pred):
        if replica := tf.distribute.get_replica_context():
            replica.merge_call(lambda _: None)  # as in an all-gather
        return keras.ops.mean(keras.ops.square(y_true - y_pred), axis=-1)

    x, y = support.regression(23)
    large = support.mlp(keras.optimizers.SGD(0.1))
    start = large.get_weights()
    with mirrored(2, None).scope():
        small = support.mlp(fo.SGDAccumulated(3, 0.1), loss)
    small.set_weights(start)
    fo.weigh_batches(small)
    assert_same_training(support.fit(small, x, y, 4), support.fit(large, x, y, 12), start)
    assert small.history.history["loss"] == pytest.approx(large.history.history["loss"], rel=1e-5)


def test_the_recipe_and_conversion_under_a_strategy():
    rows, large = digits.data(), digits.model()
    start = large.get_weights()
    large.compile(keras.optimizers.Adam(5e-3), "sparse_categorical_crossentropy")
    small = data_parallel.train(mirrored(2, None))
    assert_same_training(
        small.get_weights(), support.fit(large, rows["x"], rows["y"], 128, 3), start
    )
    back = fo.accumulated(small.optimizer.to_stock(), 2)
    assert back.iterations.numpy() == 33
    assert isinstance(back.variables[-1].value, tf.distribute.DistributedValues)


def test_one_device_strategy():
    with tf.distribute.OneDeviceStrategy("CPU:1").scope():
        small = support.mlp(fo.SGDAccumulated(4, 0.1))
    large, data = support.mlp(keras.optimizers.SGD(0.1)), support.regression()
    start = large.get_weights()
    assert_same_training(support.fit(small, *data, 4), support.fit(large, *data, 16), start)


def test_what_is_not_supported_is_refused_by_name():
    central = tf.distribute.experimental.CentralStorageStrategy(["CPU:0", "CPU:1"])
    with central.scope(), pytest.raises(ValueError, match="CentralStorageStrategy"):
        fo.AdamAccumulated(2)
    with mirrored(2, None).scope(), pytest.raises(ValueError, match=r"buffer=False.*replicas"):
        fo.AdamAccumulated(2, buffer=False)
    outside = Loop(fo.AdamAccumulated(2))
    with pytest.raises(ValueError, match="outside the scope"):
        mirrored(2, None).run(lambda: outside.apply(arrays(1)))
    inside = Replicated(lambda: fo.AdamAccumulated(2))
    with pytest.raises(ValueError, match=r"inside `strategy\.run`"):
        inside.optimizer.apply(arrays(1), inside.variables)


def test_a_buffer_is_on_the_device_of_its_variable():
    variables = []
    for device in (1, 2):
        with tf.device(f"CPU:{device}"):
            variables.append(keras.Variable(np.zeros(2, "float32")))
    optimizer = fo.SGDAccumulated(2)
    optimizer.build(variables)
    assert [v.value.device[-1] for v in optimizer.variables[-2:]] == ["1", "2"]


@pytest.mark.parametrize("ours", [False, True])
def test_split_batches_equals_one_device_and_reduces_once(ours):
    operations, (tokens, tags) = Counting(), support.padded_text(23)  # the last replica gets none
    tokens[:11] = 0  # and in the first batch, the first has only padding
    made = []

    def make(optimizer):
        if made:  # the second model is the one on one device
            return support.tagger(optimizer)
        with mirrored(2, operations).scope():
            kind = functools.partial(fo.SGDAccumulated, 1) if ours else keras.optimizers.SGD
            made.append(support.tagger(kind(**SETTINGS)))
        return made[0]

    small, large = assert_as_unsplit(make, tokens, tags, 22, 4, validation_data=(tokens, tags))
    np.testing.assert_allclose(
        *(model.predict(tokens, 22, verbose=0) for model in (small, large)), atol=1e-5
    )
    operations.sizes.clear()
    support.fit(small, tokens[:22], tags[:22], 22, 1)
    assert sorted(size for size in operations.sizes if size > 4) == [4 * 4, 9 * 4]


@pytest.mark.parametrize(("size", "whole"), [(4, None), ("auto", None)])
def test_a_loss_that_couples_rows_sees_its_replica_s_as_it_does_unsplit(size, whole):
    def make(optimizer):
        return support.mlp(optimizer, contrastive)

    (x, y), split = support.regression(23), {"whole_batch_loss": whole}
    with mirrored(2, None).scope():
        assert_as_unsplit(make, x, y, 22, size, split=split, validation_data=(x, y))


def test_batch_norm_passes_cover_a_replica_s_rows_as_the_layer_does_unsplit():
    def make(optimizer):
        return support.mlp(optimizer, middle=[keras.layers.BatchNormalization()])

    with mirrored(2, None).scope():
        split = {"batch_norm_passes": "exact"}
        assert_as_unsplit(make, *support.regression(22), 22, 4, split=split)


def test_verify_makes_no_update_where_replicas_meet_inside_a_cut_step():
    with mirrored(2, None).scope():
        model = support.mlp(fo.SGDAccumulated(1))
    start = model.get_weights()
    fo.weigh_batches(model)
    fo.split_batches(model, 2, whole_batch_loss=True)
    assert fo.verify(model, *support.regression(4)).exact
    assert_identical(model.get_weights(), start)


def test_k_split_batches_are_weighed_across_replicas():
    tokens, tags = support.padded_text(24)
    large = support.tagger(keras.optimizers.SGD(0.3))
    start = large.get_weights()
    with mirrored(2, None).scope():
        small = support.tagger(fo.SGDAccumulated(2, 0.3))
    small.set_weights(start)
    fo.split_batches(small, 4)
    actual = support.fit(small, tokens, tags, 12)
    assert_same_training(actual, support.fit(large, tokens, tags, 24), start)


def test_a_synchronized_layer_sees_all_rows_unless_one_pass_is_declared():
    def make(optimizer):
        return support.mlp(optimizer, middle=[keras.layers.BatchNormalization(synchronized=True)])

    with mirrored(2, None).scope():
        model, _ = assert_as_unsplit(make, *support.regression(16), 16, 2)
    fo.split_batches(model, 2, whole_batch_loss=False)
    with pytest.raises(ValueError, match="`synchronized` BatchNormalization"):
        support.fit(model, *support.regression(16), 16)


@pytest.mark.parametrize("compiled", [False, True])
def test_statistics_count_each_replica_s_share_as_a_part(compiled):
    shares = [([g + 2 for g in arrays(seed)], w) for seed, w in enumerate([1, 5, 0, 2, 3, 1, 4, 4])]
    loop = Replicated(lambda: fo.AdamAccumulated(2, track_statistics=True), compiled=compiled)
    for first in range(0, 8, 2):
        loop.apply(shares[first : first + 2])
    loop.finish()
    windows = [[(w, g) for g, w in shares[first : first + 4]] for first in (0, 4)]
    assert_statistics(loop.optimizer, windows)


@pytest.mark.parametrize("k", [1, 2])
def test_statistics_under_split_batches(k):
    x, y = support.regression(40)
    with mirrored(2, None).scope():
        (model := linear()).compile(fo.SGDAccumulated(k, 0.0, track_statistics=True), "mse")
    fo.split_batches(model, 3)
    support.fit(model, x, y, 10, 1)
    assert_statistics(model.optimizer, linear_windows(x, y, [3, 2, 3, 2] * k))


@pytest.mark.parametrize("compiled", [False, True])
def test_16_bit_weights_follow_float32_on_every_replica(compiled):
    settings = {"learning_rate": 1e-3, "weight_decay": 0.3, "use_ema": True, "ema_momentum": 0.5}
    strategy, start = mirrored(2, None), halves.exact_in_16_bits(0)
    with strategy.scope():
        pairs = zip(start, halves.DTYPES, strict=True)
        variables = [keras.Variable(array, dtype=dtype) for array, dtype in pairs]
        actual = Loop(fo.AdamAccumulated(2, **settings), variables=variables)
    expected = Loop(keras.optimizers.Adam(**settings), start=start)
    for loop in (actual, expected):
        loop.variables[0].constraint = keras.constraints.MaxNorm(1.0)

    def step(shares):
        own = tf.distribute.get_replica_context().replica_id_in_sync_group
        pairs = zip(shares, variables, strict=True)
        actual.optimizer.apply([tf.cast(x[own] / 2, v.dtype) for x, v in pairs], variables)

    run = functools.partial(strategy.run, step)
    run = tf.function(run) if compiled else run
    for first in range(0, 12, 4):
        window = [halves.small_gradients(first + i) for i in range(4)]
        for pair in (window[:2], window[2:]):
            run(([tf.stack(column) for column in zip(*pair, strict=True)],))
        expected.apply(support.mean_of(window))
    halves.assert_follows(actual, expected)
    for loop in (actual, expected):
        loop.optimizer.finalize_variable_values(loop.variables)
    halves.assert_follows(actual, expected)
    assert_replicas_agree(strategy, variables + actual.optimizer.variables)


def test_each_replica_trims_and_recomputes_its_own_rows():
    scopes = [contextlib.nullcontext(), mirrored(2, None).scope()]  # the reference has one device

    def make(_):
        with scopes.pop():
            keras.utils.set_random_seed(1)
            optimizer = keras.optimizers.SGD(**SETTINGS)
            return splitting.compiled(
                language.language_model(), optimizer, language.token_loss(), "graph"
            )

    x, y, weights = language.rows(12)
    split = {"recompute": True, "positions": 5, "trim_padding": True}
    assert_as_unsplit(make, x, y, 12, 2, split=split, sample_weight=weights)


def test_the_command_splits_batches_of_uneven_rows_and_resumes(tmp_path, no_plot, monkeypatch):
    strategy = mirrored(4, None)
    monkeypatch.setattr(tf.distribute, "MirroredStrategy", lambda devices: strategy)
    projects.write_project(tmp_path)
    settings = ["distribute={strategy: mirrored, devices: 4}", "fit.batch_size=32"]
    settings += ["fit.micro_batch_size=5", "fit.whole_batch_loss=true"]
    assert projects.run(tmp_path, *settings, "fit.epochs=1") == 0
    assert projects.run(tmp_path, *settings, flag="--resume") == 0
    projects.assert_equals_the_large_batch(tmp_path)


@pytest.mark.parametrize("compiled", [False, True])
def test_replicas_with_8_bit_state_stay_equal(compiled):
    settings = {"learning_rate": 1e-2, "weight_decay": 3.0, "global_clipnorm": 1.0, "use_ema": True}
    strategy, start = mirrored(2, None), compact.first_weights()
    with strategy.scope():
        actual = Loop(fo.AdamAccumulated(1, state_bits=8, **settings), start=start, dtype="float16")
    expected = Loop(keras.optimizers.Adam(**settings), start=start)

    def step(shares):
        own = tf.distribute.get_replica_context().replica_id_in_sync_group
        actual.optimizer.apply([x[own] / 2 for x in shares], actual.variables)

    run = functools.partial(strategy.run, step)
    run = tf.function(run) if compiled else run
    for first in range(0, 12, 2):
        pair = compact.gradients(first), compact.gradients(first + 1)
        run(([tf.stack(column) for column in zip(*pair, strict=True)],))
        expected.apply(support.mean_of(pair))
    assert compact.distance(actual.weights, expected.weights, start) < 0.03
    codes = [v for v in actual.optimizer.variables if "int8" in v.dtype]
    assert len(codes) == 3
    for variable in actual.variables + codes:
        assert_identical(*([x.numpy()] for x in variable.value.values))
