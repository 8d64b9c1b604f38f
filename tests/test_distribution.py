"""Several devices and real worker processes, against the large batch on one device."""

import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

import digits
import keras
import numpy as np
import pytest
from support import (
    KERAS,
    ROOT,
    assert_identical,
    assert_same_training,
    child_environment,
    fit,
)

SCRIPTS = ROOT / "tests" / "scripts"
WEIGHTS = 64 * 64 + 64 + 64 * 10 + 10
TIME_LIMIT = 240


@contextmanager
def two_workers(script, folder, *arguments):
    environment = child_environment(GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    command = [sys.executable, SCRIPTS / script, folder]
    workers = [subprocess.Popen([*command, str(i), *arguments], env=environment) for i in (0, 1)]
    try:
        yield workers
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()


def free_addresses():
    with ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2)]
        return [f"127.0.0.1:{server.getsockname()[1]}" for server in servers]


def assert_both_equal_the_large_batch(folder, name="result"):
    results = [list(np.load(folder / f"{name}-{i}.npz").values()) for i in (0, 1)]
    rows, large = digits.data(), digits.model()
    start = large.get_weights()
    large.compile(keras.optimizers.SGD(0.2, 0.9, clipvalue=0.05), "sparse_categorical_crossentropy")
    assert_same_training(
        results[0][:4], fit(large, rows["x"][:1280], rows["y"][:1280], 64, 1), start
    )
    assert_identical(results[0][:4], results[1][:4])
    return results[0][-1]


@pytest.mark.backends("tensorflow")
def test_two_workers_resume_inside_a_window_after_one_is_killed(tmp_path):
    with two_workers("tensorflow_worker.py", tmp_path, "33", *free_addresses()) as workers:
        deadline = time.monotonic() + TIME_LIMIT
        while len(list(tmp_path.glob("paused-*"))) < 2:
            assert time.monotonic() < deadline
            assert [worker.poll() for worker in workers] == [None, None]
            time.sleep(0.1)
        workers[1].kill()
    with two_workers("tensorflow_worker.py", tmp_path, "0", *free_addresses()) as workers:
        assert [worker.wait(TIME_LIMIT) for worker in workers] == [0, 0]
    by_step = assert_both_equal_the_large_batch(tmp_path)
    assert by_step[0][0] == 31  # the checkpoint was two micro-batches into a window
    for step, elements in by_step[1:]:
        if step % 10:  # loading and saving sum the buffers too
            assert elements == (WEIGHTS + 1 if step % 4 == 0 else 0)  # and the window's weight


@pytest.mark.backends("torch")
def test_distributed_data_parallel(tmp_path):
    with two_workers("torch_rank.py", tmp_path) as workers:
        assert [worker.wait(TIME_LIMIT) for worker in workers] == [0, 0]
    assert list(assert_both_equal_the_large_batch(tmp_path)) == [WEIGHTS] * 20
    if KERAS >= (3, 16):  # before, `fit` knows nothing of ranks
        assert_both_equal_the_large_batch(tmp_path, "fit")
