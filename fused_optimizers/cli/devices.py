"""Start Keras on the chosen back end and devices."""

import importlib
import importlib.util
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from .._startup import require_keras_3
from .errors import ConfigError, blaming
from .schema import Run

_BACKEND_OF_STRATEGY = {"mirrored": "tensorflow", "data_parallel": "jax"}


@contextmanager
def _native_log_hidden() -> Iterator[None]:
    """TensorFlow logs from C++ while it loads, whatever its log level."""
    sys.stderr.flush()
    saved = os.dup(2)
    with tempfile.TemporaryFile() as sink:
        os.dup2(sink.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(saved, 2)
            os.close(saved)


def start(run: Run) -> tuple[AbstractContextManager[Any], int]:
    """Import Keras. Returns the scope in which to make the model, and the number of replicas."""
    needed = _BACKEND_OF_STRATEGY[run.distribute.strategy] if run.distribute else None
    if needed and run.backend not in (None, needed):
        raise ConfigError("distribute.strategy", f"this needs backend {needed}, not {run.backend}.")
    if wanted := run.backend or needed:
        if importlib.util.find_spec(wanted) is None:
            raise ConfigError(
                "backend", f"{wanted} is not installed. Install the extra '{wanted}'."
            )
        os.environ["KERAS_BACKEND"] = wanted
    if needed == "jax" and run.distribute and run.distribute.devices:
        os.environ.setdefault("JAX_NUM_CPU_DEVICES", str(run.distribute.devices))
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    with blaming("backend"), _native_log_hidden():
        require_keras_3()
        importlib.import_module("fused_optimizers._public")
        from ..model.frameworks import framework

        framework.find_devices()
        active = importlib.import_module("keras").backend.backend()
    if wanted not in (None, active):
        raise ConfigError("backend", f"Keras was imported with {active} before this run began.")
    if run.distribute is None:
        return nullcontext(), 1
    with blaming("distribute.devices"):
        return framework.data_parallel(run.distribute.devices)
