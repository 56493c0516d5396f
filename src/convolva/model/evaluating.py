"""From a model and the user's labelled data to everything that `eval`, its verdict and its report rest on."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from convolva import tasks
from convolva.data.checks import left_out, show_findings
from convolva.data.files import split_named
from convolva.data.formats import read_dataset
from convolva.data.formats.data_frames import Data
from convolva.data.formats.tree import path_parts
from convolva.data.prepare import Scoring, prepare_scoring
from convolva.data.records import Dataset, Finding, counted
from convolva.data.resize import Resize
from convolva.data.store import Store
from convolva.host.console import progress
from convolva.inference.scoring import Scored
from convolva.model import folder
from convolva.model.seen import Seen, digests, has_gaps, rows_of
from convolva.model.validation import StoredValidation
from convolva.report.evidence import Evidence
from convolva.report.run_record import RunRecord
from convolva.tasks.decoder import Decoder

_NOTES = {
    "off-scale": "Images far outside the model's range of values are left out of the score",
    "rescaled": "Images on another scale than the training images were rescaled",
    "channels": "A fourth channel of data is left out of images",
    "pages": "Stacks and animations are scored by their first page or frame only",
}


@dataclass(frozen=True)
class Subject:
    """The model that is evaluated."""

    title: str
    path: Path | None
    decoder: Decoder[Any]
    score: Callable[[Store, np.ndarray, str], Scored]
    resize: Resize  # that it was trained with, by which it knows the images that it has seen
    own_thresholds: bool  # those that training fitted, and not the user's


def gather_evidence(
    subject: Subject,
    data: Data,
    split: str | None,
    label_column: str | None,
    quiet: bool = False,
    ignore: Sequence[str] = (),
) -> Evidence:
    config = subject.decoder.config
    kind = tasks.named(config.task).labels
    dataset = read_dataset(data, kind, label_column, config.names, (*config.ignore, *ignore), config.legend)
    dataset = tasks.choose(dataset, config.task).scorer.prepare(dataset)
    run, seen, stored = folder.read_history(subject.path) if subject.path else (None, None, None)
    repeated = _stored_split(dataset, subject, split, stored)
    scoring, exact = repeated or _given_split(dataset, subject, split)
    store, indices = scoring.store, scoring.indices
    rows = rows_of(exact, stored.digests) if stored else np.full(len(indices), -1)
    if not quiet:
        show_findings(scoring.findings)
    learned = seen.among(store, indices, exact) if seen else None
    if stored and stored.arrays and scoring.split == "val" and (rows >= 0).all():
        answers = stored.predictions(subject.decoder, store, indices, rows)
        scored, learned = Scored.of(config, store, indices, [answers], "val").by(stored.answers), rows < 0
    else:
        scored = subject.score(store, indices, scoring.split)
    groups = stored.groups[rows] if stored and (rows >= 0).all() else scoring.relations.groups()[indices]
    known = indices[:0] if learned is None else indices[learned]
    if not repeated and (leaked := len(store) - len(indices)):
        scored = scored.noting(f"Duplicates of images in an earlier split are left out of the score: {leaked:,}.")
    scored = _annotated(scored, learned, has_validation=bool((rows >= 0).any()))
    where = "the training data" if len(known) else "an earlier split"
    scored = scored.also_without(np.union1d(scoring.flattering, known), where).in_groups(groups)
    names = tuple(store.samples[index].name for index in known.tolist())
    copies = Finding("seen", f"the model learned from {counted(len(names), 'image')} here, or from copies", names)
    if subject.own_thresholds and np.mean(rows >= 0) > 0.5:
        scored = scored.as_fitted()
    evidence = Evidence(
        subject.title,
        dataset.source,
        scored,
        (*scoring.findings, *[copies] * bool(names)),
        readable=len(dataset.samples) - left_out(store.findings),
        run=run and _about_these(run, store, seen, stored),
        learned=learned,
        finds_copies=bool(seen and seen.hashes is not None),
        own_thresholds=subject.own_thresholds,
        groups=groups,
    )
    return evidence.with_gaps(subject.title) if has_gaps(run) else evidence


def _stored_split(
    dataset: Dataset, subject: Subject, split: str | None, stored: StoredValidation | None
) -> tuple[Scoring, np.ndarray] | None:
    """The images that training validated on, where those are asked for and are not the data's own validation split."""
    given = {sample.split for sample in dataset.samples}
    wanted = split_named(split) == "val" if split else "val" in given and "test" not in given
    known = tuple(sample for sample in dataset.samples if sample.split != "test")
    if not (stored and wanted and known) or ("val" in given and not stored.arrays):
        return None
    scoring, exact = _given_split(replace(dataset, samples=known), subject, "all")
    rows = rows_of(exact, stored.digests)
    if not (kept := rows >= 0).any():
        return None
    indices = scoring.indices[kept]
    flattering = indices[stored.flattering[rows[kept]]]
    return replace(scoring, indices=indices, flattering=flattering, split="val"), exact[kept]


def _given_split(dataset: Dataset, subject: Subject, split: str | None) -> tuple[Scoring, np.ndarray]:
    """The images to score, and their digests."""
    with progress("Reading images", len(dataset.samples)) as advance:
        scoring = prepare_scoring(dataset, subject.resize, split, advance)
    return scoring, digests(scoring.store, scoring.indices)


def _annotated(scored: Scored, learned: np.ndarray | None, has_validation: bool) -> Scored:
    kinds = Counter(finding.kind for finding in scored.store.findings)
    scored = scored.noting(*(f"{words}: {kinds[kind]:,}." for kind, words in _NOTES.items() if kinds[kind]))
    if learned is None or not learned.any():
        return scored
    scored = scored.noting(
        f"The model learned from {learned.sum():,} of these images, so it will do worse on new ones."
    )
    if has_validation and learned.mean() > 0.5:
        scored = scored.noting("On its training data, --split val gives the honest score of its report.")
    return scored.as_learned(learned)


def _about_these(run: RunRecord, store: Store, seen: Seen | None, stored: StoredValidation | None) -> RunRecord:
    """With only the suspects that are here, under the paths that they have now. A namesake may be another image."""
    known = np.concatenate([np.zeros(0, "<u8"), *(one.digests for one in (seen, stored) if one)])
    places = {tuple(path_parts(sample.name)[-2:]): index for index, sample in enumerate(store.samples)}
    here = [(one, places[key]) for one in run.suspects if (key := tuple(path_parts(one.image)[-2:])) in places]
    same = np.isin(digests(store, [index for _, index in here]), known)
    suspects = [replace(one, image=store.samples[index].name) for one, index in compress(here, same)]
    # The first release did not count the images that a head was fitted to last.
    return replace(run, suspects=suspects, training_images=len(seen.digests) if seen else run.training_images)
