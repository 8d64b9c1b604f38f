"""The plan for one kind of step: one pass or cut calls, and why. It also puts itself into words."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

from ... import compat
from ...model import members
from ...model.counting import Count
from ...optimizers.conversion import find_all
from ..check.checker import Verdicts
from ..check.verdict import Cause, Verdict
from ..positions.head import Head
from ..positions.scores import Backward, Scores
from ..recompute import Stretch, block_label
from ..trim_padding.padding import Padding, trimming


@dataclass(frozen=True)
class SplitOptions:
    """Holds the arguments of `split_batches`, but for the size."""

    count: Count | None = None
    whole_batch_loss: bool | None = None
    batch_norm_passes: int | Literal["exact"] = "exact"
    recompute: bool | tuple[Any, ...] = False
    positions: int | None = None
    trim_padding: bool = False
    # Whether "auto" has turned on `recompute` or `positions`. They then act only where they can.
    is_chosen: bool = False


@dataclass(frozen=True, eq=False)
class SplitPlan:
    """Says how a step is split, for the batches of one structure. It is made before they run."""

    name: str
    has_own_step: bool
    options: SplitOptions
    # The layers and the optimizers that the step is known to reach.
    roots: tuple[Any, ...]
    optimizers: tuple[Any, ...]
    one_pass: bool
    reason: str
    # Whether the user has asked for one pass.
    is_declared: bool = False
    # For one pass: the verdict on the model's call, and whether the metrics need all outputs.
    of_model: Verdict | None = None
    keeps_outputs: bool = False
    # For cut calls. Each call is checked when the step, or its trace, first makes it.
    verdicts: Verdicts = field(default_factory=Verdicts)
    # What is recomputed; what stands in for the outputs; and for one pass, how it is trimmed.
    blocks: tuple[Any, ...] = ()
    scores: Scores | None = None
    padding: Padding | None = None

    @property
    def head(self) -> Head | None:
        return self.scores.head if self.scores else None

    @property
    def networks(self) -> tuple[Any, ...]:
        """The roots, with the model's trunk in its place if the head runs apart."""
        return (self.head.trunk, *self.roots[1:]) if self.head else self.roots

    @contextmanager
    def by_position(self, batch: Any, backward: Backward | None = None) -> Iterator[None]:
        """Make `positions` and `trim_padding` act, for one step on this batch."""
        with ExitStack() as stack:
            if self.scores:
                stack.enter_context(self.scores.in_place_of_outputs(batch, self.trains, backward))
            if self.padding:
                stack.enter_context(trimming(self.roots[0], self.padding))
            yield

    @property
    def trains(self) -> bool:
        return self.name == "train_step"

    @property
    def trims(self) -> bool:
        """Whether padding is trimmed. `predict` never is, since it returns those outputs too."""
        return self.options.trim_padding and self.name != "predict_step"

    @property
    def way(self) -> str:
        return f"{'one pass' if self.one_pass else 'cut calls'}, since {self.reason}"

    def _found(self) -> list[Verdict]:
        return [] if self.one_pass else self.verdicts.all()

    def cut_layers(self) -> list[Any]:
        return [verdict.callee for verdict in self._found() if not verdict.cause]

    def whole_layers(self) -> list[Any]:
        return [verdict.callee for verdict in self._found() if verdict.cause]

    def whole_calls(self) -> list[str]:
        """Write a sentence for each call that sees the whole batch."""
        whole = {id(x.callee): x for x in self._found() if x.cause}
        lines = []
        for x, *others in _by_kind(whole.values(), lambda x: (_type_of(x.callee), x.cause)):
            if x.culprit is x.callee:
                line = f"{x.why}, so it sees the whole batch."
            else:
                line = f"'{x.callee.name}' sees the whole batch, since {x.why}."
            lines.append(line + f" So do {len(others)} more of its type." * bool(others))
        return lines

    def batch_norms(self) -> list[Any]:
        verdicts = filter(None, [self.of_model] if self.one_pass else self._found())
        return [layer for verdict in verdicts for layer in verdict.batch_norms]

    def savings(self) -> list[str]:
        """Write a sentence each for the blocks, the head and the padding."""
        lines = [f"Recomputed: {listed(self.blocks, 50)}."] * bool(self.blocks)
        lines += filter(None, [self.kept_blocks()])
        if head := self.head:
            lines.append(f"{head.size} positions at a time: {listed(head.operations)}, the loss.")
        if self.padding or any(self.verdicts.paddings.values()):
            lines.append("Rows are sorted by length, and their padding is trimmed.")
        return lines

    # Warnings

    def kept_blocks(self) -> str | None:
        """Write a warning if `recompute` finds no blocks, or cannot run some again."""
        if self.options.recompute and self.trains and not self.blocks:
            return "`recompute=True` finds no blocks in this model. Give it a list of layers."
        reasons = dict.fromkeys(x.why for x in self.verdicts.of_blocks.values() if x.cause)
        kept = " and ".join(list(reasons)[:3])
        return f"Some blocks keep their activations, since {kept}." if kept else None

    def inexact(self) -> str | None:
        """Write a warning if the user has declared one pass for a model that is not clean."""
        verdict, remedy = self.of_model, "Leave out `count=` and `whole_batch_loss=False`"
        if not (self.one_pass and verdict):
            return None
        if (inexact := verdict.in_micro_batches()).cause:
            return (
                f"In one pass, training is not the large batch's, since {inexact.why}. {remedy}, "
                "and it sees the whole batch."
            )
        if verdict.batch_norms and self.options.batch_norm_passes != 1:
            return (
                "In one pass, BatchNormalization takes each micro-batch's own statistics, so "
                f"training is not the large batch's: {listed(verdict.batch_norms)}. {remedy}, "
                "freeze it, or accept that with `batch_norm_passes=1`."
            )
        if verdict.cause is Cause.LOSS:
            return (
                f"{verdict.why}. In one pass, that is taken to be divided by the same count as "
                f"the loss. Give `add_loss` a value for each row. Or: {remedy}."
            )
        return None

    def mostly_whole(self) -> str | None:
        """Write a warning if most weights are in layers that see the whole batch."""
        whole = self.whole_layers()
        cut = {id(v) for layer in members.layers_in(self.cut_layers()) for v in layer.weights}
        uncut = {id(v): v for x in members.layers_in(whole) for v in members.own_weights(x)}
        sizes = [
            members.count_numbers([v for k, v in uncut.items() if (k in cut) == x]) for x in (0, 1)
        ]
        if not whole or (cut and sizes[0] <= sizes[1]):
            return None
        return (
            "`split_batches` gives the large batch's result, but saves this model little memory. "
            f"{' '.join(self.whole_calls()[-3:])} Move what concerns the whole batch into a layer "
            "of its own, and the rest is cut."
        )

    def rounds_steps_away(self) -> str | None:
        """Write a warning if a stock optimizer computes in the dtype of 16-bit weights."""
        rules = (x for each in self.optimizers for x in compat.inner_optimizers(each))
        stock = [x for x in rules if not (find_all(x) or isinstance(x, compat.WRAPPERS))]
        for rule in (x for x in stock if x.built):
            for dtype in {v.dtype for v in compat.model_variables(rule)} & {"float16", "bfloat16"}:
                return (
                    f"Keras's {type(rule).__name__} computes in {dtype} for such weights, so it "
                    "loses small steps or never moves them. Compile with "
                    f"`fused_optimizers.{type(rule).__name__}Accumulated(1)`, which keeps them."
                )
        return None

    def out_of_memory(self) -> str | None:
        """Write a note for the error: what saw the whole batch, and how to declare a shortcut."""
        if self.one_pass:
            return _METRICS if self.keeps_outputs else None
        return (
            f"`split_batches` took {self.way}. So the loss saw the model's outputs for the whole "
            f"batch. {' '.join(self.whole_calls()[-5:])} If the loss is a mean over independent "
            "rows, say so with `whole_batch_loss=False`. If it divides by something else, give "
            'that as `count=`, and if by nothing, `count="sum"`.'
        )


_METRICS = (
    "`split_batches` kept the model's outputs for the whole batch, since a metric is not known to "
    "add up over micro-batches. If it is a mean over rows, say so with `whole_batch_loss=False`."
)


def _by_kind(things: Iterable[Any], kind: Callable[[Any], Any]) -> list[list[Any]]:
    """Group the things of each kind that has many. Each of the others is a group by itself."""
    groups: dict[Any, list[Any]] = {}
    for thing in things:
        groups.setdefault(kind(thing), []).append(thing)
    return [
        x
        for group in groups.values()
        for x in ([group] if len(group) > 3 else ([y] for y in group))
    ]


def listed(parts: Iterable[Any], most: int = 5) -> str:
    """Name layers or blocks. Of many that have one type, this gives the number."""
    names = []
    for group in _by_kind({block_label(x): x for x in parts}.values(), _type_of):
        first, last = group[0], group[-1]
        if len(group) == 1:
            names.append(block_label(first))
        elif isinstance(first, Stretch):
            names.append(f"{len(group)} stretches, {block_label(first)} and so on")
        else:
            names.append(f"{len(group)} x {_type_of(first)} ('{first.name}' to '{last.name}')")
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)


def _type_of(part: Any) -> str:
    return type(getattr(part, "module", part)).__name__
