"""What a step needs on JAX: it is compiled, and the compiler is asked."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import jax
import keras

from ... import compat
from .jax_runner import devices_for, paired
from .trial import Piece, Setting, Trial

# What the runtime holds beyond the compiler's plan; and without `jit`, which reuses nothing.
_SLACK, _EAGER_SLACK = 1.25, 3.0


class JaxTrial(Trial):
    def __init__(self, setting: Setting, batch: Any, state: Any) -> None:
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
    def pieces(setting: Setting, *arguments: Any) -> Iterator[Piece]:
        state, iterator = arguments
        items, batches = compat.next_execution(setting.model, iterator)
        if items:
            yield Piece(lambda function: function(state, iter(items)), batches, state)

    @staticmethod
    def is_out_of_memory(error: Exception) -> bool:
        on_device = isinstance(error, RuntimeError) and "RESOURCE_EXHAUSTED" in str(error)
        return on_device or isinstance(error, MemoryError)

    @staticmethod
    def may_repeat(setting: Setting, piece: Piece) -> bool:
        """A step that has begun to run has used up the arrays that Keras donated."""
        return not any(leaf.is_deleted() for leaf in jax.tree.leaves(piece.state))

    @staticmethod
    def readable(setting: Setting, piece: Piece) -> AbstractContextManager[Any]:
        return keras.StatelessScope(paired(setting.model, piece.state))

    def shapes(self) -> list[tuple[int, ...]]:
        return [(rows // self._shards, *rest) for rows, *rest in super().shapes()]

    def device_memory(self) -> tuple[float, float] | None:
        stats = [device.memory_stats() for device in self._devices if device.platform != "cpu"]
        if not stats:
            return None
        return max(s["bytes_in_use"] for s in stats), min(s["bytes_limit"] for s in stats)

    def need(self, size: int, room: float) -> float:
        model, is_compiled = self._model, self._model.jit_compile and not self._model.run_eagerly

        def step(state: Any, batch: Any) -> Any:
            return getattr(model, self._setting.name)(state, batch)

        donated = () if self._setting.name == "predict_step" else 0
        try:
            with self._setting.at_size(size):
                lowered = jax.jit(step, donate_argnums=donated).lower(self._state, self._batch)
        except jax.errors.JAXTypeError as error:
            if is_compiled:
                raise
            raise ValueError(
                'On JAX, "auto" asks the compiler what a step needs, and this model cannot be '
                "compiled. Give `split_batches` a number."
            ) from error
        plan = lowered.compile().memory_analysis()
        added = plan.temp_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes
        return float(added * (_SLACK if is_compiled else _EAGER_SLACK))
