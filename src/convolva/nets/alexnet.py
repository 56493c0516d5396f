"""AlexNet (Krizhevsky and others, 2012) and ZFNet (Zeiler and Fergus, 2014), without their local normalisation."""

from torch import nn

from convolva.nets.blocks import ConvBlock, dense_layers
from convolva.nets.network import Network, Shape
from convolva.nets.sizes import size_after


def alexnet(shape: Shape, classes: int) -> Network:
    first = [nn.Conv2d(shape[0], 96, 11, stride=4, padding=2), nn.ReLU(), nn.MaxPool2d(3, 2)]
    second = [nn.Conv2d(96, 256, 5, padding=2), nn.ReLU(), nn.MaxPool2d(3, 2)]
    return _finish(first, second, shape, classes)


def zfnet(shape: Shape, classes: int) -> Network:
    """Padded to give the sizes in the paper's figure: 224 pixels become 110, 55, 26, 13 and 6."""
    first = [nn.Conv2d(shape[0], 96, 7, stride=2, padding=1), nn.ReLU(), nn.MaxPool2d(3, 2, padding=1)]
    second = [nn.Conv2d(96, 256, 5, stride=2), nn.ReLU(), nn.MaxPool2d(3, 2, padding=1)]
    return _finish(first, second, shape, classes)


def _finish(first: list[nn.Module], second: list[nn.Module], shape: Shape, classes: int) -> Network:
    third = [ConvBlock(inputs, outputs, norm=False) for inputs, outputs in ((256, 384), (384, 384), (384, 256))]
    stages = [
        nn.Sequential(*first[:-1]),
        nn.Sequential(first[-1], *second[:-1]),
        nn.Sequential(second[-1], *third),
        nn.MaxPool2d(3, 2),
    ]
    height, width = size_after(stages, shape[1:])
    dense = dense_layers(256 * height * width, 4096, 4096, dropout=0.5)
    return Network(stages, nn.Sequential(*dense), nn.Linear(4096, classes))
