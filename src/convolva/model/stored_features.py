"""The feature vectors that a linear probe was fitted to, so that a run that goes on from it need not compute them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from safetensors.numpy import load, save

from convolva.model.seen import rows_of


@dataclass(frozen=True, eq=False)
class StoredFeatures:
    """Images go by their digests."""

    weights: str  # the SHA-256 of the weights file whose backbone gives them
    digests: np.ndarray
    vectors: np.ndarray

    def to_bytes(self) -> bytes:
        fits = np.abs(self.vectors).max(1) <= np.finfo(np.float16).max
        weights = np.frombuffer(self.weights.encode(), np.uint8)
        return save({"weights": weights, "digests": self.digests[fits], "vectors": self.vectors[fits].astype("<f2")})

    @classmethod
    def from_bytes(cls, content: bytes) -> StoredFeatures:
        tensors = load(content)
        if len(tensors["digests"]) != len(tensors["vectors"]) or not np.isfinite(tensors["vectors"]).all():
            raise ValueError("it lacks a finite vector for some image")
        return cls(tensors["weights"].tobytes().decode(), tensors["digests"], tensors["vectors"])

    def of(self, wanted: np.ndarray) -> dict[int, np.ndarray]:
        """By place in these digests, for those that it has."""
        return {place: self.vectors[row] for place, row in enumerate(rows_of(wanted, self.digests)) if row >= 0}
