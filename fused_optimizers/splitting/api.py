"""`split_batches`."""

import numbers
from collections.abc import Sequence
from typing import Any, Literal

import keras

from ..core.arguments import is_positive, is_word, require
from ..model import members
from ..model.counting import Count, check_count
from ..model.hooks import ModelHooks, hooks_of
from ..protocols import Model
from .auto.auto import AutoSplitter
from .plan.plan import SplitOptions
from .splitter import Splitter


class Split:
    """The result of `split_batches`. Print it to see what is cut, what is not, and why.

    Once the split is undone or replaced, its attributes are `None`.
    """

    def __init__(self, splitter: Splitter | None) -> None:
        self._given = splitter

    @property
    def _splitter(self) -> Splitter | None:
        return self._given if self._given and self._given.is_active else None

    @property
    def micro_batch_size(self) -> int | None:
        """The size in use; `None` until "auto" has chosen one."""
        return self._splitter.size if self._splitter else None

    @property
    def whole_batch_loss(self) -> bool | None:
        """Whether the calls are cut, rather than one pass taken; `None` until the first batch."""
        run = self._splitter.reporter.main if self._splitter else None
        return not run.plan.one_pass if run else None

    def __repr__(self) -> str:
        head = f"Split(micro_batch_size={self.micro_batch_size})"
        return f"{head}: {self._splitter.reporter.describe()}" if self._splitter else head


def _checked_blocks(model: Model, recompute: Any) -> bool | tuple[Any, ...]:
    if isinstance(recompute, bool):
        return recompute
    known = set(map(id, members.layers_in(members.roots_of(model))))
    are_layers = isinstance(recompute, list | tuple) and known.issuperset(map(id, recompute))
    rule = "`recompute` must be a bool, or a list of layers of this model."
    require(are_layers, rule, recompute=recompute)
    return tuple(recompute)


def split_batches(
    model: Model,
    micro_batch_size: int | Literal["auto"] | None,
    *,
    count: Count | None = None,
    whole_batch_loss: bool | None = None,
    memory_limit: int | None = None,
    batch_norm_passes: int | Literal["exact"] = "exact",
    recompute: bool | Sequence[keras.Layer] = False,
    positions: int | None = None,
    trim_padding: bool = False,
) -> Split:
    """Make the model take each batch in micro-batches, with the result of the whole batch.

    `fit`, `evaluate`, `predict` and the `*_on_batch` calls keep their batch size, and give the
    weights, history, callback calls and `iterations` that they give without this line. It lasts
    through a new `compile`. It is not saved, so call it again after `load_model`.

    ```python
    model.compile("adam", loss="mse")
    split_batches(model, 8)
    model.fit(x, y, batch_size=256)  # 8 rows in memory at a time
    ```

    Args:
        model: A Keras model, with any loss, `train_step` and optimizers.
        micro_batch_size: The most rows that one device holds at once. `"auto"` finds the largest
            that fits, at the first batch. `None` undoes the call.
        count: Declares what the loss divides by, and so asks for one pass: a function of
            `(x, y, y_pred, sample_weight)`, or `"sum"` for a loss that divides by nothing.
        whole_batch_loss: `True` runs the step once, on the whole batch, and cuts its calls of
            layers, which costs a second forward pass. `False` declares that the loss is a mean
            over independent rows, and takes one pass, with the whole step on each micro-batch.
            By default the calls are cut, unless one pass is known to be right.
        memory_limit: For `"auto"`, the most bytes that a device may hold; on a CPU, the process.
            By default, what is available.
        batch_norm_passes: `"exact"` repeats the micro-batches until training BatchNormalization
            has the large batch's statistics. A number sets a limit, and 1 lets each micro-batch
            use its own.
        recompute: `True` keeps only what passes between the model's blocks, and runs each block
            again for its gradient. A list of layers names the blocks.
        positions: Runs the model's head, the loss and the metrics on this many positions at a
            time, so that a row's logits never exist at once.
        trim_padding: Sorts a batch's rows by length, and leaves out the padding of each
            micro-batch. Raises for a model that reads its padding.

    Returns:
        A `Split`. After the first batch, printing it shows the plan.
    """
    if not isinstance(model, keras.Model):
        raise ValueError(f"`model` must be a Keras model. Received: {type(model).__name__}")
    check_count(count)
    size: Any = micro_batch_size
    passes, is_auto = batch_norm_passes, is_word(size, "auto")
    rule = '`micro_batch_size` must be an integer >= 1, "auto", or `None` to undo the call.'
    require(size is None or is_auto or is_positive(size), rule, micro_batch_size=size)
    rule = "`whole_batch_loss` must be a bool, or `None` to leave the choice to us."
    require(isinstance(whole_batch_loss, bool | None), rule, whole_batch_loss=whole_batch_loss)
    rule = '`batch_norm_passes` must be an integer >= 1, or "exact".'
    require(is_word(passes, "exact") or is_positive(passes), rule, batch_norm_passes=passes)
    if passes not in (1, "exact"):
        rule = "`batch_norm_passes` cuts the model's calls, so leave `whole_batch_loss` out."
        require(whole_batch_loss is not False, rule, batch_norm_passes=passes)
        passes = int(passes)
    rule = "`positions` must be an integer >= 1, or `None`."
    require(positions is None or is_positive(positions), rule, positions=positions)
    rule = "`trim_padding` must be a bool."
    require(isinstance(trim_padding, bool), rule, trim_padding=trim_padding)
    if memory_limit is not None:
        rule = '`memory_limit` must be a number of bytes, and needs `micro_batch_size="auto"`.'
        is_valid = is_auto and is_positive(memory_limit, numbers.Real)
        require(is_valid, rule, memory_limit=memory_limit, micro_batch_size=size)
    blocks = _checked_blocks(model, recompute)
    if size is None:
        if hooks := hooks_of(model):
            hooks.split_by(None)
        return Split(None)
    hooks = hooks_of(model) or ModelHooks(model)
    positions = positions and int(positions)
    options = SplitOptions(count, whole_batch_loss, passes, blocks, positions, trim_padding)
    splitter: Splitter = (
        AutoSplitter(model, hooks, memory_limit, options)
        if is_auto
        else Splitter(model, hooks, int(size), options)
    )
    hooks.split_by(splitter)
    return Split(splitter)
