"""JAX's devices, and its precision."""

from contextlib import AbstractContextManager
from typing import Any

import jax
import keras

from ..base.devices import Devices, first_devices


class JaxDevices(Devices):
    def full_precision(self) -> AbstractContextManager[Any]:
        return jax.default_matmul_precision("highest")

    def data_parallel(self, count: int | None) -> tuple[AbstractContextManager[Any], int]:
        devices = first_devices(keras.distribution.list_devices(), count)
        return keras.distribution.DataParallel(devices=devices).scope(), len(devices)


devices = JaxDevices()
