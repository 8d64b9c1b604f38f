"""Before a step's first batch: get real inputs for its calls, and give them to the row check."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial
from typing import Any, NoReturn

import keras
import numpy as np
from keras import ops

from ... import compat
from ...backends import Runner, autodiff, backend, devices
from ...backends.base.loop import Tensors, has_rows
from ...backends.base.memory import Stop
from ...backends.base.step import Execution, Export
from ...protocols import Model
from .. import members, rollback
from .cut_calls import CutCalls, OutermostCalls
from .forward import Forward
from .warn_once import WarnOnce
from .way import Way


def rows_of(batch: Any) -> int | None:
    return next((x.shape[0] for x in keras.tree.flatten(batch) if has_rows(x)), None)


def inspect(
    model: Model, way: Way, step: Callable[..., Any], execution: Execution, size: int, is_auto: bool
) -> None:
    batch = execution.batches[0]
    local = devices.local_batch(model, batch)
    if not (way.cuts and way.has_own_step):
        _check_model(model, way, execution, local, size)
    # An eager step checks its calls as it makes them, and so runs only once.
    makes_other_calls = way.has_own_step or members.is_own(model, "compute_loss")
    makes_other_calls |= (
        not way.of_model
        or way.of_model.cuts_sub_models
        or len(way.layers) > len(compat.all_layers(model))
    )
    if way.cuts and makes_other_calls and (is_auto or Runner.is_traced(model)):
        while _check_calls(model, way, step, execution, size):
            pass
    way.is_checked = (rows_of(local) or 0) > 1


class _FirstCall(OutermostCalls):
    forward: Forward | None = None

    def findings_for(self, forward: Forward) -> NoReturn:
        self.forward = forward
        raise Stop


def _check_model(model: Model, way: Way, execution: Execution, batch: Any, size: int) -> None:
    """The model's own call, as Keras's step makes it. A step of its own may never make that."""
    x, _, _ = keras.utils.unpack_x_y_sample_weight(batch)
    keywords = {"training": way.trains} if compat.takes_training(model) else {}
    with Runner.readable(model, execution.state):
        with _FirstCall(model, way, rows_of(x)) as first, suppress(Stop, Exception):
            model(x, **keywords)
        if forward := first.forward:
            findings = way.check(forward, forward.inputs, rows_of(x), size)
            if findings.kinds or not way.has_own_step:
                way.use_findings(findings)


def _check_calls(
    model: Model, way: Way, step: Callable[..., Any], execution: Execution, size: int
) -> bool:
    """Run the step for the inputs of its calls alone. Returns whether another run may find more."""
    seen: dict[Any, tuple[Forward, Tensors, Any]] = {}
    has_ended = False

    @backend.untraced
    def run(export: Export, *arguments: Any) -> None:
        nonlocal has_ended
        rows, deferred = rows_of(arguments[-1]), set()

        def receive(forward: Forward, inputs: Tensors) -> None:
            seen.setdefault(forward.signature, (forward, inputs, rows))

        def defer(forward: Forward) -> None:
            if forward.signature not in deferred:
                deferred.add(forward.signature)
                export(forward.inputs, partial(receive, forward))

        # A call that has not been checked may be joined wrongly, and the step then fails.
        with suppress(Stop, Exception), ExitStack() as stack:
            stack.enter_context(rollback.HostState(way.layers).replaying())
            if Runner.is_eager():
                stack.enter_context(ending_at_the_last_update(model))
            else:
                stack.enter_context(members.updates_replaced(model, lambda *_, **__: None))
            warner = WarnOnce(collects=True)
            stack.enter_context(CutCalls(model, way, rows, size, 1, warner, defer))
            step(*arguments)
            has_ended = True

    known = len(way.findings)
    Runner.dry_run(model, run, *execution.arguments(execution.batches[0]))
    with Runner.readable(model, execution.state):
        found = [
            way.check(f.outside_the_step(), _on_device(x), n, size) for f, x, n in seen.values()
        ]
    return (
        len(way.findings) > known
        and bool(found)
        and (not has_ended or any(f.cuts_sub_models for f in found))
    )


def _on_device(inputs: Tensors) -> Tensors:
    """JAX hands them to the host."""
    if not autodiff.differentiates_loops:
        return inputs
    return {
        k: ops.convert_to_tensor(np.asarray(x)) if autodiff.is_dense(x) else x
        for k, x in inputs.items()
    }


def ending_at_the_last_update(model: Model) -> AbstractContextManager[None]:
    """For a step that must change nothing. What follows its updates may be out of our reach."""
    left = len(members.optimizers_in_use(model)) + len(members.torch_optimizers_of(model))

    def update(*_: Any, **__: Any) -> None:
        nonlocal left
        if (left := left - 1) <= 0:
            raise Stop

    return members.updates_replaced(model, update)
