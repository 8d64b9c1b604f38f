"""Find the objects outside a call on which its layers may leave a tensor, or look for one."""

import argparse
import inspect
import sys
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from types import CellType, CodeType, SimpleNamespace
from typing import Any

import keras

from ... import compat
from ...model import members

# How many references lead from a layer to such an object at most; and the longest list or dict
# whose entries are followed.
_DEPTH, _LONGEST = 5, 1000
_LIBRARIES = {
    *("keras", "tensorflow", "jax", "jaxlib", "torch", "numpy", "scipy", "ml_dtypes", "opt_einsum"),
    *("optree", "wrapt", "absl", "google", "typing_extensions", __name__.partition(".")[0]),
    *sys.stdlib_module_names,
}
# Of the standard library's types, these only hold what the user gives them.
_NAMESPACES = (SimpleNamespace, argparse.Namespace, threading.local)


def is_users_module(name: Any) -> bool:
    is_generated = str(name).startswith("namedtuple_")  # the constructor that Python writes
    return not is_generated and str(name).partition(".")[0] not in _LIBRARIES


def _is_users(thing: Any) -> bool:
    name = thing.__name__ if inspect.ismodule(thing) else thing.__module__
    return thing in _NAMESPACES or is_users_module(name)


def _names_in(code: CodeType) -> set[str]:
    inner = (x for x in code.co_consts if isinstance(x, CodeType))
    return set(code.co_names).union(*map(_names_in, inner))


class Holder:
    """Reads and writes the entries of an object, a container or a closure's cell as one dict."""

    def __init__(self, thing: Any, names: set[str] | None = None) -> None:
        self.thing, self._names = thing, names
        self._before = self._entries()

    def _entries(self) -> dict[Any, Any]:
        thing = self.thing
        if isinstance(thing, dict):
            return {
                k: thing[k] for k in (thing if self._names is None else self._names & thing.keys())
            }
        if isinstance(thing, list | deque | tuple):
            return dict(enumerate(thing))
        if isinstance(thing, keras.Layer):
            return members.own_attributes(thing)
        slots = (
            ["cell_contents"]
            if isinstance(thing, CellType)
            else getattr(type(thing), "__slots__", ())
        )
        entries = dict(getattr(thing, "__dict__", {}))
        for name in slots:
            with suppress(AttributeError, ValueError):  # it has no value yet
                entries[name] = getattr(thing, name)
        return entries

    def values(self) -> list[Any]:
        return list(self._before.values()) if len(self._before) <= _LONGEST else []

    def tensors(self) -> list[Any]:
        return list(filter(members.is_tensor, self.values()))

    def plain(self) -> dict[Any, Any]:
        """Return the present flags, numbers and texts of an object or a dict."""
        is_data = isinstance(self.thing, list | deque | tuple) or len(self._before) > _LONGEST
        entries = {} if is_data else self._entries()
        return {key: x for key, x in entries.items() if type(x) in members.PLAIN}

    def has_other_tensors(self) -> bool:
        """Tell whether a tensor has been put in, replaced or taken out."""
        old, new = self._before, self._entries()
        changed = (key for key in old.keys() | new.keys() if old.get(key) is not new.get(key))
        values = (x for key in changed for each in (old, new) for x in _leaves(each.get(key)))
        return any(map(members.is_tensor, values))

    def restore(self) -> None:
        thing, added = self.thing, self._entries().keys() - self._before.keys()
        if isinstance(thing, list | deque):
            thing.clear()
            thing.extend(self._before.values())
        elif isinstance(thing, dict | keras.Layer):
            entries = thing if isinstance(thing, dict) else vars(thing)
            entries.update(self._before)
            for key in added:
                del entries[key]
        else:
            for key, x in self._entries().items():
                if key in added:
                    delattr(thing, key)
                elif x is not self._before[key]:
                    setattr(thing, key, self._before[key])


def _leaves(thing: Any) -> list[Any]:
    return keras.tree.flatten(thing) if type(thing) in (list, tuple, dict) else [thing]


def _reached(thing: Any) -> tuple[list[Holder], list[Any]]:
    """Return the holders that belong to this thing, and what else it leads to."""
    if inspect.ismethod(thing):
        return [], [thing.__func__, thing.__self__]
    if inspect.isbuiltin(thing):  # such as a list's `append`
        return [], [thing.__self__]
    if isinstance(thing, partial):
        return [], [thing.func, thing.args, thing.keywords]
    if isinstance(thing, keras.layers.Lambda):
        return [], [thing.function, thing.arguments]
    if inspect.isfunction(thing):
        if not _is_users(thing) or thing.__name__ in ("__init__", "build"):
            return [], [getattr(thing, "__wrapped__", None)]
        names = _names_in(thing.__code__)
        scope = Holder(thing.__globals__, names)
        modules = [
            Holder(vars(x), names) for x in scope.values() if inspect.ismodule(x) and _is_users(x)
        ]
        return [scope, *modules], [*(thing.__closure__ or ()), thing.__defaults__]
    if isinstance(thing, dict | list | deque | tuple | CellType):
        return [Holder(thing)], []
    if isinstance(thing, type):  # a layer that is only named, as in `isinstance`, does not run
        return [Holder(thing)] if _is_users(thing) else [], []
    is_plain = _is_users(type(thing)) and not (inspect.ismodule(thing) or members.is_tensor(thing))
    return ([Holder(thing)], list(type(thing).__mro__)) if is_plain else ([], [])


def holders_for(layers: Sequence[Any]) -> list[Holder]:
    """List what the layers' own code reaches by attributes, globals and closures."""

    def walk(things: list[Any]) -> Iterator[Holder]:
        seen: dict[int, Any] = {}
        for _ in range(_DEPTH + 2):  # a layer's class and its method come first
            new = {id(x): x for x in things if id(x) not in seen and type(x) not in members.PLAIN}
            seen, things = seen | new, []
            for holders, others in map(_reached, new.values()):
                yield from holders
                things += others + [x for holder in holders for x in holder.values()]

    own = set(map(id, layers))
    starts = [x for x in layers if isinstance(x, keras.layers.Lambda) or not compat.is_of_keras(x)]
    return [holder for holder in walk(starts) if id(holder.thing) not in own]


class Settings:
    """Sees when the user changes, between two steps, a value on which an eager call may branch."""

    def __init__(self, layers: Sequence[Any]) -> None:
        self._layers = layers
        self._holders = list(map(Holder, layers)), holders_for(layers)
        self.note()

    def _read(self) -> tuple[Any, Any]:
        own, others = ([holder.plain() for holder in group] for group in self._holders)
        return (own, [layer.trainable for layer in self._layers]), others

    def note(self) -> None:
        self._before = self._read()

    def changes(self) -> tuple[bool, bool]:
        """Tell whether a layer's own attribute has changed, and whether anything else has."""
        own, others = self._read()
        return own != self._before[0], others != self._before[1]
