"""The window: its counters, the order of a fold, and the gate."""

from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import keras
import numpy as np

from .. import compat
from ..backends import backend
from ..compat import is_overwritten
from ..protocols import Optimizer, Tensor, Variable
from .arguments import GradientTransform
from .pending import Fault, PendingCount, mark
from .statistics import Statistics

xp = backend.xp
CLIPPING = ("clipnorm", "clipvalue", "global_clipnorm")
# What a micro-batch that its model has weighed adds to `seen`, where any other adds 1. So the
# state tells the two kinds of window apart, also in a file of a release that weighed none.
_WEIGHED_MARK = 2.0**-40
# Stands for a gradient that a `BufferSum` has put into its buffer.
IN_BUFFER: Any = object()
# Guarded variables, each with its guard and its value from before a stage.
Kept = list[tuple[Variable, Tensor, Tensor]]


@dataclass
class Update:
    """Describes one update: what a closing window asks for, and how the optimizer makes it."""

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
    # A faster form of the rule.
    kernel: Callable[..., None] | None = None
    # Whether each variable's step can divide its own sum, and the division that is left to it.
    divides_late: bool = False
    # Whether `global_clipnorm` can be a part of that division.
    clips_late: bool = False
    divisor: Tensor | None = None
    # With statistics: the squared norm of the sums.
    square: Any = None
    # What a failure would leave behind: buffers divided in place, and weights half written.
    has_divided: bool = False
    has_written: bool = False
    # By replica: the guarded variables before their constraints.
    unconstrained: dict[int, Kept] = field(default_factory=dict)


class Owner(Optimizer, Protocol):
    """Lists what a window needs of its optimizer."""

    skip_nonfinite: bool
    gradient_transform: GradientTransform | None

    @property
    def reduction(self) -> str: ...
    def _decayed_rate(self) -> Any: ...
    def _run_update(self, update: Update) -> None: ...


class Window:
    """Holds the micro-batches since the last update.

    It counts them, and decides when to update. A subclass holds their gradients: `BufferWindow`
    in a buffer, and `MomentWindow` in the optimizer's moments.

    Closing a window only sets `pending` to 0. The next window's first micro-batch overwrites
    `weight`, `seen` and any buffers, so they have a meaning only while `pending` is positive.
    """

    has_buffer: bool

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
        # Whether `skip_if` is in use, for which the gate must test the weight.
        self.may_skip = False
        self._weight_sources: dict[int, Callable[[], Any]] = {}
        self._positive_sources: set[int] = set()

    def add_state(self, name: str, value: Any, dtype: str = "float32", **options: Any) -> Variable:
        return self._add(
            name, keras.initializers.Constant(value), np.shape(value), dtype, **options
        )

    def add_counter(self, name: str, value: Any, dtype: str = "int", **options: Any) -> Variable:
        """Add state that decides when to update. torch keeps it on the host."""
        with backend.counter_scope():
            return self.add_state(name, value, dtype, **options)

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
        """Drop the state of a failed build, so that a second try does not add to its memory."""
        counts = len(self.optimizer.variables), len(self.variables)
        try:
            yield
        except BaseException:
            for variable in self.optimizer.variables[counts[0] :]:
                compat.untrack(self.optimizer, variable)
            del self.variables[counts[1] :]
            self.optimizer.built, self.targets = False, []
            raise

    def build(self, variables: Sequence[Variable]) -> None:
        self.targets = list(variables)
        self.dtype = "float64" if any(v.dtype == "float64" for v in variables) else "float32"
        self.weight = self.add_counter("window_weight", 0, self.dtype, **self.share)
        # For each variable, positive once a micro-batch of positive weight gave it a gradient.
        self.seen = self.add_counter(
            "gradient_counts", np.zeros(len(variables)), "float32", **self.share
        )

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
        self.close_with(set())

    def close_with(self, sure: Set[int]) -> None:
        """Update from the open window, in which the variables at `sure` have a gradient."""

        def close() -> None:
            count = self.pending_count.open(retrying=True)
            with backend.after(backend.progress()):
                self._gate(count > 0, count, sure)

        self.replicas.together(close)

    def discard(self) -> None:
        self.pending.assign(0)

    def skip_if(self, condition: Tensor) -> None:
        """If `condition` holds, count a lost micro-batch, and end its window without an update.

        An infinite weight marks such a window.
        """
        if not self.targets:
            return
        pending = backend.read(self.pending)
        skips = (backend.cast(condition, "float32") > 0) & (pending >= 0)
        count = xp.where(pending + 1 >= backend.read(self.steps), 0, pending + 1)
        backend.write(self.weight, xp.where(skips, np.inf, backend.read(self.weight)))
        self.pending_count.record(xp.where(skips, count, pending))

    def resize(self, steps: int) -> None:
        self.steps.assign(steps)

    # Weights from a model. The stock step passes none, and `LossScaleOptimizer` accepts none.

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
        """Tell whether the window holds no micro-batch, and whether it holds none with a weight."""
        is_new = backend.read(self.pending) == 0
        return is_new, is_new | (backend.read(self.weight) == 0) if self.targets else is_new

    # The fold

    def _begin(self, gradients: list[Tensor | None], weight: Any) -> Tensor:
        """Read the count so far. In a graph, that waits until the forward pass has gone well.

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
            is_weighed = weight is not None
            is_by_model = is_weighed and self.weight_source() is not None
            if is_by_model and not any(gradient is IN_BUFFER for gradient in gradients):
                weight = self._weight_or_equal_share(weight, pending, seen)
            weight, scale = self._weigh(gradients, weight, pending)
            if self.statistics:
                self.statistics.fold(gradients, weight, scale, is_weighed, first)
            self._fold_gradients(gradients, scale, first, seen)
            counted = backend.cast(present, "float32") * backend.cast(weight > 0, "float32")
            backend.write(self.seen, seen + (counted * _WEIGHED_MARK if is_by_model else counted))
            backend.write(self.weight, xp.where(first, 0.0, backend.read(self.weight)) + weight)
        sure = {i for i, given in enumerate(present) if given and surely_counts}
        return xp.where(pending < 0, pending, pending + 1), sure

    def _weight_or_equal_share(self, weight: Any, pending: Tensor, seen: Tensor) -> Any:
        """Return `weight`, or an equal share if micro-batches without one opened the window."""
        shares = self.replicas.count
        lack = backend.cast(pending, self.dtype) - backend.read(self.weight) * shares
        is_equal = (lack > -1e-3) & ((lack < 1e-3) | self.optimizer.skip_nonfinite)
        is_equal &= xp.any(seen > 1e-3)
        if (known := backend.known(is_equal)) is not None:
            return 1 / shares if known else weight
        return xp.where(is_equal, 1 / shares, backend.cast(weight, self.dtype))

    def if_partly_written(self, pending: Tensor) -> Tensor:
        """Return the entry of `pending_count` while a micro-batch is being added."""
        raise NotImplementedError

    def _weigh(
        self, gradients: list[Tensor | None], given: Any, pending: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """Return the micro-batch's weight and its gradients' factor. `None` stands for 1."""
        raise NotImplementedError

    def _fold_gradients(
        self, gradients: list[Tensor | None], scale: Tensor | None, first: Tensor, seen: Tensor
    ) -> None:
        raise NotImplementedError

    # The gate

    def _gate(self, due: Tensor, count: Tensor, sure: Set[int]) -> None:
        """If `due`, update and close the window."""
        # The buffers are only read inside the branch: as its outputs, XLA would copy them.
        own = set(map(id, self.variables))
        writes = self.targets + [v for v in self.optimizer.variables if id(v) not in own]
        writes += [self.statistics.estimates] if self.statistics else []

        def update() -> None:
            self._hand_over(self._describe_update(count, sure))

        def update_if(condition: Tensor) -> None:
            backend.when(condition, update, writes)

        if sure and not self.may_skip:
            update_if(due)
        elif self.replicas.count == 1:
            update_if(due & self._has_gradient())
        else:  # reading `seen` crosses replicas, which must not happen inside a window
            backend.when(due, lambda: update_if(self._has_gradient()), ())
        self.pending_count.record(xp.where(due, 0, count))

    def _has_gradient(self) -> Tensor:
        found = xp.any(backend.read(self.seen) > 0)
        return found & xp.isfinite(backend.read(self.weight)) if self.may_skip else found

    def _hand_over(self, update: Update) -> None:
        """Have the optimizer make this update."""
        raise NotImplementedError

    def gradients_for(self, update: Update) -> list[Tensor]:
        """Return, on a replica, what the stock `apply` gets for the update's variables."""
        raise NotImplementedError

    def _describe_update(self, count: Tensor, sure: Set[int]) -> Update:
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

    def _divisor(self) -> Tensor:
        if self.optimizer.reduction == "sum":
            return backend.cast(1, self.dtype)
        return backend.read(self.weight)
