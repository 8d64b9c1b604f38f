"""Computes Keras's update rules with torch's multi-tensor and fused kernels."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import torch
from torch import Tensor

from ... import compat
from ...compat import slots, values_of
from ...protocols import Variable

# Beyond this, the divisor over a small learning rate could overflow float32.
_LARGEST_DIVISOR = 1e12
# A rule is several passes. On a CPU they go over a few tensors at a time, which stay in the
# cache; elsewhere the limit only bounds the temporaries.
_GROUP_ELEMENTS = {"cpu": 1 << 18}
_GROUP_ELEMENTS_ELSEWHERE = 1 << 26


class _Sums(NamedTuple):
    """Holds the gradients of one update, each of which is its sum over `divisor`."""

    sums: list[Tensor]
    variables: list[Variable]
    divisor: float

    def groups(self, optimizer: Any, *kinds: str) -> Iterator[list[list[Tensor]]]:
        """Yield [weights, sums, a list for each kind of slot] for a few variables at a time."""
        where, weights = compat.positions(optimizer, self.variables), values_of(self.variables)
        columns = [weights, list(self.sums)]
        columns += [values_of(map(slots(optimizer, kind).__getitem__, where)) for kind in kinds]
        limit = _GROUP_ELEMENTS.get(weights[0].device.type, _GROUP_ELEMENTS_ELSEWHERE)
        start = size = 0
        for end, weight in enumerate(weights, 1):
            size += weight.numel()
            if size >= limit or end == len(weights):
                yield [column[start:end] for column in columns]
                start, size = end, 0

    def divided(self, optimizer: Any, *kinds: str) -> Iterator[list[list[Tensor]]]:
        """Yield the same groups, with each sum turned into its gradient in place."""
        for group in self.groups(optimizer, *kinds):
            divide_in_place(group[1], self.divisor)
            yield group


def divide_in_place(sums: list[Tensor], divisor: float) -> None:
    if divisor != 1:
        torch._foreach_div_(sums, divisor)


def _step(optimizer: Any, rate: Tensor) -> Tensor:
    return optimizer.iterations.value.to(rate.dtype) + 1


def _average_squares(averages: list[Tensor], terms: list[Tensor], decay: float) -> None:
    torch._foreach_mul_(averages, decay)
    torch._foreach_addcmul_(averages, terms, terms, 1 - decay)


def _descend(
    weights: list[Tensor], steps: list[Tensor], divisors: list[Tensor] | None, rate: Tensor
) -> None:
    """Subtract `rate * steps / divisors` from the weights."""
    if rate.is_cpu:
        factor = -float(rate)
    else:  # to read the rate would wait for the device
        steps, factor = torch._foreach_mul(steps, rate), -1.0
    if divisors is None:
        torch._foreach_add_(weights, steps, alpha=factor)
    else:
        torch._foreach_addcdiv_(weights, steps, divisors, factor)


def _adam(optimizer: Any, given: _Sums, rate: Tensor) -> None:
    # Keras adds epsilon before the bias correction and torch after it. So the correction goes
    # into the rate, and the kernel gets a step so late that its own correction is 1.
    beta_1, beta_2 = optimizer.beta_1, optimizer.beta_2
    step = _step(optimizer, rate)
    rate = rate * torch.sqrt(1 - beta_2**step) / (1 - beta_1**step)
    late = torch.full((), 1e30, device=rate.device)
    scale = None if given.divisor == 1 else torch.full((), given.divisor, device=rate.device)
    kinds = ["momentums", "velocities"] + ["velocity_hats"] * optimizer.amsgrad
    for weights, grads, m, v, *v_hat in given.groups(optimizer, *kinds):
        compat.fused_adam(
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


def _sgd(optimizer: Any, given: _Sums, rate: Tensor) -> None:
    # Keras puts the rate into the momentum, and torch applies it afterwards. So the rate goes into
    # the gradients' scale, and the kernel adds the momentum as it is.
    if optimizer.gradient_transform is not None:  # the kernel overwrites what it scales
        given = given._replace(sums=[total.clone() for total in given.sums])
    momentum, scale = optimizer.momentum, -given.divisor / rate
    kinds = ["momentums"] if momentum else []
    for weights, grads, *state in given.groups(optimizer, *kinds):
        compat.fused_sgd(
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


def _rmsprop(optimizer: Any, given: _Sums, rate: Tensor) -> None:
    rho, momentum = optimizer.rho, optimizer.momentum
    kinds = ["velocities"] + ["average_gradients"] * optimizer.centered
    kinds += ["momentums"] if momentum else []
    for weights, grads, v, *state in given.divided(optimizer, *kinds):
        _average_squares(v, grads, rho)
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


def _adagrad(optimizer: Any, given: _Sums, rate: Tensor) -> None:
    # torch's fused kernel adds epsilon after the root, and Keras under it.
    for weights, grads, squares in given.divided(optimizer, "accumulators"):
        torch._foreach_addcmul_(squares, grads, grads)
        roots = torch._foreach_add(squares, optimizer.epsilon)
        torch._foreach_sqrt_(roots)
        _descend(weights, grads, roots, rate)


def _adadelta(optimizer: Any, given: _Sums, rate: Tensor) -> None:
    kinds, rho = ("accumulated_grads", "accumulated_delta_vars"), optimizer.rho
    for weights, grads, squares, moves in given.divided(optimizer, *kinds):
        _average_squares(squares, grads, rho)
        steps = torch._foreach_add(moves, optimizer.epsilon)
        torch._foreach_div_(steps, torch._foreach_add(squares, optimizer.epsilon))
        torch._foreach_sqrt_(steps)
        torch._foreach_mul_(steps, grads)
        _average_squares(moves, steps, rho)
        _descend(weights, steps, None, rate)


def _adamax(optimizer: Any, given: _Sums, rate: Tensor) -> None:
    rate = rate / (1 - optimizer.beta_1 ** _step(optimizer, rate))
    for weights, grads, m, u in given.divided(optimizer, "m", "u"):
        torch._foreach_lerp_(m, grads, 1 - optimizer.beta_1)
        torch._foreach_mul_(u, optimizer.beta_2)
        torch._foreach_maximum_(u, torch._foreach_abs(grads))
        _descend(weights, m, torch._foreach_add(u, optimizer.epsilon), rate)


def _nadam(optimizer: Any, given: _Sums, rate: Tensor) -> None:
    beta_1, beta_2, step = optimizer.beta_1, optimizer.beta_2, _step(optimizer, rate)
    now, following = (beta_1 * (1 - 0.5 * 0.96**t) for t in (step, step + 1))
    product = slots(optimizer, "u_product")
    product.assign(product.value * now)
    # The root's bias correction goes into these two and into epsilon, which saves a pass.
    root = torch.sqrt(1 - beta_2**step)
    for_m = rate * root * following / (1 - product.value * following)
    for_gradient = rate * root * (1 - now) / (1 - product.value)
    epsilon = optimizer.epsilon * root
    for weights, grads, m, v in given.divided(optimizer, "momentums", "velocities"):
        torch._foreach_lerp_(m, grads, 1 - beta_1)
        _average_squares(v, grads, beta_2)
        roots = torch._foreach_sqrt(v)
        torch._foreach_add_(roots, epsilon, alpha=1)
        _descend(weights, m, roots, for_m)
        _descend(weights, grads, roots, for_gradient)


def _lion(optimizer: Any, given: _Sums, rate: Tensor) -> None:
    for weights, grads, m in given.divided(optimizer, "momentums"):
        signs = torch._foreach_lerp(m, grads, 1 - optimizer.beta_1)
        torch._foreach_sign_(signs)
        _descend(weights, signs, None, rate)
        torch._foreach_lerp_(m, grads, 1 - optimizer.beta_2)


_KERNELS = {
    keras.optimizers.Adadelta: _adadelta,
    keras.optimizers.Adagrad: _adagrad,
    keras.optimizers.Adamax: _adamax,
    keras.optimizers.Lion: _lion,
    keras.optimizers.Nadam: _nadam,
    keras.optimizers.Adam: _adam,
    keras.optimizers.AdamW: _adam,
    keras.optimizers.SGD: _sgd,
    keras.optimizers.RMSprop: _rmsprop,
}


def _fits_our_kernels(gradients: Sequence[Tensor], variables: Sequence[Variable]) -> bool:
    """Check for plain, contiguous float32 tensors on one device, which fused kernels need."""
    device = gradients[0].device
    return device.type in ("cpu", "cuda") and all(
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.dtype == torch.float32
        and tensor.device == device
        and tensor.is_contiguous()
        for tensor in (*gradients, *values_of(variables))
    )


def kernel(rule: type) -> Callable[..., None] | None:
    """Return the fastest update for a stock rule, in the form that `Backend.kernel` describes."""
    # Keras gives its multi-tensor kernels to the exact stock classes only, so we ask for them.
    ours, stock = _KERNELS.get(rule), compat.torch_kernel(rule)
    if stock is None:
        return None

    def run(
        optimizer: Any, sums: list[Tensor], variables: list[Variable], rate: Any, divisor: Any
    ) -> None:
        divisor = 1.0 if divisor is None else float(divisor)
        if ours is None or not _fits_our_kernels(sums, variables):
            divide_in_place(sums, divisor)
            stock(optimizer, sums, variables, rate)
            return
        if not 1 / _LARGEST_DIVISOR < divisor < _LARGEST_DIVISOR:
            divide_in_place(sums, divisor)
            divisor = 1.0
        ours(optimizer, _Sums(sums, variables, divisor), keras.ops.cast(rate, "float32"))

    return run
