"""Networks by name, by a line of layers, or from blocks.

    net = convolva.nets.create("resnet18", classes=10, pretrained=True)
    net.stages, net.pool, net.classifier

The catalogue imports no torch; everything that does is imported on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from convolva.nets.catalogue import NAMES, Description, describe, weights_for
from convolva.nets.imagenet import imagenet_classes
from convolva.nets.weights import Weights

if TYPE_CHECKING:
    from convolva.nets.blocks import (
        BasicBlock,
        Bottleneck,
        ConvBlock,
        ConvNeXtBlock,
        GlobalAveragePool,
        Inception,
        InvertedResidual,
        Residual,
        Separable,
        SqueezeExcite,
        StochasticDepth,
        VGGBlock,
    )
    from convolva.nets.factory import create, outline
    from convolva.nets.initialisation import initialise
    from convolva.nets.network import FeatureMap, Network
    from convolva.nets.unet import UNet

__all__ = [
    "NAMES",
    "BasicBlock",
    "Bottleneck",
    "ConvBlock",
    "ConvNeXtBlock",
    "Description",
    "FeatureMap",
    "GlobalAveragePool",
    "Inception",
    "InvertedResidual",
    "Network",
    "Residual",
    "Separable",
    "SqueezeExcite",
    "StochasticDepth",
    "UNet",
    "VGGBlock",
    "Weights",
    "create",
    "describe",
    "imagenet_classes",
    "initialise",
    "outline",
    "weights_for",
]

_MODULES = {
    "create": "factory",
    "outline": "factory",
    "initialise": "initialisation",
    "FeatureMap": "network",
    "Network": "network",
    "UNet": "unet",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES.get(name, 'blocks')}"), name)
