"""`check` and `train`, once Keras is loaded."""

import sys
import warnings
from pathlib import Path
from typing import Any

import keras

from .. import compat
from ..model.loss_terms import rows_of
from ..model.verification import Report, verify
from ..warnings import AccumulationWarning
from . import sources
from .errors import ConfigError, blaming
from .output import MODEL, PLOT, Output
from .preparation import Prepared
from .resuming import Checkpointer
from .summary import describe


def _try_first_batch(prepared: Prepared) -> Report | None:
    """Verify the model on a batch that fits in memory, cut into smaller micro-batches."""
    model = prepared.model
    if type(model).train_step is not keras.Model.train_step:
        return None
    with blaming("data", "the first batch does not go through the model and its loss"):
        x, y, sample_weight = prepared.data.sample(max(prepared.run.fit.batch_size, 4))
        rows = int(rows_of(x))
        steps = min(prepared.optimizer.accumulation_steps, max(rows // 2, 2), rows)
        size = rows - rows % steps  # equal parts, so that no cause is of our own making
        x, y, sample_weight = keras.tree.map_structure(
            lambda column: None if column is None else column[:size], (x, y, sample_weight)
        )
        report = verify(model, x, y, steps, sample_weight)
    with blaming("compile", "the metrics do not fit the model and the data"):
        compat.build_for(model, (x, y, sample_weight))
    if report._weighing_error:
        raise ConfigError(
            "fit.weigh_batches", f"{report._weighing_error} Or set this key to false."
        )
    return report


def check(prepared: Prepared) -> None:
    report = _try_first_batch(prepared)
    print(describe(prepared))
    print(report or "The model has its own train_step, so its exactness was not checked.")


def _resolved(prepared: Prepared, folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The config with absolute paths, and the settings that a resumed run must share."""
    config = prepared.run.model_dump(mode="json", exclude_none=True)
    settings = dict(config)
    del settings["output_dir"]
    for key in ("model", "data", "output_dir"):
        if key != "output_dir":
            settings[key] = sources.identity(config[key], folder)
        if not sources.is_function(config[key]):
            config[key] = str(sources.located(config[key], folder))
    return config, settings


def train(prepared: Prepared, folder: Path, output: Output, resume: bool) -> None:
    report = _try_first_batch(prepared)
    config, settings = _resolved(prepared, folder)
    checkpointer = Checkpointer(prepared, output, settings)
    plan = describe(prepared)
    saved = output.read_checkpoint() if resume else None
    changes = checkpointer.resume(*saved) if saved else []
    done = len(checkpointer.history)
    print(plan)
    if report and not report.exact:
        print(report)
    if saved:
        print("; ".join([f"Resuming after epoch {done}", *changes]) + ".")
        output.clear((MODEL, PLOT))
    else:
        print("There is no checkpoint, so the run starts from the beginning.\n" * resume, end="")
        output.clear()
        checkpointer.save([])
    del saved
    output.write_config(config)
    sys.stdout.flush()

    fit = prepared.run.fit
    first = fit.epochs if checkpointer.stopped else done
    with warnings.catch_warnings():
        if first == fit.epochs:  # only the end of `fit` is left to do
            warnings.filterwarnings("ignore", "Training ended without", AccumulationWarning)
        prepared.model.fit(
            prepared.data.training,
            validation_data=prepared.data.validation,
            initial_epoch=first,
            epochs=fit.epochs,
            shuffle=fit.shuffle and prepared.data.keras_shuffles,
            steps_per_epoch=fit.steps_per_epoch,
            validation_steps=fit.validation_steps,
            validation_freq=fit.validation_freq,
            class_weight=fit.class_weight,
            callbacks=[*prepared.callbacks, checkpointer],
            verbose=(1 if sys.stdout.isatty() else 2) if fit.verbose is None else fit.verbose,
        )
    output.write_history(checkpointer.history)
    output.write_plot(checkpointer.history)
    with output.writing(MODEL) as path:
        prepared.model.save(path)
    print(f"Wrote {output.folder / MODEL}")
