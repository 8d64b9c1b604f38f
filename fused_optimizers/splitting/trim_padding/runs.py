"""`trim_padding`: run a made-up row trimmed and padded, and compare the two at each layer.

The padding gets huge values wherever a layer gives it any, so that no maximum or softmax overlooks
it by luck. The text is positive and then negative, so that neither overlooks padding that is zero.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops

from ... import compat
from ...backends import autodiff
from ...backends.base.tensors import dtype_of, is_float
from ...model import members, noise, rollback
from ..check import code, kinds, table
from ..check.trial import (
    Trial,
    differ,
    is_dense,
    numbers,
    on_host,
    output_specs,
    standing_in,
    tolerance_for,
)
from ..check.verdict import label
from ..cut import arrays
from ..cut.forward import Forward, Outputs

Arrays = dict[str, np.ndarray]
# The factor for the padding's values. A mask of -10,000 still hides their products.
_HUGE = 30.0
# The most numbers in the input of a layer that is tried at the real length.
_MOST_NUMBERS = 1 << 25
_NEVER_NEGATIVE = tuple(
    map(keras.activations.get, ("relu", "relu6", "sigmoid", "softmax", "softplus", "exponential"))
)


class Refused(BaseException):
    """Ends a trial. Keras's layers would reword an `Exception`, and the trial would go on."""


def _corner(shape: Sequence[int]) -> tuple[slice, ...]:
    return tuple(map(slice, shape))


def _is_changed(padded: np.ndarray, trimmed: np.ndarray, tolerance: float) -> bool:
    """Tell whether they differ where both have positions."""
    return padded.ndim != trimmed.ndim or differ(padded[_corner(trimmed.shape)], trimmed, tolerance)


def compare_runs(
    trial: Trial, padded: Arrays, trimmed: Arrays, lengths: Mapping[int, int]
) -> tuple[Outputs, Outputs]:
    """Return the outputs for both rows, or raise `Refused` if they differ.

    `lengths` gives each real length, by the number of positions that `trimmed` lacks of it.
    """
    forward, tolerance = trial.forward, tolerance_for(trial.parts, 1e-4)
    for sign in (-1, 1):
        runs = _Runs(trial, sign, lengths if sign > 0 and trial.attempt.is_short else {})
        try:
            part = runs.run(trimmed, is_padded=False)
        except Exception as error:
            if sign < 0:  # the user's code may refuse negative numbers
                continue
            if trial.attempt.is_short:
                raise
            raise Refused(f"{label(trial.running)} needs rows of the full length.") from error
        full = runs.run(padded, is_padded=True)
        runs.require_same(_values(full.tensors), _values(part.tensors), forward.callee)
        for (key, x), owner in zip(full.losses.items(), forward.owners, strict=True):
            if differ(on_host(x), on_host(part.losses[key]), tolerance):
                raise Refused(f"{label(owner)} adds a loss that counts the padding.")
    return full, part


class _Runs:
    """Runs a row trimmed and then padded. Made-up text has this `sign`."""

    def __init__(self, trial: Trial, sign: int, lengths: Mapping[int, int]) -> None:
        self._trial, self._tolerance = trial, tolerance_for(trial.parts, 1e-4)
        self._sign, self._lengths, self._tried = sign, lengths, set[Any]()
        self._first_changed: Any = None
        # By call: the trimmed run's inputs, and its outputs.
        self._trimmed: dict[Any, tuple[Arrays, Arrays]] = {}

    def run(self, row: Arrays, is_padded: bool) -> Outputs:
        trial, stopped = self._trial, list[tuple[Any, Any]]()
        self._calls, trial.hook = Counter[int](), partial(self._call, is_padded)
        watching = code.watching_stops(lambda x: stopped.append((trial.running, x)))
        with noise.in_inference(self._noisy()), watching:
            outputs = trial.run(row)
        # In `x - stop_gradient(x)`, the padding cancels from the value but not from the gradient.
        for place, (part, x) in enumerate(stopped):
            values = _values(x)
            self.require_same(values, self._trimmed.setdefault(place, ({}, values))[1], part)
        return outputs

    def _noisy(self) -> list[Any]:
        callees = (x for x in self._trial.forward.callees if isinstance(x, keras.Layer))
        return list({id(x): x for callee in callees for x in noise.layers_of(callee)}.values())

    def _reads_it(self, part: Any) -> Refused:
        return Refused(
            f"{label(part)} reads the padding. Give it a mask, as `mask_zero=True` or a `Masking` "
            "layer does, or leave `trim_padding` out."
        )

    def _call(self, is_padded: bool, part: Any, call: Any, arguments: Any, keywords: Any) -> Any:
        self._calls[id(part)] += 1
        number, given = (id(part), self._calls[id(part)]), _values((arguments, keywords))
        specs, hidden = self._known(part, arguments, keywords, given)
        text = partial(self._text, part)
        if not is_padded:
            outputs = standing_in(specs, text) if specs else call(*arguments, **keywords)
            self._trimmed[number] = given, _values(outputs)
            return outputs
        inputs, made = self._trimmed.get(number, ({}, {}))
        if specs and made:
            self.require_same(given, inputs, [self._trial.forward.callee, *self._trial.stack][-2])
            self._require_hidden(part, hidden, given, inputs)
            return self._with_huge_padding(standing_in(specs, text), made, is_made_up=True)
        forward = None
        if self._lengths and _is_small(part):
            forward = Forward([part], call, (arguments, keywords))
            forward.inputs = compat.own_copy(forward.inputs)  # which the call may change in place
        outputs = call(*arguments, **keywords)
        # Later code may undo a change, as a softmax does ALiBi's shift by the row's length.
        if self._differ(found := _values(outputs), made):
            self._first_changed = part if self._first_changed is None else self._first_changed
        elif forward:
            are_linear = map(self._grows_with_the_length, (given, found), (inputs, made))
            if len(given) == len(forward.inputs) and all(are_linear):
                self._try_real_length(forward, inputs, made)
        is_own = isinstance(part, keras.Layer) and compat.own_weights(part) != ([], [])
        return self._with_huge_padding(outputs, made) if is_own else outputs

    def _text(self, part: Any, spec: Any) -> np.ndarray:
        """Make up a known layer's outputs. After a ReLU, zeros are no larger than the text."""
        is_positive = getattr(part, "activation", None) in _NEVER_NEGATIVE
        return numbers(spec.shape, is_tame=True) * (1 if is_positive else self._sign)

    def _try_real_length(self, forward: Forward, trimmed: Arrays, expected: Arrays) -> None:
        """Raise if a small layer acts otherwise at the real length, as a rotary embedding may."""
        key = kinds.kind_of(forward.callees), kinds.signature_of(forward)
        if key in self._tried:
            return
        self._tried.add(key)
        inputs, pairs = dict(forward.inputs), zip(forward.inputs, trimmed.values(), strict=True)
        for name, short in pairs:
            x = on_host(inputs[name])
            for axis in np.flatnonzero(np.subtract(x.shape, short.shape)):
                most = _MOST_NUMBERS * x.shape[axis] // x.size
                length = min(self._lengths[x.shape[axis] - short.shape[axis]], most)
                x = x.take(np.arange(max(length, short.shape[axis])), axis, mode="clip")
                inputs[name] = ops.convert_to_tensor(x, dtype_of(inputs[name]))
        forward.stand_in = self._trial.forward.stand_in
        with rollback.keeping_attributes(forward.layers), code.watching_stops(lambda _: None):
            found = forward.run(inputs).tensors
        if self._differ(_values(arrays.pack(forward.output_form, found)[0]), expected):
            raise Refused(
                f"{label(forward.callee)} gives other values once a row is padded to the batch's "
                "length. Pad the rows less, or leave `trim_padding` out."
            )

    def _grows_with_the_length(self, padded: Arrays, trimmed: Arrays) -> bool:
        """Tell whether each of these arrays has at most one axis of positions, and all of those."""
        if padded.keys() != trimmed.keys():
            return False
        lacking = (np.subtract(x.shape, trimmed[key].shape) for key, x in padded.items())
        return all(np.count_nonzero(x) < 2 and {*x} <= {0, *self._lengths} for x in lacking)

    def _known(self, part: Any, arguments: Any, keywords: Any, given: Any) -> tuple[Any, Any]:
        """For a layer that need not run, return its outputs' specs and what hides the padding."""
        if not (isinstance(part, keras.Layer) and table.is_listed(part) and given):
            return None, None
        named = table.arguments_of(part, arguments, keywords)
        described = table.CallShapes(named, [x.shape for x in given.values()])
        axes, hidden = table.mixed_axes(part, described), table.hides_padding(part, named)
        is_by_position = axes is not None and axes <= {described.rank - 1} and part.weights
        is_known = hidden is not None or (
            is_by_position and not table.takes_statistics(part, described)
        )
        specs = output_specs(part, arguments, keywords) if is_known else None
        return specs, axes if hidden is None else hidden

    def _differ(self, padded: Any, trimmed: Any) -> bool:
        keys = padded.keys() & trimmed.keys()
        return any(_is_changed(padded[key], trimmed[key], self._tolerance) for key in keys)

    def require_same(self, padded: Any, trimmed: Any, maker: Any) -> None:
        if self._differ(padded, trimmed):
            raise self._reads_it(maker if self._first_changed is None else self._first_changed)

    def _require_hidden(self, part: Any, hidden: Any, padded: Any, trimmed: Any) -> None:
        first = next(iter(padded))
        if isinstance(hidden, frozenset):  # the axes along which its values meet
            is_hidden = all(padded[first].shape[i] == trimmed[first].shape[i] for i in hidden)
        elif not (is_hidden := hidden is True):
            mask = on_host(hidden)
            same = (key for key, x in padded.items() if np.array_equal(x, mask) and key in trimmed)
            is_hidden = any(mask.sum() == trimmed[key].sum() for key in same)
        if not is_hidden:
            raise self._reads_it(part)

    def _with_huge_padding(self, outputs: Any, trimmed: Any, is_made_up: bool = False) -> Any:
        """Enlarge the padding's values. Zeros and additive masks keep their meaning."""
        form, made = arrays.unpack(outputs, "")
        for key, x in _values(outputs).items():
            text = trimmed.get(key)
            if text is not None and is_float(made[key]) and (is_made_up or x.ndim > 2):
                huge = (numbers(x.shape, 1) if is_made_up else x) * _HUGE
                corner = _corner(text.shape)
                huge[corner] = text if is_made_up else x[corner]
                made[key] = ops.convert_to_tensor(huge, dtype_of(made[key]))
        return arrays.pack(form, made)


def _is_small(part: Any) -> bool:
    """Tell whether it is the user's layer, without the members or matrices that attention has."""
    is_leaf = isinstance(part, keras.Layer) and len(members.layers_in([part])) == 1
    return is_leaf and not table.is_listed(part) and all(len(v.shape) < 2 for v in part.weights)


def _values(structure: Any) -> dict[str, np.ndarray]:
    found = arrays.unpack(structure, "")[1].items()
    return {k: on_host(x) for k, x in found if is_dense(x) and autodiff.has_value(x)}
