"""Makes one update with the stock optimizer's own `apply`, and overrides a few of its stages."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import keras
from keras import ops

from .. import compat
from ..backends import backend
from ..compat import is_overwritten, name_of
from ..protocols import Operand, Tensor, Variable
from ..shadowing import shadowed
from .arguments import GradientTransform
from .checks import checked_gradients
from .moments import MomentWindow
from .pending import Fault, mark
from .rules import Mixin, is_elementwise, rule_of, updates_as_stock
from .storage import Storage, has_16_bits, is_stored
from .views import StandIn, View, weight_for
from .window import Kept, Update, Window


class Updating(Mixin):
    """Runs the stock `apply` on a window's gradient, so that each stage acts once per update.

    The methods stand in the order in which they run. Outside an update, the overrides change
    nothing.
    """

    gradient_transform: GradientTransform | None
    _window: Window
    _rate_decay: float
    # The update that is running or being traced.
    _running: Update | None = None
    _state_bits: int
    # Only an optimizer that was built on 16-bit weights, or with 8-bit state, has it.
    _storage: Storage | None = None

    # The rule is built on float32 stand-ins for 16-bit weights, and updates those.

    def build(self, variables: Sequence[Variable]) -> None:
        self._storage = None  # a build that failed may have left one
        if not any(is_stored(variable, self._state_bits) for variable in variables):
            super().build(variables)
            return
        self._storage = Storage(self, variables, self._state_bits)
        with self._storage.building():
            super().build(list(self._storage.operands))

    def __setattr__(self, name: str, value: Any) -> None:
        # Callbacks and TensorFlow's checkpoints reach the model's weights through this list.
        if name == compat.MODEL_VARIABLES and self._storage:
            value = list(map(weight_for, value))
        super().__setattr__(name, value)

    def _var_key(self, variable: Variable) -> Any:
        return super()._var_key(weight_for(variable))

    def add_variable_from_reference(self, *arguments: Any, **keywords: Any) -> Variable:
        """Add state as Keras does, but in the form in which it is stored."""
        add = super().add_variable_from_reference
        add = partial(self._storage.add_state, add) if self._storage else add
        return add(*arguments, **keywords)

    def _run_update(self, update: Update) -> None:
        replicas, weights, storage = self._window.replicas, update.variables, self._storage
        stand_ins = {}
        if storage:
            update.variables = list(map(storage.operand_for, weights))
            stand_ins[compat.MODEL_VARIABLES] = storage.operands
        update.as_stock = updates_as_stock(type(self))
        if update.rate is None:  # once, and outside the compilation below, which may refuse it
            update.rate = self._decayed_rate()
        if update.as_stock and not update.guards and self._window.has_buffer:
            update.kernel = backend.kernel(rule_of(type(self)))
        if storage and isinstance(self, keras.optimizers.Nadam):
            update.kernel = None  # which advances a product of all variables at each call
        update.divides_late = bool(update.kernel or storage)
        update.clips_late = bool(storage and self.global_clipnorm)
        # We wrap the bound method, since an override would miss a subclass's own `update_step`.
        step = partial(self._watched_step, self.update_step)
        can_fail_unwritten = self.gradient_transform is not None and replicas.count == 1
        writing = nullcontext() if can_fail_unwritten else self._writing(update, update.rate)

        def run() -> None:
            with storage.open() if storage else nullcontext():
                replicas.each(self._apply_on_replica)
            if self._window.statistics:
                with backend.after(backend.progress()):
                    self._window.statistics.close(
                        update.square, update.weight, self._warnings.was_given_weights
                    )

        with writing, shadowed(self, _running=update, update_step=step, **stand_ins):
            if self._is_plain_arithmetic(update, weights):
                backend.fused(run, weights + self.variables)
            else:
                run()

    def _decayed_rate(self) -> Any:
        if not self._rate_decay:
            return self.learning_rate
        rate = ops.convert_to_tensor(self.learning_rate)
        return rate / (1 + self._rate_decay * ops.cast(self.iterations, rate.dtype))

    def _is_plain_arithmetic(self, update: Update, weights: list[Variable]) -> bool:
        """Tell whether the update runs none of the user's code, so that XLA may compile it."""
        constraints = (v.constraint for v in weights if v.constraint is not None)
        return (
            update.as_stock
            and self.gradient_transform is None
            and all(type(constraint).__module__.startswith("keras.") for constraint in constraints)
        )

    def _apply_on_replica(self) -> None:
        update = self._running
        assert update is not None
        kept = self._remember(is_overwritten)
        super().apply(self._window.gradients_for(update), update.variables)
        self._put_back(kept + update.unconstrained.pop(self._window.replicas.current(), []))

    # The stages of the stock `apply`. It has undone the loss scaling by now.

    def _backend_apply_gradients(self, gradients: list[Tensor], variables: list[Variable]) -> None:
        """Apply `gradient_transform`, and then Keras's clipping, weight decay, rule and EMA."""
        writing: AbstractContextManager[Any] = nullcontext()
        if self.gradient_transform is not None:
            gradients = self._transformed(self.gradient_transform, gradients, variables)
            if self._running and self._window.replicas.count == 1:
                writing = self._writing(self._running, *gradients)
        with writing:
            super()._backend_apply_gradients(gradients, variables)
        if self._running:  # the constraints come next
            kept = self._remember(lambda variable: variable.constraint is not None)
            self._running.unconstrained[self._window.replicas.current()] = kept

    def _transformed(
        self, transform: GradientTransform, gradients: list[Tensor], variables: list[Variable]
    ) -> list[Tensor]:
        with _refusing_assignments(kept=self._window.targets + self.variables):
            result = transform(list(gradients), list(map(weight_for, variables)))
        source = "The result of `gradient_transform`"
        if not isinstance(result, list | tuple) or any(gradient is None for gradient in result):
            raise ValueError(f"{source} must be a list of tensors. Received: {result!r}")
        checked = checked_gradients(result, variables, source)
        return [ops.cast(g, variable.dtype) for g, variable in zip(checked, variables, strict=True)]

    def _get_current_learning_rate(self) -> Any:
        return self._running.rate if self._running else super()._get_current_learning_rate()

    def _clip_gradients(self, gradients: list[Tensor]) -> Any:
        """Put `global_clipnorm` into a late division. Keras's would copy all gradients."""
        update = self._running
        if not (update and update.clips_late) or update.divisor is None:
            return super()._clip_gradients(gradients)
        norm = backend.cast(ops.sqrt(ops.sum(backend.squares(gradients))), self._window.dtype)
        # As in Keras, an infinite norm gives NaN.
        update.divisor = backend.xp.maximum(update.divisor, norm / self.global_clipnorm) + 0 * norm
        return gradients

    def _parted(self, variables: list[Variable]) -> tuple[list[int], list[int]]:
        """Return the indices of the variables whose state is as Keras has it, and of the others."""
        stored = self._storage.weights if self._storage and self._running else None
        if not stored:
            return list(range(len(variables))), []
        pairs = list(enumerate(compat.positions(self, variables)))
        return [n for n, i in pairs if i not in stored], [n for n, i in pairs if i in stored]

    def _apply_weight_decay(self, variables: list[Variable]) -> None:
        decays = self.weight_decay is not None or hasattr(self, "adam_weight_decay")
        if not decays and self._running and self._running.as_stock:
            return
        plain, stored = ([variables[n] for n in part] for part in self._parted(variables))
        ids = set(map(id, plain))
        kept = self._remember(lambda variable: id(variable) in ids)
        if decays:
            self._note_write()
        if plain:
            super()._apply_weight_decay(plain)
        self._put_back(kept)
        for position in compat.positions(self, stored):
            self._decay_stored(position)

    def _decay_stored(self, position: int) -> None:
        storage, update, rule = self._storage, self._running, rule_of(type(self))
        assert storage and update
        decay = super()._apply_weight_decay
        stored, weight = storage.weights[position], self._window.targets[position]
        storage.run(
            partial(compat.decay_weight, decay, partial(StandIn, stored=stored), weight),
            [stored],
            is_elementwise=update.as_stock and is_elementwise(rule),
            guard=update.guards.get(position),
        )

    def _backend_update_step(
        self, gradients: list[Tensor], variables: list[Variable], rate: Tensor
    ) -> None:
        update = self._running
        if update and (kernel := update.kernel):

            def step(gradient: Tensor, variable: Variable) -> None:
                kernel(self, [gradient], [variable], rate, update.divisor)

            self._note_write()
            plain, stored = self._parted(variables)
            if plain:
                pairs = ([group[n] for n in plain] for group in (gradients, variables))
                kernel(self, *pairs, rate, update.divisor)
            for n in stored:
                self._step(step, variables[n], gradients[n])
        elif update and isinstance(window := self._window, MomentWindow):
            for position, variable in zip(update.positions, update.variables, strict=True):
                self._step(partial(window.step_from_moments, position, rate), variable)
        else:
            # TensorFlow's stage needs real variables, and `_step` puts the stand-ins back.
            given = map(weight_for, variables) if compat.STAGES_UNWRAP else variables
            super()._backend_update_step(gradients, list(given), rate)
        self._note_write()

    def _update_model_variables_moving_average(self, variables: list[Variable]) -> None:
        advance, storage = super()._update_model_variables_moving_average, self._storage
        if not (storage and storage.is_open):
            advance(variables)
            return
        for i, average in enumerate(compat.averages(self)):
            with shadowed(self, **{compat.AVERAGES: [average]}):
                if i not in storage.averages:
                    advance([variables[i]])
                    continue
                stand_in = StandIn(self._window.targets[i], stored := storage.weights[i])
                step = partial(advance, [stand_in])
                storage.run(step, [storage.averages[i]], [stored], is_elementwise=True)

    def _all_reduce_sum_gradients(self, pairs: Any) -> Any:
        return pairs  # TensorFlow's replicas were summed before the clipping

    def _overwrite_model_variables_with_average_value(self, variables: list[Variable]) -> None:
        averages = compat.averages(self)
        is_whole = len(variables) == len(averages) and all(a is not None for a in averages)
        storage = self._storage
        if is_whole and not storage and not self._window.replicas.is_running_one():
            super()._overwrite_model_variables_with_average_value(variables)
            return
        # Keras's own fails if a layer was frozen since the build, has float8 scales, or, before
        # 3.16, is on a replica.
        for variable, i in zip(variables, compat.positions(self, variables), strict=True):
            if storage and i in storage.averages:
                storage.take_average(i)
            elif averages[i] is not None:
                variable.assign(backend.snapshot(averages[i]))

    @property
    def _model_variables_moving_average(self) -> Any:
        if compat.AVERAGES not in vars(self):
            raise AttributeError(compat.AVERAGES)
        averages = vars(self)[compat.AVERAGES]
        if self._storage and not (self._running or self._storage.is_open):
            averages = self._storage.as_in_stock(averages)
        # Keras's average is all zeros until the first update, so `SwapEMAWeights` would wipe
        # the model.
        if self.built and not self._running and backend.known(self.iterations) == 0:
            for average, variable in zip(averages, self._window.targets, strict=True):
                if average is not None:
                    average.assign(backend.snapshot(variable))
        return averages

    @_model_variables_moving_average.setter
    def _model_variables_moving_average(self, averages: Any) -> None:
        self.__dict__[compat.AVERAGES] = averages

    # Until its first write, an update that fails can be made again.

    def _writing(self, update: Update, *inputs: Any) -> AbstractContextManager[Any]:
        """In a TensorFlow graph, mark the window as half updated before this scope's writes."""
        if not backend.is_deferred():
            return nullcontext()
        return self._window.pending_count.holding(mark(Fault.PARTIAL_UPDATE, update.count), *inputs)

    def _note_write(self) -> None:
        """In eager execution, mark the window as half updated just before the first write."""
        update = self._running
        if update and not update.has_written and not backend.is_deferred():
            self._window.pending_count.holding(mark(Fault.PARTIAL_UPDATE, update.count))
            update.has_written = True

    def assign(self, variable: Variable, value: Operand) -> None:
        self._assigner("assign", variable)(value)

    def assign_add(self, variable: Variable, value: Operand) -> None:
        self._assigner("assign_add", variable)(value)

    def assign_sub(self, variable: Variable, value: Operand) -> None:
        self._assigner("assign_sub", variable)(value)

    def _assigner(self, method: str, variable: Variable) -> Callable[[Operand], Any]:
        """Return the stock method, or a view's own. TensorFlow's would reach past a view."""
        self._note_write()
        if self._storage and self._storage.is_open:
            variable = self._storage.operand_for(variable)
        if isinstance(variable, View):
            return getattr(variable, method)
        return partial(getattr(super(), method), variable)

    # One variable's step. One to which the window gave no gradient is left alone, with its moments.

    def _watched_step(
        self, step: Callable[..., None], gradient: Tensor, variable: Variable, rate: Tensor
    ) -> None:
        assert self._running is not None
        divisor = self._running.divisor

        def divided(gradient: Tensor, variable: Variable) -> None:
            if divisor is not None:
                [gradient] = backend.divide([gradient], divisor)
            step(gradient, variable, rate)

        self._step(divided, variable, gradient)
        self._note_write()  # a third party's rule may write without `self.assign`

    def _step(self, step: Callable[..., None], variable: Variable, *gradient: Tensor) -> None:
        """Call `step(*gradient, variable)`, on float32 views if the variable's state is stored."""
        update, storage = self._running, self._storage
        [position] = compat.positions(self, [variable])
        assert update is not None
        guard = update.guards.get(position)
        if not (storage and position in storage.weights):
            self._guarded(partial(step, *gradient, variable), guard)
            return
        self._note_write()
        stand_in = StandIn(weight_for(variable), stored := storage.weights[position])
        if not update.as_stock:  # it may assign in a branch, or to the state of other weights
            operand = stand_in if has_16_bits(stand_in.weight) else variable
            self._guarded(partial(step, *gradient, operand), guard)
            storage.release(position)
            return
        in_slices = is_elementwise(rule_of(type(self)))
        changed = [stored, *storage.moments[position]]
        run = partial(storage.run, lambda *part: step(*part, stand_in), changed, (), gradient)
        # The others have further state, such as Adafactor's factors, which needs the guard too.
        self._guarded(
            partial(run, is_elementwise=in_slices, guard=guard), None if in_slices else guard
        )

    def _guarded(self, step: Callable[[], None], guard: Tensor | None) -> None:
        if guard is None:
            step()
        else:
            backend.guard(guard, step, self if self._running and self._running.as_stock else None)

    def _remember(self, wanted: Callable[[Variable], bool]) -> Kept:
        """Copy the wanted guarded variables before a stage of Keras's that changes all of them."""
        guards = self._running.guards if self._running else {}
        targets = self._storage.operands if self._storage else self._window.targets
        return [
            (targets[i], guard, backend.snapshot(targets[i]))
            for i, guard in guards.items()
            if wanted(targets[i])
        ]

    def _put_back(self, kept: Kept) -> None:
        """Undo that stage for each variable that turns out to have had no gradient."""
        for variable, guard, value in kept:
            variable.assign(ops.where(guard, backend.snapshot(variable), value))


@contextmanager
def _refusing_assignments(kept: Sequence[Variable]) -> Iterator[None]:
    """Raise at an assignment to a variable outside `kept`, which a stateless call would drop."""
    scope = compat.stateless_scope()
    if scope is None:
        yield
        return
    ids = set(map(id, kept))

    def checked(assign: Callable[..., None], update: tuple[Variable, Tensor]) -> None:
        if id(update[0]) not in ids:
            raise ValueError(
                f"`gradient_transform` assigns to '{name_of(update[0])}', which a stateless step, "
                "such as JAX's, would drop. Keep its state in a variable from "
                "`optimizer.add_variable`, and derive a seed from `optimizer.iterations`."
            )
        assign(update)

    with shadowed(scope, add_update=partial(checked, scope.add_update)):
        yield
