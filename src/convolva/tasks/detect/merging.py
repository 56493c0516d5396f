"""From the boxes of overlapping tiles to those of their image, with no object cut or counted twice.

Two tiles' boxes are of one object if they agree within the part of the image that both tiles see. That holds for a
box that one tile has cut short too, which NMS would take for another object.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from convolva.data.duplicates import joined, members_of
from convolva.data.tiles import Layout
from convolva.tasks.spatial.boxes import iou

SAME, SAME_ACROSS = 0.5, 0.75  # the IoU from which two boxes are one object, of one class and of two
TOUCHING = 4  # pixels from a tile's edge, within which a box may have been cut by it

STEPS = [  # for whoever uses an exported model
    "Add each tile's left and top to its boxes. Two boxes of different tiles are one object if, clipped to the part "
    f"that both tiles see, each is the other's best match, with an IoU of {SAME} ({SAME_ACROSS} across classes).",
    "Keep an object if one of its boxes has its centre on its own tile's side of the middle of every overlap, or "
    f"within {TOUCHING} pixels of that.",
    "Take its box that is farthest from those edges of its tile that lie inside the image. If even that is within "
    f"{TOUCHING} pixels of one, take the box around them all, with their highest score.",
]


@dataclass(frozen=True)
class _Found:
    """A row for each box of every tile, in pixels of the scaled image."""

    boxes: np.ndarray
    scores: np.ndarray
    classes: np.ndarray
    tiles: np.ndarray  # the number of each one's tile, which never falls


def merged(layout: Layout, tiles: Sequence[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """`tiles` has the arrays of each tile's objects. The boxes that it gives are in pixels of the original."""
    corners = np.array(layout.corners)
    frames = np.concatenate([corners, corners + layout.size[::-1]], 1)
    numbers = np.repeat(np.arange(len(tiles)), [len(one["scores"]) for one in tiles])
    boxes, scores, classes = (np.concatenate([one[name] for one in tiles]) for name in ("boxes", "scores", "classes"))
    found = _Found(boxes + np.tile(corners[numbers], 2), scores, classes, numbers)

    # An edge of the image cuts nothing.
    inner = np.concatenate([frames[:, :2] > 0, frames[:, 2:] < layout.placement.inner_size], 1)
    clearance = np.where(inner[numbers], abs(found.boxes - frames[numbers]), np.inf).min(1, initial=np.inf)
    owned = _owned(found, layout)
    kept = []
    for members in members_of(joined(len(numbers), _pairs(found, frames))) if len(numbers) else ():
        if owned[members].any():  # or else it is a scrap at some tile's edge, of which a better view saw nothing
            best = members[clearance[members].argmax()]
            if clearance[best] <= TOUCHING:  # it is larger than the overlap, and no tile has seen all of it
                parts = found.boxes[members]
                found.boxes[best] = *parts[:, :2].min(0), *parts[:, 2:].max(0)
                scores[best] = scores[members].max()
            kept.append(best)
    rows = np.array(kept, np.intp)[np.argsort(-scores[kept], kind="stable")]
    boxes = layout.placement.to_original(found.boxes[rows]).astype(np.float32)
    return {"boxes": boxes, "scores": scores[rows], "classes": classes[rows]}


def _owned(found: _Found, layout: Layout) -> np.ndarray:
    """Whether each box's centre is on its own tile's side of the middle of each overlap, or nearly."""
    centres, owned = (found.boxes[:, :2] + found.boxes[:, 2:]) / 2, np.ones(len(found.tiles), bool)
    places = np.divmod(found.tiles, len(layout.lefts))[::-1]
    for along, starts, side, place in zip(
        centres.T, (layout.lefts, layout.tops), layout.size[::-1], places, strict=True
    ):
        borders = np.concatenate([[-np.inf], (np.add(starts[:-1], starts[1:]) + side) / 2, [np.inf]])
        owned &= (along > borders[place] - TOUCHING) & (along < borders[place + 1] + TOUCHING)
    return owned


def _pairs(found: _Found, frames: np.ndarray) -> Iterator[tuple[int, int]]:
    """The rows of boxes in neighbouring tiles that are each other's best match."""
    firsts = np.searchsorted(found.tiles, np.arange(len(frames) + 1))
    for tile, frame in enumerate(frames):
        lows, highs = np.maximum(frame[:2], frames[:tile, :2]), np.minimum(frame[2:], frames[:tile, 2:])
        for other in np.flatnonzero((lows < highs).all(1)):
            ours, theirs = (np.arange(firsts[one], firsts[one + 1]) for one in (tile, other))
            if not len(ours) or not len(theirs):
                continue
            a, b = (
                found.boxes[rows].clip(np.tile(lows[other], 2), np.tile(highs[other], 2)) for rows in (ours, theirs)
            )
            overlaps = iou(np, a[:, None], b)
            overlaps *= overlaps >= np.where(found.classes[ours, None] == found.classes[theirs], SAME, SAME_ACROSS)
            best = overlaps.argmax(1)
            mutual = (overlaps.argmax(0)[best] == np.arange(len(ours))) & overlaps.any(1)
            yield from zip(ours[mutual].tolist(), theirs[best[mutual]].tolist(), strict=True)
