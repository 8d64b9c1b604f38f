"""Cut calls: the step runs once, and its outermost calls of networks run in micro-batches."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NoReturn, Self

import keras
from keras import ops

from ... import compat
from ...backends import Loop, Runner, backend, devices
from ...backends.base.autodiff import CannotCut
from ...backends.base.loop import has_rows
from ...protocols import Model
from ...shadowing import shadowed, wrapped
from .. import members
from . import arrays, batch_norm, row_check
from .forward import Forward, tensors_set_since
from .recompute import Recomputation
from .row_check import UNCUT_SHARE, Findings
from .warn_once import WarnOnce
from .way import LARGE_OUTPUTS, Way


class OutermostCalls(ExitStack):
    """Inside this block, `handle` makes each call of a network that no other such call contains."""

    def __init__(self, model: Model, way: Way, rows: Any) -> None:
        super().__init__()
        self.model, self.way, self.rows = model, way, rows
        self.is_inside = False

    def __enter__(self) -> Self:
        # What each layer held when it was last seen.
        self._seen = {id(x): dict(vars(x)) for x in self.way.layers}
        for network in self.way.networks:
            self.enter_context(wrapped(network, "call", partial(self._call, network)))
        return self

    @backend.untraced
    def _call(
        self, network: Any, stock: Callable[..., Any], *arguments: Any, **keywords: Any
    ) -> Any:
        if self.is_inside or compat.is_symbolic():  # Keras is tracing it for its shapes
            return stock(*arguments, **keywords)
        attributes = [
            (layer, name)
            for layer in compat.all_layers(network)
            for name in tensors_set_since(layer, self._seen.get(id(layer), vars(layer)))
        ]
        call = partial(self._inside, stock)
        forward = Forward(self.model, network, call, (arguments, keywords), attributes)
        has_batch = any(map(has_rows, forward.inputs.values()))
        findings = self.findings_for(forward) if has_batch else None
        if findings is None or findings.cuts_sub_models:
            return stock(*arguments, **keywords)
        outputs = self.handle(forward, findings, partial(call, *arguments, **keywords))
        for layer in forward.layers:  # what the call itself has left is no input of the next
            given = {name for owner, name in attributes if owner is layer}
            self._seen[id(layer)] = {k: x for k, x in vars(layer).items() if k not in given}
        return outputs

    def _inside(self, stock: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        was_inside, self.is_inside = self.is_inside, True
        try:
            return stock(*arguments, **keywords)
        finally:
            self.is_inside = was_inside

    def findings_for(self, forward: Forward) -> Findings:
        known = self.way.findings.get(forward.signature)
        return known or Findings(row_check.rows_among(forward.inputs, self.rows))

    def handle(self, forward: Forward, findings: Findings, whole: Callable[[], Any]) -> Any:
        """What the call returns. `whole` makes it as it is."""
        raise NotImplementedError


class SampledCalls(OutermostCalls):
    """For "auto": a few rows' outputs are repeated, so that the loss has its full size."""

    def __init__(self, model: Model, way: Way, rows: Any, size: int) -> None:
        super().__init__(model, way, rows)
        self._size = size

    def handle(self, forward: Forward, findings: Findings, whole: Callable[[], Any]) -> Any:
        keys = row_check.rows_among(forward.inputs, self.rows, findings.cut)
        loop = Loop({key: forward.inputs[key] for key in keys}, self._size)
        outputs = forward.call_on(forward.inputs | loop.micro_batch(0, self._size))
        form, tensors = arrays.unpack(outputs, "output")
        places = ops.arange(loop.rows) % self._size

        def repeated(key: str, x: Any) -> Any:
            is_rows = findings.kinds.get(key, "rows") == "rows" and has_rows(x)
            return ops.take(x, places, 0) if is_rows else x

        return arrays.pack(form, {key: repeated(key, x) for key, x in tensors.items()})


class CutCalls(OutermostCalls):
    """In a dry run, `defer` gets the calls that have not been checked and have no values yet."""

    def __init__(
        self,
        model: Model,
        way: Way,
        rows: Any,
        size: int,
        passes: batch_norm.Passes,
        warner: WarnOnce,
        defer: Callable[[Forward], None] | None = None,
    ) -> None:
        super().__init__(model, way, rows)
        self._size, self._passes, self._warner, self._defer = size, passes, warner, defer
        self._output_bytes, self._has_cut = 0.0, False
        # The weights of the layers that have run on many rows outside a cut call.
        self._outside: dict[int, Any] = {}

    def __enter__(self) -> Self:
        devices.check_weights(self.model)
        if any(map(compat.is_overwritten, self.model.trainable_variables)):
            raise CannotCut("its float8 scales would be summed over the micro-batches.")
        super().__enter__()
        if not (self.way.is_settled and Runner.is_eager()):
            for layer in self.way.layers:
                if not isinstance(layer, keras.Model) and any(compat.own_weights(layer)):
                    self.enter_context(wrapped(layer, "call", partial(self._call_layer, layer)))
        return self

    def findings_for(self, forward: Forward) -> Findings:
        if forward.signature not in self.way.findings:
            if Runner.is_eager():
                return self.way.check(forward, forward.inputs, self.rows, self._size)
            if self._defer:
                self._defer(forward)
        return super().findings_for(forward)

    def handle(self, forward: Forward, findings: Findings, whole: Callable[[], Any]) -> Any:
        keys = row_check.rows_among(forward.inputs, self.rows, findings.cut)
        rows = {key: forward.inputs[key] for key in keys}
        loop = Loop(rows, self._size)
        if loop.cuts():
            self._output_bytes += findings.expansion * row_check.elements(rows, keys) / loop.devices
        fits = self._output_bytes <= LARGE_OUTPUTS
        if self.way.falls_back_for_large_outputs and not devices.least(self.model, fits):
            raise self.way.large_outputs()
        if not loop.cuts():
            return whole()
        if findings.against_cutting:
            raise CannotCut(findings.against_cutting)
        if not self._has_cut and self._passes == 1:
            self.enter_context(batch_norm.warning(self.way.layers, self._warner))
        self._has_cut = True
        for fault in findings.faults:
            self._warner.warn(fault)
        forward.kinds, forward.rows = findings.kinds, loop.rows
        if not findings.kinds and not all(layer.built for layer in forward.layers):
            with forward.replaying():  # Keras gives new weights their values only after the call
                forward.run(forward.inputs | loop.micro_batch(0, 1))
        values = forward.values() | {k: x for k, x in forward.inputs.items() if k not in rows}
        if self._passes == 1:
            result = Recomputation(self._size)(forward, values, rows)
        else:
            result = batch_norm.in_passes(forward, values, rows, self._size, self._passes)
        if result.sums.keys() - findings.kinds.keys():
            self._warner.warn(unchecked_totals(forward.network))
        for layer, names in forward.left_behind:
            self.enter_context(shadowed(layer, **{n: _OfOneMicroBatch(layer, n) for n in names}))
        return forward.finish(result)

    @backend.untraced
    def _call_layer(
        self, layer: Any, stock: Callable[..., Any], *arguments: Any, **keywords: Any
    ) -> Any:
        given = [x for x in arrays.unpack(arguments, "")[1].values() if has_rows(x)]
        is_outside = not (self.is_inside or compat.is_symbolic())
        if is_outside and given and Loop(given[0], self._size).cuts():
            self._outside[id(layer)] = layer
            weights = [
                v for x in self._outside.values() for vs in compat.own_weights(x) for v in vs
            ]
            if members.size_of(weights) > UNCUT_SHARE * members.size_of(self.model.weights):
                self._found_outside()
        return stock(*arguments, **keywords)

    def _found_outside(self) -> None:
        message = (
            "its step calls layers outside any `keras.Model`, and those see the whole batch: "
            f"{members.listed(list(self._outside.values()))}. Put them into a model of their own, "
            "such as a `keras.Sequential`, and call that."
        )
        if self.way.falls_back_for_uncut_layers:
            raise CannotCut(message)
        self._warner.warn(f"`split_batches` saves this model little memory: {message}", "outside")


def unchecked_totals(network: Model) -> str:
    return (
        f"'{network.name}' adds a loss or returns a value without rows, and we could not check "
        "whether that is a mean or a sum over rows. It is taken for a mean. Give one value for "
        "each row instead."
    )


class _OfOneMicroBatch:
    """Stands in for a tensor that a layer kept, so that no loss takes it for the batch's."""

    def __init__(self, layer: Any, name: str) -> None:
        self._place = f"`{name}` of '{layer.name}'"

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise CannotCut(
            f"the attribute {self._place} holds one micro-batch only. Return it from the model's "
            "`call`, or give it to `add_loss`."
        )

    __array__ = __tf_tensor__ = __jax_array__ = __getitem__ = __neg__ = __pow__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __matmul__ = _refuse
    __truediv__ = __rtruediv__ = __rmatmul__ = _refuse
    shape = dtype = mean = sum = property(_refuse)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, *arguments: Any) -> NoReturn:
        next(x for x in keras.tree.flatten(arguments) if isinstance(x, cls))._refuse()
