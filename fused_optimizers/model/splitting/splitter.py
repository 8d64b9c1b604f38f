"""A split model's steps: what comes before a batch, and the way that the batch then takes."""

import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import keras

from ... import compat
from ...backends import Loop, Runner, backend, devices
from ...backends.base.autodiff import CannotCut
from ...backends.base.memory import StepSetting
from ...backends.base.step import Execution
from ...optimizers.conversion import find_all
from ...protocols import Model
from ...shadowing import shadowed, wrapped
from .. import rollback
from ..counting import CannotCombine
from ..hooks import StepHooks
from . import inspection, one_pass, prediction
from .cut_calls import CutCalls, SampledCalls
from .micro_step import BatchRecord
from .sizing import Sizer
from .warn_once import WarnOnce
from .way import SplitOptions, Way

_logger = logging.getLogger("fused_optimizers")


def check_layers(model: Model) -> None:
    for layer in compat.all_layers(model):
        if isinstance(layer, keras.layers.RNN) and layer.stateful:
            raise ValueError(
                f"`split_batches` cannot give this model's large batch: '{layer.name}' is "
                "stateful, so it keeps a state for each row of the whole batch."
            )


class Splitter:
    """With `warner`, it serves `verify`: it logs nothing, and keeps no sum in the optimizer."""

    def __init__(
        self,
        model: Model,
        hooks: StepHooks,
        size: int | Sizer,
        options: SplitOptions,
        warner: WarnOnce | None = None,
    ) -> None:
        self._model, self._hooks, self._size, self.options = model, hooks, size, options
        self._sizer = size if isinstance(size, Sizer) else None
        self._warner, self._serves_verify = warner or WarnOnce(), warner is not None
        self._ways: dict[str, Way] = {}
        self._logged: Any = None
        # Whether batches are weighed in the optimizer's window, as they are once k was above 1.
        self._has_windows = False

    @property
    def is_active(self) -> bool:
        return self._hooks.splitter is self

    @property
    def is_auto(self) -> bool:
        return self._sizer is not None

    @property
    def size(self) -> int | None:
        return self._size if isinstance(self._size, int) else self._size.size

    @property
    def cuts(self) -> bool | None:
        """The way of training, once there is one."""
        ways = [self._ways.get(name) for name in ("train_step", "test_step")]
        return next((way.cuts for way in ways if way and way.is_settled), None)

    def for_verify(self, size: int, warner: WarnOnce) -> "Splitter":
        """A copy with another size. It keeps a way that large outputs have decided."""
        way, options = self._ways.get("train_step"), self.options
        options = replace(options, whole_batch_loss=False) if way and way.warning else options
        return Splitter(self._model, self._hooks, size, options, warner)

    def _size_for(self, name: str) -> int:
        # A step that is called directly, and not through Keras, has had no search.
        return (self._sizer and self._sizer.size_for(name)) or self.size or 1

    def way(self, name: str) -> Way:
        if name not in self._ways:
            options = self.options
            if self._hooks.weighs and not options.count:
                options = replace(options, count=self._hooks.count)
            self._ways[name] = Way(self._model, name, name in self._hooks.own_steps, options)
        return self._ways[name]

    # Around Keras's compiled function

    def compiled(self, name: str, make: Callable[[], Callable[..., Any]]) -> Callable[..., Any]:
        """In place of the function that `make` compiles for this step, as it is split now."""
        model = self._model
        self._ways.pop(name, None)  # the model has been compiled anew
        if name == "predict_step" and not self._sizer:
            return make()
        functions = {self._plan(name): make()}

        def function(state: Any) -> Callable[..., Any]:
            if (plan := self._plan(name)) not in functions:
                functions.clear()
                with Runner.readable(model, state):
                    functions[plan] = make()
            return functions[plan]

        def execute(execution: Execution) -> Any:
            return execution.call(function(execution.state))

        @backend.untraced
        def call(*arguments: Any) -> Any:
            way = self._ways.get(name)
            if way and way.is_settled and model.steps_per_execution > 1 and not self._sizer:
                return function(arguments[0])(*arguments)  # taking them apart would cost time
            executions = Runner.executions(model, name, *arguments)
            results = [self.attempt(name, each, partial(execute, each)) for each in executions]
            return next(reversed(results))  # `StopIteration` tells Keras that the data have ended

        return call

    def _plan(self, name: str) -> tuple[Any, ...]:
        """All that a trace of the step depends on."""
        way = self.way(name)
        return self._size_for(name), way.cuts, way.is_checked, way.cuts and self._weighs(way)

    def _weighs(self, way: Way) -> bool:
        ours = find_all(self._model.optimizer) if way.trains else []
        self._has_windows |= any(optimizer._state.chosen_steps > 1 for optimizer in ours)
        return bool(ours) and (self._has_windows or self._hooks.weighs)

    def attempt(self, name: str, execution: Execution, call: Callable[[], Any]) -> Any:
        """Make the call, and make it again in another way or at a smaller size if it must be."""
        way, sizer = self.way(name), self._sizer
        # An eager step puts its state back by itself, and JAX's changes none.
        is_graph = Runner.is_traced(self._model) and execution.state is None
        way.ran_out_of_memory = False
        while True:
            way.can_retry = True
            try:
                if way.ran_out_of_memory:  # on this rank alone, perhaps
                    gc.collect()  # Keras may keep the failed activations in a reference cycle
                else:
                    self._prepare(name, way, execution)
                undo = rollback.save(self._model) if sizer and is_graph else lambda: None
                try:
                    result = call()
                except Exception as error:
                    if not (sizer and sizer.halve(name, self._setting(name), execution, error)):
                        raise
                    undo()
                    way.ran_out_of_memory = True
                    continue
            except (CannotCut, CannotCombine) as error:
                way.change(error)
                way.ran_out_of_memory = False
                if sizer:
                    sizer.forget(name)
            else:
                way.ran_out_of_memory = False
                self._settle(name, way, execution)
                return result
            finally:
                way.can_retry = False

    def _prepare(self, name: str, way: Way, execution: Execution) -> None:
        """Check the calls, and find the size. Each rank then takes part in one agreement."""
        sizer, cuts = self._sizer, way.cuts
        try:  # not even the check may run, if one row does not fit
            self._search(name, execution)
        except Exception as error:
            # A call that has not been checked may be joined wrongly.
            if way.is_checked or not cuts or isinstance(error, MemoryError):
                raise
        if not way.is_checked:
            step, size = self._hooks.steps[name], self._size_for(name)
            inspection.inspect(self._model, way, step, execution, size, self.is_auto)
            if sizer and (
                way.cuts != cuts or any(x.cuts_sub_models for x in way.findings.values())
            ):
                sizer.forget(name)
            self._search(name, execution)
        if sizer:
            sizer.agree(name)

    def _search(self, name: str, execution: Execution) -> None:
        if self._sizer:
            self._sizer.begin(self.way(name).trains)
            with shadowed(self, _warner=WarnOnce(collects=True)):
                self._sizer.prepare(name, self._setting(name), execution)

    def _settle(self, name: str, way: Way, execution: Execution) -> None:
        if self._sizer:
            self._sizer.agree(name)
        way.is_settled = True
        trains = "train_step" in self._ways and self._ways["train_step"].is_settled
        is_main_step, choice = name == "train_step" or not trains, (self._size_for(name), way.cuts)
        if is_main_step and choice != self._logged and not self._serves_verify:
            self._logged = choice
            _logger.warning(self._describe(name, way, execution.batches[0]))

    def _describe(self, name: str, way: Way, batch: Any) -> str:
        loop = Loop(devices.local_batch(self._model, batch), self._size_for(name))
        count, left = divmod(loop.rows // loop.devices, loop.size)
        parts = " + ".join([f"{count} x {loop.size}"] * bool(count) + [str(left)] * bool(left))
        is_spread = loop.devices * devices.replicas(self._model) > 1
        line = f"batch {loop.rows // loop.devices}{' on each device' * is_spread} = {parts} rows"
        if not way.predicts:
            line += f", {'cut calls' if way.cuts else 'one pass'}, since {way.reason}"
        return f"split_batches{' chose' * self.is_auto}: {line}."

    # For "auto"

    def _setting(self, name: str) -> StepSetting:
        way, step = self.way(name), self._hooks.steps[name]
        return StepSetting(
            self._model,
            way.optimizers,
            not any(map(find_all, way.optimizers)),
            way.cuts,
            lambda size, *arguments: self._run(name, step, arguments, size),
            partial(self._sampled_step, way, step),
        )

    @backend.untraced
    def _sampled_step(self, way: Way, step: Callable[..., Any], size: int, batch: Any) -> None:
        with ExitStack() as stack:
            stack.enter_context(rollback.HostState(compat.all_layers(self._model)).replaying())
            if way.trains:
                stack.enter_context(inspection.ending_at_the_last_update(self._model))
            if way.cuts:
                stack.enter_context(SampledCalls(self._model, way, inspection.rows_of(batch), size))
                step(batch)
            else:
                step(Loop(batch, size).micro_batch(0, size))

    # In the step

    @backend.untraced
    def run(self, name: str, step: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        check_layers(self._model)
        if self._sizer:  # a trace may not know its rows
            self._warner.is_muted = not self._sizer.cuts(name)
        undo = rollback.save(self._model) if Runner.is_eager() and name != "predict_step" else None
        try:
            with Runner.initializing_eagerly():
                return self._run(name, step, arguments, self._size_for(name))
        except BaseException:
            if undo:
                undo()
            raise

    def _run(
        self, name: str, step: Callable[..., Any], arguments: tuple[Any, ...], size: int
    ) -> Any:
        model, way = self._model, self.way(name)
        if way.predicts:
            return prediction.predict(model, step, arguments, size)
        # Nothing has checked a step that is called directly, so one pass is not known to be right.
        cuts = way.cuts or not (way.is_checked or way.is_asked or way.can_retry)
        with self._watching_updates(way) if cuts or self._sizer else nullcontext():
            if not cuts:
                call = f"split_batches(model, {repr('auto') if self.is_auto else size}"
                is_weighed = way.trains and self._hooks.weighs and bool(self._hooks.windows())
                counter = one_pass.counter_for(model, way, way.count, is_weighed, call)
                record = BatchRecord(
                    way, counter, self._warner, is_weighed, not self._serves_verify
                )
                return one_pass.run(model, step, arguments, size, record)
            passes = self.options.batch_norm_passes if way.trains else 1
            calls = CutCalls(
                model, way, inspection.rows_of(arguments[-1]), size, passes, self._warner
            )
            weighing = (
                self._hooks.weighing(arguments, way.count) if self._weighs(way) else nullcontext()
            )
            with calls, weighing:
                return step(*arguments)

    @contextmanager
    def _watching_updates(self, way: Way) -> Iterator[None]:
        """An update waits for all its gradients, so that a failure stops all of it."""

        @backend.untraced
        def apply(stock: Callable[..., Any], grads: Any, *rest: Any, **keywords: Any) -> Any:
            way.can_retry &= not Runner.is_eager()
            with backend.after(*(grads := list(grads))):
                mark = self._sizer.mark_the_update() if self._sizer else None
                with backend.after(mark):
                    return stock(grads, *rest, **keywords)

        with ExitStack() as stack:
            for optimizer in way.optimizers:
                stack.enter_context(wrapped(optimizer, "apply", apply))
            yield
