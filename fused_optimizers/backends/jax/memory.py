"""What a step needs on JAX: it is compiled, and the compiler is asked."""

import math
from functools import partial
from typing import Any

import jax

from ..base import memory
from ..base.memory import StepSetting
from ..base.step import Execution
from .loop import devices_for

# What the runtime holds beyond the compiler's plan; and without `jit`, which reuses nothing.
_SLACK, _EAGER_SLACK = 1.25, 3.0


class MemoryEstimator(memory.MemoryEstimator):
    def __init__(self, setting: StepSetting, batch: Any, state: Any) -> None:
        super().__init__(setting, batch, state)
        if jax.process_count() > 1:
            raise ValueError(
                'On several JAX processes, "auto" cannot make them agree. Give `split_batches` '
                "a number."
            )
        self._shards = devices_for(super().shapes()[0][0])[0]
        self._devices = {d for leaf in jax.tree.leaves(state) for d in leaf.devices()}
        self._devices = self._devices or set(jax.devices()[:1])
        self.devices = len(self._devices)

    @staticmethod
    def is_out_of_memory(error: Exception) -> bool:
        # A first call raises a `RuntimeError`, and a repeated one a `ValueError`.
        on_device = isinstance(error, RuntimeError | ValueError) and "RESOURCE_EXHAUSTED" in str(
            error
        )
        return on_device or isinstance(error, MemoryError)

    @staticmethod
    def may_repeat(setting: StepSetting, execution: Execution) -> bool:
        """Tell whether the state is left. A step that has begun uses up what Keras donated."""
        return not any(leaf.is_deleted() for leaf in jax.tree.leaves(execution.state))

    def shapes(self) -> list[tuple[int, ...]]:
        return [(rows // self._shards, *rest) for rows, *rest in super().shapes()]

    def device_memory(self) -> tuple[float, float] | None:
        stats = [d.memory_stats() or {} for d in self._devices if d.platform != "cpu"]
        if not stats:
            return None
        used = max(each.get("bytes_in_use", 0) for each in stats)
        return used, min(each.get("bytes_limit") or math.inf for each in stats)

    def need(self, size: int, room: float) -> float:
        is_compiled = self._model.jit_compile and not self._model.run_eagerly
        step = partial(self._setting.split_step, size)
        donated = 0 if len(self._state) > 2 else ()  # `predict` keeps its weights
        try:
            lowered = jax.jit(step, donate_argnums=donated).lower(self._state, self._batch)
        except jax.errors.JAXTypeError as error:
            if is_compiled:
                raise
            raise ValueError(
                'On JAX, "auto" asks the compiler what a step needs, and this model cannot be '
                "compiled. Give `split_batches` a number."
            ) from error
        if (plan := lowered.compile().memory_analysis()) is None:
            return 0.0  # a size that turns out too large is halved
        added = plan.temp_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes
        return float(added * (_SLACK if is_compiled else _EAGER_SLACK))
