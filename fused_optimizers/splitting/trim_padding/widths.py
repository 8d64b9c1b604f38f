"""`trim_padding`: sort rows by length, and give each micro-batch its width.

A length or a width is counted in parts of the padded length. So arrays with different padded
lengths, as a translation has, are trimmed alike.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from typing import Any

import numpy as np
from keras import ops

from ...backends import Runner
from ...backends.base.loop import Section
from ...backends.base.tensors import dtype_of, is_float
from ...protocols import Tensor
from ...shadowing import setting

PARTS = 256
# The narrow widths of a compiled step, each of which adds a compilation; and the largest share of
# the batch's rows in a micro-batch. That is small, since rows that do not fill one move on.
_FIXED = ((32, 1 / 4), (64, 1 / 8), (128, 1 / 16))
# A micro-batch costs about as much as this many positions, whatever its size.
_OVERHEAD = 128
# A narrower width is compiled only if a row then costs at most this share of what it did.
_WORTH_COMPILING = 0.8
# A trimmed width is a multiple of this. cuDNN's attention refuses odd ones, and tensor cores are
# fastest at these.
MULTIPLE = 8

# The running micro-batch's width; and for a check, a number that changes what stands for padding.
WIDTH, FILLER = ContextVar("width", default=PARTS), ContextVar("filler", default=0.0)
# The check must trim even the shortest rows, so only a step's widths are rounded.
_IS_ROUNDED = ContextVar("is_rounded", default=False)


def in_parts(length: Any, padded_length: Any) -> Any:
    return (length * PARTS + padded_length - 1) // padded_length


def of_rows(ends: Tensor, padded_length: Any) -> Tensor:
    """Return the width that each row needs, given the number of its last position with text."""
    rounded = (ops.maximum(ends, 1) + MULTIPLE - 1) // MULTIPLE * MULTIPLE
    return in_parts(ops.minimum(rounded, padded_length), padded_length)


def _positions(width: int, padded_length: Any) -> Any:
    """Round a width down to whole multiples. `of_rows` has rounded its rows' lengths up."""
    multiples = width * padded_length // (PARTS * MULTIPLE)
    return MULTIPLE * (max if isinstance(multiples, int) else ops.maximum)(multiples, 1)


def trimmed(x: Tensor) -> Tensor:
    width, length = WIDTH.get(), ops.shape(x)[1]
    if _IS_ROUNDED.get() and width < PARTS:
        return x[:, : _positions(width, length)]
    return x[:, : (width * length + PARTS - 1) // PARTS]


def padded(x: Tensor, width: Any) -> Tensor:
    """Extend `x` to this width. A mask is false in the new positions; others repeat their last."""
    if WIDTH.get() == PARTS:
        return x
    own = ops.shape(x)[1]
    added = ops.take(ops.stop_gradient(x), ops.zeros((width - own,), "int32") + own - 1, 1)
    if dtype_of(x) == "bool":
        added = ops.zeros_like(added)
    elif FILLER.get() and is_float(x):  # probabilities, of which class 1 has the most or the least
        signs = np.where(np.arange(x.shape[-1]) == 1, 1, -1) if len(x.shape) > 2 else 1
        numbers = 1 / (1 + np.exp(-FILLER.get() * signs))
        added = ops.zeros_like(added) + ops.convert_to_tensor(numbers, dtype_of(x))
    return ops.concatenate([x, added], 1)


@cache  # a loop compiles its body once for each scope
def _at(width: int) -> Callable[[], AbstractContextManager[Any]]:
    @contextmanager
    def scope() -> Iterator[None]:
        with setting(WIDTH, width), setting(_IS_ROUNDED, True):
            yield

    return nullcontext if width == PARTS else scope


def schedule(
    lengths: Tensor, size: int, growth: int, usual_rows: int, usual_length: int
) -> tuple[Tensor, list[Section]]:
    """Order the rows by length, and group them so that a group has room for `size` full rows.

    None has more than `growth` times `size` rows. The usual rows and length are those of the first
    batch, since a trace may not know its own.
    """
    if Runner.is_eager():
        in_order = np.sort(ops.convert_to_numpy(lengths))
        overhead = in_parts(_OVERHEAD, usual_length)
        return ops.argsort(lengths), _cheapest(in_order, size, growth, overhead)
    rows, is_known = ops.shape(lengths)[0], lengths.shape[0] is not None
    size = min(size, rows) if is_known else size
    shapes = _compiled_shapes(size, growth, rows if is_known else usual_rows, usual_length)
    sections, done = [], 0
    for width, size in shapes:
        number = (ops.sum(ops.cast(ops.less_equal(lengths, width), "int32")) - done) // size
        sections.append(Section(number, size, _at(width)))
        done += number * size
    if not is_known:
        sections.append(Section(ops.minimum(rows % size, 1), ops.maximum(rows % size, 1)))
    elif rows % size:
        sections.append(Section(1, rows % size))
    return ops.argsort(lengths), sections


def _compiled_shapes(size: int, growth: int, rows: int, length: int) -> list[tuple[int, int]]:
    """List the widths to compile, from the narrowest, with row counts that divide each other."""
    shapes, last_cost = [(PARTS, size)], math.inf
    for width, share in reversed(_FIXED):
        factor = min(PARTS / width, max(rows // size, 1) * share, growth)
        count = size * 2 ** max(math.floor(math.log2(factor)), 0)
        cost = _OVERHEAD / count + _positions(width, length)
        if width * length >= PARTS * MULTIPLE and cost <= _WORTH_COMPILING * last_cost:
            shapes.insert(0, (width, count))
            last_cost = cost
    return shapes


def _cheapest(lengths: np.ndarray, size: int, growth: int, overhead: int) -> list[Section]:
    """Group sorted rows so as to compute the fewest positions, counting each group's overhead."""
    costs, starts = np.zeros(len(lengths) + 1), [0]
    for end, width in enumerate(lengths, 1):
        first = max(end - min(size * PARTS // width, size * growth), 0)
        choices = costs[first:end] + np.arange(end - first, 0, -1) * width + overhead
        costs[end] = choices.min()
        starts.append(first + int(choices.argmin()))
    sections, end = list[Section](), len(lengths)
    while end:
        sections.insert(0, Section(1, int(end - starts[end]), _at(int(lengths[end - 1]))))
        end = starts[end]
    return sections
