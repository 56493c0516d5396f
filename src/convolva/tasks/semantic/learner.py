"""How a class for every pixel is learned: cross-entropy and Dice, at a scale that keeps the thinnest labels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

import numpy as np
import torch

from convolva.data.outlines import MOST_CLASSES, UNKNOWN, regions_of
from convolva.data.regions import Region
from convolva.errors import InputError
from convolva.tasks.dense.cells import pixels_of
from convolva.tasks.dense.head import DenseHead
from convolva.tasks.dense.learner import DenseLearner, dice_loss
from convolva.tasks.dense.measurements import perimeter
from convolva.tasks.dense.recipes import Needs, dense_recipe
from convolva.tasks.semantic.decoder import refuse_background
from convolva.tasks.semantic.settings import SemanticSettings
from convolva.tasks.spatial.recipes import LabelSizes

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

THIN = 6  # pixels thick that the input leaves a thin region, if the original has as many
THIN_SHARE = 0.15  # of a class's outlines, which are those of its thin regions
_MEASURED = 30  # regions of a class in an image
FIRST_ODDS = -2.0  # the logit of each class against the background, which most pixels are


class SemanticLearner(DenseLearner[SemanticSettings]):
    settings_type = SemanticSettings
    losses = ("dice",)

    @classmethod
    def propose(cls, dataset: Dataset, statistics: DatasetStatistics, options: Options, choices: Choices) -> Recipe:
        if len(dataset.names) > MOST_CLASSES + 1:
            raise InputError(
                f"{dataset.source} has {len(dataset.names) - 1:,} classes, over {MOST_CLASSES}. Join some."
            )
        refuse_background(dataset.names, options.recall or (), "--recall")
        measured = LabelSizes.of(dataset)
        images = [_classes(one, *size) for one, size in zip(measured.samples, measured.sizes, strict=True)]
        pieces = [{name: _pieces(region) for name, region in classes.items()} for classes in images]
        by_class = (np.hstack([own[name] for own in pieces if name in own]) for name in set().union(*pieces))
        thin = min(_thickness(one, THIN_SHARE) for one in by_class)
        needs = Needs(
            measured,
            scales=THIN / np.array([_thickness(np.hstack(list(own.values())), 0.5) for own in pieces]),
            scale=min(THIN / thin, 1),
            things=float(np.median([sum(one[2].sum() for one in own.values()) for own in pieces])),
            context=np.inf,
            whole=0,
            effort=22,
            words="thin regions are then {:.1f} pixels thick",
            size=thin,
        )
        model = options.model or cls.small_backbone
        recipe, crop = dense_recipe(dataset, options, choices, needs, model, "dice", lr=2e-3)
        # On a surface with no way up, texture tells the classes, and the last stage costs a third of the time.
        settings = SemanticSettings(coarsest=16 if recipe.augmentation.flip_vertical else 32, crop=crop)
        return replace(recipe, settings=asdict(settings))

    @staticmethod
    def head(config: Config, settings: SemanticSettings, backbone: nets.Network) -> Head:
        return DenseHead(config, backbone, settings.coarsest, [0.0, *[FIRST_ODDS] * (len(config.names) - 1)])

    @property
    def background(self) -> str:
        return self.config.names[0]

    def values(self, sample: Sample) -> list[int]:
        names = self.config.names
        return [names.index(one.label) if one.label in names else UNKNOWN for one in sample.instances]

    def targets(self, samples: Sequence[Sample], placements: Sequence[Placement], warp: Warp) -> dict[str, np.ndarray]:
        return {"classes": self.label_images(samples, placements, warp)}

    def loss(self, maps: Sequence[Tensor], targets: Mapping[str, Tensor]) -> Tensor:
        """Dice over the batch goes by area, as the metric does. Dice image by image keeps a thin crack in sight."""
        logs = pixels_of(torch, maps).flatten(2).log_softmax(1)
        classes = targets["classes"].flatten(1)[:, None]
        wanted, known = (
            (classes == torch.arange(logs.shape[1], device=logs.device)[:, None]).float(),
            classes != UNKNOWN,
        )
        cross_entropy = -(logs * wanted).sum() / known.sum().clamp(min=1)
        found, wanted = logs[:, 1:].exp() * known, wanted[:, 1:]
        shared, labelled = (found * wanted).sum(2), wanted.sum(2)
        sizes, present = found.sum(2) + labelled, labelled > 0
        by_batch = dice_loss(shared.sum(0), sizes.sum(0))[present.any(0)]
        by_image = dice_loss(shared, sizes)[present]
        return cross_entropy + sum(part.sum() / max(len(part), 1) for part in (by_batch, by_image)) / 2


def _classes(sample: Sample, width: int, height: int) -> dict[str, Region]:
    regions = list(zip(sample.objects, regions_of(sample.objects, width, height), strict=True))
    return {name: Region.union(region for one, region in regions if one.label == name) for name in set(sample.classes)}


def _pieces(region: Region) -> np.ndarray:
    """Rows with the area and the perimeter of some of its connected pieces, and for how many each stands."""
    pieces = list(region.pieces())
    step = 1 + len(pieces) // _MEASURED
    return np.array([(one.area, perimeter(one.bitmap()), step) for one in pieces[::step]] or [(1, 2, 1)]).T


def _thickness(pieces: np.ndarray, share: float) -> float:
    """Twice the area over the perimeter, which is a ribbon's width. A long crack weighs much, and a speck little."""
    areas, perimeters, counts = pieces
    return float(np.quantile(2 * areas / perimeters, share, weights=perimeters * counts, method="inverted_cdf"))
