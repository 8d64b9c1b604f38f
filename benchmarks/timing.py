"""Interleaved timing."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

Row = dict[str, Any]


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def in_turns(timers: dict[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """Median milliseconds. The timers return seconds, and take turns so that drift hits all."""
    for timer in timers.values():
        timer()  # compiles
    times: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(rounds):
        for name, timer in timers.items():
            times[name].append(timer())
    return {name: 1000 * statistics.median(values) for name, values in times.items()}


def medians(actions: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """`in_turns`, for whole calls."""
    return in_turns({name: partial(seconds, action) for name, action in actions.items()}, rounds)
