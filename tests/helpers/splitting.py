"""What the tests of `split_batches` share."""

import time
from contextlib import nullcontext
from typing import ClassVar
from unittest import mock

import keras
import pytest

import fused_optimizers as fo
from helpers.rows import assert_rows, watching_inputs
from helpers.support import BACKEND, FAST_MODE, KERAS, MODES, as_oracle, assert_same_training

SETTINGS = {"learning_rate": 0.03, "momentum": 0.9, "weight_decay": 0.01}
ignore_little_saving = pytest.mark.filterwarnings("ignore:.*saves this model little memory")
modes = pytest.mark.parametrize("mode", MODES)
# Without eager mode where it is slow: it runs the loop in Python, as torch does.
TRACED_MODES = [mode for mode in MODES if mode != "eager" or BACKEND == "torch"]
traced_modes = pytest.mark.parametrize("mode", TRACED_MODES)
# All of them with --all, and otherwise the usual one.
some_modes = pytest.mark.parametrize(
    "mode", [pytest.param(m, marks=[pytest.mark.slow] * (m != FAST_MODE)) for m in TRACED_MODES]
)


def compiled(model, optimizer, loss, mode, **options):
    jit = mode in ("xla", "jit")
    options |= {"run_eagerly": mode == "eager", "jit_compile": jit}
    model.compile(optimizer=optimizer, loss=loss, **options)
    return model


class Probe(keras.layers.Layer):
    """Records the rows that go through it."""

    rows: ClassVar = []
    traces = 0

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        Probe.traces += 1
        if x.shape[0] is not None:
            Probe.rows.append(x.shape[0])
        elif BACKEND == "tensorflow":
            import tensorflow as tf

            if tf.__internal__.get_enclosing_xla_context() is None:
                tf.py_function(lambda rows: Probe.rows.append(int(rows)), [tf.shape(x)[0]], [])
        return x


class Waiting(keras.layers.Layer):
    """On TensorFlow, takes so long that a graph would start other work beside it."""

    supports_masking = True
    running: ClassVar = []
    counts: ClassVar = []

    def call(self, x):
        import tensorflow as tf

        def wait(x):
            Waiting.running.append(x), Waiting.counts.append(len(Waiting.running))
            time.sleep(0.03), Waiting.running.pop()
            return x.dtype.type(0)

        zero = tf.numpy_function(wait, [tf.stop_gradient(x)], "float32", stateful=False)
        return x + tf.ensure_shape(zero, ())

    def most_at_once(self, step):
        step(), Waiting.counts.clear(), step()
        assert len(Waiting.counts) > 2
        return max(Waiting.counts)


class Calls(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.logs = {}

    def _record(self, name, index, logs):
        self.logs |= {(len(self.logs), name, index, key): float(x) for key, x in logs.items()}

    def on_train_batch_end(self, batch, logs=None):
        self._record("train", batch, logs)

    def on_test_batch_end(self, batch, logs=None):
        self._record("test", batch, logs)

    def on_epoch_end(self, epoch, logs=None):
        self._record("epoch", epoch, logs)


def weights_kept_whole():
    """Mend the oracle: on torch before Keras 3.15, a loss spoils the metrics' sample weights."""
    if BACKEND != "torch" or KERAS >= (3, 15):
        return nullcontext()
    call = keras.Loss.__call__

    def on_a_copy(self, y_true, y_pred, sample_weight=None):
        return call(self, y_true, y_pred, None if sample_weight is None else sample_weight * 1)

    return mock.patch.object(keras.Loss, "__call__", on_a_copy)


def contrastive(y, y_pred):
    """Each row must find its own target among the batch's."""
    scores = keras.ops.matmul(y_pred, keras.ops.transpose(y))
    return keras.ops.logsumexp(scores, 1) - keras.ops.sum(y_pred * y, 1)


def assert_as_unsplit(
    make,
    x,
    y,
    batch_size,
    size,
    optimizer=None,
    stock=None,
    count=None,
    split=None,
    most_rows=None,
    whole=0,
    tolerance=1e-4,
    oracle=as_oracle,
    **fit,
):
    """The same `fit` gives the same weights, updates, callback calls and logs.

    All layers with weights, but `whole` of them, must have had micro-batches. `most_rows` is the
    limit for a `Probe`, and `whole=None` leaves it at that.
    """
    small = make(optimizer or keras.optimizers.SGD(**SETTINGS))
    large = oracle(make(stock or keras.optimizers.SGD(**SETTINGS)))
    if not large.built and batch_size:
        large(keras.tree.map_structure(lambda column: column[:batch_size], x))
    start, calls = large.get_weights(), (Calls(), Calls())
    vars(small)["split"] = fo.split_batches(small, size, count=count, **split or {})
    options = {"epochs": 2, "shuffle": False, "verbose": 0} | fit
    Probe.rows.clear()
    with watching_inputs() as shapes:
        small.fit(x, y, batch_size, callbacks=[calls[0]], **options)
    assert most_rows is None or max(Probe.rows) <= most_rows, Probe.rows
    if size == "auto":  # whose search tries other sizes too
        assert any(s[0] == small.split.micro_batch_size for each in shapes.values() for s in each)
    elif whole is not None:
        trims = (split or {}).get("trim_padding")
        lengths = [each.shape[1] for each in keras.tree.flatten(x) if getattr(each, "ndim", 0) > 1]
        length = max(lengths or [small.preprocessor.sequence_length]) if trims else None
        assert_rows(shapes, size, whole, length)
    with weights_kept_whole():
        large.fit(x, y, batch_size, callbacks=[calls[1]], **options)
    assert_same_training(small.get_weights(), large.get_weights(), start, tolerance)
    assert int(small.optimizer.iterations.numpy()) == int(large.optimizer.iterations.numpy())
    assert calls[0].logs == pytest.approx(calls[1].logs, rel=tolerance, abs=1e-6)
    return small, large
