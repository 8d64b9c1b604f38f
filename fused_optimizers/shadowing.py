"""Replace attributes of one object for the length of a `with` block."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any


@contextmanager
def shadowed(target: object, **attributes: Any) -> Iterator[None]:
    """Give `target` these attributes, and put back what it had on exit.

    This writes to the instance's `__dict__`, so it takes precedence over a method of any
    subclass, and Keras's and TensorFlow's attribute tracking do not see it.
    """
    own = vars(target)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)


class _ByThread:
    def __init__(self, function: Callable[..., Any], put: Callable[[Any], None]) -> None:
        self.__wrapped__, self.put = function, put
        self.wrappers: dict[int, Callable[..., Any]] = {}

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.wrappers.get(threading.get_ident(), self.__wrapped__)(*arguments, **keywords)


@contextmanager
def in_this_thread(
    function: Callable[..., Any], put: Callable[[Any], None], wrapper: Callable[..., Any]
) -> Iterator[None]:
    """Send this thread's calls of `function` to `wrapper`, with `function` as first argument.

    `put` stores something in the function's place. TensorFlow's replicas are threads that take
    turns at each `merge_call`, so their blocks overlap without nesting.
    """
    calls, thread = function, threading.get_ident()
    if not isinstance(calls, _ByThread) or thread in calls.wrappers:
        calls = _ByThread(function, put)
        put(calls)
    calls.wrappers[thread] = partial(wrapper, calls.__wrapped__)
    try:
        yield
    finally:
        del calls.wrappers[thread]
        if not calls.wrappers:
            calls.put(calls.__wrapped__)


def wrapped_in_this_thread(
    target: object, name: str, wrapper: Callable[..., Any]
) -> AbstractContextManager[None]:
    """`in_this_thread` for a method of `target`."""
    own, method = vars(target), getattr(target, name)
    inherited = None if name in own else method

    def put(function: Any) -> None:
        own[name] = function
        if function is inherited:
            del own[name]

    return in_this_thread(method, put, wrapper)
