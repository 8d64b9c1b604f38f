import functools
import gc
import os
from importlib.metadata import version
from importlib.util import find_spec

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# The models are tiny, so the time goes into compiling. These flags leave the HLO as it is.
os.environ.setdefault(
    "XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
)
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Several processes share a GPU.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# With TF32, a GPU rounds products to 1e-3, which would hide faults that the tolerances can find.
os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")
os.environ.setdefault("JAX_DEFAULT_MATMUL_PRECISION", "highest")
# jaxlib 0.5 corrupts its heap when it runs some of the programs that it has loaded from that cache.
if find_spec("jaxlib") and version("jaxlib").startswith("0.5."):
    os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)

import keras
import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


collect_ignore = [] if find_spec("keras_hub") else ["model/test_keras_hub.py"]


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run the slow tests too")
    parser.addoption("--devices", action="store_true", help="run tests/devices on 4 CPU devices")


def pytest_configure(config):
    """Split the CPU, which must happen before the framework starts."""
    if config.getoption("devices") and keras.backend.backend() == "jax":
        import jax

        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", 4)
    elif config.getoption("devices"):
        import tensorflow as tf

        [cpu] = tf.config.list_physical_devices("CPU")
        parts = [tf.config.LogicalDeviceConfiguration()] * 4
        tf.config.set_logical_device_configuration(cpu, parts)


@functools.cache
def device():
    placed = keras.ops.zeros(1).device
    return str(getattr(placed, "device_kind", placed)).split("/device:")[-1]


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"Keras {keras.__version__}, on the device {device()}")


def pytest_ignore_collect(collection_path, config):
    if collection_path.name.startswith("test_"):
        on_devices = collection_path.parent.name == "devices"
        if on_devices != config.getoption("devices"):
            return True
        if on_devices and collection_path.stem != f"test_{keras.backend.backend()}":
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
    """Leave out the tests of other back ends, of what this Keras does not have, and slow ones."""

    def applies(item):
        present = tuple(map(int, keras.__version__.split(".")[:2]))
        here = keras.backend.backend()
        if not config.getoption("all") and is_slow(item, here):
            return False
        if item.get_closest_marker("cpu") and "cpu" not in device().lower():
            return False
        return all(here in mark.args for mark in item.iter_markers("backends")) and all(
            present >= mark.args for mark in item.iter_markers("keras_since")
        )

    config.hook.pytest_deselected(items=[item for item in items if not applies(item)])
    items[:] = filter(applies, items)


@pytest.fixture(autouse=True)
def _fresh_keras():
    keras.utils.set_random_seed(0)
    yield
    keras.config.set_dtype_policy("float32")


@pytest.fixture
def no_plot(monkeypatch):
    """The command's plot takes longer than a small run."""
    monkeypatch.setattr("fused_optimizers.cli.plot.draw", lambda history, path: path.touch())


@pytest.fixture
def auto_takes_4_rows(monkeypatch):
    """The search runs, but its result is capped. A test's batch fits, and would not be split."""
    from fused_optimizers.model.splitting import sizing

    search, sizes = sizing.largest_that_fits, []

    def capped(start, rows, excess):
        sizes.append(search(start, rows, excess))
        return search(min(start, 4), rows, excess)

    monkeypatch.setattr(sizing, "largest_that_fits", capped)
    yield
    assert max(sizes) > 4
