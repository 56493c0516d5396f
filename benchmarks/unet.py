"""The usual U-Net, for `steps.py`: `unet`, or with options such as `unet-bilinear-group`."""

import torch
from torch import nn
from torch.nn import functional

WIDTHS = 32, 64, 128, 256, 512


class UNet(nn.Module):
    """With transposed convolutions unless `bilinear`, and with batch norm unless `group`."""

    def __init__(self, classes=10, bilinear=False, group=False):
        super().__init__()

        def unit(inputs, outputs):
            norm = nn.GroupNorm(8, outputs) if group else nn.BatchNorm2d(outputs)
            return nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), norm, nn.ReLU(inplace=True)

        def block(inputs, outputs):
            return nn.Sequential(*unit(inputs, outputs), *unit(outputs, outputs))

        narrow, wide = WIDTHS[-2::-1], WIDTHS[:0:-1]
        self.down = nn.ModuleList(map(block, (3, *WIDTHS), WIDTHS))
        self.enlarge = nn.ModuleList(
            nn.Upsample(scale_factor=2, mode="bilinear") if bilinear else nn.ConvTranspose2d(inputs, outputs, 2, 2)
            for inputs, outputs in zip(wide, narrow, strict=True)
        )
        self.up = nn.ModuleList(block((3 if bilinear else 2) * width, width) for width in narrow)
        self.head = nn.Conv2d(WIDTHS[0], classes, 1)

    def forward(self, x):
        skips = []
        for block in self.down[:-1]:
            skips.append(block(x))
            x = functional.max_pool2d(skips[-1], 2)
        x = self.down[-1](x)
        for enlarge, block in zip(self.enlarge, self.up, strict=True):
            x = block(torch.cat([skips.pop(), enlarge(x)], 1))
        return self.head(x)
