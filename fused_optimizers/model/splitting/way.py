"""Which way a step is split: its calls are cut, unless one pass is known to be right.

One pass runs the whole step on each micro-batch, so it must know how losses, logs and state
combine. Cutting the calls needs to know nothing of the step, and costs a second forward pass.

The choice reads types and shapes, never values: a masked mean agrees on a first batch without
padding, and is far off on the next. Types are read here. Shapes show while the step is traced or
first run, which then ends with `CannotCombine` or `CannotCut`, before it has changed anything.
"""

from dataclasses import dataclass
from typing import Any

import keras

from ... import compat
from ...backends.base.autodiff import CannotCut
from ...backends.base.loop import Tensors
from ...optimizers.conversion import find_all
from ...protocols import Model
from .. import members
from ..counting import CannotCombine, Count, Counter
from . import row_check
from .batch_norm import Passes, training_layers
from .forward import Forward
from .row_check import Findings

# In bytes, for one batch on one device. A language model's logits are soon larger.
LARGE_OUTPUTS = 256e6
# Keras's losses whose value for a row depends on that row alone, by the name of their function.
_BY_ROW = {
    *("mean_squared_error", "mean_absolute_error", "mean_absolute_percentage_error"),
    *("mean_squared_logarithmic_error", "cosine_similarity", "huber", "log_cosh", "poisson"),
    *("hinge", "squared_hinge", "categorical_hinge", "kl_divergence", "ctc", "dice", "tversky"),
    *("binary_crossentropy", "binary_focal_crossentropy", "categorical_crossentropy"),
    *("categorical_focal_crossentropy", "categorical_generalized_cross_entropy"),
    *("sparse_categorical_crossentropy", "sparse_categorical_focal_crossentropy"),
}


@dataclass(frozen=True)
class SplitOptions:
    """The arguments of `split_batches`, but for the size."""

    count: Count | None = None
    whole_batch_loss: bool | None = None
    batch_norm_passes: Passes = 1


def _goes_by_row(loss: Any) -> bool:
    loss = keras.losses.get(loss) if isinstance(loss, str) else loss
    function = getattr(loss, "fn", loss)
    if not (compat.is_of_keras(loss) and compat.is_of_keras(function)):
        return False
    axes = [] if function is loss else keras.tree.flatten(compat.loss_settings(loss).get("axis"))
    return getattr(function, "__name__", "") in _BY_ROW and 0 not in axes


def _against_one_pass(model: Model, name: str, has_own_step: bool) -> str | None:
    if has_own_step:
        return f"the model has its own `{name}`"
    for method in ("compute_loss", "compute_loss_and_updates"):
        if members.is_own(model, method):
            return f"the model has its own `{method}`"
    if model.activity_regularizer is not None:
        return "the model itself has an activity regularizer"
    for loss in keras.tree.flatten(model.loss):
        if loss is not None and not _goes_by_row(loss):
            name = getattr(loss, "name", None) or getattr(loss, "__name__", loss)
            return f"the loss '{name}' may depend on the whole batch"
    return None


class Way:
    """For one kind of step of one compiled model."""

    def __init__(self, model: Model, name: str, has_own_step: bool, options: SplitOptions) -> None:
        self.has_own_step, self.count = has_own_step, options.count
        self.trains, self.predicts = name == "train_step", name == "predict_step"
        self.networks = members.networks_of(model)
        self.optimizers = members.optimizers_of(model) if self.trains else []
        # What the row check has found, by the signature of a call; and for the model's own call.
        self.findings: dict[Any, Findings] = {}
        self.of_model: Findings | None = None
        # Whether its calls have been checked, and whether a batch has gone through.
        self.is_checked, self.is_settled = self.predicts, False
        # Whether the running step can be given up, to be made again in the other way.
        self.can_retry = False
        # Whether the running batch has run out of memory before; and its rows on all replicas.
        self.ran_out_of_memory, self.all_rows = False, None
        self.warning: str | None = None
        # For one pass: its counters, by reductions; and whether outputs were too large to keep.
        self.counters: dict[frozenset[str], Counter] = {}
        self.has_large_outputs = False
        self._why_cut = None if self.predicts else _against_one_pass(model, name, has_own_step)
        self.is_asked, self._has_tried_one_pass = True, False
        needs_passes = (
            options.batch_norm_passes != 1 and self.trains and training_layers(self.layers)
        )
        if self.predicts:
            self.cuts, self.reason = False, ""
        elif options.whole_batch_loss or needs_passes:
            asked = "whole_batch_loss=True" if options.whole_batch_loss else "batch_norm_passes"
            self.cuts, self.reason = True, f"`{asked}` asks for it"
        elif options.whole_batch_loss is False or options.count:
            asked = "count=" if options.whole_batch_loss is None else "whole_batch_loss=False"
            self.cuts, self.reason = False, f"`{asked}` asks for it"
        else:
            self.is_asked, self.cuts = False, self._why_cut is not None
            self.reason = self._why_cut or "the step is Keras's own, and its losses go row by row"

    @property
    def layers(self) -> list[Any]:
        inner = {id(x) for network in self.networks for x in compat.all_layers(network)[1:]}
        roots = (network for network in self.networks if id(network) not in inner)
        return list({id(x): x for root in roots for x in compat.all_layers(root)}.values())

    @property
    def is_certain(self) -> bool:
        """Whether this is one pass by the rule, which must end if the shapes do not allow it."""
        return not (self.cuts or self.is_asked or self.warning)

    def check(self, forward: Forward, inputs: Tensors, rows: Any, size: int) -> Findings:
        findings = row_check.check(forward, inputs, rows, size)
        if inputs[findings.cut[0]].shape[0] > 1:  # one row shows no mixing
            self.findings[forward.signature] = findings
        return findings

    def use_findings(self, findings: Findings) -> None:
        """Take in what the model's own call has shown."""
        self.of_model = findings
        reason = findings.against_one_pass
        if findings.cuts_sub_models:
            reason = "the model's `call` couples the rows that its sub-models give"
        if reason and self.is_certain:
            self.cuts, self.reason, self._why_cut = True, reason, reason

    # Changing the way

    @property
    def falls_back_for_large_outputs(self) -> bool:
        return self.can_retry and not (self.is_asked or self._has_tried_one_pass)

    @property
    def falls_back_for_uncut_layers(self) -> bool:
        """One pass is a guess here, so only a step that was written for it gets it."""
        was_written_for_it = any(map(find_all, self.optimizers))
        return self.falls_back_for_large_outputs and (
            was_written_for_it or not (self.has_own_step and self.trains)
        )

    def large_outputs(self) -> CannotCut:
        return _LargeOutputs(f"its outputs for one batch take over {LARGE_OUTPUTS / 1e6:.0f} MB.")

    def change(self, error: ValueError) -> None:
        """After the step was given up: take the other way, or raise if there is none."""
        while isinstance(error.__context__, type(error)):  # Keras's layers reword an error
            error = error.__context__
        may_cut = self.can_retry and not (self.cuts or self.is_asked)
        if isinstance(error, CannotCombine) and may_cut:
            self.cuts, self._has_tried_one_pass, self.warning = True, True, None
            self.reason = self._why_cut or "no single weight for a micro-batch suits its losses"
            return
        is_large = isinstance(error, _LargeOutputs)
        if (
            isinstance(error, CannotCut)
            and self.cuts
            and (is_large or self.falls_back_for_uncut_layers)
        ):
            self.cuts, self._has_tried_one_pass = False, True
            self.warning = (
                f"`split_batches` takes one pass over the micro-batches, though {self.reason}, "
                f"because {error} That is exact only if the loss is a mean over independent rows. "
                "If it is, say so with `whole_batch_loss=False`; if it averages over something "
                "else, such as unmasked tokens, give that number as `count=`."
            ) + " If there is room for the outputs, `whole_batch_loss=True` is exact." * is_large
            self.reason = "its outputs are large" if is_large else "its calls cannot be cut"
            return
        if isinstance(error, CannotCut):
            raise ValueError(f"`split_batches` cannot cut this model's calls: {error}") from error
        raise error


class _LargeOutputs(CannotCut):
    pass
