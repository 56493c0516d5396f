"""The file beside masks that names their values: a list of classes, or a table of names with numbers or colours."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from convolva.data.files import is_image
from convolva.data.formats.reading import clean, read_json, read_text, valid
from convolva.data.formats.tree import Tree
from convolva.data.records import BACKGROUND
from convolva.errors import InputError

_CALLED = re.compile(r"_?(class(es)?|labels?|id2label|colou?rs?|names?)([ _-]?(names?|dict|map|colou?rs?))?(_seg)?")
_NUMBER, _HEX = re.compile(r"[(\[]?(-?\d+)(?:\.0+)?[)\]]?"), re.compile(r"#[0-9a-fA-F]{6}")
_CELL = re.compile(r' *"[^"]*"|[^,;:|\t]+')
_SPACED = re.compile(r"(?:(.*\D) )?(\d+) (\d+) (\d+)(?: (\D.*))?|(\d+) (\D.*)")
_BACKGROUNDS = (BACKGROUND, "bg", "unlabeled", "unlabelled", "none", "other")


@dataclass(frozen=True)
class Key:
    file: Path | None = None
    by_number: Mapping[int, str] = field(default_factory=dict)
    by_colour: Mapping[int, str] = field(default_factory=dict)
    listed: tuple[str, ...] = ()  # where the file has only names

    def names(self, areas: Mapping[int, int], colours: Mapping[int, int], known: Mapping[int, str]) -> dict[int, str]:
        """Of those values of `areas` that it names. They may have `colours`, and names that are `known` to a model."""
        values = areas.keys()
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
        return dict(enumerate(self.listed, 0 if named_first else self._first_value(areas, known)))

    def _first_value(self, areas: Mapping[int, int], known: Mapping[int, str]) -> int:
        """Of a list that does not begin with the background. Its last class may be in none of these masks."""
        if max(areas) == len(self.listed):
            return 1
        for first in (0, 1):
            if known.get(first) == self.listed[0]:
                return first
        if 0 < 2 * areas.get(0, 0) < sum(areas.values()):  # too little for a background
            return 0
        raise InputError(
            f"{self.file} has {len(self.listed)} names, and the masks' highest value is {max(areas)}, so "
            f"{self.listed[0]} could be 0 or 1. If 0 is the background, add a first line `background`. "
            f"Otherwise number the lines, as in `0,{self.listed[0]}`."
        )


def read_key(tree: Tree, stems: Collection[str]) -> Key:
    """The nearest such file. One that lists the images, which have these `stems`, is something else."""
    files = [
        file
        for file in tree.surroundings
        if file.suffix.lower() in (".txt", ".csv", ".tsv", ".names", ".json") and _CALLED.fullmatch(file.stem.lower())
    ]
    for file in sorted(files, key=lambda file: len(file.parts)):
        lines = _json_lines(file) if file.suffix.lower() == ".json" else _text_lines(file)
        images = (Path(word) for line in lines[:20] for word in re.split(r'[,;\s"]', line))
        if lines and not any(is_image(image) and image.stem in stems for image in images):
            return _key(file, lines)
    return Key()


def _text_lines(file: Path) -> list[str]:
    lines = (line.strip() for line in read_text(file).splitlines())
    return [line for line in lines if _cells(line) and (_HEX.match(line) or not line.startswith(("#", "sep=")))]


def _json_lines(file: Path) -> list[str]:
    """A list of names, or a map between names and numbers or colours. Any other JSON is some format's labels."""
    document = read_json(file)
    if isinstance(document, list):
        return [f'"{name}"' for name in document] if all(isinstance(name, str) for name in document) else []
    with valid(file, "JSON"):
        rows = [[key, *(value if isinstance(value, list) else [value])] for key, value in document.items()]
    plain = all(isinstance(cell, str | int) for row in rows for cell in row)
    return [",".join(f'"{cell}"' for cell in row) for row in rows] if plain else []


def _cells(line: str) -> list[str]:
    """Spaces part the three numbers of a colour, and a number from a name that follows it."""
    cells = [text for cell in _CELL.findall(line) if (text := clean(cell).strip('"').strip())]
    spaced = (found.groups() if (found := _SPACED.fullmatch(cell)) else [cell] for cell in cells)
    return [part for parts in spaced for part in parts if part]


def _key(file: Path, lines: list[str]) -> Key:
    by_number, by_colour, coded = dict[int, str](), dict[int, str](), 0
    for cells in map(_cells, lines):
        numbers = [int(found[1]) for cell in cells if (found := _NUMBER.fullmatch(cell))]
        colours = [int(cell[1:], 16) for cell in cells if _HEX.fullmatch(cell)]
        name = next((cell for cell in cells if not (_NUMBER.fullmatch(cell) or _HEX.fullmatch(cell))), None)
        if len(numbers) >= 3 and all(0 <= part < 256 for part in numbers[-3:]):
            numbers, colours = numbers[:-3], [int.from_bytes(bytes(numbers[-3:]))]
        coded += bool(name and (numbers or colours))
        for table, codes in ((by_number, numbers), (by_colour, colours)):
            if name and codes and table.setdefault(codes[0], name) != name:
                raise InputError(f"{file}: {table[codes[0]]} and {name} have the same value; give each its own")
    if 2 * coded >= len(lines):  # the others are its title and its header
        return Key(file, by_number, by_colour)
    names = _cells(lines[0]) if len(lines) == 1 else [clean(line).strip('",;') for line in lines]
    header = bool(_CALLED.fullmatch(names[0].lower()))
    return Key(file, listed=tuple(name for name in names[header:] if name != "__ignore__"))
