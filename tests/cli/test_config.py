"""The config file, through the command's `main` in this process."""

import csv
import json

import keras
import numpy as np
import pytest
from helpers.projects import (
    CONFIG,
    X,
    Y,
    assert_equals_the_large_batch,
    assert_refused,
    classifier,
    run,
    trained,
    write_project,
)
from helpers.support import assert_identical, assert_same_training, fit, spread
from ruamel.yaml import YAML

import fused_optimizers as fo
from fused_optimizers.cli import reading
from fused_optimizers.cli.output import Output

pytestmark = pytest.mark.usefixtures("no_plot")
TOML = """\
model = "start.keras"
data = "digits.npz"
output_dir = "out"
[compile]
optimizer = {class_name = "Adam", config = {learning_rate = 1e-3}}
loss = "sparse_categorical_crossentropy"
[fit]
epochs = 2
batch_size = 8
effective_batch_size = 32
shuffle = false
"""


@pytest.fixture
def project(tmp_path):
    return write_project(tmp_path)


def test_the_file_as_it_stands_equals_stock_adam_at_batch_32(project, capsys, monkeypatch):
    monkeypatch.undo()  # the real plot
    assert run(project) == 0
    assert_equals_the_large_batch(project)
    printed = capsys.readouterr().out
    assert all(part in printed for part in ("4 accumulation steps", "8 updates", "Optimizer state"))
    out = project / "out"
    history = list(csv.DictReader((out / "history.csv").read_text().splitlines()))
    assert [list(row) for row in history] == [["epoch", "loss", "val_loss"]] * 2
    assert (out / "history.png").read_bytes().startswith(b"\x89PNG")
    expected = trained(project)
    (project / "again.yaml").write_text((out / "config.yaml").read_text())
    assert run(project, name="again.yaml", flag="--overwrite") == 0
    assert_identical(trained(project), expected)


SHOUTING = (
    CONFIG.replace("AdamAccumulated", "ADAM")
    .replace("sparse_categorical_crossentropy", "Sparse_Categorical_Crossentropy")
    .replace("learning_rate", "Learning_Rate")
    .replace("fit:", "Fit:")
)
QUOTED = CONFIG.replace("1e-3", "'1e-3'").replace(": 8", ': "8"').replace("false", '"False"')


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("run.yaml", CONFIG.replace("\n", "\r\n").encode("utf-8-sig")),
        ("run.YML", SHOUTING.encode("utf-16")),
        ("run.yaml", QUOTED.replace("32", "032").encode("utf-16-le")),
        ("run.json", json.dumps(YAML(typ="safe").load(CONFIG)).encode("utf-8-sig")),
        ("run.toml", TOML.encode()),
    ],
    ids=["bom-crlf", "utf16-case", "quoted", "json", "toml"],
)
@pytest.mark.once
def test_other_spellings_read_as_the_clean_file(project, name, content):
    (project / name).write_bytes(content)
    assert run(project, name=name) == 0
    assert_equals_the_large_batch(project)


@pytest.mark.once
def test_schedules_class_weights_a_split_and_a_json_model(project):
    (project / "model.json").write_text(classifier().to_json())
    np.savez(project / "digits.npz", X=X, y=Y)
    schedule = "{class_name: cosinedecay, config: {initial_learning_rate: 1e-1, decay_steps: '6'}}"
    settings = [
        "compile.optimizer=sgd",
        f"compile.optimizer.config={{learning_rate: {schedule}, momentum: 0}}",
        "compile.metrics=[Accuracy, {class_name: SparseTopKCategoricalAccuracy, config: {k: 2}}]",
        "fit.validation_split=0.2",
        "fit.class_weight={0: 3, 1: 1, 2: 1}",
    ]
    assert run(project, *settings) == 0
    sgd = keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.1, 6))
    assert_equals_the_large_batch(project, sgd, 87, class_weight={0: 3, 1: 1, 2: 1})
    assert "val_sparse_top_k" in (project / "out/history.csv").read_text()
    assert run(project, "model=model.json", command="check") == 0


def make_arrays(batch_size):
    return X, Y


def make_tf_dataset(batch_size):
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices((X, Y)).batch(batch_size)


def make_py_datasets(batch_size):
    class Rows(keras.utils.PyDataset):
        def __len__(self):
            return -(-len(X) // batch_size)

        def __getitem__(self, index):
            rows = slice(index * batch_size, (index + 1) * batch_size)
            return X[rows], Y[rows]

    return Rows(), Rows()


@pytest.mark.parametrize(
    "function",
    spread(
        ["make_arrays", "make_tf_dataset", "make_py_datasets"],
        tensorflow=["make_tf_dataset"],
        jax=["make_py_datasets"],
    ),
)
def test_functions_give_the_model_and_the_data(project, function):
    assert run(project, f"data=test_config:{function}", "model=helpers.projects:classifier") == 0
    assert_equals_the_large_batch(project)


@pytest.mark.once
def test_a_schedule_for_k(project, capsys):
    scheduler = "{class_name: AccumulationScheduler, config: {schedule: {0: 1, 1: 4}}}"
    assert run(project, f"fit.callbacks=[{scheduler}]") == 0
    assert "4 to 14 updates. In all: 2 epochs, 18 updates" in capsys.readouterr().out
    assert keras.saving.load_model(project / "out/model.keras").optimizer.iterations.numpy() == 18


@pytest.mark.once
def test_the_dtype_policy_reaches_a_saved_model(project):
    assert run(project, "dtype_policy=Mixed_Float16") == 0
    model = keras.saving.load_model(project / "out/model.keras")
    assert model.layers[0].compute_dtype == "float16"
    assert isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer)
    assert fo.unwrap(model.optimizer).iterations.numpy() == 8


@pytest.mark.filterwarnings("default::fused_optimizers.OpenWindowWarning")
@pytest.mark.once
def test_without_a_buffer_windows_carry_over_and_it_says_so(project, capsys):
    settings = ["compile.optimizer=sgd", "compile.optimizer.config={momentum: 0.9, buffer: false}"]
    np.savez(project / "digits.npz", x=X[:48], y=Y[:48])
    assert run(project, *settings) == 0
    assert "carries over" in capsys.readouterr().out
    large, twice = classifier(), np.tile(np.arange(48), 2)
    start = large.get_weights()
    large.compile(keras.optimizers.SGD(momentum=0.9), "sparse_categorical_crossentropy")
    assert_same_training(trained(project), fit(large, X[twice], Y[twice], 32, 1), start)


@pytest.mark.once
def test_check_verifies_the_model_and_writes_nothing(tmp_path, capsys):
    write_project(tmp_path, keras.layers.BatchNormalization(name="norm"))
    assert run(tmp_path, command="check") == 0
    printed = capsys.readouterr().out
    assert all(part in printed for part in ("effective batch 32", "Not exact", "norm"))
    assert not (tmp_path / "out").exists()


OPTIMIZER = "compile.optimizer.config"


@pytest.mark.parametrize(
    ("setting", "parts"),
    [
        ("fit.epoch=3", ["fit.epoch: unknown key", "'epochs'"]),
        ("fit.epochs=many", ["fit.epochs", "integer", "'many'"]),
        ("fit.epochs=true", ["fit.epochs", "number"]),
        ("fit.batch_size=0", ["fit.batch_size", "found 0"]),
        ("fit=3", ["fit: should be a section"]),
        ("fit.effective_batch_size=30", ["fit.effective_batch_size", "24 and 32"]),
        ("fit.effective_batch_size=null", ["fit.effective_batch_size: give this key"]),
        ("fit.callbacks=[EarlyStoping]", ["fit.callbacks.0", "'EarlyStopping'"]),
        ("fit.steps_per_epoch=3", ["fit.steps_per_epoch"]),
        ("backend=jaxx", ["backend", "nearest valid name is 'jax'"]),
        ("dtype_policy=float16", ["dtype_policy", "saved as float32"]),
        ("model=strat.keras", ["model: there is no file", "'start.keras'"]),
        ("model=helpers.projects:clasifier", ["model", "'classifier'"]),
        ("data=no_such_module:f", ["data: cannot import"]),
        ("data=helpers.projects:write_project", ["data", "failed"]),
        ("compile.loss=sparse_categorical_entropy", ["'sparse_categorical_crossentropy'"]),
        ("compile.loss=categorical_crossentropy", ["first batch does not go through"]),
        ("compile.loss={class_name: Huber, confg: {}}", ["compile.loss.confg", "'config'"]),
        ("compile.metrics=[acuracy]", ["compile.metrics.0", "'accuracy'"]),
        ("compile.metrics={a: [accuracy], b: [mae]}", ["compile: the metrics do not fit"]),
        ("compile.optimizer=adm", ["compile.optimizer", "'Adam'"]),
        (f"{OPTIMIZER}.learning_rat=1", [f"{OPTIMIZER}.learning_rat", "'learning_rate'"]),
        (f"{OPTIMIZER}.learning_rate=fast", [f"{OPTIMIZER}.learning_rate", "'fast'"]),
        (f"{OPTIMIZER}.amsgrad=maybe", [f"{OPTIMIZER}.amsgrad", "true or false"]),
        (f"{OPTIMIZER}.beta_1=true", [f"{OPTIMIZER}.beta_1: should be a number"]),
        (f"{OPTIMIZER}.beta_1=1.5", [OPTIMIZER, "beta_1=1.5"]),
        (f"{OPTIMIZER}.accumulation_steps=2", ["accumulation_steps: 2 conflicts", "needs 4"]),
        ("fit.epochs", ["KEY=VALUE"]),
        ("output_dir=run.yaml", ["output_dir", "not a folder"]),
    ],
)
@pytest.mark.once
def test_a_bad_value_is_named(project, capsys, setting, parts):
    assert_refused(project, capsys, run(project, setting), *parts)


def alias_bomb():
    lines = ["a0: &a0 [x, x, x, x, x, x, x, x, x]"]
    return "\n".join(lines + [f"a{i}: &a{i} [{f'*a{i - 1}, ' * 9}]" for i in range(1, 12)])


@pytest.mark.parametrize(
    ("name", "content", "part"),
    [
        ("run.yaml", CONFIG + "data: other.npz\n", "data: duplicate key on line 10"),
        ("run.yaml", CONFIG + "DATA: other.npz\n", "data: duplicate key"),
        ("run.json", '{"seed": 1, "seed": 2}', "seed: duplicate key"),
        ("run.toml", TOML + "epochs = 3\n", "duplicate key"),
        ("run.yaml", CONFIG.replace("output_dir: out", ""), "output_dir: this key is required"),
        ("run.yaml", "a: {<<: {b: 1}, c: 1, c: 2}", "c: duplicate key"),
        ("run.yaml", "", "must hold the keys"),
        ("run.yaml", "a: [", "not valid YAML"),
        ("run.yaml", "a: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("run.yaml", alias_bomb(), "limit of 10000 values"),
        ("run.yaml", "a: &a [*a]", "limit of 20 levels"),
        ("run.yaml", "a: " + "[" * 50_000, "limit of 20 levels"),
        ("run.json", "[" * 50_000, "limit of 20 levels"),
        ("run.toml", "a." * 50_000 + "a = 1", "limit of 20 levels"),
        ("run.yaml", "#" * 200_000, "limit of 128 KiB"),
        ("run.ini", CONFIG, "must end in"),
    ],
    ids=lambda value: value[:20],
)
@pytest.mark.once
def test_a_bad_file_is_refused(tmp_path, capsys, name, content, part):
    (tmp_path / name).write_text(content)
    assert_refused(tmp_path, capsys, run(tmp_path, name=name), part, name=name)


@pytest.mark.parametrize(
    ("arrays", "part"),
    [
        ({"x": X}, "no array 'y'"),
        ({"x": X, "y": Y[:100]}, "'x' has 109 rows, 'y' has 100 rows"),
        ({"x": X, "y": Y, "x_val": X}, "no array 'y_val'"),
        ({"x": X, "y": Y, "sample_weights": Y}, "nearest valid name is 'sample_weight'"),
        ({"x": X, "y": Y.astype(object)}, "allow_pickle=False"),
    ],
)
@pytest.mark.once
def test_bad_arrays_are_refused(project, capsys, arrays, part):
    np.savez(project / "digits.npz", **arrays)
    assert_refused(project, capsys, run(project), "data: ", part)


@pytest.mark.once
def test_safe_mode_stays_on(tmp_path, capsys):
    write_project(tmp_path, keras.layers.Lambda(lambda x: x, output_shape=(8,)))
    assert_refused(tmp_path, capsys, run(tmp_path), "model: cannot load", "ambda")


@pytest.mark.once
def test_an_existing_run_is_kept_and_changed_settings_are_named(project, capsys):
    run(project, "fit.epochs=1")
    files = {path: path.read_bytes() for path in (project / "out").iterdir()}
    assert run(project) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert run(project, "seed=5", f"{OPTIMIZER}.learning_rate=0.5", flag="--resume") == 2
    message = capsys.readouterr().err
    assert "seed was 0 and is now 5" in message
    assert "learning_rate was 0.001 and is now 0.5" in message
    assert {path: path.read_bytes() for path in (project / "out").iterdir()} == files
    assert run(project, flag="--resume") == 0
    assert "fit.epochs was 1 and is now 2" in capsys.readouterr().out
    assert_equals_the_large_batch(project)
    np.savez(project / "digits.npz", x=X[::-1], y=Y[::-1])
    assert run(project, flag="--resume") == 2
    assert "data was" in capsys.readouterr().err


@pytest.mark.once
def test_callbacks_resume_with_their_state(tmp_path):
    project = write_project(tmp_path, keras.layers.Dropout(0.3))
    plateau = "{class_name: ReduceLROnPlateau, config: {patience: 2, min_delta: 9, factor: 0.5}}"
    stopping = "{patience: 4, min_delta: 9, restore_best_weights: true}"
    stop = f"{{class_name: EarlyStopping, config: {stopping}}}"
    settings = ["fit.shuffle=true", f"fit.callbacks=[{plateau}, {stop}]"]
    run(project, *settings, "fit.epochs=9", "output_dir=whole")
    for epochs in (2, 9, 9):
        assert run(project, *settings, f"fit.epochs={epochs}", flag="--resume") == 0
    assert_identical(trained(project), trained(project, "whole"))
    history = (project / "out/history.csv").read_text()
    assert history == (project / "whole/history.csv").read_text()
    assert history.count("\n") == 6


@pytest.mark.once
def test_the_optimizer_block_alone_goes_through_keras():
    block = "{class_name: AdamAccumulated, config: {accumulation_steps: 4, learning_rate: 1.0e-3}}"
    optimizer = keras.optimizers.get(YAML(typ="safe").load(block))
    assert (type(optimizer), optimizer.accumulation_steps) == (fo.AdamAccumulated, 4)


@pytest.mark.once
def test_plan():
    plan = fo.plan(batch_size=4, effective_batch_size=32, rows=109, epochs=3, replicas=2)
    assert vars(plan) == {
        "accumulation_steps": 4,
        "micro_batches_per_epoch": 14,
        "updates_per_epoch": 4,
        "total_updates": 12,
    }
    with pytest.raises(ValueError, match="nearest are 8 and 16"):
        fo.plan(batch_size=8, effective_batch_size=4)
    with pytest.raises(ValueError, match="rows=0"):
        fo.plan(batch_size=8, effective_batch_size=8, rows=0)


@pytest.mark.once
@pytest.mark.parametrize(
    ("text", "meaning"),
    [
        ("[1e-3, .5e3, 010, 1_000]", [0.001, 500.0, 10, 1000]),
        ("[yes, No, OFF, true, ~]", [True, False, False, True, None]),
        ("['no', !!str no, y, '5']", ["no", "no", "y", "5"]),
        ("[0x10, 0o7, 1:30, 2024-01-31, .inf]", ["0x10", "0o7", "1:30", "2024-01-31", ".inf"]),
        ("[&n head, {*n: 1}]", ["head", {"head": 1}]),
        ("[&a {b: 1, c: 2}, &d {<<: *a, c: 3}, {<<: *d}]", [{"b": 1, "c": n} for n in (2, 3, 3)]),
    ],
)
def test_what_yaml_values_mean_and_that_they_are_written_back(text, meaning, tmp_path):
    (tmp_path / "in.yaml").write_text(f"a: {text}")
    assert repr(reading.read(tmp_path / "in.yaml")) == repr({"a": meaning})
    Output(tmp_path).write_config({"a": meaning})
    assert repr(reading.read(tmp_path / "config.yaml")) == repr({"a": meaning})
