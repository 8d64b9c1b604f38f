"""A model's step on TensorFlow: eager, or a graph, on each replica of a strategy."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import islice
from typing import Any

import tensorflow as tf

from ... import compat
from ...protocols import Model, Variable
from ...shadowing import setting
from ..base import step
from ..base.step import Execution
from ..base.tensors import Tensors
from .loop import COMPILES_BODIES
from .optimizer import backend


def is_first_replica() -> bool:
    replica = tf.distribute.get_replica_context().replica_id_in_sync_group
    return not tf.get_static_value(replica)


class Runner(step.Runner):
    @staticmethod
    def compile(model: Model, name: str, make: Callable[[], Any]) -> Any:
        """On a CPU, give XLA only the loops' bodies, since its convolutions are slow in a loop."""
        convolves = any(hasattr(layer, "kernel_size") for layer in compat.all_layers(model))
        if not (model.jit_compile and convolves) or tf.config.list_logical_devices("GPU"):
            return make()
        model.jit_compile = False
        try:
            function = make()
        finally:
            model.jit_compile = True

        @backend.untraced
        def call(*arguments: Any) -> Any:
            with setting(COMPILES_BODIES, True):
                return function(*arguments)

        return call

    @staticmethod
    def like_a_step(
        model: Model, action: Callable[[], None], variables: Sequence[Variable]
    ) -> Callable[[], None]:
        if not Runner.is_traced(model):
            return action
        # XLA cannot compile a function that spans replicas.
        is_alone = model.distribute_strategy.num_replicas_in_sync == 1
        return tf.function(action, autograph=False, jit_compile=is_alone and model.jit_compile)

    @staticmethod
    def executions(model: Model, name: str, *arguments: Any) -> Iterator[Execution]:
        if name == "predict_step":
            yield from step.Runner.executions(model, name, *arguments)
            return
        for batch in islice(arguments[0], model.steps_per_execution):
            call = partial(lambda batch, function: function(iter([batch])), batch)
            yield Execution(call, [batch])

    @staticmethod
    def initializing_eagerly() -> AbstractContextManager[Any]:
        """Give new variables their values at once. `tf.function` would wait for the trace's end."""

        def create(stock: Callable[..., Any], **settings: Any) -> Any:
            with tf.init_scope() if callable(settings.get("initial_value")) else nullcontext():
                return stock(**settings)

        return nullcontext() if tf.executing_eagerly() else tf.variable_creator_scope(create)

    @staticmethod
    def is_eager() -> bool:
        return bool(tf.executing_eagerly())

    @staticmethod
    def is_traced(model: Model) -> bool:
        return not (model.run_eagerly or tf.config.functions_run_eagerly())

    @staticmethod
    def call_eagerly(model: Model, function: Callable[..., Any], *arguments: Any) -> Any:
        strategy = model.distribute_strategy  # a mirrored variable has a gradient only inside it
        results = strategy.run(backend.untraced(lambda *given: function(*given)), arguments)
        return strategy.experimental_local_results(results)[0]

    @staticmethod
    def export(tensors: Tensors, receive: Callable[[Tensors], None]) -> None:
        if is_first_replica() and tf.executing_eagerly():
            receive(tensors)
