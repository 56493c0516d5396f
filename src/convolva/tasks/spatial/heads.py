"""The heads: maps with a prediction in every cell, or the textbook's single vector."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from convolva import nets
from convolva.errors import InputError
from convolva.host.memory import require
from convolva.nets.blocks import ChannelNorm, ConvBlock, GlobalAveragePool
from convolva.tasks.config import Config
from convolva.tasks.network import Head

_LEAST_VARIANCE = 1e-4  # so that a channel which these images leave dead does not shout at others
FEATURE_DROPOUT = 0.15  # the share of the channels, which keeps a head from learning a few cached views by heart


class FeaturePyramidNetwork(nn.Module):
    """What the coarse maps know flows down into the fine ones. Maps go in and out finest first."""

    def __init__(self, channels: Sequence[int], width: int) -> None:
        super().__init__()
        self.laterals = nn.ModuleList(ConvBlock(count, width, 1, activation=None) for count in channels)
        self.blends = nn.ModuleList(ConvBlock(width, width) for _ in channels)

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        levels: list[Tensor] = []
        for feature_map, lateral, blend in reversed(list(zip(maps, self.laterals, self.blends, strict=True))):
            x = lateral(feature_map)
            if levels:
                x = x + functional.interpolate(levels[0], size=x.shape[-2:], mode="nearest")
            levels.insert(0, blend(x))
        return levels


class Standardiser(nn.Module):
    """Brings each cell of a frozen backbone's maps, and then each channel, to a mean of 0 and a variance of 1.

    A few of ConvNeXt's channels are a hundred times as loud as the rest, and would drown those.
    """

    def __init__(self, maps: Sequence[nets.FeatureMap]) -> None:
        super().__init__()
        self.norms = nn.ModuleList(ChannelNorm(one.channels) for one in maps).requires_grad_(False)
        self.dropout = nn.Dropout2d(FEATURE_DROPOUT, inplace=True)

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        return [self.dropout(norm(one)) for norm, one in zip(self.norms, maps, strict=True)]

    def fit(self, batches: Iterable[Sequence[Tensor]]) -> None:
        """Once. A head that has learned on these statistics keeps them."""
        norms = cast(list[ChannelNorm], list(self.norms))
        if any(norm.bias.any() for norm in norms):
            return
        measured = [[_moments(norm(one)) for norm, one in zip(norms, maps, strict=True)] for maps in batches]
        for norm, *moments in zip(norms, *measured, strict=True):
            mean, square = torch.stack(moments).mean(0)
            norm.weight.copy_((square - mean.square()).clamp(_LEAST_VARIANCE).rsqrt())
            norm.bias.copy_(-mean * norm.weight)


def _moments(maps: Tensor) -> Tensor:
    return torch.stack([maps.float().mean((0, 2, 3)), maps.float().square().mean((0, 2, 3))])


class PyramidHead(Head):
    """Two maps for a pyramid's finest level, or for each: a class branch's logits, and a box branch's numbers.

    The box branch regresses whatever locates the task's things. It starts at zero, and the logits at `bias`.
    """

    def __init__(
        self,
        config: Config,
        backbone: nets.Network,
        *,
        strides: Sequence[int],
        width: int,
        class_outputs: int,
        box_outputs: int,
        every_level: bool = False,
        bias: float = 0,
        standardised: bool = False,
    ) -> None:
        super().__init__()
        maps = tapped_maps(config, backbone, strides)
        levels = range(len(maps) if every_level else 1)
        self.taps = tuple(feature_map.stage for feature_map in maps)
        self.standardiser = Standardiser(maps) if standardised else None
        self.pyramid = FeaturePyramidNetwork([feature_map.channels for feature_map in maps], width)
        # Model folders store the class branches under `what`, and the box branches under `where`.
        self.what = nn.ModuleList(_branch(width, class_outputs, bias) for _ in levels)
        self.where = nn.ModuleList(_branch(width, box_outputs, 0) for _ in levels)

    def forward(self, *maps: Tensor) -> tuple[Tensor, ...]:
        standard = self.standardiser(maps) if self.standardiser else maps
        levels = zip(self.pyramid(standard), self.what, self.where, strict=False)
        return tuple(branch(level) for level, *branches in levels for branch in branches)

    def adapt(self, batches: Iterable[Sequence[Tensor]]) -> None:
        if self.standardiser:
            self.standardiser.fit(batches)


class RegressionHead(Head):
    """The textbook's head: dense layers from the last map to one vector of fractions.

    The map goes in twice: flattened, which keeps where things are, and pooled, which gives what they are wherever
    they lie.
    """

    def __init__(self, config: Config, backbone: nets.Network, outputs: int) -> None:
        super().__init__()
        last = _maps(config, backbone)[-1]
        self.taps = (last.stage,)
        flattened = 16 * last.height * last.width
        require(4 * flattened * 128, f"A dense layer on a map of {last.width}x{last.height} cells")
        # No activation on the map: one step on thousands of positive inputs would switch the hidden units off for good.
        self.where = nn.Sequential(
            ConvBlock(last.channels, 16, 1, activation=None),
            nn.Flatten(),
            nn.Linear(flattened, 128),
            nn.ReLU(),
            quiet(nn.Linear(128, outputs), 0.5),
        )
        self.what = nn.Sequential(
            ConvBlock(last.channels, 128, 1), GlobalAveragePool(), quiet(nn.Linear(128, outputs), 0)
        )

    def forward(self, feature_map: Tensor) -> Tensor:
        return self.where(feature_map) + self.what(feature_map)


def _branch(width: int, outputs: int, bias: float) -> nn.Module:
    return nn.Sequential(ConvBlock(width, width), quiet(nn.Conv2d(width, outputs, 1), bias))


def quiet(layer: nn.Conv2d | nn.Linear, bias: float = 0, spread: float = 0.01) -> nn.Module:
    """A last layer that starts by saying `bias` whatever it sees, so that its first errors spare the backbone."""
    assert layer.bias is not None
    nn.init.normal_(layer.weight, std=spread)
    nn.init.constant_(layer.bias, bias)
    return layer


def _maps(config: Config, backbone: nets.Network) -> tuple[nets.FeatureMap, ...]:
    maps = backbone.feature_maps(config.shape)
    if not maps or not list(backbone.stages.parameters()):
        raise InputError(
            f"The network {config.network!r} has no feature maps, so it cannot say where things are. "
            f"Give the task {config.task} a convolutional network, such as resnet18."
        )
    return maps


def tapped_maps(config: Config, backbone: nets.Network, strides: Sequence[int]) -> list[nets.FeatureMap]:
    """The deepest map at each of the wanted strides, or at the nearest stride that this backbone has."""
    deepest = {feature_map.stride: feature_map for feature_map in _maps(config, backbone)}
    nearest = {min(deepest, key=lambda has: max(has / wanted, wanted / has)) for wanted in strides}
    return [deepest[stride] for stride in sorted(nearest)]
