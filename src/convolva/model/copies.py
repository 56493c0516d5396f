"""An input as a file of its own: a copy of an image, or a page or a frame with the values that it has."""

from __future__ import annotations

import io
from contextlib import suppress
from pathlib import Path

from PIL import Image

from convolva.data.images import read_values
from convolva.data.sources import Frame, ImageSource, Page, UnreadableImage, Video, open_image
from convolva.model.inputs import Listed


def copy_name(file: Path, source: Listed) -> str:
    """A video's is that of a folder for its frames."""
    if isinstance(source, Page):
        return f"{file.stem}.page{source.number:04}{'.tif' if _is_deep(source) else '.png'}"
    return file.stem if isinstance(source, Video) else file.name


def frame_name(frame: Frame) -> str:
    """As CVAT calls the frames of a video."""
    return f"frame_{frame.number:06}.png"


def content_of(source: ImageSource) -> bytes:
    """For a file of that name."""
    if isinstance(source, str):
        return Path(source).read_bytes()
    values, content = read_values(source), io.BytesIO()
    grey = values.shape[2] == 1
    if isinstance(source, Page) and _is_deep(source):  # PNG has no floats, and Pillow writes no 16-bit colour
        import tifffile

        tifffile.imwrite(content, values[..., 0] if grey else values, photometric="minisblack" if grey else "rgb")
    else:
        Image.fromarray(values[..., 0] if grey else values).save(content, "png", compress_level=1)
    return content.getvalue()


def holds(file: Path, content: bytes) -> bool:
    return file.is_file() and file.stat().st_size == len(content) and file.read_bytes() == content


def _is_deep(page: Page) -> bool:
    with suppress(UnreadableImage), open_image(page) as stored:  # it says why when its turn comes
        return bool(stored.deep_bytes)
    return False
