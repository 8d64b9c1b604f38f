"""One call of a network as a pure function, which can run on any rows and any number of times.

What the call does beside returning becomes a result of the function: its assignments, its
`add_loss` terms and its updates of metrics. `Forward.finish` then does each of those once.
"""

from collections.abc import Callable, Mapping, Set
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple, Self

import keras
from keras import ops

from ... import compat
from ...backends import Loop, autodiff, backend
from ...backends.base.autodiff import CannotCut
from ...backends.base.loop import Tensors, dtype_of, has_rows, is_float, widened
from ...protocols import Model, Tensor, Variable
from ...shadowing import shadowed, wrapped
from .. import members
from ..rollback import HostState
from . import arrays
from .recompute import Function, Result

# How the micro-batches' values of an output make the batch's.
Kind = Literal["rows", "mean", "sum"]
# Marks a change that the next micro-batch does not get: each starts from the call's value.
ONCE = "once "


class Outputs(NamedTuple):
    """What one run gives. A key begins with "output", "loss" or "metric"."""

    tensors: Tensors
    changes: Tensors


def _as_tensor(leaf: Any) -> Any:
    """A number that a metric gets may be the micro-batch's rows."""
    return ops.convert_to_tensor(leaf) if isinstance(leaf, int | float) else leaf


class _Scope(keras.StatelessScope):
    def __init__(
        self, key_of: Callable[[Variable], str], is_trained: Callable[[Variable], bool]
    ) -> None:
        super().__init__(collect_losses=True)
        self._key_of, self._is_trained = key_of, is_trained
        self.read: set[str] = set()
        self.assigned: Tensors = {}

    def get_current_value(self, variable: Variable) -> Any:
        self.read.add(self._key_of(variable))
        return super().get_current_value(variable)

    def add_update(self, update: tuple[Variable, Tensor]) -> None:
        variable, value = update
        self.assigned[self._key_of(variable)] = autodiff.constant(value)
        if self._is_trained(variable):
            value = autodiff.assigned(autodiff.read(compat.stored_value(variable)), value)
        elif not autodiff.differentiates_loops:
            value = autodiff.constant(value)
        super().add_update((variable, value))


class Forward(Function):
    """`attributes` are the tensors that the step has left on the network's layers, as inputs."""

    def __init__(
        self,
        model: Model,
        network: Model,
        call: Callable[..., Any],
        arguments: tuple[tuple[Any, ...], dict[str, Any]],
        attributes: list[tuple[Any, str]],
    ) -> None:
        self.network, self._call, self._attributes = network, call, attributes
        self.layers = compat.all_layers(network)
        self.host = HostState(self.layers)
        self._scopes, self._settings = compat.present_scopes(), autodiff.present_settings()
        self._outer = dict(getattr(compat.stateless_scope(), "state_mapping", {}))
        held = [vars(layer)[name] for layer, name in attributes]
        self._form, self.inputs = arrays.unpack((arguments, held), "input")
        self._model, self._keys, self.variables = model, dict[int, str](), dict[str, Variable]()
        self._read: set[str] = set()
        self._assigned: set[str] = set()
        # The variables that advance once for the call, not once for each micro-batch.
        self.advance_once: set[str] = set()
        # The layers and the names of the attributes in which the latest run has left a tensor.
        self.left_behind: list[tuple[Any, list[str]]] = []
        self.kinds: Mapping[str, Kind] = {}
        self.rows: Any = None

    @property
    def signature(self) -> tuple[Any, ...]:
        """What calls of one structure have in common.

        A layer's `__call__` adds `mask=None`, and `stateless_call` does not. That is one structure.
        """
        plain = arrays.Slot | bool | str
        leaves = [(p, x) for p, x in keras.tree.flatten_with_path(self._form) if x is not None]
        return id(self.network), *((p, x if isinstance(x, plain) else type(x)) for p, x in leaves)

    def outside_the_step(self) -> Self:
        """For a call that was made in a trace, whose values are gone."""
        self._outer = {}
        return self

    # Variables

    def key_of(self, variable: Variable) -> str:
        # Numbered, since an `id` would order a compiled program differently in each process.
        key = self._keys.setdefault(id(variable), f"variable {len(self._keys):05}")
        self.variables[key] = variable
        return key

    def _value_of(self, variable: Variable) -> Any:
        value = compat.stored_value(variable)  # `None` where JAX's `fit` has taken it
        return value if value is None else autodiff.read(value)

    def values(self) -> Tensors:
        """Those of the whole model, since a network may read a sibling's weight."""
        known = (*self._model.variables, *self.network.variables, *compat.global_seed_states())
        values = {self.key_of(variable): variable for variable in known}
        return {k: x for k, v in values.items() if (x := self._value_of(v)) is not None}

    @cached_property
    def _state(self) -> set[int]:
        layers = [*compat.all_layers(self._model), *self.layers]
        return set(map(id, members.state_of(layers))) | set(map(id, self._seeds))

    @cached_property
    def _seeds(self) -> list[Variable]:
        return members.seeds_of(self._model) + members.seeds_of(self.network)

    @property
    def seeds(self) -> Set[str]:
        return set(map(self.key_of, self._seeds))

    def _is_trained(self, variable: Variable) -> bool:
        made = (v for layer in self.layers for v in compat.own_weights(layer)[0])
        return id(variable) not in self._state and (
            variable.trainable or any(v is variable for v in made)
        )

    def first_value(self, key: str, like: Any) -> Tensor:
        return (
            self._value_of(self.variables[key])
            if key in self.variables
            else super().first_value(key, like)
        )

    def narrow_weights(self, values: Tensors) -> list[str]:
        weights = {key: self.variables[key] for key in values if key in self.variables}
        return [key for key, v in weights.items() if v.trainable and "float16" in v.dtype]

    def saved(self, values: Tensors) -> Tensors:
        """What a later run needs, safe from the assignments that may come before it."""
        saved = {key: x for key, x in values.items() if key not in self.variables}
        for key in sorted(self._read):
            variable = self.variables[key]
            value = values[key] if key in values else self._value_of(variable)
            may_change = key in self._assigned or id(variable) in self._state
            saved[key] = ops.copy(value) if may_change else value
        return saved

    def replaying(self) -> Any:
        return self.host.replaying()

    # One run

    @backend.untraced
    def run(self, tensors: Tensors) -> Outputs:
        """`tensors` holds the inputs, and the values that stand in for variables."""
        scope, updates = _Scope(self.key_of, self._is_trained), list[Any]()
        scope.state_mapping.update(self._outer)
        for key in tensors.keys() & self.variables.keys():
            variable, value = self.variables[key], tensors[key]
            is_wide = is_float(value) and dtype_of(value) != variable.dtype
            scope.state_mapping[id(variable)] = (
                ops.cast(value, variable.dtype) if is_wide else value
            )

        def update_state(metric: Any, _: Any, *given: Any, **named: Any) -> None:
            updates.append((metric, keras.tree.map_structure(_as_tensor, (given, named))))

        with ExitStack() as stack:
            stack.enter_context(self._scopes())
            stack.enter_context(self._settings())
            for metric in self._metrics:
                stack.enter_context(wrapped(metric, "update_state", partial(update_state, metric)))
            owner_of = stack.enter_context(compat.owners_of_losses(self.layers))
            before = [dict(vars(layer)) for layer in self.layers]
            with scope:
                outputs = self.call_on(tensors)
            self._note_attributes(before)
            self.owners = list(map(owner_of, scope.losses))
        self._updated = [metric for metric, _ in updates]
        groups = {"output": outputs, "loss": scope.losses, "metric": [x for _, x in updates]}
        unpacked = {name: arrays.unpack(group, name) for name, group in groups.items()}
        self.forms = {name: form for name, (form, _) in unpacked.items()}
        results = {key: x for _, found in unpacked.values() for key, x in found.items()}
        return Outputs(results, self._changes(scope))

    def call_on(self, inputs: Tensors) -> Any:
        """The plain call, with all its effects, on other inputs."""
        (arguments, keywords), held = arrays.pack(self._form, inputs)
        with ExitStack() as stack:
            for (layer, name), value in zip(self._attributes, held, strict=True):
                stack.enter_context(shadowed(layer, **{name: value}))
            return self._call(*arguments, **keywords)

    @cached_property
    def _metrics(self) -> list[Any]:
        return list({id(m): m for x in self.layers for m in compat.own_metrics(x)}.values())

    def _note_attributes(self, before: list[dict[str, Any]]) -> None:
        self.left_behind = []
        for layer, old in zip(self.layers, before, strict=True):
            if new := tensors_set_since(layer, old):
                # On torch, such a tensor would keep its micro-batch's activations alive.
                vars(layer).update({name: autodiff.constant(x) for name, x in new.items()})
                self.left_behind.append((layer, list(new)))

    def _changes(self, scope: _Scope) -> Tensors:
        self._read |= scope.read
        for key in scope.assigned.keys() - self._assigned:
            if self._is_trained(variable := self.variables[key]):
                # A layer that rewrites a weight, as SpectralNormalization does, must give all
                # rows the same one.
                owners = [x for x in self.layers if any(v is variable for v in x.weights)]
                self.advance_once |= {key, *map(self.key_of, members.state_of(owners))}
        self._assigned |= scope.assigned.keys()
        return {ONCE * (k in self.advance_once) + k: x for k, x in scope.assigned.items()}

    # As the function of a cut call, once `kinds` and `rows` are set

    def __call__(self, values: Tensors, rows: Tensors, sums: Tensors | None = None) -> Result:
        tensors, changes = self.run(values | rows)
        count, result = Loop.rows_in(rows), Result({}, {}, changes)
        self._dtypes = {key: dtype_of(x) for key, x in tensors.items()}
        for key, x in tensors.items():
            fits = has_rows(x) and (not isinstance(count, int) or x.shape[0] in (None, count))
            kind = self.kinds.get(key, "rows" if fits else "mean")
            if not autodiff.is_dense(x) or (kind == "rows" and not fits):
                raise CannotCut(cannot_join(self.network, tuple(x.shape), count))
            if kind == "rows":
                result.rows[key] = x
                continue
            x = ops.sum(widened(x)) if key.startswith("loss") else widened(x)
            share = ops.cast(count, x.dtype) / ops.cast(self.rows, x.dtype)
            result.sums[key] = x if kind == "sum" else x * share
        return result

    def finish(self, result: Result) -> Any:
        """What the call returns for the whole batch."""
        for key, value in result.changes.items():
            if (variable := self.variables.get(key.removeprefix(ONCE))) is not None:
                variable.assign(value)
        tensors = result.rows | {
            key: ops.cast(x if "float" in self._dtypes[key] else ops.round(x), self._dtypes[key])
            for key, x in result.sums.items()
        }
        outputs, losses, updates = (arrays.pack(form, tensors) for form in self.forms.values())
        for layer, loss in zip(self.owners, losses, strict=True):
            layer.add_loss(loss)
        for metric, (given, named) in zip(self._updated, updates, strict=True):
            metric.update_state(*given, **named)
        return outputs


def tensors_set_since(layer: Any, before: dict[str, Any]) -> dict[str, Tensor]:
    """`before` is a copy of the layer's `vars`."""
    new = {name: x for name, x in vars(layer).items() if x is not before.get(name)}
    return {name: x for name, x in new.items() if ops.is_tensor(x) and arrays.is_array(x)}


def cannot_join(network: Model, shape: Any, rows: Any) -> str:
    return (
        f"for {rows} rows, '{network.name}' returns an array of the shape {shape}, so the outputs "
        "of its micro-batches cannot be joined. Return a dense row for each row, or a scalar, and "
        "compare rows with each other in the loss."
    )
