"""A newer Keras that drops one of our hooks is refused. And what we import."""

import inspect
import re

import keras
import numpy as np
import pytest
from helpers.support import KERAS, ROOT, SINCE, mlp, python, regression

import fused_optimizers as fo
from fused_optimizers import compat

SOURCE = ROOT / "fused_optimizers"
on_torch = pytest.mark.backends("torch")


def split():
    fo.split_batches(mlp("sgd"), 2)


@pytest.fixture
def untested_keras(monkeypatch):
    monkeypatch.setattr(compat.hooks, "NEWEST_TESTED", (3, 0))
    compat.require_hooks.cache_clear()
    yield
    compat.require_hooks.cache_clear()


@pytest.mark.quick
def test_an_untested_keras_that_has_all_hooks_is_accepted(untested_keras):
    assert fo.AdamAccumulated(2).accumulation_steps == 2


@pytest.mark.once
@pytest.mark.parametrize(
    ("name", "feature"),
    [
        ("_backend_update_step", lambda: fo.AdamAccumulated(2)),
        ("_exclude_from_weight_decay", lambda: fo.AdamAccumulated(2)),
        ("_overwrite_model_variables_with_average_value", lambda: fo.AdamAccumulated(2)),
        *((name, split) for name in ("_moments", "_losses_override", "autocast_scope")),
        ("_keras_logits", split),
        pytest.param("ddp_model", split, marks=[on_torch, pytest.mark.keras_since(3, 16)]),
    ],
)
def test_a_hook_that_keras_no_longer_calls_is_named(name, feature, untested_keras, monkeypatch):
    """The method itself may stay."""
    source = inspect.getsource
    monkeypatch.setattr(
        inspect, "getsource", lambda module: re.sub(rf"(?<!def ){name}\b", "_new", source(module))
    )
    with pytest.raises(RuntimeError, match=f"{fo.__version__}.*{name}`.*{keras.__version__}"):
        feature()


# Each of these fails if Keras keeps the name, but no longer does with it what we rely on.


def test_keras_takes_the_added_losses_from_its_override():
    (model := mlp("sgd"))._losses_override.append(7.0)
    assert model.losses == [7.0]
    compat.forget_losses(model)
    assert model.losses == []


def test_keras_casts_variables_by_the_scope_that_we_carry_to_a_second_run():
    class Noting(keras.Layer):
        def call(self, x):
            scopes.append(compat.present_scopes())
            return x

    scopes, variable = [], keras.Variable([1.0])
    Noting(dtype="mixed_float16")(keras.ops.ones((1, 1)))
    with scopes[-1]():
        assert keras.backend.standardize_dtype(variable.value.dtype) == "float16"


@pytest.mark.backends("tensorflow")
def test_keras_s_cross_entropy_reads_the_logits_that_its_softmax_leaves():
    logits = keras.ops.array([[0.0, 50.0]])
    assert getattr(keras.activations.softmax(logits), compat.LOGITS) is logits
    setattr(even := keras.ops.array([[0.5, 0.5]]), compat.LOGITS, logits)
    assert float(
        keras.losses.sparse_categorical_crossentropy(np.zeros(1), even)[0]
    ) == pytest.approx(50)


def test_keras_writes_the_averages_through_the_method_that_we_override(monkeypatch):
    optimizer, calls = keras.optimizers.SGD(use_ema=True), []
    monkeypatch.setattr(optimizer, "_overwrite_model_variables_with_average_value", calls.append)
    optimizer.finalize_variable_values(variables := [keras.Variable(1.0)])
    assert calls == [variables]


@on_torch
@pytest.mark.keras_since(3, 16)
def test_keras_s_step_calls_the_model_through_ddp_model():
    class Called(Exception):
        pass

    def call(*_, **__):
        raise Called

    call.zero_grad = lambda: None
    vars(model := mlp("sgd"))["ddp_model"] = call
    with pytest.raises(Called):
        model.train_step(regression(4))


@pytest.mark.parametrize("rule", [rule for rule, since in SINCE.items() if since > KERAS] or [None])
def test_a_class_that_keras_lacks_says_which_keras_it_needs(rule, monkeypatch):
    if rule is None:  # this Keras has them all
        monkeypatch.setattr(compat.versions, "VERSION", (3, 12))
        calls = [type("Mine", (fo.Accumulating, compat.versions._rule(rule := "Muon")), {})]
    else:
        calls = [getattr(fo, f"{rule}Accumulated"), lambda k: fo.accumulated(rule, k)]
    for call in calls:
        with pytest.raises(ImportError, match=f"Keras 3.{SINCE[rule][1]} .*{keras.__version__}"):
            call(2)


@pytest.mark.backends("torch")
def test_keras_still_has_its_torch_kernels():
    fo.AdamAccumulated(1)
    rules = ("Adadelta", "Adagrad", "Adam", "Adamax", "AdamW", "Lion", "Nadam", "RMSprop", "SGD")
    assert all(compat.torch_kernel(getattr(keras.optimizers, rule)) for rule in rules)


@pytest.mark.once
def test_no_other_module_reaches_into_keras_or_reads_its_version():
    text = "".join(path.read_text() for path in (SOURCE / "compat").glob("*.py"))
    names = set(re.findall(r"(?:optimizer|model|variable|layer|compiled)\.(_[a-z]\w+)", text))
    pattern = re.compile(
        rf"keras\.src|keras\.__version__|\.VERSION|(?<!self)(?<!super\(\))\.({'|'.join(names)})\b"
    )
    assert {p.parent.name for p in SOURCE.rglob("*.py") if pattern.search(p.read_text())} == {
        "compat"
    }


LEAN = """
import sys
sys.modules.update(dict.fromkeys(["tensorflow", "pydantic", "ruamel", "matplotlib"]))
import keras, helpers.support as s, fused_optimizers as fo
model, (x, y) = s.mlp(fo.AdamAccumulated(2)), s.regression(16)
fo.weigh_batches(model)
s.fit(model, x, y, 8, callbacks=[fo.callbacks.FlushAtEpochEnd()])
model.save("m.keras")
model = keras.saving.load_model("m.keras")
print(fo.verify(model, x, y).exact, model.optimizer.iterations.numpy())
"""


@pytest.mark.backends("jax", "torch")
@pytest.mark.slow
def test_the_library_needs_no_tensorflow_and_nothing_of_the_command(tmp_path):
    assert python("-c", LEAN, cwd=tmp_path).stdout.split()[-2:] == ["True", "2"]
