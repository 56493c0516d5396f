from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn.linear_model import Ridge

from convolva.label import suggester
from convolva.label.actions import Assign, Confirm
from convolva.label.journal import State
from convolva.label.suggester import GRID, Suggester


def labelled(truth, images):
    return State().with_labels({image: truth[image] for image in images})


def grid_of(embedding, state, mode="teach"):
    return Suggester(embedding, state).grid(mode, np.random.default_rng(0))


def taught(embedding, truth, grids):
    """The state after so many grids, and the grids."""
    state, shown = State(), []
    for _ in range(grids):
        shown.append(grid := grid_of(embedding, state))
        state, _ = Assign({image: truth[image] for image in grid.images}).on(replace(state, grid=grid))
        state, _ = Confirm().on(state)
    return state, shown


def test_the_first_grid_reaches_every_cluster_even_a_small_one(clusters):
    embedding, truth = clusters([200, 150, 100, 40, 20, 12])
    grid = grid_of(embedding, State())
    assert {truth[image] for image in grid.images} == set(truth.values()) and not any(grid.images.values())


def test_chosen_labels_teach_more_than_random_ones(clusters):
    def accuracy(state):
        suggested = Suggester(embedding, state).suggestions
        return np.mean([suggested[image] == label for image, label in truth.items()])

    gains = []
    for seed in range(4):
        embedding, truth = clusters([150, 100, 100, 50, 30, 30, 20, 20], noise=1.2, seed=seed)
        random = np.random.default_rng(seed).permutation(embedding.images)[: 4 * GRID].tolist()
        gains.append(accuracy(taught(embedding, truth, 4)[0]) - accuracy(labelled(truth, random)))
    assert min(gains) > 0 and np.mean(gains) > 0.03


def test_grids_spread_then_teach_in_runs_and_a_check_suggests_nothing(clusters):
    embedding, truth = clusters([100] * 4, noise=1.5)
    state, grids = taught(embedding, truth, 6)
    assert [grid.kind for grid in grids] == ["spread", "spread", "teach", "teach", "check", "teach"]
    assert len(state.labels) == 6 * GRID and state.marked("random") == set(grids[4].images)
    assert not any(grids[4].images.values())
    runs = np.reshape(list(grids[2].images.values()), (-1, suggester.ALIKE))
    assert (runs == runs[:, :1]).all() and runs[0, 0]


def test_the_estimate_is_of_fits_that_never_saw_the_label(clusters):
    embedding, truth = clusters([100] * 4, noise=3)
    state, _ = taught(embedding, truth, 10)
    design = np.c_[embedding.vectors, np.ones(len(truth))]
    right = 0
    for image in state.marked("random"):
        others = [embedding.rows[other] for other in state.labels if other != image]
        targets = [[truth[embedding.images[row]] == name for name in state.classes] for row in others]
        fit = Ridge(suggester.PENALTY, fit_intercept=False).fit(design[others], targets)
        right += state.classes[fit.predict(design[[embedding.rows[image]]]).argmax()] == truth[image]
    estimate, wilson = Suggester(embedding, state).estimate(), binomtest(right, 24).proportion_ci(method="wilson")
    assert (estimate.right, estimate.images) == (right, 24) and right < 24
    assert (estimate.low, estimate.high) == pytest.approx(tuple(wilson), abs=1e-3)


def test_a_sweep_is_of_one_class_and_leaves_out_what_is_skipped(clusters):
    embedding, truth = clusters([60, 60])
    assert not grid_of(embedding, State(), "sweep").images
    state = labelled(truth, embedding.images[::10])
    first = grid_of(embedding, state, "sweep").images
    assert len({*first.values(), *map(truth.get, first)}) == 1 and len(first) == suggester.SWEEP
    state = replace(state, marks=frozenset(("skipped", image) for image in first))
    assert first.keys().isdisjoint(grid_of(embedding, state, "sweep").images)


def test_a_review_shows_the_wrong_labels_once(clusters):
    embedding, truth = clusters([40, 40, 40])
    state = State().with_labels(truth | {"3.png": "c1", "50.png": "c2"})
    grid = grid_of(embedding, state, "review")
    assert grid.images == {"3.png": "c0", "50.png": "c1"}
    kept, _ = Confirm().on(replace(state, grid=grid))
    assert kept.labels == state.labels and not grid_of(embedding, kept, "review").images


def test_a_classifiers_scores_suggest_until_labels_overrule_them(clusters):
    embedding, truth = clusters([40, 40, 40])
    is_first = np.float32([label == "c0" for label in truth.values()])
    embedding = replace(embedding, scores={"c0": is_first, "c1": 1 - is_first})  # it takes c2 for c1
    state = State(classes=("c0", "c1", "c2"))
    assert Suggester(embedding, state).suggestions == {image: min(label, "c1") for image, label in truth.items()}
    assert Suggester(embedding, labelled(truth, embedding.images[::8])).suggestions == truth
