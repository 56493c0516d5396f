"""A feature vector for each image, from one backbone after another, and kept in the user's cache."""

from __future__ import annotations

import hashlib
import random
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import cast

import numpy as np

from convolva.errors import InputError
from convolva.host.cache import Cache
from convolva.host.console import note
from convolva.label.pile import Pile
from convolva.model import Model
from convolva.model.stored_features import StoredFeatures
from convolva.tasks.classify.decoder import Classification
from convolva.tasks.classify.ridge import blocks
from convolva.tasks.decoder import Failure, Result

BACKBONES = ("mobilenet_v3_large", "convnext_tiny")  # the quick one, and one that is ten times as slow
DIMENSIONS = 256  # that are kept, which makes a refit cheap

_CACHE = Cache("features", limit=2 << 30)
_FIRST_WAIT, _LONGEST_WAIT = 2.0, 20.0  # seconds between one embedding and the next, which double
_TO_BEGIN, _TO_TAKE_OVER = 48, 1500  # images that the first backbone needs, and unlabelled ones that a later one does
_TURN = 256  # images, after which it looks for new labels
_SAMPLED = 2048  # images, to find the principal components
_NEARLY_ALL = 0.9  # of the images: a backbone that has these in the cache need not wait for a quicker one
_LARGEST = np.finfo(np.float16).max


@dataclass(frozen=True, eq=False)
class Embedding:
    """The images that are ready."""

    images: Sequence[str]
    vectors: np.ndarray  # of length 1, about their mean
    scores: Mapping[str, np.ndarray] = field(default_factory=dict)  # by class, that a trained classifier gives them

    @classmethod
    def blank(cls, images: Sequence[str]) -> Embedding:
        """It tells no image from another."""
        return cls(images, np.zeros((len(images), 0), np.float32))

    @cached_property
    def rows(self) -> dict[str, int]:
        return {image: row for row, image in enumerate(self.images)}


def classes_of(model: Model) -> tuple[str, ...]:
    """Those of a classifier that the user has trained. Any other model gives only its features."""
    return model.config.names if model.path and model.decoder.gives_logits else ()


class Extractor:
    """Ever better embeddings: the first model's as they grow, and then a later one's once it has enough to go on."""

    def __init__(self, pile: Pile, models: Sequence[Model], labelled: Callable[[], Collection[str]]) -> None:
        self._pile, self._models, self._labelled = pile, models, labelled
        # In random order, so that any beginning is a fair sample of what is left to label.
        self._digests = {name: _digest(pile.images[name]) for name in random.sample([*pile.images], len(pile.images))}
        self.unreadable: set[str] = set()
        self.status = ""  # what it is doing, in words
        self.stopped = False

    def __iter__(self) -> Iterator[Embedding]:
        stages = [(model, self._cached(model)) for model in self._models]
        while any(len(vectors) >= _NEARLY_ALL * len(self._digests) for _, vectors in stages[1:]):
            del stages[0]
        yield from self._growing(*stages.pop(0), _TO_BEGIN)
        if len(self.unreadable) == len(self._digests):
            raise InputError(f"None of the images in {self._pile.folder} can be read.")
        for model, vectors in stages:
            try:
                yield from self._growing(model, vectors, len(self._labelled()) + _TO_TAKE_OVER)
            except InputError as error:  # such as weights that cannot be downloaded
                note(f"The suggestions go on without {model.title}. {error}")
        self.status = ""

    def _growing(self, model: Model, vectors: dict[str, np.ndarray], fewest: int) -> Iterator[Embedding]:
        """Compute the vectors that are missing. An embedding has them all, or else at least the `fewest`."""

        def keep(result: Result, features: np.ndarray) -> None:
            scores = list(cast(Classification, result).scores.values()) if classes_of(model) else []
            vectors[result.image] = np.nan_to_num(np.r_[features, scores]).clip(-_LARGEST, _LARGEST).astype(np.float16)

        missing = [name for name in self._digests if name not in vectors and name not in self.unreadable]
        if missing and not self.stopped:
            due, wait, self.status = 0.0, _FIRST_WAIT, f"Preparing {model.title}"
            for result, _ in model.answers(self._in_turn(missing), on_features=keep):
                if isinstance(result, Failure):
                    self.unreadable.add(result.image)
                    note(f"{self._pile.images[result.image]} is left out: {result.error}")
                self.status = f"Computing features with {model.title}: {len(vectors):,} of {len(self._digests):,}"
                due = due or time.monotonic() + wait  # the first answer also waits for the compiler
                if time.monotonic() > due and not self.stopped:
                    self._store(model, vectors)
                    if len(vectors) >= fewest:
                        yield _embedding(model, vectors)
                    due, wait = 0.0, min(2 * wait, _LONGEST_WAIT)
            self._store(model, vectors)
        if vectors and not self.stopped:
            yield _embedding(model, vectors)

    def _in_turn(self, names: list[str]) -> Iterator[tuple[str, Path]]:
        """The labelled first, those that are labelled meanwhile too, since the classifier learns from them."""
        while names:
            labelled = self._labelled()
            names.sort(key=lambda name: name not in labelled)
            for name in names[:_TURN]:
                if self.stopped:
                    return
                yield name, self._pile.images[name]
            del names[:_TURN]

    def _cached(self, model: Model) -> dict[str, np.ndarray]:
        if not (content := _CACHE.get(self._key(model))):
            return {}
        found = StoredFeatures.from_bytes(content).of(np.array(list(self._digests.values()), np.uint64))
        return {name: found[place] for place, name in enumerate(self._digests) if place in found}

    def _store(self, model: Model, vectors: dict[str, np.ndarray]) -> None:
        if vectors:
            digests = np.array([self._digests[name] for name in vectors], np.uint64)
            stored = StoredFeatures(model.identity, digests, np.array(list(vectors.values())))
            _CACHE.put(self._key(model), stored.to_bytes())
            _CACHE.trim()

    def _key(self, model: Model) -> str:
        return ascii((self._pile.folder, model.identity, model.config))


def _embedding(model: Model, vectors: dict[str, np.ndarray]) -> Embedding:
    """A classifier's scores follow its features. The order is fixed, so that the same images give the same answer."""
    images, classes = sorted(vectors), classes_of(model)
    matrix = np.array([vectors[name] for name in images])
    features, scores = np.hsplit(matrix, [matrix.shape[1] - len(classes)])
    return Embedding(images, reduced(features), dict(zip(classes, scores.T.astype(np.float32), strict=True)))


def reduced(features: np.ndarray) -> np.ndarray:
    """On the leading principal components, by a randomized range finder, and of length 1."""
    sample = features[:: 1 + len(features) // _SAMPLED].astype(np.float32)
    sample -= (mean := sample.mean(0))
    basis = np.random.default_rng(0).standard_normal((len(mean), DIMENSIONS), np.float32)
    for _ in range(2):
        basis = np.linalg.qr(sample.T @ (sample @ basis)).Q
    vectors = np.concatenate([(features[rows] - mean) @ basis for rows in blocks(len(features))])
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)


def _digest(file: Path) -> int:
    """It changes with the file. Reading the content would take too long."""
    try:
        status = file.stat()
    except OSError:
        return 0  # which no vector is stored under, since the file cannot be read either
    return int.from_bytes(hashlib.sha256(ascii((file, status.st_size, status.st_mtime_ns)).encode()).digest()[:8])
