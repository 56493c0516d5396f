"""What is known of a network before it is built: its usual input, and its pretrained weights."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from convolva.errors import InputError
from convolva.nets.weights import Weights


@dataclass(frozen=True, slots=True)
class Description:
    """How to build a network, and the input and class count that it has unless told otherwise."""

    kind: Literal["built-in", "timm", "line"]
    definition: str  # a function in this package, timm's name, or the line of layers
    options: Mapping[str, Any] = field(default_factory=dict)
    weights: Weights | None = None
    channels: int = 3
    size: int = 224
    classes: int | None = 1000  # a line of layers gives its own
    whole: str | None = None  # the function for what a summary shows, where the backbone is only a part of that


_HALVES = (0.5, 0.5, 0.5)
_TORCHVISION: dict[str, Any] = {"licence": "bsd-3-clause", "interpolation": "bilinear"}
_VGG_DEPTHS = {f"vgg{depth}{suffix}": depth for suffix in ("", "_bn") for depth in (11, 13, 16, 19)}

# A commit of each repository. The others follow their main branch.
_REVISIONS = {
    "convnext_tiny.in12k_ft_in1k": "aa096f03029c7f0ec052013f64c819b34f8ad790",
    "inception_v3.tv_in1k": "393d84cc85c467d8fbc0dc81a65c04e87a32572c",
    "mobilenetv1_100.ra4_e3600_r224_in1k": "6e88b523abded44469eafcd52f7832d5e0300b1b",
    "mobilenetv2_100.ra_in1k": "5afa12513b048c79b9147a5d210e9bdc50035481",
    "mobilenetv3_large_100.ra_in1k": "96f46a1c52932f27492dff66c72378eb99b443a7",
    "resnet18.tv_in1k": "bbd144b3e5565108aad885f145491d11bc6ce807",
    "resnet34.tv_in1k": "1b7b21cca82ff974d341713f777bf740c2db38c4",
    "resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
    "vgg16.tv_in1k": "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f",
    "vgg19.tv_in1k": "6ee3e2c532177d3b28c99c0eb12b069f160879c7",
}


def _from_timm(architecture: str, repository: str, licence: str = "apache-2.0", **preprocessing: Any) -> Weights:
    return Weights(
        architecture, f"timm/{repository}", licence, _REVISIONS.get(repository), keys="timm", **preprocessing
    )


_WEIGHTS = {
    weights.architecture: weights
    for weights in (
        *(_from_timm(name, f"{name}.tv_in1k", **_TORCHVISION) for name in (*_VGG_DEPTHS, "resnet18", "resnet34")),
        *(_from_timm(name, f"{name}.a1_in1k") for name in ("resnet50", "resnet101", "resnet152", "seresnet50")),
        _from_timm("inception_v3", "inception_v3.tv_in1k", mean=_HALVES, std=_HALVES),
        _from_timm("mobilenet_v1", "mobilenetv1_100.ra4_e3600_r224_in1k", mean=_HALVES, std=_HALVES),
        _from_timm("mobilenet_v2", "mobilenetv2_100.ra_in1k"),
        _from_timm("mobilenet_v3_large", "mobilenetv3_large_100.ra_in1k"),
        _from_timm("convnext_tiny", "convnext_tiny.in12k_ft_in1k"),
    )
}


def _built_in(function: str, **options: Any) -> Description:
    return Description("built-in", function, options)


_NETWORKS = {
    "lenet": Description("built-in", "lenet.lenet", channels=1, size=28, classes=10),
    "alexnet": _built_in("alexnet.alexnet"),
    "zfnet": _built_in("alexnet.zfnet"),
    **{name: _built_in("vgg.vgg", depth=depth, norm=name.endswith("_bn")) for name, depth in _VGG_DEPTHS.items()},
    "googlenet": _built_in("googlenet.googlenet"),
    "inception_v3": Description("timm", "inception_v3", size=299),
    **{f"resnet{depth}": _built_in("resnet.resnet", depth=depth) for depth in (18, 34, 50, 101, 152)},
    "seresnet50": _built_in("resnet.resnet", depth=50, excite=True),
    "mobilenet_v1": _built_in("mobilenet.mobilenet_v1"),
    "mobilenet_v2": _built_in("mobilenet.mobilenet_v2"),
    "mobilenet_v3_large": _built_in("mobilenet.mobilenet_v3_large"),
    "convnext_tiny": _built_in("convnext.convnext", depths=(3, 3, 9, 3), width=96, drop_rate=0.1),
    "unet": Description("built-in", "unet.unet", size=256, classes=2, whole="unet.whole"),
}

NAMES = tuple(_NETWORKS)


def describe(network: str) -> Description:
    """Look up a built-in name, `timm:NAME` or a line of layers. Only `timm:NAME` imports torch.

    describe("resnet18").weights.licence  # "bsd-3-clause"
    """
    text = network.strip()
    if text.lower().startswith("timm:"):
        return _describe_timm(text[len("timm:") :].strip())
    for name, description in _NETWORKS.items():
        if _letters(name) == _letters(text):
            return replace(description, weights=_WEIGHTS.get(name))
    if "," in text or len(text.split()) > 1:
        return Description("line", text, classes=None)
    close = get_close_matches(text.lower(), NAMES, n=1)
    raise InputError(
        f"There is no network called {network!r}.{f' Did you mean {close[0]}?' if close else ''} "
        f'Give one of {", ".join(NAMES)}; or timm:NAME; or a line of layers such as "conv 16 3x3, relu, gap, dense 10".'
    )


def weights_for(network: str, file: str | PathLike[str] | None = None) -> Weights:
    """The network's pretrained weights, or a file in their place, which is taken to share their preprocessing."""
    usual = describe(network).weights
    if file is not None:
        path = Path(file).expanduser()
        own = Weights(network, path.name, file=path)
        return replace(own, interpolation=usual.interpolation, mean=usual.mean, std=usual.std) if usual else own
    if usual is None:
        raise InputError(
            f"{network} has no pretrained weights. Train it from scratch (--transfer none), or pass weights of "
            "your own with --weights FILE (weights=FILE in Python)."
        )
    return usual


def _letters(name: str) -> str:
    """What `ResNet-18` and `resnet18` have in common."""
    return re.sub(r"[-_ ]", "", name.lower())


def _describe_timm(name: str) -> Description:
    import timm

    architecture = name.partition(".")[0]
    if not timm.is_model(architecture):
        close = get_close_matches(architecture, timm.list_models(), n=3)
        hint = f"Its nearest names are: {', '.join(close)}." if close else "timm.list_models() gives its names."
        raise InputError(f"timm has no network called {name!r}. {hint}")
    try:
        config = timm.get_pretrained_cfg(name)
    except RuntimeError as error:
        known = ", ".join(timm.list_pretrained(f"{architecture}.*")) or "none"
        raise InputError(f"timm has no weights called {name!r}. For this network it has: {known}.") from error
    description = Description("timm", name)
    if config is None:
        return description
    if config.hf_hub_id:
        preprocessing: dict[str, Any] = {
            "interpolation": config.interpolation,
            "mean": tuple(config.mean),
            "std": tuple(config.std),
        }
        licence, revision = config.license or "unknown", _REVISIONS.get(config.hf_hub_id.removeprefix("timm/"))
        weights = Weights(f"timm:{name}", config.hf_hub_id, licence, revision, keys="timm", **preprocessing)
        description = replace(description, weights=weights)
    return replace(description, channels=config.input_size[0], size=config.input_size[1], classes=config.num_classes)
