"""The back-end-specific lines of a `train_step`, for the examples that run on all three."""

from collections.abc import Callable
from typing import Any

import keras

BACKEND = keras.backend.backend()
# On JAX, the values that the running step has for the variables, by their `id`.
_scopes: list[dict[int, Any]] = [{}]


def value_and_gradients(
    loss: Callable[[], Any], variables: list[keras.Variable]
) -> tuple[Any, list[Any]]:
    """`loss()`, and its gradient for each variable."""
    if BACKEND == "tensorflow":
        import tensorflow as tf

        with tf.GradientTape() as tape:
            value = loss()
        return value, tape.gradient(value, variables)
    if BACKEND == "torch":
        import torch

        value, weights = loss(), [variable.value for variable in variables]
        return value.detach(), list(torch.autograd.grad(value, weights, allow_unused=True))
    import jax

    def of_values(values: list[Any]) -> Any:
        with keras.StatelessScope(collect_losses=True) as scope:
            given = _scopes[-1] | dict(zip(map(id, variables), values, strict=True))
            scope.state_mapping.update(given)
            value = loss()
        return value, {key: x for key, x in scope.state_mapping.items() if x is not given.get(key)}

    weights = [variable.value for variable in variables]
    (value, changes), found = jax.value_and_grad(of_values, has_aux=True)(weights)
    if len(_scopes) > 1:
        _scopes[-1].update(changes)
    return value, found


def gradients(loss: Callable[[], Any], variables: list[keras.Variable]) -> list[Any]:
    return value_and_gradients(loss, variables)[1]


def input_gradient(function: Callable[[Any], Any], x: Any) -> Any:
    """The gradient of the sum of `function(x)` for `x`. It can be differentiated in turn."""
    if BACKEND == "tensorflow":
        import tensorflow as tf

        with tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x)
        return tape.gradient(y, x)
    if BACKEND == "torch":
        import torch

        with torch.enable_grad():
            x = x if x.requires_grad else x.detach().requires_grad_()
            return torch.autograd.grad(function(x).sum(), x, create_graph=True)[0]
    import jax

    return jax.grad(lambda x: function(x).sum())(x)


def update(optimizer: keras.Optimizer, found: list[Any], variables: list[keras.Variable]) -> None:
    if BACKEND == "torch":
        import torch

        with torch.no_grad():
            optimizer.apply(found, variables)
    else:
        optimizer.apply(found, variables)


def portable(step: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """A `train_step` or `test_step` that assigns to variables, in the form that JAX needs too."""
    if BACKEND != "jax":
        return step

    def stateless(model: keras.Model, state: Any, data: Any) -> Any:
        groups = [model.trainable_variables, model.non_trainable_variables]
        groups += [*[model.optimizer.variables] * (len(state) == 4), model.metrics_variables]
        pairs = zip(groups, state, strict=True)
        mapping = [pair for group, values in pairs for pair in zip(group, values, strict=True)]
        with keras.StatelessScope(mapping, collect_losses=True) as scope:
            _scopes.append(scope.state_mapping)
            try:
                logs = step(model, data)
            finally:
                _scopes.pop()
        return logs, tuple([scope.get_current_value(v) for v in group] for group in groups)

    return stateless


def second_optimizer(
    model: keras.Model, optimizer: keras.Optimizer, variables: list[keras.Variable]
) -> keras.Optimizer:
    """Built, and on JAX with its state in the model's, since a step there keeps no other."""
    optimizer.build(variables)
    if BACKEND == "jax":
        model.state_of_the_second_optimizer = list(optimizer.variables)
    return optimizer
