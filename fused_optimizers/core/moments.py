"""`buffer=False`: a window that folds micro-batches straight into the optimizer's moments."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops

from .. import compat
from ..backends import backend
from ..compat import slots
from ..protocols import Optimizer, Tensor, Variable
from .micro_batch import name_of
from .rules import rule_of, updates_as_stock
from .update import Update, is_overwritten
from .window import Window

xp = backend.xp

_NEEDS_MEAN = "it needs the window's whole mean gradient, which is never formed"
_SHARES_FIXED = "each micro-batch has already entered the moments with a share of 1/k"


def refusal(what: str, reason: str, remedy: str = "") -> ValueError:
    remedy = f"{remedy}, or use" if remedy else "Use"
    return ValueError(f"`buffer=False` does not support {what}: {reason}. {remedy} `buffer=True`.")


class MomentWindow(Window):
    """SGD's momentum, exactly, or Adam's two moments by the AdamA rule.

    A variable's moments decay at its first gradient in the window, so that one with no gradient
    at all is left alone. `rate` gives the current learning rate, which is latched at the
    window's start.
    """

    def __init__(self, optimizer: Optimizer, steps: int, rate: Callable[[], Any]) -> None:
        super().__init__(optimizer, steps)
        self._current_rate = rate
        self._is_sgd = rule_of(type(optimizer)) is keras.optimizers.SGD
        self._check_settings()

    def _check_settings(self) -> None:
        optimizer = self.optimizer
        rules = (keras.optimizers.SGD, keras.optimizers.Adam, keras.optimizers.AdamW)
        if rule_of(type(optimizer)) not in rules or not updates_as_stock(type(optimizer)):
            raise refusal(
                type(optimizer).__name__,
                "it has no first moment that can hold the mean gradient",
                "Choose SGDAccumulated with momentum, AdamAccumulated or AdamWAccumulated",
            )
        if self._is_sgd and not optimizer.momentum:
            raise refusal(
                "SGD without momentum", "there is no moment to fold into", "Set `momentum`"
            )
        for name in ("clipnorm", "clipvalue", "global_clipnorm", "nesterov", "gradient_transform"):
            if getattr(optimizer, name, None):
                raise refusal(f"`{name}`", _NEEDS_MEAN, "Leave it out")
        if optimizer.skip_nonfinite:
            raise refusal("`skip_nonfinite`", "every share of the window is fixed at 1/k")
        if self.replicas.count > 1:
            raise refusal(
                "several `tf.distribute` replicas",
                "each would fold other gradients into moments that must stay equal",
            )

    def check_variables(self, variables: Sequence[Variable]) -> None:
        for variable in variables:
            if is_overwritten(variable) or variable.dtype in ("float16", "bfloat16"):
                raise refusal(
                    f"float8 scales or 16-bit weights such as '{name_of(variable)}'",
                    "they have no float32 moment to hold a sum",
                    "Keep the weights in float32, as the mixed policies do",
                )

    def check_call(self, call: str) -> None:
        if call == "weight":
            raise refusal(
                "`weight=` or `weigh_batches`", "every share of the window is fixed at 1/k"
            )
        if call == "accumulated_gradients":
            raise refusal("`accumulated_gradients`", _NEEDS_MEAN)
        if call == "discard":
            raise refusal("`discard`", "micro-batches cannot be taken out of the moments")
        self._check_settings()
        pending, steps = (backend.known(backend.read(v)) for v in (self.pending, self.steps))
        if pending is None or steps is None:
            if call != "apply":
                raise refusal(
                    f"`{call}` inside a compiled function",
                    "a trace cannot refuse a window that is short or too long",
                    "Call it eagerly",
                )
        elif call in ("apply", "accumulate") and pending >= steps:
            raise refusal(
                f"more than {steps} micro-batches a window", _SHARES_FIXED, "Call `flush`"
            )
        elif call == "flush" and 0 < pending < steps:
            raise refusal(
                f"`flush` of a short window ({pending} of {steps} micro-batches)",
                _SHARES_FIXED,
                "Let the window carry over",
            )
        elif call == "accumulation_steps" and pending > 0:
            raise refusal(
                "changing `accumulation_steps` inside a window",
                _SHARES_FIXED,
                "Change it when `pending_steps` is 0",
            )

    def _build_buffers(self, dtypes: list[str], share: dict[str, str]) -> None:
        self._rate = self.add_counter("window_rate", 0, self.dtype)

    def _weigh(self, gradients: list[Tensor | None], given: Any) -> tuple[Tensor, Tensor | None]:
        # A traced `apply` cannot refuse a window that `accumulate` has filled. It drops the
        # micro-batch that is one too many, and counts it as skipped.
        full = backend.read(self.pending) >= backend.read(self.steps)
        skipped = backend.read(self.skipped) + backend.cast(full, self.skipped.dtype)
        backend.write(self.skipped, skipped)
        weight = 1 - backend.cast(full, self.dtype)
        share = weight / (self.optimizer.loss_scale_factor or 1)
        if self.optimizer.reduction == "mean":
            share = share / backend.cast(backend.read(self.steps), self.dtype)
        return weight, share

    def _fold_gradients(
        self, gradients: list[Tensor | None], scale: Tensor, first: Tensor, seen: Tensor
    ) -> None:
        def latch() -> None:
            backend.write(self._rate, backend.cast(self._current_rate(), self.dtype))

        backend.when(first, latch, [self._rate])
        optimizer = self.optimizer
        if self._is_sgd:
            terms = [("momentums", optimizer.momentum, -backend.read(self._rate) * scale, False)]
        else:
            terms = [
                ("momentums", optimizer.beta_1, (1 - optimizer.beta_1) * scale, False),
                ("velocities", optimizer.beta_2, (1 - optimizer.beta_2) * scale * scale, True),
            ]
        given = [i for i, gradient in enumerate(gradients) if gradient is not None]
        tensors = [backend.dense(gradients[i]) for i in given]
        if not given:
            return
        for kind, decay, factor, squared in terms:
            keep = xp.where(seen > 0, 1.0, backend.cast(decay, self.dtype))
            moments = [slots(optimizer, kind)[i] for i in given]
            backend.blend(moments, tensors, [keep[i] for i in given], factor, squared)

    def _update_of(self, chosen: list[int], guards: dict[int, Tensor]) -> Update:
        def placeholders() -> list[Tensor]:
            # The stock `apply` wants gradients, and `_step` ignores them.
            return [ops.zeros(())] * len(chosen)

        rate = ops.convert_to_tensor(backend.read(self._rate))
        return Update(chosen, placeholders, guards, rate, self._step)

    def _step(self, variable: Variable, rate: Tensor) -> None:
        optimizer = self.optimizer
        [i] = compat.positions(optimizer, [variable])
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
