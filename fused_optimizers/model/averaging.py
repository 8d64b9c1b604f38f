"""Find out whether a loss that does its own averaging is a plain mean over rows."""

import math
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import keras
import numpy as np
from keras import ops

from .. import compat
from ..warnings import AccumulationWarning
from .counting import WHOLE_BATCH
from .loss_terms import Term

_ROWS = 8
# Values that people mark padding with. The last class is tried too.
_PADS = (0, -1, -100, 1, 2, 3, 255, math.nan)
# Rows with more elements are tried at a shorter length.
_LARGEST_ROW = 1 << 17


def warn_if_rows_may_be_wrong(terms: list[Term], batch: list[Any], remedy: str) -> None:
    """Rows are the weight of a loss that shows no terms, which holds only if it is their mean."""
    x, y, y_pred, _ = batch
    doubtful = [f"The loss '{t.name}'" for t in terms if not t.is_elementwise and not is_mean(t)]
    # A model's own `compute_loss` may keep state, so it is not tried on made-up data.
    if not terms and (_has_tokens(y) or (_has_tokens(x) and _has_positions(y_pred))):
        doubtful = ["The model's own loss"]
    if doubtful:
        warnings.warn(
            f"{doubtful[0]} returns one number, so its micro-batches are weighed by their rows, "
            "but it may average over something else, such as unmasked tokens. Give its divisor "
            f"as {remedy}, with a function of (x, y, y_pred, sample_weight), or make it return one "
            f"value per position. {WHOLE_BATCH}",
            AccumulationWarning,
            stacklevel=2,
        )


def _leaves(structure: Any) -> list[Any]:
    return [leaf for leaf in keras.tree.flatten(structure) if hasattr(leaf, "shape")]


def _has_tokens(structure: Any) -> bool:
    rows = (leaf for leaf in _leaves(structure) if any(n != 1 for n in tuple(leaf.shape)[1:]))
    return any("int" in keras.backend.standardize_dtype(leaf.dtype) for leaf in rows)


def _has_positions(structure: Any) -> bool:
    return any(len(leaf.shape) > 2 for leaf in _leaves(structure))


def is_mean(term: Term) -> bool:
    # A new thread is outside any trace, on each framework.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_try_paddings, term).result()


def _try_paddings(term: Term) -> bool:
    verdicts, classes = [], 2
    with suppress(Exception):
        classes = max(int(_leaves(term.y_pred)[0].shape[-1]), 2)
    for pad in (*_PADS, classes - 1):
        # What the loss cannot take is no padding of its own.
        with suppress(Exception), keras.StatelessScope():
            loss = _on_made_up_rows(term, pad, classes)
            whole, *halves = map(loss, (slice(None), slice(_ROWS // 2), slice(_ROWS // 2, None)))
            if np.isfinite([whole, *halves]).all():
                noise = 4 * abs(loss(slice(None)) - whole)
                rounding = 1e-5 if term.loss.dtype in ("float32", "float64") else 1e-2
                error = abs(np.mean(halves) - whole)
                verdicts.append(error <= noise + rounding * np.abs(halves).max())
    return bool(verdicts) and all(verdicts)


def _on_made_up_rows(term: Term, pad: float, classes: int) -> Callable[[slice], float]:
    """The loss of some rows of a batch whose first half is mostly padding."""
    random = np.random.default_rng(0)
    shape = tuple(_leaves(term.y_pred)[0].shape)
    is_large = math.prod(size or 1 for size in shape[1:]) > _LARGEST_ROW
    lengths = {None, *(set(shape[1:-1]) - {shape[-1]} if is_large else ())}

    def made_up(leaf: Any, pad: float | None) -> np.ndarray:
        sizes = (_ROWS, *(4 if size in lengths else size for size in tuple(leaf.shape)[1:]))
        dtype = keras.backend.standardize_dtype(leaf.dtype)
        if "float" in dtype and (pad is None or tuple(leaf.shape)[1:] == shape[1:]):
            array = random.uniform(0.1, 0.9, sizes)
        else:
            array = random.integers(0, classes, sizes).astype(float if "float" in dtype else int)
        if pad is not None:
            array.reshape(-1)[: array.size * 7 // 16] = pad
        return array.astype(dtype)

    def like(structure: Any, pad: float | None) -> Any:
        return keras.tree.map_structure(lambda t: t if t is None else made_up(t, pad), structure)

    batch = like(term.y_true, pad), like(term.y_pred, None), like(term.sample_weight, 0)
    mask = like(term.mask, 0)

    def loss(rows: slice) -> float:
        y_true, y_pred, weights, kept = keras.tree.map_structure(
            lambda a: a if a is None else ops.convert_to_tensor(a[rows]), (*batch, mask)
        )
        if kept is not None:
            compat.set_mask(y_pred, kept)
        return float(ops.convert_to_numpy(term.loss(y_true, y_pred, weights)))

    return loss
