"""A split model's steps: make a plan for each kind of batch, and run it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import keras

from ..backends import Runner, Sum, backend, devices
from ..backends.base.memory import return_freed_memory, trimming_the_heap
from ..backends.base.step import Execution
from ..backends.base.tensors import has_rows
from ..model import members, rollback
from ..model.counting import Counter
from ..model.hooks import ModelHooks
from ..optimizers.conversion import find_all
from ..protocols import Model
from ..shadowing import shadowed, wrapped
from .check.checker import Checker
from .check.outside import Settings
from .cut.calls import CutCalls, Cutting
from .cut.recomputation import MakeSum
from .one_pass import passes
from .one_pass.micro_step import BatchRecord, RunningBatch
from .plan import choice
from .plan.plan import SplitOptions, SplitPlan
from .plan.reporting import Reporter, explain
from .positions.scores import Backward
from .recompute import RecomputedBlocks
from .trim_padding import padding


def batch_size_of(batch: Any) -> int:
    return next((x.shape[0] for x in keras.tree.flatten(batch) if has_rows(x)), 0)


class Splitter:
    """Splits a model's steps. One that `serves_verify` is silent, and spares the optimizer."""

    is_auto = False

    def __init__(
        self,
        model: Model,
        hooks: ModelHooks,
        size: int | None,
        options: SplitOptions,
        serves_verify: bool = False,
    ) -> None:
        self._model, self._hooks, self._size, self.options = model, hooks, size, options
        self._serves_verify, self._checker_type = serves_verify, Checker
        # By step: the plan for each kind of batch, and the plan in use.
        self._plans: dict[str, dict[Any, SplitPlan]] = {}
        self._current: dict[str, SplitPlan] = {}
        self._running = RunningBatch()
        # The verdicts by kind of call; and for eager steps, the values on which they rest.
        self._known: dict[Any, Any] = {}
        self._settings: Settings | None = None
        self._counters: dict[Any, Counter] = {}
        self.reporter = Reporter(model, self.is_auto)
        # Whether batches are weighed in the optimizer's window, as they are once k was above 1.
        self._has_windows = False

    @property
    def is_active(self) -> bool:
        return self._hooks.splitter is self

    @property
    def size(self) -> int | None:
        return self._size

    def _size_for(self, name: str) -> int:
        return self.size or 1

    def _options_for(self, name: str) -> SplitOptions:
        return self.options

    def for_verify(self, size: int) -> "Splitter":
        return Splitter(self._model, self._hooks, size, self._options_for("train_step"), True)

    # Around Keras's compiled function

    def compiled(self, name: str, make: Callable[[], Callable[..., Any]]) -> Callable[..., Any]:
        """Stand in for the function that `make` compiles for this step, as it is split now."""
        model = self._model
        for by_step in (self._plans, self._current, self.reporter.runs):  # it was compiled anew
            by_step.pop(name, None)
        self._counters.clear()
        self._known = {}
        functions, unused = dict[Any, Callable[..., Any]](), [make()]

        def function(state: Any) -> Callable[..., Any]:
            plan = self._current[name]
            weighs = not plan.one_pass and self._weighs(plan)
            key = plan, self._size_for(name), weighs, self._is_one_part(plan)
            if key not in functions:
                self.reporter.is_compiling()
                for old in [x for x in functions if x[0] not in self._plans[name].values()]:
                    del functions[old]
                with Runner.readable(model, state):
                    functions[key] = unused.pop() if unused else make()
            return functions[key]

        def execute(execution: Execution) -> Any:
            known = set(functions)
            run = function(execution.state)
            if known >= functions.keys() or not Runner.is_traced(model):
                return execution.call(run)
            with trimming_the_heap():
                choice.build_optimizer(model, self._current[name])
                return execution.call(run)

        @backend.untraced
        def call(*arguments: Any) -> Any:
            is_many = model.steps_per_execution > 1 and Runner.is_traced(model)
            # Once a batch has been cut, the plan stands. To take batches apart would cost time.
            if is_many and not self.is_auto and self.reporter.has_cut(name):
                return function(arguments[0])(*arguments)
            executions = Runner.executions(model, name, *arguments)
            results = [self.attempt(name, each, partial(execute, each)) for each in executions]
            return next(reversed(results))  # `StopIteration` tells Keras that the data have ended

        return call

    def _is_one_part(self, plan: SplitPlan) -> bool:
        """Tell whether the running batch is one part, so that its blocks see all its rows."""
        batch = self._running.batch if plan.blocks and not plan.one_pass else None
        return batch is not None and batch_size_of(batch) <= self._size_for(plan.name)

    def _weighs(self, plan: SplitPlan) -> bool:
        ours = find_all(self._model.optimizer) if plan.trains else []
        self._has_windows |= any(optimizer._state.chosen_steps > 1 for optimizer in ours)
        return bool(ours) and (self._has_windows or self._hooks.weighs)

    def attempt(self, name: str, execution: Execution, call: Callable[[], Any]) -> Any:
        """Plan the step for this execution's batch, make the call, and report on it."""
        batch = devices.local_batch(self._model, execution.batches[0])
        running = RunningBatch(batch, execution.state)
        with (
            shadowed(self, _running=running),
            self._following_settings(),
            self.reporter.starting(name),
        ):
            plan = self.prepare(name, execution)
            if not self._serves_verify:
                size = self._size_for(name)
                self._running.before_passes = partial(
                    self.reporter.before_passes, plan, batch, size
                )
                self._running.before_passes(
                    () if self.reporter.has_cut(name) else plan.batch_norms()
                )
            try:
                result = self._call(name, execution, call)
            except Exception as error:
                explain(error, self._current[name])
                raise
        if not self._serves_verify:
            self.reporter.after(self._current[name], batch, self._size_for(name))
        return result

    def _call(self, name: str, execution: Execution, call: Callable[[], Any]) -> Any:
        return call()

    # Before a batch

    def prepare(self, name: str, execution: Execution) -> SplitPlan:
        return self._plan_for(name, execution)

    def _plan_for(self, name: str, execution: Execution) -> SplitPlan:
        model, batch = self._model, devices.local_batch(self._model, execution.batches[0])
        plans, kind = self._plans.setdefault(name, {}), self._kind_of(name, batch)
        # One row shows less than two, so its plan serves no larger batch.
        key = kind, (kind, True) in plans or batch_size_of(batch) > 1
        if key not in plans:
            with Runner.readable(model, execution.state):
                draft = choice.for_long_rows(model, self._draft(name, batch), batch)
            plans[key] = self._checked(draft, batch, execution)
        self._current[name] = plans[key]
        return plans[key]

    def _checked(self, draft: SplitPlan, batch: Any, execution: Execution) -> SplitPlan:
        model = self._model
        members.make_global_seeds(model)
        checker = self._checker(draft, batch, batch, execution.state)
        with Runner.readable(model, execution.state):
            plan = choice.checked(model, draft, checker, batch, partial(self._counter, draft))
        return_freed_memory()  # no other thread would use again what the trials' threads have freed
        return plan

    def _kind_of(self, name: str, batch: Any) -> Any:
        """Return what a plan depends on. A length of 1 shows less than a longer one."""
        shapes = (getattr(x, "shape", (None,))[1:] for x in keras.tree.flatten(batch))
        ranks = tuple(len(getattr(x, "shape", ())) for x in keras.tree.flatten(batch))
        ones = tuple(size == 1 for shape in shapes for size in shape)
        return ranks, ones, choice.is_even(batch), self._options_for(name) is self.options

    @contextmanager
    def _following_settings(self) -> Iterator[None]:
        """Plan anew if the user has changed a value since the last eager step, which sees that."""
        own, others = self._settings.changes() if self._settings else (False, False)
        if own or others:
            self._plans, self._settings = {}, None
            self._known = {} if others else self._known
        try:
            yield
        finally:
            if self._settings:
                self._settings.note()
            elif self._model.run_eagerly or not Runner.is_traced(self._model):
                self._settings = Settings(members.layers_in(members.roots_of(self._model)))

    def _draft(self, name: str, batch: Any) -> SplitPlan:
        options = self._options_for(name)
        if self._hooks.weighs and not options.count:
            options = replace(options, count=self._hooks.count)
        return choice.by_types(self._model, name, self._hooks.has_own(name), options, batch)

    def _checker(self, plan: SplitPlan, batch: Any, real: Any, state: Any) -> Checker:
        passes, size = plan.options.batch_norm_passes, self._size_for(plan.name)
        return self._checker_type(
            self._model, plan.verdicts, passes, size, batch, real, state, self._known
        )

    def _counter(self, plan: SplitPlan) -> Counter:
        call = f"split_batches(model, {repr('auto') if self.is_auto else self.size}"
        counter = passes.counter_for(self._model, plan, self._is_weighed(plan), call)
        return self._counters.setdefault((plan.name, counter.sums, counter.spans), counter)

    def _is_weighed(self, plan: SplitPlan) -> bool:
        return plan.trains and self._hooks.weighs and bool(self._hooks.windows())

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
            return passes.predict(self._model, step, arguments, size)
        with ExitStack() as stack:
            for optimizer in plan.optimizers if self.is_auto or not plan.one_pass else ():
                stack.enter_context(wrapped(optimizer, "apply", partial(self._apply, plan)))
            if plan.one_pass:
                counter, is_weighed = self._counter(plan), self._is_weighed(plan)
                around = partial(self._around, plan, arguments[0])
                record = BatchRecord(
                    plan, self._running, counter, is_weighed, self._serves_verify, around
                )
                return passes.run(self._model, step, arguments, size, record)
            stack.enter_context(self._around(plan, arguments[0], arguments[-1], CutCalls, size))
            if self._weighs(plan):
                stack.enter_context(self._hooks.weighing(arguments, plan.options.count))
            result = step(*arguments)
        self._require_trimming(plan)
        return result

    @contextmanager
    def _around(
        self,
        plan: SplitPlan,
        state: Any,
        batch: Any,
        calls: type[CutCalls] | None = None,
        size: int = 0,
        make_sum: MakeSum = Sum,
    ) -> Iterator[None]:
        """Put on the hooks that the plan needs, for a step on this batch. `state` is JAX's."""
        with ExitStack() as stack:
            if calls or plan.blocks:
                real = None if Runner.is_eager() else self._running.batch
                checker = self._checker(plan, batch, real, self._running.state)
                blocks = stack.enter_context(RecomputedBlocks(plan.blocks, checker, make_sum))
            if calls:
                is_real = calls is CutCalls and self._checker_type is Checker
                is_one_part = is_real and self._is_one_part(plan)
                of_passes = plan.options.batch_norm_passes, self._running.before_passes
                cutting = Cutting(size, plan.way, *of_passes, is_real and plan.trims, is_one_part)
                stack.enter_context(calls(self._model, plan.networks, blocks, cutting))
            backward = Backward(partial(self._scale_loss, state), make_sum)
            stack.enter_context(plan.by_position(batch, backward if plan.trains else None))
            yield

    def _scale_loss(self, state: Any, loss: Any) -> Any:
        optimizer: Any = self._model.optimizer
        with Runner.readable(self._model, state):
            return optimizer.scale_loss(loss)

    def _require_trimming(self, plan: SplitPlan) -> None:
        """Cut calls show whether any of them can be trimmed only as the step runs."""
        is_asked = plan.trims and not plan.one_pass and self._checker_type is Checker
        if is_asked and not any(plan.verdicts.paddings.values()):
            raise padding.refusal(f"it takes {plan.way}, and {padding.UNMARKED}")

    @backend.untraced
    def _apply(self, plan: SplitPlan, stock: Any, grads: Any, *rest: Any, **keywords: Any) -> Any:
        """Make an update wait for all its gradients, so that a failure stops all of it."""
        self._require_trimming(plan)
        with backend.after(*(grads := list(grads))), backend.after(self._before_an_update()):
            return stock(grads, *rest, **keywords)

    def _before_an_update(self) -> Any:
        """Return a tensor for which the update must wait, if there is one."""
