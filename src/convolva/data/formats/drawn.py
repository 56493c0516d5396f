"""What the labelling tools share: images with shapes, points and tags, of which one kind becomes the labels."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from convolva.data.formats.collector import Collector, two_versions
from convolva.data.formats.columns import IGNORE_COLUMNS, LABEL_COLUMNS, column_key, no_such_column, truth
from convolva.data.formats.reading import clean, valid
from convolva.data.records import OUTLINED, POINTED, Box, Dataset, Instance, Keypoint, LabelKind, Mask, Sample, Split
from convolva.errors import InputError

_WORDS = {"labels": "classes", "boxes": "boxes", "points": "keypoints"}
_LIKELY = (*LABEL_COLUMNS, "choice", "name", "type", "object", "kind")


@dataclass
class Drawn:
    """What was drawn on one image. Points and shapes of one group, other than None, are one object."""

    image: Path
    file: Path
    split: Split | None = None
    size: tuple[float, float] | None = None
    shapes: list[tuple[Hashable, Instance]] = field(default_factory=list)
    points: list[tuple[Hashable, Keypoint]] = field(default_factory=list)
    tags: list[str] = field(default_factory=list)

    def marks(self) -> set[Hashable]:
        return {*self.tags, *(mark for _, mark in (*self.shapes, *self.points))}


def name_of(label: object) -> str:
    if label is None or not (name := clean(str(label))):
        raise ValueError("a shape has no label")
    return name


def chosen_field(file: Path, fields: Iterable[str], label_column: str | None) -> str | None:
    """Which of a tool's attributes has the classes."""
    names = list(dict.fromkeys(fields))
    by_key = {column_key(name): name for name in names}
    if label_column and names and column_key(label_column) not in by_key:
        raise no_such_column(file, label_column, names)
    likely = [
        by_key[key] for key in ([column_key(label_column)] if label_column else _LIKELY) if key in by_key
    ] or names
    if len(likely) > 1:
        raise InputError(f"{file}: cannot tell which of {', '.join(names)} has the classes; give --label-column")
    return next(iter(likely), None)


def is_ignored(attributes: Mapping[str, object]) -> bool:
    """Whether a shape's attributes mark it as a crowd, or as too difficult to count."""
    return any(column_key(name) in IGNORE_COLUMNS and truth(str(value)) for name, value in attributes.items())


def note_unused(collector: Collector, image: Path, attribute: str) -> None:
    if column_key(attribute) not in IGNORE_COLUMNS:
        collector.tally(
            f"the attribute {attribute} is not used (--label-column takes classes from one)", "label", image
        )


def read_exports(collector: Collector, read: Callable[[Collector, Path], Iterable[Drawn]]) -> Dataset:
    """From label files that each hold many images."""
    images: list[Drawn] = []
    for file in list(collector.files):
        with valid(file, collector.format):
            images += read(collector, file)
    return as_dataset(collector, images)


def as_dataset(collector: Collector, images: Sequence[Drawn]) -> Dataset:
    images = _once_each(images)
    kind = _kind(images, collector.tree.wanted.kind)
    for one in images:
        ignored = {"tag": kind != "labels", "shape": kind == "labels", "point": kind != "points"}
        for noun, marks in (("tag", one.tags), ("shape", one.shapes), ("point", one.points)):
            collector.tally(
                f"not used, since the task is to learn {_WORDS[kind]}", noun, one.image, ignored[noun] * len(marks)
            )
    if kind == "labels":
        collector.add_classes([_tagged(collector, one) for one in images])
        return collector.dataset(kind)
    usual = collector.usual_spellings(Counter(point.name for one in images for _, point in one.points))
    for one in images:
        one.points = [(group, replace(point, name=usual.get(point.name, point.name))) for group, point in one.points]
        try:
            instances = _instances(one if kind == "points" else replace(one, points=[]))
        except InputError as error:
            collector.leave_out("bad-label", one.image, str(error))
            continue
        collector.add_located(one.image, one.split, instances, one.size)
        if kind == "boxes" and not instances:
            collector.tally("taken as background for having no shapes", "image", one.image, kind="unlabelled")
    return collector.dataset(kind, list(dict.fromkeys(point.name for one in images for _, point in one.points)))


def _once_each(images: Sequence[Drawn]) -> list[Drawn]:
    """Two exports of one project may lie in the folder."""
    first: dict[tuple[Path, Split | None], Drawn] = {}
    for one in images:
        other = first.setdefault((one.image, one.split), one)
        if other.file != one.file and other.marks() != one.marks():
            raise two_versions(one.image, other.file, one.file)
    return [one for one in images if first[one.image, one.split].file == one.file]


def _kind(images: Sequence[Drawn], wanted: LabelKind | None) -> LabelKind:
    """Keypoints, or else boxes, or else classes; but not what only a few of the images have."""
    counts: dict[LabelKind, int] = {
        "points": sum(bool(one.points) for one in images),
        "boxes": sum(bool(one.shapes) for one in images),
        "labels": sum(bool(one.tags) for one in images),
    }
    wanted = "boxes" if wanted in OUTLINED else "points" if wanted in POINTED else wanted
    if wanted and counts[wanted]:
        return wanted
    if counts["points"] and 2 * counts["points"] >= counts["boxes"]:
        return "points"
    return "boxes" if 10 * counts["boxes"] >= counts["labels"] else "labels"


def _tagged(collector: Collector, one: Drawn) -> Sample:
    split = one.split or collector.tree.split_of_folder(one.image)
    return Sample(str(one.image), one.image, tuple(sorted(set(one.tags))), split=split)


def _instances(one: Drawn) -> list[Instance]:
    """Points without a group are one object's where their names allow, and otherwise the nearest shape's."""
    objects: dict[Hashable, Instance] = {}
    for index, (group, shape) in enumerate(one.shapes):
        key: Hashable = (index,) if group is None else (group, shape.label)
        parts = key in objects and objects[key].mask and shape.mask
        objects[(index,) if key in objects and not parts else key] = _joined(objects[key], shape) if parts else shape
    owners = {key[0]: key for key in reversed(objects) if isinstance(key, tuple) and len(key) == 2}
    loose = [point for group, point in one.points if group is None]
    alone = len({point.name for point in loose}) == len(loose)
    points: dict[Hashable, list[Keypoint]] = defaultdict(list)
    for group, point in one.points:
        if group is not None:
            points[owners.get(group, group)].append(point)
        else:
            around = loose if alone else [point]
            points[min(objects, key=lambda key: _distance(around, objects[key].box), default=None)].append(point)
    for key, some in points.items():
        name, count = Counter(point.name for point in some).most_common(1)[0]
        if count > 1:
            raise InputError(
                f"{count} points are called {name}. Group the points of each object, or draw boxes to count them"
            )
        objects[key] = replace(objects.get(key, Instance()), points=tuple(some))
    return list(objects.values())


def _joined(a: Instance, b: Instance) -> Instance:
    """Two parts of an object that something hides the middle of."""
    assert a.mask and b.mask and a.box and b.box
    box = Box(*map(min, a.box[:2], b.box[:2]), *map(max, a.box[2:], b.box[2:]))
    return replace(a, box=box, mask=Mask(a.mask.polygons + b.mask.polygons, a.mask.patches + b.mask.patches))


def _distance(points: Sequence[Keypoint], box: Box | None) -> tuple[float, float]:
    """To a box, and among the boxes that hold the points, to its centre."""
    x0, y0, x1, y1 = box or (math.inf,) * 4
    outside = sum(math.hypot(max(x0 - p.x, p.x - x1, 0), max(y0 - p.y, p.y - y1, 0)) for p in points)
    return outside, sum(math.hypot(2 * p.x - x0 - x1, 2 * p.y - y0 - y1) for p in points)
