"""`track_statistics`, against the paper's estimates written in NumPy."""

import keras
import numpy as np
import pytest
from helpers.noise import assert_statistics, estimates, linear, linear_windows
from helpers.splitting import compiled, modes
from helpers.support import (
    FAST_MODE,
    RULES,
    Loop,
    arrays,
    assert_identical,
    fit,
    flat,
    ignore_open_window,
    mlp,
    ours,
    regression,
    spread,
)

import fused_optimizers as fo

X, Y = regression(44)


def tracked(k, rate=0.0, **settings):
    return fo.SGDAccumulated(k, rate, track_statistics=True, **settings)


def noisy(seed):
    return [mean + 0.7 * noise for mean, noise in zip(arrays(99), arrays(seed), strict=True)]


def feed(loop, windows, scale=1):
    for weight, gradients in (pair for window in windows for pair in window):
        loop.apply([g * np.float32(scale) for g in gradients], weight)
    return loop


def windows_of(*weights):
    seeds = iter(range(100))
    return [[(weight, noisy(next(seeds))) for weight in window] for window in weights]


@modes
def test_both_are_nan_until_there_is_something_to_report(mode):
    loop = Loop(optimizer := tracked(2), mode)
    for _ in range(2):
        assert np.isnan(float(optimizer.gradient_norm)) and np.isnan(float(optimizer.noise_scale))
        loop.apply(noisy(int(optimizer.pending_steps)))
    assert optimizer.gradient_norm.shape == optimizer.noise_scale.shape == ()
    assert_statistics(optimizer, windows_of([1, 1]))


@modes
@pytest.mark.parametrize("reduction", spread(["mean", "sum"], "mean"))
def test_uneven_weights_loss_scaling_and_clipping(mode, reduction):
    optimizer = tracked(
        3,
        0.1,
        reduction=reduction,
        loss_scale_factor=64.0,
        global_clipnorm=0.01,
        gradient_transform=lambda gradients, _: [3 * g for g in gradients],
    )
    windows = windows_of([1, 7, 2], [5, 0, 3], [0.5, 4, 4])
    windows[1][1][1][0][:] = np.nan  # without weight, it counts for nothing
    feed(Loop(optimizer, mode), windows, 64)
    assert_statistics(optimizer, windows, norm_times=8.5 if reduction == "sum" else 1)


@pytest.mark.once
def test_the_noise_scale_of_gradients_of_known_mean_and_variance():
    random, weights = np.random.default_rng(0), [1, 16, 3, 8]
    mean, deviation = np.full(4000, 0.5), 2.0  # 16 rows of noise to one of signal
    loop = Loop(optimizer := tracked(4), FAST_MODE, [np.zeros(4000, "float32")])
    for weight in weights * 30:
        loop.apply([random.normal(mean, deviation / weight**0.5).astype("float32")], weight)
    assert float(optimizer.noise_scale) == pytest.approx(16, rel=0.02)


@pytest.mark.parametrize("rule", spread(RULES, "Adam"))
def test_every_class_tracks_and_no_weight_changes(rule):
    windows = windows_of([None] * 3, [None] * 3)
    on, off = (
        feed(Loop(ours(rule, 3, track_statistics=tracks, **RULES[rule])), windows)
        for tracks in (True, False)
    )
    assert_identical(on.weights, off.weights)
    assert_statistics(on.optimizer, windows)


def test_a_window_of_one_gives_a_norm_and_no_new_noise_estimate():
    first, second, third = windows_of([2], [1, 3], [4])
    loop = feed(Loop(optimizer := tracked(2), FAST_MODE), [first])
    loop.call("flush")
    assert float(optimizer.gradient_norm) == pytest.approx(np.linalg.norm(flat(first[0][1])))
    assert np.isnan(float(optimizer.noise_scale))
    feed(loop, [second, third]).call("flush")
    assert_statistics(optimizer, [first, second, third])


@modes
def test_what_is_skipped_or_discarded_is_left_out(mode):
    loop = Loop(optimizer := tracked(3, skip_nonfinite=True), mode)
    loop.apply(arrays(50))
    loop.call("discard")
    loop.apply([g * np.float32(np.inf) for g in arrays(51)])
    assert_statistics(feed(loop, windows := windows_of([None, None])).optimizer, windows)
    assert int(optimizer.skipped_steps) == 1


def test_a_window_that_is_not_finite_shows_in_the_norm_and_spares_the_averages():
    good, bad = windows_of([1, 1], [1, 1])
    bad[0][1][0][:] = np.nan
    optimizer = feed(Loop(tracked(2)), [good, bad]).optimizer
    assert np.isnan(float(optimizer.gradient_norm))
    assert float(optimizer.noise_scale) == pytest.approx(estimates([good])[1], rel=1e-4)


def test_a_signal_that_is_lost_in_the_noise_gives_infinity():
    loop = Loop(tracked(2)).run([arrays(0), [-0.9 * g for g in arrays(0)]])
    assert float(loop.optimizer.noise_scale) == np.inf


def test_a_missing_gradient_counts_as_zero():
    [window] = windows_of([None] * 3)
    loop = Loop(tracked(3), FAST_MODE)
    for i, (_, gradients) in enumerate(window):
        loop.apply([gradients[0], gradients[1] if i == 1 else None])
        gradients[1] = gradients[1] * (i == 1)
    assert_statistics(loop.optimizer, [window])


@pytest.mark.backends("tensorflow")
@modes
def test_sparse_rows_that_repeat_are_summed_first(mode):
    import tensorflow as tf

    loop, window = Loop(tracked(2), mode, [np.zeros((4, 3), "float32")]), []
    for seed, rows in enumerate([[2, 0, 2, 2, 3], [2, 2, 2, 2, 2]]):
        values, dense = 1 + arrays(seed, [(5, 3)])[0], np.zeros((4, 3))
        np.add.at(dense, rows, values)
        window.append((None, [dense]))
        loop.apply([tf.IndexedSlices(tf.constant(values), tf.constant(rows), tf.constant([4, 3]))])
    assert_statistics(loop.optimizer, [window])


def test_what_it_cannot_do_is_named():
    with pytest.raises(ValueError, match=r"`buffer=False` does not support `track_statistics`"):
        fo.AdamAccumulated(2, buffer=False, track_statistics=True)
    with pytest.raises(ValueError, match="track_statistics"):
        fo.AdamAccumulated(2, track_statistics="no")
    for name in ("gradient_norm", "noise_scale"):
        with pytest.raises(AttributeError, match="track_statistics=True"):
            getattr(fo.AdamAccumulated(2), name)


@pytest.mark.backends("torch")
def test_nothing_is_read_back_to_the_host():
    from torch.overrides import TorchFunctionMode

    class Reads(TorchFunctionMode):
        count = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.count += function.__name__ in ("item", "numpy", "tolist", "__bool__", "__float__")
            return function(*args, **kwargs or {})

    loop = feed(Loop(tracked(2)), windows_of([None] * 2))
    with Reads() as seen:
        feed(loop, windows_of([None] * 2))
        assert seen.count == 0
        float(loop.optimizer.noise_scale)
    assert seen.count == 1


# In `fit`


@modes
@pytest.mark.parametrize("k", spread([1, 2], 2))
@pytest.mark.parametrize("reduction", spread(["mean", "sum"], "mean"))
def test_under_split_batches_each_micro_batch_is_a_part(mode, k, reduction):
    loss = keras.losses.MeanSquaredError("sum" if reduction == "sum" else "sum_over_batch_size")
    optimizer = tracked(k, reduction=reduction if k > 1 else "mean")
    fo.split_batches(model := compiled(linear(), optimizer, loss, mode), 4)
    fit(model, X, Y, 11, 1)
    windows = linear_windows(X, Y, [4, 4, 3] * k)
    assert_statistics(optimizer, windows, norm_times=11 * k if reduction == "sum" else 1)


@pytest.mark.parametrize("way", ["split", "split, skipping", "weighed"])
def test_the_unit_is_what_the_loss_averages_over(way):
    counts = np.random.default_rng(0).integers(0, 4, 44).astype("float32")
    counts[4:8] = 0
    loss = keras.losses.MeanSquaredError("mean_with_sample_weight")
    optimizer = tracked(11 if way == "weighed" else 1, skip_nonfinite="skipping" in way)
    model = compiled(linear(), optimizer, loss, FAST_MODE)
    fo.weigh_batches(model) if way == "weighed" else fo.split_batches(model, 4)
    fit(model, X, Y, 4 if way == "weighed" else 44, 1, sample_weight=counts)
    assert_statistics(optimizer, linear_windows(X, Y, [4] * 11, counts))


@pytest.mark.filterwarnings("ignore:An epoch is shorter")
@pytest.mark.backends("tensorflow", "torch")
def test_with_the_class_alone_the_unit_is_a_micro_batch_of_the_mean_size():
    optimizer = tracked(4)
    fit(compiled(linear(), optimizer, "mse", FAST_MODE), X, Y, 16, 1)  # flushed after three
    in_rows = estimates(linear_windows(X, Y, [16, 16, 12]))[1]
    assert float(optimizer.noise_scale) == pytest.approx(in_rows / (44 / 3), rel=1e-4)


@pytest.mark.parametrize("splits", [False, True])
@pytest.mark.backends("jax", "torch")
def test_under_mixed_float16(splits):
    optimizer = tracked(1 if splits else 11)
    scaler = keras.optimizers.LossScaleOptimizer(optimizer, 256.0)
    model = compiled(linear(dtype="mixed_float16"), scaler, "mse", FAST_MODE)
    fo.split_batches(model, 4) if splits else fo.weigh_batches(model)
    fit(model, X, Y, 44 if splits else 4, 1)
    assert_statistics(optimizer, linear_windows(X, Y, [4] * 11), tolerance=3e-3)


@pytest.mark.skipif(not hasattr(keras.optimizers, "MultiOptimizer"), reason="since Keras 3.15")
def test_each_of_several_optimizers_tracks_its_own_variables():
    pair = tracked(1, name="kernel"), tracked(1, name="bias")
    routes = keras.optimizers.OptimizerMap(pair[0], {".*bias": pair[1]})
    model = compiled(linear(), keras.optimizers.MultiOptimizer(routes), "mse", FAST_MODE)
    fo.split_batches(model, 4)
    logs = model.fit(X, Y, 44, shuffle=False, verbose=0, callbacks=[fo.callbacks.UpdateLogger()])
    [window] = linear_windows(X, Y, [4] * 11)
    for i, optimizer in enumerate(pair):
        assert_statistics(optimizer, [[(weight, [g[i]]) for weight, g in window]])
        assert logs.history[f"noise_scale_{optimizer.name}"] == [float(optimizer.noise_scale)]


# Files


def trained(tracks, wrapped=False, rows=20):
    optimizer = fo.AdamAccumulated(3, 0.01, track_statistics=tracks, carry_over=True)
    model = mlp(keras.optimizers.LossScaleOptimizer(optimizer) if wrapped else optimizer)
    if rows:
        fit(model, X[:rows], Y[:rows], 4, 1)
    return model, optimizer


def resume(model):
    return fit(model, X[20:], Y[20:], 4, 1)


@ignore_open_window
def test_the_statistics_go_through_a_checkpoint_inside_a_window(tmp_path):
    model, optimizer = trained(True)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_identical(resume(loaded), resume(model))
    assert float(loaded.optimizer.noise_scale) == float(optimizer.noise_scale) > 0
    assert "track_statistics" not in fo.AdamAccumulated(3).get_config()


@ignore_open_window
@pytest.mark.parametrize(
    "way",
    spread(["built", "unbuilt", "wrapped", "list", "to one without", "wrapped without"], "unbuilt"),
)
def test_a_state_may_gain_or_lose_them(way, tmp_path):
    gains, wrapped, path = "without" not in way, "wrapped" in way, tmp_path / "a.weights.h5"
    source, saved = trained(not gains, wrapped, 16)
    if wrapped:
        source.optimizer.dynamic_scale.assign(8.0)
    source.save_weights(path)
    model, optimizer = trained(gains, wrapped, 0 if way == "unbuilt" else 20)
    if way == "list":
        model.set_weights(source.get_weights())
        optimizer.set_weights(saved.get_weights())
    else:
        model.load_weights(path)
    if wrapped:
        assert float(model.optimizer.dynamic_scale.numpy()) == 8
    if gains:  # the open window's first micro-batch was never measured
        assert np.isnan(float(optimizer.gradient_norm))
        for each in (model, source):
            fit(each, X[:8], Y[:8], 4, 1)
        assert float(optimizer.gradient_norm) > 0 and np.isnan(float(optimizer.noise_scale))
    assert_identical(resume(model), resume(source))
    assert not gains or float(optimizer.noise_scale) > 0


@ignore_open_window
@pytest.mark.once
def test_to_and_from_a_stock_optimizer(tmp_path):
    source = mlp(keras.optimizers.Adam(0.01))
    fit(source, X, Y, 12, 1)
    source.save_weights(tmp_path / "a.weights.h5")
    model, optimizer = trained(True)
    model.load_weights(tmp_path / "a.weights.h5")
    assert np.isnan(float(optimizer.gradient_norm))
    assert_identical(
        *([v.numpy() for v in each.variables] for each in (optimizer.to_stock(), source.optimizer))
    )
