"""The warnings of one `split_batches` call."""

import warnings

from ...warnings import AccumulationWarning


class WarnOnce:
    """Gives each warning once. One that `collects` only lists them."""

    def __init__(self, collects: bool = False) -> None:
        self._collects, self.is_muted = collects, False
        self.given: dict[str, str] = {}

    def is_due(self, topic: str) -> bool:
        return not self.is_muted and topic not in self.given

    def warn(self, message: str, topic: str | None = None) -> None:
        if self.is_due(topic or message):
            self.given[topic or message] = message
            if not self._collects:
                warnings.warn(message, AccumulationWarning, stacklevel=2)
