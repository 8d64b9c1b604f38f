"""On a CPU, XLA has fast convolutions in one layout, and finds that only outside loops."""

import re

import keras
import pytest
from helpers.splitting import assert_as_unsplit, compiled
from helpers.support import MODES, arrays
from keras import layers

import fused_optimizers as fo

pytestmark = pytest.mark.backends("jax", "tensorflow")
KINDS = {
    "1-D": ((8, 2), lambda: [layers.Conv1D(3, 3, 2), layers.Conv1DTranspose(2, 3, 2)]),
    "2-D": ((7, 6, 2), lambda: [layers.Conv2D(3, 3, 2), layers.Conv2DTranspose(2, (3, 2), 2)]),
    "3-D": ((4, 5, 6, 2), lambda: [layers.Conv3D(3, 2, 2), layers.Conv3DTranspose(2, 2)]),
    "depthwise": ((7, 6, 2), lambda: [layers.SeparableConv2D(3, 2), layers.DepthwiseConv2D(3, 2)]),
}


def network(kind, optimizer):
    keras.utils.set_random_seed(0)
    shape, middle = KINDS[kind]
    model = keras.Sequential([keras.Input(shape), *middle(), layers.Flatten(), layers.Dense(2)])
    return compiled(model, optimizer, "mse", MODES[-1])


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "cuts"), list(zip(KINDS, [False, True] * 2, strict=True)))
def test_the_result_is_the_large_batch_s(kind, cuts):
    x, y = arrays(0, [(7, *KINDS[kind][0]), (7, 2)])
    split = {"whole_batch_loss": cuts}
    small, _ = assert_as_unsplit(lambda o: network(kind, o), x, y, 7, 2, split=split)
    assert small.jit_compile


@pytest.mark.cpu
@pytest.mark.backends("jax")
@pytest.mark.parametrize("cuts", [False, True])
def test_each_convolution_has_the_fast_layout(cuts, monkeypatch):
    import jax

    from fused_optimizers.backends.jax import step as of_jax

    programs, with_fast_convolutions = [], of_jax.with_fast_convolutions
    model = network("2-D", "sgd")
    fo.split_batches(model, 2, whole_batch_loss=cuts)

    def recording(step):
        def run(*arguments):
            shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arguments)
            programs.append((with_fast_convolutions(step), shapes))
            return programs[-1][0](*arguments)

        return run

    monkeypatch.setattr(of_jax, "with_fast_convolutions", recording)
    model.train_on_batch(*arrays(0, [(6, 7, 6, 2), (6, 2)]))
    step, shapes = programs[-1]
    layouts = re.findall(r"dim_labels=([\w>-]+)", jax.jit(step).lower(*shapes).compile().as_text())
    assert len(layouts) >= 4 and set(layouts) == {"b01f_01io->b01f"}


@pytest.mark.cpu
@pytest.mark.backends("tensorflow")
def test_xla_gets_the_loop_s_body_alone():
    import tensorflow as tf

    compiled_parts = {}

    def note(part, value):
        compiled_parts[part] = tf.__internal__.get_enclosing_xla_context() is not None
        return value

    place = layers.Lambda(lambda x: note("layers", x), output_shape=(1, 1))
    model = keras.Sequential([keras.Input((8, 2)), layers.Conv1D(1, 8), place])
    optimizer = fo.SGDAccumulated(1, gradient_transform=lambda g, _: note("update", g))
    fo.split_batches(compiled(model, optimizer, "mse", "xla"), 2)
    model.train_on_batch(*arrays(0, [(6, 8, 2), (6, 1, 1)]))
    assert compiled_parts == {"layers": True, "update": False}
