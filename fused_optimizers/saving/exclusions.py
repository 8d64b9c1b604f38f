"""Saves the exclusions from weight decay in the optimizer's config.

Keras leaves them out, and `load_model` builds the optimizer before they can be set again, so a
resumed run would silently decay other weights.
"""

import warnings
from collections.abc import Sequence
from typing import Any

from .. import compat
from ..protocols import Optimizer, Variable
from ..warnings import AccumulationWarning


class Exclusions:
    """Saves `var_names` as its pattern, and `var_list` as one flag for each built variable."""

    def __init__(self, optimizer: Optimizer, saved: dict[str, Any] | None) -> None:
        self._optimizer = optimizer
        self._saved_flags: list[bool] | None = None
        if saved:
            self._saved_flags = saved["variables"]
            compat.set_decay_exclusions(optimizer, saved["pattern"], ())

    def before_build(self, variables: Sequence[Variable]) -> None:
        pattern, keys = compat.decay_exclusions(self._optimizer)
        if not self._saved_flags or keys:
            return
        if len(self._saved_flags) != len(variables):
            raise ValueError(
                "This optimizer's config excludes variables from weight decay by their position "
                f"among {len(self._saved_flags)}, but it is being built on {len(variables)}. "
                "Remove the key `weight_decay_exclusions`, and call `exclude_from_weight_decay`."
            )
        excluded = [v for v, flag in zip(variables, self._saved_flags, strict=True) if flag]
        compat.set_decay_exclusions(self._optimizer, pattern, self._keys(excluded))

    def get_config(self) -> dict[str, Any] | None:
        pattern, keys = compat.decay_exclusions(self._optimizer)
        flags = self._saved_flags
        if keys and self._optimizer.built:
            built = self._keys(compat.model_variables(self._optimizer))
            flags = [key in keys for key in built]
        elif keys:
            warnings.warn(
                "`exclude_from_weight_decay(var_list=...)` is saved only once the optimizer is "
                "built. Build it first, or exclude by `var_names`.",
                AccumulationWarning,
                stacklevel=3,
            )
        return {"pattern": pattern, "variables": flags} if pattern or flags else None

    def _keys(self, variables: Sequence[Variable]) -> list[Any]:
        return [compat.variable_key(self._optimizer, v) for v in variables]
