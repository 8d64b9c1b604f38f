"""What `compile` makes of a model's losses and metrics."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import keras

from ..protocols import Model, Tensor
from ..shadowing import intercepted, wrapped
from .frameworks import lazy
from .layers import without_our_wrappers
from .versions import own_copy

# What `compile` makes of a loss function. It takes that function's keywords, and saves them.
loss_from_function = lazy("keras.src.losses.losses:LossFunctionWrapper")


def forget_losses(model: Any) -> None:
    """Clear what an abandoned step left. On JAX, the next would drop its `add_loss` terms."""
    vars(model).get("_losses_override", []).clear()


@contextmanager
def _hooking(compiled: Any, hooks: Callable[[], Iterable[Any]]) -> Iterator[None]:
    """Enter the scopes that `hooks` gives, and again when Keras builds the losses or metrics."""

    def build(stock: Callable[..., None] = lambda: None, *arguments: Any) -> None:
        stock(*arguments)
        for hook in hooks():
            stack.enter_context(hook)

    with ExitStack() as stack:
        if compiled is not None:
            build()
            stack.enter_context(wrapped(compiled, "build", build))
        yield


def watching_losses(model: Any, watch: Callable[..., Tensor]) -> AbstractContextManager[None]:
    """Send this thread's calls of each output's loss to `watch`.

    It gets the output's name, the loss, a function that calls it, and that call's arguments.
    """
    compiled = model._compile_loss

    def watched(name: str, loss: Any, call: Callable[..., Tensor], *arguments: Any) -> Tensor:
        def call_loss(y_true: Any, y_pred: Any, sample_weight: Any) -> Tensor:
            return call(y_true, y_pred, own_copy(sample_weight))

        return watch(name, loss, call_loss, *arguments)

    def get(position: int) -> Any:
        return compiled._flat_losses[position].loss

    def put(position: int, loss: Any) -> None:
        compiled._flat_losses[position] = compiled._flat_losses[position]._replace(loss=loss)

    def hooks() -> Iterator[Any]:
        for position, entry in enumerate(compiled._flat_losses or ()):
            wrapper = partial(watched, entry.name, inspect.unwrap(entry.loss))
            yield intercepted(partial(get, position), partial(put, position), wrapper)

    return _hooking(compiled, hooks)


def loss_trackers(model: Any) -> list[Any]:
    """Return the metrics behind the logged loss: the total's and each output's."""
    per_output = model._compile_loss.metrics if model._compile_loss is not None else []
    return [model._loss_tracker, *per_output]


def wrap_regularizers(model: Model, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Wrap the call that lists the losses of the weights' regularizers."""
    return wrapped(model, "_get_regularization_losses", wrapper)


def averages_a_function(metric: Any) -> bool:
    """Tell whether a metric is Keras's mean of a function's values."""
    return type(metric).update_state is keras.metrics.MeanMetricWrapper.update_state


def watching_metric_functions(model: Any, watch: Callable[..., Tensor]) -> Any:
    """Send the calls of each function in `compile(metrics=...)` to `watch`, with its metric."""

    def hooks() -> Iterator[Any]:
        for metric in filter(averages_a_function, metrics_of(model)):
            yield wrapped(metric, "_fn", partial(watch, metric))

    return _hooking(model._compile_metrics, hooks)


def metrics_of(model: Any) -> list[Any]:
    """List the metrics that `compile` was given, once they are built."""
    return [] if model._compile_metrics is None else list(model._compile_metrics.metrics)


def is_weighted(model: Any, metric: Any) -> bool:
    """Tell whether one of those metrics gets the sample weights."""
    groups = filter(None, model._compile_metrics._flat_weighted_metrics)
    return any(x is metric for group in groups for x in group.metrics)


def watching_metrics(model: Any, watch: Callable[..., Any]) -> AbstractContextManager[None]:
    """Send each of those metrics' updates to `watch`, with the metric."""

    def hooks() -> Iterator[Any]:
        return (wrapped(x, "update_state", partial(watch, x)) for x in metrics_of(model))

    return _hooking(model._compile_metrics, hooks)


def metrics_as_given(model: Any) -> list[tuple[Any, bool]]:
    """Return each metric as `compile` got it, and whether it is weighted."""
    if (compiled := model._compile_metrics) is None:
        return []
    groups = {False: compiled._user_metrics, True: compiled._user_weighted_metrics}
    pairs = (
        (x, is_weighted) for is_weighted in groups for x in keras.tree.flatten(groups[is_weighted])
    )
    return [pair for pair in pairs if pair[0] is not None]


def axis_of(loss_or_metric: Any) -> Any:
    """Return the `axis` of one of Keras's losses or metrics. Older configs leave it out."""
    is_mean = isinstance(loss_or_metric, keras.metrics.MeanMetricWrapper)
    function = metric_function(loss_or_metric).func if is_mean else loss_or_metric
    parameter = inspect.isfunction(function) and inspect.signature(function).parameters.get("axis")
    default = parameter.default if isinstance(parameter, inspect.Parameter) else -1
    return getattr(loss_or_metric, "_fn_kwargs", {}).get("axis", default)


def ignored_class(loss_or_metric: Any) -> int | None:
    return getattr(loss_or_metric, "_fn_kwargs", {}).get("ignore_class")


def loss_and_metrics(model: Any, y: Any, y_pred: Any) -> tuple[list[Any], list[Any]]:
    """Return the objects that `compile`'s losses and metrics become for outputs like these."""
    loss, metrics = model._compile_loss, model._compile_metrics
    for compiled in (x for x in (loss, metrics) if x is not None and not x.built):
        compiled.build(y, y_pred)
    entries = [] if loss is None else loss._flat_losses
    return [inspect.unwrap(x.loss) for x in entries], [] if metrics is None else metrics.metrics


def metric_function(metric: Any) -> partial[Tensor]:
    """Return the function of (y_true, y_pred) that a `MeanMetricWrapper` averages."""
    return partial(without_our_wrappers(metric._fn), **metric._fn_kwargs)


def training_loss(model: Any, x: Any, y: Any, y_pred: Any, sample_weight: Any) -> Tensor:
    return model._compute_loss(x, y, y_pred, own_copy(sample_weight), training=True)
