"""What works on the stock optimizer works on ours, or says why not."""

import re
import threading
import warnings
from collections import UserDict
from types import MappingProxyType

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
    fit,
    ignore_open_window,
    mean_of,
    mlp,
    regression,
)
from keras import layers, ops

import fused_optimizers as fo

pytestmark = pytest.mark.quick
X, Y = regression(24)
BATCHES = [arrays(seed) for seed in range(1, 5)]


def test_assigning_keras_s_name_sets_k():
    loop = Loop(fo.SGDAccumulated(2, 0.1))
    loop.optimizer.gradient_accumulation_steps = 4
    large = Loop(keras.optimizers.SGD(0.1)).run([mean_of(BATCHES)])
    assert_same_training(loop.run(BATCHES).weights, large.weights, loop.start)
    loop.optimizer.gradient_accumulation_steps = None
    assert loop.optimizer.accumulation_steps == 4
    with pytest.raises(ValueError, match="gradient_accumulation_steps=0"):
        loop.optimizer.gradient_accumulation_steps = 0


@pytest.mark.parametrize("mode", MODES[:2])
def test_a_variable_that_never_gets_a_gradient_is_named_once(mode):
    variables = [keras.Variable(a, name=n) for a, n in zip(arrays(0), ("on", "cut"), strict=True)]
    with pytest.warns(UserWarning, match=r"Gradients do not exist for variables \['cut'\]") as seen:
        Loop(fo.SGDAccumulated(2), mode, variables=variables).run([g, None] for g, _ in BATCHES)
    assert sum("cut" in str(warning.message) for warning in seen) == 1


def test_a_variable_with_some_gradients_is_not_named():
    with warnings.catch_warnings(action="error", category=UserWarning):
        Loop(fo.SGDAccumulated(2)).run([[BATCHES[0][0], None], BATCHES[1]] * 2)


@pytest.mark.once
@pytest.mark.parametrize("mapping", [MappingProxyType, UserDict])
def test_any_mapping_is_a_config(mapping):
    decay = {"initial_learning_rate": 0.5, "decay_steps": 9}
    rate = keras.optimizers.schedules.serialize(keras.optimizers.schedules.CosineDecay(**decay))
    config = mapping({"learning_rate": mapping({**rate, "config": mapping(decay)})})
    for optimizer in (
        fo.accumulated(mapping({"class_name": "SGD", "config": config}), 4),
        fo.SGDAccumulated.from_config(mapping({**config, "accumulation_steps": 4})),
    ):
        assert (float(optimizer.learning_rate), optimizer.accumulation_steps) == (0.5, 4)


@ignore_open_window
@pytest.mark.backends("jax", "torch")
def test_a_state_tree_is_not_lost_in_silence():
    def make():
        keras.backend.clear_session()  # a tree goes by names
        return mlp(fo.AdamAccumulated(4, 0.1))

    saved, fresh = make(), make()
    fit(saved, X, Y, 4, 1)
    tree = saved.get_state_tree(value_format="numpy_array")
    del tree["metrics_variables"]
    with pytest.warns(fo.AccumulationWarning, match="not built") as caught:
        fresh.set_state_tree(tree)
    message = str(caught.pop(fo.AccumulationWarning).message)
    eval(re.search(r"Call `(.*?)`", message)[1], {"model": fresh})
    fresh.set_state_tree(tree)
    assert_identical(fit(fresh, X, Y, 4, 1), fit(saved, X, Y, 4, 1))


@pytest.mark.parametrize("options", [{"buffer": False}, {"use_ema": True}], ids=str)
def test_eager_calls_and_then_fit(options):
    model = mlp(fo.AdamAccumulated(2, ema_overwrite_frequency=1, **options))
    for _ in range(2):
        variables = model.trainable_variables
        model.optimizer.apply([ops.ones(v.shape) for v in variables], variables)
    fit(model, X, Y, 12, 1)
    assert model.optimizer.iterations.numpy() == 2


@pytest.mark.backends("jax")
@pytest.mark.filterwarnings("ignore:An epoch is shorter")
def test_float8_with_a_flush():
    model = mlp()
    model.quantize("float8")
    model.compile(fo.SGDAccumulated(4), "mse")
    fit(model, X[:12], Y[:12], 12, callbacks=[fo.callbacks.FlushAtEpochEnd()])
    assert model.optimizer.iterations.numpy() == 2


@pytest.mark.parametrize("own", [False, True])
def test_what_a_transform_assigns_is_kept_or_refused(own):
    def transform(gradients, _):
        calls.assign(calls + 1)
        return gradients

    model = mlp(fo.SGDAccumulated(2, gradient_transform=transform))
    calls = model.optimizer.add_variable((), name="calls") if own else keras.Variable(0.0)
    if BACKEND == "jax" and not own:
        with pytest.raises(ValueError, match=r"optimizer\.add_variable"):
            fit(model, X, Y, 4, 1)
    else:
        fit(model, X, Y, 4, 1)
        assert calls.numpy() == 3


def test_the_remedies_for_an_open_window_work_under_loss_scaling():
    model = mlp(keras.optimizers.LossScaleOptimizer(fo.SGDAccumulated(4, carry_over=True)))
    for remedy, updates in (("discard", 0), ("flush", 1)):
        with pytest.warns(fo.OpenWindowWarning) as caught:
            fit(model, X, Y, 12, 1)
        message = str(caught.pop(fo.OpenWindowWarning).message)
        [call] = re.findall(rf"`([^`]*\.{remedy}\(\))`", message)
        eval(call, {"model": model, "fused_optimizers": fo})
        ours = fo.unwrap(model.optimizer)
        assert (int(ours.pending_steps), ours.iterations.numpy()) == (0, updates)


@pytest.mark.backends("tensorflow", "torch")
def test_a_model_with_its_own_optimizer_hears_of_its_open_window(tmp_path):
    class Owner(keras.Sequential):
        def train_step(self, data):
            variables = self.trainable_variables
            self.own.apply([ops.ones(v.shape) for v in variables], variables, weight=1)
            return {"loss": ops.zeros(())}

    model = Owner([keras.Input((5,)), layers.Dense(2)])
    model.compile(loss="mse")
    model.own = fo.SGDAccumulated(4, name="own", carry_over=True)
    with pytest.warns(fo.OpenWindowWarning, match="2 of 4.*'own'"):
        fit(model, X, Y, 4, 1)
    fit(model, X, Y, 4, 1)
    model.save_weights(tmp_path / "model.weights.h5")


@pytest.mark.backends("tensorflow", "jax")
def test_flushing_leaves_asynchronous_dispatch_on():
    class Listener(keras.callbacks.Callback):
        async_safe = True

        def on_train_batch_end(self, batch, logs=None):
            threads.append(threading.current_thread())

    threads = []
    small, large = mlp(fo.SGDAccumulated(4, 0.1)), mlp(keras.optimizers.SGD(0.1))
    fit(mlp("sgd"), X, Y, 24, 1, callbacks=[Listener()])
    stock_is_async = threads.pop() is not threading.main_thread()
    start = large.get_weights()
    weights = fit(small, X, Y, 4, callbacks=[Listener(), fo.callbacks.FlushAtEpochEnd()])
    assert_same_training(weights, fit(large, X, Y, 16), start)
    assert sum(t is not threading.main_thread() for t in threads) == 12 * stock_is_async


def allows_tf32():
    if BACKEND == "jax":
        import jax

        return jax.config.jax_default_matmul_precision != "highest"
    if BACKEND == "torch":
        import torch

        cudnn = torch.backends.cudnn
        return cudnn.conv.fp32_precision == "tf32" if hasattr(cudnn, "conv") else cudnn.allow_tf32
    import tensorflow as tf

    return tf.config.experimental.tensor_float_32_execution_enabled()


def test_verify_compares_at_full_precision(request):
    if BACKEND == "jax":  # the tests run at the highest
        import jax

        jax.config.update("jax_default_matmul_precision", None)
        request.addfinalizer(lambda: jax.config.update("jax_default_matmul_precision", "highest"))

    def loss(y, y_pred):
        seen.append(allows_tf32())
        return keras.losses.mean_squared_error(y, y_pred)

    seen, model = [], mlp(fo.SGDAccumulated(2), loss)
    model.test_on_batch(X, Y)  # builds the loss
    seen.clear()
    assert fo.verify(model, X, np.zeros_like(Y)).exact
    assert seen.count(False) >= 3  # the large batch, and each micro-batch
    assert allows_tf32()
