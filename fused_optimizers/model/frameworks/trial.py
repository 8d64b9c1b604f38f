"""What a step needs of memory, found without changing anything. This default watches tensors."""

import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NoReturn

import keras
from keras import ops

from ...backends import backend
from ...protocols import Model, Variable
from ...shadowing import wrapped
from .runner import has_rows, map_rows


class Stop(BaseException):
    """Ends a trial. Keras's layers reword an `Exception`, and a model's own step may catch one."""


class Footprint:
    """The tensors of one step, as they come and go."""

    def __init__(self, budget: float = math.inf) -> None:
        self.budget, self.live, self.peak = budget, 0, 0
        self._events: list[tuple[tuple[int, ...], int]] = []

    def change(self, shape: Sequence[int], size: int) -> None:
        self._events.append((tuple(shape), size))
        self.live += size
        self.peak = max(self.peak, self.live)

    def watch(self, holder: Any, shape: Sequence[int], size: int) -> None:
        self.change(shape, size)
        weakref.finalize(holder, self.change, shape, -size)

    def scaled(self, factor: float, other: "Footprint | None") -> float:
        """The peak with `factor` times the rows. What `other` has as often has no rows."""
        counts = [
            Counter(shape for shape, size in f._events if size > 0) for f in (self, other) if f
        ]
        live = peak = 0.0
        for shape, size in self._events:
            is_fixed = other is not None and counts[0][shape] == counts[1][shape]
            live += size if is_fixed else size * factor
            peak = max(peak, live)
        return peak


@dataclass
class Piece:
    """One call of a compiled function of Keras's, which can be made again."""

    call: Callable[[Callable[..., Any]], Any]
    batches: list[Any]
    # On JAX, what the step gets beside its batch.
    state: Any = None


@dataclass
class Setting:
    model: Model
    name: str
    # The model's step, without the split.
    step: Callable[..., Any]
    optimizers: list[Any]
    whole_batch_loss: bool
    # A block in which the split has this size.
    at_size: Callable[[int], AbstractContextManager[Any]]


def bytes_of(variables: Sequence[Variable]) -> int:
    return sum(math.prod(v.shape) * (8 if "64" in v.dtype else 4) for v in variables)


class Trial:
    """One kind of step on one batch. All sizes are those of one device."""

    # What the update holds beside the gradients, in copies of the weights.
    update_copies = 1.0
    # What the allocator holds for each byte of live activations, since its heap has holes.
    slack_on_cpu = 1.75

    def __init__(self, setting: Setting, batch: Any, state: Any) -> None:
        self._setting, self._model, self._batch, self._state = setting, setting.model, batch, state
        self.devices = 1
        # The most memory that the trials themselves have held.
        self.took = 0.0

    # Keras's compiled functions

    @staticmethod
    def pieces(setting: Setting, *arguments: Any) -> Iterator[Piece]:
        """A call's work. Training goes batch by batch, so that none is done twice."""
        [batches] = arguments
        for some in [batches] if setting.name != "train_step" else [[one] for one in batches]:
            yield Piece(partial(lambda some, function: function(some), some), some)

    @staticmethod
    def is_out_of_memory(error: Exception) -> bool:
        return isinstance(error, MemoryError)

    @staticmethod
    def may_repeat(setting: Setting, piece: Piece) -> bool:
        return True

    @staticmethod
    def readable(setting: Setting, piece: Piece) -> AbstractContextManager[Any]:
        """A scope in which the variables have their values, though `fit` may have taken those."""
        return nullcontext()

    @staticmethod
    def least_of_ranks(model: Model, size: int) -> int:
        return size

    # Memory

    def shapes(self) -> list[tuple[int, ...]]:
        arrays = filter(has_rows, keras.tree.flatten(self._batch))
        return [tuple(size or 0 for size in leaf.shape) for leaf in arrays]

    def device_memory(self) -> tuple[float, float] | None:
        """An accelerator's bytes in use, and the most that it can hold. `None` on a CPU."""
        raise NotImplementedError

    def reserve(self) -> float:
        """For the compiler, which has yet to run."""
        return 0.0

    def need(self, size: int, room: float) -> float:
        """The bytes that the step adds to the device. No trial takes more than `room`."""
        self._room = room
        one, two = self._footprints
        weights = bytes_of(self._model.trainable_variables) if self._trains else 0
        if one.peak > room:
            return one.peak + weights
        slack = 1.5 if self.device_memory() else self.slack_on_cpu
        peak = two.scaled(size * slack / 2, one) if two else one.scaled(size * slack, None)
        phases = peak + weights, (1 + self.update_copies) * weights
        return max(phases) + min(phases) / 3  # one cannot use all that the other has freed

    @property
    def _trains(self) -> bool:
        return self._setting.name == "train_step"

    @cached_property
    def _footprints(self) -> tuple[Footprint, Footprint | None]:
        one = self._measure(1, self._room)
        has_two = 2 * one.peak <= self._room and self.shapes()[0][0] > 1
        return one, self._measure(2, self._room) if has_two else None

    def _measure(self, rows: int, budget: float) -> Footprint:
        raise NotImplementedError

    def _take(self, leaf: Any, rows: int) -> Any:
        return leaf[:rows]

    def _without_assignments(self) -> AbstractContextManager[Any]:
        return keras.StatelessScope(collect_losses=True)

    def _dry_run(self, rows: int, batch: Any) -> None:
        """The step up to its update, with `rows` going through the model. It assigns nothing."""
        setting, cut = self._setting, partial(map_rows, partial(self._take, rows=rows))

        def stop(*_: Any, **__: Any) -> NoReturn:
            raise Stop

        @backend.untraced
        def stand_in(stock: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
            """The first rows' outputs, repeated, so that the loss is as large as it will be."""
            if not self._model.built:
                return stock(*arguments, **keywords)
            total = ops.shape(next(filter(has_rows, keras.tree.flatten(arguments))))[0]
            outputs, places = stock(*cut(arguments), **cut(keywords)), ops.arange(total) % rows
            return map_rows(lambda leaf: ops.take(leaf, places, 0), outputs)

        joins = setting.whole_batch_loss and setting.name != "predict_step"
        with suppress(Stop), ExitStack() as stack:
            stack.enter_context(self._without_assignments())
            stack.enter_context(wrapped(self._model, "call", stand_in) if joins else nullcontext())
            for optimizer in setting.optimizers:
                stack.enter_context(wrapped(optimizer, "apply", stop))
            setting.step(batch if joins else cut(batch))
