"""The dedicated classes. Each is its stock optimizer, with `Accumulating` in front."""

from .adam import (
    AdamAccumulated,
    AdamaxAccumulated,
    AdamWAccumulated,
    LambAccumulated,
    NadamAccumulated,
    ScheduleFreeAdamWAccumulated,
)
from .adaptive import (
    AdadeltaAccumulated,
    AdafactorAccumulated,
    AdagradAccumulated,
    FtrlAccumulated,
    RMSpropAccumulated,
)
from .momentum import LionAccumulated, MuonAccumulated, SGDAccumulated

__all__ = [
    "AdadeltaAccumulated",
    "AdafactorAccumulated",
    "AdagradAccumulated",
    "AdamAccumulated",
    "AdamWAccumulated",
    "AdamaxAccumulated",
    "FtrlAccumulated",
    "LambAccumulated",
    "LionAccumulated",
    "MuonAccumulated",
    "NadamAccumulated",
    "RMSpropAccumulated",
    "SGDAccumulated",
    "ScheduleFreeAdamWAccumulated",
]
