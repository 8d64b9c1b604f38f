"""Callbacks that flush, resize or log the window during `fit`."""

from .model.callbacks import AccumulationScheduler, FlushAtEpochEnd
from .model.update_logger import UpdateLogger

__all__ = ["AccumulationScheduler", "FlushAtEpochEnd", "UpdateLogger"]
