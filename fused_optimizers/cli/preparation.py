"""From a valid config to a compiled model and its data. Nothing is written."""

import itertools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras

from .. import compat
from ..core.arguments import resolve_steps
from ..core.planning import plan
from ..model.callbacks import AccumulationScheduler, FlushAtEpochEnd
from ..model.hooks import hooks_of, weigh_batches
from ..model.update_logger import UpdateLogger
from ..optimizers.accumulating import Accumulating
from ..protocols import Model
from ..splitting.api import split_batches
from . import data, sources
from .devices import Machine
from .errors import ConfigError, blaming, pick
from .objects import Builder, require_all
from .schema import Call, Run, calls_in


@dataclass
class Prepared:
    # With every default that depends on the machine or the optimizer filled in.
    run: Run
    model: Model
    optimizer: Accumulating
    data: data.Data
    # All that `fit` gets, and those of the config by their keys.
    callbacks: list[Any]
    named_callbacks: dict[str, Any]
    machine: Machine

    @property
    def replicas(self) -> int:
        return self.machine.replicas


def prepare(run: Run, folder: Path, machine: Machine) -> Prepared:
    run, replicas = run.model_copy(deep=True), machine.replicas
    run.backend = keras.backend.backend()
    if run.distribute:
        run.distribute.devices = replicas
    keras.utils.set_random_seed(run.seed)
    if run.dtype_policy:
        keras.config.set_dtype_policy(run.dtype_policy)

    # What is quick comes first: loading the data and the model may take minutes.
    builder = Builder(folder)
    for key, call in calls_in(run):
        function, arguments = builder.resolve(key, call)
        if key == "model":
            require_all(key, call, function, arguments)
    optimizer = _optimizer(run, builder, replicas)
    keys = (f"fit.callbacks.{i}" for i in itertools.count())
    named = {key: builder.callback(key, c) for key, c in zip(keys, run.fit.callbacks, strict=False)}
    callbacks = _callbacks(run, list(named.values()), optimizer)
    settings = dict(run.compile) | {"optimizer": optimizer}
    settings["loss"] = builder.per_output("compile.loss", run.compile.loss, "loss")
    for name in ("metrics", "weighted_metrics"):
        metrics = builder.per_output(f"compile.{name}", settings[name], "metric")
        settings[name] = metrics if isinstance(metrics, list | dict | None) else [metrics]

    batches = data.load(run, folder, replicas)
    model = _model(run, folder)
    if not model.built:
        with blaming("model", "cannot be built on the data"):
            model(data.as_model_takes(model, batches.sample(1))[0])
    with blaming("compile"):
        model.compile(**settings)
        model.optimizer.build(model.trainable_variables)
    if not model.trainable_variables:
        raise ConfigError("model", "it has no trainable weights.")
    _weigh_and_split(run, model)
    return Prepared(run, model, optimizer, batches, callbacks, named, machine)


def _has_windows(optimizer: Accumulating, callbacks: list[Any]) -> bool:
    """Tell whether an update may span several steps."""
    is_scheduled = any(isinstance(callback, AccumulationScheduler) for callback in callbacks)
    return optimizer.accumulation_steps > 1 or is_scheduled


def _is_mirrored(run: Run) -> bool:
    """Tell whether each replica computes a loss of its own."""
    return run.distribute is not None and run.distribute.strategy == "mirrored"


def _weigh_and_split(run: Run, model: Model) -> None:
    fit, is_split = run.fit, bool(run.fit.micro_batch_size)
    if fit.weigh_batches is False and (hooks := hooks_of(model)):
        hooks.weighs_unasked = False
    elif fit.weigh_batches or (_is_mirrored(run) if is_split else fit.count):
        with blaming("fit.weigh_batches"):
            weigh_batches(model, fit.count)
    if fit.micro_batch_size:
        with blaming("fit.micro_batch_size"):
            split_batches(
                model,
                fit.micro_batch_size,
                whole_batch_loss=fit.whole_batch_loss,
                batch_norm_passes=fit.batch_norm_passes or "exact",
                count=fit.count,
                memory_limit=int(fit.memory_limit) if fit.memory_limit else None,
                recompute=_blocks(model, fit.recompute or False),
                positions=fit.positions,
                trim_padding=bool(fit.trim_padding),
            )


def _blocks(model: Model, names: bool | list[str]) -> bool | list[Any]:
    if isinstance(names, bool):
        return names
    layers = compat.all_layers(model)[1:]
    names = [pick("fit.recompute", x, {layer.name for layer in layers}, "layer") for x in names]
    return [layer for layer in layers if layer.name in names]


def _optimizer(run: Run, builder: Builder, replicas: int) -> Accumulating:
    cls, arguments = builder.optimizer(run.compile.optimizer)
    fit, rows = run.fit, data.step_rows(run, replicas)
    key = (
        f"compile.optimizer.{'arguments' if isinstance(run.compile.optimizer, Call) else 'config'}"
    )
    if rows % replicas and keras.backend.backend() == "jax":
        raise ConfigError(
            "fit.batch_size", f"JAX cannot split {rows} evenly over {replicas} devices."
        )
    given = [arguments.pop(n, None) for n in ("accumulation_steps", "gradient_accumulation_steps")]
    with blaming(key):
        steps = None if given == [None, None] else resolve_steps(*given)
    if fit.effective_batch_size is not None:
        with blaming("fit.effective_batch_size"):
            planned = plan(
                batch_size=fit.batch_size,
                effective_batch_size=fit.effective_batch_size,
                replicas=rows // fit.batch_size,
            ).accumulation_steps
        if steps not in (None, planned):
            raise ConfigError(
                f"{key}.accumulation_steps",
                f"{steps} conflicts with fit.effective_batch_size={fit.effective_batch_size}, "
                f"which needs {planned}. Give only one of them.",
            )
        if fit.whole_batch_loss and planned > 1 and steps is None:
            raise ConfigError(
                "fit.whole_batch_loss",
                f"the loss would see fit.batch_size={fit.batch_size} rows, not "
                f"fit.effective_batch_size={fit.effective_batch_size}. Make them equal, or give "
                "the optimizer's accumulation_steps if that is what you want.",
            )
        steps = planned
    if steps is None and not fit.micro_batch_size:
        raise ConfigError(
            "fit.effective_batch_size",
            "give this key, fit.micro_batch_size, or the optimizer's accumulation_steps.",
        )
    fit.effective_batch_size = (steps or 1) * rows
    with blaming(key):
        optimizer: Accumulating = cls(steps or 1, **arguments)
    return optimizer


def _callbacks(run: Run, callbacks: list[Any], optimizer: Accumulating) -> list[Any]:
    fit, has_buffer = run.fit, optimizer._window.has_buffer
    if any(isinstance(callback, FlushAtEpochEnd) for callback in callbacks):
        callbacks = [c for c in callbacks if not isinstance(c, FlushAtEpochEnd)]
        fit.flush_at_epoch_end = True
    if fit.micro_batch_size and has_buffer and fit.weigh_batches is False and not _is_mirrored(run):
        raise ConfigError(
            "fit.weigh_batches", "fit.micro_batch_size always weighs. Leave this out."
        )
    if fit.micro_batch_size and not has_buffer and _has_windows(optimizer, callbacks):
        raise ConfigError(
            "fit.micro_batch_size",
            "with buffer: false, fit.batch_size must be the whole fit.effective_batch_size.",
        )
    if not has_buffer:
        fit.weigh_batches = bool(fit.weigh_batches)
        fit.flush_at_epoch_end = bool(fit.flush_at_epoch_end)
    optimizer.carry_over |= fit.flush_at_epoch_end is False
    if not has_buffer and fit.flush_at_epoch_end:
        raise ConfigError(
            "fit.flush_at_epoch_end", "with buffer: false, no short window can be applied."
        )
    if not has_buffer and any(isinstance(c, AccumulationScheduler) for c in callbacks):
        raise ConfigError("fit.callbacks", "with buffer: false, k cannot change inside a window.")
    if optimizer.track_statistics and not any(isinstance(c, UpdateLogger) for c in callbacks):
        callbacks = [*callbacks, UpdateLogger()]
    return [FlushAtEpochEnd()] * bool(fit.flush_at_epoch_end) + callbacks


def _model(run: Run, folder: Path) -> Model:
    name = run.model.function if isinstance(run.model, Call) else run.model
    with blaming("model", f"cannot load {name}"):
        if isinstance(run.model, Call):
            model = Builder(folder).build("model", run.model)
        elif sources.is_function(name):
            model = sources.function("model", name, folder)()
        elif name.lower().endswith(".json"):
            config = json.loads(sources.located(name, folder).read_bytes())
            config.pop("compile_config", None)
            model = keras.saving.deserialize_keras_object(config, safe_mode=True)
        else:
            path = sources.located(name, folder)
            model = keras.saving.load_model(path, compile=False, safe_mode=True)
    if not isinstance(model, keras.Model):
        raise ConfigError("model", f"{name} gives {type(model).__name__}, not a Keras model.")
    if run.dtype_policy and not sources.is_function(name):
        _set_policy(model, keras.dtype_policies.get(run.dtype_policy))
    return model


def _set_policy(model: Model, policy: Any) -> None:
    """Set each layer's policy. A saved layer has its own, which the global one does not change."""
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
