"""Replace attributes of one object for the length of a `with` block."""

from collections.abc import Iterator
from contextlib import contextmanager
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
