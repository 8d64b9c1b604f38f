"""Keep convolutions fast inside a loop on a CPU.

The gradient of a convolution is a convolution with other dimension numbers. XLA brings those into
the one layout for which it has a fast kernel, but only outside loops (jax-ml/jax issue 12868).
So each convolution of a step is transposed here, after the step has been differentiated.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core


def _transposed(x: Any, kernel: Any, *, dimension_numbers: Any, **settings: Any) -> Any:
    (rows, inputs, *x_axes), (k_out, k_in, *k_axes), (y_rows, outputs, *y_axes) = dimension_numbers
    last = x.ndim - 1
    channels_last = (0, last, *range(1, last))
    numbers = lax.ConvDimensionNumbers(
        channels_last, (last, last - 1, *range(last - 1)), channels_last
    )
    x, kernel = x.transpose(rows, *x_axes, inputs), kernel.transpose(*k_axes, k_in, k_out)
    if math.prod(kernel.shape[:-2]) > math.prod(x.shape[1:-1]):
        # XLA would swap the two, as for a transposed convolution's kernel. So `x` is made larger.
        gaps = zip(settings["padding"], settings["lhs_dilation"], strict=True)
        widths = [(0, 0, 0), *((*ends, step - 1) for ends, step in gaps), (0, 0, 0)]
        x = lax.pad(x, np.zeros((), x.dtype), widths)
        settings |= {"padding": ((0, 0),) * (last - 1), "lhs_dilation": (1,) * (last - 1)}
    # Without the barriers, XLA would fold all this back into the convolution.
    pair = lax.optimization_barrier((x, kernel))
    y = lax.conv_general_dilated_p.bind(*pair, dimension_numbers=numbers, **settings)
    return lax.optimization_barrier(y).transpose(*np.argsort([y_rows, *y_axes, outputs]))


def _equation(equation: Any) -> Any:
    if equation.primitive is not lax.conv_general_dilated_p:
        settings = {name: _rewritten(x) for name, x in equation.params.items()}
        is_same = all(x is equation.params[name] for name, x in settings.items())
        return equation if is_same else equation.replace(params=settings)
    with equation.ctx.manager:
        function = jax.jit(partial(_transposed, **equation.params))
        [call] = jax.make_jaxpr(function)(*(x.aval for x in equation.invars)).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


def _rewritten(part: Any) -> Any:
    """Rewrite its convolutions. A part without any stays the object that JAX's caches know."""
    if isinstance(part, core.Jaxpr):
        equations = list(map(_equation, part.eqns))
        return part if _are_same(equations, part.eqns) else part.replace(eqns=equations)
    if isinstance(part, core.ClosedJaxpr):
        inner = _rewritten(part.jaxpr)
        return part if inner is part.jaxpr else part.replace(jaxpr=inner)
    if type(part) is tuple:  # the branches of a `cond`
        parts = tuple(map(_rewritten, part))
        return part if _are_same(parts, part) else parts
    return part


def _are_same(these: Any, those: Any) -> bool:
    return all(a is b for a, b in zip(these, those, strict=True))


def with_fast_convolutions(step: Callable[..., Any]) -> Callable[..., Any]:
    def rewritten(*arguments: Any) -> Any:
        traced, shapes = jax.make_jaxpr(step, return_shape=True)(*arguments)
        results = core.jaxpr_as_fun(_rewritten(traced))(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return rewritten
