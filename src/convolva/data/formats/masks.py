"""Which of the images in a folder are segmentation masks: flat images, each of which has a photo of its name."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from convolva.data.files import is_image
from convolva.data.formats.tree import MASK_HINT, Tree, in_image_folder, shared_start
from convolva.data.images import UnreadableImage, read_image

_LOSSY = (".jpg", ".jpeg", ".jpe", ".jfif", ".heic", ".heif", ".avif")
_NAMED = re.compile(r"masks?|labels?|annotations?|instances?|gt|ground.?truth|segmentation(s|class|object)?")
_SAMPLED = 5  # images of each group
_LEAST = 0.1  # the share of the images that a group needs, where its name gives no hint
_SMOOTH = 0.15  # the roughness of a mask of many small objects, with grey edges

Pairs = list[tuple[Path, Path]]  # what may be a mask, and its photo


@dataclass(frozen=True)
class Masks:
    certain: list[Path]  # they are named as masks, or lie with their photos
    likely: list[Path]  # they may also be a class of drawings


@dataclass(frozen=True)
class _Look:
    size: tuple[int, ...]
    roughness: float  # the share of the pixels that differ from both of their neighbours in a row
    flat: bool
    richness: int  # how many colours it has, and more if they are not all grey


def masks_in(tree: Tree) -> Masks:
    return find_masks([file for file in tree.files if is_image(file)], tree.folder)


def find_masks(images: Sequence[Path], root: Path, expected: bool = False) -> Masks:
    """Where masks are `expected`, a name that says so is enough, whatever they look like."""
    groups = {key: group for key, group in _groups(images, root).items() if len(group) < len(images)}
    groups = {key: group for key, group in groups.items() if _is_hint(key[1]) or len(group) >= _LEAST * len(images)}
    namesakes = defaultdict(list)
    for image in images if groups else ():
        for core in _cores(image):
            namesakes[core].append(image)
    certain, likely, look = set[Path](), set[Path](), cache(_look)
    for (place, word, _), group in groups.items():
        hinted, pairs = _is_hint(word), _paired(group, namesakes)
        laid_out = place == "folder" and all(in_image_folder(photo) for _, photo in pairs)
        if (expected or (laid_out and word.startswith("mask"))) and pairs and _NAMED.fullmatch(word):
            certain.update(group)
            continue
        # One flat image in two is enough to go on, and spares ordinary data the decoding of more.
        if not any((one := look(mask)) and one.flat for mask, _ in pairs[:2]):
            continue
        looks = [(ours, theirs) for mask, photo in pairs if (ours := look(mask)) and (theirs := look(photo))]
        if 2 * sum(_is_mask(*pair, hinted, place == "folder") for pair in looks) > len(pairs):
            beside = all(mask.is_relative_to(photo.parent) for mask, photo in pairs)
            (certain if hinted or beside else likely).update(group)
    return Masks(sorted(certain), sorted(likely - certain))


def _is_hint(word: str) -> bool:
    return bool(MASK_HINT.search(word) or _NAMED.fullmatch(word))


def _groups(images: Sequence[Path], root: Path) -> dict[tuple[str, ...], list[Path]]:
    """By what could mark a mask: its file type, with a folder's name or a word at either end of its own."""
    groups = defaultdict(list)
    for image in images:
        suffix, words = image.suffix.lower(), _words(image)
        marks = {("folder", part.lower()) for part in image.parts[len(root.parts) : -1]} | {("type", "")}
        ends = {words[0], *words[-2:]} if len(words) > 1 or _is_hint(words[0]) else ()
        for mark in marks | {("name", bare) for word in ends if (bare := word.rstrip("0123456789"))}:
            groups[*mark, suffix].append(image)
    return groups


def _words(image: Path) -> list[str]:
    return re.split(r"[ _.-]+", image.stem.lower())


def _cores(image: Path) -> Iterator[Hashable]:
    """What a mask and its photo may have in common, the most telling first."""
    words = _words(image)
    yield from filter(None, dict.fromkeys(map(tuple, (words, words[:-1], words[1:], words[:-2], words[2:]))))
    if len(words) == 1 and words[0].isalpha():  # `image.png` and `mask.png`, in a folder for each
        yield image.parent
    if image.parent.name.lower() in ("images", "masks"):  # with a mask for each object
        yield image.parent.parent
    if MASK_HINT.search(image.parent.parent.name.lower()):  # or with a folder of them for each image
        yield tuple(_words(Path(f"{image.parent.name}.png")))


def _paired(group: list[Path], namesakes: dict[Hashable, list[Path]]) -> Pairs:
    """Some of the group, each with the nearest namesake outside it. None, unless nearly all of them have one."""
    members, pairs, some = set(group), Pairs(), group[:: -(-len(group) // _SAMPLED)]
    for mask in some:
        others = ([one for one in namesakes[core] if one not in members] for core in _cores(mask))
        if photos := next(filter(None, others), None):
            plain = [one for one in photos if not MASK_HINT.search(one.parent.name.lower())] or photos
            pairs.append((mask, max(plain, key=lambda photo: shared_start(photo.parts, mask.parts))))
    return pairs if len(pairs) >= 0.75 * len(some) else []


def _is_mask(ours: _Look, photo: _Look, hinted: bool, by_folder: bool) -> bool:
    rougher = photo.roughness > 2 * ours.roughness + 0.005
    if not hinted:
        return ours.flat and rougher and ours.size == photo.size
    # Drawings are as flat as masks, and a class of them may be called `mask`.
    return ours.flat and (rougher or photo.richness > ours.richness or not by_folder)


def _look(image: Path) -> _Look | None:
    try:
        pixels = read_image(image)
    except UnreadableImage:
        return None
    rows = pixels[:: 1 + len(pixels) // 256]
    if image.suffix.lower() in _LOSSY:  # a black and white mask, but for the ringing at its edges
        dark, bright = np.mean(rows < 32), np.mean(rows > 223)
        rows = rows >> 7 if 1 - dark - bright <= min(dark, bright) / 2 else rows
    colours = rows @ np.array([1 << 16, 1 << 8, 1])
    counts, steps = np.unique(colours, return_counts=True)[1], np.diff(colours) != 0
    roughness, foreground = (steps[:, 1:] & steps[:, :-1]).sum() / colours.size, 1 - counts.max() / colours.size
    flat = roughness < _SMOOTH and (roughness < 0.03 or roughness < foreground / 2)
    return _Look(pixels.shape[:2], roughness, flat, len(counts) + int((rows != rows[..., :1]).any()))
