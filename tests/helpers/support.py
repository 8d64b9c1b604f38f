"""What the tests share: the table of classes, a driver for each mode, and the comparison."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import keras
import numpy as np
import pytest

import fused_optimizers as fo

BACKEND = keras.backend.backend()
BACKENDS = [name for name in ("tensorflow", "jax", "torch") if find_spec(name)]
KERAS = tuple(map(int, keras.__version__.split(".")[:2]))
ROOT = Path(__file__).parents[2]
MODES = {"tensorflow": ["eager", "graph", "xla"], "jax": ["eager", "jit"], "torch": ["eager"]}[
    BACKEND
]
FAST_MODE = MODES[:2][-1]

# Each class, with settings that switch its optional state on.
RULES = {
    "Adam": {"amsgrad": True},
    "AdamW": {"weight_decay": 0.1},
    "SGD": {"momentum": 0.9, "nesterov": True},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "Adagrad": {},
    "Adadelta": {"epsilon": 0.1},
    "Adamax": {},
    "Nadam": {},
    "Lion": {},
    "Lamb": {},
    "Adafactor": {},
    "Ftrl": {"l1_regularization_strength": 0.01},
    "Muon": {},
    "ScheduleFreeAdamW": {"warmup_steps": 2},
}
SINCE = {"Muon": (3, 13), "ScheduleFreeAdamW": (3, 14)}
RULES = {rule: options for rule, options in RULES.items() if SINCE.get(rule, ()) <= KERAS}
SHAPES = [(4, 3), (3,)]

ignore_open_window = pytest.mark.filterwarnings("ignore::fused_optimizers.OpenWindowWarning")


def spread(cases, *everywhere, tensorflow=(), jax=()):
    """Parameters that all run on torch. TensorFlow and JAX must compile, and take those named."""
    named = {"tensorflow": [*everywhere, *tensorflow], "jax": [*everywhere, *jax]}
    assert all(case in cases or case in SINCE for some in named.values() for case in some)

    def mark(case):
        others = [name for name in named if case in named[name]]
        return pytest.mark.backends("torch", *others) if others else pytest.mark.once

    return [pytest.param(case, marks=mark(case)) for case in cases]


def in_halves(cases):
    """Parameters of which TensorFlow takes every other one, and JAX the rest."""
    return spread(cases, tensorflow=list(cases)[::2], jax=list(cases)[1::2])


def as_oracle(model):
    """Run a stock model eagerly on TensorFlow, where tracing takes longer than its few steps."""
    if BACKEND == "tensorflow" and model.distribute_strategy.num_replicas_in_sync == 1:
        model.jit_compile, model.run_eagerly = False, True
    return model


class SnapshotScheduleFree(getattr(keras.optimizers, "ScheduleFreeAdamW", object)):
    """The stock rule as it runs on JAX, where reading z gives a snapshot, on any back end."""

    def update_step(self, gradient, variable, learning_rate):
        index = self._get_variable_index(variable)
        z = self._momentums[index]
        before = keras.ops.convert_to_numpy(z).copy()
        super().update_step(gradient, variable, learning_rate)
        if BACKEND != "jax":  # the stock step used the new z for the old one; this is the error
            share = 1 - 1 / (int(self.iterations.numpy()) + 1)
            self.assign_add(variable, share * (1 - self.beta_1) * (z - before))


def ours(rule, k, **settings):
    return getattr(fo, f"{rule}Accumulated")(k, **settings)


def stock(rule, **settings):
    if rule == "ScheduleFreeAdamW":
        return SnapshotScheduleFree(**settings)
    return getattr(keras.optimizers, rule)(**settings)


def arrays(seed, shapes=SHAPES):
    random = np.random.default_rng(seed)
    return [np.asarray(random.standard_normal(shape), "float32") for shape in shapes]


def mean_of(batches):
    """The mean gradient of micro-batches, in which `None` counts as zero."""
    return [
        None
        if all(g is None for g in column)
        else sum(g for g in column if g is not None) / len(column)
        for column in zip(*batches, strict=True)
    ]


def values(variables):
    return [np.array(keras.ops.convert_to_numpy(variable)) for variable in variables]


def flat(arrays):
    return np.concatenate([np.ravel(np.asarray(a).astype("float64")) for a in arrays])


def assert_same_training(actual, expected, start, tolerance=1e-4):
    """The reference moved, and `actual` ended within `tolerance` of that movement from it."""
    moved = np.abs(flat(expected) - flat(start)).max()
    assert moved > 1e-3
    assert np.abs(flat(actual) - flat(expected)).max() <= tolerance * moved


def assert_identical(actual, expected):
    assert len(actual) == len(expected)
    for a, b in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(a, b)


class Loop:
    """A custom loop: one optimizer on its variables, with each call run eagerly or compiled."""

    def __init__(self, optimizer, mode="eager", start=None, variables=None, **options):
        self.optimizer, self.mode, self.traces = optimizer, mode, 0
        start = arrays(0) if start is None else start
        self.variables = variables or [keras.Variable(a.copy(), **options) for a in start]
        self.start = self.weights
        self._compiled = {}

    @property
    def weights(self):
        return values(self.variables)

    def apply(self, gradients, weight=None):
        self.call("apply", gradients, weight)

    def run(self, batches):
        for gradients in batches:
            self.apply(gradients)
        return self

    def call(self, method, gradients=None, weight=None):
        inputs = []
        if gradients is not None:
            as_tensor = keras.ops.convert_to_tensor
            inputs = [
                [as_tensor(g) if isinstance(g, np.ndarray | np.generic) else g for g in gradients]
            ]
        options = {} if weight is None else {"weight": keras.ops.convert_to_tensor(float(weight))}
        if self.mode == "eager":
            self._stateful(method)(inputs, options)
        elif self.mode == "jit":
            self._run_stateless(method, inputs, options)
        else:
            import tensorflow as tf

            function = tf.function(self._stateful(method), jit_compile=self.mode == "xla")
            self._compiled.setdefault(method, function)(inputs, options)

    def _stateful(self, method):
        def call(inputs, options):
            self.traces += 1
            getattr(self.optimizer, method)(*inputs, *[self.variables] * len(inputs), **options)

        return call

    def _run_stateless(self, method, inputs, options):
        import jax

        def call(weights, state, inputs, options):
            self.traces += 1
            return getattr(self.optimizer, f"stateless_{method}")(
                state, *inputs, weights, **options
            )

        self.optimizer.build(self.variables)
        groups = (self.variables, self.optimizer.variables)
        function = self._compiled.setdefault(method, jax.jit(call, donate_argnums=(0, 1)))
        results = function(*([v.value for v in group] for group in groups), inputs, options)
        for group, result in zip(groups, results, strict=True):
            for variable, value in zip(group, result, strict=True):
                variable.assign(value)


def regression(rows=48, seed=0):
    x, y = arrays(seed, [(rows, 5), (rows, 2)])
    return x, y


def mlp(optimizer=None, loss="mse", middle=(), **options):
    keras.utils.set_random_seed(1)
    model = keras.Sequential(
        [keras.Input((5,)), keras.layers.Dense(6, "tanh"), *middle, keras.layers.Dense(2)]
    )
    if optimizer is not None:
        model.compile(optimizer, loss, **options)
    return model


def require_of_keras(**compile_options):
    """Skip where older Keras on torch cannot train like this with its own optimizer."""
    if BACKEND == "torch" and KERAS < (3, 16):
        try:
            plain, compiled = (
                flat(fit(mlp("sgd", **options), *regression(8), 4, 2))
                for options in ({}, compile_options)
            )
            np.testing.assert_allclose(compiled, plain, atol=1e-5)
        except Exception as error:
            pytest.skip(f"stock SGD fails too: {error!r:.80}")


def padded_text(rows=24, length=6):
    """Token ids padded with 0 to very uneven lengths, and a class for each position."""
    random = np.random.default_rng(0)
    lengths = np.sort(random.integers(1, length + 1, rows))
    x = random.integers(1, 9, (rows, length)) * (np.arange(length) < lengths[:, None])
    return x.astype("int32"), random.integers(0, 4, (rows, length)).astype("int32")


def tagger(optimizer, mask_zero=True, **loss_options):
    keras.utils.set_random_seed(1)
    embedding = keras.layers.Embedding(9, 4, mask_zero=mask_zero)
    model = keras.Sequential(
        [keras.Input((None,), dtype="int32"), embedding, keras.layers.Dense(4)]
    )
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(True, **loss_options))
    return model


def fit(model, x, y, batch_size, epochs=2, **options):
    """Train without shuffling, and return the weights."""
    model.fit(x, y, batch_size=batch_size, epochs=epochs, shuffle=False, verbose=0, **options)
    return model.get_weights()


def python(*arguments, backend=BACKEND, check=True, cwd=None, stack=sys.executable, **environment):
    """Run a new interpreter that can import the tests' modules."""
    result = subprocess.run(
        [stack, *map(str, arguments)],
        env=child_environment(backend, **environment),
        capture_output=True,
        text=True,
        cwd=cwd,
        timeout=600,
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def child_environment(backend=BACKEND, **extra):
    paths = os.pathsep.join(str(ROOT / folder) for folder in ("", "examples", "tests"))
    return {**os.environ, "KERAS_BACKEND": backend, "PYTHONPATH": paths, **extra}
