"""`split_batches(model, "auto")`."""

import json
import math
import weakref
from unittest import mock

import keras
import numpy as np
import psutil
import pytest
from helpers.failing import Cramped, out_of_memory
from helpers.splitting import (
    SETTINGS,
    assert_as_unsplit,
    compiled,
    contrastive,
)
from helpers.support import (
    BACKEND,
    FAST_MODE,
    ROOT,
    assert_identical,
    fit,
    mlp,
    python,
    regression,
    require_of_keras,
    values,
)
from hypothesis import given
from hypothesis import strategies as st
from keras import layers

import fused_optimizers as fo
from fused_optimizers.backends import MemoryEstimator
from fused_optimizers.splitting.auto import memory
from fused_optimizers.splitting.auto.sizing import largest_that_fits

X, Y = regression(45)


def run_under_a_limit(*arguments):
    """Without oneDNN, since TensorFlow then holds the most."""
    script = ROOT / "tests/scripts/memory_limit.py"
    return json.loads(python(script, *arguments, TF_ENABLE_ONEDNN_OPTS="0").stdout)


@pytest.mark.slow
def test_a_real_limit_holds_also_when_sequences_grow():
    run = run_under_a_limit("dense" if BACKEND == "torch" else "whole", FAST_MODE, 700)
    *chosen, four_times_as_large = run["of the room"]
    assert max(chosen) < 1 < four_times_as_large
    assert run["sizes"][0] > run["sizes"][1]
    assert all(48 % size == 0 for size in run["sizes"])


@pytest.mark.slow
@pytest.mark.once
def test_one_row_that_does_not_fit_is_not_run():
    run = run_under_a_limit("huge", FAST_MODE, 400)
    assert max(run["of the room"]) < 1
    assert "Not even one row fits" in run["error"] and "`recompute`" in run["error"]
    needed = run["error"].split("needs about ")[1].split(" MB")[0]
    assert int(needed.replace(",", "")) > 4 * 205  # with `recompute`, a few layers' outputs


@pytest.mark.parametrize("whole", [False, True])
def test_the_search_leaves_no_trace(whole, caplog):
    def make():
        middle = [layers.BatchNormalization(), layers.Dropout(0.5, seed=1)]
        loss = contrastive if whole else "mse"
        return compiled(mlp(middle=middle), "adam", loss, FAST_MODE, metrics=["mae"])

    results = []
    for size in ("auto", 16):
        model = make()
        split = fo.split_batches(model, size, whole_batch_loss=whole, batch_norm_passes=1)
        assert split.micro_batch_size == (None if size == "auto" else 16)
        data = ((X[i : i + 16], Y[i : i + 16]) for i in (0, 16))
        history = model.fit(data, verbose=0, shuffle=False, validation_data=(X[:9], Y[:9])).history
        assert split.micro_batch_size == 16
        results.append(
            [
                *values(model.variables + model.optimizer.variables),
                *history.values(),
                model.predict(X, 16, verbose=0),  # "auto" would take more rows, and round otherwise
            ]
        )
    assert_identical(*results)
    way = "cut calls" if whole else "one pass"
    assert caplog.text.count(f"split_batches chose: batch 16 = 1 x 16 rows, {way}") == 1
    assert caplog.text.count("split_batches chose") == 1


@pytest.mark.backends("tensorflow", "torch")
@pytest.mark.parametrize(
    ("mode", "whole"), [(FAST_MODE, False), (FAST_MODE, True), ("eager", None)]
)
def test_a_batch_that_runs_out_of_memory_is_done_again_in_halves(mode, whole):
    x = X.copy()
    x[38, 0] = 99  # the second batch fails at 20 rows, and at 10 after a micro-batch that counted

    def make(optimizer):
        middle = [] if made else [Cramped()]
        made.append(keras.Sequential([keras.Input((5,)), *middle, *mlp().layers]))
        return compiled(made[-1], optimizer, "mse", mode, metrics=["mae"])

    made = []
    small, _ = assert_as_unsplit(make, x, Y, 20, "auto", split={"whole_batch_loss": whole})
    assert small.split.micro_batch_size == 5


class CountsRows(layers.Layer):
    def build(self, shape):
        self.rows = self.add_weight((), "zeros", trainable=False)

    def call(self, x, training=False):
        if training:
            self.rows.assign_add(float(x.shape[0]))
        return x


@pytest.mark.backends("tensorflow", "torch")
def test_state_that_advanced_before_the_failure_is_put_back():
    def loss(y, y_pred):
        if failures:
            raise failures.pop()
        return contrastive(y, y_pred)

    failures, counter = [], CountsRows()
    model = keras.Sequential([keras.Input((5,)), counter, layers.Dense(2)])
    compiled(model, keras.optimizers.SGD(), loss, "eager")
    split = fo.split_batches(model, "auto", whole_batch_loss=True)
    model.train_on_batch(X[:20], Y[:20])
    failures.append(out_of_memory())
    model.train_on_batch(X[:20], Y[:20])
    assert (split.micro_batch_size, float(counter.rows.numpy())) == (10, 40)


@pytest.mark.backends("jax")
def test_a_size_that_the_compiler_refuses_is_halved():
    class Picky(layers.Layer):
        def compute_output_shape(self, shape):
            return shape

        def call(self, x):
            if x.shape[0] > 5:
                raise out_of_memory()
            return x

    model = mlp("sgd", middle=[Picky()])
    split = fo.split_batches(model, "auto")
    model.train_on_batch(X[:20], Y[:20])
    assert split.micro_batch_size == 5


@pytest.mark.backends("tensorflow", "torch")
def test_an_update_that_runs_out_of_memory_is_not_made_twice():
    class Failing(keras.optimizers.SGD):
        calls = 0

        def _backend_update_step(self, *arguments):
            def fail():
                Failing.calls += 1
                raise out_of_memory()

            super()._backend_update_step(*arguments)
            if BACKEND == "torch":
                fail()
            import tensorflow as tf

            tf.py_function(fail, [], [])

    model = mlp(Failing(**SETTINGS))
    fo.split_batches(model, "auto")
    with pytest.raises(Exception, match=r"MemoryError|out of memory"):
        model.train_on_batch(X[:8], Y[:8])
    assert Failing.calls == 1


class BuiltByItsFirstCall(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = layers.Dense(2, kernel_initializer=keras.initializers.GlorotUniform(1))

    def build(self, shape):
        self.scale = self.add_weight((), "ones")

    def call(self, x):
        return self.scale * self.dense(x)


@pytest.mark.parametrize(("size", "whole"), [("auto", False), (6, True)])
def test_a_model_that_is_not_built_yet(size, whole):
    def make(optimizer):
        return compiled(BuiltByItsFirstCall(), optimizer, "mse", FAST_MODE)

    assert_as_unsplit(make, X, Y, 15, size, split={"whole_batch_loss": whole})


@pytest.mark.quick
def test_steps_per_execution_and_a_short_last_batch():
    require_of_keras(steps_per_execution=2)
    small, large = assert_as_unsplit(
        lambda optimizer: mlp(optimizer, steps_per_execution=2), X, Y, 10, "auto"
    )
    outputs = [model.predict(X, 10, verbose=0) for model in (small, large)]
    np.testing.assert_allclose(*outputs, atol=1e-5)


@pytest.mark.backends("tensorflow")
def test_the_optimizer_s_state_counts_before_it_is_built(monkeypatch):
    monkeypatch.setattr(memory, "of_process", lambda: (0, math.inf))
    for optimizer, copies in (("sgd", 0), (fo.AdamAccumulated(2, use_ema=True), 4)):
        model = keras.Sequential([keras.Input((5,)), layers.Dense(1000), layers.Dense(1000)])
        compiled(model, optimizer, "mse", "eager")
        fo.split_batches(model, "auto", memory_limit=1000)
        with pytest.raises(MemoryError, match=f"of which {4 * copies} MB"):
            model.train_on_batch(X, Y[:, :1])
        assert not model.optimizer.built


@pytest.mark.once
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("bits", [32, 8])
@pytest.mark.parametrize("rule", ["Adam", "Ftrl"])
def test_the_state_is_counted_in_its_real_bytes(rule, bits, dtype):
    model = keras.Sequential([keras.Input((5,)), *(layers.Dense(300, dtype=dtype) for _ in "ab")])
    optimizer = getattr(fo, f"{rule}Accumulated")(2, state_bits=bits, use_ema=rule == "Ftrl")
    counted = memory.of_unbuilt_state(model, [optimizer])
    optimizer.build(model.weights)
    assert counted == pytest.approx(sum(x.nbytes for x in optimizer.get_weights()), rel=0.01)


@pytest.mark.once
@pytest.mark.parametrize("bits", [32, 8])
def test_the_error_names_8_bit_state_and_does_not_turn_it_on(bits):
    model = mlp(fo.AdamAccumulated(1, state_bits=bits))
    fo.split_batches(model, "auto", memory_limit=1000)
    with pytest.raises(MemoryError) as raised:
        model.train_on_batch(X, Y)
    assert ("state_bits=8" in str(raised.value)) == (bits == 32)
    assert model.optimizer.state_bits == bits


@pytest.mark.once
@given(
    rows=st.integers(1, 4096),
    fixed=st.floats(0, 0.99),
    best=st.integers(1, 5000),
)
def test_the_search_is_short_and_ends_near_the_best_size(rows, fixed, best):
    tried = []

    def excess(size):
        tried.append(size)
        return fixed + (1 - fixed) * size / (best + 0.5) - 1 if size else -1

    size = largest_that_fits(rows, rows, excess)
    assert min(best, rows) / 3 <= size <= min(best, rows)
    assert len(tried) - 1 <= 4


@pytest.mark.once
@pytest.mark.parametrize(
    ("line", "folder", "names"),
    [
        ("0::/pod/job", "pod", ("memory.max", "memory.current", "inactive_file")),
        (
            "4:memory:/not/mounted",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
)
def test_a_container_s_limit_counts(line, folder, names, tmp_path, monkeypatch):
    (tmp_path / "own").write_text(f"3:cpu:/\n{line}\n")
    (tmp_path / folder / "job").mkdir(parents=True)
    files = {names[0]: 9000, names[1]: 7000, "memory.stat": f"anon 1\n{names[2]} 300"}
    files["memory.stat"] += f"\n{names[2].replace('inactive', 'active')} 200"
    for name, text in files.items():
        (tmp_path / folder / name).write_text(f"{text}\n")
    (tmp_path / folder / "job" / names[0]).write_text("max\n")
    monkeypatch.setattr(memory, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    held, free = memory.of_process()
    assert free == 2500
    assert held == pytest.approx(psutil.Process().memory_info().rss, 0.1)


@pytest.mark.once
@pytest.mark.parametrize(
    ("size", "limit"), [("auto", "8GB"), ("auto", 0), (8, 10**9), ("Auto", None)]
)
def test_bad_arguments(size, limit):
    with pytest.raises(ValueError, match="Received: memory_limit" if size != "Auto" else '"auto"'):
        fo.split_batches(mlp(), size, memory_limit=limit)


def lora():
    (layer := layers.Dense(6)).build((None, 6))
    layer.enable_lora(2)
    return mlp(middle=[layer])


def two_outputs():
    x = keras.Input((5,))
    return keras.Model(x, [layers.Dense(2, name="a")(mlp()(x)), layers.Dense(2, name="b")(x)])


def masked():
    steps = [layers.Reshape((5, 1)), layers.ReLU(), layers.Masking(), layers.GRU(2)]
    return keras.Sequential([keras.Input((5,)), *steps])


def with_dense(**options):
    return lambda: mlp(middle=[layers.Dense(3, **options)])


FEATURES = {
    "regularizer": with_dense(kernel_regularizer="l2", activity_regularizer="l1"),
    "constraint": with_dense(kernel_constraint="non_neg"),
    "mask": masked,
    "two outputs": two_outputs,
    "LoRA": lora,
    "mixed precision": with_dense(dtype="mixed_bfloat16"),
}


class Unsaved(keras.optimizers.SGD):
    def __init__(self, scale):
        super().__init__(0.01 * scale)


@pytest.mark.backends(
    "tensorflow", "torch"
)  # they follow each operation, and JAX asks its compiler
@pytest.mark.parametrize(("feature", "whole"), list(zip(FEATURES, [None, True] * 3, strict=True)))
@pytest.mark.usefixtures("auto_takes_4_rows")
def test_ordinary_features_with_an_optimizer_that_has_no_config(feature, whole):
    def make(optimizer):
        keras.utils.set_random_seed(0)
        model = FEATURES[feature]()
        return compiled(model, optimizer, ["mse"] * len(model.outputs), FAST_MODE)

    y = (Y[:16], Y[16:32]) if feature == "two outputs" else Y[:16]
    # A bfloat16 layer rounds each micro-batch's gradient to 8 bits, and the large batch's once.
    options = {"tolerance": 2**-8} if feature == "mixed precision" else {}
    options["split"] = {"whole_batch_loss": whole}
    assert_as_unsplit(make, X[:16], y, 16, "auto", Unsaved(5), Unsaved(5), **options)


def test_each_framework_s_words_for_a_full_device():
    if BACKEND == "tensorflow":
        from tensorflow import errors

        full = [
            errors.UnknownError(None, None, "Failed to get convolution algorithm. This is"),
            errors.UnknownError(None, None, "Autotuning failed for HLO"),
            errors.NotFoundError(None, None, "No algorithm worked!"),
            errors.InternalError(None, None, "Failed to call DoRnnForward with model config"),
        ]
        other = errors.InternalError(None, None, "libdevice not found")
    else:
        texts = ["MPS backend out of memory (MPS", "DefaultCPUAllocator: not enough memory: you"]
        of_jax = [out_of_memory(), ValueError("RESOURCE_EXHAUSTED: Out of memory")]
        full = list(map(RuntimeError, texts)) if BACKEND == "torch" else of_jax
        other = RuntimeError("shapes cannot be multiplied")
    assert all(map(MemoryEstimator.is_out_of_memory, full))
    assert not MemoryEstimator.is_out_of_memory(other)


@pytest.mark.backends("tensorflow")
def test_tensorflow_tells_a_device_s_capacity():
    from tensorflow.python.client import device_lib

    from fused_optimizers.backends.tensorflow.memory import _capacity

    last = device_lib.list_local_devices()[-1]
    assert _capacity(last.device_type) == last.memory_limit > 0


@pytest.mark.backends("jax")
def test_a_device_and_a_compiler_that_tell_nothing(monkeypatch):
    import jax

    stock, silent = MemoryEstimator.__init__, mock.Mock(platform="gpu", memory_stats=lambda: None)

    def on_a_silent_device(estimator, *arguments):
        stock(estimator, *arguments)
        estimator._devices = {silent}

    monkeypatch.setattr(MemoryEstimator, "__init__", on_a_silent_device)
    monkeypatch.setattr(jax.stages.Compiled, "memory_analysis", lambda _: None)
    assert assert_as_unsplit(mlp, X, Y, 15, "auto")[0].split.micro_batch_size == 15


@pytest.mark.backends("torch")
def test_a_failed_batch_s_activations_are_freed_before_the_retry():
    held = []

    class Leaking(Cramped):
        def call(self, x):
            assert not any(activation() is not None for activation in held)
            try:
                return super().call(x)
            except RuntimeError:
                cycle = [x + 1]
                cycle.append(cycle)
                held.append(weakref.ref(cycle[0]))
                raise

    model = keras.Sequential([keras.Input((5,)), Leaking(), layers.Dense(2)])
    fo.split_batches(compiled(model, "sgd", "mse", "eager"), "auto")
    model.train_on_batch(np.where(X[:8] == X[3, 0], 99, X[:8]), Y[:8])
    assert len(held) == 1


@pytest.mark.once
def test_verify_before_and_after_the_choice():
    model = mlp("sgd", middle=[layers.BatchNormalization()])
    fo.split_batches(model, "auto", batch_norm_passes=1)
    for _ in range(2):
        assert "BatchNormalization" in str(fo.verify(model, X[:8], Y[:8]))
        fit(model, X, Y, 16, 1)
