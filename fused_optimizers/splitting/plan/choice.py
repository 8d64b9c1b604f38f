"""Choose between one pass and cut calls, before the step runs.

Cut calls need to know nothing of the step. One pass saves them a forward pass, but runs the whole
step on each micro-batch. So it is taken only for Keras's own step and losses by row, with a model
that is clean throughout, or when the user declares it.
"""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from copy import copy
from dataclasses import replace
from itertools import starmap
from typing import Any

import keras

from ... import compat
from ...backends import devices
from ...backends.base.memory import Stop
from ...backends.base.tensors import has_rows
from ...model import members
from ...model.counting import CannotCombine, Counter
from ...model.loss_terms import SUMS, Term, watching
from ...protocols import Model
from .. import recompute
from ..check import table
from ..check.calls import ShapeRun
from ..check.checker import Checker
from ..check.trial import CannotRun
from ..check.verdict import Verdict
from ..cut import arrays
from ..cut.forward import Forward
from ..positions.head import CannotServe, Head
from ..positions.scores import Scores
from ..trim_padding import checks, logs, padding
from .plan import SplitOptions, SplitPlan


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
    if compat.has_code_around_call(model):
        return "the model has its own `__call__`, or a hook on it"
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
        if loss is not None and not table.is_listed_loss(loss):
            name = getattr(loss, "name", None) or getattr(loss, "__name__", loss)
            return f"the loss '{name}' may depend on the whole batch"
    return None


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
                raise CannotServe(
                    f"the model's own `{plan.name}` may read all outputs at once",
                    "Use Keras's step, and give `compile` the loss.",
                )
            head = Head(model, positions)
            plan = replace(
                plan, scores=Scores(model, batch, head.sample(), plan.options.count, head)
            )
        except CannotServe as reason:
            if not plan.options.is_chosen:
                raise ValueError(
                    f"`positions={positions}` cannot serve this model: {reason} "
                    "Or leave `positions` out."
                ) from reason.__cause__
    if blocks and plan.trains:
        found = recompute.find(plan.networks) if blocks is True else blocks
        plan = replace(plan, blocks=tuple(found))
    return plan


def build_optimizer(model: Model, plan: SplitPlan) -> None:
    """Build it ahead of Keras's step. TensorFlow traces a step twice if that makes a variable."""
    if plan.has_own_step or not plan.trains or (optimizer := model.optimizer).built:
        return
    if all(layer.built for layer in compat.all_layers(model)) and model.trainable_weights:
        with devices.variable_scope(model), keras.name_scope(optimizer.name, caller=optimizer):
            optimizer.build(model.trainable_weights)


def checked(
    model: Model, plan: SplitPlan, checker: Checker, batch: Any, counter: Callable[[], Counter]
) -> SplitPlan:
    """Finish the plan: see whether one pass is right, and how to trim it."""
    if not plan.one_pass:
        return plan
    plan = replace(plan, of_model=verdict_on_model(plan.networks[0], checker, batch, plan.trains))
    plan = _with_its_way(model, plan, checker, batch, counter)
    if plan.one_pass and plan.trims:
        return _trimmed(model, plan, checker, _call_of(model, batch, plan.trains), batch)
    return plan


def _with_its_way(
    model: Model,
    plan: SplitPlan,
    checker: Checker,
    batch: Any,
    counter: Callable[[], Counter],
) -> SplitPlan:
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
    try:
        terms, y_pred, against = _terms_of_the_loss(model, plan, checker, batch, counter)
    except CannotRun:  # with cut calls the loss runs as it does unsplit, and raises the same
        against = "the loss does not run on one row"
    if against:
        return replace(plan, one_pass=False, reason=against)
    for term in terms:
        if not (term.is_elementwise and table.goes_by_row(term.loss, term.y_pred)):
            reason = f"the loss '{term.loss.name}' reduces over the batch's rows"
            return replace(plan, one_pass=False, reason=reason)
    if not (plan.scores or _do_metrics_add_up(model, y_pred, terms)):
        return replace(plan, keeps_outputs=True)
    with devices.variable_scope(model):  # ahead of the step, as `build_optimizer` does
        compat.loss_and_metrics(model, keras.utils.unpack_x_y_sample_weight(batch)[1], y_pred)
    return plan


def _terms_of_the_loss(
    model: Model,
    plan: SplitPlan,
    checker: Checker,
    batch: Any,
    counter: Callable[[], Counter],
) -> tuple[list[Term], Any, str | None]:
    """Find the shapes and masks of the loss's terms and of the outputs, without computing them.

    The last result says why no single weight for each micro-batch suits them, if none does.
    """
    terms, found = list[Term](), list[Any]()

    def weigh(*made_up: Any) -> None:
        found[:] = made_up[2], None
        try:
            copy(counter()).weight(terms, made_up)
        except CannotCombine as error:
            found[1] = error.reason

    if plan.scores and plan.head and plan.of_model and not plan.of_model.has_effects:
        # The loss has one term, so its mask cannot disagree with another's.
        loss, y_pred = plan.scores.loss, keras.tree.flatten(plan.head.sample())[0]
        terms.append(Term(loss.name, loss, None, y_pred, None, _blank(loss, None, y_pred)))
        weigh(None, None, y_pred, None)
        return terms, found[0], found[1]

    def step(x: Any, y: Any, sample_weight: Any) -> None:
        terms.clear()
        with ExitStack() as stack:
            stack.enter_context(plan.by_position((x, y, sample_weight)))
            y_pred = model(x, **compat.training_keywords(model, plan.trains))
            stack.enter_context(watching(model, terms.append, None if plan.scores else _blank))
            compat.training_loss(model, x, y, y_pred, sample_weight)
        weigh(x, y, y_pred, sample_weight)

    def run() -> None:
        trial.hook = ShapeRun(trial)
        trial.run(trial.one_row(trial.inputs(), 0))

    forward = Forward([model], step, (keras.utils.unpack_x_y_sample_weight(batch), {}))
    trial = checker.trial(forward, [key for key, x in forward.inputs.items() if has_rows(x)])
    trial.first_that_runs(run)
    return terms, found[0], found[1]


def _blank(loss: Any, y_true: Any, y_pred: Any) -> Any:
    """Stand in for a loss that goes by row, with values of the right shape and mask."""
    values = keras.ops.zeros(y_pred.shape[:-1], loss.dtype)
    if compat.ignored_class(loss) is not None:
        compat.set_mask(values, keras.ops.ones(y_pred.shape[:-1], "bool"))
    return values


def _trimmed(
    model: Model, plan: SplitPlan, checker: Checker, forward: Forward | None, batch: Any
) -> SplitPlan:
    if plan.has_own_step or not forward:
        raise padding.refusal(
            f"in one pass we cannot see what the model's own `{plan.name}` does with the padding. "
            "Leave out `count=` and `whole_batch_loss=False`, and its calls are trimmed."
        )
    batch = arrays.map_arrays(devices.gathered, batch)
    found = checks.of_model(forward, batch, checker.context)
    if found and found.outputs:
        with suppress(CannotServe):  # the outputs are then padded again, which takes longer
            if not plan.scores:
                scores = Scores(model, batch, logs.outputs_of(found, 4), None)
                plan = replace(plan, scores=scores, keeps_outputs=False)
        found = logs.with_sources_of_the_loss(model, found, plan.scores, batch, plan.trains)
    if not (found and found.sources):
        raise padding.refusal(padding.UNMARKED)
    return replace(plan, padding=found)


def verdict_on_model(model: Model, checker: Checker, batch: Any, trains: bool) -> Verdict | None:
    forward = _call_of(model, batch, trains)
    return checker.of_call(forward) if forward else None


def _call_of(model: Model, batch: Any, trains: bool) -> Forward | None:
    """Catch the call of the model that Keras's step makes. Returns `None` if that fails."""
    found, x = [], keras.utils.unpack_x_y_sample_weight(batch)[0]

    def call(stock: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if compat.is_symbolic():
            return stock(*arguments, **keywords)
        found.append(Forward([model], stock, (arguments, keywords), in_call=True))
        raise Stop

    with compat.wrap_call(model, call):
        try:
            model(x, **compat.training_keywords(model, trains))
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
        inner = table.unwrapped(metric := keras.metrics.get(metric))
        if not isinstance(inner, keras.Loss):
            return bool(table.goes_by_row(metric, y_pred))
        # It gives one number, which one pass weighs as it does the main loss.
        is_mean = inner.reduction not in SUMS and compat.ignored_class(inner) is None
        is_by_rows = not (is_weighted or any(term.basis() for term in terms))
        return is_mean and is_by_rows and bool(table.goes_by_row(inner, y_pred))

    metrics = compat.metrics_as_given(model)
    return not members.is_own(model, "compute_metrics") and all(starmap(adds_up, metrics))
