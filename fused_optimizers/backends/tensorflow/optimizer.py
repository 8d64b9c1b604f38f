"""Runs an optimizer on TensorFlow: eagerly, in a graph, under XLA and under `tf.distribute`."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow import Tensor

from ... import compat
from ...protocols import Optimizer, Variable
from ...shadowing import shadowed
from ..base.optimizer import Action, Function, Replicas, XlaBackend
from ..base.slices import SliceFunction, Slices

_STRATEGIES = (
    tf.distribute.MirroredStrategy,
    tf.distribute.MultiWorkerMirroredStrategy,
    tf.distribute.experimental.MultiWorkerMirroredStrategy,
    tf.distribute.OneDeviceStrategy,
)


_TOKEN = "fused_optimizers_progress"


def _under_xla() -> bool:
    return compat.enclosing_xla_context() is not None


def _native(variable: Variable) -> Any:
    return variable.value if isinstance(variable, keras.Variable) else variable


def _branch(
    condition: Tensor, if_true: Action, if_false: Action = lambda: None, splice: bool = False
) -> None:
    """Run one of the actions. With `splice`, it may start before all of its inputs exist."""
    if (known := tf.get_static_value(condition)) is not None:
        (if_true if known else if_false)()
        return
    several_devices = tf.distribute.has_strategy() or len(tf.config.list_logical_devices()) > 1
    if splice or several_devices or _under_xla():
        tf.cond(condition, if_true, if_false)  # given an output, XLA would copy every moment
        return

    def marked(action: Action) -> Tensor:
        action()
        return tf.constant(0)

    # TensorFlow would splice both branches into the graph, and then walk every node of the one
    # not taken. That pays only if a branch spans devices, or must start before all its inputs
    # exist. The output leads us to the op.
    marker = tf.cond(condition, lambda: marked(if_true), lambda: marked(if_false))
    for source in marker.op.inputs:
        if source.op.type == "If":
            compat.set_attribute(
                source.op, "_lower_using_switch_merge", tf.compat.v1.AttrValue(b=False)
            )


def _subtract_scaled(variable: Variable, scale: Tensor, term: Tensor) -> None:
    """Subtract `scale * term` from the variable, with the only kernel that does it in place."""
    alpha = tf.cast(scale, variable.dtype)
    tf.raw_ops.ResourceApplyGradientDescent(var=variable.handle, alpha=alpha, delta=term)


class _NoStrategy(Replicas):
    def check_context(self) -> None:
        if tf.distribute.has_strategy() and tf.distribute.get_strategy().num_replicas_in_sync > 1:
            raise ValueError(
                "This optimizer was made outside the scope of the strategy that runs it, so its "
                "replicas would share one buffer. Make it inside `with strategy.scope():`."
            )


class _StrategyReplicas(Replicas):
    def __init__(self, strategy: Any) -> None:
        self._strategy = strategy
        self.count = strategy.num_replicas_in_sync
        self.lock = nullcontext()  # the replicas are threads that wait for each other

    def is_running_one(self) -> bool:
        return bool(tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context())

    def current(self) -> int:
        if not self.is_running_one():
            return 0
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        return int(tf.get_static_value(replica))

    def check_context(self) -> None:
        if self.count > 1 and not self.is_running_one():
            raise ValueError(
                f"Under {type(self._strategy).__name__}, each replica adds its own gradients: "
                "call `apply` or `accumulate` inside `strategy.run`."
            )

    def meet(self) -> Any:
        if self.count == 1:
            return None
        return tf.distribute.get_replica_context().merge_call(lambda _: backend.progress())

    def together(self, action: Action) -> None:
        # A branch may not hold a `merge_call`, so the gate goes inside this one.
        if self.is_running_one():
            tf.distribute.get_replica_context().merge_call(lambda _: action())
        else:
            with self._strategy.scope():
                action()

    def each(self, action: Action) -> None:
        self._strategy.extended.call_for_each_replica(action)

    def total(self, values: list[Tensor]) -> list[Tensor]:
        if self.count == 1:
            return values
        placed = [tf.identity(value) for value in values]  # a read in a branch has no device
        return list(tf.distribute.get_replica_context().all_reduce("SUM", placed))


class TensorFlowBackend(XlaBackend):
    def untraced(self, function: Function) -> Function:
        return tf.autograph.experimental.do_not_convert(function)

    def replicas(self, optimizer: Optimizer) -> Replicas:
        if not tf.distribute.has_strategy():
            return _NoStrategy()
        strategy = tf.distribute.get_strategy()
        if not isinstance(strategy, _STRATEGIES):
            raise ValueError(
                f"{type(optimizer).__name__} supports MirroredStrategy, "
                "MultiWorkerMirroredStrategy and OneDeviceStrategy. "
                f"Received: strategy={type(strategy).__name__}"
            )
        return _StrategyReplicas(strategy)

    def building(self) -> AbstractContextManager[Any]:
        # Keras builds inside the first trace, where an assignment would replay at every step.
        return tf.init_scope()

    @contextmanager
    def beside(self, variable: Variable) -> Iterator[None]:
        """Zeros need no broadcast among workers, which would refuse 8-bit and 16-bit integers."""
        extended = tf.distribute.get_strategy().extended
        with extended.colocate_vars_with(_native(variable)), compat.without_broadcast(extended):
            yield

    def is_atomic(self) -> bool:
        return _under_xla()

    def is_deferred(self) -> bool:
        return not tf.executing_eagerly() and not _under_xla()

    def progress(self) -> Any:
        if not self.is_deferred():
            return None
        # A graph orders the uses of one variable, and nothing else. So a write that needs no
        # data is made even if the step fails.
        on_replica = tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context()
        devices = ("", tf.no_op().device)
        effects = []
        for op in reversed(tf.compat.v1.get_default_graph().get_operations()):
            if not on_replica or op.device in devices:
                is_token = op.type == "NoOp" and _TOKEN in op.name
                if is_token or (op.op_def.is_stateful and op.type != "ReadVariableOp"):
                    effects.append(op)
                if is_token and not tf.distribute.has_strategy():
                    break
        with tf.control_dependencies(effects):
            return tf.no_op(_TOKEN)

    def after(self, *inputs: Any) -> AbstractContextManager[Any]:
        if not self.is_deferred():
            return nullcontext()
        inputs = tuple(x.values if isinstance(x, tf.IndexedSlices) else x for x in inputs)
        graph = tf.compat.v1.get_default_graph()
        return tf.control_dependencies([x for x in inputs if getattr(x, "graph", None) is graph])

    def refuse(self, code: Tensor, messages: dict[int, str]) -> None:
        if not self.is_deferred():
            super().refuse(code, messages)
            return
        for number, message in messages.items():
            tf.raw_ops.Assert(condition=tf.not_equal(code, number), data=[message])

    def read(self, counter: Variable) -> Tensor:
        return tf.convert_to_tensor(_native(counter))

    def cast(self, value: Any, dtype: str) -> Tensor:
        return tf.cast(value if tf.is_tensor(value) else np.asarray(value, dtype), dtype)

    def known(self, value: Any) -> np.ndarray | None:
        value = _native(value)
        if isinstance(value, tf.Variable):
            return np.asarray(value.numpy()) if tf.executing_eagerly() else None
        static = tf.get_static_value(value)
        return None if static is None else np.asarray(static)

    def snapshot(self, variable: Variable) -> Tensor:
        return tf.identity(_native(variable))

    def gradient(self, value: Any, variable: Variable) -> Tensor:
        if isinstance(value, tf.IndexedSlices):
            return tf.IndexedSlices(
                tf.convert_to_tensor(value.values), value.indices, value.dense_shape
            )
        if isinstance(value, tf.SparseTensor):
            return tf.sparse.to_dense(tf.sparse.reorder(value))
        return tf.convert_to_tensor(value)

    def dense(self, gradient: Tensor) -> Tensor:
        return tf.convert_to_tensor(gradient)

    def shape_checks(
        self, gradients: Sequence[Tensor | None], variables: Sequence[Variable]
    ) -> list[Tensor]:
        return [
            tf.ensure_shape(gradient, variable.shape)
            for gradient, variable in zip(gradients, variables, strict=True)
            if isinstance(gradient, tf.Tensor) and not gradient.shape.is_fully_defined()
        ]

    def all_finite(self, gradients: Sequence[Tensor]) -> Tensor:
        return super().all_finite(
            [g.values if isinstance(g, tf.IndexedSlices) else g for g in gradients]
        )

    def square(self, gradient: Tensor) -> Tensor:
        if isinstance(gradient, tf.IndexedSlices):  # `tf.unique` has no static shape for XLA
            order = tf.argsort(gradient.indices)
            rows = tf.gather(gradient.indices, order)
            groups = tf.cumsum(tf.cast(tf.not_equal(rows, tf.roll(rows, 1, 0)), tf.int32))
            values = tf.cast(tf.gather(gradient.values, order), tf.float32)
            gradient = tf.math.unsorted_segment_sum(values, groups, tf.size(rows) + 1)
        return 2 * tf.nn.l2_loss(tf.cast(gradient, tf.float32))

    def fold(
        self,
        buffers: Sequence[Variable],
        gradients: Sequence[Tensor | None],
        scale: Tensor | None,
        first: Tensor,
    ) -> None:
        pairs = list(zip(buffers, gradients, strict=True))
        dense = [(buffer, g) for buffer, g in pairs if isinstance(g, tf.Tensor)]
        others = [(buffer, g) for buffer, g in pairs if not isinstance(g, tf.Tensor)]
        if _under_xla():
            super().fold([buffer for buffer, _ in dense], [g for _, g in dense], scale, first)
        elif dense:
            self._fold_in_place(dense, scale, first)
        if others:
            # A table is cleared once per window. After that, a micro-batch costs by its rows.
            _branch(first, lambda: self._clear([buffer for buffer, _ in others], first))
            for buffer, rows in others:
                if rows is not None:
                    values = self.scaled(tf.cast(rows.values, buffer.dtype), scale)
                    tf.raw_ops.ResourceScatterAdd(
                        resource=buffer.handle, indices=rows.indices, updates=values
                    )

    def clear(self, buffers: Sequence[Variable], condition: Tensor) -> None:
        if _under_xla():  # which would copy the outputs of a branch
            super().clear(buffers, condition)
        else:
            _branch(condition, lambda: self._clear(buffers, condition))

    def _clear(self, buffers: Sequence[Variable], first: Tensor) -> None:
        # Of a constant zero, a graph would keep a full copy for each buffer, for good.
        zero = tf.cast(tf.logical_not(first), "float32")
        for buffer in buffers:
            with self.after(self.progress()):  # one at a time, since each is a new array
                value = tf.fill(buffer.shape, tf.cast(zero, buffer.dtype))
                tf.raw_ops.AssignVariableOp(resource=buffer.handle, value=value)

    def _fold_in_place(
        self, pairs: list[tuple[Variable, Tensor]], scale: Tensor | None, first: Tensor
    ) -> None:
        """Fold without XLA, with one kernel for each variable and no temporary array."""

        def overwrite() -> None:
            for buffer, gradient in pairs:
                gradient = tf.cast(gradient, buffer.dtype)
                if scale is not None:
                    gradient = tf.raw_ops.MulNoNan(x=gradient, y=tf.cast(scale, buffer.dtype))
                tf.raw_ops.AssignVariableOp(resource=buffer.handle, value=gradient)

        def add() -> None:
            negative = None if scale is None else -scale
            for buffer, gradient in pairs:
                gradient = tf.cast(gradient, buffer.dtype)
                if scale is None:
                    tf.raw_ops.AssignAddVariableOp(resource=buffer.handle, value=gradient)
                else:
                    _subtract_scaled(buffer, negative, gradient)

        # Spliced, so that each gradient is folded and freed as soon as it exists. A branch that
        # waits for all of them costs one more copy of the model at the peak.
        counts = True if scale is None else scale > 0
        _branch(first, overwrite, lambda: _branch(counts, add, splice=True), splice=True)

    def blend(
        self,
        moments: Sequence[Variable],
        gradients: Sequence[Tensor],
        keep: Sequence[Tensor],
        scale: Tensor,
        squared: bool,
    ) -> None:
        if _under_xla():
            super().blend(moments, gradients, keep, scale, squared)
            return

        def add(decays: bool) -> None:
            for moment, gradient, kept in zip(moments, gradients, keep, strict=True):
                gradient = tf.cast(gradient, moment.dtype)
                if decays:
                    moment.assign(moment.value * tf.cast(kept, moment.dtype))
                _subtract_scaled(moment, -scale, tf.square(gradient) if squared else gradient)

        decays = tf.reduce_any(tf.stack(keep) != 1)
        _branch(decays, lambda: add(True), lambda: add(False), splice=True)  # as in the fold

    def when(self, condition: Tensor, action: Action, writes: Sequence[Variable]) -> None:
        _branch(condition, action)

    def unstack(self, flags: Tensor) -> list[Tensor]:
        if not _under_xla():
            return list(tf.unstack(flags))

        # XLA compiles each distinct kernel, and a constant index would make them all distinct.
        places = compat.xla_barrier(*map(tf.constant, range(flags.shape[0])))
        return list(compat.xla_barrier(*(tf.gather(flags, place) for place in places)))

    def guard(self, condition: Tensor, action: Action, assigner: Optimizer | None) -> None:
        if assigner is None or not _under_xla():
            _branch(condition, action)
            return
        # A selection fuses with the arithmetic. For a branch per variable, XLA would first write
        # out the mean gradient of the whole model.
        assign = assigner.assign

        def select(variable: Variable, value: Tensor) -> None:
            value = tf.cast(value, variable.dtype)
            assign(variable, tf.where(condition, value, _native(variable)))

        def add(variable: Variable, value: Tensor) -> None:
            select(variable, _native(variable) + tf.cast(value, variable.dtype))

        with shadowed(assigner, assign=select, assign_add=add, assign_sub=lambda v, x: add(v, -x)):
            action()

    def fused(self, action: Action, variables: Sequence[Variable]) -> None:
        # Only on a CPU: there Keras leaves XLA off by default, and it needs no outside toolchain.
        # Where there is a GPU, Keras compiles the whole step unless the user has said not to.
        if tf.executing_eagerly() or _under_xla() or tf.distribute.has_strategy():
            action()
        elif tf.test.is_built_with_xla() and all(
            _native(v).device.endswith("CPU:0") for v in variables
        ):
            tf.function(action, jit_compile=True, autograph=False)()
        else:
            action()

    def stateless_inputs(self, values: Sequence[Tensor]) -> list[Tensor]:
        raise ValueError(
            "As in Keras, the stateless methods are not supported with the TensorFlow back end. "
            "Use `apply`, `accumulate`, `flush` and `discard`, which work inside `tf.function`."
        )

    def tensor_of(self, value: Any) -> Tensor:
        return tf.convert_to_tensor(_native(value))

    def bitcast(self, tensor: Tensor, dtype: str) -> Tensor:
        return tf.bitcast(tensor, dtype)

    def is_on_cpu(self, tensor: Tensor) -> bool:
        return all(x.device_type == "CPU" for x in tf.config.list_logical_devices())

    def _over_slices(
        self, function: SliceFunction, flat: list[Tensor], count: int, slices: Slices
    ) -> list[Tensor]:
        run = self._in_a_loop if _under_xla() else super()._over_slices
        return run(function, flat, count, slices)

    def _take(self, flat: Tensor, start: Any, size: int) -> Tensor:
        return tf.ensure_shape(compat.xla_slice(flat, [start], [size]), [size])

    def _put(self, flat: Tensor, start: Any, part: Tensor) -> Tensor:
        return tf.ensure_shape(compat.xla_update_slice(flat, part, [start]), flat.shape)


backend = TensorFlowBackend()
