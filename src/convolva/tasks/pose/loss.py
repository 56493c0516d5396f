"""The loss for poses: heatmaps of centres and of keypoints, and what the cells around each should say.

`targets` has `classes` (images, objects), -1 in spare rows; their `boxes`, which may overhang the input; `ignore`, for
crowds; and `points` (images, objects, keypoints, 3), with NaN where there is no label and last 1 for one in sight.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from convolva.tasks.pose.decoder import Maps, guesses
from convolva.tasks.pose.settings import PoseSettings
from convolva.tasks.spatial import cells
from convolva.tasks.spatial.boxes import generalized_iou
from convolva.tasks.spatial.heatmaps import quality_focal

WINDOW = 5  # cells a side, around a label
CENTRE_SPREAD, POINT_SPREAD = 1.0, 0.8  # of the Gaussians, in strides
GUESS_WEIGHT = 10.0  # of an error that is a share of the object's size
_TINY = 1e-6


class _Around(NamedTuple):
    """For each of some labels, the cells in a window around it."""

    cell: Tensor
    centre: Tensor
    heat: Tensor  # 1 at the nearest, and 0 beyond the map
    weight: Tensor  # how far each is to learn the label's numbers: not at all if another on its heatmap is nearer
    target: Tensor  # the whole heatmaps that they make


def loss(maps: Sequence[Tensor], targets: Mapping[str, Tensor], size: cells.Size, settings: PoseSettings) -> Tensor:
    parts, count = Maps.of(maps, len(settings.keypoints)), len(settings.keypoints)
    present, boxes, points = targets["classes"] >= 0, targets["boxes"], targets["points"]
    trained, grid = present & ~targets["ignore"], cells.centres(torch, parts.centres, size)
    # Nothing is known within a crowd, nor of the points of an object that has only a box.
    blank = present & (targets["ignore"] | points.isnan().all(-1).all(-1))
    inside = ((grid >= boxes[:, :, None, :2]) & (grid <= boxes[:, :, None, 2:])).all(-1)
    crowds, unknown = ((inside & some[..., None]).any(1)[:, None] for some in (present & ~trained, blank))

    images, _ = trained.nonzero(as_tuple=True)
    box, pose = boxes[trained], points[trained][..., :2]
    near = _around((box[:, :2] + box[:, 2:]) / 2, images, parts.centres[:, :1], size, CENTRE_SPREAD)
    heat = parts.centres.new_zeros(parts.centres.shape).flatten(2)
    places = (images * heat.shape[1] + targets["classes"][trained])[:, None] * heat.shape[2] + near.cell
    heat.view(-1).scatter_reduce_(0, places.flatten(), near.heat.flatten(), "amax")
    total = _focal(parts.centres, heat, crowds)
    found, rough = guesses(
        torch, cells.flatten(torch, parts.objects)[images[:, None], near.cell], near.centre, settings.reach
    )
    labelled = pose.isfinite().all(-1)[:, None]
    errors = _distance(rough, pose.nan_to_num()[:, None]) / (box[:, 2:] - box[:, :2]).amax(1)[:, None, None]
    misfit = GUESS_WEIGHT * (errors * labelled).sum(-1) / labelled.sum(-1).clamp(min=1)
    total = total + _mean(misfit + 1 - generalized_iou(torch, found, box[:, None]), near.weight)

    seen = (points[..., 2] == 1) & trained[..., None]
    images, _, names = seen.nonzero(as_tuple=True)
    place, heatmaps = points[seen][:, :2], images * count + names
    near, stride = _around(place, heatmaps, parts.points, size, POINT_SPREAD), cells.stride(parts.points, size)
    offsets = parts.offsets.reshape(-1, 2, len(grid)).mT[heatmaps[:, None], near.cell]
    total = total + _mean(_distance(offsets, (place[:, None] - near.centre) / stride), near.weight)
    return total + _focal(parts.points, near.target, unknown)


def _around(places: Tensor, heatmaps: Tensor, like: Tensor, size: cells.Size, spread: float) -> _Around:
    """`heatmaps` has the one that each label is on, of those in `like`, counted through all its images."""
    (rows, columns), steps = like.shape[2:], torch.arange(WINDOW, device=like.device) - WINDOW // 2
    counts = places.new_tensor([columns, rows])
    stride = places.new_tensor(size[::-1]) / counts
    window = (places / stride).floor()[:, None] + torch.cartesian_prod(steps, steps)
    heat = (-(window + 0.5 - (places / stride)[:, None]).square().sum(-1) / (2 * spread**2)).exp()
    heat = heat / heat.amax(1, keepdim=True) * ((window >= 0) & (window < counts)).all(-1)
    x, y = window.clamp(min=0).minimum(counts - 1).long().unbind(-1)
    cell = y * columns + x
    target, flat = like.new_zeros(like.shape).flatten(2), heatmaps[:, None] * rows * columns + cell
    target.view(-1).scatter_reduce_(0, flat.flatten(), heat.flatten(), "amax")
    return _Around(cell, (window + 0.5) * stride, heat, heat.square() * (heat == target.view(-1)[flat]), target)


def _focal(logits: Tensor, target: Tensor, unknown: Tensor) -> Tensor:
    """For each peak."""
    losses = quality_focal(logits.flatten(2), target) * (~unknown | (target > 0))
    return losses.sum() / (target == 1).sum().clamp(min=1)


def _mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum() / weights.sum().clamp(min=1)


def _distance(first: Tensor, second: Tensor) -> Tensor:
    """Rounded off at zero, where the root has no gradient."""
    return ((first - second).square().sum(-1) + _TINY).sqrt()
