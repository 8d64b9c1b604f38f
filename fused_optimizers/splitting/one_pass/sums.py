"""Where one pass keeps the sum of a batch's gradients: in its loop, or in the optimizer."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from keras import ops

from ... import compat
from ...backends import Sum, autodiff, backend
from ...backends.base.loop import LoopResult
from ...backends.base.tensors import Tensors
from ...optimizers.accumulating import Accumulating
from ...protocols import Variable


class BatchSum(Sum):
    """Adds up the gradients for one call of the optimizer, by the place of their variable."""

    # Whether the step adds to it during the backward pass.
    adds_early = False

    def __init__(self, optimizer: Any) -> None:
        super().__init__()
        self.optimizer, self.variables = optimizer, list[Variable]()
        # The sums are held in multiples of this: the first micro-batch's factor, if that is a
        # constant. For all that are like it, a compiler is then left with a plain addition.
        self.unit, self._has_unit = 1.0, False

    def set_variables(self, variables: Sequence[Variable]) -> None:
        self.variables, self.sources = list(variables), dict(enumerate(variables))

    def in_units(self, scale: Any) -> Any:
        if not self._has_unit:
            self.unit, self._has_unit = max(scale, 1.0) if isinstance(scale, float) else 1.0, True
        return scale / self.unit

    def collect(self, loop: Callable[[], LoopResult], early: Sequence[Variable]) -> LoopResult:
        """Run the loop. `early` lists the variables if their gradients may be added at once."""
        return loop()


class BufferSum(BatchSum):
    """Holds the sums in the optimizer's buffers, which saves a copy of the model.

    The window counts them at the next `apply`, which gets `IN_BUFFER` in the place of each.
    """

    @staticmethod
    def is_possible(optimizer: Any, loss_sums: bool) -> bool:
        if not (
            isinstance(optimizer, Accumulating)
            # Others' code must get the gradients themselves.
            and type(optimizer).apply is Accumulating.apply
            and type(optimizer).stateless_apply is Accumulating.stateless_apply
            and (optimizer.reduction == "mean" or loss_sums)
            and optimizer._window.has_buffer
            and not optimizer.skip_nonfinite
        ):
            return False
        # A failure half-way must cost nothing: it is undone, or the window was empty.
        pending = backend.known(backend.read(optimizer._window.pending))
        is_empty = optimizer._state.chosen_steps == 1 if pending is None else bool(pending == 0)
        return backend.is_atomic() or is_empty

    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer)
        self._window, self._scope, self._buffers = optimizer._window, ExitStack(), list[Variable]()
        # The places whose buffers hold a part of this batch, and those that had a dense gradient.
        self.places, self._dense = set[int](), set[int]()
        # Whether a compiler's loop carries the sums, which it keeps in one place by itself.
        self._is_carried = False

    def collect(self, loop: Callable[[], LoopResult], early: Sequence[Variable]) -> LoopResult:
        with self._scope:
            if early and self.adds_in_backward:
                self.adds_early = True
                self.set_variables(early)
                self._open()  # here, and not in the loop's trace or the backward pass's thread
            result = loop()
            for place, total in result.totals.gradients.items():
                self._buffers[place].assign(total * self.unit)
        return result

    def _open(self) -> None:
        """Build the optimizer, and mark its window as being written until the loop has ended."""
        if self._buffers:
            return
        window, scope, count = self._window, self._scope, self._window.pending_count
        self.optimizer.build(self.variables)
        scope.enter_context(window.replicas.lock)
        pending = count.open()
        self._is_empty, self._is_traced = pending == 0, backend.known(pending) is None
        scope.push(lambda failure, *_: None if failure else count.record(pending))
        scope.enter_context(count.holding(window.if_partly_written(pending)))
        places = compat.positions(self.optimizer, self.variables)
        self._buffers = [window.buffers[i] for i in places]

    def start(self, like: Tensors) -> Tensors:
        self._is_carried = backend.is_atomic() and not self.places
        self.places.update(like)
        if not (places := sorted(self.places)):
            return {}
        self._open()
        buffers = [self._buffers[i] for i in places]
        if not self._is_carried:  # such a loop cannot treat its first turn differently for free
            backend.clear(buffers, self._is_empty)
            return {}
        return {
            place: ops.where(self._is_empty, 0.0, total * (1 / self.unit))
            for place, total in zip(places, backend.values(buffers), strict=True)
        }

    def _add(self, gradients: Tensors, scale: Any) -> None:
        if self._is_carried:
            super()._add(gradients, scale)
            return
        self._open()
        # Outside XLA, one sparse addition makes TensorFlow copy the buffer for each dense one.
        if not backend.is_atomic():
            self._dense.update(i for i, x in gradients.items() if autodiff.is_dense(x))
        gradients = {i: backend.dense(x) if i in self._dense else x for i, x in gradients.items()}
        # A loop's body is traced before `start`, which has cleared the buffers when it runs.
        stale = [i for i in gradients if not (self._is_traced or i in self.places)]
        begun = [i for i in gradients if self._is_traced or i in self.places]
        self.places.update(gradients)
        groups: list[tuple[list[int], Any]] = [(stale, self._is_empty), (begun, False)]
        for places, first in groups:
            if places:
                terms = [gradients[i] for i in places]
                backend.fold([self._buffers[i] for i in places], terms, scale * self.unit, first)


class EarlySum(Sum):
    """Passes the gradients of the step's weights on to the batch's sum, and holds any others.

    `places` has each such weight's place in that sum.
    """

    def __init__(
        self, sources: Tensors, places: dict[Any, int], pass_on: Callable[[Tensors], None]
    ) -> None:
        super().__init__(sources)
        self._places, self._pass_on = places, pass_on

    def start(self, like: Tensors) -> Tensors:
        return super().start({key: x for key, x in like.items() if key not in self._places})

    def _add(self, gradients: Tensors, scale: Any) -> None:
        if passed := {self._places[key]: x for key, x in gradients.items() if key in self._places}:
            self._pass_on(passed)  # which applies the micro-batch's factor
        super()._add({key: x for key, x in gradients.items() if key not in self._places}, scale)
