"""Random sequences of calls, against a NumPy model of the window that feeds the stock optimizer."""

from unittest.mock import patch

import keras
import numpy as np
import pytest
from helpers.support import BACKEND, MODES, Loop, arrays, flat, values
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import fused_optimizers as fo

SETTINGS = {"learning_rate": 0.1, "momentum": 0.9, "weight_decay": 0.1}


class Machine(RuleBasedStateMachine):
    mode = "eager"

    @initialize(k=st.integers(1, 4), skip=st.booleans(), reduction=st.sampled_from(["mean", "sum"]))
    def start(self, k, skip, reduction):
        self.k, self.skip, self.reduction = k, skip, reduction
        options = {"skip_nonfinite": skip, "reduction": reduction, **SETTINGS}
        self.loop = Loop(fo.SGDAccumulated(k, **options), self.mode)
        self.reference = Loop(keras.optimizers.SGD(**SETTINGS))
        for loop in (self.loop, self.reference):
            loop.optimizer.build(loop.variables)
        self.window, self.skipped = [], 0

    def expected_gradients(self):
        total = sum(weight for _, weight in self.window) if self.reduction == "mean" else 1
        columns = [
            [
                weight * gradients[i]
                for gradients, weight in self.window
                if weight and gradients[i] is not None
            ]
            for i in range(2)
        ]
        return [sum(column) / total if column else None for column in columns]

    def close(self):
        gradients, self.window = self.expected_gradients(), []
        if any(gradient is not None for gradient in gradients):
            self.reference.apply(gradients)

    @rule(
        method=st.sampled_from(["apply", "apply", "accumulate"]),
        seed=st.integers(0, 99),
        weight=st.sampled_from([None, 0.0, 0.5, 7.0]),
        missing=st.sampled_from([None, None, 0]),
        poison=st.sampled_from([None, None, None, None, np.nan, np.inf]),
    )
    def fold(self, method, seed, weight, missing, poison):
        gradients = [None if i == missing else g for i, g in enumerate(arrays(seed))]
        share = 1.0 if weight is None else weight
        if poison is not None:
            gradients[1][0] = poison
            if self.skip:
                share, self.skipped = 0.0, self.skipped + 1
        self.loop.call(method, gradients, weight)
        self.window.append((gradients, share))
        if method == "apply" and len(self.window) >= self.k:
            self.close()

    @rule(method=st.sampled_from(["apply", "accumulate"]))
    def fail_before_the_fold(self, method):
        with pytest.raises(ValueError, match="shape"):
            self.loop.call(method, arrays(0, [(4, 3), (2,)]))

    @precondition(lambda self: self.mode == "eager")
    @rule(seed=st.integers(0, 99), remedy=st.sampled_from(["flush", "discard"]))
    def fail_in_an_update(self, seed, remedy):
        self.change_k(1)
        clip = patch.object(fo.SGDAccumulated, "_clip_gradients", side_effect=KeyboardInterrupt)
        with clip, pytest.raises(KeyboardInterrupt):
            self.loop.apply(arrays(seed))
        if self.window:  # otherwise all is as before the call
            self.window.append((arrays(seed), 1.0))
            self.agrees()
            with pytest.raises(RuntimeError, match=remedy):
                self.loop.apply(arrays(seed))
            getattr(self, remedy)()

    @rule()
    def flush(self):
        self.loop.call("flush")
        self.close()

    @rule()
    def discard(self):
        self.loop.call("discard")
        self.window = []

    @rule(k=st.integers(1, 4))
    def change_k(self, k):
        self.k = self.loop.optimizer.accumulation_steps = k

    @invariant()
    def agrees(self):
        optimizer = self.loop.optimizer
        self.assert_close(self.loop.weights, self.reference.weights)
        assert int(optimizer.pending_steps) == len(self.window)
        assert int(optimizer.skipped_steps) == self.skipped
        assert optimizer.iterations.numpy() == self.reference.optimizer.iterations.numpy()
        pairs = zip(self.expected_gradients(), self.loop.start, strict=True)
        expected = [np.zeros_like(w) if g is None else g for g, w in pairs]
        self.assert_close(values(optimizer.accumulated_gradients), expected)

    def assert_close(self, actual, expected):
        actual, expected = (np.nan_to_num(flat(a), 1, 1e9, 1e9, 1e9) for a in (actual, expected))
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.filterwarnings("ignore:Gradients do not exist", "ignore:invalid value")
@pytest.mark.parametrize("mode", MODES)
def test_the_window_follows_its_numpy_model(mode):
    examples, steps = (40 if BACKEND == "torch" else 8, 25) if mode == "eager" else (3, 60)
    machine = type("Machine", (Machine,), {"mode": mode})
    run_state_machine_as_test(
        machine, settings=settings(max_examples=examples, stateful_step_count=steps)
    )
