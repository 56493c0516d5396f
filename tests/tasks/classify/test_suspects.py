import json

import numpy as np
import pytest
from drawn_classes import QUICK, write_classes
from sklearn.linear_model import Ridge

import convolva
from convolva.data.records import Sample
from convolva.tasks.classify import ridge, suspects

NAMES = tuple("abcd")


def find(members, labels, multi_label=False):
    """Noisy features in more dimensions than there are images, so that any fit could memorise the labels."""
    rng = np.random.default_rng(0)
    features = members @ rng.normal(size=(4, 400)) + rng.normal(size=(len(members), 400))
    samples = [Sample(str(row), np.zeros(0), tuple(np.array(NAMES)[has])) for row, has in enumerate(labels)]
    return suspects.find_suspects(features, samples, NAMES, multi_label)


def test_the_closed_form_equals_fitting_again_without_each_image(monkeypatch):
    monkeypatch.setattr(ridge, "_ROWS", 7)
    rng = np.random.default_rng(0)
    features, targets, weights = rng.normal(3, 2, (20, 30)), rng.random((20, 2)) < 0.5, rng.uniform(0.5, 3, 20)
    design = np.c_[(features - features.mean(0)) / np.sqrt(features.var(0).sum()), np.ones(20)]
    reference = Ridge(suspects.RIDGE, fit_intercept=False)
    expected = [
        reference.fit(design[rest], targets[rest], weights[rest]).predict(design[~rest])[0]
        for rest in ~np.eye(20, dtype=bool)
    ]
    found = suspects.left_out(features, targets, weights)
    assert found == pytest.approx(np.array(expected), abs=1e-4)


def test_changed_labels_are_found_and_a_rare_class_is_not_suspected():
    members = np.eye(4, dtype=bool)[np.repeat([0, 1, 2, 3], [150, 100, 8, 1])]
    labels = members.copy()
    labels[[3, 160]] = members[[160, 3]]
    found = {suspect.image: suspect.message for suspect in find(members, labels)}
    assert found == {"3": "labelled b, looks like a", "160": "labelled a, looks like b"}


def test_a_missing_and_a_stray_label_among_several():
    members = np.random.default_rng(1).random((200, 4)) < 0.4
    members[:2, 0] = True, False
    labels = members.copy()
    labels[:2, 0] = False, True
    found = {suspect.image: suspect.message for suspect in find(members, labels, multi_label=True)}
    assert found == {"0": "looks like a, unlabelled", "1": "labelled a, and looks unlike it"}


def test_an_image_in_the_wrong_folder_heads_the_reports_list(tmp_path):
    data = write_classes(tmp_path / "data", each=40)
    (data / "bars" / "07.png").rename(data / "stripes" / "misfiled.png")
    convolva.train(data, tmp_path / "run", **QUICK | {"epochs": 10})
    first = json.loads((tmp_path / "run" / "training.json").read_text())["suspects"][0]
    assert first["image"].endswith("misfiled.png") and first["message"] == "labelled stripes, looks like bars"
    assert "misfiled.png" in (tmp_path / "run" / "report.html").read_text().partition('id="suspects"')[2]
