"""Find the files and functions that a config names. Nothing here imports a framework."""

import hashlib
import importlib
import pkgutil
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .errors import ConfigError, blaming, nearest


def is_function(source: object) -> bool:
    """Tell whether `source` is module:name. A file's name may have a colon too."""
    pattern = r"[A-Za-z_][\w.]*:[A-Za-z_][\w.]*(?<!\.npz)(?<!\.json)(?<!\.keras)"
    return isinstance(source, str) and re.fullmatch(pattern, source) is not None


def function(key: str, source: str, folder: Path) -> Callable[..., Any]:
    """Import `module:name`, looking beside the config first. This runs the user's code."""
    module, name = source.split(":")
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    with blaming(key, f"cannot import '{module}'"):
        importlib.import_module(module := module.removesuffix(".py"))
        try:
            found = pkgutil.resolve_name(f"{module}:{name}")
        except AttributeError as error:
            hint = nearest(error.name, (n for n in dir(error.obj) if not n.startswith("__")))
            raise ConfigError(key, f"'{module}' has no function '{name}'. {hint}") from error
    if not callable(found):
        raise ConfigError(key, f"{source} is no function or class; found {type(found).__name__}.")
    return found


def located(source: str, folder: Path) -> Path:
    return (folder / Path(source).expanduser()).resolve()


def file(key: str, source: str, folder: Path, suffixes: tuple[str, ...]) -> Path:
    path = located(source, folder)
    if not path.is_file():
        beside = [p.name for p in path.parent.glob("*") if p.suffix.lower() in suffixes]
        beside += [p.parent.name for p in path.parent.glob("*/x.npy") if ".npz" in suffixes]
        raise ConfigError(key, f"there is no file {path}. {nearest(path.name, beside)}".strip())
    if Path(source).suffix.lower() not in suffixes:
        kinds = ", ".join([*suffixes, *["a folder of .npy files"] * (".npz" in suffixes)])
        raise ConfigError(key, f"expected {kinds} or module:function; found {source}.")
    return path


def of_arrays(source: str, folder: Path) -> Path:
    """Locate the folder or the .npz file that holds the arrays."""
    path = located(source, folder)
    return path if path.is_dir() else file("data", source, folder, (".npz",))


def arrays_in(folder: Path) -> dict[str, Path]:
    """Return the .npy files by name. One in a subfolder is named like x/tokens."""
    paths = (path for pattern in ("*", "*/*") for path in sorted(folder.glob(pattern)))
    names = {path.relative_to(folder).as_posix(): path for path in paths}
    # macOS leaves a hidden file beside each file on other systems' disks.
    shown = (name for name in names if "/." not in f"/{name}")
    return {name[:-4]: names[name] for name in shown if name.lower().endswith(".npy")}


def _digest(path: Path) -> str:
    with path.open("rb") as content:
        return "a file with SHA-256 " + hashlib.file_digest(content, "sha256").hexdigest()[:16]


def identity(path: Path) -> str | dict[str, str]:
    """Return a digest of the content, which must stay the same for a run to resume."""
    if path.is_dir():
        return {name: _digest(file) for name, file in arrays_in(path).items()}
    return _digest(path)
