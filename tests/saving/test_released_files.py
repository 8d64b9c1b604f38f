"""Files that a release wrote still continue as the stock optimizer would."""

import csv
import shutil

import keras
import numpy as np
import pytest
from helpers.checkpointing import advance, gradients
from helpers.projects import X, Y, classifier, run, trained
from helpers.support import (
    KERAS,
    ROOT,
    arrays,
    assert_same_training,
    fit,
    mean_of,
    mlp,
    ours,
    stock,
)

from fused_optimizers.cli.resuming import _metrics_from_version_2
from fused_optimizers.model import step

pytestmark = pytest.mark.quick
FORMAT_1 = ROOT / "tests/fixtures/format-1"
EMA = {"use_ema": True, "ema_momentum": 0.5, "ema_overwrite_frequency": 3}
SCHEDULE = keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)
# Each was saved from `mlp` with the weights of `arrays(99)`, at k=3, after the gradients 0 to 4.
FILES = {
    "adam.keras": ("Adam", {"learning_rate": 0.05}),
    "adam.weights.h5": ("Adam", {"learning_rate": 0.05}),
    "adam-ema.keras": ("Adam", {"learning_rate": 0.05, **EMA}),
    "sgd-schedule.keras": ("SGD", {"learning_rate": SCHEDULE, "momentum": 0.9}),
    "sgd-no-buffer.keras": ("SGD", {"learning_rate": 0.05, "momentum": 0.9}),
}


@pytest.mark.parametrize("name", FILES)
def test_a_checkpoint_of_format_1(name):
    rule, options = FILES[name]
    reference = mlp(stock(rule, **options))
    start = arrays(99, [weight.shape for weight in reference.get_weights()])
    reference.set_weights(start)
    for first in (0, 3, 6):
        mean = mean_of([gradients(reference, first + i) for i in range(3)])
        reference.optimizer.apply(mean, reference.weights)
    models = [mlp(ours(rule, 3, buffer="no-buffer" not in name, **options))]
    models[0].load_weights(FORMAT_1 / name)
    if name.endswith(".keras") and KERAS >= (3, 16):  # an older Keras refuses its layers' configs
        models.append(keras.saving.load_model(FORMAT_1 / name))
    for model in models:
        actual = advance(model, range(5, 9)).get_weights()
        assert_same_training(actual, reference.get_weights(), start)


def continued(saved):
    """Stock SGD with the state of the fixtures' run, and its weights."""
    large, start = classifier(), [saved[f"model/{i}"] for i in range(4)]
    large.set_weights(start)
    large.compile(keras.optimizers.SGD(0.1, 0.9), "sparse_categorical_crossentropy")
    large.optimizer.build(large.trainable_variables)
    large.optimizer.set_weights([saved[f"optimizer/{i}"] for i in (0, 1, 8, 9, 10, 11)])
    return large, start


@pytest.mark.backends("tensorflow")
def test_a_run_folder_of_version_1(tmp_path, capsys):
    project = shutil.copytree(FORMAT_1 / "run", tmp_path / "run")
    saved = dict(np.load(project / "out/checkpoint.npz"))
    assert run(project, "fit.epochs=4", flag="--resume") == 0
    assert "epoch 2; fit.epochs was 2 and is now 4.\n" in capsys.readouterr().out
    large, start = continued(saved)
    halving = keras.callbacks.LearningRateScheduler(lambda epoch: [0.1, 0.05][epoch])
    assert_same_training(trained(project), fit(large, X, Y, 32, callbacks=[halving]), start)


@pytest.mark.backends("tensorflow")
@pytest.mark.parametrize("version", [2, 3])
def test_a_run_folder_inside_its_first_epoch(version, tmp_path):
    project = shutil.copytree(FORMAT_1 / "run", tmp_path / "run")
    shutil.copy(ROOT / f"tests/fixtures/run-{version}/checkpoint.npz", project / "out")
    saved = dict(np.load(project / "out/checkpoint.npz"))  # after 64 rows
    assert run(project, "fit.epochs=1", flag="--resume") == 0
    large, start = continued(saved)
    history = large.fit(X[64:], Y[64:], batch_size=32, shuffle=False, verbose=0).history
    assert_same_training(trained(project), large.get_weights(), start)
    [row] = csv.DictReader((project / "out/history.csv").read_text().splitlines())
    before = saved["metrics/0"] / saved["metrics/1"]
    assert float(row["loss"]) == pytest.approx((64 * before + 45 * history["loss"][0]) / 109)


def test_the_open_window_of_a_summed_loss_in_version_2():
    model = mlp(ours("SGD", 2, reduction="sum"), keras.losses.MeanSquaredError("sum"))
    step.prepare_logs(model)
    # On each of two replicas: the tracker's total, its count, and the window's loss and rows.
    saved = [30.0, 31.0, 8.0, 9.0, np.array([2.0, 4.0]), np.array([3.0, 5.0])]
    migrated = _metrics_from_version_2(model, saved, 2, 17)
    assert [np.asarray(x).tolist() for x in migrated] == [30, 31, 8, 9, [2, 0, 4], [3, 0, 5]]
