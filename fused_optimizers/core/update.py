"""Makes one update with the stock optimizer's own `apply`, and overrides a few of its stages."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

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
from .residuals import Residuals, has_16_bits
from .rules import Mixin, rule_of, updates_as_stock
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
    # Only an optimizer that was built on 16-bit weights has them.
    _residuals: Residuals | None = None

    # The rule is built on float32 stand-ins for 16-bit weights, and updates those.

    def build(self, variables: Sequence[Variable]) -> None:
        self._residuals = None  # a build that failed may have left some
        if not any(has_16_bits(v) and not is_overwritten(v) for v in variables):
            super().build(variables)
            return
        self._residuals = Residuals(self, variables)
        with self._residuals.building():
            super().build(list(self._residuals.operands))

    def __setattr__(self, name: str, value: Any) -> None:
        # Callbacks and TensorFlow's checkpoints reach the model's weights through this list.
        if name == compat.MODEL_VARIABLES and self._residuals:
            value = list(map(self._residuals.weight_for, value))
        super().__setattr__(name, value)

    def _var_key(self, variable: Variable) -> Any:
        key = super()._var_key(variable)
        return self._residuals.keys.get(key, key) if self._residuals else key

    def add_variable_from_reference(
        self, reference_variable: Variable, *arguments: Any, **keywords: Any
    ) -> Variable:
        """Add state as Keras does, but in float32 if the reference is a 16-bit weight."""
        if self._residuals:
            reference_variable = self._residuals.operand_for(reference_variable)
        return super().add_variable_from_reference(reference_variable, *arguments, **keywords)

    def _run_update(self, update: Update) -> None:
        replicas, weights = self._window.replicas, update.variables
        stand_ins = {}
        if self._residuals:
            update.variables = list(map(self._residuals.operand_for, weights))
            stand_ins[compat.MODEL_VARIABLES] = self._residuals.operands
        update.as_stock = updates_as_stock(type(self))
        if update.rate is None:  # once, and outside the compilation below, which may refuse it
            update.rate = self._decayed_rate()
        if update.as_stock and not update.guards and self._window.has_buffer:
            update.kernel = backend.kernel(rule_of(type(self)))
        # We wrap the bound method, since an override would miss a subclass's own `update_step`.
        step = partial(self._watched_step, self.update_step)
        can_fail_unwritten = self.gradient_transform is not None and replicas.count == 1
        writing = nullcontext() if can_fail_unwritten else self._writing(update, update.rate)

        def run() -> None:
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
        with self._residuals.updating() if self._residuals else nullcontext():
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
        weights = map(self._residuals.weight_for, variables) if self._residuals else variables
        with _refusing_assignments(kept=self._window.targets + self.variables):
            result = transform(list(gradients), list(weights))
        source = "The result of `gradient_transform`"
        if not isinstance(result, list | tuple) or any(gradient is None for gradient in result):
            raise ValueError(f"{source} must be a list of tensors. Received: {result!r}")
        checked = checked_gradients(result, variables, source)
        return [ops.cast(g, variable.dtype) for g, variable in zip(checked, variables, strict=True)]

    def _get_current_learning_rate(self) -> Any:
        return self._running.rate if self._running else super()._get_current_learning_rate()

    def _apply_weight_decay(self, variables: list[Variable]) -> None:
        decays = self.weight_decay is not None or hasattr(self, "adam_weight_decay")
        kept = self._remember(lambda _: decays or not (self._running and self._running.as_stock))
        if decays:
            self._note_write()
        super()._apply_weight_decay(variables)
        self._put_back(kept)

    def _backend_update_step(
        self, gradients: list[Tensor], variables: list[Variable], rate: Tensor
    ) -> None:
        update = self._running
        if update and update.kernel:
            self._note_write()
            update.kernel(self, gradients, variables, rate, update.divisor)
        elif update and isinstance(self._window, MomentWindow):
            for position, variable in zip(update.positions, update.variables, strict=True):
                step = partial(self._window.step_from_moments, position, variable, rate)
                self._guarded(step, update.guards.get(position))
        else:
            super()._backend_update_step(gradients, variables, rate)
        self._note_write()

    def _all_reduce_sum_gradients(self, pairs: Any) -> Any:
        return pairs  # TensorFlow's replicas were summed before the clipping

    def _overwrite_model_variables_with_average_value(self, variables: list[Variable]) -> None:
        averages = compat.averages(self)
        is_whole = len(variables) == len(averages) and all(a is not None for a in averages)
        residuals = None if self._running else self._residuals
        if is_whole and not residuals and not self._window.replicas.is_running_one():
            super()._overwrite_model_variables_with_average_value(variables)
            return
        # Keras's own fails if a layer was frozen since the build, has float8 scales, or, before
        # 3.16, is on a replica.
        for variable, i in zip(variables, compat.positions(self, variables), strict=True):
            if residuals and residuals.operands[i] is not self._window.targets[i]:
                residuals.take_average(i)
            elif averages[i] is not None:
                variable.assign(backend.snapshot(averages[i]))

    @property
    def _model_variables_moving_average(self) -> Any:
        if compat.AVERAGES not in vars(self):
            raise AttributeError(compat.AVERAGES)
        averages = vars(self)[compat.AVERAGES]
        if self._residuals and not self._running:
            averages = self._residuals.as_in_stock(averages)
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
        self._note_write()
        super().assign(variable, value)

    def assign_add(self, variable: Variable, value: Operand) -> None:
        self._note_write()
        super().assign_add(variable, value)

    def assign_sub(self, variable: Variable, value: Operand) -> None:
        self._note_write()
        super().assign_sub(variable, value)

    # Guards: a variable to which the window gave no gradient is left alone, with its moments.

    def _watched_step(
        self, step: Callable[..., None], gradient: Tensor, variable: Variable, rate: Tensor
    ) -> None:
        update, [position] = self._running, compat.positions(self, [variable])
        assert update is not None
        self._guarded(lambda: step(gradient, variable, rate), update.guards.get(position))
        self._note_write()  # a third party's rule may write without `self.assign`

    def _guarded(self, step: Callable[[], None], guard: Tensor | None) -> None:
        if guard is None:
            step()
        else:
            backend.guard(guard, step, self if self._running and self._running.as_stock else None)

    def _remember(self, wanted: Callable[[Variable], bool]) -> Kept:
        """Copy the wanted guarded variables before a stage of Keras's that changes all of them."""
        guards = self._running.guards if self._running else {}
        targets = self._residuals.operands if self._residuals else self._window.targets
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
