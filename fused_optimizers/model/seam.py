"""The one seam on a model: its steps, wrapped on the instance."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Protocol

import keras

from .. import compat
from ..backends import backend
from ..core.window import Window
from ..optimizers.conversion import find_all
from ..protocols import Model
from . import logs
from .counting import Count, Counter
from .frameworks.runner import map_rows
from .step import WeighedStep

STEPS = ("train_step", "test_step", "predict_step")


class Splitter(Protocol):
    count: Count | None
    whole_batch_loss: bool
    is_auto: bool

    @property
    def size(self) -> int | None: ...
    def compiled(self, name: str, step: Callable[..., Any], make: Callable[[], Any]) -> Any: ...
    def counter(self, training: bool) -> Counter: ...
    def run(self, name: str, step: Callable[..., Any], arguments: tuple[Any, ...]) -> Any: ...


def function_of(step: str) -> str:
    """The model's attribute that holds this step, compiled."""
    return step.replace("step", "function")


def seam_of(model: Model) -> "Seam | None":
    return getattr(vars(model).get("train_step"), "seam", None)


def counter_of(model: Model) -> Counter | None:
    """What weighs this model's micro-batches in training, if anything does."""
    if (seam := seam_of(model)) is None:
        return None
    if seam.splitter and not seam.splitter.whole_batch_loss:
        return seam.splitter.counter(training=True)
    return seam.counter if seam.connect() else None


class Seam:
    """Lasts as long as the model. `weigh_batches` and `split_batches` are its two entrances."""

    counter: Counter

    def __init__(self, model: Model) -> None:
        if compat.uses_nnx():
            raise ValueError("`weigh_batches` and `split_batches` do not support Keras's NNX mode.")
        self._model = model
        self._weighs = False
        self.count: Count | None = None
        self.splitter: Splitter | None = None
        self._compiled: tuple[Any, Any] = (None, None)
        self._windows: list[Window] = []
        # The steps as they are without the seam.
        self._steps: dict[str, Callable[..., Any]] = {}
        self.own_steps = {
            name
            for name in STEPS
            if name in vars(model) or getattr(type(model), name) is not getattr(keras.Model, name)
        }
        self._wrap("train_step")
        for name in STEPS:
            maker = f"make_{function_of(name)}"
            vars(model)[maker] = partial(self._make_function, name, getattr(model, maker))
        compat.around_each_build(model, self._for_building, self._make_state)

    def _holds(self, name: str) -> bool:
        return getattr(getattr(self._model, name), "seam", None) is self

    def _wrap(self, name: str) -> None:
        stock = getattr(self._model, name)
        stock = self._steps[name] = self._steps[name] if self._holds(name) else stock

        def step(*arguments: Any) -> Any:
            if self.splitter:
                return self.splitter.run(name, stock, arguments)
            with self.weighing(name, arguments):
                return stock(*arguments)

        vars(step)["seam"] = self
        vars(self._model)[name] = step

    def _make_function(self, name: str, stock: Callable[..., Any], force: bool = False) -> Any:
        model, attribute = self._model, function_of(name)
        if not self._holds(name) and not self.splitter:
            return stock(force)

        def make() -> Any:
            held = getattr(model, attribute, None)
            if self._holds(name):
                self._wrap(name)  # JAX keeps the traces of a function for as long as that lives
            stock(True)
            made = getattr(model, attribute)
            setattr(model, attribute, held)
            return made

        if force or getattr(model, attribute, None) is None:
            step = self._steps[name]
            setattr(
                model,
                attribute,
                self.splitter.compiled(name, step, make) if self.splitter else make(),
            )
        return getattr(model, attribute)

    def weigh_by(self, count: Count | None) -> None:
        self._weighs, self.count = True, count
        self.split_by(self.splitter)
        self.connect()

    def split_by(self, splitter: Splitter | None) -> None:
        self.splitter, self._compiled = splitter, (None, None)
        for name in STEPS if splitter else STEPS[:1]:
            self._wrap(name)
        for name in STEPS:  # what was traced before
            setattr(self._model, function_of(name), None)

    def connect(self) -> bool:
        """Follow the latest `compile`. Returns whether each step is weighed in the window."""
        splitter, count = self.splitter, self.count
        if splitter and splitter.whole_batch_loss and not self._weighs:
            ours = find_all(getattr(self._model, "optimizer", None))
            if all(optimizer._state.chosen_steps == 1 for optimizer in ours):
                return False
            count = splitter.count
        elif not self._weighs:
            return False
        current = (self._model.optimizer, compat.loss_trackers(self._model)[0])
        if any(new is not old for new, old in zip(current, self._compiled, strict=True)):
            windows = [optimizer._window for optimizer in find_all(self._model.optimizer)]
            for window in windows:
                window.expect_weights()
            reductions = {window.optimizer.reduction for window in windows}
            self.counter = Counter(self._model, count, reductions, "weigh_batches(model")
            self._windows, self._compiled = windows, current
        return bool(self._windows)

    def _for_building(self, batch: Any) -> Any:
        """Keras builds from shapes, and on torch it may run the model on that many rows."""
        if (splitter := self.splitter) is None:
            return batch

        def cut(leaf: Any) -> Any:
            rows, *rest = leaf.shape
            dtype = keras.backend.standardize_dtype(leaf.dtype)
            return keras.KerasTensor((rows and min(rows, splitter.size or 2), *rest), dtype)

        return map_rows(cut, batch)

    def _make_state(self) -> None:
        if self.connect() and self.counter.sums:
            logs.prepare_for_sums(self._model)

    @backend.untraced
    def weighing(self, name: str, arguments: tuple[Any, ...]) -> AbstractContextManager[Any]:
        if name != "train_step" or not self.connect():
            return nullcontext()
        step = WeighedStep(self._model, self.counter, self._windows, arguments)
        return step.begin(name in self.own_steps and self.counter.count is not None)
