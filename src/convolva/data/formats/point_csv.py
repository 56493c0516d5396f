"""A table with a row for each image, and the columns `NAME_x` and `NAME_y` for each keypoint."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from convolva.data.formats import box_csv
from convolva.data.formats.collector import Collector
from convolva.data.formats.table import Row, Table, find_tables, tables
from convolva.data.formats.tree import Tree
from convolva.data.records import Dataset, Instance, Keypoint
from convolva.errors import InputError

NAME = "point CSV"

_COLUMN = re.compile(
    r"(?i:(?P<name>.+?)[ _.-]+(?P<axis>x|y|v|vis|visible|visibility))"
    r"|(?P<camel>.*[a-z\d])(?P<camel_axis>[XY])"
    r"|(?i:(?P<first_axis>[xy])(?:[ _.-]+|(?=\d)|$)(?P<last>.*))"
)


def recognises(table: Table) -> bool:
    if table.image_column is None or table.has("coords") or box_csv.recognises(table):  # coords: DeepLabCut
        return False
    return any({"x", "y"} <= set(axes) for axes in _keypoints(table).values())


def find(tree: Tree) -> list[Path]:
    return find_tables(tree, recognises)


def read(tree: Tree, files: list[Path]) -> Dataset:
    collector = Collector(tree, NAME, files)
    names: dict[str, None] = {}
    for table in tables(tree, files):
        keypoints = {name: axes for name, axes in _keypoints(table).items() if set(axes) != {"v"}}
        names |= dict.fromkeys(keypoints)
        _read_table(collector, table, keypoints)
    return collector.dataset("points", list(names), negatives=False)


def points_in(table: Table, row: Row, names: Sequence[str], values: Sequence[float]) -> list[Keypoint]:
    """The labelled points, from an x and a y for each name."""
    points = []
    for name, x, y in zip(names, values[::2], values[1::2], strict=True):
        if math.isnan(x) != math.isnan(y):
            raise table.error(row, f"{name} has only one of x and y; fill in both, or neither")
        if not math.isnan(x):
            points.append(Keypoint(name, x, y))
    return points


def _keypoints(table: Table) -> dict[str, dict[str, int]]:
    """For each keypoint, its columns for x, y and visibility."""
    keypoints: dict[str, dict[str, int]] = defaultdict(dict)
    for column, heading in enumerate(table.header):
        if match := _COLUMN.fullmatch(re.sub(r"\s*[(\[].*[)\]]$", "", heading)):
            name = match["name"] or match["camel"] or match["last"] or "point"
            axis = (match["axis"] or match["camel_axis"] or match["first_axis"])[0].lower()
            name = next((known for known in keypoints if known.casefold() == name.casefold()), name)
            if keypoints[name].setdefault(axis, column) != column:
                raise InputError(f"{table.file}: two columns are called {heading}; rename or remove one")
    return keypoints


def _read_table(collector: Collector, table: Table, keypoints: dict[str, dict[str, int]]) -> None:
    for name, axes in keypoints.items():
        if absent := {"x", "y"} - set(axes):
            raise InputError(f"{table.file}: {name} has no column {name}_{min(absent)}; add it, or rename the other")
    columns = [axes[axis] for axes in keypoints.values() for axis in "xy"]
    size_columns = table.size_columns()
    numbers = table.numbers([*size_columns, *columns])
    flags = {name: axes["v"] for name, axes in keypoints.items() if "v" in axes}
    # COCO's 0, 1 and 2 are unlabelled, hidden and visible. Otherwise a flag is false for hidden.
    coco = any(row[column] in ("2", "2.0") for row in table.rows for column in flags.values())
    unlabelled, hidden = (("0", "0.0"), ("1", "1.0")) if coco else ((), ("0", "0.0", "false", "no"))

    images = []
    for written, split, row in table.records(collector.tree):
        width, height, *values = numbers(row)
        points = [
            Keypoint(point.name, point.x, point.y, flag not in hidden)
            for point in points_in(table, row, list(keypoints), values)
            if (flag := row[flags.get(point.name)].lower()) not in unlabelled
        ]
        if image := collector.locate(written, table.file, split):
            images.append((image, split, points, (width, height), table.other_cells(row, columns + size_columns)))
    fractions = all(max(point.x, point.y) <= 1.5 for _, _, points, _, _ in images for point in points)
    for image, split, points, size, others in images:
        collector.add_located(
            image, split, [Instance(points=tuple(points))], "fractions" if fractions else size, others
        )
