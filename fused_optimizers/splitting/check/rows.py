"""Find out whether rows meet in a call's own code.

Two runs with the same shapes and seeds give a row the same bits, unless it has met other rows. So
one row is kept, and the others become NaN, which crosses even a weight of zero, and then huge
copies of it. The row is compared where it enters and leaves each member, so that none hides a
change. A clean member does not run: a function of each row by itself stands in for it.
"""

import gc
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from ... import compat
from ...backends import autodiff, devices
from ...backends.base.tensors import Tensors, dtype_of, has_rows, is_float
from ...model import members, rollback
from ..cut import arrays
from . import code
from .outside import Holder
from .trial import Hook, Trial, differ, is_dense, numbers, on_host, pick, standing_in, tolerance_for
from .verdict import Cause, Finding, Verdict

# How often a call that draws random numbers is run: it may mix rows for some draws only.
_DRAWS = 12
# The values that a scalar of state is given beside 1, since it may count the steps of a warm-up.
_STATES = (0.0, 2.0**24)
_BY_ELEMENT = (keras.regularizers.L1, keras.regularizers.L2, keras.regularizers.L1L2)
_SKETCH = 64


class Member(NamedTuple):
    """Holds the keys of a clean member's inputs with rows, and the specs of its outputs."""

    cut: tuple[str, ...]
    outputs: tuple[Any, Tensors]


class _Seen(NamedTuple):
    """Holds what is kept of one tensor of a run: a few sums of each row, with random signs."""

    maker: Any
    shape: tuple[int, ...]
    dtype: str
    sketch: np.ndarray


Sketches = dict[Any, _Seen]


def shapes_key(part: Any, inputs: Tensors) -> Any:
    return id(part), *(tuple(x.shape) for x in inputs.values())


def _sketch(tensor: Any) -> np.ndarray:
    rows = np.atleast_1d(on_host(tensor))
    rows = rows.real + rows.imag if rows.dtype.kind == "c" else rows
    rows = np.clip(rows.reshape(len(rows), rows.size // max(len(rows), 1)), -1e30, 1e30, dtype="f8")
    rows = np.pad(rows * np.sign(numbers(rows.shape[1:])), ((0, 0), (0, -rows.shape[1] % _SKETCH)))
    return rows.reshape(len(rows), rows.shape[1] // _SKETCH, _SKETCH).sum(1)


class RowComparison:
    """Collects the findings on one call: those of its members, and those of runs of its code."""

    def __init__(self, trial: Trial) -> None:
        self._trial, self._forward, self._count = trial, trial.forward, trial.context.rows
        self.findings: list[Finding] = []
        self.members: dict[Any, Member] = {}
        self._batch_norms, self._reads = dict[int, Any](), dict[int, Any]()
        self._rematerialises = any(map(compat.is_rematerialised, trial.parts))
        self._has_effects = self._is_tame = False
        # The tensors that have a row for each row, by their place in a run.
        self._rows: set[Any] = set()
        # For the running call: the factor of each row, if some are NaN.
        self._factors: np.ndarray | None = None

    def _note(self, cause: Cause, culprit: Any = None) -> None:
        self.findings.append(Finding(self._trial.running if culprit is None else culprit, cause))

    def inherit(self, verdict: Verdict, is_rematerialised: bool) -> None:
        self.findings += verdict.findings
        self._reads |= {id(v): v for v in verdict.reads}
        self._has_effects |= verdict.has_effects
        self._rematerialises |= verdict.rematerialises or is_rematerialised
        for layer in verdict.batch_norms:
            self._note_batch_norm(layer, is_rematerialised)

    def _note_batch_norm(self, layer: Any, is_rematerialised: bool) -> None:
        self._batch_norms[id(layer)] = layer
        if is_rematerialised or compat.is_rematerialised(layer):  # that misses the pooled moments
            self._note(Cause.STATISTICS, layer)

    def verdict(self) -> Verdict:
        trial, forward = self._trial, self._forward
        if trial.writes_outside:
            self._note(Cause.OUTLIVES, forward.callee)
        elif autodiff.has_gradient_from_outside(trial.operations) or self._finds_rows_outside():
            self._note(Cause.OUTSIDE, forward.callee)
        if forward.changes_input:  # its caller would not see that change in a cut call
            self._note(Cause.IN_PLACE, forward.callee)
        own = {id(v) for layer in forward.layers for v in layer.variables}
        return Verdict(
            forward.callee,
            tuple({(id(x.culprit), x.cause): x for x in self.findings}.values()),
            row_axes=tuple(forward.row_axes.items()),
            reads=tuple(v for key, v in self._reads.items() if key not in own),
            rematerialises=self._rematerialises,
            has_effects=self._has_effects,
            batch_norms=tuple(self._batch_norms.values()),
        )

    def _finds_rows_outside(self) -> bool:
        """Tell whether it can reach the step's rows, which another call may replace at any time."""
        given = {self._forward.inputs[key].shape[0] for key in self._trial.cut}
        found = {x.shape[0] for x in self._trial.outside_tensors if has_rows(x)}
        return bool(found & (given | {None}) - {1})

    # Shapes

    def compare_shapes(self, of_one: Hook, of_all: Hook) -> None:
        """Run the call on one row and on all, and note each result or loss without their rows."""
        trial, self.findings, self._forward.row_axes = self._trial, [], {}
        inputs = trial.inputs()
        alone, together = self._run(trial.one_row(inputs), of_one), self._run(inputs, of_all)
        for key, seen in together.items():
            axis = self._row_axis(seen, alone.get(key))
            if key[0] == "result" and axis:
                self._forward.row_axes[key[1]] = axis
                self._note(Cause.AXIS, seen.maker)
            elif key[0] in ("result", "loss") and axis != 0:
                self._note(Cause.LOSS if key[0] == "loss" else Cause.SHAPE, seen.maker)
            elif key[0] == "regularized" and seen.shape == alone.get(key, seen).shape:
                self._note(Cause.LOSS, seen.maker)

    def _row_axis(self, seen: _Seen, alone: _Seen | None) -> int | None:
        """Return the one axis that has a place for each row, if there is one."""
        if alone is None or len(alone.shape) != len(seen.shape):
            return None
        sizes = list(zip(alone.shape, seen.shape, strict=True))
        others = [pair for pair in sizes if pair[0] != pair[1]]
        return sizes.index(others[0]) if others == [(1, self._count)] else None

    # Values

    def compare(self) -> None:
        """Run the call's own code on values. If wild ones fail, tame ones follow."""
        trial, before = self._trial, len(self.findings)

        def run() -> None:
            for self._is_tame in (False, True):
                del self.findings[before:]
                trial.seed, trial.state = 0, 1.0
                with suppress(*(() if self._is_tame else (Exception,))):
                    self._compare(trial.inputs(self._is_tame))
                    return

        trial.first_that_runs(run, trial.attempt)

    def _has_survivors(self) -> bool:
        """Tell whether anything still holds some rows that the last run has made."""

        def find() -> bool:
            survivors = filter(is_float, self._trial.operations.survivors())
            return any(tuple(x.shape)[:1] == (self._count,) for x in survivors)

        return find() and gc.collect() >= 0 and find()

    def _compare(self, inputs: dict[str, Any]) -> None:
        trial, forward = self._trial, self._forward
        with code.watching(self._note):
            together = self._run(inputs)
        if any(np.isnan(x.sketch).any() for x in together.values()):
            raise FloatingPointError("NaN from made-up inputs would hide all that follows.")
        draws = trial.has_drawn
        attributes = [Holder(layer).plain() for layer in forward.layers]
        changed = self._first_change(together, self._run(inputs), slice(None), set(together))
        if changed is not None or trial.operations.draws:
            self._note(Cause.DRAWS, forward.callee if changed is None else changed)
            return
        for layer, before in zip(forward.layers, attributes, strict=True):
            if before != Holder(layer).plain():
                self._note(Cause.STATE, layer)
        counts_steps = any(v.shape in ((), (1,)) and not v.trainable for v in trial.read.values())
        self._compare_alone(inputs)
        culprit = self._mixer(inputs, together, (-1, 0))
        for trial.seed in range(1, _DRAWS * draws * (culprit is None)):
            culprit = culprit or self._mixer(inputs, self._run(inputs), (-(trial.seed % 2),))
        for trial.state in _STATES * counts_steps * (culprit is None):
            run = self._try(inputs)
            culprit = culprit or (self._mixer(inputs, run, (-1, 0)) if run else None)
        trial.seed, trial.state = 0, 1.0
        if culprit is not None:
            self.findings.insert(0, Finding(culprit, Cause.MIXES))
        with rollback.keeping_attributes(forward.layers):
            self._run(inputs)  # the operations of a plain run are the ones to look at
        trial.writes_outside |= self._has_survivors()

    def _mixer(self, inputs: dict[str, Any], together: Sketches, rows: tuple[int, ...]) -> Any:
        """Return the first part in which one of these rows changes with the others, or `None`."""
        trial = self._trial
        for row in rows:
            is_kept = np.arange(self._count) == row % self._count
            # On an accelerator, NaN may reach an index, whose check ends the process.
            for others in (np.nan, 1e3, 1.0)[not trial.attempt.on_host :]:
                factors = np.where(is_kept, 1.0, others)
                self._factors = factors if np.isnan(others) else None
                copies = {k: pick(inputs[k], [row % self._count] * self._count) for k in trial.cut}
                run = self._try(inputs | {k: _times(x, factors) for k, x in copies.items()})
                self._factors = None
                if (
                    run
                    and (found := self._first_change(together, run, row, self._rows)) is not None
                ):
                    return found
                if run and others == 1e3:
                    break
        return None

    def _first_change(self, these: Sketches, those: Sketches, row: Any, keys: set[Any]) -> Any:
        # An accelerator may add in any order, so equal runs need not give equal bits there.
        noise = 0 if self._trial.attempt.on_host else tolerance_for(self._trial.parts, 1e-4)
        for key, seen in these.items():
            other = those.get(key, seen._replace(shape=()))
            if key in keys and (
                seen.shape != other.shape or differ(seen.sketch[row], other.sketch[row], noise)
            ):
                return seen.maker
        return None

    def _compare_alone(self, inputs: dict[str, Any]) -> None:
        """Note if a row depends on its place in the batch, or on the number of rows."""
        trial = self._trial

        def see(x: Any) -> None:  # what cancels in `x - stop_gradient(x)` counts for the gradient
            self._see("stopped", trial.running, {"": x}, len(self._seen))

        with compat.same_noise_for_all_rows(), code.watching_stops(see):
            alone, lengths = self._run(trial.one_row(inputs)), trial.summed
            together = self._run(inputs)
            self._rows = {k for k, x in together.items() if self._row_axis(x, alone.get(k)) == 0}
            for (part, length), (_, other) in zip(lengths, trial.summed, strict=False):
                # As for an expert's capacity, which a few rows do not reach.
                if length != other and not isinstance(part, keras.layers.TextVectorization):
                    self._note(Cause.MIXES, part)
            if trial.has_drawn:
                return
            tolerance = tolerance_for(trial.parts, 1e-3, *(x.dtype for x in together.values()))
            for key in (key for key in together if key in self._rows):
                if differ(together[key].sketch[-1], alone[key].sketch[-1], tolerance):
                    self._note(Cause.MIXES, together[key].maker)
                    break
            losses = [key for key, x in together.items() if key[0] == "loss" and not x.shape]
            each = [self._run(trial.one_row(inputs, i)) for i in range(self._count * bool(losses))]
        for key in losses:
            mean = np.mean([run.get(key, together[key]).sketch for run in each], 0)
            if differ(mean, together[key].sketch, tolerance):
                self._note(Cause.NO_MEAN, together[key].maker)

    # One run

    def _try(self, inputs: Mapping[str, Any]) -> Sketches | None:
        """Run the call on rows that the user's layer may refuse, with an error of any type."""
        try:
            return self._run(inputs)
        except Exception:
            return None

    def _run(self, inputs: Mapping[str, Any], for_shapes: Hook | None = None) -> Sketches:
        trial, forward = self._trial, self._forward
        self._seen, self._calls = Sketches(), Counter[int]()
        self._for_shapes, trial.hook = for_shapes, self._call
        before = list(map(_contents, forward.layers))
        with ExitStack() as stack:
            for layer in forward.layers:
                stack.enter_context(compat.wrap_add_loss(layer, partial(self._add_loss, layer)))
                if isinstance(layer, keras.layers.BatchNormalization):
                    stack.enter_context(compat.wrap_moments(layer, partial(self._moments, layer)))
            tensors, losses, changes = trial.run(inputs)
        self._reads |= trial.read
        forward.batch_norms = list(self._batch_norms.values())
        for variable in forward.state_among(map(forward.variables.__getitem__, changes)):
            self._note(Cause.STATE, forward.owner_of(variable))
        for layer, contents in zip(forward.layers, before, strict=True):
            if contents != _contents(layer):
                self._note(Cause.OTHER_STATE, layer)
        is_plain = all(map(arrays.is_plain, keras.tree.flatten(forward.output_form)))
        if not (is_plain and all(map(is_dense, tensors.values()))):
            self._note(Cause.SHAPE, forward.callee)
        self._has_effects |= any(forward.output_form[1]) or bool(losses)
        self._see("result", forward.callee, tensors)
        for (key, loss), layer in zip(losses.items(), forward.owners, strict=True):
            self._see("loss", layer, {key: loss})
        return self._seen

    def _see(self, place: Any, maker: Any, tensors: Tensors, *call: Any) -> None:
        for key, x in tensors.items():
            if is_dense(x) and autodiff.has_value(x):  # a loop's body may be traced
                sketch = np.zeros(0) if self._for_shapes else _sketch(x)
                self._seen[place, *call, key] = _Seen(maker, tuple(x.shape), dtype_of(x), sketch)

    def _call(self, part: Any, call: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
        self._calls[id(part)] += 1
        number, trial = (id(part), self._calls[id(part)]), self._trial
        self._rematerialises |= trial.operations.is_rematerialised()
        if self._for_shapes:
            outputs = self._for_shapes(part, call, arguments, keywords)
            if getattr(part, "activity_regularizer", None) is not None:
                self._see("regularized", part, arrays.unpack(outputs, "")[1], number)
            return outputs
        given = arrays.unpack((arguments, keywords), "input")[1]
        self._see("input", [self._forward.callee, *trial.stack][-2], given, number)
        member = self.members.get(shapes_key(part, given))
        if member and all(map(autodiff.has_value, given.values())):
            # An input without rows may have been made from all of them, and counts for each.
            sums: Any = 0.0
            for seed, (key, x) in enumerate(given.items()):
                sketch = self._seen["input", number, key].sketch
                each = (sketch * numbers(sketch.shape[1:], seed)).sum(1)
                size = np.prod(x.shape[key in member.cut :]) * len(given) or 1
                sums = sums + (each if key in member.cut else each.sum()) / np.sqrt(size)
            return standing_in(member.outputs, partial(self._by_row, sums))
        outputs = call(*arguments, **keywords)
        self._see("output", part, arrays.unpack(outputs, "output")[1], number)
        return outputs

    def _by_row(self, sums: np.ndarray, spec: Any) -> np.ndarray:
        """Make up an output, each row of which depends on all of that row's inputs."""
        size = int(np.prod(spec.shape[1:]))
        waves = np.sin(sums[:, None] + 3 * numbers([min(size, 257)])).astype("float32")
        waves = 0.5 + 0.4 * waves if self._is_tame else waves
        rows = np.tile(waves, -(-size // 257))[:, :size].reshape(spec.shape)
        has_nan = self._factors is not None and len(rows) == self._count
        return _times(rows, self._factors) if has_nan else rows  # also where integers came in

    def _add_loss(self, layer: Any, stock: Callable[[Any], None], loss: Any) -> None:
        """Leave out an activity regularizer's term, which Keras adds after the layer's call."""
        if layer.activity_regularizer is None or any(layer is x for x in self._trial.stack):
            stock(loss)
            return
        self._has_effects = True
        if type(layer.activity_regularizer) not in _BY_ELEMENT:
            self._note(Cause.LOSS, layer)

    def _moments(self, layer: Any, _: Any, inputs: Any, mask: Any) -> tuple[Any, Any]:
        """Give fixed moments. In the step, passes give the layer those of the whole batch."""
        is_traced = not autodiff.has_value(inputs)
        self._note_batch_norm(layer, is_traced or self._trial.operations.is_rematerialised())
        shape, dtype = (inputs.shape[layer.axis],), dtype_of(inputs)
        return ops.zeros(shape, dtype), ops.ones(shape, dtype)


def _times(rows: Any, factors: Any) -> Any:
    if not (isinstance(rows, np.ndarray) and rows.dtype.kind == "f"):
        return rows
    return rows * factors.reshape(-1, *[1] * (rows.ndim - 1)).astype(rows.dtype)


def _contents(layer: Any) -> list[Any]:
    """List what a layer holds beside Keras's variables: buffers, and tensors in containers."""
    held = (x for x in members.own_attributes(layer).values() if keras.tree.is_nested(x))
    tensors = [id(x) for each in held for x in members.members(each) if members.is_tensor(x)]
    return [tensors, [on_host(x).tobytes() for x in devices.buffers(layer)]]
