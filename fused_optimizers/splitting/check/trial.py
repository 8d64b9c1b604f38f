"""Run one call by itself, on made-up inputs and weights, and leave no trace.

A trial runs in a thread of its own, where no trace, tape or hook of the step is active, and on the
host's CPU if the call runs there. Keras's own layers in it do not run: made-up outputs of the right
shape stand in for theirs.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

import keras
import numpy as np
from keras import ops

from ... import compat
from ...backends import Loop, autodiff, devices
from ...backends.base.autodiff import Operations
from ...backends.base.tensors import Tensors, dtype_of, is_float
from ...model import rollback
from ...protocols import Variable
from ..cut import arrays
from ..cut.forward import Forward, Outputs
from ..cut.nodes import run_graph
from . import outside, table
from .kinds import parts_of

Result = TypeVar("Result")
# Stands in for a part's call. It gets the part, its `call`, and the arguments.
Hook = Callable[[Any, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
# Longer rows are first tried at this length.
_SHORT = 64
# A row by itself is rounded otherwise than among others. This is by how much, for each dtype.
_TOLERANCES = {"float16": 2e-2, "bfloat16": 1e-1}


class CannotRun(Exception):
    """The call fails on all inputs that were tried. `culprit` was running at the last failure."""

    def __init__(self, culprit: Any) -> None:
        self.culprit = culprit


@dataclass
class Context:
    """Holds what the trials for one step know of it."""

    # The rows of a trial, and the size that stands for one which a trace does not know.
    rows: int = 4
    length: int = 8
    # Gives a tensor of the step with its values, or `None`; and a variable's value likewise.
    real: Callable[[Any], Any] = lambda _: None
    real_value: Callable[[Variable], Any] = compat.own_value
    # By kind of call: its verdict, and the shapes of its outputs. They outlast the step.
    known: dict[Any, Any] = field(default_factory=dict)


class Attempt(NamedTuple):
    """Says how inputs are made. The first attempt that runs is taken."""

    is_short: bool
    is_real: bool = False
    on_host: bool = True


def on_host(tensor: Any) -> np.ndarray:
    array = np.asarray(ops.convert_to_numpy(devices.gathered(tensor)))
    if array.dtype.kind in "OSU":
        return np.vectorize(hash, otypes=["int64"])(array)
    return array.astype("float32") if "float16" in array.dtype.name else array


def numbers(shape: Sequence[int], seed: int = 0, is_tame: bool = False) -> np.ndarray:
    """Make up normal numbers; or tame ones, which are valid as probabilities or under a root."""
    generator, size = np.random.default_rng(seed), min(math.prod(shape), 65521)
    some = generator.uniform(0.1, 0.9, size) if is_tame else generator.standard_normal(size)
    return np.resize(some.astype("float32"), shape)


def spec_of(tensor: Any) -> Any:
    return keras.KerasTensor(tuple(tensor.shape), dtype_of(tensor))


def is_dense(tensor: Any) -> bool:
    return isinstance(tensor, keras.KerasTensor | np.ndarray) or autodiff.is_dense(tensor)


def pick(rows: Any, places: Sequence[int]) -> Any:
    return rows[list(places)] if isinstance(rows, np.ndarray) else Loop(rows, 1).pick(places)


def differ(a: np.ndarray, b: np.ndarray, tolerance: float) -> bool:
    if a.shape != b.shape or a.dtype.kind not in "fc" or not tolerance:
        return not np.array_equal(a, b, equal_nan=a.dtype.kind in "fc")
    a, b = (np.nan_to_num(x.astype("complex128"), nan=-1, posinf=1, neginf=-1) for x in (a, b))
    return bool(np.linalg.norm(a - b) > tolerance * max(map(np.linalg.norm, (a, b))) + 1e-6)


def tolerance_for(parts: Sequence[Any], least: float, *dtypes: str) -> float:
    own = (getattr(x, "compute_dtype", "") for x in parts)
    return max(_TOLERANCES.get(x, least) for x in ("", *own, *dtypes))


def output_specs(part: Any, arguments: Any, keywords: Any) -> tuple[Any, Tensors] | None:
    """Return the form and the specs of what a listed part gives, if that is all floats."""
    if not table.is_listed(part):
        return None
    with suppress(Exception):  # it then runs, and raises for itself if its inputs are wrong
        symbolic = partial(
            keras.tree.map_structure, lambda x: spec_of(x) if ops.is_tensor(x) else x
        )
        specs = part.compute_output_spec(*symbolic(arguments), **symbolic(keywords))
        made = {f"output {i:03}": x for i, x in enumerate(keras.tree.flatten(specs))}
        slots = [arrays.Slot(key, len(x.shape)) for key, x in made.items()]
        if all(is_float(x) and None not in x.shape and not x.sparse for x in made.values()):
            return keras.tree.pack_sequence_as(specs, slots), made
    return None


def standing_in(specs: tuple[Any, Tensors], make: Callable[[Any], np.ndarray] | None = None) -> Any:
    """Return outputs with these specs. By default, they are all the same number."""
    make = make or (lambda x: np.full(x.shape, 0.5, "float32"))
    form, made = specs
    return arrays.pack(form, {k: ops.convert_to_tensor(make(x), x.dtype) for k, x in made.items()})


def without_listed_parts(part: Any, call: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
    """Is the `Hook` for a run that only has to give shapes and masks."""
    specs = output_specs(part, arguments, keywords)
    return standing_in(specs) if specs else call(*arguments, **keywords)


class Trial:
    """Tries `forward`, whose inputs under the keys in `cut` have rows."""

    def __init__(self, forward: Forward, cut: Sequence[str], context: Context) -> None:
        self.forward, self.cut, self.context = forward.apart(self._stand_in), cut, context
        self.parts = [x for x in parts_of(forward.callees) if isinstance(x, keras.Operation)]
        self.hook: Hook = without_listed_parts
        self.attempt = Attempt(True)
        # For the next run: the number of its random draws, and the value of each scalar of state.
        self.seed, self.state = 0, 1.0
        # Of the latest run: the parts that it is in, the variables it has read, its operations.
        self.stack: list[Any] = []
        self.read: dict[int, Variable] = {}
        self.operations = Operations(lambda _: None)
        # Whether a run has changed the tensors on an object outside; and those that it can reach.
        self.writes_outside, self.outside_tensors = False, list[Any]()
        self._device, self._weights = devices.present(), dict[Any, np.ndarray]()
        call = self.forward.call
        self.forward.call = lambda *given, **named: self._on_its_device(call, *given, **named)

    # Inputs and weights

    def attempts(self) -> Iterator[Attempt]:
        inputs = self.forward.inputs
        is_real = any(self.context.real(x) is not None for x in inputs.values())
        if any(self.shape_of(key, True) != self.shape_of(key, False) for key in inputs):
            yield Attempt(True)
        yield Attempt(False)
        yield from [Attempt(False, True)] * is_real
        yield from [Attempt(False, is_real, False)] * (self._device is not None)

    def shape_of(self, key: str, is_short: bool) -> tuple[int, ...]:
        """Return the shape of an input. In a short one, long rows of tokens or pixels are cut."""

        def known(x: Any) -> tuple[Any, ...]:
            return tuple((x if (real := self.context.real(x)) is None else real).shape)

        unknown, x = self.context.length, self.forward.inputs[key]
        shape = [
            size or (max(min(unknown, _SHORT), 8) if is_short else unknown) for size in known(x)
        ]
        rows = [self.forward.inputs[k] for k in self.cut]
        long = {known(x)[1] for x in rows if len(x.shape) > 1 + is_float(x)} if is_short else ()
        end = len(shape) - (is_float(x) and len(shape) > 2)
        shape[:end] = (min(size, _SHORT) if size in long else size for size in shape[:end])
        return (self.context.rows, *shape[1:]) if key in self.cut else tuple(shape)

    def inputs(self, is_tame: bool = True) -> dict[str, Any]:
        """Make the inputs. Later rows are shorter: their integers, masks and numbers end in 0."""
        made: dict[str, Any] = {}
        for seed, (key, x) in enumerate(self.forward.inputs.items()):
            if self.attempt.is_real and (real := self.context.real(x)) is not None:
                real = autodiff.constant(devices.gathered(real))
                real = on_host(real) if is_dense(real) and dtype_of(real) != "string" else real
                if key in self.cut:
                    places = np.linspace(0, real.shape[0] - 1, self.context.rows, dtype=int)
                    real = pick(real, places.tolist())
                made[key] = real
                continue
            if not is_dense(x):
                raise ValueError("Only a dense tensor can be made up.")
            shape = self.shape_of(key, self.attempt.is_short)
            made[key] = numbers(shape, seed, is_tame) if is_float(x) else np.ones(shape, "int32")
            if not (is_tame or is_float(x)) and dtype_of(x) != "bool":
                made[key] += numbers(shape, seed) > 0
            if key in self.cut and not (is_tame and is_float(x)):
                made[key] = _padded(made[key], is_float(x))
        return made

    def _stand_in(self, variable: Variable) -> Any:
        """Make up a variable's value. A zero, as in a gate, could hide what a layer does later."""
        self.read[id(variable)], shape = variable, tuple(variable.shape)
        if self.forward.key_of(variable) in self.forward.seeds:
            value = np.array([self.seed + 1, 0])
        elif math.prod(shape) == 1 and not variable.trainable:
            value = np.full(shape, min(self.state, 6e4 if "16" in variable.dtype else math.inf))
        elif not is_float(variable) and "int8" not in variable.dtype:  # it may be a table of places
            real = self.context.real_value(variable)
            value = np.zeros(shape) if real is None else on_host(real)
        else:
            if shape not in self._weights:
                scale = math.prod(shape[:-1]) ** -0.5 if is_float(variable) else 9
                self._weights[shape] = numbers(shape, 9, len(shape) < 2) * np.float32(scale)
            value = self._weights[shape]
        return self._on_its_device(
            ops.convert_to_tensor, _as(value, variable.dtype), variable.dtype
        )

    # Running

    def _on_its_device(self, function: Callable[..., Result], *given: Any, **named: Any) -> Result:
        with devices.host() if self.attempt.on_host or not self._device else self._device():
            return function(*given, **named)

    def first_that_runs(self, function: Callable[[], Result], *only: Attempt) -> Result:
        """Call the function in isolation, with each of the attempts until it does not fail."""
        failure = None
        for attempt in only or self.attempts():
            self.attempt = attempt
            with ThreadPoolExecutor(1) as pool:
                try:
                    return pool.submit(self._isolated, function).result()
                except Exception as error:  # the user's code may refuse made-up inputs in any way
                    failure = error
            autodiff.forget_traces()
        raise CannotRun([self.forward.callee, *self.stack][-1]) from failure

    def _isolated(self, function: Callable[[], Result]) -> Result:
        forward, holders = self.forward, outside.holders_for(self.forward.layers)
        self.outside_tensors = [x for holder in holders for x in holder.tensors()]
        try:
            with ExitStack() as stack:
                stack.enter_context(autodiff.in_a_trial())
                stack.enter_context(devices.full_precision())
                stack.enter_context(rollback.HostState(forward.layers).replaying())
                stack.enter_context(rollback.keeping_attributes(forward.layers))
                for part in self.parts:
                    stack.enter_context(compat.wrap_call(part, partial(self._call, part)))
                    stack.enter_context(compat.wrap_graph(part, run_graph))
                return self._on_its_device(function)
        finally:
            for holder in (holder for holder in holders if holder.has_other_tensors()):
                self.writes_outside = True
                holder.restore()

    def _call(self, part: Any, call: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        # What a listed layer calls is its own affair.
        if compat.is_symbolic() or (self.stack and table.is_listed(self.stack[-1])):
            return call(*arguments, **keywords)
        self.stack.append(part)
        outputs = self.hook(part, call, arguments, keywords)
        self.stack.pop()
        return outputs

    def tensors(self, inputs: Mapping[str, Any]) -> Tensors:
        dtypes = {key: dtype_of(x) for key, x in self.forward.inputs.items()}
        return {
            key: ops.convert_to_tensor(_as(x, dtypes[key]), dtypes[key])
            if isinstance(x, np.ndarray)
            else x
            for key, x in inputs.items()
        }

    def run(self, inputs: Mapping[str, Any]) -> Outputs:
        """Make the call once, from inside `first_that_runs`. Equal seeds give equal draws."""
        self.stack, self.read, self.summed = [], {}, list[tuple[Any, int]]()
        devices.seed_the_host(self.seed)
        devices.save_generators()()  # as before a call's second run, which resets cuDNN's dropout
        generators, tensors = devices.generator_state(), self.tensors(inputs)
        self.operations = Operations(lambda n: self.summed.append((self.running, n)))
        with autodiff.observing(self.operations):
            outputs = self.forward.run(tensors)
        has_new_seed = bool(outputs.changes.keys() & self.forward.seeds)
        self.has_drawn = has_new_seed or generators != devices.generator_state()
        return outputs

    @property
    def running(self) -> Any:
        return self.stack[-1] if self.stack else self.forward.callee

    def one_row(self, inputs: Mapping[str, Any], row: int = -1) -> dict[str, Any]:
        place = [row % self.context.rows]
        return {key: pick(x, place) if key in self.cut else x for key, x in inputs.items()}


def apart(
    owners: Sequence[Any], function: Callable[[], Result], with_layers: bool = True
) -> Result:
    """Call a function that makes its own inputs in a trial, on made-up weights of its owners.

    Raises `CannotRun`. Unless `with_layers`, made-up outputs stand in for those of Keras's layers.
    """
    results = list[Result]()
    forward = Forward(owners, lambda: results.append(function()), ((), {}))
    trial = Trial(forward, (), Context())
    if with_layers:
        trial.hook = lambda _, call, arguments, keywords: call(*arguments, **keywords)
    trial.first_that_runs(lambda: trial.run({}))
    return results[-1]


def _as(array: np.ndarray, dtype: str) -> np.ndarray:
    """Convert on the host, and copy, since a tensor may share its array's memory."""
    return array.astype({"string": "str", "bfloat16": "float32"}.get(dtype, dtype))


def _padded(rows: np.ndarray, are_floats: bool) -> np.ndarray:
    """Put zeros at the end of each row but the first. The last is the shortest."""
    if rows.ndim < 2:
        return rows if are_floats else rows * (np.arange(len(rows)) % 2 == 0)
    lengths = np.linspace(rows.shape[1], rows.shape[1] / 3, len(rows)).round().clip(1)
    is_text = np.arange(rows.shape[1]) < lengths[:, None]
    return rows * is_text.reshape(*is_text.shape, *[1] * (rows.ndim - 2))
