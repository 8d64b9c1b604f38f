"""The one place that puts lasting hooks on a model, and takes them off.

They are attributes of the instance, so they precede the methods of any subclass:

- `train_step`, and under a split `test_step` and `predict_step` too, run the step weighed or split.
- `make_train_function` and its two siblings compile those steps, and give a split its say.
- `_symbolic_build`, under a split, builds the loss and the metrics from a micro-batch's shapes.

All other hooks last for one step, and end with a `with` block: see `shadowing`.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Protocol

import keras

from .. import compat
from ..backends import Runner, backend, devices
from ..backends.base.loop import map_rows
from ..core.moments import FOR_WEIGHTS, with_buffer
from ..core.window import Window
from ..optimizers.conversion import find_all
from ..protocols import Model
from . import members, window_step
from .counting import Count, Counter
from .step import WeighedStep

STEPS = ("train_step", "test_step", "predict_step")


class Splitter(Protocol):
    @property
    def size(self) -> int | None: ...
    def compiled(self, name: str, make: Callable[[], Any]) -> Any: ...
    def run(self, name: str, step: Callable[..., Any], arguments: tuple[Any, ...]) -> Any: ...


def function_of(step: str) -> str:
    """The model's attribute that holds this step, compiled."""
    return step.replace("step", "function")


def hooks_of(model: Model) -> "StepHooks | None":
    return getattr(vars(model).get("make_train_function"), "hooks", None)


class StepHooks:
    """`weigh_batches` and `split_batches` share them. They go when neither is in force."""

    def __init__(self, model: Model) -> None:
        if compat.uses_nnx():
            raise ValueError("`weigh_batches` and `split_batches` do not support Keras's NNX mode.")
        self._model = model
        # Whether `weigh_batches` was called, and with which function.
        self.weighs = False
        self.count: Count | None = None
        self.splitter: Splitter | None = None
        # The steps as they are without the hooks, and those of them that are not Keras's.
        self.steps: dict[str, Callable[..., Any]] = {}
        self.own_steps: set[str] = set()
        # By name: each hook, and the instance's attribute that it has replaced, if any.
        self._hooks: dict[str, tuple[Any, Any]] = {}
        self._counter: tuple[tuple[Any, ...], Counter] | None = None

    def weigh_by(self, count: Count | None) -> None:
        self.weighs, self.count = True, count
        self.split_by(self.splitter)
        self.windows()

    def split_by(self, splitter: Splitter | None) -> None:
        model, self.splitter, self._counter = self._model, splitter, None
        self._remove()
        self.own_steps = {name for name in STEPS if members.is_own(model, name)}
        for name in STEPS if splitter else STEPS[: self.weighs]:
            self.steps[name], maker = getattr(model, name), f"make_{function_of(name)}"
            self._hook_step(name)
            self._put(maker, partial(self._make_function, name, getattr(model, maker)))
            vars(vars(model)[maker])["hooks"] = self
        if splitter:
            for name, hook in compat.building_from(model, partial(_for_building, splitter)).items():
                self._put(name, hook)
        for name in STEPS:  # what was traced before
            setattr(model, function_of(name), None)

    def _put(self, name: str, hook: Any) -> None:
        own = vars(self._model)
        replaced = self._hooks[name][1] if self._holds(name) else own.get(name)
        self._hooks[name], own[name] = (hook, replaced), hook

    def _holds(self, name: str) -> bool:
        return name in self._hooks and vars(self._model).get(name) is self._hooks[name][0]

    def _remove(self) -> None:
        """A hook that someone has since replaced is theirs to keep."""
        own = vars(self._model)
        for name in list(filter(self._holds, self._hooks)):
            del own[name]
            if (replaced := self._hooks[name][1]) is not None:
                own[name] = replaced
        self._hooks = {}

    def _hook_step(self, name: str) -> None:
        stock = self.steps[name]

        def step(*arguments: Any) -> Any:
            if self.splitter:
                return self.splitter.run(name, stock, arguments)
            weighs = self.weighs and name == "train_step"
            with self.weighing(arguments) if weighs else nullcontext():
                return stock(*arguments)

        self._put(name, step)

    def _make_function(self, name: str, stock: Callable[..., Any], force: bool = False) -> Any:
        model, attribute = self._model, function_of(name)

        def compile_step() -> Any:
            held = getattr(model, attribute, None)
            stock(True)
            made = getattr(model, attribute)
            setattr(model, attribute, held)
            return made

        def make() -> Any:
            if self._holds(name):
                self._hook_step(name)  # JAX keeps a function's traces for as long as that lives
            return Runner.compile(model, name, compile_step) if self.splitter else compile_step()

        if force or getattr(model, attribute, None) is None:
            if name == "train_step":
                self.prepare_logs()
            function = self.splitter.compiled(name, make) if self.splitter else make()
            setattr(model, attribute, Runner.keeping_state(model, function))
        return getattr(model, attribute)

    # Weighing

    def prepare_logs(self) -> None:
        if find_all(self._model.optimizer):
            with devices.variable_scope(self._model):
                window_step.prepare_logs(self._model)

    def windows(self) -> list[Window]:
        """Those of the latest `compile`, which are from now on weighed."""
        windows = [optimizer._window for optimizer in find_all(self._model.optimizer)]
        for window in windows:
            with_buffer(window, *FOR_WEIGHTS).is_weighed = True
        return windows

    def counter(self, count: Count | None = None) -> Counter:
        """What weighs a whole step, for the latest `compile`."""
        model, count = self._model, count or self.count
        key = (model.optimizer, compat.loss_trackers(model)[0], count)
        if not self._counter or any(a is not b for a, b in zip(key, self._counter[0], strict=True)):
            reductions = {optimizer.reduction for optimizer in find_all(model.optimizer)}
            self._counter = key, Counter(model, count, reductions, "weigh_batches(model")
        return self._counter[1]

    @backend.untraced
    def weighing(
        self, arguments: tuple[Any, ...], count: Count | None = None
    ) -> AbstractContextManager[Any]:
        """Around a `train_step` that is one micro-batch of the optimizer's window."""
        if not (windows := self.windows()):
            return nullcontext()
        step = WeighedStep(self._model, self.counter(count), windows, arguments)
        return step.begin("train_step" in self.own_steps)


def _for_building(splitter: Splitter, batch: Any) -> Any:
    """Keras builds from shapes, and on torch it may run the model on that many rows."""

    def cut(leaf: Any) -> Any:
        rows, *rest = leaf.shape
        dtype = keras.backend.standardize_dtype(leaf.dtype)
        return keras.KerasTensor((rows and min(rows, splitter.size or 2), *rest), dtype)

    return map_rows(cut, batch)
