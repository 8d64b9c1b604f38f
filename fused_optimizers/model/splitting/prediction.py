"""`predict_step` on each micro-batch, with the outputs joined."""

from collections.abc import Callable
from typing import Any

from ...backends import Loop, Runner, devices
from ...backends.base import step as base
from ...backends.base.loop import Contribution, LoopBody, Tensors, Totals
from ...protocols import Model
from . import arrays


def predict(model: Model, step: Callable[..., Any], arguments: tuple[Any, ...], size: int) -> Any:
    devices.check_weights(model)
    with Runner(model, step, arguments, Loop(arguments[-1], size)) as runner:
        if not runner.loop.cuts():
            return runner.result(runner.call(arguments))
        body = _Prediction(runner)
        rows = runner.scan(body).rows
        return runner.result(arrays.pack(body.form, rows))


class _Prediction(LoopBody):
    def __init__(self, runner: base.Runner) -> None:
        self._runner = runner

    def run(self, state: Tensors, micro_batch: Any) -> Contribution:
        with self._runner.alone():
            outputs = self._runner.call(self._runner.arguments(micro_batch))
        self.form, found = arrays.unpack(outputs, "output", with_attached=False)
        rows = Loop.rows_in(micro_batch)
        for shape in (tuple(x.shape) for x in found.values()):
            if not shape or (isinstance(rows, int) and shape[0] not in (None, rows)):
                raise ValueError(
                    f"`split_batches` cannot join this model's predictions: an output of shape "
                    f"{shape} does not have one row for each row of the input."
                )
        return Contribution(Totals({}, {}, {}), found, {})
