"""Finding images and label files in folders."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

from convolva.data.records import Finding, Split
from convolva.errors import InputError

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif", ".heic", ".heif"}
    | {".ppm", ".pgm", ".pbm", ".jp2"}
)
VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".3gp", ".avi", ".mkv", ".webm", ".wmv", ".asf", ".flv", ".ogv", ".mxf", ".dv", ".y4m"}
    | {".mpg", ".mpeg", ".ts", ".mts", ".m2ts", ".h264", ".h265", ".hevc"}
)
MAX_DEPTH = 100  # folders

_CLUTTER = frozenset({"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "Thumbs.db", "desktop.ini"})
_SPLITS: dict[str, Split] = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "t10k"), "test"),
}


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def is_clutter(name: str) -> bool:
    return name.startswith((".", "~$")) or name in _CLUTTER


def _is_ultralytics_output(path: Path) -> bool:
    """Its predictions look just like labels."""
    return path.name == "runs" and any((path / task).is_dir() for task in ("detect", "segment", "pose", "obb"))


class Walk:
    """Every file below a folder, sorted by path, without hidden files and the clutter that systems leave.

    Links to folders are followed, but never in a circle.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.clutter: list[Path] = []
        self.findings: list[Finding] = []  # on links
        self._root = Path(os.path.realpath(folder))
        self._followed: set[Path] = set()

    def __iter__(self) -> Iterator[Path]:
        return self._below(self.folder, (self._root,))

    def _below(self, folder: Path, roots: tuple[Path, ...]) -> Iterator[Path]:
        """`roots` are the real places of the first folder, and of each link that has led here."""
        if len(folder.parts) - len(self.folder.parts) > MAX_DEPTH:
            raise InputError(f"{self.folder}: its folders are nested over {MAX_DEPTH} deep")
        try:
            with os.scandir(folder) as listing:
                entries = sorted(listing, key=lambda entry: entry.name)
        except OSError as error:
            raise InputError(f"{folder}: cannot list this folder ({error.strerror})") from error
        for entry in entries:
            path = folder / entry.name
            if is_clutter(entry.name) or _is_ultralytics_output(path):
                self.clutter.append(path)
            elif entry.is_symlink():
                yield from self._linked(path, roots)
            elif entry.is_dir():
                yield from self._below(path, roots)
            elif entry.is_file():
                yield path

    def _linked(self, link: Path, roots: tuple[Path, ...]) -> Iterator[Path]:
        if not os.path.isdir(link):  # noqa: PTH112 (this is false for any broken link, which is named later)
            yield link
            return
        target = Path(os.path.realpath(link))
        inside = target.is_relative_to(self._root)
        if any(place.is_relative_to(target) for place in (*roots, Path(os.path.realpath(link.parent)))):
            self._note(link, f"{target}, a folder that holds it, and is not followed")
        elif len(roots) > 1 and (inside or target in self._followed):
            self._note(link, f"{target}, which is read already, and is not followed")
        else:
            if not inside:
                self._note(link, f"{target}, outside {self.folder}, and is followed")
            self._followed.add(target)
            yield from self._below(link, (*roots, target))

    def _note(self, link: Path, words: str) -> None:
        self.findings.append(Finding("link", f"{link} leads to {words}", (str(link),)))


def find_images(path: str | os.PathLike[str]) -> list[Path]:
    """The images below a folder, sorted by path. Anything else is taken to be one image."""
    path = Path(path)
    if not path.is_dir():
        return [path]
    images = [file for file in Walk(path) if is_image(file)]
    if not images:
        raise InputError(f"{path}: there are no images (JPEG, PNG, WebP, BMP, GIF, TIFF, AVIF, HEIC) in this folder")
    return images


def split_named(name: str) -> Split | None:
    """The split that is called exactly this, as `Training` or `valid` are."""
    return _SPLITS.get(name.strip().lower())


def split_mentioned(name: str) -> Split | None:
    """The one split that a name mentions, as `train_labels.csv`, `seg_test` and `instances_val2017.json` do."""
    words = re.findall(r"t10k|[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    mentioned = {split for word in words if (split := split_named(word.removesuffix("set")))}
    return mentioned.pop() if len(mentioned) == 1 else None
