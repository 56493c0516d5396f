"""How keypoints are learned: a heatmap for each point, or the textbook's regression of coordinates."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

import numpy as np

from convolva.data.instances import Instances
from convolva.tasks.choices import SIZE, Choices
from convolva.tasks.landmarks.loss import heatmap_loss, squared_loss
from convolva.tasks.landmarks.poses import poses
from convolva.tasks.landmarks.settings import LandmarksSettings
from convolva.tasks.spatial.heads import PyramidHead, RegressionHead
from convolva.tasks.spatial.learner import Blobs, SpatialLearner
from convolva.tasks.spatial.points import extents
from convolva.tasks.spatial.recipes import LabelSizes, starting_recipe, wants_standardising
from convolva.tasks.spatial.subjects import SUBJECT, TRIAL_SPREAD, augmentation_for, window_for, windowed

if TYPE_CHECKING:
    from torch import Tensor

    from convolva import nets
    from convolva.data.augment import Warp
    from convolva.data.records import Dataset, Sample
    from convolva.data.resize import Placement
    from convolva.data.statistics import DatasetStatistics
    from convolva.tasks.config import Config
    from convolva.tasks.network import Head
    from convolva.tasks.options import Options
    from convolva.tasks.recipe import Recipe
    from convolva.tasks.spatial.cells import Size

LONE_POINT = 0.2  # the share of the image that is taken for the subject where single points do not tell


class LandmarksLearner(SpatialLearner[LandmarksSettings]):
    settings_type = LandmarksSettings
    losses = ("heatmap", "squared")
    renewed = ("window",)
    questions = (SIZE,)
    turns = ()  # the labels tell, by their `symmetry`

    @classmethod
    def propose(cls, dataset: Dataset, statistics: DatasetStatistics, options: Options, choices: Choices) -> Recipe:
        measured = LabelSizes.of(dataset)
        points = poses(measured.samples, dataset.names)[..., :2]
        shares = extents(points) / measured.sizes.max(1)
        share = float(np.median(shares[shares > 0])) if shares.any() else LONE_POINT
        size = measured.shape(options.size or measured.longer_side(SUBJECT / share, 256, 512, choices.enlargement))
        subject = share * max(size)
        window = window_for(size, np.percentile(shares, 95) * max(size), options)
        augmentation, why = augmentation_for(points, dataset.names, dataset.mirror, options)
        recipe = starting_recipe(
            dataset,
            options,
            model=options.model or cls.small_backbone,
            size=size,
            effort=700,
            loss="heatmap",
            augmentation=augmentation,
        )
        used = {4: subject < 48, 8: True, 16: True, 32: subject > 128}
        settings = LandmarksSettings(
            loss=recipe.loss,
            strides=[stride for stride in used if used[stride]],
            width=64 if len(dataset.names) <= 12 else 128,
            window=window,
            standardised=wants_standardising(recipe),
        )
        reasons = {"size": f"the points then span {subject:.0f} pixels", "augmentation": why}
        return replace(recipe, settings=asdict(settings), reasons={**recipe.reasons, **reasons})

    @staticmethod
    def head(config: Config, settings: LandmarksSettings, backbone: nets.Network) -> Head:
        count = len(config.names)
        if settings.loss == "squared":
            return RegressionHead(config, backbone, 3 * count)
        return PyramidHead(
            config,
            backbone,
            strides=settings.strides,
            width=settings.width,
            class_outputs=count,
            box_outputs=2 * count,
            bias=-6,
            standardised=settings.standardised,
        )

    @property
    def window(self) -> Size | None:
        return (self.settings.window[0], self.settings.window[1]) if self.settings.window else None

    def crop(self, samples: Sequence[Sample], placements: Sequence[Placement], warp: Warp, seed: Sequence[int]) -> Warp:
        """Train on a window around the subject, where it is a small part of the image, and now and then elsewhere."""
        if not self.window:
            return warp
        points = self._placed(samples, placements).points[:, 0, :, :2]
        middles = (np.fmin.reduce(points, 1) + np.fmax.reduce(points, 1)) / 2
        return windowed(warp, self.window, middles, np.random.default_rng((*seed, 1)))

    def targets(self, samples: Sequence[Sample], placements: Sequence[Placement], warp: Warp) -> dict[str, np.ndarray]:
        placed = self._placed(samples, placements)
        # With several points and none of them labelled, the image was more likely skipped than empty.
        counted = np.isfinite(placed.points).any((1, 2, 3)) | (len(self.config.names) == 1)
        moved = warp.instances(placed, self.dataset.mirror).points[:, 0]
        visible = moved[..., 2] == 1
        return {
            "points": moved[..., :2].copy(),
            "visible": visible,
            "counted": counted[:, None] | visible,
            "size": np.tile(warp.out_size, (len(samples), 1)),
        }

    def loss(self, maps: Sequence[Tensor], targets: Mapping[str, Tensor]) -> Tensor:
        loss = squared_loss if self.settings.loss == "squared" else heatmap_loss
        height, width = targets["size"][0].tolist()
        return loss(maps, targets, (height, width))

    def blobs(self, targets: Mapping[str, np.ndarray]) -> Blobs:
        (names,) = np.isfinite(targets["points"]).all(-1).nonzero()
        return Blobs(targets["points"][names], np.full((len(names), 2), TRIAL_SPREAD * max(self.config.shape)), names)

    def _placed(self, samples: Sequence[Sample], placements: Sequence[Placement]) -> Instances:
        return Instances.placed([[sample.subject] for sample in samples], placements, keypoints=self.config.names)
