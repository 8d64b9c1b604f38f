"""The sum of the gradients on JAX is the plain one, which XLA fuses."""

from ..base.sums import Sum as Sum
