"""Choose between one pass and cut calls, before the step runs.

Cut calls need to know nothing of the step. One pass saves them a forward pass, but runs the whole
step on each micro-batch. So it is taken only for Keras's own step and losses by row, with a model
that is clean throughout, or when the user declares it.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import starmap
from typing import Any

import keras

from ... import compat
from ...backends import Loop, devices
from ...backends.base.loop import has_rows, map_rows
from ...backends.base.memory import Stop
from ...backends.base.step import WithoutAssignments
from ...model import members, rollback
from ...model.counting import CannotCombine, Counter
from ...model.loss_terms import SUMS, Term, watching
from ...protocols import Model
from .. import recompute
from ..check.judge import Judge
from ..check.row_check import keeping_no_activations
from ..cut import arrays
from ..cut.forward import Forward
from ..positions.head import CannotServe, Head
from ..positions.scores import Scores
from ..trim_padding import padding
from .plan import SplitOptions, SplitPlan

# Keras's losses whose value for a row depends on that row alone, by the name of their function.
_BY_ROW = {
    *("mean_squared_error", "mean_absolute_error", "mean_absolute_percentage_error"),
    *("mean_squared_logarithmic_error", "cosine_similarity", "huber", "log_cosh", "poisson"),
    *("hinge", "squared_hinge", "categorical_hinge", "kl_divergence", "ctc", "dice", "tversky"),
    *("binary_crossentropy", "binary_focal_crossentropy", "categorical_crossentropy"),
    *("categorical_focal_crossentropy", "categorical_generalized_cross_entropy"),
    *("sparse_categorical_crossentropy", "sparse_categorical_focal_crossentropy"),
}


def is_even(batch: Any) -> bool:
    return len({x.shape[0] for x in keras.tree.flatten(batch) if has_rows(x)}) == 1


def by_types(
    model: Model, name: str, has_own_step: bool, options: SplitOptions, batch: Any
) -> SplitPlan:
    """Make the plan as far as it is known without running anything."""
    optimizers = (
        members.optimizers_of(model) if has_own_step else [getattr(model, "optimizer", None)]
    )
    optimizers = [x for x in optimizers if x is not None and name == "train_step"]
    roots = tuple(members.roots_of(model))
    plan = SplitPlan(name, has_own_step, options, roots, tuple(optimizers), True, "")
    if name != "predict_step" and options.whole_batch_loss:
        return replace(plan, one_pass=False, reason="`whole_batch_loss=True` asks for it")
    if name != "predict_step" and (options.whole_batch_loss is False or options.count):
        asked = "count=" if options.whole_batch_loss is None else "whole_batch_loss=False"
        return replace(plan, reason=f"`{asked}` asks for it", is_declared=True)
    if batch is None:
        return replace(plan, one_pass=False, reason="its step was not called through Keras")
    if reason := _against_the_step(model, name, has_own_step, batch):
        return replace(plan, one_pass=False, reason=reason)
    return replace(plan, reason="the step is Keras's own, and all of it goes row by row")


def _against_the_step(model: Model, name: str, has_own_step: bool, batch: Any) -> str | None:
    if has_own_step:
        return f"the model has its own `{name}`"
    if not is_even(batch):
        return "the batch's arrays have different lengths"
    if name == "predict_step":
        return None
    for method in ("compute_loss", "compute_loss_and_updates"):
        if members.is_own(model, method):
            return f"the model has its own `{method}`"
    if model.activity_regularizer is not None:
        return "the model itself has an activity regularizer"
    for loss in keras.tree.flatten(model.loss):
        if loss is not None and not is_loss_by_row(loss):
            name = getattr(loss, "name", None) or getattr(loss, "__name__", loss)
            return f"the loss '{name}' may depend on the whole batch"
    return None


def is_loss_by_row(loss: Any) -> bool:
    loss = keras.losses.get(loss) if isinstance(loss, str) else loss
    function = getattr(loss, "fn", loss)
    is_stock = compat.is_of_keras(loss) and compat.is_of_keras(function)
    return is_stock and getattr(function, "__name__", "") in _BY_ROW


def reduces_rows(loss_or_metric: Any, y_pred: Any) -> bool:
    """Tell whether the `axis` of one of Keras's losses or metrics is the batch's."""
    axis = compat.axis_of(loss_or_metric)
    ranks = [max(len(x.shape), 1) for x in keras.tree.flatten(y_pred) if x is not None]
    return axis is None or any(a % rank == 0 for a in keras.tree.flatten(axis) for rank in ranks)


def for_long_rows(model: Model, plan: SplitPlan, batch: Any) -> SplitPlan:
    """Add to the plan the blocks of `recompute` and the head of `positions`."""
    blocks, positions = plan.options.recompute, plan.options.positions
    if plan.name == "predict_step" or not (blocks or positions):
        return plan
    is_built = all(layer.built for layer in compat.all_layers(model))
    if not (is_built or plan.has_own_step or compat.stateless_scope()):  # JAX has built it by now
        with devices.variable_scope(model):
            compat.build_for(model, batch)
    if positions:
        try:
            if plan.has_own_step:
                raise CannotServe(f"the model's own `{plan.name}` may read all outputs at once")
            head = Head(model, positions)
            plan = replace(
                plan, scores=Scores(model, batch, head.sample(), plan.options.count, head)
            )
        except CannotServe as reason:
            if not plan.options.is_chosen:
                message = f"`positions={positions}` cannot serve this model: {reason}."
                raise ValueError(message) from reason.__cause__
    if blocks and plan.trains:
        found = recompute.find(plan.networks) if blocks is True else blocks
        plan = replace(plan, blocks=tuple(found))
    return plan


def checked(
    model: Model, plan: SplitPlan, judge: Judge, batch: Any, counter: Callable[[], Counter]
) -> SplitPlan:
    """Finish the plan: run a few rows to see whether one pass is right, and how to trim it."""
    if not plan.one_pass:
        return plan
    keywords = {"training": plan.trains} if compat.takes_training(model) else {}
    forward = call_of(plan.networks[0], keras.utils.unpack_x_y_sample_weight(batch)[0], keywords)
    plan = replace(plan, of_model=judge.of_call(forward) if forward else None)
    plan = _with_its_way(model, plan, batch, keywords, counter)
    if plan.one_pass and plan.trims:
        return _trimmed(model, plan, forward, batch)
    return plan


def _with_its_way(
    model: Model, plan: SplitPlan, batch: Any, keywords: Any, counter: Callable[[], Counter]
) -> SplitPlan:
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
    verdict, passes = plan.of_model, plan.options.batch_norm_passes
    may_cut = not plan.is_declared or plan.options.whole_batch_loss is None
    if verdict and verdict.batch_norms and passes != 1 and may_cut:
        reason = "BatchNormalization needs the whole batch's statistics"
        return replace(plan, one_pass=False, is_declared=False, reason=reason)
    if plan.is_declared:
        return plan
    if not (verdict and verdict.allows_one_pass):
        reason = verdict.why if verdict else "the model's call could not be checked"
        return replace(plan, one_pass=False, reason=reason)
    if plan.name == "predict_step":
        return plan
    x, y, sample_weight = Loop(map_rows(devices.gathered, (x, y, sample_weight)), 1).pick([0])
    terms: list[Term] = []
    host = rollback.HostState(compat.all_layers(model))
    trial = keeping_no_activations(members.layers_in(plan.networks))
    with trial, host.replaying(), WithoutAssignments(), devices.on_own_rows():
        try:
            with plan.by_position((x, y, sample_weight)), watching(model, terms.append):
                y_pred = model(x, **keywords)
                compat.training_loss(model, x, y, y_pred, sample_weight)
            counter().weight(terms, x, y, y_pred, sample_weight)
        except CannotCombine as error:
            return replace(plan, one_pass=False, reason=error.reason)
        except Exception:  # with cut calls the loss runs as it does unsplit, and raises the same
            return replace(plan, one_pass=False, reason="the loss does not run on one row")
    for term in terms:
        if not term.is_elementwise or reduces_rows(term.loss, term.y_pred):
            reason = f"the loss '{term.loss.name}' reduces over the batch's rows"
            return replace(plan, one_pass=False, reason=reason)
    return replace(
        plan, keeps_outputs=not (plan.scores or _do_metrics_add_up(model, y_pred, terms))
    )


def _trimmed(model: Model, plan: SplitPlan, forward: Forward | None, batch: Any) -> SplitPlan:
    if plan.has_own_step or not forward:
        raise padding.refusal(
            f"in one pass we cannot see what the model's own `{plan.name}` does with the padding. "
            "Leave out `count=` and `whole_batch_loss=False`, and its calls are trimmed."
        )
    batch = arrays.map_arrays(devices.gathered, batch)
    found = padding.of_model(forward, batch)
    if found and found.outputs:
        with suppress(CannotServe):  # the outputs are then padded again, which takes longer
            if not plan.scores:
                scores = Scores(model, batch, found.sample, None)
                plan = replace(plan, scores=scores, keeps_outputs=False)
        found = replace(found, outputs={}) if plan.scores else found
        found = padding.of_step(
            model, found, forward, batch, lambda x, one: replace(plan, padding=x).by_position(one)
        )
    if not (found and found.sources):
        raise padding.refusal(padding.UNMARKED)
    return replace(plan, padding=found)


def call_of(model: Model, x: Any, keywords: Any) -> Forward | None:
    """Catch the call of the model that Keras's step makes. Returns `None` if that fails."""
    found = []

    def call(stock: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if compat.is_symbolic():
            return stock(*arguments, **keywords)
        found.append(Forward([model], stock, (arguments, keywords)))
        raise Stop

    with compat.wrap_call(model, call):
        try:
            model(x, **keywords)
        except Stop:
            return found[0]
        except Exception:  # the step will raise the same, unless it never makes this call
            return None
    return None


def _do_metrics_add_up(model: Model, y_pred: Any, terms: list[Term]) -> bool:
    """Tell whether all metrics add up over rows, as Keras's do unless their `axis` is 0."""

    def adds_up(metric: Any, is_weighted: bool) -> bool:
        if isinstance(metric, str) and metric.lower() in ("accuracy", "acc"):
            return True
        metric = keras.metrics.get(metric)
        if reduces_rows(metric, y_pred):
            return False
        if type(metric) is keras.metrics.MeanMetricWrapper:
            metric = compat.metric_function(metric).func
        if isinstance(metric, keras.losses.Loss):
            # It gives one number, which one pass weighs as it does the main loss.
            is_mean = metric.reduction not in SUMS and compat.ignored_class(metric) is None
            is_by_rows = not (is_weighted or any(term.basis() for term in terms))
            return (
                is_mean
                and is_by_rows
                and is_loss_by_row(metric)
                and not reduces_rows(metric, y_pred)
            )
        if getattr(metric, "__module__", "").startswith("keras.src.losses"):
            return is_loss_by_row(metric) and not reduces_rows(metric, y_pred)
        return compat.is_of_keras(metric)

    metrics = compat.metrics_as_given(model)
    return not members.is_own(model, "compute_metrics") and all(starmap(adds_up, metrics))
