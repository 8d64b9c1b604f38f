import functools
import gc
import os
from collections import Counter
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from unittest import mock

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# The models are tiny, so the time goes into compiling. These flags leave the HLO as it is.
# scripts/suite runs the tests that are marked `default_flags` without them too.
os.environ.setdefault(
    "XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
)
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
# Several processes share a GPU.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# With TF32, a GPU rounds products to 1e-3, which would hide faults that the tolerances can find.
os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")
os.environ.setdefault("JAX_DEFAULT_MATMUL_PRECISION", "highest")
# jaxlib 0.5 corrupts its heap when it runs some of the programs that it has loaded from that cache.
if find_spec("jaxlib") and version("jaxlib").startswith("0.5."):
    os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@functools.cache
def backend():
    """Keras takes seconds to import, which the process that only starts the workers is spared."""
    return import_module("keras").backend.backend()


collect_ignore = (
    [] if find_spec("keras_hub") else ["model/test_keras_hub.py", "model/test_families.py"]
)


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run the slow tests too")
    parser.addoption("--devices", action="store_true", help="run tests/devices on 4 CPU devices")


def pytest_collection(session):
    """Set the framework up before it starts. Only the processes that run tests get here."""
    if backend() == "jax":
        _start_jax(session.config.getoption("devices"))
    elif session.config.getoption("devices"):
        import tensorflow as tf

        [cpu] = tf.config.list_physical_devices("CPU")
        parts = [tf.config.LogicalDeviceConfiguration()] * 4
        tf.config.set_logical_device_configuration(cpu, parts)


def _start_jax(on_four_devices):
    import jax

    if on_four_devices:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", 4)
    if version("jaxlib").startswith("0.10.") and os.environ["XLA_FLAGS"]:
        # The older code generator compiles in two thirds of the time. XLA reads its flags once,
        # and a child process must not inherit this one, with which TensorFlow crashes.
        flags = f"{os.environ['XLA_FLAGS']} --xla_cpu_use_fusion_emitters=false"
        with mock.patch.dict(os.environ, XLA_FLAGS=flags):
            jax.numpy.zeros(1).block_until_ready()


@pytest.fixture(autouse=True, scope="session")
def _faster_tensorflow():
    """Spare two costs that no test looks at."""
    if backend() != "tensorflow":
        yield
        return
    import tensorflow as tf
    from tensorflow.python.util import tf_stack

    # After a long first step, tf.data waits for seconds until its tuning thread wakes up.
    options, prefetch = tf.data.Options(), tf.data.Dataset.prefetch
    options.autotune.enabled = False

    def untuned(*arguments, **keywords):
        return prefetch(*arguments, **keywords).with_options(options)

    # A trace records Python's stack for each operation, to show it in an error.
    stack = tf_stack.extract_stack()
    with (
        mock.patch.object(tf.data.Dataset, "prefetch", untuned),
        mock.patch.object(tf_stack, "extract_stack", lambda *_, **__: stack),
    ):
        yield


@functools.cache
def device():
    placed = import_module("keras").ops.zeros(1).device
    return str(getattr(placed, "device_kind", placed)).split("/device:")[-1]


def _setting():
    return f"Keras {version('keras')}, on the device {device()}"


def pytest_sessionfinish(session):
    if hasattr(session.config, "workeroutput"):
        session.config.workeroutput["setting"] = _setting()


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    node.config.setting = getattr(node, "workeroutput", {}).get("setting", "A worker has crashed.")


def pytest_terminal_summary(terminalreporter, config):
    if not hasattr(config, "workeroutput"):
        terminalreporter.write_line(getattr(config, "setting", None) or _setting())


def pytest_ignore_collect(collection_path, config):
    if collection_path.name.startswith("test_"):
        on_devices = collection_path.parent.name == "devices"
        if on_devices != config.getoption("devices"):
            return True
        if on_devices and collection_path.stem != f"test_{backend()}":
            return True
    return None


def pytest_collection_finish():
    gc.freeze()  # the frameworks' millions of objects would be walked again and again
    gc.set_threshold(50_000)


def is_slow(item, backend):
    """Where each test has to be traced and compiled, only chosen ones count as quick."""
    is_quick = backend == "torch" or item.get_closest_marker("quick")
    return item.get_closest_marker("slow") or not is_quick


def pytest_collection_modifyitems(config, items):
    """Leave out the tests of other back ends, of what this Keras does not have, and slow ones.

    Without --all or -k, a test runs with the first of its cases alone.
    """

    present, here = tuple(map(int, version("keras").split(".")[:2])), backend()

    def applies(item):
        if not config.getoption("all") and is_slow(item, here):
            return False
        mode = getattr(item, "callspec", None) and item.callspec.params.get("mode")
        if config.getoption("markexpr") == "default_flags" and mode in ("eager", "graph"):
            return False
        if item.get_closest_marker("cpu") and "cpu" not in device().lower():
            return False
        return all(here in mark.args for mark in item.iter_markers("backends")) and all(
            present >= mark.args for mark in item.iter_markers("keras_since")
        )

    def is_taken(item):
        cases[function := item.nodeid.partition("[")[0]] += 1
        return config.getoption("all") or config.getoption("keyword") or cases[function] == 1

    cases = Counter()
    chosen = dict.fromkeys(item for item in items if applies(item) and is_taken(item))
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
    items[:] = chosen


@pytest.fixture(autouse=True)
def _fresh_keras():
    keras = import_module("keras")
    keras.utils.set_random_seed(0)
    # Keras 3.10 would keep its global generator, which may be of an earlier test's strategy.
    state = import_module("keras.src.backend.common.global_state")
    state.set_global_attribute("global_seed_generator", None)
    yield
    keras.config.set_dtype_policy("float32")


@pytest.fixture
def no_plot(monkeypatch):
    """The command's plot takes longer than a small run."""
    monkeypatch.setattr("fused_optimizers.cli.plot.draw", lambda history, path: path.touch())


@pytest.fixture
def auto_takes_4_rows(monkeypatch):
    """The search runs, but its result is capped. A test's batch fits, and would not be split."""
    from fused_optimizers.splitting.auto import sizing

    search, sizes = sizing.largest_that_fits, []

    def capped(start, rows, excess):
        sizes.append(search(start, rows, excess))
        return search(min(start, 4), rows, excess)

    monkeypatch.setattr(sizing, "largest_that_fits", capped)
    yield
    assert max(sizes) > 4
