"""`weigh_batches`, with SGD, which does not hide a wrongly scaled gradient."""

import keras
import numpy as np
import pytest
from helpers.support import (
    assert_same_training,
    fit,
    mlp,
    padded_text,
    regression,
    tagger,
)
from helpers.weighing import Penalty, compare, two_heads
from keras import layers, losses, ops

import fused_optimizers as fo

TOKENS, TAGS = padded_text()
X, Y = regression(22)


# On torch, test_fit.py compiles the weighed step. Each compilation there takes half a minute.
COMPILED = pytest.param({"jit_compile": True}, marks=pytest.mark.backends("tensorflow", "jax"))


@pytest.mark.parametrize("options", [{}, {"run_eagerly": True}, COMPILED], ids=str)
@pytest.mark.slow
def test_padded_text(options):
    def make(optimizer):
        model = tagger(optimizer)
        model.compile(optimizer, model.loss, **options)
        return model

    compare(make, TOKENS, TAGS)


@pytest.mark.backends("jax", "torch")
def test_ignore_class():
    compare(lambda o: tagger(o, False, ignore_class=-1), TOKENS, np.where(TOKENS, TAGS, -1))


def test_both_kinds_of_mask_and_sample_weights():
    weights = np.linspace(0, 2, TAGS.size, dtype="float32").reshape(TAGS.shape)
    compare(lambda o: tagger(o, ignore_class=1), TOKENS, TAGS, sample_weight=weights)


@pytest.mark.backends("jax", "torch")
def test_mean_with_sample_weight():
    weights = np.linspace(0, 2, TAGS.size, dtype="float32").reshape(TAGS.shape)
    reduction = "mean_with_sample_weight"
    compare(lambda o: tagger(o, reduction=reduction), TOKENS, TAGS, sample_weight=weights)
    loss = losses.MeanSquaredError(reduction)
    compare(lambda o: mlp(o, loss), X, Y, sample_weight=np.arange(22, dtype="float32"))


def test_a_summed_loss():
    compare(lambda o: tagger(o, reduction="sum"), TOKENS, TAGS, reduction="sum")


def test_a_count_of_ones_own():
    def masked_mean(y, y_pred):
        kept = ops.cast(y > 0, "float32")
        return ops.sum(kept * ops.square(y - y_pred)) / ops.sum(kept)

    compare(lambda o: mlp(o, masked_mean), X, Y, lambda x, y, y_pred, weight: ops.sum(y > 0))


def test_train_on_batch_and_a_step_that_was_traced_before():
    small, large = mlp(fo.SGDAccumulated(2, 0.1)), mlp(keras.optimizers.SGD(0.1))
    small.train_on_batch(X[:2], Y[:2])
    small.optimizer.discard()
    fo.weigh_batches(small)
    fo.weigh_batches(small)
    start = large.get_weights()
    large.train_on_batch(X, Y)
    small.train_on_batch(X[:2], Y[:2])
    small.train_on_batch(X[2:], Y[2:])
    assert_same_training(small.get_weights(), large.get_weights(), start)


def test_the_weighing_continues_after_compile():
    small, large = mlp(fo.AdamAccumulated(2)), mlp(keras.optimizers.SGD(0.1))
    fo.weigh_batches(small)
    small.compile(keras.optimizers.SGD(0.0), "mse")
    start = fit(small, X, Y, 4)
    small.compile(fo.SGDAccumulated(3, 0.1), "mse")
    assert_same_training(fit(small, X, Y, 4), fit(large, X, Y, 12), start)


@pytest.mark.backends("jax", "torch")
def test_a_loaded_model_asks_for_its_count_again(tmp_path):
    def rows(x, *_):
        return ops.shape(x)[0]

    model = compare(mlp, X, Y, rows)
    model.save(tmp_path / "model.keras")
    with pytest.warns(fo.AccumulationWarning, match=r"count=...\)` again"):
        fit(keras.saving.load_model(tmp_path / "model.keras"), X, Y, 4)
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    fo.weigh_batches(loaded, rows)
    start = model.get_weights()
    assert_same_training(fit(loaded, X, Y, 4), fit(model, X, Y, 4), start)


def with_row_penalty(optimizer):
    model = keras.Sequential([layers.Embedding(9, 4, mask_zero=True), Penalty(), layers.Dense(4)])
    model.compile(optimizer, losses.SparseCategoricalCrossentropy(True))
    return model


@pytest.mark.parametrize(
    ("make", "targets", "message"),
    [
        (lambda o: two_heads(o, "rows"), [TAGS, TAGS[:, 0]], "'a' and 'b'.*different masks"),
        (with_row_penalty, TAGS, "add_loss"),
    ],
)
def test_it_does_not_guess(make, targets, message):
    model = make(fo.SGDAccumulated(3))
    fo.weigh_batches(model)
    with pytest.raises(ValueError, match=message):
        fit(model, TOKENS, targets, 4)


@pytest.mark.parametrize("optimizer", [None, "adam"])
def test_it_needs_one_of_our_optimizers(optimizer):
    with pytest.raises(ValueError, match="after `compile`"):
        fo.weigh_batches(mlp(optimizer))
