"""A cut call's gradient on TensorFlow."""

import re
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import tensorflow as tf
from tensorflow import Tensor

from ... import compat
from ...shadowing import setting
from ..base.autodiff import Autodiff, Gradient, Operations, never
from ..base.loop import Tensors
from .optimizer import backend

# The operations that keep a generator of their own, which nothing can wind back.
_DRAWS = re.compile(
    "Random(?!GammaGrad)|TruncatedNormal|Parameterized|Multinomial|Rng|Stateful(?!Partitioned)"
)
# In a graph, Keras's cross-entropies know these operations by their type.
_ACTIVATIONS = {"Sigmoid": tf.sigmoid, "Softmax": tf.nn.softmax}
_GRAPH_OF_STEP = ContextVar[Any]("graph_of_step", default=None)


@contextmanager
def watching_operations(watch: Callable[[str, Any, Any], None]) -> Iterator[None]:
    """Call `watch` with the type, inputs and outputs of each operation that is run or traced."""

    def callback(kind: Any, inputs: Any, attributes: Any, outputs: Any, *_: Any, **__: Any) -> None:
        watch(tf.compat.as_str(kind), inputs, outputs)

    compat.add_op_callback(callback)
    try:
        yield
    finally:
        compat.remove_op_callback(callback)


class TensorFlowAutodiff(Autodiff):
    remat_needs_variables = True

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

    def around_the_step(self) -> AbstractContextManager[None]:
        return setting(_GRAPH_OF_STEP, tf.compat.v1.get_default_graph())

    def sources(self, tensors: Tensors) -> Tensors:
        """In a loop, a branch or a function of the step, no tape shows what it will ask for."""
        is_nested = _GRAPH_OF_STEP.get() is not tf.compat.v1.get_default_graph()
        floats = super().sources(tensors) | {
            key: x for key, x in tensors.items() if isinstance(x, tf.Variable)
        }
        return {
            key: x
            for key, x in floats.items()
            if is_nested or isinstance(x, tf.Variable) or compat.is_watched_by_a_tape([x])
        }

    @contextmanager
    def watching(self, layers: list[Any], weights: Tensors) -> Iterator[None]:
        with compat.variable_watcher() as watcher:
            yield
        weights.update({f"parameter {id(x)}": x for x in watcher.watched_variables()})

    def has_value(self, tensor: Any) -> bool:
        parts = tf.nest.flatten(tensor, expand_composites=True)
        return not any(map(tf.is_symbolic_tensor, parts))

    def is_compiled(self, layer: Any) -> bool:
        own = {"call": type(layer).call} | dict(vars(type(layer))) | vars(layer)
        held = (x for name, x in own.items() if not name.endswith(("_step", "_function")))
        return any(isinstance(x, tf.types.experimental.PolymorphicFunction) for x in held)

    def observing(self, operations: Operations) -> AbstractContextManager[Any]:
        def watch(kind: str, inputs: Any, _: Any) -> None:
            operations.draws |= bool(_DRAWS.match(kind))
            given = [x for x in tf.nest.flatten(inputs) if self.is_dense(x) and self.has_value(x)]
            operations.inputs += [weakref.ref(x) for x in given if x.dtype.is_floating]
            if kind == "Cumsum" and given:
                operations.on_running_sum(inputs[0].shape[int(inputs[1])])

        scope = ExitStack()  # a trace that was made here would keep the stand-ins for variables
        scope.callback(tf.config.run_functions_eagerly, tf.config.functions_run_eagerly())
        tf.config.run_functions_eagerly(True)
        # `tf.recompute_grad` hides what it runs from all tapes.
        watched = tf.zeros(())
        scope.enter_context(tf.GradientTape(watch_accessed_variables=False)).watch(watched)
        operations.is_rematerialised = lambda: not compat.is_watched_by_a_tape([watched])
        scope.enter_context(watching_operations(watch))
        return scope

    def has_gradient_from_outside(self, operations: Operations) -> bool:
        return bool(tf.executing_eagerly() and compat.is_watched_by_a_tape(operations.outside()))

    def after(self, tensor: Tensor, function: Callable[[], Any]) -> Any:
        """XLA ignores control edges, and on a CPU its own barriers. It cannot see into a branch."""
        if tf.executing_eagerly():
            return function()
        made = []

        def run() -> Any:
            made.append(function())
            return made[0]

        def blank(like: Tensor) -> Tensor:
            return tf.zeros([size or 0 for size in like.shape], like.dtype)

        # The true branch is traced first.
        result = tf.cond(
            tf.logical_not(never(tensor)), run, lambda: tf.nest.map_structure(blank, made[0])
        )
        return tf.nest.map_structure(lambda x, y: tf.ensure_shape(x, y.shape), result, made[0])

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
