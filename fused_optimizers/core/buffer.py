"""Holds the usual window, which sums its micro-batches in one buffer for each variable."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops

from .. import compat
from ..backends import backend
from ..compat import is_overwritten, name_of
from ..protocols import Tensor, Variable
from .pending import Fault, mark
from .statistics import Statistics, squared_norm
from .window import CLIPPING, IN_BUFFER, Owner, Update, Window

xp = backend.xp


class BufferWindow(Window):
    """The window's mean gradient is held as `buffer / weight`: a weighted sum and one divisor.

    In that form a sparse gradient touches only its rows, a missing one costs nothing, and the
    states of replicas add up.
    """

    has_buffer = True

    def __init__(self, optimizer: Owner, steps: int) -> None:
        super().__init__(optimizer, steps)
        self.buffers: list[Variable] = []

    def track_statistics(self) -> None:
        self.statistics = Statistics(self)

    def build(self, variables: Sequence[Variable]) -> None:
        super().build(variables)
        self.buffers = list(map(self._add_buffer, variables))

    def _add_buffer(self, variable: Variable) -> Variable:
        name = name_of(variable).replace("/", "_").replace(":", "_") + "_buffer"
        dtype = "float64" if variable.dtype == "float64" else "float32"
        layout = compat.layout_of(variable)
        with backend.beside(variable):
            return self._add(name, "zeros", variable.shape, dtype, layout=layout, **self.share)

    def discard(self) -> None:
        super().discard()
        for buffer in self.buffers:
            buffer.assign(ops.zeros(buffer.shape, buffer.dtype))

    def gradients(self) -> list[Tensor]:
        """Return each variable's gradient so far without loss scaling, or zeros if it has none."""
        sums = backend.values(self.buffers)
        seen, divisor = backend.read(self.seen), self._divisor()
        if self.replicas.count > 1 and self.replicas.is_running_one():
            seen, weight, *sums = self.replicas.total([seen, backend.read(self.weight), *sums])
            divisor = weight if self.optimizer.reduction == "mean" else divisor
        live = (seen > 0) & (self.pending_count.open(retrying=True) > 0)
        divisor = xp.where(divisor > 0, divisor, 1.0) * (self.optimizer.loss_scale_factor or 1)
        means = self._means(range(len(sums)), sums, divisor, in_place=False)
        return [ops.where(live[i], mean, 0.0) for i, mean in enumerate(means)]

    # The fold

    def if_partly_written(self, pending: Tensor) -> Tensor:
        partial_fold = mark(Fault.PARTIAL_FOLD, pending)
        # An empty window is overwritten anyway, but another replica may have gone on.
        return partial_fold if self.replicas.count > 1 else xp.where(pending == 0, 0, partial_fold)

    def _weigh(
        self, gradients: list[Tensor | None], given: Any, pending: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """Return this replica's share of the micro-batch's weight, and its gradients' factor.

        Keras divides each replica's mean loss by the number of replicas. The factor undoes
        that, so the state is the same on any number of them.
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

    # The update

    def _hand_over(self, update: Update) -> None:
        try:
            self.optimizer._run_update(update)
        except BaseException:
            if update.has_divided and not update.has_written:
                self._divide_buffers(update, 1 / update.weight)
            raise

    def gradients_for(self, update: Update) -> list[Tensor]:
        """Return the mean gradients over all replicas, or the sums if each step divides its own."""
        buffers = [self.buffers[i] for i in update.positions]
        sums, divisor = self.replicas.total(backend.values(buffers)), update.weight
        if self.statistics:  # given the means instead, XLA would write out their squares
            update.square = squared_norm(sums, update.variables)
        dtypes = [(b.dtype, v.dtype) for b, v in zip(buffers, update.variables, strict=True)]
        # The user's code gets copies, since an update that it fails is tried again on the buffers.
        in_place = update.as_stock and self.optimizer.gradient_transform is None
        clips = any(getattr(self.optimizer, name) for name in CLIPPING) and not update.clips_late
        if update.divides_late and in_place and not clips and all(a == b for a, b in dtypes):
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

    def _means(
        self, chosen: Sequence[int], sums: list[Tensor], divisor: Tensor, in_place: bool
    ) -> list[Tensor]:
        summed = [n for n, i in enumerate(chosen) if not is_overwritten(self.targets[i])]
        means = backend.divide([sums[n] for n in summed], divisor, in_place)
        divided = dict(zip(summed, means, strict=True))
        return [divided.get(n, total) for n, total in enumerate(sums)]

    def adopting(self, sums: list[np.ndarray], count: int) -> list[tuple[Variable, Any]]:
        """Return assignments that fill the window with `count` micro-batches that Keras summed."""
        scale = self.optimizer.loss_scale_factor or 1  # Keras unscales before it sums, we after
        return [(self.weight, count), (self.seen, np.full(len(sums), count))] + [
            (buffer, total.astype(buffer.dtype) * (1 if is_overwritten(variable) else scale))
            for buffer, variable, total in zip(self.buffers, self.targets, sums, strict=True)
        ]
