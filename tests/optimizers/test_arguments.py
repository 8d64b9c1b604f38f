"""Constructors, configs, conversion, and input that must be refused."""

import json

import keras
import numpy as np
import pytest
from helpers.support import MODES, RULES, Loop, arrays, assert_identical, ours, python

import fused_optimizers as fo

pytestmark = pytest.mark.quick


@keras.saving.register_keras_serializable("tests")
def halve(gradients, variables):
    return [gradient / 2 for gradient in gradients]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(
            ({"accumulation_steps": k}, f"accumulation_steps={k!r}")
            for k in (0, -2, 2.5, True, "4")
        ),
        ({"accumulation_steps": None}, "accumulation_steps=None"),
        ({"accumulation_steps": 1e-3}, "looks like a learning rate"),
        ({"beta_1": 1.5}, r"`beta_1` must be a number in \[0, 1\). Received: beta_1=1.5"),
        ({"beta_2": 1.0}, "beta_2=1.0"),
        ({"beta_2": float("nan")}, "beta_2=nan"),
        ({"epsilon": -1.0}, "epsilon=-1.0"),
        ({"epsilon": "1e-7"}, "epsilon='1e-7'"),
        ({"learning_rate": -0.1}, "learning_rate=-0.1"),
        ({"clipnorm": -1}, "clipnorm=-1"),
        ({"decay": -1}, "decay=-1"),
        ({"amsgrad": "no"}, "amsgrad='no'"),
        ({"reduction": "max"}, "reduction='max'"),
        ({"gradient_transform": 3}, "gradient_transform=3"),
        ({"betta_1": 0.5}, "betta_1"),
        ({"learning_rate": 0.001, "lr": 0.1}, "learning_rate=0.001, lr=0.1"),
        ({"gradient_accumulation_steps": 3}, "accumulation_steps=2, gradient_accumulation_steps=3"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        fo.AdamAccumulated(**{"accumulation_steps": 2, **arguments})


def test_older_spellings():
    optimizer = fo.AdamAccumulated(gradient_accumulation_steps=np.int64(4), lr=0.5, epsilon=None)
    assert (optimizer.accumulation_steps, optimizer.lr.numpy(), optimizer.epsilon) == (4, 0.5, 1e-7)
    assert fo.SGDAccumulated(4, 0.5, lr=0.5, gradient_accumulation_steps=4).lr.numpy() == 0.5


def test_assigning_a_bad_k_is_refused():
    optimizer = fo.AdamAccumulated(2)
    with pytest.raises(ValueError, match="accumulation_steps=0"):
        optimizer.accumulation_steps = 0
    assert optimizer.accumulation_steps == 2


def test_the_base_must_come_first_and_needs_a_rule():
    with pytest.raises(TypeError, match=r"class Mine\(Accumulating, Adam\)"):
        type("Mine", (keras.optimizers.Adam, fo.Accumulating), {})
    with pytest.raises(TypeError, match="needs an optimizer"):
        fo.Accumulating(2)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("gradients", "message"),
    [(arrays(1)[:1], "1 gradients for 2"), (arrays(1, [(4, 3), (1,)]), r"shape \(1,\)")],
)
def test_bad_gradients_change_nothing(gradients, message, mode):
    loop = Loop(fo.AdamAccumulated(2), mode).run([arrays(1)])
    before = loop.optimizer.get_weights()
    with pytest.raises(ValueError, match=message):
        loop.apply(gradients)
    assert_identical(loop.optimizer.get_weights(), before)


@pytest.mark.backends("tensorflow")
def test_a_bad_shape_that_the_trace_cannot_see_changes_nothing():
    import tensorflow as tf

    loop = Loop(fo.AdamAccumulated(2)).run([arrays(1)])
    before = loop.optimizer.get_weights()
    step = tf.function(
        lambda a, b: loop.optimizer.apply([a, b]), input_signature=[tf.TensorSpec(None)] * 2
    )
    with pytest.raises(tf.errors.InvalidArgumentError, match="not compatible"):
        step(*arrays(1, [(4, 3), (1,)]))
    assert_identical(loop.optimizer.get_weights(), before)


def test_unknown_and_repeated_variables_are_refused():
    loop = Loop(fo.AdamAccumulated(2)).run([arrays(1)])
    with pytest.raises(ValueError, match="Unknown variable"):
        loop.optimizer.apply(arrays(1), Loop(None).variables)
    with pytest.raises(ValueError, match="listed twice"):
        loop.optimizer.apply(arrays(1)[:1] * 2, loop.variables[:1] * 2)
    assert int(loop.optimizer.pending_steps) == 1


@pytest.mark.parametrize("rule", RULES)
def test_the_config_round_trips_through_json(rule):
    schedule = keras.optimizers.schedules.CosineDecay(0.1, 10)
    optimizer = ours(
        rule,
        3,
        learning_rate=schedule,
        decay=0.1,
        reduction="sum",
        skip_nonfinite=True,
        gradient_transform=halve,
        **RULES[rule],
    )
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    optimizer.accumulation_steps = 5
    text = json.dumps(keras.optimizers.serialize(optimizer))
    copy = keras.optimizers.deserialize(json.loads(text))
    assert (type(copy), copy.get_config()) == (type(optimizer), optimizer.get_config())
    assert (copy.accumulation_steps, copy.gradient_transform) == (5, halve)


def test_a_subclass_made_at_run_time_round_trips():
    optimizer = type("Distributed", (fo.AdamAccumulated,), {})(3, 0.5)
    copy = type(optimizer).from_config(optimizer.get_config())
    assert (type(copy), copy.get_config()) == (type(optimizer), optimizer.get_config())


@pytest.mark.parametrize(
    "source",
    [
        {"class_name": "sgd", "config": {"momentum": 0.5, "gradient_accumulation_steps": 2}},
        keras.optimizers.serialize(keras.optimizers.SGD(momentum=0.5)),
        keras.optimizers.SGD(momentum=0.5),
        fo.SGDAccumulated(2, momentum=0.5),
    ],
)
def test_accumulated_keeps_the_settings(source):
    result = fo.accumulated(source, 6)
    assert (type(result), result.accumulation_steps, result.momentum) == (fo.SGDAccumulated, 6, 0.5)


@pytest.mark.parametrize("rule", RULES)
def test_accumulated_takes_every_name_and_instance(rule):
    for source in (rule, rule.upper(), f"{rule}Accumulated", getattr(keras.optimizers, rule)()):
        assert type(fo.accumulated(source, 2)) is getattr(fo, f"{rule}Accumulated")


def test_accumulated_shows_the_subclass_for_what_it_cannot_convert():
    class Tweaked(keras.optimizers.Adam):
        pass

    with pytest.raises(ValueError, match=r"class TweakedAccumulated\(.*Accumulating, Tweaked\):"):
        fo.accumulated(Tweaked(), 2)
    with pytest.raises(ValueError, match="Did you mean 'RMSprop'"):
        fo.accumulated("rmsprob", 2)
    with pytest.raises(ValueError, match="only wraps"):
        fo.accumulated(keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam()), 2)
    with pytest.raises(ValueError, match="it has 0"):
        fo.unwrap(keras.optimizers.Adam())


@pytest.mark.once
def test_the_import_under_keras_2_says_what_is_needed(tmp_path):
    (tmp_path / "keras.py").write_text("__version__ = '2.15.0'")
    old = python("-c", "import fused_optimizers", cwd=tmp_path, check=False)
    legacy = python("-c", "import fused_optimizers", check=False, TF_USE_LEGACY_KERAS="1")
    assert "ImportError: fused_optimizers needs Keras 3" in old.stderr
    assert "Found keras 2.15.0" in old.stderr
    assert "TF_USE_LEGACY_KERAS=1" in legacy.stderr


def test_every_public_name_exists():
    assert [name for name in fo.__all__ if not hasattr(fo, name)] == []
