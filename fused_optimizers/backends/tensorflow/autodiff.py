"""A cut call's gradient on TensorFlow."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf
from tensorflow import Tensor

from ... import compat
from ..base.autodiff import Autodiff, CannotCut, Gradient
from ..base.loop import Tensors
from .optimizer import backend

# The operations that keep a generator of their own, which nothing can wind back.
_DRAWS = re.compile(
    "Random(?!GammaGrad)|TruncatedNormal|Parameterized|Multinomial|Rng|Stateful(?!Partitioned)"
)
# In a graph, Keras's cross-entropies know these operations by their type.
_ACTIVATIONS = {"Sigmoid": tf.sigmoid, "Softmax": tf.nn.softmax}


@contextmanager
def watching_operations(watch: Callable[[str, Any], None]) -> Iterator[None]:
    """Call `watch` with the type and the outputs of each operation that is run or traced."""

    def callback(kind: Any, inputs: Any, attributes: Any, outputs: Any, *_: Any, **__: Any) -> None:
        watch(tf.compat.as_str(kind), outputs)

    compat.add_op_callback(callback)
    try:
        yield
    finally:
        compat.remove_op_callback(callback)


class TensorFlowAutodiff(Autodiff):
    def is_dense(self, tensor: Any) -> bool:
        return isinstance(tensor, tf.Tensor)

    def read(self, value: Any) -> Tensor:
        return tf.convert_to_tensor(value)  # which a later assignment leaves as it is

    def logits_of(self, tensor: Any) -> tuple[str | None, Tensor | None]:
        """Without them a loss clips the probabilities, and a saturated output has no gradient."""
        if isinstance(logits := getattr(tensor, compat.LOGITS, None), tf.Tensor):
            return "Keras's", logits
        if tf.is_symbolic_tensor(tensor) and tensor.op.type in _ACTIVATIONS:
            return tensor.op.type, tensor.op.inputs[0]
        return None, None

    def with_logits(self, tensor: Tensor, activation: str, logits: Tensor) -> Tensor:
        if activation in _ACTIVATIONS:
            return _ACTIVATIONS[activation](logits)
        setattr(tensor, compat.LOGITS, logits)
        return tensor

    def sources(self, tensors: Tensors) -> Tensors:
        floats = super().sources(tensors) | {
            key: x for key, x in tensors.items() if isinstance(x, tf.Variable)
        }
        return {
            key: x
            for key, x in floats.items()
            if isinstance(x, tf.Variable) or compat.is_watched_by_a_tape([x])
        }

    @contextmanager
    def watching(self, network: Any, weights: Tensors) -> Iterator[None]:
        draws: list[str] = []

        def watch(kind: str, _: Any) -> None:
            if _DRAWS.match(kind):
                draws.append(kind)

        with compat.variable_watcher() as watcher, watching_operations(watch):
            yield
        if draws:
            raise CannotCut(
                f"'{network.name}' draws from `tf.random` ({draws[0]}), which would give other "
                "numbers when it is run again for its gradient. Use `keras.random`, with a "
                "`keras.random.SeedGenerator` as the seed."
            )
        weights.update({f"parameter {id(x)}": x for x in watcher.watched_variables()})

    def products(
        self,
        function: Callable[[Tensors], tuple[Tensors, Any]],
        sources: Tensors,
        cotangents: Tensors,
        sums: Tensors | None = None,
    ) -> tuple[Tensors, Any]:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(list(sources.values()))
            outputs, rest = function(sources)
        used = [key for key in cotangents if key in outputs]
        if not used:
            return {}, rest
        found = tape.gradient(
            [outputs[key] for key in used],
            list(sources.values()),
            [cotangents[key] for key in used],
        )
        pairs = zip(sources, found, strict=True)
        dense = tf.convert_to_tensor if sums is None else lambda rows: rows
        return {key: dense(g) for key, g in pairs if g is not None}, rest

    def attach(
        self, outputs: Tensors, sources: Tensors, saved: Tensors, gradient: Gradient
    ) -> Tensors:
        used = set()

        def noting_use(key: Any, x: Tensor) -> Tensor:
            """The tape fills in zeros for an unused output, whose weights must get `None`."""

            def note(upstream: Any) -> Any:
                used.add(key)
                return upstream

            return tf.custom_gradient(lambda x: (tf.identity(x), note))(x)

        @backend.untraced
        def gradients(*upstream: Any) -> list[Any]:
            pairs = zip(outputs, upstream, strict=True)
            cotangents = {key: tf.convert_to_tensor(g) for key, g in pairs if key in used}
            used.clear()  # a persistent tape may ask again, for other outputs
            return [*map(gradient(saved, cotangents).get, sources), *[None] * len(outputs)]

        @tf.custom_gradient
        @backend.untraced
        def attached(*tensors: Tensor) -> tuple[list[Tensor], Any]:
            return list(map(tf.identity, tensors[len(sources) :])), gradients

        results = attached(*map(tf.convert_to_tensor, sources.values()), *outputs.values())
        return {key: noting_use(key, x) for key, x in zip(outputs, results, strict=True)}


autodiff = TensorFlowAutodiff()
