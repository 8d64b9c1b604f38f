"""Start Keras on the chosen back end and devices."""

import glob
import importlib
import importlib.util
import os
import re
import sys
import tempfile
import textwrap
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from .._startup import require_keras_3
from .errors import ConfigError, blaming
from .schema import Run

_BACKEND_OF_STRATEGY = {"mirrored": "tensorflow", "data_parallel": "jax"}
# What the drivers of NVIDIA's GPUs and of TPUs make.
_ACCELERATORS = ("/dev/nvidia[0-9]*", "/dev/accel[0-9]*")


@dataclass
class Machine:
    # The model is made inside this scope.
    scope: AbstractContextManager[Any]
    replicas: int
    # What the framework logged while it started.
    log: str

    def describe(self, model: Any) -> str:
        """Name the device that holds the weights, and say why an accelerator went unused."""
        value = model.trainable_variables[0].value
        device = next(iter(value.devices())) if hasattr(value, "devices") else value.device
        name = str(device).split("/device:")[-1]
        if "cpu" not in name.lower():
            name = getattr(device, "device_kind", name)  # JAX tells the make
            return f"Device: {name}{f', and {self.replicas - 1} more' * (self.replicas > 1)}."
        line = f"Device: the CPU{f', split into {self.replicas}' * (self.replicas > 1)}."
        has_failed = re.search("CUDA_ERROR_(?!NO_DEVICE|STUB_LIBRARY)", self.log)
        if _is_switched_off() or not (_has_accelerator() or has_failed):
            return line
        line += " An accelerator is present, but the framework did not start it."
        if not self.log:
            return f"{line} Was the framework installed with support for it?"
        return f"{line} It said:\n{textwrap.indent(self.log, '    ')}"


def _has_accelerator() -> bool:
    return any(map(glob.glob, _ACCELERATORS))


def _is_switched_off() -> bool:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    on_jax = importlib.import_module("keras").backend.backend() == "jax"
    return visible in ("", "-1") or (on_jax and os.environ.get("JAX_PLATFORMS") == "cpu")


@contextmanager
def _native_log_kept(lines: list[str]) -> Iterator[None]:
    """Collect stderr in `lines`, since TensorFlow logs from C++ as it loads, at any log level."""
    sys.stderr.flush()
    saved = os.dup(2)
    with tempfile.TemporaryFile() as sink:
        os.dup2(sink.fileno(), 2)
        try:
            yield
        finally:
            sys.stderr.flush()
            os.dup2(saved, 2)
            os.close(saved)
            sink.seek(0)
            lines += sink.read().decode(errors="replace").splitlines()


def start(run: Run) -> Machine:
    """Import Keras with the config's back end, and set up its devices."""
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
    # That a GPU's libraries are missing is a mere warning to TensorFlow.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1" if _has_accelerator() else "2")
    lines: list[str] = []
    with blaming("backend"), _native_log_kept(lines):
        require_keras_3()
        importlib.import_module("fused_optimizers._public")
        from ..backends import devices

        devices.find()
        active = importlib.import_module("keras").backend.backend()
    if wanted not in (None, active):
        raise ConfigError("backend", f"Keras was imported with {active} before this run began.")
    log = "\n".join(lines).strip()
    if run.distribute is None:
        return Machine(nullcontext(), 1, log)
    with blaming("distribute.devices"):
        return Machine(*devices.data_parallel(run.distribute.devices), log)
