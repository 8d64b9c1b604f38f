"""`whole_batch_loss=True`: the step runs once, and only the model's `call` is cut.

The outputs of the micro-batches are joined, and their gradient is carried back by running each
micro-batch again (Gao et al. 2021, arXiv 2101.06983).
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NoReturn, Self

import keras
from keras import ops

from ... import compat
from ...backends import backend
from ...core.micro_batch import is_overwritten
from ...protocols import Model, Tensor
from ...shadowing import shadowed, wrapped
from .. import regularizers
from ..frameworks import framework
from ..frameworks.runner import has_rows
from ..loss_terms import rows_of
from . import limits


class CutCalls(ExitStack):
    """Inside this block, each call of the model goes through it in micro-batches."""

    def __init__(self, model: Model, size: int, notices: limits.Notices) -> None:
        super().__init__()
        self._model, self._size, self._notices = model, size, notices
        self._was_called = False

    def __enter__(self) -> Self:
        model = self._model
        if any(map(is_overwritten, model.trainable_variables)):
            raise limits.refusal("with `whole_batch_loss=True`, float8 scales would be summed.")
        self.enter_context(wrapped(model, "call", self._call))
        for optimizer in limits.optimizers_in(model).values():
            self.enter_context(wrapped(optimizer, "apply", self._apply))
        return self

    def require_a_call(self) -> None:
        if not self._was_called:
            raise limits.refusal(
                "`whole_batch_loss=True` cuts the calls of the model itself, and its step made "
                "none. Let the model's `call` return what the loss needs, and use `self(x)`."
            )

    @backend.untraced
    def _apply(self, stock: Callable[..., Any], grads: Any, *rest: Any, **keywords: Any) -> Any:
        self.require_a_call()
        with backend.after(*(grads := list(grads))):  # a failure must stop all of the update
            return stock(grads, *rest, **keywords)

    @backend.untraced
    def _call(self, stock: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        self._was_called = True
        if not self._model.built:  # Keras is tracing it for its shapes
            return stock(*arguments, **keywords)
        forward = Forward(self._model, stock, (arguments, keywords))
        with framework.recomputer(self._model, forward, (forward.inputs,), self._size) as runner:
            if cuts := runner.cuts():
                self.enter_context(self._notices.of_batch_norm(self._model))
                if self._size > 1 and not self._notices.has_joined_outputs:
                    runner.probe(forward, self._size - 1)  # to compare the outputs' shapes
                joined = runner.map(forward)
                self._notices.has_joined_outputs = True
        if not cuts:
            return stock(*arguments, **keywords)
        for layer, names in forward.left_behind:
            self.enter_context(shadowed(layer, **{n: _OfOneMicroBatch(layer, n) for n in names}))
        return forward.result(joined)


class _Arrays:
    """A structure's arrays and their masks as one list, and the way back."""

    def __init__(self, structure: Any, is_wanted: Callable[[Any], bool]) -> None:
        leaves = keras.tree.flatten(structure)
        self._places = [i for i, leaf in enumerate(leaves) if is_wanted(leaf)]
        self._masked = [i for i in self._places if compat.mask_of(leaves[i]) is not None]
        self._form = keras.tree.map_structure(lambda x: 0 if is_wanted(x) else x, structure)

    def of(self, structure: Any) -> list[Tensor]:
        leaves = keras.tree.flatten(structure)
        return [leaves[i] for i in self._places] + [compat.mask_of(leaves[i]) for i in self._masked]

    def pack(self, arrays: list[Tensor]) -> Any:
        leaves, given = keras.tree.flatten(self._form), iter(arrays)
        for i in self._places:
            leaves[i] = next(given)
        for i in self._masked:
            compat.set_mask(leaves[i], next(given))
        return keras.tree.pack_sequence_as(self._form, leaves)


class Forward:
    """One call of the model, as a function from rows of `inputs` to arrays with those rows.

    The terms of `add_loss` are outputs too. A scalar is repeated for each row, so that its mean
    over the batch weighs the micro-batches by their rows.
    """

    def __init__(self, model: Model, call: Callable[..., Any], arguments: Any) -> None:
        self._model, self._call, self._layers = model, call, compat.all_layers(model)
        self._arguments = _Arrays(arguments, has_rows)
        self.inputs = self._arguments.of(arguments)
        self._shapes: list[tuple[Any, ...]] = []
        # The attributes in which layers have kept a tensor of the latest micro-batch.
        self.left_behind: list[tuple[Any, list[str]]] = []

    @backend.untraced
    def __call__(self, inputs: list[Tensor]) -> list[Tensor]:
        arguments, keywords = self._arguments.pack(inputs)
        rows, before = rows_of(inputs), [dict(vars(layer)) for layer in self._layers]
        losses: list[Tensor] = []
        self._owners: list[Any] = []

        def add_loss(layer: Any, _: Any, loss: Any) -> None:
            losses.append(loss)
            self._owners.append(layer)

        with ExitStack() as stack:
            for layer in self._layers:
                stack.enter_context(wrapped(layer, "add_loss", partial(add_loss, layer)))
            share = ops.cast(rows, "float32") / ops.cast(rows_of(self.inputs), "float32")
            stack.enter_context(regularizers.of_activity_like_the_loss(self._model, False, share))
            results = self._call(*arguments, **keywords), losses
        self.left_behind = [
            (layer, [k for k, x in vars(layer).items() if x is not old.get(k) and ops.is_tensor(x)])
            for layer, old in zip(self._layers, before, strict=True)
        ]
        self._results = _Arrays(results, ops.is_tensor)
        arrays = self._results.of(results)
        self._check([tuple(x.shape) for x in arrays], inputs[0].shape[0])
        return [x if has_rows(x) else ops.broadcast_to(x, (rows,)) for x in arrays]

    def _check(self, shapes: list[tuple[Any, ...]], rows: int | None) -> None:
        for shape, earlier in zip(shapes, self._shapes or shapes, strict=True):
            pairs = zip(shape, (rows, *earlier[1:]), strict=False)
            if any(a != b and None not in (a, b) for a, b in pairs):
                raise limits.refusal(
                    f"for {rows} rows, an output has the shape {shape}, so the outputs of the "
                    "micro-batches cannot be joined. Return a row for each row, or a scalar, and "
                    "compare rows with each other in the loss."
                )
        self._shapes = shapes

    def result(self, joined: list[Tensor]) -> Any:
        """What the call returns for the whole batch."""
        pairs = zip(joined, self._shapes, strict=True)
        outputs, losses = self._results.pack(
            [x if shape else ops.cast(ops.mean(x), x.dtype) for x, shape in pairs]
        )
        for layer, loss in zip(self._owners, losses, strict=True):
            layer.add_loss(loss)
        return outputs


class _OfOneMicroBatch:
    """Stands in for a tensor that a layer kept, so that no loss takes it for the batch's."""

    def __init__(self, layer: Any, name: str) -> None:
        self._place = f"`{name}` of '{layer.name}'"

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise limits.refusal(
            f"with `whole_batch_loss=True`, the attribute {self._place} holds one micro-batch "
            "only. Return it from the model's `call`, or give it to `add_loss`."
        )

    __array__ = __tf_tensor__ = __jax_array__ = __getitem__ = __neg__ = __pow__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __matmul__ = _refuse
    __truediv__ = __rtruediv__ = __rmatmul__ = _refuse
    shape = dtype = property(_refuse)
