"""Second shots of one subject, told by features."""

import numpy as np
import pytest

from convolva.data.second_shots import find_second_shots


def classes(count, size):
    """Features of classes that are far tighter than they are apart, and their labels."""
    rng = np.random.default_rng(0)
    features = 10 * rng.normal(size=(count, 256)).repeat(size, 0) + rng.normal(size=(count * size, 256))
    return features, [(str(row // size),) for row in range(count * size)]


@pytest.mark.parametrize(("count", "size"), [(1, 2), (20, 1), (20, 2), (20, 5), (3, 100)])
def test_a_class_is_not_one_subject_however_small_or_uniform(count, size):
    features, labels = classes(count, size)
    assert not len(find_second_shots(features, labels, np.arange(len(labels))))


def test_the_nearest_pair_comes_first_and_none_spans_two_labels():
    features, labels = classes(3, 20)
    features[7], features[25], features[45] = 0.6 * features[3] + 0.4 * features[7], features[21], features[0]
    assert np.sort(find_second_shots(features, labels, np.arange(60))).tolist() == [[21, 25], [3, 7]]


def test_images_that_are_known_to_be_related_are_not_paired_again():
    features, labels = classes(1, 50)
    features[:3] = features[0] + 0.1 * features[:3]
    pairs = find_second_shots(features, labels, np.r_[0, 0, 2:50])
    assert sorted(np.sort(pairs).tolist()) == [[0, 2], [1, 2]]


def test_blank_features_pair_nothing():
    assert not len(find_second_shots(np.zeros((30, 8)), [()] * 30, np.arange(30)))
