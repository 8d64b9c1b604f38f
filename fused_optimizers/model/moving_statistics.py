"""Keep BatchNormalization's moving statistics at the large batch's pace."""

import keras

from .. import compat
from ..core.arguments import check_steps
from ..protocols import Model

_ORIGINAL = "_momenta_before_matching"


def match_batch_norm(model: Model, accumulation_steps: int) -> None:
    """Set each BatchNormalization's momentum to `momentum ** (1 / accumulation_steps)`.

    The moving statistics advance at every micro-batch, so otherwise they forget k times too fast.
    Nested models are included. Calling this again, with any k, starts from the original
    momentum. Training still normalises each micro-batch by its own statistics, so it is still
    not the large batch's. For that, see `batch_norm_passes` of `split_batches`.
    """
    steps = check_steps(accumulation_steps)
    for layer in compat.all_layers(model):
        if isinstance(layer, keras.layers.BatchNormalization):
            names = ["momentum"] + ["renorm_momentum"] * getattr(layer, "renorm", False)
            originals = vars(layer).setdefault(_ORIGINAL, {})
            for name in names:
                momentum = getattr(layer, name)
                original, matched = originals.get(name, (None, None))
                if momentum != matched:  # never matched, loaded from a file, or set since
                    original = _unmatched(momentum)
                originals[name] = (original, original ** (1 / steps))
                setattr(layer, name, originals[name][1])
        elif isinstance(layer, keras.Model):
            layer.train_function = None  # a step traced before holds the old momentum


def _unmatched(momentum: float) -> float:
    """Return the momentum before any matching. A saved model keeps only the matched number.

    People write at most four decimals, so a number that is, to 13 digits, a root of such a one
    was matched before.
    """
    for steps in range(1, 4097):
        original = round(momentum**steps, 4)
        if abs(original ** (1 / steps) - momentum) < 1e-14:
            return original
    return momentum
