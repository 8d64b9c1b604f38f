"""Adam and its relatives."""

from typing import Any, Unpack

import keras
from keras import ops

from .. import compat
from ..backends import backend
from ..core.arguments import Default, LearningRate, Options, OptionsBesideWeightDecay
from ..core.views import View
from ..core.window import Update
from ..shadowing import shadowed
from .accumulating import Accumulating, dedicated


@dedicated
class AdamAccumulated(Accumulating, keras.optimizers.Adam):
    """`keras.optimizers.Adam` on the mean gradient g of every `accumulation_steps` micro-batches.

    Update t is `m += (1 - beta_1) * (g - m)`, `v += (1 - beta_2) * (g**2 - v)` and
    `w -= rate * sqrt(1 - beta_2**t) / (1 - beta_1**t) * m / (sqrt(v) + epsilon)`
    (Kingma and Ba, arXiv 1412.6980).

    ```python
    model.compile(AdamAccumulated(8, 1e-3), loss="mse")
    model.fit(x, y, batch_size=32)  # as Adam(1e-3) with batch_size=256
    ```

    With `buffer=False` this is **not Adam** but AdamA (Zhang et al., arXiv 2305.19982): each
    micro-batch adds `(1 - beta_1) * g / k` to m and `(1 - beta_2) * (g / k)**2` to v. That sums
    squares where Adam squares the sum, so k identical micro-batches give a step that is sqrt(k)
    times larger.
    """

    def __init__(
        self,
        accumulation_steps: int | None = None,
        learning_rate: LearningRate = Default(0.001),
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float | None = 1e-7,
        *,
        amsgrad: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            accumulation_steps,
            learning_rate=learning_rate,
            beta_1=beta_1,
            beta_2=beta_2,
            epsilon=epsilon,
            amsgrad=amsgrad,
            **options,
        )


@dedicated
class AdamWAccumulated(Accumulating, keras.optimizers.AdamW):
    """`keras.optimizers.AdamW`: `w -= rate * weight_decay * w`, then Adam, once per window.

    With `buffer=False` this is not AdamW but AdamA with weight decay, whose step is up to
    sqrt(k) times larger: see `AdamAccumulated`.
    """

    def __init__(
        self,
        accumulation_steps: int | None = None,
        learning_rate: LearningRate = Default(0.001),
        weight_decay: float = 0.004,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float | None = 1e-7,
        *,
        amsgrad: bool = False,
        **options: Unpack[OptionsBesideWeightDecay],
    ) -> None:
        super().__init__(
            accumulation_steps,
            learning_rate=learning_rate,
            weight_decay=weight_decay,
            beta_1=beta_1,
            beta_2=beta_2,
            epsilon=epsilon,
            amsgrad=amsgrad,
            **options,
        )


@dedicated
class AdamaxAccumulated(Accumulating, keras.optimizers.Adamax):
    """`keras.optimizers.Adamax` on the mean gradient of each window."""

    def __init__(
        self,
        accumulation_steps: int | None = None,
        learning_rate: LearningRate = Default(0.001),
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float | None = 1e-7,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            accumulation_steps,
            learning_rate=learning_rate,
            beta_1=beta_1,
            beta_2=beta_2,
            epsilon=epsilon,
            **options,
        )


@dedicated
class NadamAccumulated(Accumulating, keras.optimizers.Nadam):
    """`keras.optimizers.Nadam` on the mean gradient of each window."""

    def __init__(
        self,
        accumulation_steps: int | None = None,
        learning_rate: LearningRate = Default(0.001),
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float | None = 1e-7,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            accumulation_steps,
            learning_rate=learning_rate,
            beta_1=beta_1,
            beta_2=beta_2,
            epsilon=epsilon,
            **options,
        )


@dedicated
class LambAccumulated(Accumulating, keras.optimizers.Lamb):
    """`keras.optimizers.Lamb` on the mean gradient of each window."""

    def __init__(
        self,
        accumulation_steps: int | None = None,
        learning_rate: LearningRate = Default(0.001),
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float | None = 1e-7,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            accumulation_steps,
            learning_rate=learning_rate,
            beta_1=beta_1,
            beta_2=beta_2,
            epsilon=epsilon,
            **options,
        )


@dedicated
class ScheduleFreeAdamWAccumulated(Accumulating, compat.ScheduleFreeAdamW):
    """`keras.optimizers.ScheduleFreeAdamW`, once per window. `warmup_steps` counts updates.

    On every back end this gives what the stock class gives on JAX. On TensorFlow and torch the
    stock class reads its sequence z after it has overwritten it.
    """

    def __init__(
        self,
        accumulation_steps: int | None = None,
        learning_rate: LearningRate = Default(0.0025),
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float | None = 1e-8,
        warmup_steps: int = 0,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            accumulation_steps,
            learning_rate=learning_rate,
            beta_1=beta_1,
            beta_2=beta_2,
            epsilon=epsilon,
            warmup_steps=warmup_steps,
            **options,
        )

    def _build_rule(self, variables: list[Any]) -> None:
        # Keras copies the weights into z here. That is before `load_model` has loaded them, and
        # after `tf.train.Checkpoint` has restored z. So we make the copy in the first update.
        with shadowed(self, assign=lambda *_: None):
            super()._build_rule(variables)

    def _run_update(self, update: Update) -> None:
        starts = compat.slots(self, "momentums")

        def start_from_weights() -> None:
            for z, variable in zip(starts, self._window.targets, strict=True):
                if z is not None:
                    z.assign(backend.snapshot(variable))

        is_first = backend.snapshot(self.iterations) == 0
        behind = (z.stored.variables if isinstance(z, View) else [z] for z in starts)
        writes = [variable for each in behind for variable in each if variable is not None]
        backend.when(is_first, start_from_weights, writes)
        super()._run_update(update)

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        [position] = compat.positions(self, [variable])
        z = compat.slots(self, "momentums")[position]
        velocity = compat.slots(self, "velocities")[position]
        rate, gradient, step, beta_1, beta_2 = (
            ops.cast(value, variable.dtype)
            for value in (learning_rate, gradient, self.iterations + 1, self.beta_1, self.beta_2)
        )
        if self.warmup_steps > 0:
            rate = rate * ops.minimum(step / self.warmup_steps, 1.0)
        # The weights lie between z and its running average, which must be found before z moves.
        average = (variable - (1 - beta_1) * z) / beta_1
        self.assign_add(velocity, (ops.square(gradient) - velocity) * (1 - beta_2))
        scale = ops.sqrt(velocity / (1 - ops.power(beta_2, step))) + self.epsilon
        self.assign_sub(z, rate * gradient / scale)
        average = (1 - 1 / step) * average + z / step
        self.assign(variable, (1 - beta_1) * z + beta_1 * average)
