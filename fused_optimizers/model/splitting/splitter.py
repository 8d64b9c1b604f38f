"""A split model's steps: plan each kind of batch, run the plan, and report on it."""

import gc
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import keras

from ... import compat
from ...backends import Loop, MemoryEstimator, Runner, backend, devices
from ...backends.base.loop import has_rows
from ...backends.base.memory import StepSetting
from ...backends.base.step import Execution
from ...optimizers.conversion import find_all
from ...protocols import Model
from ...shadowing import shadowed, wrapped
from ...warnings import AccumulationWarning
from .. import members, rollback
from ..counting import Counter
from ..hooks import StepHooks
from . import batch_norm, choice, one_pass, prediction
from .cut_calls import CutCalls, SampledCalls
from .judge import Judge, Trusting
from .micro_step import Attempt, BatchRecord
from .plan import SplitOptions, SplitPlan, listed
from .sizing import Sizer

_logger = logging.getLogger("fused_optimizers")


def _rows_of(batch: Any) -> int:
    return next((x.shape[0] for x in keras.tree.flatten(batch) if has_rows(x)), 0)


class Splitter:
    """One that `serves_verify` says nothing, and keeps no sum in the optimizer."""

    def __init__(
        self,
        model: Model,
        hooks: StepHooks,
        size: int | Sizer,
        options: SplitOptions,
        serves_verify: bool = False,
    ) -> None:
        self._model, self._hooks, self._size, self.options = model, hooks, size, options
        self.sizer = size if isinstance(size, Sizer) else None
        self._serves_verify, self._judge_type = serves_verify, Judge
        # By step: the plan for each kind of batch, the plan in use, and the latest batch's rows.
        self._plans: dict[str, dict[Any, SplitPlan]] = {}
        self._current: dict[str, SplitPlan] = {}
        self._rows: dict[str, tuple[int, int]] = {}
        self._attempt = Attempt()
        self._passes = batch_norm.Passes(options.batch_norm_passes)
        self._counters: dict[Any, Counter] = {}
        self._reported: set[Any] = set()
        # Whether batches are weighed in the optimizer's window, as they are once k was above 1.
        self._has_windows = False

    @property
    def is_active(self) -> bool:
        return self._hooks.splitter is self

    @property
    def size(self) -> int | None:
        return self._size if isinstance(self._size, int) else self._size.size

    @property
    def main_plan(self) -> SplitPlan | None:
        """The plan of training, or else that of another step that has run."""
        names = ("train_step", "test_step", "predict_step")
        return next((self._current[name] for name in names if name in self._rows), None)

    def for_verify(self, size: int) -> "Splitter":
        return Splitter(self._model, self._hooks, size, self.options, serves_verify=True)

    def _size_for(self, name: str) -> int:
        # A step that is called directly, and not through Keras, has had no search.
        return (self.sizer and self.sizer.size_for(name)) or self.size or 1

    # Around Keras's compiled function

    def compiled(self, name: str, make: Callable[[], Callable[..., Any]]) -> Callable[..., Any]:
        """In place of the function that `make` compiles for this step, as it is split now."""
        model = self._model
        for by_step in (self._plans, self._current, self._rows):  # the model was compiled anew
            by_step.pop(name, None)
        self._counters.clear()
        functions, unused = dict[Any, Callable[..., Any]](), [make()]

        def function(state: Any) -> Callable[..., Any]:
            plan = self._current[name]
            key = plan, self._size_for(name), not plan.one_pass and self._weighs(plan)
            if key not in functions:
                with Runner.readable(model, state):
                    functions[key] = unused.pop() if unused else make()
            return functions[key]

        def execute(execution: Execution) -> Any:
            return execution.call(function(execution.state))

        @backend.untraced
        def call(*arguments: Any) -> Any:
            is_many = model.steps_per_execution > 1 and Runner.is_traced(model)
            if is_many and self._is_settled(name):  # to take the batches apart would cost time
                return function(arguments[0])(*arguments)
            executions = Runner.executions(model, name, *arguments)
            results = [self.attempt(name, each, partial(execute, each)) for each in executions]
            return next(reversed(results))  # `StopIteration` tells Keras that the data have ended

        return call

    def _is_settled(self, name: str) -> bool:
        """Whether a batch has been cut, so that its calls are judged, and the size will stay."""
        return not self.sizer and self._rows.get(name, (0, 1))[0] > self._size_for(name)

    def _weighs(self, plan: SplitPlan) -> bool:
        ours = find_all(self._model.optimizer) if plan.trains else []
        self._has_windows |= any(optimizer._state.chosen_steps > 1 for optimizer in ours)
        return bool(ours) and (self._has_windows or self._hooks.weighs)

    def attempt(self, name: str, execution: Execution, call: Callable[[], Any]) -> Any:
        """Make the call. With "auto", make it again at a smaller size if memory runs out."""
        model, sizer = self._model, self.sizer
        batch = devices.local_batch(model, execution.batches[0])
        # An eager step puts its state back by itself, and JAX's changes none.
        is_graph = Runner.is_traced(model) and execution.state is None
        with shadowed(self, _attempt=Attempt(batch, execution.state)):
            plan = self.prepare(name, execution)
            while True:
                undo = rollback.save(model) if sizer and is_graph else lambda: None
                try:
                    result = call()
                    break
                except Exception as error:
                    if not (sizer and sizer.halve(name, self._setting(plan), execution, error)):
                        _explain(error, plan)
                        raise
                undo()
                self._attempt.is_retry = True  # on this rank alone, perhaps
                gc.collect()  # Keras may keep the failed activations in a reference cycle
        if sizer:
            sizer.agree(name)
        self._report(plan, batch)
        return result

    # Before a batch

    def prepare(self, name: str, execution: Execution) -> SplitPlan:
        """Find the plan, and the size. Each rank then takes part in one agreement."""
        model, batch = self._model, devices.local_batch(self._model, execution.batches[0])
        plans, kind = self._plans.setdefault(name, {}), self._kind_of(batch)
        # One row shows less than two, so its plan serves no larger batch.
        key = kind, (kind, True) in plans or _rows_of(batch) > 1
        if key not in plans:
            draft = self._draft(name, batch)
            self._search_unchecked(draft, execution)
            members.make_global_seeds(model)
            judge = self._judge(draft, batch, batch, execution.state)
            with Runner.readable(model, execution.state):
                counter = partial(self._counter, draft)
                plans[key] = plan = choice.checked(model, draft, judge, batch, counter)
            if not plan.one_pass:
                self._passes.prepare(model)
            if self.sizer and (plan.keeps_outputs or not plan.one_pass):
                self.sizer.forget(name)
        self._current[name] = plan = plans[key]
        if self.sizer:
            self.sizer.begin(plan.trains)
            self.sizer.prepare(name, self._setting(plan), execution)
            self.sizer.agree(name)
        return plan

    def _kind_of(self, batch: Any) -> Any:
        """What a plan depends on. An eager step also follows each change of a layer's settings."""
        ranks = tuple(len(getattr(x, "shape", ())) for x in keras.tree.flatten(batch))
        is_traced = Runner.is_traced(self._model)
        return ranks, choice.is_even(batch), is_traced or members.settings_of(self._model)

    def _draft(self, name: str, batch: Any) -> SplitPlan:
        options = self.options
        if self._hooks.weighs and not options.count:
            options = replace(options, count=self._hooks.count)
        return choice.by_types(self._model, name, name in self._hooks.own_steps, options, batch)

    def _judge(self, plan: SplitPlan, batch: Any, real: Any, state: Any) -> Judge:
        passes, size = plan.options.batch_norm_passes, self._size_for(plan.name)
        return self._judge_type(self._model, plan.verdicts, passes, size, batch, real, state)

    def _counter(self, plan: SplitPlan) -> Counter:
        call = f"split_batches(model, {repr('auto') if self.sizer else self.size}"
        counter = one_pass.counter_for(self._model, plan, self._is_weighed(plan), call)
        return self._counters.setdefault((plan.name, counter.sums, counter.spans), counter)

    def _is_weighed(self, plan: SplitPlan) -> bool:
        return plan.trains and self._hooks.weighs and bool(self._hooks.windows())

    # For "auto"

    def _search_unchecked(self, draft: SplitPlan, execution: Execution) -> None:
        """Raise if one row does not fit, since then not even the row check may run."""
        if not self.sizer:
            return
        self.sizer.begin(draft.trains)
        try:
            with shadowed(self, _judge_type=Trusting):
                self.sizer.prepare(draft.name, self._setting(draft), execution)
        except MemoryError:
            raise
        except Exception:  # a call that is not clean; the search after the check will tell
            self.sizer.forget(draft.name)

    def _setting(self, plan: SplitPlan) -> StepSetting:
        step = self._hooks.steps[plan.name]
        return StepSetting(
            self._model,
            list(plan.optimizers),
            not any(map(find_all, plan.optimizers)),
            plan.trains and not plan.one_pass,
            lambda size, *arguments: self._run(plan, step, arguments, size),
            partial(self._sampled_step, plan, step),
        )

    @backend.untraced
    def _sampled_step(self, plan: SplitPlan, step: Any, size: int, batch: Any) -> None:
        with ExitStack() as stack:
            stack.enter_context(rollback.HostState(compat.all_layers(self._model)).replaying())
            if plan.trains:
                stack.enter_context(members.ending_at_the_last_update(self._model))
            if plan.one_pass:
                step(Loop(batch, size).micro_batch(0, size))
            else:
                stack.enter_context(self._calls(SampledCalls, plan, batch, size))
                step(batch)

    # In the step

    @backend.untraced
    def run(self, name: str, step: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        plan = self._current.get(name) or self._current.setdefault(name, self._draft(name, None))
        undo = rollback.save(self._model) if Runner.is_eager() and name != "predict_step" else None
        try:
            with Runner.initializing_eagerly():
                return self._run(plan, step, arguments, self._size_for(name))
        except BaseException:
            if undo:
                undo()
            raise

    def _run(self, plan: SplitPlan, step: Any, arguments: tuple[Any, ...], size: int) -> Any:
        if plan.one_pass and plan.name == "predict_step":
            return prediction.predict(self._model, step, arguments, size)
        with self._watching_updates(plan) if self.sizer or not plan.one_pass else nullcontext():
            if plan.one_pass:
                counter, is_weighed = self._counter(plan), self._is_weighed(plan)
                record = BatchRecord(plan, self._attempt, counter, is_weighed, self._serves_verify)
                return one_pass.run(self._model, step, arguments, size, record)
            with ExitStack() as stack:
                stack.enter_context(self._calls(CutCalls, plan, arguments[-1], size))
                if self._weighs(plan):
                    stack.enter_context(self._hooks.weighing(arguments, plan.options.count))
                return step(*arguments)

    def _calls(self, kind: type[CutCalls], plan: SplitPlan, batch: Any, size: int) -> CutCalls:
        real = None if Runner.is_eager() else self._attempt.batch
        judge = self._judge(plan, batch, real, self._attempt.state)
        return kind(self._model, plan.roots, judge, size, self._passes)

    @contextmanager
    def _watching_updates(self, plan: SplitPlan) -> Iterator[None]:
        """An update waits for all its gradients, so that a failure stops all of it."""

        @backend.untraced
        def apply(stock: Callable[..., Any], grads: Any, *rest: Any, **keywords: Any) -> Any:
            with backend.after(*(grads := list(grads))):
                mark = self.sizer.mark_the_update() if self.sizer else None
                with backend.after(mark):
                    return stock(grads, *rest, **keywords)

        with ExitStack() as stack:
            for optimizer in plan.optimizers:
                stack.enter_context(wrapped(optimizer, "apply", apply))
            yield

    # After a batch

    def _report(self, plan: SplitPlan, batch: Any) -> None:
        """Log the plan when it is new, and give each warning once."""
        size, state = self._size_for(plan.name), len(plan.verdicts.of_calls)
        if (plan, size, state) in self._reported or self._serves_verify:
            return
        loop = Loop(next(filter(has_rows, keras.tree.flatten(batch))), size)
        self._rows[plan.name] = loop.rows // loop.devices, loop.devices
        is_cut = loop.cuts()
        if is_cut:
            self._reported.add((plan, size, state))
        line, whole = f"{self.headline(plan)}.", plan.whole_layers()
        line += f" The whole batch goes through {listed(whole)}." * bool(whole)
        key = size, plan.way, len(whole)
        if plan is self.main_plan and plan.name != "predict_step" and self._is_new(key):
            _logger.warning(f"split_batches{' chose' * bool(self.sizer)}: {line}")
        if is_cut:
            messages = plan.inexact(), plan.mostly_whole(), plan.rounds_steps_away()
            for topic, message in enumerate((*messages, self._passes.warning())):
                if message and self._is_new(topic):
                    warnings.warn(message, AccumulationWarning, stacklevel=2)

    def _is_new(self, topic: Any) -> bool:
        is_new = topic not in self._reported
        self._reported.add(topic)
        return is_new

    def headline(self, plan: SplitPlan) -> str:
        (rows, count), size = self._rows[plan.name], self._size_for(plan.name)
        full, left = divmod(rows, size)
        parts = " + ".join([f"{full} x {size}"] * bool(full) + [str(left)] * bool(left))
        is_spread = count * devices.replicas(self._model) > 1
        return f"batch {rows}{' on each device' * is_spread} = {parts} rows, {plan.way}"

    def describe(self) -> str:
        """The plan in full, for `print`."""
        if not (plan := self.main_plan):
            return "The plan is made at the first batch."
        cut = plan.roots[:1] if plan.one_pass else plan.cut_layers()
        lines = [f"{self.headline(plan)}."]
        lines += [f"In micro-batches: {listed(cut, 50)}."] * bool(cut)
        if plan.batch_norms() and not plan.one_pass:
            passes = self.options.batch_norm_passes
            lines.append(f"With batch_norm_passes={passes!r}: {listed(plan.batch_norms())}.")
        lines += ["The metrics see the whole batch."] * plan.keeps_outputs
        return "\n".join(lines + plan.whole_calls())


def _explain(error: Exception, plan: SplitPlan) -> None:
    failed, plan.verdicts.failed = plan.verdicts.failed, None
    if MemoryEstimator.is_out_of_memory(error):
        if note := plan.out_of_memory():
            error.add_note(note)
    elif failed:
        error.add_note(
            f"`split_batches` was running {failed} on a micro-batch. If it runs unsplit, "
            "make it take any number of rows, or undo the split with `split_batches(model, None)`."
        )
