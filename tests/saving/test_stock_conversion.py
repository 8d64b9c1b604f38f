"""State moves to and from stock optimizers, and in from Keras 2 files."""

import json

import h5py
import keras
import numpy as np
import pytest
from helpers import keras2
from helpers.checkpointing import advance, gradients
from helpers.support import (
    RULES,
    assert_identical,
    assert_same_training,
    fit,
    mean_of,
    mlp,
    ours,
    python,
    spread,
    stock,
    values,
)

import fused_optimizers as fo


def in_windows(model, firsts, k=2):
    for first in firsts:
        mean = mean_of([gradients(model, first + i) for i in range(k)])
        model.optimizer.apply(mean, model.trainable_variables)
    return model


def settings_of(rule):
    options = {"learning_rate": 0.05, "weight_decay": 0.3, "use_ema": True, "ema_momentum": 0.5}
    return options | {"ema_overwrite_frequency": 4} | RULES[rule]


def excluding_biases(optimizer):
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return optimizer


@pytest.mark.parametrize("route", ["instance", "file", "built and file"])
@pytest.mark.parametrize("rule", spread(RULES, "Adam", "ScheduleFreeAdamW"))
def test_stock_to_ours(rule, route, tmp_path):
    source = excluding_biases(getattr(keras.optimizers, rule)(**settings_of(rule)))
    model = in_windows(mlp(source), (0, 2))
    start, state = model.get_weights(), values(source.variables)
    reference = mlp(excluding_biases(stock(rule, **settings_of(rule))))
    reference.optimizer.build(reference.trainable_variables)
    reference.set_weights(start)
    reference.optimizer.set_weights(state)
    if route == "instance":
        model.compile(fo.accumulated(source, 2), "mse")
    else:
        model.save_weights(tmp_path / "stock.weights.h5")
        model = mlp(excluding_biases(ours(rule, 2, **settings_of(rule))))
        if route == "built and file":
            advance(model, [7])
        model.load_weights(tmp_path / "stock.weights.h5")
    expected = in_windows(reference, (4, 6)).get_weights()
    assert_same_training(advance(model, range(4, 8)).get_weights(), expected, start)
    assert_identical(values(source.variables), state)


@pytest.mark.parametrize("route", ["instance", "file"])
def test_the_built_in_accumulation_hands_over_its_open_window(route, tmp_path):
    options = {"learning_rate": 0.1, "momentum": 0.9, "loss_scale_factor": 4.0}
    model = advance(mlp(keras.optimizers.SGD(gradient_accumulation_steps=3, **options)), range(5))
    if route == "file":  # the way that the refusal of such a file names
        model.save_weights(tmp_path / "stock.weights.h5")
        model = mlp(keras.optimizers.SGD(gradient_accumulation_steps=3, **options))
        model.optimizer.build(model.trainable_variables)
        model.load_weights(tmp_path / "stock.weights.h5")
    model.compile(fo.accumulated(model.optimizer, 3), "mse")
    expected = in_windows(mlp(keras.optimizers.SGD(**options)), (0, 3, 6), 3).get_weights()
    assert_same_training(advance(model, range(5, 9)).get_weights(), expected, mlp().get_weights())


def test_a_schedule_that_counted_micro_batches_is_pointed_out():
    schedule = keras.optimizers.schedules.CosineDecay(0.1, 100)
    model = advance(mlp(keras.optimizers.SGD(schedule, gradient_accumulation_steps=4)), [0])
    with pytest.warns(fo.AccumulationWarning, match="divide its step counts by 4"):
        fo.accumulated(model.optimizer, 4)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda: keras.optimizers.Adam(use_ema=True), "cannot tell"),
        (lambda: keras.optimizers.Adam(gradient_accumulation_steps=3), "cannot tell"),
        (lambda: keras.optimizers.Adam(gradient_accumulation_steps=2), "cannot tell.*accumulated"),
        (keras.optimizers.Adamax, "state of Adam; found that of Adamax"),
    ],
)
@pytest.mark.once
def test_a_stock_file_that_cannot_be_ours_is_refused(source, message, tmp_path):
    advance(mlp(source()), range(4)).save_weights(tmp_path / "stock.weights.h5")
    model = advance(mlp(fo.AdamAccumulated(2)), [0])
    before = model.optimizer.get_weights()
    with pytest.raises(ValueError, match=message):
        model.load_weights(tmp_path / "stock.weights.h5")
    assert_identical(model.optimizer.get_weights(), before)


@pytest.mark.parametrize("is_built", [False, True])
@pytest.mark.once
def test_a_momentum_is_not_taken_for_an_open_window(is_built, tmp_path):
    advance(mlp(keras.optimizers.SGD(0.1, 0.9)), range(4)).save_weights(tmp_path / "a.weights.h5")
    model = advance(mlp(fo.SGDAccumulated(3)), range(is_built))
    with pytest.raises(ValueError, match="one more array per variable"):
        model.load_weights(tmp_path / "a.weights.h5")
        model.optimizer.build(model.trainable_variables)
    assert (model.optimizer.iterations.numpy(), int(model.optimizer.pending_steps)) == (0, is_built)


@pytest.mark.parametrize("rule", spread(RULES, "Adam", "ScheduleFreeAdamW"))
def test_ours_to_stock(rule):
    model = advance(mlp(excluding_biases(ours(rule, 2, **settings_of(rule)))), range(4))
    result = model.optimizer.to_stock()
    reference = in_windows(mlp(excluding_biases(stock(rule, **settings_of(rule)))), (0, 2))
    assert type(result).__module__.startswith("keras.")
    for actual, expected in zip(result.variables, reference.optimizer.variables, strict=True):
        np.testing.assert_allclose(actual.numpy(), expected.numpy(), rtol=1e-4, atol=1e-6)


@pytest.mark.once
@pytest.mark.slow
def test_to_stock_keeps_decay_and_exclusions_and_opens_without_us(tmp_path):
    options = {"weight_decay": 0.5, "momentum": 0.9}
    model = advance(
        mlp(excluding_biases(fo.SGDAccumulated(2, 0.1, decay=0.5, **options))), range(3)
    )
    with pytest.raises(ValueError, match=r"flush\(\).*discard\(\)"):
        model.optimizer.to_stock()
    model.compile(advance(model, [3]).optimizer.to_stock(), "mse")
    schedule = keras.optimizers.schedules.InverseTimeDecay(0.1, 1, 0.5)
    reference = mlp(excluding_biases(keras.optimizers.SGD(schedule, **options)))
    start, expected = reference.get_weights(), in_windows(reference, (0, 2, 4)).get_weights()
    assert_same_training(in_windows(model, [4]).get_weights(), expected, start)
    model.save(tmp_path / "m.keras")
    script = "import keras; print(keras.saving.load_model('m.keras').optimizer.iterations.numpy())"
    assert python("-c", script, cwd=tmp_path).stdout.split()[-1] == "3"


def legacy_update(path, x, y):
    """The archived class's next update, in NumPy, from its own moments of gradient / k."""
    with h5py.File(path) as file:
        config = json.loads(file.attrs["training_config"])["optimizer_config"]["config"]
        w, b = (file[f"model_weights/dense/dense/{name}:0"][()] for name in ("kernel", "bias"))
        saved = file["optimizer_weights/training/AdamAccumulated"]
        moments = [[saved[f"{kind}_{i}_1:0"][()] for kind in "mv"] for i in (0, 1)]
    error = 2 * (x @ w + b - y) / y.size
    rate = config["learning_rate"] / (1 + config["decay"] * 16)
    results = []
    for weight, gradient, (m, v) in zip((w, b), (x.T @ error, error.sum(0)), moments, strict=True):
        m, v = 0.9 * m + 0.1 * gradient / 4, 0.999 * v + 0.001 * (gradient / 4) ** 2
        step = np.sqrt(1 - 0.999**5) / (1 - 0.9**5) * m / (np.sqrt(v) + config["epsilon"])
        results.append(weight - rate * step)
    return results


@pytest.mark.parametrize("changes", [{}, {"decay": 0.05, "epsilon": 0.01}])
def test_a_keras_2_model_continues_as_its_own_optimizer_would(changes, tmp_path):
    metrics = ["mae", {"class_name": "RootMeanSquaredError", "config": {}}]
    path = keras2.write_model(tmp_path / "old.h5", metrics=metrics, **changes)
    model = fo.load_legacy_model(path)
    assert (model.optimizer.accumulation_steps, model.optimizer.iterations.numpy()) == (4, 4)
    x, y = np.split(np.random.default_rng(0).standard_normal((16, 8), "float32"), [5], 1)
    start = model.get_weights()
    assert_same_training(fit(model, x, y, 4, 1), legacy_update(path, x, y), start)
    assert set(model.history.history) == {"loss", "mae", "root_mean_squared_error"}


def test_a_keras_2_file_saved_inside_a_window_says_what_is_lost(tmp_path):
    path = keras2.write_model(tmp_path / "old.h5", micro_batches=18)
    with pytest.warns(fo.AccumulationWarning, match="2 micro-batches into a window"):
        fo.load_legacy_model(path)


def test_another_h5_file_is_refused(tmp_path):
    mlp().save_weights(tmp_path / "new.weights.h5")
    with pytest.raises(ValueError, match="found no optimizer"):
        fo.load_legacy_model(tmp_path / "new.weights.h5")
