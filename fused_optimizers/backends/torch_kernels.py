"""torch's multi-tensor and fused kernels, arranged to give Keras's update rules."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import torch
from torch import Tensor

from .. import compat
from ..compat import slots, values_of
from ..protocols import Variable

# Beyond this, the divisor over a small learning rate could overflow float32.
_LARGEST_DIVISOR = 1e12
# A rule is several passes. On a CPU they go over a few tensors at a time, which stay in the
# cache; elsewhere the limit only bounds the temporaries.
_GROUP_ELEMENTS = {"cpu": 1 << 18}
_GROUP_ELEMENTS_ELSEWHERE = 1 << 26


def _groups(
    optimizer: Any, gradients: Sequence[Tensor], variables: Sequence[Variable], *kinds: str
) -> Iterator[list[list[Tensor]]]:
    """Yield [weights, gradients, a list for each kind of slot] for a few variables at a time."""
    where = compat.positions(optimizer, variables)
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


def divide_in_place(sums: list[Tensor], divisor: float) -> None:
    if divisor != 1:
        torch._foreach_div_(sums, divisor)


def _adam(
    optimizer: Any, sums: list[Tensor], variables: list[Variable], rate: Any, divisor: float
) -> None:
    # Keras adds epsilon before the bias correction and torch after it. So the correction goes
    # into the rate, and the kernel gets a step so late that its own correction is 1.
    beta_1, beta_2 = optimizer.beta_1, optimizer.beta_2
    step = optimizer.iterations.value.to(rate.dtype) + 1
    rate = rate * torch.sqrt(1 - beta_2**step) / (1 - beta_1**step)
    late = torch.full((), 1e30, device=rate.device)
    scale = None if divisor == 1 else torch.full((), divisor, device=rate.device)
    kinds = ["momentums", "velocities"] + ["velocity_hats"] * optimizer.amsgrad
    for weights, grads, m, v, *v_hat in _groups(optimizer, sums, variables, *kinds):
        torch._fused_adam_(
            *(weights, grads, m, v, v_hat[0] if v_hat else [], [late] * len(weights)),
            lr=rate,
            beta1=beta_1,
            beta2=beta_2,
            weight_decay=0.0,
            eps=optimizer.epsilon,
            amsgrad=optimizer.amsgrad,
            maximize=False,
            grad_scale=scale,
        )


def _sgd(
    optimizer: Any, sums: list[Tensor], variables: list[Variable], rate: Any, divisor: float
) -> None:
    # Keras puts the rate into the momentum, and torch applies it afterwards. So the rate goes into
    # the gradients' scale, and the kernel adds the momentum as it is.
    if optimizer.gradient_transform is not None:  # the kernel overwrites what it scales
        sums = [total.clone() for total in sums]
    momentum, scale = optimizer.momentum, -divisor / rate
    kinds = ["momentums"] if momentum else []
    for weights, grads, *state in _groups(optimizer, sums, variables, *kinds):
        torch._fused_sgd_(
            *(weights, grads, state[0] if state else []),
            lr=-1.0,
            momentum=momentum,
            nesterov=bool(momentum and optimizer.nesterov),
            weight_decay=0.0,
            dampening=0.0,
            maximize=False,
            is_first_step=False,
            grad_scale=scale,
        )


def _rmsprop(
    optimizer: Any, sums: list[Tensor], variables: list[Variable], rate: Any, divisor: float
) -> None:
    rho, momentum = optimizer.rho, optimizer.momentum
    kinds = ["velocities"] + ["average_gradients"] * optimizer.centered
    kinds += ["momentums"] if momentum else []
    for weights, grads, v, *state in _groups(optimizer, sums, variables, *kinds):
        divide_in_place(grads, divisor)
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


def kernel(rule: type) -> Callable[..., None] | None:
    """See `Backend.kernel`."""
    # Keras gives its multi-tensor kernels to the exact stock classes only, so we ask for them.
    ours, stock = _KERNELS.get(rule), compat.torch_kernel(rule)
    if stock is None:
        return None

    def run(
        optimizer: Any, sums: list[Tensor], variables: list[Variable], rate: Any, divisor: Any
    ) -> None:
        divisor = float(divisor)
        if ours is None or not _fits_our_kernels(sums, variables):
            divide_in_place(sums, divisor)
            stock(optimizer, sums, variables, rate)
            return
        if not 1 / _LARGEST_DIVISOR < divisor < _LARGEST_DIVISOR:
            divide_in_place(sums, divisor)
            divisor = 1.0
        ours(optimizer, sums, variables, keras.ops.cast(rate, "float32"), divisor)

    return run
