"""The inside of Keras's `fit`: its data, its epochs and its callbacks."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from copy import copy
from itertools import islice
from typing import Any

import keras

from ..protocols import Model
from ..shadowing import shadowed, wrapped
from .steps import next_execution


def replace_in_models(method: Callable[..., Any]) -> None:
    """Put a method in the place of its namesake, in the base of `keras.Model` that defines that.

    It cannot go on `keras.Model` itself: `load_model` compiles only a model whose `compile` is
    that base's.
    """
    name = method.__name__
    setattr(next(base for base in keras.Model.__mro__ if name in vars(base)), name, method)


class EpochData:
    """Tells where `fit` stands in its data. It counts steps from where the data began."""

    def __init__(self, iterator: Any) -> None:
        self.iterator = iterator

    @property
    def steps_per_epoch(self) -> int | None:
        return self.iterator.steps_per_epoch

    def is_at_the_last_batch(self) -> bool:
        """Tell whether the running step takes the last batch; `False` if that is not known."""
        return bool(0 < (self.iterator._num_batches or 0) <= self.iterator._steps_seen)

    def has_ended(self) -> bool:
        """Tell, after an epoch's steps, whether Keras began the data anew or found them empty."""
        epochs = self.iterator
        is_anew = epochs._steps_seen == 0 or epochs._current_iterator is None
        return self.is_at_the_last_batch() or bool(epochs._num_batches and is_anew)

    def least_length(self) -> int:
        """Count the batches once they have ended. Keras's own count includes the failed step."""
        epochs = self.iterator
        learned = epochs._num_batches - epochs.steps_per_execution
        return int(epochs.data_adapter.num_batches or learned)


def watching_data(model: Any, note: Callable[[EpochData], None]) -> AbstractContextManager[None]:
    """Report the data of `fit` and `evaluate`, from the call in which they build the model."""

    def build(stock: Callable[..., None], iterator: Any = None, data_batch: Any = None) -> None:
        if iterator is not None:
            note(EpochData(iterator))
        stock(iterator=iterator, data_batch=data_batch)

    # TensorFlow's `fit`, and since 3.16 JAX's, first asks whether to build at all.
    name = "_maybe_symbolic_build" if hasattr(model, "_maybe_symbolic_build") else "_symbolic_build"
    return wrapped(model, name, build)


def wrap_end_of_steps(model: Model, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Wrap the call that follows the steps of an epoch, or of `evaluate`, before any callback."""
    return wrapped(model, "_get_metrics_result_or_logs", wrapper)


def find_direction(callback: Any, model: Model) -> None:
    """Raise now what a callback would at an epoch's end, if it cannot tell min from max."""
    if getattr(callback, "monitor_op", ...) is None:  # in 3.10, only EarlyStopping waits so long
        clone = copy(callback)
        clone.set_model(model)
        clone._set_monitor_op()


class FitLoop(ExitStack):
    """Watches one `fit` that gets these callbacks. Keras cannot begin an epoch half-way.

    No callback can skip a step or reach the data, so this takes `fit`'s epoch iterator from the
    call in which `fit` builds the model.

    An epoch is an iterator of executions: tuples of step numbers, of which the first is the
    execution's first step, and lastly the batches' iterator. Only a step takes batches from that.
    """

    def __init__(self, model: Any, callbacks: keras.callbacks.CallbackList) -> None:
        super().__init__()
        self._model, self._callbacks = model, callbacks
        self._epochs: Any = None
        self._logs: Any = None
        self.enter_context(watching_data(model, self._note_epochs))
        self.enter_context(wrapped(callbacks, "on_train_batch_end", self._note_logs))

    def _note_epochs(self, data: EpochData) -> None:
        if self._epochs is None:  # a later one is the validation's
            self._epochs = data.iterator
            self.epoch: Callable[[], Iterator[Any]] = data.iterator._enumerate_iterator

    def _note_logs(self, stock: Callable[..., None], batch: int, logs: Any = None) -> None:
        self._logs = logs
        stock(batch, logs)

    def run_instead(self, epoch: Callable[[], Iterator[Any]]) -> None:
        self._epochs._enumerate_iterator = epoch

    def ending_with_the_data(self) -> AbstractContextManager[None]:
        """Return a scope that ends at a `StopIteration`, from which Keras learns the length."""
        return self._epochs.catch_stop_iteration()

    def take(self, batches: Iterator[Any]) -> list[Any]:
        """Return what one execution takes from `batches`."""
        if keras.backend.backend() == "jax":
            return next_execution(self._model, batches)[0]
        return list(islice(batches, self._model.steps_per_execution))

    def settled_logs(self) -> Any:
        """Return the last step's logs, once every callback has had them."""
        for future in self._callbacks._futures:
            future.result()
        return self._logs

    @contextmanager
    def skipping_step(self, logs: Any) -> Iterator[None]:
        """Make a step give `logs` and do nothing else. An epoch without a step would have none."""

        def step(first: Any = None, *_: Any) -> Any:
            return (logs, first) if keras.backend.backend() == "jax" else logs

        with (
            shadowed(self._model, train_function=step),
            shadowed(self._callbacks, on_train_batch_begin=step, on_train_batch_end=step),
        ):
            yield
