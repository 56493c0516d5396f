"""Answers written as tables: a row for each answer or object, or a row of counts for each image."""

from __future__ import annotations

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from convolva.data.sources import Page
from convolva.errors import InputError
from convolva.host.atomic import free_name, in_use
from convolva.host.console import note
from convolva.model.predictor import Failure
from convolva.tasks.decoder import Decoder, Result, plain
from convolva.tasks.dense.decoder import Masked
from convolva.tasks.dense.measurements import PixelSize

Writer = Callable[[Result, str | Page], None]  # takes a result, and its image

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")
_ENDINGS = {"--csv": r",error($|,unfamiliar$|,\"?score_)", "--counts": r",total$"}  # of each kind's header


@contextmanager
def table(
    path: Path, decoder: Decoder[Any], pages: bool = False, unfamiliar: bool = False, size: PixelSize | None = None
) -> Iterator[Writer]:
    """`pages` adds a column for the page of a stack, and `unfamiliar` a last one, for a model that can tell."""
    header = ["image", *["page"] * pages, *decoder.columns, "error", *decoder.score_columns]
    header += ["unfamiliar"] * unfamiliar

    def write(result: Result, image: str | Page) -> None:
        flag = None if result.unfamiliar is None else str(result.unfamiliar).lower()
        for row in (result.measure(image, size) if isinstance(result, Masked) else result.rows()) or [{}]:
            cells = plain({"image": result.image, "page": result.page, **row, "unfamiliar": flag})
            add(map(cells.get, header))

    with _rows(path, "--csv", header) as add:
        yield write


@contextmanager
def counts_table(path: Path, names: Sequence[str], pages: bool = False) -> Iterator[Writer]:
    """The cells of an image that could not be read stay empty, since a zero would be a count."""

    def write(result: Result, image: str | Page) -> None:
        found = result.counts()
        counts = [*(found.get(name, 0) for name in names), sum(found.values())]
        add([result.image, *[result.page] * pages, *([None] * len(counts) if isinstance(result, Failure) else counts)])

    with _rows(path, "--counts", ["image", *["page"] * pages, *names, "total"]) as add:
        yield write


@contextmanager
def _rows(path: Path, flag: str, header: Sequence[str]) -> Iterator[Callable[[Iterable[object]], object]]:
    try:
        file = _new_table(path, flag)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}. Choose another {flag}.") from error
    with file:
        rows = csv.writer(file)
        rows.writerow(map(_inert, header))
        yield lambda cells: rows.writerow(map(_inert, cells))


def _new_table(path: Path, flag: str) -> TextIO:
    try:
        if path.is_file() and not _is_our_table(path, flag):
            raise InputError(f"{flag} would overwrite {path}, which is not a table of answers. Give it another name.")
        path.parent.mkdir(parents=True, exist_ok=True)
        # Without the byte-order mark, Excel misreads every name that is not ASCII.
        return path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="")
    except OSError as error:
        if not in_use(path, error):
            raise
    file = _new_table(free_name(path), flag)
    note(f"{path} is open in another program, so the answers go to {file.name}.")
    return file


def _is_our_table(path: Path, flag: str) -> bool:
    """Or empty. A slip must not replace the user's labels, or the first image of `--csv photos/*`."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        header = file.readline(1 << 20).rstrip()
    return not path.stat().st_size or (header.startswith("image,") and bool(re.search(_ENDINGS[flag], header)))


def _inert(cell: object) -> object:
    """A spreadsheet runs text that looks like a formula, unless an apostrophe comes first."""
    risky = isinstance(cell, str) and (cell.startswith(_FORMULA_STARTS) or cell.lstrip().startswith(_FORMULA_STARTS))
    return f"'{cell}" if risky else cell
