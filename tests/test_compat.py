"""When Keras drops a private name, the feature that needs it says so. And what we import."""

import re
import types

import keras
import pytest
from helpers.support import KERAS, ROOT, SINCE, Loop, arrays, fit, mlp, python, regression

import fused_optimizers as fo
from fused_optimizers import compat

SOURCE = ROOT / "fused_optimizers"
X, Y = regression(16)


def renamed(code, old):
    constants = [renamed(c, old) if isinstance(c, types.CodeType) else c for c in code.co_consts]
    return code.replace(
        co_names=tuple(f"{name}_v2" if name == old else name for name in code.co_names),
        co_consts=tuple(f"{c}_v2" if isinstance(c, str) and c == old else c for c in constants),
    )


def subclasses(cls):
    return [cls, *(below for sub in cls.__subclasses__() for below in subclasses(sub))]


@pytest.fixture
def rename(monkeypatch):
    """Rename an attribute throughout Keras's classes, as a later release might."""

    def rename(old):
        compiled = type(mlp("sgd")._compile_loss)
        roots = {*keras.Optimizer.__mro__, *keras.Model.__mro__, *subclasses(keras.Optimizer)}
        for cls in (c for c in (*roots, compiled) if c.__module__.startswith("keras.")):
            for name, member in list(vars(cls).items()):
                function = member.fget if isinstance(member, property) else member
                while isinstance(function, types.FunctionType):
                    monkeypatch.setattr(function, "__code__", renamed(function.__code__, old))
                    function = getattr(function, "__wrapped__", None)
                if name == old:
                    monkeypatch.setattr(cls, f"{old}_v2", member, raising=False)
                    monkeypatch.delattr(cls, old)
        compat._require_use.cache_clear()

    yield rename
    compat._require_use.cache_clear()


def optimize(**options):
    Loop(fo.AdamAccumulated(2, **options)).run([arrays(1)] * 2)


def weigh():
    model = mlp(fo.SGDAccumulated(2), run_eagerly=True)
    fo.weigh_batches(model)
    fit(model, X, Y, 8, 1)


def verify():
    fo.verify(mlp(fo.SGDAccumulated(2)), X, Y)


@pytest.mark.parametrize(
    ("name", "feature", "unaffected"),
    [
        ("_backend_apply_gradients", optimize, None),
        ("_backend_update_step", optimize, None),
        ("_apply_weight_decay", optimize, None),
        ("_get_current_learning_rate", optimize, None),
        ("_get_variable_index", optimize, None),
        ("_var_key", optimize, None),
        ("_track_variable", optimize, None),
        ("_exclude_from_weight_decay", optimize, None),
        ("_momentums", lambda: optimize(buffer=False), None),
        ("_model_variables_moving_average", lambda: optimize(use_ema=True), optimize),
        ("_flat_losses", weigh, optimize),
        ("_loss_tracker", weigh, optimize),
        ("_symbolic_build", verify, optimize),
    ],
)
def test_a_name_that_is_gone_is_reported_with_both_versions(name, feature, unaffected, rename):
    rename(name)
    with pytest.raises(RuntimeError, match=f"{fo.__version__}.*`{name}`.*{keras.__version__}"):
        feature()
    if unaffected:
        unaffected()


@pytest.mark.once
@pytest.mark.slow
def test_a_private_function_that_is_gone_stops_only_its_feature():
    script = (
        "import keras.src.backend.common.masking as m; del m.get_keras_mask\n"
        "import test_compat as t; t.optimize(); print('optimized'); t.weigh()"
    )
    result = python("-c", script, check=False)
    assert "optimized" in result.stdout
    assert re.search(f"RuntimeError.*get_keras_mask.*{keras.__version__}", result.stderr)


@pytest.mark.backends("torch")
def test_a_framework_s_private_name_that_is_gone_is_reported_so_too(monkeypatch):
    import torch

    model = mlp("sgd")
    fo.split_batches(model, "auto")
    monkeypatch.delattr("torch.utils._python_dispatch.TorchDispatchMode")
    versions = f"{fo.__version__}.*TorchDispatchMode.*{re.escape(torch.__version__)}"
    with pytest.raises(RuntimeError, match=versions):
        fit(model, X, Y, 8, 1)


@pytest.mark.parametrize("rule", [rule for rule, since in SINCE.items() if since > KERAS] or [None])
def test_a_class_that_keras_lacks_says_which_keras_it_needs(rule, monkeypatch):
    if rule is None:  # this Keras has them all
        monkeypatch.setattr(compat, "VERSION", (3, 12))
        calls = [type("Mine", (fo.Accumulating, compat._rule(rule := "Muon")), {})]
    else:
        calls = [getattr(fo, f"{rule}Accumulated"), lambda k: fo.accumulated(rule, k)]
    for call in calls:
        with pytest.raises(ImportError, match=f"Keras 3.{SINCE[rule][1]} .*{keras.__version__}"):
            call(2)


@pytest.mark.backends("torch")
def test_keras_still_has_its_torch_kernels():
    fo.AdamAccumulated(1)
    assert all(compat.torch_kernel(getattr(keras.optimizers, r)) for r in compat._TORCH_RULES)


@pytest.mark.once
def test_no_other_module_reaches_into_keras_or_reads_its_version():
    text = (SOURCE / "compat.py").read_text()
    names = set(re.findall(r"(?:optimizer|model|variable|layer|compiled)\.(_[a-z]\w+)", text))
    pattern = re.compile(
        rf"keras\.src|keras\.__version__|\.VERSION|(?<!self)(?<!super\(\))\.({'|'.join(names)})\b"
    )
    assert [p.name for p in SOURCE.rglob("*.py") if pattern.search(p.read_text())] == ["compat.py"]


LEAN = """
import sys
sys.modules.update(dict.fromkeys(["tensorflow", "pydantic", "ruamel", "matplotlib"]))
import keras, helpers.support as s, fused_optimizers as fo
model, (x, y) = s.mlp(fo.AdamAccumulated(2)), s.regression(16)
fo.weigh_batches(model)
s.fit(model, x, y, 8, callbacks=[fo.callbacks.FlushAtEpochEnd()])
model.save("m.keras")
model = keras.saving.load_model("m.keras")
print(fo.verify(model, x, y).exact, model.optimizer.iterations.numpy())
"""


@pytest.mark.backends("jax", "torch")
@pytest.mark.slow
def test_the_library_needs_no_tensorflow_and_nothing_of_the_command(tmp_path):
    assert python("-c", LEAN, cwd=tmp_path).stdout.split()[-2:] == ["True", "2"]
