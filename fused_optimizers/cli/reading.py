"""Turn a YAML, JSON or TOML file, and `--set` overrides, into plain data of bounded size."""

import json
import re
import tomllib
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml

from .errors import ConfigError

MAX_BYTES = 128 * 1024
MAX_DEPTH = 20
MAX_VALUES = 10_000

_TOO_DEEP = f"the file is nested deeper than the limit of {MAX_DEPTH} levels."
_TOO_MANY = (
    f"the file holds, with its aliases expanded, more than the limit of {MAX_VALUES} values."
)


class _Loader(yaml.SafeLoader):
    """A safe loader that refuses duplicate keys and reads numbers as people mean them."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        keys = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in keys:
                    raise ConfigError(
                        key.value, f"duplicate key on line {key.start_mark.line + 1}."
                    )
                keys.add(key.value)
        return super().construct_mapping(node, deep)


# YAML 1.1 reads 1e-3 as text, 010 as 8, 1:30 as 90 and 2024-01-31 as a date.
_Loader.yaml_implicit_resolvers = {
    start: [entry for entry in entries if not entry[0].endswith((":int", ":float", ":timestamp"))]
    for start, entries in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
INTEGER = re.compile(r"[-+]?\d+(_\d+)*$")
NUMBER = re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?$")
for _tag, _pattern, _convert in (("!integer", INTEGER, int), ("!number", NUMBER, float)):
    _Loader.add_implicit_resolver(_tag, _pattern, list("-+.0123456789"))
    _Loader.add_constructor(_tag, lambda _, node, convert=_convert: convert(node.value))  # type: ignore[misc]


def _parse_yaml(text: str) -> Any:
    # Count from the events first: building an alias bomb is what must not happen.
    sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    count = 0
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.AliasEvent):
            if any(event.anchor == anchor for anchor, _ in opened):
                raise ConfigError("", _TOO_DEEP)
            count += sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.ScalarEvent):
            count += 1
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count))
            count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor] = count - start
        if len(opened) > MAX_DEPTH or count > MAX_VALUES:
            raise ConfigError("", _TOO_MANY if count > MAX_VALUES else _TOO_DEEP)
    return yaml.load(text, _Loader)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise ConfigError(key, "duplicate key.")
        result[key] = value
    return result


def _parse_toml(text: str) -> Any:
    # The parser takes quadratic time over the parts of a dotted key.
    keys = (re.split("[=#,]", line)[0] for line in text.split("\n"))
    if any(key.count(".") > MAX_DEPTH for key in keys):
        raise ConfigError("", _TOO_DEEP)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1] if place else text.rstrip().split("\n")[-1]
        duplicate = "duplicate key. " * ("overwrite" in str(error) or "twice" in str(error))
        raise ValueError(f"{duplicate}{error}: {line.strip()[:80]}") from error


_PARSERS = {
    ".yaml": _parse_yaml,
    ".yml": _parse_yaml,
    ".json": lambda text: json.loads(text, object_pairs_hook=_unique),
    ".toml": _parse_toml,
}


def _check_size(data: Any) -> None:
    level, count = [data], 0
    for _ in range(MAX_DEPTH + 1):
        count += len(level)
        if count > MAX_VALUES:
            raise ConfigError("", _TOO_MANY)
        containers = (
            v.values() if isinstance(v, dict) else v for v in level if isinstance(v, dict | list)
        )
        level = [child for container in containers for child in container]
    if level:
        raise ConfigError("", _TOO_DEEP)


def _parse(text: str, suffix: str) -> Any:
    try:
        data = _PARSERS[suffix](text)
    except RecursionError:
        raise ConfigError("", _TOO_DEEP) from None
    except (ValueError, yaml.YAMLError) as error:
        cause = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        raise ConfigError("", f"not valid {suffix[1:].upper()}: {cause}") from error
    _check_size(data)
    return data


def read(path: Path) -> dict[str, Any]:
    if path.suffix.lower() not in _PARSERS:
        raise ConfigError("", f"a config file must end in {', '.join(_PARSERS)}.")
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
        if len(raw) > MAX_BYTES:
            raise ConfigError("", f"the file is larger than the limit of {MAX_BYTES // 1024} KiB.")
        text = raw.decode(json.detect_encoding(raw))
    except OSError as error:
        raise ConfigError("", f"cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise ConfigError("", f"not UTF-8 or UTF-16 text (byte {error.start}).") from error
    data = _parse(re.sub(r"\r\n?", "\n", text), path.suffix.lower())
    if not isinstance(data, dict):
        raise ConfigError(
            "", "the file must hold the keys model, data, compile, fit and output_dir."
        )
    return data


def override(data: dict[str, Any], setting: str) -> None:
    """Apply one `--set a.b.c=value`, whose value is YAML."""
    key, equals, text = setting.partition("=")
    if not equals or not key.strip():
        raise ConfigError(f"--set {setting}", "expected KEY=VALUE, as in fit.epochs=5.")
    place: Any = data
    names = key.strip().split(".")
    for depth, name in enumerate(names, 1):
        slot: Any
        if isinstance(place, list) and name.isdecimal() and int(name) < len(place):
            slot = int(name)
        elif isinstance(place, dict):
            slot = next((k for k in place if str(k).lower() == name.lower()), name)
            place.setdefault(slot, {})
        else:
            raise ConfigError(f"--set {key}", f"'{'.'.join(names[: depth - 1])}' has no '{name}'.")
        if depth == len(names):
            place[slot] = _parse(text, ".yaml")
        elif isinstance(place[slot], str) and names[depth].lower() in ("config", "class_name"):
            place[slot] = {"class_name": place[slot]}
        place = place[slot]
    _check_size(data)
