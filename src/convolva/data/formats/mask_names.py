"""The file beside masks that names their values: a list of classes, or a table of names with numbers or colours."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from convolva.data.formats.reading import clean, read_json, read_text, valid
from convolva.data.formats.tree import Tree
from convolva.data.records import BACKGROUND
from convolva.errors import InputError

_CALLED = re.compile(r"_?(class(es)?|labels?|id2label|colou?rs?)([ _-]?(names?|dict|map|colou?rs?))?(_seg)?")
_NUMBER, _HEX = re.compile(r"-?\d+([.,]0+)?"), re.compile(r"#[0-9a-fA-F]{6}")
_BACKGROUNDS = (BACKGROUND, "bg", "unlabeled", "unlabelled", "none", "other")


@dataclass(frozen=True)
class Key:
    file: Path | None = None
    by_number: Mapping[int, str] = field(default_factory=dict)
    by_colour: Mapping[int, str] = field(default_factory=dict)
    listed: tuple[str, ...] = ()  # where the file has only names

    def names(self, values: Collection[int], colours: Mapping[int, int]) -> dict[int, str]:
        """Of those of the values that it names. `colours` has the colour of each value, if they have any."""
        if self.by_colour and (colours or not self.by_number):
            shown = {value: colours.get(value, value * 0x010101) for value in values}
            if named := {value: self.by_colour[one] for value, one in shown.items() if one in self.by_colour}:
                return named if colours or len(named) == len(values) else dict(enumerate(self.by_colour.values()))
        if not self.listed:
            return {value: self.by_number[value] for value in values if value in self.by_number}
        named_first, others = self.listed[0].strip("_").lower() in _BACKGROUNDS, sorted(set(values) - {0})
        if max(values) > len(self.listed):  # such as 0, 128 and 255, or colours, which have no order
            whole = [0, *others] if named_first or len(others) < len(self.listed) else others
            ordered = len(whole) == len(self.listed) and (not colours or len(others) == 1)
            return dict(zip(whole, self.listed, strict=True)) if ordered else {}
        return dict(enumerate(self.listed, int(not named_first and max(values) == len(self.listed))))


def read_key(tree: Tree, stems: Collection[str]) -> Key:
    """The nearest such file. One that lists the images, which have these `stems`, is something else."""
    files = [
        file
        for file in tree.surroundings
        if file.suffix.lower() in (".txt", ".csv", ".tsv", ".names", ".json") and _CALLED.fullmatch(file.stem.lower())
    ]
    for file in sorted(files, key=lambda file: len(file.parts)):
        rows = _json_rows(file) if file.suffix.lower() == ".json" else _text_rows(file)
        if rows and not any("." in cell and Path(cell).stem in stems for row in rows for cell in row):
            return _key(file, rows)
    return Key()


def _text_rows(file: Path) -> list[list[str]]:
    lines = [line.strip() for line in read_text(file).splitlines()]
    lines = [line for line in lines if not line.startswith(("#", "sep=")) or _HEX.match(line)]
    rows = (
        re.split(r"[,;:=|\t()\[\]]|(?<![^\W\d_]) +(?=\S)(?<=\d )|(?<=\D) +(?=\d+ +\d+ +\d+$)", line) for line in lines
    )
    return [cells for row in rows if (cells := [text for cell in row if (text := clean(cell).strip("\"' "))])]


def _json_rows(file: Path) -> list[list[str]]:
    """A list of names, or a map between names and numbers or colours. Any other JSON is some format's labels."""
    document = read_json(file)
    if isinstance(document, list):
        return [[clean(name)] for name in document] if all(isinstance(name, str) for name in document) else []
    with valid(file, "JSON"):
        rows = [[key, *(value if isinstance(value, list) else [value])] for key, value in document.items()]
    if not all(isinstance(cell, str | int) for row in rows for cell in row):
        return []
    return [[clean(cell) if isinstance(cell, str) else json.dumps(cell) for cell in row] for row in rows]


def _key(file: Path, rows: list[list[str]]) -> Key:
    by_number, by_colour = dict[int, str](), dict[int, str]()
    for row in rows:
        numbers = [int(float(cell.replace(",", "."))) for cell in row if _NUMBER.fullmatch(cell)]
        colours = [int(cell[1:], 16) for cell in row if _HEX.fullmatch(cell)]
        name = next((cell for cell in row if not (_NUMBER.fullmatch(cell) or _HEX.fullmatch(cell))), None)
        if len(numbers) >= 3 and all(0 <= part < 256 for part in numbers[-3:]):
            numbers, colours = numbers[:-3], [int.from_bytes(bytes(numbers[-3:]))]
        for table, codes in ((by_number, numbers), (by_colour, colours)):
            if name and codes and table.setdefault(codes[0], name) != name:
                raise InputError(f"{file}: {table[codes[0]]} and {name} have the same value; give each its own")
    if by_number or by_colour:
        return Key(file, by_number, by_colour)
    names = [name for row in rows for name in (row if len(rows) == 1 else row[:1]) if name != "__ignore__"]
    return Key(file, listed=tuple(names))
