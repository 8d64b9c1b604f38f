"""Open Keras 2 `.h5` files that hold keras-gradient-accumulation's `AdamAccumulated`."""

import json
import os
import shutil
import tempfile
import warnings
from typing import Any

import h5py
import keras
import numpy as np

from .. import compat
from ..protocols import Model
from ..warnings import AccumulationWarning
from .adam import AdamAccumulated


def load_legacy_model(
    path: str | os.PathLike[str], custom_objects: dict[str, Any] | None = None
) -> Model:
    """Load a Keras 2 model trained with keras-gradient-accumulation, ready for `fit`.

    The optimizer's settings, update count and moments are converted. That package saved no
    gradient buffer, so the micro-batches of an open window are lost, with a warning.

    Args:
        path: The `.h5` file that `model.save` wrote.
        custom_objects: Custom layers, losses and metrics, as for `keras.saving.load_model`.
    """
    with h5py.File(path, "r") as file:
        training = json.loads(file.attrs.get("training_config", "{}"))
        found = training.get("optimizer_config", {}).get("class_name")
        if found != "AdamAccumulated":
            raise ValueError(
                f"Expected a Keras 2 model compiled with AdamAccumulated in {path}; found "
                f"{found or 'no optimizer'}. Open other files with `keras.saving.load_model`."
            )
        state = compat.legacy_optimizer_weights(file) if "optimizer_weights" in file else []
    model = _load_layers(path, custom_objects)
    optimizer = _optimizer(training["optimizer_config"]["config"])
    with keras.saving.custom_object_scope(custom_objects or {}):
        model.compile(
            optimizer,
            loss=_deserialized(training["loss"], keras.losses),
            loss_weights=training.get("loss_weights"),
            metrics=_deserialized(training.get("metrics") or None, keras.metrics),
            weighted_metrics=_deserialized(training.get("weighted_metrics") or None, keras.metrics),
        )
    optimizer.build(model.trainable_variables)
    if state:
        _restore(optimizer, state, path)
    return model


def _load_layers(path: str | os.PathLike[str], custom_objects: dict[str, Any] | None) -> Model:
    with tempfile.TemporaryDirectory() as folder:
        repaired = shutil.copyfile(path, os.path.join(folder, "model.h5"))
        with h5py.File(repaired, "r+") as file:
            config = json.loads(file.attrs["model_config"], object_hook=_with_input_layer)
            file.attrs["model_config"] = json.dumps(config)
        return keras.saving.load_model(repaired, custom_objects, compile=False)


def _with_input_layer(node: dict[str, Any]) -> dict[str, Any]:
    """Add an input layer. Keras 3 would take a `batch_input_shape` for the `input_shape`."""
    if node.get("class_name") == "Sequential":
        layers = node["config"]["layers"]
        first = layers[0]["config"]
        if layers[0]["class_name"] != "InputLayer" and "batch_input_shape" in first:
            inputs = {
                "batch_input_shape": first.pop("batch_input_shape"),
                "dtype": first.get("dtype"),
            }
            layers.insert(0, {"class_name": "InputLayer", "config": inputs})
    return node


def _optimizer(saved: dict[str, Any]) -> AdamAccumulated:
    # That class's moments are those of gradient / k, so its epsilon weighs k times as much.
    # Its `decay` counts micro-batches.
    config, steps = dict(saved), saved["accumulation_steps"]
    config["epsilon"] = (config.get("epsilon") or keras.config.epsilon()) * steps
    config["decay"] = config.get("decay", 0.0) * steps
    return AdamAccumulated(**config)


def _deserialized(saved: Any, module: Any) -> Any:
    """Make Keras 2's losses or metrics from their names or configs, alone or by output."""
    if isinstance(saved, list):
        return [_deserialized(item, module) for item in saved]
    if isinstance(saved, dict) and "class_name" in saved:
        config = dict(saved["config"])
        if config.get("reduction") == "auto":
            del config["reduction"]
        return module.get({"class_name": saved["class_name"], "config": config})
    if isinstance(saved, dict):
        return {output: _deserialized(item, module) for output, item in saved.items()}
    return keras.saving.get_registered_object(saved) or saved if saved else saved


def _restore(optimizer: AdamAccumulated, state: list[np.ndarray], path: Any) -> None:
    """Assign a state of `[micro-batches, m..., v..., vhat...]`. Only amsgrad uses its vhat."""
    shapes = [tuple(variable.shape) for variable in compat.model_variables(optimizer)]
    expected = [(), *shapes, *shapes, *(shapes if optimizer.amsgrad else [(1,)] * len(shapes))]
    found = [array.shape for array in state]
    if found != expected:
        raise ValueError(
            f"Expected optimizer weights of shapes {expected} in {path}; found {found}."
        )
    steps, count = optimizer.accumulation_steps, len(shapes)
    updates, pending = divmod(int(state[0]), steps)
    optimizer.iterations.assign(updates)
    scales = {"momentums": steps, "velocities": steps**2}
    scales |= {"velocity_hats": steps**2} if optimizer.amsgrad else {}
    for group, (kind, scale) in enumerate(scales.items()):
        for i, slot in enumerate(compat.slots(optimizer, kind)):
            slot.assign(state[1 + group * count + i] * scale)
    if pending:
        warnings.warn(
            f"{path} was saved {pending} micro-batches into a window, and its format holds no "
            f"gradient buffer. Those are lost: training continues after update {updates}.",
            AccumulationWarning,
            stacklevel=3,
        )
