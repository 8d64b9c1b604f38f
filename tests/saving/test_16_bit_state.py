"""The state of 16-bit weights goes through files, and comes from older and from stock ones."""

import io
import zipfile

import h5py
import keras
import ml_dtypes
import numpy as np
import pytest
from helpers.halves import DTYPES, advance, assert_rounds_to, gradients_of, model_in
from helpers.support import KERAS, ROOT, assert_identical, flat, mean_of, values

import fused_optimizers as fo

FIXTURES = ROOT / "tests/fixtures"
# The fixtures were saved from `model_in(DTYPES)` with these, at k=2, after the gradients 0 to 4.
SETTINGS = {"use_ema": True, "ema_momentum": 0.5, "ema_overwrite_frequency": 4}
FLOAT32 = ("float32", "float32")


def adam():
    return fo.AdamAccumulated(2, 1e-3, **SETTINGS)


def built(model):
    model.optimizer.build(model.weights)
    return model


def reference(windows, weights=None, state=None):
    """Stock Adam in float32, after the windows that begin with these gradients."""
    model = built(model_in(FLOAT32, keras.optimizers.Adam(1e-3, **SETTINGS)))
    if state is not None:
        model.set_weights([x.astype("float32") for x in weights])
        model.optimizer.set_weights([state[0], *(x.astype("float32") for x in state[1:])])
    for first in windows:
        mean = mean_of([gradients_of(model, first), gradients_of(model, first + 1)])
        model.optimizer.apply(list(map(keras.ops.convert_to_tensor, mean)), model.weights)
    return model


def assert_continues(model, seeds, expected):
    """The weights are the reference's, rounded. Its EMA is the same, which needs the residuals."""
    assert_rounds_to(advance(model, seeds).weights, expected.weights)
    averages = (
        [
            v.numpy()
            for v in optimizer.variables
            if v.name.endswith(("kernel_average", "bias_average"))
        ]
        for optimizer in (fo.unwrap(model.optimizer), expected.optimizer)
    )
    np.testing.assert_allclose(*map(flat, averages), rtol=0, atol=2e-6)


def loaded(path, way):
    if way == "load_model":
        return keras.saving.load_model(path)
    model = model_in(DTYPES, adam())
    if way == "trained":  # its own residuals must not stay
        advance(model, range(20, 27))
    model.load_weights(path)
    return model


# An older Keras refuses the configs of the fixtures' layers.
WAYS = ["unbuilt", "trained"] + ["load_model"] * (KERAS >= (3, 16))


@pytest.mark.quick
@pytest.mark.parametrize("way", WAYS)
def test_a_checkpoint_of_format_2(way):
    model = loaded(FIXTURES / "format-2/adam-16-bits.keras", way)
    assert_continues(model, range(5, 10), reference(range(0, 10, 2)))


def stock_part(file, optimizer):
    """Read without our code: the stock class's arrays in a state of format 1."""

    def read(dataset):
        is_bfloat16 = dataset.attrs.get("dtype") == "bfloat16"
        return np.array(dataset).view(ml_dtypes.bfloat16) if is_bfloat16 else np.array(dataset)

    with h5py.File(file) as saved:
        state = [read(saved[f"{optimizer}/vars/{i}"]) for i in (0, 1, *range(8, 20))]
    assert {array.dtype.name for array in state[2:]} == set(DTYPES)
    return state


@pytest.mark.quick
@pytest.mark.parametrize("way", WAYS)
def test_the_16_bit_moments_of_format_1_are_widened(way):
    path = FIXTURES / "format-1/adam-16-bits.keras"
    with zipfile.ZipFile(path) as archive:
        state = stock_part(io.BytesIO(archive.read("model.weights.h5")), "optimizer")
    model = loaded(path, way)
    assert_continues(model, range(5, 10), reference((4, 6, 8), model.get_weights(), state))
    assert model.optimizer.get_weights()[5] == 0xACC003


def test_a_loss_scale_survives_the_widening():
    path = FIXTURES / "format-1/adam-16-bits-scaled.weights.h5"  # saved at a scale of 8
    model = built(model_in(DTYPES, keras.optimizers.LossScaleOptimizer(adam())))
    model.load_weights(path)
    assert model.optimizer.dynamic_scale.numpy() == 8
    state = stock_part(path, "optimizer/inner_optimizer")
    assert_continues(model, range(5, 10), reference((4, 6, 8), model.get_weights(), state))


def test_a_wrapper_takes_no_loss_scale_from_a_file_that_has_none(tmp_path):
    def make():
        return model_in(DTYPES, keras.optimizers.LossScaleOptimizer(adam(), initial_scale=4.0))

    make().save_weights(tmp_path / "unbuilt.weights.h5")
    model = built(make())
    with pytest.warns(UserWarning, match="Skipping variable loading"):
        model.load_weights(tmp_path / "unbuilt.weights.h5")
    assert model.optimizer.dynamic_scale.numpy() == 4


def test_a_model_without_16_bit_weights_still_writes_format_1():
    assert advance(model_in(FLOAT32, adam()), [0]).optimizer.get_weights()[5] == 0xACC001


@pytest.mark.parametrize("dtypes", [FLOAT32, ("float32", "float16")], ids=str)
def test_a_file_with_residuals_opens_in_a_model_with_other_dtypes(dtypes):
    saved = reference((0, 2))
    model = built(model_in(dtypes, adam()))
    model.load_weights(FIXTURES / "format-2/adam-16-bits.keras")
    expected = reference((4, 6), model.get_weights(), values(saved.optimizer.variables))
    assert_continues(model, range(5, 8), expected)
    assert model.optimizer.get_weights()[5] == 0xACC001 + 2 * ("float16" in dtypes)


@pytest.mark.parametrize("route", ["keras", "copy", "tree"])
def test_a_run_continues_bit_for_bit(route, tmp_path):
    def make():
        keras.backend.clear_session()  # a tree goes by names
        return built(model_in(DTYPES, adam()))

    model, copy = advance(make(), range(5)), make()
    if route == "keras":
        model.save(tmp_path / "m.keras")
        copy = keras.saving.load_model(tmp_path / "m.keras")
    elif route == "tree":
        copy.set_state_tree(model.get_state_tree())
    else:
        copy.set_weights(model.get_weights())
        copy.optimizer.set_weights(fo.accumulated(model.optimizer, 2).get_weights())
    states = (advance(each, range(5, 9)) for each in (copy, model))
    assert_identical(*([flat(x.get_weights() + x.optimizer.get_weights())] for x in states))


@pytest.mark.backends("tensorflow")
def test_tensorflow_s_checkpoint_restores_into_an_unbuilt_optimizer(tmp_path):
    import tensorflow as tf

    tf.train.Checkpoint(advance(model_in(DTYPES, adam()), range(5))).write(str(tmp_path / "c"))
    model = model_in(DTYPES, adam())
    tf.train.Checkpoint(model).read(str(tmp_path / "c"))
    assert_continues(model, range(5, 10), reference(range(0, 10, 2)))


@pytest.mark.parametrize("route", ["instance", "file"])
def test_a_stock_optimizer_s_16_bit_moments_are_widened(route, tmp_path):
    source = advance(model_in(DTYPES, keras.optimizers.Adam(1e-3, **SETTINGS)), [0])
    expected = reference((4, 6), source.get_weights(), values(source.optimizer.variables))
    if route == "instance":
        model = source
        model.compile(fo.accumulated(source.optimizer, 2), "mse")
    else:
        source.save_weights(tmp_path / "stock.weights.h5")
        model = loaded(tmp_path / "stock.weights.h5", "trained")
    assert_continues(model, range(4, 8), expected)


def test_to_stock_rounds_the_moments_and_says_so():
    with pytest.warns(fo.AccumulationWarning, match="rounds the moments"):
        result = advance(model_in(DTYPES, adam()), range(4)).optimizer.to_stock()
    assert result.iterations.numpy() == 2
    assert {variable.dtype for variable in result.variables[2:]} == set(DTYPES)
    assert_rounds_to(result.variables[2:], reference((0, 2)).optimizer.variables[2:])
