"""The warning classes that users can filter."""


class AccumulationWarning(UserWarning):
    """Training may differ from what the large batch would give. The base of all our warnings."""


class OpenWindowWarning(AccumulationWarning):
    """A `fit` ended with micro-batches that no update has applied."""
