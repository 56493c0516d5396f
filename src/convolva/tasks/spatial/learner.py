"""What the tasks that say where things are have in common: how a trial reads their labels."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

from convolva.tasks.choices import TrialRows
from convolva.tasks.config import Settings
from convolva.tasks.learner import Learner
from convolva.tasks.spatial.cells import Size

PLACES, ANYWHERE = 64, 16  # in each image, and how many of them are not drawn around a label
BOX_SPREAD = 0.3  # of a box's sides


@dataclass(frozen=True)
class Blobs:
    """The labels of an image as Gaussians, one a row. Each is on the heatmap of one of the names."""

    centres: np.ndarray  # x and y
    spreads: np.ndarray  # likewise
    names: np.ndarray

    @classmethod
    def of_boxes(cls, boxes: np.ndarray, classes: np.ndarray) -> Blobs:
        low, high = boxes[classes >= 0, :2], boxes[classes >= 0, 2:]
        return cls((low + high) / 2, np.maximum(BOX_SPREAD * (high - low), 1), classes[classes >= 0])

    def places(self, size: Size, rng: np.random.Generator) -> np.ndarray:
        places = rng.random((PLACES, 2)) * size[::-1]
        if len(self.names):
            chosen = (rng.random(PLACES - ANYWHERE) * len(self.names)).astype(int)
            places[ANYWHERE:] = rng.normal(self.centres[chosen], 1.5 * self.spreads[chosen])
        return places

    def heat(self, places: np.ndarray, names: int) -> np.ndarray:
        """(places, names)"""
        heat = np.zeros((names, len(places)), np.float32)
        distances = np.square((places - self.centres[:, None]) / self.spreads[:, None]).sum(-1)
        np.maximum.at(heat, self.names, np.exp(-distances / 2))
        return heat.T


class SpatialLearner(Learner[Settings]):
    """A trial regresses heatmaps of the labels, at places that do not depend on the input's size."""

    small_backbone = "resnet18"
    trial_images = 32

    @abstractmethod
    def blobs(self, targets: Mapping[str, np.ndarray]) -> Blobs:
        """From one image's rows of the targets."""

    @property
    def heatmap_count(self) -> int:
        """That the blobs lie on."""
        return len(self.config.names)

    def trial_rows(
        self,
        outputs: Sequence[np.ndarray],
        targets: Mapping[str, np.ndarray],
        generators: Sequence[np.random.Generator],
    ) -> TrialRows:
        size = self.config.shape[1:]
        labels = [self.blobs({name: rows[image] for name, rows in targets.items()}) for image in range(len(generators))]
        places = np.stack([blobs.places(size, rng) for blobs, rng in zip(labels, generators, strict=True)])
        heat = [blobs.heat(own, self.heatmap_count) for blobs, own in zip(labels, places, strict=True)]
        grid = torch.from_numpy(2 * places / size[::-1] - 1).float()[:, None]
        levels = (
            functional.grid_sample(torch.from_numpy(one), grid, padding_mode="border", align_corners=False)
            for one in outputs
        )
        return TrialRows(torch.cat(list(map(functional.normalize, levels)), 1)[:, :, 0].mT.numpy(), np.stack(heat))
