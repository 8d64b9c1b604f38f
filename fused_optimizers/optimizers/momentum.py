"""Optimizers that step along a momentum."""

from typing import Unpack

import keras

from .. import compat
from ..core.arguments import Default, LearningRate, Options, OptionsBesideWeightDecay
from .accumulating import Accumulating, dedicated


@dedicated
class SGDAccumulated(Accumulating, keras.optimizers.SGD):
    """`keras.optimizers.SGD` on the mean gradient g of every `accumulation_steps` micro-batches.

    An update is `m = momentum * m - rate * g` and `w += m`.

    ```python
    model.compile(SGDAccumulated(8, 0.1, momentum=0.9), loss="mse")
    ```

    With momentum, `buffer=False` is exact too. The rate is then read at the window's start.
    """

    def __init__(
        self,
        accumulation_steps: int | None = None,
        learning_rate: LearningRate = Default(0.01),
        momentum: float = 0.0,
        nesterov: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            accumulation_steps,
            learning_rate=learning_rate,
            momentum=momentum,
            nesterov=nesterov,
            **options,
        )


@dedicated
class LionAccumulated(Accumulating, keras.optimizers.Lion):
    """`keras.optimizers.Lion` on the mean gradient of each window."""

    def __init__(
        self,
        accumulation_steps: int | None = None,
        learning_rate: LearningRate = Default(0.001),
        beta_1: float = 0.9,
        beta_2: float = 0.99,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            accumulation_steps, learning_rate=learning_rate, beta_1=beta_1, beta_2=beta_2, **options
        )


@dedicated
class MuonAccumulated(Accumulating, compat.Muon):
    """`keras.optimizers.Muon` on the mean gradient of each window."""

    def __init__(
        self,
        accumulation_steps: int | None = None,
        learning_rate: LearningRate = Default(0.001),
        adam_beta_1: float = 0.9,
        adam_beta_2: float = 0.999,
        adam_weight_decay: float | None = 0.004,
        epsilon: float | None = 1e-7,
        weight_decay: float | None = 0.004,
        *,
        exclude_layers: list[str] | None = None,
        exclude_embeddings: bool = True,
        muon_a: float = 3.4445,
        muon_b: float = -4.775,
        muon_c: float = 2.0315,
        adam_lr_ratio: float = 1,
        momentum: float = 0.95,
        ns_steps: int = 5,
        nesterov: bool = True,
        rms_rate: float | None = 0.2,
        **options: Unpack[OptionsBesideWeightDecay],
    ) -> None:
        super().__init__(
            accumulation_steps,
            learning_rate=learning_rate,
            adam_beta_1=adam_beta_1,
            adam_beta_2=adam_beta_2,
            adam_weight_decay=adam_weight_decay,
            epsilon=epsilon,
            weight_decay=weight_decay,
            exclude_layers=exclude_layers,
            exclude_embeddings=exclude_embeddings,
            muon_a=muon_a,
            muon_b=muon_b,
            muon_c=muon_c,
            adam_lr_ratio=adam_lr_ratio,
            momentum=momentum,
            ns_steps=ns_steps,
            nesterov=nesterov,
            rms_rate=rms_rate,
            **options,
        )
