"""From a backbone's maps back up to a map at the input's size: the expanding half of a U-Net."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from convolva import nets
from convolva.errors import InputError
from convolva.nets.blocks import ConvBlock
from convolva.nets.unet import ExpandingPath
from convolva.tasks.config import Config
from convolva.tasks.network import Head
from convolva.tasks.spatial.heads import quiet, tapped_maps

WIDTHS = {1: 16, 2: 32, 4: 64, 8: 64, 16: 128, 32: 128}  # by stride. The fine maps are where the time goes.
# Of the last features. A few hundred steps move a weight too little to make a logit sure, and doubt blurs an outline.
LOUDNESS = 4.0


class LightExpandingPath(nn.Module):
    """Skip connections are narrowed and added, not stacked, and a step has one convolution, which is far less work."""

    def __init__(self, maps: Sequence[nets.FeatureMap]) -> None:
        super().__init__()
        widths = [WIDTHS[one.stride] for one in maps]
        self.laterals = nn.ModuleList(
            ConvBlock(one.channels, width, 1, activation=None) for one, width in zip(maps, widths, strict=True)
        )
        self.enlarge = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(wide, narrow, 1, bias=False) if wide != narrow else nn.Identity(),
                nn.Upsample(scale_factor=coarse.stride // fine.stride, mode="bilinear"),
            )
            for fine, coarse, narrow, wide in zip(maps, maps[1:], widths, widths[1:], strict=False)
        )
        self.blends = nn.ModuleList(ConvBlock(width, width) for width in widths)
        nn.init.constant_(self.blends.get_parameter("0.norm.weight"), LOUDNESS)

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        x = self.blends[-1](self.laterals[-1](maps[-1]))
        for level in reversed(range(len(maps) - 1)):
            x = self.blends[level](self.laterals[level](maps[level]) + self.enlarge[level](x))
        return x


class DenseHead(Head):
    """A channel for each of `bias`, which it starts at. Its two outputs add up to one map: see `pixels_of`.

    The first is the finest map's answer, resized. The second corrects each pixel within a cell of that map, which
    keeps a line that is one pixel wide. So nothing with many channels runs at the input's size.
    """

    def __init__(self, config: Config, backbone: nets.Network, coarsest: int, bias: Sequence[float]) -> None:
        super().__init__()
        own_path = nets.describe(config.network) == nets.describe("unet")
        maps = tapped_maps(config, backbone, [stride for stride in WIDTHS if own_path or stride <= coarsest])
        _, height, width = config.shape
        if any(
            (one.height * one.stride, one.width * one.stride) != (height, width) or one.stride not in WIDTHS
            for one in maps
        ):
            raise InputError(
                f"The maps of {config.network!r} are not exact halves of its input, so they cannot give every pixel an "
                f"answer. Give the task {config.task} a network with padded convolutions, such as resnet18 or unet."
            )
        self.taps, finest = tuple(one.stage for one in maps), maps[0]
        self.path = ExpandingPath() if own_path else LightExpandingPath(maps)
        channels = finest.channels if own_path else WIDTHS[finest.stride]
        self.smooth = nn.Sequential(
            quiet(nn.Conv2d(channels, len(bias), 1)), nn.Upsample(scale_factor=finest.stride, mode="bilinear")
        )
        self.detail = quiet(nn.Conv2d(channels, len(bias) * finest.stride**2, 1), spread=0)
        with torch.no_grad():
            self.smooth.get_parameter("0.bias").copy_(torch.tensor(bias))

    def forward(self, *maps: Tensor) -> tuple[Tensor, Tensor]:
        x = self.path(maps)
        return self.smooth(x), self.detail(x)

    def slow(self) -> Iterable[nn.Parameter]:
        """Or else the corrections take over the answer, and outlines turn into steps."""
        return self.detail.parameters()
