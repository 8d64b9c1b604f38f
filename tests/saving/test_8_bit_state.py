"""8-bit state goes through files, and comes from and goes to the other width."""

import keras
import numpy as np
import pytest
from helpers.compact import advance, distance, first_weights, gradients, has_codes, model_in
from helpers.halves import assert_rounds_to, with_residual
from helpers.support import ROOT, RULES, assert_identical, mean_of, ours, spread, values

import fused_optimizers as fo

# These were saved from `model_in(dtype, adam(bits))`, after the gradients 0 to 4.
FILES = {
    "format-1/large": ("float32", 32),
    "format-2/large": ("bfloat16", 32),
    "format-3/large": ("bfloat16", 32),
    "format-3/large-8-bits": ("bfloat16", 8),
}


def adam(bits):
    return fo.AdamAccumulated(2, 1e-2, state_bits=bits, name="adam")


def built(model):
    model.optimizer.build(model.weights)
    return model


def reference(updates):
    model = model_in("float32", keras.optimizers.Adam(1e-2))
    for first in range(0, 2 * updates, 2):
        mean = mean_of([gradients(first), gradients(first + 1)])
        model.optimizer.apply(list(map(keras.ops.convert_to_tensor, mean)), model.weights)
    return model


def kernel_of(model):
    kernel = model.weights[0]
    residuals = [v.numpy() for v in fo.unwrap(model.optimizer).variables if v.path == kernel.path]
    return with_residual(kernel.numpy(), kernel.dtype, *residuals or [None])


def assert_continues(model, seeds, is_exact):
    expected = reference(seeds.stop // 2).get_weights()[0]
    apart = distance([kernel_of(advance(model, seeds))], [expected], first_weights()[:1])
    assert apart < (1e-5 if is_exact else 0.03)


@pytest.mark.quick
@pytest.mark.parametrize("is_built", [False, True])
@pytest.mark.parametrize("bits", [32, 8])
@pytest.mark.parametrize("name", spread(FILES, "format-2/large", "format-3/large-8-bits"))
def test_a_released_file_loads_into_either_width(name, bits, is_built):
    dtype, saved_bits = FILES[name]
    model = model_in(dtype, adam(bits))
    (advance(model, range(20, 23)) if is_built else model).load_weights(
        ROOT / f"tests/fixtures/{name}.weights.h5"
    )
    if saved_bits == 32:  # the residuals are kept, to the precision of the new ones
        limits = {"rtol": 2.0**-15 if bits == 8 else 0, "atol": 2e-7}
        np.testing.assert_allclose(kernel_of(built(model)), reference(2).get_weights()[0], **limits)
    assert_continues(model, range(5, 12), bits == saved_bits == 32)
    assert has_codes(model.optimizer) == (bits == 8)


@pytest.mark.backends("tensorflow")
@pytest.mark.parametrize("is_built", [False, True])
def test_tensorflow_s_checkpoint_of_format_2(is_built):
    import tensorflow as tf

    model = model_in("bfloat16", adam(32))
    checkpoint = tf.train.Checkpoint(built(model) if is_built else model)
    checkpoint.read(str(ROOT / "tests/fixtures/format-2/large")).expect_partial()
    assert_continues(model, range(5, 12), is_exact=True)


@pytest.mark.parametrize("route", ["instance", "file"])
def test_a_stock_optimizer_s_state_is_packed(route, tmp_path):
    model = reference(3)
    if route == "instance":
        model.compile(fo.accumulated(model.optimizer, 2, state_bits=8), "mse")
    else:
        model.save_weights(tmp_path / "stock.weights.h5")
        (model := model_in("float32", adam(8))).load_weights(tmp_path / "stock.weights.h5")
    assert_continues(model, range(6, 12), is_exact=False)
    assert has_codes(model.optimizer)


@pytest.mark.once
@pytest.mark.parametrize(
    "given", ["adam", {"class_name": "Adam"}, adam(32), keras.optimizers.Adam()]
)
def test_accumulated_takes_the_width(given):
    result = fo.accumulated(given, 3, state_bits=8)
    assert (result.state_bits, result.accumulation_steps) == (8, 3)
    assert fo.accumulated(result, 2).state_bits == 8
    assert fo.accumulated(given, 3).state_bits == 32


@pytest.mark.parametrize("rule", spread(RULES, "Adam"))
def test_each_rule_s_codes_convert_to_32_bits_and_to_stock(rule):
    narrow, wide = (
        advance(model_in("float32", ours(rule, 1, state_bits=bits, **RULES[rule])), [0]).optimizer
        for bits in (8, 32)
    )
    expected = values(wide.to_stock().variables)
    for result in (narrow, fo.accumulated(narrow, 1, state_bits=32)):
        for actual, wanted in zip(values(result.to_stock().variables), expected, strict=True):
            assert np.linalg.norm(actual - wanted) <= 0.03 * np.linalg.norm(wanted)


ROUTES = ["keras", "copy", "tree", pytest.param("tf", marks=pytest.mark.backends("tensorflow"))]


@pytest.mark.parametrize("route", ROUTES)
def test_a_run_continues_bit_for_bit_inside_a_window(route, tmp_path):
    model = advance(model_in("bfloat16", adam(8)), range(5))
    copy = built(model_in("bfloat16", adam(8)))
    if route == "keras":
        model.save(tmp_path / "m.keras")
        copy = keras.saving.load_model(tmp_path / "m.keras")
    elif route == "tree":
        copy.set_state_tree(model.get_state_tree())
    elif route == "tf":
        import tensorflow as tf

        tf.train.Checkpoint(copy).read(tf.train.Checkpoint(model).write(str(tmp_path / "c")))
    else:
        copy.set_weights(model.get_weights())
        copy.optimizer.set_weights(fo.accumulated(model.optimizer, 2).get_weights())
    states = (advance(each, range(5, 9)) for each in (copy, model))
    assert_identical(*(x.get_weights() + x.optimizer.get_weights() for x in states))
    assert copy.optimizer.get_weights()[5] == 0xACC003


def test_a_tree_goes_from_32_bits_to_8_and_is_refused_the_other_way():
    narrow, wide = built(model_in("bfloat16", adam(8))), model_in("bfloat16", adam(32))
    narrow.set_state_tree(advance(wide, range(5)).get_state_tree())
    assert_continues(narrow, range(5, 12), is_exact=False)
    with pytest.raises(ValueError, match="The tree holds 8-bit state"):
        wide.set_state_tree(narrow.get_state_tree())
    assert_rounds_to(wide.weights, reference(2).weights)


def test_a_state_without_its_scales_is_refused_and_changes_nothing():
    model = advance(model_in("float32", adam(8)), range(3))
    state = model.optimizer.get_weights()
    with pytest.raises(ValueError, match="the scales of each array of 8-bit state"):
        model.optimizer.set_weights([x for x in state if x.shape != (65,)])
    assert_identical(model.optimizer.get_weights(), state)
