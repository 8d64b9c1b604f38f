"""Constructor arguments: their types, older spellings and ranges."""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

LearningRate = float | Callable[..., Any]
GradientTransform = Callable[[list[Any], list[Any]], Any]
_CONFLICT = "Two spellings of one argument conflict. Give only one of them."


class OptionsBesideWeightDecay(TypedDict, total=False):
    clipnorm: float | None
    clipvalue: float | None
    global_clipnorm: float | None
    use_ema: bool
    ema_momentum: float
    ema_overwrite_frequency: int | None
    loss_scale_factor: float | None
    name: str | None
    reduction: Literal["mean", "sum"]
    skip_nonfinite: bool
    track_statistics: bool
    gradient_transform: GradientTransform | None
    buffer: bool
    carry_over: bool
    state_bits: Literal[8, 32]
    lr: LearningRate
    decay: float | None
    gradient_accumulation_steps: int | None


class Options(OptionsBesideWeightDecay, total=False):
    """The keywords that every class takes. `Accumulating` describes them."""

    weight_decay: float | None


class Default(float):
    """A default rate, which `lr=` may replace, as opposed to the same number given explicitly."""


def plain(config: Any) -> Any:
    """Turn a config's mappings and sequences into the dicts and lists that Keras needs."""
    if isinstance(config, Mapping):
        return {key: plain(value) for key, value in config.items()}
    if isinstance(config, Sequence) and not isinstance(config, str | bytes | tuple):
        return list(map(plain, config))
    return config


def require(holds: Any, rule: str, /, **received: Any) -> None:
    """Unless `holds`, raise an error that states the rule and the arguments, as Keras's do."""
    if not holds:
        shown = ", ".join(f"{name}={value!r}" for name, value in received.items())
        raise ValueError(f"{rule} Received: {shown}")


def is_positive(value: Any, kind: Any = numbers.Integral) -> bool:
    """Tell whether the value is a finite number of this kind that is 1 or more, and no bool."""
    return isinstance(value, kind) and not isinstance(value, bool) and 1 <= value < math.inf


def is_word(value: Any, word: str) -> bool:
    return isinstance(value, str) and value == word


def check_steps(steps: Any, name: str = "accumulation_steps") -> int:
    """Return k as an int, or raise."""
    is_rate = callable(steps) or (isinstance(steps, numbers.Real) and 0 < float(steps) < 1)
    hint = " That looks like a learning rate: it comes second, as in `AdamAccumulated(8, 1e-3)`."
    rule = f"`{name}` must be an integer >= 1.{hint * is_rate}"
    require(is_positive(steps), rule, **{name: steps})
    require(int(steps) < 2**31, f"`{name}` must be below 2**31.", **{name: steps})
    return int(steps)


def resolve_steps(steps: Any, older: Any) -> int:
    """Return k, from `accumulation_steps` or its older spelling."""
    if older is None:
        return check_steps(steps)
    older_steps = check_steps(older, "gradient_accumulation_steps")
    agree = steps is None or check_steps(steps) == older_steps
    require(agree, _CONFLICT, accumulation_steps=steps, gradient_accumulation_steps=older)
    return older_steps


def resolve_rate(arguments: dict[str, Any]) -> None:
    """Move `lr` to `learning_rate`, in place."""
    rate = arguments.get("learning_rate")
    older = arguments.pop("lr", None)
    if older is not None:
        agree = rate is None or isinstance(rate, Default) or rate == older
        require(agree, _CONFLICT, learning_rate=rate, lr=older)
        arguments["learning_rate"] = older
    elif isinstance(rate, Default):
        arguments["learning_rate"] = float(rate)


_Range = tuple[str, Callable[[float], bool]]
_BELOW_ONE: _Range = ("in [0, 1)", lambda value: 0 <= value < 1)
_UP_TO_ONE: _Range = ("in [0, 1]", lambda value: 0 <= value <= 1)
_NOT_NEGATIVE: _Range = (">= 0", lambda value: value >= 0)
_FINITE: _Range = ("finite and >= 0", lambda value: 0 <= value < math.inf)
_POSITIVE: _Range = ("finite and > 0", lambda value: 0 < value < math.inf)
_RANGES = {
    **dict.fromkeys(("beta_1", "beta_2", "adam_beta_1", "adam_beta_2"), _BELOW_ONE),
    **dict.fromkeys(("rho", "momentum", "ema_momentum"), _UP_TO_ONE),
    **dict.fromkeys(("clipnorm", "clipvalue", "global_clipnorm"), _NOT_NEGATIVE),
    **dict.fromkeys(("learning_rate", "decay", "weight_decay", "adam_weight_decay"), _FINITE),
    **dict.fromkeys(("epsilon", "epsilon_1", "epsilon_2", "warmup_steps"), _FINITE),
    **dict.fromkeys(("loss_scale_factor", "clip_threshold"), _POSITIVE),
}
_RANGES_OF_RULE = {
    "Lion": {"beta_1": _UP_TO_ONE, "beta_2": _UP_TO_ONE},  # no bias correction to divide by
    "Adamax": {"beta_2": _UP_TO_ONE},
    "ScheduleFreeAdamW": {"beta_1": ("in (0, 1]", lambda value: 0 < value <= 1)},
}
_NEVER_NONE = ("beta_1", "beta_2", "adam_beta_1", "adam_beta_2", "rho", "momentum")
_FLAGS: tuple[str, ...] = ("amsgrad", "nesterov", "centered", "use_ema")
_FLAGS += ("skip_nonfinite", "track_statistics", "buffer", "carry_over")


def check_values(arguments: dict[str, Any], rule: str = "") -> None:
    """Raise for an argument of the wrong kind, or a number outside its range."""
    ranges = _RANGES | _RANGES_OF_RULE.get(rule, {})
    for name, value in arguments.items():
        given = {name: value}
        if name in _FLAGS:
            require(value in (True, False), f"`{name}` must be True or False.", **given)
        elif name in ranges:
            wanted, holds = ranges[name]
            is_wrong = (
                isinstance(value, str | bool | list | dict)
                or (value is None and name in _NEVER_NONE)
                or (isinstance(value, numbers.Real) and not holds(float(value)))
            )
            require(not is_wrong, f"`{name}` must be a number {wanted}.", **given)
        elif name == "state_bits":
            is_width = is_positive(value) and value in (8, 32)
            require(is_width, "`state_bits` must be the integer 32 or 8.", **given)
        elif name == "reduction":
            require(value in ("mean", "sum"), '`reduction` must be "mean" or "sum".', **given)
        elif name == "gradient_transform" and value is not None:
            require(callable(value), f"`{name}` must be a function of (grads, variables).", **given)
