"""Tune distilgpt2 on prompts and answers, stop, resume, and generate with the merged model.

Each stage is a process of its own. The run ends with a table of perplexity, peak and time, beside
those of the stock script. instructions.yaml is the same run for the command.

    pip install keras-hub 'keras<3.16' 'tokenizers<1' huggingface-hub safetensors
    python examples/instructions.py out/instructions
"""

import importlib
import inspect
import json
import resource
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import keras
import keras_hub
import numpy as np

PRESET, LENGTH, BATCH, RATE = "hf://distilbert/distilgpt2", 128, 32, 5e-3
PROMPT = "Question: What does Python's {} do?\nAnswer:"


def task(dtype: str = "bfloat16") -> keras.Model:
    backbone = keras_hub.models.Backbone.from_preset(PRESET, dtype=dtype, dropout=0.0)
    keras.utils.set_random_seed(0)
    backbone.enable_lora(8)
    return keras_hub.models.GPT2CausalLM(backbone, preprocessor=None)


def data(rows: int = 96) -> tuple[Any, ...]:
    """Ask for the standard library's docstrings. Only the answers' tokens have a weight."""
    tokenizer = keras_hub.models.Tokenizer.from_preset(PRESET)
    pairs = [
        (PROMPT.format(f"{module}.{name}"), " " + " ".join(member.__doc__.split("\n\n")[0].split()))
        for module in ("heapq", "inspect", "shutil", "statistics")
        for name, member in inspect.getmembers(importlib.import_module(module), inspect.isroutine)
        if member.__doc__ and not name.startswith("_")
    ]
    tokens, is_text, is_answer = np.zeros((3, rows, LENGTH + 1), "int32")
    for row, place in enumerate(np.random.default_rng(0).permutation(len(pairs))[:rows]):
        prompt, answer = ([*keras.ops.convert_to_numpy(tokenizer(x))] for x in pairs[place])
        text = [*prompt, *answer, tokenizer.end_token_id][: LENGTH + 1]
        tokens[row, : len(text)], is_text[row, : len(text)] = text, 1
        is_answer[row, len(prompt) : len(text)] = 1
    x = {"token_ids": tokens[:, :-1], "padding_mask": is_text[:, 1:]}
    return x, tokens[:, 1:], is_answer[:, 1:].astype("float32")


def compiled(model: keras.Model, optimizer: keras.Optimizer) -> keras.Model:
    loss = keras.losses.SparseCategoricalCrossentropy(True, reduction="mean_with_sample_weight")
    perplexity = keras_hub.metrics.Perplexity(from_logits=True)
    model.compile(optimizer=optimizer, loss=loss, weighted_metrics=[perplexity])
    return model


def fit(model: keras.Model, first: int, last: int) -> list[float]:
    x, y, weights = data()
    options = {"initial_epoch": first, "epochs": last, "shuffle": False, "verbose": 2}
    return model.fit(x, y, BATCH, sample_weight=weights, **options).history["perplexity"]


def split() -> keras.Model:
    import fused_optimizers as fo  # here, so that the other stages are stock Keras's

    model = compiled(task(), fo.AdamAccumulated(1, RATE))
    fo.split_batches(model, "auto", memory_limit=35 * 10**8, positions=128, trim_padding=True)
    return model


def stock(folder: Path) -> list[float]:
    """In float32, since stock Adam moves no bfloat16 weight."""
    return fit(compiled(task("float32"), keras.optimizers.Adam(RATE)), 0, 2)


def start(folder: Path) -> list[float]:
    perplexities = fit(model := split(), 0, 1)
    model.save_weights(folder / "stopped.weights.h5")
    return perplexities


def resume(folder: Path) -> list[float]:
    (model := split()).load_weights(folder / "stopped.weights.h5")
    perplexities = fit(model, 1, 2)
    model.backbone.save_to_preset(folder / "merged")  # Keras adds LoRA's factors to the kernels
    keras_hub.models.Tokenizer.from_preset(PRESET).save_to_preset(folder / "merged")
    return perplexities


def generate(folder: Path) -> str:
    model = keras_hub.models.CausalLM.from_preset(str(folder / "merged"))
    model.compile(sampler="greedy")
    return model.generate(PROMPT.format("statistics.variance"), max_length=32)


STAGES = {stage.__name__: stage for stage in (stock, start, resume, generate)}

if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    for name in sys.argv[2:]:
        began, result = time.perf_counter(), STAGES[name](folder)
        unit = 1 if sys.platform == "darwin" else 1024
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit // 10**6
        report = {"result": result, "MB": peak, "seconds": round(time.perf_counter() - began)}
        (folder / f"{name}.json").write_text(json.dumps(report))
    if not sys.argv[2:]:
        for name in STAGES:
            subprocess.run([sys.executable, __file__, folder, name], check=True)
        for name in STAGES:
            report = json.loads((folder / f"{name}.json").read_text())
            print("{:9}{MB:6} MB{seconds:5} s  {result!r}".format(name, **report))
