"""Warn a user of the classes alone of a layer, a loss or a metric in which rows meet."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import keras
import numpy as np

from ... import compat
from ...backends import backend
from ...backends.base.tensors import has_rows
from ...model import members
from ...model.inexactness import WHOLE_BATCH, RowTests
from ...model.loss_terms import Term
from ...protocols import Model
from ..cut import arrays
from ..cut.forward import Forward
from . import table
from .checker import MOST_ROWS, Checker, Verdicts
from .trial import CannotRun, Context, Trial, differ, numbers, on_host
from .verdict import Cause

# The rows of the made-up batch for a loss or a metric, and the most numbers in its predictions.
_ROWS, _MOST_NUMBERS = 6, 1 << 22


def _halves_agree(owner: Any, compute: Callable[..., Any], y_true: Any, y_pred: Any) -> bool | None:
    """Compare `compute` on a made-up batch, and on its halves. `None` means that it cannot be."""
    if not all(map(arrays.is_array, (y_true, y_pred))):
        return None
    whole, halves = [slice(None)], [slice(_ROWS // 2), slice(_ROWS // 2, None)]
    trial = Trial(Forward([owner], compute, ((y_true, y_pred), {})), (), Context(_ROWS, 6))
    true, predicted = ((_ROWS, *trial.shape_of(key, False)[1:]) for key in trial.forward.inputs)
    if math.prod(predicted) > _MOST_NUMBERS:
        return None
    # Later rows have more padding, in each of the values that people mark it with.
    is_padding = np.linspace(0, 1, _ROWS) > numbers(true, 1, True).T

    def results() -> Iterator[bool]:
        for padding in (0, -1, -100, np.nan):
            pair = np.where(is_padding.T, padding, 1), numbers(predicted, 2, True)
            inputs, found = dict(zip(trial.forward.inputs, pair, strict=True)), []
            with suppress(Exception), np.errstate(invalid="raise"):  # it may refuse such numbers
                for parts in (whole, whole, halves):
                    trial.forward.call = partial(compute, parts)
                    found += [
                        np.concatenate(
                            [on_host(x).ravel() for x in trial.run(inputs).tensors.values()]
                        )
                    ]
                if np.isfinite(found[0]).all() and np.array_equal(found[0], found[1]):
                    yield not differ(found[0], found[2], 1e-3)

    with suppress(CannotRun):
        return all(agree) if (agree := trial.first_that_runs(lambda: list(results()))) else None
    return None


def _loss(loss: Any, parts: list[slice], y_true: Any, y_pred: Any) -> Any:
    pairs = ([keras.ops.cast(x[rows], loss.dtype) for x in (y_true, y_pred)] for rows in parts)
    values = [loss.call(*pair) for pair in pairs]
    return keras.ops.concatenate(values) if has_rows(values[0]) else sum(values) / len(values)


def _metric(metric: Any, parts: list[slice], y_true: Any, y_pred: Any) -> Any:
    metric.reset_state()
    for rows in parts:
        metric.update_state(y_true[rows], y_pred[rows])
    return metric.result()


def _goes_by_row(loss_or_metric: Any, y_true: Any, y_pred: Any) -> bool | None:
    """Tell whether the table says so, or a batch's halves give the batch's result."""
    if known := table.goes_by_row(loss_or_metric, y_pred):
        return True
    compute = partial(_loss if isinstance(loss_or_metric, keras.Loss) else _metric, loss_or_metric)
    agree = _halves_agree(loss_or_metric, compute, y_true, y_pred)
    return known if agree is None else agree


class Tests(RowTests):
    def loss_goes_by_row(self, term: Term) -> bool:
        found = term.values is not None and _goes_by_row(term.loss, term.y_true, term.y_pred)
        return term.is_elementwise if found is None else found

    def watching(self, model: Model, sums: bool, note: Callable[[str], None]) -> ExitStack:
        tried: set[int] = set()

        @backend.untraced
        def call(stock: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
            if id(model) in tried or compat.is_symbolic():
                return stock(*arguments, **keywords)
            tried.add(id(model))
            forward = Forward([model], stock, (arguments, keywords), in_call=True)
            is_built = all(layer.built for layer in forward.layers)
            outputs = None if is_built else stock(*arguments, **keywords)  # which builds them
            if why := _mixing(model, forward, sums):
                note(f"{why}, so micro-batches do not add up to the large batch. {WHOLE_BATCH}")
            return stock(*arguments, **keywords) if is_built else outputs

        @backend.untraced
        def update(
            metric: Any, stock: Any, y_true: Any, y_pred: Any, *rest: Any, **named: Any
        ) -> Any:
            if not (id(metric) in tried or compat.is_symbolic()):
                tried.add(id(metric))
                if _goes_by_row(metric, y_true, y_pred) is False:
                    note(
                        f"The metric '{metric.name}' mixes rows, so its log is not the large "
                        f"batch's. {WHOLE_BATCH}"
                    )
            return stock(y_true, y_pred, *rest, **named)

        stack = ExitStack()
        if not table.keeps_rows_apart(model):
            stack.enter_context(compat.wrap_call(model, call))
        stack.enter_context(compat.watching_metrics(model, update))
        return stack


def _mixing(model: Model, forward: Forward, sums: bool) -> str | None:
    """Say where rows meet in the model's call. A trial that cannot run says nothing."""
    layers = members.layers_in([model])
    forward.find_layers()
    if not any(map(has_rows, forward.inputs.values())) or not all(x.built for x in layers):
        return None
    verdict = Checker(model, Verdicts(), 1, MOST_ROWS, forward.inputs).check(forward)
    verdict = verdict.only(Cause.MIXES, *[Cause.NO_MEAN] * (not sums))
    return verdict.why if verdict.cause else None
