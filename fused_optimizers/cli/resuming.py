"""Save, at the end of every epoch, all that the rest of the run depends on."""

import inspect
import random
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from .. import compat
from ..model.frameworks import framework
from ..protocols import Variable
from .data import ArrayBatches
from .errors import ConfigError, blaming
from .output import History, Output
from .preparation import Prepared

# Settings that leave the epochs already run as they are.
_FREE = ("fit.epochs", "fit.verbose", "output_dir")


def _flattened(settings: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(settings, dict | list) and settings:
        items = settings.items() if isinstance(settings, dict) else enumerate(settings)
        for key, value in items:
            yield from _flattened(value, f"{prefix}.{key}" if prefix else str(key))
    else:
        yield prefix, settings


def _changes(before: Any, after: Any) -> dict[str, str]:
    old, new = dict(_flattened(before)), dict(_flattened(after))
    return {
        key: f"{key} was {old.get(key)!r} and is now {new.get(key)!r}"
        for key in old | new
        if old.get(key) != new.get(key)
    }


def _plain_state(callback: Any) -> dict[str, Any]:
    """The numbers that a callback keeps, such as EarlyStopping's `wait` and `best`."""
    state = {n: v.item() if isinstance(v, np.generic) else v for n, v in vars(callback).items()}
    # Not its settings: EarlyStopping flips the sign of `min_delta` anew in each run.
    settings = inspect.signature(type(callback)).parameters
    return {n: v for n, v in state.items() if isinstance(v, int | float) and n not in settings}


class Checkpointer(keras.callbacks.Callback):
    """Listed last, so that it sees, and restores, what the other callbacks have done."""

    def __init__(self, prepared: Prepared, output: Output, settings: dict[str, Any]) -> None:
        super().__init__()
        self._prepared, self._output, self._settings = prepared, output, settings
        self._callback_states: list[dict[str, Any]] = []
        self.history: History = []
        self.stopped = False

    def _variables(self) -> dict[str, list[Variable]]:
        model, own = self._prepared.model, set(map(id, self._prepared.optimizer.variables))
        return {
            "model": model.variables,  # unlike `weights`, these include dropout's seeds
            "seed": [compat.global_seed_state()],
            "wrapper": [v for v in model.optimizer.variables if id(v) not in own],
        }

    def resume(self, progress: dict[str, Any], groups: dict[str, list[Any]]) -> list[str]:
        """Take over a checkpoint. Returns the changes of settings, which are all harmless."""
        changes = _changes(progress["settings"], self._settings)
        if harmful := [text for key, text in changes.items() if key not in _FREE]:
            raise ConfigError(
                "--resume",
                f"the settings have changed: {'; '.join(harmful)}. Put them back, or start again "
                "with --overwrite.",
            )
        self.history, self.stopped = progress["history"], progress["stopped"]
        done, planned = len(self.history), progress["settings"]["fit"]["epochs"]
        if self._prepared.run.fit.epochs < done:
            raise ConfigError("fit.epochs", f"the run has made {done} epochs already.")
        swaps = any(getattr(c, "swap_on_epoch", False) for c in self._prepared.callbacks)
        if swaps and "fit.epochs" in changes and done in (planned, self._prepared.run.fit.epochs):
            raise ConfigError(
                "fit.epochs",
                "with swap_on_epoch, the last epoch replaces the weights with their "
                "average, so the run's end cannot be moved past it or onto it.",
            )
        with blaming("--resume", "the checkpoint does not fit the model"):
            self._prepared.optimizer._state.chosen_steps = progress["accumulation_steps"]
            self._prepared.optimizer.set_weights(groups["optimizer"])
            for name, variables in self._variables().items():
                for variable, value in zip(variables, groups[name], strict=True):
                    variable.assign(value)
        self._callback_states = progress["callbacks"]
        for i, state in enumerate(self._callback_states):
            if f"best_weights_{i}" in groups:
                state["best_weights"] = groups[f"best_weights_{i}"]
        return list(changes.values())

    def save(self, callbacks: list[Any]) -> None:
        groups = {n: [v.numpy() for v in variables] for n, variables in self._variables().items()}
        groups["optimizer"] = self._prepared.optimizer.get_weights()
        for i, callback in enumerate(callbacks):
            if getattr(callback, "best_weights", None) is not None:
                groups[f"best_weights_{i}"] = callback.best_weights
        progress = {
            "settings": self._settings,
            "history": self.history,
            "stopped": self.stopped,
            "accumulation_steps": self._prepared.optimizer.accumulation_steps,
            "callbacks": [_plain_state(callback) for callback in callbacks],
        }
        self._output.write_checkpoint(progress, groups)

    def on_train_begin(self, logs: Any = None) -> None:
        for callback, state in zip(self._prepared.callbacks, self._callback_states, strict=False):
            vars(callback).update(state)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if isinstance(self._prepared.data.training, ArrayBatches):
            self._prepared.data.training.set_epoch(epoch)
        seed = int(np.random.SeedSequence([self._prepared.run.seed, epoch]).generate_state(1)[0])
        for reseed in (random.seed, np.random.seed, framework.reseed):
            reseed(seed)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.stopped = bool(self.model.stop_training)
        scalars = {name: float(value) for name, value in logs.items() if np.ndim(value) == 0}
        self.history.append({"epoch": epoch + 1, **scalars})
        self.save(self._prepared.callbacks)
        self._output.write_history(self.history)
