"""What is known of Keras's own layers, operations, losses and metrics, so that none has to run.

An entry goes by exact type. It gives the axes of the input along which values meet, or move. Rows
meet if that is axis 0, and positions if it is axis 1. Padding counts if it lies along such an axis,
unless a mask hides it. tests/splitting/test_table.py holds each entry against a trial.
"""

import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import keras

from ... import compat
from .verdict import Cause

Axes = Iterable[int] | int | None


class CallShapes(NamedTuple):
    """Describes a call by its arguments, and by the shapes of those with rows and of the others."""

    arguments: dict[str, Any]
    rows: Sequence[tuple[Any, ...]]
    shared: Sequence[tuple[Any, ...]] = ()

    @property
    def rank(self) -> int:
        return len(self.rows[0])

    def after(self, axis: int = 0) -> range:
        return range(axis % self.rank + 1, self.rank)


def _named(name: str) -> Callable[[Any, CallShapes], Axes]:
    """Make the entry of a type whose attribute names its axes, or with `None` all of them."""
    return lambda x, call: range(call.rank) if getattr(x, name) is None else getattr(x, name)


def _broadcast(_: Any, call: CallShapes) -> Axes:
    """Return the axes along which the inputs differ in size, or a shared one is no constant."""
    if any(len(x) != call.rank for x in call.rows) or any(len(x) > call.rank for x in call.shared):
        return None
    shared = [i - len(x) for x in call.shared for i, size in enumerate(x) if size != 1]
    return shared + [i for i in call.after() if len({x[i] for x in call.rows}) > 1]


def _merge(layer: Any, call: CallShapes) -> Axes:
    return call.after() if (axes := _broadcast(layer, call)) is None else axes


def _convolution(layer: Any, call: CallShapes) -> Axes:
    is_pointwise = set(layer.kernel_size) == set(layer.strides) == {1}
    return -1 if is_pointwise and layer.data_format == "channels_last" else call.after()


def _equation(equation: str, call: CallShapes) -> Axes:
    """Return the axes from the first one on that does not keep its place in an einsum."""
    given, arrow, result = equation.replace(" ", "").partition("->")
    inputs = given.split(",")
    if not arrow or len({len(x) for x in call.rows}) > 1:
        return None
    if "..." in equation:
        own, others = inputs[: len(call.rows)], inputs[len(call.rows) :]
        leads = all(x.startswith("...") for x in (*own, result)) and "..." not in "".join(others)
        return range(call.rank + 3 - max(map(len, own)), call.rank) if leads else None
    for axis, letter in enumerate(inputs[0]):
        kept = all(x[axis : axis + 1] == letter for x in (*inputs[: len(call.rows)], result))
        if not kept or letter in "".join(inputs[len(call.rows) :]):
            return range(axis, call.rank)
    return ()


def _attention(layer: Any, call: CallShapes) -> Axes:
    mask = call.arguments.get("attention_mask")
    axes = keras.tree.flatten(getattr(layer, "attention_axes", None) or 1)
    if call.rank < 3 or (mask is not None and len(mask.shape) < 3):
        return None
    return [*axes, *call.after()]


def _dropout(layer: Any, call: CallShapes) -> Axes:
    return () if (getattr(layer, "noise_shape", None) or [1])[0] in (None, 1) else None


def _lookup(layer: Any, call: CallShapes) -> Axes:
    return () if layer.output_mode == "int" else -1


def _image(_: Any, call: CallShapes) -> Axes:
    return call.after() if {len(x) for x in call.rows} == {4} else None


def _mixing_images(_: Any, call: CallShapes) -> Axes:
    return range(call.rank) if call.arguments.get("training") else _image(_, call)


def _time_distributed(layer: Any, call: CallShapes) -> Axes:
    inner = CallShapes(call.arguments, [(call.rows[0][0], *call.rows[0][2:])])
    axes = mixed_axes(layer.layer, inner) if call.rank > 2 else None
    return None if axes is None or 0 in axes else [axis + 1 for axis in axes]


def _new_axis(operation: Any, call: CallShapes) -> Axes:
    axes = [axis % (call.rank + 1) for axis in keras.tree.flatten(operation.axis)]
    return range(axes[0], call.rank) if len(axes) == 1 else None


def _get_item(_: Any, call: CallShapes) -> Axes:
    key = call.arguments["key"]
    keys = key if isinstance(key, tuple) else (key,)
    if not all(isinstance(x, int | slice | type(...) | None) for x in keys):
        return None
    if keys[0] is ... and None not in keys:
        return range(call.rank + 1 - len(keys), call.rank)
    return range(next((i for i, x in enumerate(keys) if x != slice(None)), call.rank), call.rank)


def _reshape(operation: Any, call: CallShapes) -> Axes:
    (first, *rest), sizes = operation.newshape, call.rows[0][1:]
    keeps_rows = first == -1 and None not in sizes and math.prod(rest) == math.prod(sizes)
    return call.after() if keeps_rows else None


_LAYERS: dict[str, Callable[[Any, CallShapes], Axes]] = {
    "Identity ELU LeakyReLU ReLU Embedding Rescaling ActivityRegularization": lambda *_: (),
    "Dense TernaryDense Activation Masking": lambda *_: -1,
    "ReversibleEmbedding": lambda _, call: -1 if call.arguments.get("reverse") else (),
    "LSTMCell GRUCell SimpleRNNCell StackedRNNCells CategoryEncoding": lambda *_: -1,
    "ConvLSTMCell": lambda _, call: call.after(),
    "Dropout AlphaDropout GaussianDropout GaussianNoise SpatialDropout#": _dropout,
    "Softmax LayerNormalization RMSNormalization UnitNormalization": _named("axis"),
    "BatchNormalization": lambda x, call: x.axis if x.axis % call.rank else None,
    "GroupNormalization": lambda x, call: call.after() if x.axis % call.rank else None,
    "Normalization": lambda x, call: None if 0 in (a % call.rank for a in x.axis) else x.axis,
    "Add Subtract Multiply Average Maximum Minimum": _merge,
    "Concatenate": lambda x, call: x.axis if x.axis % call.rank else None,
    "Conv# SeparableConv# DepthwiseConv#": _convolution,
    # With one number for each row, an activation's last axis is that of the rows.
    "EinsumDense": lambda x, call: _equation(x.equation, call) if x.partial_output_shape else None,
    "Attention AdditiveAttention MultiHeadAttention GroupedQueryAttention": _attention,
    "Discretization Hashing IntegerLookup StringLookup": _lookup,
    # Without a fixed length, it pads to the batch's longest row.
    "TextVectorization": lambda x, call: call.after() if compat.has_fixed_length(x) else None,
    "TimeDistributed": _time_distributed,
    """PReLU Dot Flatten Reshape Permute RepeatVector Cropping# UpSampling# ZeroPadding#
    Conv#Transpose MaxPooling# AveragePooling# GlobalMaxPooling# GlobalAveragePooling#
    AdaptiveMaxPooling# AdaptiveAveragePooling# SpectralNormalization RNN SimpleRNN GRU LSTM
    ConvLSTM# Bidirectional STFTSpectrogram MelSpectrogram""": (
        lambda _, call: call.after() if call.rank > 1 else None
    ),
    """Resizing CenterCrop AutoContrast Solarization RandomBrightness RandomContrast
    RandomColorDegeneration RandomColorJitter RandomCrop RandomElasticTransform RandomErasing
    RandomFlip RandomGaussianBlur RandomGrayscale RandomHue RandomInvert RandomPerspective
    RandomPosterization RandomRotation RandomSaturation RandomSharpness RandomShear
    RandomTranslation RandomZoom ContrastLimitedAdaptiveHistogramEqualization""": _image,
    # Equalization takes one histogram of the whole batch, and the last two may choose it.
    "MixUp CutMix Mosaic Equalization RandAugment AugMix": _mixing_images,
}
_OPERATIONS: dict[str, Callable[[Any, CallShapes], Axes]] = {
    """Add Subtract Multiply Divide TrueDivide DivideNoNan FloorDivide Mod Power Maximum Minimum
    Negative Absolute Sign Square Sqrt Rsqrt Reciprocal Exp Expm1 Log Log1p Sin Cos Tanh Erf Floor
    Ceil Round Clip Equal NotEqual Less LessEqual Greater GreaterEqual LogicalAnd LogicalOr
    LogicalNot Cast Copy StopGradient ZerosLike OnesLike Relu Relu6 LeakyRelu Elu Selu Gelu Silu
    Sigmoid HardSigmoid HardSilu Softplus""": _broadcast,
    "Where": lambda x, call: None if call.arguments.get("x1") is None else _broadcast(x, call),
    "Softmax LogSoftmax Cumsum Normalize Concatenate Split Flip": _named("axis"),
    "Sum Mean Max Min Std Var Prod Any All Argmax Argmin Logsumexp Squeeze": _named("axis"),
    "ExpandDims Stack": _new_axis,
    "Transpose": lambda x, call: call.after() if x.axes and x.axes[0] == 0 else None,
    "Einsum": lambda x, call: _equation(x.subscripts, call),
    "Matmul": lambda _, call: call.after() if {*map(len, call.rows)} in ({3}, {4}) else None,
    "GetItem": _get_item,
    "Reshape": _reshape,
}
# The hinges look at all labels, but only to tell those of 0 and 1 from those of -1 and 1.
_LOSSES = """mean_squared_error mean_absolute_error mean_absolute_percentage_error huber log_cosh
    mean_squared_logarithmic_error cosine_similarity poisson hinge squared_hinge categorical_hinge
    kl_divergence ctc dice tversky binary_crossentropy binary_focal_crossentropy
    categorical_crossentropy categorical_focal_crossentropy categorical_generalized_cross_entropy
    sparse_categorical_crossentropy sparse_categorical_focal_crossentropy"""
_METRICS = """Accuracy BinaryAccuracy CategoricalAccuracy SparseCategoricalAccuracy AUC Precision
    TopKCategoricalAccuracy SparseTopKCategoricalAccuracy FalseNegatives FalsePositives Recall
    TrueNegatives TruePositives PrecisionAtRecall RecallAtPrecision SensitivityAtSpecificity
    SpecificityAtSensitivity ConcordanceCorrelation PearsonCorrelation F1Score FBetaScore Hinge
    CategoricalHinge SquaredHinge BinaryIoU IoU MeanIoU OneHotIoU OneHotMeanIoU Poisson R2Score
    BinaryCrossentropy CategoricalCrossentropy SparseCategoricalCrossentropy KLDivergence
    CosineSimilarity LogCoshError MeanAbsoluteError MeanAbsolutePercentageError MeanSquaredError
    MeanSquaredLogarithmicError RootMeanSquaredError binary_accuracy categorical_accuracy
    sparse_categorical_accuracy top_k_categorical_accuracy sparse_top_k_categorical_accuracy
    pearson_correlation concordance_correlation"""


def _by_name(entries: dict[str, Any]) -> dict[str, Any]:
    """List each name, and for a # the layers of one, two and three dimensions."""
    names = ((name, entry) for group, entry in entries.items() for name in group.split())
    return {name.replace("#", f"{n}D"): entry for name, entry in names for n in (1, 2, 3)}


LAYERS, OPERATIONS = _by_name(_LAYERS), _by_name(_OPERATIONS)


def _is_stock(part: Any) -> bool:
    """Tell whether only Keras's code runs in it, and so not an activation of the user's."""
    activations = (getattr(part, name, None) for name in ("activation", "recurrent_activation"))
    is_of_keras = compat.is_of_keras(part) and not compat.replaced_methods(part)
    return is_of_keras and all(map(_is_by_vector, filter(None, activations)))


def _is_by_vector(activation: Any) -> bool:
    """Tell whether it is one of Keras's that looks at no other axis than the last."""
    if isinstance(activation, keras.Layer):
        return type(activation) in (keras.layers.ReLU, keras.layers.LeakyReLU, keras.layers.ELU)
    return compat.is_activation_of_keras(activation)


def _entry(part: Any) -> Callable[[Any, CallShapes], Axes] | None:
    if not isinstance(part, keras.Layer):
        return OPERATIONS.get(type(part).__name__) if _is_stock(part) else None
    inner = compat.all_layers(part)
    # One that keeps statistics is known only by itself, since its effects are.
    is_known = all(type(x).__name__ in LAYERS and _is_stock(x) for x in inner)
    return LAYERS[type(part).__name__] if is_known and not any(map(_keeps, inner[1:])) else None


def _keeps(layer: Any) -> bool:
    kinds = keras.layers.BatchNormalization | keras.layers.SpectralNormalization
    return isinstance(layer, kinds) or bool(getattr(layer, "stateful", False))


def is_listed(part: Any) -> bool:
    return _entry(part) is not None


def is_container(part: Any) -> bool:
    """Tell whether it does nothing but call its members, and so is what they are."""
    kinds = keras.Function | keras.Sequential | keras.layers.Pipeline
    if not isinstance(part, kinds):
        return False
    call = inspect.getattr_static(type(part), "call", None)
    return compat.is_of_keras(call) and "call" not in compat.replaced_methods(part)


def runs_code_around_call(part: Any) -> bool:
    """Tell whether it or a member has code that only a run from outside it reaches."""

    def has_some(layer: Any) -> bool:
        has_mask_function = isinstance(layer, keras.layers.Lambda) and callable(layer.mask)
        makes_masks = has_mask_function or compat.has_own_method(layer, "compute_mask")
        return makes_masks or compat.has_code_around_call(layer)

    return isinstance(part, keras.Layer) and any(map(has_some, compat.all_layers(part)))


def mixed_axes(part: Any, call: CallShapes) -> frozenset[int] | None:
    """Return the axes along which values meet in this call, or `None` if it must be tried."""
    entry = _entry(part)
    if entry is None or not call.rows or not call.rank or (call.shared and entry is not _broadcast):
        return None
    if (found := entry(part, call)) is None:
        return None
    axes = frozenset(axis % call.rank for axis in ([found] if isinstance(found, int) else found))
    # An operation along the rows may only move them, and so may a layer on a vector.
    return None if 0 in axes and (call.rank < 2 or not isinstance(part, keras.Layer)) else axes


def call_in_training(node: Any) -> CallShapes:
    """Describe a listed node of a graph, whose symbolic tensors all have rows."""
    given = node.arguments.args, node.arguments.kwargs
    leaves = [x for x in keras.tree.flatten(given) if hasattr(x, "shape")]
    rows = [tuple(x.shape) for x in leaves if isinstance(x, keras.KerasTensor)]
    shared = [tuple(x.shape) for x in leaves if not isinstance(x, keras.KerasTensor)]
    return CallShapes(arguments_of(node.operation, *given) | {"training": True}, rows, shared)


def arguments_of(part: Any, arguments: Any, keywords: Any) -> dict[str, Any]:
    """Return all arguments of a part's call by name, with the defaults."""
    bound = inspect.signature(type(part).call).bind(part, *arguments, **keywords)
    bound.apply_defaults()
    return dict(bound.arguments) | keywords


def keeps_rows_apart(part: Any) -> bool:
    """Tell from its graph alone whether a model has only listed nodes, in which no rows meet."""

    def is_by_row(node: Any) -> bool:
        if not is_listed(node.operation):
            return keeps_rows_apart(node.operation)
        axes = mixed_axes(node.operation, call_in_training(node))
        return axes is not None and 0 not in axes

    graph = (
        compat.graph_of(part) if is_container(part) and not runs_code_around_call(part) else None
    )
    return graph is not None and all(map(is_by_row, compat.nodes_of(graph)))


def cause_in(part: Any, call: CallShapes, axes: frozenset[int]) -> Cause | None:
    """Return why a call that the table knows is not clean. BatchNormalization is, in passes."""
    trains = call.arguments.get("training")
    if isinstance(part, keras.layers.SpectralNormalization):
        return Cause.STATE if trains else None
    if getattr(part, "stateful", False):
        return Cause.STATE
    return Cause.MIXES if 0 in axes else None


def takes_statistics(part: Any, call: CallShapes) -> bool:
    is_norm = isinstance(part, keras.layers.BatchNormalization)
    return bool(is_norm and part.trainable and call.arguments.get("training"))


def hides_padding(part: Any, arguments: dict[str, Any]) -> Any:
    """Return the mask that keeps the padding out of a call's result; or `True` if it is causal."""
    name = type(part).__name__ if is_listed(part) else ""
    if name in ("MultiHeadAttention", "GroupedQueryAttention"):
        is_causal = arguments["use_causal_mask"] and arguments["query"] is arguments["value"]
        masks = [arguments.get(key) for key in ("value_mask", "key_mask")]
        is_sequence = len(arguments["query"].shape) == 3
        found = next((x for x in masks if x is not None), is_causal or None)
        return found if is_sequence and not arguments["return_attention_scores"] else None
    if name == "Conv1D":
        return part.padding == "causal" or None
    is_recurrent = name in ("LSTM", "GRU", "SimpleRNN", "Bidirectional")
    if is_recurrent and getattr(part, "go_backwards", False) and part.return_sequences:
        return None  # its outputs begin with the padding
    return arguments.get("mask") if is_recurrent or name == "GlobalAveragePooling1D" else None


# Losses and metrics


def is_listed_loss(loss: Any) -> bool:
    loss = keras.losses.get(loss) if isinstance(loss, str) else loss
    function = getattr(loss, "fn", loss)
    is_stock = compat.is_of_keras(loss) and compat.is_of_keras(function)
    is_listed = is_stock and getattr(function, "__name__", "") in _LOSSES.split()
    return is_listed and not compat.replaced_methods(loss)


def unwrapped(metric: Any) -> Any:
    """Return the function or the loss that a plain `MeanMetricWrapper` holds, or the metric."""
    is_wrapper = type(metric) is keras.metrics.MeanMetricWrapper
    return compat.metric_function(metric).func if is_wrapper else metric


def goes_by_row(loss_or_metric: Any, y_pred: Any, and_by_position: bool = False) -> bool | None:
    """Tell whether a loss or a metric takes each row by itself. `None`: only a trial can tell."""
    inner = unwrapped(loss_or_metric)
    name = getattr(inner, "__name__", type(inner).__name__)
    is_listed = is_listed_loss(inner) or (compat.is_of_keras(inner) and name in _METRICS.split())
    # A metric that holds a loss gets one number from it, for all rows.
    if not is_listed or (isinstance(inner, keras.Loss) and inner is not loss_or_metric):
        return None
    axes = keras.tree.flatten(compat.axis_of(loss_or_metric))
    is_ctc = getattr(inner, "fn", inner) is keras.losses.ctc  # which reduces the positions
    ranks = [max(len(x.shape), 1) for x in keras.tree.flatten(y_pred) if x is not None]
    if None in axes or (and_by_position and (ranks != [3] or is_ctc)):
        return False
    return all(axis % rank > and_by_position for axis in axes for rank in ranks)
