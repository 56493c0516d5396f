"""How a model is trained. A task proposes a recipe from the data, and the user's options overrule it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import msgspec

from convolva.data.augment import Augmentation
from convolva.data.resize import Fit, Tiling

Transfer = Literal["head", "partial", "full", "none"]

_STORED_AS = {"freeze_batch_norm": "keep_statistics", "ema": "average"}  # in checkpoints and `training.json`
_LATER = ("unflipped", "usual_epochs", "head_epochs", "continues", "tiling", "crops")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    model: str
    size: tuple[int, int]  # height, width
    fit: Fit
    tiling: Tiling | None = None
    crops: int = 0  # with tiles, how many an epoch takes of an image of the mean size
    transfer: Transfer
    continues: bool = False  # from a model in which more than a linear probe has learned the user's labels
    frozen: int = 0  # how many of the backbone's first stages `partial` leaves as they are
    freeze_batch_norm: bool = False  # batch norm keeps its pretrained statistics in the stages that are fine-tuned, too
    epochs: int
    usual_epochs: int | None = None  # what the task would have chosen, had the user not
    head_epochs: int = 0  # of the head alone on cached features, before any stage is fine-tuned
    batch: int  # the batch size
    loss: str
    optimizer: Literal["adamw", "sgd", "muon"] = "adamw"
    lr: float = 1e-3
    backbone_lr: float = 1.0  # the backbone's learning rate, as a multiple of `lr`
    weight_decay: float = 0.01  # never of biases and norms
    warmup: float = 0.1  # the share of the steps over which the learning rate rises
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    clip: float | None = None  # the longest gradient
    ema: float = 0.0  # keep an exponential moving average of the weights, over about this share of the steps
    dropout: float = 0.0
    label_smoothing: float = 0.0
    balance: bool = False  # weight the classes by their rarity
    augmentation: Augmentation = field(default_factory=Augmentation)
    unflipped: tuple[str, ...] = ()  # classes that face one way: an image with one gets no flip or quarter turn
    views: int | None = None  # reuse this many variants of each image, so that the frozen stages' output is cached
    validation: float = 0.2  # the share that is drawn where the data has no validation split
    validate_every: int = 1  # epochs
    settings: Mapping[str, Any] = field(default_factory=dict)  # becomes `Config.settings`
    reasons: Mapping[str, str] = field(default_factory=dict)  # by field: {"size": "the smallest objects are 20 pixels"}

    def to_json(self) -> dict[str, Any]:
        """Without the fields of later releases where they are empty, so that what was read is written as it was."""
        stored = {_STORED_AS.get(name, name): value for name, value in asdict(self).items()}
        return {name: value for name, value in stored.items() if value or name not in _LATER}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Recipe:
        """A field that came in a later release has its default."""
        names = {key: name for name, key in _STORED_AS.items()}
        return msgspec.convert({names.get(key, key): value for key, value in fields.items()}, cls)

    def frozen_of(self, stages: int) -> int:
        """How many of a backbone's stages stay as they are."""
        return {"head": stages, "partial": self.frozen}.get(self.transfer, 0)

    def but(self, why: str, **changes: Any) -> Recipe:
        """This recipe with some fields changed, for one reason."""
        return replace(self, **changes, reasons={**self.reasons, **dict.fromkeys(changes, why)})


@dataclass(frozen=True)
class Demo:
    """What a task wrote for `convolva demo`."""

    data: Path
    images: tuple[Path, ...]  # a few that training never sees, to predict
    options: Mapping[str, Any]  # keywords of `train`
