"""Text files with a line for each image, as research data sets have them: its name or number, and perhaps words."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from convolva.data.files import IMAGE_SUFFIXES
from convolva.data.formats.reading import glimpse, read_text
from convolva.data.formats.tree import Tree
from convolva.errors import InputError

_INDEX = "images.txt"  # of a number and an image on each line. The lists beside it call images by those numbers.
_HEADER = 2  # lines at most: a count, and the names of the columns
_TRIED = 1000  # lines, of which one must name an image
_BLANK = " \t\"',;"
_GAP = re.compile(r"[\s,;\"]+")
_WITH_SUFFIX = re.compile(rf"(.+?(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))}))(?:{_GAP.pattern}|$)", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Line:
    number: int
    written: str  # the image's name
    image: Path | None
    words: tuple[str, ...]


@dataclass(frozen=True)
class ImageList:
    file: Path
    index: Path | None
    header: tuple[str, ...]
    lines: list[Line]

    @property
    def files(self) -> list[Path]:
        return [self.file, *filter(None, [self.index])]


def names_in(text: str) -> list[str]:
    return [name for line in text.splitlines() if (name := line.strip(_BLANK))]


def is_table(file: Path) -> bool:
    return file.suffix.lower() in (".csv", ".tsv")


def locate(tree: Tree, written: str, file: Path, aliases: Mapping[str, Path] | None = None) -> Path | None:
    """None, also where it could be either of two. `aliases` are other names for the images."""
    try:
        return tree.locate(written, file) or (aliases or {}).get(written.removesuffix(".xml"))
    except InputError:
        return None


def read_list(tree: Tree, file: Path, aliases: Mapping[str, Path] | None = None) -> ImageList | None:
    """None, unless it names images."""
    if tree.namesakes(file.stem):  # it is about that one image
        return None
    numbered = tree.parsed(_read_index, file.with_name(_INDEX))

    def parse(number: int, text: str) -> Line:
        """A name without its extension may hold spaces, or be followed by one word or by several."""
        gaps = [gap.start() for gap in _GAP.finditer(text)] or [len(text)]
        if (match := _WITH_SUFFIX.match(text)) or text[: gaps[0]] in numbered:
            ends = [match.end(1) if match else gaps[0]]
        else:
            ends = [len(text), gaps[-1], gaps[0]]
        for end in ends:
            if image := locate(tree, written := numbered.get(text[:end], text[:end]), file, aliases):
                break
        return Line(number, written, image, tuple(_GAP.split(text[end:])[1:]))

    if not any(parse(0, text).image for text in names_in(glimpse(file).decode("utf-8-sig", "ignore"))[:_TRIED]):
        return None
    texts = [text.strip(_BLANK) for text in read_text(file).splitlines()]
    lines = [parse(number, text) for number, text in enumerate(texts, 1) if text]
    lines = [line for line in lines if line.image or not line.written.startswith("#")]
    if _WITH_SUFFIX.match(lines[-1].written):  # a count may be the last image's name, too
        above = list(takewhile(lambda line: not _WITH_SUFFIX.match(line.written), lines[:_HEADER]))
    else:
        above = lines[: is_table(file) and not lines[0].image]
    by_number = any(line.written not in texts[line.number - 1] for line in lines)
    header = (above[-1].written, *above[-1].words) if above else ()
    return ImageList(file, file.with_name(_INDEX) if by_number else None, header, lines[len(above) :])


def read_key(file: Path) -> dict[str, str]:
    """What each number stands for. It is empty unless the file is there, and every line is a number and a name."""
    pattern = re.compile(rf"(\d+){_GAP.pattern}(.+)")
    start = names_in(glimpse(file).decode("utf-8-sig", "ignore"))
    matches = [*map(pattern.fullmatch, names_in(read_text(file)))] if start and pattern.fullmatch(start[0]) else []
    return {match[1]: match[2] for match in matches if match} if all(matches) else {}


def _read_index(file: Path) -> dict[str, str]:
    key = read_key(file)
    return key if all(map(_WITH_SUFFIX.fullmatch, key.values())) else {}
