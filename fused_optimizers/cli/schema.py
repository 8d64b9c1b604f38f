"""Defines the shape of a config file. Nothing here imports a framework."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self, TypeVar, get_args

import pydantic
from pydantic import BeforeValidator, ByteSize, Discriminator, Field, Tag

from .errors import ConfigError, matching, nearest
from .sources import is_function

# The keys of an object's `config` that take a function.
IN_OBJECTS = ("schedule", "gradient_transform", "learning_rate", "lr")


def as_number(text: str) -> int | float | str:
    """Return the decimal number that `text` spells, or else `text`."""
    if not re.fullmatch(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?", text):
        return text
    return float(text) if set(text) & set(".eE") else int(text)


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _name(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _word_or(word: str, key: str, kind: Any, wanted: str) -> BeforeValidator:
    """Make a validator for a key that takes this word in any letter case, or else a `kind`."""
    return BeforeValidator(
        lambda value: word if _name(value) == word else coerced(key, value, kind, wanted)
    )


Count = Annotated[int, Field(ge=1, lt=2**31), BeforeValidator(_not_a_flag)]
_JIT = _word_or("auto", "compile.jit_compile", bool, "true, false or auto")
_ROWS = _word_or("auto", "fit.micro_batch_size", Count, "a number of rows, or auto")
_PASSES = _word_or("exact", "fit.batch_norm_passes", Count, "a number of passes, or exact")
_BLOCKS = BeforeValidator(
    lambda value: coerced("fit.recompute", value, bool | list[str], "true, false or layers' names")
)


def _bytes(value: Any) -> Any:
    wanted = "a size such as 16GB or 1.5GiB, or a number of bytes, and 1MB at least"
    number = as_number(value.strip()) if isinstance(value, str) else value
    # Pydantic stops at what it cannot read: "1,5GB" would be one byte.
    is_whole = not isinstance(number, str) or re.fullmatch(r"[\d.]+\s*[a-zA-Z]+", number)
    if not is_whole or (size := coerced("fit.memory_limit", number, ByteSize, wanted)) < 10**6:
        raise ConfigError("fit.memory_limit", f"should be {wanted}; found {value!r}.")
    return int(size)


Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_not_a_flag)]
Text = Annotated[str, Field(min_length=1)]
AnyCase = BeforeValidator(_name)


class Keys(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", use_attribute_docstrings=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _lower_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        lowered: dict[str, Any] = {}
        for key, value in data.items():
            name = str(key).strip().lower()
            if name in lowered:
                raise _KeyFault(name, "duplicate key.")
            if name not in cls.model_fields:
                raise _KeyFault(key, f"unknown key. {nearest(key, cls.model_fields)}")
            lowered[name] = value
        return lowered


class _KeyFault(ValueError):
    def __init__(self, key: Any, message: str) -> None:
        super().__init__(message)
        self.key = key


class Object(Keys):
    """A Keras object, as `keras.saving.serialize_keras_object` writes it."""

    class_name: Text
    config: dict[str, pydantic.JsonValue] = {}
    module: str | None = None
    registered_name: str | None = None

    @pydantic.field_validator("config", mode="before")
    @classmethod
    def _text_keys(cls, value: Any) -> Any:
        """Turn each key into text, so that YAML reads as JSON and TOML do."""
        if isinstance(value, dict):
            return {str(key): cls._text_keys(item) if item else item for key, item in value.items()}
        return {} if value is None else value


class Call(Keys):
    """A function or class with its arguments. Relative paths start at this file's folder."""

    function: Text
    """module:name. Both may have dots."""
    arguments: Annotated[dict[str, Any], BeforeValidator(lambda v: {} if v is None else v)] = {}

    @pydantic.field_validator("function")
    @classmethod
    def _has_a_module(cls, value: str) -> str:
        if not is_function(value.strip()):
            raise ValueError("should be module:name, as in keras.utils:text_dataset_from_directory")
        return value.strip()


def is_call(value: Any) -> bool:
    """Tell whether `value` is meant as a `Call`. A model's output may be named "function" too."""
    if not isinstance(value, dict):
        return isinstance(value, Call)
    lowered = {str(key).strip().lower(): item for key, item in value.items()}
    function = lowered.pop("function", None)
    if not all(item is None or _shape(item) == "<by output>" for item in lowered.values()):
        return False
    return "arguments" in lowered or (isinstance(function, str) and ":" in function)


def _shape(value: Any) -> str | None:
    if is_call(value):
        return "<call>"
    if isinstance(value, dict):
        keys = {str(key).lower() for key in value}
        return "<object>" if keys & {"class_name", "config"} else "<by output>"
    tags: dict[type, str] = {str: "<name>", list: "<list>", Object: "<object>"}
    return tags.get(type(value))


def _one_of(expected: str, by_output: bool = False) -> Discriminator:
    def shape(value: Any) -> str | None:
        if by_output or not isinstance(value, dict):
            return _shape(value)
        return "<call>" if "function" in map(_name, value) else "<object>"

    return Discriminator(
        shape, custom_error_type="shape", custom_error_message=f"should be {expected}"
    )


_Name = Annotated[Text, Tag("<name>")]
_Object = Annotated[Object, Tag("<object>")]
_Call = Annotated[Call, Tag("<call>")]
Named = Annotated[
    _Name | _Object | _Call, _one_of("a name, class_name and config, or function and arguments")
]
Source = Annotated[
    _Name | _Call,
    Discriminator(lambda value: "<call>" if isinstance(value, dict | Call) else "<name>"),
]
_Several = Annotated[list[Named], Tag("<list>")]
_OneOrSeveral = Annotated[
    _Name | _Object | _Call | _Several, _one_of("a name, an object or a list")
]
PerOutput = Annotated[
    _Name | _Object | _Call | _Several | Annotated[dict[str, _OneOrSeveral], Tag("<by output>")],
    _one_of("a name, an object, a list or a mapping by output", by_output=True),
]


class Compile(Keys):
    """The arguments of `model.compile`."""

    optimizer: Named
    """`adam`, `Adam` and `AdamAccumulated` all name the accumulating class."""
    loss: PerOutput | None = None
    loss_weights: list[Number] | dict[str, Number] | None = None
    metrics: PerOutput | None = None
    weighted_metrics: PerOutput | None = None
    jit_compile: Annotated[bool | Literal["auto"], _JIT] = "auto"
    run_eagerly: bool = False
    steps_per_execution: Count = 1


class Fit(Keys):
    """The arguments of `model.fit`, and how its batches form windows."""

    batch_size: Count
    """The batch that fits on one replica. With `micro_batch_size`, the large batch."""
    micro_batch_size: Annotated[Count | Literal["auto"], _ROWS] | None = None
    """The rows that a device holds at once: each batch is split inside its step."""
    whole_batch_loss: bool | None = None
    """True cuts a split step's calls, and false takes one pass. By default, whichever is exact."""
    batch_norm_passes: Annotated[Count | Literal["exact"], _PASSES] | None = None
    """`exact` by default. A number limits the passes, and 1 keeps each micro-batch's statistics."""
    count: Annotated[Literal["sum"], AnyCase] | None = None
    """`sum` declares a loss that divides by nothing."""
    recompute: Annotated[bool | list[Text], _BLOCKS] | None = None
    """True runs each of the model's blocks again for its gradient. A list names the layers."""
    positions: Count | None = None
    """The positions that the model's head and the loss take at a time."""
    trim_padding: bool | None = None
    """True sorts each batch by length, and leaves out the padding of each micro-batch."""
    memory_limit: Annotated[int | str, BeforeValidator(_bytes)] | None = None
    """For `auto`, the most that a device may hold: bytes, or a size such as 16GB."""
    checkpoint_every: Count | None = None
    """Save after every so many updates, as well as at each epoch's end."""
    effective_batch_size: Count | None = None
    """The batch that you want. It sets `accumulation_steps`."""
    epochs: Count = 1
    shuffle: bool = True
    steps_per_epoch: Count | None = None
    """Batches per epoch, for a dataset with no end."""
    validation_split: Annotated[Number, Field(ge=0, lt=1)] = 0.0
    validation_batch_size: Count | None = None
    validation_steps: Count | None = None
    validation_freq: Count = 1
    class_weight: dict[int, Number] | None = None
    callbacks: list[Named] = []
    verbose: Annotated[int, Field(ge=0, le=2)] | None = None
    weigh_batches: bool | None = None
    """True calls `weigh_batches`, and false counts micro-batches equally. Unset, `fit` weighs."""
    flush_at_epoch_end: bool | None = None
    """True also flushes where `steps_per_epoch` ends an epoch. False sets `carry_over`."""

    @pydantic.model_validator(mode="after")
    def _keys_agree(self) -> Self:
        size = self.micro_batch_size
        if self.batch_norm_passes not in (None, 1) and (not size or self.whole_batch_loss is False):
            raise _KeyFault(
                "batch_norm_passes",
                "this needs fit.micro_batch_size, and no whole_batch_loss: false.",
            )
        if self.memory_limit and size != "auto":
            raise _KeyFault("memory_limit", "this needs fit.micro_batch_size: auto.")
        for key in ("whole_batch_loss", "recompute", "positions", "trim_padding"):
            if getattr(self, key) and not size:
                raise _KeyFault(key, "this needs fit.micro_batch_size.")
        if isinstance(size, int) and size > self.batch_size:
            raise _KeyFault(
                "micro_batch_size",
                f"{size} is more than fit.batch_size={self.batch_size}, which is the large batch "
                "that it splits.",
            )
        return self


class Distribute(Keys):
    """Data parallelism on one machine."""

    strategy: Annotated[Literal["mirrored", "data_parallel"], AnyCase]
    """`mirrored` on TensorFlow, `data_parallel` on JAX."""
    devices: Annotated[Count, Field(le=256)] | None = None
    """By default all accelerators. Without any, the CPU is split into this many."""


Backend = Literal["tensorflow", "jax", "torch"]
Policy = Literal["float32", "mixed_float16", "mixed_bfloat16", "float16", "bfloat16", "float64"]
_CHOICES = {
    "backend": get_args(Backend),
    "fit.count": ("sum",),
    "dtype_policy": get_args(Policy),
    "distribute.strategy": ("mirrored", "data_parallel"),
}


class Run(Keys):
    """A training run of fused-optimizers. Paths are relative to this file."""

    model: Source
    """A .keras file, a Keras model config (.json), or a function."""
    data: Source
    """An .npz file or a folder of .npy files (x, y, sample_weight, x_val...), or a function."""
    compile: Compile
    fit: Fit
    output_dir: Text
    seed: Annotated[int, Field(ge=0, lt=2**31), BeforeValidator(_not_a_flag)] = 0
    backend: Annotated[Backend, AnyCase] | None = None
    """By default, the one that Keras is set to."""
    dtype_policy: Annotated[Policy, AnyCase] | None = None
    distribute: Distribute | None = None


def calls_in(value: Any, key: str = "") -> Iterator[tuple[str, Call]]:
    """Yield every call in a config or a part of it, with its key."""
    children: dict[Any, Any] = {}
    if is_call(value):
        call = value if isinstance(value, Call) else validate(value, Call, key)
        yield key, call
        children = {f"arguments.{name}": item for name, item in call.arguments.items()}
    elif isinstance(value, Object):
        children = {f"config.{n}": v for n, v in value.config.items() if matching(n, IN_OBJECTS)}
    elif isinstance(value, Keys | dict | list):
        children = dict(enumerate(value) if isinstance(value, list) else value)
    for name, child in children.items():
        yield from calls_in(child, f"{key}.{name}".lstrip("."))


def coerced(key: str, value: Any, kind: Any, wanted: str) -> Any:
    try:
        return pydantic.TypeAdapter(kind).validate_python(value)
    except pydantic.ValidationError:
        raise ConfigError(key, f"should be {wanted}; found {value!r}.") from None


Valid = TypeVar("Valid", bound=Keys)


def validate(data: dict[str, Any], section: type[Valid], at: str = "") -> Valid:
    """Read `data` as the `section` that stands at the key `at`, and raise for its first fault."""
    try:
        return section.model_validate(data)
    except pydantic.ValidationError as errors:
        error = errors.errors()[0]
    # Pydantic puts the names of a union's branches into the path.
    path = [at] * bool(at) + [str(part) for part in error["loc"] if not set(str(part)) & set("<[")]
    cause = error.get("ctx", {}).get("error")
    if isinstance(cause, _KeyFault):
        raise ConfigError(".".join([*path, str(cause.key)]), str(cause))
    key = ".".join(path)
    if error["type"] == "missing":
        raise ConfigError(key, "this key is required.")
    message = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if error["type"] == "model_type":
        message = "should be a section of keys and values"
    hint = f" {nearest(error['input'], _CHOICES[key])}" if key in _CHOICES else ""
    raise ConfigError(key, f"{message}; found {error['input']!r:.80}.{hint}")
