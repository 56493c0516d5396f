"""Out-of-distribution detection: whether an image is unlike those that a model was trained on. No PyTorch here."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, ClassVar

import numpy as np
import safetensors.numpy

if TYPE_CHECKING:
    from convolva.tasks.decoder import Array

_GRID = 48  # pixels a side, at least, that `appearance` looks at
_COARSEST = 8  # cells a side, below which a mean is of too few
_OPPONENT = np.array([[4, 4, 4], [6, -6, 0], [3, 3, -6]], np.float32) / 12  # to brightness, red-green and yellow-blue
_LEVELS = 48  # grey levels by which a mean moves as much as contrast does when it doubles
_FAINT = 0.05  # grey levels of contrast, added so that none has a logarithm


def directions(xp: ModuleType, features: Array) -> Array:
    """Unit vectors. An image that excites a network little would otherwise lie near the middle of all the others."""
    return features / xp.clip(xp.sqrt((features * features).sum(1)), 1e-12, None)[:, None]


def appearance(xp: ModuleType, pixels: Array) -> Array:
    """Statistics of images (n, h, w, c) that owe nothing to a network: mean colour, and log2 of contrast at each scale.

    Contrast is the diagonal band of a Haar wavelet pyramid, of which a blank frame has none, even in a letterbox.
    """
    _, height, width, channels = pixels.shape
    grid = xp.moveaxis(pixels[:, :: max(height // _GRID, 1), :: max(width // _GRID, 1)], 3, 1)
    mix = _OPPONENT if channels == 3 else np.eye(channels, dtype=np.float32)
    samples = grid.reshape(-1, channels, grid.shape[2] * grid.shape[3]) * xp.ones(1, dtype=xp.float32)
    grid = (xp.asarray(mix) @ samples).reshape(-1, *grid.shape[1:])
    statistics = [grid.mean((2, 3)) / _LEVELS]
    while min(grid.shape[2:]) >= _COARSEST:
        rows, columns = (side // 2 * 2 for side in grid.shape[2:])
        a, b, c, d = (grid[:, :, top:rows:2, left:columns:2] for top in (0, 1) for left in (0, 1))
        statistics.append(xp.log2(xp.abs(a - b - c + d).mean((2, 3)) + _FAINT))
        grid = (a + b + c + d) / 4
    return xp.concatenate(statistics, 1)


@dataclass(frozen=True, eq=False)
class Gaussian:
    """Of the directions of feature vectors: wide along a few principal components, equally narrow along the rest."""

    mean: np.ndarray
    components: np.ndarray  # orthogonal rows. The square of each one's length is the share of it that is discounted.

    def distances(self, xp: ModuleType, features: Array) -> Array:
        """Mahalanobis distances, in units that leave a step along a narrow direction as long as it is."""
        offsets, components = directions(xp, features) - xp.asarray(self.mean), xp.asarray(self.components)
        whitened = offsets - offsets @ components.T @ components
        return xp.sqrt((whitened * whitened).sum(1))


@dataclass(frozen=True, eq=False)
class Familiarity:
    """What a model keeps of its training images as a whole. It holds nothing for any one of them."""

    gaussian: Gaussian
    cutoff: float  # the longest distance that is familiar
    bounds: np.ndarray  # the lowest and the highest `appearance` that is familiar, whatever the features say
    weights: str  # the SHA-256 of the weights file that gave the features

    meanings: ClassVar[Mapping[str, str]] = {
        "unfamiliar": "Whether the image is unlike the training images: by its `distance`, colour or contrast.",
        "distance": "How far its features lie from theirs, as a multiple of the cut-off.",
    }

    def outputs(self, xp: ModuleType, pixels: Array, features: Array) -> dict[str, Array]:
        """The arrays of `meanings`. `xp` is `numpy` to predict and `torch` to export."""
        distance = self.gaussian.distances(xp, features) / self.cutoff
        statistics, bounds = appearance(xp, pixels), xp.asarray(self.bounds)
        outside = ((statistics < bounds[0]) | (statistics > bounds[1])).any(1)
        familiar = (distance <= 1) & ~outside  # which NaN is not
        return {"unfamiliar": ~familiar, "distance": distance}

    def to_bytes(self) -> bytes:
        arrays = {
            "mean": self.gaussian.mean,
            "components": np.ascontiguousarray(self.gaussian.components),
            "cutoff": np.array([self.cutoff]),
            "bounds": self.bounds,
            "weights_sha256": np.frombuffer(bytes.fromhex(self.weights), np.uint8),
        }
        return safetensors.numpy.save({**arrays, "checksum": _checksum(arrays)})

    @classmethod
    def from_bytes(cls, content: bytes) -> Familiarity:
        """Raises `ValueError` if the file is damaged."""
        try:
            arrays = safetensors.numpy.load(content)
        except (safetensors.SafetensorError, KeyError) as error:  # the second, for a type that NumPy lacks
            raise ValueError("it is cut short, or is not a safetensors file") from error
        if not np.array_equal(arrays.pop("checksum", ()), _checksum(arrays)):
            raise ValueError("its checksum does not match")
        gaussian = Gaussian(arrays["mean"], arrays["components"])
        return cls(gaussian, arrays["cutoff"].item(), arrays["bounds"], arrays["weights_sha256"].tobytes().hex())


def _checksum(arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode() + array.tobytes())
    return np.frombuffer(digest.digest(), np.uint8)
