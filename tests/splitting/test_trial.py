"""Keras's layers do not run in the check, and other code runs by itself, once for each kind."""

import inspect
import logging
import random
import threading
import time
import traceback
import warnings
from types import SimpleNamespace

import keras
import numpy as np
import pytest
from helpers.language import Shapes, rows, token_loss
from helpers.splitting import assert_as_unsplit, compiled, contrastive, ignore_little_saving
from helpers.support import (
    FAST_MODE,
    arrays,
    assert_identical,
    fit,
    mlp,
    regression,
    spread,
    values,
)
from helpers.unclean import UNCLEAN, Centring, SameShape
from keras import layers, ops

import fused_optimizers as fo
from fused_optimizers import compat
from fused_optimizers.backends import devices
from fused_optimizers.splitting.check.trial import Trial, on_host
from fused_optimizers.splitting.plan import reporting

X, Y = regression(22)
on_torch = pytest.mark.backends("torch")
# On JAX, Keras traces `call` to build even an eager model, so Python cannot read a value there.
not_on_jax = pytest.mark.backends("torch", "tensorflow")


def is_in_a_trial():
    return threading.current_thread().name.startswith("ThreadPool")


def is_planning():
    return not compat.is_symbolic() and "_plan_for" in {x.name for x in traceback.extract_stack()}


def exact(make, x=X, y=Y, loss="mse", mode=FAST_MODE, metrics=list, whole=0, **options):
    def build(optimizer):
        keras.utils.set_random_seed(0)
        return compiled(make(), optimizer, loss, mode, metrics=metrics())

    return str(assert_as_unsplit(build, x, y, 11, 4, split=options, whole=whole)[0].split)


def chain(*middle):
    return keras.Sequential([keras.Input((5,)), layers.Dense(6, "tanh"), *middle, layers.Dense(2)])


@pytest.mark.parametrize(
    "options", [{}, {"trim_padding": True, "positions": 8, "recompute": True}], ids=["plain", "all"]
)
def test_no_layer_loss_or_metric_of_keras_s_runs_before_the_step(options, monkeypatch):
    ran = []
    kinds = layers.Embedding, layers.MultiHeadAttention, layers.GRU, layers.Dense
    methods = [(kind, "call") for kind in (*kinds, type(token_loss()))]
    for kind, name in [*methods, (keras.metrics.MeanMetricWrapper, "update_state")]:
        stock = getattr(kind, name)

        def call(*arguments, stock=stock, **keywords):
            ran.append(is_in_a_trial() or is_planning())
            return stock(*arguments, **keywords)

        call.__signature__ = inspect.signature(stock)
        monkeypatch.setattr(kind, name, call)
    x = layers.Embedding(11, 4, mask_zero=True)(tokens := keras.Input((None,), dtype="int32"))
    x = layers.Add()([x, layers.MultiHeadAttention(1, 4)(x, x, use_causal_mask=True)])
    model = keras.Model(tokens, layers.Dense(11)(layers.GRU(4, return_sequences=True)(x)))
    compiled(model, "sgd", token_loss(), FAST_MODE, weighted_metrics=["accuracy"])
    split = fo.split_batches(model, 4, **options)
    model.train_on_batch(*rows(8, 8))
    assert split.whole_batch_loss is False and set(ran) == {False}


class Counted(SameShape):
    def __init__(self, function=ops.tanh, mixes=False, member=None):
        super().__init__()
        self.function, self.mixes, self.member = function, mixes, member or layers.Identity()

    def build(self, shape):
        self.member.build(shape)
        self.member.built = True

    def call(self, x):
        TRIALS.append(is_in_a_trial())
        return self.member(self.function(x - ops.mean(x, 0) if self.mixes else x))


TRIALS = []


class Stack(SameShape):
    def __init__(self, parts):
        super().__init__()
        self.parts = parts

    def build(self, shape):
        for part in self.parts:
            part.build(shape)

    def call(self, x):
        for part in self.parts:
            x = part(x)
        return x


@on_torch
@pytest.mark.parametrize("options", [{}, {"whole_batch_loss": True}, {"recompute": True}], ids=str)
@pytest.mark.parametrize("nest", [lambda x: x, lambda x: [Stack(x)]], ids=["flat", "nested"])
def test_equal_layers_are_tried_once(nest, options):
    def trials(number):
        parts = [Counted(lambda x: ops.tanh(x) * 2, member=layers.Dense(6)) for _ in range(number)]
        fo.split_batches(
            model := compiled(chain(*nest(parts)), "sgd", "mse", "eager"), 4, **options
        )
        TRIALS.clear()
        model.train_on_batch(X, Y)
        return sum(TRIALS)

    assert 0 < trials(30) <= trials(3) + 3


@pytest.mark.backends("jax", "tensorflow")
def test_a_recomputed_block_has_the_verdict_from_the_check_of_the_model():
    def trials(**options):
        model = text_model(*(Counted(member=layers.Dense(4)) for _ in range(2)), layers.Dense(11))
        compiled(model, "sgd", token_loss(), FAST_MODE)
        fo.split_batches(model, 6, trim_padding=True, **options)
        TRIALS.clear()
        model.train_on_batch(*rows(12))
        return sum(TRIALS)

    assert trials(recompute=True) == trials() > 0


@pytest.mark.backends("tensorflow")
def test_a_graph_traces_the_micro_batch_once_with_a_new_optimizer_and_metric():
    model = compiled(chain(shapes := Shapes()), "adam", "mse", "graph", metrics=["mae"])
    fo.split_batches(model, 4)
    shapes.seen().clear()
    model.train_on_batch(X[:8], Y[:8])
    assert shapes.seen().count((4, 6)) == 1


@pytest.mark.backends("tensorflow")  # whose checkpoints leave records on each layer
def test_equal_layers_are_still_tried_once_after_their_weights_were_loaded(tmp_path):
    def trials(number):
        parts = [Counted(member=layers.Dense(6)) for _ in range(number)]
        model = compiled(chain(*parts), "sgd", "mse", "eager")
        model.save_weights(path := tmp_path / "model.weights.h5")
        model.load_weights(path)
        fo.split_batches(model, 4)
        TRIALS.clear()
        model.train_on_batch(X, Y)
        return sum(TRIALS)

    assert 0 < trials(6) == trials(2)


def shifted(axis):
    return lambda x: x - ops.mean(x, axis, keepdims=True) / 2


ALIKE = {
    "a flag": lambda: [Counted(), Counted(mixes=True)],
    "a closure": lambda: [Counted(shifted(1)), Counted(shifted(0))],
    "a member": lambda: [Counted(member=layers.Softmax(1)), Counted(member=layers.Softmax(0))],
    "an activation": lambda: [layers.Dense(6, shifted(1)), layers.Dense(6, shifted(0))],
    "an argument": lambda: [
        layers.Lambda(lambda x, axis: ops.softmax(x, axis), (6,), arguments={"axis": axis})
        for axis in (1, 0)
    ],
}


@pytest.mark.parametrize("difference", spread(ALIKE, "a member"))
def test_layers_that_look_equal_and_are_not(difference):
    whole = int(difference == "an activation")
    assert "mixes rows" in exact(lambda: chain(*ALIKE[difference]()), whole=whole)


@pytest.mark.once
def test_one_layer_that_was_given_another_call():
    def make():
        (layer := layers.Identity()).call = shifted(0)
        return chain(layers.Identity(), layer)

    assert "mixes rows" in exact(make)


class AroundItsCall(layers.Dense):
    def __call__(self, x, **keywords):
        return super().__call__(shifted(0)(x) if ops.is_tensor(x) else x, **keywords)


class OwnMoments(layers.BatchNormalization):
    def _moments(self, x, mask):
        return ops.max(x, 0), ops.var(x, 0)


class MaskByTheBatch(SameShape):
    def call(self, x):
        return x * 1

    def compute_mask(self, x, mask):
        return ops.logical_or(x[..., 0] >= ops.mean(x[..., 0], 0), np.arange(3) == 0)


def as_sequence(*middle):
    return [layers.Reshape((3, 2)), *middle]


def with_another_method():
    inner_loop = (layer := layers.SimpleRNN(6)).inner_loop
    layer.inner_loop = lambda sequences, **rest: inner_loop(shifted(0)(sequences), **rest)
    return as_sequence(layer)


def with_a_hook():
    (layer := layers.Identity()).register_forward_hook(
        lambda _, __, x: shifted(0)(x) if ops.is_tensor(x) else x
    )
    return [layer]


def scaling_the_gradient(x):
    scaled = x * ops.cast(ops.shape(x)[0], "float32")
    return scaled - ops.stop_gradient(scaled) + ops.stop_gradient(x)


# By name: layers whose rows meet outside any `call` of the user's, and how many are then not cut.
OUTSIDE_A_CALL = {
    "a layer as an activation": (lambda: [layers.Dense(6, layers.Softmax(0))], 1),
    "an operation as an activation": (lambda: [layers.Activation(ops.flip)], 0),
    "an activation of a vector": (
        lambda: [layers.EinsumDense("ab,b->a", (), "softmax"), layers.Reshape((1,))],
        1,
    ),
    "its own __call__": (lambda: [AroundItsCall(6)], 0),
    "its own moments": (lambda: [OwnMoments()], 0),
    "its own mask": (lambda: as_sequence(MaskByTheBatch(), layers.GlobalAveragePooling1D()), 0),
    "a Lambda's mask": (
        lambda: as_sequence(
            layers.Lambda(lambda x: x * 1, (3, 2), MaskByTheBatch().compute_mask),
            layers.GlobalAveragePooling1D(),
        ),
        0,
    ),
    "another method": (with_another_method, 1),
    "a stopped gradient": (lambda: [layers.Lambda(scaling_the_gradient, (6,))], 0),
    **({"a hook": (with_a_hook, 0)} if keras.backend.backend() == "torch" else {}),
}


@ignore_little_saving
@pytest.mark.parametrize("name", spread(OUTSIDE_A_CALL, "its own __call__", "a stopped gradient"))
def test_rows_that_meet_where_no_value_of_a_call_shows_it(name):
    make, whole = OUTSIDE_A_CALL[name]
    assert "cut calls" in exact(lambda: chain(*make()), whole=whole)


@pytest.mark.once
def test_one_loss_that_was_given_another_call():
    (loss := keras.losses.MeanSquaredError()).call = contrastive
    assert "cut calls" in exact(chain, loss=loss)


class CentredModel(keras.Sequential):
    def __call__(self, x, **keywords):
        outputs = super().__call__(x, **keywords)
        return shifted(0)(outputs) if ops.is_tensor(outputs) else outputs


@pytest.mark.once
def test_a_model_with_its_own_dunder_call_takes_cut_calls_and_no_positions():
    assert "own `__call__`" in exact(lambda: CentredModel([keras.Input((5,)), layers.Dense(2)]))
    model = compiled(CentredModel([keras.Input((4, 3)), layers.Dense(2)]), "sgd", "mse", FAST_MODE)
    fo.split_batches(model, 4, positions=2)
    with pytest.raises(ValueError, match=r"own `__call__`.*leave `positions` out"):
        model.train_on_batch(*arrays(0, [(8, 4, 3), (8, 4, 2)]))


@pytest.mark.once
def test_rows_that_are_flattened_and_restored_keep_one_pass():
    def make():
        x = layers.Reshape((3, 2))(layers.Dense(6)(inputs := keras.Input((5,))))
        x = ops.reshape(Counted(member=layers.Dense(2))(ops.reshape(x, (-1, 2))), (-1, 6))
        return keras.Model(inputs, layers.Dense(2)(x))

    assert "one pass" in exact(make, whole=1)  # that layer has three rows for each row


@pytest.mark.once
def test_noise_in_one_layer_hides_nothing_in_another():
    class Penalty(SameShape):
        def call(self, x):
            self.add_loss(ops.sum(x * x, -1) / ops.cast(ops.shape(x)[0], "float32"))
            return x

    def make():
        flip = [layers.Reshape((6, 1, 1)), layers.RandomFlip("horizontal"), layers.Flatten()]
        return chain(*flip, Penalty())

    assert "(Penalty) mixes rows" in exact(make)


@pytest.mark.once
def test_rows_that_meet_through_the_longest_though_the_first_batch_has_one_length():
    class ToLongest(layers.Layer):
        def call(self, h, tokens):
            kept = ops.cast(ops.any(tokens > 0, 0), "float32")[None, :, None]
            return ops.sum(h * kept, 1) / ops.sum(kept)

    def make():
        h = layers.Embedding(11, 4)(tokens := keras.Input((16,), dtype="int32"))
        return keras.Model(tokens, layers.Dense(2)(ToLongest()(h, tokens)))

    (tokens := rows(22)[0])[:11] = 7
    assert "(ToLongest) mixes rows" in exact(make, tokens)


@pytest.mark.backends("tensorflow", "torch")
@pytest.mark.parametrize("place", ["attribute", "_private", "object"])
def test_a_number_that_a_callback_raises_past_a_threshold(place):
    class Late(SameShape):
        attribute = _private = 0

        def __init__(self, schedule):
            super().__init__()
            self.schedule = schedule

        def call(self, x):
            epoch = self.attribute + self._private + self.schedule.object
            return x - ops.mean(x, 0) if epoch >= 2 else x

    runs = []
    for size in (4, None):
        keras.utils.set_random_seed(0)
        late = Late(schedule := SimpleNamespace(object=0))
        fo.split_batches(model := compiled(chain(late), "sgd", "mse", "eager"), size)
        for epoch in range(3):
            setattr(schedule if place == "object" else late, place, epoch)
            model.train_on_batch(X, Y)
        runs.append(np.concatenate([x.ravel() for x in model.get_weights()]))
    np.testing.assert_allclose(*runs, atol=1e-6)


@pytest.mark.parametrize(
    "how", ["cond", *(pytest.param(x, marks=not_on_jax) for x in ("if", "float"))]
)
def test_a_branch_that_no_made_up_input_takes_sees_the_whole_batch(how):
    class Rare(SameShape):
        def call(self, x):
            distance = ops.stop_gradient(ops.min(ops.abs(x[:, 0] - 77)))
            if how == "cond":
                return ops.cond(distance < 0.01, lambda: x - ops.mean(x, 0), lambda: x)
            return (
                x - ops.mean(x, 0)
                if (float(distance) if how == "float" else distance) < 0.01
                else x
            )

    def make():
        return keras.Sequential(
            [keras.Input((5,)), Rare(), layers.Activation("tanh"), layers.Dense(2)]
        )

    x = np.where(np.arange(X.size).reshape(X.shape) % 55 == 0, np.float32(77), X)
    assert "branches" in exact(make, x, mode=FAST_MODE if how == "cond" else "eager")


@on_torch
def test_a_hook_on_a_tensor_is_a_gradient_of_its_own():
    class Hooking(SameShape):
        def call(self, x):
            if (y := x * 1).requires_grad:
                y.register_hook(lambda gradient: gradient.clip(-0.01, 0.01))
            return y

    assert "has a gradient of its own" in exact(lambda: chain(Hooking()))


@pytest.mark.once
def test_a_trial_leaves_no_trace():
    class Busy(SameShape):
        def __init__(self):
            super().__init__()
            self.seeds, self.kept = keras.random.SeedGenerator(1), []

        def build(self, shape):
            self.total = self.add_weight((), "zeros", trainable=False)

        def call(self, x):
            if is_in_a_trial():
                random.random(), np.random.rand(), keras.random.uniform((), seed=self.seeds)
                self.total.assign_add(1.0), self.kept.append(1), outside.append(x)
                self.cache = x
            return x

    outside, model = [], mlp(keras.optimizers.SGD(0.0), middle=[busy := Busy()])
    fo.split_batches(model, 4)
    fo.model.members.make_global_seeds(model)
    before, generators = values(model.variables), devices.generator_state()
    model.train_on_batch(X, Y)
    assert_identical(values(model.variables), before)
    assert devices.generator_state() == generators
    assert (outside, list(busy.kept), hasattr(busy, "cache")) == ([], [], False)


@on_torch
def test_a_layer_that_needs_its_device_is_tried_there_without_nan(monkeypatch):
    """The device is simulated: it adds in any order, and a NaN would end the process."""
    device, seen = threading.local(), set()

    class OnDevice:
        def __enter__(self):
            self.before, device.is_on = getattr(device, "is_on", False), True

        def __exit__(self, *_):
            device.is_on = self.before

    class Kernel(SameShape):
        def call(self, x):
            if is_in_a_trial():
                assert device.is_on
                seen.add(bool(np.isnan(on_host(x)).any()))
                return x * (1 + 1e-7 * (time.perf_counter_ns() % 7))
            return x

    monkeypatch.setattr(type(devices), "present", lambda _: OnDevice)
    assert "one pass" in exact(lambda: chain(Kernel())) and seen == {False}


@pytest.mark.once
def test_a_long_start_is_explained_while_it_lasts(monkeypatch, caplog):
    class Slow(SameShape):
        def call(self, x):
            for _ in range(500 * is_in_a_trial()):
                if caplog.records:
                    break
                time.sleep(0.01)
            said.extend(record.message for record in caplog.records if is_in_a_trial())
            return x

    monkeypatch.setattr(reporting, "_PATIENCE", 0.05)
    said = []
    fo.split_batches(model := mlp("sgd", middle=[Slow()]), 4)
    with caplog.at_level(logging.WARNING):
        model.train_on_batch(X, Y)
    assert "split_batches is checking" in said[0]


# Positions and padding


class Shifting(layers.Layer):
    def call(self, x):
        return x + ops.pad(x, [(0, 0), (40, 0), (0, 0)])[:, :-40]


class Slicing(layers.Layer):
    """Takes all positions as a slice would, without a mask, and does something else to them."""

    def __init__(self, function):
        super().__init__(name="culprit")
        self.function = function

    def call(self, x):
        return self.function(ops.flip(x, 1))


HEADS = {
    "dilated": lambda: layers.Conv1D(5, 2, padding="causal", dilation_rate=4, name="culprit"),
    "softmax": lambda: layers.Softmax(1, name="culprit"),
    "far apart": lambda: Shifting(name="culprit"),
    "own gradient": lambda: UNCLEAN["clipping"](name="culprit"),
    "slice without a gradient": lambda: Slicing(ops.stop_gradient),
    "slice with its own gradient": lambda: Slicing(lambda x: UNCLEAN["clipping"].call(None, x)),
    "slice that clips": lambda: Slicing(lambda x: ops.clip(x, -10000, 10000)),
    "slice of some classes": lambda: Slicing(
        lambda x: ops.where(ops.arange(x.shape[2]) > 3, 0 * x, x)
    ),
}


@pytest.mark.parametrize("head", HEADS)
def test_a_head_in_which_positions_meet_is_refused_with_a_remedy(head):
    model = keras.Sequential([keras.Input((48, 3)), layers.Dense(5), HEADS[head]()])
    fo.split_batches(compiled(model, "sgd", "mse", FAST_MODE), 4, positions=8)
    with pytest.raises(ValueError, match=r"'culprit'.*leave `positions` out"):
        model.train_on_batch(*arrays(0, [(8, 48, 3), (8, 48, 5)]))


def text_model(*after):
    words = layers.Embedding(11, 4, "glorot_normal", mask_zero=True)
    return keras.Sequential([keras.Input((None,), dtype="int32"), words, *after])


@pytest.mark.once
@pytest.mark.filterwarnings("ignore:Layer '")
def test_a_maximum_over_long_text_is_refused_for_any_seed():
    for seed in range(4):
        keras.utils.set_random_seed(seed)
        model = text_model(layers.Conv1D(4, 3), layers.GlobalMaxPooling1D(), layers.Dense(2))
        fo.split_batches(compiled(model, "sgd", "mse", FAST_MODE), 4, trim_padding=True)
        with pytest.raises(ValueError, match=r"global_max.* reads the padding"):
            model.train_on_batch(rows(8, 400, seed)[0], Y[:8])


@pytest.mark.once
def test_a_metric_whose_state_counts_the_padding_is_refused():
    tokens, model = rows(8)[0], text_model(layers.Dense(1, "sigmoid"))
    compiled(
        model, "sgd", "binary_crossentropy", FAST_MODE, metrics=[keras.metrics.AUC(name="auc")]
    )
    fo.split_batches(model, 4, trim_padding=True)
    with pytest.raises(ValueError, match="'auc' counts padded"):
        model.train_on_batch(tokens, np.float32(tokens > 5)[..., None])


@ignore_little_saving
def test_batch_normalization_after_the_pooling_is_served():
    def make():
        return text_model(
            layers.GlobalAveragePooling1D(), layers.BatchNormalization(), layers.Dense(2)
        )

    assert "padding is trimmed" in exact(make, rows(22, 32)[0], trim_padding=True)


@pytest.mark.once
def test_padding_that_one_layer_zeroes_and_the_next_sums_is_served():
    def make():
        x = layers.Embedding(11, 4, mask_zero=True)(tokens := keras.Input((None,), dtype="int32"))
        x = ops.sum(x * ops.cast(tokens > 0, "float32")[..., None], 1)
        return keras.Model(tokens, layers.Dense(2)(x))

    assert "padding is trimmed" in exact(make, rows(22, 32)[0], trim_padding=True)


# The classes alone


class Largest(keras.metrics.Mean):
    def update_state(self, y_true, y_pred, sample_weight=None):
        super().update_state(ops.max(ops.abs(y_true - y_pred)))


class Mean(SameShape):
    def call(self, x):
        self.add_loss(ops.mean(x * x))
        return x


class Failing(SameShape):
    def call(self, x):
        assert not is_in_a_trial()
        return x


def warnings_of(middle=(), metrics=()):
    model = mlp(fo.SGDAccumulated(2), middle=middle, metrics=list(metrics))
    with warnings.catch_warnings(record=True, action="always") as caught:
        fit(model, X[:16], Y[:16], 4)
    assert int(model.optimizer.iterations.numpy()) == 4
    return [str(x.message) for x in caught if x.category is fo.AccumulationWarning]


MIXING = {
    "'culprit' (Centring) mixes": lambda: {"middle": [Centring(name="culprit")]},
    "'culprit' (Softmax) mixes": lambda: {"middle": [layers.Softmax(0, name="culprit")]},
    "'culprit' (Balance) adds": lambda: {"middle": [UNCLEAN["balance"](name="culprit")]},
    "metric 'culprit' mixes": lambda: {"metrics": [Largest(name="culprit")]},
    "metric 'dice' mixes": lambda: {"metrics": [keras.losses.dice]},
}


@pytest.mark.parametrize("text", spread(MIXING, *list(MIXING)[::3]))
def test_a_class_alone_warns_once_of_what_mixes_rows(text):
    [message] = warnings_of(**MIXING[text]())
    assert text in message and "split_batches" in message


@pytest.mark.once
def test_a_class_alone_makes_no_trial_of_stock_layers(monkeypatch):
    monkeypatch.delattr(Trial, "first_that_runs")
    assert warnings_of([layers.LayerNormalization()], ["mae"]) == []


def test_a_class_alone_says_nothing_of_a_mean_or_of_a_trial_that_fails():
    own = [lambda y, y_pred: ops.mean(ops.abs(y - y_pred)), "mae"]
    assert warnings_of([Mean(), Counted()], own) == warnings_of([Failing()]) == []


@pytest.mark.quick
def test_keras_s_activations_in_a_layer_of_one_s_own_are_no_gradient_of_its_own():
    """TensorFlow's `silu` has a custom gradient, and JAX's `relu` a custom derivative."""
    names = [
        "relu",
        "silu",
        "gelu",
        "mish",
        "elu",
        "selu",
        "softplus",
        "hard_silu",
        "log_sigmoid",
        "softmax",
    ]

    class Activating(layers.Layer):
        def call(self, x):
            return sum(keras.activations.get(name)(x) for name in names)

    model = keras.Sequential([keras.Input((3,)), layers.Dense(3), Activating()])
    split = fo.split_batches(compiled(model, "sgd", "mse", FAST_MODE), 2)
    model.train_on_batch(*np.ones((2, 4, 3), "float32"))
    assert split.whole_batch_loss is False


@pytest.mark.parametrize("way", ["class", "one pass", "cut calls"])
@pytest.mark.filterwarnings("error::fused_optimizers.AccumulationWarning")
def test_a_metric_that_gives_one_number_for_a_batch_logs_as_on_the_large_batch(way):
    """Keras counts such a metric once for each batch, however short the last one is."""

    def history(optimizer, batch_size):
        keras.utils.set_random_seed(0)
        inputs = keras.Input((5,))
        model = keras.Model(inputs, layers.Dense(1)(inputs)[:, 0])
        metrics = [keras.metrics.MeanAbsoluteError(), lambda y, y_pred: ops.mean(y * y_pred)]
        compiled(model, optimizer, "mse", FAST_MODE, metrics=metrics)
        if way != "class" and batch_size == 4:
            fo.split_batches(model, 3, whole_batch_loss=way == "cut calls")
        return model.fit(X[:21], Y[:21, 0], batch_size, 2, shuffle=False, verbose=0).history

    found, expected = history(fo.SGDAccumulated(4), 4), history(keras.optimizers.SGD(), 16)
    assert len(expected) == 3
    for name, values_by_epoch in expected.items():
        np.testing.assert_allclose(found[name], values_by_epoch, 1e-5, err_msg=name)


def test_a_metric_of_one_number_counts_a_window_that_began_in_the_epoch_before():
    model = mlp(fo.SGDAccumulated(2, learning_rate=0.0, carry_over=True), metrics=[first_targets])
    logs = model.fit(X[:12], Y[:12], 4, 2, shuffle=False, verbose=0).history["first_targets"]
    windows = Y[np.r_[8:12, 0:4], 0].mean(), Y[4:12, 0].mean()
    assert logs[1] == pytest.approx(np.mean(windows), rel=1e-5)


def first_targets(y, y_pred):
    return ops.mean(y[:, 0])
