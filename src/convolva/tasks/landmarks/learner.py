"""How landmarks are learned: a heat map for each point, or the textbook's regression of coordinates."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from convolva.data.augment import Augmentation
from convolva.tasks.landmarks.labels import extents, poses
from convolva.tasks.landmarks.loss import heat_loss, squared_loss
from convolva.tasks.landmarks.symmetry import Symmetry, symmetry
from convolva.tasks.learner import Learner
from convolva.tasks.spatial.heads import CellHead, VectorHead
from convolva.tasks.spatial.recipes import Measured, starting_recipe

if TYPE_CHECKING:
    from torch import Tensor

    from convolva import nets
    from convolva.data.augment import Warp
    from convolva.data.records import Dataset, Sample
    from convolva.data.resize import Placement
    from convolva.data.survey import Survey
    from convolva.tasks.config import Config
    from convolva.tasks.network import Head
    from convolva.tasks.recipe import Recipe

SUBJECT = 90  # pixels across that the input gives a picture's points together, if it can
LONE_POINT = 0.2  # the share of the picture that is taken for the subject where single points do not tell
MILD_TURN = 10.0  # degrees
AUGMENTATION = Augmentation(scale=(0.85, 1.18), shift=0.05, brightness=0.2, contrast=0.2, saturation=0.2, border="grey")


class LandmarksLearner(Learner):
    losses = ("heatmap", "squared")

    @staticmethod
    def propose(dataset: Dataset, survey: Survey, asked: Mapping[str, Any]) -> Recipe:
        measured = Measured.of(dataset)
        points = poses(measured.samples, dataset.names)[..., :2]
        shares = extents(points) / measured.sizes.max(1)
        share = float(np.median(shares[shares > 0])) if shares.any() else LONE_POINT
        size = measured.shape(asked.get("size") or measured.longer_side(SUBJECT / share, 256, 512))
        subject = share * max(size)

        found = symmetry(points, dataset.mirror)
        augmentation = replace(AUGMENTATION, mirror=found.mirrors, rotate=180.0 if found.turns else MILD_TURN)
        recipe = starting_recipe(dataset, asked, size=size, effort=600, loss="heatmap", augmentation=augmentation)
        used = {4: subject < 48, 8: True, 16: True, 32: subject > 128}
        settings = {
            "loss": recipe.loss,
            "strides": [stride for stride in used if used[stride]],
            "width": 64 if len(dataset.names) <= 12 else 128,
        }
        reasons = {"size": f"the points then span {subject:.0f} pixels", "augmentation": _why(found, dataset)}
        return replace(recipe, settings=settings, reasons={**recipe.reasons, **reasons})

    @staticmethod
    def head(config: Config, backbone: nets.Network) -> Head:
        count = len(config.names)
        if config.settings["loss"] == "squared":
            return VectorHead(config, backbone, 3 * count)
        return CellHead(config, backbone, what=count, where=2 * count, bias=-6)

    def targets(self, samples: Sequence[Sample], placements: Sequence[Placement], warp: Warp) -> dict[str, np.ndarray]:
        labels = poses(samples, self.config.names)
        # With several points and none of them labelled, the picture was more likely skipped than empty.
        counted = np.isfinite(labels).any((1, 2)) | (len(self.config.names) == 1)
        for pose, placement in zip(labels, placements, strict=True):
            pose[:, :2] = placement.to_network(pose[:, :2])
        moved = warp.points(labels, self.dataset.mirror)
        visible = moved[..., 2] == 1
        return {"points": moved[..., :2].copy(), "visible": visible, "counted": counted[:, None] | visible}

    def loss(self, maps: Sequence[Tensor], targets: Mapping[str, Tensor]) -> Tensor:
        loss = squared_loss if self.config.settings["loss"] == "squared" else heat_loss
        return loss(maps, targets, self.config.shape[1:])


def _why(found: Symmetry, dataset: Dataset) -> str:
    turning = "the labels face every way" if found.turns else "the labels do not face every way"
    if not dataset.mirror:
        return f"{turning}, and name no left and right pairs"
    return f"{turning}, and {'look' if found.mirrors else 'do not look'} the same in a mirror"
