"""Interleaved timing."""

import statistics
import time
from collections.abc import Callable
from typing import Any

Row = dict[str, Any]


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def medians(actions: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Median milliseconds per call. The actions take turns, so that drift hits all alike."""
    for action in actions.values():
        action()  # compiles
    times: dict[str, list[float]] = {name: [] for name in actions}
    for _ in range(rounds):
        for name, action in actions.items():
            times[name].append(seconds(action))
    return {name: 1000 * statistics.median(values) for name, values in times.items()}
