"""What `predict` is given, taken apart into single images, each with the name that its answer will have."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from convolva.data.files import Walk, find_images, is_image, is_video
from convolva.data.records import counted
from convolva.data.sources import ImageSource, Page, UnreadableImage, Video, pages_of
from convolva.errors import InputError
from convolva.host.console import note

Source = TypeVar("Source", bound=ImageSource)
Listed = str | Page | Video  # what is known of a file before any of it is decoded


def inputs_at(path: str | os.PathLike[str]) -> Iterator[tuple[str, Listed]]:
    """The images, pages or videos below a folder, or else in the file, each with its file's path as it was typed."""
    is_folder = os.path.isdir(path)  # noqa: PTH112 (Path takes "", a shell's unset variable, for the current folder)
    for file in map(str, _files_below(Path(path))) if is_folder else [os.fspath(path)]:
        yield from ((file, one) for one in ([Video(file)] if is_video(Path(file)) else _with_pages(file)))


def _files_below(folder: Path) -> Sequence[Path]:
    """Its videos only if it has no images: a phone leaves a short one beside each photo."""
    files = list(Walk(folder))
    images, videos = list(filter(is_image, files)), list(filter(is_video, files))
    if images and videos:
        note(f"{folder} has images, and so passes over {counted(len(videos), 'video')}. Give {videos[0]} by its name.")
    return images or videos or find_images(folder)


def _with_pages(source: Source) -> Sequence[Source | Page]:
    """The pages of a stack, or else the image itself. One that is unreadable says why when its turn comes."""
    try:
        return pages_of(source) or [source]
    except UnreadableImage:
        return [source]


def named_inputs(images: ImageSource | Iterable[ImageSource]) -> Iterator[tuple[str, ImageSource | Video]]:
    """Each with its path, or else its place in the input."""
    stacked = isinstance(images, np.ndarray) and images.ndim == 4
    several = stacked or (isinstance(images, Iterable) and not isinstance(images, str | bytes | np.ndarray))
    sources: Any = images if several else [images]
    for position, source in enumerate(sources):
        if isinstance(source, str | os.PathLike):
            yield from inputs_at(source)
        else:
            yield from ((f"#{position}", one) for one in _with_pages(source))


def listed_inputs(images: ImageSource | Iterable[ImageSource]) -> list[tuple[str, Listed]]:
    """For writing files, which are named after theirs."""
    listed: list[tuple[str, Listed]] = []
    for name, source in named_inputs(images):
        if not isinstance(source, Listed) or isinstance(getattr(source, "file", name), bytes):
            raise InputError(f"Files are written only for images that are given as paths, and {name} is not. Save it.")
        listed.append((name, source))
    return listed


def require_every(every: int) -> None:
    if not isinstance(every, int | np.integer) or every < 1:
        raise InputError(f"--every is a whole number of frames, 1 or more, not {every!r}.")


def with_frames(inputs: Iterable[tuple[str, ImageSource | Video]], every: int) -> Iterator[tuple[str, ImageSource]]:
    """Each video as every so many of its frames, which are decoded as they are asked for."""
    for name, source in inputs:
        if isinstance(source, Video):
            from convolva.data.video import frames_of

            yield from ((name, frame) for frame in frames_of(source, every))
        else:
            yield name, source
