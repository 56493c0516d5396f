"""A data frame, read as the CSV file that it would make in the current folder. No library of them is imported."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol, cast

from convolva.data.formats.table import parse_text
from convolva.data.formats.tree import Parsed, Tree, Wanted
from convolva.errors import InputError


class DataFrame(Protocol):
    """Of pandas, or of Polars."""

    @property
    def columns(self) -> Any: ...


Data = str | os.PathLike[str] | DataFrame


def source_of(data: Data) -> Path:
    """Its path, or what messages call a data frame."""
    if isinstance(data, str | os.PathLike):
        return Path(data).expanduser()
    if not (hasattr(data, "to_csv") or hasattr(data, "write_csv")):
        raise InputError(f"a {type(data).__name__} is not labelled data: pass a folder, a label file or a DataFrame")
    return Path("DataFrame")


def tree_of(data: Data, wanted: Wanted) -> Tree:
    return Tree(source_of(data), wanted) if isinstance(data, str | os.PathLike) else _TableTree(data, wanted)


class _TableTree(Tree):
    """Its one file is a table in memory."""

    def __init__(self, frame: DataFrame, wanted: Wanted) -> None:
        super().__init__(Path(), wanted)
        self.source, self.is_folder = source_of(frame), False
        self._table = parse_text(self.source, _as_csv(frame))

    def ending(self, *suffixes: str) -> list[Path]:
        return [self.source] if ".csv" in suffixes else []

    def parsed(self, parse: Callable[[Path], Parsed], file: Path) -> Parsed:
        return cast(Parsed, self._table)


def _as_csv(frame: Any) -> str:
    if hasattr(frame, "write_csv"):
        return frame.write_csv()
    # An index may hold the file names. Mere row numbers would pass for a column of classes.
    # Whole numbers have become floats if one is missing, and would be the classes `0.0` and `1.0`.
    return frame.convert_dtypes().to_csv(index=any(frame.index.names) or frame.index.inferred_type != "integer")
