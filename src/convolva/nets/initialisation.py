"""Starting weights from which a network learns, whatever its depth and activation."""

from __future__ import annotations

from itertools import pairwise

import torch
from torch import nn

from convolva.nets.blocks import InvertedResidual, LayerScale, Residual, Separable
from convolva.nets.network import Network

_SIGMOID_GAIN = 4.0  # the inverse of a sigmoid's slope at zero
_BRANCH_SCALE = 0.25  # small, so that a deep residual network starts close to a shallow one
# A ReLU that cuts a normalised signal in the middle, and the batch norm that scales the rest up again, multiply the
# gradient by 1.2 (Yang and others, 2019). Over MobileNet v1's 27 layers, which have no shortcut, that drowns what
# the first ones should learn. A ReLU that starts with most of its input above zero is nearly linear, and does not.
_SEPARABLE_BIAS = 1.5


@torch.no_grad()
def initialise(network: nn.Module) -> None:
    """Draw new weights that keep the signal's variance from layer to layer (He and others, 2015)."""
    for module in network.modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d | nn.LayerNorm):
            module.reset_parameters()
        elif isinstance(module, LayerScale):
            module.weight.fill_(_BRANCH_SCALE)
        elif isinstance(module, nn.Conv2d | nn.Linear):
            _draw(module, 2**0.5)
    if isinstance(network, Network):
        _draw(network.classifier, 0.5)
    _compensate_sigmoids(network)
    for module in network.modules():
        if isinstance(module, Residual) or (isinstance(module, InvertedResidual) and module.adds_input):
            for norm in _norms(module.body)[-1:]:
                norm.weight.fill_(_BRANCH_SCALE)
        elif isinstance(module, Separable):
            for norm in _norms(module):
                norm.bias.fill_(_SEPARABLE_BIAS)


def _norms(module: nn.Module) -> list[nn.BatchNorm2d]:
    return [part for part in module.modules() if isinstance(part, nn.BatchNorm2d)]


def _draw(layer: nn.Conv2d | nn.Linear, gain: float) -> None:
    bound = gain * (3 / layer.weight[0].numel()) ** 0.5
    layer.weight.uniform_(-bound, bound)
    if layer.bias is not None:
        layer.bias.zero_()


def _compensate_sigmoids(network: nn.Module) -> None:
    """A sigmoid quarters the signal and adds a half. Undo both in the next layer, or LeNet idles for epochs."""
    kinds = nn.Conv2d | nn.Linear | nn.Sigmoid | nn.BatchNorm1d | nn.BatchNorm2d
    gates = {getattr(module, "gate", None) for module in network.modules()}
    chain = [module for module in network.modules() if isinstance(module, kinds) and module not in gates]
    for before, layer in pairwise(chain):
        if isinstance(before, nn.Sigmoid) and isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
            _draw(layer, _SIGMOID_GAIN)
            layer.bias.copy_(-0.5 * layer.weight.flatten(1).sum(1))
