"""Runs an optimizer on torch, where Python decides when to update and arithmetic is in place."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import wraps
from typing import Any

import keras
import numpy as np
import torch
from torch import Tensor

from ... import compat
from ...compat import values_of
from ...protocols import Variable
from ..base.optimizer import Backend, Function
from ..base.slices import SliceFunction, Slices
from . import kernels


def _is_sharded(tensor: Tensor) -> bool:
    """Tell whether this is a DTensor, as under Keras's `ModelParallel`."""
    return hasattr(tensor, "to_local")


def _local(tensor: Tensor) -> Tensor:
    """Return this rank's part of the tensor."""
    return tensor.to_local() if _is_sharded(tensor) else tensor


def _matching(gradient: Tensor, state: Tensor) -> Tensor:
    """Return the part of `gradient` that belongs to `_local(state)`."""
    if not _is_sharded(state):
        return gradient.full_tensor() if _is_sharded(gradient) else gradient
    if not _is_sharded(gradient):
        gradient = type(state.data).from_local(gradient, state.device_mesh)
    return gradient.redistribute(state.device_mesh, state.placements).to_local()


class TorchBackend(Backend):
    # The counters are CPU tensors that NumPy shares. Reading them then never waits for a
    # device, and there is no second copy to go stale when a checkpoint is loaded.
    xp = np
    math_ops = torch
    divides_in_place = has_mutable_tensors = True

    def untraced(self, function: Function) -> Function:
        return torch.compiler.disable(function)

    def entry(self, method: Function) -> Function:
        @wraps(method)
        def checked(*arguments: Any, **keywords: Any) -> Any:
            if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
                raise RuntimeError(
                    "Python decides when an accumulating optimizer updates, so a CUDA graph cannot "
                    "capture it. Capture the forward and backward passes only, and call the "
                    "optimizer outside the graph."
                )
            return method(*arguments, **keywords)

        return self.untraced(torch.no_grad()(checked))

    def counter_scope(self) -> AbstractContextManager[Any]:
        return keras.device("cpu")

    def _shared(self, counter: Any) -> Any:
        if getattr(counter, "shared_array", None) is None:
            counter.shared_array = counter.value.detach().numpy()
        return counter.shared_array

    def read(self, counter: Variable) -> Tensor:
        if compat.stateless_scope() is not None:
            return self.known(counter)
        return self._shared(counter).copy()

    def write(self, counter: Variable, value: Tensor) -> None:
        if compat.stateless_scope() is not None:
            counter.assign(np.asarray(value))
        else:
            self._shared(counter)[...] = value

    def cast(self, value: Any, dtype: str) -> Tensor:
        return np.asarray(self.known(value), dtype)

    def known(self, value: Any) -> np.ndarray | None:
        if isinstance(value, keras.Variable):
            value = value.value
        if isinstance(value, torch.Tensor):
            return np.array(keras.ops.convert_to_numpy(value))
        return np.asarray(value)

    def snapshot(self, variable: Variable) -> Tensor:
        return variable.value.detach().clone()

    def values(self, variables: Sequence[Variable]) -> list[Tensor]:
        return values_of(variables)

    def gradient(self, value: Any, variable: Variable) -> Tensor:
        if not isinstance(value, torch.Tensor):
            dtype = "float64" if variable.dtype == "float64" else "float32"  # as the buffer
            return keras.ops.convert_to_tensor(value, dtype)
        return value.to_dense() if value.is_sparse else value

    def all_finite(self, gradients: Sequence[Tensor]) -> Tensor:
        # The extremes are finite only if everything is, and finding them takes one pass.
        parts = [part for part in map(_local, gradients) if part.numel()]
        extremes = [torch.stack(part.aminmax()).isfinite() for part in parts]
        finite = torch.stack(extremes).all() if extremes else torch.tensor(True)
        for mesh in dict.fromkeys(g.device_mesh for g in gradients if _is_sharded(g)):
            finite = finite.to(mesh.device_type, torch.int32)
            for group in mesh.get_all_groups():
                torch.distributed.all_reduce(finite, torch.distributed.ReduceOp.MIN, group)
        return np.bool_(finite.item())

    def squares(self, gradients: Sequence[Tensor]) -> Tensor:
        if not gradients:
            return super().squares(gradients)
        with torch.no_grad():
            if gradients[0].is_cpu or any(_is_sharded(g) for g in gradients):
                return torch.stack(list(map(self.square, gradients)))
            norms = torch._foreach_norm([g.float() for g in gradients])
            return torch.stack(norms).square()

    def square(self, gradient: Tensor) -> Tensor:
        if _is_sharded(gradient):
            return gradient.float().square().sum().full_tensor()
        return torch.dot(flat := gradient.float().ravel(), flat)

    def fold(
        self,
        buffers: Sequence[Variable],
        gradients: Sequence[Tensor | None],
        scale: Tensor | None,
        first: Tensor,
    ) -> None:
        factor = 1.0 if scale is None else float(scale)
        sums, terms, idle = list[Tensor](), list[Tensor](), []
        for total, gradient in zip(values_of(buffers), gradients, strict=True):
            if gradient is None or factor == 0:
                idle.append(_local(total))
            else:
                pair = _local(total), _matching(gradient, total)
                # To add another dtype, a CPU's kernel would first widen the whole gradient.
                is_mixed = total.is_cpu and total.dtype != gradient.dtype and total.ndim
                rows = max(len(pair[0]) // 16, 1) if is_mixed else 0
                for group, x in zip((sums, terms), pair, strict=True):
                    group += x.split(rows) if rows else [x]
        if first and idle:
            torch._foreach_zero_(idle)
        if sums and first:
            torch._foreach_copy_(sums, terms)
            if factor != 1:
                torch._foreach_mul_(sums, factor)
        elif sums:
            torch._foreach_add_(sums, terms, alpha=factor)

    def divide(self, sums: list[Tensor], divisor: Tensor, in_place: bool = False) -> list[Tensor]:
        if not sums:
            return sums
        if not in_place:
            return list(torch._foreach_div(sums, float(divisor)))
        kernels.divide_in_place(list(map(_local, sums)), float(divisor))
        return sums

    def blend(
        self,
        moments: Sequence[Variable],
        gradients: Sequence[Tensor],
        keep: Sequence[Tensor],
        scale: Tensor,
        squared: bool,
    ) -> None:
        values = values_of(moments)
        gradients = list(map(_matching, gradients, values))
        values = list(map(_local, values))
        for value, kept in zip(values, keep, strict=True):
            if kept != 1:
                value.mul_(float(kept))
        if squared:
            torch._foreach_addcmul_(values, gradients, gradients, float(scale))
        else:
            torch._foreach_add_(values, gradients, alpha=float(scale))

    def kernel(self, rule: type) -> Callable[..., None] | None:
        return kernels.kernel(rule)

    def stateless_inputs(self, values: Sequence[Tensor]) -> list[Tensor]:
        # Our kernels work in place, and a stateless call must leave its arguments alone.
        return [keras.ops.convert_to_tensor(value).detach().clone() for value in values]

    def tensor_of(self, value: Any) -> Tensor:
        return keras.ops.convert_to_tensor(value).detach()

    def bitcast(self, tensor: Any, dtype: str) -> Tensor:
        bits = _local(tensor).view(getattr(torch, dtype))
        if not _is_sharded(tensor):
            return bits
        layout = {"shape": tensor.shape, "stride": tensor.stride()}
        return type(tensor).from_local(bits, tensor.device_mesh, tensor.placements, **layout)

    def is_split_over_ranks(self, variable: Variable) -> bool:
        return _is_sharded(variable.value)

    def is_on_cpu(self, tensor: Tensor) -> bool:
        return tensor.is_cpu

    def _over_slices(
        self, function: SliceFunction, flat: list[Tensor], count: int, slices: Slices
    ) -> list[Tensor]:
        for number in range(slices.number):
            given = [slices.part(number, x) for x in flat]
            torch._foreach_copy_(given[:count], function(number * slices.width, given))
        return flat[:count]


backend = TorchBackend()
