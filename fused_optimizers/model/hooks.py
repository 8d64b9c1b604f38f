"""Put lasting hooks on a model, and take them off. `weigh_batches` asks for them by hand.

They are attributes of the instance, so they precede the methods of any subclass:

- `train_step`, and under a split `test_step` and `predict_step` too, run the step weighed or split.
- `make_train_function` and its two siblings compile those steps, through the splitter, if any.
- `_symbolic_build`, under a split, builds the loss and the metrics from a micro-batch's shapes.
- `set_state_tree`, `save_own_variables` and `load_own_variables` keep state that Keras would lose.

All other hooks last for one step, and end with a `with` block: see `shadowing`.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any, Protocol

import keras

from .. import compat
from ..backends import Runner, backend, devices
from ..backends.base.tensors import dtype_of, map_rows
from ..core.moments import FOR_WEIGHTS, with_buffer
from ..core.window import Window
from ..optimizers.accumulating import Accumulating
from ..optimizers.conversion import find_all
from ..protocols import Model
from ..saving import lora, model_loading
from ..shadowing import Installer, Wanted
from . import fitting, loss_terms, overflow
from .counting import Count, Counter, UnaskedCounter, check_count
from .inexactness import LOST_COUNT, OWN_STEP, Inexactness
from .step import WeighedStep, has_logs, prepare_logs

STEPS = ("train_step", "test_step", "predict_step")
_ATTRIBUTE = "_fused_optimizers_hooks"


class StepSplitter(Protocol):
    options: Any

    @property
    def size(self) -> int | None: ...
    def compiled(self, name: str, make: Callable[[], Any]) -> Any: ...
    def run(self, name: str, step: Callable[..., Any], arguments: tuple[Any, ...]) -> Any: ...


def function_of(step: str) -> str:
    """Return the model's attribute that holds this step, compiled."""
    return step.replace("step", "function")


def hooks_of(model: Model) -> "ModelHooks | None":
    return vars(model).get(_ATTRIBUTE)


class ModelHooks:
    """Decides which lasting hooks a model has. It stays on the model as long as there are any."""

    def __init__(self, model: Model) -> None:
        self._model, self._installer = model, Installer()
        # Whether `weigh_batches` was called, and with which function.
        self.weighs = False
        self.count: Count | None = None
        # Whether Keras's own step is weighed without that call. Only a config file turns it off.
        self.weighs_unasked = True
        self.splitter: StepSplitter | None = None
        self.inexactness = Inexactness(model)
        # The model's optimizer as of the latest `compile`, if it is or wraps one of ours.
        self.optimizer: Any = None
        # The `fit` that is running.
        self.fitting: fitting.Fitting | None = None
        # Whether a step has shown that the whole loss is terms from `add_loss` that Keras sums.
        self._added_losses_sum = False
        self._scaled: overflow.Scaled = []
        self._counter: Counter | None = None

    def after_compile(self) -> None:
        self._added_losses_sum = False
        self._install()
        if ours := self._ours():  # the weights may have been loaded before
            lora.restart_zeros(lora.adapters_of(self._model), ours)

    def weigh_by(self, count: Count | None) -> None:
        _refuse_nnx()
        self.weighs, self.count = True, count
        self.split_by(self.splitter)
        self.windows()
        for optimizer in self._ours():
            optimizer._warnings.is_counted = count is not None

    def split_by(self, splitter: StepSplitter | None) -> None:
        if splitter:
            _refuse_nnx()
        self.splitter = splitter
        self._installer.install(())  # so that ours come around any wrappers of the user's
        self._install()
        for name in STEPS:  # what was traced before
            setattr(self._model, function_of(name), None)

    def _install(self) -> None:
        model, wanted = self._model, list(self._wanted())
        self._installer.install(wanted)
        vars(model)[_ATTRIBUTE] = self
        if not wanted:
            del vars(model)[_ATTRIBUTE]
        self.inexactness, self._counter = Inexactness(model), None
        self.optimizer = model.optimizer if self._ours() else None
        self._tell_optimizers()

    def _wanted(self) -> Iterator[Wanted]:
        model = self._model
        for name in self.hooked_steps:
            compat.require_hooks()
            yield model, name, partial(self._step, name)
            yield model, f"make_{function_of(name)}", partial(self._make_function, name)
        if self.splitter:
            yield model, compat.BUILD, partial(compat.build_from, model, self._for_building)
        if self._ours():
            yield from model_loading.guards(model)
        if self._ours() or self.has_own("train_step"):  # a GAN gets its optimizers later
            yield from model_loading.lora_hooks(model, partial(fitting.accumulating_in, model))

    @property
    def hooked_steps(self) -> tuple[str, ...]:
        weighs = self.weighs or (self._ours() and not compat.uses_nnx())
        return STEPS if self.splitter else STEPS[: bool(weighs)]

    def stock(self, name: str) -> Callable[..., Any]:
        """Return a step as it is without the hooks."""
        return self._installer.stock(self._model, name)

    @backend.untraced
    def has_own(self, name: str) -> bool:
        """Tell whether that step is not Keras's."""
        return getattr(self.stock(name), "__func__", None) is not getattr(keras.Model, name)

    def _step(self, name: str, stock: Callable[..., Any], *arguments: Any) -> Any:
        def run(*arguments: Any) -> Any:
            if name == "train_step" and not self.has_own(name):
                Runner.clear_gradients(self._model)
            if self.splitter:
                return self.splitter.run(name, stock, arguments)
            with self._unsplit(arguments):
                return stock(*arguments)

        if name == "train_step" and self._scaled:
            return overflow.run(self._model, self._scaled, run, arguments)
        return run(*arguments)

    def _for_building(self, batch: Any) -> Any:
        """Return a micro-batch's shapes. On torch, Keras may run that many rows to build."""
        size = (self.splitter and self.splitter.size) or 2

        def cut(leaf: Any) -> Any:
            rows, *rest = leaf.shape
            return keras.KerasTensor((rows and min(rows, size), *rest), dtype_of(leaf))

        return map_rows(cut, batch)

    def _make_function(self, name: str, stock: Callable[..., Any], force: bool = False) -> Any:
        model, attribute = self._model, function_of(name)

        def compile_step() -> Any:
            held = getattr(model, attribute, None)
            stock(True)
            made = getattr(model, attribute)
            setattr(model, attribute, held)
            return made

        def make() -> Any:
            # JAX keeps a function's traces for as long as that lives.
            self._installer.renew(model, name)
            return Runner.compile(model, name, compile_step) if self.splitter else compile_step()

        if name == "train_step":
            self._tell_optimizers()  # which another model may have used since
        if force or getattr(model, attribute, None) is None:
            if name == "train_step":
                self.prepare_logs()
                is_declared = self.weighs or self.splitter
                if self._is_replaced() and not is_declared and self._can_weigh():
                    self.inexactness.note(OWN_STEP)  # it was assigned after `compile`
            function = self.splitter.compiled(name, make) if self.splitter else make()
            if name == "train_step" and self._ours():
                function = self._between_steps(function)
            setattr(model, attribute, Runner.keeping_state(model, function))
        return getattr(model, attribute)

    def _between_steps(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @backend.untraced
        def call(*arguments: Any) -> Any:
            self.inexactness.say()  # k may have risen since the step was traced
            result = function(*arguments)
            return self.fitting.after_step(result) if self.fitting else result

        return call

    # Weighing

    def _ours(self) -> list[Accumulating]:
        return find_all(getattr(self._model, "optimizer", None))

    def _can_weigh(self) -> bool:
        ours = self._ours()
        return bool(ours) and all(optimizer._window.has_buffer for optimizer in ours)

    def _is_replaced(self) -> bool:
        return not self._installer.is_outermost(self._model, "train_step")

    def _is_own(self) -> bool:
        """Tell whether the user's code decides what the optimizer gets."""
        is_replaced = self.has_own("train_step") or self._is_replaced()
        stock = getattr(keras.Model, "compute_loss_and_updates", None)
        return is_replaced or getattr(type(self._model), "compute_loss_and_updates", None) != stock

    @property
    def is_weighing(self) -> bool:
        """Whether the micro-batches of a window get weights."""
        is_wanted = self.weighs or self.splitter or (self.weighs_unasked and not self._is_own())
        return bool(is_wanted) and self._can_weigh()

    def _tell_optimizers(self) -> None:
        """Tell our optimizers whether the loss sums, and whether a loss scale may skip a step."""
        count = (self.splitter and self.splitter.options.count) or self.count
        sums = self._added_losses_sum or loss_terms.reductions_of(self._model, count) == {"sum"}
        for optimizer in self._ours():
            optimizer._loss_sums = sums and self.is_weighing
            if statistics := optimizer._window.statistics:
                statistics.has_unasked_weights = not (self.weighs or self.splitter or sums)
        self._scaled = overflow.scaled_windows(self._model)
        for window in (window for _, windows in self._scaled for window in windows):
            window.may_skip = True

    def prepare_logs(self) -> None:
        if self._ours() and (self.weighs or self.splitter or self.is_weighing):
            with devices.variable_scope(self._model):
                prepare_logs(self._model)

    def windows(self) -> list[Window]:
        """Return the windows of the latest `compile`. Raises if one cannot be weighed."""
        return [with_buffer(optimizer._window, *FOR_WEIGHTS) for optimizer in self._ours()]

    def counter(self, count: Count | None = None) -> Counter:
        """Return the counter that weighs a whole step, for the latest `compile`."""
        if not self._counter:
            model, reductions = self._model, {optimizer.reduction for optimizer in self._ours()}
            if self.weighs or self.splitter:
                count = count or self.count
                self._counter = Counter(model, count, reductions, "weigh_batches(model")
            else:
                is_sum = all(optimizer._reduction == "sum" for optimizer in self._ours())
                self._counter = UnaskedCounter(model, reductions, is_sum, self.inexactness)
        return self._counter

    def _as_sum(self) -> Counter:
        self._added_losses_sum, self._counter = True, None
        self._tell_optimizers()
        return self.counter()

    @backend.untraced
    def weighing(
        self, arguments: tuple[Any, ...], count: Count | None = None
    ) -> AbstractContextManager[Any]:
        """Return a scope for a `train_step` that is one micro-batch of the optimizer's window."""
        if not (windows := self.windows()):
            return ExitStack()
        is_own, counter = self.has_own("train_step"), self.counter(count)
        as_sum = None if is_own else self._as_sum
        step = WeighedStep(self._model, counter, windows, arguments, self.inexactness, as_sum)
        return step.begin(is_own)

    @backend.untraced
    def _unsplit(self, arguments: tuple[Any, ...]) -> AbstractContextManager[Any]:
        """Return a scope for a `train_step` that is not split."""
        with ExitStack() as stack:
            if self._can_weigh():
                stack.enter_context(self.inexactness.watching_layers())
            # On JAX, one who calls the step directly has listed its state without the logs'.
            if self.weighs or (self.is_weighing and has_logs(self._model)):
                if not self.weighs and any(o._warnings.is_counted for o in self._ours()):
                    self.inexactness.note(LOST_COUNT)
                stack.enter_context(self.weighing(arguments))
            elif self.weighs_unasked and self._can_weigh() and self._is_own():
                stack.push(self._warn_of_own_step)
            return stack.pop_all()

    @backend.untraced
    def _warn_of_own_step(self, failure: Any, *_: Any) -> None:
        """Warn after the step, since one that passes `weight=` has vouched for itself."""
        if not (failure or any(o._warnings.was_given_weights for o in self._ours())):
            self.inexactness.note(OWN_STEP)


def _refuse_nnx() -> None:
    if compat.uses_nnx():
        raise ValueError("`weigh_batches` and `split_batches` do not support Keras's NNX mode.")


def weigh_batches(model: Model, count: Count | None = None) -> None:
    """Declare what the model's loss divides by, or vouch for a `train_step` of your own.

    `fit` and `train_on_batch` weigh the micro-batches of Keras's own step without this call. With
    it they weigh those of any step, and raise where they would otherwise warn that no single
    weight is right. It lasts through a new `compile`, but is not saved with the model.

    ```python
    model.compile(AdamAccumulated(4), loss=mean_over_labelled_positions)
    weigh_batches(model, count=lambda x, y, y_pred, sample_weight: keras.ops.sum(y > 0))
    ```

    Args:
        model: A compiled model whose optimizer is, or wraps, an accumulating one.
        count: A function of `(x, y, y_pred, sample_weight)` that gives the weight, or `"sum"`
            for a loss that divides by nothing. By default it is the number of terms that the loss
            averages over: rows, unmasked positions, or the weights' sum for
            `mean_with_sample_weight`. A `train_step` of your own need not call `compute_loss` if
            a function is given; `y_pred` is then `None`.
    """
    optimizer = getattr(model, "optimizer", None)
    if not find_all(optimizer):
        raise ValueError(
            "Call `weigh_batches` after `compile`, on a model with an accumulating optimizer. "
            f"Received: a model whose optimizer is {type(optimizer).__name__}"
        )
    check_count(count)
    (hooks_of(model) or ModelHooks(model)).weigh_by(count)
