"""The model's step on one micro-batch, with its update and its logs held back."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NoReturn

import keras
from keras import ops

from ... import compat
from ...backends import Runner, Sum, autodiff, backend
from ...backends.base import step as base
from ...backends.base.loop import Contribution, Totals
from ...backends.base.tensors import Tensors, finite_or_zero, widened
from ...compat import is_overwritten, name_of
from ...core.checks import checked_gradients, checked_weight
from ...model.counting import CannotCombine, Counter, usable
from ...model.loss_terms import Term
from ...model.step import Step, regularizers_times
from ...protocols import Model, Tensor, Variable
from ...shadowing import wrapped
from ..cut import arrays
from ..plan.plan import SplitPlan
from .sums import BatchSum, EarlySum

# What a micro-batch without weight counts. It vanishes beside any other, and a batch of nothing
# else keeps its regularizers, as it does unsplit.
_TINY_WEIGHT = 1e-20


def refusal(reason: str) -> CannotCombine:
    return CannotCombine(
        f"`split_batches` cannot give this model's large batch in one pass: {reason} Leave out "
        "`count=` and `whole_batch_loss=False`, and the step runs once, on the whole batch."
    )


@dataclass
class RunningBatch:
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
    running: RunningBatch
    counter: Counter
    # Whether `weigh_batches` is in force too, and whether the optimizer must be left as it is.
    is_weighed: bool
    spares_buffers: bool
    # Gives the scope in which a micro-batch runs, from that and from `make_sum=`.
    around: Callable[..., AbstractContextManager[Any]]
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
        around = self._record.around(self._arguments[-1], make_sum=self._make_sum)
        with around, self.begin(self._is_own):
            self._read_logs(self._runner.call(self._arguments))
            weighed = {name: read() for name, read in self._weighed.items()}
            weight, scale, counts = self._weighing
        numbers = {"weight": weight, "divisor": scale} | self._numbers
        for name, value in weighed.items():
            value = finite_or_zero(widened(value), counts)
            numbers[name] = value * ops.cast(scale, value.dtype)
        return self._part({name: widened(x) for name, x in numbers.items()})

    def _make_sum(self, values: Tensors) -> Sum:
        return Sum(values)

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
    """Runs `train_step` on one micro-batch.

    If it `tracks`, its numbers hold what `track_statistics` needs.
    """

    training = True
    _gradients: list[Tensor | None] | None = None
    # Whether the loss has been multiplied by `_loss_factor`.
    _is_scaled = False

    def __init__(
        self,
        runner: base.Runner,
        record: BatchRecord,
        micro_batch: Any,
        total: BatchSum,
        tracks: bool,
    ) -> None:
        super().__init__(runner, record, micro_batch)
        self._sum, self._optimizer, self._tracks = total, total.optimizer, tracks
        self._squares: dict[int, Tensor] = {}
        # By place, the weights whose gradients are added during the backward pass.
        variables = enumerate(total.variables if total.adds_early else ())
        self._early = {i: compat.stored_value(v) for i, v in variables if not is_overwritten(v)}
        # Some must have all their terms first: for `track_statistics`, or for the user's hooks.
        self._places = {
            id(x): i for i, x in self._early.items() if not (tracks or Sum.is_watched(x))
        }

    def _hook(self) -> None:
        super()._hook()
        self.enter_context(wrapped(self._optimizer, "apply", self._apply))
        self.enter_context(wrapped(self._optimizer, "stateless_apply", self._stateless_apply))
        for other in (x for x in self._record.plan.optimizers if x is not self._optimizer):
            self.enter_context(wrapped(other, "apply", self._refuse_second))
        is_dynamic = isinstance(self._optimizer, keras.optimizers.LossScaleOptimizer)
        if is_dynamic or self._optimizer.loss_scale_factor:
            self.enter_context(wrapped(self._optimizer, "scale_loss", self._scale_loss))

    # Gradients that are added before the step ends. One that is taken before the loss exists is
    # the model's own, and not the step's.

    def _after_loss(self, terms: list[Term], batch: list[Any]) -> None:
        early = EarlySum({}, {i: i for i in self._early}, lambda x: self._add(self._factor, x))
        self.enter_context(early.adding_in_backward(self._early))

    @backend.untraced
    def _make_sum(self, values: Tensors) -> Sum:
        """Return the sum for a recomputed call, whose terms go straight to the batch's sum."""
        if not (self._called_loss and self._places):
            return Sum(values)
        weights = {key: id(autodiff.weight_behind(x)) for key, x in values.items()}
        places = {key: self._places[x] for key, x in weights.items() if x in self._places}
        return EarlySum(values, places, partial(self._add, self._factor)) if places else Sum(values)

    @backend.untraced
    def _add(self, factor: tuple[Any, Any], gradients: Tensors) -> None:
        variables = self._sum.variables
        gradients = {i: backend.gradient(x, variables[i]) for i, x in gradients.items()}
        self._measure(gradients)
        self._sum.add(gradients, *factor)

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
        known = self._sum.variables
        if known and list(map(id, known)) != list(map(id, variables)):
            raise refusal("its `train_step` updates other variables at each call.")
        self._sum.set_variables(variables)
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
                kind = totals.ranges if is_overwritten(self._sum.variables[i]) else totals.gradients
                kind[i] = gradient
        self._gradients = None
        self._measure(totals.gradients)
        if self._squares:
            numbers.update(self._for_statistics())
        return Contribution(totals, self._outputs, {}, *self._factor)

    def _measure(self, gradients: dict[int, Tensor]) -> None:
        if self._tracks and gradients:
            squares = ops.unstack(backend.squares(list(gradients.values())))
            self._squares.update(zip(gradients, squares, strict=True))

    def _for_statistics(self) -> dict[str, Tensor]:
        """Return the numbers for `track_statistics`. With a summed loss, the weight is the rows."""
        (scale, _), zero = self._factor, ops.zeros(())
        rows = self._runner.loop.rows_in(self._arguments[-1])
        weight = _float32(rows if self._counter.sums else self._weighing[0])
        factor = ops.divide_no_nan(ops.square(_float32(scale) * self._sum.unit), weight)
        squares = ops.stack([self._squares.get(i, zero) for i in range(len(self._sum.variables))])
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
        scale = self._sum.in_units(scale)
        if Runner.is_eager():  # so that it is read from the device only once
            return float(scale), None if counts is None or counts else False
        return scale, counts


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
