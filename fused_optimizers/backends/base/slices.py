"""Divide a variable and its state into slices, so that an update needs little memory."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

from ...protocols import Tensor

# So many numbers of 8-bit state share a scale. It is part of the saved format.
GROUP = 64
# Gets the first place of a slice, and that slice of each array. Returns the new values of the first
# few, which are the ones that change.
SliceFunction = Callable[[Any, list[Tensor]], list[Tensor]]


class Slices(NamedTuple):
    """Describes the slices of flat arrays that have `size` numbers, or one for each group."""

    size: int
    width: int

    @classmethod
    def of(cls, size: int, most: int) -> Self:
        """Prefer a width that leaves no short last slice, which a compiler would get separately."""
        groups, most = -(-size // GROUP), most // GROUP
        counts = range(least := -(-groups // most), 2 * least)
        count = next((n for n in counts if groups % n == 0), least)
        return cls(size, -(-groups // count) * GROUP)

    def width_in(self, array: Tensor) -> int:
        return self.width if math.prod(array.shape) == self.size else self.width // GROUP

    def part(self, number: int, flat: Tensor) -> Tensor:
        width = self.width_in(flat)
        return flat[number * width : (number + 1) * width]

    @property
    def number(self) -> int:
        return -(-self.size // self.width)

    @property
    def full(self) -> int:
        """The number of slices that have the whole width."""
        return self.size // self.width
