"""The blocks that the built-in networks are made of. All are plain PyTorch modules.

net = nn.Sequential(ConvBlock(3, 32), BasicBlock(32, 64, stride=2), Separable(64, 128), GlobalAveragePool())
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable

import torch
from torch import Tensor, nn

ActivationLayer = Callable[[], nn.Module]

LAYER_NORM_EPS = 1e-6  # ConvNeXt's


def named(**layers: nn.Module | None) -> OrderedDict[str, nn.Module]:
    """The contents of an `nn.Sequential`, without the layers that are None."""
    return OrderedDict((name, layer) for name, layer in layers.items() if layer is not None)


class ConvBlock(nn.Sequential):
    """Convolution, batch norm, activation. It pads to keep the size. With the norm, a bias is optional."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: int = 3,
        stride: int = 1,
        *,
        groups: int = 1,
        norm: bool = True,
        bias: bool = False,
        activation: ActivationLayer | None = nn.ReLU,
    ) -> None:
        super().__init__(
            named(
                conv=nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=bias or not norm),
                norm=nn.BatchNorm2d(outputs) if norm else None,
                act=activation() if activation else None,
            )
        )


class GlobalAveragePool(nn.Module):
    """The mean of each channel: (n, c, h, w) to (n, c)."""

    def forward(self, x: Tensor) -> Tensor:
        return x.mean((2, 3))


class VGGBlock(nn.Sequential):
    """Several 3x3 convolutions, then a 2x2 max pool."""

    def __init__(self, inputs: int, outputs: int, convolutions: int = 2, *, norm: bool = False) -> None:
        layers = [
            ConvBlock(outputs if index else inputs, outputs, norm=norm, bias=True) for index in range(convolutions)
        ]
        super().__init__(*layers, nn.MaxPool2d(2))


class SqueezeExcite(nn.Module):
    """Scales each channel by a gate that a small network computes from the means of all channels."""

    def __init__(self, channels: int, hidden: int | None = None, gate: ActivationLayer = nn.Sigmoid) -> None:
        super().__init__()
        hidden = hidden or max(1, channels // 16)
        self.squeeze = nn.AdaptiveAvgPool2d(1)
        self.reduce = nn.Conv2d(channels, hidden, 1)
        self.act = nn.ReLU()
        self.expand = nn.Conv2d(hidden, channels, 1)
        self.gate = gate()

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gate(self.expand(self.act(self.reduce(self.squeeze(x)))))


class Residual(nn.Module):
    """`activation(body(x) + shortcut(x))`. The shortcut is the identity unless one is given."""

    def __init__(
        self, body: nn.Module, shortcut: nn.Module | None = None, activation: ActivationLayer | None = nn.ReLU
    ) -> None:
        super().__init__()
        self.body = body
        self.shortcut = nn.Identity() if shortcut is None else shortcut
        self.act = activation() if activation else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.body(x) + self.shortcut(x))


def _projection(inputs: int, outputs: int, stride: int) -> nn.Module | None:
    """The shortcut of a block that changes the shape."""
    return ConvBlock(inputs, outputs, 1, stride, activation=None) if stride != 1 or inputs != outputs else None


class BasicBlock(Residual):
    """Two 3x3 convolutions and a shortcut, as in ResNet-18 and ResNet-34."""

    def __init__(self, inputs: int, outputs: int, stride: int = 1, *, excite: bool = False) -> None:
        body = named(
            first=ConvBlock(inputs, outputs, 3, stride),
            second=ConvBlock(outputs, outputs, 3, activation=None),
            excite=SqueezeExcite(outputs) if excite else None,
        )
        super().__init__(nn.Sequential(body), _projection(inputs, outputs, stride))


class Bottleneck(Residual):
    """A 3x3 convolution on a quarter of the channels, between two 1x1s, as in ResNet-50 and deeper."""

    def __init__(self, inputs: int, outputs: int, stride: int = 1, *, excite: bool = False) -> None:
        width = max(1, outputs // 4)
        body = named(
            reduce=ConvBlock(inputs, width, 1),
            spatial=ConvBlock(width, width, 3, stride),
            expand=ConvBlock(width, outputs, 1, activation=None),
            excite=SqueezeExcite(outputs) if excite else None,
        )
        super().__init__(nn.Sequential(body), _projection(inputs, outputs, stride))


class Inception(nn.Module):
    """Four branches side by side, their outputs stacked. The widths come in the order of GoogLeNet's table."""

    def __init__(
        self,
        inputs: int,
        ones: int,
        reduce3: int,
        threes: int,
        reduce5: int,
        fives: int,
        pooled: int,
        *,
        norm: bool = False,
    ) -> None:
        super().__init__()
        self.outputs = ones + threes + fives + pooled
        self.one = ConvBlock(inputs, ones, 1, norm=norm)
        self.three = nn.Sequential(ConvBlock(inputs, reduce3, 1, norm=norm), ConvBlock(reduce3, threes, 3, norm=norm))
        self.five = nn.Sequential(ConvBlock(inputs, reduce5, 1, norm=norm), ConvBlock(reduce5, fives, 5, norm=norm))
        self.pool = nn.Sequential(nn.MaxPool2d(3, 1, 1), ConvBlock(inputs, pooled, 1, norm=norm))

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.one(x), self.three(x), self.five(x), self.pool(x)], 1)


class Separable(nn.Sequential):
    """A depthwise convolution, which filters each channel alone, then a 1x1 that mixes the channels."""

    def __init__(
        self, inputs: int, outputs: int, kernel: int = 3, stride: int = 1, *, activation: ActivationLayer = nn.ReLU
    ) -> None:
        super().__init__(
            named(
                depthwise=ConvBlock(inputs, inputs, kernel, stride, groups=inputs, activation=activation),
                pointwise=ConvBlock(inputs, outputs, 1, activation=activation),
            )
        )


class InvertedResidual(nn.Module):
    """Widen to `hidden` channels, filter depthwise, narrow again without an activation (MobileNet v2 and v3).

    The input is added where its shape allows. `squeezed` is the width of a squeeze-and-excitation, if there is one.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        hidden: int,
        kernel: int = 3,
        stride: int = 1,
        *,
        squeezed: int = 0,
        activation: ActivationLayer = nn.ReLU6,
    ) -> None:
        super().__init__()
        self.adds_input = stride == 1 and inputs == outputs
        self.body = nn.Sequential(
            named(
                expand=ConvBlock(inputs, hidden, 1, activation=activation) if hidden != inputs else None,
                depthwise=ConvBlock(hidden, hidden, kernel, stride, groups=hidden, activation=activation),
                excite=SqueezeExcite(hidden, squeezed, nn.Hardsigmoid) if squeezed else None,
                project=ConvBlock(hidden, outputs, 1, activation=None),
            )
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x) + x if self.adds_input else self.body(x)


class ChannelNorm(nn.LayerNorm):
    """Layer norm over the channels of each pixel of (n, c, h, w)."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, LAYER_NORM_EPS)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class LayerScale(nn.Module):
    """A learned factor for each entry of the last axis (Touvron and others, 2021)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight


class StochasticDepth(nn.Module):
    """In training, drops a branch for each image with probability `p`, or scales it up (Huang and others, 2016)."""

    def __init__(self, p: float) -> None:
        super().__init__()
        self.p = p

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or not self.p:
            return x
        return x * nn.functional.dropout(torch.ones(len(x), 1, 1, 1, dtype=x.dtype, device=x.device), self.p)


class ConvNeXtBlock(nn.Module):
    """A 7x7 depthwise convolution, a layer norm and two dense layers on each pixel, added to the input."""

    def __init__(self, channels: int, drop_rate: float = 0.0) -> None:
        super().__init__()
        self.depthwise = nn.Conv2d(channels, channels, 7, padding=3, groups=channels)
        self.norm = nn.LayerNorm(channels, LAYER_NORM_EPS)
        self.expand = nn.Linear(channels, 4 * channels)
        self.act = nn.GELU()
        self.project = nn.Linear(4 * channels, channels)
        self.scale = LayerScale(channels)
        self.drop = StochasticDepth(drop_rate)

    def forward(self, x: Tensor) -> Tensor:
        pixels = self.norm(self.depthwise(x).permute(0, 2, 3, 1))
        pixels = self.scale(self.project(self.act(self.expand(pixels))))
        return self.drop(pixels.permute(0, 3, 1, 2)) + x


def dense_layers(
    inputs: int, *widths: int, activation: ActivationLayer = nn.ReLU, dropout: float = 0.0
) -> list[nn.Module]:
    """Flatten, then a hidden dense layer of each width."""
    layers: list[nn.Module] = [nn.Flatten()]
    for width in widths:
        layers += [nn.Linear(inputs, width), activation(), *([nn.Dropout(dropout)] if dropout else [])]
        inputs = width
    return layers
