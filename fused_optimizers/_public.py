"""The names that `fused_optimizers` exports."""

from . import callbacks as callbacks
from .accumulating import Accumulating as Accumulating
from .batch_norm import match_batch_norm as match_batch_norm
from .conversion import accumulated as accumulated
from .conversion import unwrap as unwrap
from .optimizers import *  # noqa: F403
from .planning import Plan as Plan
from .planning import plan as plan
from .saving.legacy import load_legacy_model as load_legacy_model
from .verification import Report as Report
from .verification import verify as verify
from .warnings import AccumulationWarning as AccumulationWarning
from .warnings import OpenWindowWarning as OpenWindowWarning
from .weighting import weigh_batches as weigh_batches
