"""What `verify` returns."""

from dataclasses import dataclass


@dataclass(frozen=True, repr=False)
class Report:
    """Print it for the causes and their remedies.

    Attributes:
        exact: Whether the micro-batches give the large batch's gradient, noise aside.
        relative_error: The norm of the two gradients' difference, over the large batch's norm.
        causes: Why they differ, each with its remedy.
        notes: What is no fault, such as dropout.
    """

    exact: bool
    relative_error: float
    causes: tuple[str, ...]
    notes: tuple[str, ...]
    # The one among the causes for which `weigh_batches` would stop the first step.
    _weighing_error: str | None = None

    def __repr__(self) -> str:
        verdict = "Exact" if self.exact else "Not exact"
        lines = [
            f"{verdict}: the accumulated gradient's relative error is {self.relative_error:.1e}."
        ]
        lines += [f"- {cause}" for cause in self.causes]
        lines += [f"Note: {note}" for note in self.notes]
        return "\n".join(lines)
