"""The detector's loss: every cell's scores, and the boxes of the cells that answer for an object."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from convolva.tasks.detect.assignment import Candidates, GroundTruth, assign, candidates
from convolva.tasks.detect.decoder import levels_of, proposed_boxes, score_logits
from convolva.tasks.detect.settings import DetectSettings
from convolva.tasks.spatial import cells
from convolva.tasks.spatial.boxes import generalized_iou
from convolva.tasks.spatial.heatmaps import gaussian, quality_focal

BOX_WEIGHT = 2.0
# The power of a cell's overlap in its fit. A head that has few boxes to learn from shares each among more cells.
SHARPNESS, FACTORISED_SHARPNESS = 6.0, 2.0


def loss(maps: Sequence[Tensor], targets: Mapping[str, Tensor], size: cells.Size, settings: DetectSettings) -> Tensor:
    """`targets` has `boxes` (images, objects, 4), their `classes`, -1 in spare rows, and `ignore`."""
    logits, levels = score_logits(torch, maps, settings), levels_of(maps, settings)
    trained = (targets["classes"] >= 0) & ~targets["ignore"]
    objects = GroundTruth(trained.nonzero()[:, 0], targets["classes"][trained], targets["boxes"][trained])
    centres = torch.cat([cells.centres(torch, level, size) for level in levels])
    near = candidates(objects.box, [(level.shape[2], level.shape[3]) for level in levels], size)
    boxes = proposed_boxes(torch, maps, size, settings, at=(objects.image[:, None], near.cell))
    chosen = assign(objects, logits, boxes, near, FACTORISED_SHARPNESS if settings.factorised else SHARPNESS)
    images = objects.image[chosen.owner]

    wanted = torch.zeros_like(logits)
    wanted[images, objects.label[chosen.owner], chosen.cell] = chosen.quality
    counted = ~_ignored(centres, targets)
    counted[images, chosen.cell] = True
    score_loss = (quality_focal(logits, wanted).sum(1) * counted).sum()

    misfit = 1 - generalized_iou(torch, boxes, objects.box[:, None])
    box_loss = (misfit[chosen.owner, chosen.candidate] * chosen.quality).sum()
    total = (score_loss + BOX_WEIGHT * box_loss) / chosen.quality.sum().clamp(min=1)
    return total + _dense_box_loss(misfit, centres, objects, near) if settings.factorised else total


def _dense_box_loss(misfit: Tensor, centres: Tensor, objects: GroundTruth, near: Candidates) -> Tensor:
    """Every cell near the middle of an object learns its box, however badly that fits as yet. Objects count alike."""
    low, high = objects.box[:, None, :2], objects.box[:, None, 2:]
    offsets = (centres[near.cell] - (low + high) / 2) / ((high - low) / 4).clamp(min=4)
    weights = functional.normalize((-offsets.square().sum(-1) / 2).exp() * near.allowed, p=1)
    return (misfit * weights).sum() / max(len(misfit), 1)


def class_loss(logits: Tensor, targets: Mapping[str, Tensor], weights: Tensor, size: cells.Size) -> Tensor:
    """Cross-entropy of a map of class logits, averaged around the middle of each labelled box.

    Every object counts from the first step, however badly it is found as yet. `weights` has one for each class.
    """
    trained, boxes = (targets["classes"] >= 0) & ~targets["ignore"], targets["boxes"]
    stride = cells.stride(logits, size)
    middles, spreads = (boxes[..., :2] + boxes[..., 2:]) / 2, ((boxes[..., 2:] - boxes[..., :2]) / 4).clamp(stride / 3)
    across, down = (
        gaussian(
            (torch.arange(length, device=logits.device)[:, None] + 0.5) * stride,
            middles[..., [axis]],
            spreads[..., [axis], None],
        )
        for axis, length in enumerate(logits.shape[:1:-1])
    )
    pooled, classes = torch.einsum("icyx,iox,ioy->ioc", logits, across, down)[trained], targets["classes"][trained]
    return functional.cross_entropy(pooled, classes, weights, reduction="sum") / max(len(classes), 1)


def _ignored(centres: Tensor, targets: Mapping[str, Tensor]) -> Tensor:
    """The cells (images, cells) inside a crowd or a difficult object, which do not count as background."""
    boxes = targets["boxes"][targets["ignore"]][:, None]
    inside = ((centres >= boxes[..., :2]) & (centres <= boxes[..., 2:])).all(-1)
    covered = centres.new_zeros(len(targets["boxes"]), len(centres))
    return covered.index_add_(0, targets["ignore"].nonzero()[:, 0], inside.float()) > 0
