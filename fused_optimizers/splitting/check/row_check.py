"""Find out, on a few rows, whether a call is clean: whether it may be cut into micro-batches.

Two runs with the same shapes and seeds give a row the same bits, unless it has met other rows. So
one row is kept, and the others become copies of it, or NaN, which crosses even a weight of zero.
The row is compared where it enters and leaves each layer, so that no later layer hides a change.
"""

import gc
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from ... import compat
from ...backends import Loop, autodiff, devices
from ...backends.base.autodiff import Operations
from ...backends.base.loop import Tensors, dtype_of, has_rows, is_float
from ...model import members, noise, rollback
from ...shadowing import shadowed
from ..cut import arrays
from ..cut.forward import Forward
from ..cut.nodes import run_graph
from . import outside
from .verdict import Cause

# A row by itself is rounded otherwise than among others. This is by how much, for each dtype.
TOLERANCES = {"float16": 2e-2, "bfloat16": 1e-1}
_TOLERANCE = 1e-3
# How often a call that draws random numbers is checked: it may mix rows for some draws only.
_DRAWS = 12
_BY_ELEMENT = (keras.regularizers.L1, keras.regularizers.L2, keras.regularizers.L1L2)


class Unclean(BaseException):
    """Ends the check. Keras's layers would reword an `Exception`."""

    def __init__(self, culprit: Any, cause: Cause) -> None:
        self.culprit, self.cause = culprit, cause


class _Kind(Enum):
    """Begins the key of a tensor of a run."""

    # Of a layer inside the call; and of the call itself.
    INPUT = auto()
    OUTPUT = auto()
    RESULT = auto()
    LOSS = auto()


class _Seen(NamedTuple):
    """Holds what is kept of one tensor of a run."""

    maker: Any
    shape: tuple[int, ...]
    dtype: str
    # Checksums of its first row and its last, and some numbers of the last.
    checksums: tuple[int, int]
    numbers: np.ndarray


Run = dict[Any, _Seen]


def on_host(tensor: Any) -> np.ndarray:
    array = np.asarray(ops.convert_to_numpy(devices.gathered(tensor)))
    if array.dtype.kind in "OSU":
        return np.vectorize(hash, otypes=["int64"])(array)
    return array.astype("float32") if "float16" in array.dtype.name else array


def _seen(maker: Any, tensor: Any) -> _Seen:
    array = on_host(tensor)
    first, last = (np.ravel(array[i] if array.ndim and len(array) else array) for i in (0, -1))
    checksums = zlib.crc32(first.tobytes()), zlib.crc32(last.tobytes())
    numbers = last[:: last.size // 1000 + 1].copy()
    return _Seen(maker, array.shape, dtype_of(tensor), checksums, numbers)


class RowCheck:
    """Checks one call. `sample` holds a few rows of the inputs to cut, and `whole` the others.

    The BatchNormalization layers in `served` may train: passes will give them the batch's moments.
    """

    def __init__(
        self, forward: Forward, sample: Tensors, whole: Tensors, served: Sequence[Any]
    ) -> None:
        self._forward, self._sample, self._whole = forward, Loop(sample, 1), whole
        self._served, self._count = served, self._sample.rows
        self._all = list(range(self._count))
        self._rewind = forward.host.rewind_generators
        forward.batch_norms = self.batch_norms = list[Any]()
        forward.on_read, forward.on_assign = self._note_read, self._refuse_state
        # The variables that are read inside the framework's own rematerialisation.
        self.rematerialised: set[str] = set()
        self.operations = Operations(self._note_running_sum)
        # The tensors that have a row for each row, by their place in a run.
        self._rows: set[Any] = set()
        # For the running call: the layers that it is in, and the row that gets no NaN.
        self._stack = [forward.callee]
        self._factors: Any = None
        self._poisoned: Callable[[Any], bool] = lambda layer: True

    def check(self) -> Tensors:
        """Return the sample's outputs, or raise `Unclean`. It leaves no trace on the model."""
        holders = outside.holders_for(self._forward.layers)
        try:
            outputs = self._check()
        finally:
            written = [holder for holder in holders if holder.has_other_tensors()]
            for holder in written:
                holder.restore()
        self.leaves_a_tensor = bool(written) or self._has_survivors()
        self.finds_tensors = [x for holder in holders for x in holder.tensors()]
        return outputs

    def _has_survivors(self) -> bool:
        """Tell whether anything still holds some rows that the last run has made."""

        def find() -> bool:
            survivors = filter(is_float, self.operations.survivors())
            return any(tuple(x.shape)[:1] == (self._count,) for x in survivors)

        self._outputs, self._changes = Tensors(), Tensors()
        return find() and gc.collect() >= 0 and find()

    def _check(self) -> Tensors:
        forward = self._forward
        self._regularized = [x for x in forward.layers if _is_by_element(x.activity_regularizer)]
        with ExitStack() as stack:
            stack.enter_context(devices.full_precision())
            stack.enter_context(forward.replaying())
            stack.enter_context(rollback.keeping_attributes(forward.layers))
            stack.enter_context(noise.in_inference(list(filter(_is_dropout, forward.layers))))
            for layer in self._regularized:
                stack.enter_context(shadowed(layer, activity_regularizer=None))
            for layer in self._served:
                stack.enter_context(compat.wrap_moments(layer, partial(self._moments, layer)))
            for layer in forward.layers:
                stack.enter_context(compat.wrap_call(layer, partial(self._call, layer)))
                stack.enter_context(compat.wrap_graph(layer, run_graph))
            self._values = weights_without_zeros(forward)
            try:
                return {key: ops.copy(x) for key, x in self._compare().items()}
            except Exception as error:  # the step itself will tell, if it is the user's fault
                raise Unclean(self._stack[-1], Cause.FAILS) from error

    # The comparisons

    def _compare(self) -> Tensors:
        forward = self._forward
        self._check_for_kept_traces()
        alone, lengths = self._run(self._all[-1:]), self._summed_lengths
        together, outputs = self._run(self._all), self._outputs
        self._find_rows(alone, together)
        for (layer, length), (_, other) in zip(lengths, self._summed_lengths, strict=False):
            if length != other:  # as for an expert's capacity, which a few rows do not reach
                raise Unclean(layer, Cause.MIXES)
        draws = self._draws
        attributes = list(map(_plain_attributes, forward.layers))
        for row in (-1, 0):
            self._compare_row(together, row)
        for layer, before in zip(forward.layers, attributes, strict=True):
            if before != _plain_attributes(layer):
                raise Unclean(layer, Cause.STATE)
        for number in range(_DRAWS if draws else 0):
            self._draw_anew()
            self._compare_row(self._run(self._all), -(number % 2), with_copies=False)
        if not draws:
            self._compare_alone(alone, together)
        return outputs

    def _check_for_kept_traces(self) -> None:
        """Raise if a second run reads fewer variables, since JAX has then kept a trace."""
        reads, read = [], self._forward.read
        for _ in range(2 * autodiff.keeps_traces):
            read.clear()
            with suppress(Unclean):  # the runs that follow raise it again
                self._try(self._all[-1:])
            reads.append(set(read))
        if reads and reads[1] < reads[0]:
            autodiff.forget_traces()
            raise Unclean(self._forward.callee, Cause.COMPILED)

    def _find_rows(self, alone: Run, together: Run) -> None:
        for key, seen in together.items():
            shapes = seen.shape, alone[key].shape if key in alone else None
            if shapes == ((self._count, *seen.shape[1:]), (1, *seen.shape[1:])):
                self._rows.add(key)
            elif key[0] is _Kind.LOSS or (
                key[0] is _Kind.OUTPUT and seen.maker in self._regularized
            ):
                raise Unclean(seen.maker, Cause.LOSS)
            elif key[0] is _Kind.RESULT:
                raise Unclean(seen.maker, Cause.SHAPE)

    def _compare_row(self, together: Run, row: int, with_copies: bool = True) -> None:
        """Raise if the first or the last row of any tensor changes with the other rows."""
        copies = [self._all[row]] * self._count
        runs = [self._run_with_nan(copies, row)]
        for run in runs + ([self._run(copies)] if with_copies or not runs[0] else []):
            if run and (culprit := self._first_change(together, run, row)) is not None:
                unsteady = self._first_change(together, self._run(self._all), row)
                if unsteady is not None:
                    raise Unclean(unsteady, Cause.DRAWS)
                raise Unclean(culprit, Cause.MIXES)

    def _first_change(self, these: Run, those: Run, row: int) -> Any:
        for key, seen in these.items():
            if key in self._rows and seen.checksums[row] != those.get(key, _MISSING).checksums[row]:
                return seen.maker
        return None

    def _compare_alone(self, alone: Run, together: Run) -> None:
        """Raise if a row depends on its place in the batch, or on the number of rows."""
        dtypes = {layer.compute_dtype for layer in self._forward.layers}
        dtypes |= {seen.dtype for seen in together.values()}  # as under `torch.autocast`
        tolerance = max((TOLERANCES.get(x, _TOLERANCE) for x in dtypes), default=_TOLERANCE)
        for key, seen in together.items():
            if key in self._rows and _differ(seen.numbers, alone[key].numbers, tolerance):
                raise Unclean(seen.maker, Cause.MIXES)

    def _draw_anew(self) -> None:
        """Make later runs begin with the seeds that the last one left."""
        seeds, self._rewind = self._forward.seeds, devices.save_generators()
        self._values |= {key: x for key, x in self._changes.items() if key in seeds}

    # One run

    def _run_with_nan(self, places: list[int], row: int) -> Run | None:
        """Run with NaN in the other rows. If that raises, put it only after layers with weights."""
        self._factors = np.where(np.array(self._all) == self._all[row], 1.0, np.nan)
        try:
            for self._poisoned in (lambda layer: True, lambda layer: layer and layer.weights):
                if run := self._try(places):
                    return run
            return None
        finally:
            self._factors = None

    def _try(self, places: list[int]) -> Run | None:
        """Run the call on rows that the user's layer may refuse, with an error of any type."""
        try:
            return self._run(places)
        except Exception:
            return None

    def _with_nan(self, x: Any) -> Any:
        if not (autodiff.is_dense(x) and is_float(x) and x.shape[:1] == (self._count,)):
            return x
        factors = np.reshape(self._factors, (-1, *[1] * (len(x.shape) - 1)))
        return x * ops.convert_to_tensor(factors, dtype_of(x))

    def _run(self, places: Sequence[int]) -> Run:
        """Run the call on these rows of the sample. Each run begins with the same seeds."""
        forward, rows = self._forward, self._sample.pick(places)
        if self._factors is not None and self._poisoned(None):
            rows = {key: self._with_nan(x) for key, x in rows.items()}
        self._rewind()
        self._stack, self._calls, self._seen = [forward.callee], Counter[int](), Run()
        self._summed_lengths: list[tuple[Any, int]] = []
        generators, before = devices.generator_state(), list(map(_contents, forward.layers))
        self.operations = Operations(self._note_running_sum)
        with autodiff.observing(self.operations):
            tensors, losses, self._changes = forward.run(self._values | self._whole | rows)
        self._outputs = tensors
        if self.operations.draws:
            raise Unclean(forward.callee, Cause.DRAWS)
        for layer, contents in zip(forward.layers, before, strict=True):
            if contents != _contents(layer):
                raise Unclean(layer, Cause.STATE)
        if not all(map(arrays.is_plain, keras.tree.flatten(forward.output_form))):
            raise Unclean(forward.callee, Cause.SHAPE)
        for key, x in tensors.items():
            if not autodiff.is_dense(x):
                raise Unclean(forward.callee, Cause.SHAPE)
            self._seen[_Kind.RESULT, key] = _seen(forward.callee, x)
        for (key, x), layer in zip(losses.items(), forward.owners, strict=True):
            self._seen[_Kind.LOSS, key] = _seen(layer, x)
        self._draws = generators != devices.generator_state() or bool(
            self._changes.keys() & forward.seeds
        )
        return self._seen

    def _call(self, layer: Any, stock: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Note the inputs and outputs of a layer inside the call that is checked."""
        if compat.is_symbolic():
            return stock(*arguments, **keywords)
        self._calls[id(layer)] += 1
        call = id(layer), self._calls[id(layer)]
        given = arrays.unpack((arguments, keywords), "input")[1]
        tables = {x.shape[0] for x in self._whole.values() if has_rows(x)}
        first = next(filter(has_rows, given.values()), None)
        is_inner = layer is not self._forward.callee
        if is_inner and first is not None and self._count < first.shape[0] in tables:
            raise Unclean(self._forward.callee, Cause.SHAPE)  # it is another batch, and no table
        self._note((_Kind.INPUT, call), given)
        self._stack.append(layer)
        outputs = stock(*arguments, **keywords)
        form, made = arrays.unpack(outputs, "output")
        self._note((_Kind.OUTPUT, call), made)
        self._stack.pop()
        if self._factors is None or not self._poisoned(layer):
            return outputs
        by_row = {
            k: self._with_nan(x) for k, x in made.items() if (_Kind.OUTPUT, call, k) in self._rows
        }
        return arrays.pack(form, made | by_row) if by_row else outputs

    def _note(self, place: tuple[Any, ...], tensors: Tensors) -> None:
        for key, x in tensors.items():
            if autodiff.is_dense(x) and autodiff.has_value(x):  # a loop's body may be traced
                self._seen[(*place, key)] = _seen(self._stack[-1], x)

    def _note_read(self, key: str) -> None:
        self._forward.read.add(key)
        if self.operations.is_rematerialised():
            self.rematerialised.add(key)

    def _refuse_state(self, variable: Any) -> None:
        """End the run at once: a stateful RNN may give the next layer its whole batch's rows."""
        if self._forward.state_among([variable]):
            raise Unclean(self._forward.owner_of(variable), Cause.STATE)

    def _note_running_sum(self, length: int) -> None:
        if not isinstance(self._stack[-1], keras.layers.TextVectorization):  # it sums row lengths
            self._summed_lengths.append((self._stack[-1], length))

    def _moments(self, layer: Any, _: Any, inputs: Any, mask: Any) -> tuple[Any, Any]:
        """Give fixed moments. Raises under rematerialisation, which would miss the pooled ones."""
        if not autodiff.has_value(inputs) or self.operations.is_rematerialised():
            raise Unclean(layer, Cause.STATISTICS)
        self.batch_norms += [layer] * (layer not in self.batch_norms)
        shape, dtype = (inputs.shape[layer.axis],), dtype_of(inputs)
        return ops.zeros(shape, dtype), ops.ones(shape, dtype)


class ReplayCheck(RowCheck):
    """Checks a call that is not cut, but recomputed: a second run must give the same bits."""

    def _compare(self) -> Tensors:
        self._check_for_kept_traces()
        first, second = (self._run(self._all) for _ in range(2))
        self._rows = set(first)
        if (culprit := self._first_change(first, second, 0)) is not None:
            raise Unclean(culprit, Cause.DRAWS)
        return self._outputs


def keeping_no_activations(layers: Sequence[Any]) -> ExitStack:
    """Return a scope for a trial run, which must fit even where a row's activations do not."""
    stack = ExitStack()
    stack.enter_context(autodiff.observing(Operations(lambda _: None)))
    for layer in layers:
        stack.enter_context(compat.wrap_graph(layer, run_graph))
    return stack


def weights_without_zeros(forward: Forward, of_keras: bool = False) -> Tensors:
    """Return the weights' values. A zero, as in a gate, could hide what a layer will do later.

    So zeros become small numbers in the user's layers, and with `of_keras` in all.
    """
    values = forward.values(v for x in forward.layers for v in members.own_weights(x))
    values = {key: autodiff.constant(x) for key, x in values.items()}
    layers = (x for x in forward.layers if of_keras or not compat.is_of_keras(x))
    generator = np.random.default_rng(0)
    for key in (forward.key_of(v) for x in layers for v in members.own_weights(x)):
        if is_float(x := values[key]) and not ops.any(x != 0):
            numbers = generator.uniform(0.1, 0.2, tuple(x.shape))
            values[key] = ops.convert_to_tensor(numbers, dtype_of(x))
    return values


_MISSING = _Seen(None, (), "", (-1, -1), np.zeros(0))


def _is_dropout(layer: Any) -> bool:
    """Tell whether to switch it off. One whose `noise_shape` names the rows must stay on."""
    return noise.is_dropout(layer) and (getattr(layer, "noise_shape", None) or [1])[0] in (None, 1)


def _is_by_element(regularizer: Any) -> bool:
    return type(regularizer) in _BY_ELEMENT


def _differ(a: np.ndarray, b: np.ndarray, tolerance: float) -> bool:
    if a.dtype.kind not in "fc":
        return not np.array_equal(a, b)
    a, b = (np.nan_to_num(x.astype("complex128"), nan=-1, posinf=1, neginf=-1) for x in (a, b))
    return bool(np.linalg.norm(a - b) > tolerance * max(map(np.linalg.norm, (a, b))) + 1e-6)


def _plain_attributes(layer: Any) -> dict[str, Any]:
    return {k: x for k, x in members.own_attributes(layer).items() if type(x) in members.PLAIN}


def _contents(layer: Any) -> list[Any]:
    """List what a layer holds beside Keras's variables: buffers, and tensors in containers."""
    held = (x for x in members.own_attributes(layer).values() if keras.tree.is_nested(x))
    tensors = [id(x) for each in held for x in members.members(each) if members.is_tensor(x)]
    return [tensors, [on_host(x).tobytes() for x in devices.buffers(layer)]]
