"""The frames of a local video file, through PyAV."""

from __future__ import annotations

import math
import threading
from bisect import bisect_right
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn, cast

import numpy as np
from PIL import Image

from convolva.data.images import upright
from convolva.data.pixels import Raster, from_array
from convolva.data.sources import MAX_PIXELS, Frame, Header, UnreadableImage, Video, explained
from convolva.data.video_decoding import PictureDecoder, pyav

if TYPE_CHECKING:
    from av import VideoFrame, VideoStream
    from av.container import InputContainer

# Those that hold their own frames. FFmpeg's others include playlists, which would have it open whatever they name.
_DEMUXERS = "mov,matroska,avi,asf,flv,mpeg,mpegts,ogg,mxf,dv,h264,hevc,m4v,mpegvideo,yuv4mpegpipe"
_INDEXED = ("mov", "matroska")  # whose packets say which frame they hold
# The EXIF orientation that does what a display matrix does, by the signs of its a, b, c and d.
_ORIENTATIONS = {
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}
_SLACK = 0.25  # seconds by which a whole file may fall short of the length that it states

_this_thread = threading.local()


@contextmanager
def open_video(file: str | Path) -> Iterator[tuple[InputContainer, VideoStream]]:
    """A failure, here or in the block, raises `UnreadableImage`. FFmpeg gets no name, which it could take for a URL."""
    av, options = pyav(), {"format_whitelist": _DEMUXERS, "protocol_whitelist": "none"}
    with explained(file), Path(file).open("rb") as binary:
        try:
            container = av.open(binary, "r", container_options=options)
        except (av.FFmpegError, OSError):
            raise ValueError(
                "not a video that holds its own frames, such as MP4, MOV, AVI, MKV or WebM; or it was cut off before "
                "its index was written"
            ) from None
        with container:
            cover = av.stream.Disposition.attached_pic
            streams = [one for one in container.streams.video if one.codec_context and not one.disposition & cover]
            if not streams:
                raise ValueError("the file has no video that can be decoded")
            streams[0].codec_context.options = {"max_pixels": str(MAX_PIXELS)}
            yield container, streams[0]


def length_of(video: Video) -> int:
    """About how many frames it has."""
    with suppress(UnreadableImage), open_video(video.file) as (container, stream):
        return stream.frames or round(_stated_end(container, stream) / _interval(stream))
    return 1


def frames_of(video: Video, every: int = 1) -> Iterator[Frame]:
    """In the order in which they are shown. Where the file is damaged, a frame says so when it is read."""
    try:
        with open_video(video.file) as (container, stream):
            number, origin, time, lost = -1, None, -_interval(stream), 0
            for number, picture in enumerate(_pictures(container, stream)):
                if isinstance(picture, str):
                    lost += 1
                    yield _broken(video, number, picture)
                    continue
                due, lost = time + (1 + lost) * _interval(stream), 0
                if picture.pts is None:  # a bare stream has only a rate
                    time = due
                else:
                    stamp = float(picture.pts * (stream.time_base or 0))
                    if (
                        origin is None or stamp - origin < time
                    ):  # recordings that were joined each start their own clock
                        origin = stamp - due
                    time = stamp - origin
                if number % every == 0:
                    yield _frame(video, number, round(time, 6), picture)
            if number < 0:
                raise ValueError("the video has no frames")
    except UnreadableImage as error:
        yield _broken(video, None, error.reason)


def frames_at(video: Video, numbers: Collection[int]) -> Iterator[Frame]:
    """Those of these frames that it has, in no order. Raises `UnreadableImage`."""
    lacking = set(numbers)
    for frame in _by_index(video, numbers):
        lacking.discard(cast(int, frame.number))
        yield frame
    last = max(lacking, default=-1)
    for frame in frames_of(video) if lacking else ():
        if frame.number is None or frame.number > last:
            return
        if frame.number in lacking and frame.time is not None:
            yield frame


def _by_index(video: Video, numbers: Collection[int]) -> Iterator[Frame]:
    """Those that can be decoded from the keyframe before them, where packets say which frame they hold.

    Seeking can miss by a frame, so packets are counted.
    """
    with open_video(video.file) as (container, stream):
        packets = [(one.pts, one.is_keyframe, one.is_discard) for one in container.demux(stream) if one.size]
        indexed = container.format.name.split(",")[0] in _INDEXED
    shown = {pts: place for place, (pts, _, discarded) in enumerate(packets) if pts is not None and not discarded}
    keys = sorted((pts, place) for place, (pts, key, _) in enumerate(packets) if key and pts is not None)
    if not (indexed and keys and len(shown) == sum(not discarded for *_, discarded in packets)):
        return
    wanted = {pts: number for number, pts in enumerate(sorted(shown)) if number in numbers}
    needed = np.zeros(len(packets), bool)
    for pts in wanted:
        needed[keys[max(bisect_right(keys, (pts, math.inf)) - 1, 0)][1] : shown[pts] + 1] = True
    with open_video(video.file) as (container, stream):
        decoder, remaining = PictureDecoder(stream), (one for one in container.demux(stream) if one.size)
        for place, packet in zip(range(len(needed)), remaining, strict=False):
            pictures = list(decoder.decode(packet)) if needed[place] else []
            if needed[place] and not needed[place + 1 : place + 2].any():
                pictures += decoder.flush()
            for picture in pictures:
                if not isinstance(picture, str) and picture.pts in wanted:
                    yield _frame(video, wanted[picture.pts], None, picture)


def _pictures(container: InputContainer, stream: VideoStream) -> Iterator[VideoFrame | str]:
    """In place of one that is lost, why."""
    reached, whole = 0.0, True  # seconds, in any of the streams, since the sound may outlast the picture
    decoder, stamps, avi = PictureDecoder(stream), deque[int | None](), container.format.name == "avi"

    def in_order(pictures: Iterable[VideoFrame | str]) -> Iterator[VideoFrame | str]:
        """AVI has only the times at which packets are decoded. Those are the times of the pictures, in turn."""
        for picture in pictures:
            stamp = stamps.popleft() if stamps else None
            if stamp is not None and not isinstance(picture, str):
                picture.pts = stamp
            yield picture

    try:
        for packet in container.demux():
            if packet.size and (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
                reached = max(reached, float((stamp + (packet.duration or 0)) * packet.time_base))
            if packet.size and packet.stream_index == stream.index:
                whole = not packet.is_corrupt
                # Half of a packet would be decoded, with the rest of its picture made up.
                if whole or container.format.name == "mpegts":
                    stamps.extend([packet.dts] * avi)
                    yield from in_order(decoder.decode(packet))
    except pyav().FFmpegError:
        whole = False
    if whole and not 0 < reached < _stated_end(container, stream) - max(_SLACK, 2 * _interval(stream)):
        yield from in_order(decoder.flush())
    else:  # in AVI, no gap would show
        yield from in_order(decoder.flush(cut=-math.inf if avi else 1.5 * _interval(stream) / (stream.time_base or 1)))
        yield "the file ends in the middle of the video"


def _stated_end(container: InputContainer, stream: VideoStream) -> float:
    """In seconds. FFmpeg shortens the duration of an AVI file that is cut off, but not its number of frames."""
    if container.format.name == "avi":
        return float(stream.frames * (stream.time_base or 0))
    return (container.duration or 0) / pyav().time_base


def _interval(stream: VideoStream) -> float:
    return 1 / float(stream.guessed_rate or stream.average_rate or 25)


def _frame(video: Video, number: int, time: float | None, picture: VideoFrame) -> Frame:
    matrix, orientation = picture.side_data.get("DISPLAYMATRIX"), None
    if matrix is not None:
        turn = np.frombuffer(bytes(matrix), np.int32)[[0, 1, 3, 4]].astype(float)
        orientation = _ORIENTATIONS.get(tuple(np.rint(turn / abs(turn).max(initial=1)).astype(int).tolist()))
    header = Header.of((picture.width, picture.height), orientation)
    return Frame(video, number, time, header.width, header.height, partial(_pixels, picture, header))


def _pixels(picture: VideoFrame, header: Header) -> Image.Image | Raster:
    """Grey stays grey, and with more than 8 bits keeps its values, as in a TIFF. Colour becomes 8-bit RGB."""
    if not hasattr(_this_thread, "reformatter"):  # making one takes longer than using it, and threads cannot share it
        _this_thread.reformatter = pyav().video.reformatter.VideoReformatter()
    stored = picture.format.name
    layout = "rgb24" if not stored.startswith("gray") else stored.removesuffix("be").removesuffix("le")
    layout += "le" * (layout not in ("rgb24", "gray"))
    converted = _this_thread.reformatter.reformat(picture, format=layout, threads=1)
    return from_array(np.ascontiguousarray(upright(converted.to_ndarray(), header)))


def _broken(video: Video, number: int | None, reason: str) -> Frame:
    def read() -> NoReturn:
        raise ValueError(reason)

    return Frame(video, number, None, 0, 0, read)
