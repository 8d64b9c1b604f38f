"""Run a model's real `train_step` with its updates held back, and record what it computes."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops

from ... import compat
from ...backends import Runner, autodiff, backend
from ...backends.base.loop import Tensors, has_rows, wide_dtype
from ...backends.base.step import Execution, WithoutAssignments
from ...optimizers.conversion import find_all
from ...protocols import Model
from ...shadowing import shadowed
from .. import members
from ..loss_terms import Term, added_losses, rows_of, watching
from ..splitting import arrays

Batch = tuple[Any, Any, Any]


@dataclass
class Update:
    """One call of an optimizer."""

    # Each variable's gradient, made as it is asked for, with its place. float8 scales have none.
    gradients: Iterator[tuple[int, np.ndarray]]
    weight: float
    sums: bool


def as_array(tensor: Any) -> np.ndarray:
    return np.asarray(ops.convert_to_numpy(tensor)).astype("float64")


def take_rows(structure: Any, rows: Any, total: int) -> Any:
    """Cut every tensor that has `total` rows, and its mask."""

    def cut(leaf: Any) -> Any:
        if not (ops.is_tensor(leaf) and len(leaf.shape) and leaf.shape[0] == total):
            return leaf
        part, mask = leaf[rows], compat.mask_of(leaf)
        if mask is not None:
            compat.set_mask(part, mask[rows])
        return part

    return keras.tree.map_structure(cut, structure)


def execution_of(model: Model, batch: Batch) -> Execution:
    packed = keras.utils.pack_x_y_sample_weight(*batch)
    return Execution(lambda function: function(), [packed], Runner.state_of(model))


def build(model: Model, step: Callable[..., Any], batch: Batch, is_own: bool) -> None:
    """All that `fit` would build, but for the optimizer's state."""
    # A model with its own step need not have a `call`.
    with suppress(*[Exception] * is_own), ExitStack() as stack:
        for optimizer in members.optimizers_of(model):
            stack.enter_context(shadowed(optimizer, build=lambda *_: None))
        compat.build_for(model, batch)
    if Runner.is_eager() and not all(layer.built for layer in compat.all_layers(model)[1:]):

        def building(*arguments: Any) -> None:
            # Keras gives new weights their values only after the block, so they have no gradient.
            with suppress(Exception), WithoutAssignments():
                step(*arguments)

        run(model, building, batch, lambda _: None)


def run(
    model: Model, step: Callable[..., Any], batch: Batch, receive: Callable[[Update], None]
) -> Any:
    """Returns the step's logs. Its state passes on to the model, as in training."""

    def hand_over(sums: bool, tensors: Tensors) -> None:
        weight = float(as_array(tensors.pop(-1, 1.0)))
        gradients = (
            (place, np.asarray(ops.convert_to_numpy(backend.dense(x)), wide_dtype(x)))
            for place, x in sorted(tensors.items())
        )
        receive(Update(gradients, weight, sums))

    def update(optimizer: Any, gradients: list[Any], variables: Any, weight: Any = None) -> None:
        ours = find_all(optimizer)
        if weight is None and ours and (source := ours[0]._window.weight_source()):
            weight = source()
        variables = list(variables or model.trainable_variables)
        ranges = {i for i, v in enumerate(variables) if compat.is_overwritten(v)}
        ranges = ranges if len(variables) == len(gradients) else set()
        tensors = {i: g for i, g in enumerate(gradients) if g is not None and i not in ranges}
        tensors |= {} if weight is None else {-1: ops.convert_to_tensor(weight)}
        Runner.export(tensors, partial(hand_over, any(o.reduction == "sum" for o in ours)))

    def held_back(*arguments: Any) -> Any:
        # A loss that is watched cannot change the sample weights, which the next run needs too.
        with members.updates_replaced(model, update), watching(model, lambda _: None):
            return step(*arguments)

    execution = execution_of(model, batch)
    with ExitStack() as stack:
        stack.enter_context(compat.pinning_no_state(model))  # only `fit` records the shardings
        for optimizer in members.optimizers_of(model):  # a large scale is meant to overflow
            stack.enter_context(shadowed(optimizer, scale_loss=lambda loss: loss))
            stack.enter_context(compat.as_if_built(optimizer, model.trainable_variables))
        result = Runner.call_eagerly(model, held_back, *execution.arguments(execution.batches[0]))
    return Runner.logs_of(model, result)


def inputs_of_calls(model: Model, step: Callable[..., Any], batch: Batch) -> list[np.ndarray]:
    """The arrays with the batch's rows that the step gives its outermost layers."""
    inputs: list[np.ndarray] = []
    rows, depth = int(rows_of(batch)), 0

    def receive(found: Tensors) -> None:
        inputs.extend(map(ops.convert_to_numpy, found.values()))

    def call(stock: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        nonlocal depth
        given = arrays.unpack((arguments, keywords), "")[1].items()
        if not depth and not compat.is_symbolic():
            dense = {k: x for k, x in given if autodiff.is_dense(x) and has_rows(x)}
            Runner.export({k: x for k, x in dense.items() if x.shape[0] == rows}, receive)
        depth += 1
        outputs = stock(*arguments, **keywords)
        depth -= 1
        return outputs

    def recorded(*arguments: Any) -> Any:
        with ExitStack() as stack:
            for layer in members.layers_in(members.roots_of(model)):
                stack.enter_context(compat.wrap_call(layer, call))
            return step(*arguments)

    run(model, recorded, batch, lambda _: None)
    return inputs


@dataclass
class Losses:
    """What Keras's own `compute_loss` makes of one batch."""

    rows: int
    terms: list[Term]
    added: float


def losses(model: Model, batch: Batch) -> Losses:
    x, y, sample_weight = batch
    terms: list[Term] = []
    y_pred = compat.training_call(model, x)
    with watching(model, terms.append):
        compat.training_loss(model, x, y, y_pred, sample_weight)
    added = sum(float(as_array(value).sum()) for value in added_losses(model))
    return Losses(int(rows_of(x)), terms, added)
