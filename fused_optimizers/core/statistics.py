"""Tracks the gradient's norm and the noise scale of McCandlish et al., for `track_statistics`.

A window's n parts have gradients g with weights w, of total weight W and mean G. Then
S = (sum(w |g|^2) - W |G|^2) / (n - 1) estimates the noise of one unit of weight without bias,
and |G|^2 - S / W the signal. Their quotient is biased, so each is averaged over updates first.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import numpy as np
from keras import ops

from .. import compat
from ..backends import backend
from ..backends.base.optimizer import Replicas
from ..compat import is_overwritten
from ..protocols import Tensor, Variable

xp = backend.xp
# The averages keep this share at each update. Both start at 0, a bias that their quotient cancels.
DECAY = 0.98
# `Statistics.variables` start so, without a NaN, at which JAX's debugging would stop. A norm of -1
# means none yet. The count stays negative in a window loaded half full, which gives no estimate.
BLANK = (np.float32(0), np.array([-1e9, 0, 0], "float32"), np.array([-1, 0, 0], "float32"))


class Parts(NamedTuple):
    """Describes the micro-batches of a split batch, which reach the optimizer as one gradient."""

    variables: Sequence[Variable]
    # For each variable, sum(w |g|^2), without loss scaling.
    squares: Tensor
    count: Any
    weight: Any
    # What the call's gradient must be divided by to be their mean; `None` if it is the mean.
    basis: Any


def squared_norm(gradients: Sequence[Tensor | None], variables: Sequence[Variable]) -> Tensor:
    pairs = zip(gradients, variables, strict=True)
    return ops.sum(
        backend.squares([g for g, v in pairs if g is not None and not is_overwritten(v)])
    )


class Measured(Protocol):
    """Lists what the statistics need of their window."""

    optimizer: Any
    replicas: Replicas
    share: dict[str, str]
    targets: list[Variable]

    def add_state(self, name: str, value: Any, dtype: str = ..., **options: Any) -> Variable: ...
    def add_counter(self, name: str, value: Any, dtype: str = ..., **options: Any) -> Variable: ...


class Statistics:
    def __init__(self, window: Measured) -> None:
        self._window, self._sources = window, dict[int, Parts]()
        # Of the open window: sum(w |g|^2); and n, W, and the buffers' divisor that gives G. As
        # with the buffers, each replica has a share, and a window's first fold overwrites it.
        self._squares = window.add_state("window_squares", BLANK[0], **window.share)
        self._tally = window.add_counter("window_tally", BLANK[1], "float32", **window.share)
        # The last norm, and the averages of noise and signal.
        self.estimates = window.add_state("gradient_statistics", BLANK[2])
        self.variables = [self._squares, self._tally, self.estimates]
        # Whether the weights are those that `fit` gives unasked. The unit is then a micro-batch.
        self.has_unasked_weights = False

    @contextmanager
    def made_of(self, parts: Parts) -> Iterator[None]:
        caller = self._window.replicas.current()
        self._sources[caller] = parts
        try:
            yield
        finally:
            del self._sources[caller]

    def fold(
        self,
        gradients: list[Tensor | None],
        weight: Tensor,
        scale: Tensor | None,
        is_weighed: bool,
        first: Tensor,
    ) -> None:
        """Count a call that adds `scale * gradients` to the buffers, and `weight` to the window."""
        window = self._window
        parts, counts = self._sources.get(window.replicas.current()), weight > 0
        # A summed loss gives every replica the weight 1, and together they are one micro-batch.
        is_whole = window.optimizer.reduction == "sum" and not is_weighed
        weight = backend.cast(weight, "float32") / (window.replicas.count if is_whole else 1)
        if parts:
            squares = self._own_share(parts)
            tally = [parts.count, parts.weight, weight if parts.basis is None else parts.basis]
        else:
            factor = backend.cast(1 if scale is None else scale, "float32")
            factor = factor / (window.optimizer.loss_scale_factor or 1)
            factor = factor * factor / xp.where(counts, weight, 1.0)
            squares, tally = squared_norm(gradients, window.targets) * factor, [1, weight, weight]
        added = xp.where(counts, xp.stack([backend.cast(x, "float32") for x in tally]), 0.0)
        backend.write(self._tally, xp.where(first, 0.0, backend.read(self._tally)) + added)
        held = ops.where(first, 0.0, self._squares.value)
        self._squares.assign(held + ops.where(counts, squares, 0.0))

    def _own_share(self, parts: Parts) -> Tensor:
        """Sum the squares of this window's variables, which in a `MultiOptimizer` are not all."""
        optimizer = self._window.optimizer
        own = {compat.variable_key(optimizer, variable) for variable in self._window.targets}
        mask = [compat.variable_key(optimizer, variable) in own for variable in parts.variables]
        return ops.sum(
            parts.squares if all(mask) else ops.where(np.array(mask), parts.squares, 0.0)
        )

    def close(self, square: Tensor, divisor: Tensor, was_given_weights: bool) -> None:
        """Update the estimates after an update, given the squared norm of the window's sums."""
        # On torch, the counters are on the host, and the squares on the device.
        count, weight, basis = ops.unstack(ops.convert_to_tensor(backend.read(self._tally)))
        length = ops.sqrt(square) / (self._window.optimizer.loss_scale_factor or 1)
        norm, of_mean = length / ops.cast(divisor, "float32"), ops.square(length / basis)
        noise = (self._squares.value - of_mean * weight) / ops.maximum(count - 1, 1.0)
        unit = weight / count if self.has_unasked_weights and not was_given_weights else 1.0
        new = ops.stack([noise / unit, of_mean - noise / weight])
        is_sound = ops.logical_and(count > 1.5, ops.all(ops.isfinite(new)))
        old = ops.convert_to_tensor(self.estimates.value)[1:]
        averages = ops.where(is_sound, DECAY * old + (1 - DECAY) * new, old)
        self.estimates.assign(ops.concatenate([norm[None], averages]))

    def gradient_norm(self) -> Tensor:
        norm = backend.snapshot(self.estimates)[0]
        return ops.where(norm < 0, np.nan, norm)

    def noise_scale(self) -> Tensor:
        """Return noise over signal, or infinity if the signal's estimate is not positive."""
        _, noise, signal = ops.unstack(backend.snapshot(self.estimates))
        return ops.divide(ops.maximum(noise, 0.0), ops.maximum(signal, 0.0))
