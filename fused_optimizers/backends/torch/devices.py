"""torch's ranks, its precision, and the state that it keeps outside Keras's variables."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import cache, partial
from typing import Any

import keras
import torch
from torch import Tensor

from ... import compat
from ...protocols import Model, Variable
from ...shadowing import Shared
from ..base.devices import Devices
from ..base.tensors import Tensors, wide_dtype
from .optimizer import backend

# They came with torch 2.9.
_HAS_NEWER_SWITCHES = hasattr(torch.backends, "fp32_precision")


def _without_tf32() -> ExitStack:
    """Set the older switches and the newer ones. Reading an older one raises unless they agree."""
    backends, scope = torch.backends, ExitStack()
    cudnn = [backends.cudnn.conv, backends.cudnn.rnn] if _HAS_NEWER_SWITCHES else []
    products = [backends.cuda.matmul, backends.mkldnn.matmul] if _HAS_NEWER_SWITCHES else []
    for part in cudnn + products:  # they are put back last, since the older ones overwrite them
        scope.callback(setattr, part, "fp32_precision", part.fp32_precision)
    allowed = any(x.fp32_precision == "tf32" for x in cudnn) if cudnn else backends.cudnn.allow_tf32
    scope.callback(setattr, backends.cudnn, "allow_tf32", allowed)
    with suppress(RuntimeError):  # the user has set a newer switch alone
        scope.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    backends.cudnn.allow_tf32 = False
    torch.set_float32_matmul_precision("highest")
    for part in cudnn:
        part.fp32_precision = "ieee"
    return scope


_FULL_PRECISION = Shared(_without_tf32)


class TorchDevices(Devices):
    def replicas(self, model: Model) -> int:
        group = compat.ranks_of(model)
        return 1 if group is None else int(group.size())

    def summed(self, model: Model, values: Sequence[Any]) -> list[Any]:
        if (group := compat.ranks_of(model)) is None:
            return list(values)
        tensors = [keras.ops.convert_to_tensor(value).detach() for value in values]
        flat = torch.cat([x.ravel() for x in tensors])
        torch.distributed.all_reduce(flat, group=group)
        parts = flat.split([x.numel() for x in tensors])
        return [part.view_as(x).to(x.dtype) for part, x in zip(parts, tensors, strict=True)]

    def least(self, model: Model, value: int) -> int:
        if (group := compat.ranks_of(model)) is None:
            return value
        least = torch.tensor(value, device=compat.torch_device())
        torch.distributed.all_reduce(least, torch.distributed.ReduceOp.MIN, group)
        return int(least)

    def exchanged(
        self, model: Model, gradients: dict[Any, Tensor], variables: Sequence[Variable]
    ) -> Tensors:
        if (group := compat.ranks_of(model)) is None:
            return gradients
        like = max((v.value for v in variables), key=torch.Tensor.element_size).detach()
        sizes = [variable.value.numel() for variable in variables]
        flat = like.new_zeros(sum(sizes) + len(sizes), dtype=getattr(torch, wide_dtype(like)))
        *parts, present = flat.split([*sizes, len(sizes)])
        for i, gradient in gradients.items():
            is_range = compat.is_overwritten(variables[i])
            parts[i].add_(gradient.ravel(), alpha=1 / group.size() if is_range else 1)
        present.copy_(torch.tensor([i in gradients for i in range(len(sizes))]))
        torch.distributed.all_reduce(flat, group=group)
        given = (i for i, count in enumerate(present.tolist()) if count)
        return {i: parts[i].view(variables[i].shape) for i in given}

    def weigh_ranks(
        self, model: Model, weight: Callable[[], Any], step: ExitStack
    ) -> Callable[[], Any]:
        if (group := compat.ranks_of(model)) is None:
            return weight
        ranks, variables = group.size(), model.trainable_variables

        @cache
        def factor_and_total() -> tuple[float, float | None]:
            if (own := weight()) is None:
                return ranks, None
            own = float(backend.cast(own, "float64"))
            # As NaN, a bad weight makes all ranks raise together.
            total = torch.tensor(own if own >= 0 else torch.nan, dtype=torch.float64)
            total = total.to(variables[0].value.device)
            torch.distributed.all_reduce(total, group=group)
            return own and ranks * own / total.item(), total.item()

        def scaled(gradient: Any) -> Any:  # before DistributedDataParallel's own hook
            factor, _ = factor_and_total()
            return gradient * factor if factor else torch.zeros_like(gradient)

        for variable in variables:
            if variable.value.requires_grad and not compat.is_overwritten(variable):
                step.callback(variable.value.register_hook(scaled).remove)
        return lambda: factor_and_total()[1]

    def check_weights(self, model: Model) -> None:
        if any(hasattr(x, "to_local") for x in compat.values_of(model.trainable_variables)):
            raise ValueError(
                "On torch, `split_batches` does not support sharded weights, as under "
                "`ModelParallel`. Use an accumulating optimizer with `batch_size` the micro-batch."
            )

    def full_precision(self) -> AbstractContextManager[Any]:
        return _FULL_PRECISION

    def present(self) -> Callable[[], AbstractContextManager[Any]] | None:
        device = compat.torch_device()
        return None if device.type == "cpu" else partial(keras.device, str(device))

    def seed_the_host(self, seed: int) -> None:
        super().seed_the_host(seed)
        torch.default_generator.manual_seed(seed)

    def reseed(self, seed: int) -> None:
        torch.manual_seed(seed)

    def buffers(self, layer: Any) -> list[Tensor]:
        is_wrapper = isinstance(layer, keras.layers.TorchModuleWrapper)
        return list(layer.module.buffers() if is_wrapper else layer.buffers(recurse=False))

    def generator_state(self) -> bytes:
        device = compat.torch_device()
        states = [torch.get_rng_state()]
        if device.type not in ("cpu", "meta"):
            states.append(torch.get_device_module(device).get_rng_state(device))
        return super().generator_state() + b"".join(bytes(x.tolist()) for x in states)

    def save_generators(self) -> Callable[[], None]:
        others, of_host = super().save_generators(), torch.get_rng_state()
        device = compat.torch_device()
        # `torch.utils.checkpoint.get_device_states` fails on Apple's MPS.
        module = None if device.type in ("cpu", "meta") else torch.get_device_module(device)
        of_device = module and module.get_rng_state(device)

        def restore() -> None:
            others()
            torch.set_rng_state(of_host)
            if module:
                module.set_rng_state(of_device, device)

        return restore

    def save_buffers(self, layers: Sequence[Any]) -> Callable[[], None]:
        before = [(x, x.detach().clone()) for layer in layers for x in self.buffers(layer)]

        def restore() -> None:
            for buffer, value in before:
                buffer.data.copy_(value)

        return restore


devices = TorchDevices()
