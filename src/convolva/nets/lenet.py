"""LeNet (LeCun and others, 1998), in the form that courses teach: sigmoids and average pooling."""

from torch import nn

from convolva.nets.blocks import dense_layers
from convolva.nets.network import Network, Shape
from convolva.nets.sizes import size_after


def lenet(shape: Shape, classes: int) -> Network:
    stages = [
        nn.Sequential(nn.Conv2d(shape[0], 6, 5, padding=2), nn.Sigmoid(), nn.AvgPool2d(2)),
        nn.Sequential(nn.Conv2d(6, 16, 5), nn.Sigmoid(), nn.AvgPool2d(2)),
    ]
    height, width = size_after(stages, shape[1:])
    dense = dense_layers(16 * height * width, 120, 84, activation=nn.Sigmoid)
    return Network(stages, nn.Sequential(*dense), nn.Linear(84, classes))
