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
from helpers import ranks
from helpers.noise import estimates, linear_windows
from helpers.support import (
    ROOT,
    Loop,
    arrays,
    assert_identical,
    assert_same_training,
    child_environment,
    fit,
    mean_of,
    mlp,
    regression,
    stock,
)

pytestmark = pytest.mark.slow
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
    assert_ranks_equal(tmp_path, "8-bits", [np.full((64, 64), 1 - 2.0**-8)], [np.ones((64, 64))])
    assert by_step[0][0] == 31  # the checkpoint was two micro-batches into a window
    for step, elements in by_step[1:]:
        if step % 10:  # loading and saving sum the buffers too
            assert elements == (WEIGHTS + 1 if step % 4 == 0 else 0)  # and the window's weight


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with two_workers("torch_rank.py", folder) as workers:
        assert [worker.wait(TIME_LIMIT) for worker in workers] == [0, 0]
    return folder


def assert_ranks_equal(folder, name, expected, start):
    first, second = (list(np.load(folder / f"{name}-{i}.npz").values()) for i in (0, 1))
    assert_identical(first, second)
    assert_same_training(first, expected, start)


@pytest.mark.backends("torch")
def test_the_recipe_for_torch_communicates_once_per_update(results):
    # Beside the gradients: which of the four variables have one, and the weight.
    assert list(assert_both_equal_the_large_batch(results)) == [WEIGHTS + 4 + 1] * 20


@pytest.mark.backends("torch")
def test_the_recipe_with_missing_gradients_and_empty_windows(results):
    large = Loop(keras.optimizers.SGD(**ranks.SETTINGS))
    for first, second in (ranks.UNEVEN[:2], ranks.UNEVEN[2:4]):
        shares = [share for share in (*first, *second) if share[1]]
        scale = len(shares) / sum(weight for _, weight in shares)
        large.apply(mean_of([g if g is None else g * w * scale for g in gs] for gs, w in shares))
    assert_ranks_equal(results, "uneven", large.weights, large.start)


@pytest.mark.backends("torch")
@pytest.mark.keras_since(3, 16)
def test_fit_on_ranks(results):
    assert_both_equal_the_large_batch(results, "fit")
    for reduction in ranks.REDUCTIONS:
        large = ranks.tagger(keras.optimizers.SGD(0.05), reduction)
        start = large.get_weights()
        assert_ranks_equal(results, reduction, fit(large, ranks.TOKENS, ranks.TAGS, 12), start)


@pytest.mark.backends("torch")
@pytest.mark.keras_since(3, 16)
def test_small_steps_add_up_in_a_sharded_bfloat16_weight(results):
    assert_ranks_equal(results, "bfloat16", [np.full((5, 2), 1 - 2.0**-7)], [np.ones((5, 2))])


@pytest.mark.backends("torch")
@pytest.mark.keras_since(3, 16)
def test_sharded_weights_with_nan_in_one_shard(results):
    for rule, options in ranks.SHARDED:
        large = ranks.dense(stock(rule, **options))
        start = large.get_weights()
        assert_ranks_equal(results, rule, fit(large, *arrays(0, [(8, 5), (8, 2)]), 8), start)


@pytest.mark.backends("torch")
@pytest.mark.keras_since(3, 16)
@pytest.mark.parametrize("reduction", ranks.REDUCTIONS)
def test_split_batches_on_ranks(results, reduction):
    for name, (first, second) in ranks.SHARES.items():
        large = ranks.tagger(keras.optimizers.SGD(0.05), reduction)
        start, rows = large.get_weights(), first + second
        logs = ranks.train_and_test(large, (ranks.TOKENS[rows], ranks.TAGS[rows]))
        assert_ranks_equal(results, f"{reduction}-{name}", large.get_weights(), start)
        for rank in (0, 1):  # each tracker multiplies and divides by its own rows, which rounds
            found = np.load(results / f"{reduction}-{name}-logs-{rank}.npz")["arr_0"]
            np.testing.assert_allclose(found, logs, rtol=1e-5)
    sizes = np.load(results / f"{reduction}-sizes-0.npz")["arr_0"]
    assert list(sizes[sizes > 10]) == [large.count_params() + len(start)] * 2
    large.set_weights(start)
    expected = fit(large, ranks.TOKENS, ranks.TAGS, 12)
    assert_ranks_equal(results, f"{reduction}-window", expected, start)
    assert_ranks_equal(results, f"{reduction}-whole", expected, start)


@pytest.mark.backends("torch")
@pytest.mark.keras_since(3, 16)
@pytest.mark.parametrize(("case", "size"), [("contrastive", 3), ("cramped", "auto")])
def test_a_whole_batch_loss_and_a_size_that_one_rank_halves(results, case, size):
    unsplit = list(np.load(results / f"{case}-None-0.npz").values())
    start = [*mlp().get_weights(), *unsplit[4:]]
    assert_ranks_equal(results, f"{case}-{size}", unsplit, start)


@pytest.mark.backends("torch")
@pytest.mark.keras_since(3, 16)
@pytest.mark.parametrize("rank", [0, 1])
def test_batch_norm_passes_cover_the_rows_of_one_rank(results, rank):
    unsplit, split = (
        list(np.load(results / f"normalised-{size}-{rank}.npz").values()) for size in (None, 3)
    )
    start = mlp(middle=[keras.layers.BatchNormalization()]).get_weights()
    assert_same_training(split, unsplit, start)


@pytest.mark.backends("torch")
@pytest.mark.keras_since(3, 16)
@pytest.mark.parametrize("k", [1, 2])
@pytest.mark.parametrize("reduction", ranks.REDUCTIONS)
def test_the_noise_scale_of_split_batches_on_ranks(results, reduction, k):
    _, expected = estimates(linear_windows(*regression(40), [3, 2, 3, 2] * k))
    for rank in (0, 1):
        actual = np.load(results / f"noise-{reduction}-{k}-{rank}.npz")["arr_0"]
        assert actual == pytest.approx(expected, rel=1e-4)


@pytest.mark.backends("jax")
def test_two_jax_processes_make_the_same_plan_and_train_the_large_batch(tmp_path):
    with two_workers("jax_process.py", tmp_path, free_addresses()[0]) as workers:
        assert [worker.wait(TIME_LIMIT) for worker in workers] == [0, 0]
    for name in ranks.MIDDLES:
        large = ranks.mlp_with(name)
        start = large.get_weights()
        for _ in range(2):
            large.train_on_batch(*ranks.regression_rows())
        first, second = (dict(np.load(tmp_path / f"{name}-{index}.npz")) for index in (0, 1))
        assert (plan := str(first.pop("plan"))) == second.pop("plan")
        assert ("one pass" in plan) == (name == "clean") and "3 x 2 rows" in plan
        assert_identical(list(first.values()), list(second.values()))
        assert_same_training(list(first.values()), large.get_weights(), start)
