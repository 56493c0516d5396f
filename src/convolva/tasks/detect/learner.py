"""How a detector learns: an anchor-free head on every level of a feature pyramid."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

import numpy as np
import torch

from convolva.data.instances import Instances, without_spare_rows
from convolva.data.resize import Tiling
from convolva.tasks.choices import BACKBONE, SIZE, Choices, is_large
from convolva.tasks.detect.augmentation import augmentation_for
from convolva.tasks.detect.decoder import class_logits
from convolva.tasks.detect.head import FactorisedHead
from convolva.tasks.detect.loss import class_loss, loss
from convolva.tasks.detect.settings import DetectSettings
from convolva.tasks.detect.tiling import tile_for, tiling_for
from convolva.tasks.spatial.crops import cropped
from convolva.tasks.spatial.heads import PyramidHead
from convolva.tasks.spatial.learner import Blobs, SpatialLearner
from convolva.tasks.spatial.recipes import (
    LARGEST,
    STEP,
    LabelSizes,
    backbone_for,
    large_size,
    multiple,
    starting_recipe,
    wants_standardising,
)

if TYPE_CHECKING:
    from torch import Tensor

    from convolva import nets
    from convolva.data.augment import Warp
    from convolva.data.records import Dataset, Instance, Sample
    from convolva.data.resize import Placement
    from convolva.data.statistics import DatasetStatistics
    from convolva.tasks.config import Config
    from convolva.tasks.network import Head
    from convolva.tasks.options import Options
    from convolva.tasks.recipe import Recipe

SMALL = 28  # pixels across that the input gives a small object, if it can within the usual limit
TINY = 10  # pixels across, for which it goes past that
LEAST, USUAL_LIMIT = 288, 640
LARGE_BACKBONE_SIDE = 0.8  # of those sides, at which it finds as much
MOST_CROPS = 16  # of an image in an epoch
FIRST_SCORE = 0.01  # of every cell, since nearly all are background
CLASS_WEIGHT = 0.5  # of a factorised head's own loss for the class


class DetectLearner(SpatialLearner[DetectSettings]):
    settings_type = DetectSettings
    losses = ("focal",)
    renewed = ("limit", "overlap_across")
    questions = (BACKBONE, SIZE)  # a size that suits one backbone need not suit the other

    def __init__(self, config: Config, recipe: Recipe, dataset: Dataset) -> None:
        super().__init__(config, recipe, dataset)
        counts = Counter(name for sample in dataset.samples for name in sample.classes)
        sizes = torch.tensor([counts[name] + 1.0 for name in config.names])
        self._class_weights = sizes.rsqrt() * sizes.sum() / sizes.sqrt().sum()  # half way to balanced

    @classmethod
    def propose(cls, dataset: Dataset, statistics: DatasetStatistics, options: Options, choices: Choices) -> Recipe:
        measured, model = LabelSizes.of(dataset), backbone_for(dataset, cls.small_backbone, options, choices)
        labels, sides = measured.objects()
        shares = np.sqrt(sides.prod(1))
        # mAP weighs a rare class like a common one, so the smallest class counts however few its objects are.
        small = min(np.percentile(shares, 20), *(np.median(shares[labels == label]) for label in set(labels)))
        share = LARGE_BACKBONE_SIDE if is_large(model) else 1
        needed = max(share * min(SMALL / small, USUAL_LIMIT), TINY / small)
        large = large_size(shares, labels)
        if tiling := tiling_for(measured, small, large, options, choices):
            size = (tile_for(tiling, options),) * 2
            side = float(np.median(measured.sizes.max(1))) * tiling.scale
            crops = int(np.clip(np.mean(measured.sizes.prod(1)) * tiling.scale**2 / size[0] ** 2, 1, MOST_CROPS))
        else:
            size = measured.shape(
                options.size or measured.longer_side(needed, round(share * LEAST), LARGEST, choices.enlargement)
            )
            side, crops = max(size), 0
        small, large = small * side, large * side
        augmentation, why = augmentation_for(labels, sides)
        effort = 840 if is_large(model) and options.transfer in (None, "head") else 420  # frozen, it has the time
        recipe = starting_recipe(
            dataset,
            options,
            model=model,
            size=size,
            effort=effort,
            loss="focal",
            augmentation=augmentation,
            crops=crops,
        )
        # A model that sees images whole keeps its scale too, for `--tile`.
        scale, overlap = side / float(np.median(measured.sizes.max(1))), min(multiple(large + STEP), min(size) // 2)
        recipe = replace(
            recipe, fit="tiles" if tiling else "letterbox", tiling=tiling or Tiling(round(scale, 4), overlap)
        )
        factorised = wants_standardising(recipe)
        if factorised:
            recipe = replace(recipe, optimizer="muon")
        if recipe.transfer == "head":  # the decay is for the layers that Muon leaves, above all the class's
            recipe = replace(recipe, batch=max(recipe.batch, 8), lr=8e-3, weight_decay=1.5)
        used = {4: small < 12, 8: True, 16: True, 32: large > 128 or factorised}
        settings = DetectSettings(
            strides=[stride for stride in used if used[stride]],
            width=64 if factorised or len(dataset.names) <= 10 else 128,
            overlap=0.55,
            limit=max(300, 2 * max(len(sample.boxed) for sample in dataset.samples)),
            overlap_across=0.75,
            factorised=factorised,
        )
        reasons = {
            "size": f"small objects are then {small:.0f} pixels across, large ones {large:.0f}",
            "augmentation": why,
        }
        if round(small) < TINY and not tiling:
            reasons["size"] += "; a larger --size would find more of them"
        return replace(recipe, settings=asdict(settings), reasons={**recipe.reasons, **reasons})

    @staticmethod
    def head(config: Config, settings: DetectSettings, backbone: nets.Network) -> Head:
        if settings.factorised:
            return FactorisedHead(config, settings, backbone)
        bias = math.log(FIRST_SCORE / (1 - FIRST_SCORE))
        return PyramidHead(
            config,
            backbone,
            strides=settings.strides,
            width=settings.width,
            class_outputs=len(config.names),
            box_outputs=4,
            every_level=True,
            bias=bias,
        )

    def crop(self, samples: Sequence[Sample], placements: Sequence[Placement], warp: Warp, seed: Sequence[int]) -> Warp:
        return cropped(warp, warp.out_size, samples, placements, seed) if self.config.resize.tiled else warp

    def classified(self, sample: Sample) -> Sequence[Instance]:
        return sample.objects

    def targets(self, samples: Sequence[Sample], placements: Sequence[Placement], warp: Warp) -> dict[str, np.ndarray]:
        moved = warp.instances(Instances.placed([sample.boxed for sample in samples], placements, self.config.names))
        arrays = {"boxes": np.nan_to_num(moved.boxes), "classes": moved.classes, "ignore": moved.ignore}
        return without_spare_rows(arrays) if self.config.resize.tiled else arrays

    def loss(self, maps: Sequence[Tensor], targets: Mapping[str, Tensor]) -> Tensor:
        size = self.config.shape[1:]
        total = loss(maps, targets, size, self.settings)
        if not self.settings.factorised:
            return total
        weights = self._class_weights.to(total.device)
        return total + CLASS_WEIGHT * class_loss(class_logits(torch, maps), targets, weights, size)

    def blobs(self, targets: Mapping[str, np.ndarray]) -> Blobs:
        return Blobs.of_boxes(targets["boxes"], targets["classes"])
