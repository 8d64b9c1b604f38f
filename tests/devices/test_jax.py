"""Keras's distribution API on four JAX CPU devices."""

import data_parallel
import digits
import keras
import pytest
from keras import distribution
from support import assert_same_training, fit, ignore_open_window, mlp, regression

import fused_optimizers as fo

X, Y = regression(44)


def on(count):
    return distribution.DataParallel(devices=distribution.list_devices()[:count])


def test_the_recipe():
    rows, large = digits.data(), digits.model()
    start = large.get_weights()
    large.compile(keras.optimizers.Adam(5e-3), "sparse_categorical_crossentropy")
    expected = fit(large, rows["x"], rows["y"], 128, 3)
    assert_same_training(data_parallel.train(on(4)).get_weights(), expected, start)


@pytest.mark.parametrize("buffer", [True, False])
def test_model_parallel_shards_the_buffer_as_its_variable(buffer):
    mesh = distribution.DeviceMesh((2, 2), ["batch", "model"], distribution.list_devices())
    layouts = distribution.LayoutMap(mesh)
    layouts[".*dense.*/kernel"] = (None, "model")
    large = mlp(keras.optimizers.SGD(0.1, 0.9))
    start, rows = large.get_weights(), 44 if buffer else 32
    with distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch").scope():
        small = mlp(fo.SGDAccumulated(4, 0.1, 0.9, buffer=buffer))
        small.set_weights(start)
        actual = fit(small, X[:rows], Y[:rows], 4, callbacks=[fo.callbacks.FlushAtEpochEnd()])
    assert_same_training(actual, fit(large, X[:rows], Y[:rows], 16), start)
    buffers = [v for v in small.optimizer.variables if v.name.endswith("_buffer")]
    assert len(buffers) == 4 * buffer
    for variable, held in zip(small.trainable_variables, buffers, strict=False):
        assert held.value.sharding.is_equivalent_to(variable.value.sharding, variable.ndim)
    assert not small.trainable_variables[0].value.sharding.is_fully_replicated


@ignore_open_window
@pytest.mark.parametrize("count", [1, 4])
def test_an_open_window_continues_on_other_devices(count, tmp_path):
    large = mlp(keras.optimizers.SGD(0.1))
    start = large.get_weights()
    with on(2).scope():
        model = mlp(fo.SGDAccumulated(3, 0.1))
        model.set_weights(start)
        fo.weigh_batches(model)
        fit(model, X[:12], Y[:12], 8, 1)
        model.save(tmp_path / "m.keras")
    with on(count).scope():
        model = keras.saving.load_model(tmp_path / "m.keras")
        fo.weigh_batches(model)
        actual = fit(model, X[12:], Y[12:], 32, 1)
    assert_same_training(actual, fit(large, X, Y, 44, 1), start)
