"""How objects are learned: which pixels are theirs, and from each of those the way to the centre."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch.nn import functional

from convolva.data.outlines import UNKNOWN, regions_of
from convolva.tasks.dense.cells import pixels_of
from convolva.tasks.dense.head import DenseHead
from convolva.tasks.dense.learner import DenseLearner, dice_loss
from convolva.tasks.dense.recipes import Needs, dense_recipe
from convolva.tasks.segment.grouping import ACROSS, CLASSES, FOREGROUND, RADIUS
from convolva.tasks.segment.settings import SegmentSettings
from convolva.tasks.segment.targets import centre_targets
from convolva.tasks.spatial.recipes import LabelSizes, large_size

if TYPE_CHECKING:
    from torch import Tensor

    from convolva import nets
    from convolva.data.augment import Warp
    from convolva.data.records import Dataset, Sample
    from convolva.data.resize import Placement
    from convolva.data.statistics import DatasetStatistics
    from convolva.tasks.choices import Choices
    from convolva.tasks.config import Config
    from convolva.tasks.network import Head
    from convolva.tasks.options import Options
    from convolva.tasks.recipe import Recipe

TYPICAL, SMALL = 32, 12  # pixels across that the input leaves the median object, and gives a small one
LARGE, LEAST = 200, 9  # the most that it enlarges a large one to, unless a small one would have less than this
CONTEXT, ROOM = 3, 1.2  # large objects that a crop spans at best, and at least
OFFSET_WEIGHT, RADIUS_WEIGHT = 1.0, 0.5
_MEASURED = 50  # objects of an image


class SegmentLearner(DenseLearner[SegmentSettings]):
    settings_type = SegmentSettings
    losses = ("offsets",)

    @classmethod
    def propose(cls, dataset: Dataset, statistics: DatasetStatistics, options: Options, choices: Choices) -> Recipe:
        measured = LabelSizes.of(dataset)
        each = [_diameters(sample, *size) for sample, size in zip(measured.samples, measured.sizes, strict=True)]
        diameters, labels = (np.concatenate(part) for part in zip(*each, strict=True))
        (small, typical), large = np.percentile(diameters, (20, 50)), large_size(diameters, labels)
        needs = Needs(
            measured,
            scales=TYPICAL / np.array([np.median(own) for own, _ in each]),
            scale=max(min(TYPICAL / typical, 1), min(SMALL / small, LARGE / large), LEAST / small),
            things=float(np.median([len(sample.objects) for sample in measured.samples])),
            context=CONTEXT * large,
            whole=ROOM * large,
            effort=50,
            words="the median object is then {:.0f} pixels across",
            size=typical,
        )
        model = options.model or cls.small_backbone
        recipe, crop = dense_recipe(dataset, options, choices, needs, model, "offsets", lr=4e-3)
        assert recipe.tiling
        scale = recipe.tiling.scale
        settings = SegmentSettings(
            coarsest=32 if large * scale > 96 else 16,
            crop=crop,
            radius=round(float(typical) * scale / 2, 1),
        )
        return replace(recipe, settings=asdict(settings))

    @staticmethod
    def head(config: Config, settings: SegmentSettings, backbone: nets.Network) -> Head:
        return DenseHead(config, backbone, settings.coarsest, [-1.0] + [0.0] * (CLASSES - 1 + len(config.names)))

    def values(self, sample: Sample) -> list[int]:
        return [number if one.label in self.config.names else UNKNOWN for number, one in enumerate(sample.instances, 1)]

    def targets(self, samples: Sequence[Sample], placements: Sequence[Placement], warp: Warp) -> dict[str, np.ndarray]:
        """`classes` counts from 1, with 0 for the background."""
        numbers, places = (
            self.label_images(samples, placements, warp),
            {n: i for i, n in enumerate(self.config.names, 1)},
        )
        tables = (
            np.array([0, *(places.get(i.label, UNKNOWN) for i in one.instances), UNKNOWN], np.int16) for one in samples
        )
        offsets, radii = map(np.stack, zip(*map(centre_targets, numbers), strict=True))
        classes = np.stack([table[own] for table, own in zip(tables, numbers, strict=True)])
        return {"classes": classes, "offsets": offsets, "radii": radii}

    def loss(self, maps: Sequence[Tensor], targets: Mapping[str, Tensor]) -> Tensor:
        """An object counts by its radius, which is between by its area and all alike."""
        pixels, classes = pixels_of(torch, maps), targets["classes"]
        foreground, offsets, log_radii, logits = pixels.split(
            [ACROSS - FOREGROUND, RADIUS - ACROSS, 1, len(self.config.names)], 1
        )
        inside, known = (classes > 0).float(), (classes != UNKNOWN).float()
        found = foreground[:, 0].sigmoid() * known
        total = functional.binary_cross_entropy_with_logits(foreground[:, 0], inside, known, reduction="sum")
        total = total / known.sum().clamp(min=1) + dice_loss((found * inside).sum(), found.sum() + inside.sum())
        radii = targets["radii"].clamp(min=2)
        errors = OFFSET_WEIGHT * (offsets - targets["offsets"]).abs().sum(1)
        errors = errors + RADIUS_WEIGHT * (log_radii[:, 0] - (radii / self.settings.radius).log()).abs()
        if len(self.config.names) > 1:
            errors = errors + functional.cross_entropy(logits, (classes.long() - 1).clamp(min=0), reduction="none")
        weights = inside / radii
        return total + (errors * weights).sum() / weights.sum().clamp(min=1)


def _diameters(sample: Sample, width: int, height: int) -> tuple[np.ndarray, list[str]]:
    """Of discs with the areas of its objects, and their classes. The others' fill their boxes as these do."""
    objects, step = sample.objects, 1 + len(sample.objects) // _MEASURED
    boxes = np.array([one.box.area if one.box else 1 for one in objects])
    areas = np.array([max(region.area, 1) for region in regions_of(objects[::step], width, height)])
    estimates = boxes * np.median(areas / boxes[::step])
    estimates[::step] = areas
    return 2 * np.sqrt(estimates / np.pi), list(sample.classes)
