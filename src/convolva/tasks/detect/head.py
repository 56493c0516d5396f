"""A detector's head for a frozen backbone and few boxes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from torch import Tensor, nn

from convolva import nets
from convolva.tasks.config import Config
from convolva.tasks.detect.decoder import BINS, CLASS_LEVELS
from convolva.tasks.detect.settings import DetectSettings
from convolva.tasks.network import Head
from convolva.tasks.spatial.heads import FeaturePyramidNetwork, Standardiser, quiet, tapped_maps


class FactorisedHead(Head):
    """Whether a cell has an object, and its box, come from a feature pyramid that all the classes train together.

    Its levels share one branch, but for the batch norm, so that objects of every size train it too. Which class it is
    comes from a linear layer on the deepest maps, which a rare class has enough boxes for. The outputs are a map for
    each level, with objectness first and then `BINS` logits for each edge, and the class maps.
    """

    def __init__(self, config: Config, settings: DetectSettings, backbone: nets.Network) -> None:
        super().__init__()
        maps, width = tapped_maps(config, backbone, settings.strides), settings.width
        self.taps = tuple(feature_map.stage for feature_map in maps)
        self.standardiser = Standardiser(maps)
        self.pyramid = FeaturePyramidNetwork([feature_map.channels for feature_map in maps], width)
        self.branch = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.norms = nn.ModuleList(nn.BatchNorm2d(width) for _ in maps)
        self.outputs = quiet(nn.Conv2d(width, 1 + 4 * BINS, 1))
        self.classes = nn.ModuleList(
            quiet(nn.Conv2d(feature_map.channels, len(config.names), 1), spread=0.002)
            for feature_map in (maps * CLASS_LEVELS)[-CLASS_LEVELS:]  # a backbone may have only one
        )

    def forward(self, *maps: Tensor) -> tuple[Tensor, ...]:
        standard = self.standardiser(maps)
        pyramid = zip(self.norms, self.pyramid(standard), strict=True)
        levels = [self.outputs(norm(self.branch(level)).relu()) for norm, level in pyramid]
        deepest = (standard * CLASS_LEVELS)[-CLASS_LEVELS:]
        return *levels, *(layer(one) for layer, one in zip(self.classes, deepest, strict=True))

    def adapt(self, batches: Iterable[Sequence[Tensor]]) -> None:
        self.standardiser.fit(batches)

    def slow(self) -> Iterable[nn.Parameter]:
        return self.classes.parameters()

    def hidden(self) -> Iterable[nn.Parameter]:
        return (weight for part in (self.branch, self.pyramid) for weight in part.parameters() if weight.ndim > 1)
