"""`split_batches(model, "auto")`: a splitter that chooses its size, and what else a row needs."""

import gc
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ... import compat
from ...backends import Loop, Runner, backend, devices
from ...backends.base.memory import StepSetting
from ...backends.base.step import Execution
from ...model import members, rollback
from ...model.hooks import ModelHooks
from ...optimizers.conversion import find_all
from ...protocols import Model
from ...shadowing import shadowed
from .. import batch_norm
from ..check.checker import AssumingClean
from ..cut.calls import SampledCalls
from ..plan.plan import SplitOptions, SplitPlan
from ..splitter import Splitter, batch_size_of
from .sizing import Sizer

_POSITIONS = 128


class AutoSplitter(Splitter):
    is_auto = True

    def __init__(
        self, model: Model, hooks: ModelHooks, memory_limit: int | None, options: SplitOptions
    ) -> None:
        super().__init__(model, hooks, None, options)
        self._sizer = Sizer(model, memory_limit)
        # By step: the options with which one row fits, or the whole batch.
        self._chosen: dict[str, SplitOptions] = {}
        self._has_tried_the_whole_batch = False

    @property
    def size(self) -> int | None:
        return self._sizer.size

    def _size_for(self, name: str) -> int:
        # A step that is called directly, and not through Keras, has had no search.
        return self._sizer.size_for(name) or self.size or 1

    def _options_for(self, name: str) -> SplitOptions:
        return self._chosen.get(name, self.options)

    def _before_an_update(self) -> Any:
        return self._sizer.mark_the_update()

    @backend.untraced
    def run(self, name: str, step: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        """Give the step a copy of the batch, since a second try needs it as it was."""
        return super().run(name, step, compat.own_copy(arguments))

    def _call(self, name: str, execution: Execution, call: Callable[[], Any]) -> Any:
        """Make the call, and make it again with less memory if that runs out."""
        # An eager step puts its state back by itself, and JAX's changes none.
        is_graph = Runner.is_traced(self._model) and execution.state is None
        while True:
            undo = rollback.save(self._model) if is_graph else lambda: None
            try:
                result = call()
                break
            except Exception as error:
                setting = self._setting(self._current[name])
                shrink = partial(self._shrink_one_row, name)
                if not self._sizer.halve(name, setting, execution, error, shrink):
                    raise
            undo()
            self._running.is_retry = True  # on this rank alone, perhaps
            gc.collect()  # Keras may keep the failed activations in a reference cycle
            self._plan_for(name, execution)
        self._sizer.agree(name)
        return result

    # Before a batch

    def prepare(self, name: str, execution: Execution) -> SplitPlan:
        """Find the plan, and the size. Each rank then takes part in one agreement."""
        try:
            try:
                plan = self._sized(name, execution)
            except MemoryError:
                if not self._shrink_one_row(name):
                    raise
                plan = self._sized(name, execution)
        except MemoryError:
            devices.least(self._model, 0)  # the other ranks wait for our size
            raise
        plan = self._preferring_the_whole_batch(plan, execution)
        self._sizer.agree(name)
        return plan

    def _sized(self, name: str, execution: Execution) -> SplitPlan:
        plan = self._plan_for(name, execution)
        self._search(plan, execution)
        return plan

    def _search(self, plan: SplitPlan, execution: Execution) -> None:
        self._sizer.begin(plan.trains)
        self._sizer.prepare(plan.name, self._setting(plan), execution)

    def _checked(self, draft: SplitPlan, batch: Any, execution: Execution) -> SplitPlan:
        """Search before the row check too, since that must not run if one row does not fit."""
        try:
            with shadowed(self, _checker_type=AssumingClean):
                self._search(draft, execution)
        except MemoryError:
            raise
        except Exception:  # a call that is not clean; the search after the check will tell
            self._sizer.forget(draft.name)
        plan = super()._checked(draft, batch, execution)
        if plan.keeps_outputs or not plan.one_pass:
            self._sizer.forget(plan.name)
        return plan

    def _shrink_one_row(self, name: str) -> bool:
        """Turn on `recompute` and `positions`. Returns whether that is new."""
        now = self._options_for(name)
        if name == "predict_step" or (now.recompute and now.positions):
            return False
        recompute, positions = now.recompute or True, now.positions or _POSITIONS
        self._chosen[name] = replace(now, recompute=recompute, positions=positions, is_chosen=True)
        self._plans.pop(name, None)
        self._sizer.forget(name)
        return True

    def _preferring_the_whole_batch(self, plan: SplitPlan, execution: Execution) -> SplitPlan:
        """Recompute the whole batch if it fits: BatchNormalization's passes are far slower."""
        name, options, batch = plan.name, plan.options, np.zeros(batch_size_of(self._running.batch))
        if plan.one_pass or options.recompute or not plan.trains or self._has_tried_the_whole_batch:
            return plan
        passes, layers = options.batch_norm_passes, members.layers_in(plan.roots)
        has_passes = passes != 1 and batch_norm.served(self._model, layers, passes)
        if not (has_passes and Loop(batch, self._size_for(name)).cuts()):
            return plan
        self._has_tried_the_whole_batch = True
        self._chosen[name] = replace(options, recompute=True, is_chosen=True)
        self._sizer.forget(name)
        with suppress(MemoryError):
            plan = self._sized(name, execution)
            if not Loop(batch, self._size_for(name)).cuts():
                return plan
        del self._chosen[name]
        self._sizer.forget(name)
        return self._sized(name, execution)

    # What the search runs

    def _setting(self, plan: SplitPlan) -> StepSetting:
        step = self._hooks.stock(plan.name)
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
        batch = compat.own_copy(batch)
        with ExitStack() as stack:
            stack.enter_context(rollback.HostState(compat.all_layers(self._model)).replaying())
            if plan.trains:
                stack.enter_context(members.ending_at_the_last_update(self._model))
            if plan.one_pass:
                batch = Loop(batch, size).micro_batch(0, size)
                stack.enter_context(self._around(plan, None, batch))
            else:
                stack.enter_context(self._around(plan, None, batch, SampledCalls, size))
            step(batch)
