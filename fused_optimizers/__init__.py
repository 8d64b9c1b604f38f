"""Exact, fast gradient accumulation for Keras 3.

`AdamAccumulated(8)` on micro-batches of size b gives the weights that
`keras.optimizers.Adam()` gives on batches of size 8 * b.
"""

from typing import TYPE_CHECKING, Any

from . import _startup

__version__ = "0.3.0"

__all__ = [
    "Accumulating",
    "AccumulationWarning",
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
    "OpenWindowWarning",
    "Plan",
    "RMSpropAccumulated",
    "Report",
    "SGDAccumulated",
    "ScheduleFreeAdamWAccumulated",
    "Split",
    "accumulated",
    "callbacks",
    "load_legacy_model",
    "match_batch_norm",
    "plan",
    "split_batches",
    "unwrap",
    "verify",
    "weigh_batches",
]

# Importing the classes registers them with Keras, which `load_model` needs. It also fixes the
# back end and takes seconds, so the command puts it off until it has read its config file.
if TYPE_CHECKING or not _startup.started_as_command():
    _startup.require_keras_3()
    from ._public import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from importlib import import_module

        return getattr(import_module(f"{__name__}._public"), name)
