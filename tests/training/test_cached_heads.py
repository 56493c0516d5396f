"""Heads that say where things are, fitted on the cached maps of a frozen backbone."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from drawn_classes import weights_of
from interruptions import Killed, kill, train_until
from safetensors.torch import load_file, save_file
from spatial_cases import NETWORK

import convolva
from convolva import nets, tasks
from convolva.model import folder
from convolva.tasks.spatial import shapes
from convolva.tasks.spatial.heads import Standardiser
from convolva.training import descent, loop
from convolva.training.loader import FeatureLoader
from convolva.training.setup import Setup
from convolva.training.trainer import Trainer


def drawn(task, place):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shapes, "IMAGES", {"train": 24, "val": 8, "test": 2})
        demo = tasks.named(task).write_demo(place / "data")
    save_file(nets.create(NETWORK, 3, size=64).state_dict(), place / "weights")
    return demo, {"task": task, "model": NETWORK, "weights": place / "weights", "batch": 8, "quiet": True}


@pytest.mark.parametrize("task", ["detect", "localize", "landmarks"])
def test_cached_maps_train_a_head_as_the_images_would(task, tmp_path, monkeypatch):
    demo, options = drawn(task, tmp_path)
    options |= {
        "transfer": "head",
        "epochs": 2,
        "augment": False,
        "precision": "float32",
        "optimizer": "sgd",
        "size": 64,
    }
    inputs, step = [], Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda self, batch, lr: inputs.append(batch.inputs) or step(self, batch, lr))
    cached = convolva.train(demo.data, tmp_path / "cached", **options, lr=1e-3)
    monkeypatch.setattr("convolva.training.descent.CACHE_LIMIT", 0)
    live = convolva.train(demo.data, tmp_path / "live", **options, lr=1e-3)
    assert (len(inputs[0]), len(inputs[-1])) == (len(cached.module.head.taps), 1) != (1, 1)
    torch.testing.assert_close(cached.module.state_dict(), live.module.state_dict(), rtol=1e-2, atol=1e-3)
    np.testing.assert_allclose(cached.familiarity.gaussian.mean, live.familiarity.gaussian.mean, atol=1e-4)


def test_cached_features_stay_with_their_images_where_training_repeats_some(tmp_path, monkeypatch):
    def repeating(setup):
        return replace(setup, images=replace(setup.images, train=np.tile(setup.images.train, 2)))

    demo, options = drawn("detect", tmp_path)
    options |= {"transfer": "head", "epochs": 2, "augment": False, "size": 64}
    once = convolva.train(demo.data, tmp_path / "once", **options)
    monkeypatch.setattr(Setup, "repeating_new_classes", repeating)
    twice = convolva.train(demo.data, tmp_path / "twice", **options)
    assert twice.familiarity.cutoff == pytest.approx(once.familiarity.cutoff, rel=0.02)
    np.testing.assert_allclose(twice.familiarity.gaussian.mean, once.familiarity.gaussian.mean, atol=1e-4)


def test_a_factorised_detector_exports(tmp_path):
    demo, options = drawn("detect", tmp_path)
    model = convolva.train(demo.data, tmp_path / "run", **options, transfer="head", epochs=12, size=64)
    assert model.config.settings["factorised"]
    assert model.export(tmp_path / "model.onnx") < 1e-2
    assert model.explain(demo.images[0]).getextrema() != ((0, 0),) * 3


@pytest.mark.parametrize("step", [4, 16], ids=["in the head's epochs", "in fine-tuning"])
def test_a_head_then_fine_tuning_resumes_to_the_same_weights(step, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_COST", 1e9)
    demo, options = drawn("detect", tmp_path)
    options |= {"epochs": 12, "size": 64, "frozen": 1}
    convolva.train(demo.data, tmp_path / "whole", **options)
    with pytest.raises(Killed):
        train_until(step, kill, demo.data, tmp_path / "broken", **options)
    convolva.train(demo.data, tmp_path / "broken", resume=True)
    assert weights_of(tmp_path / "broken") == weights_of(tmp_path / "whole")
    before, after = load_file(tmp_path / "weights"), load_file(tmp_path / "whole/weights.safetensors")
    assert any(not torch.equal(before[name], after[name]) for name in before.keys() & after.keys())


def test_a_standardiser_evens_out_loud_channels_once():
    standardiser = Standardiser([nets.FeatureMap(0, 16, 5, 5, 8)]).eval()
    maps = torch.randn(6, 16, 5, 5) + torch.eye(16)[3, :, None, None] * 10
    with torch.no_grad():
        standardiser.fit([one] for one in maps.split(2))
        standardiser.fit([[maps * 0 + torch.randn(16, 1, 1)]])
        variance, mean = torch.var_mean(standardiser([maps])[0], (0, 2, 3), correction=0)
    torch.testing.assert_close((mean, variance), (torch.zeros(16), torch.ones(16)), atol=2e-2, rtol=0)


def test_a_head_has_fewer_views_sooner_than_no_cache(tmp_path, monkeypatch):
    demo, options = drawn("detect", tmp_path)
    views, build = [], FeatureLoader.__init__
    monkeypatch.setattr(FeatureLoader, "__init__", lambda *given: views.append(len(given[3])) or build(*given))
    monkeypatch.setattr(descent, "_cached_bytes", lambda *_: descent.CACHE_LIMIT // (3 * 24))
    model = convolva.train(demo.data, tmp_path / "run", **options, transfer="head", epochs=20, size=64)
    assert views[0] == 3 < folder.read_history(model.path)[0].recipe.views


def test_muon_resumes_to_the_same_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_COST", 1e9)
    demo, options = drawn("detect", tmp_path)
    options |= {"transfer": "head", "epochs": 3, "size": 64}
    whole = convolva.train(demo.data, tmp_path / "whole", **options)
    assert folder.read_history(whole.path)[0].recipe.optimizer == "muon"
    with pytest.raises(Killed):
        train_until(5, kill, demo.data, tmp_path / "broken", **options)
    assert convolva.train(demo.data, tmp_path / "broken", resume=True).identity == whole.identity
