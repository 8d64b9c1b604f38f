"""One update written by hand in each framework, with none of our code."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from .contenders import BACKEND
from .workloads import LOSS

# Takes the micro-batches of one update, stacked, and returns when the weights have changed.
Update = Callable[[np.ndarray, np.ndarray], object]


def floor(model: keras.Model, mode: str) -> Update:
    """All forward and backward passes and one update, but no sum: the last gradient is used."""
    if BACKEND == "torch":
        return torch_loop(model, sums=False)
    optimizer = keras.optimizers.Adam()
    optimizer.build(model.trainable_variables)
    return _jax(model, optimizer) if BACKEND == "jax" else _tensorflow(model, optimizer, mode)


def torch_loop(model: keras.Model, sums: bool = True) -> Update:
    """`.grad` adds up, and then torch's fused Adam runs."""
    import torch

    optimizer = torch.optim.Adam([v.value for v in model.trainable_variables], fused=True)

    def update(xs: np.ndarray, ys: np.ndarray) -> object:
        optimizer.zero_grad()
        for x, y in zip(xs, ys, strict=True):
            if not sums:
                optimizer.zero_grad()
            loss = LOSS(y, model(x, training=True)) / len(xs)
            loss.backward()
        optimizer.step()
        return loss.item()

    return update


def _jax(model: keras.Model, optimizer: Any) -> Update:
    import jax

    others = [v.value for v in model.non_trainable_variables]

    def loss(weights: Any, x: Any, y: Any) -> Any:
        return LOSS(y, model.stateless_call(weights, others, x, training=True)[0])

    def step(state: Any, xs: Any, ys: Any) -> Any:
        weights, moments = state
        last, _ = jax.lax.scan(
            lambda _, pair: (jax.grad(loss)(weights, *pair), None),
            jax.tree.map(jax.numpy.zeros_like, weights),
            (xs, ys),
        )
        return optimizer.stateless_apply(moments, last, weights)

    compiled = jax.jit(step, donate_argnums=0)
    state = ([v.value for v in model.trainable_variables], [v.value for v in optimizer.variables])

    def update(xs: np.ndarray, ys: np.ndarray) -> object:
        nonlocal state
        state = compiled(state, xs, ys)
        return jax.block_until_ready(state)

    return update


def _tensorflow(model: keras.Model, optimizer: Any, mode: str) -> Update:
    import tensorflow as tf

    weights = model.trainable_variables
    apply = tf.function(lambda grads: optimizer.apply(grads, weights), jit_compile=True)

    def step(xs: Any, ys: Any) -> Any:
        def advance(i: Any, _: Any) -> Any:
            with tf.GradientTape() as tape:
                loss = LOSS(ys[i], model(xs[i], training=True))
            gradients = map(tf.convert_to_tensor, tape.gradient(loss, weights))
            return i + 1, list(map(tf.ensure_shape, gradients, (w.shape for w in weights)))

        k, start = xs.shape[0], (0, [tf.zeros(w.shape) for w in weights])
        apply(tf.while_loop(lambda i, _: i < k, advance, start, parallel_iterations=1)[1])
        return tf.identity(optimizer.iterations)

    compiled = tf.function(step, jit_compile=mode == "xla", autograph=False)
    return lambda xs, ys: compiled(xs, ys).numpy()
