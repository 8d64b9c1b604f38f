"""`{function: module:name, arguments: {...}}`. Nothing here imports a framework."""

import inspect
import os
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from . import sources
from .errors import ConfigError, blaming, matching, pick
from .schema import Call, Object, Section, as_number, coerced, is_call, validate

# The keys of an object's `config` that take a function.
IN_OBJECTS = ("schedule", "gradient_transform", "learning_rate", "lr")


def within(value: Any, key: str = "") -> Iterator[tuple[str, Call]]:
    """Every call in a config or a part of it, with its key."""
    children: dict[Any, Any] = {}
    if is_call(value):
        call = value if isinstance(value, Call) else validate(value, Call, key)
        yield key, call
        children = {f"arguments.{name}": item for name, item in call.arguments.items()}
    elif isinstance(value, Object):
        children = {f"config.{n}": v for n, v in value.config.items() if matching(n, IN_OBJECTS)}
    elif isinstance(value, Section | dict | list):
        children = dict(enumerate(value) if isinstance(value, list) else value)
    for name, child in children.items():
        yield from within(child, f"{key}.{name}".lstrip("."))


class Resolved:
    """A call whose function has been found, and whose arguments fit that. Nothing is called yet."""

    def __init__(self, key: str, call: Call, folder: Path) -> None:
        self._key, self._name, self._folder = key, call.function, folder
        self.function = sources.function(f"{key}.function", call.function, folder)
        with blaming(f"{key}.function"):
            every = inspect.signature(self.function).parameters.values()
        self._named = {
            p.name: p for p in every if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
        }
        self._takes_any = any(p.kind is p.VAR_KEYWORD for p in every)
        single = (p for p in every if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
        self._required = [p.name for p in single if p.default is p.empty]
        self.arguments: dict[str, Any] = {}
        for given, value in call.arguments.items():
            place = f"{key}.arguments.{given}"
            if self._takes_any:
                name = matching(given, self._named) or given
            else:
                name = pick(place, given, self._named, f"argument of {call.function},")
            if name in self.arguments:
                raise ConfigError(place, "duplicate key.")
            self.arguments[name] = _typed(place, value, self._named.get(name))

    def takes(self, name: str) -> bool:
        return self._takes_any or name in self._named

    def missing(self, *supplied: str) -> list[str]:
        return [name for name in self._required if name not in (*self.arguments, *supplied)]

    def require_all(self, *supplied: str) -> None:
        for name in self.missing(*supplied):
            unknown = ", ".join(repr(n) for n in self.arguments if n not in self._named)
            hint = f" It has no parameter by the name of {unknown}." if unknown else ""
            raise ConfigError(f"{self._key}.arguments.{name}", f"{self._name} requires this.{hint}")

    def bound(self) -> partial[Any]:
        """The function with its arguments, among which the calls have now been made."""
        arguments = self._evaluated(f"{self._key}.arguments", self.arguments)
        return partial(self.function, **arguments)

    def _evaluated(self, key: str, value: Any) -> Any:
        if value is not self.arguments and is_call(value):
            return made(key, validate(value, Call, key), self._folder)
        if isinstance(value, dict):
            return {name: self._evaluated(f"{key}.{name}", item) for name, item in value.items()}
        if isinstance(value, list):
            return [self._evaluated(f"{key}.{i}", item) for i, item in enumerate(value)]
        return os.path.expanduser(value) if isinstance(value, str) and value[:2] == "~/" else value

    def __call__(self, **supplied: Any) -> Any:
        self.require_all(*supplied)
        function: Callable[..., Any] = self.bound()
        with blaming(self._key, f"{self._name} failed"):
            return function(**supplied)


def _typed(key: str, value: Any, parameter: inspect.Parameter | None) -> Any:
    """Text stays text, unless the parameter is one for flags or numbers."""
    default, annotation = (parameter.default, parameter.annotation) if parameter else (None, None)
    if parameter and isinstance(default, tuple) and default and isinstance(value, list):
        like_the_first = parameter.replace(default=default[0])
        return [_typed(f"{key}.{i}", item, like_the_first) for i, item in enumerate(value)]
    declared = getattr(annotation, "__name__", None) or str(annotation)
    kinds = {type(default).__name__, *declared.split(" | ")}
    if isinstance(value, str) and "str" not in kinds:
        if "bool" in kinds:  # any text would count as true
            return coerced(key, value, bool, "true or false")
        number = as_number(value.strip())
        if kinds & {"int", "float"}:
            value = number
        elif value.lower() in ("true", "false") or not (
            isinstance(number, str) or os.path.exists(value)
        ):
            warnings.warn(
                f"{key}: {value!r} is passed as text, since the function does not say what it "
                "takes. For a number or a flag, remove the quotes.",
                stacklevel=1,
            )
    is_whole = isinstance(value, float) and value.is_integer()
    return int(value) if is_whole and "int" in kinds and "float" not in kinds else value


def result(key: str, call: Call, folder: Path) -> Any:
    return Resolved(key, call, folder)()


def made(key: str, call: Call, folder: Path) -> Any:
    """The call's result. A function that needs more, as a loss does, comes as a `partial`."""
    resolved = Resolved(key, call, folder)
    is_class = isinstance(resolved.function, type)
    return resolved.bound() if resolved.missing() and not is_class else resolved()
