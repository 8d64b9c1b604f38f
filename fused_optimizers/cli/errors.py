"""Defines the errors that end the command with one message."""

import difflib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager


class ConfigError(Exception):
    """Reports a fault in the user's config or files. `key` is its dotted place."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(key, message)  # so that a worker process can hand it over

    def __str__(self) -> str:
        return ": ".join(filter(None, self.args))


class WriteError(Exception):
    """The run's files cannot be written, as on a full disk."""


def nearest(name: object, valid: Iterable[str]) -> str:
    """Return a sentence that names the valid name most like `name`."""
    by_lower = {option.lower(): option for option in sorted(valid)}
    match = difflib.get_close_matches(str(name).lower(), by_lower, n=1, cutoff=0)
    return f"The nearest valid name is '{by_lower[match[0]]}'." if match else ""


def matching(name: str, valid: Iterable[str]) -> str | None:
    """Find `name` in `valid`, in any letter case and with or without underscores."""
    options = sorted(valid)
    for normal in (str, str.lower, lambda text: text.lower().replace("_", "")):
        for option in options:
            if normal(option) == normal(name.strip()):
                return option
    return None


def pick(key: str, name: str, valid: Collection[str], kind: str) -> str:
    if (found := matching(name, valid)) is None:
        raise ConfigError(key, f"unknown {kind} {name!r}. {nearest(name, valid)}".strip())
    return found


@contextmanager
def blaming(key: str, doing: str = "") -> Iterator[None]:
    """Report whatever goes wrong with the user's files, code or values as a fault at `key`."""
    try:
        yield
    except (ConfigError, WriteError):
        raise
    except Exception as error:
        # Keras appends the whole config or the layer's arguments, which buries the cause.
        cause = str(error).split("Full object config")[0].split("\n\nArguments received")[0]
        cause = " ".join(cause.replace("\x1b[1m", "").replace("\x1b[0m", "").split())
        if len(cause) > 700:
            cause = f"{cause[:300]} ... {cause[-400:]}"
        if not isinstance(error, ValueError):
            cause = f"{type(error).__name__}: {cause}"
        raise ConfigError(key, f"{doing}: {cause}" if doing else cause) from error
