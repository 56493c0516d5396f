"""The tour in docs/: its examples as they are written, and its experiments at their quick setting."""

import doctest
import importlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from convolva import ops

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("page", ["course.md", "course-tasks.md", "operations.md", "networks.md"])
def test_the_examples_in_the_docs(page):
    outcome = doctest.testfile(str(ROOT / "docs" / page), module_relative=False, encoding="utf-8")
    assert outcome.attempted and not outcome.failed


@pytest.fixture
def experiment(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "examples")

    def run(name):
        script, image = importlib.import_module(name), tmp_path / "figure.png"
        results = script.lessons.main(name, script.experiment, script.draw, ["--quick", "--picture", str(image)])
        with Image.open(image) as drawn, Image.open(ROOT / "docs" / "figures" / f"{name}.png") as published:
            assert drawn.size == published.size
        return results

    return run


def test_edges_show_both_signs(experiment):
    vertical = experiment("classic_kernels")["vertical"]
    assert (vertical[10, 5], vertical[10, 12], vertical[10, 21]) == (1, 128, 255)


def test_one_layer_recovers_the_vertical_edge_kernel(experiment):
    np.testing.assert_allclose(experiment("learn_a_kernel")[100], ops.KERNELS["vertical"], atol=0.01)


def test_why_convolution(experiment):
    results, _ = experiment("why_convolution")
    dense, convolutional = results["dense"], results["convolutional"]
    assert dense["ordinary"] > 0.7 and abs(dense["ordinary"] - dense["shuffled"]) < 0.06
    assert convolutional["ordinary"] - convolutional["shuffled"] > 0.15
    assert dense["shifted"][4] < 0.4 < 0.8 < convolutional["shifted"][4]
    assert convolutional["parameters"] < dense["parameters"] / 5


def test_depth_hurts_a_plain_network_and_helps_its_residual_twin(experiment):
    loss = {key: curve[-1] for key, curve in experiment("plain_or_residual").items()}
    assert loss["residual", 26] < loss["residual", 6]
    assert loss["plain", 26] > max(loss["plain", 6], 2 * loss["residual", 26])


def test_a_linear_probe_beats_training_from_scratch_on_one_image_a_class(experiment):
    scores = experiment("transfer_learning")[1]
    assert scores["linear probe"] > scores["from scratch"] > 0.2
