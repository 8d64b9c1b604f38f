"""torch: the window is steered from the host, and the arithmetic is multi-tensor and in place."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, cast

import keras
import numpy as np
import torch

from .. import keras_internals
from ..keras_internals import Model, Optimizer, Tensor, Variable, slots, values_of
from .base import Backend, Function

# A rule is several passes. On a CPU they go over a few tensors at a time, which stay in the
# cache; elsewhere the limit only bounds the temporaries.
_GROUP_ELEMENTS = {"cpu": 1 << 18}
_GROUP_ELEMENTS_ELSEWHERE = 1 << 26


def _groups(
    optimizer: Optimizer, gradients: Sequence[Tensor], variables: Sequence[Variable], *kinds: str
) -> Iterator[list[list[Tensor]]]:
    """Yield [weights, gradients, a list for each kind of slot] for a few variables at a time."""
    where = keras_internals.positions(optimizer, variables)
    columns = [values_of(variables), list(gradients)]
    columns += [values_of(map(slots(optimizer, kind).__getitem__, where)) for kind in kinds]
    weights = columns[0]
    limit = _GROUP_ELEMENTS.get(weights[0].device.type, _GROUP_ELEMENTS_ELSEWHERE)
    start = size = 0
    for end, weight in enumerate(weights, 1):
        size += weight.numel()
        if size >= limit or end == len(weights):
            yield [column[start:end] for column in columns]
            start, size = end, 0


def _adam(
    optimizer: Optimizer, gradients: list[Tensor], variables: list[Variable], rate: Any
) -> None:
    # Keras adds epsilon before the bias correction and torch after it. So the correction goes
    # into the rate, and the kernel gets a step so late that its own correction is 1.
    beta_1, beta_2 = optimizer.beta_1, optimizer.beta_2
    step = optimizer.iterations.value.to(rate.dtype) + 1
    rate = rate * torch.sqrt(1 - beta_2**step) / (1 - beta_1**step)
    late = torch.full((), 1e30, device=rate.device)
    kinds = ["momentums", "velocities"] + ["velocity_hats"] * optimizer.amsgrad
    for weights, grads, m, v, *v_hat in _groups(optimizer, gradients, variables, *kinds):
        torch._fused_adam_(
            *(weights, grads, m, v, v_hat[0] if v_hat else [], [late] * len(weights)),
            lr=rate,
            beta1=beta_1,
            beta2=beta_2,
            weight_decay=0.0,
            eps=optimizer.epsilon,
            amsgrad=optimizer.amsgrad,
            maximize=False,
        )


def _sgd(
    optimizer: Optimizer, gradients: list[Tensor], variables: list[Variable], rate: Any
) -> None:
    momentum, descent = optimizer.momentum, -rate
    kinds = ["momentums"] if momentum else []
    for weights, grads, *state in _groups(optimizer, gradients, variables, *kinds):
        steps = torch._foreach_mul(grads, descent)
        if momentum:
            torch._foreach_mul_(state[0], momentum)
            torch._foreach_add_(state[0], steps)
            if optimizer.nesterov:
                torch._foreach_add_(steps, state[0], alpha=momentum)
            else:
                steps = state[0]
        torch._foreach_add_(weights, steps)


def _rmsprop(
    optimizer: Optimizer, gradients: list[Tensor], variables: list[Variable], rate: Any
) -> None:
    rho, momentum = optimizer.rho, optimizer.momentum
    kinds = ["velocities"] + ["average_gradients"] * optimizer.centered
    kinds += ["momentums"] if momentum else []
    for weights, grads, v, *state in _groups(optimizer, gradients, variables, *kinds):
        torch._foreach_mul_(v, rho)
        torch._foreach_addcmul_(v, grads, grads, 1 - rho)
        scales = torch._foreach_add(v, optimizer.epsilon)
        if optimizer.centered:
            torch._foreach_lerp_(state[0], grads, 1 - rho)
            torch._foreach_addcmul_(scales, state[0], state[0], -1)
        torch._foreach_rsqrt_(scales)
        torch._foreach_mul_(scales, rate)
        if momentum:
            torch._foreach_mul_(state[-1], momentum)
            torch._foreach_addcmul_(state[-1], grads, scales)
            torch._foreach_sub_(weights, state[-1])
        else:
            torch._foreach_addcmul_(weights, grads, scales, -1)


_KERNELS = {
    keras.optimizers.Adam: _adam,
    keras.optimizers.AdamW: _adam,
    keras.optimizers.SGD: _sgd,
    keras.optimizers.RMSprop: _rmsprop,
}


def _fits_our_kernels(gradients: Sequence[Tensor], variables: Sequence[Variable]) -> bool:
    """The fused kernel walks raw memory: it needs plain, contiguous tensors of one kind."""
    device = gradients[0].device
    return device.type in ("cpu", "cuda") and all(
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.dtype == torch.float32
        and tensor.device == device
        and tensor.is_contiguous()
        for tensor in (*gradients, *values_of(variables))
    )


class TorchBackend(Backend):
    # The counters are CPU tensors that NumPy shares. Steering the window then never waits for a
    # device, and there is no second copy to go stale when a checkpoint is loaded.
    xp = np

    def untraced(self, function: Function) -> Function:
        return cast(Function, torch.compiler.disable(function))

    def entry(self, method: Function) -> Function:
        return self.untraced(cast(Function, torch.no_grad()(method)))

    def counter_scope(self) -> AbstractContextManager[Any]:
        return cast(AbstractContextManager[Any], keras.device("cpu"))

    def _shared(self, counter: Variable) -> Any:
        if "shared_array" not in vars(counter):
            counter.shared_array = counter.value.detach().numpy()
        return counter.shared_array

    def read(self, counter: Variable) -> Tensor:
        if keras_internals.stateless_scope() is not None:
            return self.known(counter)
        return self._shared(counter).copy()

    def write(self, counter: Variable, value: Tensor) -> None:
        if keras_internals.stateless_scope() is not None:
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
            return keras.ops.convert_to_tensor(value, variable.dtype)
        return value.to_dense() if value.is_sparse else value

    def all_finite(self, gradients: Sequence[Tensor]) -> Tensor:
        # The extremes are finite only if everything is, and finding them takes one pass.
        extremes = [torch.stack(g.aminmax()).isfinite() for g in gradients if g.numel()]
        return np.bool_(not extremes or torch.stack(extremes).all().item())

    def fold(
        self,
        buffers: Sequence[Variable],
        gradients: Sequence[Tensor | None],
        scale: Tensor | None,
        first: Tensor,
    ) -> None:
        factor = 1.0 if scale is None else float(scale)
        sums, terms, idle = [], [], []
        for total, gradient in zip(values_of(buffers), gradients, strict=True):
            if gradient is None or factor == 0:
                idle.append(total)
            else:
                sums.append(total)
                terms.append(gradient)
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
        if divisor != 1:
            torch._foreach_div_(sums, float(divisor))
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
        for value, kept in zip(values, keep, strict=True):
            if kept != 1:
                value.mul_(float(kept))
        if squared:
            torch._foreach_addcmul_(values, gradients, gradients, float(scale))
        else:
            torch._foreach_add_(values, gradients, alpha=float(scale))

    def kernel(self, rule: type) -> Callable[..., None] | None:
        # Keras gives its multi-tensor kernels to the exact stock classes only, so we ask for them.
        ours, stock = _KERNELS.get(rule), keras_internals.torch_kernel(rule)
        if ours is None or stock is None:
            return stock

        def kernel(
            optimizer: Optimizer, gradients: list[Tensor], variables: list[Variable], rate: Any
        ) -> None:
            if _fits_our_kernels(gradients, variables):
                ours(optimizer, gradients, variables, keras.ops.cast(rate, "float32"))
            else:
                stock(optimizer, gradients, variables, rate)

        return kernel

    def stateless_inputs(self, values: Sequence[Tensor]) -> list[Tensor]:
        # Our kernels work in place, and a stateless call must leave its arguments alone.
        return [keras.ops.convert_to_tensor(value).detach().clone() for value in values]

    def model_gradients(self, model: Model, x: Any, y: Any, sample_weight: Any) -> list[Tensor]:
        with torch.enable_grad():
            y_pred = keras_internals.training_call(model, x)
            loss = keras_internals.training_loss(model, x, y, y_pred, sample_weight)
            weights = [variable.value for variable in model.trainable_variables]
            return list(torch.autograd.grad(loss.sum(), weights, allow_unused=True))

    def reseed(self, seed: int) -> None:
        torch.manual_seed(seed)

    def keeping_random_state(self) -> AbstractContextManager[Any]:
        return cast(AbstractContextManager[Any], torch.random.fork_rng())


backend = TorchBackend()
