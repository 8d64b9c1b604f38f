"""How Keras calls a model's step, and how the step holds its state. This default is eager."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
from keras import ops

from ... import compat
from ...protocols import Model, Tensor, Variable
from .loop import Loop, LoopBody, LoopResult
from .tensors import Tensors


@dataclass
class Execution:
    """Stands for one call of a compiled function of Keras's, which can be made again."""

    call: Callable[[Callable[..., Any]], Any]
    batches: list[Any]
    # On JAX, what the step gets beside its batch.
    state: Any = None

    def arguments(self, batch: Any) -> tuple[Any, ...]:
        return (batch,) if self.state is None else (self.state, batch)


class WithoutAssignments(keras.StatelessScope):
    """Drops all assignments. It reads the real variables, so they still get gradients."""

    def __init__(self) -> None:
        super().__init__(collect_losses=True)
        self.state_mapping.update(compat.values_in_scope())

    def add_update(self, update: tuple[Variable, Tensor]) -> None:
        pass

    def get_current_value(self, variable: Variable) -> Any:
        # Keras's regularizers would take `None` for the value.
        return self.state_mapping.get(id(variable), compat.own_value(variable))


class Runner(ExitStack):
    """Runs `step` on micro-batches. Inside its block, variables act as in eager code."""

    # Whether a value that is made while the loss is differentiated cannot be used outside that.
    hides_the_loss_in_grad = False

    def __init__(
        self, model: Model, step: Callable[..., Any], arguments: tuple[Any, ...], loop: Loop
    ) -> None:
        super().__init__()
        self.model, self.step, self.loop = model, step, loop

    # Keras's compiled functions

    @staticmethod
    def compile(model: Model, name: str, make: Callable[[], Any]) -> Any:
        """Call `make`, which compiles a step that has loops over micro-batches."""
        return make()

    @staticmethod
    def keeping_state(model: Model, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap the compiled function so that the model keeps its variables if it raises."""
        return function

    @staticmethod
    def like_a_step(
        model: Model, action: Callable[[], None], variables: Sequence[Variable]
    ) -> Callable[[], None]:
        """Compile an action, which changes only these variables, as the model's steps are."""
        return action

    @staticmethod
    def executions(model: Model, name: str, *arguments: Any) -> Iterator[Execution]:
        """Divide one call's work. Training goes batch by batch, so that none is done twice."""
        [batches] = arguments
        for some in [batches] if name != "train_step" else [[one] for one in batches]:
            yield Execution(partial(lambda some, function: function(some), some), some)

    @staticmethod
    def readable(model: Model, state: Any) -> AbstractContextManager[Any]:
        """Return a scope in which the variables have values, though `fit` may have taken them."""
        return nullcontext()

    @staticmethod
    def clear_gradients(model: Model) -> None:
        """Drop the gradients that the framework keeps on the model's weights."""

    @staticmethod
    def initializing_eagerly() -> AbstractContextManager[Any]:
        """Return a scope for a trace that may be given up. What it builds stays usable."""
        return nullcontext()

    @staticmethod
    def is_eager() -> bool:
        """Tell whether the running step's tensors have values, and its assignments take effect."""
        return True

    @staticmethod
    def is_traced(model: Model) -> bool:
        """Tell whether the model's steps will be traced, rather than run eagerly."""
        return False

    @staticmethod
    def state_of(model: Model) -> Any:
        """Return what `train_step` gets beside its batch."""
        return None

    @staticmethod
    def logs_of(model: Model, result: Any) -> Any:
        """Take the logs from what `train_step` has returned, and give the model its state."""
        return result

    @staticmethod
    def call_eagerly(model: Model, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call it as Keras calls a step, but on its own: on each replica, or on this rank."""
        return function(*arguments)

    @staticmethod
    def export(tensors: Tensors, receive: Callable[[Tensors], None]) -> None:
        """Inside `call_eagerly`: hand tensors to a function, as soon as they have values."""
        receive(tensors)

    # A step's loss

    @staticmethod
    def run_loss_ahead(model: Model, arguments: tuple[Any, ...]) -> None:
        """Compute the loss before `train_step` does, if a value made there cannot leave it."""

    # One micro-batch

    def arguments(self, batch: Any) -> tuple[Any, ...]:
        return (batch,)

    def alone(self) -> AbstractContextManager[Any]:
        """Return a scope in which `call` waits for no other process, which may call less often."""
        return nullcontext()

    def call(self, arguments: tuple[Any, ...]) -> Any:
        """Run the step on one micro-batch, and return its logs or predictions."""
        return self.step(*arguments)

    def keep(self, tracker: Any, value: Tensor) -> Callable[[], Tensor]:
        """Inside `call`, hold a value meant for a `Mean` metric. The result reads it afterwards."""
        value = ops.stop_gradient(value)
        return lambda: value

    # The batch

    def scan(self, body: LoopBody) -> LoopResult:
        """Run the loop for a body that keeps its state in the model's variables."""
        return self.loop.scan(body, {})

    def apply(self, optimizer: Any, gradients: list[Any], variables: Sequence[Variable]) -> None:
        optimizer.apply(gradients, variables)

    def result(self, value: Any) -> Any:
        """Return what Keras expects of the step, given its logs or predictions."""
        return value
