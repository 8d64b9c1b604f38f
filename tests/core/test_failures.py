"""A call that fails leaves the state as it was, or the next call says what is left of it."""

import re
import threading
import warnings

import keras
import numpy as np
import pytest
from helpers.failing import checked_mse
from helpers.support import (
    MODES,
    Loop,
    arrays,
    assert_identical,
    assert_same_training,
    fit,
    mean_of,
    mlp,
    regression,
    values,
)
from keras import ops

import fused_optimizers as fo
from fused_optimizers.backends import backend

SETTINGS = {"learning_rate": 0.1, "momentum": 0.9}
BATCHES = [arrays(seed) for seed in range(1, 7)]
X, Y = regression(24)


def assert_follows_the_large_batch(loop, windows):
    large = Loop(keras.optimizers.SGD(**SETTINGS)).run(map(mean_of, windows))
    assert_same_training(loop.weights, large.weights, loop.start)


def follow_the_remedy(message, optimizer):
    """Run the first call that the message names, on a model under `LossScaleOptimizer`."""
    model = keras.Model()
    model.optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
    eval(
        re.search(r"`(fused_optimizers.*?)`", message)[1], {"fused_optimizers": fo, "model": model}
    )


def failing(rule, call, error=MemoryError, **settings):
    """An optimizer whose `update_step` raises at its `call`th call."""
    calls = []

    class Failing(rule):
        def update_step(self, *arguments):
            calls.append(1)
            if len(calls) == call:
                raise error
            super().update_step(*arguments)

    return type("FailingAccumulated", (fo.Accumulating, Failing), {})(**SETTINGS, **settings)


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
def test_an_update_that_fails_before_it_writes_can_be_made_again(error):
    loop = Loop(failing(keras.optimizers.SGD, 1, error, accumulation_steps=3))
    with pytest.raises(error):
        loop.run(BATCHES[:3])
    assert_identical(loop.weights, loop.start)
    assert int(loop.optimizer.pending_steps) == 3
    with pytest.raises(RuntimeError, match="The window is whole") as caught:
        loop.apply(BATCHES[2])
    follow_the_remedy(str(caught.value), loop.optimizer)
    assert_follows_the_large_batch(loop.run(BATCHES[3:]), [BATCHES[:3], BATCHES[3:]])


def test_a_window_of_one_is_as_before_the_call():
    loop = Loop(failing(keras.optimizers.SGD, 3, accumulation_steps=1)).run(BATCHES[:1])
    with pytest.raises(MemoryError):
        loop.apply(BATCHES[1])
    assert_follows_the_large_batch(loop.run(BATCHES[1:2]), [BATCHES[:1], BATCHES[1:2]])


def test_buffers_divided_in_place_are_put_back(monkeypatch):
    settings = {**SETTINGS, "clipvalue": 9.0}
    loop = Loop(fo.SGDAccumulated(3, **settings)).run(BATCHES[:2])
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(type(loop.optimizer), "_clip_gradients", lambda *_: 1 / 0)
        loop.apply(BATCHES[2])
    loop.optimizer.flush()
    assert_follows_the_large_batch(loop, [BATCHES[:3]])


def test_half_written_weights_are_reported_also_from_a_checkpoint():
    loop = Loop(failing(keras.optimizers.SGD, 2, accumulation_steps=2))
    with pytest.raises(MemoryError):
        loop.run(BATCHES[:2])
    loaded = Loop(failing(keras.optimizers.SGD, 0, accumulation_steps=2))
    loaded.optimizer.build(loaded.variables)
    loaded.optimizer.set_weights(loop.optimizer.get_weights())
    for each in (loop, loaded):
        for call in (each.optimizer.flush, lambda each=each: each.apply(BATCHES[0])):
            with pytest.raises(RuntimeError, match="only some of them") as caught:
                call()
        follow_the_remedy(str(caught.value), each.optimizer)
        assert each.run(BATCHES[:2]).optimizer.iterations.numpy() == 1


@pytest.mark.parametrize("folded", [0, 1])
def test_ctrl_c_inside_a_fold(folded, monkeypatch):
    loop, fold = Loop(fo.SGDAccumulated(3, **SETTINGS)).run(BATCHES[:folded]), backend.fold

    def interrupted(buffers, gradients, *others):
        fold(buffers[:1], gradients[:1], *others)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(backend, "fold", interrupted)
        loop.apply(BATCHES[0])
    if folded:  # an empty window has nothing to lose
        with pytest.raises(RuntimeError, match="holds part of it") as caught:
            loop.apply(BATCHES[0])
        follow_the_remedy(str(caught.value), loop.optimizer)
    assert_follows_the_large_batch(loop.run(BATCHES[3:]), [BATCHES[3:]])


def test_a_build_that_fails_can_be_made_again(monkeypatch):
    loop, clean = (Loop(fo.SGDAccumulated(3, **SETTINGS)) for _ in range(2))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(backend, "beside", lambda _: 1 / 0)
        loop.apply(BATCHES[0])
    states = [each.run(BATCHES[:4]).optimizer.get_weights() for each in (loop, clean)]
    assert_identical(*states)


@pytest.mark.parametrize("mode", MODES)
def test_no_mode_trains_on_from_a_failure(mode):
    broken = Loop(failing(keras.optimizers.SGD, 2, accumulation_steps=2))
    with pytest.raises(MemoryError):
        broken.run(BATCHES[:2])
    loop = Loop(failing(keras.optimizers.SGD, 0, accumulation_steps=2), mode)
    loop.optimizer.build(loop.variables)
    loop.optimizer.set_weights(broken.optimizer.get_weights())
    if mode in ("xla", "jit"):  # these cannot raise
        loop.run(BATCHES)
    else:
        with pytest.raises(Exception, match="only some of them"):
            loop.run(BATCHES)
    assert_identical(loop.weights, loop.start)


@pytest.mark.backends("tensorflow", "torch")
@pytest.mark.parametrize("weighed", [False, True])
def test_a_bad_batch_at_each_place_in_a_window(weighed):
    small = mlp(fo.SGDAccumulated(3, **SETTINGS), checked_mse)
    large = mlp(keras.optimizers.SGD(**SETTINGS))
    start = large.get_weights()
    if weighed:
        fo.weigh_batches(small)
    for x, y in zip(np.split(X, 6), np.split(Y, 6), strict=True):
        small.train_on_batch(x, y)
        before = small.optimizer.get_weights()
        with pytest.raises(Exception, match="bad row"):
            small.train_on_batch(x, np.full_like(y, 99))
        assert_identical(small.optimizer.get_weights(), before)
    assert_same_training(small.get_weights(), fit(large, X, Y, 12, 1), start)


@pytest.mark.backends("tensorflow")
def test_a_graph_that_fails_before_its_first_gradient_writes_nothing():
    import tensorflow as tf

    loop = Loop(fo.SGDAccumulated(3, **SETTINGS))

    @tf.function
    def step(gradients, y):
        one = 1 + tf.reduce_sum(checked_mse(y, y))
        loop.optimizer.apply([gradient * one for gradient in gradients], loop.variables)

    for batch in BATCHES[:3]:
        with pytest.raises(tf.errors.InvalidArgumentError, match="bad row"):
            step(batch, tf.fill((1, 1), 99.0))
        step(batch, tf.zeros((1, 1)))
    assert_follows_the_large_batch(loop, [BATCHES[:3]])


@pytest.mark.backends("tensorflow")
@pytest.mark.parametrize("place", [0, 1, 2])
def test_a_graph_whose_backward_pass_fails_is_never_silent(place):
    import tensorflow as tf

    loop = Loop(fo.SGDAccumulated(3, **SETTINGS))

    @tf.function
    def step(first, last):
        loop.optimizer.apply([tf.debugging.check_numerics(first, "bad"), last], loop.variables)

    for batch in BATCHES[:place]:
        step(*batch)
    with pytest.raises(tf.errors.InvalidArgumentError):
        step(BATCHES[0][0] * np.nan, BATCHES[0][1])
    assert_identical(loop.weights, loop.start)
    try:
        step(*BATCHES[place])
    except tf.errors.InvalidArgumentError as error:
        assert place > 0
        follow_the_remedy(error.message, loop.optimizer)
        place = -1
    for batch in BATCHES[place + 1 : 3]:
        step(*batch)
    assert_follows_the_large_batch(loop, [BATCHES[:3]])


@pytest.mark.backends("tensorflow")
def test_a_transform_that_fails_in_a_graph_loses_nothing():
    import tensorflow as tf

    poison = tf.Variable(np.nan)

    def transform(gradients, _):
        return [tf.debugging.check_numerics(g + poison, "bad") for g in gradients]

    loop = Loop(fo.SGDAccumulated(3, gradient_transform=transform, **SETTINGS), "graph")
    with pytest.raises(tf.errors.InvalidArgumentError, match="bad"):
        loop.run(BATCHES[:3])
    with pytest.raises(tf.errors.InvalidArgumentError, match="The window is whole"):
        loop.apply(BATCHES[2])
    poison.assign(0)
    loop.call("flush")
    assert_follows_the_large_batch(loop.run(BATCHES[3:]), [BATCHES[:3], BATCHES[3:]])


def test_threads_share_an_optimizer_that_is_not_yet_built():
    optimizer, variables = fo.SGDAccumulated(4, 1.0), [keras.Variable(np.zeros(2, "float32"))]

    def work():
        for _ in range(30):
            optimizer.apply([ops.ones(2)], variables)

    threads = [threading.Thread(target=work) for _ in range(4)]
    with warnings.catch_warnings(action="error"):
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert_identical(values(variables), [np.full(2, -30)])


@pytest.mark.backends("torch")
def test_cuda_graph_capture_is_refused(monkeypatch):
    import torch

    loop = Loop(fo.SGDAccumulated(2)).run(BATCHES[:1])
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="CUDA graph"):
        loop.apply(BATCHES[1])
    assert int(loop.optimizer.pending_steps) == 1
