"""Answers written as images: drawn on their originals, or as masks."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import ExifTags, Image

from convolva.data.images import read_image
from convolva.data.sources import Page, UnreadableImage, opened
from convolva.errors import InputError
from convolva.host.atomic import in_use, make_writable_folder
from convolva.host.console import note
from convolva.host.threads import in_threads
from convolva.model.predictor import Failure
from convolva.tasks.config import Config
from convolva.tasks.decoder import Result
from convolva.tasks.dense.decoder import Masked

_Key = tuple[str, int | None]  # a result's image and page


@dataclass(frozen=True)
class _Kind:
    doing: str
    software: str  # signs a file, so that a later one of its kind may replace it
    name: Callable[[Path, int | None], str]  # from the original's, and its page


def _drawing_name(source: Path, page: int | None) -> str:
    """Any other suffix stays in the name, so that a.tif and a.bmp do not meet."""
    if page is not None:
        return f"{source.name}.page{page:04}.png"
    return source.name if source.suffix.lower() in (".jpg", ".jpeg", ".png") else f"{source.name}.png"


def _mask_name(source: Path, page: int | None) -> str:
    return source.stem + (".png" if page is None else f".page{page:04}.png")


_DRAWINGS = _Kind("Drawing", "Convolva", _drawing_name)
_MASKS = _Kind("Writing masks", "Convolva mask", _mask_name)


def _mirrored_paths(folder: Path, images: Sequence[str | Page], kind: _Kind) -> dict[_Key, Path]:
    """Where in `folder` to write an image for each of these: laid out as they are, and over no original."""
    sources = {key: Path(os.path.abspath(key[0])) for key in map(_key, images)}  # noqa: PTH100 (links keep their names)
    root = os.path.commonpath([source.parent for source in sources.values()])
    originals = {source.resolve() for source in sources.values()}
    targets, owners = {}, dict[Path, Path]()
    for (image, page), source in sources.items():
        targets[image, page] = target = folder / source.relative_to(root).with_name(kind.name(source, page))
        if target.resolve() in originals or (target.exists() and not _is_ours(target, kind)):
            raise InputError(f"{kind.doing} into {folder} would overwrite the image {target}. Choose another folder.")
        if (other := owners.setdefault(target, source)) != source:
            raise InputError(f"{other} and {source} would both be written to {target}. Rename one, or give only one.")
    return targets


def _key(image: str | Page) -> _Key:
    return (str(image.file), image.number) if isinstance(image, Page) else (image, None)


def _is_ours(path: Path, kind: _Kind) -> bool:
    try:
        with opened(path) as image:
            return image.getexif().get(ExifTags.Base.Software) == kind.software
    except UnreadableImage:
        return not path.stat().st_size


def _original(image: str | Page) -> Image.Image:
    return Image.fromarray(read_image(image))


def drawn(
    results: Iterable[Result],
    folder: Path,
    images: Sequence[str | Page],
    canvas: Callable[[str | Page], Image.Image] = _original,
    names: Sequence[str] = (),
) -> Iterator[Result]:
    """The results for these images, each once it is drawn on what `canvas` makes of its image."""
    sources = {_key(image): image for image in images}

    def draw(result: Result) -> Image.Image:
        result.draw(image := canvas(sources[result.image, result.page]), names)
        return image

    return _saved(results, folder, images, _DRAWINGS, draw)


def with_masks(
    results: Iterable[Result], folder: Path, images: Sequence[str | Page], config: Config
) -> Iterator[Result]:
    """Likewise, each once its mask is written."""

    def mask(result: Result) -> Image.Image:
        assert isinstance(result, Masked)
        return result.mask_image(config)

    return _saved(results, folder, images, _MASKS, mask)


def _saved(
    results: Iterable[Result],
    folder: Path,
    images: Sequence[str | Page],
    kind: _Kind,
    make: Callable[[Result], Image.Image],
) -> Iterator[Result]:
    targets = _mirrored_paths(folder, images, kind)
    try:
        make_writable_folder(folder)
    except OSError as error:
        raise InputError(f"{folder} cannot be written: {error.strerror}. Choose another folder.") from error

    def save(result: Result) -> Result:
        if isinstance(result, Failure):
            return result
        image, target = make(result), targets[result.image, result.page]
        if image.mode == "I":
            raise InputError(f"{result.image} has more objects than a 16-bit mask can number. Cut it, or use --json.")
        target.parent.mkdir(parents=True, exist_ok=True)
        signature = Image.Exif()
        signature[ExifTags.Base.Software] = kind.software
        try:
            image.save(target, quality=90, compress_level=1, exif=signature)
        except OSError as error:
            if not in_use(target, error):
                raise
            note(f"{target} is open in another program, so it still shows the earlier answer.")
        return result

    return in_threads(save, results)
