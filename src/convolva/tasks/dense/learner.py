"""What the tasks that answer for every pixel share in learning: crops, and label images that follow their pixels."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from convolva.data.outlines import UNKNOWN, painted
from convolva.data.regions import LabelImage
from convolva.tasks.config import Config
from convolva.tasks.dense.settings import DenseSettings
from convolva.tasks.learner import Learner
from convolva.tasks.spatial.crops import cropped

if TYPE_CHECKING:
    from torch import Tensor

    from convolva.data.augment import Warp
    from convolva.data.records import Dataset, Instance, Sample
    from convolva.data.resize import Placement
    from convolva.tasks.recipe import Recipe

Settings = TypeVar("Settings", bound=DenseSettings)


class DenseLearner(Learner[Settings]):
    renewed = ("crop",)
    small_backbone = "resnet18"
    mosaic = True

    def __init__(self, config: Config, recipe: Recipe, dataset: Dataset) -> None:
        super().__init__(config, recipe, dataset)
        self._labels: dict[Sample, LabelImage] = {}

    @abstractmethod
    def values(self, sample: Sample) -> list[int]:
        """What each of its instances is in its label image."""

    @property
    def window(self) -> tuple[int, int] | None:
        return (self.settings.crop[0], self.settings.crop[1]) if self.settings.crop else None

    def crop(self, samples: Sequence[Sample], placements: Sequence[Placement], warp: Warp, seed: Sequence[int]) -> Warp:
        if not self.config.resize.tiled:
            return warp
        return cropped(warp, self.window or warp.out_size, samples, placements, seed)

    def classified(self, sample: Sample) -> Sequence[Instance]:
        """With one class there is no other that a flip could turn it into."""
        return sample.objects if len(set(self.config.names) - {self.background}) > 1 else ()

    @property
    def background(self) -> str | None:
        """The name for what is not labelled, if it has one."""
        return None

    def label_images(self, samples: Sequence[Sample], placements: Sequence[Placement], warp: Warp) -> np.ndarray:
        """(images, height, width), moved as the pixels were. What lies beyond an image is unknown."""
        batch = []
        for sample, placement, matrix in zip(samples, placements, warp.matrices, strict=True):
            labels = self._label_image(sample, placement)
            shrunk = np.diag([placement.width / labels.width, placement.height / labels.height, 1])
            batch.append(
                labels.warped(matrix @ np.vstack([placement.matrix, (0, 0, 1)]) @ shrunk, warp.out_size, UNKNOWN)
            )
        return np.stack(batch)

    def _label_image(self, sample: Sample, placement: Placement) -> LabelImage:
        """At the original's size, or at twice the network's scale if that is much less."""
        if sample not in self._labels:
            canvas = painted(sample, self.values(sample), placement.width, placement.height)
            if (step := placement.width // (2 * placement.inner_width)) > 1:
                rows, columns = (_evenly(side, max(side // step, 1)) for side in canvas.shape)
                canvas = canvas[rows[:, None], columns]
            self._labels[sample] = LabelImage.of(canvas)
        return self._labels[sample]


def _evenly(length: int, count: int) -> np.ndarray:
    return ((np.arange(count) + 0.5) * length / count).astype(int)


def dice_loss(shared: Tensor, sizes: Tensor) -> Tensor:
    """From the soft area that a prediction shares with its label, and the sum of their areas."""
    return 1 - (2 * shared + 1) / (sizes + 1)
