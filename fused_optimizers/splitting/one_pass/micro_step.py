"""The model's step on one micro-batch, with its update and its logs held back."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NoReturn

import keras
from keras import ops

from ... import compat
from ...backends import Runner, backend
from ...backends.base import step as base
from ...backends.base.autodiff import STREAMED
from ...backends.base.loop import Contribution, Totals
from ...backends.base.tensors import Tensors, finite_or_zero, widened
from ...compat import is_overwritten, name_of
from ...core.checks import checked_gradients, checked_weight
from ...model.counting import CannotCombine, Counter, usable
from ...model.step import Step, regularizers_times
from ...protocols import Model, Tensor, Variable
from ...shadowing import wrapped
from ..cut import arrays
from ..plan.plan import SplitPlan
from .in_place_sum import InPlaceSum

# What a micro-batch without weight counts. It vanishes beside any other, and a batch of nothing
# else keeps its regularizers, as it does unsplit.
_TINY_WEIGHT = 1e-20


def refusal(reason: str) -> CannotCombine:
    return CannotCombine(
        f"`split_batches` cannot give this model's large batch in one pass: {reason} Leave out "
        "`count=` and `whole_batch_loss=False`, and the step runs once, on the whole batch."
    )


@dataclass
class Attempt:
    """Holds the batch that Keras's function is being called with."""

    # The batch with its values, and on JAX the state beside it.
    batch: Any = None
    state: Any = None
    # Whether it has run out of memory before; and then, its rows on all replicas.
    is_retry: bool = False
    all_rows: Any = None
    # Warns of BatchNormalization's passes. A search for the size does not.
    before_passes: Callable[[Sequence[Any]], None] = lambda _: None


@dataclass
class BatchRecord:
    """Records how one batch is split, and what its micro-batches have shown when traced."""

    plan: SplitPlan
    attempt: Attempt
    counter: Counter
    # Whether `weigh_batches` is in force too, and whether the optimizer must be left as it is.
    is_weighed: bool
    spares_buffers: bool
    # Gives the scope in which a micro-batch runs.
    around: Callable[[Any], AbstractContextManager[Any]]
    # The form of the outputs, if they are kept for the metrics.
    outputs: Any = None
    # The batch's rows on all replicas, and the running micro-batch's share of them.
    all_rows: Any = None
    share: Any = None
    # The part of the weights' regularizers that this batch must hold, if the loss sums.
    regularizers: Any = 1.0
    # The metrics whose updates were held back, by the name of their number.
    trackers: dict[str, Any] = field(default_factory=dict)
    # The structure of the step's logs, and for each leaf that is a metric's result, how to get it.
    logs: Any = None
    results: dict[int, tuple[Callable[[], Any], str | None]] = field(default_factory=dict)
    variables: list[Variable] = field(default_factory=list)
    # Gradients are summed in multiples of this: the first micro-batch's factor, if that is a
    # constant. For all that are like it, a compiler is then left with a plain addition.
    unit: float = 1.0
    has_unit: bool = False

    def name_for(self, tracker: Any, repeat: int = 0) -> str:
        names = (name for name, known in self.trackers.items() if known is tracker)
        name = [*names, f"metric {len(self.trackers)}"][repeat]
        self.trackers[name] = tracker
        return name


class MicroStep(Step):
    """Runs `test_step` on one micro-batch."""

    training = False

    def __init__(self, runner: base.Runner, record: BatchRecord, micro_batch: Any) -> None:
        super().__init__(runner.model, record.counter, runner.arguments(micro_batch))
        self._runner, self._record, self._is_own = runner, record, record.plan.has_own_step
        rows = (runner.loop.rows_in(micro_batch), runner.loop.rows, record.all_rows)
        own, local, whole = (
            max(n, 1) if isinstance(n, int) else ops.maximum(_float32(n), 1) for n in rows
        )
        self._share, record.share = own / local, own / whole
        self._outputs: Tensors = {}
        self._numbers: dict[str, Any] = {}
        self._weighed: dict[str, Callable[[], Tensor]] = {}
        self._results: dict[int, tuple[Any, Callable[[], Any], str | None]] = {}

    def run(self) -> Contribution:
        with self._record.around(self._arguments[-1]), self.begin(self._is_own):
            self._read_logs(self._runner.call(self._arguments))
            weighed = {name: read() for name, read in self._weighed.items()}
            weight, scale, counts = self._weighing
        numbers = {"weight": weight, "divisor": scale} | self._numbers
        for name, value in weighed.items():
            value = finite_or_zero(widened(value), counts)
            numbers[name] = value * ops.cast(scale, value.dtype)
        return self._part({name: widened(x) for name, x in numbers.items()})

    def _part(self, numbers: dict[str, Tensor]) -> Contribution:
        return Contribution(Totals({}, {}, numbers), self._outputs, {}, *self._weighing[1:])

    @cached_property
    def _weighing(self) -> tuple[Any, Any, Any]:
        """Return the weight, its factor, and whether it is positive (`None`: surely)."""
        weight, counts = usable(1.0 if self._counter.sums else checked_weight(self.weight()))
        scale = weight if counts is None else ops.where(counts, weight, _TINY_WEIGHT)
        return weight, scale, counts

    def _hook(self) -> None:
        super()._hook()
        model, record = self._model, self._record
        self.enter_context(self._runner.alone())
        self.enter_context(compat.watching_metric_functions(model, self._metric_function))
        self.enter_context(wrapped(model, "get_metrics_result", self._result))
        for metric in model.metrics if self._is_own else ():
            self.enter_context(wrapped(metric, "result", self._result))
        if record.plan.keeps_outputs:
            self.enter_context(wrapped(model, "compute_metrics", self._keep_outputs))
        if self._counter.sums:
            self.enter_context(
                regularizers_times(model, _float32(record.share) * record.regularizers)
            )

    @backend.untraced
    def _keep_outputs(self, _: Any, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        self._record.outputs, outputs = arrays.unpack(y_pred, "output")
        self._outputs = {key: ops.stop_gradient(x) for key, x in outputs.items()}
        return {}

    # Metrics. One number for the micro-batch is held back, and the rest add up by themselves.

    def _trackers(self) -> list[Any]:
        return [metric for metric in self._model.metrics if type(metric) is keras.metrics.Mean]

    @backend.untraced
    def _log(
        self, tracker: Any, update: Callable[..., Any], values: Tensor, sample_weight: Any = None
    ) -> None:
        values = ops.convert_to_tensor(values)
        if len(values.shape) or len(getattr(sample_weight, "shape", ())):
            update(values, sample_weight=sample_weight)
            return
        # Where the loss is run ahead, the second update is the same one.
        earlier = sum(self._record.trackers[name] is tracker for name in self._weighed)
        name = self._record.name_for(tracker, 0 if Runner.hides_the_loss_in_grad else earlier)
        self._weighed[name] = self._runner.keep(tracker, values)
        if sample_weight is not None:
            self._numbers[f"{name} rows"] = sample_weight

    @backend.untraced
    def _metric_function(
        self, metric: Any, function: Callable[..., Tensor], *pair: Any, **keywords: Any
    ) -> Tensor:
        value = function(*pair, **keywords)
        if len(getattr(value, "shape", ())):
            return value
        name, value = self._record.name_for(metric), ops.stop_gradient(widened(value))
        if self._counter.sums:
            self._numbers[f"{name} mean"] = value * ops.cast(self._record.share, value.dtype)
        else:
            self._weighed[name] = lambda: value
        return ops.zeros((0,))  # for which the metric counts nothing

    @backend.untraced
    def _result(self, stock: Callable[[], Any]) -> Any:
        result = stock()
        for key, value in result.items() if isinstance(result, dict) else [(None, result)]:
            self._results[id(value)] = (value, stock, key)
        return result

    def _read_logs(self, logs: Any) -> None:
        self._record.logs = keras.tree.map_structure(lambda _: 0, logs)
        for place, value in enumerate(keras.tree.flatten(logs)):
            if id(value) in self._results:
                self._record.results[place] = self._results[id(value)][1:]
            elif value is not None:
                self._weighed[f"log {place}"] = partial(_mean, value)


class TrainingMicroStep(MicroStep):
    """Runs `train_step` on one micro-batch."""

    training = True
    _gradients: list[Tensor | None] | None = None
    # Whether the loss has been multiplied by `_loss_factor`.
    _is_scaled = False

    # The sum that takes each gradient during the backward pass, if one does.
    early_sum: InPlaceSum | None = None
    # Whether the part's numbers must hold what `track_statistics` needs.
    tracks = False

    def __init__(
        self, runner: base.Runner, record: BatchRecord, micro_batch: Any, optimizer: Any
    ) -> None:
        super().__init__(runner, record, micro_batch)
        self._optimizer = optimizer
        self._squares: dict[int, Tensor] = {}

    def _hook(self) -> None:
        super()._hook()
        self.enter_context(wrapped(self._optimizer, "apply", self._apply))
        self.enter_context(wrapped(self._optimizer, "stateless_apply", self._stateless_apply))
        for other in (x for x in self._record.plan.optimizers if x is not self._optimizer):
            self.enter_context(wrapped(other, "apply", self._refuse_second))
        is_dynamic = isinstance(self._optimizer, keras.optimizers.LossScaleOptimizer)
        if is_dynamic or self._optimizer.loss_scale_factor:
            self.enter_context(wrapped(self._optimizer, "scale_loss", self._scale_loss))
        if self.early_sum:
            variables = self._record.variables
            for place, weight in enumerate(map(compat.stored_value, variables)):
                if not self._runner.needs_whole_gradient(weight):
                    STREAMED[id(weight)] = partial(self._taker_of_terms, place)
                    self.callback(STREAMED.pop, id(weight))
            self.enter_context(self._runner.streaming(variables, self._take_early))

    @backend.untraced
    def _taker_of_terms(self, place: int) -> Callable[[Tensor], None] | None:
        """Return a function that adds one term of a recomputed call's gradient to the sum.

        A gradient that is taken before the loss exists is the model's own, and not the step's. And
        `track_statistics` needs the terms' sum.
        """
        if self._called_loss and not self.tracks:
            return partial(self._add_early, place, *self._early_factor)
        return None

    @backend.untraced
    def _take_early(self, place: int, gradient: Tensor) -> bool:
        if is_overwritten(self._record.variables[place]) or not self._has_weight:
            return False
        self._add_early(place, *self._early_factor, gradient)
        return True

    def _add_early(self, place: int, scale: Any, counts: Any, gradient: Tensor) -> None:
        gradients = {place: backend.gradient(gradient, self._record.variables[place])}
        self._measure(gradients)
        assert self.early_sum
        part = Contribution(Totals(gradients, {}, {}), {}, {}, scale, counts)
        self.early_sum.add_early(self._runner.loop.finite_gradients(part), scale)

    @cached_property
    def _early_factor(self) -> tuple[Any, Any]:
        """Return `_factor` without the unit. An eager step reads it from the device only once."""
        scale, counts = self._factor
        if Runner.is_eager():
            scale, counts = float(scale), None if counts is None or counts else False
        return scale * self._record.unit, counts

    @cached_property
    def _loss_factor(self) -> Any:
        """Return a factor that keeps float16 from overflowing sooner than it does unsplit.

        A micro-batch's mean has larger gradients for each row than the batch's. The sum undoes it.
        """
        if self._counter.sums:
            return 1.0
        fill = self._terms[-1].fill() if self._terms and not self._is_lazy else 1.0
        return self._share * fill if isinstance(fill, float) else fill * _float32(self._share)

    @backend.untraced
    def _scale_loss(self, stock: Callable[[Tensor], Tensor], loss: Tensor) -> Tensor:
        loss, self._is_scaled = stock(loss), True
        return loss * ops.cast(self._loss_factor, loss.dtype)

    @backend.untraced
    def _apply(
        self, _: Any, grads: Sequence[Any], trainable_variables: Any = None, *, weight: Any = None
    ) -> None:
        if self._gradients is not None:
            self._refuse_second()
        given = trainable_variables
        variables = list(compat.model_variables(self._optimizer) if given is None else given)
        self._gradients = checked_gradients(list(grads), variables)
        known = self._record.variables
        if known and list(map(id, known)) != list(map(id, variables)):
            raise refusal("its `train_step` updates other variables at each call.")
        self._record.variables = variables
        if weight is not None:
            self._weight, self._has_weight = weight, True
        if self._is_own:
            self.enter_context(_no_writes_to_weights(self._model))

    def _stateless_apply(
        self, _: Any, optimizer_variables: Any, grads: Any, trainable_variables: Any, **options: Any
    ) -> tuple[Any, Any]:
        self._apply(None, grads, **options)
        return trainable_variables, optimizer_variables

    def _refuse_second(self, *_: Any, **__: Any) -> None:
        raise refusal(
            "its `train_step` makes more than one update, and each would need the one before it, "
            "on the whole batch."
        )

    def _part(self, numbers: dict[str, Tensor]) -> Contribution:
        if self._gradients is None and self._is_own:
            raise refusal("its `train_step` did not call the optimizer's `apply`.")
        totals = Totals({}, {}, numbers)
        for i, gradient in enumerate(self._gradients or ()):
            if gradient is not None:
                kind = (
                    totals.ranges if is_overwritten(self._record.variables[i]) else totals.gradients
                )
                kind[i] = gradient
        self._gradients = None
        self._measure(totals.gradients)
        if self._squares:
            numbers.update(self._for_statistics())
        return Contribution(totals, self._outputs, {}, *self._factor)

    def _measure(self, gradients: dict[int, Tensor]) -> None:
        if self.tracks and gradients:
            squares = ops.unstack(backend.squares(list(gradients.values())))
            self._squares.update(zip(gradients, squares, strict=True))

    def _for_statistics(self) -> dict[str, Tensor]:
        """Return the numbers for `track_statistics`. With a summed loss, the weight is the rows."""
        (scale, _), zero = self._factor, ops.zeros(())
        rows = self._runner.loop.rows_in(self._arguments[-1])
        weight = _float32(rows if self._counter.sums else self._weighing[0])
        factor = ops.divide_no_nan(ops.square(_float32(scale) * self._record.unit), weight)
        squares = ops.stack(
            [self._squares.get(i, zero) for i in range(len(self._record.variables))]
        )
        return {
            "squares": ops.where(weight > 0, squares * factor, 0.0),
            "parts": _float32(weight > 0),
            "weight of parts": weight,
        }

    @cached_property
    def _factor(self) -> tuple[Any, Any]:
        """Return the `scale` and the `counts` of this micro-batch's `Contribution`."""
        _, scale, counts = self._weighing
        if self._is_scaled:
            scale = _float32(scale) / _float32(self._loss_factor)
        if not self._record.has_unit:
            self._record.has_unit = True
            self._record.unit = max(scale, 1.0) if isinstance(scale, float) else 1.0
        return scale / self._record.unit, counts


@contextmanager
def _no_writes_to_weights(model: Model) -> Iterator[None]:
    """Refuse assignments to weights after the step's update, which is put off until the end."""

    def refuse(variable: Variable, *_: Any) -> NoReturn:
        raise refusal(
            f"its `train_step` changes '{name_of(variable)}' after the optimizer's call, which "
            "would happen at each micro-batch, and before the update."
        )

    with ExitStack() as stack:
        made = (v for layer in compat.all_layers(model) for v in compat.own_weights(layer)[0])
        for variable in made:
            stack.enter_context(wrapped(variable, "assign", partial(refuse, variable)))
        yield


def _float32(value: Any) -> Tensor:
    return ops.cast(value, "float32")


def _mean(value: Any) -> Tensor:
    return ops.stop_gradient(ops.mean(widened(value)))
