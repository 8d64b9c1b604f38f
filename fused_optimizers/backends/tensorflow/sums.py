"""The sum of the gradients on TensorFlow, where one may be some rows of a table."""

from typing import Any

import tensorflow as tf
from tensorflow import Tensor

from ..base import sums
from ..base.sums import scaled
from ..base.tensors import Tensors
from .optimizer import backend


def _is_rows(gradient: Any) -> bool:
    return isinstance(gradient, tf.IndexedSlices)


class Sum(sums.Sum):
    adds_in_backward = True

    def _add(self, gradients: dict[Any, Tensor], scale: Any) -> None:
        for key, gradient in gradients.items():
            held = self.held.get(key)
            if _is_rows(gradient):
                rows = scaled(gradient.values, scale)
                table = tf.zeros(gradient.dense_shape, rows.dtype) if held is None else held
                total = tf.tensor_scatter_nd_add(table, gradient.indices[:, None], rows)
            else:
                total = scaled(gradient, scale) if held is None else held + scaled(gradient, scale)
            self.held[key] = total if held is None else tf.ensure_shape(total, held.shape)

    def _finite(self, gradients: dict[Any, Tensor], counts: Any) -> Tensors:
        values = {key: x.values if _is_rows(x) else x for key, x in gradients.items()}

        def cleaned() -> Tensors:
            return sums.Sum._finite(self, values, counts)

        # Only XLA makes the selection for free. Elsewhere it takes three passes.
        values = cleaned() if backend.is_atomic() else tf.cond(counts, lambda: values, cleaned)
        return {
            i: tf.IndexedSlices(values[i], x.indices, x.dense_shape) if _is_rows(x) else values[i]
            for i, x in gradients.items()
        }
