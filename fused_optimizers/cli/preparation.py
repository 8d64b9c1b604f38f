"""From a valid config to a compiled model and its data. Nothing is written."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras

from .. import compat
from ..core.arguments import resolve_steps
from ..model.callbacks import AccumulationScheduler, FlushAtEpochEnd
from ..model.planning import plan
from ..model.weighing import weigh_batches
from ..optimizers.accumulating import Accumulating
from ..protocols import Model
from . import data, sources
from .errors import ConfigError, blaming
from .objects import Maker
from .schema import Run


@dataclass
class Prepared:
    # With every default that depends on the machine or the optimizer filled in.
    run: Run
    model: Model
    optimizer: Accumulating
    data: data.Data
    callbacks: list[Any]
    replicas: int


def prepare(run: Run, folder: Path, arrays: dict[str, Any] | None, replicas: int) -> Prepared:
    """`arrays` is the content of the .npz file, or `None` if the data comes from a function."""
    run = run.model_copy(deep=True)
    run.backend = keras.backend.backend()
    if run.distribute:
        run.distribute.devices = replicas
    keras.utils.set_random_seed(run.seed)
    if run.dtype_policy:
        keras.config.set_dtype_policy(run.dtype_policy)
    if arrays is None:
        load = sources.function("data", run.data, folder)
        with blaming("data", f"{run.data} failed"):
            result = load(run.fit.batch_size * replicas)
        arrays = data.from_function(result, run.data)
    batches = data.prepare(arrays, run, replicas)

    maker = Maker(folder)
    optimizer = _optimizer(run, maker, replicas)
    callbacks = _callbacks(run, maker, optimizer)
    model = _model(run, folder)
    if not model.built:
        with blaming("model", "cannot be built on the data"):
            model(keras.tree.map_structure(keras.ops.convert_to_tensor, batches.sample(1)[0]))
    settings = dict(run.compile) | {"optimizer": optimizer}
    settings["loss"] = maker.per_output("compile.loss", run.compile.loss, "loss")
    for name in ("metrics", "weighted_metrics"):
        metrics = maker.per_output(f"compile.{name}", settings[name], "metric")
        settings[name] = metrics if isinstance(metrics, list | dict | None) else [metrics]
    needs_loss = type(model).compute_loss is keras.Model.compute_loss
    if settings["loss"] is None and needs_loss and batches.sample(1)[1] is not None:
        raise ConfigError("compile.loss", "this key is required: the data has targets.")
    with blaming("compile"):
        model.compile(**settings)
        model.optimizer.build(model.trainable_variables)
    if run.fit.weigh_batches:
        with blaming("fit.weigh_batches"):
            weigh_batches(model)
    return Prepared(run, model, optimizer, batches, callbacks, replicas)


def _optimizer(run: Run, maker: Maker, replicas: int) -> Accumulating:
    cls, arguments = maker.optimizer(run.compile.optimizer)
    fit, key = run.fit, "compile.optimizer.config"
    given = [arguments.pop(n, None) for n in ("accumulation_steps", "gradient_accumulation_steps")]
    with blaming(key):
        steps = None if given == [None, None] else resolve_steps(*given)
    if fit.effective_batch_size is not None:
        with blaming("fit.effective_batch_size"):
            planned = plan(
                batch_size=fit.batch_size,
                effective_batch_size=fit.effective_batch_size,
                replicas=replicas,
            ).accumulation_steps
        if steps not in (None, planned):
            raise ConfigError(
                f"{key}.accumulation_steps",
                f"{steps} conflicts with fit.effective_batch_size={fit.effective_batch_size}, "
                f"which needs {planned}. Give only one of them.",
            )
        steps = planned
    if steps is None:
        raise ConfigError(
            "fit.effective_batch_size", "give this key, or the optimizer's accumulation_steps."
        )
    fit.effective_batch_size = steps * fit.batch_size * replicas
    with blaming(key):
        optimizer: Accumulating = cls(steps, **arguments)
    return optimizer


def _callbacks(run: Run, maker: Maker, optimizer: Accumulating) -> list[Any]:
    fit = run.fit
    callbacks = [maker.callback(f"fit.callbacks.{i}", c) for i, c in enumerate(fit.callbacks)]
    has_buffer = optimizer._window.has_buffer
    if any(isinstance(callback, FlushAtEpochEnd) for callback in callbacks):
        callbacks = [c for c in callbacks if not isinstance(c, FlushAtEpochEnd)]
        fit.flush_at_epoch_end = True
    fit.weigh_batches = has_buffer if fit.weigh_batches is None else fit.weigh_batches
    if fit.flush_at_epoch_end is None:
        fit.flush_at_epoch_end = has_buffer
    if not has_buffer and fit.flush_at_epoch_end:
        raise ConfigError(
            "fit.flush_at_epoch_end", "with buffer: false, no short window can be applied."
        )
    if not has_buffer and any(isinstance(c, AccumulationScheduler) for c in callbacks):
        raise ConfigError("fit.callbacks", "with buffer: false, k cannot change inside a window.")
    return [FlushAtEpochEnd()] * fit.flush_at_epoch_end + callbacks


def _model(run: Run, folder: Path) -> Model:
    with blaming("model", f"cannot load {run.model}"):
        if sources.is_function(run.model):
            model = sources.function("model", run.model, folder)()
        elif run.model.lower().endswith(".json"):
            config = json.loads(sources.located(run.model, folder).read_bytes())
            config.pop("compile_config", None)
            model = keras.saving.deserialize_keras_object(config, safe_mode=True)
        else:
            path = sources.located(run.model, folder)
            model = keras.saving.load_model(path, compile=False, safe_mode=True)
    if not isinstance(model, keras.Model):
        raise ConfigError("model", f"{run.model} gives {type(model).__name__}, not a Keras model.")
    if run.dtype_policy and not sources.is_function(run.model):
        _set_policy(model, keras.dtype_policies.get(run.dtype_policy))
    return model


def _set_policy(model: Model, policy: Any) -> None:
    """A saved layer carries its own policy, so the global one does not reach it."""
    for layer in compat.all_layers(model):
        own = layer.dtype_policy
        if isinstance(layer, keras.layers.InputLayer) or "float" not in own.compute_dtype:
            continue
        if own.variable_dtype != policy.variable_dtype or own.quantization_mode:
            raise ConfigError(
                "dtype_policy",
                f"the layer '{layer.name}' was saved as {own.name}, and {policy.name} needs other "
                "weights. Use a mixed policy, or build the model in a function.",
            )
        layer.dtype_policy = policy
