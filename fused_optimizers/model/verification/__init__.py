"""`verify`: find out whether a model's micro-batches give the large batch's gradient."""

from .comparison import verify
from .report import Report

__all__ = ["Report", "verify"]
