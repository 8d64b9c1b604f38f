"""A small project for the command, and ways to run it and to judge its result."""

import keras
import numpy as np

from fused_optimizers.cli.main import main
from helpers.support import as_oracle, assert_same_training, fit

CONFIG = """\
model: start.keras          # or module:function, or a Keras model config (.json)
data: digits.npz            # x, y, optional sample_weight, x_val, y_val; or module:function
compile:
  optimizer:
    class_name: AdamAccumulated
    config: {learning_rate: 1e-3}
  loss: sparse_categorical_crossentropy
fit: {epochs: 2, batch_size: 8, effective_batch_size: 32, shuffle: false}
output_dir: out
"""

X = np.random.default_rng(0).random((109, 6), "float32")

Y = X[:, :3].argmax(1)


def classifier(*middle):
    keras.utils.set_random_seed(2)
    layers = [keras.layers.Dense(8, "tanh"), *middle, keras.layers.Dense(3, "softmax")]
    return keras.Sequential([keras.Input((6,)), *layers])


def write_project(folder, *middle):
    classifier(*middle).save(folder / "start.keras")
    np.savez(folder / "digits.npz", x=X, y=Y, x_val=X[:20], y_val=Y[:20])
    (folder / "run.yaml").write_text(CONFIG)
    return folder


def run(project, *settings, command="train", name="run.yaml", flag=None):
    overrides = [part for setting in settings for part in ("--set", setting)]
    return main([command, str(project / name), *overrides, *filter(None, [flag])])


def trained(project, output="out"):
    return keras.saving.load_model(project / output / "model.keras", compile=False).get_weights()


def assert_equals_the_large_batch(project, optimizer=None, rows=109, **fitting):
    large = classifier()
    start = large.get_weights()
    large.compile(optimizer or keras.optimizers.Adam(1e-3), "sparse_categorical_crossentropy")
    as_oracle(large)
    assert_same_training(trained(project), fit(large, X[:rows], Y[:rows], 32, **fitting), start)


def assert_refused(project, capsys, status, *parts, name="run.yaml"):
    message = capsys.readouterr().err
    assert status == 2
    assert message.count("\n") == 1
    assert all(part in message for part in (name, *parts)), message
    assert not (project / "out").exists()
