"""The CSV file: a row for each image, with the person's label or else the model's suggestion."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from convolva.data.formats.columns import LABELLED_COLUMNS, column_key, inert
from convolva.data.formats.label_csv import is_labelled, one_class
from convolva.data.formats.table import parse_table
from convolva.data.records import Sample
from convolva.errors import InputError
from convolva.host.atomic import write_together
from convolva.label.pile import Pile, name_from

_OURS = len(LABELLED_COLUMNS)
_DELIMITING = re.compile(r'[,;|"\t\r\n]')  # to any reader that guesses the delimiter


class Sheet:
    """It keeps what others have added: further columns, and the rows of images that are not in the pile."""

    def __init__(self, file: Path, pile: Pile) -> None:
        self.file, self._pile = file, pile
        self._keep((), {})
        self._stamp: tuple[int, int] | None = None

    @property
    def edited(self) -> bool:
        """Whether the file has content that this object has neither read nor written."""
        return self._stamp_now() not in (None, self._stamp)

    def read(self) -> dict[str, str]:
        """The label of each image that has one."""
        stamp, table = self._stamp_now(), parse_table(self.file)
        if not is_labelled(table):
            raise InputError(
                f"{self.file} does not begin with the columns {', '.join(LABELLED_COLUMNS)}, so `label` leaves it as "
                "it is. Give another --out. A label file inside the folder is then read, to start from."
            )
        labels: dict[str, str] = {}
        further = {}
        for row in table.rows:
            if not row[0]:
                raise table.error(row, "this row names no image; fill that cell in, or remove the row")
            name, label = row[0], one_class(row[1])
            if name not in self._pile.images:
                name = name_from(self._pile.home, self._pile.home / name.replace("\\", "/"))
            if label and labels.setdefault(name, label) != label:
                raise table.error(row, f"{name} has another label further up; remove one of the two rows")
            if label or row.cells[_OURS:]:
                further[name] = row.cells[_OURS:]
        self._keep(table.header[_OURS:], further)
        self._stamp = stamp
        return labels

    def adopt(self, samples: Mapping[str, Sample]) -> None:
        """Keep their splits, and the further columns of the table that they came from."""

        def cells_of(sample: Sample) -> dict[str, str]:
            taken = (*LABELLED_COLUMNS, "split")
            cells = {key: cell for key, cell in sample.columns.items() if column_key(key) not in taken}
            return {"split": sample.split, **cells} if sample.split else cells

        rows = {name: cells_of(sample) for name, sample in samples.items()}
        columns = tuple({key: None for cells in rows.values() for key in cells})
        self._keep(columns, {name: tuple(cells.get(key, "") for key in columns) for name, cells in rows.items()})

    def write(self, labels: Mapping[str, str], suggestions: Mapping[str, str]) -> None:
        cell = cache(lambda name: _quoted(inert(name)))
        lines = [
            f"{start},{cell(labels[name])},{end}"
            if name in labels
            else f"{start},,{cell(suggestions.get(name, ''))}{end}"
            for name, start, end in self._rows
        ]
        # Without the byte-order mark, Excel misreads every name that is not ASCII.
        write_together({self.file: "\r\n".join([self._header, *lines, ""]).encode("utf-8-sig")})
        self._stamp = self._stamp_now()

    def _keep(self, columns: tuple[str, ...], further: Mapping[str, tuple[str, ...]]) -> None:
        """Format once what no step changes."""

        def end(cells: tuple[str, ...]) -> str:
            return "".join(f",{_quoted(cell)}" for cell in cells) + "," * (len(columns) - len(cells))

        self._header = ",".join(LABELLED_COLUMNS) + end(tuple(map(inert, columns)))
        names = {**self._pile.images, **further}
        self._rows = [(name, _quoted(_as_path(name)), end(further.get(name, ()))) for name in names]

    def _stamp_now(self) -> tuple[int, int] | None:
        try:
            status = self.file.stat()
        except FileNotFoundError:
            return None
        return (status.st_mtime_ns, status.st_size) if status.st_size else None


def _as_path(name: str) -> str:
    """`./=1.jpg` is no formula, and unlike `'=1.jpg` it is still the file's path. Readers strip a leading space."""
    return name if inert(name) == name == name.lstrip() else f"./{name}"


def _quoted(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"' if _DELIMITING.search(cell) else cell
