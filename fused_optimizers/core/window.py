"""The window: its state, the fold and the gate."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import keras
import numpy as np
from keras import ops

from .. import compat
from ..backends import backend
from ..backends.base.optimizer import Repeater
from ..compat import is_overwritten, name_of
from ..protocols import Optimizer, Tensor, Variable
from .arguments import GradientTransform
from .micro_batch import IN_BUFFER
from .pending import Fault, PendingCount, mark
from .statistics import Statistics, squared_norm

xp = backend.xp
CLIPPING = ("clipnorm", "clipvalue", "global_clipnorm")


# Guarded variables, each with its guard and its value from before a stage.
Kept = list[tuple[Variable, Tensor, Tensor]]


@dataclass
class Update:
    """What a closing window asks for, and how the optimizer goes about it."""

    # The variables to update, and their positions in the optimizer.
    variables: list[Variable]
    positions: list[int]
    # For a variable of which a trace cannot tell whether the window gave it a gradient: whether
    # it did. If not, its gradient is zero, and it and its moments must be left alone.
    guards: dict[int, Tensor]
    # The micro-batches in the window.
    count: Tensor
    # What the sums are divided by. A replica that read it for itself would get only its share.
    weight: Tensor
    rate: Any = None
    # Whether only Keras's code and ours runs.
    as_stock: bool = False
    # A faster form of the rule, and the division of the gradients that is left to it.
    kernel: Callable[..., None] | None = None
    divisor: Tensor | float = 1.0
    # What saves tracing the rule again for each variable.
    repeat: Repeater | None = None
    # With statistics: the squared norm of the sums.
    square: Any = None
    # What a failure would leave behind: buffers divided in place, and weights half written.
    has_divided: bool = False
    has_written: bool = False
    # By replica: the guarded variables before their constraints.
    unconstrained: dict[int, Kept] = field(default_factory=dict)


class Owner(Optimizer, Protocol):
    """The optimizer, as its window sees it."""

    reduction: str
    skip_nonfinite: bool
    gradient_transform: GradientTransform | None

    def _decayed_rate(self) -> Any: ...
    def _update(self, update: Update) -> None: ...


class Window:
    """The micro-batches since the last update.

    The window's mean gradient is held as `buffer / weight`: a weighted sum and one divisor. In
    that form a sparse gradient touches only its rows, a missing one costs nothing, and the
    states of replicas add up.

    Closing a window only sets `pending` to 0. The next window's first micro-batch overwrites
    `weight`, `seen` and the buffers, so they have a meaning only while `pending` is positive.
    """

    has_buffer = True

    def __init__(self, optimizer: Owner, steps: int) -> None:
        self.optimizer = optimizer
        self.replicas = backend.replicas(optimizer)
        # Each replica holds its own share, and a read from outside the replicas gives the sum.
        shared = {"synchronization": "on_read", "aggregation": "sum"}
        self.share = shared if self.replicas.count > 1 else {}
        self.variables: list[Variable] = []
        self.statistics: Statistics | None = None
        self.steps = self.add_counter("accumulation_steps", steps)
        self.pending = self.add_counter("pending_steps", 0)
        self.skipped = self.add_counter("skipped_steps", 0)
        self.pending_count = PendingCount(self.pending, optimizer.name)
        self.targets: list[Variable] = []
        self.buffers: list[Variable] = []
        # Whether a model weighs the micro-batches.
        self.is_weighed = False
        self._weight_sources: dict[int, Callable[[], Any]] = {}
        self._positive_sources: set[int] = set()

    def add_state(self, name: str, value: Any, dtype: str = "float32", **options: Any) -> Variable:
        return self._add(
            name, keras.initializers.Constant(value), np.shape(value), dtype, **options
        )

    def add_counter(self, name: str, value: Any, dtype: str = "int", **options: Any) -> Variable:
        """State that steers the window, which torch keeps on the host."""
        with backend.counter_scope():
            return self.add_state(name, value, dtype, **options)

    def track_statistics(self) -> None:
        self.statistics = Statistics(self)

    def _add(self, name: str, initializer: Any, shape: Any, dtype: str, **options: Any) -> Variable:
        with keras.name_scope(self.optimizer.name, caller=self.optimizer):
            variable = keras.Variable(
                initializer, tuple(shape), dtype, trainable=False, name=name, **options
            )
        compat.track(self.optimizer, variable)
        self.variables.append(variable)
        return variable

    def check_variables(self, variables: Sequence[Variable]) -> None:
        """Raise, before anything is built, if this window cannot serve these variables."""
        if self.replicas.count > 1 and any(map(is_overwritten, variables)):
            raise ValueError(
                "float8 (`overwrite_with_gradient`) variables are not supported on several "
                "`tf.distribute` replicas, where Keras lets them diverge. Use one device, or JAX."
            )

    @contextmanager
    def undoing_a_failed_build(self) -> Iterator[None]:
        """The state is the largest thing to allocate, and a second try must not add to it."""
        counts = len(self.optimizer.variables), len(self.variables)
        try:
            yield
        except BaseException:
            for variable in self.optimizer.variables[counts[0] :]:
                compat.untrack(self.optimizer, variable)
            del self.variables[counts[1] :]
            self.optimizer.built, self.targets, self.buffers = False, [], []
            raise

    def build(self, variables: Sequence[Variable]) -> None:
        self.targets, self.buffers = list(variables), []
        wide = ["float64" if variable.dtype == "float64" else "float32" for variable in variables]
        self.dtype = "float64" if "float64" in wide else "float32"
        self.weight = self.add_counter("window_weight", 0, self.dtype, **self.share)
        # For each variable, how many micro-batches of positive weight gave it a gradient.
        self.seen = self.add_counter(
            "gradient_counts", np.zeros(len(wide)), "float32", **self.share
        )
        self._build_buffers(wide)

    def _build_buffers(self, dtypes: list[str]) -> None:
        for variable, dtype in zip(self.targets, dtypes, strict=True):
            name = name_of(variable).replace("/", "_").replace(":", "_") + "_buffer"
            layout = compat.layout_of(variable)
            with backend.beside(variable):
                options = {"layout": layout, **self.share}
                self.buffers.append(self._add(name, "zeros", variable.shape, dtype, **options))

    # What the optimizer's calls do

    def apply(self, gradients: list[Tensor | None], weight: Any) -> None:
        pending = self._begin(gradients, weight)
        count, sure = self._fold(gradients, weight, pending, self.replicas.meet())
        unapplied = mark(Fault.UNAPPLIED, count)
        if self.has_buffer:  # a window of one micro-batch can be as it was before the call
            unapplied = xp.where(count == 1, 0, unapplied)

        def close() -> None:
            due = count >= backend.read(self.steps)
            with self.pending_count.holding(xp.where(due, unapplied, count)):
                self._gate(due, count, sure)

        self.replicas.together(close)

    def accumulate(self, gradients: list[Tensor | None], weight: Any) -> None:
        count, _ = self._fold(gradients, weight, self._begin(gradients, weight), None)
        self.pending_count.record(count)

    def flush(self) -> None:
        def close() -> None:
            count = self.pending_count.open(retrying=True)
            with backend.after(backend.progress()):
                self._gate(count > 0, count, set())

        self.replicas.together(close)

    def discard(self) -> None:
        self.pending.assign(0)
        for buffer in self.buffers:
            buffer.assign(ops.zeros(buffer.shape, buffer.dtype))

    def resize(self, steps: int) -> None:
        self.steps.assign(steps)

    def gradients(self) -> list[Tensor]:
        """The window's gradient for each variable, unscaled; zeros where it has none."""
        sums = backend.values(self.buffers)
        seen, divisor = backend.read(self.seen), self._divisor()
        if self.replicas.count > 1 and self.replicas.is_running_one():
            seen, weight, *sums = self.replicas.total([seen, backend.read(self.weight), *sums])
            divisor = weight if self.optimizer.reduction == "mean" else divisor
        live = (seen > 0) & (self.pending_count.open(retrying=True) > 0)
        divisor = xp.where(divisor > 0, divisor, 1.0) * (self.optimizer.loss_scale_factor or 1)
        means = self._means(range(len(sums)), sums, divisor, in_place=False)
        return [ops.where(live[i], mean, 0.0) for i, mean in enumerate(means)]

    # Weights from a model. The stock step passes none, and `LossScaleOptimizer` accepts none.

    def expect_weights(self) -> None:
        self.is_weighed = True

    @contextmanager
    def weighed_by(self, source: Callable[[], Any], is_positive: bool = False) -> Iterator[None]:
        """Ask `source` for the weight of this replica's, or this thread's, micro-batches.

        A traced weight that surely `is_positive` spares the update its guards.
        """
        caller = self.replicas.current()
        self._weight_sources[caller] = source
        if is_positive:
            self._positive_sources.add(caller)
        try:
            yield
        finally:
            self._weight_sources.pop(caller, None)
            self._positive_sources.discard(caller)

    def weight_source(self) -> Callable[[], Any] | None:
        return self._weight_sources.get(self.replicas.current())

    def emptiness(self) -> tuple[Tensor, Tensor]:
        """Whether the window holds no micro-batch, and whether it holds none with a weight."""
        is_new = backend.read(self.pending) == 0
        return is_new, is_new | (backend.read(self.weight) == 0) if self.targets else is_new

    # The fold

    def _begin(self, gradients: list[Tensor | None], weight: Any) -> Tensor:
        """The count so far. In a graph, nothing is written unless the forward pass went well.

        The last variable's gradient is the first to exist. To wait for all of them would keep
        them all in memory, so a failure after that leaves a mark.
        """
        given = [gradient for gradient in gradients if gradient is not None]
        with backend.after(*given[-1:], weight, *backend.shape_checks(gradients, self.targets)):
            return self.pending_count.open()

    def _fold(
        self, gradients: list[Tensor | None], weight: Any, pending: Tensor, others: Any
    ) -> tuple[Tensor, set[int]]:
        """Add one micro-batch: a gradient or `None` for each variable.

        Returns the new count, and the positions of the variables that now surely have a gradient
        in the window, for which a traced update needs no test.
        """
        present = [gradient is not None for gradient in gradients]
        surely_counts = not self.optimizer.skip_nonfinite and (
            weight is None
            or self.replicas.current() in self._positive_sources
            or (isinstance(weight, float) and np.dtype(self.dtype).type(weight) > 0)
        )
        first = pending == 0
        with self.pending_count.holding(self.if_partly_written(pending), others):
            seen = xp.where(first, 0.0, backend.read(self.seen))
            is_weighed, (weight, scale) = (
                weight is not None,
                self._weigh(gradients, weight, pending),
            )
            if self.statistics:
                self.statistics.fold(gradients, weight, scale, is_weighed, first)
            self._fold_gradients(gradients, scale, first, seen)
            counted = backend.cast(present, "float32") * backend.cast(weight > 0, "float32")
            backend.write(self.seen, seen + counted)
            backend.write(self.weight, xp.where(first, 0.0, backend.read(self.weight)) + weight)
        sure = {i for i, given in enumerate(present) if given and surely_counts}
        return xp.where(pending < 0, pending, pending + 1), sure

    def if_partly_written(self, pending: Tensor) -> Tensor:
        partial_fold = mark(Fault.PARTIAL_FOLD, pending)
        # An empty window is overwritten anyway, but another replica may have gone on.
        return partial_fold if self.replicas.count > 1 else xp.where(pending == 0, 0, partial_fold)

    def _weigh(
        self, gradients: list[Tensor | None], given: Any, pending: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """This replica's share of the micro-batch's weight, and the factor for its gradients.

        Keras divides each replica's mean loss by the number of replicas. The factor undoes
        that, so the state is the same on any number of them. `None` stands for a factor of 1.
        """
        shares = self.replicas.count if self.optimizer.reduction == "mean" else 1
        weight = backend.cast(1 / shares if given is None else given, self.dtype)
        dropped = None
        if given is not None and not isinstance(given, float):  # a trace cannot raise
            dropped = xp.logical_not(xp.isfinite(weight) & (weight >= 0))
        if self.optimizer.skip_nonfinite:
            dropped = self._any_nonfinite(gradients, weight, dropped)
        if dropped is None:
            return weight, None if given is None else weight * shares
        if self.optimizer.skip_nonfinite or self.replicas.count == 1:  # all replicas agree
            skipped = backend.read(self.skipped) + backend.cast(dropped, self.skipped.dtype)
            backend.write(self.skipped, skipped)
        weight = xp.where(dropped, 0.0, weight)
        return weight, weight * shares

    def _any_nonfinite(
        self, gradients: list[Tensor | None], weight: Tensor, dropped: Tensor | None
    ) -> Tensor:
        given = [gradient for gradient in gradients if gradient is not None]
        bad = xp.logical_not(backend.all_finite(given) if given else True)
        if self.replicas.count > 1:
            bad &= weight > 0  # an empty replica's mean loss is 0 / 0
        if dropped is not None:
            bad |= dropped
        return self.replicas.total([backend.cast(bad, "float32")])[0] > 0

    def _fold_gradients(
        self, gradients: list[Tensor | None], scale: Tensor | None, first: Tensor, seen: Tensor
    ) -> None:
        buffers, summed = [], []
        for i, (buffer, gradient) in enumerate(zip(self.buffers, gradients, strict=True)):
            if gradient is IN_BUFFER:
                continue
            if not is_overwritten(self.targets[i]):
                buffers.append(buffer)
                summed.append(gradient)
            elif gradient is not None:
                # A float8 "gradient" is a new range, and the window needs the widest.
                gradient = ops.cast(gradient, buffer.dtype)
                held = backend.snapshot(buffer)
                widest = ops.where(seen[i] > 0, ops.maximum(held, gradient), gradient)
                buffer.assign(widest if scale is None else ops.where(scale > 0, widest, held))
        backend.fold(buffers, summed, scale, first)

    # The gate

    def _gate(self, due: Tensor, count: Tensor, sure: set[int]) -> None:
        """If `due`, update and close the window."""
        # The buffers are only read inside the branch: as its outputs, XLA would copy them.
        own = set(map(id, self.variables))
        writes = self.targets + [v for v in self.optimizer.variables if id(v) not in own]
        writes += [self.statistics.estimates] if self.statistics else []

        def update_if(condition: Tensor) -> None:
            backend.when(condition, lambda: self._update(count, sure), writes)

        if sure:
            update_if(due)
        elif self.replicas.count == 1:
            update_if(due & self._has_gradient())
        else:  # reading `seen` crosses replicas, which must not happen inside a window
            backend.when(due, lambda: update_if(self._has_gradient()), ())
        self.pending_count.record(xp.where(due, 0, count))

    def _has_gradient(self) -> Tensor:
        return xp.any(backend.read(self.seen) > 0)

    def _update(self, count: Tensor, sure: set[int]) -> None:
        update = self._describe_update(count, sure)
        try:
            self.optimizer._update(update)
        except BaseException:
            if update.has_divided and not update.has_written:
                self._divide_buffers(update, 1 / update.weight)
            raise

    def _describe_update(self, count: Tensor, sure: set[int]) -> Update:
        everything = list(range(len(self.targets)))
        chosen, guards = everything, {}
        if len(sure) < len(everything):
            seen = backend.read(self.seen)
            known = backend.known(seen)
            if known is None:
                flags = backend.unstack(seen > 0)
                guards = {i: flags[i] for i in everything if i not in sure}
            else:
                chosen = [i for i in everything if known[i] > 0]
        return Update([self.targets[i] for i in chosen], chosen, guards, count, self._divisor())

    def gradients_for(self, update: Update) -> list[Tensor]:
        """On a replica: the gradients of the update's variables, over all replicas."""
        buffers = [self.buffers[i] for i in update.positions]
        sums, divisor = self.replicas.total(backend.values(buffers)), update.weight
        if self.statistics:  # given the means instead, XLA would write out their squares
            update.square = squared_norm(sums, update.variables)
        dtypes = [(b.dtype, v.dtype) for b, v in zip(buffers, update.variables, strict=True)]
        # Others' code must not get hold of the buffers, which a second try needs.
        in_place = update.as_stock and self.optimizer.gradient_transform is None
        clips = any(getattr(self.optimizer, name) for name in CLIPPING)
        if update.kernel and in_place and not clips and all(a == b for a, b in dtypes):
            update.divisor = divisor  # saves a pass over the model
            return sums
        if in_place and backend.divides_in_place:
            means = self._divide_buffers(update, divisor)
        else:
            means = self._means(update.positions, sums, divisor, in_place=False)
        return [g if a == b else ops.cast(g, b) for g, (a, b) in zip(means, dtypes, strict=True)]

    def _divide_buffers(self, update: Update, divisor: Tensor) -> list[Tensor]:
        entry = backend.read(self.pending)
        with self.pending_count.holding(mark(Fault.PARTIAL_FOLD, update.count)):
            sums = backend.values([self.buffers[i] for i in update.positions])
            means = self._means(update.positions, sums, divisor, in_place=True)
            update.has_divided = True
        self.pending_count.record(entry)
        return means

    def step_from_moments(self, i: int, rate: Tensor) -> None:
        """Update one variable, if this window has no buffer."""
        raise NotImplementedError

    def _divisor(self) -> Tensor:
        if self.optimizer.reduction == "sum":
            return backend.cast(1, self.dtype)
        return backend.read(self.weight)

    def _means(
        self, chosen: Sequence[int], sums: list[Tensor], divisor: Tensor, in_place: bool
    ) -> list[Tensor]:
        summed = [n for n, i in enumerate(chosen) if not is_overwritten(self.targets[i])]
        means = backend.divide([sums[n] for n in summed], divisor, in_place)
        divided = dict(zip(summed, means, strict=True))
        return [divided.get(n, total) for n, total in enumerate(sums)]

    def adopting(self, sums: list[np.ndarray], count: int) -> list[tuple[Variable, Any]]:
        """The assignments that fill the window with `count` micro-batches summed elsewhere."""
        scale = self.optimizer.loss_scale_factor or 1  # Keras unscales before it sums, we after
        return [(self.weight, count), (self.seen, np.full(len(sums), count))] + [
            (buffer, total.astype(buffer.dtype) * (1 if is_overwritten(variable) else scale))
            for buffer, variable, total in zip(self.buffers, self.targets, sums, strict=True)
        ]
