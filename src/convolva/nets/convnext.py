"""ConvNeXt (Liu and others, 2022)."""

from functools import partial
from itertools import count
from typing import NamedTuple

from torch import nn

from convolva.nets.blocks import LAYER_NORM_EPS, ChannelNorm, ConvNeXtBlock, GlobalAveragePool, named
from convolva.nets.network import Network, Shape
from convolva.nets.sizes import size_after


def convnext(shape: Shape, classes: int, depths: tuple[int, ...], width: int, drop_rate: float) -> Network:
    """Each stage doubles the `width`. Stochastic depth rises from 0 in the first block to `drop_rate` in the last."""
    rates = (drop_rate * index / (sum(depths) - 1) for index in count())
    stages: list[nn.Module] = []
    for depth in depths:
        if stages:
            entry = named(norm=ChannelNorm(width), conv=nn.Conv2d(width, 2 * width, 2, 2))
            width *= 2
        else:
            entry = named(conv=nn.Conv2d(shape[0], width, 4, 4), norm=ChannelNorm(width))
        stages.append(nn.Sequential(nn.Sequential(entry), *(ConvNeXtBlock(width, next(rates)) for _ in range(depth))))
    size_after(stages, shape[1:])
    pool = nn.Sequential(GlobalAveragePool(), nn.LayerNorm(width, LAYER_NORM_EPS))
    return Network(stages, pool, nn.Linear(width, classes))


class _Naming(NamedTuple):
    """Another library's paths. It counts from 0 the `stage`, the `block`, and the `entry` and `body` of all stages."""

    stem: str
    downsampling: str
    block: str
    parts: tuple[str, ...]  # of a block
    head: tuple[str, str]


def _keys(naming: _Naming, network: Network) -> dict[nn.Module, str]:
    keys = dict(zip((network.pool.get_submodule("1"), network.classifier), naming.head, strict=True))
    for number, stage in enumerate(network.stages):
        entry, *blocks = stage.children()
        place = {"stage": number, "entry": 2 * number, "body": 2 * number + 1}
        path = (naming.downsampling if number else naming.stem).format(**place)
        keys |= {layer: f"{path}.{index}" for index, layer in enumerate(entry.children())}
        for index, block in enumerate(blocks):
            path = naming.block.format(**place, block=index)
            layers = (layer for layer in block.children() if hasattr(layer, "weight"))
            keys |= {layer: f"{path}.{part}" for layer, part in zip(layers, naming.parts, strict=True)}
    return keys


_TIMM = _Naming(
    "stem",
    "stages.{stage}.downsample",
    "stages.{stage}.blocks.{block}",
    ("conv_dw", "norm", "mlp.fc1", "mlp.fc2", "gamma"),
    ("head.norm", "head.fc"),
)
_TORCHVISION = _Naming(
    "features.0",
    "features.{entry}",
    "features.{body}.{block}",
    ("block.0", "block.2", "block.3", "block.5", "layer_scale"),
    ("classifier.0", "classifier.2"),
)

KEYS = {"convnext": {"timm": partial(_keys, _TIMM), "torchvision": partial(_keys, _TORCHVISION)}}
