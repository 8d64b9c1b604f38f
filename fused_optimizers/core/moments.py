"""Serves `buffer=False`, which adds each micro-batch straight to the optimizer's moments."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import keras
from keras import ops

from ..backends import backend
from ..backends.base.optimizer import Backend
from ..compat import is_overwritten, name_of, slots
from ..protocols import Tensor, Variable
from ..shadowing import shadowed
from .buffer import BufferWindow
from .pending import Fault, mark
from .rules import rule_of, updates_as_stock
from .window import CLIPPING, Owner, Update, Window

xp = backend.xp

_NEEDS_MEAN = "it needs the window's whole mean gradient, which is never formed"
_SHARES_FIXED = "each micro-batch has already entered the moments with a share of 1/k"
FOR_WEIGHTS = "`weight=` or `weigh_batches`", "every share of the window is fixed at 1/k"


def _refusal(what: str, reason: str, remedy: str = "") -> ValueError:
    remedy = f"{remedy}, or use" if remedy else "Use"
    return ValueError(f"`buffer=False` does not support {what}: {reason}. {remedy} `buffer=True`.")


def with_buffer(window: Window, feature: str, reason: str = _NEEDS_MEAN) -> BufferWindow:
    """Return the window if it has a buffer, and otherwise raise that `feature` needs one."""
    if not isinstance(window, BufferWindow):
        raise _refusal(feature, reason)
    return window


def _blend(moment: Variable, keep: Tensor, scale: Tensor, squared: bool, gradient: Tensor) -> None:
    """Use plain arithmetic, since a back end's own kernels reach past a view."""
    Backend().blend([moment], [gradient], [keep], scale, squared)


class MomentWindow(Window):
    """Holds its micro-batches in SGD's momentum, exactly, or in Adam's moments by the AdamA rule.

    A variable's moments decay at its first gradient in the window, so that one with no gradient
    at all is left alone. The learning rate is read at the window's start.
    """

    has_buffer = False
    optimizer: Any  # SGD or Adam, with their own settings

    def __init__(self, optimizer: Owner, steps: int) -> None:
        super().__init__(optimizer, steps)
        self._is_sgd = rule_of(type(optimizer)) is keras.optimizers.SGD
        self._check_settings()

    def _check_settings(self) -> None:
        optimizer = self.optimizer
        rules = (keras.optimizers.SGD, keras.optimizers.Adam, keras.optimizers.AdamW)
        if rule_of(type(optimizer)) not in rules or not updates_as_stock(type(optimizer)):
            raise _refusal(
                type(optimizer).__name__,
                "it has no first moment that can hold the mean gradient",
                "Choose SGDAccumulated with momentum, AdamAccumulated or AdamWAccumulated",
            )
        if self._is_sgd and not optimizer.momentum:
            raise _refusal("SGD without momentum", "there is no moment to add to", "Set `momentum`")
        for name in (*CLIPPING, "nesterov", "gradient_transform"):
            if getattr(optimizer, name, None):
                raise _refusal(f"`{name}`", _NEEDS_MEAN, "Leave it out")
        if optimizer.skip_nonfinite:
            raise _refusal("`skip_nonfinite`", "every share of the window is fixed at 1/k")
        if self.replicas.count > 1:
            raise _refusal(
                "several `tf.distribute` replicas",
                "each would add other gradients to moments that must stay equal",
            )

    def check_variables(self, variables: Sequence[Variable]) -> None:
        for variable in filter(is_overwritten, variables):
            raise _refusal(
                f"float8 scales such as '{name_of(variable)}'",
                "they have no moment to hold a sum",
                "Leave the layers unquantized",
            )

    # A window must hold exactly k micro-batches

    def apply(self, gradients: list[Tensor | None], weight: Any) -> None:
        self._require_room(weight, self._known_counts(None))
        super().apply(gradients, weight)

    def accumulate(self, gradients: list[Tensor | None], weight: Any) -> None:
        self._require_room(weight, self._known_counts("accumulate"))
        super().accumulate(gradients, weight)

    def flush(self) -> None:
        pending, steps = self._known_counts("flush")
        if 0 < pending < steps:
            short = f"`flush` of a short window ({pending} of {steps} micro-batches)"
            raise _refusal(short, _SHARES_FIXED, "Let the window carry over")
        super().flush()

    def discard(self) -> None:
        if not self.pending_count.fault():
            raise _refusal("`discard`", "micro-batches cannot be taken out of the moments")
        super().discard()

    def resize(self, steps: int) -> None:
        if self._known_counts("accumulation_steps")[0] > 0:
            change = "changing `accumulation_steps` inside a window"
            raise _refusal(change, _SHARES_FIXED, "Change it when `pending_steps` is 0")
        super().resize(steps)

    def _known_counts(self, eager_call: str | None) -> tuple[int, int]:
        """Return the pending count and k. A trace knows neither, so it refuses `eager_call`."""
        self._check_settings()
        pending, steps = (backend.known(backend.read(v)) for v in (self.pending, self.steps))
        if pending is not None and steps is not None:
            return int(pending), int(steps)
        if eager_call:
            reason = "a trace cannot refuse a window that is short or too long"
            raise _refusal(f"`{eager_call}` inside a compiled function", reason, "Call it eagerly")
        return 0, 1

    def _require_room(self, weight: Any, counts: tuple[int, int]) -> None:
        if weight is not None:
            raise _refusal(*FOR_WEIGHTS)
        if counts[0] >= counts[1]:
            too_many = f"more than {counts[1]} micro-batches a window"
            raise _refusal(too_many, _SHARES_FIXED, "Call `flush`")

    # The fold and the update

    def build(self, variables: Sequence[Variable]) -> None:
        super().build(variables)
        self._rate = self.add_counter("window_rate", 0, self.dtype)

    def if_partly_written(self, pending: Tensor) -> Tensor:
        return mark(Fault.PARTIAL_UPDATE, pending)

    def _weigh(
        self, gradients: list[Tensor | None], given: Any, pending: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        # A traced `apply` cannot refuse a window that `accumulate` has filled. It drops the
        # micro-batch that is one too many, and counts it as skipped.
        full = pending >= backend.read(self.steps)
        skipped = backend.read(self.skipped) + backend.cast(full, self.skipped.dtype)
        backend.write(self.skipped, skipped)
        weight = 1 - backend.cast(full, self.dtype)
        share = weight / (self.optimizer.loss_scale_factor or 1)
        if self.optimizer.reduction == "mean":
            share = share / backend.cast(backend.read(self.steps), self.dtype)
        return weight, share

    def _fold_gradients(
        self, gradients: list[Tensor | None], scale: Any, first: Tensor, seen: Tensor
    ) -> None:
        def read_rate() -> None:
            backend.write(self._rate, backend.cast(self.optimizer._decayed_rate(), self.dtype))

        backend.when(first, read_rate, [self._rate])
        optimizer = self.optimizer
        if self._is_sgd:
            terms = [("momentums", optimizer.momentum, -backend.read(self._rate) * scale, False)]
        else:
            terms = [
                ("momentums", optimizer.beta_1, (1 - optimizer.beta_1) * scale, False),
                ("velocities", optimizer.beta_2, (1 - optimizer.beta_2) * scale * scale, True),
            ]
        given = {i: backend.dense(g) for i, g in enumerate(gradients) if g is not None}
        if not given:
            return
        storage = optimizer._storage
        for kind, decay, factor, squared in terms:
            keep = xp.where(seen > 0, 1.0, backend.cast(decay, self.dtype))
            moments = slots(optimizer, kind)
            coded = [i for i in given if "int" in moments[i].dtype]
            if plain := [i for i in given if i not in coded]:
                dense, kept = [given[i] for i in plain], [keep[i] for i in plain]
                backend.blend([moments[i] for i in plain], dense, kept, factor, squared)
            for i in coded:
                blend = partial(_blend, moments[i], keep[i], factor, squared)
                with storage.open(), shadowed(storage, micro_batch=seen[i] + 1):
                    storage.run(blend, [moments[i].stored], (), [given[i]], is_elementwise=True)

    def _hand_over(self, update: Update) -> None:
        update.rate = ops.convert_to_tensor(backend.read(self._rate))
        self.optimizer._run_update(update)

    def gradients_for(self, update: Update) -> list[Tensor]:
        return [ops.zeros(())] * len(update.positions)  # placeholders that nothing reads

    def step_from_moments(self, i: int, rate: Tensor, variable: Variable) -> None:
        """Move the variable at position `i` by its moments, which hold the whole window by now."""
        optimizer = self.optimizer
        m = slots(optimizer, "momentums")[i]
        if self._is_sgd:
            optimizer.assign_add(variable, m.value)
            return
        v = slots(optimizer, "velocities")[i]
        if optimizer.amsgrad:
            largest = slots(optimizer, "velocity_hats")[i]
            optimizer.assign(largest, ops.maximum(largest, v))
            v = largest
        step = ops.cast(optimizer.iterations + 1, m.dtype)
        bias_1, bias_2 = (
            1 - ops.power(ops.cast(beta, m.dtype), step)
            for beta in (optimizer.beta_1, optimizer.beta_2)
        )
        rate = ops.cast(rate, m.dtype) * ops.sqrt(bias_2) / bias_1
        optimizer.assign_sub(variable, m * rate / (ops.sqrt(v) + optimizer.epsilon))
