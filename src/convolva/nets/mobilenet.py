"""MobileNet v1 (Howard and others, 2017), v2 (Sandler and others, 2018) and v3 (Howard and others, 2019)."""

from torch import nn

from convolva.nets.blocks import ConvBlock, GlobalAveragePool, InvertedResidual, Separable
from convolva.nets.network import Network, Shape

# In each table a row is a stage. Its first block halves the size, except in the first stage, where the stem does.
_V1 = ((64,), (128, 128), (256, 256), (512,) * 6, (1024, 1024))
_V2 = ((16,), (24, 24), (32,) * 3, (64,) * 4 + (96,) * 3, (160,) * 3 + (320,))
_V3_LARGE = (  # outputs, hidden channels, kernel, squeezed channels
    ((16, 16, 3, 0),),
    ((24, 64, 3, 0), (24, 72, 3, 0)),
    ((40, 72, 5, 24), (40, 120, 5, 32), (40, 120, 5, 32)),
    ((80, 240, 3, 0), (80, 200, 3, 0), (80, 184, 3, 0), (80, 184, 3, 0), (112, 480, 3, 120), (112, 672, 3, 168)),
    ((160, 672, 5, 168), (160, 960, 5, 240), (160, 960, 5, 240)),
)


def mobilenet_v1(shape: Shape, classes: int) -> Network:
    stages = _stages(ConvBlock(shape[0], 32, 3, 2, activation=nn.ReLU6))
    channels = 32
    for stage, row in zip(stages, _V1, strict=True):
        for outputs in row:
            stage.append(Separable(channels, outputs, 3, _stride(stage), activation=nn.ReLU6))
            channels = outputs
    return Network(stages, GlobalAveragePool(), nn.Linear(channels, classes))


def mobilenet_v2(shape: Shape, classes: int) -> Network:
    stages = _stages(ConvBlock(shape[0], 32, 3, 2, activation=nn.ReLU6))
    channels = 32
    for stage, row in zip(stages, _V2, strict=True):
        for outputs in row:
            hidden = channels if stage is stages[0] else 6 * channels
            stage.append(InvertedResidual(channels, outputs, hidden, 3, _stride(stage)))
            channels = outputs
    stages[-1].append(ConvBlock(channels, 1280, 1, activation=nn.ReLU6))
    return Network(stages, GlobalAveragePool(), nn.Linear(1280, classes))


def mobilenet_v3_large(shape: Shape, classes: int) -> Network:
    stages = _stages(ConvBlock(shape[0], 16, 3, 2, activation=nn.Hardswish))
    channels = 16
    for index, (stage, row) in enumerate(zip(stages, _V3_LARGE, strict=True)):
        act = nn.ReLU if index < 3 else nn.Hardswish
        for outputs, hidden, kernel, squeezed in row:
            stage.append(
                InvertedResidual(channels, outputs, hidden, kernel, _stride(stage), squeezed=squeezed, activation=act)
            )
            channels = outputs
    stages[-1].append(ConvBlock(channels, 960, 1, activation=nn.Hardswish))
    pool = nn.Sequential(GlobalAveragePool(), nn.Linear(960, 1280), nn.Hardswish())
    return Network(stages, pool, nn.Linear(1280, classes))


def _stages(stem: nn.Module) -> list[nn.Sequential]:
    return [nn.Sequential(stem), *(nn.Sequential() for _ in range(4))]


def _stride(stage: nn.Sequential) -> int:
    return 1 if len(stage) else 2
