"""Find out, on a few real rows, whether a call gives the same for rows together and apart.

Two runs with the same shapes and seeds draw the same noise. So a row that changes when only its
neighbours do has been mixed with them, whatever else is random. The answer depends on the
network's structure, and is found once.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops

from ... import compat
from ...backends import Loop, autodiff, devices
from ...backends.base.autodiff import CannotCut
from ...backends.base.loop import Tensors, dtype_of, has_rows, is_float
from ...shadowing import wrapped
from .. import members, noise
from . import arrays
from .forward import ONCE, Forward, Kind, cannot_join

Arrays = dict[str, np.ndarray]
# The relative differences that rounding explains, by the least precise dtype of a network.
_TOLERANCES = {"float16": 2e-2, "bfloat16": 1e-1}
_TOLERANCE = 1e-3
# Of a model's weights, the part that may see the whole batch without a word.
UNCUT_SHARE = 1 / 3


@dataclass
class Findings:
    # The keys of the inputs that are a batch of rows.
    cut: list[str]
    kinds: dict[str, Kind] = field(default_factory=dict)
    # By a layer's `id`: the kinds of its `add_loss` terms, in order.
    loss_kinds: dict[int, list[Kind]] = field(default_factory=dict)
    # The outputs' bytes for each element of the inputs.
    expansion: float = 0.0
    has_flat_output: bool = False
    # What is not exact in micro-batches, each with its remedy.
    faults: list[str] = field(default_factory=list)
    # Why the call cannot be cut, and why one pass would be wrong.
    against_cutting: str | None = None
    against_one_pass: str | None = None
    # The layers that rewrite a trainable weight at each call, which only a cut call does once.
    rewriters: list[Any] = field(default_factory=list)
    # Whether the faults lie between sub-models, so that cutting those instead is exact.
    cuts_sub_models: bool = False


def elements(inputs: Tensors, keys: Sequence[str]) -> int:
    """0 if a trace does not know a dimension."""
    return sum(math.prod(size or 0 for size in inputs[key].shape) for key in keys)


def rows_among(inputs: Tensors, rows: Any, keys: Sequence[str] | None = None) -> list[str]:
    """The inputs that are as long as the batch, or else as long as the first."""
    lengths = {k: x.shape[0] for k, x in inputs.items() if has_rows(x) and k in (keys or inputs)}
    if not (isinstance(rows, int) and rows in lengths.values()):
        rows = next(iter(lengths.values()), None)
    return [k for k, n in lengths.items() if n == rows or (keys and None in (n, rows))]


def check(forward: Forward, inputs: Tensors, rows: Any, size: int) -> Findings:
    """`inputs` stands for `forward.inputs`, with values. Nothing changes but unbuilt layers."""
    cut = rows_among(inputs, rows)
    # A table, or a mask of positions, may happen to be as long as the batch.
    others = [key for key in cut[1:] if not arrays.is_attached(key)]
    tries = [cut, *([k for k in cut if not k.startswith(key)] for key in others)]
    quiet = [layer for layer in noise.layers_of(forward.network) if noise.is_dropout(layer)]
    # Keras's BatchNormalization has a warning and a remedy of its own.
    quiet += [x for x in forward.layers if isinstance(x, keras.layers.BatchNormalization)]
    failures = []
    for keys in tries:
        with forward.replaying(), noise.in_inference(quiet), devices.full_precision():
            try:
                return _Check(forward, inputs, keys, size).findings()
            except Exception as error:  # the step itself will tell, if it is the user's fault
                failures.append(error)
    cause = " ".join(str(failures[0]).split("Arguments received")[0].split())
    fault = (
        f"'{forward.network.name}' fails on a few rows, so we could not check whether it treats "
        f"its rows independently: {type(failures[0]).__name__}: {cause:.300}"
    )
    return Findings(cut, faults=[fault])


def _on_host(tensor: Any) -> np.ndarray:
    if not autodiff.is_dense(tensor):
        return np.zeros(0)
    array = np.asarray(ops.convert_to_numpy(tensor))
    return array.astype("float32") if "float16" in dtype_of(tensor) else array


def _norm(array: np.ndarray) -> float:
    flat = np.abs(np.nan_to_num(array.ravel(), posinf=0, neginf=0))
    return float(np.einsum("i,i", flat, flat, dtype="float64")) ** 0.5


class _Check:
    def __init__(self, forward: Forward, inputs: Tensors, cut: list[str], size: int) -> None:
        self._forward, self._found = forward, Findings(cut)
        # Two rows without a gradient take less memory than one row with it.
        self._count = count = min(max(size, 2), 4)
        self._all, self._few = list(range(count)), list(range(count - count // 2, count))
        inputs = {key: autodiff.constant(x) for key, x in inputs.items()}
        batch = Loop({key: inputs[key] for key in cut}, 1)
        self._sample = Loop(batch.pick([(batch.rows - 1) * i // (count - 1) for i in self._all]), 1)
        self._inputs, self._rewind = inputs, forward.host.rewind_generators
        dtypes = (layer.compute_dtype for layer in forward.layers)
        self._tolerance = max(_TOLERANCES.get(dtype, _TOLERANCE) for dtype in dtypes)
        self._layers_at_fault: list[Any] = []
        self._read_values()

    def _read_values(self) -> None:
        self._values = {k: autodiff.constant(x) for k, x in self._forward.values().items()}

    def _run(self, order: Sequence[int]) -> Arrays:
        """On these rows of the sample. Each run begins with the same state."""
        self._rewind()
        self._forward.host.rewind_buffers()
        rows = self._sample.pick(order)
        self._outputs = self._forward.run(self._values | self._inputs | rows)
        once = {key: x for key, x in self._outputs.changes.items() if key.startswith(ONCE)}
        return {key: _on_host(x) for key, x in (self._outputs.tensors | once).items()}

    def _draw_anew(self) -> None:
        """Later runs begin with the seeds that the last one left."""
        seeds, self._rewind = self._forward.seeds, devices.save_generators()
        self._values |= {key: x for key, x in self._outputs.changes.items() if key in seeds}

    def _differ(self, a: np.ndarray, b: np.ndarray) -> bool:
        if a.shape != b.shape or a.dtype.kind not in "fc":
            return not np.array_equal(a, b)
        with np.errstate(invalid="ignore"):
            return _norm(a - b) > self._tolerance * max(_norm(a), _norm(b)) + 1e-7

    def _any_differ(self, these: Arrays, those: Arrays) -> bool:
        return any(self._differ(x, those[key]) for key, x in these.items() if key in those)

    def findings(self) -> Findings:
        forward, found = self._forward, self._found
        if not all(layer.built for layer in forward.layers):
            self._run(self._all)  # Keras gives new weights their values only after the call
            self._read_values()
        try:
            with autodiff.watching(forward.network, {}):
                together = self._run(self._all)
        except CannotCut as obstacle:
            found.against_cutting = str(obstacle)
        self._check_state()
        few = self._run(self._few)
        self._sort_outputs(together, few)
        if self._is_repeatable(together):
            self._check_rows(together, few)
        self._check_totals()
        self._check_sub_models()
        return found

    def _fault(self, layers: list[Any], message: str) -> None:
        if layers:
            self._layers_at_fault += layers
            self._found.faults.append(message.replace("{}", members.listed(layers)))

    # What a run shows

    def _check_state(self) -> None:
        forward, changes = self._forward, self._outputs.changes
        assigned = (changes.keys() & forward.variables.keys()) - forward.seeds
        changed = {id(forward.variables[key]) for key in assigned}
        layers = [x for x in forward.layers if changed & set(map(id, compat.own_weights(x)[1]))]
        after = [[_on_host(x).copy() for x in devices.buffers(layer)] for layer in forward.layers]
        forward.host.rewind_buffers()
        for layer, buffers in zip(forward.layers, after, strict=True):
            if not all(map(np.array_equal, buffers, map(_on_host, devices.buffers(layer)))):
                layers.append(layer)
        self._stateful = layers
        keys = (key.removeprefix(ONCE) for key in changes if key.startswith(ONCE))
        if once := {id(forward.variables[key]) for key in keys}:
            owners = [x for x in forward.layers if once & set(map(id, compat.own_weights(x)[1]))]
            self._found.rewriters = owners or [forward.network]
            self._found.against_one_pass = "a layer rewrites a weight at each call"

    def _sort_outputs(self, together: Arrays, few: Arrays) -> None:
        forward, found, counts = self._forward, self._found, (self._count, len(self._few))
        plain = arrays.Slot | bool | int | float | str | None
        for leaf in keras.tree.flatten(forward.forms["output"]):
            if not isinstance(leaf, plain):
                found.against_cutting = (
                    f"'{forward.network.name}' returns a {type(leaf).__name__}, and only arrays "
                    "can be joined. Return its arrays, in a dict or a tuple."
                )
        self._totals = []
        for key in self._outputs.tensors:
            shapes = together[key].shape, few[key].shape
            has_a_row_each = [shape[:1] for shape in shapes] == [(n,) for n in counts]
            if has_a_row_each and shapes[0][1:] == shapes[1][1:]:
                found.kinds[key] = "rows"
                found.has_flat_output |= len(shapes[0]) == 1 and key.startswith("output")
            elif shapes[0] == shapes[1] or key.startswith("loss"):
                self._totals.append(key)
            else:
                found.against_cutting = cannot_join(forward.network, shapes[0], self._count)
            if key.startswith("metric"):
                found.against_one_pass = "a layer updates a metric"
            elif key.startswith("output") and key not in found.kinds:
                found.against_one_pass = "an output does not have a row for each row"
        size = sum(together[key].nbytes for key in found.kinds)
        found.expansion = size / max(elements(self._sample.batch, found.cut), 1)

    def _is_repeatable(self, together: Arrays) -> bool:
        self._repeats = not self._any_differ(together, self._run(self._all))
        if not self._repeats:
            self._found.against_cutting = self._found.against_cutting or (
                f"'{self._forward.network.name}' gives another result when it is run again for "
                "its gradient. Draw random numbers from `keras.random`, with a "
                "`keras.random.SeedGenerator` as the seed, and keep state in variables."
            )
        return self._repeats

    # Rows

    def _check_rows(self, together: Arrays, few: Arrays) -> None:
        mixer, rewriters = None, []
        for row in self._all:
            alone = self._run(order := [row] * self._count)
            mixer = mixer or self._mixer(together, row, alone, row, order)
            once = [k for k in alone if k.startswith(ONCE) and self._differ(alone[k], together[k])]
            weights = {id(self._forward.variables[key.removeprefix(ONCE)]) for key in once}
            own = ((x, compat.own_weights(x)) for x in self._forward.layers)
            rewriters += [x for x, made in own if weights & set(map(id, made[0] + made[1]))]
        rewind, values = self._rewind, dict(self._values)
        self._draw_anew()
        again = self._run(self._all)
        if self._outputs.changes.keys() & self._forward.seeds or self._any_differ(together, again):
            for _ in range(20 // self._count):  # a shuffle may have left each row in its place
                alone = self._run(order := [0] * self._count)
                mixer = mixer or self._mixer(again, 0, alone, 0, order)
                self._draw_anew()
                again = self._run(self._all)
        else:  # a row may also depend on its place, or on the number of rows
            mixer = mixer or self._mixer(together, self._all[-1], few, -1, self._few)
        self._rewind, self._values = rewind, values
        self._fault(
            [mixer] if mixer else [],
            "These layers couple rows: {}. Each micro-batch sees only its own, so the result is "
            "not the large batch's. Mix rows in the data pipeline or in the loss instead. In "
            "place of torch's BatchNorm, use GroupNorm, or Keras's BatchNormalization with "
            "`batch_norm_passes`.",
        )
        # Of many layers like it, only the first can be seen to couple rows.
        like_it = type(getattr(mixer, "module", mixer))
        self._stateful = [x for x in self._stateful if type(getattr(x, "module", x)) is not like_it]
        self._stateful += rewriters

    def _mixer(
        self, together: Arrays, row: int, other: Arrays, place: int, order: list[int]
    ) -> Any:
        """The layer for which `row` of the first run differs from `place` of the other, if any."""
        keys = [key for key in together if key in other and not key.startswith(ONCE)]
        keys = [k for k in keys if k not in self._totals and len(together[k]) == self._count]
        if not any(self._differ(together[key][row], other[key][place]) for key in keys):
            return None

        def same(these: list[np.ndarray], those: list[np.ndarray]) -> list[bool | None]:
            """`None` for arrays that differ and are no rows."""
            return [
                not self._differ(a[row], b[place])
                if (a.shape[:1], b.shape[:1]) == ((self._count,), (len(order),))
                else (not self._differ(a, b) or None)
                for a, b in zip(these, those, strict=False)
            ]

        for first, second in zip(self._calls(self._all), self._calls(order), strict=False):
            is_pair = first[0] is second[0]
            if is_pair and all(same(first[1], second[1])) and False in same(first[2], second[2]):
                return first[0]
        return self._forward.network

    def _calls(self, order: list[int]) -> list[tuple[Any, list[np.ndarray], list[np.ndarray]]]:
        """Each layer's call, with its inputs and outputs. Inner layers come first."""
        calls = []

        def on_host(structure: Any) -> list[np.ndarray]:
            return [_on_host(x).copy() for x in arrays.unpack(structure, "")[1].values()]

        def call(layer: Any, stock: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
            inputs, outputs = on_host((arguments, keywords)), stock(*arguments, **keywords)
            calls.append((layer, inputs, on_host(outputs)))
            return outputs

        with ExitStack() as stack:
            for layer in self._forward.layers[1:]:
                stack.enter_context(wrapped(layer, "call", partial(call, layer)))
            self._run(order)
        return calls

    # Outputs without rows

    def _total(self, order: Sequence[int]) -> Arrays:
        found = self._run(order)
        values = {key: found[key].astype("float64") for key in self._totals}
        return {key: x.sum() if key.startswith("loss") else x for key, x in values.items()}

    def _sum_of(self, orders: list[list[int]]) -> Arrays:
        runs = list(map(self._total, orders))
        return {key: np.sum([run[key] for run in runs], 0) for key in self._totals}

    def _sizes(self) -> dict[str, tuple[float, float]]:
        """Each total that is not zero: for many copies of each row, and for few."""
        sizes = []
        for count in (self._count, len(self._few)):
            runs = [self._total([row] * count) for row in self._all]
            sizes.append({k: sum(_norm(np.asarray(run[k])) for run in runs) for k in self._totals})
        return {key: (x, sizes[1][key]) for key, x in sizes[0].items() if sizes[1][key]}

    def _growth(self, draws: list[tuple[float, float]]) -> np.ndarray:
        """How a total grows with the rows, for each draw of noise: 0 as a mean, and 1 as a sum."""
        (many, few), more = np.transpose(draws), self._count / len(self._few) - 1
        return 0.5 + ((many - few) / more - few / 2) / few.mean()  # a quotient would be biased

    @contextmanager
    def _with_other_weights(self) -> Iterator[None]:
        """A penalty may be zero for the weights with which training starts."""
        values, random = self._values, np.random.default_rng(0)
        self._values = values | {
            key: x + ops.cast(random.standard_normal(tuple(x.shape), "float32"), dtype_of(x))
            for key, x in values.items()
            if is_float(x) and self._forward.variables[key].trainable
        }
        try:
            yield
        finally:
            self._values = values

    def _check_totals(self) -> None:
        forward, found, doubtful = self._forward, self._found, []
        if self._totals:
            with ExitStack() as stack:
                if len(sizes := self._sizes()) < len(self._totals):
                    stack.enter_context(self._with_other_weights())
                    sizes = self._sizes()
                doubtful = self._sort_totals(sizes)
        losses = [slot.key for slot in forward.forms["loss"]]
        owners = dict(zip(losses, forward.owners, strict=True))
        kinds = defaultdict(list)
        for key, layer in owners.items():
            kinds[id(layer)].append(found.kinds[key])
        found.loss_kinds = dict(kinds)
        self._fault(
            [owners[key] for key in doubtful if key in owners],
            "These layers give `add_loss` a term that is neither a mean nor a sum over rows: {}. "
            "Each micro-batch computes its own, so the result is not the large batch's. Return "
            "what the term needs as an output, and compute it in the loss.",
        )
        self._fault(
            [forward.network for key in doubtful if key not in owners],
            "These models return or log a value that is neither a mean nor a sum over rows: {}. "
            "Each micro-batch computes its own. Return a row for each row, and compute the value "
            "in the loss or in `train_step`.",
        )

    def _sort_totals(self, sizes: dict[str, tuple[float, float]]) -> list[str]:
        """Gives each total the nearer kind. Returns those that have neither."""
        count = self._count
        # Either set of runs has each row once in each place, and so with that place's noise.
        mixed = self._sum_of([self._all[i:] + self._all[:i] for i in range(count)])
        apart = self._sum_of([[row] * count for row in self._all])
        doubtful = {k for k in self._totals if self._repeats and self._differ(mixed[k], apart[k])}
        doubtful |= set(self._totals) - sizes.keys()
        # With noise, the growth is an estimate. It is repeated until its side is clear.
        draws = {key: [x] for key, x in sizes.items()}
        off = {key: abs(abs(self._growth(x)[0] - 0.5) - 0.5) for key, x in draws.items()}
        unclear = {key for key in draws if off[key] > self._tolerance}
        for _ in range(64):
            if not unclear:
                break
            self._draw_anew()
            for key, x in self._sizes().items():
                draws.setdefault(key, []).append(x)
            growth = {key: self._growth(draws[key]) for key in unclear}
            doubtful |= {key for key in unclear if np.ptp(growth[key]) < self._tolerance / 100}
            unclear = {key for key in unclear - doubtful if not _is_clear(growth[key])}
        for key in self._totals:
            is_sum = key in draws and self._growth(draws[key]).mean() > 0.5
            self._found.kinds[key] = "sum" if is_sum else "mean"
        return sorted(doubtful | unclear)

    def _check_sub_models(self) -> None:
        at_fault = list(self._layers_at_fault)
        self._fault(
            self._stateful,
            "These layers change their own weights at each call: {}. They advance once for each "
            "micro-batch, where the large batch advances them once. Return what they need as an "
            "output, and update them in `train_step`.",
        )
        network, found = self._forward.network, self._found
        inner = [x for x in self._forward.layers[1:] if isinstance(x, keras.Model)]
        inside = {id(layer): layer for model in inner for layer in compat.all_layers(model)}
        held = {id(v): v for layer in inside.values() for v in layer.weights}
        is_at_fault = at_fault or (found.against_cutting and self._repeats)
        found.cuts_sub_models = (
            bool(is_at_fault)
            and not any(id(layer) in inside for layer in at_fault)
            and members.size_of(list(held.values()))
            > (1 - UNCUT_SHARE) * members.size_of(network.weights)
        )


def _is_clear(draws: np.ndarray) -> bool:
    """Whether their mean is surely above or below one half."""
    error = np.std(draws, ddof=1) / len(draws) ** 0.5 if len(draws) > 3 else math.inf
    return bool(abs(np.mean(draws) - 0.5) > 3 * error)
