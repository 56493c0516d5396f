"""From a name or a line of layers to a network."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from importlib import import_module
from os import PathLike
from types import ModuleType

import torch
from torch import nn

from convolva.errors import InputError
from convolva.host.memory import require
from convolva.nets.catalogue import Description, describe, weights_for
from convolva.nets.files import fetch, read_tensors
from convolva.nets.initialisation import initialise
from convolva.nets.line import as_written, from_line
from convolva.nets.loading import KeyMap, MismatchError, load
from convolva.nets.network import Network, Shape
from convolva.nets.weights import Keys, Weights

MAX_PARAMETERS = 1_000_000_000


def create(
    network: str,
    classes: int | None = None,
    channels: int | None = None,
    size: int | tuple[int, int] | None = None,
    pretrained: bool = False,
    *,
    weights: Weights | str | PathLike[str] | None = None,
) -> Network:
    """Build a built-in network, `timm:NAME` or a line of layers. Settings left out are the network's usual ones.

        net = create("resnet18", classes=10, pretrained=True)
        net = create("vgg16", weights="vgg16.pth")
        net = create("conv 64 5x5 pad=2, relu, maxpool 2, gap, dense 10")

    `weights` is a `Weights` record, or the path of a safetensors file or a state dict, and implies `pretrained`. The
    saved classifier is kept if it has the right number of classes; otherwise the classifier alone is new.
    """
    description = describe(network)
    shape = _shape(description, classes, channels, size)
    if not isinstance(weights, Weights) and (pretrained or weights is not None):
        weights = weights_for(network, weights)
    if weights is not None:
        return _with_weights(network, description, shape, classes, weights)
    if description.kind == "timm":
        from convolva.nets.timm_adapter import from_timm

        return from_timm(description.definition, shape, classes, None)
    net = _empty(description, shape, classes)
    if (count := sum(parameter.numel() for parameter in net.parameters())) > MAX_PARAMETERS:
        raise InputError(
            f"At {shape[1]}x{shape[2]} pixels this network has {count:,} parameters, over the limit of "
            f"{MAX_PARAMETERS:,}. Use a smaller size, or pool before the dense layers."
        )
    require(4 * count, f"A network of {count:,} parameters")
    # Not `to_empty`, which spends a second importing PyTorch's compiler.
    net.load_state_dict({k: torch.empty(v.shape, dtype=v.dtype) for k, v in net.state_dict().items()}, assign=True)
    initialise(net)
    return net


def _with_weights(
    network: str, description: Description, shape: Shape, classes: int | None, weights: Weights
) -> Network:
    file = fetch(weights)
    try:
        if description.kind == "timm":
            from convolva.nets.timm_adapter import from_timm

            return from_timm(description.definition, shape, classes, file)
        net = _empty(description, shape, classes)
        load(net, read_tensors(file), classes, key_maps(description), weights.keys)
        return net
    except MismatchError as error:
        known = "" if weights.architecture == network else f", {weights.architecture}"
        raise InputError(
            f"{file} does not fit {network}: {error}. Name the network that it was saved from{known}."
        ) from error


def key_maps(description: Description) -> Mapping[Keys, KeyMap]:
    """What other libraries call the layers of a built-in network. Its family's module lists them in `KEYS`."""
    if description.kind != "built-in":
        return {}
    family, function = _family(description)
    return getattr(family, "KEYS", {}).get(function, {})


def _family(description: Description) -> tuple[ModuleType, str]:
    family, function = description.definition.split(".")
    return import_module(f"convolva.nets.{family}"), function


def outline(
    network: str, classes: int | None = None, channels: int | None = None, size: int | tuple[int, int] | None = None
) -> Network:
    """The network on PyTorch's meta device, to be filled by `load_state_dict(state, assign=True)`."""
    description = describe(network)
    if description.kind == "timm":  # finding its stages takes real weights, and some of its buffers are never saved
        return create(network, classes, channels, size)
    return _empty(description, _shape(description, classes, channels, size), classes)


def as_defined(network: str, shape: Shape) -> nn.Module:
    """What a summary describes: timm's own module, a line with nothing added, or a built-in. It holds no weights."""
    description = describe(network)
    if description.kind == "built-in":
        return _empty(replace(description, definition=description.whole or description.definition), shape, None)
    if description.kind == "line":
        with torch.device("meta"):
            return as_written(description.definition, shape)
    from convolva.nets.timm_adapter import timm_model

    with torch.device("meta"):
        return timm_model(description.definition, shape, None)


def _shape(
    description: Description, classes: int | None, channels: int | None, size: int | tuple[int, int] | None
) -> Shape:
    size = description.size if size is None else size
    height, width = size if isinstance(size, tuple | list) else (size, size)
    for name, value in {"classes": classes, "channels": channels, "size": min(height, width)}.items():
        if value is not None and value < 1:
            raise InputError(f"A network's {name} must be at least 1, not {value}.")
    return channels or description.channels, height, width


def _empty(description: Description, shape: Shape, classes: int | None) -> Network:
    """On the meta device, so that no time goes into drawing weights that are about to be replaced."""
    if description.kind == "line":
        with torch.device("meta"):
            return from_line(description.definition, shape, classes)
    build = getattr(*_family(description))
    with torch.device("meta"):
        return build(shape, classes or description.classes, **description.options)
