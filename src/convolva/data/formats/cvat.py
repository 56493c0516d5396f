"""CVAT's own XML, for images or for video: one file of shapes, skeletons and tags."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from convolva.data.files import split_mentioned
from convolva.data.formats import shapes
from convolva.data.formats.collector import Collector
from convolva.data.formats.columns import column_key, no_such_column
from convolva.data.formats.drawn import Drawn, is_ignored, name_of, note_unused, read_exports
from convolva.data.formats.reading import clean, glimpse, read_bytes
from convolva.data.formats.tree import Tree
from convolva.data.records import Box, Dataset, Instance, Keypoint
from convolva.errors import InputError

NAME = "CVAT"


def find(tree: Tree) -> list[Path]:
    marked = re.compile(rb"<annotations[\s>].*?<(meta|image|track)[\s>]", re.DOTALL)
    return tree.without_repeats([file for file in tree.ending(".xml") if marked.search(glimpse(file)[:4096])])


def read(tree: Tree, files: list[Path]) -> Dataset:
    return read_exports(Collector(tree, NAME, files), _read_file)


def _read_file(collector: Collector, file: Path) -> list[Drawn]:
    try:
        root = ElementTree.fromstring(read_bytes(file).lstrip())
    except (ElementTree.ParseError, LookupError) as error:
        raise InputError(f"{file}: this is not valid XML ({error}); export it again") from error
    if column := collector.tree.wanted.label_column:
        names = [one.get("name", "") for one in root.iter("attribute")]
        if column_key(column) not in map(column_key, names):
            raise no_such_column(file, column, dict.fromkeys(names))
    return [one for image in (*root.iterfind("image"), *_frames(root)) if (one := _read_image(collector, file, image))]


def _frames(root: Element) -> list[Element]:
    """The tracks of a video as images, under the names that CVAT gives its frames."""
    frames: dict[tuple[str, int], list[Element]] = defaultdict(list)
    for track in root.iterfind("track"):
        for shape in track:
            if shape.get("outside") != "1":
                shape.attrib |= {key: track.attrib[key] for key in ("label", "group_id") if key in track.attrib}
                frames[track.get("subset", ""), int(shape.attrib["frame"])].append(shape)
    size = {side: root.findtext(f"meta//original_size/{side}", "0") for side in ("width", "height")}
    images = []
    for (subset, frame), drawn in sorted(frames.items()):
        images.append(Element("image", size, name=f"frame_{frame:06}", subset=subset))
        images[-1].extend(drawn)
    return images


def _read_image(collector: Collector, file: Path, element: Element) -> Drawn | None:
    """A project keeps the images of each subset in a folder of its name."""
    tree, name, subset = collector.tree, element.attrib["name"], element.get("subset", "")
    split = split_mentioned(subset) or tree.split_of(file)
    image = collector.locate(f"{subset}/{name}" if tree.namesakes(name, subset) else name, file, split)
    if not image:
        return None
    one = Drawn(image, file, split, (float(element.get("width", 0)), float(element.get("height", 0))))
    for shape in element:
        attributes = {part.attrib["name"]: clean(part.text or "") for part in shape.iterfind("attribute")}
        label, group = _label(collector, image, shape, attributes), shape.get("group_id")
        if shape.tag == "tag":
            one.tags.append(label)
        elif shape.tag == "skeleton":
            owner: Hashable = group or id(shape)
            one.points += [(owner, point) for part in shape.iterfind("points") for point in _points(part)]
        elif shape.tag == "points":
            one.points += [(group, point) for point in _points(shape)]
        elif instance := _shape(label, shape):
            one.shapes.append((group, replace(instance, ignore=is_ignored(attributes))))
        else:
            collector.tally(f"CVAT's {shape.tag} shapes are not read", "shape", image)
    return one


def _shape(label: str, shape: Element) -> Instance | None:
    def numbers(*keys: str) -> list[float]:
        return [float(shape.attrib[key]) for key in keys]

    degrees = float(shape.get("rotation", 0))
    if shape.tag == "box":
        return shapes.rectangle(label, Box(*numbers("xtl", "ytl", "xbr", "ybr")), degrees)
    if shape.tag == "ellipse":
        x, y, across, down = numbers("cx", "cy", "rx", "ry")
        return shapes.ellipse(label, x, y, across, down, degrees)
    if shape.tag == "mask":
        left, top, width, height = map(round, numbers("left", "top", "width", "height"))
        lengths = list(map(int, shape.attrib["rle"].split(",")))
        return shapes.painted(label, shapes.brushed(lengths, left, top, width, height))
    draw = {"polygon": shapes.polygon, "polyline": shapes.line}.get(shape.tag)
    return draw(label, _vertices(shape)) if draw else None


def _points(shape: Element) -> list[Keypoint]:
    if shape.get("outside") == "1":
        return []
    return [Keypoint(name_of(shape.get("label")), x, y, shape.get("occluded") != "1") for x, y in _vertices(shape)]


def _vertices(shape: Element) -> list[list[float]]:
    return [list(map(float, vertex.split(","))) for vertex in shape.attrib["points"].split(";")]


def _label(collector: Collector, image: Path, shape: Element, attributes: dict[str, str]) -> str:
    """The attribute that the user chose, on the shapes that have it."""
    chosen = {name for name in attributes if column_key(name) == column_key(collector.tree.wanted.label_column or "")}
    for name in attributes.keys() - chosen:
        note_unused(collector, image, name)
    return next((attributes[name] for name in chosen if attributes[name]), None) or name_of(shape.get("label"))
