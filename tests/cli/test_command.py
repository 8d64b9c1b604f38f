"""The command in a process of its own: start-up, signals, devices and installation."""

import json
import shutil
import signal
import subprocess
import sys
import time

import digits
import keras
import numpy as np
import pytest
from helpers.projects import X, Y, assert_equals_the_large_batch, run, trained, write_project
from helpers.support import BACKEND, ROOT, assert_identical, child_environment, python

COMMAND = ["-m", "fused_optimizers"]


@pytest.mark.once
def test_help_the_schema_and_errors_of_shape_load_no_framework(tmp_path):
    for name in ("keras", "tensorflow", "jax", "torch"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('a framework was imported')")
    (tmp_path / "run.yaml").write_text("modle: a.keras")
    assert "train" in python(*COMMAND, "--help", cwd=tmp_path).stdout
    schema = json.loads(python(*COMMAND, "schema", cwd=tmp_path).stdout)
    assert schema["required"] == ["model", "data", "compile", "fit", "output_dir"]
    result = python(*COMMAND, "train", "run.yaml", cwd=tmp_path, check=False)
    assert (result.returncode, result.stderr) == (
        2,
        "error: run.yaml: modle: unknown key. The nearest valid name is 'model'.\n",
    )


@pytest.mark.slow
@pytest.mark.once
def test_a_run_that_is_killed_ends_as_an_unbroken_one(tmp_path, capsys):
    write_project(tmp_path, keras.layers.Dropout(0.3))
    settings = ["fit.shuffle=true", "fit.epochs=16", "compile.optimizer.config.use_ema=true"]
    settings.append("fit.checkpoint_every=3")
    train = [*COMMAND, "train", "run.yaml", *(f"--set={setting}" for setting in settings)]
    history = tmp_path / "out/history.csv"
    signals = [signal.SIGKILL, signal.SIGTERM]
    for round_number, number in enumerate(signals, 1):
        command = [sys.executable, *train, "--resume"]
        with subprocess.Popen(command, cwd=tmp_path, env=child_environment()) as process:
            deadline = time.monotonic() + 240
            while not history.exists() or history.read_text().count("\n") <= 2 * round_number:
                assert process.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.002)
            process.send_signal(signal.SIGSTOP)
            try:
                second = run(tmp_path, *settings, flag="--overwrite")
            finally:
                process.send_signal(number)
                process.send_signal(signal.SIGCONT)
        assert second == 2
        assert "another run is writing to" in capsys.readouterr().err
        assert process.returncode == (-number if number == signal.SIGKILL else 128 + number)
        assert not (tmp_path / "out/model.keras").exists()
    assert run(tmp_path, *settings, flag="--resume") == 0
    assert run(tmp_path, *settings, "output_dir=whole") == 0
    assert_identical(trained(tmp_path), trained(tmp_path, "whole"))
    assert history.read_text() == (tmp_path / "whole/history.csv").read_text()
    assert not list((tmp_path / "out").glob(".*"))


@pytest.mark.backends("tensorflow", "jax")
def test_replicas_count_towards_the_effective_batch(tmp_path):
    write_project(tmp_path)
    rows = 109 if BACKEND == "tensorflow" else 108
    np.savez(tmp_path / "digits.npz", x=X[:rows], y=Y[:rows], x_val=X[:20], y_val=Y[:20])
    strategy = "mirrored" if BACKEND == "tensorflow" else "data_parallel"
    settings = [f"backend={BACKEND}", f"distribute={{strategy: {strategy}, devices: 2}}"]
    train = [*COMMAND, "train", "run.yaml", *(f"--set={setting}" for setting in settings)]
    printed = python(*train, cwd=tmp_path, backend="numpy", CUDA_VISIBLE_DEVICES="").stdout
    assert "batch 8 x 2 replicas x 2 accumulation" in printed
    assert_equals_the_large_batch(tmp_path, rows=rows)


@pytest.mark.backends("tensorflow")
def test_the_wheel_runs_the_main_job_outside_the_checkout(tmp_path):
    source, site, job = (tmp_path / name for name in ("source", "site", "job"))
    shutil.copytree(ROOT / "fused_optimizers", source / "fused_optimizers")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    python("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", site, source)
    assert (site / "fused_optimizers/py.typed").exists()
    job.mkdir()
    for name in ("digits.yaml", "digits.py"):
        shutil.copy(ROOT / "examples" / name, job)
    python(
        site / "bin/fused-optimizers", "train", job / "digits.yaml", cwd=job, PYTHONPATH=str(site)
    )
    difference, moved = digits.compare(job / "out")
    assert difference < 1e-4 * moved
    assert digits.accuracy(keras.saving.load_model(job / "out/model.keras")) > 0.95


@pytest.mark.once
def test_the_config_is_written_as_utf_8_in_any_locale(tmp_path):
    script = (
        "import pathlib, sys; sys.argv[0] = 'fused-optimizers'\n"  # which loads no Keras
        "from fused_optimizers.cli.output import Output\n"
        "Output(pathlib.Path()).write_config({'name': 'b\\xe9b\\u4e2d'})"
    )
    python("-c", script, cwd=tmp_path, LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    assert "béb中" in (tmp_path / "config.yaml").read_text("utf-8")
