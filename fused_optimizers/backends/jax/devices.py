"""JAX's devices, and its precision."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import jax
import keras
from jax.experimental import multihost_utils

from ...shadowing import setting, wrapped
from ..base.devices import Devices, first_devices

# Whether the running code has one device's rows, which an inner loop must not divide again.
ON_OWN_ROWS = ContextVar("on_own_rows", default=False)


class JaxDevices(Devices):
    def gathered(self, tensor: Any) -> Any:
        """Give each process the same values, so that all make the same plan."""
        if getattr(tensor, "is_fully_addressable", True):
            return tensor
        return jax.numpy.asarray(multihost_utils.process_allgather(tensor, tiled=True))

    @contextmanager
    def on_own_rows(self) -> Iterator[None]:
        """Take the batch's axis out of each layout, since `shard_map` refuses one that names it."""
        if (distribution := keras.distribution.distribution()) is None:
            yield
            return

        def layout(stock: Callable[[str], Any], path: str) -> Any:
            if (found := stock(path)) is None:
                return None
            axes = [None if axis == distribution.batch_dim_name else axis for axis in found.axes]
            return keras.distribution.TensorLayout(axes, found.device_mesh) if any(axes) else None

        with wrapped(distribution, "get_tensor_layout", layout), setting(ON_OWN_ROWS, True):
            yield

    def full_precision(self) -> AbstractContextManager[Any]:
        return jax.default_matmul_precision("highest")

    def host(self) -> AbstractContextManager[Any]:
        """Name a local device. Keras's "cpu" is the first process's, also in the others."""
        return jax.default_device(jax.local_devices(backend="cpu")[0])

    def present(self) -> Callable[[], AbstractContextManager[Any]] | None:
        if jax.default_backend() == "cpu":
            return None
        return partial(jax.default_device, jax.config.jax_default_device)

    def data_parallel(self, count: int | None) -> tuple[AbstractContextManager[Any], int]:
        devices = first_devices(keras.distribution.list_devices(), count)
        return keras.distribution.DataParallel(devices=devices).scope(), len(devices)


devices = JaxDevices()
