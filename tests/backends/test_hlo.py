"""What XLA makes of a step: no array of the model's size is copied, or written in vain."""

import math
import re
from importlib.metadata import version

import keras
import pytest
from helpers.support import BACKEND, arrays, ours

from fused_optimizers.backends import backend
from fused_optimizers.backends.base.slices import Slices

pytestmark = [pytest.mark.backends("tensorflow", "jax"), pytest.mark.quick]
SHAPE, VARIABLES = (96, 80), 3


def optimized_hlo(optimizer, weighed):
    variables = [keras.Variable(a) for a in arrays(0, [SHAPE] * VARIABLES)]
    optimizer.build(variables)
    gradients = [keras.ops.ones(SHAPE)] * VARIABLES
    options = {"weight": keras.ops.ones(())} if weighed else {}
    if BACKEND == "jax":
        import jax

        step = jax.jit(
            lambda w, state, g, options: optimizer.stateless_apply(state, g, w, **options),
            donate_argnums=(0, 1),
        )
        state = ([v.value for v in group] for group in (variables, optimizer.variables))
        return step.lower(*state, gradients, options).compile().as_text()
    import tensorflow as tf

    step = tf.function(lambda g, options: optimizer.apply(g, **options), jit_compile=True)
    return step.experimental_get_compiler_ir(gradients, options)(stage="optimized_hlo")


def model_sized_operations(hlo, array="f32[96,80]"):
    """The operation behind each such array that reaches memory, as one in a fusion does not."""
    fused = set(re.findall(r" fusion\(.*calls=(%?[\w.-]+)", hlo))
    operations = [
        operation
        for name, body in re.findall(r"^(?:ENTRY )?(\S+) [^\n]*{$(.*?)^}", hlo, re.M | re.S)
        if name not in fused
        for operation in re.findall(rf"= {re.escape(array)}\S* ([\w-]+)\(", body)
    ]
    return [name for name in operations if name not in ("parameter", "get-tuple-element")]


def lists_copies_in_a_skipped_branch():
    """Older TensorFlow does, in any `tf.cond`, for each variable that the other branch writes."""
    return BACKEND == "tensorflow" and version("tensorflow").startswith(("2.19.", "2.20."))


@pytest.mark.parametrize("weighed", [False, True])
@pytest.mark.parametrize(
    ("rule", "options", "written"),
    # The weights, the buffer and the moments.
    [("Adam", {}, 4), ("SGD", {"momentum": 0.9}, 3), ("Adam", {"track_statistics": True}, 4)],
)
def test_each_array_of_the_state_is_written_once_and_never_copied(rule, options, written, weighed):
    operations = model_sized_operations(optimized_hlo(ours(rule, 4, **options), weighed))
    gated = (written - 1) * VARIABLES  # all but the buffers
    copies = gated if lists_copies_in_a_skipped_branch() else 0
    if copies and "track_statistics" in options:  # nor does it fuse a square into its sum
        operations = [name for name in operations if name != "multiply"]
    assert operations.count("copy") == copies
    assert len(operations) - copies == written * VARIABLES, operations


@pytest.mark.parametrize("options", [{}, {"weight_decay": 0.1, "global_clipnorm": 1.0}], ids=str)
def test_8_bit_state_is_never_unpacked_whole(options, monkeypatch):
    monkeypatch.setattr(type(backend), "slices_of", lambda *_: Slices(math.prod(SHAPE), 1280))
    hlo = optimized_hlo(ours("Adam", 4, state_bits=8, **options), weighed=False)
    flat = model_sized_operations(hlo, "f32[7680]")
    made = [name for name in model_sized_operations(hlo) + flat if name != "bitcast"]
    # The buffer is written, and the weight once for the decay and once for the rule.
    copies = made.count("copy") if lists_copies_in_a_skipped_branch() else 0
    if copies and options:  # nor does it fuse a square into its sum
        made = [name for name in made if name != "multiply"]
    assert len(made) - copies == (2 + bool(options)) * VARIABLES, made
