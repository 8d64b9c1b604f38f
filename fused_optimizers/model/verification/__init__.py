"""`verify`: find out whether a model's micro-batches give the large batch's gradient."""

from .comparison import Report, verify

__all__ = ["Report", "verify"]
