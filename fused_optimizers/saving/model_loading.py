"""Hook a model's saving and loading, where Keras would lose state or assign it without asking."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import keras
import numpy as np

from .. import compat
from ..core.rules import Mixin
from ..core.storage import SCALES
from ..protocols import Model, Optimizer
from ..shadowing import Wanted
from ..warnings import AccumulationWarning
from . import lora
from .header import Header
from .stock import without


def guards(model: Model) -> Iterator[Wanted]:
    """List the hooks for a model with one of our optimizers, and for the wrappers around that."""
    yield model, "set_state_tree", partial(_set_state_tree, model)
    for optimizer in compat.inner_optimizers(model.optimizer):
        if isinstance(optimizer, compat.WRAPPERS):
            yield optimizer, "load_own_variables", partial(_load_wrapper, optimizer)


def lora_hooks(model: Model, optimizers: Callable[[], list[Any]]) -> Iterator[Wanted]:
    """List the hooks on the model's own entry of a file, which Keras handles before any other."""
    yield model, "save_own_variables", partial(_begin_saving, model, optimizers)
    yield model, "load_own_variables", partial(_begin_loading, model, optimizers)


def _begin_saving(model: Model, find: Any, stock: Callable[[Any], None], store: Any) -> None:
    for optimizer in find()[:1]:
        optimizer._state.factors = lora.factors_of(model)
    stock(store)


def _begin_loading(model: Model, find: Any, stock: Callable[[Any], None], store: Any) -> None:
    if optimizers := find():
        lora.Loading(model, optimizers)
    stock(store)


def _ours(optimizer: Optimizer) -> list[Any]:
    return [found for found in compat.inner_optimizers(optimizer) if isinstance(found, Mixin)]


def _set_state_tree(model: Model, stock: Callable[[Any], None], state_tree: Any) -> None:
    """Warn if the optimizer is unbuilt, since Keras then drops most of the tree's state."""
    saved = keras.tree.flatten(state_tree.get("optimizer_variables"))
    count = sum(np.ndim(leaf) > 0 for leaf in saved)
    unbuilt = [optimizer for optimizer in _ours(model.optimizer) if not optimizer.built]
    if unbuilt and count > sum(len(v.shape) > 0 for v in model.optimizer.variables):
        warnings.warn(
            f"'{unbuilt[0].name}' is not built, so `set_state_tree` drops its moments and its open "
            "window. Call `model.optimizer.build(model.trainable_variables)`, and set the tree "
            "again. It goes by names, so the optimizer needs the `name` of the one that was saved.",
            AccumulationWarning,
            stacklevel=2,
        )
    paths = keras.tree.flatten_with_path(state_tree.get("optimizer_variables"))
    has_codes = any(SCALES in str(path) for path, _ in paths)
    if has_codes and {optimizer.state_bits for optimizer in _ours(model.optimizer)} == {32}:
        raise ValueError(
            "The tree holds 8-bit state, which Keras would assign as if its codes were moments. "
            "Nothing was set. Give the optimizer `state_bits=8`, or load a `.weights.h5` file."
        )
    stock(state_tree)
    for optimizer in _ours(model.optimizer) if count else ():
        optimizer._note_loaded()


def _load_wrapper(wrapper: Optimizer, stock: Callable[[Any], None], store: Any) -> None:
    """Keep a wrapper's own state, such as the loss scale, if ours gains or loses arrays.

    A wrapper counts our arrays with its own, and loads none if the file has another number. Keras
    then loads each inner optimizer from a store of its own.
    """
    variables = wrapper.variables
    if len(store.keys()) == len(variables) or not _begins_alike(wrapper, store):
        stock(store)
        return
    inner = [v for each in compat.inner_optimizers(wrapper)[1:] for v in each.variables]
    for position, variable in enumerate(without(variables, inner)):
        variable.assign(store[str(position)])


def _begins_alike(wrapper: Optimizer, store: Any) -> bool:
    """Tell whether the file has our header at the same index, and so the same arrays before it."""
    versions = {id(optimizer._state.format_version) for optimizer in _ours(wrapper)}
    for position, variable in enumerate(wrapper.variables):
        if id(variable) in versions:
            key = str(position)
            return key in set(store.keys()) and Header.is_version(np.asarray(store[key]))
    return False
