"""COCO: a JSON file of images, annotations and categories for each split, with boxes, masks or keypoints."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from convolva.data.formats import shapes
from convolva.data.formats.collector import Collector
from convolva.data.formats.reading import clean, json_keys, read_json, valid
from convolva.data.formats.tree import Tree
from convolva.data.records import POINTED, Box, Dataset, Instance, Keypoint, Mask, Moment, some_of
from convolva.data.regions import Region
from convolva.data.sources import MAX_PIXELS
from convolva.errors import InputError

NAME = "COCO"
_FIELDS = {"file_name", "category_id"}
_BRUSHED = "CVAT marks every brush mask `iscrowd`, so these are taken as single objects, not as crowds"
_FARTHEST = 1e9  # pixels

Json = dict[str, Any]


def find(tree: Tree) -> list[Path]:
    """The official download has keypoints beside the instances, for the same images."""
    files = tree.json_files(lambda keys: keys & {"images", "annotations", "categories"} and keys & _FIELDS)
    preferred = [file for file in files if _has_keypoints(tree, file)] if tree.wanted.kind in POINTED else []
    for some in (preferred, [file for file in files if file.name.startswith("instances")], files):
        if found := [file for file in some if tree.parsed(_parse, file)]:
            return tree.without_repeats(found)
    return []


def read(tree: Tree, files: list[Path]) -> Dataset:
    collector = Collector(tree, NAME, files)
    keypoints: dict[str, None] = {}
    for file in files:
        with valid(file, NAME):
            _read_file(collector, file, tree.parsed(_parse, file), keypoints)
    if passed := [file for file in tree.ending(".json") if file not in files and _has_keypoints(tree, file)]:
        collector.note(
            "reduced", f"the keypoints in {some_of(passed)} are not used; give that file to use them", *passed
        )
    has_points = any(sample.subject.points for sample in collector.samples)
    return collector.dataset("points" if has_points else "boxes", list(keypoints))


def _has_keypoints(tree: Tree, file: Path) -> bool:
    return "keypoints" in tree.parsed(json_keys, file)


def _parse(file: Path) -> Json:
    """Empty if the file is some other JSON."""
    document = read_json(file)
    is_coco = isinstance(document, dict) and all(document.get(key) for key in ("images", "annotations", "categories"))
    return document if is_coco else {}


def _read_file(collector: Collector, file: Path, document: Json, keypoints: dict[str, None]) -> None:
    """Add a file's images, and the names of its keypoints."""
    categories = _by_id(file, document["categories"], "categories")
    images = _by_id(file, document["images"], "images")
    instances, brushed = defaultdict(list), Counter[str]()
    for annotation in document["annotations"]:
        category = categories.get(_id(annotation["category_id"]))
        if category is None:
            raise InputError(f"{file}: category {annotation['category_id']} is used, but is not among the categories")
        one, key = _instance(annotation, category, keypoints), _id(annotation["image_id"])
        if one.ignore and isinstance(annotation.get("segmentation"), dict) and "occluded" in _attributes(annotation):
            one = replace(one, ignore=False)
            brushed[key] += 1
        instances[key].append(one)
    if strays := sorted(instances.keys() - images.keys()):
        collector.note("bad-label", f"{file} labels images that it does not list: ids {', '.join(strays[:5])}", file)
    split = collector.tree.split_of(file)
    for key, entry in images.items():
        if image := collector.locate(str(entry["file_name"]), file, split):
            size = float(entry.get("width") or 0), float(entry.get("height") or 0)
            collector.add_located(image, split, instances[key], size, moment=_moment(file, entry))
            collector.tally(_BRUSHED, "mask", image, brushed[key])


def _moment(file: Path, image: Json) -> Moment | None:
    """As the video extensions of COCO have it."""
    frame = image.get("frame_id", image.get("frame_index"))
    return Moment(f"{file} {image['video_id']}", frame) if "video_id" in image and isinstance(frame, int) else None


def _by_id(file: Path, entries: list[Json], what: str) -> dict[str, Json]:
    found: dict[str, Json] = {}
    for entry in entries:
        if found.setdefault(_id(entry["id"]), entry) != entry:
            raise InputError(f"{file}: two {what} have the id {entry['id']}; give each its own")
    return found


def _name(category: Json) -> str:
    if category["name"] is None or not (name := clean(str(category["name"]))):
        raise ValueError(f"category {category['id']} has no name")
    return name


def _id(value: object) -> str:
    """7, 7.0 and "7" are one id."""
    return str(value).removesuffix(".0")


def _instance(annotation: Json, category: Json, keypoints: dict[str, None]) -> Instance:
    points, label = _points(annotation, category, keypoints), _name(category)
    ignore = any(str(annotation.get(key)).lower() in ("1", "1.0", "true") for key in ("iscrowd", "ignore"))
    try:
        mask = _mask(annotation.get("segmentation"))
    except (ValueError, TypeError, OverflowError, KeyError) as error:
        if not annotation.get("bbox"):
            raise ValueError("a segmentation is not a list of polygons, each x, y, x, y, ..., nor RLE") from error
        mask = None  # tools leave all kinds of things in this field where only the box was drawn
    box = _box(annotation, mask)
    if (
        box
        and not mask
        and (degrees := float(_attributes(annotation).get("rotation") or annotation.get("rotation") or 0))
    ):
        return replace(shapes.rectangle(label, box, degrees), points=points, ignore=ignore)
    return Instance(label, box, points, mask, ignore)


def _attributes(annotation: Json) -> Json:
    """CVAT's own. It writes a rotated box as it was before it was turned about its centre."""
    return attributes if isinstance(attributes := annotation.get("attributes"), dict) else {}


def _mask(segmentation: object) -> Mask | None:
    if isinstance(segmentation, dict):
        if math.prod(map(int, segmentation["size"])) > MAX_PIXELS:
            raise ValueError
        return Mask.covering(region) if (region := Region.of_rle(segmentation)) else None
    polygons = [list(map(float, polygon)) for polygon in segmentation] if isinstance(segmentation, list) else []
    if not all(abs(value) < _FARTHEST for polygon in polygons for value in polygon):
        raise ValueError
    return Mask.of(drawn) if (drawn := [polygon for polygon in polygons if len(polygon) > 1]) else None


def _box(annotation: Json, mask: Mask | None) -> Box | None:
    if annotation.get("bbox"):
        x, y, width, height = map(float, annotation["bbox"])
        return Box(x, y, x + width, y + height)
    if mask:
        return mask.box
    if "keypoints" not in annotation:
        raise KeyError("bbox")
    return None


def _points(annotation: Json, category: Json, keypoints: dict[str, None]) -> tuple[Keypoint, ...]:
    """Visibility 0 is unlabelled, 1 is labelled but hidden, and 2 is visible."""
    values = [float(value) for value in annotation.get("keypoints") or ()]
    if not values:
        return ()
    names = [clean(str(name)) for name in category.get("keypoints") or range(len(values) // 3)]
    if len(values) != 3 * len(names):
        raise ValueError(f"{len(names)} keypoints need {3 * len(names)} numbers, and an annotation has {len(values)}")
    keypoints |= dict.fromkeys(names)
    triples = zip(names, values[::3], values[1::3], values[2::3], strict=True)
    return tuple(Keypoint(name, x, y, visibility >= 2) for name, x, y, visibility in triples if visibility > 0)
