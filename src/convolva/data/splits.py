"""Training, validation and test images, with nothing on two sides."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath

import numpy as np

from convolva.data.duplicates import joined, members_of
from convolva.data.records import Dataset, Finding, Sample, Split, counted
from convolva.data.stratify import draw_validation
from convolva.data.stretches import stretches
from convolva.errors import InputError

VALIDATION_FRACTION = 0.2
SPLIT_WORDS: dict[Split, str] = {"train": "training", "val": "validation", "test": "test"}
NO_PAIRS = np.zeros((0, 2), np.intp)

_TRAIN, _VAL, _TEST, _LEFT_OUT = range(4)  # the sides that a sample can be on


@dataclass(frozen=True, slots=True, eq=False)
class Relations:
    """What a split must not part. The first two are equal for related samples."""

    duplicates: np.ndarray
    together: np.ndarray  # the duplicates, and the groups or the stretches of a video
    similar: np.ndarray  # pairs, the most similar first

    def groups(self) -> np.ndarray:
        """Equal for samples that are related in any way."""
        return joined(len(self.together), [*enumerate(self.together.tolist()), *self.similar.tolist()])

    def similar_among(self, indices: np.ndarray) -> np.ndarray:
        """As places in `indices`. A pair holds for the duplicates of its images too."""
        places = np.full(len(self.duplicates), -1)
        places[self.duplicates[indices]] = np.arange(len(indices))
        pairs = places[self.duplicates[self.similar]]
        return pairs[pairs.min(1) >= 0]


@dataclass(frozen=True, slots=True, eq=False)
class Splits:
    """Sorted indices of samples. One that leaked is in none of them."""

    train: np.ndarray
    val: np.ndarray
    test: np.ndarray
    flattering: np.ndarray  # the validation and test samples that resemble one in an earlier split
    findings: tuple[Finding, ...]
    relations: Relations

    def to_text(self, count: int) -> str:
        """A digit for the side of each of the `count` samples. Checkpoints store it."""
        sides = np.full(count, _LEFT_OUT)
        sides[self.train], sides[self.val], sides[self.test] = _TRAIN, _VAL, _TEST
        return "".join(map(str, sides.tolist()))


def with_validation(dataset: Dataset, other: Dataset) -> Dataset:
    """`dataset`, validated on `other` (its validation split, else its test split, else all of it).

    Validation images that `dataset` had join its training images.
    """
    ours, theirs = (set(one.names if one.kind == "points" else one.keypoints) for one in (dataset, other))
    if other.kind != dataset.kind or ours != theirs:
        raise InputError(
            f"{other.source}: its {other.kind} do not match the {dataset.kind} of {dataset.source}; "
            "--val needs the same kind of labels, and the same keypoints"
        )
    present = {sample.split for sample in other.samples}
    chosen = next((split for split in ("val", "test") if split in present), None)
    kept = [replace(sample, split="train") if sample.split == "val" else sample for sample in dataset.samples]
    added = [replace(sample, split="val") for sample in other.samples if chosen in (None, sample.split)]
    names = tuple(dict.fromkeys(dataset.names + other.names))
    return replace(dataset, names=names, samples=(*kept, *added), findings=dataset.findings + other.findings)


def assign_splits(
    samples: Sequence[Sample],
    duplicates: np.ndarray,
    val: float | None = None,
    group: str | None = None,
    seed: int = 0,
    similar: np.ndarray = NO_PAIRS,
    settled: str | None = None,
    unedited: np.ndarray | None = None,
    as_in_format_1: bool = False,
) -> Splits:
    """Honour the given splits, less what leaks across them, and draw a validation split if none is left.

    `duplicates` is equal for duplicates of one image, and `similar` lists pairs, the most similar first. `group` is a
    column, or a regular expression on the file name, and without one the frames of a video stay in stretches. Splits
    that are `settled` (`Splits.to_text`) overrule all that. Only `unedited` duplicates leave a score: what looks like
    an edit may be another shot of an identical part.
    """
    if val is not None and not 0 <= val < 1:
        raise InputError(f"--val {val:g}: the validation fraction must be at least 0 and under 1, such as 0.2")
    left_out, findings = find_leaks(samples, duplicates if unedited is None else unedited)
    together = duplicates if as_in_format_1 else stretches(samples, duplicates)
    if group:
        groups, unmatched = _groups(samples, group)
        shared, group_leaks = find_leaks(samples, groups, f"of one group ({group})")
        left_out |= shared
        findings += unmatched + group_leaks
        together = joined(len(samples), [*enumerate(duplicates.tolist()), *enumerate(groups.tolist())])
    sides = np.where(left_out, _LEFT_OUT, given_sides(samples))
    train, own_validation = np.flatnonzero(sides == _TRAIN), (sides == _VAL).any()
    if not len(train):
        raise InputError("there are validation or test images, but no readable training images")
    if own_validation and val is not None:
        findings.append(Finding("split", f"the data has its own validation split, used instead of --val {val:g}"))
    relations = Relations(duplicates, together, similar)
    within = relations.similar_among(train)

    if settled is not None:
        sides = np.array(list(map(int, settled)))
        unscored = {samples[index].name for index in np.flatnonzero(sides == _LEFT_OUT).tolist()}
        findings = [one for one in findings if one.kind != "leak" or unscored.intersection(one.files)]
    elif not own_validation and val != 0:
        training = [samples[index] for index in train.tolist()]
        if as_in_format_1:  # which could draw a keypoint's last image
            training = [replace(one, instances=tuple(replace(i, points=()) for i in one.instances)) for one in training]
        sides[train[draw_validation(training, together[train], within, val or VALIDATION_FRACTION, seed)]] = _VAL
    if len(alike := within[within[:, 0] != within[:, 1]]) and not own_validation:
        names = tuple(samples[index].name for index in train[np.unique(alike)])
        message = f"a drawn split keeps similar images together where it can; {len(names):,} look like another"
        findings.append(Finding("similar-images", message, names))
    flattering, resemblances = find_flattering(samples, sides, duplicates, similar)
    train, validation, test = (np.flatnonzero(sides == side) for side in range(_LEFT_OUT))
    return Splits(train, validation, test, flattering, (*findings, *resemblances), relations)


def given_sides(samples: Sequence[Sample]) -> np.ndarray:
    """The place of each sample's split in the order training, validation, test."""
    order = list(SPLIT_WORDS)
    return np.array([order.index(sample.split or "train") for sample in samples])


def find_flattering(
    samples: Sequence[Sample], sides: np.ndarray, duplicates: np.ndarray, similar: np.ndarray
) -> tuple[np.ndarray, list[Finding]]:
    """The scored samples that resemble one in an earlier split. What resembles an image resembles its duplicates."""
    earliest: dict[int, int] = {}  # of each family of duplicates
    for index in np.argsort(sides, kind="stable").tolist():
        earliest.setdefault(int(duplicates[index]), index)
    models = dict(earliest)  # the earliest that each family is like
    for pair in duplicates[similar].tolist():
        for family, other in (pair, pair[::-1]):
            models[family] = min(models[family], earliest[other], key=sides.item)
    model = np.array([models[family] for family in duplicates.tolist()])
    flattering, words = np.flatnonzero((sides[model] < sides) & (sides != _LEFT_OUT)), list(SPLIT_WORDS.values())
    findings = []
    for index in flattering.tolist():
        names = samples[model[index]].name, samples[index].name
        edited = duplicates[model[index]] == duplicates[index]
        kind, relation = ("leak", "like edits of one image") if edited else ("similar-images", "much alike")
        message = (
            f"{names[0]} and {names[1]} look {relation}, in the {words[sides[model[index]]]} and "
            f"{words[sides[index]]} splits; the score is also stated without the second"
        )
        findings.append(Finding(kind, message, names))
    return flattering, findings


def find_leaks(
    samples: Sequence[Sample], together: np.ndarray, relation: str = "of one image"
) -> tuple[np.ndarray, list[Finding]]:
    """Which samples have a relative in an earlier split (training, validation, test), and must not be scored."""
    order, rank = list(SPLIT_WORDS), given_sides(samples)
    earliest = np.full(len(samples), len(order))
    np.minimum.at(earliest, together, rank)
    leaked = rank > earliest[together]
    findings = []
    for members in members_of(together, np.isin(together, together[leaked])):
        members.sort(key=lambda index: rank[index])
        splits = " and ".join(SPLIT_WORDS[order[place]] for place in np.unique(rank[members]))
        first, last = samples[members[0]].name, samples[members[-1]].name
        which = f"{first} is" if first == last else f"{first} and {last} are {relation},"
        message = f"{which} in the {splits} splits; the score leaves out {counted(int(leaked[members].sum()), 'image')}"
        findings.append(Finding("leak", message, tuple(samples[index].name for index in members)))
    return leaked, findings


def _groups(samples: Sequence[Sample], rule: str) -> tuple[np.ndarray, list[Finding]]:
    """For each sample, the first sample of its group."""
    columns = {name.casefold(): name for sample in samples for name in sample.columns}
    if column := columns.get(rule.strip().casefold()):
        keys = [sample.columns.get(column, "") for sample in samples]
    else:
        keys = _matches(samples, rule)
    if len(set(keys) - {""}) < 2:
        known = f" The table's other columns are {', '.join(columns.values())}." if columns else ""
        raise InputError(
            f"--group {rule}: this finds {'one group' if any(keys) else 'no groups'} in names like {samples[0].name}. "
            f"Give a CSV column, or a regular expression such as '^(patient\\d+)_'.{known}"
        )
    first: dict[str, int] = {}
    groups = np.array([first.setdefault(key, index) if key else index for index, key in enumerate(keys)])
    alone = tuple(sample.name for sample, key in zip(samples, keys, strict=True) if not key)
    message = f"--group {rule} finds no group for {counted(len(alone), 'image')}; each stands alone"
    return groups, [Finding("split", message, alone)] if alone else []


def _matches(samples: Sequence[Sample], rule: str) -> list[str]:
    try:
        pattern = re.compile(rule)
    except re.error as error:
        raise InputError(f"--group {rule}: neither a column nor a regular expression ({error})") from error
    paths = (PurePath(sample.name) for sample in samples)
    # `[^/]` alone does not make a pattern one about folders.
    on_folders = "/" in re.sub(r"\[[^]]*]", "", rule)
    found = (pattern.search(path.as_posix() if on_folders else path.name) for path in paths)
    return ["/".join(filter(None, match.groups() or [match[0]])) if match else "" for match in found]
