"""bfloat16 and float16 weights follow the stock float32 optimizer on the same gradients."""

import keras
import numpy as np
import pytest
from helpers.halves import (
    DTYPES,
    advance,
    assert_follows,
    assert_rounds_to,
    exact_in_16_bits,
    model_in,
    small_gradients,
)
from helpers.support import (
    BACKEND,
    FAST_MODE,
    MODES,
    RULES,
    Loop,
    flat,
    in_halves,
    mean_of,
    ours,
    regression,
    spread,
    stock,
)
from keras import ops

import fused_optimizers as fo

START = exact_in_16_bits(0)
PAIRS = [("bfloat16", "float32"), ("float16", "float16")]


def trained(make, reference, mode, dtypes, steps=6, gradients=small_gradients, **options):
    """Two loops after the same updates: ours at k=2 in `dtypes`, and `reference` in float32."""

    def loop(optimizer, mode, dtypes):
        variables = [
            keras.Variable(array.copy(), dtype=dtype, name=name)
            for array, dtype, name in zip(START, dtypes, ("kernel", "bias"), strict=True)
        ]
        variables[0].constraint = options.get("constraint")
        options.get("prepare", lambda *_: None)(optimizer, variables)
        return Loop(optimizer, mode, variables=variables)

    loops = loop(make, mode, dtypes), loop(reference, "eager", ["float32"] * 2)
    return advanced(*loops, range(steps), gradients)


def advanced(actual, expected, steps, gradients=small_gradients):
    for step in steps:
        window = [gradients(2 * step), gradients(2 * step + 1)]
        for given in window:
            pairs = zip(given, actual.variables, strict=True)
            actual.apply([g if g is None else ops.cast(g, v.dtype) for g, v in pairs])
        pairs = zip(mean_of(window), expected.variables, strict=True)
        pairs = [(ops.convert_to_tensor(g), v) for g, v in pairs if g is not None]
        if not expected.optimizer.built:
            expected.optimizer.build(expected.variables)
        expected.optimizer.apply_gradients(pairs)
    return actual, expected


@pytest.mark.parametrize("rule", in_halves(RULES))
def test_each_class_with_both_types_in_one_model(rule):
    settings = RULES[rule] | {"learning_rate": 1e-3, "weight_decay": 0.3, "use_ema": True}
    settings |= {"ema_momentum": 0.5, "ema_overwrite_frequency": 4}
    loops = trained(ours(rule, 2, **settings), stock(rule, **settings), FAST_MODE, DTYPES)
    assert_follows(*loops)


@pytest.mark.quick
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_steps_far_below_the_rounding_add_up(dtype, mode):
    size = {"bfloat16": 2.0**-8, "float16": 2.0**-11}[dtype]  # of the rounding just below 1
    ones, gradient = [np.ones(4, "float32")], [ops.full((4,), 2.0**-10, dtype)]
    actual = Loop(fo.AdamAccumulated(1, size / 20), mode, ones, dtype=dtype).run([gradient] * 40)
    expected = Loop(keras.optimizers.Adam(size / 20), start=ones)
    expected.run([[np.full(4, 2.0**-10, "float32")]] * 40)
    assert_follows(actual, expected)
    np.testing.assert_array_equal(flat(actual.weights), 1 - 2 * size)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtypes", spread(PAIRS, PAIRS[0]), ids=str)
def test_constraints_clipping_exclusions_and_missing_gradients(dtypes, mode):
    def gradients(seed):  # the kernel has none in the second and the last window
        kernel, bias = small_gradients(seed)
        return [None if seed // 2 in (1, 5) else kernel, bias]

    def prepare(optimizer, variables):
        is_by_name = dtypes[1] == "float16"
        optimizer.exclude_from_weight_decay(*(([], ["kernel"]) if is_by_name else (variables[:1],)))

    settings = {"learning_rate": 1e-3, "weight_decay": 0.5, "global_clipnorm": 1e-3}
    optimizers = fo.AdamWAccumulated(2, **settings), keras.optimizers.AdamW(**settings)
    options = {"constraint": keras.constraints.MaxNorm(1.0), "prepare": prepare}
    assert_follows(*trained(*optimizers, mode, dtypes, gradients=gradients, **options))


@pytest.mark.parametrize(("rule", "k"), [("SGD", 2), ("Adam", 1)])  # these are exact
def test_without_a_buffer(rule, k):
    settings = {"learning_rate": 0.01, "weight_decay": 0.3}
    settings |= {"momentum": 0.9} if rule == "SGD" else {}
    variables = [keras.Variable(a, dtype=d) for a, d in zip(START, DTYPES, strict=True)]
    actual = Loop(ours(rule, k, buffer=False, **settings), FAST_MODE, variables=variables)
    batches = [small_gradients(seed) for seed in range(6)]
    actual.run(list(map(ops.cast, batch, DTYPES)) for batch in batches)
    expected = Loop(stock(rule, **settings), start=START)
    assert_follows(actual, expected.run(mean_of(batches[i : i + k]) for i in range(0, 6, k)))


class Anchored(keras.optimizers.Optimizer):
    """A third party's rule, which copies the weights in its build and goes by their paths."""

    def build(self, variables):
        super().build(variables)
        self.anchors = [self.add_variable(v.shape, dtype=v.dtype) for v in variables]
        self.factors = [3.0 if v.path == "bias" else 1.0 for v in variables]
        for anchor, variable in zip(self.anchors, variables, strict=True):
            anchor.assign(variable)

    def update_step(self, gradient, variable, learning_rate):
        i = self._get_variable_index(variable)
        pull = ops.subtract(variable, self.anchors[i])
        variable.assign_sub(learning_rate * (self.factors[i] * gradient + pull))


class AnchoredAccumulated(fo.Accumulating, Anchored):
    pass


def test_a_subclass_with_a_rule_of_its_own():
    assert_follows(*trained(AnchoredAccumulated(2, 0.25), Anchored(0.25), FAST_MODE, DTYPES))


def test_state_that_a_subclass_adds_after_our_build_is_float32():
    class Extended(fo.SGDAccumulated):
        def build(self, variables):
            super().build(variables)
            self.extra = self.add_variable_from_reference(variables[0], "extra")

    optimizer = Extended(2)
    optimizer.build([keras.Variable(START[0], dtype="bfloat16")])
    assert optimizer.extra.dtype == "float32"


def test_no_residual_outlives_the_weight_that_it_belonged_to():
    optimizers = fo.SGDAccumulated(2, 0.1), keras.optimizers.SGD(0.1)
    loops = trained(*optimizers, FAST_MODE, DTYPES)
    for loop in loops:
        for variable in loop.variables:
            variable.assign(np.zeros(variable.shape, "float32"))
        loop.start = loop.weights
    assert_follows(*advanced(*loops, range(6, 8)))


@pytest.mark.backends("tensorflow", "torch")
def test_training_goes_on_from_set_weights():
    models = [
        model_in(DTYPES, fo.AdamAccumulated(1, 1e-3)),
        model_in(["float32"] * 2, keras.optimizers.Adam(1e-3)),
    ]
    start = [2 + abs(x) for x in exact_in_16_bits(5, [v.shape for v in models[0].weights])]
    for model in models:
        advance(model, range(3)).set_weights(start)
        advance(model, [3] * 60)
    assert np.median(np.abs(flat(models[1].get_weights()) - flat(start))) > 0.05
    # The residual of the old weight is below the new one's rounding, and may stay.
    assert_rounds_to(models[0].weights, models[1].weights, roundings=2)


def test_an_update_that_fails_unwritten_loses_nothing():
    failures, seen = [], []

    def transform(gradients, variables):
        seen[:] = gradients[0].dtype, variables[0]
        if failures:
            raise failures.pop()
        return gradients

    optimizers = fo.SGDAccumulated(2, 0.1, gradient_transform=transform), keras.optimizers.SGD(0.1)
    actual, expected = trained(*optimizers, "eager", DTYPES)
    assert "float32" in str(seen[0]) and seen[1] is actual.variables[0]
    failures.append(KeyError("once"))
    with pytest.raises(KeyError, match="once"):
        actual.run([small_gradients(20), small_gradients(21)])
    actual.optimizer.flush()
    expected.apply(mean_of([small_gradients(20), small_gradients(21)]))
    assert_follows(actual, expected)


def linear(dtype, optimizer, lora=False):
    """A model whose gradient for each bias is exactly 2**-10, whatever its weights are."""
    layer = keras.layers.Dense(2, dtype=dtype, bias_initializer="ones", kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((5,)), layer])
    if lora:
        layer.enable_lora(2, a_initializer="ones")
    model.compile(optimizer, lambda _, y: ops.sum(y, -1) * 2.0**-10)
    return model


def test_training_goes_on_from_the_exact_average_after_the_end_of_fit():
    settings = {"learning_rate": 1e-2, "use_ema": True, "ema_momentum": 0.5}
    loops = trained(ours("Adam", 2, **settings), stock("Adam", **settings), "eager", PAIRS[0])
    for loop in loops:
        loop.optimizer.finalize_variable_values(loop.variables)
    assert_follows(*advanced(*loops, range(6, 9)))


@pytest.mark.quick
@pytest.mark.parametrize("case", ["lora", "ema", "swapped ema"])
def test_fit(case):
    settings = {"learning_rate": 4e-4, "use_ema": "ema" in case, "ema_momentum": 0.5}
    x, y = np.ones((64, 5), "float32"), regression(64)[1]
    models = []
    for dtype, optimizer, size in (
        ("bfloat16", fo.AdamAccumulated(2, **settings), 2),
        ("float32", keras.optimizers.Adam(**settings), 4),
    ):
        models.append(linear(dtype, optimizer, case == "lora"))
        swaps = [keras.callbacks.SwapEMAWeights(True)] if case == "swapped ema" else []
        models[-1].fit(x, y, batch_size=size, epochs=2, verbose=0, callbacks=swaps)
    actual, expected = (model.layers[0] for model in models)
    assert expected.bias.numpy().max() < 1 - 2.0**-7
    # On TensorFlow, Keras swaps by adding and subtracting, which rounds at the size of the sum.
    roundings = 4 if case == "swapped ema" and BACKEND == "tensorflow" else 1
    assert_rounds_to([actual.bias], [expected.bias], roundings)
    if case == "lora":
        assert_rounds_to([actual.lora_kernel_b], [expected.lora_kernel_b])
        assert not actual.get_weights()[0].astype("float32").any()  # the frozen kernel


@pytest.mark.parametrize(
    ("dtype", "ema", "size"), [("float32", 0, 12), ("float16", 0, 14), ("bfloat16", 1, 20)]
)
def test_the_bytes_of_adam_s_state_for_each_weight(dtype, ema, size):
    optimizer = fo.AdamAccumulated(2, use_ema=bool(ema))
    optimizer.build([keras.Variable(START[0], dtype=dtype)])
    assert sum(x.itemsize for x in optimizer.get_weights() if x.shape == (4, 3)) == size
