"""Each entry of the table agrees with what the layer, operation, loss or metric really does."""

import inspect

import keras
import numpy as np
import pytest
from helpers.support import BACKEND
from keras import layers, ops

from fused_optimizers.splitting.check import table, trial

pytestmark = pytest.mark.once
ROWS = 4
# These hold the user's code, take other inputs than rows of numbers, or are no layers to call.
TRIED = {
    *("Layer", "InputLayer", "InputSpec", "Wrapper", "Lambda", "TFSMLayer", "Pipeline"),
    *("FlaxLayer", "JaxLayer", "TorchModuleWrapper", "HashedCrossing", "MaxNumBoundingBoxes"),
}
OF_TENSORFLOW = ("Hashing", "IntegerLookup", "StringLookup", "TextVectorization")


def types_in(module):
    return {x.__name__: x for x in vars(module).values() if isinstance(x, type)}


def floats(*shape, seed=0):
    return np.random.default_rng(seed).uniform(0.1, 0.9, (ROWS, *shape)).astype("float32")


def integers(*shape):
    return (floats(*shape) * 7).astype("int32")


SEQUENCES, IMAGES = floats(6, 4), floats(8, 8, 3)
PAIR = [SEQUENCES, floats(6, 4, seed=1)]
WORDS = np.array([["a b"], ["b"], ["c a b"], ["a"]])
RANGE = {"value_range": (0, 1)}
# By type: the arguments of each config, and the inputs if they are not `SEQUENCES`.
CONFIGS = {
    **{name: [([3], {})] for name in ("Dense", "TernaryDense", "SimpleRNN", "GRU", "LSTM")},
    **{
        name: [([0.3], {})]
        for name in ("Dropout", "AlphaDropout", "GaussianDropout", "GaussianNoise")
    },
    **{
        name: [([], {"axis": axis}) for axis in (-1, 1, 0, -3)]
        for name in ("Softmax", "UnitNormalization", "LayerNormalization")
    },
    **{
        name: [([], {}, [PAIR])]
        for name in (
            "Add",
            "Subtract",
            "Multiply",
            "Average",
            "Maximum",
            "Minimum",
            "Attention",
            "AdditiveAttention",
        )
    },
    **{
        name: [([3], {}, [floats(4), [floats(3)] * n])]
        for name, n in (("SimpleRNNCell", 1), ("GRUCell", 1), ("LSTMCell", 2))
    },
    "StackedRNNCells": [([[layers.GRUCell(3)]], {}, [floats(4), [floats(3)]])],
    "RMSNormalization": [([], {})],
    "Activation": [(["softmax"], {})],
    "Rescaling": [([2.0], {})],
    "Embedding": [([9, 3], {}, [integers(6)]), ([9, 3], {}, [integers()])],
    "ReversibleEmbedding": [([9, 3], {}, [integers(6)])],
    "CategoryEncoding": [([9], {}, [integers(6)])],
    "Discretization": [([[0.3, 0.6]], {})],
    "Hashing": [([5], {}, [integers(6)])],
    "IntegerLookup": [([], {"vocabulary": [1, 2, 3]}, [integers(6)])],
    "StringLookup": [([], {"vocabulary": ["a", "b"]}, [WORDS])],
    "TextVectorization": [([], {"vocabulary": ["a", "b"], "output_sequence_length": 4}, [WORDS])],
    "BatchNormalization": [([], {"trainable": False})],
    "GroupNormalization": [([2], {})],
    "Normalization": [([], {"mean": 0.5, "variance": 2.0})],
    "Concatenate": [([axis], {}, [PAIR]) for axis in (-1, 1)],
    "Dot": [([2], {}, [PAIR])],
    "EinsumDense": [
        (["abc,cd->abd", (6, 3)], {}),
        (["...c,cd->...d", 3], {}),
        (["abc,bd->adc", (3, 4)], {}),
        (["abc,cd->bad", (ROWS, 3)], {}, [floats(ROWS, 4)]),
    ],
    "MultiHeadAttention": [([2, 3], {}, PAIR), ([2, 3], {"attention_axes": 1}, [IMAGES, IMAGES])],
    "GroupedQueryAttention": [([3, 2, 1], {}, PAIR)],
    "TimeDistributed": [([layers.Dense(3)], {}), ([layers.Flatten()], {}, [IMAGES])],
    "Bidirectional": [([layers.GRU(3, return_sequences=True)], {})],
    "RNN": [([layers.GRUCell(3)], {"return_sequences": True})],
    "SpectralNormalization": [([layers.Dense(3)], {})],
    "Reshape": [([(4, 6)], {})],
    "Permute": [([(2, 1)], {})],
    "RepeatVector": [([3], {}, [floats(4)])],
    "STFTSpectrogram": [([], {"frame_length": 8, "frame_step": 4}, [floats(32, 1)])],
    "MelSpectrogram": [([16, 8], {"num_mel_bins": 4}, [floats(64)])],
    **{name: [([4, 4], {}, [IMAGES])] for name in ("Resizing", "CenterCrop", "RandomCrop")},
    **{
        name: [([0.4], {}, [IMAGES])]
        for name in ("RandomRotation", "RandomZoom", "RandomShear", "RandomGrayscale")
    },
    **{
        name: [([0.4], RANGE, [IMAGES])]
        for name in (
            "RandomBrightness",
            "RandomContrast",
            "RandomColorDegeneration",
            "RandomHue",
            "RandomSaturation",
            "RandomSharpness",
            "RandomInvert",
        )
    },
    **{
        name: [([], RANGE, [IMAGES])]
        for name in (
            "AutoContrast",
            "Equalization",
            "Solarization",
            "RandomColorJitter",
            "RandomElasticTransform",
            "RandomErasing",
            "RandomGaussianBlur",
            "RandAugment",
            "AugMix",
        )
    },
    **{
        name: [([], {}, [IMAGES])]
        for name in ("RandomFlip", "RandomPerspective", "MixUp", "CutMix", "Mosaic")
    },
    "RandomTranslation": [([0.3, 0.3], {}, [IMAGES])],
    "RandomPosterization": [([4], RANGE, [IMAGES])],
    "ContrastLimitedAdaptiveHistogramEqualization": [
        ([], RANGE | {"tile_grid_size": (2, 2)}, [IMAGES])
    ],
}


def configs_of(name):
    """A layer of n dimensions gets its arguments by its name."""
    dimensions = next((n for n in (1, 2, 3) if f"{n}D" in name), None)
    if name in CONFIGS or not dimensions:
        return CONFIGS.get(name, [([], {})])
    x = [floats(*[3] * ("LSTM" in name), *[6] * dimensions, 2)]
    if "Conv" in name:
        filters = [] if "Depthwise" in name else [3]
        return [([*filters, size], {"padding": "same"}, x) for size in (1, 3)]
    return [([0.3] if "Dropout" in name else [] if "Global" in name else [2], {}, x)]


def meets_along(call, inputs, axis):
    """Tell whether other entries along this axis change the first or the last, or its place."""

    def run(inputs):
        outputs = keras.tree.flatten(call(*keras.tree.map_structure(ops.convert_to_tensor, inputs)))
        return trial.on_host(outputs[0])

    def with_others(kept, x):
        others = np.take(x, [kept] * x.shape[axis], axis)
        is_kept = np.arange(x.shape[axis]) == kept % x.shape[axis]
        changed = others * 0.5 if x.dtype.kind == "f" and (x % 1).any() else others
        return np.where(is_kept.reshape(-1, *[1] * (x.ndim - axis - 1)), x, changed)

    size, whole = keras.tree.flatten(inputs)[0].shape[axis], run(inputs)
    if whole.shape[axis : axis + 1] != (size,):
        return True
    for kept in (0, -1):
        found = run(keras.tree.map_structure(lambda x, kept=kept: with_others(kept, x), inputs))
        if not np.allclose(found.take(kept, axis), whole.take(kept, axis), 1e-5, 1e-6):
            return True
    return False


def assert_agrees(part, call, inputs, arguments):
    shapes = [x.shape for x in keras.tree.flatten(inputs)]
    described = table.CallShapes(arguments, shapes)
    axes = table.mixed_axes(part, described)
    if axes is None:  # it is tried, which only those need that move or mix rows
        assert meets_along(call, inputs, 0)
        return
    if type(part).__name__ != "RandAugment":  # whose rows meet for a few of its draws
        assert meets_along(call, inputs, 0) == (0 in axes)
    if not axes & {0, 1} and len(shapes[0]) > 2:
        assert not meets_along(call, inputs, 1)


def test_each_layer_of_keras_is_listed_or_tried():
    assert set(types_in(layers)) - set(table.LAYERS) <= TRIED


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(
            name, marks=[pytest.mark.backends("tensorflow")] if name in OF_TENSORFLOW else []
        )
        for name in sorted(types_in(layers).keys() & table.LAYERS.keys())
        if name not in OF_TENSORFLOW or BACKEND == "tensorflow"
    ],
)
def test_a_layer(name):
    for arguments, options, *inputs in configs_of(name):
        layer, inputs = types_in(layers)[name](*arguments, **options), (*inputs, [SEQUENCES])[0]
        # Power iteration is the one effect that the table reports apart from the axes.
        trains = "training" in inspect.signature(layer.call).parameters and "Spectral" not in name
        keywords = {"training": True} if trains else {}
        layer(*keras.tree.map_structure(ops.convert_to_tensor, inputs))

        def call(*tensors, layer=layer, keywords=keywords):
            keras.utils.set_random_seed(0)
            with keras.StatelessScope():  # each run gets the same seeds
                return layer(*tensors, **keywords)

        assert_agrees(layer, call, inputs, table.arguments_of(layer, inputs, keywords))


def each_axis(function):
    return [lambda x, axis=axis: function(x, axis=axis) for axis in (-1, 1, 0)]


UNARY = """negative absolute sign square sqrt rsqrt reciprocal exp expm1 log log1p sin cos tanh erf
    floor ceil round logical_not copy stop_gradient zeros_like ones_like relu relu6 leaky_relu elu
    selu gelu silu sigmoid hard_sigmoid hard_silu softplus"""
BINARY = """add subtract multiply divide true_divide divide_no_nan floor_divide mod power maximum
    minimum equal not_equal less less_equal greater greater_equal logical_and logical_or"""
ALONG = "softmax log_softmax cumsum normalize flip sum mean max min std var prod"
CALLS = [
    *(getattr(ops, name) for name in UNARY.split()),
    *(lambda x, name=name: getattr(ops, name)(x, x) for name in BINARY.split()),
    *(call for name in ALONG.split() for call in each_axis(getattr(ops, name))),
    *(
        call
        for name in ("argmax", "argmin", "expand_dims")
        for call in each_axis(getattr(ops, name))
    ),
    *(lambda x, name=name: getattr(ops, name)(x, -1) for name in ("any", "all")),
    *each_axis(lambda x, axis: ops.logsumexp(x, (axis,))),
    *each_axis(lambda x, axis: ops.concatenate([x, x], axis)),
    *each_axis(lambda x, axis: ops.stack([x, x], axis)),
    *each_axis(lambda x, axis: ops.split(x, 2, axis)[0]),
    lambda x: ops.squeeze(x[..., :1], -1),
    lambda x: ops.clip(x, 0.2, 0.7),
    lambda x: ops.cast(x, "float16"),
    lambda x: ops.where(x > 0.5, x, x),
    lambda x: ops.transpose(x, (0, 2, 1)),
    lambda x: ops.transpose(x, (1, 0, 2)),
    lambda x: ops.einsum("abc,adc->abd", x, x),
    lambda x: ops.einsum("abc,dbc->abd", x, x),
    lambda x: ops.einsum("...c,...c->...", x, x),
    lambda x: ops.matmul(x[:, :4], x[:, :4]),
    lambda x: ops.reshape(x, (-1, 24)),
    lambda x: ops.reshape(x, (-1, 4)),
    *(lambda x, key=key: x[key] for key in (np.s_[..., 1:], np.s_[:, 1:], np.s_[:, None])),
]


def node_of(call):
    output = call(keras.Input((6, 4)))
    return output._keras_history.operation._inbound_nodes[-1]


def test_each_listed_operation_has_a_case():
    assert {type(node_of(call).operation).__name__ for call in CALLS} >= set(table.OPERATIONS)


@pytest.mark.parametrize("call", CALLS, ids=lambda call: type(node_of(call).operation).__name__)
def test_an_operation(call):
    node = node_of(call)
    given = node.arguments.args, node.arguments.kwargs
    inputs = [floats(*x.shape[1:], seed=i) for i, x in enumerate(node.input_tensors)]
    inputs = [x.astype(spec.dtype) for x, spec in zip(inputs, node.input_tensors, strict=True)]

    def run(*tensors):
        left = iter(tensors)
        filled = keras.tree.map_structure(
            lambda x: next(left) if isinstance(x, keras.KerasTensor) else x, given
        )
        return node.operation(*filled[0], **filled[1])

    assert_agrees(node.operation, run, inputs, table.arguments_of(node.operation, *given))


def targets_for(name):
    if "Sparse" in name or "Generalized" in name or name in ("IoU", "MeanIoU"):
        return integers() % 3
    return np.eye(3, dtype="float32")[integers() % 3]


NEEDED = {"IoU": (3, [0, 1]), "OneHotIoU": (3, [0, 1]), "MeanIoU": (3,), "OneHotMeanIoU": (3,)}


@pytest.mark.parametrize("name", sorted(set(types_in(keras.losses)) - {"Loss"}))
def test_a_loss(name):
    kind = types_in(keras.losses)[name]
    has_axis = "axis" in inspect.signature(kind).parameters
    for options in [
        {},
        *[{"axis": -1}, {"axis": 0}]
        * (has_axis and "Cross" not in name.title() and "entropy" not in name),
    ]:
        loss = kind(**options)
        if not table.is_listed_loss(loss):
            assert name == "Circle"
            continue
        pair = [integers(2) % 2 + 1, SEQUENCES] if name == "CTC" else [targets_for(name), floats(3)]
        assert meets_along(loss.call, pair, 0) != table.goes_by_row(loss, pair[1])


@pytest.mark.parametrize(
    "name", sorted(set(types_in(keras.metrics)) - {"Metric", "Mean", "Sum", "MeanMetricWrapper"})
)
def test_a_metric(name):
    kind = types_in(keras.metrics)[name]
    arguments = NEEDED.get(name, (0.5,) * ("At" in name) + (2,) * ("TopK" in name))
    y, y_pred = targets_for(name), floats(3)
    if name in ("IoU", "MeanIoU"):
        y, y_pred = integers(5) % 3, integers(5) // 3
    is_along = "Correlation" in name or name == "CosineSimilarity"
    for options in [{}, *[{"axis": 0}] * is_along]:
        results = []
        for parts in ([slice(None)], [slice(3), slice(3, None)]):
            metric = kind(*arguments, **options)
            for rows in parts:
                metric.update_state(*(ops.convert_to_tensor(x[rows]) for x in (y, y_pred)))
            results.append(trial.on_host(metric.result()))
        assert table.goes_by_row(metric, y_pred) is np.allclose(*results, 1e-4)
