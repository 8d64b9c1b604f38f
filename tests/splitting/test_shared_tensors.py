"""A tensor that one call leaves outside the model keeps its gradient when another reads it."""

import sys
from contextvars import ContextVar
from dataclasses import dataclass
from types import SimpleNamespace

import keras
import pytest
from helpers.splitting import Probe, assert_as_unsplit, compiled, ignore_little_saving
from helpers.support import FAST_MODE, regression, spread
from keras import layers, ops

X, Y = regression(16)
KEYS = None
pytestmark = [ignore_little_saving, pytest.mark.filterwarnings("ignore:Some blocks keep")]


def on(holder):
    return lambda x: setattr(holder, "keys", x), lambda: holder.keys


@dataclass(slots=True)
class Slots:
    keys: object = None


def in_a_dict():
    cache = {"layers": {}}
    return lambda x: cache["layers"].update(keys=x), lambda: cache["layers"]["keys"]


def in_a_list():
    cache = []
    return cache.append, lambda: cache[-1]


def in_a_cell():
    keys = None

    def put(x):
        nonlocal keys
        keys = x

    return put, lambda: keys


def in_a_global():
    def put(x):
        global KEYS
        KEYS = x

    return put, lambda: sys.modules[__name__].KEYS


def in_a_context():
    variable = ContextVar("keys")
    return lambda x: variable.set(x), lambda: variable.get()


PLACES = {
    "an object": lambda: on(SimpleNamespace()),
    "slots": lambda: on(Slots()),
    "a class": lambda: on(type("Cache", (), {})),
    "a dict": in_a_dict,
    "a list": in_a_list,
    "a closure": in_a_cell,
    "a global": in_a_global,
    "a context variable": in_a_context,
}


class Block(layers.Layer):
    def __init__(self, put=None, get=None):
        super().__init__()
        self.put, self.get, self.dense = put, get, layers.Dense(6, "tanh")

    def build(self, shape):
        self.dense.build(shape)

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        y = self.dense(x)
        if self.put:
            self.put(y)
        return x + y * (self.get() if self.get else 1)


def assert_exact(blocks, size=4, **options):
    def make(optimizer):
        keras.utils.set_random_seed(0)
        parts = [keras.Input((5,)), layers.Dense(6), Probe(), *blocks(), layers.Dense(2)]
        return compiled(keras.Sequential(parts), optimizer, "mse", FAST_MODE)

    return str(assert_as_unsplit(make, X, Y, 8, size, split=options, most_rows=4)[0].split)


@pytest.mark.parametrize("option", spread(["recompute", "whole_batch_loss"], "recompute"))
@pytest.mark.parametrize("place", spread(PLACES, "an object"))
def test_a_later_block_reads_it(place, option):
    def blocks():
        put, get = PLACES[place]()
        return Block(put), Block(get=get), Block()

    assert "leaves a tensor on an object outside it" in assert_exact(blocks, **{option: True})


@pytest.mark.once
def test_a_tensor_without_a_gradient_is_replaced_before_the_backward_pass():
    def blocks():
        put, get = on(SimpleNamespace())
        givers = [Block(lambda y: put(ops.stop_gradient(y))) for _ in range(2)]
        return givers[0], Block(get=get), givers[1], Block(get=get)

    assert_exact(blocks, 2, recompute=True)


@pytest.mark.once
def test_of_two_equal_blocks_only_the_later_finds_it():
    def blocks():
        shared = SimpleNamespace(keys=1.0)
        put, get = on(shared)
        return Block(get=get), Block(put), Block(get=get), Block(lambda _: put(1.0))

    assert_exact(blocks, recompute=True)


@pytest.mark.once
def test_one_pass_serves_it_and_the_check_leaves_nothing_behind():
    def blocks():
        queue = []
        return Block(queue.append), Block(get=lambda: queue.pop(0)), Block()

    assert "one pass" in assert_exact(blocks, recompute=True)
