"""Trace once for all variables of one shape.

Tracing a rule takes some 20 ms for each variable, and a model repeats a few shapes many times.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow import Tensor

from ...protocols import Variable


class _CachedTrace(NamedTuple):
    trace: Any
    captured: list[Tensor]
    # Those of the variables that it was traced for.
    handles: list[Tensor]
    is_proven: bool

    def captures_for(self, handles: list[Tensor]) -> list[Tensor]:
        swapped = dict(zip(map(id, self.handles), handles, strict=True))
        return [swapped.get(id(x), x) for x in self.captured]


class TraceCache:
    """`Backend.repeater` for one graph. XLA inlines the calls, so the program is the same.

    A trace is reused only after a second has shown that the two differ in nothing but the given
    variables. State that a rule kept elsewhere would otherwise be shared by all of one shape.
    """

    def __init__(self) -> None:
        self._by_shapes: dict[Any, _CachedTrace] = {}

    def __call__(
        self, action: Callable[..., None], tensors: Sequence[Tensor], variables: Sequence[Variable]
    ) -> None:
        key = tuple(
            tuple((tf.TensorShape(x.shape), x.dtype) for x in group)
            for group in (tensors, variables)
        )
        handles, last = [variable.handle for variable in variables], self._by_shapes.get(key)
        if last and last.is_proven:
            last.trace.set_external_captures(last.captures_for(handles))
            last.trace(*tensors)
            return
        trace = tf.function(lambda *x: action(*x), autograph=False).get_concrete_function(*tensors)
        captured = list(trace.captured_inputs)
        foreseen = last and list(map(id, last.captures_for(handles)))
        is_proven = foreseen == list(map(id, captured))
        self._by_shapes[key] = _CachedTrace(trace, captured, handles, is_proven)
        trace(*tensors)
