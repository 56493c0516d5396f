"""Packets of video made into pictures, in the order in which they are shown, with the reason for each that is lost.

A decoder goes on after damage, and makes up what it lacks. Every picture that is decoded between the damage and the
next keyframe may be built on that, and none of them is passed on.
"""

from __future__ import annotations

from bisect import bisect_right, insort
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, cast

from convolva.errors import InputError

if TYPE_CHECKING:
    from av import Packet, VideoFrame, VideoStream

_HELD = 8  # pictures, since one is shown before a later one that it is built on turns out to be damaged


def pyav() -> ModuleType:
    try:
        import av
    except ImportError:
        raise InputError("Video needs an extra: pip install 'convolva[video]'") from None
    return av


@dataclass(frozen=True, slots=True)
class _Sent:
    place: int  # among the packets
    keyframe: int  # the place of the earliest packet that it may be built on
    pts: int | None

    def precedes(self, other: _Sent) -> bool:
        timed = self.pts is not None and other.pts is not None and self.pts < other.pts
        return timed or self.place < other.keyframe


class PictureDecoder:
    def __init__(self, stream: VideoStream) -> None:
        self._codec = stream.codec_context
        self._codec.copy_opaque = True
        self._count = 0
        self._keyframes = deque([_Sent(0, 0, None)], maxlen=2)
        self._awaited: dict[int, _Sent] = {}
        self._damaged: list[int] = []
        self._held: deque[tuple[_Sent, VideoFrame | str]] = deque()

    def decode(self, packet: Packet) -> Iterator[VideoFrame | str]:
        place, self._count = self._count, self._count + 1
        if packet.is_keyframe:
            self._keyframes.append(_Sent(place, place, packet.pts))
        # In an open group of pictures, those that are shown before its keyframe are built on the group before.
        leading = _Sent(place, place, packet.pts).precedes(self._keyframes[-1])
        packet.opaque = sent = _Sent(place, self._keyframes[0 if leading else -1].place, packet.pts)
        if not packet.is_discard:
            self._awaited[place] = sent
        try:
            self._hold(self._codec.decode(packet))
        except pyav().FFmpegError:
            insort(self._damaged, place)
        return self._release(_HELD)

    def flush(self, cut: float | None = None) -> Iterator[VideoFrame | str]:
        """The rest. Where the file was `cut` off, frames are missing at a gap of that many ticks, so stop."""
        try:
            pictures = self._codec.decode(None)
        except pyav().FFmpegError:
            pictures = []
        for picture in pictures:
            if cut is not None and self._held and (picture.pts or 0) - (self._held[-1][0].pts or 0) >= cut:
                break
            self._hold([picture])
        if cut is None:
            self._held.extend((sent, fault) for sent in self._awaited.values() if (fault := self._fault(sent)))
        self._awaited.clear()
        self._codec.flush_buffers()
        return self._release(0)

    def _hold(self, pictures: list[VideoFrame]) -> None:
        for picture in pictures:
            sent = cast(_Sent, picture.opaque)
            if picture.is_corrupt:
                insort(self._damaged, sent.place)
            if not self._awaited.pop(sent.place, None) and self._fault(sent):  # it has been given up
                continue
            for passed in [one for one in self._awaited.values() if one.precedes(sent)]:
                del self._awaited[passed.place]
                if fault := self._fault(passed):  # or else it never had a picture of its own, like a second field
                    self._held.append((passed, fault))
            self._held.append((sent, picture))

    def _release(self, keeping: int) -> Iterator[VideoFrame | str]:
        while len(self._held) > keeping:
            sent, picture = self._held.popleft()
            yield self._fault(sent) or picture

    def _fault(self, sent: _Sent) -> str | None:
        before = bisect_right(self._damaged, sent.place)
        if not before or self._damaged[before - 1] < sent.keyframe:
            return None
        itself = self._damaged[before - 1] == sent.place
        return "this frame is damaged" if itself else "this frame may be built on a damaged one"
