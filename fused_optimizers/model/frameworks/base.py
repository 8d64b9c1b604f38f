"""What the model tools need of a framework beyond Keras's own interface."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

from ...protocols import Model, Tensor
from .runner import Runner
from .trial import Trial


def first_devices(devices: list[Any], count: int | None) -> list[Any]:
    if count is not None and count > len(devices):
        raise ValueError(f"{count} devices were asked for, and there are {len(devices)}.")
    return devices[:count]


class Framework:
    # Whether a value that is made while the loss is differentiated cannot be used outside that.
    confines_the_loss = False
    runner: type[Runner]
    # A runner over the model's inputs, whose `map` keeps no activations and has a gradient.
    recomputer: type[Runner]
    trial: type[Trial]

    def model_gradients(self, model: Model, x: Any, y: Any, sample_weight: Any) -> list[Tensor]:
        """The gradient of the training loss for each trainable variable; `None` if it has none."""
        raise NotImplementedError

    def run_loss_ahead(self, model: Model, step_arguments: tuple[Any, ...]) -> None:
        """Compute the loss before `train_step` does, if a value made there cannot leave it."""

    def optimizer_state(
        self, model: Model, step_arguments: tuple[Any, ...]
    ) -> AbstractContextManager[Any]:
        """A scope in which the optimizer's variables read as they are before this step."""
        return nullcontext()

    def across_ranks(
        self, model: Model, weight: Callable[[], Any], step: ExitStack
    ) -> tuple[int, Callable[[], Any] | None]:
        """If `fit` averages the gradients of several processes, make that their weighted mean.

        A weight of `None` makes it their sum. This lasts as long as `step`. Returns the number of
        processes, and a function that gives their total weight.
        """
        return 1, None

    def variable_scope(self, model: Model) -> AbstractContextManager[Any]:
        """A scope in which a new variable is replicated as the model's are."""
        return nullcontext()

    def full_precision(self) -> AbstractContextManager[Any]:
        """A scope in which no accelerator rounds float32 products, as TF32 does."""
        raise NotImplementedError

    def reseed(self, seed: int) -> None:
        """Seed the framework's own global generator, if Keras's layers draw from it."""

    def keeping_random_state(self) -> AbstractContextManager[Any]:
        """A scope that puts the framework's own global generator back on exit."""
        return nullcontext()

    def find_devices(self) -> None:
        """Make the framework look for accelerators now, and log what it logs about that."""

    def data_parallel(self, count: int | None) -> tuple[AbstractContextManager[Any], int]:
        """A scope that replicates a model on `count` devices, or on all; and their number."""
        raise NotImplementedError
