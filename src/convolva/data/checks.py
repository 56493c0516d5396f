"""What is wrong with a data set as a whole. Readers and the store name what is wrong with single files."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from convolva.data.duplicates import members_of
from convolva.data.records import Dataset, Finding, Sample, counted
from convolva.host.console import note

IMBALANCE = 5  # the commonest class over the rarest


def class_counts(dataset: Dataset, samples: Sequence[Sample]) -> dict[str, int]:
    """How many images, objects or labelled points each name has."""
    if dataset.kind == "points":
        counts = Counter(point.name for sample in samples for point in sample.subject.points)
    else:
        counts = Counter(name for sample in samples for name in sample.classes)
    if dataset.kind == "pixels":  # whatever is not labelled is background
        counts = Counter(name for sample in samples for name in {dataset.names[0], *sample.classes})
    return {name: counts[name] for name in dataset.names}


def check_duplicates(samples: Sequence[Sample], duplicates: np.ndarray) -> Iterator[Finding]:
    """Duplicates under different labels, and duplicates within one split."""
    for members in members_of(duplicates, np.bincount(duplicates)[duplicates] > 1):
        family = [samples[index] for index in members]
        names = tuple(sample.name for sample in family)
        labellings: dict[frozenset[str], Sample] = {}
        for sample in family:
            labellings.setdefault(frozenset(sample.classes), sample)
        if len(labellings) > 1:
            labelled = (f"{one.name} ({', '.join(sorted(labels)) or 'nothing'})" for labels, one in labellings.items())
            yield Finding("conflict", f"one image has different labels: {' and '.join(labelled)}", names)
        splits = Counter(sample.split or "train" for sample in family)
        if max(splits.values()) > 1:
            others = names[1] if len(names) == 2 else f"{len(names) - 1:,} other files"
            yield Finding("duplicate", f"{names[0]} and {others} are duplicates of one image", names)


def check_classes(dataset: Dataset, training: Sequence[Sample]) -> Iterator[Finding]:
    """Classes that are rare, that training never sees, or that are one name typed two ways."""
    counts = class_counts(dataset, training)
    noun = "training " + {"boxes": "box", "points": "point", "poses": "object", "masks": "object"}.get(
        dataset.kind, "image"
    )
    if dataset.kind == "pixels":
        del counts[dataset.names[0]]
    if unseen := [name for name, count in counts.items() if not count]:
        yield Finding("imbalance", f"there is no {noun} of {', '.join(unseen)}, which therefore cannot be learnt")
    seen = sorted((count, name) for name, count in counts.items() if count)
    if seen and seen[-1][0] >= IMBALANCE * seen[0][0]:
        (fewest, rarest), (most, commonest) = seen[0], seen[-1]
        message = (
            f"{commonest} has {counted(most, noun)} and {rarest} only {fewest:,}; more of the rare ones would help"
        )
        yield Finding("imbalance", message)
    if dataset.kind == "labels" and len(dataset.names) == 1:
        yield Finding("single-class", f"every image is of {dataset.names[0]}; a classifier needs two classes or more")
    spellings = defaultdict(list)
    for name in dataset.names:
        spellings[re.sub(r"[\s_]|(?<=\w)-(?=\D)", "", name.casefold())].append(name)
    for alike in spellings.values():
        if len(alike) > 1 and len(alike[0]) > 2:  # `a` and `A` are two letters to read
            yield Finding(
                "similar-names", f"{' and '.join(map(repr, alike))} are separate; if they are one, rename them"
            )


def show_findings(findings: Sequence[Finding]) -> None:
    """Warn on standard error."""
    for line in summarise(findings):
        note(line)


def summarise(findings: Sequence[Finding], most: int = 3) -> list[str]:
    """Lines to print, with at most `most` findings of each kind."""
    kinds = defaultdict(list)
    for finding in findings:
        kinds[finding.kind].append(finding)
    lines = []
    for kind, found in kinds.items():
        for finding in found[:most]:
            unnamed = finding.files and finding.files[0] not in finding.message
            lines.append(f"{kind}: {finding.message}" + (f", such as {finding.files[0]}" if unnamed else ""))
        if len(found) > most:
            lines.append(f"{kind}: and {len(found) - most:,} more, in `check --json` or a model's training.json")
    return lines


def left_out(findings: Iterable[Finding]) -> int:
    """How many images could not be used, for their own fault or their label file's."""
    return len({name for one in findings if one.kind in ("unreadable", "off-scale", "bad-label") for name in one.files})
