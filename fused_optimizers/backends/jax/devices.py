"""JAX's devices, and its precision."""

from contextlib import AbstractContextManager
from typing import Any

import jax
import keras
import numpy as np

from ..base.devices import Devices, first_devices


class JaxDevices(Devices):
    def local_rows(self, tensor: Any) -> Any:
        is_spread = not getattr(tensor, "is_fully_addressable", True)
        return jax.numpy.asarray(np.asarray(tensor.addressable_data(0))) if is_spread else tensor

    def full_precision(self) -> AbstractContextManager[Any]:
        return jax.default_matmul_precision("highest")

    def data_parallel(self, count: int | None) -> tuple[AbstractContextManager[Any], int]:
        devices = first_devices(keras.distribution.list_devices(), count)
        return keras.distribution.DataParallel(devices=devices).scope(), len(devices)


devices = JaxDevices()
