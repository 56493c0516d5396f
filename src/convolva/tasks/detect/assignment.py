"""Which cells answer for which object, and what score each should give.

An object takes the few cells near its centre that already fit it best (task-aligned assignment), on whichever level of
the pyramid they lie. Only a small window of cells is looked at, so the cost grows with the number of objects and not
with objects times cells, and an object smaller than a cell still gets one.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from convolva.tasks.spatial.boxes import iou
from convolva.tasks.spatial.cells import Size

WINDOW = 4  # cells a side, on each level
CELLS_PER_OBJECT = 10
SCORE_POWER = 0.5  # how far a cell's score counts towards its fit


@dataclass(frozen=True)
class GroundTruth:
    """The labelled objects of a batch, one a row."""

    image: Tensor
    label: Tensor
    box: Tensor


@dataclass(frozen=True)
class Candidates:
    """For each object, the cells in a window around its centre on every level."""

    cell: Tensor
    allowed: Tensor  # whether it may answer for the object


@dataclass(frozen=True)
class Assignment:
    """The cells that answer for an object, one a row."""

    owner: Tensor  # a row of the objects
    candidate: Tensor  # a column of that object's
    cell: Tensor
    quality: Tensor  # the target score: the object's best overlap, less for the cells that fit it worse


@torch.no_grad()
def assign(objects: GroundTruth, logits: Tensor, boxes: Tensor, near: Candidates, sharpness: float) -> Assignment:
    """`logits` are (images, classes, cells), and `boxes` the candidates'. `sharpness` is the power of the overlap."""
    images, cells = objects.image[:, None], near.cell
    overlap = iou(torch, boxes, objects.box[:, None]).clamp(min=1e-3) * near.allowed
    score = logits[images, objects.label[:, None], cells].sigmoid().clamp(min=1e-6)
    fit, best = (score**SCORE_POWER * overlap**sharpness).topk(min(CELLS_PER_OBJECT, cells.shape[1]))
    cells, overlap = cells.gather(1, best), overlap.gather(1, best)

    # A cell that two objects want goes to the one that it overlaps more.
    place = images * logits.shape[2] + cells
    highest = overlap.new_zeros(logits.shape[0] * logits.shape[2])
    highest.scatter_reduce_(0, place.flatten(), overlap.flatten(), "amax")
    won = (overlap == highest[place]) & (overlap > 0)

    fit, overlap = fit * won, overlap * won
    owner, rank = won.nonzero(as_tuple=True)
    quality = fit[owner, rank] / fit.amax(1)[owner] * overlap.amax(1)[owner]
    return Assignment(owner, best[owner, rank], cells[owner, rank], quality)


def candidates(boxes: Tensor, grids: Sequence[Size], size: Size) -> Candidates:
    """Cells are numbered with the levels of `grids` end to end."""
    steps = torch.arange(WINDOW, device=boxes.device)
    window = torch.cartesian_prod(steps, steps)
    low, high = boxes[:, None, :2], boxes[:, None, 2:]
    cells, allowed, first = [], [], 0
    for rows, columns in grids:
        counts = boxes.new_tensor([columns, rows])
        stride = boxes.new_tensor([size[1] / columns, size[0] / rows])
        middle = (low + high) / 2 / stride
        places = (middle - WINDOW / 2).round() + window
        centres = (places + 0.5) * stride
        inside = (centres > low) & (centres < high)
        if first == 0:  # a box may be too thin to hold any cell's centre
            inside |= places == middle.floor()
        allowed.append((inside & (places >= 0) & (places < counts)).all(-1))
        x, y = places.clamp(min=0).minimum(counts - 1).long().unbind(-1)
        cells.append(first + y * columns + x)
        first += rows * columns
    return Candidates(torch.cat(cells, 1), torch.cat(allowed, 1))
