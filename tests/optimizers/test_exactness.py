"""Every class and option, in custom loops, against the stock optimizer on the mean gradient."""

import inspect

import keras
import numpy as np
import pytest
from helpers.support import (
    FAST_MODE,
    MODES,
    RULES,
    Loop,
    arrays,
    assert_identical,
    assert_same_training,
    mean_of,
    ours,
    spread,
    stock,
    values,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import fused_optimizers as fo

schedules = keras.optimizers.schedules
SHARED_OPTIONS = [
    {},
    {"clipnorm": 0.3},
    {"clipvalue": 0.2},
    {"global_clipnorm": 0.3},
    {"weight_decay": 0.5},
    {"loss_scale_factor": 8.0},
    {"use_ema": True, "ema_momentum": 0.5, "ema_overwrite_frequency": 2},
    {"learning_rate": schedules.ExponentialDecay(0.1, 1, 0.5)},
    {"learning_rate": lambda: 0.05},
]
TOGETHER = {name: value for options in SHARED_OPTIONS[3:8] for name, value in options.items()}


def in_the_usual_mode(cases, in_every_mode):
    """Pair each case with the usual mode, and one of them with the other modes too."""
    others = [(in_every_mode, mode) for mode in MODES if mode != FAST_MODE]
    return [(case, FAST_MODE) for case in cases] + others


def compare(rule, k, options, mode="eager", batches=None, start=None, **variable_options):
    options = {"learning_rate": 0.1, **options}
    batches = batches or [arrays(seed) for seed in range(1, 3 * k + 1)]
    loop = Loop(ours(rule, k, **options), mode, start, **variable_options).run(batches)
    reference = Loop(stock(rule, **options), start=start, **variable_options)
    reference.run(mean_of(batches[i : i + k]) for i in range(0, len(batches), k))
    assert_same_training(loop.weights, reference.weights, reference.start)
    assert int(loop.optimizer.iterations.numpy()) == len(batches) // k
    return loop


def test_every_keras_optimizer_has_a_class_with_the_same_defaults():
    wrappers = {"Optimizer", "LossScaleOptimizer", "MultiOptimizer"}
    names = {
        name
        for name, cls in inspect.getmembers(keras.optimizers, inspect.isclass)
        if issubclass(cls, keras.optimizers.Optimizer)
    }
    assert names - wrappers == set(RULES) | {"Muon"}
    for rule in RULES:
        optimizer, expected = ours(rule, 2), getattr(keras.optimizers, rule)().get_config()
        del expected["name"], expected["gradient_accumulation_steps"]
        assert isinstance(optimizer, getattr(keras.optimizers, rule))
        assert expected.items() <= optimizer.get_config().items()


def showing_scale(rule, **options):
    """Settings under which a wrongly scaled gradient gives other weights."""
    options |= RULES[rule]
    if rule in ("Lion", "Adafactor"):  # these see only the direction, which clipping turns
        return options | {"clipvalue": 0.5}
    return options | ({"epsilon": 0.5} if hasattr(stock(rule), "epsilon") else {})


@pytest.mark.parametrize(("rule", "mode"), in_the_usual_mode(RULES, "AdamW"))
@pytest.mark.quick
def test_each_class(rule, mode):
    compare(rule, 3, showing_scale(rule, weight_decay=0.1), mode)


@pytest.mark.parametrize(("options", "mode"), in_the_usual_mode(SHARED_OPTIONS, TOGETHER))
@pytest.mark.quick
def test_each_shared_option(options, mode):
    compare("SGD", 2, options, mode)


@settings(max_examples=30)
@given(
    rule=st.sampled_from(["Adam", "AdamW", "SGD", "RMSprop"]),
    k=st.integers(1, 5),
    shapes=st.lists(st.sampled_from([(), (1,), (3,), (4, 3), (2, 1, 3)]), min_size=1, max_size=3),
    shared=st.sampled_from(SHARED_OPTIONS),
    optional_state=st.booleans(),
)
@pytest.mark.once
def test_drawn_k_shapes_and_options(rule, k, shapes, shared, optional_state):
    options = (RULES[rule] if optional_state else {}) | shared
    batches = [arrays(seed, shapes) for seed in range(1, 3 * k + 1)]
    compare(rule, k, options, batches=batches, start=arrays(0, shapes))


@pytest.mark.parametrize("weight", [1e-20, 3.0, 1e37])
@pytest.mark.parametrize("rule", spread(RULES, "Adam"))
def test_the_size_of_equal_weights_does_not_matter(rule, weight):
    options = showing_scale(rule, learning_rate=0.02)
    batches = [arrays(seed) for seed in range(1, 5)]
    loop = Loop(ours(rule, 2, **options))
    for gradients in batches:
        loop.apply(gradients, weight)
    reference = Loop(stock(rule, **options)).run([mean_of(batches[:2]), mean_of(batches[2:])])
    assert_same_training(loop.weights, reference.weights, reference.start)


@pytest.mark.parametrize("nesterov", [False, True])
def test_a_rate_of_zero_leaves_only_the_momentum(nesterov):
    rate = schedules.PiecewiseConstantDecay([0, 1], [0.1, 0.0, 0.1])
    compare("SGD", 2, {"learning_rate": rate, "momentum": 0.9, "nesterov": nesterov}, FAST_MODE)


def test_the_result_of_a_transform_is_not_overwritten():
    fixed = [keras.ops.convert_to_tensor(a) for a in arrays(1)]
    loop = Loop(fo.SGDAccumulated(2, 0.1, gradient_transform=lambda *_: fixed))
    loop.run([arrays(2)] * 4)
    assert_identical(values(fixed), arrays(1))
    assert_same_training(loop.weights, _ragged(loop.start) - 0.2 * _ragged(arrays(1)), loop.start)


@pytest.mark.parametrize("mode", MODES)
def test_constraints_act_once_per_update(mode):
    variables = [[keras.Variable(a) for a in arrays(0)] for _ in range(2)]
    for kernel, _ in variables:
        kernel.constraint = keras.constraints.MinMaxNorm(0.0, 0.5, rate=0.3)  # not idempotent
    batches = [arrays(seed) for seed in range(1, 5)]
    loop = Loop(fo.SGDAccumulated(2, 0.1), mode, variables=variables[0]).run(batches)
    reference = Loop(stock("SGD", learning_rate=0.1), variables=variables[1])
    reference.run([mean_of(batches[:2]), mean_of(batches[2:])])
    assert_same_training(loop.weights, reference.weights, reference.start)


@pytest.mark.parametrize("mode", MODES)
def test_nothing_but_the_window_changes_between_updates(mode):
    loop = Loop(fo.AdamWAccumulated(3, 0.1, use_ema=True), mode)
    loop.run(arrays(seed) for seed in range(3))
    window = ("pending_steps", "window_weight", "gradient_counts", "_buffer")
    state = loop.variables + [v for v in loop.optimizer.variables if not v.name.endswith(window)]
    before = values(state)
    for pending in (1, 2):
        loop.apply(arrays(5))
        assert_identical(values(state), before)
        assert int(loop.optimizer.pending_steps) == pending


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize(("rule", "mode"), in_the_usual_mode(RULES, "AdamW"))
def test_missing_gradients(rule, mode):
    batches = [arrays(seed) for seed in range(1, 9)]
    for index in (0, 3, 4, 5):  # missing at a window's start, at its end, and throughout
        batches[index][0] = None
    compare(rule, 2, {"weight_decay": 0.2, **RULES[rule]}, mode, batches)


@pytest.mark.parametrize("mode", MODES)
def test_a_variable_without_a_gradient_escapes_its_constraint(mode):
    loop = Loop(fo.AdamWAccumulated(2, 0.1), mode)
    loop.variables[0].constraint = keras.constraints.NonNeg()
    loop.run([[None, arrays(1)[1]]] * 2)
    assert_identical(loop.weights[:1], loop.start[:1])
    assert np.abs(loop.weights[1] - loop.start[1]).min() > 0.05


def test_a_variable_left_out_of_a_call_counts_as_none():
    loop, batches = Loop(fo.SGDAccumulated(2, 1.0)), [arrays(1), arrays(2)]
    loop.apply(batches[0])
    loop.optimizer.apply([batches[1][1]], loop.variables[1:])
    steps = [batches[0][0] / 2, (batches[0][1] + batches[1][1]) / 2]
    assert_same_training(loop.weights, np.subtract(*map(_ragged, (loop.start, steps))), loop.start)


def _ragged(arrays):
    return np.array(arrays, dtype=object)


def test_a_micro_batch_with_no_gradient_at_all_warns_and_keeps_its_place():
    loop = Loop(fo.SGDAccumulated(2, 1.0))
    loop.apply(arrays(1))
    with pytest.warns(fo.AccumulationWarning, match="No gradients"):
        loop.apply([None, None])
    assert_same_training(loop.weights, _ragged(loop.start) - _ragged(arrays(1)) / 2, loop.start)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_low_precision_weights_get_a_float32_buffer(dtype):
    # In 16 bits, 2048 + 1 is 2048, and the mean would come out as 0.
    loop = Loop(fo.SGDAccumulated(4, 1.0), FAST_MODE, [np.zeros(2, "float32")], dtype=dtype)
    loop.run([keras.ops.full((2,), value, dtype)] for value in (2048, 1, -2048, 0))
    assert loop.optimizer.variables[-1].dtype == "float32"
    np.testing.assert_array_equal(loop.weights[0].astype("float32"), -0.25)


@pytest.mark.backends("tensorflow", "torch")
def test_float64_keeps_its_precision():
    variable = keras.Variable(np.zeros(1), dtype="float64")
    optimizer = fo.SGDAccumulated(2, 1.0)
    for gradient, weight in ((1 / 3, 0.1), (1 / 7, 0.3)):
        optimizer.apply([np.array([gradient])], [variable], weight=weight)
    np.testing.assert_allclose(variable.numpy(), -(0.1 / 3 + 0.3 / 7) / 0.4, rtol=1e-14)


def test_decay_counts_updates_and_leaves_the_rate_settable():
    loop = Loop(fo.SGDAccumulated(2, lr=1.0, decay=0.5), FAST_MODE, [np.zeros(1, "float32")])
    loop.run([[np.ones(1, "float32")]] * 4)
    assert float(loop.optimizer.lr.numpy()) == 1.0
    loop.optimizer.lr = 4.0
    loop.run([[np.ones(1, "float32")]] * 2)
    np.testing.assert_allclose(loop.weights[0], -(1 + 1 / 1.5 + 4 / 2), rtol=1e-6)


@pytest.mark.parametrize("mode", MODES)
def test_float8_ranges_take_the_maximum_of_the_window(mode):
    loop = Loop(fo.AdamAccumulated(3, 0.1), mode, [np.ones(2, "float32")] * 2)
    loop.variables[0].overwrite_with_gradient = True
    for window in ([[9, 1], [2, 7], [3, 3]], [[1, 2], [2, 1], [0, 0]]):
        loop.run([np.array(ranges, "float32"), np.ones(2, "float32")] for ranges in window)
        np.testing.assert_array_equal(loop.weights[0], np.max(window, axis=0))
    np.testing.assert_allclose(loop.weights[1], 0.8, rtol=1e-4)


class Wandering(keras.optimizers.Optimizer):
    """A third-party rule with state of its own, and its own `apply` and `decay`."""

    def __init__(self, learning_rate=0.1, decay=0.5, **options):
        super().__init__(learning_rate, **options)
        self.decay = decay
        self.calls = self.add_variable((), name="calls")

    def build(self, variables):
        super().build(variables)
        self.anchors = [
            self.add_variable(v.shape, name=f"anchor{i}") for i, v in enumerate(variables)
        ]
        for anchor, variable in zip(self.anchors, variables, strict=True):
            anchor.assign(keras.ops.copy(variable.value))

    def apply(self, grads, trainable_variables=None):
        self.calls.assign_add(1)
        super().apply([g if g is None else g * abs(g) for g in grads], trainable_variables)

    def update_step(self, gradient, variable, learning_rate):
        anchor = self.anchors[self._get_variable_index(variable)]
        self.assign(anchor, anchor * self.decay + gradient / self.calls)
        self.assign_sub(variable, anchor * learning_rate)

    def get_config(self):
        return super().get_config() | {"decay": self.decay}


class WanderingAccumulated(fo.Accumulating, Wandering):
    pass


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize("mode", MODES)
def test_a_third_party_optimizer(mode):
    batches = [arrays(seed) for seed in range(1, 7)]
    batches[2][0] = batches[3][0] = None
    loop = Loop(WanderingAccumulated(2, 0.2, decay=0.7), mode).run(batches)
    reference = Loop(Wandering(0.2, 0.7)).run(mean_of(batches[i : i + 2]) for i in (0, 2, 4))
    assert_same_training(loop.weights, reference.weights, reference.start)
    assert float(loop.optimizer.calls.numpy()) == 3
    converted = fo.accumulated(reference.optimizer, 4)
    assert (type(converted), converted.decay) == (WanderingAccumulated, 0.7)


def test_a_subclass_keeps_its_own_update_step():
    class Signed(fo.AdamAccumulated):
        def update_step(self, gradient, variable, learning_rate):
            self.assign_sub(variable, keras.ops.sign(gradient))

    loop = Loop(Signed(2), FAST_MODE).run([arrays(1)] * 2)
    expected = [w - np.sign(g) for w, g in zip(loop.start, arrays(1), strict=True)]
    assert_same_training(loop.weights, expected, loop.start)


@pytest.mark.backends("tensorflow")
@pytest.mark.parametrize("mode", MODES)
def test_plain_tensorflow_variables(mode):
    import tensorflow as tf

    def make():
        return [tf.Variable(a, constraint=lambda w: w * 0.9) for a in arrays(0)]

    batches = [arrays(seed) for seed in range(1, 5)]
    loop = Loop(fo.AdamWAccumulated(2, 0.1), mode, variables=make()).run(batches)
    reference = Loop(stock("AdamW", learning_rate=0.1), variables=make())
    reference.run([mean_of(batches[:2]), mean_of(batches[2:])])
    assert_same_training(loop.weights, reference.weights, reference.start)


@pytest.mark.backends("tensorflow")
def test_a_schedule_that_xla_cannot_compile_works_in_graph_mode():
    import tensorflow as tf

    class Outside(schedules.LearningRateSchedule):
        def __call__(self, step):
            return tf.reshape(tf.py_function(lambda s: 0.1 / (1 + int(s)), [step], "float32"), ())

    compare("Adam", 2, {"learning_rate": Outside()}, "graph")


@pytest.mark.backends("tensorflow")
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("weights", [[None] * 6, [0, 2, 1, 3, 0, 1]])
def test_sparse_rows_with_duplicates_give_the_dense_result(mode, weights):
    import tensorflow as tf

    options = {"learning_rate": 0.1, "clipnorm": 1.0}
    start = arrays(0, [(5, 2)])
    loop = Loop(fo.AdamAccumulated(3, **options), mode, start)
    dense = []
    for seed, weight in enumerate(weights):
        rows, indices = arrays(seed, [(3, 2)])[0], np.array([seed % 4, 1, 1])
        dense.append(np.zeros((5, 2), "float32"))
        np.add.at(dense[-1], indices, rows)
        sparse = tf.IndexedSlices(tf.constant(rows), tf.constant(indices), tf.constant([5, 2]))
        loop.apply([dense[-1] if seed == 4 else sparse], weight)
    shares = [1 if weight is None else weight for weight in weights]
    means = [np.average(dense[i : i + 3], 0, shares[i : i + 3]).astype("float32") for i in (0, 3)]
    reference = Loop(stock("Adam", **options), start=start).run([mean] for mean in means)
    assert_same_training(loop.weights, reference.weights, start)


@pytest.mark.backends("torch")
def test_torch_reads_nothing_from_the_device():
    import torch

    reads = []
    to_host = ("item", "tolist", "numpy", "cpu", "__array__", "__bool__", "__float__", "__int__")

    class Counting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            reads.extend([function] * (function.__name__ in to_host))
            return function(*arguments, **keywords or {})

    for rule in ("Adam", "AdamW", "SGD", "RMSprop"):
        loop = Loop(ours(rule, 4, **RULES[rule])).run([arrays(1)] * 4)
        with Counting():
            loop.run([arrays(1)] * 8)
        assert int(loop.optimizer.iterations.numpy()) == 3
    assert reads == []


@pytest.mark.backends("torch", "jax")
def test_stateless_calls_leave_their_arguments_and_the_optimizer_alone():
    loop = Loop(fo.AdamAccumulated(2, 0.1))
    loop.optimizer.build(loop.variables)
    before = loop.optimizer.get_weights()
    weights, state = ([v.value for v in vs] for vs in (loop.variables, loop.optimizer.variables))
    for seed in (1, 2):
        weights, state = loop.optimizer.stateless_apply(state, arrays(seed), weights)
    assert_identical(loop.optimizer.get_weights() + loop.weights, before + loop.start)
    reference = Loop(stock("Adam", learning_rate=0.1)).run([mean_of([arrays(1), arrays(2)])])
    assert_same_training(values(weights), reference.weights, reference.start)
