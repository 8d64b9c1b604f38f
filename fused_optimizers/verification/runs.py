"""Run a model's real `train_step` with its updates held back, and record what it computes."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops

from .. import compat
from ..backends import Runner, backend
from ..backends.base.step import Execution, WithoutAssignments
from ..backends.base.tensors import Tensors, wide_dtype
from ..model import members
from ..model.loss_terms import watching
from ..optimizers.conversion import find_all
from ..protocols import Model
from ..shadowing import shadowed

Batch = tuple[Any, Any, Any]


@dataclass
class OptimizerCall:
    """Holds what the step gave an optimizer in one call."""

    # Each variable's gradient, made as it is asked for, with its place. float8 scales have none.
    gradients: Iterator[tuple[int, np.ndarray]]
    names: list[str]
    weight: float
    sums: bool


def as_array(tensor: Any) -> np.ndarray:
    return np.asarray(ops.convert_to_numpy(tensor)).astype("float64")


def execution_of(model: Model, batch: Batch) -> Execution:
    packed = keras.utils.pack_x_y_sample_weight(*compat.own_copy(batch))
    return Execution(lambda function: function(), [packed], Runner.state_of(model))


def build(model: Model, step: Callable[..., Any], batch: Batch, is_own: bool) -> None:
    """Build all that `fit` would, except the optimizer's state."""
    # Keras raises these for a model without a `call`, which one with its own step need not have.
    unbuildable = (RuntimeError, ValueError, NotImplementedError) if is_own else ()
    with suppress(*unbuildable), ExitStack() as stack:
        for optimizer in members.optimizers_of(model):
            stack.enter_context(shadowed(optimizer, build=lambda *_: None))
        compat.build_for(model, batch)
    if Runner.is_eager() and not all(layer.built for layer in compat.all_layers(model)[1:]):

        def building(*arguments: Any) -> None:
            # Keras gives new weights their values only after the block, so the step fails when it
            # asks for their gradients. Any other fault comes back in the run that follows.
            with (
                suppress(RuntimeError, ValueError, TypeError, AttributeError),
                WithoutAssignments(),
            ):
                step(*arguments)

        run(model, building, batch, lambda _: None)


def run(
    model: Model, step: Callable[..., Any], batch: Batch, receive: Callable[[OptimizerCall], None]
) -> Any:
    """Run the step, give its updates to `receive` and not to the optimizer, and return its logs."""

    def hand_over(names: list[str], sums: bool, tensors: Tensors) -> None:
        weight = float(as_array(tensors.pop(-1, 1.0)))
        gradients = (
            (place, np.asarray(ops.convert_to_numpy(backend.dense(x)), wide_dtype(x)))
            for place, x in sorted(tensors.items())
        )
        receive(OptimizerCall(gradients, names, weight, sums))

    def update(optimizer: Any, gradients: list[Any], variables: Any, weight: Any = None) -> None:
        ours = find_all(optimizer)
        if weight is None and ours and (source := ours[0]._window.weight_source()):
            weight = source()
        variables = list(variables or model.trainable_variables)
        ranges = {i for i, v in enumerate(variables) if compat.is_overwritten(v)}
        ranges = ranges if len(variables) == len(gradients) else set()
        tensors = {i: g for i, g in enumerate(gradients) if g is not None and i not in ranges}
        tensors |= {} if weight is None else {-1: ops.convert_to_tensor(weight)}
        names = [compat.name_of(v) if hasattr(v, "path") else "" for v in variables]
        Runner.export(tensors, partial(hand_over, names, any(o.reduction == "sum" for o in ours)))

    def held_back(*arguments: Any) -> Any:
        # A loss that is watched cannot change the sample weights, which the metrics need too.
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
