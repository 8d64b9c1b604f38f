"""Callbacks that steer the window during `fit`."""

from .model.callbacks import AccumulationScheduler, FlushAtEpochEnd

__all__ = ["AccumulationScheduler", "FlushAtEpochEnd"]
