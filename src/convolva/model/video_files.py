"""Writing frames as a video that a browser plays: H.264 in MP4."""

from __future__ import annotations

from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from convolva.data.sources import UnreadableImage
from convolva.data.video import open_video
from convolva.data.video_decoding import pyav
from convolva.host.atomic import free_name, in_use, remove, unique_draft
from convolva.host.console import note

_TICKS = 1_000_000  # a second
_SIGNATURE = "Drawn by Convolva"
_OPTIONS = {"preset": "superfast", "crf": "20", "bf": "0", "colorspace": "smpte170m", "color_range": "tv"}


def is_drawn_video(path: Path) -> bool:
    with suppress(UnreadableImage), open_video(path) as (container, _):
        return container.metadata.get("comment") == _SIGNATURE
    return not path.stat().st_size


class VideoWriter:
    """Frames keep their own times. The file gets its name when it is closed, and so is never there in part."""

    def __init__(self, path: Path, width: int, height: int) -> None:
        self.path, self._draft, self._av = path, unique_draft(path.parent), pyav()
        self._file = self._draft.open("w+b")
        self._container = self._av.open(self._file, "w", "mp4")
        self._container.metadata["comment"] = _SIGNATURE
        self._stream = self._container.add_stream("libx264", 30, options=_OPTIONS)
        codec = self._stream.codec_context
        codec.width, codec.height, codec.pix_fmt = width + width % 2, height + height % 2, "yuv420p"
        self._stream.time_base = codec.time_base = Fraction(1, _TICKS)
        self._last, self._interval = -1, _TICKS // 30

    def write(self, image: Image.Image, time: float) -> None:
        pixels = np.asarray(image)
        if image.width % 2 or image.height % 2:  # which yuv420p cannot hold, and resizing would move every pixel
            pixels = np.pad(pixels, ((0, image.height % 2), (0, image.width % 2), (0, 0)), "edge")
        frame = self._av.VideoFrame.from_ndarray(pixels, "rgb24")
        frame.time_base, frame.pts = Fraction(1, _TICKS), max(round(time * _TICKS), self._last + 1)
        self._last, self._interval = frame.pts, self._interval if self._last < 0 else frame.pts - self._last
        self._encode(frame)

    def close(self) -> None:
        try:
            with self._file, self._container:
                self._encode(None)
            try:
                self._draft.replace(self.path)
            except OSError as error:
                if not in_use(self.path, error):
                    raise
                beside = self._draft.replace(free_name(self.path))
                note(f"{self.path} is open in another program, so the video goes to {beside.name}.")
        finally:
            remove(self._draft)

    def _encode(self, frame: Any) -> None:
        for packet in self._stream.encode(frame):
            packet.duration = self._interval  # which counts only for the last
            self._container.mux(packet)
