"""A run that is saved inside a window continues as if it had not been."""

import os
import pickle

import keras
import numpy as np
import pytest
from helpers.checkpointing import CASES, advance, continued, fresh, gradients, state_of
from helpers.support import (
    BACKEND,
    BACKENDS,
    KERAS,
    ROOT,
    RULES,
    SINCE,
    Loop,
    arrays,
    assert_identical,
    assert_same_training,
    fit,
    ignore_open_window,
    mlp,
    python,
    regression,
)

import fused_optimizers as fo

X, Y = regression(44)


@pytest.fixture(scope="module")
def interrupted(tmp_path_factory):
    """A folder with each case after 8 micro-batches, and its state then and after 12."""
    folder, states = tmp_path_factory.mktemp("interrupted"), {}
    for case in CASES:
        model = advance(fresh(case), range(8))
        model.save(folder / f"{case}.keras")
        model.save_weights(folder / f"{case}.weights.h5")
        (folder / f"{case}.pickle").write_bytes(pickle.dumps(model))
        if BACKEND == "tensorflow":
            import tensorflow as tf

            tf.train.Checkpoint(model).write(str(folder / case))
        states[case] = state_of(model), state_of(advance(model, range(8, 12)))
    return folder, states


def resumed(folder, case, route):
    return list(np.load(folder / f"{case}-{route}.npz").values())


@pytest.mark.slow
def test_every_class_continues_bit_for_bit(interrupted):
    folder, states = interrupted
    own = {"tensorflow": ["tf"], "torch": ["pickle"]}  # Keras pickles a model as a .keras file
    for case, (_, expected) in states.items():
        for route in ["keras", "h5", *own.get(BACKEND, [])]:
            assert_identical(continued(folder, case, route), expected)


# The files are alike on all back ends, so a ring has each one write and each one read.
# scripts/stacks names the interpreter of another stack.
ELSEWHERE = [{"backend": BACKENDS[BACKENDS.index(BACKEND) - 1]}]
ELSEWHERE += [{"stack": os.environ["OTHER_STACK"]}] if os.environ.get("OTHER_STACK") else []


@pytest.mark.parametrize("where", ELSEWHERE, ids=lambda where: next(iter(where)))
@pytest.mark.slow
def test_every_class_continues_elsewhere(where, interrupted):
    (folder, states), routes = interrupted, ["keras", "h5", "refill"]
    if "stack" in where:
        states = {case: state for case, state in states.items() if case not in SINCE}
        if KERAS > (3, 10):  # the oldest Keras refuses the newest one's layer configs
            routes.remove("keras")
    python(ROOT / "tests/scripts/resume.py", folder, *routes, **where)
    for case, (start, expected) in states.items():
        for route in routes:
            assert_same_training(resumed(folder, case, route)[:4], expected[:4], start[:4])


@ignore_open_window
@pytest.mark.parametrize("route", ["checkpoint", "backup", "loss scaling"])
@pytest.mark.quick
def test_fit_continues_from_keras_callbacks(route, tmp_path):
    def make():
        optimizer = fo.AdamAccumulated(4, 0.02)
        wrap = route == "loss scaling"
        return mlp(keras.optimizers.LossScaleOptimizer(optimizer) if wrap else optimizer)

    expected = fit(make(), X, Y, 4, 3)  # 11 micro-batches an epoch
    if route == "backup":
        backup = keras.callbacks.BackupAndRestore(tmp_path, delete_checkpoint=False)
        fit(make(), X, Y, 4, 1, callbacks=[backup])
        actual = fit(make(), X, Y, 4, 3, callbacks=[keras.callbacks.BackupAndRestore(tmp_path)])
    else:
        fit(make(), X, Y, 4, 1, callbacks=[keras.callbacks.ModelCheckpoint(tmp_path / "m.keras")])
        actual = fit(keras.saving.load_model(tmp_path / "m.keras"), X, Y, 4, 2)
    assert_identical(actual, expected)


@ignore_open_window
def test_weights_loaded_before_the_build_reach_fit_once(tmp_path):
    model, copy = mlp(fo.AdamAccumulated(4, 0.02)), mlp(fo.AdamAccumulated(4, 0.5))
    fit(model, X, Y, 4, 1)
    model.save_weights(tmp_path / "a.weights.h5")
    copy.load_weights(tmp_path / "a.weights.h5")
    assert_identical(state_of(copy), state_of(model))  # so saving it again loses nothing
    with pytest.raises(ValueError, match="waits for the optimizer to be built"):
        copy.optimizer.flush()
    for trained in (model, copy):
        trained.optimizer.learning_rate = 0.01
    assert_identical(fit(copy, X, Y, 4), fit(model, X, Y, 4))


def test_an_optimizer_pickles_on_its_own():
    loop = Loop(fo.AdamAccumulated(2, 0.1)).run(arrays(seed) for seed in range(3))
    copy = Loop(pickle.loads(pickle.dumps(loop.optimizer)), start=loop.weights)
    assert_identical(copy.run([arrays(4)]).weights, loop.run([arrays(4)]).weights)


@pytest.mark.parametrize("rule", [r for r in ("Adagrad", "ScheduleFreeAdamW") if r in RULES])
@pytest.mark.backends("jax", "torch")
def test_a_model_saved_before_any_training_loads(rule, tmp_path):
    cls = getattr(fo, f"{rule}Accumulated")
    mlp(cls(4, 0.1)).save(tmp_path / "m.keras")
    actual = fit(keras.saving.load_model(tmp_path / "m.keras"), X, Y, 11)
    assert_identical(actual, fit(mlp(cls(4, 0.1)), X, Y, 11))


@pytest.mark.backends("tensorflow")
@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_saved_model_with_a_training_function(jit_compile, tmp_path):
    import tensorflow as tf

    def training_function(model):
        @tf.function(jit_compile=jit_compile)
        def train(grads):
            model.optimizer.apply(grads)
            return [tf.identity(variable) for variable in model.trainable_variables]

        return train

    for case in ["Adam"] if jit_compile else CASES.keys() & {"Nadam", "ScheduleFreeAdamW", "AdamA"}:
        module = tf.Module()
        module.model = model = fresh(case)
        model.optimizer.build(model.trainable_variables)

        module.train = train = training_function(model)
        for seed in range(5):
            train(gradients(model, seed))
        tf.saved_model.save(module, str(tmp_path / case))
        loaded = tf.saved_model.load(str(tmp_path / case))
        for seed in range(5, 9):
            assert_identical(loaded.train(gradients(model, seed)), train(gradients(model, seed)))


@pytest.mark.backends("tensorflow", "jax")
def test_an_export_for_serving_carries_no_buffer(tmp_path):
    import tensorflow as tf

    model = advance(fresh("Adam"), range(4))
    fo.weigh_batches(model)
    model.export(str(tmp_path), verbose=False)
    loaded = tf.saved_model.load(str(tmp_path))
    np.testing.assert_allclose(loaded.serve(X), model.predict(X, verbose=0), atol=1e-6)
    saved = tf.train.list_variables(str(tmp_path / "variables" / "variables"))
    assert not [name for name, _ in saved if "optimizer" in name]
    assert sum(shape == [5, 6] for _, shape in saved) <= 2  # as for a model with no optimizer


def test_the_state_is_one_list_in_the_documented_order():
    optimizer = Loop(fo.SGDAccumulated(2, momentum=0.9), name="w").run([arrays(1)]).optimizer
    assert [variable.name for variable in optimizer.variables] == [
        *("iteration", "learning_rate", "accumulation_steps", "pending_steps", "skipped_steps"),
        *("format_version", "rule", "features", "w_momentum", "w_momentum"),
        *("window_weight", "gradient_counts", "w_buffer", "w_buffer"),
    ]
    assert_identical(optimizer.get_weights(), [v.numpy() for v in optimizer.variables])


def test_the_saved_k_wins_with_a_warning_and_can_be_assigned_afterwards(tmp_path):
    advance(fresh("SGD"), range(5)).save_weights(tmp_path / "a.weights.h5")
    model = fresh("SGD", k=8)
    with pytest.warns(fo.AccumulationWarning, match="accumulation_steps=3, which replaces.* 8"):
        model.load_weights(tmp_path / "a.weights.h5")
    optimizer = model.optimizer
    assert optimizer.accumulation_steps == 3
    optimizer.accumulation_steps = 4
    advance(model, [5])
    assert (optimizer.iterations.numpy(), int(optimizer.pending_steps)) == (1, 3)


def state_from(optimizer, shapes=((4, 3), (3,))):
    loop = Loop(optimizer, start=arrays(0, shapes)).run(arrays(s, shapes) for s in range(3))
    return loop.optimizer.get_weights()


def newer(state):
    state[5] = state[5] + 3
    return state


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: state_from(fo.AdamAccumulated(2))[:-1], "Expected 16 arrays; found 15"),
        (lambda: state_from(fo.AdamAccumulated(2))[:2], "Expected 16 arrays.*found 2"),
        (lambda: state_from(fo.AdamAccumulated(2), [(4, 3), (2,)]), r"\(3,\); found.*\(2,\)"),
        (lambda: state_from(fo.AdamaxAccumulated(2)), "state of Adam; found Adamax"),
        (lambda: state_from(fo.AdamAccumulated(2, buffer=False)), "found Adam with buffer=False"),
        (lambda: state_from(fo.AdamAccumulated(2, lambda: 0.1)), "Expected 16 arrays; found 15"),
        (lambda: newer(state_from(fo.AdamAccumulated(2))), "version 3; found the newer.* 4"),
    ],
)
@pytest.mark.once
def test_state_that_does_not_fit_changes_nothing(make, message):
    optimizer = Loop(fo.AdamAccumulated(2)).run([arrays(9)]).optimizer
    before, state = optimizer.get_weights(), make()
    with pytest.raises(ValueError, match=message):
        optimizer.set_weights(state)
    with pytest.raises(ValueError, match="does not fit"):
        optimizer.load_own_variables({str(i): array for i, array in enumerate(state)})
    assert_identical(optimizer.get_weights(), before)


def test_a_misfit_that_shows_only_at_the_build_is_rolled_back():
    optimizer = fo.AdamAccumulated(2, 0.5)
    optimizer.set_weights(state_from(fo.AdamAccumulated(2), [(4, 3), (2,)]))
    with pytest.raises(ValueError, match="does not fit"):
        Loop(optimizer).apply(arrays(1))
    assert (optimizer.iterations.numpy(), optimizer.lr.numpy()) == (0, 0.5)


def test_a_file_without_an_optimizer_leaves_ours_alone(tmp_path):
    mlp().save_weights(tmp_path / "a.weights.h5")
    model = advance(fresh("Adam"), range(4))
    before = model.optimizer.get_weights()
    with pytest.warns(fo.AccumulationWarning, match="holds no state"):
        model.load_weights(tmp_path / "a.weights.h5")
    assert_identical(model.optimizer.get_weights(), before)
