"""How poses are learned: on windows around the objects, turned and flipped as far as the labels allow."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

import numpy as np

from convolva.data.instances import SPARE, Instances, box_table, keypoint_table, without_spare_rows
from convolva.data.records import some_of
from convolva.errors import InputError
from convolva.tasks.choices import SIZE, Choices
from convolva.tasks.pose.loss import loss
from convolva.tasks.pose.settings import PoseSettings
from convolva.tasks.spatial.heads import PyramidHead
from convolva.tasks.spatial.learner import Blobs, SpatialLearner
from convolva.tasks.spatial.recipes import LARGEST, LabelSizes, starting_recipe, wants_standardising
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

LEAST_LIMIT = 20  # objects in an image, which is COCO's


class PoseLearner(SpatialLearner[PoseSettings]):
    settings_type = PoseSettings
    losses = ("heatmap",)
    renewed = ("skeletons", "limit", "window")
    questions = (SIZE,)
    turns = ()  # the labels tell, by their `symmetry`

    def __init__(self, config: Config, recipe: Recipe, dataset: Dataset) -> None:
        super().__init__(config, recipe, dataset)
        ours, theirs = self.settings.keypoints, dataset.keypoints
        if unshared := sorted(set(ours) ^ set(theirs)):
            raise InputError(
                f"The model of --from and {dataset.source} differ in the keypoints {some_of(unshared)}, and a pose "
                "model keeps its own. Name them alike, or leave out --from to start again."
            )
        twins = {name: theirs[twin] for name, twin in zip(theirs, dataset.mirror, strict=False)}
        self._mirror = [ours.index(twins.get(name, name)) for name in ours]

    @classmethod
    def propose(cls, dataset: Dataset, statistics: DatasetStatistics, options: Options, choices: Choices) -> Recipe:
        measured, keypoints = LabelSizes.of(dataset), dataset.keypoints
        shares = measured.objects()[1].max(1)
        small, usual, large = np.percentile(shares, (20, 50, 95))
        size = measured.shape(options.size or measured.longer_side(SUBJECT / small, 256, LARGEST, choices.enlargement))
        small, usual, large = (float(share * max(size)) for share in (small, usual, large))
        points = keypoint_table([one for sample in measured.samples for one in sample.objects], keypoints)[..., :2]
        augmentation, why = augmentation_for(points, keypoints, dataset.mirror, options)
        model = options.model or cls.small_backbone
        recipe = starting_recipe(
            dataset, options, model=model, size=size, effort=900, loss="heatmap", augmentation=augmentation
        )
        used = {4: small < 48, 8: True, 16: True, 32: large > 96}
        settings = PoseSettings(
            keypoints=list(keypoints),
            skeletons=_skeletons(dataset),
            strides=[stride for stride in used if used[stride]],
            width=64 if len(keypoints) <= 12 else 128,
            reach=round(usual / 2, 1),
            limit=max(LEAST_LIMIT, 2 * max(len(sample.boxed) for sample in dataset.samples)),
            window=window_for(size, large, options),
            standardised=wants_standardising(recipe),
        )
        reasons = {
            "size": f"small objects are then {small:.0f} pixels across, large ones {large:.0f}",
            "augmentation": why,
        }
        return replace(recipe, settings=asdict(settings), reasons={**recipe.reasons, **reasons})

    @staticmethod
    def head(config: Config, settings: PoseSettings, backbone: nets.Network) -> Head:
        count = len(settings.keypoints)
        return PyramidHead(
            config,
            backbone,
            strides=settings.strides,
            width=settings.width,
            class_outputs=count + len(config.names),
            box_outputs=4 + 4 * count,
            bias=-4,
            standardised=settings.standardised,
        )

    @property
    def window(self) -> tuple[int, int] | None:
        return (self.settings.window[0], self.settings.window[1]) if self.settings.window else None

    def crop(self, samples: Sequence[Sample], placements: Sequence[Placement], warp: Warp, seed: Sequence[int]) -> Warp:
        if not self.window:
            return warp
        rng, middles = np.random.default_rng((*seed, 1)), np.full((len(samples), 2), np.nan)
        for row, (sample, placement) in enumerate(zip(samples, placements, strict=True)):
            if sample.objects:
                middles[row] = placement.to_network(rng.choice(box_table(sample.objects))).reshape(2, 2).mean(0)
        return windowed(warp, self.window, middles, rng)

    def targets(self, samples: Sequence[Sample], placements: Sequence[Placement], warp: Warp) -> dict[str, np.ndarray]:
        instances = [sample.boxed for sample in samples]
        placed = Instances.placed(instances, placements, self.config.names, self.settings.keypoints)
        points = warp.points(placed.points, self._mirror, anywhere=True)
        # A box follows its points, which show where in it the object is once that is turned.
        before, after = (_bounds(one[..., :2]) for one in (placed.points, points))
        boxes = warp.whole_boxes(placed.boxes) + np.nan_to_num(after - warp.whole_boxes(before))
        classes = np.where(
            (boxes[..., 2:] > 0).all(-1) & (boxes[..., :2] < warp.out_size[::-1]).all(-1), placed.classes, SPARE
        )
        arrays = {"classes": classes, "ignore": placed.ignore, "boxes": np.nan_to_num(boxes), "points": points}
        return without_spare_rows(arrays) | {"size": np.tile(warp.out_size, (len(samples), 1))}

    def loss(self, maps: Sequence[Tensor], targets: Mapping[str, Tensor]) -> Tensor:
        height, width = targets["size"][0].tolist()
        return loss(maps, targets, (height, width), self.settings)

    @property
    def heatmap_count(self) -> int:
        return len(self.settings.keypoints)

    def blobs(self, targets: Mapping[str, np.ndarray]) -> Blobs:
        objects, names = np.isfinite(targets["points"]).all(-1).nonzero()
        spreads = np.full((len(names), 2), TRIAL_SPREAD * max(self.config.shape))
        return Blobs(targets["points"][objects, names, :2], spreads, names)


def _bounds(points: np.ndarray) -> np.ndarray:
    return np.concatenate([np.fmin.reduce(points, -2), np.fmax.reduce(points, -2)], -1)


def _skeletons(dataset: Dataset) -> dict[str, list[str]]:
    """A class lacks the keypoints that only others have."""
    labelled: dict[str, set[str]] = {}
    for one in (one for sample in dataset.samples for one in sample.objects if one.points):
        labelled.setdefault(one.label, set()).update(point.name for point in one.points)
    anywhere = set().union(*labelled.values())
    return {
        label: [name for name in dataset.keypoints if name in own] for label, own in labelled.items() if own != anywhere
    }
