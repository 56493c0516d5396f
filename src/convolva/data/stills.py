"""Labelled frames of a video as PNG files, so that training can read each again without decoding its way there."""

from __future__ import annotations

import atexit
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from convolva.data.images import read_values
from convolva.data.sources import UnreadableImage, Video, explained
from convolva.host.threads import in_threads


def stills(file: Path, numbers: Collection[int], stored: Any = None) -> dict[int, Path]:
    """Of those frames that it has. `stored` is a sequence of arrays, for a file that is no video.

    They are temporary files, which go when the process ends. Raises `UnreadableImage`.
    """
    with explained(file):
        status = file.stat()
    folder = _folder(file.resolve(), status.st_size, status.st_mtime_ns, getattr(stored, "dataset", ""))
    paths = {number: folder / f"{number}.png" for number in numbers}

    def save(frame: tuple[int, Callable[[], np.ndarray]]) -> None:
        number, read = frame
        with suppress(UnreadableImage):
            values = read()
            grey = values.shape[2] == 1 or (values == values[..., :1]).all()
            draft = paths[number].with_suffix(".part")
            Image.fromarray(values[..., 0] if grey else values).save(draft, "png", compress_level=1)
            draft.replace(paths[number])

    if lacking := {number for number, path in paths.items() if not path.exists()}:
        for _ in in_threads(save, _decoded(file, lacking) if stored is None else _copied(file, stored, lacking)):
            pass
    return {number: path for number, path in paths.items() if path.exists()}


@cache
def _folder(*identity: object) -> Path:
    folder = tempfile.TemporaryDirectory(prefix="convolva-frames-")
    atexit.register(folder.cleanup)
    return Path(folder.name)


def _decoded(file: Path, numbers: Collection[int]) -> Iterator[tuple[int, Callable[[], np.ndarray]]]:
    from convolva.data.video import frames_at

    return ((frame.number or 0, partial(read_values, frame)) for frame in frames_at(Video(str(file)), numbers))


def _copied(file: Path, stored: Any, numbers: Collection[int]) -> Iterator[tuple[int, Callable[[], np.ndarray]]]:
    with explained(file):
        for number in sorted(filter(stored.has_frame, numbers)):
            yield number, partial(read_values, stored[number])
