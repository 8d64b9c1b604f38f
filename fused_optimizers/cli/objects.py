"""Make what a config names: by a name, by `class_name` and `config`, or by a function's call."""

import inspect
import os
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import keras
from pydantic import StrictFloat

from .. import callbacks, compat
from ..core.arguments import Options
from ..optimizers.accumulating import Accumulating
from ..optimizers.registry import CLASSES
from . import sources
from .errors import ConfigError, blaming, matching, pick
from .schema import IN_OBJECTS, Call, Object, as_number, coerced, is_call, validate

_PATHS = ("filepath", "filename", "log_dir")
_TEXTS = ("name", "monitor", "exclude_layers", *_PATHS)
_NUMBERS = ("_steps", "_rate", "boundaries", "values")
_FUNCTIONS = ("schedule", "gradient_transform")
# Names that `compile` resolves itself, by the model's output.
_SHORT_NAMES = ("accuracy", "acc", "crossentropy", "ce", "bce", "kld", "mae", "mape", "mse", "msle")


def _members(module: Any) -> dict[str, Any]:
    others = ("get", "serialize", "deserialize")
    return {
        name: value
        for name, value in vars(module).items()
        if callable(value) and name not in others and not name.startswith("_")
    }


def _classes(module: Any) -> dict[str, Any]:
    return {name: value for name, value in _members(module).items() if isinstance(value, type)}


def _parameters(cls: Any) -> dict[str, Any]:
    """The keywords that the constructor takes, with their defaults."""
    parameters = {
        name: parameter.default
        for name, parameter in inspect.signature(cls).parameters.items()
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    }
    if isinstance(cls, type) and issubclass(cls, Accumulating):
        return dict.fromkeys(Options.__annotations__) | {"lr": 0.0} | parameters
    return parameters


def _unquoted(value: Any) -> Any:
    if isinstance(value, list):
        return [_unquoted(item) for item in value]
    if isinstance(value, dict):
        return {_unquoted(key): _unquoted(item) for key, item in value.items()}
    if not isinstance(value, str):
        return value
    read = as_number(value.strip().lower())
    return {"true": True, "false": False}.get(read, value) if isinstance(read, str) else read


def _saveable(bound: partial[Any]) -> Callable[..., Any]:
    """Keras saves a function by its name, which must not bring it back without its arguments."""

    def function(*arguments: Any) -> Any:
        return bound(*arguments)

    function.__name__ = f"{bound.func.__name__}_with_arguments"
    return function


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
            return _made(key, validate(value, Call, key), self._folder)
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


def _made(key: str, call: Call, folder: Path) -> Any:
    """The call's result. A function that needs more, as a loss does, comes as a `partial`."""
    resolved = Resolved(key, call, folder)
    is_class = isinstance(resolved.function, type)
    return resolved.bound() if resolved.missing() and not is_class else resolved()


class Maker:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def _find(self, key: str, name: str, known: dict[str, Any], kind: str) -> Any:
        if sources.is_function(name):
            return sources.function(key, name, self._folder)
        return known[pick(key, name, known, kind)]

    def _arguments(self, key: str, cls: Any, config: dict[str, Any]) -> dict[str, Any]:
        parameters, arguments = _parameters(cls), {}
        is_foreign = not cls.__module__.startswith(("keras.", "fused_optimizers."))
        for given, value in config.items():
            place = f"{key}.{given}"
            name = given if is_foreign else pick(place, given, parameters, "key")
            if name in arguments:
                raise ConfigError(place, "duplicate key.")
            arguments[name] = self._value(place, name, value, parameters.get(name))
        return arguments

    def _value(self, key: str, name: str, value: Any, default: Any) -> Any:
        if name in IN_OBJECTS and is_call(value):
            made = _made(key, validate(value, Call, key), self._folder)
            return _saveable(made) if isinstance(made, partial) else made
        if name in ("learning_rate", "lr") and isinstance(value, dict):
            named = validate(value, Object, key)
            return self.make(key, named, _classes(keras.optimizers.schedules), "schedule")
        if name in _FUNCTIONS and isinstance(value, str) and sources.is_function(value):
            return sources.function(key, value, self._folder)
        if name in _PATHS and isinstance(value, str):
            return str(sources.located(value, self._folder))
        if name in _TEXTS:
            return value
        value = _unquoted(value)
        if name in ("reduction", "mode") and isinstance(value, str):
            return value.lower()
        # Keras checks few types: it would take any text for True, or fail on it in the first step.
        if isinstance(default, bool):
            return coerced(key, value, bool, "true or false")
        if isinstance(default, int | float) or name.endswith(_NUMBERS):
            coerced(key, value, StrictFloat | list[StrictFloat] | None, "a number")
        is_real = isinstance(default, float) or name.endswith("learning_rate")
        return float(value) if is_real and isinstance(value, int) else value

    def make(self, key: str, named: str | Object | Call, known: dict[str, Any], kind: str) -> Any:
        if isinstance(named, Call):
            return Resolved(key, named, self._folder)()
        cls, arguments = self.resolve(key, named, known, kind)
        with blaming(key):
            return cls(**arguments)

    def resolve(
        self, key: str, named: str | Object, known: dict[str, Any], kind: str
    ) -> tuple[Callable[..., Any], dict[str, Any]]:
        if isinstance(named, str):
            return self._find(key, named, known, kind), {}
        cls = self._find(f"{key}.class_name", named.class_name, known, kind)
        return cls, self._arguments(f"{key}.config", cls, named.config)

    def optimizer(self, named: str | Object | Call) -> tuple[Callable[..., Any], dict[str, Any]]:
        """The class and its arguments. A stock name gives our class."""
        key = "compile.optimizer"
        known = {name.__name__: cls for rule, cls in CLASSES.items() for name in (rule, cls)}
        if isinstance(named, Call):
            cls = sources.function(f"{key}.function", named.function, self._folder)
            cls = CLASSES.get(cls, cls) if isinstance(cls, type) else cls
            arguments = self._arguments(f"{key}.arguments", cls, named.arguments)
        else:
            cls, arguments = self.resolve(key, named, known, "optimizer")
        if not (isinstance(cls, type) and issubclass(cls, Accumulating)):
            raise ConfigError(key, "must be a subclass of fused_optimizers.Accumulating.")
        return cls, arguments

    def per_output(self, key: str, value: Any, kind: str) -> Any:
        """A loss or metric, or a list or mapping of them."""
        module = keras.losses if kind == "loss" else keras.metrics
        if value is None:
            return None
        if isinstance(value, list):
            return [self.per_output(f"{key}.{i}", item, kind) for i, item in enumerate(value)]
        if isinstance(value, dict):
            return {name: self.per_output(f"{key}.{name}", v, kind) for name, v in value.items()}
        if isinstance(value, Object):
            return self.make(key, value, _classes(module), kind)
        if isinstance(value, Call):
            made = _made(key, value, self._folder)
            if not isinstance(made, partial):
                return made
            wrap = compat.loss_from_function if kind == "loss" else keras.metrics.MeanMetricWrapper
            with blaming(key):
                return wrap(made.func, **{"name": made.func.__name__} | made.keywords)
        short = _SHORT_NAMES if kind == "metric" else _SHORT_NAMES[4:]
        if value.strip().lower() in short:
            return value.strip().lower()
        found = self._find(key, value, _members(module) | {name: name for name in short}, kind)
        with blaming(key):
            return found() if isinstance(found, type) else found

    def callback(self, key: str, named: str | Object | Call) -> Any:
        known = _classes(keras.callbacks) | {n: getattr(callbacks, n) for n in callbacks.__all__}
        name = named if isinstance(named, str) else getattr(named, "class_name", "")
        if matching(name, known) != "BackupAndRestore":
            made = self.make(key, named, known, "callback")
            if not isinstance(made, keras.callbacks.Callback):
                raise ConfigError(key, f"expected a callback; found {type(made).__name__}.")
            if not isinstance(made, keras.callbacks.BackupAndRestore):
                return made
        raise ConfigError(key, "the command keeps its own checkpoints: use --resume.")
