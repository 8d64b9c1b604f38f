"""`weigh_batches`: make `fit` tell the optimizer how much each micro-batch counts."""

from ..optimizers.conversion import find_all
from ..protocols import Model
from .counting import Count, check_count
from .hooks import StepHooks, hooks_of


def weigh_batches(model: Model, count: Count | None = None) -> None:
    """Make `fit` and `train_on_batch` weigh each micro-batch by the size of its loss.

    Without this all micro-batches count equally, which is wrong for a short last batch and for
    padded sequences. The logged training loss becomes the large batch's too. The weighing
    continues after a new `compile`. After `load_model`, call this again; a warning says so.

    ```python
    model.compile(AdamAccumulated(4), loss="sparse_categorical_crossentropy")
    weigh_batches(model)
    ```

    Args:
        model: A compiled model whose optimizer is, or wraps, an accumulating one.
        count: A function of `(x, y, y_pred, sample_weight)` that gives the weight. By default
            it is the number of terms that the loss averages over: rows, unmasked positions, or
            the weights' sum for `mean_with_sample_weight`. If the loss has parts that average
            over different things, no single weight is right, and the first step raises. A
            `train_step` of your own need not call `compute_loss` if `count` is given; `y_pred`
            is then `None`.
    """
    optimizer = getattr(model, "optimizer", None)
    if not find_all(optimizer):
        raise ValueError(
            "Call `weigh_batches` after `compile`, on a model with an accumulating optimizer. "
            f"Received: a model whose optimizer is {type(optimizer).__name__}"
        )
    check_count(count)
    (hooks_of(model) or StepHooks(model)).weigh_by(count)
