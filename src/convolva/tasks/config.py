"""What a model is, apart from its weights: the content of `config.json`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from numbers import Real
from typing import Annotated, Any, Generic, TypeVar

import msgspec
import numpy as np

from convolva.data.records import Legend
from convolva.data.resize import Resize
from convolva.errors import InputError
from convolva.tasks.calibration import UNCHANGED, Calibration
from convolva.tasks.thresholds import Threshold, require_classes

Settings = TypeVar("Settings")
Count = Annotated[int, msgspec.Meta(gt=0)]
Counts = Annotated[list[Count], msgspec.Meta(min_length=1)]


@dataclass(frozen=True)
class Config:
    task: str
    network: str  # a built-in name, `timm:NAME` or a line of layers
    names: tuple[str, ...]  # classes, or points
    resize: Resize
    mean: tuple[float, ...]  # the network takes `(pixel / 255 - mean) / std`, per channel
    std: tuple[float, ...]
    threshold: float = 0.5  # the lowest score that is reported as a label or an object
    settings: Mapping[str, Any] = field(default_factory=dict)  # the task's own, as they are stored; see `TaskPart`
    pretrained: Mapping[str, str] | None = None  # the `source` and `licence` of the weights that training began with
    calibration: Calibration = UNCHANGED  # a slope and an offset on the logit of each score
    thresholds: Mapping[str, float] = field(default_factory=dict)  # of the classes that have their own
    legend: Legend | None = None  # what the values of the training masks meant
    ignore: tuple[str, ...] = ()  # the values and classes that training was told to ignore, and so evaluation does

    @property
    def shape(self) -> tuple[int, int, int]:
        """The network's input, channels first."""
        return self.resize.channels, self.resize.height, self.resize.width

    @property
    def scale(self) -> np.ndarray:
        """`pixel * scale + shift` is the normalisation in one step."""
        return (1 / (255 * np.array(self.std))).astype(np.float32)

    @property
    def shift(self) -> np.ndarray:
        return (-np.array(self.mean) / self.std).astype(np.float32)

    def at(self, threshold: Threshold) -> Config:
        """With the user's thresholds. One for all the classes replaces those that are saved for some, too."""
        if threshold is None:
            return self
        given: dict[Any, float] = dict(threshold.items()) if isinstance(threshold, Mapping) else {None: threshold}
        for value in given.values():
            if not (isinstance(value, Real) and 0 <= value <= 1):
                raise InputError(f"--threshold is a score from 0 to 1, not {value}.")
        general = given.pop(None, None)
        require_classes(given, self.names, "--threshold")
        if general is None:
            return replace(self, thresholds={**self.thresholds, **given})
        return replace(self, threshold=general, thresholds=given)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Config:
        config = msgspec.convert(fields, cls)
        if min(config.shape) < 1 or not config.names:
            raise ValueError("`resize` and `names` cannot be empty")
        if not len(config.mean) == len(config.std) == config.resize.channels or not min(config.std) > 0:
            raise ValueError("`mean` and `std` need a value for each channel, and those of `std` are above 0")
        if not np.isfinite([*config.mean, *config.std, *config.calibration]).all():
            raise ValueError("`mean`, `std` and `calibration` need finite numbers")
        if (levels := config.resize.levels) and not 0 < levels[1] - levels[0] < np.inf:
            raise ValueError("`resize.levels` needs a lower and a higher number")
        tiling = config.resize.tiling
        if (config.resize.tiled and not tiling) or (tiling and not (0 < tiling.scale < np.inf and tiling.overlap >= 0)):
            raise ValueError("`resize.tiling` needs a scale above 0, and an overlap")
        if not all(0 <= value <= 1 for value in (config.threshold, *config.thresholds.values())):
            raise ValueError("`threshold` and each of `thresholds` is a score from 0 to 1")
        if not config.thresholds.keys() <= set(config.names):
            raise ValueError("`thresholds` has a class that is not among `names`")
        return config


class TaskPart(Generic[Settings]):
    """A decoder, scorer or learner. It holds a configuration, and the task's settings from that as a typed record."""

    settings_type: type[Settings]

    def __init__(self, config: Config) -> None:
        self.config, self.settings = config, self.settings_of(config)

    @classmethod
    def settings_of(cls, config: Config) -> Settings:
        try:
            return msgspec.convert(config.settings, cls.settings_type)
        except msgspec.ValidationError as error:
            raise InputError(
                f"The settings in this model's config.json are not those of the task {config.task} ({error}). "
                "Copy the model again, or train it again."
            ) from error
