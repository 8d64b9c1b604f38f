"""Replicas, precision and random state. This default is one device."""

import pickle
import random
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import keras
import numpy as np

from ...protocols import Model, Tensor, Variable
from .tensors import Tensors


def first_devices(devices: list[Any], count: int | None) -> list[Any]:
    if count is not None and count > len(devices):
        raise ValueError(f"{count} devices were asked for, and there are {len(devices)}.")
    return devices[:count]


class Devices:
    # A replica runs the step on its own rows: one of a `tf.distribute` strategy, or a torch rank.
    # JAX runs one step on all rows.

    def replicas(self, model: Model) -> int:
        return 1

    def loss_divisor(self, model: Model) -> int:
        """Return what Keras divides a replica's mean loss by, and multiplies its logged one by."""
        return 1

    def local_batch(self, model: Model, batch: Any) -> Any:
        """Return the first replica's part of what Keras's compiled function gets."""
        return batch

    def gathered(self, tensor: Any) -> Any:
        """Return the whole value of a tensor that may be spread over processes."""
        return tensor

    def on_own_rows(self) -> AbstractContextManager[Any]:
        """Return a scope for a run on one device's rows, in which no layout spreads them again."""
        return nullcontext()

    def summed(self, model: Model, values: Sequence[Any]) -> list[Any]:
        """Sum small tensors over all replicas. Each replica must call this."""
        return list(values)

    def least(self, model: Model, value: int) -> int:
        """Return the smallest of the processes' values."""
        return value

    def exchanged(self, model: Model, gradients: Tensors, variables: Sequence[Variable]) -> Tensors:
        """Return the gradients with which the optimizer applies the replicas' sum."""
        return gradients

    def weigh_ranks(
        self, model: Model, weight: Callable[[], Any], step: ExitStack
    ) -> Callable[[], Any]:
        """If `fit` averages the gradients of several processes, make that their weighted mean.

        A weight of `None` makes it their sum. This lasts as long as `step`. Returns a function
        that gives the weight of what the optimizer gets.
        """
        return weight

    def check_weights(self, model: Model) -> None:
        """Raise if the way in which the weights lie on the devices rules splitting out."""

    def variable_scope(self, model: Model) -> AbstractContextManager[Any]:
        """Return a scope in which a new variable is replicated as the model's are."""
        return nullcontext()

    def find(self) -> None:
        """Make the framework look for accelerators now, and log what it logs about that."""

    def data_parallel(self, count: int | None) -> tuple[AbstractContextManager[Any], int]:
        """Return a scope that replicates a model on `count` devices or all, and their number."""
        raise NotImplementedError

    def full_precision(self) -> AbstractContextManager[Any]:
        """Return a scope in which no accelerator rounds float32 products, as TF32 does."""
        raise NotImplementedError

    def host(self) -> AbstractContextManager[Any]:
        """Return a scope that computes on this process's CPU."""
        return keras.device("cpu")

    def present(self) -> Callable[[], AbstractContextManager[Any]] | None:
        """Return a function whose scope has this thread's accelerator, or `None` on a CPU."""
        raise NotImplementedError

    # State that is in no Keras variable

    def seed_the_host(self, seed: int) -> None:
        """Seed the global generators that code on the host's CPU draws from."""
        random.seed(seed)
        np.random.seed(seed)

    def reseed(self, seed: int) -> None:
        """Seed the framework's own global generator, if Keras's layers draw from it."""

    def buffers(self, layer: Any) -> list[Tensor]:
        """Return the framework's own variables that the layer may change."""
        return []

    def generator_state(self) -> bytes:
        """Return bytes that change with each draw from a global random generator."""
        return pickle.dumps((random.getstate(), np.random.get_state()))

    def save_generators(self) -> Callable[[], None]:
        """Return a function that winds the global random generators back to where they are."""
        of_python, of_numpy = random.getstate(), np.random.get_state()

        def restore() -> None:
            random.setstate(of_python)
            np.random.set_state(of_numpy)

        return restore

    def save_buffers(self, layers: Sequence[Any]) -> Callable[[], None]:
        """Return a function that puts the layers' `buffers` back as they are now."""
        return lambda: None
