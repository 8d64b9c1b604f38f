"""Replace attributes of one object for the length of a `with` block."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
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
    def __init__(self, method: Callable[..., Any]) -> None:
        self.method = method
        self.wrapped: dict[int, Callable[..., Any]] = {}
        self.installation = ExitStack()

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.wrapped.get(threading.get_ident(), self.method)(*arguments, **keywords)


@contextmanager
def wrapped_in_this_thread(
    target: object, name: str, wrapper: Callable[..., Any]
) -> Iterator[None]:
    """Send this thread's calls of a method to `wrapper`, with the method as first argument.

    TensorFlow's replicas are threads that take turns at each `merge_call`, so their blocks
    overlap without nesting.
    """
    calls, thread = getattr(target, name), threading.get_ident()
    if not isinstance(calls, _ByThread) or thread in calls.wrapped:
        calls = _ByThread(calls)
        calls.installation.enter_context(shadowed(target, **{name: calls}))
    calls.wrapped[thread] = partial(wrapper, calls.method)
    try:
        yield
    finally:
        del calls.wrapped[thread]
        if not calls.wrapped:
            calls.installation.close()
