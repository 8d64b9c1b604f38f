"""The names that `fused_optimizers` exports."""

from . import callbacks as callbacks
from .core.planning import Plan as Plan
from .core.planning import plan as plan
from .model import compiling as _compiling
from .model.hooks import weigh_batches as weigh_batches
from .model.moving_statistics import match_batch_norm as match_batch_norm
from .optimizers.accumulating import Accumulating as Accumulating
from .optimizers.adam import AdamAccumulated as AdamAccumulated
from .optimizers.adam import AdamaxAccumulated as AdamaxAccumulated
from .optimizers.adam import AdamWAccumulated as AdamWAccumulated
from .optimizers.adam import LambAccumulated as LambAccumulated
from .optimizers.adam import NadamAccumulated as NadamAccumulated
from .optimizers.adam import ScheduleFreeAdamWAccumulated as ScheduleFreeAdamWAccumulated
from .optimizers.adaptive import AdadeltaAccumulated as AdadeltaAccumulated
from .optimizers.adaptive import AdafactorAccumulated as AdafactorAccumulated
from .optimizers.adaptive import AdagradAccumulated as AdagradAccumulated
from .optimizers.adaptive import FtrlAccumulated as FtrlAccumulated
from .optimizers.adaptive import RMSpropAccumulated as RMSpropAccumulated
from .optimizers.conversion import accumulated as accumulated
from .optimizers.conversion import unwrap as unwrap
from .optimizers.legacy import load_legacy_model as load_legacy_model
from .optimizers.momentum import LionAccumulated as LionAccumulated
from .optimizers.momentum import MuonAccumulated as MuonAccumulated
from .optimizers.momentum import SGDAccumulated as SGDAccumulated
from .splitting.api import Split as Split
from .splitting.api import split_batches as split_batches
from .splitting.check import classes as _classes
from .verification.comparison import Report as Report
from .verification.comparison import verify as verify
from .warnings import AccumulationWarning as AccumulationWarning
from .warnings import OpenWindowWarning as OpenWindowWarning

_compiling.install(_classes.Tests())
