"""Watch the user's code in a trial for what no comparison can vouch for.

A trial has its own thread, so Python's profile hook sees that call alone, and nothing is patched.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType
from typing import Any

from ... import compat
from ...backends.base.tensors import is_float
from ...model.members import is_tensor
from .outside import is_users_module
from .verdict import Cause

_BRANCHES = {"__bool__", "cond", "switch", "switch_case"}
_READS = {"__float__", "__int__", "__array__", "item", "tolist", "numpy", "convert_to_numpy"}
_STOPS = {"stop_gradient", "detach"}
_WATCHED = _BRANCHES | _READS | _STOPS


def _is_users(frame: FrameType | None) -> bool:
    return frame is not None and is_users_module(frame.f_globals.get("__name__", ""))


def _has_own_gradient(frame: FrameType) -> bool:
    """Tell whether this function of the user's runs as the forward half of a custom gradient."""
    caller = frame.f_back
    while caller is not None and not _is_users(caller):
        place = caller.f_globals.get("__name__"), caller.f_code.co_name
        if place in compat.CUSTOM_GRADIENTS:
            return compat.CUSTOM_GRADIENTS[place]
        caller = caller.f_back
    return "register_hook" in frame.f_code.co_names


def _users_operation(frame: FrameType) -> tuple[str, Any]:
    """Return the name and the tensor, if the user's code has called one that is watched for."""
    code, caller = frame.f_code, frame.f_back
    if code.co_name == "__torch_function__":
        name = getattr(frame.f_locals.get("function"), "__name__", "")
        given = frame.f_locals.get("args")
    elif (name := code.co_name) in _WATCHED:
        given = [frame.f_locals.get(first) for first in code.co_varnames[:1]]
    else:
        return "", None
    while caller is not None and caller.f_code.co_name in compat.DECORATORS:
        caller = caller.f_back
    return (name, given[0]) if _is_users(caller) and given and is_tensor(given[0]) else ("", None)


@contextmanager
def _at_each_call(watch: Callable[[FrameType], None]) -> Iterator[None]:
    before = sys.getprofile()
    sys.setprofile(lambda frame, event, _: watch(frame) if event == "call" else None)
    try:
        yield
    finally:
        sys.setprofile(before)


def watching(report: Callable[[Cause], None]) -> AbstractContextManager[None]:
    def watch(frame: FrameType) -> None:
        if _is_users(frame):
            if _has_own_gradient(frame):
                report(Cause.GRADIENT)
            return
        name, tensor = _users_operation(frame)
        if name in _BRANCHES or (name in _READS and is_float(tensor)):
            report(Cause.BRANCHES)

    return _at_each_call(watch)


def watching_stops(report: Callable[[Any], None]) -> AbstractContextManager[None]:
    """Report each tensor whose gradient the user's code stops."""

    def watch(frame: FrameType) -> None:
        name, tensor = _users_operation(frame)
        if name in _STOPS:
            report(tensor)

    return _at_each_call(watch)
