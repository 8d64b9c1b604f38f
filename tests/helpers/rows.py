"""See the inputs of Keras's layers with weights, so that a test fails if nothing is split."""

import functools
import math
import threading
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from unittest import mock

from keras import layers

from fused_optimizers import compat

WATCHED = (
    *(layers.Dense, layers.EinsumDense, layers.Embedding, layers.Conv1D, layers.Conv2D),
    *(layers.LSTM, layers.GRU, layers.SimpleRNN),
    *[getattr(layers, name) for name in ["ReversibleEmbedding"] if hasattr(layers, name)],
)


def is_in_a_step():
    """Keras also calls layers for their shapes, and a trial has a thread of its own."""
    return not (compat.is_symbolic() or threading.current_thread().name.startswith("ThreadPool"))


@contextmanager
def watching_inputs():
    """Yield each layer's set of input shapes, from its calls or their traces."""
    shapes = defaultdict(set)

    def noting(stock):
        @functools.wraps(stock)
        def call(layer, inputs, *arguments, **keywords):
            if is_in_a_step():
                shapes[layer].add(tuple(inputs.shape))
            return stock(layer, inputs, *arguments, **keywords)

        return call

    with ExitStack() as stack:
        for kind in WATCHED:
            stack.enter_context(mock.patch.object(kind, "call", noting(kind.call)))
        yield shapes


def assert_rows(shapes, size, whole=0, length=None):
    """All layers but `whole` of them had at most `size` rows at a time.

    Rows that are trimmed from this `length` may be more, within the room of `size` full ones. A
    trace that does not know its rows counts only if the layer has had no other.
    """

    def most_rows(layer):
        known = [x for x in shapes[layer] if x[0] is not None]
        if not length:
            return max((x[0] for x in known), default=math.inf)
        has_positions = (x for x in known if len(x) > 2 or isinstance(layer, layers.Embedding))
        return max((x[0] * (x[1] or 0) / length for x in has_positions), default=0)

    larger = {layer.name: shapes[layer] for layer in shapes if most_rows(layer) > size}
    assert len(larger) == whole < len(shapes), (size, larger, len(shapes))
