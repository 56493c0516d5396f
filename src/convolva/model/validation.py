"""The validation split of a training run, as its folder keeps it, so that `eval --split val` can repeat the score."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
from safetensors.numpy import load, save

from convolva.data.resize import Placement
from convolva.model.seen import digests
from convolva.tasks.decoder import Decoder, Predictions
from convolva.tasks.evaluation import Answers

if TYPE_CHECKING:
    from convolva.data.store import Store
    from convolva.inference.scoring import Scored


@dataclass(frozen=True, eq=False)
class StoredValidation:
    """Images go by their digests, so they are found wherever their files have moved."""

    answers: Answers
    digests: np.ndarray
    flattering: np.ndarray  # whether each resembles an image that its answer was learned from
    groups: np.ndarray  # equal for related images
    arrays: Mapping[str, np.ndarray]  # the answers, if the saved model has since learned from these images

    @classmethod
    def of(cls, scored: Scored, flattering: np.ndarray, groups: np.ndarray) -> StoredValidation:
        """The last two are about the whole store."""
        answers = scored.evaluation.answers
        arrays = {} if answers == "saved" else Predictions.joined(scored.batches).arrays
        own = np.isin(scored.indices, flattering), groups[scored.indices]
        return cls(answers, digests(scored.store, scored.indices), *own, arrays)

    def to_bytes(self) -> bytes:
        own = {"digests": self.digests, "flattering": self.flattering, "groups": self.groups}
        answers = np.frombuffer(self.answers.encode(), np.uint8)
        return save(own | {"answers": answers} | {f"array.{name}": array for name, array in self.arrays.items()})

    @classmethod
    def from_bytes(cls, content: bytes) -> StoredValidation:
        tensors = load(content)
        answers = msgspec.convert(tensors.pop("answers").tobytes().decode(), Answers)
        if len({len(tensor) for tensor in tensors.values()}) != 1:
            raise ValueError("its arrays differ in length")
        own = tensors.pop("digests"), tensors.pop("flattering"), tensors.pop("groups")
        return cls(answers, *own, {name.removeprefix("array."): array for name, array in tensors.items()})

    def predictions(self, decoder: Decoder[Any], store: Store, indices: np.ndarray, rows: np.ndarray) -> Predictions:
        names, placements = [store.samples[i].name for i in indices], [store.placements[i] for i in indices]
        if store.resize.tiled:  # whose answers are in the original's pixels
            placements = [Placement.unchanged(one.width, one.height) for one in placements]
        return Predictions(decoder, names, {name: array[rows] for name, array in self.arrays.items()}, placements)
