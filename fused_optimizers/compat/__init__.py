"""Every private name of Keras or a framework that we use, and every difference between versions.

No upper bound protects these names. Most would raise by themselves if they were gone, and
`require_hooks` checks the rest. Callers write `compat.name`, whichever file holds it.
"""

from .fit import *
from .frameworks import *
from .hooks import *
from .layers import *
from .losses import *
from .optimizers import *
from .steps import *
from .variables import *
from .versions import *
