"""The command's keys for `split_batches`, and what it says of a config that it cannot use."""

import keras
import numpy as np
import pytest
from helpers.language import WORDS, rows, token_loss
from helpers.projects import (
    X,
    Y,
    assert_equals_the_large_batch,
    assert_refused,
    classifier,
    run,
    trained,
    write_project,
)
from helpers.support import assert_same_training, fit

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("no_plot")]
SPLIT = ["fit.batch_size=32", "fit.micro_batch_size=5"]


def summed(y, y_pred):
    return keras.ops.sum(keras.losses.sparse_categorical_crossentropy(y, y_pred)) / 32


class Mixing(keras.Sequential):
    def train_step(self, *arguments):
        x, y, *_ = arguments[-1]
        return super().train_step(*arguments[:-1], (x - keras.ops.mean(x, 0), y))


def mixing():
    model = classifier()
    return Mixing([keras.Input(model.input_shape[1:]), *model.layers])


def test_a_loss_that_is_declared_to_be_a_sum(tmp_path, caplog):
    project = write_project(tmp_path)
    settings = ["fit.count=Sum", "compile.loss=test_splitting_keys:summed", "compile.optimizer=sgd"]
    assert run(project, *SPLIT, *settings) == 0
    start = (large := classifier()).get_weights()
    large.compile("sgd", summed)
    assert_same_training(trained(project), fit(large, X, Y, 32), start)
    assert "one pass, since `count=` asks for it" in caplog.text


def test_a_run_cannot_be_resumed_in_one_pass(tmp_path, capsys):
    project = write_project(tmp_path)
    assert run(project, *SPLIT, "fit.epochs=1") == 0
    assert run(project, *SPLIT, "fit.whole_batch_loss=false", flag="--resume") == 2
    assert "fit.whole_batch_loss was None and is now False" in capsys.readouterr().err
    assert run(project, *SPLIT, flag="--resume") == 0
    assert_equals_the_large_batch(project)


@pytest.mark.filterwarnings("ignore::fused_optimizers.AccumulationWarning")
def test_check_verifies_a_step_of_the_model_s_own(tmp_path, capsys):
    assert run(write_project(tmp_path), "model=test_splitting_keys:mixing", command="check") == 0
    printed = capsys.readouterr()
    assert "own `train_step`" in printed.out + printed.err


def test_a_no_break_space_after_a_key_is_named_with_its_line(tmp_path, capsys):
    (tmp_path / "run.yaml").write_text("model: a.keras\ndata:\xa0b.npz\nseed: 1\n", "utf-8")
    assert run(tmp_path) == 2
    assert "line 2 has a no-break space" in capsys.readouterr().err


def language(folder):
    """A project with a small language model on padded rows. Returns the settings and the data."""
    data = rows(12)
    np.savez(folder / "text.npz", **dict(zip(("x", "y", "sample_weight"), data, strict=True)))
    write_project(folder)
    loss = "{class_name: SparseCategoricalCrossentropy, config: {from_logits: true}}"
    settings = ["model=test_splitting_keys:plain_language_model", "data=text.npz"]
    settings += [f"compile={{optimizer: sgd, loss: {loss}}}"]
    return [*settings, "fit={batch_size: 6, micro_batch_size: 2, shuffle: false}"], data


def plain_language_model():
    keras.utils.set_random_seed(2)
    words = keras.layers.Embedding(WORDS, 4, mask_zero=True)
    blocks = [keras.layers.Dense(4, "tanh", name=f"block_{i}") for i in (0, 1)]
    return keras.Sequential([keras.Input((None,)), words, *blocks, keras.layers.Dense(WORDS)])


def test_the_keys_for_long_and_padded_rows_may_change_when_a_run_is_resumed(tmp_path, caplog):
    settings, (x, y, weights) = language(tmp_path)
    assert run(tmp_path, *settings) == 0
    settings += ["fit.recompute=[block_0]", "fit.positions='5'", "fit.trim_padding=TRUE"]
    assert run(tmp_path, *settings, "fit.epochs=2", flag="--resume") == 0
    start = (large := plain_language_model()).get_weights()
    large.compile("sgd", token_loss())
    assert_same_training(trained(tmp_path), fit(large, x, y, 6, sample_weight=weights), start)
    assert "Blocks are recomputed. The head takes 5 positions at a time. Padding" in caplog.text


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("fit.recompute=[blok_1]", "fit.recompute: unknown layer 'blok_1'. The nearest"),
        ("fit.recompute=some", "fit.recompute: should be true, false or layers' names"),
        ("fit={batch_size: 6, positions: 4}", "fit.positions: this needs fit.micro_batch_size"),
    ],
)
def test_a_key_for_long_rows_that_cannot_serve(tmp_path, capsys, setting, message):
    assert_refused(tmp_path, capsys, run(tmp_path, *language(tmp_path)[0], setting), message)


def test_a_model_without_a_head_is_refused_before_anything_is_written(tmp_path, capsys):
    status = run(write_project(tmp_path), *SPLIT, "fit.positions=4")
    assert_refused(tmp_path, capsys, status, "`positions=4` cannot serve this model")
