"""A forward pass in micro-batches on TensorFlow, whose gradient is a second loop over them."""

import re
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from typing import Any

import keras
import tensorflow as tf
from tensorflow import Tensor

from ... import compat
from ...backends import backend
from .replay import Replay, State
from .runner import Part, Totals
from .tensorflow_runner import TensorFlowRunner, replicas_apart, watching_operations

# The operations that keep a generator of their own, which nothing can wind back.
_DRAWS = re.compile(
    "Random(?!GammaGrad)|TruncatedNormal|Parameterized|Multinomial|Rng|Stateful(?!Partitioned)"
)


def _refuse_draws(kind: str, _: Any) -> None:
    if _DRAWS.match(kind):
        raise ValueError(
            "`whole_batch_loss=True` runs each micro-batch twice, and the model draws from "
            f"`tf.random` ({kind}), which would give other numbers the second time. Use "
            "`keras.random`, with a `keras.random.SeedGenerator` as the seed."
        )


def _zero_after(tensors: list[Tensor]) -> Tensor:
    """Zero, once `tensors` exist. XLA heeds no control edge, and would merge the two passes."""
    return sum(tf.cast(tf.reduce_any(tf.abs(x[:1]) < -1), tf.int32) for x in tensors)


def _tapes() -> Any:
    """Private to TensorFlow, and imported late so that nothing else depends on it."""
    return import_module("tensorflow.python.eager.record")


class TensorFlowRecomputer(TensorFlowRunner):
    def probe(self, function: Callable[[Any], Any], rows: int) -> None:
        with _tapes().stop_recording():
            Replay(function)({}, self.micro_batch(0, rows))

    def map(self, function: Callable[[Any], Any]) -> Any:
        inputs = [x for x in keras.tree.flatten(self.batch) if isinstance(x, tf.Tensor)]
        if _tapes().should_record_backprop([x for x in inputs if x.dtype.is_floating]):
            raise ValueError(
                "On TensorFlow, `whole_batch_loss=True` gives gradients for the model's weights "
                "only, and a tape is watching the model's inputs."
            )
        replay = Replay(function)
        with _tapes().stop_recording():
            state, outputs = self._sweep(partial(self._forward, replay), 0)
            replay.commit(state)
        places = [i for i, x in enumerate(outputs) if x.dtype.is_floating or x.dtype.is_complex]
        variables, used = self.model.trainable_variables, set()

        def noting_use(place: int, x: Tensor) -> Tensor:
            """The tape fills in zeros for an unused output, whose weights must get `None`."""

            def gradient(upstream: Any) -> Any:
                used.add(place)
                return upstream

            return tf.custom_gradient(lambda x: (tf.identity(x), gradient))(x)

        @backend.untraced
        def gradients(*upstream: Any) -> list[Tensor | None]:
            pairs = zip(places, upstream, strict=True)
            wanted = {i: tf.convert_to_tensor(g) for i, g in pairs if i in used}
            start = _zero_after(list(wanted.values()))
            _, sums = self._sweep(partial(self._backward, replay, variables, wanted), start)
            found = [
                tf.cast(sums[i], v.dtype) if i in sums else None for i, v in enumerate(variables)
            ]
            return found + [None] * len(places)

        @tf.custom_gradient
        @backend.untraced
        def tied(*tensors: Tensor) -> tuple[list[Tensor], Any]:
            return list(map(tf.identity, tensors[len(variables) :])), gradients

        weights = [tf.convert_to_tensor(compat.stored_value(v)) for v in variables]
        for place, x in zip(places, tied(*weights, *(outputs[i] for i in places)), strict=True):
            outputs[place] = noting_use(place, x)
        return outputs

    def _sweep(self, advance: Callable[..., tuple[State, Any]], zero: Any) -> tuple[State, Any]:
        """The one micro-batch that may be short comes first, and gives the loop its shapes."""
        size, rows = self.size, self.rows
        count = (rows - 1) // size if isinstance(rows, int) else tf.maximum(rows - 1, 0) // size
        first = rows - count * size
        carry = advance(zero, first, {}, None)

        def body(i: Tensor, *carry: Any) -> tuple[Any, ...]:
            return i + 1, *advance(first + i * size, size, *carry)

        with backend.after(*keras.tree.flatten(carry)):
            start = tf.identity(0)
        with replicas_apart():
            _, state, total = tf.while_loop(
                lambda i, *_: i < count, body, (start, *carry), parallel_iterations=1
            )
        return state, total

    def _forward(
        self, replay: Replay, start: Any, size: Any, state: State, held: list[Tensor] | None
    ) -> tuple[State, list[Tensor]]:
        with watching_operations(_refuse_draws) if held is None else nullcontext():
            outputs, state = replay(state, self.micro_batch(start, size))
        if held is None:
            rows = self.rows if isinstance(self.rows, int) else None
            held = [
                tf.ensure_shape(
                    tf.zeros(tf.concat([[self.rows], tf.shape(x)[1:]], 0), x.dtype),
                    [rows, *x.shape[1:]],
                )
                for x in outputs
            ]
        places = (start + tf.range(size))[:, None]
        return state, [
            tf.ensure_shape(tf.tensor_scatter_nd_update(whole, places, part), whole.shape)
            for whole, part in zip(held, outputs, strict=True)
        ]

    def _backward(
        self,
        replay: Replay,
        variables: list[Any],
        upstream: dict[int, Tensor],
        start: Any,
        size: Any,
        state: State,
        sums: dict[int, Tensor] | None,
    ) -> tuple[State, dict[int, Tensor]]:
        with tf.GradientTape() as tape:
            outputs, state = replay(state, self.micro_batch(start, size))
        found = tape.gradient(
            [outputs[i] for i in upstream],
            variables,
            [self.take(gradient, start, size) for gradient in upstream.values()],
        )
        part = Totals({i: g for i, g in enumerate(found) if g is not None}, {}, {})
        return state, self.add_gradients(sums or {}, Part(part, 1.0, None))
