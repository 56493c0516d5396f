"""How a localizer learns: a heatmap with a box in every cell, or the textbook's one vector."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

import numpy as np

from convolva.data.augment import Augmentation
from convolva.data.instances import SPARE, Instances
from convolva.tasks.choices import BACKBONE, SIZE, Choices
from convolva.tasks.localize.decoder import BOX_OUTPUTS
from convolva.tasks.localize.loss import heatmap_loss, squared_loss
from convolva.tasks.localize.settings import LocalizeSettings
from convolva.tasks.spatial.heads import PyramidHead, RegressionHead
from convolva.tasks.spatial.learner import Blobs, SpatialLearner
from convolva.tasks.spatial.recipes import LabelSizes, backbone_for, starting_recipe, wants_standardising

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

SMALL = 40  # pixels across that the input gives a small object, if it can
AUGMENTATION = Augmentation(
    mirror=True,
    scale=(0.7, 1.25),
    stretch=0.25,
    shift=0.05,
    brightness=0.25,
    contrast=0.25,
    saturation=0.4,
    border="grey",
)


class LocalizeLearner(SpatialLearner[LocalizeSettings]):
    settings_type = LocalizeSettings
    losses = ("heatmap", "squared")
    small_backbone = "resnet34"
    questions = (SIZE, BACKBONE)

    @classmethod
    def propose(cls, dataset: Dataset, statistics: DatasetStatistics, options: Options, choices: Choices) -> Recipe:
        measured = LabelSizes.of(dataset)
        small, usual = np.percentile(np.sqrt(measured.objects()[1].prod(1)), (20, 50))
        size = measured.shape(options.size or measured.longer_side(SMALL / small, 224, 512, choices.enlargement))
        small, usual = small * max(size), usual * max(size)
        model = backbone_for(
            dataset, "resnet18" if options.transfer == "none" else cls.small_backbone, options, choices
        )
        recipe = starting_recipe(
            dataset, options, model=model, size=size, effort=400, loss="heatmap", augmentation=AUGMENTATION
        )
        if recipe.transfer != "head" and options.transfer != "none":
            # One box an image is little to learn from, so this leans harder on what the backbone already knows.
            recipe = replace(
                recipe,
                frozen=3 if small >= 64 else 2,
                freeze_batch_norm=True,
                backbone_lr=0.2,
                lr=recipe.lr / 2,
                batch=max(recipe.batch, 8),
            )
        settings = LocalizeSettings(
            loss=recipe.loss,
            strides=[16, 32] if small >= 64 else [8, 16, 32],
            width=96,
            reach=round(float(usual) / 2, 1),
            standardised=wants_standardising(recipe),
        )
        reasons = {"size": f"a small object is then {small:.0f} pixels across"}
        if all(sample.boxed for sample in dataset.samples):
            reasons["loss"] = "no image is empty, so it cannot learn that the object may be absent"
        return replace(recipe, settings=asdict(settings), reasons={**recipe.reasons, **reasons})

    @staticmethod
    def head(config: Config, settings: LocalizeSettings, backbone: nets.Network) -> Head:
        if settings.loss == "squared":
            return RegressionHead(config, backbone, 5 + len(config.names))
        return PyramidHead(
            config,
            backbone,
            strides=settings.strides,
            width=settings.width,
            class_outputs=1 + len(config.names),
            box_outputs=BOX_OUTPUTS,
            bias=-4,
            standardised=settings.standardised,
        )

    def classified(self, sample: Sample) -> Sequence[Instance]:
        return sample.objects

    def targets(self, samples: Sequence[Sample], placements: Sequence[Placement], warp: Warp) -> dict[str, np.ndarray]:
        # The scorer's `prepare` has left the largest box alone in its image, or only boxes to ignore.
        firsts = [sample.boxed[:1] for sample in samples]
        moved = warp.instances(Instances.placed(firsts, placements, self.config.names))
        box, label, ignore = moved.boxes[:, 0], moved.classes[:, 0], moved.ignore[:, 0]
        return {"box": np.nan_to_num(box), "label": np.where(ignore, SPARE, label), "counted": ~ignore}

    def loss(self, maps: Sequence[Tensor], targets: Mapping[str, Tensor]) -> Tensor:
        if self.settings.loss == "squared":
            return squared_loss(maps, targets, self.config.shape[1:])
        return heatmap_loss(maps, targets, self.config.shape[1:], self.settings.reach)

    def blobs(self, targets: Mapping[str, np.ndarray]) -> Blobs:
        return Blobs.of_boxes(targets["box"][None], targets["label"][None])
