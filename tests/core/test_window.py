"""Weights, bad gradients, `gradient_transform` and changes of k: cases with known results."""

import keras
import numpy as np
import pytest
from helpers.support import (
    BACKEND,
    MODES,
    Loop,
    arrays,
    assert_identical,
    assert_same_training,
    mean_of,
    stock,
)

import fused_optimizers as fo

pytestmark = pytest.mark.quick
COMPILED = MODES[1:]
BAD_WEIGHTS = [-1.0, float("nan"), float("inf")]


def scalar_loop(optimizer, mode="eager"):
    return Loop(optimizer, mode, [np.zeros(1, "float32")])


def one(value):
    return [np.array([value], "float32")]


@pytest.mark.parametrize("mode", MODES)
def test_a_window_of_weight_zero_makes_no_update(mode):
    loop = Loop(fo.AdamWAccumulated(2, 0.1, weight_decay=0.5), mode)
    for _ in range(2):
        loop.apply([g * np.nan for g in arrays(1)], weight=0)
    assert_identical(loop.weights, loop.start)
    assert (int(loop.optimizer.iterations.numpy()), int(loop.optimizer.pending_steps)) == (0, 0)


@pytest.mark.parametrize("weight", [*BAD_WEIGHTS, "3", [1, 2], np.ones(2), 1e39])
def test_a_bad_weight_raises_and_changes_nothing(weight):
    loop = Loop(fo.AdamAccumulated(2)).run([arrays(1)])
    before = loop.optimizer.get_weights()
    with pytest.raises(ValueError, match=r"`weight` must be.*Received: weight="):
        loop.optimizer.apply(arrays(2), weight=weight)
    assert_identical(loop.optimizer.get_weights(), before)


@pytest.mark.backends("tensorflow", "jax")
@pytest.mark.parametrize("mode", COMPILED)
def test_a_bad_weight_in_a_trace_counts_as_zero(mode):
    loop = scalar_loop(fo.SGDAccumulated(4, 1.0), mode)
    for weight in BAD_WEIGHTS:
        loop.apply(one(100), weight)
    loop.apply(one(3), 2)
    assert (loop.weights[0], int(loop.optimizer.skipped_steps)) == (-3, 3)


@pytest.mark.parametrize("mode", MODES)
def test_nan_reaches_the_weights_but_does_not_outlive_its_window(mode):
    loop = scalar_loop(fo.SGDAccumulated(2, 1.0), mode).run([one(np.nan), one(1)])
    assert np.isnan(loop.weights[0])
    loop.variables[0].assign(np.zeros(1))
    assert loop.run([one(1), one(3)]).weights[0] == -2


@pytest.mark.backends("tensorflow", "jax")
@pytest.mark.parametrize("mode", COMPILED)
def test_changing_k_needs_no_retrace_and_loses_no_gradient(mode):
    loop = scalar_loop(fo.SGDAccumulated(8, 1.0), mode)
    loop.optimizer.build(loop.variables)
    loop.run([one(1), one(2), one(3)])
    loop.optimizer.accumulation_steps = 2
    loop.run([one(6), one(10), one(30)])
    assert (loop.weights[0], loop.traces) == (-(3 + 20), 1)


@pytest.mark.backends("tensorflow")
@pytest.mark.parametrize("jit_compile", [False, True])
def test_the_window_can_be_read_in_a_trace(jit_compile):
    import tensorflow as tf

    loop = scalar_loop(fo.SGDAccumulated(9, 1.0, loss_scale_factor=2.0))
    optimizer = loop.optimizer

    @tf.function(jit_compile=jit_compile)
    def step(gradient):
        optimizer.accumulate([gradient], loop.variables)
        mean = optimizer.accumulated_gradients[0]
        if optimizer.pending_steps >= 2:
            optimizer.flush()
        return mean[0], optimizer.pending_steps

    results = [tuple(map(float, step(tf.constant([g])))) for g in (2.0, 6.0, 10.0)]
    assert (results, loop.weights[0]) == ([(1, 1), (2, 0), (5, 1)], -2)


@pytest.mark.parametrize("mode", MODES)
def test_the_transform_sees_the_unscaled_mean_before_clipping(mode):
    def square(gradients, variables):
        return [g * g + v for g, v in zip(gradients, variables, strict=True)]

    options = {"learning_rate": 0.1, "global_clipnorm": 2.0}
    optimizer = fo.SGDAccumulated(2, gradient_transform=square, loss_scale_factor=4.0, **options)
    loop = Loop(optimizer, mode).run([4 * g for g in arrays(seed)] for seed in (1, 2))
    reference = Loop(stock("SGD", **options))
    reference.apply(square(mean_of([arrays(1), arrays(2)]), reference.start))
    assert_same_training(loop.weights, reference.weights, reference.start)


@pytest.mark.parametrize("result", [None, [], [None], [np.zeros(2, "float32")]])
def test_a_bad_transform_result_raises_and_keeps_the_window(result):
    loop = scalar_loop(fo.SGDAccumulated(2, 1.0, gradient_transform=lambda g, v: result))
    with pytest.raises(ValueError, match="result of `gradient_transform`"):
        loop.run([one(1), one(3)])
    loop.optimizer.gradient_transform = None
    loop.optimizer.flush()
    assert loop.weights[0] == -2


# On JAX, Keras's wrapper has only its stateless form.
@pytest.mark.parametrize("mode", COMPILED if BACKEND == "jax" else MODES)
def test_loss_scaling_hides_an_overflow_from_the_window(mode):
    wrapper = keras.optimizers.LossScaleOptimizer(fo.SGDAccumulated(2, 1.0), initial_scale=8.0)
    loop = scalar_loop(wrapper, mode)
    wrapper.build(loop.variables)
    wrapper.build = lambda variables: None  # the stock wrapper builds again at every call
    loop.run([one(8 * 1), one(np.inf)])
    assert int(fo.unwrap(wrapper).pending_steps) == 1
    assert loop.run([one(4 * 3)]).weights[0] == -2  # the scale has halved


def test_pending_steps_is_a_snapshot():
    loop = scalar_loop(fo.SGDAccumulated(3))
    seen = [loop.run([one(1)]).optimizer.pending_steps for _ in range(4)]
    assert list(map(int, seen)) == [1, 2, 0, 1]
