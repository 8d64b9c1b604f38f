"""Save all that the rest of the run depends on, and go on from there."""

import inspect
import math
import numbers
import warnings
from itertools import islice
from typing import Any

import keras
import numpy as np

from .. import compat
from ..model.hooks import hooks_of
from ..model.step import METRIC_TOTALS, WINDOW_TOTALS
from ..optimizers.conversion import unwrap
from ..protocols import Model, Variable
from . import data
from .errors import ConfigError, blaming
from .output import History, Output
from .position import Position, checksum
from .preparation import Prepared
from .signals import StopRequest

# Settings that leave the steps already made as they are.
_MAY_CHANGE = (
    *("fit.epochs", "fit.verbose", "fit.checkpoint_every", "output_dir"),
    *("fit.micro_batch_size", "fit.memory_limit", "fit.batch_norm_passes"),
    *("fit.recompute", "fit.positions", "fit.trim_padding"),
)


def _by_key(settings: Any) -> dict[str, Any]:
    return {".".join(map(str, path)): x for path, x in keras.tree.flatten_with_path(settings)}


def _changes(before: Any, after: Any) -> dict[str, str]:
    old, new = _by_key(before), _by_key(after)
    return {
        key: f"{key} was {old.get(key)!r} and is now {new.get(key)!r}"
        for key in old | new
        if old.get(key) != new.get(key)
    }


def _plain_state(callback: Any) -> dict[str, Any]:
    """Return the numbers that a callback keeps, such as EarlyStopping's `wait` and `best`."""
    state = {n: v.item() if isinstance(v, np.generic) else v for n, v in vars(callback).items()}
    # Not its settings: EarlyStopping flips the sign of `min_delta` anew in each run.
    settings = inspect.signature(type(callback)).parameters
    return {n: v for n, v in state.items() if isinstance(v, int | float) and n not in settings}


def _metrics_from_version_2(model: Model, saved: list[Any], replicas: int, rows: int) -> list[Any]:
    """Migrate version 2, which lacked a mean loss's window totals and counted it by its weight."""
    variables = [v for v in model.metrics_variables if v.name != METRIC_TOTALS]
    had_totals = len(saved) == len(variables) * replicas
    left, values = iter(saved), {}
    for variable in variables:
        if variable.name != WINDOW_TOTALS:
            values[id(variable)] = np.array(list(islice(left, replicas)))
        elif had_totals:
            values[id(variable)] = np.insert(list(islice(left, replicas)), 1, 0, axis=1)
        else:
            values[id(variable)] = np.zeros((replicas, *variable.shape), variable.dtype)
    for tracker in () if had_totals else compat.loss_trackers(model):
        factor = rows / (values[id(tracker.count)].sum() or 1)
        values |= {id(v): values[id(v)] * factor for v in (tracker.total, tracker.count)}
    return [*(part for parts in values.values() for part in parts), *left]


class Checkpointer(keras.callbacks.Callback):
    """Saves and restores the run. It is the last callback, so that it sees what the others did."""

    def __init__(
        self,
        prepared: Prepared,
        output: Output,
        stop: StopRequest,
        config: dict[str, Any],
        settings: dict[str, Any],
    ) -> None:
        super().__init__()
        self._prepared, self._output, self._stop = prepared, output, stop
        self._config, self._settings = config, settings
        self.position = Position(prepared, self._after_step)
        self.history: History = []
        self.stopped = False
        # A checkpoint's progress and arrays, until the run has taken them over for good.
        self._saved: tuple[dict[str, Any], dict[str, list[Any]]] | None = None
        # The count of updates at which to save, and the first step that can reach it.
        self._due_update = self._due_step = 0

    def place(self) -> str:
        done, step = len(self.history), self.position.step
        return f"after step {step} of epoch {done + 1}" if step else f"after epoch {done}"

    def _variables(self) -> dict[str, list[Variable]]:
        model, own = self._prepared.model, set(map(id, self._prepared.optimizer.variables))
        variables = {
            "model": model.variables,  # unlike `weights`, these include dropout's seeds
            "seed": [compat.global_seed_state()],
            "wrapper": [v for v in model.optimizer.variables if id(v) not in own],
            "metrics": [],
            "metric_totals": [],
        }
        for v in model.metrics_variables if self.position.step else ():
            variables["metric_totals" if v.name == METRIC_TOTALS else "metrics"] += self._parts(v)
        return variables

    def _parts(self, variable: Variable) -> list[Any]:
        """Return each replica's own copy of a metric's variable."""
        strategy = getattr(self._prepared.model, "distribute_strategy", None)
        return list(strategy.experimental_local_results(variable.value)) if strategy else [variable]

    # Resuming

    def resume(self) -> list[str] | None:
        """Take over the checkpoint, if any. Returns the changes of settings, all harmless."""
        if (saved := self._output.read_checkpoint()) is None:
            return None
        progress, self._saved = saved[0], saved
        self.history, self.stopped = progress["history"], progress["stopped"]
        if progress["version"] > 1:
            self.position.restore(progress["position"])
        changes = self._harmless_changes(progress["settings"], progress["version"])
        with blaming("--resume", "the checkpoint does not fit the model"):
            if self.position.step:
                self._prepare_metrics(*saved)
            self._restore_variables(*saved)
        self._stop.saved(self.place())
        return changes

    def _prepare_metrics(self, progress: dict[str, Any], groups: dict[str, list[Any]]) -> None:
        model = self._prepared.model
        if len(groups["metrics"]) != len(self._variables()["metrics"]):  # some are not built yet
            compat.build_for(model, data.as_model_takes(model, self._prepared.data.sample(2)))
        if hooks := hooks_of(model):
            hooks.prepare_logs()
        # A checkpoint may lack these. They matter only for a log, and only inside a window.
        groups.setdefault(
            "metric_totals", [np.zeros(v.shape) for v in self._variables()["metric_totals"]]
        )
        if progress["version"] == 2 and hooks:
            rows = self.position.step * data.step_rows(self._prepared.run, self._prepared.replicas)
            parts = len(self._parts(model.metrics_variables[0]))
            groups["metrics"] = _metrics_from_version_2(model, groups["metrics"], parts, rows)

    def _harmless_changes(self, before: dict[str, Any], version: int) -> list[str]:
        changes, fit = _changes(before, self._settings), self._prepared.run.fit
        if version < 3 and not (fit.whole_batch_loss or before["fit"].get("whole_batch_loss")):
            changes.pop("fit.whole_batch_loss", None)  # its default was `false`
        # Earlier releases filled these keys in. Unset, they do the same except in these cases.
        has_own_step = type(self._prepared.model).train_step is not keras.Model.train_step
        carries_over = fit.steps_per_epoch or self._prepared.optimizer.carry_over
        for key, differs in (("weigh_batches", has_own_step), ("flush_at_epoch_end", carries_over)):
            if before["fit"].get(key) and getattr(fit, key) is None and not differs:
                del changes[f"fit.{key}"]
        harmful = [text for key, text in changes.items() if not key.startswith(_MAY_CHANGE)]
        was_split = "micro_batch_size" in before["fit"]
        if self._prepared.replicas > 1 and was_split != bool(fit.micro_batch_size):
            harmful.append(
                f"{changes['fit.micro_batch_size']}, which changes what batch_size counts"
            )
        if harmful:
            raise ConfigError(
                "--resume",
                f"the settings have changed: {'; '.join(harmful)}. Put them back, or start again "
                "with --overwrite.",
            )
        done, planned = len(self.history), before["fit"]["epochs"]
        if fit.epochs < done + bool(self.position.step):
            raise ConfigError("fit.epochs", f"the run is past that already: it is {self.place()}.")
        swaps = any(getattr(c, "swap_on_epoch", False) for c in self._prepared.callbacks)
        if swaps and "fit.epochs" in changes and done in (planned, fit.epochs):
            raise ConfigError(
                "fit.epochs",
                "with swap_on_epoch, the last epoch replaces the weights with their "
                "average, so the run's end cannot be moved past it or onto it.",
            )
        return list(changes.values())

    def _restore_variables(self, progress: dict[str, Any], groups: dict[str, list[Any]]) -> None:
        self._prepared.optimizer._state.chosen_steps = progress["accumulation_steps"]
        for name, variables in self._variables().items():
            for variable, value in zip(variables, groups.get(name, ()), strict=True):
                variable.assign(value)
        # After the weights, by which the residuals of format 2 are converted.
        self._prepared.optimizer.set_weights(groups["optimizer"])

    def _restore_callbacks(self, progress: dict[str, Any], groups: dict[str, list[Any]]) -> None:
        # With `flush_at_epoch_end`, the first callback is ours. Only one of the runs may have it.
        first = int(progress["settings"]["fit"].get("flush_at_epoch_end", False))
        callbacks = self._prepared.callbacks[bool(self._prepared.run.fit.flush_at_epoch_end) :]
        pairs = zip(callbacks, progress["callbacks"][first:], strict=False)
        for i, (callback, state) in enumerate(pairs, first):
            vars(callback).update(state)
            if f"best_weights_{i}" in groups:
                callback.best_weights = groups[f"best_weights_{i}"]

    def _warn_of_shuffled_validation(self) -> None:
        dataset = self._prepared.data.validation
        if hasattr(dataset, "as_numpy_iterator"):
            first, second = (checksum(data.first_batch(dataset)) for _ in range(2))
            if first != second:
                warnings.warn(
                    "The validation dataset's order cannot be repeated, since it changes each "
                    "time. Its logs may differ from those of an unbroken run.",
                    stacklevel=1,
                )

    # Saving

    def _save(self) -> None:
        position, callbacks = self.position.state(), self._prepared.callbacks
        self.model  # noqa: B018  # on JAX, this brings the state back from the compiled step
        groups: dict[str, list[Any]] = self._variables()
        groups["optimizer"] = self._prepared.optimizer.variables
        for i, callback in enumerate(callbacks):
            if getattr(callback, "best_weights", None) is not None:
                groups[f"best_weights_{i}"] = callback.best_weights
        progress = {
            "settings": self._settings,
            "history": self.history,
            "stopped": self.stopped,
            "position": position,
            "accumulation_steps": self._prepared.optimizer.accumulation_steps,
            "callbacks": [_plain_state(callback) for callback in callbacks],
        }
        self._output.write_checkpoint(progress, groups)
        self._stop.advice = f"Continue {self.place()} with --resume."
        self.write_records()
        self._stop.saved(self.place())

    def write_records(self) -> None:
        self._output.write_config(self._config)
        self._output.write_history(self.history)

    def _counts(self) -> tuple[int, int]:
        """Read the updates and pending steps. That waits for the device, so most steps do not."""
        optimizer = unwrap(self.model.optimizer)
        return int(optimizer.iterations.numpy()), int(optimizer.pending_steps)

    def _plan_ahead(self, updates: int, pending: int) -> None:
        """Note the first step at which the update that is due for a checkpoint can be made."""
        steps = (self._due_update - updates) * self._prepared.optimizer.accumulation_steps
        self._due_step = self.position.step + steps - pending

    def _plan_next(self) -> None:
        if every := self._prepared.run.fit.checkpoint_every:
            updates, pending = self._counts()
            self._due_update = (updates // every + 1) * every
            self._plan_ahead(updates, pending)

    def _after_step(self) -> None:
        run, step = self._prepared.run, self.position.step
        is_last = step >= (self._prepared.data.steps or math.inf)  # a flush may have come early
        may_be_due = bool(run.fit.checkpoint_every) and (is_last or step >= self._due_step)
        ends_now = is_last and self._prepared.data.validation is None  # and is saved then
        if ends_now or not (may_be_due or self._stop.asked):
            return
        updates, pending = self._counts()
        has_updated = pending < run.compile.steps_per_execution
        if (may_be_due and updates >= self._due_update) or (self._stop.asked and has_updated):
            self._save()
            self._plan_next()
        elif may_be_due:
            self._plan_ahead(updates, pending)

    # What `fit` calls

    def on_train_begin(self, logs: Any = None) -> None:
        if self._saved:
            self._restore_callbacks(*self._saved)
        if not self.stopped and len(self.history) < self._prepared.run.fit.epochs:
            self.position.begin_training(len(self.history))
            if self.history:
                self._warn_of_shuffled_validation()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._saved and self.position.step:
            # The epoch has begun twice: its metrics were reset, and a scheduler has acted again.
            self._restore_variables(*self._saved)
            self._restore_callbacks(*self._saved)
        self._saved = None
        self.position.begin_epoch(epoch)
        self._plan_next()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._stop.wait_for_checkpoints(True)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.stopped = bool(self.model.stop_training)
        scalars = {
            name: np.asarray(value).item() for name, value in logs.items() if np.ndim(value) == 0
        }
        row = {name: float(v) for name, v in scalars.items() if isinstance(v, numbers.Real)}
        self.history.append({"epoch": epoch + 1, **row})
        self.position.end_epoch()
        self._save()
        self._stop.wait_for_checkpoints(False)
