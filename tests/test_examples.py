"""The recipes do what the docs say of them."""

import json

import actor_critic
import fine_tuning
import gan
import keras
import less_memory
import noise_scale
import numpy as np
import pytest
import resnet
import retrieval
import text
from gradients import gradients
from helpers.support import ROOT, arrays, assert_same_training, flat, python


@pytest.mark.once
def test_the_built_in_drifts_on_padded_text_and_ours_does_not():
    builtin, ours = (series[-1] for series in text.drift(rows=64, epochs=2).values())
    assert ours < 1e-4 < 1e-2 < builtin


def test_the_gan_is_the_unsplit_one():
    images = np.random.default_rng(0).uniform(-1, 1, (12, 28, 28, 1)).astype("float32")
    split, whole = (gan.train(images, 6, size, width=2) for size in (3, None))
    assert np.linalg.norm(split - whole) < 1e-3 * np.linalg.norm(whole) > 0


@pytest.mark.slow
@pytest.mark.once
def test_the_resnet_comes_near_the_large_batch_with_five_passes():
    images, labels = arrays(0, [(64, 8, 8, 1)])[0], np.arange(64) % 10
    large, one, five = (
        flat(resnet.train(images, labels, passes, 0)[0].get_weights()) for passes in (None, 1, 5)
    )
    assert np.linalg.norm(five - large) < 0.1 * np.linalg.norm(one - large)


@pytest.mark.backends("tensorflow", "torch")
def test_a_worker_feeds_the_shared_model_episodes_of_any_length():
    shared, episodes = actor_critic.train(8)
    assert len(set(map(len, episodes))) > 1
    reference, optimizer = actor_critic.network(), keras.optimizers.Adam(0.1)
    start, variables = reference.get_weights(), reference.trainable_variables
    for steps in episodes:
        optimizer.apply(
            gradients(lambda s=steps: actor_critic.loss(reference, s), variables), variables
        )
    assert_same_training(shared.get_weights(), reference.get_weights(), start)


@pytest.mark.once
def test_freezing_and_compiling_again_loses_no_window():
    start = fine_tuning.digits.model().get_weights()
    assert_same_training(
        fine_tuning.train(4).get_weights(), fine_tuning.train(1).get_weights(), start
    )


@pytest.mark.once
def test_the_exact_savings_leave_the_result_as_it_is():
    savings = ["split", "recompute", "positions"]
    plain, saving = (less_memory.train(s, 8, 40, 500) for s in ([], savings))
    np.testing.assert_allclose(flat(saving.get_weights()), flat(plain.get_weights()), atol=1e-5)
    assert np.abs(plain.layers[-1].bias.numpy()).max() == pytest.approx(1e-3, rel=1e-2)  # it moved


@pytest.mark.once
def test_all_five_savings_combine():
    model = less_memory.train(["split", "recompute", "positions", "bfloat16", "lora"], 8, 40, 50)
    [zeros_at_first] = (w for w in model.trainable_weights if w.name == "lora_kernel_b")
    assert model.optimizer.iterations.numpy() == 1 and zeros_at_first.numpy().any()


@pytest.mark.slow
@pytest.mark.once
def test_the_notebook_shows_the_same_result_in_less_memory(tmp_path):
    cells = json.loads((ROOT / "examples/quickstart.ipynb").read_text())["cells"]
    code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    printed = python("-c", f"{code}\nprint(json.dumps(runs))", cwd=tmp_path).stdout
    runs = json.loads(printed.splitlines()[-1])
    large = runs.pop("large batch")
    assert "Exact" in printed and len(runs) == 3
    for run in runs.values():
        assert run["distance"] < 1e-3 and run["peak MB"] < large["peak MB"]


@pytest.mark.backends("jax")
def test_retrieval_needs_the_whole_batch_s_negatives():
    rows = retrieval.data()
    large, plain, whole = (retrieval.recall(rows, way, 0, epochs=3)[0] for way in retrieval.WAYS)
    assert whole == pytest.approx(large, abs=0.005)
    assert plain < large - 0.03


@pytest.mark.backends("jax")
def test_a_k_that_follows_the_noise_scale():
    logs = noise_scale.train(None, stages=2)
    k = 2 ** round(np.log2(logs["noise_scale"][0]))
    assert k > 2 and logs["updates"] == [256, 256 + 512 // k]
    assert logs["val_loss"][1] < logs["val_loss"][0]
