"""Answers written as tables: a row for each answer or object, or a row of counts for each image."""

from __future__ import annotations

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from convolva.data.formats.columns import inert
from convolva.data.sources import ImageSource
from convolva.errors import InputError
from convolva.host.atomic import free_name, in_use
from convolva.host.console import note
from convolva.model.outputs import Output, Writer
from convolva.tasks.decoder import Decoder, Failure, Result, plain
from convolva.tasks.dense.decoder import Masked
from convolva.tasks.dense.measurements import PixelSize

_HEADERS = {  # by which a table of each kind is known as ours
    "--csv": r"image(,.*)?,error($|,unfamiliar$|,\"?score_)",
    "--counts": r"image,.*,total$",
}


@contextmanager
def table(
    path: Path,
    decoder: Decoder[Any],
    places: Sequence[str] = (),
    unfamiliar: bool = False,
    size: PixelSize | None = None,
    ids: bool = False,
) -> Iterator[Writer]:
    """`places` are the fields that say where in its file an image is. `unfamiliar` adds a last column."""
    header = ["image", *places, *["id"] * ids, *decoder.columns, "error", *decoder.score_columns]
    header += ["unfamiliar"] * unfamiliar

    def write(result: Result, image: ImageSource) -> None:
        flag = None if result.unfamiliar is None else str(result.unfamiliar).lower()
        shared = {name: getattr(result, name) for name in ("image", *places)} | {"unfamiliar": flag}
        for row in (result.measure(image, size) if isinstance(result, Masked) else result.rows()) or [{}]:
            add(map((plain(row) | shared).get, header))

    with rows_of(path, "--csv", header) as add:
        yield write


@contextmanager
def counts_table(path: Path, names: Sequence[str], places: Sequence[str] = ()) -> Iterator[Writer]:
    """The cells of an image that could not be read stay empty, since a zero would be a count."""

    def write(result: Result, image: ImageSource) -> None:
        found = result.counts()
        counts = [*(found.get(name, 0) for name in names), sum(found.values())]
        where = (getattr(result, name) for name in ("image", *places))
        add([*where, *([None] * len(counts) if isinstance(result, Failure) else counts)])

    with rows_of(path, "--counts", ["image", *places, *names, "total"]) as add:
        yield write


def table_output(path: Path, flag: str, writer: AbstractContextManager[Writer]) -> Output:
    with suppress(OSError):  # which is explained when the table is opened
        _refuse_to_replace(path, flag)
    return Output.by(writer, [path])


@contextmanager
def rows_of(path: Path, flag: str, header: Sequence[str]) -> Iterator[Callable[[Iterable[object]], object]]:
    try:
        file = _new_table(path, flag)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}. Choose another {flag}.") from error
    with file:
        rows = csv.writer(file)
        rows.writerow(inert_row(header))
        yield lambda cells: rows.writerow(inert_row(cells))


def _new_table(path: Path, flag: str) -> TextIO:
    try:
        _refuse_to_replace(path, flag)
        path.parent.mkdir(parents=True, exist_ok=True)
        # Without the byte-order mark, Excel misreads every name that is not ASCII. Analysis scripts expect none.
        encoding = "utf-8" if flag == "--labels" else "utf-8-sig"
        return path.open("w", encoding=encoding, errors="backslashreplace", newline="")
    except OSError as error:
        if not in_use(path, error):
            raise
    file = _new_table(free_name(path), flag)
    note(f"{path} is open in another program, so the answers go to {file.name}.")
    return file


def _refuse_to_replace(path: Path, flag: str) -> None:
    """Unless it is ours, or empty. A slip must not replace labels, or the first image of `--csv photos/*`."""
    if flag in _HEADERS and path.is_file() and path.stat().st_size:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            header = file.readline(1 << 20).rstrip()
        if not re.match(_HEADERS[flag], header):
            raise InputError(f"{flag} would overwrite {path}, which is not a table of answers. Give it another name.")


def inert_row(cells: Iterable[object]) -> list[object]:
    return [inert(cell) if isinstance(cell, str) else cell for cell in cells]
