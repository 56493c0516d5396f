"""The files that the user pointed at, and which image a label file means."""

from __future__ import annotations

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote

from convolva.data.files import IMAGE_SUFFIXES, Walk, is_image, split_mentioned, split_named
from convolva.data.formats.reading import json_keys
from convolva.data.records import LabelKind, Legend, Split
from convolva.errors import InputError

MAX_FILES = 5_000_000

Parsed = TypeVar("Parsed")

# A folder so named holds only labels, and their images are somewhere beside it.
_LABEL_FOLDER = re.compile(
    r"(annot\w*|ann|annos?|anns|labels?|meta\w*|csvs?|xmls?|splits?|main|imagesets)", re.IGNORECASE
)
UPLOAD_PREFIX = re.compile(r"\b[0-9a-f]{8}(-|__)")  # Label Studio's
MASK_HINT = re.compile(r"mask|annot|ground.?truth|trimap|gtfine|label(s|ids)|segment|(?<![a-z])(gt|segs?)(?![a-z])")
_MANY = 16  # namesakes, of which only the nearest are then compared


@dataclass(frozen=True, slots=True)
class Wanted:
    """What the user, or a model, says of labels that could be read in several ways."""

    kind: LabelKind | None = None
    label_column: str | None = None
    names: tuple[str, ...] = ()  # that a model has
    ignore: tuple[str, ...] = ()  # values of masks, or classes, that are neither taught nor scored
    legend: Legend | None = None  # of the masks that a model has learned from


class Tree:
    """A folder, listed once for all the readers; or one label file and its surroundings."""

    def __init__(self, source: Path, wanted: Wanted) -> None:
        if not source.exists():
            raise InputError(f"{source}: there is no such file or folder")
        self.source, self.wanted = source, wanted
        self.is_folder = source.is_dir()
        self.folder = source if self.is_folder else source.parent
        self.problems: dict[Path, InputError] = {}  # files that may be labels, and could not be read
        self.walk = Walk(self.folder)
        self._indices: dict[int, dict[tuple[str, ...], list[Path]]] = {}
        self._ancestors: dict[int, dict[tuple[str, ...], list[Path]]] = {}
        self._located: dict[tuple[str, Path, Split | None, str], Path | str | None] = {}
        self._parsed: dict[tuple[Callable[[Path], Any], Path], Any] = {}
        self._surveyed: dict[Callable[[Tree], Any], Any] = {}

    @cached_property
    def files(self) -> list[Path]:
        """What may be a label file."""
        return _listed(self.walk) if self.is_folder else [self.source]

    @cached_property
    def images(self) -> list[Path]:
        """The images in and below the folder, or beside it where it is only for labels."""
        return [file for file in self.surroundings if is_image(file)]

    @cached_property
    def surroundings(self) -> list[Path]:
        root = self.folder
        files = self.files if self.is_folder else _listed(Walk(root))
        while _LABEL_FOLDER.fullmatch(root.resolve().name) and not any(map(is_image, files)):
            root = above(root)
            files = _listed(Walk(root))
        return files

    def ending(self, *suffixes: str) -> list[Path]:
        return [file for suffix in suffixes for file in self._by_suffix.get(suffix, ())]

    def parsed(self, parse: Callable[[Path], Parsed], file: Path) -> Parsed:
        """`parse(file)`, once for all the readers."""
        if (parse, file) not in self._parsed:
            self._parsed[parse, file] = parse(file)
        return self._parsed[parse, file]

    def once(self, survey: Callable[[Tree], Parsed]) -> Parsed:
        """`survey(self)`, likewise."""
        if survey not in self._surveyed:
            self._surveyed[survey] = survey(self)
        return self._surveyed[survey]

    def json_files(self, recognises: Callable[[frozenset[str]], object]) -> list[Path]:
        """Those of one format, which is told by its keys."""
        return [file for file in self.ending(".json") if recognises(self.parsed(json_keys, file))]

    def named_as_labels(self, file: Path) -> bool:
        """Whether a file has to be labels, and not something else that lies in the folder."""
        stem = file.stem.lower()
        return not self.is_folder or self.split_of(file) == "train" or "label" in stem or "annot" in stem

    def split_of_folder(self, file: Path) -> Split | None:
        """The split that a file's folders name, below the one that the user gave."""
        below = file.parts[len(self.folder.parts) : -1] if file.is_relative_to(self.folder) else ()
        return next(filter(None, map(_split_folder, below)), None)

    def split_of(self, label_file: Path) -> Split | None:
        """The split of a file that labels many images. One that was given alone is just the data."""
        return (split_mentioned(label_file.stem) or self.split_of_folder(label_file)) if self.is_folder else None

    def without_repeats(self, label_files: list[Path]) -> list[Path]:
        """Where there is a file for training, pass over those of everything, and of training and validation at once."""
        parts = [file for file in label_files if "trainval" not in file.stem.lower()]
        for files in (parts, label_files):
            if any(self.split_of(file) == "train" for file in files):
                return [file for file in files if self.split_of(file)]
        return label_files

    def namesakes(self, written: str, *folders: str) -> list[Path]:
        """The images of this file name, or else with another extension: in folders of these names, or anywhere."""
        name = name_key("".join(path_parts(written)[-1:]))
        stem, _, suffix = name.rpartition(".")
        stem = stem if f".{suffix}" in IMAGE_SUFFIXES else name
        index, keys = self._index(len(folders)), tuple(map(name_key, folders))
        found = next((some for one in _spellings(stem, name) if (some := index.get((*keys, one)))), [])
        if not found and (prefix := UPLOAD_PREFIX.match(stem)):
            uploads = self._uploads.get(_as_uploaded(unquote(stem[prefix.end() :])), [])
            return [path for path in uploads if tuple(map(name_key, path.parts[-1 - len(keys) : -1])) == keys]
        return found if len(found) < 2 else index.get((*keys, stem, name), found)

    def locate(self, written: str, label_file: Path, split: Split | None = None, label: str = "") -> Path | None:
        """The image that a label file calls `written`: maybe by another computer's path, or with no extension."""
        key = written, label_file, split, label
        if key not in self._located:
            self._located[key] = self._locate(*key)
        if isinstance(found := self._located[key], str):
            raise InputError(found)
        return found

    def _locate(self, written: str, label_file: Path, split: Split | None, label: str) -> Path | str | None:
        """Text says why it is ambiguous."""
        parts = path_parts(written)
        if not parts:
            return None
        direct = label_file.parent / written.replace("\\", "/")
        if os.path.isfile(direct):  # noqa: PTH113 (unlike Path.is_file, this is false for a name that is too long)
            return plain if os.path.isfile(plain := Path(os.path.normpath(direct))) else direct  # noqa: PTH113
        split = split or split_mentioned(label_file.stem)
        # A namesake in another folder or split is another image, if the one that was meant is here too.
        if len(parts) > 1 and name_key(parts[-2]) in self._folders:
            found = self.namesakes(written, parts[-2])
            for depth in range(2, len(parts)):  # where every study has its `view1.jpg`
                if len(found) > 1:
                    found = self.namesakes(written, *parts[-1 - depth : -1]) or found
        else:
            likely = (self.namesakes(written, folder) for folder in (label_file.parent.name, label) if folder)
            found = next((some for some in likely if some), self.namesakes(written))
            found = self._nearest(found, label_file) if len(found) > _MANY else found
            if split in self._split_folders:
                found = [path for path in found if self.split_of_folder(path) in (split, None)]
        top = label_file.parent / parts[0]
        if found and parts[0] != ".." and direct.parent.is_relative_to(top) and os.path.isdir(top):  # noqa: PTH112
            # The path is this computer's, so a namesake elsewhere is another image, and this one has gone.
            found = [path for path in found if _is_rearranged(direct, path)]
        if len(found) > 1 and any("image" in name_key(path.parent.name) for path in found):
            found = [path for path in found if not MASK_HINT.search(name_key(path.parent.name))] or found
        if len(found) < 2:
            return found[0] if found else None

        def closeness(path: Path) -> tuple[int, ...]:
            return (
                shared_start(list(map(name_key, parts[-2::-1])), list(map(name_key, path.parts[-2::-1]))),
                path.name == parts[-1],
                self.split_of_folder(path) == split,
                shared_start(label_file.parts, path.parts),
                "image" in name_key(path.parent.name),
            )

        second, best = sorted(found, key=closeness)[-2:]
        if closeness(second) == closeness(best):
            return f"{label_file}: {written} could be {second} or {best}{_cure(parts[-1], best)}"
        return best

    def _nearest(self, namesakes: list[Path], label_file: Path) -> list[Path]:
        """Those below the deepest of the label file's folders that has any."""
        if (below := self._ancestors.get(id(namesakes))) is None:  # the lists of an index live as long as it does
            below = self._ancestors[id(namesakes)] = defaultdict(list)
            for image in namesakes:
                for depth in range(len(image.parts)):
                    below[image.parts[:depth]].append(image)
        return next(filter(None, (below.get(label_file.parts[:n]) for n in reversed(range(len(label_file.parts))))))

    @cached_property
    def _by_suffix(self) -> dict[str, list[Path]]:
        index = defaultdict(list)
        for file in self.files:
            index[file.suffix.lower()].append(file)
        return index

    def _index(self, depth: int) -> dict[tuple[str, ...], list[Path]]:
        """The images by the names of their last `depth` folders and their stems, and then by their whole names."""
        if depth not in self._indices:
            index = self._indices[depth] = defaultdict(list)
            for path in self.images:
                if len(path.parts) > depth:
                    key = tuple(map(name_key, (*path.parts[-1 - depth : -1], path.stem)))
                    index[key].append(path)
                    index[*key, name_key(path.name)].append(path)
        return self._indices[depth]

    @cached_property
    def _uploads(self) -> dict[str, list[Path]]:
        index = defaultdict(list)
        for path in self.images:
            index[_as_uploaded(path.stem)].append(path)
        return index

    @cached_property
    def _split_folders(self) -> set[Split]:
        one_of_each = {path.parts[:-1]: path for path in self.images}
        return set(filter(None, map(self.split_of_folder, one_of_each.values())))

    @cached_property
    def _folders(self) -> set[str]:
        return {name_key(path.parts[-2]) for path in self.images if len(path.parts) > 1}


def _spellings(stem: str, name: str) -> Iterator[str]:
    """As it is written; without an upload's prefix; and with the zeros that a spreadsheet drops."""
    yield stem
    if prefix := UPLOAD_PREFIX.match(stem):
        yield stem[prefix.end() :]
    if name.isdecimal():
        yield from (name.zfill(width) for width in range(len(name) + 1, 17))


def _is_rearranged(written: Path, found: Path) -> bool:
    """Whether folders have only been added to the path, or only taken out of it."""
    before, after = (set(map(name_key, path.absolute().parts[:-1])) for path in (written, found))
    return before <= after or after <= before


def _cure(name: str, namesake: Path) -> str:
    """For a name that fits several images."""
    if not UPLOAD_PREFIX.match(name) or name_key(name).startswith(name_key(namesake.stem)):
        return "; write its folder too, or remove one"
    uploaded = name if is_image(Path(name)) else name + namesake.suffix
    return (
        f". Label Studio does not keep an upload's folder, so rename the right one to {uploaded}. Or, in place of "
        "your images, use its own copies: those in media/upload, in its data folder"
    )


def _as_uploaded(stem: str) -> str:
    """Django, which Label Studio is built on, stores `my cat (1)` as `my_cat_1`."""
    return re.sub(r"[^-\w.]", "", name_key(stem).strip().replace(" ", "_"))


def in_image_folder(file: Path) -> bool:
    return bool(re.fullmatch(r"(jpeg)?(images?|imgs?)(tr|ts)?", name_key(file.parent.name)))


def above(folder: Path) -> Path:
    """The parent, of `.` too."""
    return Path(os.path.normpath(folder / os.pardir))


def others_than(known: Iterable[Path], files: Iterable[Path]) -> list[Path]:
    """The files that are not among the known ones, however those are spelt."""
    known = set(known)
    others = [file for file in files if file not in known]
    absolute = set(map(os.path.abspath, known)) if others else ()
    return [file for file in others if os.path.abspath(file) not in absolute]  # noqa: PTH100 (links stay as they are)


def path_parts(written: str) -> list[str]:
    """The parts of a path from any system."""
    return [part for part in re.split(r"[\\/]", written.strip()) if part not in ("", ".")]


def shared_start(*paths: Sequence[str]) -> int:
    """How many parts all these paths start with."""
    return sum(1 for _ in takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False)))


def _listed(walk: Walk) -> list[Path]:
    files = list(islice(walk, MAX_FILES + 1))
    if len(files) > MAX_FILES:
        raise InputError(f"{walk.folder}: there are over {MAX_FILES:,} files below this folder; give a smaller one")
    return files


@cache
def _split_folder(name: str) -> Split | None:
    """`train`, `val2017` and `test_images` are splits; `test_tubes` is not."""
    return split_named(re.sub(r"[\W_]|(19|20)\d\d|images?|imgs?|labels?|annotations?|data|set|^obj", "", name.lower()))


def name_key(name: str) -> str:
    """Equal for two names that Windows or macOS would take for one."""
    return unicodedata.normalize("NFC", name).casefold()
