"""What is known of a set of trained weights, before any tensor is read."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

Keys = Literal["convolva", "timm", "torchvision"]  # whose definition of a network names its layers


@dataclass(frozen=True, slots=True)
class Weights:
    """A set of weights, which expect RGB pixels as `(value / 255 - mean) / std`."""

    architecture: str  # the network that they are of, as `create` takes it
    source: str  # a repository of the Hugging Face hub, or the name of `file`
    licence: str = "unknown"
    revision: str | None = None  # a commit of that repository; without one, its newest
    file: Path | None = None  # in place of a download
    keys: Keys | None = None  # without it, the file's own names tell
    interpolation: str = "bicubic"
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)

    def normalised(self, mean: Sequence[float], std: Sequence[float]) -> Weights:
        """A grey model's values hold for each colour."""
        return replace(self, mean=tuple(mean) * (3 // len(mean)), std=tuple(std) * (3 // len(std)))

    @property
    def provenance(self) -> dict[str, str]:
        """What a model that began from these weights stores as `pretrained`."""
        return {"source": self.source, "licence": self.licence}
