"""A table with a row for each box."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from convolva.data.formats import packed_boxes, shapes
from convolva.data.formats.collector import Collector
from convolva.data.formats.columns import BLANKS, DENIED, IGNORE_COLUMNS, LABEL_COLUMNS, from_inert, no_such_column
from convolva.data.formats.reading import clean
from convolva.data.formats.table import Row, Table, find_tables, tables
from convolva.data.formats.tree import Tree
from convolva.data.records import Box, Dataset, Instance, Split
from convolva.errors import InputError

NAME = "box CSV"


@dataclass(frozen=True, slots=True)
class BoxColumns:
    columns: tuple[tuple[str, ...], ...]  # the names that each of the four may have
    sized: bool = False  # the last two are a width and a height
    centred: bool = False  # the first two are the centre


_SIZES = ("bboxwidth", "boxwidth", "bboxw", "w", "width"), ("bboxheight", "boxheight", "bboxh", "h", "height")
_CENTRES = [(f"{x}center", f"{x}centre", f"center{x}", f"centre{x}", f"c{x}", f"{x}c") for x in "xy"]
_CORNERS = BoxColumns(
    (("xmin", "minx", "left"), ("ymin", "miny", "top"), ("xmax", "maxx", "right"), ("ymax", "maxy", "bottom"))
)
_LAYOUTS = (
    _CORNERS,
    BoxColumns((("xtl",), ("ytl",), ("xbr",), ("ybr",))),
    BoxColumns((("x0",), ("y0",), ("x1",), ("y1",))),
    BoxColumns((("x1",), ("y1",), ("x2",), ("y2",))),
    BoxColumns((*_CENTRES, *_SIZES), sized=True, centred=True),
    BoxColumns((("bboxx", "x", "left", "x1"), ("bboxy", "y", "top", "y1"), *_SIZES), sized=True),
    BoxColumns((("xmin",), ("ymin",), _SIZES[0][:-1], _SIZES[1][:-1]), sized=True),
)


def recognises(table: Table) -> bool:
    """A table with only some of the corners is one too, so that it is refused and not taken for classes."""
    partial = any(table.has(names[0]) for names in _CORNERS.columns)
    return table.image_column is not None and (partial or _layout(table) is not None or packed_boxes.are_in(table))


def find(tree: Tree) -> list[Path]:
    return find_tables(tree, recognises)


def read(tree: Tree, files: list[Path]) -> Dataset:
    collector = Collector(tree, NAME, files)
    for table in tables(tree, files):
        packed = _layout(table) is None and packed_boxes.are_in(table)
        _read_table(collector, packed_boxes.unpacked(collector, table) if packed else table)
    return collector.dataset("boxes")


def _layout(table: Table) -> BoxColumns | None:
    if table.has("x3") or (table.has("x0") and table.has("x2")):  # numbered points
        return None
    return next((form for form in _LAYOUTS if all(table.has(*names) for names in form.columns)), None)


def _read_table(collector: Collector, table: Table) -> None:
    layout = _layout(table)
    if layout is None:
        absent = [names[0] for names in _CORNERS.columns if not table.has(*names)]
        raise InputError(f"{table.file}: boxes need the columns xmin, ymin, xmax and ymax; there is no {absent[0]}")
    columns = [table.column(*names) for names in layout.columns]
    size_columns = [None if column in columns else column for column in table.size_columns()]
    label_column = _label_column(table, collector.tree.wanted.label_column)
    flag_columns = [table.column(name) for name in IGNORE_COLUMNS]
    numbers, degrees = table.numbers(columns + size_columns), _angles(collector, table)
    if layout.sized and not layout.centred and not table.has(packed_boxes.X):
        x, y = (table.header[column or 0] for column in columns[:2])
        collector.note("format", f"{table.file}: {x} and {y} are taken as the top-left corner of each box")
    if label_column is None:
        message = f"{table.file} has no column named class or label, so every box is an 'object'"
        collector.note("format", f"{message}; --label-column names another")

    def instance_in(row: Row) -> Instance | None:
        a, b, c, d = values = numbers(row)[:4]
        if all(map(math.isnan, values)) or (not any(values) and row[label_column].lower() in BLANKS):
            return None  # an image of nothing
        if any(map(math.isnan, values)) or (label_column is not None and not row[label_column]):
            raise table.error(row, "this box lacks a coordinate or its class; fill it in, or remove the row")
        if layout.centred:
            a, b = a - c / 2, b - d / 2
        box = Box(a, b, a + c, b + d) if layout.sized else Box(a, b, c, d)
        ignore = any(table.is_true(row, column) for column in flag_columns)
        return Instance(clean(from_inert(row[label_column])) or "object", box, ignore=ignore)

    images: dict[tuple[Path, Split | None], list[tuple[Row, Instance | None]]] = defaultdict(list)
    located: dict[tuple[str, Split | None], Path | None] = {}
    for written, split, row in table.records(collector.tree):
        if (written, split) not in located:
            located[written, split] = collector.locate(written, table.file, split)
        if image := located[written, split]:
            images[image, split].append((row, None if table.denies(row) else instance_in(row)))
            collector.tally(DENIED, "row", image, table.denies(row))
    fractions = all(max(one.box[2:]) <= 1.5 for rows in images.values() for _, one in rows if one and one.box)
    for (image, split), rows in images.items():
        width, height = numbers(rows[0][0])[4:]
        if fractions and any(degrees(row) for row, _ in rows):
            raise table.error(rows[0][0], "rotated boxes need coordinates in pixels, and these are fractions")
        instances = [_turned(one, degrees(row)) for row, one in rows if one]
        others = table.other_cells(rows[0][0], [*columns, *size_columns, label_column])
        collector.add_located(image, split, instances, "fractions" if fractions else (width, height), others)


def _label_column(table: Table, label_column: str | None) -> int | None:
    if not label_column:
        column = table.column(*LABEL_COLUMNS, "name", "object", "type")
        return None if column == table.image_column else column
    if len(columns := table.chosen_columns(label_column)) != 1:
        raise no_such_column(table.file, label_column, table.header)
    return columns[0]


def _angles(collector: Collector, table: Table) -> Callable[[Row], float]:
    """A reader of each box's rotation, in degrees. Either direction gives the same upright box."""
    column = table.column("rotation", "angle", "theta", "rotationdegrees", "angledegrees", "angledeg", "anglerad")
    if column is None:
        return lambda row: 0
    numbers, heading = table.numbers([column]), table.header[column]
    angles = {row.line: 0 if math.isnan(angle := numbers(row)[0]) else angle for row in table.rows}
    if not all(map(math.isfinite, angles.values())):
        raise InputError(f"{table.file}: a value under {heading} is infinite")
    small = all(abs(angle) <= 2 * math.pi for angle in angles.values()) and any(angle % 1 for angle in angles.values())
    radians = "rad" in heading.lower()
    if small and not radians and "deg" not in heading.lower():
        raise InputError(f"{table.file}: {heading} could be degrees or radians; call it angle_deg or angle_rad")
    if any(angles.values()):
        unit = "radians" if radians else "degrees"
        collector.note("format", f"{table.file}: {heading} is taken as {unit} about the centre of each box")
    return lambda row: math.degrees(angles[row.line]) if radians else angles[row.line]


def _turned(one: Instance, degrees: float) -> Instance:
    if not degrees or not one.box or not math.isfinite(one.box.area):
        return one
    return replace(shapes.rectangle(one.label, one.box, degrees), ignore=one.ignore)
