"""Turn a YAML, JSON or TOML file, and `--set` overrides, into plain data of bounded size."""

import json
import re
import tomllib
from pathlib import Path
from typing import Any

from ruamel import yaml
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import YAMLError
from ruamel.yaml.scanner import Scanner

from .errors import ConfigError
from .schema import as_number

MAX_BYTES = 128 * 1024
MAX_DEPTH = 20
MAX_VALUES = 10_000

_TOO_DEEP = f"the file is nested deeper than the limit of {MAX_DEPTH} levels."
_TOO_MANY = (
    f"the file holds, with its aliases expanded, more than the limit of {MAX_VALUES} values."
)


_FLAGS = {
    case(word): word in ("true", "yes", "on")
    for word in ("true", "false", "yes", "no", "on", "off")
    for case in (str, str.title, str.upper)
}


class _Constructor(SafeConstructor):
    """Reads `no` as a flag, and 0x10 or 2024-01-31 as a name, unlike YAML 1.2."""

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        is_plain = node.id == "scalar" and node.style is None and node.ctag.handle is None
        if is_plain and node.value.isascii() and not node.tag.endswith(":null"):
            return _FLAGS.get(node.value, as_number(node.value))
        return super().construct_object(node, deep)

    def flatten_mapping(self, node: Any) -> None:
        # The library's own check passes over a mapping that has a merge key.
        keys = [key for key, _ in node.value if key.id == "scalar"]
        first = {key.value: key for key in reversed(keys)}
        for key in keys if node.merge is None else ():
            if first[key.value] is not key:
                raise ConfigError(key.value, f"duplicate key on line {key.start_mark.line + 1}.")
        super().flatten_mapping(node)


class _Scanner(Scanner):
    def scan_anchor(self, TokenClass: Any) -> Any:
        """End an alias before the colon in `*name: 1`, which YAML 1.2 takes for part of it."""
        token = super().scan_anchor(TokenClass)
        if token.value.endswith(":"):
            token.value, self.reader.pointer = token.value[:-1], self.reader.pointer - 1
        return token


def _loader() -> yaml.YAML:
    loader = yaml.YAML(typ="safe", pure=True)
    loader.Constructor, loader.Scanner = _Constructor, _Scanner
    return loader


def _parse_yaml(text: str) -> Any:
    # Count from the events first: building an alias bomb is what must not happen.
    sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    count = 0
    for event in _loader().parse(text):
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
    return _loader().load(text)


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
    except (ValueError, YAMLError) as error:
        cause = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        if found := re.search(r"(?m)(:|^ *-?)\xa0", text):
            line = text.count("\n", 0, found.start()) + 1
            cause = f"line {line} has a no-break space. Type an ordinary space in its place."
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
    data = _parse(re.sub(r"\r\n?|\x85", "\n", text), path.suffix.lower())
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
        elif isinstance(place[slot], str) and names[depth].lower() in ("arguments", "function"):
            place[slot] = {"function": place[slot]}
        place = place[slot]
    _check_size(data)
