"""`split_batches` beside rematerialisation, offloading, kernel choices and several optimizers."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import keras
import numpy as np
import pytest
from gradients import input_gradient, update, value_and_gradients
from helpers.splitting import (
    Probe,
    assert_as_unsplit,
    compiled,
    contrastive,
    ignore_little_saving,
)
from helpers.support import BACKEND, FAST_MODE, assert_identical, mlp, regression, spread, values
from helpers.unclean import Centring, SameShape
from keras import layers, ops

import fused_optimizers as fo

X, Y = regression(22)


def assert_exact(make, loss=contrastive, mode=FAST_MODE, size=4, **fit):
    def build(optimizer):
        keras.utils.set_random_seed(0)
        return compiled(make(), optimizer, loss, mode)

    return assert_as_unsplit(build, X, Y, 11, size, **fit)[0]


class Rematerialised(keras.Model):
    def __init__(self, *middle):
        super().__init__()
        self.body, self.head = mlp(middle=[Probe(), *middle]), layers.Dense(2)
        self.head.build((None, 2))
        self.built = True

    def block(self, x):
        return ops.tanh(self.body(x, training=True))

    def call(self, x):
        return self.head(keras.remat(lambda x: self.block(x))(x))


@pytest.mark.parametrize("loss", spread(["mse", contrastive], contrastive))
def test_a_remat_function_that_the_model_keeps(loss):
    """Stock Keras on JAX keeps the first weights in it, so the reference makes it at each call."""

    class Keeping(Rematerialised):
        def __init__(self):
            super().__init__()
            self.kept = keras.remat(self.block)

        def call(self, x):
            return self.head(self.kept(x))

    kinds = iter([Keeping, Rematerialised])
    assert_exact(lambda: next(kinds)(), loss, most_rows=4, validation_data=(X, Y))


@pytest.mark.parametrize("middle", [[], [Centring]], ids=["clean", "unclean"])
def test_a_block_inside_remat(middle):
    assert_exact(lambda: Rematerialised(*(kind() for kind in middle)), most_rows=4)


@pytest.mark.parametrize("loss", spread(["mse", contrastive], contrastive))
def test_a_model_that_was_made_inside_a_remat_scope(loss):
    def make():
        with keras.RematScope("full"):
            return mlp(middle=[layers.Dense(3, "tanh")])

    assert_exact(make, loss, "eager" if BACKEND == "tensorflow" else FAST_MODE)  # as Keras needs


@pytest.mark.backends("torch")  # elsewhere, Keras itself cannot rematerialise a change of state
def test_a_rematerialised_batch_normalization():
    assert_exact(lambda: Rematerialised(layers.BatchNormalization()), most_rows=4)


@pytest.mark.backends("torch")
@pytest.mark.parametrize("middle", [[], [Centring]], ids=["clean", "unclean"])
def test_a_checkpoint_that_runs_again_in_another_thread_as_on_cuda(middle, monkeypatch):
    import torch

    backward = torch.Tensor.backward
    with ThreadPoolExecutor(1) as pool:
        monkeypatch.setattr(torch.Tensor, "backward", lambda x: pool.submit(backward, x).result())
        assert_exact(lambda: Rematerialised(*(kind() for kind in middle)), most_rows=4)


@pytest.mark.backends("torch")
def test_activations_that_are_kept_on_the_host():
    import torch

    with torch.autograd.graph.save_on_cpu():
        assert_exact(mlp)


@pytest.mark.backends("torch")
def test_the_second_pass_keeps_the_kernel_choices_of_the_first():
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    class Attending(SameShape):
        def call(self, x):
            chosen.add(torch.backends.cudnn.enabled)
            with torch.backends.cudnn.flags(deterministic=True):
                x = x.reshape(-1, 1, 3, 2)
            return torch.nn.functional.scaled_dot_product_attention(x, x, x).reshape(-1, 6)

    class Penalized(keras.Model):
        def __init__(self):
            super().__init__()
            self.critic, self.built = mlp(middle=[Probe(), Attending()]), True

        def call(self, x):
            return x[:, :2]

        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            with sdpa_kernel(SDPBackend.MATH), torch.backends.cudnn.flags(enabled=False):
                slopes = input_gradient(self.critic, x)
            return ops.mean(slopes**2)

    chosen = set()
    assert_exact(Penalized, None, most_rows=4)
    assert chosen == {False}
    assert torch.backends.cudnn.enabled and torch.backends.cuda.flash_sdp_enabled()


@pytest.mark.backends("torch")
def test_dropout_with_a_state_that_is_seeded_anew_whenever_the_generator_is_set(monkeypatch):
    """As that of cuDNN's RNNs is."""
    import torch

    state, set_state = SimpleNamespace(generator=None), torch.set_rng_state

    def set_and_forget(value):
        state.generator = None
        set_state(value)

    class Dropping(SameShape):
        def call(self, x):
            if state.generator is None:
                state.generator = torch.Generator().manual_seed(int(torch.randint(999, ())))
            return x * torch.rand(x.shape, generator=state.generator)

    monkeypatch.setattr(torch, "set_rng_state", set_and_forget)
    dense = layers.Dense(1, use_bias=False, kernel_initializer="ones")
    model = keras.Sequential([keras.Input((1,)), dense, Dropping()])
    compiled(model, keras.optimizers.SGD(1.0), lambda y, out: out, "eager")
    split = fo.split_batches(model, 3)
    for _ in range(2):
        model.set_weights([np.ones((1, 1))])
        model(np.ones((1, 1)))
        loss = model.train_on_batch(np.ones((8, 1)), np.ones((8, 1)), return_dict=True)["loss"]
        assert 1 - model.get_weights()[0].item() == pytest.approx(loss, rel=1e-5)
        model.reset_metrics()
    assert "sees the whole" not in str(split)


@pytest.mark.backends("torch")
def test_auto_asks_an_intel_gpu_for_its_own_memory(monkeypatch):
    import torch

    from fused_optimizers.backends import MemoryEstimator

    answers = {"mem_get_info": (50, 99), "memory_allocated": 10, "memory_reserved": 20}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.xpu, name, lambda device, answer=answer: answer)
    weight = SimpleNamespace(value=SimpleNamespace(device=torch.device("xpu")))
    setting = SimpleNamespace(model=SimpleNamespace(weights=[weight]), is_stock=False)
    assert MemoryEstimator(setting, X, None).device_memory() == (10, 70)


@pytest.mark.backends("jax")
def test_a_debug_callback_beside_batch_normalization():
    import jax

    class Printing(SameShape):
        def call(self, x):
            jax.debug.callback(lambda x: None, x)
            return x

    assert_exact(lambda: mlp(middle=[Printing(), layers.BatchNormalization(), Printing()]), "mse")


class GAN(keras.Model):
    """Its step updates the critic with the optimizer that the critic was compiled with."""

    def __init__(self):
        super().__init__()
        self.maker, self.built = mlp(), True
        self.critic = keras.Sequential([keras.Input((2,)), layers.Dense(1)])
        self.critic.compile(keras.optimizers.SGD(0.1, momentum=0.9))

    def call(self, x):
        return self.maker(x)

    def train_step(self, data):
        def fake():
            return self.critic(self.maker(data[0]))

        for optimizer, player, loss in (
            (self.critic.optimizer, self.critic, lambda: fake() ** 2 - self.critic(data[1])),
            (self.optimizer, self.maker, lambda: (fake() - 1) ** 2),
        ):
            weights = player.trainable_variables
            value, found = value_and_gradients(lambda loss=loss: ops.mean(loss()), weights)
            update(optimizer, found, weights)
        return {"value": value}


@pytest.mark.backends("tensorflow", "torch")
@ignore_little_saving
def test_auto_and_verify_leave_the_optimizer_of_a_sub_model_alone():
    def make(optimizer):
        keras.utils.set_random_seed(0)
        optimizer.build((model := GAN()).maker.trainable_variables)
        return compiled(model, optimizer, None, "eager")

    model, _ = assert_as_unsplit(make, X, Y, 11, "auto")
    before = values(model.weights + model.critic.optimizer.variables)
    report = fo.verify(model, X, Y)
    assert report.exact and report.relative_error < 1e-5
    assert_identical(values(model.weights + model.critic.optimizer.variables), before)
