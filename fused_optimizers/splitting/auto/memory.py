"""The memory that a process has, and that an optimizer is going to take."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import keras
import numpy as np

from ... import compat
from ...backends.base.memory import bytes_of, return_freed_memory
from ...core.rules import rule_of
from ...core.storage import format_of
from ...model.members import count_numbers
from ...optimizers.accumulating import Accumulating
from ...protocols import Model, Variable

_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By a control group's controllers, which version 2 leaves empty: its folder, the files with its
# limit and its use, and how memory.stat begins the names of its entries.
_GROUP_FILES = {
    "": ("", "memory.max", "memory.current", ""),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def of_process() -> tuple[float, float]:
    """Return the bytes that this process holds, and those that it can still get."""
    import psutil

    return_freed_memory()
    process = psutil.Process()
    held, free = process.memory_info(), [psutil.virtual_memory().available, *_free_in_groups()]
    if psutil.LINUX:
        limits = ((psutil.RLIMIT_AS, held.vms), (psutil.RLIMIT_DATA, held.data))
        free += [most - used for kind, used in limits if (most := process.rlimit(kind)[0]) >= 0]
    return held.rss, min(free)


def _free_in_groups() -> Iterator[int]:
    """Yield what is left of each container's limit above the process."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers not in _GROUP_FILES:
            continue
        root, *names, prefix = _GROUP_FILES[controllers]
        for group in (own := Path(path.lstrip("/")), *own.parents):
            folder = _GROUPS / root / group
            with suppress(OSError, ValueError):  # a group that is not mounted, or has no limit
                limit, used = (int((folder / name).read_text()) for name in names)
                stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                # The kernel gives up cached files, also those of a data set that was just read.
                cached = (stat.get(f"{prefix}{kind}_file", 0) for kind in ("active", "inactive"))
                yield limit - used + sum(map(int, cached))


def of_unbuilt_state(model: Model, optimizers: list[Any]) -> float:
    rules = [each for optimizer in optimizers for each in compat.inner_optimizers(optimizer)]
    unbuilt = [rule for rule in rules if not rule.built and not isinstance(rule, compat.WRAPPERS)]
    return max((_bytes_of_state(x, model.trainable_variables) for x in unbuilt), default=0)


def _bytes_of_state(optimizer: Any, weights: list[Variable]) -> float:
    """Count the bytes of the state for these weights, by what a clone makes for a small one.

    The clone is made from attributes, since a user's optimizer need not have a config.
    """
    is_ours = isinstance(optimizer, Accumulating)
    clone: Any = object.__new__(rule_of(type(optimizer)) if is_ours else type(optimizer))
    steps = None if is_ours else optimizer.gradient_accumulation_steps
    keras.optimizers.Optimizer.__init__(  # for a list of variables of its own
        clone, 0.1, use_ema=optimizer.use_ema, gradient_accumulation_steps=steps, name="clone"
    )
    for name, value in vars(optimizer).items():
        plain = next((kind for kind in (list, dict, set) if isinstance(value, kind)), None)
        vars(clone).setdefault(name, plain(value) if plain else value)
    clone.build([weight := keras.Variable("zeros", (64, 64), name="w")])
    if not is_ours:
        own = sum(math.prod(v.shape) * _itemsize(v) for v in weights)
        return count_numbers(clone.variables) / count_numbers([weight]) * own
    state = [v for v in clone.variables if v.shape == weight.shape]
    others = (count_numbers(clone.variables) - count_numbers(state)) / count_numbers([weight])
    total = (others + optimizer._window.has_buffer) * bytes_of(weights)
    names = [v.name.removeprefix(f"{weight.name}_") for v in state]
    for each in weights:
        stored = [format_of(optimizer, each, name, optimizer.state_bits) for name in (None, *names)]
        size = sum(x.bytes for x in stored) * (2 if "64" in each.dtype else 1)
        total += (size - _itemsize(each)) * math.prod(each.shape)
    return total


def _itemsize(weight: Variable) -> int:
    return np.dtype(weight.dtype).itemsize
