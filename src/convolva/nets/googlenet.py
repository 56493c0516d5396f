"""GoogLeNet (Szegedy and others, 2015), from the paper's table, without local normalisation or auxiliary heads."""

from torch import nn

from convolva.nets.blocks import ConvBlock, GlobalAveragePool, Inception
from convolva.nets.network import Network, Shape

# 1x1, 3x3 reduce, 3x3, 5x5 reduce, 5x5, pool projection
_STAGES = (
    ((64, 96, 128, 16, 32, 32), (128, 128, 192, 32, 96, 64)),
    (
        (192, 96, 208, 16, 48, 64),
        (160, 112, 224, 24, 64, 64),
        (128, 128, 256, 24, 64, 64),
        (112, 144, 288, 32, 64, 64),
        (256, 160, 320, 32, 128, 128),
    ),
    ((256, 160, 320, 32, 128, 128), (384, 192, 384, 48, 128, 128)),
)


def googlenet(shape: Shape, classes: int) -> Network:
    stages: list[nn.Module] = [
        ConvBlock(shape[0], 64, 7, 2, norm=False),
        nn.Sequential(nn.MaxPool2d(3, 2, 1), ConvBlock(64, 64, 1, norm=False), ConvBlock(64, 192, 3, norm=False)),
    ]
    channels = 192
    for rows in _STAGES:
        stage = nn.Sequential(nn.MaxPool2d(3, 2, 1))
        for widths in rows:
            block = Inception(channels, *widths)
            stage.append(block)
            channels = block.outputs
        stages.append(stage)
    return Network(stages, nn.Sequential(GlobalAveragePool(), nn.Dropout(0.4)), nn.Linear(channels, classes))
