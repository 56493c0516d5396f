"""The VGG Image Annotator (VIA 1 and 2): its JSON export, its project file, and its CSV."""

from __future__ import annotations

import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from convolva.data.formats import shapes
from convolva.data.formats.collector import Collector
from convolva.data.formats.columns import IGNORE_COLUMNS, column_key
from convolva.data.formats.drawn import Drawn, chosen_field, is_ignored, name_of, note_unused, read_exports
from convolva.data.formats.reading import read_json
from convolva.data.formats.table import Table, find_tables, parse_table
from convolva.data.formats.tree import Tree
from convolva.data.records import Box, Dataset, Instance, Keypoint

NAME = "VIA"

_UNSET = "", "not_defined"

Json = dict[str, Any]


def recognises(table: Table) -> bool:
    return table.has("regionshapeattributes")


def find(tree: Tree) -> list[Path]:
    files = tree.json_files(
        lambda keys: {"filename", "regions"} <= keys and keys & {"file_attributes", "shape_attributes"}
    )
    return tree.without_repeats(files) or find_tables(tree, recognises)


def read(tree: Tree, files: list[Path]) -> Dataset:
    return read_exports(Collector(tree, NAME, files), _read_file)


def _from_json(file: Path) -> list[Json]:
    document = read_json(file)
    entries = _values(document.get("_via_img_metadata", document) if isinstance(document, dict) else document)
    return [entry | {"regions": [region for region in _values(entry["regions"]) if region]} for entry in entries]


def _from_table(tree: Tree, file: Path) -> list[Json]:
    table = tree.parsed(parse_table, file)
    columns = [table.column(name) for name in ("fileattributes", "regionshapeattributes", "regionattributes")]
    entries: dict[str, Json] = {}
    for written, _, row in table.records(tree):
        try:
            own, shape, attributes = (json.loads(row[column] or "{}") for column in columns)
        except ValueError as error:
            raise table.error(
                row, f"a cell of attributes is not valid JSON ({error}); export it from VIA again"
            ) from None
        entry = entries.setdefault(written, {"filename": written, "file_attributes": own, "regions": []})
        entry["regions"] += [{"shape_attributes": shape, "region_attributes": attributes}] * bool(shape)
    return list(entries.values())


def _read_file(collector: Collector, file: Path) -> list[Drawn]:
    """The classes are in whichever attribute the user made for them: of the regions, or else of the files."""
    entries = _from_json(file) if file.suffix.lower() == ".json" else _from_table(collector.tree, file)
    wanted, split = collector.tree.wanted, collector.tree.split_of(file)
    of_regions = [key for entry in entries for one in entry["regions"] for key in _filled(one.get("region_attributes"))]
    of_regions = [key for key in of_regions if column_key(key) not in IGNORE_COLUMNS]
    of_files = [key for entry in entries for key in _filled(entry.get("file_attributes"))]
    drawn = any(entry["regions"] for entry in entries)
    tagged = bool(of_files) and (not drawn or wanted.kind == "labels" or wanted.label_column in of_files)
    field = chosen_field(file, of_files if tagged else of_regions, wanted.label_column)
    remark = f"the classes are taken from the attribute {field}" if field else "every shape is an 'object'"
    collector.note("format", f"{file}: {remark}")
    images = []
    for entry in entries:
        if image := collector.locate(str(entry["filename"]), file, split):
            images.append(one := Drawn(image, file, split))
            for name in {key for region in entry["regions"] for key in _filled(region.get("region_attributes"))} - {
                field
            }:
                note_unused(collector, image, name)
            if tagged:
                one.tags = _filled(entry.get("file_attributes")).get(field or "", [])
            elif not _add_regions(one, entry["regions"], field):
                collector.leave_out("bad-label", images.pop().image, f"a region in {file} has no {field}, or several")
    return images


def _add_regions(one: Drawn, regions: list[Json], field: str | None) -> bool:
    """Whether each has exactly one class."""
    for region in regions:
        labels = _filled(region.get("region_attributes")).get(field, []) if field else ["object"]
        if len(labels) != 1:
            return False
        if (shape := region["shape_attributes"])["name"] == "point":
            one.points.append((None, Keypoint(labels[0], float(shape["cx"]), float(shape["cy"]))))
        else:
            attributes = {key: some[0] for key, some in _filled(region.get("region_attributes")).items()}
            one.shapes.append((None, replace(_shape(labels[0], shape), ignore=is_ignored(attributes))))
    return True


def _shape(label: str, shape: Json) -> Instance:
    if shape["name"] == "rect":
        x, y, width, height = (float(shape[key]) for key in ("x", "y", "width", "height"))
        return Instance(label, Box(x, y, x + width, y + height))
    if shape["name"] in ("circle", "ellipse"):
        x, y, across, down = (float(shape[key if key in shape else "r"]) for key in ("cx", "cy", "rx", "ry"))
        return shapes.ellipse(label, x, y, across, down, math.degrees(float(shape.get("theta", 0))))
    if shape["name"] not in ("polygon", "polyline"):
        raise ValueError(f"the shape {shape['name']!r} is not known")
    draw = shapes.polygon if shape["name"] == "polygon" else shapes.line
    return draw(label, zip(shape["all_points_x"], shape["all_points_y"], strict=True))


def _filled(attributes: Json | None) -> dict[str, list[str]]:
    """The values of each attribute that has any. A checkbox may have several."""
    values = {
        key: [option for option, on in value.items() if on] if isinstance(value, dict) else [value]
        for key, value in (attributes or {}).items()
    }
    names = {
        key: [name_of(value) for value in some if value is not None and str(value).strip() not in _UNSET]
        for key, some in values.items()
    }
    return {key: some for key, some in names.items() if some}


def _values(collection: Json | list[Json]) -> list[Json]:
    """VIA 1 numbers the items of a list as the keys of an object."""
    return list(collection.values()) if isinstance(collection, dict) else collection
