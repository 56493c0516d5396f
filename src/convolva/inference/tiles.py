"""Running a network over one image in tiles. Only a few tiles are in memory at a time. No PyTorch here."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from convolva.inference.batches import in_batches

if TYPE_CHECKING:
    from convolva.data.tiles import Scene
    from convolva.inference.backend import Forward
    from convolva.tasks.decoder import Decoder, Predictions

Answer = TypeVar("Answer")


def over_tiles(
    scene: Scene, work: Callable[[np.ndarray, int | None], Answer], batch: int, threads: int | None
) -> Iterator[Answer]:
    """`work(pixels, threads)` for each batch of tiles in turn. Without a number of `threads`, the cores share them."""
    corners = iter(scene.layout.corners)
    if threads is None:
        return in_batches(lambda some, count: work(scene.cut(some), count), corners, batch)
    return (work(scene.cut(some), threads) for some in iter(lambda: list(islice(corners, batch)), []))


def predict_tiles(
    decoder: Decoder[Any], name: str, scene: Scene, forward: Forward, batch: int, threads: int | None
) -> Predictions:
    """For one image, from a `forward` that gives the raw maps."""

    def decode(pixels: np.ndarray, threads: int | None) -> Sequence[dict[str, np.ndarray]]:
        arrays = decoder.decode(np, forward(pixels, threads))
        return [{key: array[row] for key, array in arrays.items()} for row in range(len(pixels))]

    tiles = (tile for some in over_tiles(scene, decode, batch, threads) for tile in some)
    return decoder.of_whole_images([name], [decoder.merged(scene.layout, tiles)], [scene.layout.placement])
