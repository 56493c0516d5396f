"""From labels to checked, split and decoded images: one call to train, one to score and one to check."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
from threadpoolctl import threadpool_limits

from convolva.data.checks import check_classes, check_duplicates
from convolva.data.duplicates import TINY, find_duplicates
from convolva.data.edits import with_edited
from convolva.data.files import split_named
from convolva.data.records import Dataset, Finding
from convolva.data.resize import Resize
from convolva.data.second_shots import find_second_shots
from convolva.data.similarity import find_similar
from convolva.data.splits import Relations, Splits, assign_splits, find_flattering, find_leaks, given_sides
from convolva.data.statistics import statistics_of
from convolva.data.store import Advance, Store, decode
from convolva.data.stretches import stretches
from convolva.data.uniform_classes import without_uniform_classes
from convolva.errors import InputError

Describe = Callable[[Store], np.ndarray]  # a pretrained network's features of each image: images x width

_CHECK_SIZE = 32  # `inspect` keeps no images; it needs them only large enough for their thumbnails


@dataclass(frozen=True, slots=True, eq=False)
class Prepared(Splits):
    """What training starts from. The splits are indices into the store."""

    store: Store


@dataclass(frozen=True, slots=True, eq=False)
class Scoring:
    """The images to score a model on."""

    store: Store
    indices: np.ndarray
    flattering: np.ndarray  # those of them that resemble an image in an earlier split
    split: str  # train, val, test or all
    findings: tuple[Finding, ...]
    relations: Relations  # of the images of the store, and then of those in earlier splits


def prepare(
    dataset: Dataset,
    resize: Resize,
    val: float | None = None,
    group: str | None = None,
    seed: int = 0,
    advance: Advance | None = None,
    settled: str | None = None,
    as_in_format_1: bool = False,
    describe: Describe | None = None,
) -> Prepared:
    """Decode, check and split. Without a validation split, `val` of the training images (a fifth) become one.

    A run that resumes keeps its splits: those that its checkpoint has `settled`, or those that format 1 implies.
    `describe` is called once, before the split is drawn, and lets second shots of one subject count as similar images.
    """
    store = decode(dataset.samples, resize, advance)
    alike = find_duplicates(store.fingerprints)
    unedited, duplicates, similar = _relatives(store, alike)
    if describe:
        similar = _with_second_shots(store, describe(store), Relations(duplicates, duplicates, similar))
    if as_in_format_1:
        settled = assign_splits(store.samples, alike, val, group, seed, as_in_format_1=True).to_text(len(store))
    elif settled and len(settled) != len(store):  # other images, for which the checkpoint is going to be refused
        settled = None
    splits = assign_splits(store.samples, duplicates, val, group, seed, similar, settled, unedited)
    findings = (
        *dataset.findings,
        *store.findings,
        *splits.findings,
        *check_duplicates(store.samples, duplicates),
        *check_classes(dataset, store.samples_at(splits.train)),
    )
    return Prepared(splits.train, splits.val, splits.test, splits.flattering, findings, splits.relations, store)


def inspect(dataset: Dataset, group: str | None = None, advance: Advance | None = None) -> Prepared:
    """Every check that training runs, without a network in mind."""
    seen = statistics_of(dataset.samples)
    resize = Resize(_CHECK_SIZE, _CHECK_SIZE, channels=1, levels=seen.levels, exposures=seen.exposures)
    own_validation = any(sample.split == "val" for sample in dataset.samples)
    return prepare(dataset, resize, None if own_validation else 0, group, advance=advance)


def prepare_scoring(
    dataset: Dataset, resize: Resize, split: str | None = None, advance: Advance | None = None
) -> Scoring:
    """The named split; else the test split, else the validation split, else everything.

    Images with an unedited duplicate in an earlier split are left out, as they are in training's own score.
    """
    present = {sample.split for sample in dataset.samples if sample.split}
    if split is None:
        chosen = next((name for name in ("test", "val") if name in present), "all")
    else:
        chosen = split_named(split) or split
    if chosen != "all" and chosen not in present:
        raise InputError(f"{dataset.source}: there is no split {split!r}; use {' or '.join([*sorted(present), 'all'])}")
    scored = [sample for sample in dataset.samples if chosen in ("all", sample.split or "train")]
    store = decode(scored, resize, advance)
    earlier = {"val": (None, "train"), "test": (None, "train", "val")}.get(chosen, ())
    seen = [sample for sample in dataset.samples if sample.split in earlier]
    small = replace(resize, height=_CHECK_SIZE, width=_CHECK_SIZE, fit="stretch", channels=1)
    both = decode([*store.samples, *seen], small, advance) if seen else store
    unedited, duplicates, similar = _relatives(both, find_duplicates(both.fingerprints))
    leaked, flattering, leaks = np.zeros(len(store), bool), np.zeros(0, np.intp), list[Finding]()
    if seen:
        # Only families with a scored image matter here, and those have a first member that is one.
        leaked, leaks = find_leaks(both.samples, np.where(unedited < len(store), unedited, np.arange(len(both))))
        flattering, resemblances = find_flattering(both.samples, given_sides(both.samples), duplicates, similar)
        ours = (flattering < len(store)) & ~leaked[flattering]
        flattering, leaks = flattering[ours], [*leaks, *compress(resemblances, ours)]
    indices = np.flatnonzero(~leaked[: len(store)])
    if not len(indices):
        raise InputError(
            f"{dataset.source}: every {chosen} image is a duplicate of one used in training; none can be scored"
        )
    own, relations = duplicates[: len(store)], Relations(duplicates, stretches(both.samples, duplicates), similar)
    findings = *dataset.findings, *store.findings, *leaks, *check_duplicates(store.samples, own)
    return Scoring(store, indices, flattering, chosen, findings, relations)


def _relatives(store: Store, unedited: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The families of duplicates, without edited ones and with them, and the pairs of similar images."""
    # Both stages have threads of their own. Those of BLAS would spin against them, and round by how many they are.
    with threadpool_limits(1, "blas"):
        matches = find_similar(store, unedited)
        families = with_edited(store.fingerprints, unedited, matches)
    # A few edits under another label are slips. Many are parts with and without a defect, or of several colours.
    labels = [sample.labels for sample in store.samples]
    mixed = {family for family, own in zip(families.tolist(), labels, strict=True) if own != labels[family]}
    among = np.isin(families, list(mixed))
    duplicates = np.where(among & (len(mixed) > 2 and among.mean() > 0.1), unedited, families)
    return without_uniform_classes(store, unedited, duplicates, matches.pairs)


def _with_second_shots(store: Store, features: np.ndarray, known: Relations) -> np.ndarray:
    """The pairs that features add come last, so a split gives them up first.

    Tiny images are all too much alike, and so are larger ones at a tiny input.
    """
    firsts = (known.duplicates == np.arange(len(store))) & (store.fingerprints.sizes.min(1) > TINY)
    rows = np.flatnonzero(firsts)
    if len(rows) < 2 or max(store.resize.shape[:2]) <= TINY:
        return known.similar
    with threadpool_limits(1, "blas"):
        pairs = find_second_shots(features[rows], [one.labels for one in store.samples_at(rows)], known.groups()[rows])
    return np.concatenate([known.similar, rows[pairs]])
