"""A split batch is summed in the optimizer's buffers, with no other copy of the model."""

import gc
import re
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import keras
import numpy as np
import pytest
from helpers.splitting import SETTINGS, Waiting, assert_as_unsplit, compiled, modes
from helpers.support import (
    BACKEND,
    FAST_MODE,
    MODES,
    assert_same_training,
    fit,
    mlp,
    python,
    regression,
)

import fused_optimizers as fo
from fused_optimizers.backends import Runner

X, Y = regression(24)
WIDTH, DEPTH = 512, 12
MODEL_BYTES = 4 * WIDTH * WIDTH * DEPTH
ROWS = np.ones((8, WIDTH), "float32")


def deep(mode=FAST_MODE, activation=None):
    dense = [keras.layers.Dense(WIDTH, activation, use_bias=False) for _ in range(DEPTH)]
    model = keras.Sequential([keras.Input((WIDTH,)), *dense])
    fo.split_batches(compiled(model, fo.SGDAccumulated(1), "mse", mode), 2)
    return model


def wide(optimizer, loss="mse"):
    keras.utils.set_random_seed(0)
    return mlp(optimizer, loss, [keras.layers.Dense(256, "tanh") for _ in range(2)])


@pytest.mark.backends("jax")
def test_the_compiler_plans_no_second_sum():
    import jax

    model = deep()
    model.train_on_batch(ROWS, ROWS)
    groups = (model.trainable_variables, [], model.optimizer.variables, model.metrics_variables)
    state = tuple([v.value for v in group] for group in groups)
    step = jax.jit(lambda *given: model.train_step(*given), donate_argnums=0)
    plan = step.lower(state, (ROWS, ROWS)).compile().memory_analysis()
    assert plan.temp_size_in_bytes < 0.5 * MODEL_BYTES


@pytest.mark.backends("torch")
def test_each_gradient_is_freed_before_the_next_is_made():
    model, born, alive = deep(), [], []

    def watch(weight):
        alive.append(sum(gradient() is not None for gradient in born))
        born.append(weakref.ref(weight.grad))

    for variable in model.trainable_variables:
        variable.value.register_post_accumulate_grad_hook(watch)
    model.train_on_batch(ROWS, ROWS)
    assert alive == [0] * 4 * DEPTH


def peak_of_a_graph(masked):
    import tensorflow as tf

    def wait(gradient):
        time.sleep(0.02)
        return gradient

    @tf.custom_gradient
    def paced(x):
        """A real layer's backward pass takes time. One that takes none can outrun the folds."""

        def backward(g):
            return tf.ensure_shape(tf.numpy_function(wait, [g], g.dtype, stateful=False), g.shape)

        return tf.identity(x), backward

    gc.collect()
    tf.config.experimental.reset_memory_stats("CPU:0")
    before = tf.config.experimental.get_memory_info("CPU:0")["current"]
    # A trial is eager. If it saw the custom gradient, the layers would get the whole batch.
    model = deep(activation=lambda x: x if tf.executing_eagerly() else paced(x))
    if masked:
        fo.split_batches(model, 2, count=lambda x, *_: keras.ops.sum(x))
    fit(model, ROWS, ROWS, 8)
    return tf.config.experimental.get_memory_info("CPU:0")["peak"] - before


@pytest.mark.backends("tensorflow")
def test_a_graph_holds_the_weights_and_the_buffers_and_little_else():
    # Only oneDNN's allocator counts a CPU's memory, and only some CPUs get it by default.
    code = "from test_split_memory import peak_of_a_graph as f; print(f(False), f(True))"
    printed = python("-c", code, cwd=Path(__file__).parent, TF_ENABLE_ONEDNN_OPTS="1").stdout
    plain, masked = (int(peak) / MODEL_BYTES for peak in printed.split())
    assert 2 <= plain < 2.75 and 2 <= masked < 2.75


@pytest.mark.backends("tensorflow")
def test_a_graph_that_knows_no_size_runs_one_micro_batch_of_a_cut_call_at_a_time():
    import tensorflow as tf

    model = mlp("sgd", middle=[waiting := Waiting()])
    fo.split_batches(model, 4, whole_batch_loss=True)
    data = tf.data.Dataset.from_tensor_slices((X, Y)).batch(24)
    assert waiting.most_at_once(lambda: model.fit(data, verbose=0, shuffle=False)) == 1


@modes
def test_what_an_earlier_batch_left_in_the_buffers_is_not_counted(mode):
    def make(optimizer):
        model = compiled(mlp(), optimizer, "mse", mode)
        optimizer.build(model.trainable_variables)
        for variable in optimizer.variables:
            if variable.name.endswith("_buffer"):
                variable.assign(np.full(variable.shape, np.nan, "float32"))
        return model

    assert_as_unsplit(make, X, Y, 12, 5, fo.SGDAccumulated(1, **SETTINGS))


@modes
def test_k_may_change_after_the_trace_and_inside_a_window(mode):
    small = compiled(mlp(), optimizer := fo.SGDAccumulated(1, **SETTINGS), "mse", mode)
    large = mlp(keras.optimizers.SGD(**SETTINGS))
    start = large.get_weights()
    fo.split_batches(small, 4)
    for k, first, last in [(1, 0, 10), (3, 0, 10), (3, 10, 13), (1, 13, 23), (1, 0, 10)]:
        optimizer.accumulation_steps = k
        small.train_on_batch(X[first:last], Y[first:last])
    for last in (10, 23, 10):
        large.train_on_batch(X[:last], Y[:last])
    assert_same_training(small.get_weights(), large.get_weights(), start)


@pytest.mark.once
def test_a_subclass_with_its_own_apply_gets_the_gradients():
    class Doubling(fo.SGDAccumulated):
        def apply(self, grads, *rest, **options):
            super().apply([2 * g for g in grads], *rest, **options)

    def make(optimizer):
        return compiled(mlp(), optimizer, "mse", FAST_MODE)

    assert_as_unsplit(make, X, Y, 12, 5, Doubling(1, 0.05), keras.optimizers.SGD(0.1))


def test_a_model_of_which_only_a_part_is_built():
    def make(optimizer):
        model = keras.Sequential([mlp().layers[0], keras.layers.Dense(2, None, True, "ones")])
        return compiled(model, optimizer, "mse", FAST_MODE)

    small, large = make(fo.SGDAccumulated(1, 0.1)), make(keras.optimizers.SGD(0.1))
    fo.split_batches(small, 5)
    assert_same_training(fit(small, X, Y, 12), fit(large, X, Y, 12), mlp().get_weights())


@pytest.mark.backends("torch")
def test_the_backward_pass_may_run_in_another_thread_as_on_an_accelerator(monkeypatch):
    import torch

    backward = torch.Tensor.backward
    with ThreadPoolExecutor(1) as pool:
        monkeypatch.setattr(torch.Tensor, "backward", lambda x: pool.submit(backward, x).result())
        assert_as_unsplit(wide, X, Y, 12, 5, fo.SGDAccumulated(1, **SETTINGS))


@pytest.mark.backends("torch")
def test_gradients_that_are_taken_early_are_weighed_and_measured():
    counts = np.repeat([1.0, 0.0, 3.0, 0.5], 6)
    loss = keras.losses.MeanSquaredError("mean_with_sample_weight")
    early, late = (
        fo.SGDAccumulated(1, **SETTINGS, track_statistics=True, skip_nonfinite=skips)
        for skips in (False, True)
    )
    for optimizer in (early, late):
        assert_as_unsplit(partial(wide, loss=loss), X, Y, 24, 5, optimizer, sample_weight=counts)
    assert float(early.noise_scale) == pytest.approx(float(late.noise_scale), rel=1e-4)


@pytest.mark.backends("torch")
@pytest.mark.parametrize("cuts", [False, True])
def test_an_output_in_a_reference_cycle_does_not_outlive_its_micro_batch(cuts):
    outputs, alive = [], []

    class Cyclic(keras.layers.Layer):
        def compute_output_shape(self, shape):
            return shape

        def call(self, x):
            alive.append(sum(output() is not None for output in outputs))
            cycle = [x * 1]
            cycle.append(cycle)
            outputs.append(weakref.ref(cycle[0]))
            return cycle[0]

    model = mlp("sgd", middle=[Cyclic()])
    fo.split_batches(model, 2, whole_batch_loss=cuts)
    model.train_on_batch(X, Y)
    outputs.clear(), alive.clear()
    model.train_on_batch(X, Y)
    assert alive == [0] * 12 * (1 + cuts)
    assert gc.isenabled()


# The terms of a recomputed call's gradient

TEXT = np.random.default_rng(0).integers(0, 4096, (2, 4, 12)).astype("int32")


class Tied(keras.layers.Layer):
    def __init__(self):
        super().__init__()
        self.table = self.add_weight((4096, 16), keras.initializers.RandomNormal(0, 0.5, seed=0))

    def call(self, x, reverse=False):
        ops = keras.ops
        return ops.matmul(x, ops.transpose(self.table)) if reverse else ops.take(self.table, x, 0)


def tied(optimizer, mode="eager", middle=None, **loss):
    tokens, table = keras.Input((None,), dtype="int32"), Tied()
    middle = middle or [keras.layers.Dense(16, kernel_initializer="identity")]
    x = keras.ops.tanh(table(tokens))
    for layer in middle:
        x = layer(x)
    model = keras.Model(tokens, table(x, reverse=True))
    loss = keras.losses.SparseCategoricalCrossentropy(True, **loss)
    return compiled(model, optimizer, loss, mode)


@pytest.mark.backends("tensorflow", "torch")
@modes
def test_terms_are_weighed_also_beside_a_micro_batch_without_weight(mode):
    def make(optimizer):
        keras.utils.set_random_seed(0)
        block = keras.layers.Dense(16, "tanh", kernel_regularizer="l2")
        blocks[:] = blocks or [block]
        return tied(optimizer, mode, [block], reduction="mean_with_sample_weight")

    blocks, tokens = [], np.concatenate([TEXT, TEXT[:, :2, ::-1]], 1)
    weights = np.random.default_rng(0).random((6, 12), "float32") * np.c_[[1, 3, 0, 0, 1, 1]]
    optimizer, options = fo.SGDAccumulated(1, **SETTINGS), {"recompute": blocks, "positions": 8}
    assert_as_unsplit(make, *tokens, 6, 2, optimizer, split=options, sample_weight=weights)


@pytest.mark.backends("tensorflow")
def test_a_graph_neither_sums_nor_transposes_the_gradient_of_a_head_s_table():
    import tensorflow as tf

    model = tied(fo.SGDAccumulated(1), "graph")
    fo.split_batches(model, 4, positions=8), model.train_on_batch(*TEXT)
    graph = tf.function(model.train_step).get_concrete_function(tuple(TEXT)).graph
    found = set()
    for function in graph.as_graph_def(add_shapes=True).library.function:
        nodes = {node.name: node for node in function.node_def}
        needed = [*function.ret.values(), *function.control_ret.values()]
        while needed:  # the rest is pruned
            if node := nodes.pop(needed.pop().strip("^").split(":")[0], None):
                needed += node.input
                shapes = [[d.size for d in x.dim] for x in node.attr["_output_shapes"].list.shape]
                is_of_the_table = "micro_batch" in node.name and [4096, 16] in shapes
                found |= {node.op} if is_of_the_table or "Scatter" in node.op else set()
    assert "ReadVariableOp" in found and not found & {"Transpose", "AddV2", "ResourceScatterAdd"}


@pytest.mark.backends("tensorflow", "jax")
@pytest.mark.cpu
def test_xla_keeps_no_copy_of_a_head_s_table():
    model = tied(fo.SGDAccumulated(1), MODES[-1])
    fo.split_batches(model, 4, positions=8), model.train_on_batch(*TEXT)
    if BACKEND == "jax":
        import jax

        step = jax.jit(model.train_step, donate_argnums=0)
        hlo = step.lower(Runner.state_of(model), tuple(TEXT)).compile().as_text()
    else:
        import tensorflow as tf

        step = tf.function(model.train_step, jit_compile=True)
        hlo = step.experimental_get_compiler_ir(tuple(map(tf.constant, TEXT)))("optimized_hlo")
    entry = hlo[hlo.index("\nENTRY") :]
    assert " while(" in entry and not re.search(r"f32\[4096,16\]\S* copy\(", entry)
    # The XLA of older JAX moves the transposition out of any loop by itself.
    assert "f32[16,4096]" not in entry or (BACKEND == "jax" and jax.__version_info__ < (0, 10))
    if BACKEND == "tensorflow":  # only the gate branches, and the embedding's rows stay sparse
        assert len(re.findall(r"f32\[4096,16\].* conditional\(", hlo)) == 1
        assert len(re.findall(r"= f32\[4096,16\]\S* add\(", hlo)) == 1


@pytest.mark.backends("torch")
def test_a_head_holds_one_gradient_of_its_table_at_a_time():
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    made, alive = weakref.WeakSet(), []

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if torch.is_tensor(result) and result.untyped_storage().nbytes() == 4 * 4096 * 16:
                made.add(result.untyped_storage())
                alive.append(sum(x.data_ptr() not in state for x in made))
            return result

    optimizer, options = fo.SGDAccumulated(1, **SETTINGS), {"positions": 5}
    weights = np.random.default_rng(0).random((4, 12), "float32")
    model, _ = assert_as_unsplit(tied, *TEXT, 4, 3, optimizer, split=options, sample_weight=weights)
    state = {v.value.data_ptr() for v in model.weights + optimizer.variables}
    with Counting():
        model.train_on_batch(*TEXT)
    assert max(alive) == 1


@pytest.mark.backends("torch")
def test_a_hook_and_the_statistics_get_whole_gradients():
    def with_a_hook(optimizer):
        model = tied(optimizer)
        model.weights[0].value.register_hook(lambda g: g / g.norm())
        return model

    options = {"positions": 5}
    assert_as_unsplit(with_a_hook, *TEXT, 4, 4, fo.SGDAccumulated(1, **SETTINGS), split=options)
    both = [fo.SGDAccumulated(1, **SETTINGS, track_statistics=True) for _ in range(2)]
    for optimizer, split in zip(both, (options, {}), strict=True):
        assert_as_unsplit(tied, *TEXT, 4, 2, optimizer, split=split)
    assert float(both[0].noise_scale) == pytest.approx(float(both[1].noise_scale), rel=1e-4)


@pytest.mark.backends("torch")
def test_a_gradient_that_the_loss_takes_is_not_the_step_s():
    import torch

    class Penalised(keras.Sequential):
        def compute_loss(self, x, y, y_pred, *rest, **options):
            if not torch.is_grad_enabled():  # Keras is building it
                return super().compute_loss(x, y, y_pred, *rest, **options)
            outputs = self(x := x.clone().requires_grad_())
            [slopes] = torch.autograd.grad(outputs.sum(), x, create_graph=True)
            return super().compute_loss(x, y, y_pred, *rest, **options) + slopes.square().mean()

    def make(optimizer):
        model = compiled(
            Penalised([keras.Input((5,)), *wide(None).layers]), optimizer, "mse", "eager"
        )
        blocks[:] = blocks or model.layers[:-1]
        return model

    blocks = []
    options = {"recompute": blocks, "whole_batch_loss": False}
    assert_as_unsplit(make, X, Y, 12, 6, fo.SGDAccumulated(1, **SETTINGS), split=options)


@pytest.mark.parametrize("options", [{}, {"whole_batch_loss": True}], ids=["one pass", "cut calls"])
def test_a_model_is_freed_after_it_has_trained(options):
    """As in a search over hyperparameters, which makes one model after another."""
    model = mlp(fo.SGDAccumulated(1))  # a stock one's all-reduce keeps the graph on Keras 3.10
    fo.split_batches(model, 5, **options)
    model.train_on_batch(X, Y)
    weight = weakref.ref(model.weights[0].value)
    del model
    gc.collect(), gc.collect()  # TensorFlow's finalizers let go of more
    assert weight() is None
