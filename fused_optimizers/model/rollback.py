"""Put back what a step has changed."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from keras import ops

from .. import compat
from ..backends import backend, devices
from ..protocols import Model, Variable
from ..shadowing import shadowed
from . import members


def save(model: Model, with_weights: bool = False) -> Callable[[], None]:
    """Return a function that puts back the model's state, seeds and metrics as they are now."""
    layers = compat.all_layers(model)
    state = members.state_of([layer for layer in layers if layer.trainable])
    before: list[tuple[Variable, Any]] = [
        (variable, ops.copy(variable.value))
        for variable in (*state, *members.seeds_in(layers), *model.metrics_variables)
    ]
    known = {id(variable) for variable, _ in before}
    if with_weights:
        before += [(v, np.array(v.numpy())) for v in model.weights if id(v) not in known]

    def restore() -> None:
        for metric in model.metrics:  # one that the step has built
            if any(id(variable) not in known for variable in metric.variables):
                metric.reset_state()
        for variable, value in before:
            variable.assign(value)
        backend.unshare(variable for variable, _ in before)

    return restore


def _values_of(layer: Any) -> dict[str, Any]:
    """Return the attributes that hold a number, a text or a tensor."""
    own = members.own_attributes(layer).items()
    return {name: x for name, x in own if type(x) in members.PLAIN or members.is_tensor(x)}


@contextmanager
def keeping_tensors(layers: Sequence[Any]) -> Iterator[None]:
    """Undo each assignment of a tensor to one of the layers' attributes in this block."""
    before = list(map(members.own_attributes, layers))
    try:
        yield
    finally:
        for layer, old in zip(layers, before, strict=True):
            for name, x in members.own_attributes(layer).items():
                if x is not old.get(name) and members.is_tensor(x):
                    del vars(layer)[name]
                    vars(layer).update({name: old[name]} if name in old else {})


@contextmanager
def keeping_attributes(layers: Sequence[Any]) -> Iterator[None]:
    """Undo what this block does to the layers' attributes, and to the lists and dicts in them."""
    before = list(map(members.own_attributes, layers))
    held = [x for own in before for x in own.values() if isinstance(x, list | dict)]
    copies = [dict(x) if isinstance(x, dict) else list(x) for x in held]
    try:
        yield
    finally:
        for layer, old in zip(layers, before, strict=True):
            for name in _values_of(layer).keys() - old.keys():
                del vars(layer)[name]
            vars(layer).update(old)
        for x, copy in zip(held, copies, strict=True):
            if list(map(id, members.members(x))) != list(map(id, members.members(copy))):
                x.clear()
                x.update(copy) if isinstance(x, dict) else x.extend(copy)


class HostState:
    """Saves what layers change outside Keras's variables: generators, buffers and attributes."""

    def __init__(self, layers: Sequence[Any]) -> None:
        self._layers = layers
        self.rewind_generators = devices.save_generators()
        self.rewind_buffers = devices.save_buffers(layers)
        # A layer that is yet to be built must stay so, once it is.
        self._attributes = [(x, held) for x in layers if x.built and (held := _values_of(x))]

    def rewind(self) -> None:
        self.rewind_generators()
        self.rewind_buffers()

    @contextmanager
    def replaying(self) -> Iterator[None]:
        """Run the block from the saved state, and put the present state back afterwards."""
        with ExitStack() as stack:
            stack.callback(devices.save_generators())
            stack.callback(devices.save_buffers(self._layers))
            for layer, attributes in self._attributes:
                stack.enter_context(shadowed(layer, **attributes))
            self.rewind()
            yield


@contextmanager
def restoring(model: Model) -> Iterator[Callable[[], None]]:
    """Put the model back as it was after the block. Yields a function that does so at once."""
    host, restore = HostState(compat.all_layers(model)), save(model, with_weights=True)

    def rewind() -> None:
        restore()
        host.rewind()

    with host.replaying():
        try:
            yield rewind
        finally:
            restore()
