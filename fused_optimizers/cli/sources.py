"""Find the files and functions that a config names. Nothing here imports a framework."""

import hashlib
import importlib
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .errors import ConfigError, blaming, nearest


def is_function(source: str) -> bool:
    return re.fullmatch(r"[A-Za-z_][\w.]*:[A-Za-z_]\w*", source) is not None


def function(key: str, source: str, folder: Path) -> Callable[..., Any]:
    """Import `module:function`, looking beside the config first. This runs the user's code."""
    module_name, name = source.split(":")
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    with blaming(key, f"cannot import '{module_name}'"):
        module = importlib.import_module(module_name.removesuffix(".py"))
    found = {name: value for name, value in vars(module).items() if callable(value)}
    if name not in found:
        raise ConfigError(key, f"'{module_name}' has no function '{name}'. {nearest(name, found)}")
    result: Callable[..., Any] = found[name]
    return result


def located(source: str, folder: Path) -> Path:
    return (folder / Path(source).expanduser()).resolve()


def file(key: str, source: str, folder: Path, suffixes: tuple[str, ...]) -> Path:
    path = located(source, folder)
    if not path.is_file():
        beside = [p.name for p in path.parent.glob("*") if p.suffix.lower() in suffixes]
        raise ConfigError(key, f"there is no file {path}. {nearest(path.name, beside)}".strip())
    if Path(source).suffix.lower() not in suffixes:
        raise ConfigError(
            key, f"expected {', '.join(suffixes)} or module:function; found {source}."
        )
    return path


def identity(source: str, folder: Path) -> str:
    """What must stay the same for a run to resume: a function's name, or a file's content."""
    if is_function(source):
        return source
    with located(source, folder).open("rb") as content:
        return "a file with SHA-256 " + hashlib.file_digest(content, "sha256").hexdigest()[:16]
