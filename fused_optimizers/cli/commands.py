"""`check` and `train`, once Keras is loaded."""

import errno
import sys
import warnings
from pathlib import Path
from typing import Any

import keras

from ..model.update_logger import surrounded
from ..warnings import AccumulationWarning
from . import data, loggers, preflight, sources
from .errors import ConfigError, WriteError
from .output import MODEL, PLOT, History, Output, cause_of
from .preparation import Prepared
from .resuming import Checkpointer
from .signals import StopRequest
from .summary import bytes_in, describe

_UNCHECKED = (
    "Exactness was not checked: that needs Keras's own train_step, and two rows that are known to "
    "fit in memory."
)


def check(prepared: Prepared, output: Output) -> None:
    report = preflight.run(prepared, output.folder)
    print(describe(prepared))
    print(report or _UNCHECKED)


def _resolved(prepared: Prepared, folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the config with absolute paths, and the settings that a resumed run must share."""
    config = prepared.run.model_dump(mode="json", exclude_none=True)
    settings = dict(config)
    del settings["output_dir"]
    for key in ("model", "data", "output_dir"):
        if isinstance(config[key], str) and not sources.is_function(config[key]):
            config[key] = str(path := sources.located(config[key], folder))
            if key in settings:
                settings[key] = sources.identity(path)
    return config, settings


def train(
    prepared: Prepared, folder: Path, output: Output, resume: bool, stop: StopRequest
) -> None:
    report = preflight.run(prepared, output.folder)
    output.require_space(bytes_in([*prepared.model.variables, *prepared.optimizer.variables]))
    checkpointer = Checkpointer(prepared, output, stop, *_resolved(prepared, folder))
    plan = describe(prepared)
    changes = checkpointer.resume() if resume else None
    print(plan)
    if report and not report.exact:
        print(report)
    if changes is not None:
        print("; ".join([f"Resuming {checkpointer.place()}", *changes]) + ".")
    elif resume:
        print("There is no checkpoint, so the run starts from the beginning.")
    sys.stdout.flush()

    loggers.continue_files(prepared.callbacks, len(checkpointer.history))
    try:
        _run_epochs(prepared, checkpointer)
    except MemoryError as error:
        if prepared.run.fit.micro_batch_size != "auto":
            raise
        raise ConfigError("fit.micro_batch_size", str(error)) from error
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise WriteError(f"a callback cannot write its file: {cause_of(error)}") from error
    with output.writing(MODEL) as path:
        prepared.model.save(path)
    print(f"Wrote {output.folder / MODEL}")
    checkpointer.write_records()
    _plot(checkpointer.history, output)


def _run_epochs(prepared: Prepared, checkpointer: Checkpointer) -> None:
    fit = prepared.run.fit
    first = fit.epochs if checkpointer.stopped else len(checkpointer.history)
    verbose = (1 if sys.stdout.isatty() else 2) if fit.verbose is None else fit.verbose
    callbacks = keras.callbacks.CallbackList(
        [*surrounded(prepared.callbacks), checkpointer],
        add_history=True,
        add_progbar=verbose != 0,
        model=prepared.model,
        verbose=verbose,
        epochs=fit.epochs,
        steps=prepared.data.steps,
    )
    with warnings.catch_warnings(), checkpointer.position.following(callbacks):
        if first == fit.epochs or checkpointer.position.step:  # it may have no update left to make
            warnings.filterwarnings("ignore", "Training ended without", AccumulationWarning)
        if prepared.data.steps is None:  # that is how Keras learns the epoch's length
            warnings.filterwarnings("ignore", "Your input ran out")
        data.train_on(
            prepared.model,
            prepared.data,
            initial_epoch=first,
            epochs=fit.epochs,
            shuffle=fit.shuffle and prepared.data.keras_shuffles,
            steps_per_epoch=fit.steps_per_epoch,
            validation_steps=fit.validation_steps,
            validation_freq=fit.validation_freq,
            class_weight=fit.class_weight,
            callbacks=callbacks,
            verbose=verbose,
        )


def _plot(history: History, output: Output) -> None:
    """Draw the history, and only warn of a failure, since the run itself has succeeded."""
    try:
        from .plot import draw

        with output.writing(PLOT) as path:
            draw(history, path)
    except Exception as error:
        warnings.warn(f"{PLOT} was not drawn: {error}", stacklevel=1)
