"""CSV files as people and spreadsheets save them: what the four table formats share."""

from __future__ import annotations

import csv
import io
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

from convolva.data.files import IMAGE_SUFFIXES, split_mentioned, split_named
from convolva.data.formats.columns import (
    BLANKS,
    FILE_COLUMNS,
    LABEL_COLUMNS,
    SPLIT_COLUMNS,
    SPLIT_FLAGS,
    column_key,
    from_inert,
    truth,
)
from convolva.data.formats.reading import EXCERPT_BYTES, clean, decoded, excerpt, read_text
from convolva.data.formats.tree import Tree
from convolva.data.records import Split
from convolva.errors import InputError

_LOOK_AHEAD = 50  # rows in which to find the delimiter and the header
_IMAGE_ENDINGS = tuple(IMAGE_SUFFIXES)
_SWALLOWED_ROW = re.compile(r"[\r\n].*\.(jpe?g|png|bmp|tiff?|webp)\b", re.IGNORECASE)
_GROUPED = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+") for mark in ",."}


@dataclass(frozen=True, slots=True)
class Row:
    line: int
    cells: tuple[str, ...]

    def __getitem__(self, column: int | None) -> str:
        return self.cells[column] if column is not None and column < len(self.cells) else ""


@dataclass(frozen=True)
class Table:
    file: Path
    delimiter: str
    lines: tuple[Row, ...]  # every row that is not blank
    start: int  # of the rows after the header; 0 if there is none

    @cached_property
    def header(self) -> tuple[str, ...]:
        if self.start:
            return tuple(clean(from_inert(cell)) for cell in self.lines[self.start - 1].cells)
        return ("",) * max((len(row.cells) for row in self.lines), default=0)

    @cached_property
    def rows(self) -> list[Row]:
        """The data, without the header again where files were joined, and without comments and totals."""
        header = self.lines[self.start - 1].cells if self.start else None
        return [row for row in self.lines[self.start :] if row.cells != header and not _is_comment(row)]

    @cached_property
    def image_column(self) -> int | None:
        counts = Counter(column for row in self.rows[:_LOOK_AHEAD] for column in image_cells(row))
        named = self.column(*FILE_COLUMNS)
        return named if named in counts or not counts else counts.most_common(1)[0][0]

    def has(self, *names: str) -> bool:
        return any(column_key(heading) in names for heading in self.header)

    def column(self, *names: str) -> int | None:
        """The first of these columns that the table has, whatever its letter case and punctuation."""
        keys = [column_key(name) for name in self.header]
        name = next((name for name in names if name in keys), None)
        if name and keys.count(name) > 1:
            raise InputError(f"{self.file}: two columns are called {name}; rename or remove one")
        return keys.index(name) if name else None

    def records(self, tree: Tree) -> Iterator[tuple[str, Split | None, Row]]:
        """Each row, with its image as written and its split."""
        for row in self.rows:
            written = from_inert(row[self.image_column])
            if not written:
                raise self.error(row, "this row names no image; fill that cell in, or remove the row")
            if len(row.cells) > len(self.header):
                raise self.error(
                    row, f"this row has more cells than the header; quote cells that hold {self.delimiter!r}"
                )
            yield written, self._split(row, self.split_column) or tree.split_of(self.file), row

    def chosen_columns(self, label_column: str) -> list[int]:
        """Those that the user has named: one, or several between commas. Empty if the table lacks any."""
        for names in ([label_column], label_column.split(",")):
            exact = [
                self.header.index(name) if name in self.header else self.column(column_key(name)) for name in names
            ]
            if None not in exact:
                return [column for column in exact if column is not None]
        return []

    def denies(self, row: Row) -> bool:
        """Whether the row says that its class is absent, as Open Images does with a confidence of 0."""
        return bool(re.fullmatch(r"0([.,]0*)?", row[self._confidence_column]))

    def size_columns(self) -> list[int | None]:
        """The columns of the image's width and height."""
        return [self.column(f"image{side}", f"img{side}", side) for side in ("width", "height")]

    def other_cells(self, row: Row, used: Iterable[int | None]) -> dict[str, str]:
        skipped = {*used, self.image_column}
        return {name: row[column] for column, name in enumerate(self.header) if name and column not in skipped}

    def numbers(self, columns: Sequence[int | None]) -> Callable[[Row], list[float]]:
        """A reader of these columns, which gives NaN for a blank. The columns as a whole tell 1,5 from 1,500."""
        cells = {row[column] for row in self.rows for column in columns}
        marks = set(map(_decimal_mark, cells)) - {None}
        decimal = marks.pop() if len(marks) == 1 else None

        def number(row: Row, column: int | None) -> float:
            if decimal != ",":
                try:
                    return float(row[column])
                except ValueError:
                    pass
            cell = re.sub(r"[\s'\u2019]|px$", "", unicodedata.normalize("NFKC", row[column])).replace("\u2212", "-")
            if cell.lower() in BLANKS:
                return math.nan
            mark = _decimal_mark(cell) or decimal or ("," if "," in cell and self.delimiter == ";" else ".")
            where = f"{row[column]!r} under {self.header[column or 0]}"
            if "," in cell and not (_decimal_mark(cell) or decimal or self.delimiter == ";"):
                raise self.error(row, f"{where} could be a decimal or thousands; write it without the comma")
            try:
                return float(cell.replace(",.".replace(mark, ""), "").replace(",", "."))
            except ValueError:
                raise self.error(row, f"{where} is not a number") from None

        return lambda row: [number(row, column) for column in columns]

    def error(self, row: Row, message: str) -> InputError:
        return InputError(f"{self.file}, line {row.line}: {message}")

    @cached_property
    def _confidence_column(self) -> int | None:
        return self.column("confidence", "conf")

    @cached_property
    def split_column(self) -> int | None:
        """`set` and `dataset` can mean other things; `split` cannot, and nor can a column of nothing but splits."""
        column = self.column(*SPLIT_COLUMNS)
        if column is not None and column_key(self.header[column]) in ("split", *SPLIT_FLAGS):
            return column
        if column is not None and any(split_named(row[column]) for row in self.rows):
            return column
        others = (column for column, name in enumerate(self.header) if name and column_key(name) not in LABEL_COLUMNS)
        for column in others:
            if all(split_named(row[column]) for row in self.rows) and len({row[column] for row in self.rows}) > 1:
                return column
        return None

    def is_true(self, row: Row, column: int | None) -> bool:
        if (value := truth(row[column])) is None and row[column].lower() not in BLANKS:
            raise self.error(row, f"{row[column]!r} under {self.header[column or 0]} is neither 0 nor 1")
        return bool(value)

    def _split(self, row: Row, column: int | None) -> Split | None:
        if column is None or not row[column]:
            return None
        if sides := SPLIT_FLAGS.get(column_key(self.header[column])):
            return sides[not self.is_true(row, column)]
        if split := split_mentioned(row[column]):
            return split
        raise self.error(row, f"the split {row[column]!r} is not train, val or test")


def find_tables(tree: Tree, recognises: Callable[[Table], bool]) -> list[Path]:
    """The tables of one format."""
    found = []
    for file in tree.ending(".csv", ".tsv") if tree.is_folder else tree.ending(".csv", ".tsv", ".txt", ".tab"):
        if tree.is_folder and re.search("submission|predict", file.stem.lower()):
            continue
        try:
            table = tree.parsed(first_rows, file)
        except InputError as error:
            if tree.named_as_labels(file) or tree.split_of(file):
                raise
            tree.problems[file] = error
        else:
            found += [file] * recognises(table)
    return tree.without_repeats(found)


def tables(tree: Tree, files: list[Path]) -> list[Table]:
    return [tree.parsed(parse_table, file) for file in files]


def parse_table(file: Path) -> Table:
    return parse_text(file, read_text(file))


def first_rows(file: Path) -> Table:
    """Enough of a table to tell its format, however large it is."""
    start = excerpt(file)
    whole_lines = start[: max(start.rfind(b"\n"), start.rfind(b"\r")) + 1] if len(start) == EXCERPT_BYTES else start
    return parse_text(file, decoded(file, whole_lines))


def parse_text(file: Path, text: str) -> Table:
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))  # a cell may hold a brush mask
    if "\0" in text:
        raise InputError(f"{file}: this is not UTF-8. Save it as UTF-8 (in Excel, 'CSV UTF-8')")
    try:
        delimiter = max("\t;,|", key=lambda delimiter: _regularity(text, delimiter))
        lines = tuple(_rows(text, delimiter))
    except csv.Error as error:
        raise InputError(
            f"{file}: this is not a valid CSV file ({error}); look for a quote that is not closed"
        ) from error
    for row in lines:
        if any(delimiter in cell and _SWALLOWED_ROW.search(cell) for cell in row.cells):
            raise InputError(f"{file}, line {row.line}: a quote here is not closed, and swallows the rows after it")
    return Table(file, delimiter, lines, _start(lines[:_LOOK_AHEAD]))


def _rows(text: str, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    line = 1
    for cells in reader:
        cells = [cell.strip() for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield Row(line, tuple(cells))
        line = reader.line_num + 1


def _regularity(text: str, delimiter: str) -> tuple[int, int]:
    """How well a delimiter cuts the first rows: into whole file names, and into equally many cells."""
    rows = [row for row in islice(_rows(text[: 1 << 16], delimiter), _LOOK_AHEAD) if len(row.cells) > 1]
    whole = sum(_is_header(row) or bool(image_cells(row)) for row in rows)
    return whole, max(Counter(len(row.cells) for row in rows).values(), default=0)


def _start(lines: Sequence[Row]) -> int:
    """Where the data starts. A title may stand above the header, and a table of images may have no header."""
    first = next((index for index, row in enumerate(lines) if image_cells(row) and len(row.cells) > 1), len(lines))
    above = [index for index, row in enumerate(lines[:first]) if len(row.cells) > 1]
    named = [index for index in above if _is_header(lines[index])]
    # Without a file name to show where the data is, later candidates may be data themselves.
    return (named or above or [-1])[-1 if first < len(lines) else 0] + 1


def _is_header(row: Row) -> bool:
    return any(column_key(cell) in FILE_COLUMNS for cell in row.cells)


def image_cells(row: Row) -> list[int]:
    return [column for column, cell in enumerate(row.cells) if cell.lower().endswith(_IMAGE_ENDINGS)]


def _is_comment(row: Row) -> bool:
    return bool(re.match(r"#|```|(sub|grand )?total:?$", row[0], re.IGNORECASE)) and not image_cells(row)


def _decimal_mark(cell: str) -> str | None:
    """The decimal mark, where the cell alone settles it: 1,5 and 1.234,5 do, and 1,234 does not."""
    mark = next((character for character in reversed(cell) if character in ",."), None)
    return None if mark is None or _GROUPED[mark].fullmatch(cell) else mark
