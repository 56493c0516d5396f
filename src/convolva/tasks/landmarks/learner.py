"""How keypoints are learned: a heatmap for each point, or the textbook's regression of coordinates."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

import numpy as np

from convolva.data.augment import Augmentation
from convolva.data.instances import Instances
from convolva.data.sides import unpartnered
from convolva.errors import InputError
from convolva.tasks.choices import SIZE, Choices
from convolva.tasks.landmarks.loss import heatmap_loss, squared_loss
from convolva.tasks.landmarks.poses import extents, poses
from convolva.tasks.landmarks.settings import LandmarksSettings
from convolva.tasks.landmarks.symmetry import Symmetry, symmetry
from convolva.tasks.spatial.heads import PyramidHead, RegressionHead
from convolva.tasks.spatial.learner import Blobs, SpatialLearner
from convolva.tasks.spatial.recipes import STEP, LabelSizes, starting_recipe, wants_standardising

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

SUBJECT = 90  # pixels across that the input gives an image's points together, if it can
LONE_POINT = 0.2  # the share of the image that is taken for the subject where single points do not tell
ROOM = 1.6  # a training window's side, in subjects
ELSEWHERE = 0.15  # the share of the windows that lie anywhere, to train on the background too
TRIAL_SPREAD = 0.012  # of the heatmaps that a trial regresses, as a share of the input's longer side
AUGMENTATION = Augmentation(scale=(0.85, 1.18), shift=0.05, brightness=0.2, contrast=0.2, saturation=0.2, border="grey")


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
        window = _window(size, np.percentile(shares, 95) * max(size), options)

        lone = unpartnered(dataset.names, dataset.mirror)
        if lone and options.flip:
            raise InputError(
                f"--flip would put the keypoint {lone[0]} on the other side of the body, because it has no partner "
                "to change places with. Leave --flip out, or label the partner too."
            )
        found = symmetry(points, () if lone else dataset.mirror)
        augmentation = replace(AUGMENTATION, **asdict(found))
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
        reasons = {"size": f"the points then span {subject:.0f} pixels", "augmentation": _why(found, dataset, lone)}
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
        rng, window = np.random.default_rng((*seed, 1)), np.array(self.window[::-1])
        points = self._placed(samples, placements).points[:, 0, :, :2]
        middles = (np.fmin.reduce(points, 1) + np.fmax.reduce(points, 1)) / 2
        anywhere = rng.uniform(0, 1, middles.shape) * self.config.shape[:0:-1]
        middles = np.where(np.isnan(middles) | (rng.random((len(middles), 1)) < ELSEWHERE), anywhere, middles)
        linear = warp.matrices[:, :, :2]
        offset = window * rng.uniform(0.35, 0.65, middles.shape) - np.einsum("nij,nj->ni", linear, middles)
        matrices = np.concatenate([linear, offset[..., None]], axis=2)
        return replace(warp, matrices=matrices, out_size=self.window)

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


def _window(size: Size, subject: float, options: Options) -> list[int] | None:
    """The height and width of a window that holds the subject with room around it, if that saves half of the work.

    Dense layers need the whole image, and so may a network of the user's choice: many pool over all of it. A lone
    point does not tell how much of the image it takes to find it.
    """
    side = max(4 * STEP, STEP * math.ceil(ROOM * subject / STEP))
    window = [min(side, length) for length in size]
    possible = subject > 0 and options.loss != "squared" and options.model is None
    return window if possible and 2 * math.prod(window) <= math.prod(size) else None


def _why(found: Symmetry, dataset: Dataset, lone: Sequence[str]) -> str:
    if lone:
        return f"the labels turn about this far; no flips, because {lone[0]} has no partner on the other side"
    if not dataset.mirror:
        return "the labels turn about this far, and name no left and right pairs"
    same = "look" if found.mirror or found.flip_vertical else "do not look"
    return f"the labels turn about this far, and {same} the same when flipped"
