"""U-Net (Ronneberger and others, 2015), as it is usually built today: padded, with a norm after each convolution."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from convolva.nets.blocks import GlobalAveragePool
from convolva.nets.network import Network, Shape

WIDTHS = 32, 64, 128, 256, 512
_GROUPS = 8


def _twice(inputs: int, outputs: int, group: bool) -> list[nn.Module]:
    def unit(channels: int) -> tuple[nn.Module, ...]:
        norm = nn.GroupNorm(_GROUPS, outputs) if group else nn.BatchNorm2d(outputs)
        return nn.Conv2d(channels, outputs, 3, padding=1, bias=False), norm, nn.ReLU()

    return [*unit(inputs), *unit(outputs)]


def contracting_path(channels: int, group: bool = False) -> nn.Sequential:
    """A stage for each resolution, from the input's own down to a sixteenth."""
    first, *others = map(_twice, (channels, *WIDTHS), WIDTHS, [group] * len(WIDTHS))
    return nn.Sequential(nn.Sequential(*first), *(nn.Sequential(nn.MaxPool2d(2), *layers) for layers in others))


class ExpandingPath(nn.Module):
    """From the maps of the contracting path, finest first, back to the finest.

    Each step doubles the coarser map, stacks the skip connection on it, and convolves twice.
    """

    def __init__(self, bilinear: bool = False, group: bool = False) -> None:
        super().__init__()
        narrow = WIDTHS[-2::-1]
        self.enlarge = nn.ModuleList(
            nn.Upsample(scale_factor=2, mode="bilinear") if bilinear else nn.ConvTranspose2d(2 * width, width, 2, 2)
            for width in narrow
        )
        self.blend = nn.ModuleList(nn.Sequential(*_twice((2 + bilinear) * width, width, group)) for width in narrow)

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        x, *skips = reversed(maps)
        for skip, enlarge, blend in zip(skips, self.enlarge, self.blend, strict=True):
            x = enlarge(x)
            if x.shape[2:] != skip.shape[2:]:  # pooling has dropped an odd row or column
                x = functional.pad(x, (0, skip.shape[3] - x.shape[3], 0, skip.shape[2] - x.shape[2]))
            x = blend(torch.cat([skip, x], 1))
        return x


class UNet(nn.Module):
    """Class logits for every pixel.

        logits = UNet(classes=2)(torch.zeros(1, 3, 256, 256))  # 1 x 2 x 256 x 256

    It has transposed convolutions unless `bilinear`, and batch norm unless `group`.
    """

    def __init__(self, classes: int = 2, channels: int = 3, bilinear: bool = False, group: bool = False) -> None:
        super().__init__()
        self.down, self.up = contracting_path(channels, group), ExpandingPath(bilinear, group)
        self.classifier = nn.Conv2d(WIDTHS[0], classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(self.up([x := stage(x) for stage in self.down]))


def unet(shape: Shape, classes: int) -> Network:
    """As a backbone, which is the contracting path. The segmentation tasks add the expanding path to it."""
    return Network(contracting_path(shape[0]), GlobalAveragePool(), nn.Linear(WIDTHS[-1], classes))


def whole(shape: Shape, classes: int) -> UNet:
    return UNet(classes, shape[0])
