"""A forward pass in micro-batches on torch, whose gradient is a second loop over them.

`torch.utils.checkpoint` would keep the graph of every micro-batch, and on a CPU those small
objects pin the heap between the freed activations.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from keras.layers import TorchModuleWrapper
from torch import Tensor
from torch.utils.checkpoint import get_device_states, set_device_states

from ... import compat
from ...protocols import Model
from .replay import Replay, State
from .torch_runner import TorchRunner, add_in_place


@contextmanager
def keeping_torch_state(model: Model) -> Iterator[None]:
    """Put back what is in no Keras variable: torch's generators, and wrapped modules' buffers."""
    wrappers = (x for x in compat.all_layers(model) if isinstance(x, TorchModuleWrapper))
    before = [(buffer, buffer.clone()) for x in wrappers for buffer in x.module.buffers()]
    try:
        with torch.random.fork_rng(get_device_states(*compat.values_of(model.weights))[0]):
            yield
    finally:
        for buffer, value in before:
            buffer.data.copy_(value)


@contextmanager
def _without_hooks(weights: Sequence[Tensor]) -> Iterator[None]:
    """A weight's hooks must see its gradient once: the sum."""
    with ExitStack() as stack:
        for hooks in filter(None, (weight._backward_hooks for weight in weights)):
            stack.callback(hooks.update, dict(hooks))
            hooks.clear()
        yield


def _empty(rows: int, like: Any) -> Any:
    return like.new_empty((rows, *like.shape[1:]))


class _Twice(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, runner: "TorchRecomputer", replay: Replay, *sources: Tensor) -> Any:
        context.set_materialize_grads(False)
        context.runner, context.replay, kind = runner, replay, sources[0].device.type
        context.seeds = torch.get_rng_state(), get_device_states(*sources)
        context.autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        return tuple(runner.forward(replay))

    @staticmethod
    def backward(context: Any, *upstream: Tensor | None) -> Any:
        with keeping_torch_state(context.runner.model), torch.autocast(*context.autocast):
            torch.set_rng_state(context.seeds[0])
            if context.seeds[1][0]:
                set_device_states(*context.seeds[1], device_type=context.autocast[0])
            return None, None, *context.runner.backward(context.replay, upstream)


class TorchRecomputer(TorchRunner):
    def probe(self, function: Callable[[Any], Any], rows: int) -> None:
        with torch.no_grad(), keeping_torch_state(self.model):
            Replay(function)({}, self.micro_batch(0, rows))

    def map(self, function: Callable[[Any], Any]) -> Any:
        self._weights = list(map(compat.stored_value, self.model.trainable_variables))
        return list(_Twice.apply(self, Replay(function), *self.batch, *self._weights))

    def forward(self, replay: Replay) -> list[Tensor]:
        state: State = {}
        joined: list[Any] = []
        for start in range(0, self.rows, self.size):
            parts, state = replay(state, self.micro_batch(start, self.size))
            joined = joined or [_empty(self.rows, part) for part in parts]
            for whole, part in zip(joined, parts, strict=True):
                whole[start : start + self.size] = part
        replay.commit(state)
        return joined

    def backward(self, replay: Replay, upstream: Sequence[Tensor | None]) -> list[Tensor | None]:
        """The gradients of the inputs, and then of the weights."""
        state: State = {}
        sums: dict[int, Tensor] = {}
        of_inputs: list[Any] = [
            torch.zeros_like(x) if x.requires_grad else None for x in self.batch
        ]
        for start in range(0, self.rows, self.size):
            rows = slice(start, start + self.size)
            inputs = [x[rows].detach().requires_grad_(x.requires_grad) for x in self.batch]
            with torch.enable_grad():
                outputs, state = replay(state, inputs)
            found = self._gradients(outputs, upstream, rows, [*inputs, *self._weights])
            for place, whole in enumerate(of_inputs):
                if place in found:
                    whole[rows] = found.pop(place)
            sums |= add_in_place(sums, found, 1.0)
            del found
        weights = enumerate(self._weights, len(of_inputs))
        return of_inputs + [sums.pop(i).to(x.dtype) if i in sums else None for i, x in weights]

    def _gradients(
        self, outputs: list[Tensor], upstream: Sequence[Any], rows: slice, sources: list[Tensor]
    ) -> dict[int, Tensor]:
        used = [i for i, x in enumerate(outputs) if x.requires_grad and upstream[i] is not None]
        wanted = {i: source for i, source in enumerate(sources) if source.requires_grad}
        if not used:
            return {}
        with _without_hooks(self._weights):
            found = torch.autograd.grad(
                [outputs[i] for i in used],
                list(wanted.values()),
                [upstream[i][rows] for i in used],
                allow_unused=True,
            )
        return {i: g for i, g in zip(wanted, found, strict=True) if g is not None}
