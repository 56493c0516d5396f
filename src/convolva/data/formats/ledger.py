"""Which files of a folder are still as a model wrote them.

An editor keeps a file's own marks when it saves corrections, and YOLO has no room for any, so only a digest can tell.
"""

from __future__ import annotations

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from convolva.data.records import Dataset, Finding, counted
from convolva.errors import InputError

AUTHOR = "Convolva model"  # and then its title, in the formats that have room for that
NAME = ".predicted"  # a line for each writing, with a SHA-256 and a path. The last of a path counts.


class Ledger:
    def __init__(self, folder: Path) -> None:
        self._folder, self._digests = folder, dict[str, str]()
        with suppress(OSError):  # without it, every file is taken to be a person's
            lines = (line.partition(" ") for line in (folder / NAME).read_text("ascii", "replace").splitlines())
            self._digests = {key: digest for digest, _, key in lines}

    def __contains__(self, file: Path) -> bool:
        return (digest := self._digests.get(self._key(file))) is not None and file.is_file() and digest == _digest(file)

    def refuse_to_replace(self, file: Path) -> None:
        if os.path.lexists(file) and file not in self:
            raise InputError(
                f"--labels would overwrite {file}, which has been corrected since, or is not a model's. "
                "Choose another folder."
            )

    def record(self, file: Path) -> None:
        self._digests[key := self._key(file)] = digest = _digest(file)
        with (self._folder / NAME).open("a", encoding="ascii") as lines:
            print(digest, key, file=lines)

    def _key(self, file: Path) -> str:
        return quote(os.fsencode(Path(os.path.relpath(file, self._folder)).as_posix()))


def uncorrected(dataset: Dataset, folder: Path) -> list[Finding]:
    """A model that is scored on its own answers seems never to be wrong."""
    if not (folder / NAME).is_file():
        return []
    ledger = Ledger(folder)
    files = tuple(str(file) for file in dataset.files.labels if file in ledger)
    message = f"a model's answers, which nobody has corrected, are taken as labels: {counted(len(files), 'file')}"
    return [Finding("predicted", message, files)] if files else []


def _digest(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
