"""Run a model's training pass, record what it computes, and leave no trace."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops

from ... import compat
from ...core.micro_batch import is_overwritten
from ...protocols import Model, Tensor, Variable
from ...shadowing import shadowed
from ..frameworks import framework
from ..loss_terms import Term, added_losses, rows_of, watching
from ..seam import counter_of

Batch = tuple[Any, Any, Any]


def as_array(tensor: Any) -> np.ndarray:
    return np.asarray(ops.convert_to_numpy(tensor)).astype("float64")


def take_rows(structure: Any, rows: slice, total: int) -> Any:
    """Cut every tensor that has `total` rows, and its mask."""

    def cut(leaf: Any) -> Any:
        if not (ops.is_tensor(leaf) and len(leaf.shape) and leaf.shape[0] == total):
            return leaf
        part, mask = leaf[rows], compat.mask_of(leaf)
        if mask is not None:
            compat.set_mask(part, mask[rows])
        return part

    return keras.tree.map_structure(cut, structure)


@contextmanager
def restoring(variables: list[Variable]) -> Iterator[Callable[[list[Variable]], None]]:
    """Put the variables back at the end. Gives a function that puts some of them back at once."""
    values = {id(variable): np.array(variable.numpy()) for variable in variables}

    def restore(some: list[Variable]) -> None:
        for variable in some:
            variable.assign(values[id(variable)])

    try:
        yield restore
    finally:
        restore(variables)


@contextmanager
def untouched(model: Model) -> Iterator[Callable[[], None]]:
    """Put back the weights, moving statistics, metrics and every seed.

    Gives a function that puts the weights back at once, and lets the seeds run on.
    """
    seed, metrics = compat.global_seed_state(), model.metrics_variables
    with (
        framework.keeping_random_state(),
        framework.full_precision(),
        restoring([*model.variables, *metrics, seed]) as restore,
    ):
        try:
            yield partial(restore, model.weights)
        finally:
            known = set(map(id, metrics))
            for metric in model.metrics:  # the loss makes each output's tracker at its first call
                if any(id(variable) not in known for variable in metric.variables):
                    metric.reset_state()


def noise_layers(model: Model) -> list[Any]:
    """The layers that draw random numbers and can be told not to."""
    return [
        layer
        for layer in compat.all_layers(model)
        if compat.draws_noise(layer)
        and compat.takes_training(layer)
        and any(getattr(layer, name, 1) for name in _strengths(layer))
        and not layer.non_trainable_weights  # it holds statistics that `training` steers too
    ]


def _strengths(layer: Any) -> list[str]:
    """The attributes that say how much noise the layer makes. A made-up one if it has none."""
    names = ("rate", "dropout", "recurrent_dropout", "stddev")
    return [name for name in names if isinstance(getattr(layer, name, None), int | float)] or [""]


@contextmanager
def silenced(layers: list[Any]) -> Iterator[None]:
    def quietly(call: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        return call(*arguments, **keywords | {"training": False})

    with ExitStack() as stack:
        for layer in layers:
            # Recurrent layers draw their cells' masks without calling the cells.
            rates: dict[str, Any] = {
                n: 0.0 for n in ("dropout", "recurrent_dropout") if n in _strengths(layer)
            }
            stack.enter_context(shadowed(layer, **rates or {"call": partial(quietly, layer.call)}))
        yield


@dataclass
class Call:
    """One call of one layer."""

    layer: Any
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


@dataclass
class Pass:
    """The forward pass of one batch."""

    rows: int
    terms: list[Term]
    added_loss: float
    # What the optimizer would be told under the model's present set-up.
    weight: float
    weighing_error: str | None
    calls: list[Call]


def forward(model: Model, batch: Batch, record_calls: bool = False) -> Pass:
    x, y, sample_weight = batch
    calls: list[Call] = []
    terms: list[Term] = []

    def recorded(layer: Any, call: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        output = call(*arguments, **keywords)
        calls.append(Call(layer, arguments, keywords))
        return output

    with ExitStack() as stack:
        for layer in compat.all_layers(model) if record_calls else ():
            stack.enter_context(shadowed(layer, call=partial(recorded, layer, layer.call)))
        y_pred = compat.training_call(model, x)

    def loss(*_: Any) -> Tensor:
        return compat.training_loss(model, x, y, y_pred, sample_weight)

    with watching(model, terms.append):
        loss()
    added = sum(float(as_array(value).sum()) for value in added_losses(model))
    weight, error = None, None
    if counter := counter_of(model):
        try:
            weight = counter.weight(terms, x, y, y_pred, sample_weight)
        except ValueError as refusal:
            error = str(refusal)
    weight = 1.0 if weight is None else float(as_array(weight))
    return Pass(int(rows_of(x)), terms, added, weight, error, calls)


def gradient(model: Model, batch: Batch) -> Iterator[np.ndarray]:
    """The gradient of the training loss, one variable's at a time. float8 scales have none."""
    parts = framework.model_gradients(model, *batch)[::-1]
    for variable in model.trainable_variables:
        part, dtype = parts.pop(), "float64" if variable.dtype == "float64" else "float32"
        if is_overwritten(variable):
            continue
        if part is None:
            yield np.zeros(tuple(variable.shape), dtype)
        else:
            yield np.asarray(ops.convert_to_numpy(part), dtype)
