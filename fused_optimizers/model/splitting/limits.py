"""What splitting cannot reproduce: the refusals, and the warnings."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import keras

from ... import compat
from ...backends import backend
from ...core.micro_batch import name_of
from ...optimizers.conversion import find_all
from ...protocols import Model, Tensor, Variable
from ...shadowing import wrapped
from ...warnings import AccumulationWarning
from ..averaging import is_mean
from ..loss_terms import Term


def refusal(reason: str) -> ValueError:
    return ValueError(f"`split_batches` cannot give this model's large batch: {reason}")


def check_layers(model: Model) -> None:
    for layer in compat.all_layers(model):
        if isinstance(layer, keras.layers.RNN) and layer.stateful:
            raise refusal(
                f"'{layer.name}' is stateful, so it keeps a state for each row of the whole batch."
            )


def optimizers_in(model: Model) -> dict[str, Any]:
    """The optimizers that the model holds, without those that they wrap, by attribute."""
    held = {
        id(value): (f"{name}[{place}]" if value is not attribute else name, value)
        for name, attribute in vars(model).items()
        for place, value in enumerate(_members(attribute))
        if isinstance(value, keras.optimizers.Optimizer)
    }
    inner = {id(o) for _, outer in held.values() for o in compat.inner_optimizers(outer)[1:]}
    return dict(pair for key, pair in held.items() if key not in inner)


def optimizer_of(model: Model, has_own_step: bool) -> Any:
    """The optimizer through which `train_step` updates."""
    if not has_own_step:
        return model.optimizer
    found = list(optimizers_in(model).items())
    if len(found) > 1 and not find_all(model.optimizer):  # `compile` makes one unasked
        found = [(name, value) for name, value in found if value is not model.optimizer]
    if len(found) > 1:
        raise refusal(
            f"its `train_step` has several optimizers ({', '.join(name for name, _ in found)}). "
            "As in a GAN, each update would need the one before it, on the whole batch."
        )
    optimizer = found[0][1] if found else None
    if len(find_all(optimizer)) != 1:
        raise refusal(
            "it has its own `train_step`, which needs one accumulating optimizer, such as "
            "`AdamAccumulated(1)` or `accumulated(optimizer, 1)`. "
            f"Received: optimizer={type(optimizer).__name__}"
        )
    return optimizer


def _members(attribute: Any) -> list[Any]:
    if isinstance(attribute, dict):
        return list(attribute.values())
    return list(attribute) if isinstance(attribute, list | tuple) else [attribute]


@contextmanager
def no_writes_to_weights(model: Model) -> Iterator[None]:
    """For the rest of a `train_step`, whose update is put off until the last micro-batch."""

    def refuse(variable: Variable, *_: Any) -> None:
        raise refusal(
            f"its `train_step` changes '{name_of(variable)}' after the optimizer's call, which "
            "would happen at each micro-batch, and before the update. Do that in a callback's "
            "`on_train_batch_end`, or in the weight's `constraint`."
        )

    with ExitStack() as stack:
        made = (v for layer in compat.all_layers(model) for v in compat.own_weights(layer)[0])
        for variable in made:
            stack.enter_context(wrapped(variable, "assign", partial(refuse, variable)))
        yield


class Notices:
    """The warnings of one `split_batches` call, each given once."""

    def __init__(self, names_batch_norm: bool = True) -> None:
        self.names_batch_norm, self._named_batch_norm = names_batch_norm, False
        self._means: dict[str, bool] = {}
        self.has_joined_outputs = False

    @contextmanager
    def of_batch_norm(self, model: Model) -> Iterator[None]:
        training: dict[str, None] = {}

        @backend.untraced
        def call(name: str, stock: Callable[..., Any], *given: Any, **keywords: Any) -> Any:
            if keywords.get("training"):
                training[name] = None
            return stock(*given, **keywords)

        with ExitStack() as stack:
            is_due = self.names_batch_norm and not self._named_batch_norm
            for layer in compat.all_layers(model) if is_due else ():
                if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable:
                    stack.enter_context(wrapped(layer, "call", partial(call, layer.name)))
            yield
        if training and not self._named_batch_norm:
            self._named_batch_norm = True
            names = ", ".join(list(training)[:5]) + ", ..." * (len(training) > 5)
            _warn(
                "BatchNormalization normalises each micro-batch by its own statistics, so training "
                f"is not the large batch's: {names}. Use GroupNormalization or LayerNormalization, "
                "or freeze it. `match_batch_norm(model, micro_batches_per_batch)` corrects only "
                "its moving statistics."
            )

    def is_mean_of_rows(
        self, name: str, function: Callable[..., Tensor], pair: tuple[Any, ...], is_counted: bool
    ) -> bool:
        """For a metric's function that returns one number. Warns unless a `count` may fit it."""
        if name not in self._means:
            self._means[name] = is_mean(Term(name, _AsLoss(function), pair[0], pair[1], None))
            if not self._means[name] and not is_counted:
                _warn(
                    f"The metric '{name}' returns one number that is no plain mean over rows, so "
                    "its mean over micro-batches may differ from the large batch's. Make it return "
                    "one value per row, or a `keras.metrics.Metric` that keeps sums."
                )
        return self._means[name]


class _AsLoss:
    dtype = "float32"

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self._function = function

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: None) -> Tensor:
        return self._function(y_true, y_pred)


def _warn(message: str) -> None:
    warnings.warn(message, AccumulationWarning, stacklevel=3)
