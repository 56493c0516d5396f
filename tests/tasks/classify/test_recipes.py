from pathlib import Path

import pytest
import torch
from torch import nn

from convolva.data.records import Dataset, Sample
from convolva.data.resize import Resize
from convolva.data.statistics import DatasetStatistics
from convolva.tasks.choices import Choices, ProbeScore
from convolva.tasks.classify.learner import ClassifyLearner
from convolva.tasks.config import Config
from convolva.tasks.options import Options
from convolva.training.recipes import propose_recipe, settle_recipe

CAUTIOUS = Choices()
PHOTOS, SCANS, DIGITS = (
    DatasetStatistics(640, 480, False, None),
    DatasetStatistics(512, 512, True, None),
    DatasetStatistics(28, 28, True, None),
)


def labelled(*sizes):
    names = tuple("abc"[: len(sizes)])
    samples = [Sample("", None, (name,)) for name, size in zip(names, sizes, strict=True) for _ in range(size)]
    return Dataset(Path(), "", "labels", names, tuple(samples))


def learner_for(dataset, statistics, choices=CAUTIOUS, **options):
    recipe = propose_recipe(ClassifyLearner, dataset, statistics, Options(**options), choices)
    config = Config("classify", recipe.model, dataset.names, Resize(*recipe.size), (0,), (1,), settings=recipe.settings)
    return ClassifyLearner(config, recipe, dataset)


@pytest.mark.parametrize(
    ("statistics", "count", "probe", "transfer"),
    [
        (PHOTOS, 500, 0.85, "partial"),
        (PHOTOS, 500, 1.0, "head"),
        (PHOTOS, 500, 0.5, "full"),
        (SCANS, 500, 0.85, "full"),
        (DIGITS, 500, 0.85, "full"),
        (DIGITS, 30_000, None, "none"),
    ],
)
def test_the_transfer_mode_follows_from_the_data_with_a_reason(statistics, count, probe, transfer):
    learner = learner_for(labelled(count, count), statistics)
    network = learner.build(learner.config)
    recipe = settle_recipe(learner, network, Options(), probe and ProbeScore("accuracy", probe, 150), None)
    assert recipe.transfer == transfer
    assert recipe.reasons["transfer"]


def test_options_overrule_both_the_proposal_and_its_revision():
    asked = {"transfer": "partial", "lr": 0.5, "flip": False, "rotate": 45, "size": 64, "optimizer": "sgd", "epochs": 2}
    learner = learner_for(labelled(50, 50), PHOTOS, **asked)
    recipe = settle_recipe(
        learner, learner.build(learner.config), Options(**asked), ProbeScore("accuracy", 1.0, 15), None
    )
    assert (recipe.transfer, recipe.lr, recipe.size, recipe.optimizer, recipe.epochs) == (
        "partial",
        0.5,
        (64, 64),
        "sgd",
        2,
    )
    assert (recipe.augmentation.mirror, recipe.augmentation.rotate) == (False, 45)


@pytest.mark.parametrize(
    ("deepest", "options", "expected"),
    [
        (True, {}, ("convnext_tiny", "head")),
        (False, {}, ("convnext_tiny", "partial")),
        (True, {"epochs": 3}, ("convnext_tiny", "partial")),
        (True, {"transfer": "head"}, ("mobilenet_v3_large", "head")),
        (True, {"model": "resnet18"}, ("resnet18", "partial")),
    ],
)
def test_the_large_backbone_comes_only_unasked_and_is_fine_tuned_only_for_a_reason(deepest, options, expected):
    recipe = learner_for(labelled(50, 50), PHOTOS, Choices(large=True, deepest=deepest), **options).recipe
    assert (recipe.model, recipe.transfer) == expected


def test_the_input_takes_the_shape_of_the_images():
    assert learner_for(labelled(5, 5), PHOTOS).recipe.size == (192, 256)


def test_rare_classes_are_weighted_as_scikit_learn_would():
    from sklearn.utils.class_weight import compute_sample_weight

    dataset = labelled(40, 8, 2)
    learner = learner_for(dataset, PHOTOS, label_smoothing=0)
    targets = {name: torch.from_numpy(array) for name, array in learner.targets(dataset.samples, [], None).items()}
    logits = torch.randn(50, 3, generator=torch.Generator().manual_seed(0))
    weights = torch.tensor(compute_sample_weight("balanced", targets["classes"])).float()
    expected = (nn.functional.cross_entropy(logits, targets["classes"], reduction="none") * weights).mean()
    torch.testing.assert_close(learner.loss([logits], targets), expected)
    assert not learner_for(labelled(40, 30), PHOTOS).recipe.balance


def test_a_reason_says_how_few_images_the_probe_was_scored_on():
    learner = learner_for(labelled(6, 6), PHOTOS)
    recipe = settle_recipe(learner, learner.build(learner.config), Options(), ProbeScore("accuracy", 1.0, 2), None)
    assert "100.0% accuracy on 2 held-out images" in recipe.reasons["transfer"]
