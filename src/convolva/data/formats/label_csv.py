"""A table of pictures and their classes: one each, several in a cell or in rows, or a 0/1 column for each class."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from convolva.data.formats import box_csv, deeplabcut, point_csv
from convolva.data.formats.collector import Collector
from convolva.data.formats.table import LABEL_COLUMNS, SPLIT_COLUMNS, Row, Table, column_key, find_tables, tables
from convolva.data.formats.tree import Tree, clean
from convolva.data.records import Dataset, Sample, Split
from convolva.errors import InputError

NAME = "label CSV"

_YES, _NO = ("1", "1.0", "1,0", "true", "yes", "x"), ("0", "0.0", "0,0", "false", "no", "")


def recognises(table: Table) -> bool:
    others = (box_csv, point_csv, deeplabcut)
    return table.picture_column is not None and not any(other.recognises(table) for other in others)


def find(tree: Tree) -> list[Path]:
    """In a folder, a table of file names may be a list or metadata. It counts if it has labels, or is named for them."""

    def is_labels(table: Table) -> bool:
        if not recognises(table):
            return False
        if not tree.is_folder or tree.split_of(table.file) == "train" or "label" in table.file.stem.lower():
            return not tree.is_folder or len(table.header) > 1
        guessed = table.has("score")  # a model's own answers
        found = any(tree.locate(row[table.picture_column], table.file, label=row[-1]) for row in table.rows[:20])
        return found and not guessed and bool(_label_columns(table))

    return find_tables(tree, is_labels)


def read(tree: Tree, files: list[Path]) -> Dataset:
    collector = Collector(tree, NAME)
    sources = [(table, _label_columns(table)) for table in tables(tree, files)]
    for table, columns in sources:
        if not columns:
            found = f"among {', '.join(filter(None, table.header))}" if table.start else "without a header row"
            raise InputError(f"{table.file}: cannot tell which column has the classes {found}; call it 'label'")
    divide = _divider(collector, [(table, columns[0]) for table, columns in sources if len(columns) == 1])
    pictures: dict[tuple[Path, Split | None], list[Sample]] = defaultdict(list)
    for table, columns in sources:
        if len(columns) == 1 and column_key(table.header[columns[0]]) not in ("label", "labels", "class", ""):
            collector.note("format", f"{table.file}: the classes are taken from the column {table.header[columns[0]]}")
        for written, split, row in table.records(tree):
            labels = divide(row[columns[0]]) if len(columns) == 1 else _ticked(table, row, columns)
            if picture := collector.locate(written, table.file, split, next(iter(labels), "")):
                split = split or tree.split_of_folder(picture)
                others = table.other_cells(row, columns)
                pictures[picture, split].append(Sample(str(picture), picture, labels, split=split, columns=others))
    _add(collector, list(pictures.values()))
    return collector.dataset("labels")


def _label_columns(table: Table) -> list[int]:
    """One column of names, several of 0 and 1, or none if that is unclear."""
    named = table.column(*LABEL_COLUMNS)
    if named is not None and named != table.picture_column:
        return [named]
    skipped = (*SPLIT_COLUMNS, "index", "unnamed0", "id", "width", "height", "fold")
    others = [
        column
        for column, name in enumerate(table.header)
        if column != table.picture_column and column_key(name) not in skipped and (name or not table.start)
        if any(row[column] for row in table.rows)
    ]
    if len(others) == 1:
        return others
    ticks = [column for column in others if all(row[column].lower() in _YES + _NO for row in table.rows)]
    return ticks if table.start and len(ticks) > 1 else []


def _ticked(table: Table, row: Row, columns: list[int]) -> tuple[str, ...]:
    return tuple(sorted(table.header[column] for column in columns if row[column].lower() in _YES))


def _divider(collector: Collector, sources: list[tuple[Table, int]]) -> Callable[[str], tuple[str, ...]]:
    """How to cut a cell into classes. `red;dress` is two, but `golden retriever` and `tench, Tinca tinca` are one."""
    cells = {clean(row[column]) for table, column in sources for row in table.rows}
    plural = any(column_key(table.header[c]) in ("labels", "tags", "classes", "categories") for table, c in sources)

    def recombines(mark: str) -> bool:
        """Whether most of the parts come back in other company, as the words of names do not."""
        parts = Counter(part for cell in cells for part in {part.strip() for part in cell.split(mark)})
        return any(mark in cell for cell in cells) and 2 * sum(count > 1 for count in parts.values()) >= len(parts)

    listed = all(re.fullmatch(r"\[.*]|", cell) for cell in cells)  # as pandas writes a list
    marks = [mark for mark in ";|" if any(mark in cell for cell in cells)]
    if any("," in cell for cell in cells) and (listed or plural or recombines(",")):
        marks.append(",")
    if not marks and not listed and plural and recombines(" "):
        marks.append(" ")
    if marks:
        collector.note("format", f"a picture may have several labels, separated by {' or '.join(map(repr, marks))}")

    def divide(cell: str) -> tuple[str, ...]:
        parts = re.split(f"[{''.join(marks)}]", cell) if marks else [cell]
        return tuple(sorted({clean(part.strip("[]'\" ") if listed else part) for part in parts} - {""}))

    return divide


def _add(collector: Collector, pictures: list[list[Sample]]) -> None:
    """Many pictures on several rows are several labels. A few are slips, which the checks then report as conflicts."""
    repeated = sum(len({sample.labels for sample in rows}) > 1 for rows in pictures)
    by_rows = repeated > max(1, len(pictures) / 10)
    if by_rows:
        collector.note("format", f"{repeated:,} pictures are on several rows, and have the labels of all of them")
    several = by_rows or any(len(sample.labels) > 1 for rows in pictures for sample in rows)
    for rows in pictures:
        if several:  # and a picture may then have none
            collector.add(replace(rows[0], labels=tuple(sorted({name for row in rows for name in row.labels}))))
        elif labelled := {sample.labels: sample for sample in rows if sample.labels}:
            for sample in labelled.values():
                collector.add(sample)
    blank = [rows[0] for rows in pictures if not several and not any(sample.labels for sample in rows)]
    collector.mentioned.update(Path(sample.name) for sample in blank)
    collector.unlabelled([sample.name for sample in blank])
