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
from ..base.sums import Sum
from ..base.tensors import Tensors
from .optimizer import backend

# The operations that keep a generator of their own, which nothing can wind back.
_DRAWS = re.compile(
    "Random(?!GammaGrad)|TruncatedNormal|Parameterized|Multinomial|Rng|Stateful(?!Partitioned)"
)
# In a graph, Keras's cross-entropies know these operations by their type.
_ACTIVATIONS = {"Sigmoid": tf.sigmoid, "Softmax": tf.nn.softmax}
# The products of matrices, with the attributes that transpose their factors.
_PRODUCTS = {"MatMul": ("transpose_a", "transpose_b"), "BatchMatMulV2": ("adj_x", "adj_y")}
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


def _is_nested() -> bool:
    """Tell whether a loop, a branch or a function inside the step is being traced."""
    return _GRAPH_OF_STEP.get() is not tf.compat.v1.get_default_graph()


def _without_transposing(gradient: Any) -> Any:
    """Write (AB)' as B'A'. A graph would copy a tied embedding's gradient to transpose it."""
    if not (tf.is_symbolic_tensor(gradient) and gradient.op.type == "Transpose"):
        return gradient
    product = matrix = gradient.op.inputs[0]
    # Only a change of shape proves that the axes were swapped.
    if not _is_matrix_of(matrix, matrix) or matrix.shape.is_compatible_with(gradient.shape):
        return gradient
    while product.op.type in ("Reshape", "Sum") and _is_matrix_of(product.op.inputs[0], matrix):
        product = product.op.inputs[0]
    if product.op.type not in _PRODUCTS or not product.dtype.is_floating:
        return gradient
    (a, b), flags = product.op.inputs, map(product.op.get_attr, _PRODUCTS[product.op.type])
    of_a, of_b = (not flag for flag in flags)
    return tf.reshape(tf.matmul(b, a, of_b, of_a), matrix.shape[::-1])


def _is_matrix_of(x: Tensor, matrix: Tensor) -> bool:
    """Tell whether it has the matrix's shape, behind any axes of length 1."""
    return x.shape.is_fully_defined() and x.shape == [1] * (len(x.shape) - 2) + [*matrix.shape]


def _with_gradient(outputs: list[Tensor], sources: list[Tensor], gradient: Any) -> list[Tensor]:
    """Return the outputs. `gradient` maps their gradients to those of the sources and outputs."""

    @tf.custom_gradient
    @backend.untraced
    def attached(*tensors: Tensor) -> tuple[list[Tensor], Any]:
        return list(map(tf.identity, tensors[len(sources) :])), gradient

    results = attached(*sources, *outputs)
    if not tf.executing_eagerly():
        compat.keep_gradient_in_its_graph(results[0])
    return results


class TensorFlowAutodiff(Autodiff):
    remat_needs_variables = True

    def is_dense(self, tensor: Any) -> bool:
        return isinstance(tensor, tf.Tensor)

    def read(self, value: Any) -> Tensor:
        tensor = tf.convert_to_tensor(value)  # which a later assignment leaves as it is
        if isinstance(value, tf.Variable):
            tensor.read_from = value
        return tensor

    def weight_behind(self, source: Tensor) -> Any:
        """Return `None` inside a loop or a function of the model's, whose gradients stay whole."""
        return None if _is_nested() else getattr(source, "read_from", None)

    def logits_of(self, tensor: Any) -> tuple[str | None, Tensor | None]:
        """Find the logits. A loss without them clips, and saturated outputs get no gradient."""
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
        """Pick what a tape watches; or all floats in an inner graph, where no tape shows that."""
        floats = super().sources(tensors) | {
            key: x for key, x in tensors.items() if isinstance(x, tf.Variable)
        }
        return {
            key: x
            for key, x in floats.items()
            if _is_nested() or isinstance(x, tf.Variable) or compat.is_watched_by_a_tape([x])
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
        def watch(kind: str, inputs: Any, outputs: Any) -> None:
            operations.results += [weakref.ref(x) for x in outputs or () if self.has_value(x)]
            operations.draws |= bool(_DRAWS.match(kind))
            given = [x for x in tf.nest.flatten(inputs) if self.is_dense(x) and self.has_value(x)]
            operations.inputs += [weakref.ref(x) for x in given if x.dtype.is_floating]
            if kind == "Cumsum" and given:
                operations.on_running_sum(inputs[0].shape[int(inputs[1])])

        scope = ExitStack()  # a trace that was made here would keep the stand-ins for variables
        scope.enter_context(compat.running_functions_eagerly())
        # `tf.recompute_grad` hides what it runs from all tapes.
        watched = tf.zeros(())
        scope.enter_context(tf.GradientTape(watch_accessed_variables=False)).watch(watched)
        operations.is_rematerialised = lambda: not compat.is_watched_by_a_tape([watched])
        scope.enter_context(watching_operations(watch))
        return scope

    def has_gradient_from_outside(self, operations: Operations) -> bool:
        return bool(tf.executing_eagerly() and compat.is_watched_by_a_tape(operations.outside()))

    def after(self, tensor: Tensor, function: Callable[..., Any], *inputs: Tensors) -> Any:
        """Use control edges; or a branch under XLA, which ignores them and its CPU's barriers."""
        if not backend.is_atomic():
            with backend.after(tensor):
                return function(*inputs)
        made = []

        def run() -> Any:
            made.append(function(*inputs))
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
        total: Sum | None = None,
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
        products = {key: g for key, g in zip(sources, found, strict=True) if g is not None}
        if total is None:
            return {key: tf.convert_to_tensor(g) for key, g in products.items()}, rest
        return {key: _without_transposing(g) for key, g in products.items()}, rest

    def attach(
        self, outputs: Tensors, sources: Tensors, saved: Tensors, gradient: Gradient
    ) -> Tensors:
        used = set()

        def noting_use(key: Any, x: Tensor) -> Tensor:
            """Note whether `x` gets a gradient. For one that does not, the tape fills in zeros."""

            def note(upstream: Any) -> list[Any]:
                used.add(key)
                return [upstream]

            return _with_gradient([x], [], note)[0]

        @backend.untraced
        def gradients(*upstream: Any) -> list[Any]:
            pairs = zip(outputs, upstream, strict=True)
            cotangents = {key: tf.convert_to_tensor(g) for key, g in pairs if key in used}
            used.clear()  # a persistent tape may ask again, for other outputs
            return [*map(gradient(saved, cotangents).get, sources), *[None] * len(outputs)]

        given = list(map(tf.convert_to_tensor, sources.values()))
        results = _with_gradient(list(outputs.values()), given, gradients)
        return {key: noting_use(key, x) for key, x in zip(outputs, results, strict=True)}


autodiff = TensorFlowAutodiff()
