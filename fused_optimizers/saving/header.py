"""Defines the three integers that give a saved state's version, rule and features."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from ..core.rules import rule_of, stock_rules
from ..protocols import Optimizer

# Version 2 has float32 residuals for 16-bit weights. Version 3 has integer ones, and 8-bit state. A
# state with none of these is written as version 1, which every release opens.
VERSION = 3
# The version is stored on top of this, so that no stock optimizer's scalar is taken for it.
_MARK = 0xACC000
# Settings that change what the arrays mean. Their order is part of the format.
_FEATURES = ("use_ema", "amsgrad", "momentum", "centered", "buffer=False")
# One more bit says that the arrays of `track_statistics` follow the header.
STATISTICS = 1 << len(_FEATURES)


def _rule_id(name: str) -> int:
    return zlib.crc32(name.encode()) & 0xFFFFFF  # 24 bits survive a cast to float32


class Header(NamedTuple):
    format_version: int
    rule: int
    features: int

    @classmethod
    def of(cls, optimizer: Optimizer, has_buffer: bool) -> Self:
        rule = rule_of(type(optimizer))
        is_stock = rule in stock_rules().values()
        used = [optimizer.use_ema]
        used += [is_stock and getattr(optimizer, name, False) for name in _FEATURES[1:-1]]
        used += [not has_buffer]
        features = sum(1 << bit for bit, is_used in enumerate(used) if is_used)
        return cls(_MARK + 1, _rule_id(rule.__name__), features)

    @staticmethod
    def is_version(array: np.ndarray) -> bool:
        return bool(array.shape == () and _MARK < array < _MARK + 0x1000)

    @staticmethod
    def position(arrays: Sequence[np.ndarray]) -> int | None:
        """Return the index at which the header starts, or `None` for a stock optimizer's state."""
        for position, array in enumerate(arrays[:-2]):
            if position and Header.is_version(array):
                return position
        return None

    @classmethod
    def find(cls, arrays: Sequence[np.ndarray]) -> Self | None:
        if (position := cls.position(arrays)) is None:
            return None
        fields = arrays[position : position + 3]
        return cls(*(int(field) if field.shape == () else -1 for field in fields))

    @property
    def has_statistics(self) -> bool:
        return bool(self.features & STATISTICS)

    def with_statistics(self, has_them: bool) -> Self:
        return self._replace(features=self.features & ~STATISTICS | STATISTICS * has_them)

    def with_version(self, version: int) -> Self:
        return self._replace(format_version=_MARK + version)

    @property
    def version(self) -> int:
        return self.format_version - _MARK

    def describe(self) -> str:
        names = {_rule_id(name): name for name in stock_rules()}
        features = [name for bit, name in enumerate(_FEATURES) if self.features >> bit & 1]
        rule = names.get(self.rule, f"a third-party optimizer (id {self.rule})")
        return f"{rule} with {', '.join(features)}" if features else rule
