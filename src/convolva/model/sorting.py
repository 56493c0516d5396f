"""`predict --sort`: a copy of each image in a folder for its class."""

from __future__ import annotations

import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from convolva.data.files import is_clutter
from convolva.data.formats.tree import name_key
from convolva.data.sources import Frame, ImageSource, Page
from convolva.errors import InputError
from convolva.host.console import note
from convolva.model.copies import content_of, copy_name, frame_name, holds
from convolva.model.outputs import Output, Writer, absolute, require_writable
from convolva.tasks.decoder import Decoder, Failure, Result

UNSURE, UNFAMILIAR = "_unsure", "_unfamiliar"

_LONGEST = 200  # bytes of a name, where file systems take 255
# What Windows refuses covers what any system does, and the folder may be copied there.
_FORBIDDEN = re.compile(r'[<>:"/\\|?*\x00-\x1f\x7f\ud800-\udfff]|[. ]$')
_DEVICES = re.compile(r"(con|prn|aux|nul|(com|lpt)\d|conin\$|conout\$) *(\..*)?", re.IGNORECASE)


def sorted_copies(folder: Path, decoder: Decoder[Any]) -> Output:
    if not decoder.has_classes:
        raise InputError(f"--sort needs classes, and the task {decoder.config.task} has none. Leave it out.")
    names = folder_names(decoder.classes)
    return Output.by(_sorter(folder, names), [folder / name for name in (*names.values(), UNSURE, UNFAMILIAR)])


def folder_names(classes: Sequence[str]) -> dict[str, str]:
    """For each class a name that is its alone, and is one plain, visible folder."""
    key = str if sys.platform == "linux" else name_key
    names, taken = {}, {UNSURE, UNFAMILIAR}
    for name in sorted(classes, key=lambda name: _plain(name) != name):  # one that is plain already keeps its name
        spellings = (_numbered(_plain(name), number) for number in count(1))
        names[name] = next(one for one in spellings if key(one) not in taken)
        taken.add(key(names[name]))
    return names


def _plain(name: str) -> str:
    name = _FORBIDDEN.sub("_", name.encode(errors="replace")[:_LONGEST].decode(errors="ignore"))
    return f"_{name}" if not name or is_clutter(name) or _DEVICES.fullmatch(name) else name


def _numbered(stem: str, number: int) -> str:
    return stem if number == 1 else f"{stem}-{number}"


@contextmanager
def _sorter(folder: Path, names: dict[str, str]) -> Iterator[Writer]:
    require_writable(folder)
    tried, told = Counter[Path](), set[str]()

    def place(wanted: Path, content: bytes) -> None:
        """Under the first name that is free, unless an earlier run has put the same image there."""
        wanted.parent.mkdir(exist_ok=True)
        while True:
            tried[wanted] += 1
            target = wanted.with_stem(_numbered(wanted.stem, tried[wanted]))
            if holds(target, content) or _created(target, content):
                return

    def write(result: Result, source: ImageSource) -> None:
        if isinstance(result, Failure):
            return
        classes = [] if result.unfamiliar else list(dict.fromkeys(one.label for one in result.annotations()))
        content, name = content_of(source), _name(Path(result.image), source)
        for place_name in [names[one] for one in classes] or [UNFAMILIAR if result.unfamiliar else UNSURE]:
            if absolute(wanted := folder / place_name / name) != absolute(result.image):  # an earlier run's copy
                place(wanted, content)
        for one in classes:
            if names[one] != one and one not in told:
                told.add(one)
                note(f"The class {one} cannot be the name of a folder, so its images are in {folder / names[one]}.")

    yield write


def _name(file: Path, source: ImageSource) -> str:
    if isinstance(source, Frame):
        return f"{file.stem}.{frame_name(source)}"
    return copy_name(file, source) if isinstance(source, Page) else file.name


def _created(target: Path, content: bytes) -> bool:
    """False if the name is taken, be it by a broken link or by another program at this moment."""
    try:
        file = target.open("xb")
    except (FileExistsError, IsADirectoryError):
        return False
    try:
        with file:
            file.write(content)
    except BaseException:
        target.unlink()
        raise
    return True
