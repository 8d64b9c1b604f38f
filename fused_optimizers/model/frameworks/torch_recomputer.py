"""A forward pass in micro-batches on torch, each under `torch.utils.checkpoint`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from keras.layers import TorchModuleWrapper
from torch import Tensor
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from ... import compat
from ...protocols import Model
from .replay import Replay, State
from .torch_runner import TorchRunner


@contextmanager
def keeping_buffers(model: Model) -> Iterator[None]:
    """Put back the state of wrapped torch modules, which is in no Keras variable."""
    wrappers = (x for x in compat.all_layers(model) if isinstance(x, TorchModuleWrapper))
    before = [(buffer, buffer.clone()) for x in wrappers for buffer in x.module.buffers()]
    try:
        yield
    finally:
        for buffer, value in before:
            buffer.data.copy_(value)


class TorchRecomputer(TorchRunner):
    def probe(self, function: Callable[[Any], Any], rows: int) -> None:
        with torch.no_grad(), torch.random.fork_rng(), keeping_buffers(self.model):
            Replay(function)({}, self.micro_batch(0, rows))

    def map(self, function: Callable[[Any], Any]) -> Any:
        replay = Replay(function)
        stored = {id(v): compat.stored_value(v) for v in self.model.trainable_variables}
        # Through these copies, the gradients of 16-bit weights add up in float32.
        wide = {key: x.float() for key, x in stored.items() if x.element_size() == 2}

        def run(state: State, micro_batch: Any) -> tuple[list[Tensor], State]:
            narrow = {key: x.to(stored[key].dtype) for key, x in wide.items()}
            outputs, state = replay(state | narrow, micro_batch)
            return outputs, {key: x for key, x in state.items() if key not in narrow}

        def scopes() -> tuple[Any, Any]:
            return nullcontext(), keeping_buffers(self.model)

        parts, state = [], dict[int, Tensor]()
        with set_checkpoint_early_stop(False):  # it stops by raising, which Keras would reword
            for micro_batch in self._micro_batches():
                outputs, state = checkpoint(
                    run, state, micro_batch, use_reentrant=False, context_fn=scopes
                )
                parts.append(outputs)
        replay.commit(state)
        return [torch.cat(column) for column in zip(*parts, strict=True)]
