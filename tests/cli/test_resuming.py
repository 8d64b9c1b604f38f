"""A run that is stopped inside an epoch ends as the unbroken run, and no fault costs a run."""

import csv
import errno
import itertools
import json
import os
import shutil
import signal

import keras
import numpy as np
import pytest
from helpers.halves import with_residual
from helpers.projects import X, Y, assert_equals_the_large_batch, run, trained, write_project
from helpers.support import assert_identical, ignore_open_window

from fused_optimizers.cli import plot

pytestmark = ignore_open_window  # on JAX, `fit` warns of it as `Ended` passes through


class Ended(BaseException):
    """In place of the end of the process."""


# What happens before a step, by its epoch and number. The config must not change with that.
EVENTS = {}
STEPS_MADE = []


class Fate(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_begin(self, batch, logs=None):
        for number in EVENTS.pop((self.epoch, batch), ()):
            if number == signal.SIGKILL:
                raise Ended(-number)
            signal.raise_signal(number)
        STEPS_MADE.append((self.epoch, batch))


FATE = "fit.callbacks=[test_resuming:Fate]"


@pytest.fixture(autouse=True)
def _exit_ends_the_run_alone(monkeypatch, no_plot):
    def end(status):
        raise Ended(status)

    monkeypatch.setattr(os, "_exit", end)
    EVENTS.clear()


@pytest.fixture
def project(tmp_path):
    return write_project(tmp_path)


def stopped(project, settings, at, *signals, flag="--resume"):
    """The status of a run that gets these signals before the step `at`."""
    EVENTS[at] = signals or [signal.SIGKILL]
    with pytest.raises(Ended) as ended:
        run(project, *settings, flag=flag)
    return ended.value.args[0]


def resumed(project, settings):
    """The first step that the run makes."""
    STEPS_MADE.clear()
    assert run(project, *settings, flag="--resume") == 0
    return STEPS_MADE[0] if STEPS_MADE else None


def assert_as_unbroken(project, settings):
    assert run(project, *settings, "output_dir=whole") == 0
    assert_identical(trained(project), trained(project, "whole"))
    assert (project / "out/history.csv").read_text() == (project / "whole/history.csv").read_text()


def files(project):
    return {path.name: path.read_bytes() for path in (project / "out").iterdir()}


def halving(epoch, rate):
    return rate / 2


def test_arrays_go_on_from_the_last_checkpoint_or_the_update_after_a_signal(tmp_path, capfd):
    project = write_project(tmp_path, keras.layers.Dropout(0.3))
    scheduler = "{class_name: LearningRateScheduler, config: {schedule: 'test_resuming:halving'}}"
    settings = [
        f"fit.callbacks=[test_resuming:Fate, {scheduler}]",
        "compile.metrics=[accuracy]",
        "compile.optimizer.config.use_ema=true",
        "fit.shuffle=true",
        "fit.checkpoint_every=2",
    ]
    stopped(project, settings, (0, 13))  # an epoch has 14 steps, and an update 4
    assert stopped(project, settings, (1, 1), signal.SIGTERM) == 128 + signal.SIGTERM
    printed = capfd.readouterr()
    assert "Resuming after step 8 of epoch 1" in printed.out
    assert "Continue after step 4 of epoch 2 with --resume" in printed.err
    assert resumed(project, settings) == (1, 4)
    assert_as_unbroken(project, settings)


@pytest.mark.once
def test_8_bit_state_comes_from_the_file_and_goes_on_at_a_resume(tmp_path):
    project = write_project(tmp_path, keras.layers.Dense(64, "tanh"), keras.layers.Dense(64))
    settings = ["compile.optimizer.config.state_bits=8", "fit.checkpoint_every=1", FATE]
    stopped(project, settings, (1, 6))
    assert resumed(project, settings) == (1, 4)
    assert_as_unbroken(project, settings)
    optimizer = keras.saving.load_model(project / "out/model.keras").optimizer
    assert {"int8", "uint8"} < {variable.dtype for variable in optimizer.variables}


@pytest.mark.once
def test_a_run_with_the_residuals_of_format_2_resumes(tmp_path):
    project = write_project(tmp_path, keras.layers.Dense(9, dtype="bfloat16"))
    settings = ["fit.checkpoint_every=1", FATE]
    stopped(project, settings, (1, 1))
    saved = dict(np.load(path := project / "out/checkpoint.npz"))
    for key in [key for key, x in saved.items() if x.dtype == "int16"]:
        # No other weight has the shape of the 16-bit kernel or of its bias.
        weight = next(x for x in saved.values() if x.shape == saved[key].shape)
        saved[key] = (with_residual(weight, "bfloat16", saved[key]) - weight).astype("float32")
    assert saved["optimizer/5"] == 0xACC003
    np.savez(path, **saved | {"optimizer/5": saved["optimizer/5"] - 1})
    assert resumed(project, settings) == (1, 0)
    assert_as_unbroken(project, settings)
    models = (keras.saving.load_model(project / x / "model.keras") for x in ("out", "whole"))
    assert_identical(*(model.optimizer.get_weights() for model in models))


@pytest.mark.once
def test_statistics_reach_the_history_and_go_on_at_a_resume(project):
    saver = "{class_name: ModelCheckpoint, config: {filepath: 'after-{updates:02d}.keras'}}"
    settings = ["compile.optimizer.config.track_statistics=true", "fit.checkpoint_every=1"]
    settings.append(f"fit.callbacks=[test_resuming:Fate, {saver}]")
    stopped(project, settings, (1, 6))
    assert resumed(project, settings) == (1, 4)
    assert_as_unbroken(project, settings)
    rows = list(csv.DictReader((project / "out/history.csv").read_text().splitlines()))
    assert [float(row["updates"]) for row in rows[:2]] == [4, 8]
    assert (project / "after-08.keras").exists()
    assert all(float(row["gradient_norm"]) > 0 < float(row["noise_scale"]) for row in rows)


def shuffled(batch_size, seed=None):
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(50, seed).batch(batch_size)


def of_unknown_length(batch_size):
    return shuffled(batch_size).filter(lambda x, y: True)


def endless(batch_size):
    return shuffled(batch_size).repeat()


def augmented(batch_size):
    class Rows(keras.utils.PyDataset):
        def __len__(self):
            return -(-len(X) // batch_size)

        def __getitem__(self, index):
            rows = slice(index * batch_size, (index + 1) * batch_size)
            return X[rows] * np.float32(np.random.uniform(0.5, 1)), Y[rows]

    return Rows()


def on(*backends):
    return pytest.mark.backends(*backends)


@pytest.mark.parametrize(
    ("extra", "first"),
    [
        pytest.param(["data=test_resuming:shuffled"], 8),
        pytest.param(["data=test_resuming:of_unknown_length"], 8, marks=on("torch")),
        pytest.param(["data=test_resuming:endless", "fit.steps_per_epoch=12"], 8, marks=on("jax")),
        pytest.param(["data=test_resuming:augmented"], 8, marks=on("torch")),
        pytest.param(["compile.steps_per_execution=3"], 9, marks=on("jax")),
        pytest.param(["dtype_policy=mixed_float16"], 8, marks=on("torch")),
    ],
    ids=str,
)
@pytest.mark.slow
def test_other_runs_go_on_inside_a_later_epoch(project, capsys, extra, first):
    settings = [FATE, "fit.shuffle=true", "fit.epochs=3", *extra]
    assert stopped(project, settings, (1, 6), signal.SIGINT) == 128 + signal.SIGINT
    assert resumed(project, settings) == (1, first)
    assert "cannot be repeated" not in capsys.readouterr().err
    assert_as_unbroken(project, settings)


SEEDS = itertools.count()


def never_the_same(batch_size):
    return shuffled(batch_size, next(SEEDS))


@pytest.mark.once
def test_an_order_that_cannot_be_repeated_is_said(project, capsys):
    settings = [FATE, "fit.epochs=1", "data=test_resuming:never_the_same"]
    stopped(project, settings, (0, 6), signal.SIGINT)
    assert resumed(project, settings) == (0, 8)
    assert capsys.readouterr().err.count("order cannot be repeated: batch 1 of epoch 1") == 1


@pytest.mark.backends("tensorflow", "torch")
def test_a_checkpoint_between_the_last_step_and_validation(project, monkeypatch):
    def end(self, logs=None):
        raise Ended

    settings = [FATE, "fit.epochs=1", "fit.checkpoint_every=1"]
    with monkeypatch.context() as patch, pytest.raises(Ended):
        patch.setattr(Fate, "on_test_begin", end)
        run(project, *settings)
    assert resumed(project, settings) is None
    assert_as_unbroken(project, settings)


@pytest.mark.once
def test_the_micro_batch_size_may_change(project, capsys):
    settings = [FATE, "fit.batch_size=32", "fit.checkpoint_every=1"]
    stopped(project, [*settings, "fit.micro_batch_size=8"], (0, 2))
    stopped(project, settings, (1, 1))
    assert resumed(project, [*settings, "fit.micro_batch_size=5"]) == (1, 1)
    assert "fit.micro_batch_size was 8 and is now None" in capsys.readouterr().out
    assert_equals_the_large_batch(project)


@pytest.mark.once
def test_a_second_signal_stops_at_once(project):
    assert stopped(project, [FATE], (0, 1), signal.SIGINT, signal.SIGINT) == 128 + signal.SIGINT
    assert not (project / "out").exists()


class Odd(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        logs |= {"noise": float("nan"), "note": "text", **({"late": 1} if epoch else {})}


class Killer(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        if EVENTS.pop(epoch, None):
            raise Ended


@pytest.mark.parametrize("append", [False, True])
@pytest.mark.once
def test_a_logger_keeps_each_epoch_once(project, append):
    logger = f"{{class_name: CSVLogger, config: {{filename: log.csv, append: {append}}}}}"
    settings = [f"fit.callbacks=[{logger}, test_resuming:Killer]", "fit.epochs=3"]
    log = project / "log.csv"
    log.write_text("epoch,loss,val_loss\n7,1,1\n")
    EVENTS[1] = True  # after the logger's row, and before the checkpoint
    with pytest.raises(Ended):
        run(project, *settings)
    resumed(project, settings)
    rows, history = (
        list(csv.DictReader(path.read_text().splitlines()))
        for path in (log, project / "out/history.csv")
    )
    assert [row["epoch"] for row in rows] == ["7"] * append + ["0", "1", "2"]
    assert [row["loss"] for row in rows[append:]] == [row["loss"] for row in history]


@pytest.mark.once
def test_logs_that_are_no_numbers_or_come_late(project, capsys, monkeypatch):
    settings = ["fit.callbacks=[test_resuming:Odd]", "fit.verbose=0"]
    run(project, *settings, "fit.epochs=1")
    monkeypatch.undo()  # the real plot
    resumed(project, settings)
    rows = csv.DictReader((project / "out/history.csv").read_text().splitlines())
    assert [(row["noise"], row["late"]) for row in rows] == [("nan", ""), ("nan", "1.0")]
    assert "history.png" in files(project)
    assert not capsys.readouterr().err


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    project = write_project(tmp_path_factory.mktemp("finished"))
    np.savez(project / "wide.npz", x=X, y=Y, x_val=np.tile(X, 2), y_val=Y)
    np.savez(project / "weighed.npz", x=X, y=Y, sample_weight=X[:, 0])
    assert run(project, FATE, "fit.epochs=1") == 0
    return project


@pytest.fixture
def old_run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "project")


def callback(name, **config):
    return f"fit.callbacks=[{json.dumps({'class_name': name, 'config': config})}]"


@pytest.mark.parametrize(
    ("settings", "part"),
    [
        (["data=wide.npz"], "the validation data has x=float32[rows, 12]"),
        (["data=weighed.npz", "fit.class_weight={0: 2}"], "fit.class_weight: the batches have"),
        ([callback("CSVLogger", filename="logs/a.csv")], "fit.callbacks.0: there is no folder"),
        ([callback("ModelCheckpoint", filepath="{val_los}.keras")], "name is 'val_loss'"),
        ([callback("ModelCheckpoint", filepath="{loss:d}.keras")], "format code 'd'"),
        ([callback("EarlyStopping", monitor="score")], "fit.callbacks.0: EarlyStopping"),
    ],
    ids=lambda value: value[-25:] if isinstance(value, str) else "",
)
@pytest.mark.once
def test_overwrite_finds_a_fault_first(old_run, capsys, settings, part):
    before = files(old_run)
    assert run(old_run, *settings, flag="--overwrite") == 2
    assert part in capsys.readouterr().err
    assert files(old_run) == before


@pytest.mark.once
def test_a_checkpoint_s_path_may_have_any_key_of_the_logs(project):
    path = "saved/{epoch:02d}-{val_accuracy:.2f}-{learning_rate}.weights.h5"
    saver = callback("ModelCheckpoint", filepath=path, save_weights_only=True)
    settings = [saver.replace("[", "[ReduceLROnPlateau, "), "compile.metrics=[accuracy]"]
    assert run(project, *settings) == 0
    assert len(list((project / "saved").iterdir())) == 2


@pytest.mark.once
def test_overwrite_keeps_the_old_run_until_it_has_something_to_save(old_run):
    before, settings = files(old_run), [FATE, "seed=1", "fit.checkpoint_every=1"]
    stopped(old_run, settings, (0, 3), flag="--overwrite")
    assert files(old_run) == before
    stopped(old_run, settings, (0, 5), flag="--overwrite")
    assert sorted(files(old_run)) == ["checkpoint.npz", "config.yaml", "history.csv"]
    assert resumed(old_run, settings) == (0, 4)


@pytest.mark.once
def test_a_plot_that_fails_costs_nothing(project, monkeypatch, capsys):
    def fail(history, path):
        assert (project / "out/model.keras").exists()
        raise RuntimeError("no fonts")

    monkeypatch.setattr(plot, "draw", fail)
    assert run(project) == 0
    assert "history.png was not drawn: no fonts" in capsys.readouterr().err
    assert_equals_the_large_batch(project)


@pytest.mark.once
def test_a_full_disk_leaves_the_last_checkpoint_whole(old_run, monkeypatch, capsys):
    def write_a_part(file, array, **options):
        file.write(b"\x93NUMPY")
        raise OSError(errno.ENOSPC, "")

    before = files(old_run)
    with monkeypatch.context() as patch:
        patch.setattr(np.lib.format, "write_array", write_a_part)
        assert run(old_run, FATE, flag="--resume") == 1
    assert capsys.readouterr().err == (
        f"error: cannot write {old_run}/out/checkpoint.npz: No space left on device. "
        "Continue after epoch 1 with --resume.\n"
    )
    assert files(old_run) == before
    assert resumed(old_run, [FATE]) == (1, 0)
    assert_equals_the_large_batch(old_run)


@pytest.mark.once
@pytest.mark.parametrize("kept", [0, 200, -200], ids=["zeros", "its start", "its end"])
def test_a_damaged_checkpoint_is_called_so(old_run, capsys, kept):
    whole = (path := old_run / "out/checkpoint.npz").read_bytes()
    zeros = bytes(len(whole) - abs(kept))
    path.write_bytes(whole[:kept] + zeros if kept >= 0 else zeros + whole[kept:])
    assert run(old_run, flag="--resume") == 2
    message = capsys.readouterr().err
    assert "checkpoint.npz is damaged" in message and "--overwrite" in message
    assert "pickle" not in message


@pytest.mark.once
@pytest.mark.filterwarnings("ignore:Both LoRA factors")  # as Keras loads them from start.keras
def test_a_lora_run_learns_resumes_and_leaves_a_model_that_resumes(project):
    model = keras.saving.load_model(project / "start.keras")
    for layer in model.layers:
        layer.enable_lora(2)
    model.save(project / "start.keras")
    assert run(project, FATE, "output_dir=unbroken") == 0
    stopped(project, [FATE], (1, 5))
    assert resumed(project, [FATE]) == (1, 0)
    assert_identical(trained(project), trained(project, "unbroken"))
    loaded = keras.saving.load_model(project / "out/model.keras")
    assert all(layer.lora_kernel_b.numpy().any() for layer in loaded.layers)
    assert np.abs(trained(project)[1] - model.get_weights()[1]).max() > 1e-3
