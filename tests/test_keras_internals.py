"""Fails by name when Keras moves something private that we use, or we use it elsewhere."""

import re

import keras
import pytest
from support import BACKEND, ROOT, mlp

import fused_optimizers as fo
from fused_optimizers import keras_internals

SOURCE = ROOT / "fused_optimizers"
ONLY_ON_TENSORFLOW = {"_all_reduce_sum_gradients", "_distribution_strategy"}
# Attributes of Keras objects that are costly to make here; the tests that need them cover them.
COVERED_ELSEWHERE = {"_h5_entry_group", "_parallel_update_step"}
OURS = {"_before_averages_are_read"}


def private_names():
    text = (SOURCE / "keras_internals.py").read_text()
    names = set(re.findall(r'[."](_[a-z]\w+)', text)) - COVERED_ELSEWHERE - OURS
    return sorted(names if BACKEND == "tensorflow" else names - ONLY_ON_TENSORFLOW)


@pytest.fixture(scope="module")
def keras_objects():
    optimizer = keras.optimizers.Adam(use_ema=True, gradient_accumulation_steps=2)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    model = mlp(optimizer)
    optimizer.build(model.trainable_variables)
    return [optimizer, model, model.weights[0], keras_internals.compiled_loss(model)]


@pytest.mark.parametrize("name", private_names())
def test_keras_still_has(name, keras_objects):
    assert any(hasattr(thing, name) for thing in keras_objects), f"Keras has moved `{name}`"


@pytest.mark.backends("torch")
def test_keras_still_has_its_torch_kernels():
    fo.AdamAccumulated(1)
    rules = ("Adam", "AdamW", "SGD", "RMSprop", "Adadelta", "Adagrad", "Adamax", "Lion", "Nadam")
    assert [
        r for r in rules if not keras_internals.torch_kernel(getattr(keras.optimizers, r))
    ] == []


def test_no_other_module_reaches_into_keras():
    pattern = re.compile(r"keras\.src|(?<!self)\.(" + "|".join(private_names()) + r")\b")
    users = [path.name for path in SOURCE.rglob("*.py") if pattern.search(path.read_text())]
    assert users == ["keras_internals.py"]
