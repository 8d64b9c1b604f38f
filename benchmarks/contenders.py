"""Ways to run optimizer calls alone on given gradients, in each framework's usual manner."""

import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

BACKEND = keras.backend.backend()
MODES = {"tensorflow": ["graph", "xla"], "jax": ["jit"], "torch": ["eager"]}[BACKEND]
Arrays = list[np.ndarray]


class _Clock(keras.callbacks.Callback):
    async_safe = True

    def on_train_batch_begin(self, batch: int, logs: object = None) -> None:
        if batch == 0:
            self.start = time.perf_counter()

    def on_epoch_end(self, epoch: int, logs: object = None) -> None:
        keras.ops.convert_to_numpy(self.model.trainable_variables[-1])
        self.seconds = time.perf_counter() - self.start


def fit_seconds(model: keras.Model, data: tuple[Any, ...], batch_size: int) -> float:
    """Time an epoch from its first step on. Starting a `fit` can take as long as a step."""
    x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
    options = {"verbose": 0, "shuffle": False, "callbacks": [clock := _Clock()]}
    model.fit(x, y, batch_size, sample_weight=weights, **options)
    return clock.seconds


@dataclass
class Contender:
    step: Callable[[list[Any]], None]
    wait: Callable[[], object]
    weights: Callable[[], Arrays]

    def window(self, gradients: list[list[Any]], k: int) -> None:
        for micro_batch in range(k):
            self.step(gradients[micro_batch % len(gradients)])
        self.wait()


def from_keras(optimizer: Any, start: Arrays, mode: str, weighted: bool = False) -> Contender:
    variables = [keras.Variable(array.copy()) for array in start]
    optimizer.build(variables)
    # A weight that the trace cannot see through, as `weigh_batches` gives for padded text.
    options = {"weight": keras.ops.convert_to_tensor(3.0)} if weighted else {}
    if BACKEND == "jax":
        state = ([v.value for v in variables], [v.value for v in optimizer.variables])
        return _from_jax(
            lambda state, grads, **kw: optimizer.stateless_apply(state[1], grads, state[0], **kw),
            state,
            options,
        )

    def apply(gradients: list[Any], **options: Any) -> None:
        optimizer.apply(gradients, variables, **options)

    if BACKEND == "tensorflow":
        import tensorflow as tf

        apply = tf.function(apply, jit_compile=mode == "xla")
    else:
        import torch

        apply = torch.no_grad()(apply)
    return Contender(
        lambda gradients: apply(gradients, **options),
        lambda: keras.ops.convert_to_numpy(optimizer.iterations),
        lambda: [variable.numpy() for variable in variables],
    )


def _from_jax(step: Callable[..., Any], start: Any, options: dict[str, Any]) -> Contender:
    import jax

    compiled, state = jax.jit(step, donate_argnums=0), start

    def advance(gradients: list[Any]) -> None:
        nonlocal state
        state = compiled(state, gradients, **options)

    return Contender(
        advance, lambda: jax.block_until_ready(state), lambda: [np.array(w) for w in state[0]]
    )


def optax_adam(start: Arrays, k: int) -> Contender:
    import optax

    optimizer = optax.MultiSteps(optax.adam(1e-3), k)
    weights = [keras.ops.convert_to_tensor(array.copy()) for array in start]

    def step(state: Any, gradients: list[Any]) -> Any:
        updates, moments = optimizer.update(gradients, state[1], state[0])
        return optax.apply_updates(state[0], updates), moments

    return _from_jax(step, (weights, optimizer.init(weights)), {})


def torch_adam(start: Arrays, k: int) -> Contender:
    """`torch.optim.Adam(fused=True)`, summing into `.grad` by hand. Its epsilon is torch's."""
    import torch

    weights = [keras.ops.convert_to_tensor(array.copy()).requires_grad_() for array in start]
    sums = [torch.zeros_like(weight) for weight in weights]
    for weight, total in zip(weights, sums, strict=True):
        weight.grad = total
    optimizer, count = torch.optim.Adam(weights, 1e-3, fused=True), 0

    def step(gradients: list[Any]) -> None:
        nonlocal count
        torch._foreach_add_(sums, gradients, alpha=1 / k)
        count += 1
        if count % k == 0:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)

    return Contender(
        step, lambda: weights[0].sum().item(), lambda: [w.detach().cpu().numpy() for w in weights]
    )


def flat_add(size: int) -> Callable[[], object]:
    """One in-place add over `size` floats on all cores, which moves three arrays through memory."""
    cores = os.cpu_count() or 1
    totals, terms = (np.array_split(np.ones(size, "float32"), cores) for _ in range(2))
    pool = ThreadPoolExecutor(cores)
    return lambda: list(pool.map(np.add, totals, terms, totals))
