"""Callbacks that steer the window during `fit`, or log it."""

from .model.callbacks import AccumulationScheduler, FlushAtEpochEnd
from .model.update_logger import UpdateLogger

__all__ = ["AccumulationScheduler", "FlushAtEpochEnd", "UpdateLogger"]
