"""LabelMe, and the tools that write its format: a JSON file of shapes and flags for each image."""

from __future__ import annotations

import base64
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from convolva.data.formats import shapes
from convolva.data.formats.collector import Collector
from convolva.data.formats.drawn import Drawn, as_dataset, is_ignored, name_of
from convolva.data.formats.reading import read_json, valid
from convolva.data.formats.tree import Tree, path_parts
from convolva.data.images import read_values
from convolva.data.records import Dataset, Instance, Keypoint
from convolva.data.regions import NOWHERE, Region
from convolva.errors import InputError

NAME = "LabelMe"
HIDDEN = "hidden"  # the flag of a point that cannot be seen

_OUTLINES = ("polygon", "oriented_rectangle", "rotation")
_LINES = ("linestrip", "line", "cuboid")


def find(tree: Tree) -> list[Path]:
    return tree.json_files(lambda keys: "shapes" in keys and keys & {"imagePath", "shape_type"})


def read(tree: Tree, files: list[Path]) -> Dataset:
    collector = Collector(tree, NAME, files)
    images = []
    for file in files:
        try:
            with valid(file, NAME):
                images.append(_read_file(collector, file, read_json(file)))
        except InputError as error:
            collector.leave_out("bad-label", file, str(error).removeprefix(f"{file}: "))
    return as_dataset(collector, [one for one in images if one])


def _read_file(collector: Collector, file: Path, document: dict[str, Any]) -> Drawn | None:
    """Its image is the one of its own name. Renaming files leaves `imagePath` stale, so that comes second."""
    written, split = str(document.get("imagePath") or file.stem), collector.tree.split_of_folder(file)
    stale = Path("".join(path_parts(written)[-1:])).stem != file.stem
    image = (stale and collector.tree.locate(file.stem, file, split)) or collector.locate(written, file, split)
    if not image:
        return None
    if (flags := document.get("flags") or {}).get("__ignore__"):
        collector.leave_out("unlabelled", image, f"{file} flags it __ignore__")
        return None
    one = Drawn(image, file, split, (float(document.get("imageWidth") or 0), float(document.get("imageHeight") or 0)))
    one.tags = [name_of(flag) for flag, on in flags.items() if on]
    for shape in document["shapes"]:
        label, kind, group = name_of(shape["label"]), shape.get("shape_type") or "polygon", shape.get("group_id")
        points = [(float(x), float(y)) for x, y in shape["points"]]
        if kind in ("point", "points"):
            visible = not (shape.get("flags") or {}).get(HIDDEN)
            one.points += [(group, Keypoint(label, x, y, visible)) for x, y in points]
        elif label != "_background_":
            own = shape.get("flags") or {}
            ignore = label == "__ignore__" or is_ignored(shape | own)
            if any(on and not is_ignored({flag: on}) for flag, on in own.items()):
                collector.tally("the flags of shapes are not used", "shape", image)
            one.shapes.append((group, replace(_shape(label, kind, points, shape.get("mask")), ignore=ignore)))
    return one


def _shape(label: str, kind: str, points: list[tuple[float, float]], bitmap: str | None) -> Instance:
    if kind == "circle":
        (x, y), rim = points
        return shapes.ellipse(label, x, y, radius := math.dist((x, y), rim), radius)
    if kind not in ("rectangle", "mask", *_OUTLINES, *_LINES):
        raise ValueError(f"the shape_type {kind!r} is not known")
    outline = (shapes.line if kind in _LINES else shapes.polygon)(label, points)
    if kind == "mask":  # its two points are the first and last pixels of a PNG file, in base 64
        (x0, y0), (x1, y1) = points
        region = Region.of(read_values(base64.b64decode(bitmap)).max(2) > 0, int(x0), int(y0)) if bitmap else NOWHERE
        return shapes.painted(label, region) or shapes.line(label, [(x0, y0), (x1 + 1, y1 + 1)])
    return Instance(label, outline.box) if kind == "rectangle" else outline
