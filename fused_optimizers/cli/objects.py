"""Make what a config names: by a name, by `class_name` and `config`, or by a function's call."""

import inspect
import os
import warnings
from collections.abc import Callable, Collection, Iterator
from functools import partial
from inspect import Parameter
from pathlib import Path
from typing import Any

import keras

from .. import callbacks, compat
from ..core.arguments import Options
from ..optimizers.accumulating import CLASSES, Accumulating
from . import sources
from .errors import ConfigError, blaming, matching, pick
from .schema import IN_OBJECTS, Call, Object, as_number, coerced, is_call, validate

Named = str | Object | Call
# What a name may stand for.
Known = dict[str, Any]

_PATHS = ("filepath", "filename", "log_dir")
_TEXTS = ("name", "monitor", "exclude_layers", *_PATHS)
# Keras's schedules have neither defaults nor annotations, so the end of a name gives the type.
_NUMBERS = {"_steps": "int", "_rate": "float", "boundaries": "int", "values": "float"}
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


def _parameters(function: Any) -> dict[str, Parameter]:
    """Return the parameters that can be given by name, with `**` for `**kwargs`."""
    parameters = {
        "**" if parameter.kind is Parameter.VAR_KEYWORD else name: parameter
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind not in (Parameter.POSITIONAL_ONLY, Parameter.VAR_POSITIONAL)
    }
    if isinstance(function, type) and issubclass(function, Accumulating):
        shared = dict.fromkeys(Options.__annotations__) | {"lr": 0.0}
        keyword = partial(Parameter, kind=Parameter.KEYWORD_ONLY)
        return {name: keyword(name, default=x) for name, x in shared.items()} | parameters
    return parameters


def takes(function: Any, name: str) -> bool:
    return bool({name, "**"} & _parameters(function).keys())


def _missing(function: Any, given: Collection[str]) -> list[str]:
    return [
        name
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
        and parameter.default is Parameter.empty
        and name not in given
    ]


def require_all(key: str, call: Call, function: Any, given: Collection[str]) -> None:
    for name in _missing(function, given):
        unknown = ", ".join(repr(n) for n in given if n not in _parameters(function))
        hint = f" It has no parameter by the name of {unknown}." if unknown else ""
        raise ConfigError(f"{key}.arguments.{name}", f"{call.function} requires this.{hint}")


def _by_parameter(
    key: str, function: Any, given: dict[str, Any], is_strict: bool, kind: str
) -> Iterator[tuple[str, str, Any, Parameter | None]]:
    """Yield each argument's key, name, value and parameter. `is_strict` ignores `**kwargs`."""
    with blaming(key):
        parameters = _parameters(function)
    takes_any, seen = parameters.pop("**", None) and not is_strict, set()
    for written, value in given.items():
        place = f"{key}.{written}"
        if takes_any:
            name = matching(written, parameters) or written
        else:
            name = pick(place, written, parameters, kind)
        if name in seen:
            raise ConfigError(place, "duplicate key.")
        seen.add(name)
        yield place, name, value, parameters.get(name)


def _saveable(bound: partial[Any]) -> Callable[..., Any]:
    """Give `bound` a name of its own, or Keras would load the function without its arguments."""

    def function(*arguments: Any) -> Any:
        return bound(*arguments)

    function.__name__ = f"{bound.func.__name__}_with_arguments"
    return function


def _kinds(parameter: Parameter | None) -> set[str]:
    """Return the names of the types that the parameter's default and annotation show."""
    if parameter is None:
        return set()
    default, annotation = parameter.default, parameter.annotation
    declared = getattr(annotation, "__name__", None) or str(annotation)
    example = default[0] if isinstance(default, tuple) and default else default
    return {type(example).__name__, *declared.split(" | ")}


def _typed(key: str, value: Any, kinds: set[str], is_setting: bool) -> Any:
    """Read text as the flag or number that a parameter of these `kinds` takes.

    Keras checks few types: it would take any text for True, or fail on it in the first step. Where
    the kinds say nothing, a quoted number is a number in a class's `config` (`is_setting`), and
    stays text among a function's `arguments`.
    """
    takes_numbers, takes_text = bool(kinds & {"int", "float"}), "str" in kinds
    may_convert = is_setting or (isinstance(value, str) and not takes_text)
    if may_convert and "bool" in kinds and not (takes_numbers or takes_text):
        return coerced(key, value, bool | None, "true or false")
    if isinstance(value, list) and (is_setting or takes_numbers):
        return [_typed(f"{key}.{i}", item, kinds, is_setting) for i, item in enumerate(value)]
    if isinstance(value, dict) and is_setting:
        return {as_number(str(n)): _typed(f"{key}.{n}", x, set(), True) for n, x in value.items()}
    if may_convert and isinstance(value, str):
        word = value.strip().lower()
        read = {"true": True, "false": False}.get(word, as_number(word))
        if read != word and (is_setting or takes_numbers):
            value = read
        elif read != word and not os.path.exists(value):
            warnings.warn(
                f"{key}: {value!r} is passed as text, since the function does not say what it "
                "takes. For a number or a flag, remove the quotes.",
                stacklevel=1,
            )
    if is_setting and takes_numbers and type(value).__name__ in {"str", "bool"} - kinds:
        raise ConfigError(key, f"should be a number; found {value!r}.")
    if isinstance(value, float) and value.is_integer() and kinds & {"int", "float"} == {"int"}:
        return int(value)
    return float(value) if is_setting and "float" in kinds and type(value) is int else value


class Builder:
    """Makes the objects of a config. `resolve` finds and checks one, and `build` calls it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def _find(self, key: str, name: str, known: Known, kind: str) -> Any:
        if sources.is_function(name):
            return sources.function(key, name, self.folder)
        return known[pick(key, name, known, kind)]

    def resolve(
        self, key: str, named: Named, known: Known | None = None, kind: str = ""
    ) -> tuple[Any, dict[str, Any]]:
        """Return the function or class and its checked arguments, and call nothing yet."""
        if isinstance(named, str):
            return self._find(key, named, known or {}, kind), {}
        if isinstance(named, Object):
            cls = self._find(f"{key}.class_name", named.class_name, known or {}, kind)
            return cls, self._config(f"{key}.config", cls, named.config)
        function = sources.function(f"{key}.function", named.function, self.folder)
        kind = f"argument of {named.function},"
        given = _by_parameter(f"{key}.arguments", function, named.arguments, False, kind)
        return function, {name: _typed(at, x, _kinds(p), False) for at, name, x, p in given}

    def build(self, key: str, named: Named, known: Known | None = None, kind: str = "") -> Any:
        function, arguments = self.resolve(key, named, known, kind)
        if isinstance(named, Call):
            return self.call(key, named, function, arguments)
        with blaming(key):
            return function(**arguments)

    def call(self, key: str, call: Call, function: Any, arguments: dict[str, Any]) -> Any:
        """Call a function with the arguments that `resolve` has returned for it."""
        require_all(key, call, function, arguments)
        bound = self._bound(key, function, arguments)
        with blaming(key, f"{call.function} failed"):
            return bound()

    def _result_or_partial(self, key: str, value: Any) -> Any:
        """Make a call, or return a `partial` if the function needs more, as a loss does."""
        call = value if isinstance(value, Call) else validate(value, Call, key)
        function, arguments = self.resolve(key, call)
        if _missing(function, arguments) and not isinstance(function, type):
            return self._bound(key, function, arguments)
        return self.call(key, call, function, arguments)

    def _bound(self, key: str, function: Any, arguments: dict[str, Any]) -> partial[Any]:
        made = {n: self._evaluated(f"{key}.arguments.{n}", x) for n, x in arguments.items()}
        return partial(function, **made)

    def _evaluated(self, key: str, value: Any) -> Any:
        if is_call(value):
            return self._result_or_partial(key, value)
        if isinstance(value, dict):
            return {name: self._evaluated(f"{key}.{name}", item) for name, item in value.items()}
        if isinstance(value, list):
            return [self._evaluated(f"{key}.{i}", item) for i, item in enumerate(value)]
        return os.path.expanduser(value) if isinstance(value, str) and value[:2] == "~/" else value

    def _config(self, key: str, cls: Any, config: dict[str, Any]) -> dict[str, Any]:
        # Keras's classes take `**kwargs` only to refuse them, or to drop them in silence.
        is_strict = cls.__module__.startswith(("keras.", "fused_optimizers."))
        return {
            name: self._value(at, name, value, parameter)
            for at, name, value, parameter in _by_parameter(key, cls, config, is_strict, "key")
        }

    def _value(self, key: str, name: str, value: Any, parameter: Parameter | None) -> Any:
        if name in IN_OBJECTS and is_call(value):
            made = self._result_or_partial(key, value)
            return _saveable(made) if isinstance(made, partial) else made
        if name in ("learning_rate", "lr") and isinstance(value, dict):
            named = validate(value, Object, key)
            return self.build(key, named, _classes(keras.optimizers.schedules), "schedule")
        if name in _FUNCTIONS and isinstance(value, str) and sources.is_function(value):
            return sources.function(key, value, self.folder)
        if name in _PATHS and isinstance(value, str):
            return str(sources.located(value, self.folder))
        if name in _TEXTS:
            return value
        if name in ("reduction", "mode") and isinstance(value, str):
            return value.lower()
        kinds = _kinds(parameter) | {kind for end, kind in _NUMBERS.items() if name.endswith(end)}
        return _typed(key, value, kinds, is_setting=True)

    # What a run needs

    def optimizer(self, named: Named) -> tuple[Callable[..., Any], dict[str, Any]]:
        """Return the optimizer's class and arguments. A stock name gives our class."""
        key = "compile.optimizer"
        known = {name.__name__: cls for rule, cls in CLASSES.items() for name in (rule, cls)}
        if isinstance(named, Call):
            cls = sources.function(f"{key}.function", named.function, self.folder)
            cls = CLASSES.get(cls, cls) if isinstance(cls, type) else cls
            arguments = self._config(f"{key}.arguments", cls, named.arguments)
        else:
            cls, arguments = self.resolve(key, named, known, "optimizer")
        if not (isinstance(cls, type) and issubclass(cls, Accumulating)):
            raise ConfigError(key, "must be a subclass of fused_optimizers.Accumulating.")
        return cls, arguments

    def per_output(self, key: str, value: Any, kind: str) -> Any:
        """Make a loss or a metric, or a list or mapping of them."""
        module = keras.losses if kind == "loss" else keras.metrics
        if value is None:
            return None
        if isinstance(value, list):
            return [self.per_output(f"{key}.{i}", item, kind) for i, item in enumerate(value)]
        if isinstance(value, dict):
            return {name: self.per_output(f"{key}.{name}", v, kind) for name, v in value.items()}
        if isinstance(value, Object):
            return self.build(key, value, _classes(module), kind)
        if isinstance(value, Call):
            made = self._result_or_partial(key, value)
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

    def callback(self, key: str, named: Named) -> Any:
        known = _classes(keras.callbacks) | {n: getattr(callbacks, n) for n in callbacks.__all__}
        name = named if isinstance(named, str) else getattr(named, "class_name", "")
        if matching(name, known) != "BackupAndRestore":
            made = self.build(key, named, known, "callback")
            if not isinstance(made, keras.callbacks.Callback):
                raise ConfigError(key, f"expected a callback; found {type(made).__name__}.")
            if not isinstance(made, keras.callbacks.BackupAndRestore):
                return made
        raise ConfigError(key, "the command keeps its own checkpoints: use --resume.")
