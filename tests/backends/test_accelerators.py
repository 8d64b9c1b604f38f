"""What only an accelerator would show, simulated on a CPU; and the settings of a whole process."""

import threading

import keras
import numpy as np
import pytest
from helpers.splitting import assert_as_unsplit, compiled
from helpers.support import BACKEND, FAST_MODE, Loop, arrays, flat, mlp, regression
from keras import layers, ops

import fused_optimizers as fo

X, Y = regression(16)


def blocks(optimizer):
    keras.utils.set_random_seed(0)
    middle = [keras.Sequential([layers.Dense(6, "tanh"), layers.Dense(6)]) for _ in range(3)]
    return mlp(optimizer, middle=middle)


@pytest.mark.backends("jax")
@pytest.mark.parametrize("length", [5, 6])
def test_cudnn_s_attention_refuses_the_gradient_for_a_mask_of_odd_length(length, monkeypatch):
    import jax

    stock, used = jax.nn.dot_product_attention, set()

    def attention(query, key, value, *, mask, implementation, **options):
        @jax.custom_vjp
        def refusing(x):
            return x

        def forward(x):
            if length % 2:
                raise NotImplementedError("Unsupported sequence length")
            used.add("cudnn")
            return x, None

        refusing.defvjp(forward, lambda _, upstream: (upstream,))
        query = refusing(query) if implementation == "cudnn" else query
        return stock(query, key, value, mask=mask, **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", attention)
    source = ops.dot_product_attention.__globals__["backend"]
    source = getattr(source, "ops", source).nn.dot_product_attention.__globals__
    monkeypatch.setitem(source, "_can_use_flash_attention", lambda *_, **__: True)

    def make(optimizer):
        keras.utils.set_random_seed(0)
        x = keras.Input((length, 4))
        y = layers.MultiHeadAttention(1, 4)(x, x, use_causal_mask=True)
        return compiled(keras.Model(x, y), optimizer, "mse", FAST_MODE)

    [x] = arrays(0, [(8, length, 4)])
    small, _ = assert_as_unsplit(make, x, x, 8, 4, split={"whole_batch_loss": True})
    used.clear()
    small.make_train_function(force=True), small.train_on_batch(x, x)
    assert bool(used) == (length == 6)


@pytest.mark.backends("jax")
@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_only_a_cpu_puts_a_recomputed_block_in_a_branch(platform, monkeypatch):
    import jax

    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    small, _ = assert_as_unsplit(blocks, X, Y, 8, 4, split={"recompute": True})
    state = fo.backends.Runner.state_of(small)
    step = str(jax.make_jaxpr(small.train_step)(state, (X[:8], Y[:8])))
    counts = step.count(" cond["), step.count("optimization_barrier")
    assert counts == ((3, 0) if platform == "cpu" else (0, 3))


@pytest.mark.backends("torch")
def test_the_host_reads_no_tensor_between_recomputed_blocks(monkeypatch):
    import torch

    events, model = [], blocks("sgd")
    fo.split_batches(model, 16, recompute=True)
    model.train_on_batch(X, Y)

    def noting(owner, name, event):
        stock = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: (events.append(event), stock(*a, **k))[1])

    noting(torch.autograd, "grad", "b")
    noting(torch, "equal", "r")
    for name in ("__bool__", "item", "__float__", "tolist"):
        noting(torch.Tensor, name, "r")
    model.train_on_batch(X, Y)
    assert "".join(events).strip("r") == "bbb"


@pytest.mark.backends("tensorflow")
def test_auto_clustering_keeps_the_residual_of_a_16_bit_weight():
    import tensorflow as tf

    loop = Loop(fo.SGDAccumulated(1, 2.0**-12), start=[np.ones(4)], dtype="bfloat16")

    @tf.function
    def step():
        with tf.xla.experimental.jit_scope():
            loop.optimizer.apply([tf.ones(4)], loop.variables)

    for _ in range(32):
        step()
    np.testing.assert_array_equal(flat(loop.weights), 1 - 2.0**-7)


class Reading(layers.Layer):
    """Reads torch's older switches, as code that chooses a kernel does."""

    def call(self, x):
        import torch

        self.__dict__["_allows"] = {
            torch.backends.cuda.matmul.allow_tf32,
            torch.backends.cudnn.allow_tf32,
        }
        return x * (torch.get_float32_matmul_precision() != "")


@pytest.mark.backends("torch")
@pytest.mark.parametrize("precision", ["high", "medium"])
def test_a_layer_may_read_torch_s_precision_during_the_check(precision, request):
    import torch

    torch.set_float32_matmul_precision(precision)
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    split = fo.split_batches(model := mlp("sgd", middle=[Reading()]), 4)
    model.train_on_batch(X, Y)
    assert split.whole_batch_loss is False
    assert torch.get_float32_matmul_precision() == precision
    assert torch.backends.cuda.matmul.allow_tf32 and torch.backends.cudnn.allow_tf32


def process_wide_settings():
    if BACKEND == "torch":
        import torch

        return torch.backends.cudnn.allow_tf32, False
    import tensorflow as tf

    return (
        tf.config.experimental.tensor_float_32_execution_enabled(),
        tf.config.functions_run_eagerly(),
    )


@pytest.mark.backends("tensorflow", "torch")
def test_two_threads_whose_checks_overlap_leave_the_settings_as_they_were():
    """The first check begins, then the second, and the first ends while the second runs."""
    begun, is_done, eager = [threading.Event(), threading.Event()], threading.Event(), set()

    class Meeting(layers.Layer):
        def __init__(self, number):
            super().__init__()
            self.number = number

        def call(self, x):
            if not process_wide_settings()[0]:
                eager.add(process_wide_settings()[1])
                begun[self.number].set()
                assert (is_done if self.number else begun[1]).wait(60)
            return x

    models = [mlp("sgd", middle=[Meeting(number)]) for number in range(2)]
    threads = [threading.Thread(target=model.train_on_batch, args=(X, Y)) for model in models]
    for model, thread, event in zip(models, threads, begun, strict=True):
        fo.split_batches(model, 4)
        thread.start()
        assert event.wait(60)
    threads[0].join(), is_done.set(), threads[1].join()
    assert process_wide_settings() == (True, False) and eager == {False}
    assert all(np.array(model.optimizer.iterations.numpy()) == 1 for model in models)
