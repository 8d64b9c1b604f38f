"""Trace once for all variables of one shape.

Tracing a rule takes some 20 ms for each variable, and a model repeats a few shapes many times.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow import Tensor

from ..protocols import Variable


class Stencils:
    """`Backend.repeater` for one graph. XLA inlines the calls, so the program is the same."""

    def __init__(self) -> None:
        # By shapes: the trace, what it captured, and the handles that it was made with.
        self._traces: dict[Any, tuple[Any, list[Tensor], list[Tensor]]] = {}

    def __call__(
        self, action: Callable[..., None], tensors: Sequence[Tensor], variables: Sequence[Variable]
    ) -> None:
        key = tuple(
            tuple((tf.TensorShape(x.shape), x.dtype) for x in group)
            for group in (tensors, variables)
        )
        handles = [variable.handle for variable in variables]
        if key not in self._traces:
            trace = tf.function(lambda *x: action(*x), autograph=False)
            trace = trace.get_concrete_function(*tensors)
            self._traces[key] = trace, list(trace.captured_inputs), handles
        trace, captured, originals = self._traces[key]
        swapped = dict(zip(map(id, originals), handles, strict=True))
        trace.set_external_captures([swapped.get(id(x), x) for x in captured])
        trace(*tensors)
