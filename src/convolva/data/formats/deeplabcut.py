"""DeepLabCut's `CollectedData` tables, whose header rows are scorer, (individuals,) bodyparts and coords."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from convolva.data.formats.collector import Collector
from convolva.data.formats.columns import from_inert
from convolva.data.formats.point_csv import points_in
from convolva.data.formats.reading import clean
from convolva.data.formats.table import Row, Table, find_tables, tables
from convolva.data.formats.tree import Tree, Wanted, path_parts
from convolva.data.records import ANIMAL, Dataset, Instance, Keypoint, Moment, some_of
from convolva.errors import InputError

NAME = "DeepLabCut"

_SHARED = "single"  # the individual of the points that belong to no animal
_FRAME = re.compile(r"img(\d{1,12})")


def recognises(table: Table) -> bool:
    return {"bodyparts", "coords"} <= _headers(table).keys()


def find(tree: Tree) -> list[Path]:
    files = find_tables(tree, recognises)
    # A project also holds a network's guesses, and `training-datasets` repeats what `labeled-data` has.
    collected = [file for file in files if file.name.startswith("CollectedData")] or files
    return [file for file in collected if "training-datasets" not in file.parts] or collected


def read(tree: Tree, files: list[Path]) -> Dataset:
    collector = Collector(tree, NAME, files)
    names: dict[str, None] = {}
    animals: dict[str, None] = {}
    unowned: dict[str, None] = {}
    for table in tables(tree, files):
        headers = _headers(table)
        table = replace(table, start=table.lines.index(headers["coords"]) + 1)
        keypoints = _keypoints(table, headers, tree.wanted)
        several = len({animal for animal, _ in keypoints} - {_SHARED}) > 1
        posed = several and tree.wanted.kind in ("poses", None)  # and then a point has to be some animal's
        names |= dict.fromkeys(name for animal, name in keypoints if animal != _SHARED or not posed)
        unowned |= dict.fromkeys(name for animal, name in keypoints if animal == _SHARED and posed)
        numbers = table.numbers([column + axis for column in keypoints.values() for axis in (0, 1)])
        repeated = {header.cells for header in headers.values()}
        for row in table.rows:
            if row.cells in repeated:
                continue
            if len(row.cells) > len(table.header):
                raise table.error(row, "this row has more cells than the header")
            # The path is one cell, or since version 2.2 three: labeled-data, the video and the frame.
            written = from_inert("/".join(row.cells[: min(keypoints.values())]))
            if not (parts := path_parts(written)):
                raise table.error(row, "this row names no image; fill that cell in, or remove the row")
            instances, shared = _instances(table, row, list(keypoints), numbers(row))
            if not posed:
                instances[0] = replace(instances[0], points=(*instances[0].points, *shared))
            beside = parts[-2:-1] == [table.file.parent.name]
            if image := collector.locate(parts[-1] if beside else written, table.file):
                split = tree.split_of(table.file) if not table.file.name.startswith("CollectedData") else None
                frame = _FRAME.fullmatch(image.stem)
                moment = Moment(str(image.parent), int(frame[1])) if frame else None
                collector.add_located(image, split, instances, columns={"video": image.parent.name}, moment=moment)
        animals |= dict.fromkeys(animal for animal, _ in keypoints if animal != _SHARED)
    if len(animals) > 1:
        message = (
            f"{some_of(list(animals))} are taken as instances of one skeleton, in no order. If they can be told apart, "
            "--task landmarks learns each one's points under its name"
        )
        collector.note("format", message)
    if unowned:
        message = f"{some_of(list(unowned))} belong to no animal, and are not learnt; --task landmarks learns them too"
        collector.note("reduced", message)
    return collector.dataset("points", list(names), negatives=False)


def _headers(table: Table) -> dict[str, Row]:
    rows = reversed(table.lines[:20])
    firsts = ((next(filter(None, row.cells)).lower(), row) for row in rows)
    return {first: row for first, row in firsts if first in ("scorer", "individuals", "bodyparts", "coords")}


def _keypoints(table: Table, headers: dict[str, Row], wanted: Wanted) -> dict[tuple[str, str], int]:
    """The x column of each animal's keypoints. For the task landmarks, all are one's, and named after their animals."""
    coords, parts = headers["coords"], headers["bodyparts"]
    columns = [column for column, axis in enumerate(coords.cells) if axis.lower() == "x"]
    animals = headers.get("individuals", Row(0, ()))
    keypoints = {(clean(animals[column]), clean(from_inert(parts[column]))): column for column in columns}
    in_pairs = all(coords[x + 1].lower() == "y" and clean(parts[x + 1]) in (clean(parts[x]), "") for x in columns)
    if not columns or not in_pairs or len(keypoints) < len(columns) or not all(name for _, name in keypoints):
        raise InputError(
            f"{table.file}, line {coords.line}: each body part needs one name, an x column and then a y column"
        )
    several = len({animal for animal, _ in keypoints}) > 1
    if several and wanted.kind == "points" and {name for _, name in keypoints}.isdisjoint(wanted.names):
        return {("", clean(" ".join(key))): column for key, column in keypoints.items()}
    return keypoints


def _instances(
    table: Table, row: Row, keys: Sequence[tuple[str, str]], values: Sequence[float]
) -> tuple[list[Instance], list[Keypoint]]:
    """An instance for each animal that has points, the most spread out first; and the points of no animal."""
    animals: dict[str, list[Keypoint]] = defaultdict(list)
    for index, (animal, name) in enumerate(keys):
        animals[animal] += points_in(table, row, [name], values[2 * index : 2 * index + 2])
    shared = animals.pop(_SHARED, [])
    poses = sorted(filter(None, animals.values()), key=_spread, reverse=True) or [[]]
    return [Instance(ANIMAL, points=tuple(points)) for points in poses], shared


def _spread(points: Sequence[Keypoint]) -> float:
    xs, ys = [point.x for point in points], [point.y for point in points]
    return math.hypot(max(xs) - min(xs), max(ys) - min(ys))
