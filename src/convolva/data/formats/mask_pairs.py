"""Which image each mask belongs to, by their names and folders."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from convolva.data.files import is_image, split_named
from convolva.data.formats.collector import Collector
from convolva.data.formats.tree import MASK_HINT, in_image_folder, name_key, shared_start

Words = tuple[str, ...]

# Words that say what a file is, and not which one it is.
_ROLE = re.compile(
    r"im(a?ge?s?)?|photos?|raw|rgb|sat|leftimg8bit|masks?|cp|label(s|ids)?|lbl|gt|gtfine|ground|truth|groundtruth"
    r"|segs?|segmentations?|annotations?|anno?|trimaps?|instances?|objects?|obj"
)
_SERIAL = re.compile(r"\d+|(?=.*\d)[0-9a-f]{8,}")
_MOST_ADDED = 3  # words that a mask's name may have beyond its image's
_MANY = 16  # namesakes, of which only those in the most telling folder are then compared


@dataclass(frozen=True, slots=True)
class MaskFile:
    path: Path
    tag: str  # what its name and folders add to its image's, which may be a class


def paired(collector: Collector, masks: Sequence[Path], photos: Sequence[Path]) -> dict[Path, list[MaskFile]]:
    """The masks of each photo that has any. A mask with no photo, or with two, gets a finding."""
    index, found = _Photos(photos, collector.tree.folder), defaultdict[Path, list[MaskFile]](list)
    for mask in masks:
        nearest, added = index.of(mask)
        if len(nearest) == 1:
            found[nearest[0]].append(MaskFile(mask, _tag(mask, nearest[0], added, collector.tree.folder)))
        elif nearest:
            collector.leave_out("bad-label", mask, f"it could be the mask of {nearest[0]} or of {nearest[1]}")
        else:
            collector.leave_out("bad-label", mask, "it looks like a mask, but there is no image of its name")
    return {photo: found[photo] for photo in photos if photo in found}


class _Photos:
    def __init__(self, photos: Sequence[Path], root: Path) -> None:
        self._depth, self._index = len(root.parts), defaultdict[Hashable, list[Path]](list)
        for photo in photos:
            words = _words(photo.stem)
            keys: list[Hashable] = [name_key(photo.stem), ("whole", words)]
            if len(words) > 1 and words[-1].isalpha():  # `21_training`, beside `21_manual1`
                keys.append(("shortened", words[:-1]))
            if len(words) > 1 and words[-1].isdecimal():
                keys.append(("shortened" if photo.stem.endswith("_0000") else "numbered", words[:-1]))  # nnU-Net's
            for key in keys:
                for within in (None, *self._folders(photo)):
                    self._index[key, within].append(photo)

    def of(self, mask: Path) -> tuple[list[Path], Words]:
        """The photos that a mask fits best, and the words of its name that are not theirs."""
        keys = (((form, key), added) for form in ("whole", "shortened") for key, added in _keys(mask))
        key, added = next((pair for pair in keys if (pair[0], None) in self._index), (None, ()))
        if key and len(added) == 1 and added[0].isdecimal() and (("numbered", key[1]), None) in self._index:
            return [], added  # beside `a_1` and `a_2`, it is of a lost image `a_3`, and no object of `a`
        namesakes = self._nearest(mask, key)
        for folder in map(name_key, mask.parts[self._depth : -1][:-3:-1]):  # a folder of masks for each image
            shared = namesakes and folder in self._folders(namesakes[0])
            if not shared and (owners := self._nearest(mask, folder)):
                return owners, _words(mask.stem)
        return namesakes, added

    def _nearest(self, mask: Path, key: Hashable) -> list[Path]:
        """Those that have the most folders in common with the mask. One of another split is never its own."""
        folders, split, photos = self._folders(mask), self._split(mask), self._index.get((key, None), [])
        if len(photos) > _MANY:
            photos = min(filter(None, (self._index.get((key, one)) for one in folders)), key=len, default=photos)

        def closeness(photo: Path) -> tuple[int, ...]:
            own = self._folders(photo)
            plain = not any(map(MASK_HINT.search, own - folders))  # and not a picture of the mask on it
            same = photo.stem == mask.stem, photo.stem in mask.stem
            return plain, len(own & folders), shared_start(mask.parts, photo.parts), *same, in_image_folder(photo)

        ranks = {photo: closeness(photo) for photo in photos if not split or self._split(photo) in (split, None)}
        best = max(ranks.values(), default=None)
        return [photo for photo, rank in ranks.items() if rank == best]

    def _folders(self, file: Path) -> set[str]:
        return set(map(name_key, file.parts[self._depth : -1]))

    def _split(self, file: Path) -> str | None:
        return next(filter(None, map(split_named, file.parts[self._depth : -1])), None)


def _words(name: str) -> Words:
    name = name_key(name)
    name = Path(name).stem if is_image(Path(name)) else name  # the mask of `a.jpg` may be `a.jpg.png`
    words = re.findall(r"leftimg8bit|[0-9a-f]{8,}|\d+|[^\W\d_]+", name)
    return tuple(word.lstrip("0") or "0" if word.isdecimal() else word for word in words if not _ROLE.fullmatch(word))


def _keys(mask: Path) -> Iterator[tuple[Words, Words]]:
    """What its photo may be called, the likeliest first, and the words that are then left of its own name."""
    yield (words := _words(mask.stem)), ()
    for count in range(1, min(_MOST_ADDED + 1, len(words))):
        yield words[:-count], words[-count:]
    if len(words) > 1 and words[0].isalpha():
        yield words[1:], words[:1]


def _tag(mask: Path, photo: Path, added: Words, root: Path) -> str:
    theirs = {word for part in (*photo.parts[:-1], photo.stem) for word in _words(part)}
    folders = (word for part in mask.parts[len(root.parts) : -1] for word in _words(part) if word not in theirs)
    return " ".join(dict.fromkeys(w for w in (*folders, *added) if not (_SERIAL.fullmatch(w) or split_named(w))))
