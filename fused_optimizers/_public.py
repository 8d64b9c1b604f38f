"""The names that `fused_optimizers` exports."""

from .accumulating import Accumulating as Accumulating
from .conversion import accumulated as accumulated
from .conversion import unwrap as unwrap
from .optimizers import *  # noqa: F403
from .warnings import AccumulationWarning as AccumulationWarning
from .warnings import OpenWindowWarning as OpenWindowWarning
