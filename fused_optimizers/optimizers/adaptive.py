"""Optimizers that scale each step by past squared gradients."""

from typing import Unpack

import keras

from ..core.arguments import Default, LearningRate, Options
from .accumulating import Accumulating, dedicated


@dedicated
class RMSpropAccumulated(Accumulating, keras.optimizers.RMSprop):
    """`keras.optimizers.RMSprop` on the mean gradient g of each window.

    An update is `v = rho * v + (1 - rho) * g**2` and `w -= rate * g / sqrt(v + epsilon)`.

    ```python
    model.compile(RMSpropAccumulated(8, 1e-3), loss="mse")
    ```
    """

    def __init__(
        self,
        accumulation_steps: int | None = None,
        learning_rate: LearningRate = Default(0.001),
        rho: float = 0.9,
        momentum: float = 0.0,
        epsilon: float | None = 1e-7,
        centered: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            accumulation_steps,
            learning_rate=learning_rate,
            rho=rho,
            momentum=momentum,
            epsilon=epsilon,
            centered=centered,
            **options,
        )


@dedicated
class AdagradAccumulated(Accumulating, keras.optimizers.Adagrad):
    """`keras.optimizers.Adagrad` on the mean gradient of each window."""

    def __init__(
        self,
        accumulation_steps: int | None = None,
        learning_rate: LearningRate = Default(0.001),
        initial_accumulator_value: float = 0.1,
        epsilon: float | None = 1e-7,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            accumulation_steps,
            learning_rate=learning_rate,
            initial_accumulator_value=initial_accumulator_value,
            epsilon=epsilon,
            **options,
        )


@dedicated
class AdadeltaAccumulated(Accumulating, keras.optimizers.Adadelta):
    """`keras.optimizers.Adadelta` on the mean gradient of each window."""

    def __init__(
        self,
        accumulation_steps: int | None = None,
        learning_rate: LearningRate = Default(0.001),
        rho: float = 0.95,
        epsilon: float | None = 1e-7,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            accumulation_steps, learning_rate=learning_rate, rho=rho, epsilon=epsilon, **options
        )


@dedicated
class AdafactorAccumulated(Accumulating, keras.optimizers.Adafactor):
    """`keras.optimizers.Adafactor` on the mean gradient of each window."""

    def __init__(
        self,
        accumulation_steps: int | None = None,
        learning_rate: LearningRate = Default(0.001),
        beta_2_decay: float = -0.8,
        epsilon_1: float = 1e-30,
        epsilon_2: float = 0.001,
        clip_threshold: float = 1.0,
        relative_step: bool = True,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            accumulation_steps,
            learning_rate=learning_rate,
            beta_2_decay=beta_2_decay,
            epsilon_1=epsilon_1,
            epsilon_2=epsilon_2,
            clip_threshold=clip_threshold,
            relative_step=relative_step,
            **options,
        )


@dedicated
class FtrlAccumulated(Accumulating, keras.optimizers.Ftrl):
    """`keras.optimizers.Ftrl` on the mean gradient of each window."""

    def __init__(
        self,
        accumulation_steps: int | None = None,
        learning_rate: LearningRate = Default(0.001),
        learning_rate_power: float = -0.5,
        initial_accumulator_value: float = 0.1,
        l1_regularization_strength: float = 0.0,
        l2_regularization_strength: float = 0.0,
        l2_shrinkage_regularization_strength: float = 0.0,
        beta: float = 0.0,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            accumulation_steps,
            learning_rate=learning_rate,
            learning_rate_power=learning_rate_power,
            initial_accumulator_value=initial_accumulator_value,
            l1_regularization_strength=l1_regularization_strength,
            l2_regularization_strength=l2_regularization_strength,
            l2_shrinkage_regularization_strength=l2_shrinkage_regularization_strength,
            beta=beta,
            **options,
        )
