"""Which image each mask belongs to, by their names and folders."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from convolva.data.files import is_image, split_named
from convolva.data.formats.collector import Collector
from convolva.data.formats.tree import name_key, shared_start

Words = tuple[str, ...]

# Words that say what a file is, and not which one it is.
_ROLE = re.compile(
    r"im(a?ge?s?)?|photos?|raw|rgb|sat|leftimg8bit|masks?|masked|cp|label(s|ids)?|lbl|gt|gtfine|ground|truth"
    r"|groundtruth|segs?|segmentations?|annotations?|anno?|trimaps?|instances?|objects?|obj|png"
)
_SERIAL = re.compile(r"\d+|(?=.*\d)[0-9a-f]{8,}")
_MOST_ADDED = 3  # words that a mask's name may have beyond its image's


@dataclass(frozen=True, slots=True)
class MaskFile:
    path: Path
    tag: str  # what its name and folders add to its image's, which may be a class


def paired(collector: Collector, masks: Sequence[Path], photos: Sequence[Path]) -> dict[Path, list[MaskFile]]:
    """The masks of each photo that has any. A mask with no photo, or with two, gets a finding."""
    whole, shortened = defaultdict[Words, list[Path]](list), defaultdict[Words, list[Path]](list)
    for photo in photos:
        whole[words := _words(photo.stem)].append(photo)
        if len(words) > 1 and words[-1].isalpha():  # `21_training`, beside `21_manual1`
            shortened[words[:-1]].append(photo)
    found = defaultdict[Path, list[MaskFile]](list)
    for mask in masks:
        offers = ((index[key], added) for index in (whole, shortened) for key, added in _keys(mask) if key in index)
        namesakes, added = next(offers, ([], ()))
        nearest = _nearest(mask, namesakes)
        if len(nearest) == 1:
            found[nearest[0]].append(MaskFile(mask, _tag(mask, nearest[0], added, collector.tree.folder)))
        elif nearest:
            collector.leave_out("bad-label", mask, f"it could be the mask of {nearest[0]} or of {nearest[1]}")
        else:
            collector.leave_out("bad-label", mask, "it looks like a mask, but there is no image of its name")
    return {photo: found[photo] for photo in photos if photo in found}


def _words(name: str) -> Words:
    name = name_key(name)
    name = Path(name).stem if is_image(Path(name)) else name  # the mask of `a.jpg` may be `a.jpg.png`
    words = re.findall(r"leftimg8bit|[0-9a-f]{8,}|\d+|[^\W\d_]+", name)
    return tuple(word.lstrip("0") or "0" if word.isdecimal() else word for word in words if not _ROLE.fullmatch(word))


def _keys(mask: Path) -> Iterator[tuple[Words, Words]]:
    """What its photo may be called, the likeliest first, and the words that are then left of its own name."""
    words = _words(mask.stem)
    folders = [key for folder in mask.parts[-2:-4:-1] if (key := _words(folder))]
    yield from ((key, words) for key in folders if words[: len(key)] != key and len(key[-1]) > 8)  # a long id
    yield words, ()
    for count in range(1, min(_MOST_ADDED + 1, len(words))):
        yield words[:-count], words[-count:]
    if len(words) > 1 and words[0].isalpha():
        yield words[1:], words[:1]
    yield from ((key, words) for key in folders)  # with a folder of masks for each image


def _nearest(mask: Path, photos: Sequence[Path]) -> list[Path]:
    """Those that have the most folders in common with the mask. One of another split is never its own."""
    folders, split = set(map(name_key, mask.parts[:-1])), _split(mask)

    def closeness(photo: Path) -> tuple[int, ...]:
        shared = len(folders.intersection(map(name_key, photo.parts[:-1])))
        return shared, shared_start(mask.parts, photo.parts), photo.stem == mask.stem, photo.stem in mask.stem

    ranks = {photo: closeness(photo) for photo in photos if not split or _split(photo) in (split, None)}
    best = max(ranks.values(), default=None)
    return [photo for photo, rank in ranks.items() if rank == best]


def _split(file: Path) -> str | None:
    return next(filter(None, map(split_named, file.parts[-2::-1])), None)


def _tag(mask: Path, photo: Path, added: Words, root: Path) -> str:
    theirs = {word for part in (*photo.parts[:-1], photo.stem) for word in _words(part)}
    folders = (word for part in mask.parts[len(root.parts) : -1] for word in _words(part) if word not in theirs)
    return " ".join(dict.fromkeys(w for w in (*folders, *added) if not (_SERIAL.fullmatch(w) or split_named(w))))
