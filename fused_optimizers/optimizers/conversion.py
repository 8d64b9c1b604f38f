"""Get the accumulating class for an optimizer, or find one inside Keras's wrappers."""

import difflib
from collections.abc import Iterator, Mapping
from typing import Any

import keras

from .. import compat
from ..core.arguments import check_steps, plain
from ..core.rules import rule_of
from ..saving import stock
from .accumulating import CLASSES, Accumulating

# The arguments of `accumulated` that replace the optimizer's own.
Settings = dict[str, Any]


def accumulated(
    optimizer: Any, accumulation_steps: int, *, state_bits: int | None = None
) -> Accumulating:
    """Return the accumulating class for `optimizer`, with the same settings.

    This is a conversion: the result holds no reference to `optimizer`, which is unchanged.

    ```python
    accumulated("adam", 8)
    accumulated({"class_name": "SGD", "config": {"momentum": 0.9}}, 8)
    accumulated(model.optimizer, 8)  # halfway through training
    ```

    Args:
        optimizer: A name in any letter case, a serialized config, or an instance. A built
            instance passes on its moments, EMA, update count, weight-decay exclusions and any
            open window of `gradient_accumulation_steps`.
        accumulation_steps: k, which replaces any that `optimizer` has.
        state_bits: 8 or 32, to store the state in that width. By default, as `optimizer` does.
    """
    given: Settings = {"accumulation_steps": check_steps(accumulation_steps)}
    given |= {} if state_bits is None else {"state_bits": state_bits}
    if isinstance(optimizer, str):
        return class_named(optimizer)(**given)
    if isinstance(optimizer, Mapping) and "class_name" in optimizer:
        return _from_config(plain(optimizer), given)
    if isinstance(optimizer, Accumulating):
        return _copy(optimizer, given)
    if isinstance(optimizer, keras.optimizers.Optimizer):
        return _from_instance(optimizer, given)
    raise ValueError(
        "`optimizer` must be a name, a serialized config or a Keras 3 optimizer instance. "
        f"Received: optimizer={optimizer!r}"
    )


def _names() -> dict[str, type[Accumulating]]:
    return {rule.__name__.lower(): cls for rule, cls in CLASSES.items()}


def _stem(name: str) -> str:
    return (
        name.lower().removeprefix("fused_optimizers>").replace("_", "").removesuffix("accumulated")
    )


def class_named(name: str) -> type[Accumulating]:
    """Return the dedicated class that "adam", "Adam" or "AdamAccumulated" names."""
    if _stem(name) in _names():
        return _names()[_stem(name)]
    near = difflib.get_close_matches(_stem(name), _names(), n=1)
    hint = f" Did you mean '{rule_of(_names()[near[0]]).__name__}'?" if near else ""
    raise ValueError(f"Keras has no optimizer named {name!r}.{hint} {_subclass_advice('Mine')}")


def _subclass_advice(name: str) -> str:
    return (
        "For an optimizer of your own, write:\n\n"
        f"    class {name}Accumulated(fused_optimizers.Accumulating, {name}):\n"
        "        pass"
    )


def _with_settings(config: dict[str, Any], given: Settings) -> dict[str, Any]:
    return {**config, **given, "gradient_accumulation_steps": None}


def _from_config(serialized: dict[str, Any], given: Settings) -> Accumulating:
    name = serialized.get("registered_name") or serialized["class_name"]
    module = serialized.get("module") or "keras"
    if _stem(name) in _names() and module.split(".")[0] in ("keras", "fused_optimizers"):
        return class_named(name).from_config(_with_settings(serialized.get("config") or {}, given))
    try:
        optimizer = keras.optimizers.deserialize(serialized)
    except (TypeError, ValueError) as error:
        advice = _subclass_advice(serialized["class_name"])
        raise ValueError(f"Keras cannot make an optimizer from {name!r}. {advice}") from error
    return accumulated(optimizer, **given)


def _subclasses(cls: type[Accumulating]) -> Iterator[type[Accumulating]]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _class_for(optimizer: Any) -> type[Accumulating]:
    kind = type(optimizer)
    if isinstance(optimizer, compat.WRAPPERS):
        raise ValueError(
            f"{kind.__name__} only wraps other optimizers. Convert those (`inner_optimizer` or "
            f"`optimizers`), and wrap the results. {_subclass_advice('Mine')}"
        )
    if kind.__module__.startswith("keras."):  # on torch, a private subclass of the same name
        kind = getattr(keras.optimizers, kind.__name__, kind)
        compat.require_rule(kind.__name__)
    if kind in CLASSES:
        return CLASSES[kind]
    written = {cls for cls in _subclasses(Accumulating) if cls.__bases__ == (Accumulating, kind)}
    if len(written) == 1:
        return written.pop()
    raise ValueError(
        f"There is no single accumulating class for {kind.__name__}. "
        + _subclass_advice(kind.__name__)
    )


def _from_instance(source: Any, given: Settings) -> Accumulating:
    cls = _class_for(source)
    config = compat.config_with_live_rate(source, source.get_config)
    with compat.scope_of(source):
        result = cls(**_with_settings(config, given))
        stock.copy_exclusions(source, result)
        if source.built:
            stock.from_stock(source, result, result._window)
    return result


def _copy(source: Accumulating, given: Settings) -> Accumulating:
    config = compat.config_with_live_rate(source, source.get_config)
    with compat.scope_of(source):
        config["gradient_transform"] = source.gradient_transform
        config.update(given, accumulation_steps=source.accumulation_steps)
        result = type(source)(**config)
        stock.copy_exclusions(source, result)
        if source.built:
            result.build(compat.model_variables(source))
        result.set_weights(source.get_weights())
    if source._interruption.is_current():
        result._interruption.note()
    result.accumulation_steps = given["accumulation_steps"]
    return result


def find_all(optimizer: Any) -> list[Accumulating]:
    """List every accumulating optimizer that `optimizer` is or wraps."""
    return [
        found for found in compat.inner_optimizers(optimizer) if isinstance(found, Accumulating)
    ]


def unwrap(optimizer: Any) -> Accumulating:
    """Return the accumulating optimizer that `optimizer` is or wraps.

    Under `mixed_float16`, `model.optimizer` is Keras's `LossScaleOptimizer`, which has no
    `flush` and no `pending_steps`:

    ```python
    unwrap(model.optimizer).flush()
    ```
    """
    found = find_all(optimizer)
    if len(found) != 1:
        raise ValueError(
            f"`optimizer` must be or wrap one accumulating optimizer, and it has {len(found)}. "
            f"Received: optimizer={type(optimizer).__name__}"
        )
    return found[0]
