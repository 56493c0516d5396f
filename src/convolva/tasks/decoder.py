"""What a task does to predict: raw maps become arrays, and arrays become typed results. No PyTorch here."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from PIL import Image

    from convolva.data.resize import Placement
    from convolva.tasks.config import Config

Array = Any  # of NumPy or of PyTorch, whichever the namespace `xp` beside it is


def plain(value: Any) -> Any:
    """Records as JSON's own types, with the six digits that float32 can vouch for. NaN becomes null."""
    if isinstance(value, float | np.floating):
        return float(f"{value:.6g}") if np.isfinite(value) else None
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value


@dataclass(frozen=True)
class Result(ABC):
    """The answer for one picture. Its fields are the keys that `predict --json` prints."""

    image: str

    def json(self) -> dict[str, Any]:
        return plain(self)

    @abstractmethod
    def describe(self) -> str:
        """The answer in a line, for a person, without the picture's name."""

    @abstractmethod
    def rows(self) -> list[dict[str, str | float]]:
        """The answer as rows of a table with the decoder's `columns`. Cells that are left out stay empty."""

    @abstractmethod
    def draw(self, picture: Image.Image) -> None:
        """Draw the answer on the upright original picture, which is in RGB."""


class Decoder(ABC):
    def __init__(self, config: Config) -> None:
        self.config = config

    @property
    @abstractmethod
    def columns(self) -> tuple[str, ...]:
        """The columns of `predict --csv` that follow `image`."""

    @abstractmethod
    def decode(self, xp: ModuleType, maps: Sequence[Array]) -> dict[str, Array]:
        """Named arrays, in pixels of the network's input. `xp` is `numpy` to predict and `torch` to export.

        The first axis of each is the batch, and the others have the same length for every batch.
        """

    @abstractmethod
    def result(self, image: str, arrays: Mapping[str, np.ndarray], placement: Placement, threshold: float) -> Result:
        """One picture's rows of the decoded arrays, as an answer in pixels of the original."""


@dataclass(frozen=True)
class Predictions:
    """The decoded arrays of many pictures."""

    decoder: Decoder
    images: Sequence[str]
    arrays: Mapping[str, np.ndarray]
    placements: Sequence[Placement]

    def results(self, threshold: float | None = None) -> list[Any]:
        """Typed results, at the model's own threshold unless another is given."""
        threshold = self.decoder.config.threshold if threshold is None else threshold
        return [
            self.decoder.result(image, {name: array[row] for name, array in self.arrays.items()}, placement, threshold)
            for row, (image, placement) in enumerate(zip(self.images, self.placements, strict=True))
        ]
