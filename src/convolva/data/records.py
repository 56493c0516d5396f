"""What every label format is read into."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from convolva.data.regions import Region

Split = Literal["train", "val", "test"]
# `points` are one set for an image, and `poses` one for each object. So are `pixels` and `masks`.
LabelKind = Literal["labels", "boxes", "points", "poses", "pixels", "masks"]
Encoding = Literal["grey", "palette", "colour"]  # of a mask's values. A colour is the number 0xRRGGBB.

OUTLINED: tuple[LabelKind, ...] = ("pixels", "masks")
POINTED: tuple[LabelKind, ...] = ("points", "poses")
ANIMAL = "animal"  # the class of a pose, in the tools that have none
BACKGROUND = "background"  # the first of the names of pixels, unless the user calls it otherwise
VOID = ""  # the class of an ignored region that may be of any class


class Box(NamedTuple):
    """A bounding box. Coordinates are pixels of the upright original image, whose top-left corner is (0, 0)."""

    x0: float
    y0: float
    x1: float
    y1: float

    @property
    def area(self) -> float:
        return (self.x1 - self.x0) * (self.y1 - self.y0)


@dataclass(frozen=True, slots=True)
class Keypoint:
    """In the same coordinates as a box. An unlabelled keypoint has no record."""

    name: str
    x: float
    y: float
    visible: bool = True


class Patch(NamedTuple):
    """Pixels that were painted, and where they lie."""

    region: Region
    frame: np.ndarray  # the points (x, y) that its (0, 0), (1, 0) and (0, 1) are at

    @property
    def matrix(self) -> np.ndarray:
        return np.column_stack([*(self.frame[1:] - self.frame[0]), self.frame[0]]).round(9)


@dataclass(frozen=True, slots=True, eq=False)
class Mask:
    """The pixels of one object: polygons around its parts, each an array of vertices (x, y), and painted patches.

    That of a line has neither.
    """

    polygons: tuple[np.ndarray, ...] = ()
    patches: tuple[Patch, ...] = ()

    @classmethod
    def of(cls, polygons: Iterable[Sequence[float]]) -> Mask:
        """From lists `x, y, x, y, ...`, as COCO and YOLO write them. A last x without its y is no vertex."""
        return cls(tuple(np.array(flat[: len(flat) // 2 * 2], np.float64).reshape(-1, 2) for flat in polygons))

    @classmethod
    def covering(cls, region: Region) -> Mask:
        return cls(patches=(Patch(region, np.eye(3, 2, -1)),))

    @classmethod
    def filling(cls, box: Box) -> Mask:
        return cls.of([[box.x0, box.y0, box.x1, box.y0, box.x1, box.y1, box.x0, box.y1]])

    @property
    def box(self) -> Box:
        corners = (np.reshape(one.region.box, (2, 2)) @ one.matrix[:, :2].T + one.frame[0] for one in self.patches)
        vertices = np.concatenate([*self.polygons, *corners])
        return Box(*vertices.min(0).tolist(), *vertices.max(0).tolist())

    def moved(self, move: Callable[[np.ndarray], np.ndarray]) -> Mask:
        """After an affine map of vertices. It is not clipped, so it may overhang the image."""
        return Mask(tuple(map(move, self.polygons)), tuple(Patch(one.region, move(one.frame)) for one in self.patches))

    def region(self, width: int, height: int) -> Region:
        """Its pixels in an image of this size."""
        patches = [one.region.warped(one.matrix, width, height) for one in self.patches]
        return Region.union([Region.of_polygons(self.polygons, width, height), *patches] if self.polygons else patches)

    def to_bytes(self) -> bytes:
        """Equal for masks that were drawn alike."""
        return b"".join(array.tobytes() for array in (*self.polygons, *(one.region.runs for one in self.patches)))


@dataclass(frozen=True, slots=True)
class Instance:
    """One object, with whatever its label file says of it."""

    label: str = ""  # its class; tables of keypoints name none
    box: Box | None = None
    points: tuple[Keypoint, ...] = ()
    mask: Mask | None = field(default=None, compare=False)
    ignore: bool = False  # a crowd or a `difficult` object: neither trained on nor scored
    secondary: bool = False  # it was given keypoints, and so was a larger object in its image

    @property
    def outlined(self) -> bool:
        """Whether it is known which pixels are its own."""
        return bool(self.mask and (self.mask.patches or any(len(one) > 2 for one in self.mask.polygons)))


def largest(instances: Iterable[Instance]) -> Instance | None:
    return max(instances, key=lambda instance: instance.box.area if instance.box else 0, default=None)


class Moment(NamedTuple):
    """Where in a video an image is from."""

    video: str
    frame: int


@dataclass(frozen=True, slots=True, eq=False)
class Sample:
    """One image with its labels."""

    name: str  # how messages and reports refer to it
    image: Path | np.ndarray  # pixels, where a format holds many images in one file
    labels: tuple[str, ...] = ()  # of the image as a whole
    instances: tuple[Instance, ...] = ()
    split: Split | None = None
    columns: Mapping[str, str] = field(default_factory=dict)  # a table's other cells, to group by
    moment: Moment | None = None  # where its labels say

    @property
    def boxed(self) -> tuple[Instance, ...]:
        """The instances that have a box."""
        return tuple(instance for instance in self.instances if instance.box)

    @property
    def objects(self) -> tuple[Instance, ...]:
        """Those of them that count."""
        return tuple(instance for instance in self.boxed if not instance.ignore)

    @property
    def classes(self) -> tuple[str, ...]:
        """Its labels, or the class of each object."""
        return self.labels or tuple(instance.label for instance in self.objects)

    def describe(self) -> str:
        """Its labels in short: `cat`, `2 cat, 1 dog` or `4 points`."""
        if self.labels or (self.subject.points and len(self.objects) < 2):
            return ", ".join(self.labels) or counted(len(self.subject.points), "point")
        return ", ".join(f"{count} {name}" for name, count in sorted(Counter(self.classes).items())) or "nothing"

    @property
    def subject(self) -> Instance:
        """The largest instance with keypoints, for whatever takes one set of them. It is empty where there is none."""
        return next((one for one in self.instances if one.points and not one.secondary), Instance())


@dataclass(frozen=True, slots=True)
class Finding:
    """Something wrong with the data, and the files that it touches."""

    kind: str
    message: str
    files: tuple[str, ...] = ()


def counted(number: int, noun: str) -> str:
    """`1 box`, `1,200 images`: for messages."""
    return f"{number:,} {noun}" + ("" if number == 1 else "es" if noun.endswith(("x", "s")) else "s")


def some_of(names: Sequence[object], most: int = 3) -> str:
    """`a, b and c`, or `a, b, c and 5 more`: for messages."""
    *first, last = [*map(str, names[:most]), *[f"{len(names) - most:,} more"] * (len(names) > most)]
    return f"{', '.join(first)} and {last}" if first else last


@dataclass(frozen=True, slots=True)
class Inventory:
    """What became of the files. Every one in a folder that was given is counted here once."""

    labels: tuple[Path, ...] = ()  # the files that were read: labels, their names, and lists of splits
    images: int = 0  # those that are left out have findings
    clutter: tuple[Path, ...] = ()  # a hidden folder counts as one
    unused: tuple[Path, ...] = ()


@dataclass(frozen=True, slots=True)
class Legend:
    """What the values of masks were taken to mean. A model keeps it, to read and to write masks in the same way."""

    encoding: Encoding = "grey"
    values: Mapping[str, int] = field(default_factory=dict)  # of each class, the background first
    colours: Mapping[str, int] = field(default_factory=dict)  # of each class, in a palette
    void: tuple[int, ...] = ()
    objects: bool = False  # whether masks tell the objects apart

    def names_by(self, encoding: Encoding) -> dict[int, str]:
        """The class of each value, in masks of this encoding."""
        same = (encoding == "colour") == (self.encoding == "colour")
        codes = self.values if same else self.colours if encoding == "colour" else {}
        return {value: name for name, value in codes.items()}


@dataclass(frozen=True, slots=True)
class Dataset:
    """Labelled images, as one reader found them."""

    source: Path
    format: str
    kind: LabelKind
    names: tuple[str, ...]  # classes, or keypoints
    samples: tuple[Sample, ...]
    mirror: tuple[int, ...] = ()  # for each keypoint, the one that it becomes in a mirror
    findings: tuple[Finding, ...] = ()
    files: Inventory = Inventory()
    legend: Legend | None = None  # where its labels are mask images
    keypoints: tuple[str, ...] = ()  # of poses, whose `names` are classes

    @property
    def doubts(self) -> list[str]:
        """Why its folders may not be classes at all."""
        return [finding.message for finding in self.findings if finding.kind == "doubt"]

    @property
    def multi_label(self) -> bool:
        return any(len(sample.labels) > 1 for sample in self.samples)

    def as_boxes(self) -> Dataset:
        """The boxes of a data set that has keypoints too, as COCO's and YOLO's do."""
        if self.kind != "points":
            return self
        names = tuple(sorted({one.label for sample in self.samples for one in sample.boxed}))
        return replace(self, kind="boxes", names=names, mirror=())
