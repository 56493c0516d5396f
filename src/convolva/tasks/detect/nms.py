"""Non-maximum suppression (NMS): of the boxes of one class that overlap, only the best stays, and the rest refine it.

It is the one step of decoding that has two forms. Both take boxes (images, cells, 4) with their scores and classes,
and give the same three for the best `limit` objects of each image, best first, with zeros in the spare rows.
"""

from __future__ import annotations

from types import ModuleType

import numpy as np

from convolva.tasks.decoder import Array
from convolva.tasks.spatial.boxes import iou

FLOOR = 0.05  # a box that scores less is no object at any threshold; a focal loss leaves the background just below it
CANDIDATES = 10  # cells that are considered, for each object that may be reported
AGREEMENT = 0.7  # the IoU with a box that stays from which another has a vote on its edges

Kept = tuple[Array, Array, Array]


def nms(
    xp: ModuleType, boxes: Array, scores: Array, classes: Array, overlap: float, limit: int, across: float = 1.0
) -> Kept:
    """Two boxes are the same object above the IoU `overlap`, or `across` if their classes differ."""
    candidates = min(CANDIDATES * limit, scores.shape[1])
    form = _in_numpy if xp is np else _in_torch
    return form(boxes, scores, classes, overlap, across, candidates, min(limit, candidates))


def _outranked(xp: ModuleType, boxes: Array, across: float) -> Array:
    """Which of the boxes (..., kept, 4), the best first, lie on a better one."""
    ranks = xp.arange(boxes.shape[-2], device=boxes.device)
    return ((iou(xp, boxes[..., :, None, :], boxes[..., None, :, :]) > across) & (ranks[:, None] > ranks)).any(-1)


def _vote(overlaps: Array, boxes: Array, scores: Array) -> Array:
    """Each kept box as the mean of the boxes that agree with it, which errs less than any one of them.

    `overlaps` (..., kept, boxes) is their IoU, and 0 between classes.
    """
    weights = (overlaps > AGREEMENT) * (scores * scores)[..., None, :]
    return weights @ boxes / (weights.sum(-1)[..., None] + 1e-12)


def _in_numpy(
    boxes: Array, scores: Array, classes: Array, overlap: float, across: float, candidates: int, limit: int
) -> Kept:
    kept_boxes, kept_scores, kept_classes = (np.zeros_like(array[:, :limit]) for array in (boxes, scores, classes))
    for image, score in enumerate(scores):
        cells = np.flatnonzero(score >= FLOOR)
        cells = cells[np.argsort(-score[cells], kind="stable")[:candidates]]
        box, score, label = boxes[image, cells], score[cells], classes[image, cells]
        rows, overlaps = _greedy(box, label, overlap, limit)
        stays = ~_outranked(np, box[rows], across)
        rows, overlaps = np.array(rows, np.intp)[stays], overlaps[stays]
        kept_boxes[image, : len(rows)] = _vote(overlaps, box, score)
        kept_scores[image, : len(rows)], kept_classes[image, : len(rows)] = score[rows], label[rows]
    return kept_boxes, kept_scores, kept_classes


def _greedy(boxes: np.ndarray, classes: np.ndarray, overlap: float, limit: int) -> tuple[list[int], np.ndarray]:
    """The rows that stay, of boxes that come best first, and their overlaps with all the boxes of their class."""
    boxes = np.asfortranarray(boxes)  # each edge in one run of memory, which NumPy reads several times faster
    standing, overlaps = np.ones(len(boxes), bool), np.empty((min(limit, len(boxes)), len(boxes)), np.float32)
    kept: list[int] = []
    while standing.any() and len(kept) < limit:
        row = int(standing.argmax())
        overlaps[len(kept)] = iou(np, boxes[row], boxes) * (classes == classes[row])
        standing &= overlaps[len(kept)] <= overlap
        standing[row] = False
        kept.append(row)
    return kept, overlaps[: len(kept)]


def _in_torch(
    boxes: Array, scores: Array, classes: Array, overlap: float, across: float, candidates: int, limit: int
) -> Kept:
    """One suppression over the whole batch, because a loop over images would freeze the batch size in ONNX."""
    import torch
    from torchvision import ops

    scores, cells = scores.topk(candidates)
    boxes, classes = _gathered(boxes, cells), classes.gather(1, cells)

    # Images are laid side by side and classes one below another, so that their boxes never meet. torchvision's
    # `batched_nms` does the like, but branches on the number of boxes, which export cannot leave free.
    images = torch.arange(scores.shape[0])[:, None].expand_as(classes)
    apart = boxes + torch.stack([images, classes, images, classes], -1) * (boxes.max() - boxes.min() + 1)
    standing = ops.nms(apart.reshape(-1, 4), scores.flatten(), overlap)
    stays = torch.zeros_like(scores.flatten()).index_fill(0, standing, 1).view_as(scores)

    scores = scores * (scores >= FLOOR)
    best, rows = (scores * stays).topk(limit)
    best, order = (best * ~_outranked(torch, _gathered(boxes, rows), across)).topk(limit)
    rows = rows.gather(1, order)
    kept, kept_classes = _gathered(boxes, rows), classes.gather(1, rows)
    used = best > 0
    overlaps = iou(torch, kept[:, :, None], boxes[:, None]) * (kept_classes[:, :, None] == classes[:, None])
    return _vote(overlaps, boxes, scores) * used[..., None], best, kept_classes * used


def _gathered(boxes: Array, rows: Array) -> Array:
    return boxes.gather(1, rows[..., None].expand(-1, -1, 4))
