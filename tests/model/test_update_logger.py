"""`UpdateLogger`, as the other callbacks see it."""

import csv
from unittest import mock

import keras
import numpy as np
import pytest
from helpers.noise import estimates, linear, linear_windows
from helpers.support import assert_identical, fit, ignore_open_window, mlp, regression

import fused_optimizers as fo
from fused_optimizers.callbacks import UpdateLogger

X, Y = regression(40)


def history(model, *callbacks, rows=4, verbose=0):
    options = {"shuffle": False, "verbose": verbose, "callbacks": list(callbacks)}
    return model.fit(X, Y, rows, 2, **options).history


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.backends("jax", "torch")
def test_history_and_a_logger_listed_before_it_see_all_keys(wrapped, tmp_path):
    model, optimizer = linear(), fo.SGDAccumulated(5, 0.0, track_statistics=True)
    model.compile(keras.optimizers.LossScaleOptimizer(optimizer) if wrapped else optimizer, "mse")
    logs = history(model, keras.callbacks.CSVLogger(tmp_path / "log.csv"), UpdateLogger())
    windows = linear_windows(X, Y, [4] * 5)
    norms, scales = zip(estimates(windows), estimates(windows * 2), strict=True)
    assert logs["gradient_norm"] == pytest.approx(norms, rel=1e-4)
    assert logs["noise_scale"] == pytest.approx(np.divide(scales, 4), rel=1e-4)
    assert (logs["updates"], logs["skipped_steps"]) == ([2, 4], [0, 0])
    rows = list(csv.DictReader((tmp_path / "log.csv").read_text().splitlines()))
    assert {key: [float(row[key]) for row in rows] for key in logs} == logs


@pytest.mark.once
def test_tensorboard_is_given_them(tmp_path):
    pytest.importorskip("tensorboard")
    board = keras.callbacks.TensorBoard(str(tmp_path), write_graph=False)
    model = mlp(fo.AdamAccumulated(5, track_statistics=True))
    with mock.patch("tensorflow.summary.scalar") as scalar:
        logs = history(model, board, UpdateLogger())
    written = [
        call.args[1] for call in scalar.call_args_list if call.args[0] == "epoch_noise_scale"
    ]
    assert written == logs["noise_scale"]


@pytest.mark.backends("jax", "torch")
def test_the_rate_holds_the_schedule_and_decay():
    schedule = keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)
    logs = history(mlp(fo.SGDAccumulated(5, schedule, decay=1.0)), UpdateLogger())
    assert logs["learning_rate"] == pytest.approx([0.1 / 4 / 3, 0.1 / 16 / 5])
    assert set(logs) == {"loss", "updates", "learning_rate"}


def test_a_scheduler_that_logs_the_rate_too_does_not_hide_decay():
    scheduler = keras.callbacks.LearningRateScheduler(lambda epoch: 0.1 / (epoch + 1))
    logs = history(mlp(fo.SGDAccumulated(5, decay=1.0)), UpdateLogger(), scheduler)
    assert logs["learning_rate"] == pytest.approx([0.1 / 3, 0.05 / 5])


def test_the_flush_of_an_epoch_of_unknown_length_counts():
    def batches():
        yield from zip(np.split(X, 10), np.split(Y, 10), strict=True)

    callbacks = [UpdateLogger()]
    logs = mlp(fo.SGDAccumulated(4)).fit(batches(), shuffle=False, verbose=0, callbacks=callbacks)
    assert logs.history["updates"] == [3]


@ignore_open_window
def test_a_reader_of_batches_sees_each_update_and_training_is_unchanged(capsys):
    seen = []
    reader = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda _, logs: seen.append({**logs})
    )
    model, plain = (
        mlp(fo.SGDAccumulated(3, track_statistics=on, carry_over=True)) for on in (True, False)
    )
    history(model, reader, UpdateLogger(), verbose=1)
    assert [logs["updates"] for logs in seen] == [step // 3 for step in range(1, 21)]
    assert [np.isnan(logs["gradient_norm"]) for logs in seen] == [True] * 2 + [False] * 18
    assert "nan" not in capsys.readouterr().out  # as the progress bar's average would be
    assert_identical(model.get_weights(), fit(plain, X, Y, 4))


def test_a_stock_optimizer_on_split_batches():
    fo.split_batches(model := mlp(keras.optimizers.SGD(0.25)), 4)
    logs = history(model, UpdateLogger(), rows=20)
    assert (logs["updates"], logs["learning_rate"]) == ([2, 4], [0.25, 0.25])


def test_without_a_reader_no_batch_waits_for_the_optimizer(tmp_path):
    reads = []
    model = mlp(fo.SGDAccumulated(5, lambda: reads.append(1) or 0.1))
    saver = keras.callbacks.ModelCheckpoint(tmp_path / "a.weights.h5", save_weights_only=True)

    def count(*callbacks):
        reads.clear()
        history(model, saver, *callbacks)
        return len(reads)

    count()  # traces
    assert count(UpdateLogger()) == count() + 2
