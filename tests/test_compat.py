"""A newer Keras that drops one of our hooks is refused. And what we import."""

import inspect
import re

import keras
import pytest
from helpers.support import KERAS, ROOT, SINCE, mlp, python

import fused_optimizers as fo
from fused_optimizers import compat

SOURCE = ROOT / "fused_optimizers"


@pytest.fixture
def untested_keras(monkeypatch):
    monkeypatch.setattr(compat, "NEWEST_TESTED", (3, 0))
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
        ("_moments", lambda: fo.split_batches(mlp("sgd"), 2)),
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


@pytest.mark.parametrize("rule", [rule for rule, since in SINCE.items() if since > KERAS] or [None])
def test_a_class_that_keras_lacks_says_which_keras_it_needs(rule, monkeypatch):
    if rule is None:  # this Keras has them all
        monkeypatch.setattr(compat, "VERSION", (3, 12))
        calls = [type("Mine", (fo.Accumulating, compat._rule(rule := "Muon")), {})]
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
    text = (SOURCE / "compat.py").read_text()
    names = set(re.findall(r"(?:optimizer|model|variable|layer|compiled)\.(_[a-z]\w+)", text))
    pattern = re.compile(
        rf"keras\.src|keras\.__version__|\.VERSION|(?<!self)(?<!super\(\))\.({'|'.join(names)})\b"
    )
    assert [p.name for p in SOURCE.rglob("*.py") if pattern.search(p.read_text())] == ["compat.py"]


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
