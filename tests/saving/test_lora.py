"""A LoRA run goes on learning after it is loaded, and its file is the merged model for Keras."""

import h5py
import keras
import numpy as np
import pytest
from helpers.support import RULES, arrays, assert_identical, fit, ours, spread, values
from keras import layers

import fused_optimizers as fo

TOKENS, [Y] = np.random.default_rng(0).integers(0, 9, (16, 4)), arrays(0, [(16, 2)])


def network(seed=1, dtype=None, lora=True, quantized=None, alpha=4):
    keras.utils.set_random_seed(seed)
    adapted = [
        layers.Embedding(9, 6, "glorot_normal", dtype=dtype),
        layers.Conv1D(6, 2, activation="tanh", dtype=dtype),
        layers.EinsumDense("abc,cde->abde", (3, 2, 4), bias_axes="e", dtype=dtype),
        layers.Dense(2, dtype=dtype),
    ]
    parts = [keras.Input((4,), dtype="int32"), *adapted[:3], layers.Flatten(dtype=dtype)]
    model = keras.Sequential([*parts, adapted[3]])
    for layer in adapted:
        if quantized and not isinstance(layer, layers.Conv1D):
            layer.quantize(quantized)
        if lora:
            layer.enable_lora(2, lora_alpha=alpha)
    return model


def compiled(model, optimizer=None):
    model.compile(optimizer or fo.AdamAccumulated(2, 0.02), "mse")
    return model


def trained(model):
    fit(model, TOKENS, Y, 4)
    return model


def outputs(model):
    return np.asarray(keras.ops.convert_to_numpy(keras.ops.cast(model(TOKENS), "float32")))


def assert_goes_on_as(resumed, unbroken):
    before = outputs(unbroken)
    moved, found = (outputs(trained(model)) - before for model in (unbroken, resumed))
    assert np.abs(moved).max() > 0.05
    assert np.abs(found - moved).max() < 1e-4 * np.abs(moved).max()


BASES = {"float32": {}, "bfloat16": {"dtype": "bfloat16"}, "int8": {"quantized": "int8"}}


@pytest.mark.parametrize("base", spread(BASES, tensorflow=["int8"], jax=["bfloat16"]))
def test_a_model_with_the_same_base_resumes_bit_for_bit(base, tmp_path):
    unbroken = trained(compiled(network(**BASES[base])))
    unbroken.save_weights(tmp_path / "a.weights.h5")
    (resumed := compiled(network(**BASES[base]))).load_weights(tmp_path / "a.weights.h5")
    assert_identical(values(resumed.weights), values(unbroken.weights))
    assert_identical(values(trained(resumed).weights), values(trained(unbroken).weights))


@pytest.mark.quick
def test_load_model_subtracts_the_factors(tmp_path):
    unbroken = trained(compiled(network()))
    unbroken.save(tmp_path / "a.keras")
    assert_goes_on_as(keras.saving.load_model(tmp_path / "a.keras"), unbroken)


@pytest.mark.parametrize("alpha", spread([None, 3], None))
def test_the_saved_alpha_replaces_the_default_but_not_the_user_s(alpha, tmp_path):
    unbroken = trained(compiled(network()))
    unbroken.save_weights(tmp_path / "a.weights.h5")
    (resumed := trained(compiled(network(alpha=alpha)))).load_weights(tmp_path / "a.weights.h5")
    assert resumed.layers[0].lora_alpha == (alpha or 4)
    np.testing.assert_allclose(outputs(resumed), outputs(unbroken), atol=1e-5)
    if not alpha:
        assert_goes_on_as(resumed, unbroken)


@pytest.mark.once
@pytest.mark.parametrize(("base", "rounding"), [("bfloat16", 0.03), ("int8", 0.05)])
def test_another_narrow_base_is_rounded_once_more(base, rounding, tmp_path):
    unbroken = trained(compiled(network(**BASES[base])))
    unbroken.save_weights(tmp_path / "a.weights.h5")
    (resumed := compiled(network(2, **BASES[base]))).load_weights(tmp_path / "a.weights.h5")
    assert_identical(values(resumed.trainable_weights), values(unbroken.trainable_weights))
    expected = outputs(unbroken)
    assert np.abs(outputs(resumed) - expected).max() < rounding * np.abs(expected).max()


class Late(keras.Model):
    """Keras loads its network after its optimizer."""

    def __init__(self, seed):
        super().__init__()
        self.tower = network(seed)
        self.built = True

    def call(self, x):
        return self.tower(x)


@pytest.mark.once
@pytest.mark.parametrize("wrap", [lambda x: x, keras.optimizers.LossScaleOptimizer], ids="ab")
def test_a_subclassed_model_with_another_base(wrap, tmp_path):
    unbroken, resumed = (compiled(Late(n), wrap(fo.AdamAccumulated(2, 0.02))) for n in (1, 2))
    trained(unbroken).save_weights(tmp_path / "a.weights.h5")
    resumed.optimizer.build(resumed.trainable_variables)
    resumed.load_weights(tmp_path / "a.weights.h5")
    assert_goes_on_as(resumed, unbroken)


@pytest.mark.once
def test_stock_keras_reads_the_merged_model(tmp_path):
    model = trained(compiled(network()))
    model.save_weights(tmp_path / "a.weights.h5")
    (plain := network(2, lora=False)).load_weights(tmp_path / "a.weights.h5")
    np.testing.assert_allclose(outputs(plain), outputs(model), atol=1e-5)


def without_factors(model, path):
    model.save_weights(path)
    with h5py.File(path, "r+") as file:
        for key in [key for key in file["optimizer/vars"] if key.startswith("lora")]:
            del file["optimizer/vars"][key]


@pytest.mark.once
@pytest.mark.parametrize("is_built", [False, True])
@pytest.mark.parametrize("rule", RULES)
def test_without_factors_their_state_is_that_of_a_new_optimizer(rule, is_built, tmp_path):
    def make(seed):
        return compiled(network(seed), ours(rule, 2, use_ema=True, **RULES[rule]))

    without_factors(model := trained(make(1)), path := tmp_path / "a.weights.h5")
    resumed = make(2)
    if is_built:
        resumed.optimizer.build(resumed.trainable_variables)
    with pytest.warns(fo.AccumulationWarning, match="drawn anew") as caught:
        resumed.load_weights(path)
    assert sum(w.category is fo.AccumulationWarning for w in caught) == 1
    np.testing.assert_allclose(outputs(resumed), outputs(model), atol=1e-5)
    resumed.optimizer.build(variables := resumed.trainable_variables)
    (new := getattr(keras.optimizers, rule)(**RULES[rule])).build(variables)
    with pytest.raises(AssertionError):  # the biases' moments are kept
        assert_identical(values(resumed.optimizer.to_stock().variables[2:]), values(new.variables))
    first = {v.name: v for v in new.variables if "lora" in v.name}
    first |= {f"{v.path}_average".replace("/", "_"): v for v in variables if "lora" in v.name}
    found = [v for v in resumed.optimizer.variables if v.name in first]
    assert len(found) >= 16
    if rule != "Adafactor":  # whose names repeat
        assert_identical(values(found), values(first[v.name] for v in found))


@pytest.mark.once
@pytest.mark.parametrize("when", ["before compile", "into a part"])
def test_weights_that_were_loaded_without_the_optimizer_learn(when, tmp_path):
    trained(compiled(network())).save_weights(path := tmp_path / "a.weights.h5")
    model = Late(2)
    with pytest.warns(fo.AccumulationWarning, match="drawn anew"):
        if when == "before compile":
            model.tower.load_weights(path), compiled(model).train_on_batch(TOKENS, Y)
            model.train_on_batch(TOKENS, Y)
        else:
            compiled(model).tower.load_weights(path), trained(model)
    assert all(x.any() for x in values(model.trainable_weights))
