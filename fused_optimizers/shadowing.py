"""Replace attributes of one object: for the length of a `with` block, or until further notice."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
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


@contextmanager
def setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    """Give a context variable this value, in this thread and for this block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


class Shared:
    """Holds a process-wide setting while any thread needs it, and then puts the old one back."""

    def __init__(self, scope: Callable[[], AbstractContextManager[Any]]) -> None:
        self._scope, self._stack, self._users = scope, ExitStack(), 0
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._stack.enter_context(self._scope())
            self._users += 1

    def __exit__(self, *_: Any) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._stack.close()


# Names the one who is calling: a thread, or a replica.
Caller = Callable[[], int]
_changing = threading.Lock()


class _ByCaller:
    def __init__(
        self, function: Callable[..., Any], put: Callable[[Any], None], caller: Caller
    ) -> None:
        self.__wrapped__, self.put, self.caller = function, put, caller
        # Each caller's innermost wrapper.
        self.wrappers: dict[int, Callable[..., Any]] = {}

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.wrappers.get(self.caller(), self.__wrapped__)(*arguments, **keywords)


@contextmanager
def intercepted(
    get: Callable[[], Any],
    put: Callable[[Any], None],
    wrapper: Callable[..., Any],
    caller: Caller = threading.get_ident,
) -> Iterator[None]:
    """Send this caller's calls of a function to `wrapper`, with the function as first argument.

    `get` and `put` reach the place where the function is kept. TensorFlow's replicas are threads
    that take turns at each `merge_call`, so their blocks overlap without nesting.
    """
    with _changing:
        calls, key = get(), caller()
        if not isinstance(calls, _ByCaller) or calls.caller != caller:
            calls = _ByCaller(calls, put, caller)
            put(calls)
        outer = calls.wrappers.get(key)
        calls.wrappers[key] = partial(wrapper, outer or calls.__wrapped__)
    try:
        yield
    finally:
        with _changing:
            if outer:
                calls.wrappers[key] = outer
            else:
                del calls.wrappers[key]
            if not calls.wrappers:
                calls.put(calls.__wrapped__)


def wrapped(
    target: object, name: str, wrapper: Callable[..., Any], caller: Caller = threading.get_ident
) -> AbstractContextManager[None]:
    """Replace a method of `target` by `wrapper(stock, ...)`, as `intercepted` does."""
    own = vars(target)
    inherited = name not in own

    def put(function: Any) -> None:
        own[name] = function
        if inherited and not isinstance(function, _ByCaller):
            del own[name]

    return intercepted(partial(getattr, target, name), put, wrapper, caller)


# An object, the name of its method, and the wrapper that gets that method as its first argument.
Wanted = tuple[Any, str, Callable[..., Any]]


class _Hook:
    def __init__(self, target: Any, name: str, wrapper: Callable[..., Any]) -> None:
        self._own, self._name, self._wrapper, self._is_on = vars(target), name, wrapper, True
        self._replaced, self.stock = self._own.get(name), getattr(target, name)
        self.put()

    def put(self) -> None:
        def hook(*arguments: Any, **keywords: Any) -> Any:
            if not self._is_on:  # it lives on in a user's wrapper
                return self.stock(*arguments, **keywords)
            return self._wrapper(self.stock, *arguments, **keywords)

        self._own[self._name] = self._function = hook

    def is_outermost(self) -> bool:
        return self._own.get(self._name) is self._function

    def remove(self) -> None:
        self._is_on = False
        if self.is_outermost():
            del self._own[self._name]
            self._own.update({} if self._replaced is None else {self._name: self._replaced})


class Installer:
    """Holds lasting hooks. It leaves in place what someone has since put around one of them."""

    def __init__(self) -> None:
        self._hooks: dict[tuple[int, str], _Hook] = {}

    def install(self, wanted: Iterable[Wanted]) -> None:
        """Put on each of these hooks that is not on yet, and take all others off."""
        old, self._hooks = self._hooks, {}
        for target, name, wrapper in wanted:
            key = id(target), name
            self._hooks[key] = old.pop(key) if key in old else _Hook(target, name, wrapper)
        for hook in old.values():
            hook.remove()

    def stock(self, target: Any, name: str) -> Any:
        """Return the method as it is without the hook."""
        hook = self._hooks.get((id(target), name))
        return hook.stock if hook else getattr(target, name)

    def is_outermost(self, target: Any, name: str) -> bool:
        hook = self._hooks.get((id(target), name))
        return bool(hook and hook.is_outermost())

    def renew(self, target: Any, name: str) -> None:
        """Make the hook a new function, if nothing has been put around it."""
        if self.is_outermost(target, name):
            self._hooks[id(target), name].put()
