"""What the server lets in."""

from __future__ import annotations

from dataclasses import dataclass, replace

from convolva.data.bounded import Bounds
from convolva.data.images import MAX_PIXELS

ORDINARY = 1 / 8  # the share of the limits within which every core may work on an upload of its own


@dataclass(frozen=True)
class Limits:
    megabytes: float = 100  # of a request
    megapixels: float = 120  # of an image, or of a stack's pages together
    queue: int = 256  # requests, from their first byte to their answer
    upload_seconds: float = 120  # so that a stalled client gives its place in the queue back
    pages: int = 1000  # of a stack: each costs a pass through the network, however small it is
    memory: float = 600  # megabytes, to decode one image
    side: int = 65_535  # pixels, as in a JPEG: each row and column has a cost of its own, however short it is
    decode_seconds: float = 60  # for one image

    @property
    def pixels(self) -> int:
        return min(round(self.megapixels * 1e6), MAX_PIXELS)

    @property
    def bounds(self) -> Bounds:
        return Bounds(self.pixels, self.side, self.pages, self.memory)

    @property
    def ordinary(self) -> Limits:
        return replace(
            self,
            megabytes=self.megabytes * ORDINARY,
            megapixels=self.pixels / 1e6 * ORDINARY,
            memory=self.memory * ORDINARY,
            decode_seconds=self.decode_seconds * ORDINARY,
        )
