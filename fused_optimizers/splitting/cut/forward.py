"""One call as a pure function, which can run on any rows and any number of times.

What the call does beside returning becomes a result of the function: its assignments, its
`add_loss` terms and the tensors that it leaves in attributes. `Forward.finish` does each once.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from contextlib import AbstractContextManager, ExitStack, contextmanager
from copy import copy
from functools import partial
from typing import Any, NamedTuple, Self

import keras
from keras import ops

from ... import compat
from ...backends import Loop, Sum, autodiff, backend
from ...backends.base.tensors import Tensors, dtype_of, has_rows, is_float, widened
from ...model import members, rollback
from ...protocols import Tensor, Variable
from ..check.verdict import Cause, Verdict, label
from . import arrays
from .recomputation import Function, Result


class Outputs(NamedTuple):
    """Holds the results of one run."""

    # What the call returns, and what it leaves in attributes.
    tensors: Tensors
    losses: Tensors
    changes: Tensors


class _Scope(keras.StatelessScope):
    def __init__(self, forward: "Forward") -> None:
        super().__init__(collect_losses=True)
        self._key_of, self._read, self._stand_in = forward.key_of, forward.read, forward.stand_in
        self.assigned: Tensors = {}

    def get_current_value(self, variable: Variable) -> Any:
        self._read.add(self._key_of(variable))
        value = super().get_current_value(variable)
        return self._stand_in(variable) if value is None else value

    def add_update(self, update: tuple[Variable, Tensor]) -> None:
        variable, value = update
        self.assigned[self._key_of(variable)] = value = autodiff.constant(value)
        super().add_update((variable, value))


def has_changed(layer: Any, cause: Cause) -> ValueError:
    """Make the error for a layer that was clean when it was checked, and no longer is."""
    return ValueError(
        f"{label(layer)} now {cause.value}, which it did not when `split_batches` checked it. "
        "Make it do so at each call, if need be with a factor of 0, and it sees the whole batch."
    )


class Forward(Function):
    """Stands for `call(*arguments[0], **arguments[1])`, which runs the layers in `callees`.

    It is `in_call` if `call` is the one callee's own method, whose `__call__` has begun.
    """

    def __init__(
        self,
        callees: Sequence[Any],
        call: Callable[..., Any],
        arguments: tuple[tuple[Any, ...], dict[str, Any]],
        in_call: bool = False,
    ) -> None:
        self.in_call, self.training = in_call, compat.training_in_context()
        self.callee, self.callees, self.call = callees[0], callees, call
        self.find_layers()
        self._scopes, self._settings = compat.present_scopes(), autodiff.present_settings()
        self._outer = compat.values_in_scope()
        self.form, self.inputs = arrays.unpack(arguments, "input")
        self._keys, self.variables = dict[int, str](), dict[str, Variable]()
        self.read: set[str] = set()
        # Gives the value of a variable that a run has not been given, or `None` for its own.
        self.stand_in: Callable[[Variable], Any] = lambda _: None
        # The names of the inputs, if they are those of a graph.
        self.names = [x.name for x in getattr(compat.graph_of(self.callee), "inputs", ())]
        # The results whose rows lie along another axis. A run gives them with their rows first.
        self.row_axes: dict[str, int] = {}
        # Whether a run has changed its copy of an input in place.
        self.changes_input = False
        # The variables that get no stand-in, and a scope for each later run and its gradient.
        self.direct: Set[str] = frozenset()
        self.around_replay: Callable[[], AbstractContextManager[Any]] = ExitStack
        # The variables that advance once for the call, not once for each micro-batch.
        self.advance_once: set[str] = set()
        self._assigned: dict[str, Variable] = {}  # by the key of its change
        # For `__call__`: the rows of the whole call, and the layers that may change their state.
        self.rows: Any = None
        self.batch_norms: Sequence[Any] = ()

    def find_layers(self) -> None:
        """Collect the callees' layers. Building them may add more, so call this again then."""
        self.layers = members.layers_in(self.callees)
        self.host = rollback.HostState(self.layers)
        self._seeds = members.seeds_in(self.layers)

    def apart(self, stand_in: Callable[[Variable], Any]) -> Self:
        """Return a copy for another thread, which reads each variable's value from `stand_in`."""
        other = copy(self)
        other._outer, other.read, other.stand_in = {}, set(), stand_in
        other._keys, other.variables, other._assigned = {}, {}, {}
        other.changes_input = False
        if self.in_call:  # without the hooks that the step has put around it
            other.call = partial(compat.call_itself, self.callee)
        return other

    def read_directly(self, verdict: Verdict) -> None:
        """Give the weights no stand-ins, if the call's rematerialisation would pass those by."""
        if verdict.rematerialises and autodiff.remat_needs_variables:
            self.direct = {self.key_of(v) for v in verdict.reads if v.trainable}

    # Variables

    def key_of(self, variable: Variable) -> str:
        # Numbered, since an `id` would order a compiled program differently in each process.
        key = self._keys.setdefault(id(variable), f"variable {len(self._keys):05}")
        self.variables[key] = variable
        return key

    def _value_of(self, variable: Variable) -> Any:
        value = compat.stored_value(variable)  # `None` where JAX's `fit` has taken it
        return value if value is None else autodiff.read(value)

    def values(self, variables: Iterable[Variable]) -> Tensors:
        """Return the values of these variables, and of the call's seeds."""
        known = {self.key_of(v): v for v in (*variables, *self._seeds)}
        known = {key: variable for key, variable in known.items() if key not in self.direct}
        return {k: x for k, v in known.items() if (x := self._value_of(v)) is not None}

    @property
    def seeds(self) -> Set[str]:
        return set(map(self.key_of, self._seeds))

    def state_among(self, assigned: Iterable[Variable]) -> list[Variable]:
        """List these variables, but for seeds and a training BatchNormalization's."""
        allowed = set(map(id, (*self._seeds, *members.state_of(self.batch_norms))))
        return [variable for variable in assigned if id(variable) not in allowed]

    def _key_of_change(self, key: str) -> str:
        """Return the key of a new value. With the variable's own, the next micro-batch gets it."""
        change = f"final {key}" if key in self.advance_once else key
        self._assigned[change] = self.variables[key]
        return change

    def owner_of(self, variable: Variable) -> Any:
        """Return the innermost layer that holds the variable."""
        held = ((x, (*x.variables, *x.metrics_variables)) for x in reversed(self.layers))
        return next((x for x, own in held if any(v is variable for v in own)), self.callee)

    def first_value(self, key: str, like: Any) -> Tensor:
        variable = self.variables.get(key)
        return super().first_value(key, like) if variable is None else self._value_of(variable)

    def narrow_weights(self, values: Tensors) -> list[str]:
        weights = {key: self.variables[key] for key in values if key in self.variables}
        return [key for key, v in weights.items() if v.trainable and "float16" in v.dtype]

    def saved(self, values: Tensors) -> Tensors:
        """Return what a later run needs, with copies of what may be assigned to before it."""
        saved = {key: x for key, x in values.items() if key not in self.variables}
        state = self.seeds | set(map(self.key_of, members.state_of(self.layers)))
        for key in sorted(self.read - self.direct):
            value = values[key] if key in values else self._value_of(self.variables[key])
            saved[key] = ops.copy(value) if key in state else value
        return saved

    @contextmanager
    def replaying(self) -> Iterator[None]:
        with self.host.replaying(), self.around_replay():
            yield

    # One run

    @backend.untraced
    def run(self, tensors: Tensors) -> Outputs:
        """Make the call. `tensors` holds its inputs, and the values that stand in for variables."""
        scope = _Scope(self)
        scope.state_mapping.update(self._outer)
        for key in tensors.keys() & self.variables.keys():
            variable, value = self.variables[key], tensors[key]
            is_wide = is_float(value) and dtype_of(value) != variable.dtype
            scope.state_mapping[id(variable)] = (
                ops.cast(value, variable.dtype) if is_wide else value
            )
        before = list(map(members.own_attributes, self.layers))
        inputs = compat.own_copy({key: tensors[key] for key in self.inputs})
        with self._scopes(), self._settings(), compat.owners_of_losses(self.layers) as owner_of:
            with scope:
                outputs = self.call_on(inputs)
            self.owners = list(map(owner_of, scope.losses))
        self.changes_input |= any(map(compat.was_changed, inputs.values()))
        left = list(map(_tensors_set_since, self.layers, before))
        self.output_form, results = arrays.unpack((outputs, left), "output")
        results |= {key: ops.moveaxis(results[key], i, 0) for key, i in self.row_axes.items()}
        changes = {self._key_of_change(key): x for key, x in scope.assigned.items()}
        losses = {f"loss {i:03}": loss for i, loss in enumerate(scope.losses)}
        return Outputs(results, losses, changes)

    def call_on(self, inputs: Tensors) -> Any:
        """Make the plain call, with all its effects, on other inputs."""
        arguments, keywords = arrays.pack(self.form, inputs)
        return self.call(*arguments, **keywords)

    # As the function of a cut call

    def __call__(self, values: Tensors, rows: Tensors, total: Sum | None = None) -> Result:
        with rollback.keeping_tensors(self.layers):
            tensors, losses, changes = self.run(values | rows)
        if state := self.state_among(map(self._assigned.__getitem__, changes)):
            raise has_changed(self.owner_of(state[0]), Cause.STATE)
        count, result = Loop.rows_in(rows), Result(tensors, {}, changes)
        self._loss_dtypes = {key: dtype_of(loss) for key, loss in losses.items()}
        for (key, loss), layer in zip(losses.items(), self.owners, strict=True):
            if has_rows(loss):
                result.rows[key] = loss
            elif layer.activity_regularizer is None:
                raise has_changed(layer, Cause.LOSS)
            else:
                loss = widened(loss)
                share = ops.cast(count, loss.dtype) / ops.cast(self.rows, loss.dtype)
                result.sums[key] = loss * share if compat.AVERAGES_ACTIVITY else loss
        for x in result.rows.values():
            if not has_rows(x) or (isinstance(count, int) and x.shape[0] not in (None, count)):
                raise has_changed(self.callee, Cause.SHAPE)
        return result

    def finish(self, result: Result) -> Any:
        """Make the call's changes, and return what it returns for the whole batch."""
        for key, value in result.changes.items():
            if (variable := self._assigned.get(key)) is not None:
                variable.assign(value)
        tensors = result.rows | result.sums
        tensors |= {key: ops.moveaxis(tensors[key], 0, i) for key, i in self.row_axes.items()}
        for layer, (key, dtype) in zip(self.owners, self._loss_dtypes.items(), strict=True):
            layer.add_loss(ops.cast(tensors[key], dtype))
        outputs, left = arrays.pack(self.output_form, tensors)
        for layer, attributes in zip(self.layers, left, strict=True):
            vars(layer).update(attributes)
        return outputs


class WholeForward(Forward):
    """Stands for a call that is not cut. It may mix rows, add any loss and change its state."""

    def state_among(self, assigned: Iterable[Variable]) -> list[Variable]:
        return []

    def __call__(self, values: Tensors, rows: Tensors, total: Sum | None = None) -> Result:
        with rollback.keeping_tensors(self.layers):
            tensors, losses, changes = self.run(values | rows)
        self._loss_dtypes = {key: dtype_of(loss) for key, loss in losses.items()}
        return Result(tensors | losses, {}, changes)


def _tensors_set_since(layer: Any, before: dict[str, Any]) -> dict[str, Tensor]:
    now = members.own_attributes(layer).items()
    return {name: x for name, x in now if x is not before.get(name) and members.is_tensor(x)}
