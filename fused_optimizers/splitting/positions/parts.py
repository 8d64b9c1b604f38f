"""Run a function of positions a few at a time, and only where they count.

The positions of all rows are the rows of a cut call. If the gradient of its values is known
beforehand, each part takes its own at once, and so the logits are computed only once.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from keras import ops

from ...backends import Loop, Runner, Sum, autodiff, backend
from ...backends.base.autodiff import never
from ...backends.base.loop import Section
from ...backends.base.tensors import Tensors, dtype_of, is_float
from ...protocols import Tensor
from ..cut import arrays
from ..cut.forward import Forward
from ..cut.recomputation import (
    Function,
    MakeSum,
    Recomputation,
    Result,
    VectorJacobianProduct,
    attached,
)

# The key of a function's first result, which is the loss's values.
_LOSS = "output 000"


class Foresight(NamedTuple):
    """Holds what is known of each position before its outputs are."""

    is_needed: Tensor
    # The gradient of the step's loss by the position's value, if the step takes one.
    cotangents: Tensor | None


def in_one_row(function: Callable[..., Any], axis: int, *tensors: Any) -> Any:
    """Call the function with the rows of `tensors` as positions (axis 0) or as rows (axis 1)."""
    results = function(*arrays.map_arrays(partial(ops.expand_dims, axis=axis), tensors))
    rows = Loop.rows_in(tensors)

    def as_rows(x: Tensor) -> Tensor:
        return ops.reshape(x, (rows, *x.shape[2:]))

    return arrays.map_arrays(as_rows, results)


def in_parts(
    operations: Sequence[Any],
    function: Callable[..., tuple[Any, Tensors]],
    hidden: list[Tensor],
    batch: Any,
    size: int,
    foresight: Foresight | None,
    make_sum: MakeSum,
) -> tuple[Any, Tensors]:
    """Join `function(hidden, batch)` over all positions. Those that are not needed get zeros.

    The function runs `operations`. It returns arrays with a value for each position, of which the
    first has a gradient; and arrays that add up.
    """
    shape = ops.shape(hidden[0])[:2]
    flat = arrays.map_arrays(lambda x: ops.reshape(x, (-1, *x.shape[2:])), (hidden, batch))
    forward = _WithSums(operations, function, flat)
    values = forward.values(v for layer in forward.layers for v in layer.weights)
    rows = forward.inputs | ({"needed": ops.ravel(foresight.is_needed)} if foresight else {})
    run = Recomputation(size, partial(_needed_first, size) if foresight else None, make_sum)
    if foresight and foresight.cotangents is not None:
        wanted = [key for slot in arrays.slots_in(forward.form[0][0]) for key in slot.keys]
        wanted += [key for key in values if forward.variables[key].trainable]
        result = _with_gradient_at_once(run, forward, values, rows, wanted, foresight.cotangents)
    else:
        # JAX's own gradient of the loop would keep a transposed copy of a tied embedding.
        result = run.with_gradient(forward, values, rows)
        result = result._replace(rows={k: _before_its_gradient(x) for k, x in result.rows.items()})
    joined = arrays.map_arrays(partial(ops.reshape, newshape=shape), forward.finish(result))
    return joined, result.sums


class _WithSums(Forward):
    def __init__(self, operations: Sequence[Any], function: Callable[..., Any], flat: Any) -> None:
        def by_position(*given: Any) -> Any:
            results, self._sums = function(*given)
            return results

        super().__init__(operations, partial(in_one_row, by_position, 0), (flat, {}))

    def __call__(self, values: Tensors, rows: Tensors, total: Sum | None = None) -> Result:
        result = super().__call__(values, rows)
        result.rows[_LOSS] = _before_its_gradient(result.rows[_LOSS])
        return result._replace(sums=vars(self).pop("_sums"))


def _needed_first(size: int, rows: Tensors) -> tuple[Tensor, list[Section]]:
    """Sort the needed positions to the front, and cover them. A compiled loop gets their number."""
    is_needed, total = ops.cast(rows["needed"], "int32"), Loop.rows_in(rows)
    order, count = ops.argsort(1 - is_needed), ops.maximum(ops.sum(is_needed), 1)
    if Runner.is_eager():
        number, left = divmod(int(count), size)
        return order, [Section(number, size), Section(int(left > 0), left)]
    full = ops.minimum((count + size - 1) // size, total // size)
    left = total % size
    if not isinstance(total, int):
        last = [Section(ops.cast(count > full * size, "int32"), ops.maximum(left, 1))]
        return order, [Section(full, size), *last]
    last = [Section(ops.cast(count > full * size, "int32"), left)] * bool(left)
    return order, [Section(full, size)] * (total >= size) + last


def _before_its_gradient(scores: Tensor) -> Tensor:
    """Return the scores, with a gradient that has to wait for them.

    Only the logs need them otherwise. A compiler would then keep a part's logits until after its
    gradient, run two passes at once, or copy the head's weights in case the update came first.
    """
    return ops.where(never(scores), ops.zeros_like(scores), scores) if is_float(scores) else scores


def _with_gradient_at_once(
    run: Recomputation,
    function: Function,
    values: Tensors,
    rows: Tensors,
    wanted: list[str],
    cotangents: Tensor,
) -> Result:
    """Run the loop once, for both the function's results and their gradient."""
    tensors, others = values | rows, Tensors()
    sources = autodiff.sources({key: tensors[key] for key in wanted})
    product = VectorJacobianProduct(function, list(sources), [_LOSS], keeps_results=True)
    expected = {product.cotangent_key(_LOSS): ops.ravel(cotangents)}
    with autodiff.watching(function.layers, others):
        both = run.one_pass(product if sources else function, values, rows | expected)
    found = {f"gradient of {k}": x.pop(k) for x in both[:2] for k in sources if k in x}
    # A variable that a layer reads behind Keras's back gets its gradient from a second run.
    others = {k: x for k, x in others.items() if not any(x is y for y in sources.values())}

    @backend.untraced
    def gradient(keys: list[str], saved: Tensors, given: Tensors) -> Tensors:
        # This is 1 in Keras's step. Taking the gradients out of `saved` frees them early.
        foreseen = saved[product.cotangent_key(_LOSS)]
        factor = ops.divide_no_nan(
            ops.sum(given[_LOSS] * ops.sign(foreseen)), ops.sum(ops.abs(foreseen))
        )
        early = {k: saved.pop(f"gradient of {k}") for k in keys if f"gradient of {k}" in saved}
        early = {
            k: ops.cast(x * ops.cast(factor, x.dtype), dtype_of(saved[k])) for k, x in early.items()
        }
        if not (late := [key for key in keys if key in others]):
            return early
        with function.replaying():
            of_loss = Result({_LOSS: given[_LOSS]}, {}, {})
            return early | run.backward(function, late, others | values, rows, of_loss).sums

    result = attached(
        Result({_LOSS: both.rows[_LOSS]}, {}, {}), sources | others, found | expected, gradient
    )
    return both._replace(rows=both.rows | result.rows)
