"""The names that `fused_optimizers` exports."""

from . import callbacks as callbacks
from .model import compiling as _compiling
from .model.batch_norm import match_batch_norm as match_batch_norm
from .model.legacy import load_legacy_model as load_legacy_model
from .model.planning import Plan as Plan
from .model.planning import plan as plan
from .model.splitting import Split as Split
from .model.splitting import split_batches as split_batches
from .model.verification import Report as Report
from .model.verification import verify as verify
from .model.weighing import weigh_batches as weigh_batches
from .optimizers import *  # noqa: F403
from .optimizers.accumulating import Accumulating as Accumulating
from .optimizers.conversion import accumulated as accumulated
from .optimizers.conversion import unwrap as unwrap
from .warnings import AccumulationWarning as AccumulationWarning
from .warnings import OpenWindowWarning as OpenWindowWarning

_compiling.install()
