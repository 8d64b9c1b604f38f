"""Cut calls: the step runs once, on the whole batch, and one rule holds for each call of a layer.

A clean call is cut. Any other call runs as it does unsplit, and the rule holds for what it calls.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import keras
from keras import ops

from ... import compat
from ...backends import Loop, autodiff, backend, devices
from ...backends.base.loop import Tensors, has_rows
from ...protocols import Model
from ...shadowing import shadowed
from .. import members
from . import arrays, batch_norm, padding
from .blocks import RecomputedBlocks
from .forward import Forward
from .graph import GraphRun
from .judge import by_type, signature_of
from .padding import Padding
from .recompute import Recomputation
from .verdict import Cause, Verdict, label


@dataclass(frozen=True)
class Cutting:
    """Says how the calls of one step are cut."""

    size: int
    passes: batch_norm.Passes
    trims: bool = False
    # Whether the batch is known to be one micro-batch, though its trace does not know its rows.
    is_one_part: bool = False


class CutCalls(ExitStack):
    """Inside this block, the calls of `roots` and of the layers in them follow the rule."""

    def __init__(
        self, model: Model, roots: Sequence[Any], blocks: RecomputedBlocks, cutting: Cutting
    ) -> None:
        super().__init__()
        self._model, self._roots, self._cutting = model, roots, cutting
        self.blocks, self.judge = blocks, blocks.judge
        self._is_inside, self._hooked = False, set[int]()
        blocks.as_now = lambda: partial(shadowed, self, _is_inside=self._is_inside)

    def __enter__(self) -> Self:
        devices.check_weights(self._model)
        self.callback(compat.forget_losses, self._model)
        self.enter_context(autodiff.around_the_step())
        self._hook(self._roots)
        return self

    def _hook(self, roots: Sequence[Any]) -> None:
        for layer in members.layers_in(roots):
            if id(layer) not in self._hooked:
                self._hooked.add(id(layer))
                call = partial(self._call, layer)
                self.enter_context(compat.wrap_call(layer, call, autodiff.caller))

    def inside(self, call: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Make a call whose own calls are left alone."""
        with self._leaving_calls_alone():
            return call(*arguments, **keywords)

    def _leaving_calls_alone(self) -> AbstractContextManager[None]:
        return shadowed(self, _is_inside=True)

    @backend.untraced
    def _call(self, layer: Any, stock: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if self._is_inside or compat.is_symbolic():  # Keras is tracing it for its shapes
            return stock(*arguments, **keywords)
        given = list(filter(has_rows, arrays.unpack((arguments, keywords), "")[1].values()))
        if given and not self._cutting.trims and not any(map(self._is_cut, given)):
            return self.inside(stock, *arguments, **keywords)
        verdict = None
        if given:
            forward = Forward([layer], partial(self.inside, stock), (arguments, keywords))
            if verdict := by_type(forward) or self._alone(forward):
                self.judge.verdicts.of_calls.setdefault(signature_of(layer, None), verdict)
            elif not (verdict := self.judge.of_call(forward)).cause:
                return self.cut(forward, verdict, self._padding(forward, verdict))
        self._hook([layer])  # `build` may have added layers
        keeps_a_trace = verdict and verdict.cause is Cause.COMPILED
        scope = autodiff.tracing_anew() if keeps_a_trace else nullcontext()
        with scope, compat.wrap_graph(layer, self._run_graph):
            return stock(*arguments, **keywords)

    @backend.untraced
    def _run_graph(self, graph: Any, inputs: Any, **options: Any) -> Any:
        return GraphRun(self, graph, **options).run(inputs)

    def _is_cut(self, x: Any) -> bool:
        is_whole = self._cutting.is_one_part and x.shape[0] is None
        return not is_whole and Loop(x, self._cutting.size).cuts()

    def _padding(self, forward: Forward, verdict: Verdict) -> Padding | None:
        """A call is trimmed only if it pools its positions: we cannot see what the step reads."""
        if not self._cutting.trims or verdict.batch_norms:
            return None
        known, signature = self.judge.verdicts.paddings, signature_of(forward.callee, forward.form)
        if signature not in known:
            rows = self.judge.length_of(forward.inputs[verdict.cut[0]])
            find = partial(padding.of_call, usual_rows=rows)
            found = self.judge.on_a_few_rows(forward, verdict, find)
            if found and found.outputs:
                raise padding.refusal(
                    f"it takes cut calls, and the step may read what {label(forward.callee)} gives "
                    "for padded positions. With Keras's own step, declare one pass: give the "
                    "loss's divisor as `count=`, or `whole_batch_loss=False` for a mean over rows."
                )
            known[signature] = found
        return known[signature]

    def _alone(self, forward: Forward) -> Verdict | None:
        """Passes for one BatchNormalization would save nothing: its input is whole anyway."""
        layer, (_, keywords) = forward.callee, forward.form
        is_norm = isinstance(layer, keras.layers.BatchNormalization)
        trains = is_norm and layer.trainable and keywords.get("training")
        return Verdict(layer, layer, Cause.STATISTICS) if trains else None

    def cut(self, forward: Forward, verdict: Verdict, trimming: Padding | None = None) -> Any:
        """Run a clean call in micro-batches, and return its outputs for the whole batch."""
        rows = {key: autodiff.as_rows(forward.inputs[key]) for key in verdict.cut}
        size = self._cutting.size * verdict.positions
        is_even = len({x.shape[0] for x in rows.values()} - {None}) <= 1
        schedule = trimming.schedule(size) if trimming else None
        if not (is_even and Loop(rows, size, schedule).cuts()):
            return forward.call_on(forward.inputs)
        if trimming:
            forward.call = partial(trimming.call, forward.call)
        try:
            return self._in_micro_batches(forward, verdict, rows, Recomputation(size, schedule))
        except Exception:
            self.judge.verdicts.failed = label(forward.callee)
            raise

    def _in_micro_batches(
        self, forward: Forward, verdict: Verdict, rows: Tensors, run: Recomputation
    ) -> Any:
        size, passes = run.size, self._cutting.passes
        forward.rows, forward.batch_norms = Loop(rows, size).rows, verdict.batch_norms
        forward.direct = set(map(forward.key_of, verdict.direct))
        # A rematerialised layer in it runs once more, while the gradient is taken.
        forward.around_replay = self._leaving_calls_alone
        values = forward.values(verdict.reads)
        values |= {key: x for key, x in forward.inputs.items() if key not in rows}
        if verdict.batch_norms and passes.most != 1:
            return forward.finish(batch_norm.in_passes(forward, values, rows, size, passes))
        return forward.finish(run(forward, values, rows))


class SampledCalls(CutCalls):
    """For "auto": one micro-batch's outputs are repeated, so that the loss has its full size."""

    def _in_micro_batches(
        self, forward: Forward, verdict: Verdict, rows: Tensors, run: Recomputation
    ) -> Any:
        loop = Loop(rows, size := run.size)
        outputs = forward.call_on(forward.inputs | loop.micro_batch(0, size))
        form, tensors = arrays.unpack(outputs, "output")
        places = ops.arange(loop.rows) % size
        return arrays.pack(form, {key: ops.take(x, places, 0) for key, x in tensors.items()})
