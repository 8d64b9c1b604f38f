"""`predict_step` on each micro-batch, with the outputs joined."""

from collections.abc import Callable
from typing import Any

from ...backends import Loop, Runner, devices
from ...backends.base import step as base
from ...backends.base.loop import Job, Part, Tensors, Totals
from ...protocols import Model
from . import arrays


def predict(model: Model, step: Callable[..., Any], arguments: tuple[Any, ...], size: int) -> Any:
    devices.check_weights(model)
    with Runner(model, step, arguments, Loop(arguments[-1], size)) as runner:
        if not runner.loop.cuts():
            return runner.result(runner.call(arguments))
        job = _Prediction(runner)
        rows = runner.fold(job).rows
        return runner.result(arrays.pack(job.form, rows))


class _Prediction(Job):
    def __init__(self, runner: base.Runner) -> None:
        self._runner = runner

    def run(self, state: Tensors, micro_batch: Any) -> Part:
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
        return Part(Totals({}, {}, {}), found, {})
