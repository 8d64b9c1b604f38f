"""The manual agrees with the code."""

import dataclasses
import inspect
import re
from operator import attrgetter

import keras
import numpy as np
import pytest
from helpers.manual import PAGES, run_snippet, snippets
from helpers.support import BACKEND, ROOT, arrays, ignore_open_window

import fused_optimizers as fo

pytestmark = pytest.mark.once
REFERENCE = (ROOT / "docs/reference.md").read_text()
ROWS = re.findall(r"^\| `([\w.]+)(\(.*?\))?` \| (.*) \|$", REFERENCE, re.MULTILINE)


def test_the_reference_lists_exactly_the_public_names():
    public = {*fo.__all__, *(f"callbacks.{name}" for name in fo.callbacks.__all__)} - {"callbacks"}
    own = {name for name in vars(fo.Accumulating) if not name.startswith("_")}
    own -= {*dir(keras.Optimizer), *vars(keras.optimizers.SGD())} - {"apply", "stateless_apply"}
    listed = {name for name, *_ in ROWS} | set(re.findall(r"`(\w+Accumulated)`", REFERENCE))
    assert listed == public | {f"Accumulating.{name}" for name in own}


def test_the_reference_has_the_signatures_and_fields():
    for name, signature, text in ROWS:
        member = attrgetter(name)(fo)
        if dataclasses.is_dataclass(member):
            fields = [f.name for f in dataclasses.fields(member) if not f.name.startswith("_")]
            assert re.findall(r"`(\w+)`", text) == fields
        elif callable(member) and not name.endswith(("Warning", "Split")):
            parameters = inspect.signature(member).parameters.values()
            bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
            assert signature == str(inspect.Signature(bare))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def what_a_reader_has():
    """A trained model, its data and a gradient, under the names that the pages use."""
    model = keras.Sequential([keras.Input((5,)), keras.layers.Dense(3, "softmax")])
    model.compile(fo.SGDAccumulated(2), "sparse_categorical_crossentropy")
    variables, optimizer = model.trainable_variables, model.optimizer
    optimizer.build(variables)
    names = {
        "x": arrays(0, [(256, 5)])[0],
        "y": np.arange(256)[:, None] % 3,
        "grads": arrays(1, [(5, 3), (3,)]),
        "weights": [variable.value for variable in variables],
        "state": [variable.value for variable in optimizer.variables],
        "tokens": 7,
        "Mine": type("Mine", (keras.optimizers.SGD,), {}),
    }
    return names | {"model": model, "optimizer": optimizer, "variables": variables}


SNIPPETS = [
    pytest.param(page, code, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, code in enumerate(snippets(page))
    if "task" not in code  # test_keras_hub.py runs those
    if not (BACKEND == "tensorflow" and "stateless_" in code)
]


@ignore_open_window
@pytest.mark.filterwarnings("ignore:An epoch is shorter")  # the reader's data are longer
@pytest.mark.parametrize(("page", "code"), SNIPPETS)
def test_a_snippet_runs(page, code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_snippet(code, page, {"keras": keras, "fo": fo, **what_a_reader_has()})
