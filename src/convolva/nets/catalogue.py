"""What is known of a network before it is built: its usual input, and its pretrained weights."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from typing import Any, Literal

from convolva.errors import InputError


@dataclass(frozen=True, slots=True)
class Weights:
    """A set of pretrained weights. They expect RGB pixels as `(value / 255 - mean) / std`."""

    source: str  # a repository of the Hugging Face hub
    licence: str
    interpolation: str = "bicubic"
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)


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


def _torchvision(name: str) -> Weights:
    return Weights(f"timm/{name}.tv_in1k", "bsd-3-clause", "bilinear")


def _timm(name: str) -> Weights:
    return Weights(f"timm/{name}", "apache-2.0")


def _built_in(function: str, weights: Weights | None = None, **options: Any) -> Description:
    return Description("built-in", function, options, weights)


_HALVES = (0.5, 0.5, 0.5)

_NETWORKS = {
    "lenet": Description("built-in", "lenet.lenet", channels=1, size=28, classes=10),
    "alexnet": _built_in("alexnet.alexnet"),
    "zfnet": _built_in("alexnet.zfnet"),
    **{
        f"vgg{depth}{suffix}": _built_in("vgg.vgg", _torchvision(f"vgg{depth}{suffix}"), depth=depth, norm=bool(suffix))
        for suffix in ("", "_bn")
        for depth in (11, 13, 16, 19)
    },
    "googlenet": _built_in("googlenet.googlenet"),
    "inception_v3": Description(
        "timm",
        "inception_v3",
        weights=Weights("timm/inception_v3.tv_in1k", "apache-2.0", mean=_HALVES, std=_HALVES),
        size=299,
    ),
    "resnet18": _built_in("resnet.resnet", _torchvision("resnet18"), depth=18),
    "resnet34": _built_in("resnet.resnet", _torchvision("resnet34"), depth=34),
    "resnet50": _built_in("resnet.resnet", _timm("resnet50.a1_in1k"), depth=50),
    "resnet101": _built_in("resnet.resnet", _timm("resnet101.a1_in1k"), depth=101),
    "resnet152": _built_in("resnet.resnet", _timm("resnet152.a1_in1k"), depth=152),
    "seresnet50": _built_in("resnet.resnet", _timm("seresnet50.a1_in1k"), depth=50, excite=True),
    "mobilenet_v1": _built_in(
        "mobilenet.mobilenet_v1",
        Weights("timm/mobilenetv1_100.ra4_e3600_r224_in1k", "apache-2.0", mean=_HALVES, std=_HALVES),
    ),
    "mobilenet_v2": _built_in("mobilenet.mobilenet_v2", _timm("mobilenetv2_100.ra_in1k")),
    "mobilenet_v3_large": _built_in("mobilenet.mobilenet_v3_large", _timm("mobilenetv3_large_100.ra_in1k")),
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
            return description
    if "," in text or len(text.split()) > 1:
        return Description("line", text, classes=None)
    close = get_close_matches(text.lower(), NAMES, n=1)
    raise InputError(
        f"There is no network called {network!r}.{f' Did you mean {close[0]}?' if close else ''} "
        f'Give one of {", ".join(NAMES)}; or timm:NAME; or a line of layers such as "conv 16 3x3, relu, gap, dense 10".'
    )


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
        licence = config.license or "unknown"
        weights = Weights(config.hf_hub_id, licence, config.interpolation, tuple(config.mean), tuple(config.std))
        description = replace(description, weights=weights)
    return replace(description, channels=config.input_size[0], size=config.input_size[1], classes=config.num_classes)
