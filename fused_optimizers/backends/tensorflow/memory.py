"""What a step needs on TensorFlow: read from its graph, or else counted on one or two rows."""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache
from typing import Any

import tensorflow as tf

from ... import compat
from ..base import memory
from ..base.memory import Footprint, StepSetting, Stop
from ..base.step import WithoutAssignments
from .autodiff import watching_operations

# Operations whose output is their first input's memory, or a variable's.
_VIEWS = {"Identity", "Reshape", "ExpandDims", "Squeeze", "StopGradient", "EnsureShape"}
_GIVEN = {"ReadVariableOp", "Placeholder", "Const", "VarHandleOp"}
_STORES = {"TensorListPushBack": 1, "TensorListSetItem": 2}
_CALLS = {"If", "StatelessIf", "PartitionedCall", "StatefulPartitionedCall"}
# The compiler's own memory, at the least and for each variable.
_COMPILER, _COMPILER_EACH = 60e6, 1e6
# What cuDNN's kernels say, under other types of error, when a GPU has no room for their work.
_NO_WORKSPACE = re.compile(
    "Failed to get convolution algorithm|No algorithm worked|Autotuning failed"
    "|Failed to determine best cudnn convolution algorithm|DoRnn(Forward|Backward)"
)


@cache
def _capacity(kind: str) -> float:
    """Ask a session for the bytes that the smallest device of this kind can hold."""
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        return min(x.memory_limit_bytes for x in session.list_devices() if x.device_type == kind)


def _bytes(tensor: Any) -> int | None:
    if tensor.dtype in (tf.resource, tf.variant, tf.string):
        return 0
    known = tensor.shape.is_fully_defined()
    return math.prod(tensor.shape.as_list()) * tensor.dtype.size if known else None


def _owners(operations: list[Any]) -> dict[Any, Any]:
    """Map each tensor of the step to the one whose memory it shares, or to itself."""
    owners: dict[Any, Any] = {}
    for op in (op for op in operations if op.type not in _GIVEN):
        for x in op.outputs:
            owners[x.ref()] = owners.get(op.inputs[0].ref()) if op.type in _VIEWS else x.ref()
    return owners


def _is_used(tensor: Any) -> bool:
    return any(op.type != "Identity" or _is_used(op.outputs[0]) for op in tensor.consumers())


def _follow_loop(loop: Any, footprint: Footprint) -> bool:
    """Count what a recurrent layer's loop keeps for the gradient. Tell if that was known."""
    if (body := compat.body_of(loop)) is None:
        return False
    given = (x.op.inputs[0] for x in loop.inputs if x.op.type == "TensorListFromTensor")
    turns, owners = max((x.shape[0] or 0 for x in given), default=0), _owners(body.get_operations())
    for inner, outer in zip(body.outputs, loop.outputs, strict=False):
        store = owners[inner.ref()].deref().op if owners.get(inner.ref()) is not None else inner.op
        if store.type in _STORES and _is_used(outer):
            kept = store.inputs[_STORES[store.type]]
            size = _bytes(kept)
            if kept.dtype.is_floating and (size is None or not turns):
                return False
            if size and owners.get(kept.ref()) is not None:
                footprint.change(kept.shape, size * turns)
    return _follow(body, footprint)


def _follow(graph: Any, footprint: Footprint) -> bool:
    """Count each tensor until its last use. Returns whether every size could be read."""
    operations, is_whole = graph.get_operations(), True
    owners, ends = _owners(operations), defaultdict(list)
    last = {
        owners.get(x.ref()): place
        for place, op in enumerate(operations)
        for x in (*op.inputs, *op.outputs)
    }
    for place, op in enumerate(operations):
        is_whole &= op.type not in _CALLS
        if op.type in ("While", "StatelessWhile"):
            is_whole &= _follow_loop(op, footprint)
        for x in (x for x in op.outputs if owners.get(x.ref()) == x.ref()):
            if (size := _bytes(x)) is None:
                is_whole &= not x.dtype.is_floating  # the rest are shapes and indices
            elif size:
                footprint.change(x.shape, size)
                ends[last[x.ref()]].append((x.shape, -size))
        for shape, size in ends.pop(place, ()):
            footprint.change(shape, size)
    return is_whole


class MemoryEstimator(memory.MemoryEstimator):
    # Without oneDNN, which only some CPUs get, a step holds up to two thirds more than with it.
    slack_on_cpu = 2.3

    def __init__(self, setting: StepSetting, batch: Any, state: Any) -> None:
        self._strategy = setting.model.distribute_strategy
        super().__init__(setting, self._strategy.experimental_local_results(batch)[0], state)
        self.devices = len(self._strategy.experimental_local_results(batch))

    @staticmethod
    def is_out_of_memory(error: Exception) -> bool:
        in_cudnn = isinstance(error, tf.errors.OpError) and _NO_WORKSPACE.search(error.message)
        return bool(in_cudnn) or isinstance(error, MemoryError | tf.errors.ResourceExhaustedError)

    def device_memory(self) -> tuple[float, float] | None:
        if not (gpus := tf.config.list_logical_devices("GPU")):
            return None
        used = max(tf.config.experimental.get_memory_info(gpu.name)["current"] for gpu in gpus)
        return used, _capacity("GPU")

    def reserve(self) -> float:
        if self._model.run_eagerly or self.device_memory():
            return 0.0
        each = _COMPILER_EACH * len(self._model.trainable_variables)
        return (_COMPILER + each) * (2 if self._model.jit_compile else 1)

    def _on_replicas(self, rows: int, watch: Callable[[str, Any, Any], None] | None) -> None:
        def run() -> None:
            with suppress(Stop), ExitStack() as stack:
                if watch:  # a trace is never run, and it builds the model as Keras's own would
                    stack.enter_context(WithoutAssignments())
                    stack.enter_context(watching_operations(watch))
                self._setting.sampled_step(rows, self._batch)

        self._strategy.run(tf.autograph.experimental.do_not_convert(run))

    def _measure(self, rows: int, budget: float) -> Footprint:
        if not self._model.run_eagerly:
            traced = tf.function(lambda: self._on_replicas(rows, None), autograph=False)
            footprint = Footprint()
            if _follow(traced.get_concrete_function().graph, footprint) or footprint.peak > budget:
                return footprint
        count = len(self._model.variables)
        try:
            return self._run_eagerly(rows, budget)
        except Exception:
            if len(self._model.variables) == count:
                raise
        # The run has built layers, whose weights Keras makes only as the stateless scope ends.
        return self._run_eagerly(rows, budget)

    def _run_eagerly(self, rows: int, budget: float) -> Footprint:
        footprint = Footprint(budget)

        def watch(kind: str, _: Any, outputs: Any) -> None:
            for x in () if kind in _VIEWS | _GIVEN else outputs or ():
                if size := _bytes(x):
                    footprint.watch(x, x.shape.as_list(), size)
            if footprint.live > budget:
                raise Stop

        self._on_replicas(rows, watch)
        self.took = max(self.took, footprint.peak)
        return footprint
