"""Keras's distribution API on four JAX CPU devices."""

import re

import data_parallel
import digits
import jax
import keras
import numpy as np
import pytest
from helpers import compact, language
from helpers.noise import assert_statistics, linear, linear_windows
from helpers.splitting import Probe, assert_as_unsplit, contrastive
from helpers.support import (
    arrays,
    assert_same_training,
    fit,
    ignore_open_window,
    mlp,
    padded_text,
    regression,
    tagger,
)
from jax.sharding import NamedSharding, PartitionSpec
from keras import distribution, layers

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
        model = mlp(fo.SGDAccumulated(3, 0.1, carry_over=True))
        model.set_weights(start)
        fo.weigh_batches(model)
        fit(model, X[:12], Y[:12], 8, 1)
        model.save(tmp_path / "m.keras")
    with on(count).scope():
        model = keras.saving.load_model(tmp_path / "m.keras")
        fo.weigh_batches(model)
        actual = fit(model, X[12:], Y[12:], 32, 1)
    assert_same_training(actual, fit(large, X, Y, 44, 1), start)


def masked_tagger(optimizer):
    model = tagger(optimizer)
    model.layers[-1].kernel.regularizer = keras.regularizers.L2(0.05)
    model.compile(optimizer, model.loss, metrics=["accuracy"])
    return model


def test_split_batches_equals_the_unsplit_call():
    tokens, tags = padded_text(48)
    tokens[:7] = 0  # all of one device's rows
    with on(4).scope():
        data = {"validation_data": (tokens, tags)}
        small, large = assert_as_unsplit(masked_tagger, tokens, tags, 28, 3, **data)
        predictions = [model.predict(tokens, 28, verbose=0) for model in (small, large)]
    np.testing.assert_allclose(*predictions, atol=1e-5)


@pytest.mark.parametrize("size", [3, "auto"])
def test_a_whole_batch_loss_sees_all_devices_rows(size, request):
    if size == "auto":
        request.getfixturevalue("auto_takes_4_rows")
    with on(4).scope():
        split = {"whole_batch_loss": True}
        assert_as_unsplit(lambda o: mlp(o, contrastive), X, Y, 28, size, split=split)


def test_batch_norm_passes_cover_all_devices_rows_of_a_convolution():
    def make(optimizer):
        keras.utils.set_random_seed(0)
        middle = [layers.Reshape((3, 2)), layers.Conv1D(2, 2), layers.BatchNormalization()]
        return mlp(optimizer, middle=[*middle, layers.Flatten()])

    with on(4).scope():
        assert_as_unsplit(make, X[:28], Y[:28], 28, 3, split={"batch_norm_passes": "exact"})


def test_split_batches_under_model_parallel():
    mesh = distribution.DeviceMesh((2, 2), ["batch", "model"], distribution.list_devices())
    layouts = distribution.LayoutMap(mesh)
    layouts[".*dense.*/kernel"] = (None, "model")
    with distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch").scope():
        assert_as_unsplit(mlp, X, Y, 22, 4)
        assert_as_unsplit(mlp, X, Y, 22, 4, split={"whole_batch_loss": True})


@pytest.mark.parametrize(("whole", "axes"), [(None, ("batch", "model")), (True, ("batch", None))])
def test_an_activation_s_layout_on_the_batch_axis(whole, axes):
    mesh = distribution.DeviceMesh((2, 2), ["batch", "model"], distribution.list_devices())
    layouts = distribution.LayoutMap(mesh)
    layouts[".*dense.*/output"] = axes
    with distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch").scope():
        small, _ = assert_as_unsplit(mlp, X, Y, 22, 4, split={"whole_batch_loss": whole})
    assert small.split.whole_batch_loss is bool(whole)


@pytest.mark.parametrize("whole", [False, True])
def test_split_rows_stay_on_their_device_and_gradients_cross_once(whole):
    with on(4).scope():
        model = mlp(fo.AdamAccumulated(1), middle=[Probe(), keras.layers.Dropout(0.5)])
        fo.split_batches(model, 2, whole_batch_loss=whole)
        Probe.rows.clear()
        model.fit(X[:28], Y[:28], 28, verbose=0)
        assert set(Probe.rows) == {1, 2}
        groups = (
            model.trainable_variables,
            model.non_trainable_variables,
            model.optimizer.variables,
            model.metrics_variables,
        )
        by_rows = NamedSharding(on(4).device_mesh.backend_mesh, PartitionSpec("batch"))
        batch = jax.device_put((X[:28], Y[:28]), by_rows)
        state = tuple([v.value for v in group] for group in groups)
        hlo = jax.jit(model.train_step).lower(state, batch).compile().as_text()
    entry = hlo[hlo.index("ENTRY") :]
    assert '"known_trip_count":{"n":"3"}' in hlo  # the loop over 7 rows, beside their last one
    assert not re.search("all-gather|all-to-all", hlo)
    crossing = r"= (.*) (?:all-reduce|collective-permute)(?:-start)?\("
    assert re.findall(crossing, hlo) == re.findall(crossing, entry)  # none in the loop
    assert len(re.findall(r"f32\[(?:5,6|6,5)\]", " ".join(re.findall(crossing, entry)))) == 1


def test_each_device_draws_its_own_masks_when_split():
    with on(4).scope():
        dropout = keras.layers.Dropout(0.5)
        model = keras.Sequential(
            [keras.Input((200,)), dropout, keras.layers.Dense(1, use_bias=False)]
        )
        model.set_weights([np.zeros((200, 1))])
        model.compile(keras.optimizers.SGD(2.0), "mse")
        fo.split_batches(model, 1)
        model.fit(np.ones((8, 200)), np.ones((8, 1)), 8, verbose=0)
    # Each weight is now the number of the 8 rows that kept its input.
    assert {1, 2, 3, 4, 5, 6} <= set(model.get_weights()[0].round().ravel())


@pytest.mark.parametrize("splits", [False, True])
def test_statistics(splits):
    with on(2).scope():
        optimizer = fo.SGDAccumulated(1 if splits else 2, 0.0, track_statistics=True)
        (model := linear()).compile(optimizer, "mse")
        fo.split_batches(model, 3) if splits else fo.weigh_batches(model)
        fit(model, X[:40], Y[:40], 10, 1)
    sizes = [3, 2, 3, 2] if splits else [10, 10]
    assert_statistics(optimizer, linear_windows(X[:40], Y[:40], sizes))


def test_each_device_trims_and_recomputes_its_own_rows():
    split = {"recompute": True, "positions": 5, "trim_padding": True}
    with on(2).scope():
        language.assert_exact(
            language.language_model, language.rows(12), 2, split, metrics=language.accuracy
        )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_8_bit_state_is_sharded_as_its_variable_and_changes_no_result(dtype):
    x, y = arrays(0, [(16, 64), (16, 256)])

    def trained():
        model = keras.Sequential([keras.Input((64,)), layers.Dense(256, dtype=dtype, name="dense")])
        model.set_weights(compact.first_weights([(64, 256), (256,)]))
        model.compile(fo.AdamAccumulated(2, 1e-2, state_bits=8), "mse")
        return model, model.get_weights(), fit(model, x, y, 4, 3)

    mesh = distribution.DeviceMesh((2, 2), ["batch", "model"], distribution.list_devices())
    layouts = distribution.LayoutMap(mesh)
    layouts[".*kernel"] = (None, "model")
    with distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch").scope():
        model, start, actual = trained()
    assert compact.distance(actual, trained()[2], start) < (1e-3 if dtype == "float32" else 0.03)
    codes, kernel = [v for v in model.optimizer.variables if "int8" in v.dtype], model.weights[0]
    assert len(codes) == 2 + (dtype == "bfloat16")
    assert not kernel.value.sharding.is_fully_replicated
    assert all(v.value.sharding.is_equivalent_to(kernel.value.sharding, 2) for v in codes)
