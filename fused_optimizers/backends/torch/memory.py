"""What a step needs on torch: one or two rows are run, and each new storage is counted."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from keras import tree

from ... import compat
from ..base import memory
from ..base.memory import Footprint, StepSetting, Stop
from ..base.step import Execution, WithoutAssignments
from .step import Runner

# On a CPU under Linux and macOS; under Windows; on Apple's MPS and in CUDA; and in its libraries.
_NO_MEMORY = re.compile("can't allocate memory|not enough memory|out of memory|_ALLOC_FAILED")


def _storages(values: Any) -> dict[int, torch.Tensor]:
    tensors = (x for x in tree.flatten(values) if isinstance(x, torch.Tensor))
    return {id(x.untyped_storage()): x for x in tensors if x.layout == torch.strided}


def _on_meta(function: Any, arguments: Any, keywords: dict[str, Any]) -> tuple[Any, Any]:
    """Run the operation on shapes alone, and return its inputs and its result."""
    keywords = keywords | ({"device": "meta"} if "device" in keywords else {})
    given = tree.map_structure(
        lambda x: x.to("meta") if isinstance(x, torch.Tensor) else x, (arguments, keywords)
    )
    return given, function(*given[0], **given[1])


def _new(given: Any, result: Any) -> list[torch.Tensor]:
    old = _storages(given)
    return [x for key, x in _storages(result).items() if key not in old]


class _StorageCounter:
    """Counts the memory of each operation. Once over the budget, it computes only shapes."""

    def __init__(self, footprint: Footprint) -> None:
        super().__init__()
        self._footprint = footprint

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        footprint, keywords, foreseen = self._footprint, kwargs or {}, None
        with suppress(
            RuntimeError, TypeError, ValueError
        ):  # some results' shapes depend on the data
            foreseen = _on_meta(function, args, keywords)
        size = sum(x.untyped_storage().nbytes() for x in _new(*foreseen)) if foreseen else 0
        if max(footprint.peak, footprint.live + size) <= footprint.budget:
            given, result = (args, keywords), function(*args, **keywords)
        elif foreseen:
            given, result = foreseen
        else:
            raise Stop
        for x in _new(given, result):
            footprint.watch(x.untyped_storage(), x.shape, x.untyped_storage().nbytes())
        return result


class MemoryEstimator(memory.MemoryEstimator):
    slack_on_cpu = 2.6

    def __init__(self, setting: StepSetting, batch: Any, state: Any) -> None:
        super().__init__(setting, batch, state)
        if setting.is_stock:
            self.update_copies = 4.0  # Keras's own rules make each term for all weights at once

    @staticmethod
    def is_out_of_memory(error: Exception) -> bool:
        is_worded_so = isinstance(error, RuntimeError) and _NO_MEMORY.search(str(error))
        return bool(is_worded_so) or isinstance(error, MemoryError | torch.OutOfMemoryError)

    @staticmethod
    def may_repeat(setting: StepSetting, execution: Execution) -> bool:
        """Refuse under DistributedDataParallel once a backward pass may have reported to it."""
        setting.model.zero_grad()
        return not (setting.cuts and compat.ranks_of(setting.model))

    def device_memory(self) -> tuple[float, float] | None:
        device = next((v.value.device for v in self._model.weights), torch.device("cpu"))
        if device.type == "mps":
            return torch.mps.current_allocated_memory(), torch.mps.recommended_max_memory()
        if device.type == "cpu":
            return None
        module = torch.get_device_module(device)  # CUDA's and Intel's have the same functions
        free, _ = module.mem_get_info(device)
        return module.memory_allocated(device), module.memory_reserved(device) + free

    def _measure(self, rows: int, budget: float) -> Footprint:
        setting, footprint = self._setting, Footprint(budget)

        class StorageCounter(_StorageCounter, compat.dispatch_mode()):  # type: ignore[misc]
            """Is defined here, so that only "auto" depends on torch's private class."""

            __torch_dispatch__ = _StorageCounter.__torch_dispatch__

        def run() -> None:
            with WithoutAssignments(), suppress(Stop), StorageCounter(footprint):
                setting.sampled_step(rows, self._batch)

        try:
            with torch.set_grad_enabled(bool(setting.optimizers)):
                Runner.call_eagerly(self._model, run)
        except Exception:
            if footprint.peak <= budget:  # otherwise, something could not do without data
                raise
        self.took = min(max(self.took, footprint.peak), budget)
        return footprint
