"""What a task does to predict: raw maps become arrays, and arrays become typed results. No PyTorch here."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import cached_property
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from convolva.data.annotations import Annotation
from convolva.data.images import page_of
from convolva.data.resize import Placement
from convolva.data.sources import ImageSource, Video
from convolva.errors import InputError
from convolva.tasks.calibration import UNCHANGED
from convolva.tasks.config import Settings, TaskPart
from convolva.tasks.drawing import Marker, Pen
from convolva.tasks.thresholds import Threshold

if TYPE_CHECKING:
    from PIL import Image

    from convolva.data.tiles import Layout

Array = Any  # of NumPy or of PyTorch, whichever the namespace `xp` beside it is

_OCCASIONAL = ("page", "frame", "time", "rescaled", "unfamiliar", "id")  # fields that are left out while they are None


def plain(value: Any) -> Any:
    """Records as JSON's own types, with the six digits that float32 can vouch for. NaN becomes null."""
    if isinstance(value, float | np.floating):
        return float(f"{value:.6g}") if np.isfinite(value) else None
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if is_dataclass(value):
        items = ((one.name, getattr(value, one.name)) for one in fields(value))
        return {name: plain(item) for name, item in items if item is not None or name not in _OCCASIONAL}
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value


@dataclass(frozen=True)
class Result(ABC):
    """The prediction for one image. Its fields are the keys that `predict --json` prints."""

    image: str
    page: int | None = field(default=None, kw_only=True)  # of a TIFF stack, from 0
    frame: int | None = field(default=None, kw_only=True)  # of a video, from 0
    time: float | None = field(default=None, kw_only=True)  # seconds from its first frame
    rescaled: float | None = field(default=None, kw_only=True)  # the factor that brought it to the model's scale
    unfamiliar: bool | None = field(default=None, kw_only=True)  # unlike the training images, if the model can tell

    def json(self) -> dict[str, Any]:
        items = sorted(plain(self).items(), key=lambda item: item[0] == "unfamiliar")  # which comes after the answer
        return dict(items) | ({} if self.time is None else {"time": self.time})  # which has more than six digits

    def line(self) -> str:
        """The image's name and the prediction, for a person."""
        return f"{self._where()}: {self.describe()}{self._cautions()}"

    def _where(self) -> str:
        page = "" if self.page is None else f", page {self.page}"
        frame = "" if self.frame is None else f", frame {self.frame}"
        return f"{self.image}{page}{frame}" + ("" if self.time is None else f" at {self.time:.3f} s")

    def _cautions(self) -> str:
        rescaled = f" (values multiplied by {self.rescaled:.4g})" if self.rescaled else ""
        return rescaled + (" (unfamiliar: unlike the training images)" if self.unfamiliar else "")

    def figure(self, source: ImageSource | None = None, names: Sequence[str] = (), alone: bool = True) -> str:
        """HTML of the prediction on its image. Without a `source`, that is read from its file, if there is one."""
        from convolva.tasks import notebook

        try:
            picture = notebook.picture(self._source() if source is None else source, self.mark, names, alone)
        except InputError:
            picture = None
        return notebook.figure(
            picture, notebook.heading(self.describe(), self._cautions()), notebook.soft(self._where())
        )

    def _repr_html_(self) -> str:
        from convolva.tasks import notebook

        return notebook.html(self.figure())

    def _source(self) -> ImageSource:
        if self.frame is None:
            return page_of(self.image, self.page or 0)
        from convolva.data.video import frames_at

        return next(frames_at(Video(self.image), [self.frame]), self.image)

    @abstractmethod
    def describe(self) -> str:
        """The prediction in a line, for a person, without the image's name."""

    @abstractmethod
    def rows(self) -> list[dict[str, str | float]]:
        """The prediction as rows of a table with the decoder's `columns`. Cells that are left out stay empty."""

    @abstractmethod
    def counts(self) -> Mapping[str, int]:
        """How many of each of the model's names the image has, for `--counts`. Those left out are none."""

    @abstractmethod
    def annotations(self) -> list[Annotation]:
        """The prediction as a label file would have it."""

    @abstractmethod
    def mark(self, pen: Marker) -> None:
        """The prediction as a caption, boxes, outlines or points."""

    def certainty(self) -> float:
        """From 0 to 1: how sure it is of the most doubtful part of the prediction."""
        return 1.0

    def places(self) -> Mapping[str | int, tuple[float, float]]:
        """Where each thing is that can be followed through a video, by its name or its id."""
        return {}

    def draw(self, image: Image.Image, names: Sequence[str] = ()) -> None:
        """Draw the prediction on the upright original image, which is in RGB. The model's `names` fix the colours."""
        self.mark(Pen(image, names))


@dataclass(frozen=True)
class Failure(Result):
    """In place of the answer for an image that could not be read, or whose values do not suit the model."""

    error: str

    def describe(self) -> str:
        return f"error: {self.error}"

    def rows(self) -> list[dict[str, str | float]]:
        return [{"error": self.error}]

    def counts(self) -> dict[str, int]:
        return {}

    def annotations(self) -> list[Annotation]:
        return []

    def mark(self, pen: Marker) -> None:
        raise InputError(f"{self.image}: {self.error}")


Answer = tuple[Result, ImageSource]  # a result, and the image that it is for


class Decoder(TaskPart[Settings], ABC):
    meanings: ClassVar[Mapping[str, str]]  # what each decoded array holds, for whoever uses an exported model
    scores: ClassVar[str] = "scores"  # the decoded array that is calibrated
    gives_logits: ClassVar[bool] = False  # the network's one output is class logits, which Grad-CAM can explain
    has_thresholds: ClassVar[bool] = True  # what scores under its class's is not reported
    has_classes: ClassVar[bool] = True  # or else its `names` are of points
    can_tile: ClassVar[bool] = False  # it has `merged`
    has_masks: ClassVar[bool] = False  # its results are `Masked`
    has_objects: ClassVar[bool] = False  # its results are `Detection`s, which can be tracked

    @cached_property
    def thresholds(self) -> np.ndarray:
        """For each of the names."""
        return np.array([self.config.thresholds.get(name, self.config.threshold) for name in self.config.names])

    def at(self, threshold: Threshold) -> Self:
        config = self.config.at(threshold)
        if config.thresholds and not self.has_thresholds:
            raise InputError(
                f"--threshold CLASS=T does not apply to the task {config.task}, which reports every score."
            )
        return self if config is self.config else type(self)(config)

    @property
    def classes(self) -> tuple[str, ...]:
        """Those that its annotations can have."""
        return self.config.names

    @property
    def multi_label(self) -> bool:
        """Whether an image as a whole can have several classes."""
        return False

    @property
    def keypoints(self) -> tuple[str, ...]:
        """The names of the points that it finds."""
        return ()

    @property
    def score_columns(self) -> tuple[str, ...]:
        """The columns that end the table, after `error`."""
        return ()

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
    def result(self, image: str, arrays: Mapping[str, np.ndarray], placement: Placement) -> Result:
        """One image's rows of the decoded arrays, as a prediction in pixels of the original."""

    def outputs(self, xp: ModuleType, maps: Sequence[Array]) -> dict[str, Array]:
        """`decode`, with calibrated scores."""
        return self.calibrated(xp, self.decode(xp, maps))

    def predictions(
        self, images: Sequence[str], maps: Sequence[np.ndarray], placements: Sequence[Placement]
    ) -> Predictions:
        """From the raw maps of a batch of images that were each seen whole."""
        return Predictions(self, images, self.outputs(np, maps), placements)

    def merged(self, layout: Layout, tiles: Iterable[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
        """The arrays of one image, in pixels of the original, from what `decode` makes of each of its tiles."""
        raise NotImplementedError("A decoder that `can_tile` has to merge the tiles.")

    def of_whole_images(
        self, images: Sequence[str], rows: Sequence[Mapping[str, np.ndarray]], placements: Sequence[Placement]
    ) -> Predictions:
        """From each image's uncalibrated arrays, which are in pixels of its original and as long as it needs."""
        arrays = {name: _stacked([row[name][None] for row in rows]) for name in rows[0]}
        unchanged = [Placement.unchanged(one.width, one.height) for one in placements]
        return Predictions(self, images, self.calibrated(np, arrays), unchanged)

    def steps(self) -> list[str]:
        """How to get from an exported model's outputs to the answer, where those are not the answer yet."""
        return []

    def calibrated(self, xp: ModuleType, arrays: Mapping[str, Array]) -> dict[str, Array]:
        if self.config.calibration == UNCHANGED:
            return dict(arrays)
        return {**arrays, self.scores: self.calibrate(xp, arrays[self.scores])}

    def calibrate(self, xp: ModuleType, scores: Array) -> Array:
        """Through the odds rather than the logit, so that 0 stays 0 and 1 stays 1."""
        slope, offset = self.config.calibration
        yes, no = scores**slope * math.exp(offset), xp.clip(1 - scores, 0, None) ** slope
        return yes / (yes + no)

    def heatmaps(self, maps: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Where the prediction comes from, as maps (images, rows, columns) from 0 to 1, if the network gives that."""
        return []


@dataclass(frozen=True)
class Predictions:
    """The decoded arrays of a batch."""

    decoder: Decoder[Any]
    images: Sequence[str]
    arrays: Mapping[str, np.ndarray]
    placements: Sequence[Placement]

    def decoded_by(self, decoder: Decoder[Any]) -> Predictions:
        """Uncalibrated predictions, as a decoder with another calibration or threshold would have given them."""
        return replace(self, decoder=decoder, arrays=decoder.calibrated(np, self.arrays))

    def __getitem__(self, rows: np.ndarray) -> Predictions:
        arrays = {name: array[rows] for name, array in self.arrays.items()}
        return Predictions(self.decoder, [self.images[r] for r in rows], arrays, [self.placements[r] for r in rows])

    @classmethod
    def joined(cls, batches: Sequence[Predictions]) -> Predictions:
        arrays = {name: _stacked([batch.arrays[name] for batch in batches]) for name in batches[0].arrays}
        images, placements = [x for one in batches for x in one.images], [x for one in batches for x in one.placements]
        return cls(batches[0].decoder, images, arrays, placements)

    def results(self, threshold: Threshold = None) -> list[Any]:
        """Typed results, at the model's own thresholds unless others are given."""
        decided = replace(self, decoder=self.decoder.at(threshold))
        return [decided.result(row) for row in range(len(self.images))]

    def result(self, row: int) -> Result:
        arrays = {name: array[row] for name, array in self.arrays.items()}
        return self.decoder.result(self.images[row], arrays, self.placements[row])


def _stacked(batches: Sequence[np.ndarray]) -> np.ndarray:
    """As one batch. Where images have different numbers of rows, the spare ones are zeros."""
    if len({batch.shape[1:] for batch in batches}) == 1:
        return np.concatenate(batches)
    rows = max(batch.shape[1] for batch in batches)
    spare = [[(0, 0), (0, rows - batch.shape[1]), *[(0, 0)] * (batch.ndim - 2)] for batch in batches]
    return np.concatenate(list(map(np.pad, batches, spare)))
