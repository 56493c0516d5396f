"""Puts weights that were saved from timm's, torchvision's or our own definition of a network into ours.

Layers are matched by name. Each family of networks says what the other two call its layers, and every pair must agree
in shape.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import cast

import torch
from torch import Tensor, nn

from convolva.nets.network import Network
from convolva.nets.sizes import Size
from convolva.nets.weights import Keys

SavedLayer = dict[str, Tensor]  # weight, bias, running_mean, ...

KeyMap = Callable[[Network], Mapping[nn.Module, str]]  # another library's name for each layer that has weights


class MismatchError(Exception):
    """The weights are for another network."""


def conv_and_norm(block: nn.Module, conv: str, norm: str) -> dict[nn.Module, str]:
    """A `ConvBlock`'s part of a key map."""
    return {block.get_submodule("conv"): conv, block.get_submodule("norm"): norm}


def load(
    network: Network,
    tensors: dict[str, Tensor],
    classes: int | None,
    key_maps: Mapping[Keys, KeyMap],
    keys: Keys | None = None,
) -> None:
    """Fill a network that is on the meta device. The file's classifier is kept unless it has other than `classes`."""
    ours = {module: name for name, module in network.named_modules() if hasattr(module, "weight")}
    namings = {"convolva": ours, **{library: key_map(network) for library, key_map in key_maps.items()}}
    theirs = _layers(tensors)
    likeliest = max(namings.values(), key=lambda names: len(theirs.keys() & names.values()))
    naming = namings.get(keys, likeliest) if keys else likeliest
    if missing := [name for name in naming.values() if name not in theirs]:
        raise MismatchError(f"it has no layer {missing[0]}, and its own are named like {next(iter(theirs), 'nothing')}")
    if extra := [name for name in theirs if name not in naming.values()]:
        raise MismatchError(f"its {extra[0]} is not a layer of this network")

    state: dict[str, Tensor] = {}
    first = next(iter(ours))
    for module, name in ours.items():
        layer = theirs[source := naming[module]]
        if module is network.classifier:
            saved = len(layer["weight"])
            module = nn.Linear(module.in_features, classes or saved, bias=module.bias is not None, device="meta")
            network.classifier = module
            if classes not in (None, saved):
                layer = _fresh(module)
        elif module is first and isinstance(module, nn.Conv2d):
            layer["weight"] = _for_channels(layer["weight"], module.in_channels)
        elif name == "pool.dense.1":
            layer["weight"] = _for_grid(layer["weight"], cast(Size, network.pool.get_submodule("grid").output_size))
        state |= {f"{name}.{key}": value for key, value in _fitted(layer, module, source).items()}
    network.load_state_dict(state, assign=True)


def _layers(tensors: dict[str, Tensor]) -> dict[str, SavedLayer]:
    layers: dict[str, SavedLayer] = defaultdict(dict)
    for key, tensor in tensors.items():
        name, _, part = key.rpartition(".")
        if part in ("gamma", "layer_scale"):  # a layer of its own to us, and a parameter of its block to the others
            name, part, tensor = key, "weight", tensor.flatten()
        layers[name][part] = tensor
    for name, layer in layers.items():
        if "weight" not in layer:
            raise MismatchError(f"its {name or next(iter(layer))} is not a layer of this network")
    if any(".block." in name for name in layers):
        # torchvision's MobileNet v3 adds 1e-3 to each variance, where ours adds 1e-5.
        for layer in layers.values():
            if "running_var" in layer:
                layer["running_var"] = layer["running_var"].float() + (1e-3 - 1e-5)
    return dict(layers)


def _fitted(layer: SavedLayer, module: nn.Module, source: str) -> SavedLayer:
    """`layer` in the shapes and types of `module`. A dense layer may have been saved as a convolution."""
    wanted = module.state_dict()
    if "num_batches_tracked" in wanted:
        layer.setdefault("num_batches_tracked", torch.tensor(0))
    if layer.keys() != wanted.keys():
        raise MismatchError(f"its {source} has {', '.join(layer)}, where the network has {', '.join(wanted)}")
    if isinstance(module, nn.Linear) and layer["weight"].ndim == 4:
        layer["weight"] = layer["weight"].flatten(1)
    for key, tensor in layer.items():
        if tensor.shape != wanted[key].shape:
            raise MismatchError(
                f"its {source}.{key} is {list(tensor.shape)}, where the network has {list(wanted[key].shape)}"
            )
    # Copied, because a safetensors file is mapped into memory and may be replaced while the network lives.
    return {key: tensor.to(wanted[key].dtype, copy=True) for key, tensor in layer.items()}


def _fresh(classifier: nn.Linear) -> SavedLayer:
    layer = nn.Linear(classifier.in_features, classifier.out_features, bias=classifier.bias is not None)
    return dict(layer.state_dict())


def _for_channels(weight: Tensor, channels: int) -> Tensor:
    """First-layer filters that answer a grey image in `channels` channels as the saved ones answer it in theirs."""
    if weight.ndim != 4 or weight.shape[1] == channels:
        return weight
    return weight.float().sum(1, keepdim=True).repeat(1, channels, 1, 1) / channels


def _for_grid(weight: Tensor, grid: Size) -> Tensor:
    """VGG's first dense layer for a map smaller than 7x7: the same as stretching that map to 7x7 first."""
    cells = grid[0] * grid[1]
    if cells == 49 or weight[0].numel() != 512 * 49:
        return weight
    stretch = nn.functional.adaptive_avg_pool2d(torch.eye(cells).view(cells, *grid), 7).flatten(1)
    return (weight.float().reshape(-1, 49) @ stretch.T).view(len(weight), -1)
