"""Non-maximum suppression: of the boxes of one class that overlap, only the best stays.

It is the one step of decoding that has two forms. Both take boxes (pictures, cells, 4) with their scores and classes,
and give the same three for the best `limit` objects of each picture, best first, with zeros in the spare rows.
"""

from __future__ import annotations

from types import ModuleType

import numpy as np

from convolva.tasks.decoder import Array
from convolva.tasks.spatial.boxes import iou

FLOOR = 0.01  # a box that scores less is no object at any threshold
CANDIDATES = 10  # cells that are considered, for each object that may be reported

Kept = tuple[Array, Array, Array]


def suppress(xp: ModuleType, boxes: Array, scores: Array, classes: Array, overlap: float, limit: int) -> Kept:
    """`overlap` is the IoU above which two boxes are the same object."""
    candidates = min(CANDIDATES * limit, scores.shape[1])
    form = _in_numpy if xp is np else _in_torch
    return form(boxes, scores, classes, overlap, candidates, min(limit, candidates))


def _in_numpy(boxes: Array, scores: Array, classes: Array, overlap: float, candidates: int, limit: int) -> Kept:
    kept = tuple(np.zeros_like(array[:, :limit]) for array in (boxes, scores, classes))
    for picture, score in enumerate(scores):
        cells = np.flatnonzero(score >= FLOOR)
        cells = cells[np.argsort(-score[cells], kind="stable")[:candidates]]
        cells = cells[_greedy(boxes[picture, cells], classes[picture, cells], overlap, limit)]
        for target, source in zip(kept, (boxes, scores, classes), strict=True):
            target[picture, : len(cells)] = source[picture, cells]
    return kept[0], kept[1], kept[2]


def _greedy(boxes: np.ndarray, classes: np.ndarray, overlap: float, limit: int) -> list[int]:
    """The rows that stay, of boxes that come best first."""
    standing = np.ones(len(boxes), bool)
    kept: list[int] = []
    for row in range(len(boxes)):
        if standing[row] and len(kept) < limit:
            kept.append(row)
            standing[row:] &= (iou(np, boxes[row], boxes[row:]) <= overlap) | (classes[row:] != classes[row])
    return kept


def _in_torch(boxes: Array, scores: Array, classes: Array, overlap: float, candidates: int, limit: int) -> Kept:
    """One suppression over the whole batch, because a loop over pictures would freeze the batch size in ONNX."""
    import torch
    from torchvision.ops import nms

    scores, cells = scores.topk(candidates)
    boxes, classes = boxes.gather(1, cells[..., None].expand(-1, -1, 4)), classes.gather(1, cells)

    # Pictures are laid side by side and classes one below another, so that their boxes never meet. torchvision's
    # `batched_nms` does the like, but branches on the number of boxes, which export cannot leave free.
    pictures = torch.arange(scores.shape[0])[:, None].expand_as(classes)
    apart = boxes + torch.stack([pictures, classes, pictures, classes], -1) * (boxes.max() - boxes.min() + 1)
    standing = nms(apart.reshape(-1, 4), scores.flatten(), overlap)
    stays = torch.zeros_like(scores.flatten()).index_fill(0, standing, 1).view_as(scores)

    scores, rows = (scores * stays * (scores >= FLOOR)).topk(limit)
    used = scores > 0
    return boxes.gather(1, rows[..., None].expand(-1, -1, 4)) * used[..., None], scores, classes.gather(1, rows) * used
