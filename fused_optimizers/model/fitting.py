"""Apply the open window where the data of `fit` end, and warn of what is left after it."""

import inspect
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import keras
import numpy as np

from .. import compat
from ..backends import Runner, backend
from ..core.window import Window
from ..optimizers.accumulating import Accumulating
from ..optimizers.conversion import find_all
from ..protocols import Model
from ..saving import lora
from ..shadowing import shadowed, wrapped
from ..warnings import AccumulationWarning
from . import members, update_logger
from .callbacks import FlushAtEpochEnd
from .inexactness import OWN_OPTIMIZERS


def fit(
    model: Model, hooks: Any, stock: Callable[..., Any], /, *given: Any, **keywords: Any
) -> Any:
    """Run `stock`, which is Keras's `fit` for this model, inside a `Fitting`."""
    arguments, names = list(given), list(inspect.signature(stock).parameters)[: len(given)]
    place = names.index("callbacks") if "callbacks" in names else None
    callbacks = keywords.get("callbacks") if place is None else arguments[place]
    if isinstance(callbacks, keras.callbacks.CallbackList):
        listed = callbacks.callbacks
    elif listed := keras.tree.flatten(callbacks or []):
        if place is None:
            keywords["callbacks"] = update_logger.surrounded(listed)
        else:
            arguments[place] = update_logger.surrounded(listed)
    if not (hooks and (optimizers := accumulating_in(model))):
        return stock(*arguments, **keywords)
    # A GAN gets its optimizers after Keras's `compile` has returned, so its step has no hook.
    warns_of_step = not hooks.hooked_steps and hooks.has_own("train_step")
    with Fitting(model, optimizers, listed, warns_of_step) as run, shadowed(hooks, fitting=run):
        history = stock(*arguments, **keywords)
    run.report()
    return history


def accumulating_in(model: Model) -> list[Accumulating]:
    """List the accumulating optimizers through which the model's step may update."""
    is_stock = type(model).train_step is keras.Model.train_step
    held = [model.optimizer] if is_stock else members.optimizers_of(model)
    return [ours for optimizer in held for ours in find_all(optimizer)]


class Fitting(ExitStack):
    """Surrounds one `fit`, and acts between its steps and its callbacks."""

    def __init__(
        self,
        model: Model,
        optimizers: list[Accumulating],
        callbacks: list[Any],
        warns_of_step: bool,
    ) -> None:
        super().__init__()
        self._warns_of_step = warns_of_step
        self._model, self._optimizers = model, optimizers
        self._flushers = [x for x in callbacks if isinstance(x, FlushAtEpochEnd)]
        self._flushed = [o for o in optimizers if o._window.has_buffer and not o.carry_over]
        self._data: compat.EpochData | None = None
        self._is_evaluating = self._has_begun = self._has_trained = False
        self._said: set[str] = set()
        # The micro-batches and the k of each window that held a whole epoch, and was not full.
        self._short: list[tuple[int, int]] = []
        # Each optimizer's count of updates when the data began.
        self._updates = {id(o): int(o.iterations.numpy()) for o in self._flushed}
        self.push(self._note_an_interruption)
        try:
            self.enter_context(wrapped(model, "reset_metrics", self._begin_epoch))
            self.enter_context(compat.watching_data(model, self._note_data))
            self.enter_context(compat.wrap_end_of_steps(model, self._end_epoch))
            self.enter_context(wrapped(model, "evaluate", self._evaluate))
            for window in (o._window for o in optimizers if o._window.has_buffer):
                self.enter_context(wrapped(window, "flush", partial(self._flush, window)))
        except BaseException:
            self.close()
            raise

    def _note_data(self, data: compat.EpochData) -> None:
        if not self._is_evaluating:
            self._data = data

    def _evaluate(self, stock: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        was_evaluating, self._is_evaluating = self._is_evaluating, True
        try:
            return stock(*arguments, **keywords)
        finally:
            self._is_evaluating = was_evaluating

    def _begin_epoch(self, stock: Callable[[], None]) -> None:
        """Mend the state before the first epoch, once `BackupAndRestore` has loaded its own."""
        if not (self._has_begun or self._is_evaluating):
            self._has_begun = True
            for optimizer in (o for o in self._optimizers if not o.carry_over):
                optimizer._interruption.drop_the_window()
            lora.restart_zeros(lora.adapters_of(self._model), self._optimizers)
        stock()

    def _note_an_interruption(self, failure: Any, *_: Any) -> None:
        if self._has_begun and (failure or self._model.stop_training):
            for optimizer in self._optimizers:
                optimizer._interruption.note()

    def _end_epoch(self, stock: Callable[..., Any], *arguments: Any) -> Any:
        if not self._is_evaluating:
            if self._warns_of_step and not self._has_trained:
                self._warn_of_own_step()
            self._has_trained = True
            if self._data and self._data.has_ended():  # which a stream shows only now
                self._end_data()
            for callback in self._flushers:
                callback._flush()
            self._warn_of_a_short_epoch()
            self._warn_of_windows_across_epochs()
        return stock(*arguments)

    def _flush(self, window: Window, stock: Callable[[], None]) -> None:
        """Compile a flush as the steps are. Run eagerly, it takes up to twice their memory."""
        model = self._model
        is_eager = compat.stateless_scope() is None and backend.known(window.pending) is not None
        if not (is_eager and model.train_function and window.pending_count.open(retrying=True)):
            stock()
            return
        sure = frozenset(np.flatnonzero(window.seen.numpy() > 0).tolist())
        # They live as long as the compiled step, whose settings they share.
        flushes = vars(model.train_function).setdefault("flushes", {})
        if (window, sure) not in flushes:
            variables = window.targets + window.optimizer.variables
            close = partial(window.close_with, sure)
            flushes[window, sure] = Runner.like_a_step(model, close, variables)
        flushes[window, sure]()

    def _warn_of_own_step(self) -> None:
        """Warn of an own step that updates through optimizers which `compile` has not seen."""
        if any(
            o._window.has_buffer and o.accumulation_steps > 1 and not o._warnings.was_given_weights
            for o in self._optimizers
        ):
            warnings.warn(OWN_OPTIMIZERS, AccumulationWarning, stacklevel=2)

    def after_step(self, result: Any) -> Any:
        """Return the compiled step's result, after a flush if that step took the last batch."""
        if not (self._flushed and self._data and self._data.is_at_the_last_batch()):
            return result
        logs = Runner.logs_of(self._model, result)
        # Without this, a failure here would bring back the arrays that the step has used up.
        compat.note_synced(self._model)
        self._end_data()
        state = Runner.state_of(self._model)
        return logs if state is None else (logs, state)

    def _end_data(self) -> None:
        """Apply the open windows, as the large batch's last, short batch is applied."""
        for optimizer in self._flushed:
            if pending := int(optimizer.pending_steps):
                had_none = int(optimizer.iterations.numpy()) == self._updates[id(optimizer)]
                if had_none and self._data and self._data.least_length() <= pending:
                    self._short.append((pending, optimizer.accumulation_steps))
                optimizer.flush()
            self._updates[id(optimizer)] = int(optimizer.iterations.numpy())

    def _warn_of_a_short_epoch(self) -> None:
        """Warn after the steps. If it raised inside one, JAX's `fit` would lose its state."""
        for pending, steps in self._short[:1]:
            self._warn_once(
                f"An epoch is shorter than one window: the data end after {pending} of {steps} "
                "(`accumulation_steps`) micro-batches, so each update holds only those. For a "
                "window that spans epochs, give the optimizer `carry_over=True`."
            )

    def _warn_of_windows_across_epochs(self) -> None:
        length = self._data and self._data.steps_per_epoch
        for optimizer in self._flushed if length and not self._model.stop_training else ():
            steps = optimizer.accumulation_steps
            if length and length % steps and int(optimizer.pending_steps):
                self._warn_once(
                    f"`steps_per_epoch={length}` is no multiple of `accumulation_steps={steps}`, "
                    "and the data go on. So a window spans two epochs, whose logs, validation and "
                    "callbacks are not the large batch's. It counts micro-batches: make it "
                    f"{steps} times the large batch's `steps_per_epoch`. Or list the callback "
                    "`FlushAtEpochEnd()`, or accept this with `carry_over=True`."
                )

    def _warn_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            warnings.warn(message, AccumulationWarning, stacklevel=3)

    def report(self) -> None:
        """Warn of each window that is still open, once `fit` has returned."""
        compiled = compat.inner_optimizers(self._model.optimizer)
        for optimizer in self._optimizers if self._has_trained else ():
            will_be_dropped = optimizer in self._flushed and optimizer._interruption.is_current()
            optimizer._warnings.on_end_of_fit(optimizer not in compiled, will_be_dropped)
