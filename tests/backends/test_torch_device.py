"""A stand-in for a GPU on torch: NumPy gets at a tensor only through Keras, which copies it."""

import inspect
import traceback

import keras
import pytest
from helpers.splitting import assert_as_unsplit, contrastive
from helpers.support import (
    RULES,
    Loop,
    arrays,
    assert_same_training,
    fit,
    mean_of,
    mlp,
    ours,
    regression,
    stock,
)

import fused_optimizers as fo

pytestmark = pytest.mark.backends("torch")
X, Y = regression(16)


@pytest.fixture(autouse=True)
def _tensors_are_on_a_device(monkeypatch):
    """An operator between a tensor and an array ends in `numpy`, which a GPU's tensor refuses."""
    import torch

    on_the_host = torch.Tensor.numpy

    def numpy(tensor, **options):
        frames = traceback.walk_stack(inspect.currentframe())
        callers = {frame.f_code.co_name for frame, _ in frames}
        if not callers & {"convert_to_numpy", "_shared"}:  # the counters are made on the host
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        return on_the_host(tensor, **options)

    monkeypatch.setattr(torch.Tensor, "numpy", numpy)


def test_the_stand_in_refuses_what_a_gpu_does():
    with pytest.raises(TypeError):
        keras.ops.ones(2) / arrays(0, [()])[0]


@pytest.mark.parametrize("rule", RULES)
def test_each_class_with_weights_and_statistics(rule):
    options = {"learning_rate": 0.1, "global_clipnorm": 1.0, "use_ema": True, **RULES[rule]}
    loop = Loop(ours(rule, 2, track_statistics=True, skip_nonfinite=True, **options))
    for seed in range(1, 5):
        loop.apply(arrays(seed), 3)
    windows = [mean_of([arrays(seed), arrays(seed + 1)]) for seed in (1, 3)]
    large = Loop(stock(rule, **options)).run(windows)
    assert_same_training(loop.weights, large.weights, large.start)
    assert float(loop.optimizer.gradient_norm) > 0 < float(loop.optimizer.noise_scale)


def test_without_a_buffer():
    small, large = (
        mlp(fo.SGDAccumulated(2, 0.1, 0.9, buffer=False)),
        mlp(keras.optimizers.SGD(0.1, 0.9)),
    )
    start = large.get_weights()
    assert_same_training(fit(small, X, Y, 4), fit(large, X, Y, 8), start)


@pytest.mark.parametrize("size", [3, "auto"])
@pytest.mark.parametrize("loss", ["mse", contrastive, "passes"])
def test_both_ways_of_splitting(loss, size):
    def make(optimizer):
        middle = [keras.layers.BatchNormalization()] * bool(split)
        return mlp(optimizer, "mse" if split else loss, middle, metrics=["mae"])

    split = {"batch_norm_passes": "exact"} if loss == "passes" else {}
    optimizers = fo.SGDAccumulated(1, 0.05, track_statistics=True), keras.optimizers.SGD(0.05)
    small, _ = assert_as_unsplit(make, X, Y, 8, size, *optimizers, split=split)
    assert fo.verify(small, X, Y).exact
