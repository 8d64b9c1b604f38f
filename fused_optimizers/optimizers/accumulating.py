"""`Accumulating`: the optimizer interface around the window."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, wraps
from typing import Any, Self, TypeVar, cast

import keras
import numpy as np

from .. import compat
from ..backends import backend
from ..backends.base.optimizer import Function
from ..core import arguments
from ..core.buffer import BufferWindow
from ..core.checks import WindowWarnings, checked_gradients, checked_weight
from ..core.interruption import Interruption
from ..core.moments import MomentWindow, with_buffer
from ..core.rules import rule_of, stock_rules
from ..core.statistics import Statistics
from ..core.update import Updating
from ..core.window import Update
from ..protocols import Optimizer, Tensor, Variable
from ..saving import exclusions, stock
from ..saving.state import State

StatelessResult = tuple[list[Tensor], list[Tensor]]


def _call(method: Function) -> Function:
    """Decorate a method that reads or changes the window: one thread runs it at a time."""

    @wraps(method)
    def call(self: "Accumulating", *arguments: Any, **keywords: Any) -> Any:
        with self._window.replicas.lock:
            result = method(self, *arguments, **keywords)
            backend.unshare(self._window.targets + self.variables)
            return result

    return backend.entry(cast(Function, call))


class Accumulating(Updating):
    """Makes the optimizer that follows it in a class's bases accumulate gradients.

    ```python
    class MineAccumulated(Accumulating, Mine):
        pass

    model.compile(MineAccumulated(8, learning_rate=1e-3), loss="mse")
    ```

    Each `apply` adds one micro-batch to the window. When the window is full, the optimizer
    makes one update from its mean gradient. Clipping, weight decay, the moments, the schedule,
    EMA, constraints and `iterations` act once per update.

    Args:
        accumulation_steps: k, the number of micro-batches in a window. An integer >= 1.
        *args: The optimizer's own arguments, with its own defaults. So are `**kwargs`.
        reduction: `"mean"`, or `"sum"` for a loss that sums over its rows. In `fit`, a summed
            loss is summed with either.
        skip_nonfinite: Give weight zero to a micro-batch with NaN or inf in any gradient, and
            count it in `skipped_steps`.
        track_statistics: Keep `gradient_norm` and `noise_scale`. It changes no weight.
        gradient_transform: A function from `(gradients, variables)` to gradients. It runs once
            per update, before clipping.
        buffer: If `False`, add to the optimizer's moments and keep no gradient buffer. That
            is exact for SGD with momentum. For Adam and AdamW it is another rule: see
            `AdamAccumulated`. Other optimizers refuse it.
        state_bits: 32, or 8 to store the moments of large variables in 8 bits. That saves 6 bytes
            a weight with Adam, and changes the result a little.
        carry_over: If `True`, `fit` leaves the last window open where the data end, and the next
            epoch fills it. So does the next `fit`, if one was interrupted. By default, `fit`
            applies the first of these windows and drops the second.
        lr: Older spelling of `learning_rate`.
        gradient_accumulation_steps: Keras's spelling of `accumulation_steps`.
        decay: Divide the rate by `1 + decay * updates`, as Keras 2 did.
    """

    built: bool
    # Keras lists the attributes before `__init__` has set this.
    _loss_sums = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.__mro__.index(rule_of(cls)) < cls.__mro__.index(Accumulating):
            raise TypeError(
                "`Accumulating` must come first among the bases: "
                f"`class {cls.__name__}(Accumulating, {rule_of(cls).__name__})`."
            )

    def __init__(
        self,
        accumulation_steps: int | None = None,
        *args: Any,
        reduction: str = "mean",
        skip_nonfinite: bool = False,
        track_statistics: bool = False,
        gradient_transform: arguments.GradientTransform | None = None,
        buffer: bool = True,
        carry_over: bool = False,
        state_bits: int = 32,
        gradient_accumulation_steps: int | None = None,
        **kwargs: Any,
    ) -> None:
        rule = rule_of(type(self))
        if rule is keras.optimizers.Optimizer:
            raise TypeError(
                "`Accumulating` needs an optimizer beside it: `class Mine(Accumulating, Adam)`."
            )
        steps = arguments.resolve_steps(accumulation_steps, gradient_accumulation_steps)
        # Two keys that only `get_config` writes.
        saved_exclusions = kwargs.pop("weight_decay_exclusions", None)
        was_counted = kwargs.pop("weighed", False) == "count"
        # A third-party rule keeps an `lr` or `decay` that is its own.
        parameters = inspect.signature(rule).parameters
        decay = None if "decay" in parameters else kwargs.pop("decay", None)
        if "lr" not in parameters:
            arguments.resolve_rate(kwargs)
        if rule in stock_rules().values():
            if kwargs.get("epsilon", 0) is None:
                kwargs["epsilon"] = keras.config.epsilon()
            arguments.check_values(kwargs, rule.__name__)
        arguments.check_values({"decay": decay, "skip_nonfinite": skip_nonfinite, "buffer": buffer})
        arguments.check_values({"track_statistics": track_statistics, "carry_over": carry_over})
        arguments.check_values({"reduction": reduction, "gradient_transform": gradient_transform})
        arguments.check_values({"state_bits": state_bits})

        super().__init__(*args, **kwargs)
        self._state_bits = int(state_bits)
        self.reduction = reduction
        self.carry_over = bool(carry_over)
        self.skip_nonfinite = bool(skip_nonfinite)
        self.gradient_transform = gradient_transform
        self._rate_decay = float(decay or 0)
        self._exclusions = exclusions.Exclusions(self, saved_exclusions)
        self._window = (BufferWindow if buffer else MomentWindow)(self, steps)
        self._warnings = WindowWarnings(self._window, was_counted)
        self._interruption = Interruption(self._window)
        compat.require_hooks()
        self._state = State(self, self._window, steps, bool(track_statistics))

    @_call
    def build(self, variables: Iterable[Variable]) -> None:
        """Make the state for `variables`, and fill it from a checkpoint loaded before."""
        if self.built:
            return
        variables = list(variables)
        self._window.check_variables(variables)

        def build() -> None:
            with backend.building():
                self._exclusions.before_build(variables)
                with self._window.undoing_a_failed_build():
                    self._build_rule(variables)
                    self._window.build(variables)
                self.built = True
                self._state.after_build()

        self._window.replicas.together(build)

    def _build_rule(self, variables: list[Variable]) -> None:
        """Run the stock `build`. It runs once, where each replica calls our own."""
        super().build(variables)

    # The window

    @_call
    def apply(
        self,
        grads: Sequence[Tensor | None],
        trainable_variables: Iterable[Variable] | None = None,
        *,
        weight: Any = None,
    ) -> None:
        """Add one micro-batch, and update if the window is then full.

        Args:
            grads: One gradient per variable. `None` counts as zero.
            trainable_variables: By default, those that the optimizer was built on. One that is
                left out counts as having the gradient `None`.
            weight: The micro-batch's share of the window, such as its number of rows or tokens;
                1 by default. A negative or non-finite weight raises. Inside a trace, which
                cannot raise, it counts as zero.
        """
        self._add(self._window.apply, grads, trainable_variables, weight)

    @_call
    def accumulate(
        self,
        grads: Sequence[Tensor | None],
        trainable_variables: Iterable[Variable] | None = None,
        *,
        weight: Any = None,
    ) -> None:
        """Add one micro-batch as `apply` does, but never update."""
        self._add(self._window.accumulate, grads, trainable_variables, weight)

    @_call
    def flush(self) -> None:
        """Update from the open window, however short. Does nothing if it is empty."""
        if self.built:
            self._window.flush()
        else:
            self._state.require_nothing_waiting("flush()")

    @_call
    def discard(self) -> None:
        """Drop the open window."""
        self._window.discard()
        self._interruption.forget()

    def _add(
        self,
        add: Callable[[list[Tensor | None], Any], None],
        grads: Sequence[Tensor | None],
        variables: Iterable[Variable] | None,
        weight: Any,
    ) -> None:
        """Check a micro-batch, and hand it to `add` with a gradient for each built variable."""
        grads = list(grads)
        variables = None if variables is None else list(variables)
        if not grads and not variables:  # no micro-batch at all, as in Keras
            return
        if variables is None:
            self._require_built("pass `grads` without their variables")
            variables = compat.model_variables(self)
        grads = checked_gradients(grads, variables)
        source = self._window.weight_source()
        weight = checked_weight(source() if source and weight is None else weight)
        self._window.replicas.check_context()
        if len({compat.variable_key(self, v) for v in variables}) < len(variables):
            raise ValueError("A variable is listed twice in one call. Sum its gradients first.")
        if not self.built:
            self.build(variables)
        given = dict(zip(compat.positions(self, variables), grads, strict=True))
        self._warnings.on_micro_batch(given, weight is not None, self._state.chosen_steps)
        add([given.get(i) for i in range(len(self._window.targets))], weight)

    def _run_update(self, update: Update) -> None:
        self._warnings.on_update()
        super()._run_update(update)

    def _require_built(self, purpose: str) -> None:
        if not self.built:
            raise ValueError(
                f"The optimizer must be built to {purpose}. "
                "Call `optimizer.build(trainable_variables)` first."
            )

    @property
    def accumulation_steps(self) -> int:
        """k. Assigning it needs no retrace, and keeps the open window."""
        steps = backend.known(self._window.steps)
        if steps is None:
            raise AttributeError(
                "`accumulation_steps` is an int, so it is not available in a trace. Inside `fit` "
                "on JAX, reach the optimizer through the callback's `self.model`."
            )
        return int(steps)

    @accumulation_steps.setter
    @_call
    def accumulation_steps(self, steps: int) -> None:
        steps = arguments.check_steps(steps)
        if steps != self.accumulation_steps:
            self._window.resize(steps)
        self._state.chosen_steps = steps

    @property
    def reduction(self) -> str:
        """The argument, or `"sum"` once this is the optimizer of a model whose loss is a sum."""
        return "sum" if self._loss_sums else self._reduction

    @reduction.setter
    def reduction(self, reduction: str) -> None:
        self._reduction = reduction

    @property
    def state_bits(self) -> int:
        """32 or 8. To change it, use `accumulated`."""
        return self._state_bits

    @property
    def gradient_accumulation_steps(self) -> int | None:
        """`None`, which keeps Keras's own accumulation off. Assigning it sets k."""
        return None

    @gradient_accumulation_steps.setter
    def gradient_accumulation_steps(self, steps: int | None) -> None:
        if steps is not None:  # which is "not given", as in the constructor
            self.accumulation_steps = arguments.resolve_steps(None, steps)

    @property
    def pending_steps(self) -> Tensor:
        """The number of micro-batches in the open window, as a scalar tensor."""
        with backend.counter_scope():
            return keras.ops.convert_to_tensor(self._window.pending_count.value())

    @property
    def skipped_steps(self) -> Tensor:
        """The number of micro-batches dropped as not finite, as a scalar tensor."""
        return backend.snapshot(self._window.skipped)

    @property
    def track_statistics(self) -> bool:
        return bool(getattr(self, "_window", None) and self._window.statistics)

    @property
    def gradient_norm(self) -> Tensor:
        """The global norm of the last update's gradient, before any transform and clipping.

        A scalar tensor, which is NaN before the first update. It needs `track_statistics=True`.
        """
        return self._statistics("gradient_norm").gradient_norm()

    @property
    def noise_scale(self) -> Tensor:
        """The batch size beyond which a larger one helps little (arXiv 1812.06162).

        A scalar tensor, averaged over about 50 updates. It counts micro-batches; or rows or
        tokens with `weight=`, `weigh_batches` or `split_batches`. It is NaN until a window has held
        two, and infinite while the noise hides the signal. It needs `track_statistics=True`.
        """
        return self._statistics("noise_scale").noise_scale()

    def _statistics(self, name: str) -> Statistics:
        if self._window.statistics is None:
            raise AttributeError(
                f"`{name}` is kept only by an optimizer that was made with `track_statistics=True`."
            )
        return self._window.statistics

    @property
    def accumulated_gradients(self) -> list[Tensor]:
        """What `flush()` would apply, before `gradient_transform` and clipping.

        One tensor per variable, which is zero for a variable that has no gradient yet.
        """
        window = with_buffer(self._window, "`accumulated_gradients`")
        self._require_built("have `accumulated_gradients`")
        with window.replicas.lock:
            return window.gradients()

    @property
    def lr(self) -> Any:
        """Older spelling of `learning_rate`."""
        return self.learning_rate

    @lr.setter
    def lr(self, rate: Any) -> None:
        self.learning_rate = rate

    def __dir__(self) -> list[str]:
        # Saving reads every attribute that is listed, and these two pass over the whole model.
        hidden = ["accumulated_gradients", compat.AVERAGES]
        hidden += [] if self.track_statistics else ["gradient_norm", "noise_scale"]
        return [name for name in super().__dir__() if name not in hidden]

    # Stateless forms. Each returns (trainable_variables, optimizer_variables), as Keras's does.

    def stateless_apply(
        self,
        optimizer_variables: Sequence[Tensor],
        grads: Sequence[Tensor | None],
        trainable_variables: Sequence[Tensor],
        *,
        weight: Any = None,
    ) -> StatelessResult:
        """`apply` on values. Returns the new `(trainable_variables, optimizer_variables)`."""
        return self._stateless(
            lambda: self.apply(grads, weight=weight), optimizer_variables, trainable_variables
        )

    def stateless_accumulate(
        self,
        optimizer_variables: Sequence[Tensor],
        grads: Sequence[Tensor | None],
        trainable_variables: Sequence[Tensor],
        *,
        weight: Any = None,
    ) -> StatelessResult:
        """`accumulate` on values. Returns the new `(trainable_variables, optimizer_variables)`."""
        return self._stateless(
            lambda: self.accumulate(grads, weight=weight), optimizer_variables, trainable_variables
        )

    def stateless_flush(
        self, optimizer_variables: Sequence[Tensor], trainable_variables: Sequence[Tensor]
    ) -> StatelessResult:
        """`flush` on values. Returns the new `(trainable_variables, optimizer_variables)`."""
        return self._stateless(self.flush, optimizer_variables, trainable_variables)

    def stateless_discard(
        self, optimizer_variables: Sequence[Tensor], trainable_variables: Sequence[Tensor]
    ) -> StatelessResult:
        """`discard` on values. Returns the new `(trainable_variables, optimizer_variables)`."""
        return self._stateless(self.discard, optimizer_variables, trainable_variables)

    def _stateless(
        self, call: Callable[[], None], state: Sequence[Tensor], weights: Sequence[Tensor]
    ) -> StatelessResult:
        values = backend.stateless_inputs([*weights, *state])
        self._require_built("be called without state")
        targets, own = self._window.targets, self.variables
        if (len(weights), len(state)) != (len(targets), len(own)):
            raise ValueError(
                f"The optimizer was built on {len(targets)} trainable variables and has "
                f"{len(own)} of its own. If layers were frozen or unfrozen since, compile with a "
                f"new optimizer. Received: {len(weights)} `trainable_variables` and "
                f"{len(state)} `optimizer_variables`"
            )
        with keras.StatelessScope(list(zip(targets + own, values, strict=True))) as scope:
            call()
        return list(map(scope.get_current_value, targets)), list(map(scope.get_current_value, own))

    # The end of `fit`

    @_call
    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        """Put the EMA, if any, into the weights."""
        finalize = partial(super().finalize_variable_values, var_list)
        if not self.use_ema:
            finalize()
        elif self.built:  # before the first update there is no average
            backend.when(backend.snapshot(self.iterations) > 0, finalize, var_list)

    # Saving

    @_call
    def get_weights(self) -> list[np.ndarray]:
        """Return a copy of all state, in the order of `variables`."""
        return list(self._state.arrays())

    @_call
    def set_weights(self, weights: Sequence[Any]) -> None:
        """Restore what `get_weights` gave. State that does not fit raises and changes nothing."""
        self._state.restore(weights)
        self._note_loaded()

    @_call
    def save_own_variables(self, store: Any) -> None:
        self._state.save(store)

    @_call
    def load_own_variables(self, store: Any) -> None:
        if self._state.load(store):
            self._note_loaded()

    def _note_loaded(self) -> None:
        self._warnings.count_updates_from(int(self.iterations.numpy()))
        self._interruption.forget()

    def to_stock(self) -> Optimizer:
        """Return the stock optimizer with these settings and this state, already built.

        Its checkpoints open without this package. Raises if a window is open.
        """
        self._state.require_nothing_waiting("to_stock()")
        return stock.to_stock(self._window, self._rate_decay, super().get_config)

    def get_config(self) -> dict[str, Any]:
        config = dict(super().get_config())
        config.pop("gradient_accumulation_steps", None)
        config.update(
            accumulation_steps=self.accumulation_steps,
            reduction=self._reduction,
            skip_nonfinite=self.skip_nonfinite,
            gradient_transform=keras.saving.serialize_keras_object(self.gradient_transform),
            buffer=self._window.has_buffer,
        )
        optional = {
            "decay": self._rate_decay,
            "track_statistics": self.track_statistics,
            "weight_decay_exclusions": self._exclusions.get_config(),
            "carry_over": self.carry_over,
            "state_bits": self.state_bits != 32 and self.state_bits,
            "weighed": self._warnings.is_counted and "count",
        }
        return config | {key: value for key, value in optional.items() if value}

    @classmethod
    def from_config(
        cls, config: Mapping[str, Any], custom_objects: dict[str, Any] | None = None
    ) -> Self:
        config = dict(arguments.plain(config))
        for key in ("gradient_transform", "lr"):
            if isinstance(config.get(key), dict):
                config[key] = keras.saving.deserialize_keras_object(config[key], custom_objects)
        extra = () if custom_objects is None else (custom_objects,)
        optimizer: Self = super().from_config(config, *extra)
        return optimizer


Dedicated = TypeVar("Dedicated", bound=type[Accumulating])

# The dedicated class of each stock class.
CLASSES: dict[type, type[Accumulating]] = {}


def dedicated(cls: Dedicated) -> Dedicated:
    """Register `cls` for loading, and complete its docstring with the shared arguments."""
    rule = rule_of(cls)
    CLASSES[rule] = cls
    keras.saving.register_keras_serializable("fused_optimizers")(cls)
    # A config written by hand has the bare name.
    keras.saving.get_custom_objects().setdefault(cls.__name__, cls)
    if cls.__doc__ and Accumulating.__doc__:
        shared = inspect.cleandoc(Accumulating.__doc__).partition("Args:")[2]
        shared = shared.replace(
            "The optimizer's own arguments", f"The arguments of {rule.__name__}"
        )
        cls.__doc__ = f"{inspect.cleandoc(cls.__doc__)}\n\nArgs:{shared}"
    return cls
