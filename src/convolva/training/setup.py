"""A network, its learner and its images, ready to train."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from convolva.data.prepare import Prepared
from convolva.tasks.config import Config
from convolva.tasks.learner import Learner
from convolva.tasks.network import ProbeSite, TaskNetwork
from convolva.tasks.options import Options
from convolva.tasks.recipe import Recipe
from convolva.training.checkpoint import Checkpoint
from convolva.training.inheritance import Inheritance
from convolva.training.origin import SHORTER

_STAND_INS = 2000


@dataclass(frozen=True)
class Setup:
    """What is trained, on what, and how."""

    network: TaskNetwork
    learner: Learner[Any]
    images: Prepared
    fingerprint: str  # a checkpoint resumes only under the same
    steered: bool = True  # the validation images, if there are any, choose the epoch to keep. Otherwise it is the last.
    # By place in the store, what the network's `embedding` gives for some images, until it is trained.
    features: Mapping[int, np.ndarray] = field(default_factory=dict)
    inheritance: Inheritance | None = None  # with `--from`

    @property
    def config(self) -> Config:
        return self.learner.config

    @property
    def recipe(self) -> Recipe:
        return self.learner.recipe

    @property
    def probe_site(self) -> ProbeSite | None:
        return self.learner.probe_site(self.network)

    @property
    def validated(self) -> np.ndarray:
        """The validation images. Without any, some training images stand in."""
        return self.images.val if len(self.images.val) else spread(np.unique(self.images.train), _STAND_INS)

    @property
    def drawn(self) -> np.ndarray:
        """The training images of an epoch. With tiles, each is there once for each crop, and a larger one has more."""
        train, places = self.images.train, self.images.store.placements
        if not self.recipe.crops:
            return train
        sides = np.sqrt([places[index].width * places[index].height for index in train])
        return np.repeat(train, np.rint(self.recipe.crops * sides / sides.mean()).clip(1).astype(int))

    @property
    def known(self) -> np.ndarray:
        """The training and then the validation images."""
        return np.concatenate([self.images.train, self.images.val])

    @property
    def drew_validation(self) -> bool:
        samples = self.images.store.samples_at(self.images.val)
        return bool(samples) and all(sample.split != "val" for sample in samples)

    @property
    def can_cross_validate(self) -> bool:
        """Every fold's model begins with the same weights, which must not have learned from any fold."""
        return not self.inheritance or self.inheritance.spares(self.known)

    def holding_out(self, fold: np.ndarray, network: TaskNetwork) -> Setup:
        """To train `network` on the known images but these."""
        images = replace(self.images, train=np.setdiff1d(self.known, fold), val=fold)
        dataset = replace(self.learner.dataset, samples=tuple(images.store.samples_at(images.train)))
        learner = type(self.learner)(self.config, self.recipe, dataset)
        return replace(self, network=network, learner=learner, images=images, steered=False, features={})

    def repeating_new_classes(self) -> Setup:
        """To descend on. A short run shows the few objects of a new class as often as starting again would.

        Not for a classifier, which would take the repeats for how common the class is.
        """
        if not self.inheritance or self.probe_site:
            return self
        train, new = self.images.train, set(self.inheritance.origin.lacks(self.config.names))
        rare = train[[not new.isdisjoint(sample.classes) for sample in self.images.store.samples_at(train)]]
        repeats = np.tile(rare, SHORTER - 1)[: len(train) // SHORTER]
        return replace(self, images=replace(self.images, train=np.concatenate([train, repeats])))

    def resumable(self, options: Options) -> Checkpoint:
        """What a checkpoint says of the run as a whole."""
        normalisation, splits = (self.config.mean, self.config.std), self.images.to_text(len(self.images.store))
        origin = self.inheritance.origin if self.inheritance else None
        return Checkpoint(
            options, self.fingerprint, self.recipe, normalisation, splits, self.config.resize, origin=origin
        )

    def following(self, recipe: Recipe) -> Setup:
        return replace(self, learner=type(self.learner)(self.config, recipe, self.learner.dataset))


def spread(indices: np.ndarray, most: int) -> np.ndarray:
    return indices[:: math.ceil(len(indices) / most)]
