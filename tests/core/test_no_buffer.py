"""`buffer=False`: SGD against the stock optimizer, and AdamA against NumPy."""

import keras
import numpy as np
import pytest
from helpers.support import (
    FAST_MODE,
    MODES,
    RULES,
    Loop,
    arrays,
    assert_identical,
    assert_same_training,
    fit,
    flat,
    mean_of,
    mlp,
    ours,
    padded_text,
    regression,
    stock,
    tagger,
)

import fused_optimizers as fo

pytestmark = pytest.mark.quick
K = 3
BATCHES = [arrays(seed) for seed in range(1, 13)]
for index in (0, 5, 6, 7, 8):  # missing at a window's start, at its end, and throughout
    BATCHES[index][0] = None


def adam_a(weights, batches, rate, weight_decay=0.0, amsgrad=False, reduction="mean"):
    results = []
    for i, w in enumerate(weights):
        w, m, v, largest = w.astype("float64"), 0, 0, 0
        for t, start in enumerate(range(0, len(batches), K), 1):
            given = [batch[i] for batch in batches[start : start + K] if batch[i] is not None]
            if given:
                shares = [g / (K if reduction == "mean" else 1) for g in given]
                m = 0.9 * m + 0.1 * sum(shares)
                v = 0.999 * v + 0.001 * sum(share**2 for share in shares)
                largest = np.maximum(largest, v) if amsgrad else v
                w = w * (1 - rate * weight_decay)
                w = w - rate * np.sqrt(1 - 0.999**t) / (1 - 0.9**t) * m / (np.sqrt(largest) + 0.01)
        results.append(w)
    return results


@pytest.mark.parametrize(
    ("rule", "options"),
    [
        ("Adam", {}),
        ("Adam", {"amsgrad": True, "reduction": "sum"}),
        ("AdamW", {"weight_decay": 0.3}),
    ],
)
def test_adam_follows_the_adam_a_rule(rule, options):
    optimizer = ours(rule, K, learning_rate=0.1, epsilon=0.01, buffer=False, **options)
    loop = Loop(optimizer, FAST_MODE).run(BATCHES)
    assert_same_training(loop.weights, adam_a(loop.start, BATCHES, 0.1, **options), loop.start)


def test_identical_micro_batches_give_a_step_larger_by_the_root_of_k():
    loop = Loop(fo.AdamAccumulated(4, 0.1, buffer=False)).run([arrays(1)] * 4)
    np.testing.assert_allclose(np.abs(flat(loop.weights) - flat(loop.start)), 0.2, rtol=1e-3)


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize("mode", MODES)
def test_sgd_with_momentum_is_exact(mode):
    options = {
        "learning_rate": keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.7),
        "momentum": 0.9,
        "weight_decay": 0.3,
        "loss_scale_factor": 2.0,
        "use_ema": True,
        "ema_overwrite_frequency": 3,
        "ema_momentum": 0.5,
    }
    loop = Loop(fo.SGDAccumulated(K, buffer=False, **options), mode).run(BATCHES)
    reference = Loop(stock("SGD", **options)).run(mean_of(BATCHES[i : i + K]) for i in (0, 3, 6, 9))
    assert_same_training(loop.weights, reference.weights, loop.start)


def test_the_rate_is_latched_at_the_start_of_the_window():
    options = {"momentum": 0.9, "weight_decay": 0.5}
    loop = Loop(fo.SGDAccumulated(2, 0.1, buffer=False, **options), FAST_MODE).run([arrays(1)])
    loop.optimizer.learning_rate = 5.0
    reference = Loop(keras.optimizers.SGD(0.1, **options)).run([mean_of([arrays(1), arrays(2)])])
    assert_same_training(loop.run([arrays(2)]).weights, reference.weights, loop.start)


def test_fit_with_embeddings():
    x, y = padded_text()
    small = tagger(fo.SGDAccumulated(3, 0.5, 0.9, buffer=False), False)
    large = tagger(keras.optimizers.SGD(0.5, 0.9), False)
    start = large.get_weights()
    assert_same_training(fit(small, x, y, 4), fit(large, x, y, 12), start)


def test_fit_under_loss_scaling():
    scaled = keras.optimizers.LossScaleOptimizer(fo.SGDAccumulated(4, 0.1, 0.9, buffer=False))
    small, large = mlp(scaled), mlp(keras.optimizers.SGD(0.1, 0.9))
    start = large.get_weights()
    assert_same_training(fit(small, *regression(), 4), fit(large, *regression(), 16), start)


@pytest.mark.parametrize(("rule", "copies"), [("Adam", 2), ("SGD", 1)])
def test_the_state_has_no_copy_beside_the_moments(rule, copies):
    optimizer = ours(rule, 2, buffer=False, **({"momentum": 0.9} if rule == "SGD" else {}))
    optimizer.build([keras.Variable(np.zeros(1000, "float32"))])
    assert flat(optimizer.get_weights()).size == copies * 1000 + 11


@pytest.mark.parametrize(
    ("rule", "options", "named"),
    [
        *((rule, {}, rule) for rule in RULES if rule not in ("Adam", "AdamW", "SGD")),
        *(("Adam", {name: 1.0}, name) for name in ("clipnorm", "clipvalue", "global_clipnorm")),
        ("Adam", {"skip_nonfinite": True}, "skip_nonfinite"),
        ("Adam", {"gradient_transform": lambda g, v: g}, "gradient_transform"),
        ("SGD", {}, "without momentum"),
        ("SGD", {"momentum": 0.9, "nesterov": True}, "nesterov"),
    ],
)
def test_settings_that_need_the_mean_are_refused(rule, options, named):
    with pytest.raises(ValueError, match=f"does not support.*{named}.*buffer=True"):
        ours(rule, 2, buffer=False, **options)


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda o: o.apply(arrays(1), weight=2), "weight="),
        (lambda o: o.discard(), "discard"),
        (lambda o: o.accumulated_gradients, "accumulated_gradients"),
        (lambda o: o.flush(), "short window"),
        (lambda o: setattr(o, "accumulation_steps", 5), "inside a window"),
        (lambda o: fo.weigh_batches(mlp(o)), "weigh_batches"),
    ],
)
def test_calls_that_need_the_mean_are_refused_and_change_nothing(call, named):
    optimizer = Loop(fo.AdamAccumulated(3, buffer=False)).run([arrays(1)]).optimizer
    before = optimizer.get_weights()
    with pytest.raises(ValueError, match=f"does not support.*{named}"):
        call(optimizer)
    assert_identical(optimizer.get_weights(), before)


def test_float8_scales_are_refused():
    scale = keras.Variable([0.0])
    scale.overwrite_with_gradient = True
    with pytest.raises(ValueError, match="float8 scales"):
        fo.AdamAccumulated(2, buffer=False).build([scale])


def test_a_full_window_can_be_flushed_and_k_changed_after_it():
    loop = Loop(fo.SGDAccumulated(2, 0.1, 0.9, buffer=False))
    loop.call("accumulate", arrays(1))
    loop.call("accumulate", arrays(2))
    with pytest.raises(ValueError, match="more than 2 micro-batches"):
        loop.call("accumulate", arrays(3))
    loop.call("flush")
    loop.optimizer.accumulation_steps = 1
    reference = Loop(keras.optimizers.SGD(0.1, 0.9)).run(
        [mean_of([arrays(1), arrays(2)]), arrays(3)]
    )
    assert_same_training(loop.run([arrays(3)]).weights, reference.weights, loop.start)


@pytest.mark.backends("tensorflow", "jax")
def test_a_trace_refuses_what_it_cannot_check():
    loop = Loop(fo.AdamAccumulated(2, buffer=False), FAST_MODE).run([arrays(1)])
    with pytest.raises(ValueError, match="`flush` inside a compiled function"):
        loop.call("flush")
