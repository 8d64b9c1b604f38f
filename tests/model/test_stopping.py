"""A `fit` that was stopped inside a window does not spoil the next one."""

import keras
import numpy as np
import pytest
from helpers.support import (
    BACKEND,
    assert_identical,
    assert_same_training,
    fit,
    ignore_open_window,
    mlp,
    regression,
    spread,
)

import fused_optimizers as fo

pytestmark = ignore_open_window
X, Y = regression(24)


class Stop(keras.callbacks.Callback):
    """Stops after this many steps of a `fit`."""

    def __init__(self, steps, error=KeyboardInterrupt):
        super().__init__()
        self.left, self.error = steps, error

    def on_train_batch_end(self, batch, logs=None):
        self.left -= 1
        if not self.left and self.error:
            raise self.error
        if not self.left:
            self.model.stop_training = True


def stopped(model, steps=4, error=KeyboardInterrupt, rows=4, callbacks=()):
    """Stop one micro-batch into the second window."""
    callbacks = [*callbacks, Stop(steps, error)]
    if error is None:
        fit(model, X, Y, rows, callbacks=callbacks)
    else:
        with pytest.raises(error):
            fit(model, X, Y, rows, callbacks=callbacks)
    return model


def ours(**options):
    return mlp(fo.SGDAccumulated(3, 0.1, 0.9, **options))


WAYS = {"Ctrl-C": KeyboardInterrupt, "stop_training": None, "an error": ZeroDivisionError}


@pytest.mark.parametrize("way", spread(WAYS, "Ctrl-C", "stop_training"))
def test_the_next_fit_is_that_of_the_large_batch(way, caplog):
    large = mlp(keras.optimizers.SGD(0.1, 0.9))
    start = large.get_weights()
    small, _ = stopped(ours(), error=WAYS[way]), stopped(large, 1, WAYS[way], 12)
    assert int(small.optimizer.pending_steps) == 1  # the user may still flush or save it
    assert_same_training(fit(small, X, Y, 4), fit(large, X, Y, 12), start)
    assert small.history.history["loss"] == pytest.approx(large.history.history["loss"], 1e-5)
    assert caplog.text.count("left 1 micro-batches") == 1


@pytest.mark.once
def test_restored_weights_train_on_after_terminate_on_nan():
    small, large, y = mlp(fo.SGDAccumulated(3, 0.1)), mlp(keras.optimizers.SGD(0.1)), Y.copy()
    start, y[13] = large.get_weights(), np.nan
    with pytest.warns(fo.OpenWindowWarning, match="the next `fit` drops"):
        fit(small, X, y, 4, callbacks=[keras.callbacks.TerminateOnNaN()])
    small.set_weights(start)
    assert_same_training(fit(small, X, Y, 4), fit(large, X, Y, 12), start)


def through_weights_file(model, folder):
    model.save_weights(folder / "a.weights.h5")
    model.load_weights(folder / "a.weights.h5")


def through_checkpoint(model, folder):
    import tensorflow as tf

    checkpoint = tf.train.Checkpoint(model=model, optimizer=model.optimizer)
    checkpoint.restore(checkpoint.save(str(folder / "a")))


KEEPING = {
    "a file": through_weights_file,
    "set_weights": lambda model, _: model.optimizer.set_weights(model.optimizer.get_weights()),
    "a state tree": lambda model, _: model.set_state_tree(model.get_state_tree("numpy_array")),
    "carry_over": lambda model, _: setattr(model.optimizer, "carry_over", True),
} | ({"tf.train.Checkpoint": through_checkpoint} if BACKEND == "tensorflow" else {})


@pytest.mark.parametrize("way", spread(KEEPING, tensorflow=list(KEEPING)[4:], jax=["a file"]))
def test_a_window_that_is_asked_for_goes_on(way, tmp_path):
    small, large = stopped(ours()), mlp(keras.optimizers.SGD(0.1, 0.9))
    start = large.get_weights()
    KEEPING[way](small, tmp_path)
    assert_same_training(fit(small, X[16:], Y[16:], 4, 1), fit(large, X, Y, 12, 1), start)


@pytest.mark.once
def test_a_window_that_train_on_batch_has_added_to_goes_on():
    small, large = stopped(ours()), mlp(keras.optimizers.SGD(0.1, 0.9))
    start = large.get_weights()
    small.train_on_batch(X[16:20], Y[16:20])
    assert_same_training(fit(small, X[20:], Y[20:], 4, 1), fit(large, X, Y, 12, 1), start)


@pytest.mark.once
def test_a_file_without_the_optimizer_and_a_conversion_do_not_keep_the_window(tmp_path):
    small, large = stopped(ours()), stopped(mlp(keras.optimizers.SGD(0.1, 0.9)), 1, rows=12)
    start = mlp().get_weights()
    (bare := mlp()).set_weights(small.get_weights())
    bare.save_weights(tmp_path / "a.weights.h5")
    with pytest.warns(fo.AccumulationWarning, match="holds no state"):
        small.load_weights(tmp_path / "a.weights.h5")
    small.compile(fo.accumulated(small.optimizer, 3), "mse")
    assert_same_training(fit(small, X, Y, 4), fit(large, X, Y, 12), start)


@pytest.mark.once
def test_backup_and_restore_in_the_same_process(tmp_path, caplog):
    """The backup is of a stream's first epoch, which ends inside a window."""

    def run(model, *callbacks):
        batches = ((X[:4], Y[:4]) for _ in range(99))
        backup = keras.callbacks.BackupAndRestore(tmp_path)
        return fit(model, batches, None, None, 3, steps_per_epoch=4, callbacks=[backup, *callbacks])

    with pytest.warns(fo.AccumulationWarning, match="steps_per_epoch"):
        expected = run(ours())
        with pytest.raises(KeyboardInterrupt):
            run(model := ours(), Stop(7))
        assert_identical(run(model), expected)
    assert "dropped" not in caplog.text


@pytest.mark.once
def test_without_a_buffer_the_next_fit_says_what_it_cannot_drop():
    model = stopped(ours(buffer=False))
    with pytest.warns(fo.OpenWindowWarning, match="interrupted.*in its moments"):
        fit(model, X[16:], Y[16:], 4, 1)
