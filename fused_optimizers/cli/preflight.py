"""Find now what would otherwise stop the run after its first steps, or at its end."""

import json
import warnings
from collections.abc import Callable
from pathlib import Path
from string import Formatter
from typing import Any

import keras

from .. import compat
from ..model import rollback
from ..model.update_logger import UpdateLogger, logs_of
from ..shadowing import wrapped
from ..verification.comparison import Report, verify
from . import data
from .data import as_list, map_columns
from .errors import ConfigError, blaming, nearest
from .output import require_writable
from .preparation import Prepared

_FAILS = "the first batch does not go through the model and its loss"
# What Keras's callbacks add to an epoch's logs.
_ADDED_LOGS: dict[type, tuple[str, ...]] = {
    keras.callbacks.LearningRateScheduler: ("learning_rate",),
    keras.callbacks.ReduceLROnPlateau: ("learning_rate",),
}


def run(prepared: Prepared, output_dir: Path) -> Report | None:
    """Raise for a fault. Returns the report of `verify`, if that could be run."""
    model = prepared.model
    with blaming("data", _FAILS):
        sample = data.as_model_takes(model, prepared.data.sample(1))
    _check_targets(prepared, *sample[1:])
    _check_classes(prepared, sample[0])
    report, fit = None, prepared.run.fit
    if fit.recompute or fit.positions:  # `verify` runs rows unsplit, and not even one may fit
        with blaming("data", _FAILS), rollback.restoring(model):
            rows = data.as_model_takes(model, prepared.data.sample(prepared.replicas))
            keras.Model.test_on_batch(model, *rows)
    else:
        report = _verify(prepared)
    if prepared.data.validation is not None:
        _try_validation(prepared, sample)
    for key, callback in prepared.named_callbacks.items():
        _check_callback(prepared, key, callback, output_dir)
    # The real saving gives the warnings.
    with blaming("model", "it could not be saved"), warnings.catch_warnings(action="ignore"):
        json.dumps(keras.saving.serialize_keras_object(model))
    return report


def _is_stock(model: Any, *methods: str) -> bool:
    return all(getattr(type(model), name) is getattr(keras.Model, name) for name in methods)


def _check_targets(prepared: Prepared, y: Any, sample_weight: Any) -> None:
    run, model = prepared.run, prepared.model
    if run.compile.loss is None and y is not None and _is_stock(model, "compute_loss"):
        raise ConfigError("compile.loss", "this key is required: the data has targets.")
    if run.compile.loss and y is None and _is_stock(model, "compute_loss", "train_step"):
        raise ConfigError("data", "compile.loss needs targets, and the data has no array 'y'.")
    if run.fit.class_weight and sample_weight is not None:
        raise ConfigError(
            "fit.class_weight", "the batches have a sample_weight too. Give only one of them."
        )
    if run.fit.class_weight and (y is None or keras.tree.is_nested(y)):
        raise ConfigError("fit.class_weight", "this needs data with one array 'y'.")


def _check_classes(prepared: Prepared, x: Any) -> None:
    """Refuse more classes than outputs, which on JAX or a GPU give a wrong loss and no error."""
    model, classes = prepared.model, getattr(prepared.data.training, "class_names", ())
    if not (classes and "crossentropy" in str(getattr(model.loss, "name", model.loss))):
        return
    with blaming("data", _FAILS), rollback.restoring(model):
        outputs = keras.tree.flatten(model(x))[0].shape[-1]
    if len(classes) > max(outputs, 2):
        raise ConfigError(
            "data",
            f"it has {len(classes)} class folders ({', '.join(classes):.300}), and the model has "
            f"outputs for {max(outputs, 2)}.",
        )


def _blaming_the_metrics(compute: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    with blaming("compile", "the metrics do not fit the model and the data"):
        return compute(*arguments, **keywords)


def _verify(prepared: Prepared) -> Report | None:
    """Run `verify` on as many rows as fit in memory. One row finds errors, but gives no report."""
    model, fit, steps = prepared.model, prepared.run.fit, prepared.optimizer.accumulation_steps
    fitting = fit.batch_size
    if size := fit.micro_batch_size:
        fitting = 1 if size == "auto" else size
        steps = max(steps * fit.batch_size // fitting, 2)
    with blaming("data", _FAILS), wrapped(model, "compute_metrics", _blaming_the_metrics):
        batch = prepared.data.sample(fitting)
        rows = len(keras.tree.flatten(batch[0])[0])
        steps = min(steps, max(rows // 2, 2), rows)
        # Equal parts, so that no cause is of our own making.
        batch = data.first_rows(batch, rows - rows % steps)
        x, y, sample_weight = map_columns(as_list, batch)
        report = verify(model, x, y, steps, sample_weight)
    if report._weighing_error and size:
        raise ConfigError(
            "fit.micro_batch_size", f"{report._weighing_error} Here, that is fit.whole_batch_loss."
        )
    if report._weighing_error:
        raise ConfigError(
            "fit.weigh_batches", f"{report._weighing_error} Or set this key to false."
        )
    return report if rows > 1 else None


def _form(batch: data.Batch) -> str:
    def of(column: Any) -> str:
        shape = ", ".join(map(str, ["rows", *column.shape[1:]]))
        return f"{keras.backend.standardize_dtype(column.dtype)}[{shape}]"

    forms = zip(("x", "y", "sample_weight"), map_columns(of, batch), strict=True)
    return ", ".join(f"{name}={form}" for name, form in forms if form is not None)


def _try_validation(prepared: Prepared, training: data.Batch) -> None:
    """Run one validation batch if its form is not training's. Each run costs a compilation."""
    model = prepared.model
    with blaming("data", "the validation data does not go through the model and its loss"):
        first = data.first_batch(prepared.data.validation)
        batch = data.as_model_takes(model, data.first_rows(first, prepared.replicas))
    if _form(batch) != _form(training):
        forms = f"the validation data has {_form(batch)} for training's {_form(training)}"
        with blaming("data", f"{forms}, and does not go through"), rollback.restoring(model):
            keras.Model.test_on_batch(model, *batch)


def _check_callback(prepared: Prepared, key: str, callback: Any, output_dir: Path) -> None:
    model = prepared.model
    if isinstance(callback, keras.callbacks.CSVLogger) and "://" not in callback.filename:
        path = Path(callback.filename).resolve()
        if not (path.parent.is_dir() or path.parent == output_dir):
            raise ConfigError(key, f"there is no folder {path.parent} for its file.")
        if path.is_dir():
            raise ConfigError(key, f"{path} is a folder, and it needs a file.")
        if not path.exists():
            require_writable(key, path.parent)
    if isinstance(callback, keras.callbacks.TensorBoard):
        require_writable(key, Path(callback.log_dir))
    if isinstance(callback, keras.callbacks.ModelCheckpoint):
        require_writable(key, Path(callback.filepath).parent)
    if _is_stock(model, "train_step", "test_step"):  # others' metrics are not built yet
        with blaming(key):
            compat.find_direction(callback, model)
            if type(callback) is keras.callbacks.ModelCheckpoint:
                _check_placeholders(prepared, key, callback)


def _check_placeholders(prepared: Prepared, key: str, checkpoint: Any) -> None:
    earlier = prepared.callbacks[: prepared.callbacks.index(checkpoint)]
    if not all(type(c).__module__.startswith(("keras.", "fused_optimizers.")) for c in earlier):
        return  # the user's own may add any key
    model, fit = prepared.model, prepared.run.fit
    names = list(model.get_metrics_result())
    logs: dict[str, float] = dict.fromkeys(names, 0.0) | {"epoch": 1}
    logs |= {name: 0.0 for c in earlier for name in _ADDED_LOGS.get(type(c), ())}
    if any(isinstance(callback, UpdateLogger) for callback in prepared.callbacks):
        logs |= logs_of(prepared.optimizer)
    if checkpoint.save_freq != "epoch":
        logs["batch"] = 1
    elif prepared.data.validation is not None and fit.validation_freq == 1:
        logs |= {f"val_{name}": 0.0 for name in names}
    for _, name, _, _ in Formatter().parse(checkpoint.filepath):
        if name is not None and name not in logs:
            raise ConfigError(
                key,
                f"its filepath has {{{name}}}, which is not in the logs each time that it saves. "
                f"They have {', '.join(logs)}. {nearest(name, logs)}",
            )
    checkpoint.filepath.format(**logs)
