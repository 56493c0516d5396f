"""What the weights that a run goes on from know of its images already, and splits that allow for it."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from convolva.data.checks import check_classes, class_counts
from convolva.data.prepare import Prepared
from convolva.data.records import Dataset, Finding, counted
from convolva.data.splits import SPLIT_WORDS, find_flattering
from convolva.data.store import Store
from convolva.data.stratify import draw_validation
from convolva.errors import InputError
from convolva.model.seen import UNRECORDED, Seen, digests
from convolva.training.origin import Origin

_MOST = 0.75  # of each class's old images, with which a linear probe can be solved anew and lose little
_MOST_DRAWN = 1 / 3  # of the new images, where they have to make up the validation split of the old ones too


@dataclass(frozen=True, eq=False)
class Inheritance:
    """The arrays mark the images of the run's store."""

    origin: Origin
    seen: Seen | None
    found: np.ndarray  # in `seen`
    learned: np.ndarray  # by the weights that the run keeps
    validated: np.ndarray  # the old validation split
    anew: bool  # the old last layer is not kept, because a linear probe has the images to do without it

    @classmethod
    def of(cls, origin: Origin, as_it_saw: Store, names: tuple[str, ...], probed: bool) -> Inheritance:
        """`as_it_saw` has the run's images, at the old model's size. A run that is `probed` fits a linear probe."""
        everything = np.arange(len(as_it_saw))
        exact, seen = digests(as_it_saw, everything), Seen.from_bytes(*origin.seen) if origin.seen else None
        found = seen.among(as_it_saw, everything, exact) if seen else np.zeros(len(exact), bool)
        validated = np.isin(exact, np.frombuffer(origin.validated, "<u8"))
        again = (sample for sample in compress(as_it_saw.samples, found) if sample.split != "test")
        here = Counter(name for sample in again for name in sample.classes)
        complete = all(here[name] >= _MOST * origin.counts.get(name, 0) for name in names)
        anew = probed and complete and bool(seen and origin.counts)
        by_last_layer_alone = origin.probe_only | (validated & origin.refitted)
        return cls(origin, seen, found, found & ~(anew & by_last_layer_alone), validated, anew)

    @property
    def has_gaps(self) -> bool:
        """Whether the starting weights may have learned from images that `seen` lacks."""
        return self.seen is None or self.origin.gaps

    def spares(self, indices: np.ndarray) -> bool:
        """Whether the starting weights are known not to have learned from any of these images."""
        return not self.has_gaps and not self.learned[indices].any()

    def redrawn(self, images: Prepared, dataset: Dataset, share: float, seed: int) -> Prepared:
        """In place of a drawn validation split: the old one, and a share of the images that are new to the weights."""
        pool, relations = np.union1d(images.train, images.val), images.relations
        kept = self.validated & ~_with_relatives(self.learned, relations.together)
        kept = _with_relatives(kept, relations.together)[pool]
        if self.spares(pool) and not kept.any():
            return images
        val, new = pool[kept], pool[~kept & ~_with_relatives(self.learned, relations.groups())[pool]]
        if len(new):
            fraction = max(share, min((share * len(pool) - len(val)) / len(new), _MOST_DRAWN))
            samples, similar = images.store.samples_at(new), relations.similar_among(new)
            with suppress(InputError):  # too few to spare any
                val = np.union1d(val, new[draw_validation(samples, relations.together[new], similar, fraction, seed)])
        # A split of the new classes alone would calibrate the scores, and choose the epoch, in their favour.
        covered, names = (
            np.count_nonzero(list(class_counts(dataset, images.store.samples_at(some)).values()))
            for some in (val, pool)
        )
        val = val if 2 * covered > names and len(val) < len(pool) else val[:0]
        return _with_validation(images, dataset, np.setdiff1d(pool, val), val)

    def flagged(self, images: Prepared, wanted_validation: bool) -> Prepared:
        """With findings on what the scores cannot show, and the learned images among the flattering ones."""
        title, flattering, findings = self.origin.title, images.flattering, []
        if self.has_gaps:
            which = "some images" if self.seen else "the images"
            message = f"{title} has no record of {which} that it learned from; any that are scored here flatter it"
            findings.append(Finding(UNRECORDED, message))
        if wanted_validation and not len(images.val):
            message = (
                f"too few classes or keypoints have images that are new to {title}, so no validation split is drawn; "
                "for a score, add new images of each, or give --val DATA"
            )
            findings.append(Finding("split", message))
        for split, indices in ((SPLIT_WORDS["val"], images.val), (SPLIT_WORDS["test"], images.test)):
            if len(known := indices[self.learned[indices]]):
                message = (
                    f"{title} learned from {counted(len(known), f'{split} image')}, or from copies; "
                    "the score is also stated without them"
                )
                findings.append(Finding("seen", message, tuple(one.name for one in images.store.samples_at(known))))
                flattering = np.union1d(flattering, known)
        return replace(images, flattering=flattering, findings=(*images.findings, *findings))

    def seen_after(self, store: Store, trained: np.ndarray) -> Seen:
        """What a model knows that has gone on to learn from these images."""
        now = Seen.of(store, np.union1d(trained, np.flatnonzero(self.learned)))
        if not self.seen:
            return now
        forgotten = Seen.of(store, np.flatnonzero(self.found & ~self.learned))
        exact, perceptual = (
            b"".join(sorted(_rows(old) - _rows(gone) | _rows(new)))
            for old, gone, new in zip(*((one.digests, one.hashes) for one in (self.seen, forgotten, now)), strict=True)
        )
        return Seen.from_bytes(exact, perceptual)


def _rows(array: np.ndarray | None) -> set[bytes]:
    return set() if array is None else {row.tobytes() for row in array}


def _with_relatives(marked: np.ndarray, groups: np.ndarray) -> np.ndarray:
    return np.isin(groups, groups[marked])


def _with_validation(images: Prepared, dataset: Dataset, train: np.ndarray, val: np.ndarray) -> Prepared:
    """Which images resemble one in an earlier split changes with it, and so does the balance of the classes."""

    def checked(splits: Prepared) -> tuple[np.ndarray, list[Finding]]:
        sides = np.array(list(map(int, splits.to_text(len(splits.store)))))
        store, relations = splits.store, splits.relations
        flattering, findings = find_flattering(store.samples, sides, relations.duplicates, relations.similar)
        return flattering, [*findings, *check_classes(dataset, store.samples_at(splits.train))]

    moved, stale = replace(images, train=train, val=val), set(checked(images)[1])
    flattering, fresh = checked(moved)
    findings = (*(one for one in images.findings if one not in stale), *fresh)
    return replace(moved, flattering=flattering, findings=findings)
