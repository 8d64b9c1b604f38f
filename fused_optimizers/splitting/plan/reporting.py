"""Tell the user what a split does: the log line, the warnings, `print(split)` and errors' notes."""

import logging
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import keras

from ...backends import Loop, MemoryEstimator, Runner, devices
from ...backends.base.tensors import has_rows
from ...model.hooks import STEPS
from ...protocols import Model
from ...warnings import AccumulationWarning
from .plan import SplitPlan, listed

_logger = logging.getLogger("fused_optimizers")
_start_logger = _logger.getChild("start")
# The seconds after which a wait is explained.
_PATIENCE = 2.0


class StepSummary(NamedTuple):
    """Records how one kind of step has run. `rows` are its largest batch's, on each device."""

    plan: SplitPlan
    size: int
    rows: int
    devices: int


class Reporter:
    def __init__(self, model: Model, is_auto: bool) -> None:
        self._model, self._is_auto = model, is_auto
        self.runs: dict[str, StepSummary] = {}
        self._said: set[Any] = set()
        # By step: the plan about which all has been said.
        self._settled: dict[str, Any] = {}
        self._activity = ""

    @property
    def main(self) -> StepSummary | None:
        """The run of training, or else that of another step."""
        return next((self.runs[name] for name in STEPS if name in self.runs), None)

    def has_cut(self, name: str) -> bool:
        return name in self.runs and self.runs[name].rows > self.runs[name].size

    @contextmanager
    def starting(self, name: str) -> Iterator[None]:
        """Say what a step's first call is doing, as soon as that has taken a while."""
        if name in self.runs:
            yield
            return
        self._activity, is_done = (
            "checking which layers treat each row by itself",
            threading.Event(),
        )

        def tell() -> None:
            said = None
            while not is_done.wait(_PATIENCE):
                if said != (said := self._activity):
                    _start_logger.warning(f"split_batches is {said}, once for `{name}`.")

        threading.Thread(target=tell, daemon=True).start()
        try:
            yield
        finally:
            is_done.set()

    def is_compiling(self) -> None:
        is_traced = Runner.is_traced(self._model)
        self._activity = "compiling the step" if is_traced else "running the first batch"

    def before_passes(self, plan: SplitPlan, batch: Any, size: int, norms: Sequence[Any]) -> None:
        """Warn once of what BatchNormalization's passes cost, before the user waits for them."""
        if plan.one_pass or plan.options.batch_norm_passes != "exact" or not norms:
            return
        loop = Loop(next(filter(has_rows, keras.tree.flatten(batch))), size)
        if loop.cuts() and self._is_new("passes"):
            warnings.warn(
                "BatchNormalization needs the whole batch's statistics, so each step goes over the "
                "micro-batches many times: forward and backward, up to once for each such layer. A "
                "ResNet can take 20 times as long as unsplit. If the batch fits once its blocks "
                f"are recomputed, `split_batches(model, {loop.rows // loop.devices}, "
                "recompute=True)` is exact and takes one more forward pass. Or freeze those "
                "layers, or let each micro-batch use its own statistics with "
                "`batch_norm_passes=1`, which gives another result.",
                AccumulationWarning,
                stacklevel=2,
            )

    def after(self, plan: SplitPlan, batch: Any, size: int) -> None:
        """Log the plan when it is new, and give each warning once."""
        last, state = self.runs.get(plan.name), (plan, size, len(plan.verdicts.of_calls))
        if last and self._settled.get(plan.name) == state:
            self.runs[plan.name] = last._replace(plan=plan, size=size)
            return
        loop = Loop(next(filter(has_rows, keras.tree.flatten(batch))), size)
        rows = loop.rows // loop.devices, loop.devices
        self.runs[plan.name] = run = StepSummary(plan, size, *max(rows, last[2:] if last else rows))
        line, whole = self._headline(run), plan.whole_layers()
        line += f" The whole batch goes through {listed(whole)}." * bool(whole)
        line += " Blocks are recomputed." * bool(plan.blocks)
        line += f" The head takes {plan.head.size} positions at a time." if plan.head else ""
        line += " Padding is trimmed." * plan.trims
        key = size, plan.way, len(whole), bool(plan.blocks)
        if run is self.main and plan.name != "predict_step" and self._is_new(key):
            _logger.warning(f"split_batches{' chose' * self._is_auto}: {line}")
        messages = [None if plan.options.is_chosen else plan.kept_blocks()]
        messages += [plan.rounds_steps_away()]
        if loop.cuts():
            self._settled[plan.name] = state
            messages += [plan.inexact(), plan.mostly_whole()]
        for topic, message in enumerate(messages):
            if message and self._is_new(topic):
                warnings.warn(message, AccumulationWarning, stacklevel=2)

    def _is_new(self, topic: Any) -> bool:
        is_new = topic not in self._said
        self._said.add(topic)
        return is_new

    def _headline(self, run: StepSummary) -> str:
        full, left = divmod(run.rows, run.size)
        parts = " + ".join([f"{full} x {run.size}"] * bool(full) + [str(left)] * bool(left))
        is_spread = run.devices * devices.replicas(self._model) > 1
        return f"batch {run.rows}{' on each device' * is_spread} = {parts} rows, {run.plan.way}."

    def describe(self) -> str:
        """Put the whole plan into words, for `print`."""
        if not (run := self.main):
            return "The plan is made at the first batch."
        plan, lines = run.plan, [self._headline(run)]
        if run.rows <= run.size:
            return "\n".join(lines + plan.savings())
        cut = plan.roots[:1] if plan.one_pass else plan.cut_layers()
        lines += [f"In micro-batches: {listed(cut, 50)}."] * bool(cut)
        if plan.batch_norms() and not plan.one_pass:
            passes = plan.options.batch_norm_passes
            lines.append(f"With batch_norm_passes={passes!r}: {listed(plan.batch_norms())}.")
        lines += ["The metrics see the whole batch."] * plan.keeps_outputs
        return "\n".join(lines + plan.whole_calls() + plan.savings())


def explain(error: Exception, plan: SplitPlan) -> None:
    """Add a note to an error that a split step has raised."""
    failed, plan.verdicts.failed = plan.verdicts.failed, None
    if MemoryEstimator.is_out_of_memory(error):
        if note := plan.out_of_memory():
            error.add_note(note)
    elif failed:
        error.add_note(
            f"`split_batches` was running {failed} on a micro-batch. If it runs unsplit, "
            "make it take any number of rows, or undo the split with `split_batches(model, None)`."
        )
