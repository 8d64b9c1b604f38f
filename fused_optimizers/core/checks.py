"""Check each micro-batch before any state changes, and warn of a window that may be a mistake."""

import warnings
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from ..backends import backend
from ..compat import name_of
from ..protocols import Tensor, Variable
from ..warnings import AccumulationWarning, OpenWindowWarning
from .window import IN_BUFFER, Window

_LARGEST_WEIGHT = float(np.finfo("float32").max)


def is_given(gradient: Tensor | None) -> bool:
    return gradient is not None and gradient is not IN_BUFFER


def checked_gradients(
    gradients: Sequence[Any], variables: Sequence[Variable], source: str = "`grads`"
) -> list[Tensor | None]:
    """Return the gradients as tensors. Each variable must have one of the right shape."""
    if len(gradients) != len(variables):
        raise ValueError(
            f"{source} must hold one gradient per variable. "
            f"Received: {len(gradients)} gradients for {len(variables)} variables"
        )
    tensors = [
        backend.gradient(gradient, variable) if is_given(gradient) else gradient
        for gradient, variable in zip(gradients, variables, strict=True)
    ]
    for gradient, variable in zip(tensors, variables, strict=True):
        if is_given(gradient) and not _has_shape(gradient, tuple(variable.shape)):
            raise ValueError(
                f"{source} must give each variable a gradient of its own shape, and "
                f"'{name_of(variable)}' has shape {tuple(variable.shape)}. "
                f"Received: a gradient of shape {_shape_of(gradient)}"
            )
    return tensors


def _shape_of(gradient: Any) -> tuple[int | None, ...] | None:
    """Return the shape as far as it is known now. For sparse rows, that of the dense gradient."""
    if not hasattr(gradient, "dense_shape"):
        return None if getattr(gradient.shape, "rank", 0) is None else tuple(gradient.shape)
    rows = _shape_of(gradient.values)
    dense = None if gradient.dense_shape is None else backend.known(gradient.dense_shape)
    return rows and (None if dense is None else int(dense[0]), *rows[1:])


def _has_shape(gradient: Tensor, expected: tuple[int, ...]) -> bool:
    shape = _shape_of(gradient)
    if shape is None or shape == expected:
        return True
    return len(shape) == len(expected) and all(
        size in (None, wanted) for size, wanted in zip(shape, expected, strict=True)
    )


def checked_weight(weight: Any) -> Any:
    """Return the weight as a float if its value is known, and otherwise as a scalar tensor."""
    if weight is None:
        return None
    is_number = hasattr(weight, "dtype") or isinstance(weight, int | float)
    if not is_number or tuple(getattr(weight, "shape", ())) != ():
        raise ValueError(f"`weight` must be one number. Received: weight={weight!r}")
    value = backend.known(weight)
    if value is None:
        return keras.ops.convert_to_tensor(weight)
    if not 0 <= float(value) <= _LARGEST_WEIGHT:
        raise ValueError(f"`weight` must be finite and >= 0. Received: weight={value}")
    return float(value)


def _warn(message: str, category: type[Warning] = AccumulationWarning) -> None:
    warnings.warn(message, category, stacklevel=3)


class WindowWarnings:
    def __init__(self, window: Window, is_counted: bool) -> None:
        self._window = window
        # Whether a model, perhaps before it was saved, weighed the micro-batches by a `count`.
        self.is_counted = is_counted
        # Whether a caller has passed `weight=` itself.
        self.was_given_weights = False
        self._checked_regularizers = False
        # By position: the variables that were given a gradient or named, and those given `None`.
        self._settled: set[int] = set()
        self._cut_off: set[int] = set()
        self._last_updates = 0

    def on_micro_batch(self, given: dict[int, Tensor | None], has_weight: bool, steps: int) -> None:
        window = self._window
        missing = {i for i, gradient in given.items() if gradient is None}
        self._cut_off |= missing
        self._settled |= given.keys() - missing
        if len(missing) == len(given):
            _warn(
                "No gradients provided for any variable, so this micro-batch counts as zero. "
                "Does the loss depend on these variables?"
            )
        if window.weight_source():
            return
        self.was_given_weights |= has_weight
        if window.optimizer.reduction == "sum" and steps > 1 and not self._checked_regularizers:
            self._checked_regularizers = True
            self._check_regularizers(window.targets, steps)

    def _check_regularizers(self, variables: Sequence[Variable], steps: int) -> None:
        if names := [name_of(v) for v in variables if getattr(v, "regularizer", None)]:
            remedy = "For a `train_step` of your own, `weigh_batches(model)` counts it once. "
            _warn(
                f'With `reduction="sum"`, the regularizer of {names[0]} counts in each of {steps} '
                f"micro-batches, and once in the large batch. {remedy * self._window.has_buffer}"
                "In a loop of your own, add it to one micro-batch of each window."
            )

    def on_update(self) -> None:
        if never := sorted(self._cut_off - self._settled):
            self._settled.update(never)
            names = [name_of(self._window.targets[i]) for i in never]
            _warn(  # as Keras begins it, so that the same filters apply
                f"Gradients do not exist for variables {names}, which stay as they are. Does the "
                "loss depend on them?",
                UserWarning,
            )

    # The end of `fit`

    def count_updates_from(self, updates: int) -> None:
        self._last_updates = updates

    def on_end_of_fit(self, is_secondary: bool, will_be_dropped: bool) -> None:
        window, optimizer = self._window, self._window.optimizer
        updates, pending = backend.known(optimizer.iterations), backend.known(window.pending)
        if updates is None or pending is None:
            return
        updated, self._last_updates = updates > self._last_updates, int(updates)
        ended = "Training ended" if updated else "Training ended without one update"
        if fault := window.pending_count.fault():
            _warn(f"Training made no update after a failure. {fault}")
        elif pending:
            fate = (
                "are left, which the next `fit` drops"
                if will_be_dropped
                else "wait for the next `fit`"
            )
            _warn(
                f"{ended}, with a window open: {pending} of {backend.known(window.steps)} "
                f"(`accumulation_steps`) micro-batches of '{optimizer.name}' {fate}. "
                + self._remedy(is_secondary),
                OpenWindowWarning,
            )
        elif not updated and optimizer.built and not is_secondary:
            _warn(
                f"{ended} of '{optimizer.name}': no window held a micro-batch with a positive "
                "weight and a finite gradient."
            )

    def _remedy(self, is_secondary: bool) -> str:
        if not self._window.has_buffer:
            return "With `buffer=False`, `flush()` cannot apply them."
        ours = f"fused_optimizers.unwrap({'optimizer' if is_secondary else 'model.optimizer'})"
        return (
            f"Apply them with `{ours}.flush()` or "
            f"`fused_optimizers.callbacks.FlushAtEpochEnd({'[optimizer]' * is_secondary})`, or "
            f"drop them with `{ours}.discard()`, as you should if the weights were restored."
        )
