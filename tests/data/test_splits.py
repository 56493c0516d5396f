from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from drawn_files import lay_out, said, save, scene
from hypothesis import given
from hypothesis import strategies as st

from convolva.data import stratify
from convolva.data.formats import read_dataset
from convolva.data.prepare import prepare, prepare_scoring
from convolva.data.records import Dataset, Instance, Keypoint, Sample
from convolva.data.resize import Resize
from convolva.data.splits import assign_splits, with_validation
from convolva.errors import InputError

SMALL = Resize(32, 32)


def labelled(labels, names=None, splits=None):
    names, splits = names or [f"{i}.jpg" for i in range(len(labels))], splits or [None] * len(labels)
    return [Sample(n, Path(n), tuple(c), split=s) for n, c, s in zip(names, labels, splits, strict=True)]


def alone(samples):
    return np.arange(len(samples))


@given(st.lists(st.integers(2, 90), min_size=1, max_size=6), st.floats(0.05, 0.6), st.integers(0, 99))
def test_each_class_gets_its_share_and_keeps_a_training_image(sizes, fraction, seed):
    samples = labelled([name for name, size in zip("abcdef", sizes, strict=False) for _ in range(size)])
    splits = assign_splits(samples, alone(samples), fraction, seed=seed)
    assert sorted([*splits.train, *splits.val]) == list(range(len(samples)))
    drawn = Counter(samples[index].labels[0] for index in splits.val)
    for name, size in zip("abcdef", sizes, strict=False):
        assert 1 <= drawn[name] < size and abs(drawn[name] - fraction * size) < 1


def test_the_seed_decides():
    samples = labelled("ab" * 50)
    first, again, other = (assign_splits(samples, alone(samples), seed=seed).val.tolist() for seed in (1, 1, 2))
    assert first == again != other and len(first) == 20


def test_a_rare_label_among_several_is_on_both_sides():
    samples = labelled(["a"] * 90 + ["ab"] * 8 + ["abc"] * 2)
    drawn = Counter(name for index in assign_splits(samples, alone(samples)).val for name in samples[index].labels)
    assert drawn == {"a": 20, "b": 2, "c": 1}


@given(st.integers(0, 999))
def test_duplicates_and_groups_stay_on_one_side_even_where_they_chain(seed):
    rng = np.random.default_rng(seed)
    patients = rng.integers(30, size=120)
    samples = labelled(rng.choice(list("ab"), 120), [f"data/p{patient}_{i}.png" for i, patient in enumerate(patients)])
    duplicates = alone(samples)
    duplicates[-8:] = range(8)
    splits = assign_splits(samples, duplicates, group=r"^(p\d+)_", seed=seed)
    assert 8 <= len(splits.val) <= 40 and len(splits.train) + len(splits.val) == 120
    for together in (patients, duplicates):
        assert not set(together[splits.train]) & set(together[splits.val])


@given(st.integers(1, 6), st.integers(0, 999))
def test_similar_images_stay_on_one_side_where_the_split_has_room(size, seed):
    samples, sets = labelled("a" * 120 + "b" * 60), np.arange(180) // size
    similar = np.array([(index, index + 1) for index in range(179) if sets[index] == sets[index + 1]], int)
    splits = assign_splits(samples, alone(samples), seed=seed, similar=similar.reshape(-1, 2))
    assert not set(sets[splits.train]) & set(sets[splits.val]) and not len(splits.flattering)
    assert abs(len(splits.val) - 36) <= 4


@given(st.lists(st.integers(2, 90), min_size=1, max_size=5), st.floats(0.1, 0.5), st.integers(0, 999))
def test_where_all_are_similar_the_split_keeps_its_size_and_strata_and_says_so(sizes, fraction, seed):
    samples = labelled([name for name, size in zip("abcde", sizes, strict=False) for _ in range(size)])
    chain = np.random.default_rng(seed).permutation([(index, index + 1) for index in range(len(samples) - 1)])
    plain = assign_splits(samples, alone(samples), fraction, seed=seed)
    splits = assign_splits(samples, alone(samples), fraction, seed=seed, similar=chain)
    drawn = Counter(samples[index].labels[0] for index in splits.val)
    for name, size in zip("abcde", sizes, strict=False):
        assert 1 <= drawn[name] < size and abs(drawn[name] - fraction * size) < 3 + 0.3 * fraction * size
    assert abs(len(splits.val) - len(plain.val)) <= max(2, 0.1 * len(plain.val))
    assert set(splits.flattering) == {index for index in splits.val if {index - 1, index + 1} & set(splits.train)}


@given(st.integers(3, 5), st.integers(4, 40), st.booleans(), st.integers(0, 999))
def test_a_class_of_a_few_large_sets_gives_one_of_them_whole(sets, size, as_duplicates, seed):
    samples = labelled([name for name in "abc" for _ in range(sets * size)])
    firsts = np.arange(len(samples)) // size * size
    similar = np.array([pair for pair in enumerate(firsts) if pair[0] != pair[1]])
    splits = assign_splits(samples, firsts if as_duplicates else alone(samples), 0.15, seed=seed, similar=similar)
    assert np.bincount(splits.val // (sets * size)).tolist() == [size] * 3
    assert not set(firsts[splits.train]) & set(firsts[splits.val])


def test_the_number_of_draws_does_not_grow_with_the_classes(monkeypatch):
    rng, draws, draw = np.random.default_rng(0), [], stratify._draw
    monkeypatch.setattr(stratify, "_draw", lambda *given: draws.append(1) or draw(*given))
    samples = labelled([str(name) for name in rng.integers(60, size=3000)])
    clips = rng.permutation([(index, index + 1) for index in range(2999) if (index + 1) % 30])
    assert len(assign_splits(samples, alone(samples), similar=clips).val) == pytest.approx(600, rel=0.1)
    assert len(draws) <= 10


def test_what_resembles_an_image_resembles_its_duplicates():
    samples = labelled("a" * 6, splits=["test", "train", "val", "val", "val", "test"])
    splits = assign_splits(samples, np.array([0, 0, 2, 2, 4, 5]), similar=np.array([[0, 2]]))
    assert (splits.val.tolist(), splits.flattering.tolist()) == ([2, 3, 4], [2, 3])
    assert "1.jpg and 2.jpg look much alike" in said(splits, "similar-images")


def test_settled_splits_overrule_whatever_is_found_later():
    samples = labelled("ab" * 10, splits=[None] * 17 + ["test"] * 3)
    first, duplicates = assign_splits(samples, alone(samples), seed=1), alone(samples)
    duplicates[-1] = first.train[0]
    later = assign_splits(samples, duplicates, seed=2, settled=first.to_text(20))
    assert later.to_text(20) == first.to_text(20)
    assert later.flattering.tolist() == [19] and "leaves out" not in said(later, "leak")


def test_a_group_may_be_a_column_or_a_folder():
    names = [f"clips/video{index // 10}/{index % 10}.png" for index in range(50)]
    samples = [Sample(name, Path(name), ("a",), columns={"Video": name[11]}) for name in names]
    for rule in ("video", r"([^/]+)/[^/]+$"):
        drawn = assign_splits(samples, alone(samples), group=rule).val
        assert len(drawn) == 10 and len(set(drawn // 10)) == 1


@pytest.mark.parametrize(("rule", "cause"), [("patient", "no groups"), ("jpg", "one group"), ("*_", "regular expr")])
def test_a_rule_that_groups_nothing_is_refused(rule, cause):
    samples = labelled("abab")
    with pytest.raises(InputError, match=cause):
        assign_splits(samples, alone(samples), group=rule)


def test_a_group_across_given_splits_is_not_scored():
    names = ["p1_a", "p2_a", "p3_a", "p1_b", "p4_a"]
    samples = labelled("aaaaa", names, ["train", "train", "val", "test", "test"])
    splits = assign_splits(samples, alone(samples), group=r"p\d")
    assert splits.test.tolist() == [4] and "p1_a and p1_b" in said(splits, "leak")


def test_given_splits_are_honoured_less_their_leaks():
    samples = labelled("a" * 8, splits=["train"] * 2 + ["val"] * 3 + ["test"] * 3)
    splits = assign_splits(samples, np.array([0, 1, 0, 3, 4, 1, 3, 7]), val=0.5)
    assert [part.tolist() for part in (splits.train, splits.val, splits.test)] == [[0, 1], [3, 4], [7]]
    leaks = [finding.files for finding in splits.findings if finding.kind == "leak"]
    assert leaks == [("0.jpg", "2.jpg"), ("1.jpg", "5.jpg"), ("3.jpg", "6.jpg")]
    assert "instead of --val 0.5" in said(splits, "split")


@pytest.mark.parametrize(("labels", "val"), [("ab", None), ("aabb", 1.0), ("aabb", -0.1), ("aabb", np.nan)])
def test_an_impossible_split_is_explained(labels, val):
    with pytest.raises(InputError, match="--val"):
        assign_splits(labelled(labels), np.arange(len(labels)), val)


@pytest.fixture
def leaky(tmp_path):
    lay_out(tmp_path, *(f"{split}/{name}/{i}.jpg" for split in ("train", "test") for name in "ab" for i in range(3)))
    save(tmp_path / "train/a/original.png", scene())
    save(tmp_path / "test/a/copy.jpg", scene()[:, ::-1])
    return tmp_path


def test_training_and_scoring_leave_out_the_same_leak(leaky):
    dataset = read_dataset(leaky)
    prepared, scoring = prepare(dataset, SMALL), prepare_scoring(dataset, SMALL)
    scored = [scoring.store.samples[index].name for index in scoring.indices]
    assert scoring.split == "test" and len(scored) == 6 and not any("copy" in name for name in scored)
    assert scored == [prepared.store.samples[index].name for index in prepared.test]
    assert "the score leaves out 1 image" in said(scoring, "leak") == said(prepared, "leak")


def test_scoring_takes_the_split_that_is_asked_for(leaky):
    assert len(prepare_scoring(read_dataset(leaky), SMALL, "Training").indices) == 7
    assert len(prepare_scoring(read_dataset(leaky), SMALL, "all").indices) == 14
    assert prepare_scoring(read_dataset(leaky / "test"), SMALL).split == "all"
    with pytest.raises(InputError, match="no split 'val'; use test or train or all"):
        prepare_scoring(read_dataset(leaky), SMALL, "val")


def test_other_data_can_be_the_validation_split(leaky):
    prepared = prepare(with_validation(read_dataset(leaky / "train"), read_dataset(leaky / "test")), SMALL)
    assert (len(prepared.train), len(prepared.val), len(prepared.test)) == (7, 6, 0)


def test_what_looks_like_an_edit_stays_in_the_score_and_is_no_duplicate_under_another_class(tmp_path):
    for seed, (first, second) in enumerate([("ok", "ok"), *[("ok", "bad")] * 3, ("bad", "bad")]):
        photo = scene(seed, 160, 160)
        save(tmp_path / f"train/{first}/{seed}.png", photo)
        save(tmp_path / f"test/{second}/{seed}.png", photo[4:-4, 4:-4])
    dataset = read_dataset(tmp_path)
    prepared, scoring = prepare(dataset, SMALL, val=0), prepare_scoring(dataset, SMALL)
    assert len(prepared.test) == len(prepared.flattering) == len(scoring.indices) == len(scoring.flattering) == 5
    for result in (prepared, scoring):
        assert said(result, "leak").count("edits of one image") == 2 and not said(result, "conflict")
        assert "1.png" in said(result, "similar-images")


def test_each_keypoint_keeps_a_training_image_in_which_it_is_visible():
    def posed(row):
        points = Keypoint("nose", 1, 1), Keypoint("tongue", 2, 2, visible=row == 3)
        return Sample(f"{row}.jpg", Path(f"{row}.jpg"), instances=(Instance(points=points),))

    samples = list(map(posed, range(10)))
    drawn = [assign_splits(samples, alone(samples), 0.4, seed=seed).val for seed in range(12)]
    assert all(len(val) == 4 and 3 not in val for val in drawn)
    for seed in range(12):
        before = assign_splits(samples, alone(samples), 0.4, seed=seed, as_in_format_1=True)
        assert before.val.tolist() == assign_splits(labelled([""] * 10), alone(samples), 0.4, seed=seed).val.tolist()


def test_one_file_in_two_splits_is_named_once():
    samples = labelled("aba", ["0.jpg", "1.jpg", "0.jpg"], ["train", "train", "test"])
    assert said(assign_splits(samples, np.array([0, 1, 0]), 0), "leak").count("0.jpg is in the training and test") == 1


def test_an_imbalance_is_counted_in_the_images_that_are_left_for_training():
    pixels = np.random.default_rng(0).integers(0, 256, (60, 8, 8), np.uint8)
    samples = tuple(Sample(str(i), one, ("cat" if i < 50 else "dog",)) for i, one in enumerate(pixels))
    prepared = prepare(Dataset(Path(), "", "labels", ("cat", "dog"), samples), SMALL, 0.2)
    assert "cat has 40 training images and dog only 8;" in said(prepared, "imbalance")
