"""The private state behind a model's steps: JAX's state, torch's ranks, and the first build."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import islice
from typing import Any

import keras

from ..protocols import Variable
from ..shadowing import shadowed, wrapped
from .frameworks import lazy
from .layers import all_layers
from .variables import is_purged
from .versions import VERSION

BUILD = "_symbolic_build"
_data_adapter = lazy("keras.src.trainers.data_adapters:get_data_adapter")


def ranks_of(model: Any) -> Any:
    """Return the process group of `fit`'s DistributedDataParallel (since 3.16), or `None`."""
    return getattr(getattr(model, "ddp_model", None), "process_group", None)


def state_groups(model: Any, count: int) -> list[list[Variable]]:
    """List the variables behind the state that JAX's steps get, group by group."""
    groups = [model.trainable_variables, model.non_trainable_variables]
    groups += [model.optimizer.variables] if count == 4 else []
    return groups + ([model.metrics_variables] if count > 2 else [])


def unpurge(model: Any, state: Any) -> None:
    """Give the variables their values back. JAX's `fit` keeps them if its first step raises."""
    for variables, values in zip(state_groups(model, len(state)), state, strict=True):
        for variable, value in zip(variables, values, strict=False):
            if is_purged(variable) and not value.is_deleted():
                variable.assign(value)


def note_synced(model: Any) -> None:
    """Tell JAX's `fit` that the variables hold its state, so that it reads that from them."""
    if hasattr(model, "_jax_state_synced"):
        model._jax_state_synced = True


def pinning_no_state(model: Any) -> AbstractContextManager[None]:
    """Keep Keras 3.10 from constraining the sharding of all state at the end of a step on JAX.

    That would make all of it look changed. `pinned` does it once, after the micro-batches.
    """

    def unchanged(
        trainable_variables: Any = None,
        non_trainable_variables: Any = None,
        optimizer_variables: Any = None,
        metrics_variables: Any = None,
    ) -> tuple[Any, ...]:
        return trainable_variables, non_trainable_variables, optimizer_variables, metrics_variables

    return shadowed(model, _enforce_jax_state_sharding=unchanged)


def pinned(model: Any, state: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return the state of a training step, sharded as Keras wants it for the next."""
    pin = getattr(model, "_enforce_jax_state_sharding", lambda *groups: groups)
    return tuple(pin(*state))


def note_new_state(model: Any) -> None:
    """Make `fit` record the shardings again, since a variable was added after it did."""
    getattr(model, "_record_training_state_sharding_spec", lambda: None)()


def _own_results(model: Any) -> AbstractContextManager[None]:
    """Under DistributedDataParallel, keep the metrics' results from being exchanged."""
    bases = keras.Model.__mro__
    local = [vars(c)["get_metrics_result"] for c in bases if "get_metrics_result" in vars(c)][-1]

    def results(stock: Callable[[], Any]) -> Any:
        is_stock = type(model).get_metrics_result is keras.Model.get_metrics_result
        return local(model) if is_stock else stock()

    return wrapped(model, "get_metrics_result", results)


@contextmanager
def apart_from_other_ranks(model: Any) -> Iterator[None]:
    """Under DistributedDataParallel, keep a step from exchanging its gradients and metrics."""
    with model.ddp_model.no_sync(), _own_results(model):
        yield


@contextmanager
def without_other_ranks(model: Any) -> Iterator[None]:
    """Return a scope for a step that only this rank makes, unknown to the other ranks."""
    with shadowed(model, ddp_model=None), _own_results(model):
        yield


def next_execution(model: Any, iterator: Iterator[Any]) -> tuple[list[Any], list[Any]]:
    """Take from JAX's `iterator` what one compiled call takes. Return it, and its batches.

    Since 3.16, the batches of `steps_per_execution` come as one: stacked, or in a list.
    """
    if VERSION < (3, 16) or model.steps_per_execution == 1:
        items = list(islice(iterator, model.steps_per_execution))
        return items, items
    items = list(islice(iterator, 1))
    if items and isinstance(items[0], list):
        return items, list(items[0])
    return items, keras.tree.map_structure(lambda x: x if x is None else x[0], items)


def build_from(
    model: Any, cut: Callable[[Any], Any], build: Any, iterator: Any = None, data_batch: Any = None
) -> None:
    """Wrap the method named `BUILD`, so that `fit` builds the model's state from `cut(batch)`."""
    if not all(layer.built for layer in all_layers(model)):  # `build` may read the batch's size
        build(iterator, data_batch)
        return
    taken = [data_batch]

    def cut_batch(batch: Any) -> Any:
        taken.append(batch)
        return cut(batch)

    def steps() -> Iterator[Any]:
        for *numbers, batches in iterator:
            yield *numbers, map(cut_batch, batches)

    try:
        build(None if iterator is None else steps(), cut(data_batch))
    except Exception:  # a model may refuse so few rows in any way; a real fault comes again
        build(None, taken[-1])


def arrays_as_batch(x: Any, y: Any, sample_weight: Any, rows: int) -> Any:
    """Return arrays of any kind as the one batch that `fit` would make of them."""
    return next(iter(_data_adapter(x, y, sample_weight, batch_size=rows).get_numpy_iterator()))


def build_for(model: Any, batch: Any) -> None:
    """Build the model, its loss, its metrics and its optimizer, as `fit` would."""
    model._symbolic_build(data_batch=batch)
