"""The model that a run goes on from (`--from`), and what that leaves for the options to say."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec
import numpy as np

from convolva.data.store import Store
from convolva.errors import InputError
from convolva.inference.backend import Backend
from convolva.model import Model, folder
from convolva.model.seen import digests, has_gaps
from convolva.model.stored_features import StoredFeatures
from convolva.tasks.choices import is_large
from convolva.tasks.config import Config
from convolva.tasks.options import Options, flag
from convolva.tasks.recipe import Recipe, Transfer

SHORTER = 3  # starting again has this many times the epochs of going on

_ABOUT_THE_IMAGES = ("augment", "flip", "rotate")  # options that hold for every later run, unless it says otherwise


@dataclass(frozen=True)
class Origin:
    """All that a run needs of the folder, so that a checkpoint can stand in for it."""

    title: str
    config: Config
    weights: bytes
    seen: tuple[bytes, bytes] | None  # `Seen.to_bytes`
    validated: bytes  # the digests of its validation split
    refitted: bool  # its last layer has learned from those, and no other has
    features: bytes  # `StoredFeatures.to_bytes`, or nothing
    recipe: Recipe | None = None
    descended: bool = False  # its run had epochs, and not only a linear probe
    probe_only: bool = False  # no layer before the last has learned from the user's labels
    counts: Mapping[str, float] = field(default_factory=dict)  # about how many of `seen` have each name
    asked: Mapping[str, bool | float] = field(default_factory=dict)  # of `_ABOUT_THE_IMAGES`
    gaps: bool = False  # `seen` lacks the images of an earlier model that it went on from

    @classmethod
    def read(cls, path: Path, backend: Backend) -> Origin:
        config, weights = folder.read(path)
        record, seen, stored = folder.read_history(path)
        features = folder.read_features(path, Model.from_weights(config, weights, backend, path).identity)
        origin = cls(
            path.name,
            config,
            weights,
            seen.to_bytes() if seen else None,
            validated=stored.digests.tobytes() if stored and stored.answers != "out-of-fold" else b"",
            refitted=bool(stored and stored.answers == "before-refit"),
            features=features.to_bytes() if features else b"",
        )
        if not record:
            return origin
        # The record counts its own run's images. `seen` has those of the runs before it too.
        scale = max(len(seen.digests) / record.training_images, 1) if seen else 1
        return replace(
            origin,
            recipe=record.recipe,
            descended=bool(record.epochs),
            probe_only=record.best.number == 0 and not record.recipe.continues,
            counts={name: scale * count for name, count in record.counts.items()},
            asked={name: value for name, value in record.options.given().items() if name in _ABOUT_THE_IMAGES},
            gaps=has_gaps(record),
        )

    def to_bytes(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @classmethod
    def from_bytes(cls, content: bytes) -> Origin:
        return msgspec.msgpack.decode(content, type=cls)

    @property
    def loss(self) -> str | None:
        """Where the head depends on it."""
        return self.config.settings.get("loss")

    def features_of(self, store: Store) -> dict[int, np.ndarray]:
        """By place in the store, those that its backbone has computed before."""
        return StoredFeatures.from_bytes(self.features).of(digests(store, range(len(store)))) if self.features else {}

    def lacks(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name not in self.config.names]

    def completing(self, options: Options) -> Options:
        """The options with what the model implies. Those that would need another model are refused."""
        contrary = {
            "model": options.model,
            "weights": options.weights,
            "transfer": options.transfer == "none",
            "task": options.task not in (None, self.config.task),
            "loss": self.loss and options.loss not in (None, self.loss),
        }
        if name := next((name for name, given in contrary.items() if given), None):
            raise InputError(
                f"--from goes on with the task ({self.config.task}), the network and the weights of {self.title}, so "
                f"it cannot take {flag(name)} {getattr(options, name)}. Leave that out, or start again without --from."
            )
        return Options(**{**self.asked, "task": self.config.task, **options.given()})

    def transfer(self, longer: bool) -> Transfer:
        """The layers that learned go on learning. Only fine-tuning can make a linear probe's run `longer`."""
        if not self.config.pretrained:
            return "none"
        if not self.recipe:
            return "head" if is_large(self.config.network) else "partial"
        return "partial" if longer and self.recipe.transfer == "head" and not self.descended else self.recipe.transfer
