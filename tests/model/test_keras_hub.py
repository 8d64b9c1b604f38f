"""A small KerasHub task, from raw strings. This runs on the stack that has KerasHub."""

import csv
import json
import re
from functools import partial

import keras
import keras_hub
import numpy as np
import pytest
from helpers.manual import run_snippet, snippets
from helpers.projects import run, trained
from helpers.splitting import assert_as_unsplit
from helpers.support import ROOT, assert_identical, assert_same_training, fit, flat, python

import fused_optimizers as fo

LINES = [("abba cab " * 2)[: 1 + 7 * i % 11] for i in range(22)]


def task(optimizer=None, reduction="mean_with_sample_weight", lora=False):
    keras.utils.set_random_seed(1)
    vocabulary = {token: i for i, token in enumerate([*"!abcĠ", "ab", "<|endoftext|>"])}
    tokenizer = keras_hub.models.GPT2Tokenizer(vocabulary, ["a b"])
    model = keras_hub.models.GPT2CausalLM(
        keras_hub.models.GPT2Backbone(7, 1, 2, 8, 16, dropout=0.0, max_sequence_length=12),
        keras_hub.models.GPT2CausalLMPreprocessor(tokenizer, sequence_length=12),
    )
    if lora:
        model.backbone.enable_lora(2)
    if optimizer is not None:
        loss = keras.losses.SparseCategoricalCrossentropy(True, reduction=reduction)
        model.compile(optimizer=optimizer, loss=loss)
    return model


@pytest.mark.parametrize(
    "options", [{}, {"reduction": "sum_over_batch_size"}, {"lora": True}], ids=str
)
def test_a_task_with_the_class_alone_equals_its_large_batch(options):
    small, large = (
        task(fo.SGDAccumulated(3, 0.5), **options),
        task(keras.optimizers.SGD(0.5), **options),
    )
    start = large.get_weights()
    assert_same_training(fit(small, LINES, None, 4), fit(large, LINES, None, 12), start)


def test_verify_takes_raw_strings():
    model = task(fo.SGDAccumulated(4))
    assert fo.verify(model, LINES[:8]).exact
    fo.weigh_batches(model, count=lambda *_: 1)  # a short line then counts as much as a long one
    assert not fo.verify(model, LINES[:8]).exact


def test_the_manual_s_recipes_as_they_are_printed(tmp_path, monkeypatch):
    def from_preset(preset, dtype="float32"):
        keras.config.set_dtype_policy(dtype)
        made.append(task())
        return made[-1]

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(keras_hub.models.CausalLM, "from_preset", from_preset)
    page, made = ROOT / "docs/recipes.md", []
    names = {"keras": keras, "fo": fo, "lines": LINES[:1] * 6}  # `fit` shuffles them
    run_snippet("".join(code for code in snippets(page) if "task" in code), page, names)
    _, unbroken, resumed = made
    saved = unbroken.get_weights()
    assert int(resumed.optimizer.iterations.numpy()) == 6
    assert_identical(resumed.get_weights(), fit(unbroken, names["lines"], None, 2, 1))
    assert (flat(saved) != flat(resumed.get_weights())).any()
    resumed.save("task.keras")
    # The page warns of this. If KerasHub mends it, the warning can go.
    assert not isinstance(keras.saving.load_model("task.keras").optimizer, fo.Accumulating)


@pytest.mark.parametrize(
    ("lora", "size", "whole"),
    [(False, 5, False), (True, 5, False), (True, 5, True), (False, "auto", False)],
)
def test_a_split_task_equals_its_large_batch(lora, size, whole):
    split = {"whole_batch_loss": whole}
    small, _ = assert_as_unsplit(lambda o: task(o, lora=lora), LINES, None, 12, size, split=split)
    assert fo.verify(small, LINES[:8]).exact


@pytest.mark.parametrize("source", ["files", "array"])
def test_the_example_config_fine_tunes_a_preset_on_text(tmp_path, source):
    task().save_to_preset(tmp_path / "tiny")
    (tmp_path / "texts").mkdir()
    for i, line in enumerate(LINES):
        (tmp_path / f"texts/{i:02}.txt").write_text(line)
    np.save(tmp_path / "texts/x.npy", LINES)
    example = (ROOT / "examples/distilgpt2.yaml").read_text()
    example = example.replace("hf://distilbert/distilgpt2", "tiny").replace(": 24", ": 12")
    (tmp_path / "run.yaml").write_text(example)
    arguments = "{directory: texts, labels: null, shuffle: false}"
    loader = f"{{function: 'keras.utils:text_dataset_from_directory', arguments: {arguments}}}"
    settings = [
        f"data={loader if source == 'files' else 'texts'}",
        "compile.optimizer={class_name: SGD, config: {learning_rate: 0.5}}",
        "fit={batch_size: 12, micro_batch_size: 5, shuffle: false}",
        "output_dir=out",
    ]
    assert run(tmp_path, *settings) == 0
    assert run(tmp_path, *settings, "fit.epochs=2", flag="--resume") == 0
    large = task(keras.optimizers.SGD(0.5))
    start = large.get_weights()
    assert_same_training(trained(tmp_path), fit(large, LINES, None, 12), start)


def test_a_task_on_raw_strings_with_lora_and_all_three_options():
    split = {"recompute": True, "positions": 5, "trim_padding": True}
    assert_as_unsplit(lambda o: task(o, lora=True), LINES, None, 12, 1, split=split)


@pytest.mark.slow
@pytest.mark.backends("jax")
def test_the_recipe_for_prompts_and_answers_on_the_real_preset(tmp_path):
    """The stock script has float32 weights, so the two differ by bfloat16's rounding."""
    example = ROOT / "examples/instructions.py"
    as_a_user = partial(python, XLA_FLAGS="")
    printed = as_a_user(example, tmp_path).stdout
    stock, start, resume, generate = (
        json.loads((tmp_path / f"{name}.json").read_text())
        for name in ("stock", "start", "resume", "generate")
    )
    ours = start["result"] + resume["result"]
    assert ours == pytest.approx(stock["result"], rel=0.02) and ours[1] < 0.6 * ours[0]
    assert max(start["MB"], resume["MB"]) < stock["MB"] and f"{stock['MB']} MB" in printed
    assert re.search(r"Answer: Return \w+", generate["result"])  # as docstrings begin

    command = ["-m", "fused_optimizers", "train", example.with_suffix(".yaml")]
    command += ["--set", f"output_dir={tmp_path / 'run'}", "--set", "backend=jax"]
    as_a_user(*command, "--set", "fit.epochs=1"), as_a_user(*command, "--resume")
    with open(tmp_path / "run/history.csv") as history:
        logged = [float(row["perplexity"]) for row in csv.DictReader(history)]
    assert logged == pytest.approx(ours, rel=0.005)
