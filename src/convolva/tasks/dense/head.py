"""From a backbone's maps back up to a map at the input's size: the expanding half of a U-Net."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor, nn

from convolva import nets
from convolva.errors import InputError
from convolva.nets.blocks import ConvBlock
from convolva.nets.unet import ExpandingPath
from convolva.tasks.config import Config
from convolva.tasks.network import Head
from convolva.tasks.spatial.heads import tapped_maps

WIDTHS = {1: 16, 2: 32, 4: 64, 8: 64, 16: 128, 32: 128}  # by stride. The fine maps are where the time goes.


class LightExpandingPath(nn.Module):
    """Skip connections are narrowed and added, not stacked, and a step has one convolution: a fifth of the work."""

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

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        x = self.blends[-1](self.laterals[-1](maps[-1]))
        for level in reversed(range(len(maps) - 1)):
            x = self.blends[level](self.laterals[level](maps[level]) + self.enlarge[level](x))
        return x


class DenseHead(Head):
    """One map with `outputs` channels, which starts at `bias` everywhere.

    The last layer gives each cell of the finest map the values of all its pixels, so nothing wide runs at full size.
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
        self.pixels = nn.Conv2d(finest.channels if own_path else WIDTHS[finest.stride], len(bias) * finest.stride**2, 1)
        assert self.pixels.bias is not None
        nn.init.normal_(self.pixels.weight, std=0.01)
        self.pixels.bias.data.view(len(bias), -1).copy_(self.pixels.bias.new_tensor(bias)[:, None])

    def forward(self, *maps: Tensor) -> Tensor:
        """As cells: `pixels_of` makes it a map of pixels."""
        return self.pixels(self.path(maps))
