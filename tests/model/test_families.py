"""Each option on each of KerasHub's families: stock Keras's result, and the saving."""

import functools
import math
from contextlib import nullcontext
from typing import NamedTuple

import keras
import numpy as np
import pytest
from helpers.families import FAMILIES, GROUPED, LENGTH, WORDS, causal
from helpers.language import assert_exact, rows, token_loss
from helpers.rows import is_in_a_step
from helpers.support import BACKEND, as_oracle
from keras_hub.metrics import Perplexity

from fused_optimizers import compat
from fused_optimizers.model.hooks import hooks_of
from fused_optimizers.splitting.cut.recomputation import InOnePart

SIZE, POSITIONS = 4, 5
OPTIONS = {"recompute": True, "positions": POSITIONS, "trim_padding": True}

pytestmark = pytest.mark.filterwarnings("ignore:BatchNormalization needs the whole batch")


class Call(NamedTuple):
    kind: str
    given: tuple
    made: tuple


def shape_in(structure):
    leaves = (x for x in keras.tree.flatten(structure) if hasattr(x, "shape"))
    return tuple(next(leaves).shape)


class Watch:
    """Records the calls that the split model's steps make, and the layers that are run again."""

    def __init__(self, monkeypatch):
        self.patch, self.model, self.calls, self.recomputed = monkeypatch, None, [], set()
        backward = InOnePart.backward

        def noting(run, function, *rest):
            self.recomputed.update(map(id, function.callees))
            return backward(run, function, *rest)

        monkeypatch.setattr(InOnePart, "backward", noting)

    def follow(self, model, kinds):
        """Watch the first model, which is the one that `assert_exact` splits."""
        if self.model is None:
            self.model, self.layers = model, compat.all_layers(model)
            for kind in {type(x) for x in self.layers if type(x).__name__ in kinds}:
                self.patch.setattr(kind, "call", self._noting(kind.call, kind))

    def _noting(self, stock, kind):
        @functools.wraps(stock)
        def call(layer, *arguments, **keywords):
            outputs = stock(layer, *arguments, **keywords)
            is_ours = type(layer) is kind and any(layer is x for x in self.layers)
            if is_ours and hooks_of(self.model) and is_in_a_step():
                self.calls.append(
                    Call(kind.__name__, shape_in((arguments, keywords)), shape_in(outputs))
                )
            return outputs

        return call

    def inputs_of(self, kinds):
        shapes = {kind: [x.given for x in self.calls if x.kind == kind] for kind in kinds}
        assert all(shapes.values()), shapes
        return [shape for each in shapes.values() for shape in each]


def cases():
    """torch runs each option by itself. The others must compile, so they run all at once."""
    for place, name in enumerate(FAMILIES):
        served = tuple(x for x in OPTIONS if x not in FAMILIES[name].refusals)
        for lora in (False, True):
            is_its_turn = (place + lora) % 2 == (BACKEND == "jax")
            each = dict.fromkeys([(), *((x,) for x in served), served])
            for options in each if BACKEND == "torch" else [served] * is_its_turn:
                label = "-".join([name, *options, *["lora"] * lora])
                yield pytest.param(name, options, lora, id=label)


def mended(model):
    """On torch, Keras's `zero_grad` misses one of T5's two weights with the same path."""

    def zero_grad():
        for variable in model.trainable_weights:
            variable.value.grad = None

    vars(model)["zero_grad"] = zero_grad
    return as_oracle(model)


def metrics_for(data):
    has_words = len(data) == 3
    return lambda: {"weighted_metrics": ["accuracy", *[Perplexity(True)] * has_words]}


@pytest.mark.parametrize(("name", "options", "lora"), list(cases()))
def test_a_family_gets_the_large_batch_s_result_and_the_saving(name, options, lora, monkeypatch):
    family, watch = FAMILIES[name], Watch(monkeypatch)

    def make():
        model = family.make()
        if lora:
            model.backbone.enable_lora(2, family.lora)
            assert any("lora" in v.name for v in model.trainable_weights)
        # The usual start is too small for a fault in a block to show, and T5's too large.
        random = np.random.default_rng(0)
        for variable in (v for v in model.weights if len(v.shape) > 1):
            variable.assign(random.normal(size=variable.shape) * 0.3)
        watch.follow(model, (*family.blocks, *family.cut, "ReversibleEmbedding"))
        return model

    split, trims = {option: OPTIONS[option] for option in options}, "trim_padding" in options
    loss = functools.partial(token_loss, reduction="mean_with_sample_weight")
    assert_exact(
        make,
        family.data,
        SIZE,
        split,
        loss,
        metrics=metrics_for(family.data),
        oracle=mended,
        whole=None,
    )

    shapes = watch.inputs_of(family.cut or family.blocks)
    if trims:  # narrow micro-batches may take more rows
        assert min(x[1] for x in watch.inputs_of(family.blocks[:1])) < LENGTH
    else:  # an expert gets a row for each token
        assert max(x[0] / (LENGTH if len(x) == 2 else 1) for x in shapes) == SIZE
    if "recompute" in options and name != "ResNet":  # blocks are not recomputed inside passes
        blocks = [x for x in watch.layers if type(x).__name__ in family.blocks]
        trained = [x for x in blocks if any(v.trainable for v in x.weights)]
        assert trained and set(map(id, trained)) <= watch.recomputed
    if logits := [math.prod(x.made[:-1]) for x in watch.calls if x.made[-1] == WORDS]:
        assert (max(logits) <= POSITIONS) == ("positions" in options)
    assert bool(logits) == (len(family.data) == 3)


@pytest.mark.once
@pytest.mark.parametrize(
    ("name", "option"), [(name, x) for name in FAMILIES for x in FAMILIES[name].refusals]
)
def test_an_option_that_cannot_serve_a_family_says_why(name, option):
    family = FAMILIES[name]
    with pytest.raises(ValueError, match=f"`{option}=.*{family.refusals[option]}"):
        assert_exact(family.make, family.data, SIZE, {option: OPTIONS[option]})


@pytest.mark.parametrize("length", [48, 128])
def test_longrope_is_trimmed_only_while_padded_rows_are_within_its_first_length(length):
    """Past that length, Phi-3 takes other frequencies for all positions, and so for the text."""
    rope = {
        "pretraining_sequence_length": 64,
        "max_sequence_length": 256,
        "rope_scaling_type": "su",
        "rope_scaling_short_factor": [1.0, 1.1],
        "rope_scaling_long_factor": [3.0, 5.0],
    }
    tokens, targets, weights = rows(8, length)
    data = {"token_ids": tokens, "padding_mask": tokens > 0}, targets, weights
    refusal = pytest.raises(ValueError, match=r"Phi3SuScaledRotary.* padded to the batch's length")
    with refusal if length > 64 else nullcontext():
        assert_exact(causal("Phi3", **GROUPED, **rope), data, 4, {"trim_padding": True}, whole=None)
