import numpy as np
import pytest
from spatial_cases import dataset, sample

from convolva.data.sides import mirror_pairs
from convolva.errors import InputError
from convolva.tasks.choices import Choices
from convolva.tasks.landmarks.learner import LandmarksLearner
from convolva.tasks.options import Options
from convolva.tasks.spatial.symmetry import MILD, Symmetry, symmetry

TWINS = 0, 2, 1, 3
FROM_ABOVE = np.array([1, 0.6 - 0.3j, 0.6 + 0.3j, -1])  # nose, left ear, right ear, tail
FACE = FROM_ABOVE * 1j
FROM_THE_SIDE = np.array([1 - 0.5j, 0.6 + 0.6j, 0.3 + 0.6j, -1 - 0.3j])  # nose, left paw, right paw, tail


def posed(shape, degrees, count=60):
    rng = np.random.default_rng(0)
    shapes = shape + rng.normal(0, 0.03, (count, 4)) + 1j * rng.normal(0, 0.03, (count, 4))
    turns = np.exp(1j * np.radians(rng.uniform(-degrees, degrees, (count, 1))))
    poses = shapes * turns * rng.uniform(20, 60, (count, 1)) + rng.uniform(100, 400, (count, 1))
    points = np.stack([poses.real, poses.imag], -1)
    points[rng.random((count, 4)) < 0.1] = np.nan
    return points


@pytest.mark.parametrize(
    ("points", "twins", "expected"),
    [
        (posed(FROM_ABOVE, 180), TWINS, Symmetry(180, mirror=True)),
        (posed(FROM_ABOVE, 180), (), Symmetry(180)),
        (posed(FROM_THE_SIDE, 180), TWINS, Symmetry(180)),
        (posed(FACE, 8), TWINS, Symmetry(MILD, mirror=True)),
        (posed(FROM_THE_SIDE, 8), TWINS, Symmetry(MILD)),
        (posed(FROM_ABOVE, 180, count=5), TWINS, Symmetry()),
        (posed(FROM_ABOVE, 180)[:, :1], (), Symmetry()),
    ],
    ids=["from above", "no pairs", "handed", "faces", "side view", "too few", "one point"],
)
def test_what_the_labels_vouch_for(points, twins, expected):
    assert symmetry(points, twins) == expected


def test_a_side_view_that_faces_both_ways_is_mirrored_but_not_turned():
    points = posed(FROM_THE_SIDE, 8)
    points[::2] = points[::2, TWINS] * (-1, 1)
    found = symmetry(points, TWINS)
    assert found.mirror
    assert found.rotate < 45


def test_an_animal_seen_from_above_may_turn_though_it_never_did():
    assert symmetry(posed(FROM_ABOVE, 2), TWINS) == Symmetry(180, mirror=True)
    fish = np.array([1, 0.6, 0.6, -1])  # from the side, where one fin hides the other
    assert symmetry(posed(fish, 2), TWINS).rotate == MILD


def test_three_points_that_keep_to_one_heading_are_flipped_along_it():
    found = symmetry(posed(FROM_ABOVE, 60)[:, :3], TWINS[:3])
    assert (found.mirror, found.flip_vertical) == (False, True)
    assert 30 < found.rotate < 70


def test_points_on_separate_things_before_a_fixed_camera_are_not_taken_for_a_subject_that_turns():
    """Two still points close together, and a limb that swings far, which turns the best fit of the whole."""
    rng = np.random.default_rng(0)
    swing = np.exp(1j * np.radians(rng.uniform(-70, 70, (60, 1)))) * [200, 230]
    poses = np.hstack([swing, rng.normal([-20, 20], 1, (60, 2)) * 1j + rng.normal(0, 1, (60, 2))])
    points = np.stack([poses.real, poses.imag], -1)
    assert symmetry(points, ()).rotate == MILD
    assert symmetry(points[:, :3], ()).rotate > 3 * MILD


def propose(names, **options):
    """For a face, whose fourth point is on its midline."""
    samples = [
        sample(
            points=[(name, *at) for name, at in zip(names, pose, strict=True) if np.isfinite(at[0])], size=(512, 512)
        )
        for pose in posed(FACE, 8)
    ]
    return LandmarksLearner.propose(dataset(samples, names, mirror_pairs(names)), None, Options(**options), Choices())


def test_a_flip_is_refused_only_where_a_side_has_no_partner():
    assert propose(["chin", "left_eye", "right_eye", "bright_spot"]).augmentation.mirror
    lone = ["chin", "left_eye", "right_eye", "left_paw"]
    recipe = propose(lone)
    assert not recipe.augmentation.mirror and not recipe.augmentation.flip_vertical
    assert "left_paw has no partner" in recipe.reasons["augmentation"]
    with pytest.raises(InputError, match=r"left_paw.*no partner"):
        propose(lone, flip=True)
