"""What the command takes: functions with arguments, mapped arrays, text, and split batches."""

import os
import pickle
import shutil
import sys
import tracemalloc

import keras
import numpy as np
import psutil
import pytest
from helpers.projects import (
    CONFIG,
    X,
    Y,
    assert_equals_the_large_batch,
    assert_refused,
    classifier,
    run,
    write_project,
)
from helpers.support import BACKEND, assert_same_training, fit, spread

from fused_optimizers.backends import devices as of_the_backend
from fused_optimizers.cli import data, devices, reading, schema
from fused_optimizers.cli.data import Loaded
from fused_optimizers.cli.errors import ConfigError

pytestmark = pytest.mark.usefixtures("no_plot")
SGD = "compile.optimizer={class_name: sgd, config: {learning_rate: 0.5}}"
LOSS = "sparse_categorical_crossentropy"


@pytest.fixture
def project(tmp_path):
    return write_project(tmp_path)


def assert_as_stock(project, model, x, y, loss=LOSS, batch_size=32):
    start = model.get_weights()
    model.compile(keras.optimizers.SGD(0.5), loss)
    expected = fit(model, x, y, batch_size)
    with np.load(project / "out/checkpoint.npz") as saved:
        actual = [saved[f"model/{i}"] for i in range(len(expected))]
    assert_same_training(actual, expected, start)


def save_arrays(folder, **named):
    for name, array in named.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(folder / name, array)


# Functions with arguments


class Zoo:
    @staticmethod
    def get(path, frozen=False):
        model = keras.saving.load_model(path)
        model.trainable = not frozen
        return model


def first_rows(path, rows=0, *, batch_size):
    assert batch_size == 8
    with np.load(path) as file:
        return file["x"][:rows], file["y"][:rows]


def scaled(y_true, y_pred, by):
    return by * keras.losses.sparse_categorical_crossentropy(y_true, y_pred)


def constant(epoch, rate, value):
    return value


def call(function, **arguments):
    listed = ", ".join(f"{name}: {value}" for name, value in arguments.items())
    return f"{{function: '{function}', arguments: {{{listed}}}}}"


@pytest.mark.once
def test_a_function_with_arguments_stands_wherever_a_function_does(project):
    schedule = call("test_inputs:constant", value=0.25)
    scheduler = f"{{class_name: LearningRateScheduler, config: {{schedule: {schedule}}}}}"
    logger = call("keras:callbacks.CSVLogger", filename="log.csv")
    settings = [
        "model=" + call("test_inputs:Zoo.get", path="start.keras", frozen="'false'"),
        "data=" + call("test_inputs:first_rows", path="digits.npz", Rows="'87.0'"),
        "compile.optimizer=" + call("keras.optimizers:SGD", momentum=0.9),
        "compile.loss=" + call("test_inputs:scaled", by=2),
        f"compile.metrics=[{call('keras.metrics:SparseTopKCategoricalAccuracy', k=2)}]",
        f"fit.callbacks=[{scheduler}, {logger}]",
    ]
    here = os.getcwd()
    assert run(project, *settings, "fit.epochs=1") == 0
    assert run(project, *settings, flag="--resume") == 0
    assert os.getcwd() == here
    assert_equals_the_large_batch(project, keras.optimizers.SGD(0.5, 0.9), 87)
    assert "sparse_top_k" in (project / "log.csv").read_text()


@pytest.mark.once
def test_a_quoted_number_for_a_parameter_of_no_known_type_is_named(project, capsys):
    assert run(project, "compile.loss=" + call("test_inputs:scaled", by="'2'")) == 2
    assert "compile.loss.arguments.by: '2' is passed as text" in capsys.readouterr().err


def image_model():
    keras.utils.set_random_seed(2)
    layers = [keras.layers.Rescaling(1 / 255), keras.layers.Flatten(), keras.layers.Dense(3)]
    return keras.Sequential([keras.Input((4, 4, 3)), *layers, keras.layers.Softmax()])


def write_images(project):
    images, labels = np.random.default_rng(0).integers(0, 256, (45, 4, 4, 3)), np.sort(Y[:45])
    for i, (image, label) in enumerate(zip(images, labels, strict=True)):
        (folder := project / f"images/{label}").mkdir(parents=True, exist_ok=True)
        keras.utils.save_img(folder / f"{i:02}.png", image, scale=False)
    image_model().save(project / "start.keras")
    loader = "keras.utils:image_dataset_from_directory"
    source = call(loader, directory="images", image_size=[4, 4], shuffle="no")
    return images, labels, f"data={source}"


@pytest.mark.once
def test_a_folder_of_images_needs_no_python(project):
    images, labels, source = write_images(project)
    assert run(project, SGD, source) == 0
    assert_as_stock(project, image_model(), images, labels)


@pytest.mark.parametrize("name", spread(["0/._0.jpg", "2/empty.jpg", "2/short.png"], "0/._0.jpg"))
def test_an_image_that_cannot_be_decoded_is_named(project, capsys, name):
    source = write_images(project)[2]
    assert run(project, SGD, source, "fit.epochs=1") == 0
    before, whole = (
        (project / path).read_bytes() for path in ("out/checkpoint.npz", "images/0/00.png")
    )
    content = {"0/._0.jpg": b"\0\5\26\7Mac OS X", "2/empty.jpg": b"", "2/short.png": whole[:50]}
    (project / "images" / name).write_bytes(content[name])
    capsys.readouterr()
    assert run(project, SGD, source, flag="--resume") == 2
    message = capsys.readouterr().err.splitlines()[-1]
    assert f"these files cannot be decoded: images/{name}. " in message
    assert (project / "out/checkpoint.npz").read_bytes() == before


@pytest.mark.once
def test_more_class_folders_than_outputs(project, capsys):
    source = write_images(project)[2]
    shutil.copytree(project / "images/0", project / "images/stray")
    status = run(project, SGD, source)
    assert_refused(project, capsys, status, "4 class folders (0, 1, 2, stray)", "outputs for 3")


class Failing(keras.utils.PyDataset):
    num_batches = 5

    def __getitem__(self, index):
        if index == 3:
            raise OSError("rows/3.bin is gone")
        return X[:8], Y[:8]


def failing(batch_size):
    return Failing()


def failing_in_tf_data(batch_size):
    import tensorflow as tf

    rows = tf.data.Dataset.from_tensor_slices((np.where(X[9] == X, np.nan, X), Y)).batch(1)
    return rows.map(lambda x, y: (tf.debugging.check_numerics(x, "rows/3.bin is gone"), y))


@pytest.mark.parametrize("function", ["failing", "failing_in_tf_data"])
def test_an_error_of_the_loader_is_one_message(project, capsys, function):
    assert run(project, f"data=test_inputs:{function}") == 2
    message = capsys.readouterr().err.splitlines()[-1]
    assert "cannot be read: " in message and "rows/3.bin is gone" in message


@pytest.mark.once
def test_a_dataset_for_worker_processes_can_be_pickled():
    twin = pickle.loads(pickle.dumps(Loaded(Failing(), classifier())))
    np.testing.assert_array_equal(twin[0][0], X[:8])
    with pytest.raises(ConfigError) as caught:
        twin[3]
    assert "data: batch 4 cannot" in str(pickle.loads(pickle.dumps(caught.value)))


TEXTS = np.array([" ".join(["a", "bé", "c"][j] for j in Y[i : i + 1 + i % 4]) for i in range(45)])


def text_model():
    keras.utils.set_random_seed(2)
    counts = keras.layers.TextVectorization(output_mode="count", vocabulary=["a", "bé", "c"])
    layers = [counts, keras.layers.Dense(3, "softmax")]
    return keras.Sequential([keras.Input((), dtype="string"), *layers])


def texts(batch_size):
    return TEXTS.tolist(), np.sort(Y[:45])


@pytest.mark.parametrize(
    "source",
    [
        call("keras.utils:text_dataset_from_directory", directory="texts", shuffle=False),
        "test_inputs:texts",
        "bytes",
    ],
    ids=["files", "list", "bytes"],
)
@pytest.mark.backends("tensorflow")
def test_text(project, source):
    labels = np.sort(Y[:45])
    for i, (text, label) in enumerate(zip(TEXTS, labels, strict=True)):
        (folder := project / f"texts/{label}").mkdir(parents=True, exist_ok=True)
        (folder / f"{i:02}.txt").write_bytes(text.encode())
    save_arrays(project / "bytes", x=np.char.encode(TEXTS), y=labels)
    assert run(project, SGD, "model=test_inputs:text_model", f"data={source}") == 0
    assert_as_stock(project, text_model(), TEXTS.astype(object), labels)


@pytest.mark.backends("jax", "torch")
def test_text_for_a_model_that_cannot_take_it(project, capsys):
    status = run(project, "data=test_inputs:texts")
    assert_refused(project, capsys, status, f"{BACKEND} has no tensors of text")


# Arrays


class Reconstruction(keras.Model):
    """Takes two inputs, and no targets."""

    def __init__(self):
        super().__init__()
        keras.utils.set_random_seed(2)
        self.dense = keras.layers.Dense(2)
        self.dense.build((None, 4))

    def call(self, inputs):
        output = self.dense(inputs["left"])
        self.add_loss(keras.ops.mean(keras.ops.square(output - inputs["right"])))
        return output


@pytest.mark.once
def test_a_folder_of_nested_arrays_without_targets(project, capsys):
    x = {"left": X[:, :4].astype(">f8"), "right": X[:, 4:]}
    save_arrays(project / "rows/x", **x)
    (project / "rows/x/._left.npy").write_text("macOS")
    settings = [SGD, "model=test_inputs:Reconstruction", "data=rows", "compile.loss=null"]
    assert run(project, *settings, command="check") == 0
    assert "Exact" in capsys.readouterr().out
    assert run(project, *settings, "fit.validation_split=0.2") == 0
    x = {"left": X[:87, :4], "right": X[:87, 4:]}
    assert_as_stock(project, Reconstruction(), x, None, None)
    save_arrays(project / "rows/x", right=X[:, :2])
    assert run(project, *settings, "fit.validation_split=0.2", flag="--resume") == 2
    assert "data.x/right was" in capsys.readouterr().err


def forked():
    keras.utils.set_random_seed(2)
    inputs = [keras.Input((4,)), keras.Input((2,))]
    joined = keras.layers.Concatenate()(inputs)
    return keras.Model(inputs, [keras.layers.Dense(3, "softmax")(joined) for _ in range(2)])


def two_by_two(batch_size, targets=list):
    return (X[:, :4], X[:, 4:]), targets([Y, 2 - Y])


def two_tuples(batch_size):
    return two_by_two(batch_size, tuple)


@pytest.mark.once
def test_several_inputs_and_outputs(project, capsys):
    settings = [SGD, "model=test_inputs:forked", f"compile.loss=[{LOSS}, {LOSS}]"]
    assert run(project, *settings, "data=test_inputs:two_by_two") == 0
    assert not capsys.readouterr().err
    assert_as_stock(project, forked(), *two_by_two(32), [LOSS, LOSS])


def mapped(folder):
    return tuple(np.load(f"{folder}/{name}.npy", mmap_mode="r") for name in "xy")


@pytest.mark.parametrize("source", ["rows", "rows.npz", call("test_inputs:mapped", folder="rows")])
@pytest.mark.once
def test_arrays_are_neither_copied_nor_kept_in_memory(tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    x = np.arange(4000.0)[:, None] + np.zeros(1000)  # 32 MB, of a type that is cast
    save_arrays(tmp_path / "rows", x=x, y=np.arange(4000))
    np.savez("rows.npz", x=x, y=np.arange(4000))
    (tmp_path / "run.yaml").write_text(CONFIG)
    content = reading.read(tmp_path / "run.yaml")
    for setting in (f"data={source}", "fit.shuffle=true", "fit.validation_split=0.25"):
        reading.override(content, setting)
    config, seen = schema.validate(content, schema.Run), []
    tracemalloc.start()
    try:
        batches = data.load(config, tmp_path, 1).training
        for rows, numbers in map(batches.__getitem__, range(len(batches))):
            assert rows.dtype == "float32"
            assert (rows == numbers[:, None]).all()
            seen += numbers.tolist()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert sorted(seen) == list(range(3000)) != seen
    assert peak < x.nbytes / 8
    if sys.platform == "linux":
        maps = psutil.Process().memory_maps()
        resident = [part.rss for part in maps if part.path.startswith(str(tmp_path))]
        assert resident
        assert sum(resident) < x.nbytes / 8


# Split batches

SEEN_ROWS = set()


class Counting(keras.layers.Identity):
    def call(self, inputs):
        SEEN_ROWS.add(inputs.shape[0])
        Counting.rows = inputs.shape[0]
        return inputs


def counting():
    return classifier(Counting())


def contrastive(y_true, y_pred):
    """Each row is compared with every other."""
    alike = keras.ops.equal(*(keras.ops.reshape(y_true, shape) for shape in ((-1, 1), (1, -1))))
    scores = keras.ops.log_softmax(5 * keras.ops.matmul(y_pred, keras.ops.transpose(y_pred)))
    return -keras.ops.mean(scores * keras.ops.cast(alike, "float32"), 1)


@pytest.mark.parametrize(
    ("settings", "loss"),
    [
        pytest.param(["fit.micro_batch_size=5"], LOSS, id="5"),
        pytest.param(
            ["fit.micro_batch_size=5", "fit.batch_size=16", "fit.effective_batch_size=32"],
            LOSS,
            id="two batches",
            marks=pytest.mark.once,
        ),
        pytest.param(
            ["fit.micro_batch_size=5"],
            contrastive,
            id="whole",
            marks=pytest.mark.once,
        ),
    ],
)
def test_a_split_batch_equals_the_large_batch(project, capsys, settings, loss):
    large = ["fit.batch_size=32", "fit.effective_batch_size=null", "model=test_inputs:counting"]
    name = loss if loss is LOSS else "test_inputs:contrastive"
    SEEN_ROWS.clear()
    assert run(project, SGD, *large, *settings, f"compile.loss={name}") == 0
    assert max(filter(None, SEEN_ROWS)) == 5
    printed = capsys.readouterr().out
    assert "in micro-batches of 5" in printed
    assert "Not exact" not in printed
    assert_as_stock(project, classifier(), X, Y, loss)


@pytest.mark.backends("torch")
@pytest.mark.parametrize("setting", ["fit.micro_batch_size=1", "fit.batch_size=1"])
def test_where_one_row_fits_the_check_takes_no_gradient_of_more(project, setting, monkeypatch):
    import torch

    backward, rows = torch.Tensor.backward, []
    monkeypatch.setattr(
        torch.Tensor, "backward", lambda x: (rows.append(Counting.rows), backward(x))
    )
    assert run(project, setting, "model=test_inputs:counting", command="check") == 0
    assert set(rows) == {1}


@pytest.mark.once
def test_batch_norm_is_exact_by_default(tmp_path):
    project = write_project(tmp_path, keras.layers.BatchNormalization())
    settings = ["fit.batch_size=32", "fit.micro_batch_size=5"]
    assert run(project, SGD, *settings) == 0
    assert_as_stock(project, classifier(keras.layers.BatchNormalization()), X, Y)


@pytest.mark.once
def test_auto_keeps_to_the_memory_limit(project, capsys):
    settings = ["fit.batch_size=32", "fit.micro_batch_size=Auto"]
    status = run(project, *settings, "fit.memory_limit=2 MB")
    assert_refused(project, capsys, status, "fit.micro_batch_size: ")
    assert run(project, *settings, "fit.memory_limit=1TiB") == 0
    assert_equals_the_large_batch(project)


# Faults


def must_not_run(batch_size):
    raise SystemExit("the data was loaded")


TEXT_LOADER = "keras.utils:text_dataset_from_directory"
UNSEEN = "data=test_inputs:must_not_run"


@pytest.mark.parametrize(
    ("settings", "parts"),
    [
        (["data=" + call(TEXT_LOADER, directry="a")], ["data.arguments.directry", "'directory'"]),
        (["data=" + call(TEXT_LOADER)], ["data.arguments.directory", "requires this"]),
        (["data=" + call(TEXT_LOADER, directory="a", batch_size=2)], ["fit.batch_size sets"]),
        (["data=" + call(TEXT_LOADER, directory="a", shuffle="non")], ["shuffle", "true or false"]),
        (["data={function: 'a:b', argumnts: {}}"], ["data.argumnts", "'arguments'"]),
        (["data={function: keras.utils.get_file}"], ["data.function", "module:name"]),
        (["data=test_inputs:two_tuples"], ["two tuples", "x_val"]),
        (["data=."], ["holds no .npy file"]),
        ([UNSEEN, "model=" + call("test_inputs:Zoo.get", pth="a")], ["model.arguments.pth"]),
        ([UNSEEN, "model=" + call("test_inputs:Zoo.gt")], ["model.function", "'get'"]),
        ([UNSEEN, "compile.loss=" + call("test_inputs:scaled", bye=2)], ["loss.arguments.bye"]),
        (["fit.micro_batch_size=9"], ["fit.micro_batch_size: 9 is more than fit.batch_size=8"]),
        (["fit.micro_batch_size=0"], ["fit.micro_batch_size", "or auto; found 0"]),
        (["fit.whole_batch_loss=true"], ["fit.whole_batch_loss", "needs fit.micro_batch_size"]),
        (["fit.memory_limit=1GB"], ["fit.memory_limit", "needs fit.micro_batch_size: auto"]),
        (["fit.memory_limit=16"], ["fit.memory_limit", "such as 16GB"]),
        (["fit.memory_limit=1,5GB"], ["fit.memory_limit", "'1,5GB'"]),
        (["fit.checkpoint_every=0"], ["fit.checkpoint_every", "found 0"]),
        (
            ["fit.micro_batch_size=2", "fit.weigh_batches=false"],
            ["fit.weigh_batches", "fit.micro_batch_size"],
        ),
        (
            ["fit.micro_batch_size=2", "fit.whole_batch_loss=true"],
            ["fit.whole_batch_loss", "fit.effective_batch_size=32"],
        ),
    ],
    ids=lambda value: value[0][:30],
)
@pytest.mark.once
def test_a_fault_is_named(project, capsys, settings, parts):
    assert_refused(project, capsys, run(project, *settings), *parts)


# The device


@pytest.mark.parametrize(
    ("has_file", "error", "is_said"),
    [(False, "NO_DEVICE", False), (True, "NO_DEVICE", True), (False, "SYSTEM_NOT_READY", True)],
)
@pytest.mark.once
def test_the_summary_says_why_an_accelerator_is_not_used(
    project, capsys, monkeypatch, has_file, error, is_said
):
    message = f"failed call to cuInit: CUDA_ERROR_{error}"
    for name in ("CUDA_VISIBLE_DEVICES", "JAX_PLATFORMS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(devices, "_ACCELERATORS", [str(project / "*.yaml")] * has_file)
    monkeypatch.setattr(of_the_backend, "find", lambda: os.write(2, message.encode()))
    with keras.device("cpu:0"):
        assert run(project, command="check") == 0
    printed = capsys.readouterr().out
    assert "Device: the CPU." in printed
    assert ("did not start it" in printed, message in printed) == (is_said, is_said)
