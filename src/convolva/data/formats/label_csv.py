"""A table of images and their classes: one each, several in a cell or in rows, or a 0/1 column for each class."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from itertools import combinations
from pathlib import Path

from convolva.data.files import split_mentioned
from convolva.data.formats import box_csv, deeplabcut, label_studio, point_csv, via
from convolva.data.formats.collector import Collector, two_versions
from convolva.data.formats.columns import (
    DENIED,
    LABEL_COLUMNS,
    LABELLED_COLUMNS,
    SPLIT_COLUMNS,
    column_key,
    from_inert,
    no_such_column,
    truth,
)
from convolva.data.formats.reading import clean
from convolva.data.formats.table import Row, Table, find_tables, image_cells, parse_table, tables
from convolva.data.formats.tree import Tree
from convolva.data.records import Dataset, Sample, Split, some_of
from convolva.errors import InputError

NAME = "label CSV"

_MISSING = {"", "NA", "N/A", "#N/A", "NaN", "nan", "NULL"}  # as R, Excel, pandas and SQL write an empty cell
_JSON = re.compile(r"\[?\s*\{\s*[\"']|\[\s*\[\s*\d")
_UNCERTAIN = "-1 (uncertain, or no) is taken as absent, like 0"
_ERROR = re.compile(r"#[^\W\d_][\w/]*[!?]|#NV|#N/[AD]")  # a spreadsheet's, such as #REF!
_PLAIN = ("label", "labels", "class", "classes", "classname", "labelname", "target", "category")
_GRADES = ("grade", "severity", "stage", "level", "status", "result", "outcome", "type")


def recognises(table: Table) -> bool:
    others = (box_csv, point_csv, deeplabcut, label_studio, via)
    return table.image_column is not None and not any(other.recognises(table) for other in others)


def is_labelled(table: Table) -> bool:
    """Whether `convolva label` wrote it. A cell is then one class, whatever it looks like."""
    return table.header[: len(LABELLED_COLUMNS)] == LABELLED_COLUMNS


def one_class(cell: str) -> str:
    return clean(from_inert(cell))


def find(tree: Tree) -> list[Path]:
    """A table in a folder may be metadata, or a key to the classes. It counts if it gives images classes."""

    def is_labels(table: Table) -> bool:
        if not tree.is_folder or not recognises(table):
            return recognises(table)
        some = table.rows[:: 1 + len(table.rows) // 50]
        folders = {image.parent for row in some for image in tree.namesakes(row[table.image_column])}
        if column := tree.wanted.label_column:
            return bool(folders and table.chosen_columns(column))
        if tree.named_as_labels(table.file):
            meant = re.search("label|annot", table.file.stem.lower()) or _label_columns(table)
            return len(table.header) > 1 and bool(meant) and (bool(folders) or any(map(image_cells, some)))
        # Beside a folder for each class, a table of `file,patient` is about something else.
        plain = table.has(*LABEL_COLUMNS) or len(folders) == 1 or tree.split_of(table.file) is not None
        guessed = table.has("score")  # a model's own answers
        filled = any(row[column] for column in _label_columns(table) for row in table.rows)
        return bool(folders) and plain and filled and not guessed

    return find_tables(tree, is_labels)


def read(tree: Tree, files: list[Path]) -> Dataset:
    return read_tables(Collector(tree, NAME, files), tables(tree, files))


def read_tables(collector: Collector, found: list[Table]) -> Dataset:
    tree = collector.tree
    sources = [(table, _required_columns(table, tree.wanted.label_column)) for table in found]
    named = [(table, columns[0]) for table, columns in sources if len(columns) == 1]
    divide = _divider(collector, [(table, column) for table, column in named if not is_labelled(table)])
    images: dict[tuple[Path, Split | None], list[Sample]] = defaultdict(list)
    versions: dict[tuple[Path, Split | None], dict[Path, set[str]]] = defaultdict(lambda: defaultdict(set))
    for table, columns in sources:
        headings = [table.header[column] for column in columns]
        if tree.is_folder or column_key(headings[0]) not in ("label", "labels", "class", ""):
            where = f", column{'s' * (len(columns) > 1)} {some_of(headings, most=12)}" if headings[0] else ""
            collector.note("format", f"the classes are taken from {table.file}{where}")
        classes = _undivided if is_labelled(table) else divide
        for written, split, row in table.records(tree):
            labels = classes(row[columns[0]]) if len(columns) == 1 else _ticked(table, row, columns)
            if image := collector.locate(written, table.file, split, next(iter(labels), "")):
                if table.denies(row):
                    labels = ()
                    collector.tally(DENIED, "row", image)
                if len(columns) > 1:
                    collector.tally(_UNCERTAIN, "cell", image, sum(row[column].startswith("-1") for column in columns))
                split = split or tree.split_of_folder(image)
                others = table.other_cells(row, columns)
                images[image, split].append(Sample(str(image), image, labels, split=split, columns=others))
                versions[image, split][table.file].update(labels)
        if table.split_column is None and table.has("partition", "fold"):
            collector.note(
                "split", f"{table.file}: a column of numbered parts is not a split; write train, val and test"
            )
    _require_one_version(versions)
    collector.add_classes(_joined(collector, list(images.values())))
    return collector.dataset("labels")


def outranks(tree: Tree, dataset: Dataset, folders: Dataset) -> bool:
    """Whether the tables are surely the labels, where the folders could be classes too."""
    batches = len({re.sub(r"\d+", "", name) for name in folders.names}) == 1 and not folders.names[0].isdecimal()
    found = [tree.parsed(parse_table, file) for file in dataset.files.labels if file.suffix.lower() in (".csv", ".tsv")]
    if batches or any(
        re.search("label|annot", one.file.stem.lower()) or split_mentioned(one.file.stem) for one in found
    ):
        return True
    if {name.lstrip("0") for name in folders.names} & {name.lstrip("0") for name in dataset.names}:
        return True
    plain = any(len(_label_columns(table)) > 1 or table.has(*_PLAIN) for table in found)
    return plain and 2 * len(dataset.samples) >= len(folders.samples)


def _require_one_version(versions: dict[tuple[Path, Split | None], dict[Path, set[str]]]) -> None:
    """Tables with different kinds of label add up. Those with the same kind are an old and a new version."""
    names: dict[Path, set[str]] = defaultdict(set)
    for by_file in versions.values():
        for file, labels in by_file.items():
            names[file] |= labels
    for (image, _), by_file in versions.items():
        for (first, ours), (second, theirs) in combinations(by_file.items(), 2):
            if ours and theirs and ours != theirs and names[first] & names[second]:
                raise two_versions(image, first, second)


def _required_columns(table: Table, label_column: str | None) -> list[int]:
    columns = table.chosen_columns(label_column) if label_column else _label_columns(table)
    if label_column and not columns:
        raise no_such_column(table.file, label_column, table.header)
    if not columns:
        found = f"among {', '.join(filter(None, table.header))}" if table.start else "without a header row"
        raise InputError(
            f"{table.file}: cannot tell which column has the classes {found}; call it 'label', or give --label-column"
        )
    if is_labelled(table):
        return columns
    runs = re.search(r"^rle|encodedpixels", column_key(table.header[columns[0]]))
    masks = runs or all(columns[0] in image_cells(row) for row in table.rows)
    if packed := next((row for row in table.rows if masks or _JSON.match(row[columns[0]])), None):
        raise table.error(packed, f"{table.header[columns[0]]} holds shapes, not classes; export them as COCO")
    return columns


def _label_columns(table: Table) -> list[int]:
    """One column of names, several of 0 and 1, or none if that is unclear."""
    named = table.column(*LABEL_COLUMNS)
    if named is not None and named != table.image_column:
        return [named]
    skipped = (*SPLIT_COLUMNS, "index", "unnamed0", "id", "width", "height", "fold")
    others = [
        column
        for column, name in enumerate(table.header)
        if column not in (table.image_column, table.split_column)
        and column_key(name) not in skipped
        and (name or not table.start)
        if any(row[column] for row in table.rows)
    ]
    if len(others) == 1:  # unless it hardly ever repeats, as captions and measurements do not
        return others if len({row[others[0]] for row in table.rows}) <= max(20, 0.9 * len(table.rows)) else []
    # Mostly, not all: a column with a slip in it is refused later, where it would otherwise vanish.
    ticks = [
        c for c in others if 2 * sum(bool(row[c]) and truth(row[c]) is None for row in table.rows) < len(table.rows)
    ]
    ticks = [column for column in ticks if any(truth(row[column]) is not None for row in table.rows if row[column])]
    graded = any(column_key(table.header[column]) in _GRADES for column in others if column not in ticks)
    return ticks if table.start and len(ticks) > 1 and not graded else []


def _ticked(table: Table, row: Row, columns: list[int]) -> tuple[str, ...]:
    for column in columns:
        if truth(row[column]) is None:
            raise table.error(row, f"{row[column]!r} under {table.header[column]} is neither 0 nor 1")
    return tuple(sorted(table.header[column] for column in columns if truth(row[column])))


def _undivided(cell: str) -> tuple[str, ...]:
    return (name,) if (name := one_class(cell)) else ()


def _divider(collector: Collector, sources: list[tuple[Table, int]]) -> Callable[[str], tuple[str, ...]]:
    """How to cut a cell into classes. `red;dress` is two, but `golden retriever` and `tench, Tinca tinca` are one."""
    cells = {clean(row[column]) for table, column in sources for row in table.rows}
    plural = any(column_key(table.header[c]) in ("labels", "tags", "classes", "categories") for table, c in sources)

    def recombines(mark: str) -> bool:
        """Whether most of the parts come back in other company, as the words of names do not."""
        parts = Counter(part for cell in cells for part in {part.strip() for part in cell.split(mark)} if part)
        return any(mark in cell for cell in cells) and 2 * sum(count > 1 for count in parts.values()) >= len(parts)

    listed = all(re.fullmatch(r"\[.*]|", cell) for cell in cells)  # as pandas writes a list
    marks = [mark for mark in ";|" if any(mark in cell for cell in cells)]
    if any("," in cell for cell in cells) and (listed or plural or recombines(",")):
        marks.append(",")
    spaced = [cell.split() for cell in cells if " " in cell]
    words = {word for parts in spaced for word in parts}
    separable = all(map(str.isdecimal, words)) or (len(spaced) > 1 and len(words & cells) >= 0.75 * len(words))
    if not marks and not listed and words and (separable or (plural and recombines(" "))):
        marks.append(" ")
    if marks:
        collector.note("format", f"an image may have several labels, separated by {' or '.join(map(repr, marks))}")

    def divide(cell: str) -> tuple[str, ...]:
        parts = [] if _ERROR.fullmatch(cell) else re.split(f"[{''.join(marks)}]", cell) if marks else [cell]
        return tuple(sorted({clean(part.strip("[]'\" ") if listed else part) for part in parts} - _MISSING))

    return divide


def _joined(collector: Collector, images: list[list[Sample]]) -> list[Sample]:
    """Many images on several rows are several labels. A few are slips, which the checks then report as conflicts."""
    labellings = [{sample.labels: sample for sample in rows if sample.labels} or {(): rows[0]} for rows in images]
    repeated = sum(len(rows) > 1 for rows in labellings)
    if repeated > max(1, len(images) / 10):
        collector.note("format", f"{repeated:,} images are on several rows, and have the labels of all of them")
    elif not any(len(labels) > 1 for rows in labellings for labels in rows):
        return [sample for rows in labellings for sample in rows.values()]
    return [replace(rows[0], labels=tuple(sorted({name for row in rows for name in row.labels}))) for rows in images]
