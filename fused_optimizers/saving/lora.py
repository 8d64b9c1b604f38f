"""Keep LoRA's factors in the optimizer's entry of a Keras file.

Keras saves a layer's merged kernel, and loads both factors as zeros. Neither then has a gradient,
so a resumed run learns nothing. We leave the layer's entry as it is, for stock Keras to read.
"""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import keras
import ml_dtypes
import numpy as np

from .. import compat
from ..backends import backend
from ..protocols import Model, Variable
from ..warnings import AccumulationWarning
from .stock import assign_all

PREFIX = "lora_"
Arrays = dict[str, np.ndarray]


def _read(variables: Sequence[Variable]) -> list[np.ndarray]:
    return [np.array(variable.numpy()) for variable in variables]


class Adapter:
    """Stands for the LoRA of one layer: its two factors, and the base that they are added to."""

    def __init__(self, layer: Any, number: int) -> None:
        self.layer, self._number = layer, number
        self.base, self.factors = compat.lora_variables(layer)
        self.keys = [f"{PREFIX}{number}_{factor}" for factor in "ab"]
        self._alpha_key = f"{PREFIX}{number}_alpha"

    def arrays(self) -> Arrays:
        alpha = {self._alpha_key: np.array(self.layer.lora_alpha, "float64")}
        return alpha | dict(zip(self.keys, _read(self.factors), strict=True))

    def take_alpha(self, saved: Arrays) -> bool:
        """Replace the default `lora_alpha` by the saved one, and tell whether that is another.

        In `load_model`, an older Keras gives Dense and Embedding the default.
        """
        layer = self.layer
        alpha = float(saved.get(self._alpha_key, layer.lora_alpha))
        if is_other := layer.lora_alpha == layer.lora_rank != alpha:
            layer.lora_alpha = alpha
        return bool(is_other)

    def is_zero(self) -> bool:
        return not any(keras.ops.any(factor.value != 0) for factor in self.factors)

    def among(self, saved: Arrays) -> list[np.ndarray] | None:
        found = [saved[key] for key in self.keys if key in saved]
        return found if [x.shape for x in found] == [tuple(v.shape) for v in self.factors] else None

    def restore(self, factors: list[np.ndarray], own_base: list[np.ndarray]) -> None:
        """Take the factors out of the merged kernel that has been loaded.

        To subtract them rounds a 16-bit or quantized base once more. So the base that the layer
        had before is kept, if that is the one which was saved.
        """
        merged, (a, b) = _read(self.base), factors
        self._merge(own_base, [a, b])
        if all(map(self._is_same, _read(self.base), merged)):
            assign_all(zip(self.base, own_base, strict=True))
        else:
            self._merge(merged, [a, -b])
        assign_all(zip(self.factors, factors, strict=True))

    def _merge(self, base: list[np.ndarray], factors: list[np.ndarray]) -> None:
        """Have the layer save and load itself, since only it knows how it is quantized."""
        assign_all(zip(self.base + self.factors, base + factors, strict=True))
        self.layer.save_own_variables(store := dict[str, Any]())
        type(self.layer).load_own_variables(self.layer, store)

    def _is_same(self, these: np.ndarray, those: np.ndarray) -> bool:
        """Allow for one step of rounding, by which another device may merge otherwise."""
        a, b = these.astype("float64"), those.astype("float64")
        if these.dtype.kind in "iu":
            return bool(np.abs(a - b).max() <= 1)
        step = max(float(ml_dtypes.finfo(x).eps) for x in (these.dtype, self.layer.compute_dtype))
        return bool(np.allclose(a, b, step, np.finfo("float32").eps * np.abs(b).max()))

    def draw_anew(self) -> None:
        """Draw the first factor as `enable_lora` does. The seed makes it equal on all ranks."""
        first = self.factors[0]
        first.assign(keras.initializers.HeUniform(self._number)(tuple(first.shape), first.dtype))


def adapters_of(model: Model) -> list[Adapter]:
    layers = [x for x in compat.all_layers(model) if getattr(x, "lora_enabled", False)]
    found = (Adapter(layer, number) for number, layer in enumerate(layers))
    return [adapter for adapter in found if adapter.factors]


def factors_of(model: Model) -> Arrays:
    return {key: x for adapter in adapters_of(model) for key, x in adapter.arrays().items()}


def restart_zeros(
    adapters: Sequence[Adapter], optimizers: Sequence[Any], is_said: bool = False
) -> bool:
    """Begin each adapter anew whose factors are both zero, and tell whether there was one."""
    zeros = [x for x in adapters if x.factors[0].trainable and x.is_zero()]
    for adapter in zeros:
        adapter.draw_anew()
    for optimizer in optimizers if zeros else ():
        optimizer._state.reset([factor for adapter in zeros for factor in adapter.factors])
    if zeros and not is_said:
        warnings.warn(
            f"Both LoRA factors of '{zeros[0].layer.name}' are zero, as Keras loads them from a "
            "file that holds only the merged kernel, and they would never learn. So in each such "
            "layer the first factor is drawn anew, and the moments of both are cleared. The "
            "outputs stay as they are. To resume a run exactly, `compile` before you load it.",
            AccumulationWarning,
            stacklevel=2,
        )
    return bool(zeros)


class Loading:
    """Follows one load of a model, and restores each adapter once it and the optimizers are read.

    Keras reads a subclassed model's layers before or after its optimizer, by their names.
    """

    def __init__(self, model: Model, optimizers: Sequence[Any]) -> None:
        self._model, self._optimizers, self._unread = model, optimizers, len(optimizers)
        self._saved: Arrays = {}
        # The adapters that have been loaded, each with its base from before that.
        self._loaded: list[tuple[Adapter, list[np.ndarray]]] = []
        self._has_warned = False
        adapters = adapters_of(model)
        for adapter in adapters:
            vars(adapter.layer)["load_own_variables"] = partial(self._load_layer, adapter)
        for optimizer in optimizers if adapters else ():
            optimizer._state.on_factors = self._take_factors

    def _load_layer(self, adapter: Adapter, store: Any) -> None:
        del vars(adapter.layer)["load_own_variables"]
        own_base = _read(adapter.base)
        adapter.layer.load_own_variables(store)
        self._loaded.append((adapter, own_base))
        self._restore()

    def _take_factors(self, saved: Arrays) -> None:
        self._saved |= saved
        self._unread -= 1
        self._restore()

    def _restore(self) -> None:
        if self._unread:
            return
        loaded, self._loaded = self._loaded, []
        for adapter, own_base in loaded:
            if (factors := adapter.among(self._saved)) and adapter.is_zero():
                if adapter.take_alpha(self._saved):  # a trace holds the old one
                    for step in ("train", "test", "predict"):
                        setattr(self._model, f"{step}_function", None)
                adapter.restore(factors, own_base)
        adapters = [adapter for adapter, _ in loaded]
        self._has_warned |= restart_zeros(adapters, self._optimizers, self._has_warned)
        backend.unshare(v for adapter in adapters for v in adapter.base + adapter.factors)
