"""No weight is guessed in silence, and the logs and the loss scale follow the weights."""

import keras
import numpy as np
import pytest
from helpers.support import BACKEND, assert_same_training, fit, padded_text, regression, tagger
from helpers.weighing import Subclassed, compare
from keras import layers, losses, ops

import fused_optimizers as fo

TOKENS, TAGS = padded_text()
X, Y = regression(24)


def masked_mean(pad):
    def loss(y, logits):
        kept = ops.cast(y != pad, "float32")
        each = losses.sparse_categorical_crossentropy(y * kept, logits, from_logits=True)
        return ops.sum(each * kept) / ops.sum(kept)

    return loss


def tokens(x, y, y_pred, sample_weight):
    return ops.sum(ops.cast(y > 0, "float32"))


def with_loss(loss):
    def make(optimizer):
        model = tagger(optimizer, False)
        model.compile(optimizer, loss)
        return model

    return make


class OwnLoss(keras.Sequential):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return masked_mean(0)(ops.cast(y, "float32"), y_pred)


def own_loss(optimizer):
    model = OwnLoss([keras.Input((6,), dtype="int32"), layers.Embedding(9, 4)])
    model.compile(optimizer)
    return model


@pytest.mark.parametrize(
    "make", [with_loss(masked_mean(0)), with_loss(masked_mean(-100)), own_loss]
)
def test_a_scalar_that_averages_over_tokens_is_named_once(make):
    model = make(fo.SGDAccumulated(3))
    fo.weigh_batches(model)
    with pytest.warns(fo.AccumulationWarning, match="count=") as caught:
        fit(model, TOKENS, TAGS, 4)
    assert sum("count=" in str(warning.message) for warning in caught) == 1


@pytest.mark.backends("tensorflow", "torch")
def test_a_scalar_that_is_a_plain_mean_is_exact_and_a_count_ends_the_warning():
    def mean(y, logits):
        return ops.mean(losses.sparse_categorical_crossentropy(y, logits, from_logits=True))

    with pytest.warns(fo.AccumulationWarning, match="returns one number"):
        compare(with_loss(mean), TOKENS[:22], TAGS[:22])
    compare(with_loss(mean), TOKENS[:22], TAGS[:22], lambda x, *_: ops.shape(x)[0])


def summed(optimizer):
    keras.utils.set_random_seed(1)
    dense = layers.Dense(2, kernel_regularizer=keras.regularizers.L2(0.5))
    model = keras.Sequential([keras.Input((5,)), dense])
    model.compile(optimizer, losses.MeanSquaredError("sum"))
    return model


def test_a_summed_loss_counts_regularizers_once_and_logs_the_large_batch():
    small, large = summed(fo.SGDAccumulated(3, 0.02, reduction="sum")), summed("sgd")
    large.optimizer.learning_rate = 0.02
    fo.weigh_batches(small)
    start, flush = large.get_weights(), [fo.callbacks.FlushAtEpochEnd()]
    assert fo.verify(small, X, Y).exact
    weights = fit(small, X[:18], Y[:18], 4, callbacks=flush)
    assert_same_training(weights, fit(large, X[:18], Y[:18], 12), start)
    np.testing.assert_allclose(*(m.history.history["loss"] for m in (small, large)), rtol=1e-5)


def test_a_summed_loss_without_a_buffer_warns_of_regularizers():
    optimizer = fo.SGDAccumulated(3, momentum=0.5, reduction="sum", buffer=False)
    with pytest.warns(fo.AccumulationWarning, match="regularizer of .*kernel"):
        fit(summed(optimizer), X, Y, 4)


@pytest.mark.backends("tensorflow", "torch")
def test_two_models_on_one_optimizer_are_both_weighed():
    first, large = tagger(fo.SGDAccumulated(3, 0.5)), tagger(keras.optimizers.SGD(0.5))
    second = keras.Model(first.inputs[0], first.outputs[0])
    second.compile(first.optimizer, first.loss)
    for model in (first, second):
        fo.weigh_batches(model)
    start = large.get_weights()
    for model in (first, second):
        assert_same_training(fit(model, TOKENS, TAGS, 4), fit(large, TOKENS, TAGS, 12), start)


@pytest.mark.parametrize("scaled", [False, True])
def test_a_weight_of_zero_reaches_neither_the_logs_nor_the_loss_scale(scaled):
    targets = np.where((TOKENS > 0) & (np.arange(24) >= 4)[:, None], TAGS, 0)
    make, optimizer = with_loss(masked_mean(0)), fo.SGDAccumulated(3, 0.5)
    small = make(keras.optimizers.LossScaleOptimizer(optimizer, 64.0) if scaled else optimizer)
    large = make(keras.optimizers.SGD(0.5))
    fo.weigh_batches(small, tokens)
    start = large.get_weights()
    weights = fit(small, TOKENS[:12], targets[:12], 4)
    assert_same_training(weights, fit(large, TOKENS[:12], targets[:12], 12), start)
    np.testing.assert_allclose(*(m.history.history["loss"] for m in (small, large)), rtol=1e-5)
    assert not scaled or small.optimizer.dynamic_scale.numpy() == 64


class OwnStep(Subclassed):
    """Never calls `compute_loss`."""

    def __init__(self, optimizer):
        super().__init__(optimizer)
        self(X)

    def own_loss(self, x, y):
        return ops.mean(ops.square(self.dense(x) - y))

    def train_step(self, *arguments):
        (x, y), variables = arguments[-1], self.trainable_variables
        if BACKEND == "jax":
            import jax

            def loss(weights):
                with keras.StatelessScope(list(zip(variables, weights, strict=True))):
                    return self.own_loss(x, y)

            weights, others, state, metrics = arguments[0]
            weights, state = self.optimizer.stateless_apply(state, jax.grad(loss)(weights), weights)
            return {}, (weights, others, state, metrics)
        if BACKEND == "torch":
            import torch

            gradients = torch.autograd.grad(self.own_loss(x, y), [v.value for v in variables])
        else:
            import tensorflow as tf

            with tf.GradientTape() as tape:
                loss = self.own_loss(x, y)
            gradients = tape.gradient(loss, variables)
        self.optimizer.apply(gradients, variables)
        return {"loss": ops.zeros(())}


def test_with_a_count_a_step_need_not_call_the_loss():
    def rows(x, y, y_pred, sample_weight):
        assert y_pred is None
        return ops.shape(x)[0]

    compare(OwnStep, X[:22], Y[:22], rows)


class ExtendedStep(Subclassed):
    def train_step(self, *arguments):
        return super().train_step(*arguments)


def test_a_step_that_calls_the_loss_gives_the_count_its_prediction():
    compare(ExtendedStep, X[:22], Y[:22], lambda x, y, y_pred, _: ops.shape(y_pred)[0])
