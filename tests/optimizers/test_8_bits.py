"""With `state_bits=8`, each rule follows the stock float32 optimizer."""

import keras
import numpy as np
import pytest
from helpers.compact import SHAPES, distance, first_weights, gradients, has_codes, model_in
from helpers.halves import exact
from helpers.support import (
    BACKEND,
    FAST_MODE,
    MODES,
    RULES,
    Loop,
    arrays,
    assert_identical,
    flat,
    in_halves,
    mean_of,
    ours,
    spread,
    stock,
    values,
)
from keras import ops

import fused_optimizers as fo
from fused_optimizers.backends import backend
from fused_optimizers.backends.base.slices import Slices

START = first_weights()
RATES = {"SGD": 0.3, "Adagrad": 2.0, "Adadelta": 1.0, "Ftrl": 2.0, "Lion": 1e-3, "Lamb": 1e-2}
RATES |= {"Adafactor": 1e-2, "ScheduleFreeAdamW": 1e-2}


@pytest.fixture(autouse=True)
def small_slices(monkeypatch):
    """Give the kernel two full slices and a short one."""
    monkeypatch.setattr(type(backend), "slices_of", lambda _, x: Slices(np.prod(x.shape), 1600))


def loop_of(optimizer, mode="eager", dtype="float32", start=START, constraint=None):
    pairs = zip(start, ("kernel", "bias"), strict=False)
    variables = [keras.Variable(x.copy(), dtype=dtype, name=name) for x, name in pairs]
    variables[0].constraint = constraint
    return Loop(optimizer, mode, variables=variables)


def least_squares(loop, updates):
    """Fit a noisy linear map from features of unequal size. Return the loss on new rows."""
    truth, random = 0.2 * arrays(5, SHAPES)[0], np.random.default_rng(0)

    def errors(rows):
        x = random.standard_normal((rows, 67)) * np.geomspace(1, 0.05, 67)
        kernel, bias = exact(loop)
        return x, x @ (kernel - truth) + bias + 0.3 * random.standard_normal((rows, 62))

    for _ in range(updates):
        x, error = errors(16)
        loop.apply([(g / 160).astype("float32") for g in (x.T @ error, error.sum(0))])
    return np.mean(errors(2000)[1] ** 2)


PLAIN = [(rule, {}) for rule in ("Adam", "RMSprop", "Ftrl")]
CASES = {f"{rule} {list(own)}": (rule, own) for rule, own in [*RULES.items(), *PLAIN]}


@pytest.mark.parametrize("case", in_halves(CASES))
def test_each_rule_follows_its_32_bit_run(case):
    rule, settings = CASES[case]
    settings = settings | {"learning_rate": RATES.get(rule, 3e-3)}
    settings |= {"l1_regularization_strength": 1e-3} if rule == "Ftrl" and len(settings) > 1 else {}
    actual = loop_of(ours(rule, 1, state_bits=8, **settings), FAST_MODE)
    expected = loop_of(stock(rule, **settings), "eager" if "Free" in rule else FAST_MODE)
    losses = [least_squares(loop, 200) for loop in (actual, expected)]
    assert losses[1] < 0.7 * least_squares(loop_of(stock(rule)), 0)
    assert losses[0] == pytest.approx(losses[1], rel=0.01)
    assert distance(actual.weights, expected.weights, START) < 0.1
    assert {v.dtype for v in actual.optimizer.variables} & {"int8", "uint8", "int16"}


@pytest.mark.once
@pytest.mark.parametrize(("rule", "rate"), [("Ftrl", 2.0), ("ScheduleFreeAdamW", 1e-4)])
def test_state_that_gives_the_weight_itself_has_enough_bits(rule, rate):
    if rule not in RULES:
        pytest.skip(f"This Keras has no {rule}.")
    actual = loop_of(ours(rule, 1, learning_rate=rate, state_bits=8))
    expected = loop_of(stock(rule, learning_rate=rate))
    assert least_squares(actual, 200) == pytest.approx(least_squares(expected, 200), rel=0.01)
    assert distance(actual.weights, expected.weights, START) < 0.03


def trained(make, mode=FAST_MODE, dtype="float32", given=gradients, updates=8, **options):
    """Our loop at k=2, and the stock one on the windows' means, after the same updates."""
    actual = loop_of(make(ours, 2, state_bits=8), mode, dtype, **options)
    expected = loop_of(make(stock), **options)
    expected.optimizer.build(expected.variables)
    for first in range(0, 2 * updates, 2):
        actual.run(window := [given(first), given(first + 1)])
        pairs = zip(mean_of(window), expected.variables, strict=True)
        pairs = [(ops.convert_to_tensor(g), v) for g, v in pairs if g is not None]
        expected.optimizer.apply_gradients(pairs)
    return actual, expected


def assert_close(actual, expected, limit=0.03):
    assert has_codes(actual.optimizer)
    assert distance(exact(actual), expected.weights, actual.start) < limit


def adam(rule="Adam", own=(), **settings):
    def make(kind, *k, **bits):
        return kind(
            rule, *k, **bits, **dict(own if k else ()), **{"learning_rate": 1e-2} | settings
        )

    return make


OPTIONS = {
    "ema": adam(use_ema=True, ema_momentum=0.5, ema_overwrite_frequency=4),
    "weight decay": adam("AdamW", weight_decay=5.0),
    "global_clipnorm": adam("SGD", momentum=0.9, global_clipnorm=0.5, learning_rate=1.0),
    "clipnorm": adam("SGD", momentum=0.9, clipnorm=0.5, learning_rate=1.0),
    "clipvalue": adam("SGD", momentum=0.9, clipvalue=0.01, learning_rate=1.0),
    "loss_scale_factor": adam("SGD", momentum=0.9, loss_scale_factor=8.0, learning_rate=1.0),
    "no buffer": adam("SGD", {"buffer": False}, momentum=0.9, learning_rate=0.1),
    "transform": adam("SGD", {"gradient_transform": lambda g, _: g}, momentum=0.9),
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("option", in_halves(OPTIONS))
def test_the_options(option, dtype):
    assert_close(*trained(OPTIONS[option], dtype=dtype))


@pytest.mark.quick
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.default_flags
def test_a_constraint_and_missing_gradients(mode):
    def given(seed):  # the kernel has none in the second and the last window
        kernel, bias = gradients(seed)
        return [None if seed // 2 in (1, 4) else kernel, bias]

    constraint = keras.constraints.MaxNorm(1.0)
    make = adam("AdamW", weight_decay=5.0)
    assert_close(*trained(make, mode, "bfloat16", given, 5, constraint=constraint))


@pytest.mark.parametrize("mode", MODES[-2:])
@pytest.mark.parametrize("rule", ["Adam", "Adafactor"])
def test_a_traced_window_without_a_gradient_leaves_the_codes_alone(rule, mode):
    loop = loop_of(ours(rule, 2, state_bits=8, weight_decay=1.0), mode, "bfloat16")
    loop.run(map(gradients, range(4)))
    own = [v for v in loop.optimizer.variables if "kernel" in v.path and "buffer" not in v.path]
    before = values([loop.variables[0], *own])
    loop.run([None, gradients(seed)[1]] for seed in range(2))
    assert_identical(values([loop.variables[0], *own]), before)
    assert loop.optimizer.iterations.numpy() == 3


@pytest.mark.parametrize("mode", MODES)
def test_slices_change_no_result(mode, monkeypatch):
    def run():
        optimizer = fo.AdamWAccumulated(1, 1e-2, state_bits=8, use_ema=True)
        return flat(exact(loop_of(optimizer, mode, "float16").run(map(gradients, range(3)))))

    sliced = run()
    monkeypatch.undo()
    # A compiler may round otherwise in a loop, and so tip a few codes.
    assert np.mean(sliced != run()) < 0.02


def test_a_micro_batch_that_is_not_finite_is_skipped():
    actual = loop_of(fo.AdamAccumulated(2, 1e-2, state_bits=8, skip_nonfinite=True), FAST_MODE)
    for seed in range(4):
        actual.run([gradients(seed), [np.nan * g for g in gradients(seed)]])
    assert_close(actual, loop_of(keras.optimizers.Adam(1e-2)).run(map(gradients, range(4))))


@pytest.mark.parametrize("rule", spread(["Adam", "Adamax", "Nadam", "Lion", "RMSprop"], "Adam"))
def test_a_word_that_never_came_stays_and_a_rare_one_does_not_jump(rule):
    def given(seed):  # each group has a frequent word, absent ones, and ever rarer ones
        sizes = np.resize([1, 0, 0, *np.geomspace(1, 1e-9, 61)], (64, 64))
        is_there = (seed == 2) | (np.arange(64) == 0)
        return [(arrays(seed, [(64, 64)])[0] * sizes * is_there).astype("float32")]

    start = [np.zeros((64, 64), "float32")]
    actual, expected = trained(adam(rule), given=given, updates=30, start=start)
    [ours_moved], [stock_moved] = map(np.abs, (actual.weights, expected.weights))
    assert not ours_moved[:, 1:3].any()
    assert ours_moved[:, 3:].max() < 2 * stock_moved[:, 3:].max()


def test_a_slow_accumulator_does_not_stall():
    """Each step is far below the gap between two codes, beside a neighbour that sets the scale."""
    first, later = np.ones((2, 64, 64), "float32")
    first[:, 0], later[:, 0], later[:, 1:] = 2, 0, 0.05
    loop = loop_of(fo.AdagradAccumulated(1, state_bits=8), FAST_MODE, start=[0 * first])
    loop.run([[first]] + [[later]] * 200)
    squares = loop.optimizer.to_stock().variables[-1].numpy()
    assert squares[:, 1:].mean() == pytest.approx(0.1 + 1 + 200 * 0.05**2, rel=0.02)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_steps_far_below_an_8_bit_residual_add_up(dtype):
    step, ones = {"bfloat16": 2.0**-19, "float16": 2.0**-22}[dtype], np.ones((64, 64), "float32")
    loop = loop_of(fo.SGDAccumulated(1, step, state_bits=8), FAST_MODE, dtype, [ones])
    loop.run([[ones]] * 100)
    assert 1 - exact(loop)[0].mean() == pytest.approx(100 * step, rel=0.02)


def test_centered_rmsprop_stays_finite_on_a_constant_gradient():
    optimizer = fo.RMSpropAccumulated(1, 1e-6, 0.5, centered=True, state_bits=8)
    loop = loop_of(optimizer, FAST_MODE).run([[x / 10 for x in arrays(0, SHAPES)]] * 40)
    assert np.isfinite(flat(loop.weights)).all()


class Slow(keras.optimizers.Optimizer):
    """A third party's rule. It copies the weights in its build, and has an "average" of its own."""

    def build(self, variables):
        super().build(variables)
        self.speeds = [self.add_variable_from_reference(v, "average") for v in variables]
        self.anchors = [self.add_variable_from_reference(v, "anchor") for v in variables]
        for anchor, variable in zip(self.anchors, variables, strict=True):
            self.assign(anchor, variable)

    def update_step(self, gradient, variable, learning_rate):
        i = self._get_variable_index(variable)
        speed, pull = self.speeds[i], ops.subtract(variable, self.anchors[i])
        if BACKEND == "torch":
            speed.value.mul_(0.5).sub_((gradient + pull).detach())
        else:
            self.assign(speed, 0.5 * speed - gradient - pull)
        variable.assign_add(learning_rate * speed)


class SlowAccumulated(fo.Accumulating, Slow):
    pass


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_rule_of_one_s_own(dtype):
    def make(kind, *k, **bits):
        return (SlowAccumulated if k else Slow)(
            *k, 0.1, use_ema=True, ema_momentum=0.5, ema_overwrite_frequency=3, **bits
        )

    actual, expected = trained(make, dtype=dtype)
    assert_close(actual, expected)
    assert_identical(values(actual.optimizer.anchors), START)


@pytest.mark.backends("tensorflow")
def test_sparse_gradients_on_tensorflow_s_own_variables():
    import tensorflow as tf

    table = tf.Variable(START[0].astype("float16"))
    optimizer = fo.AdamWAccumulated(1, 1e-2, state_bits=8)
    expected = Loop(keras.optimizers.AdamW(1e-2), start=START[:1])
    apply = tf.function(lambda x: optimizer.apply([tf.IndexedSlices(x, [3, 5, 3])], [table]))
    for seed in range(6):
        apply(rows := gradients(seed)[0][:3])
        np.add.at(dense := np.zeros(SHAPES[0], "float32"), [3, 5, 3], rows)
        expected.apply([dense])
    assert distance([table.numpy()], expected.weights, START[:1]) < 0.03


@pytest.mark.parametrize("way", ["class", "one line", "loss scale"])
def test_fit(way):
    x, y = arrays(3, [(32, 67), (32, 62)])
    optimizer = fo.AdamAccumulated(1 if way == "one line" else 4, 1e-2, state_bits=8)
    wrapped = keras.optimizers.LossScaleOptimizer(optimizer) if way == "loss scale" else optimizer
    actual, expected = (
        model_in("float32", wrapped),
        model_in("float32", keras.optimizers.Adam(1e-2)),
    )
    if way == "one line":
        fo.split_batches(actual, 4)
    actual.fit(x, y, 16 if way == "one line" else 4, epochs=4, shuffle=False, verbose=0)
    expected.fit(x, y, 16, epochs=4, shuffle=False, verbose=0)
    assert has_codes(optimizer)
    assert distance(actual.get_weights(), expected.get_weights(), START) < 0.03


@pytest.mark.parametrize(("dtype", "most"), [("float32", 10.3), ("bfloat16", 9.3)])
def test_the_bytes_for_each_weight(dtype, most):
    model = model_in(dtype, fo.AdamAccumulated(2, state_bits=8))
    model.optimizer.build(model.weights[:1])
    held = [model.get_weights()[0], *model.optimizer.get_weights()]
    assert most - 0.3 < sum(x.nbytes for x in held) / held[0].size <= most
    assert held[-1].dtype == "float32"  # the window's sum


@pytest.mark.once
@pytest.mark.parametrize("bits", [16, 4, 0, "8", 8.0, True, None])
def test_another_width_is_refused(bits):
    with pytest.raises(ValueError, match="`state_bits` must be the integer 32 or 8"):
        fo.AdamAccumulated(2, state_bits=bits)


@pytest.mark.backends("tensorflow", "torch")
def test_float64_is_refused_at_the_build():
    optimizer = fo.AdamAccumulated(2, state_bits=8)
    with pytest.raises(ValueError, match="the float64 weight 'kernel'"):
        optimizer.build([keras.Variable(START[0], dtype="float64", name="kernel")])
    assert not optimizer.built
