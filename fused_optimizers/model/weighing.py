"""`weigh_batches`: declare how much each micro-batch counts."""

from ..optimizers.conversion import find_all
from ..protocols import Model
from .counting import Count, check_count
from .hooks import StepHooks, hooks_of


def weigh_batches(model: Model, count: Count | None = None) -> None:
    """Declare what the model's loss divides by, or vouch for a `train_step` of your own.

    `fit` and `train_on_batch` weigh the micro-batches of Keras's own step without this call. With
    it they weigh those of any step, and raise where they would otherwise warn that no single
    weight is right. It lasts through a new `compile`, but is not saved with the model.

    ```python
    model.compile(AdamAccumulated(4), loss=mean_over_labelled_positions)
    weigh_batches(model, count=lambda x, y, y_pred, sample_weight: keras.ops.sum(y > 0))
    ```

    Args:
        model: A compiled model whose optimizer is, or wraps, an accumulating one.
        count: A function of `(x, y, y_pred, sample_weight)` that gives the weight, or `"sum"`
            for a loss that divides by nothing. By default it is the number of terms that the loss
            averages over: rows, unmasked positions, or the weights' sum for
            `mean_with_sample_weight`. A `train_step` of your own need not call `compute_loss` if
            a function is given; `y_pred` is then `None`.
    """
    optimizer = getattr(model, "optimizer", None)
    if not find_all(optimizer):
        raise ValueError(
            "Call `weigh_batches` after `compile`, on a model with an accumulating optimizer. "
            f"Received: a model whose optimizer is {type(optimizer).__name__}"
        )
    check_count(count)
    (hooks_of(model) or StepHooks(model)).weigh_by(count)
