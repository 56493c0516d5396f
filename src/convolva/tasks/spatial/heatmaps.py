"""The targets and losses of heatmaps."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def gaussian(centres: Tensor, position: Tensor, spread: Tensor | float) -> Tensor:
    """A Gaussian around `position` (..., 2) as weights (..., cells) that sum to one, however narrow it is."""
    return (-0.5 * ((centres - position[..., None, :]) / spread).square().sum(-1)).softmax(-1)


def divergence(logits: Tensor, target: Tensor) -> Tensor:
    """Kullback-Leibler divergence over the cells. It is blind to a shift of the whole map."""
    return (target.xlogy(target) - target * logits.log_softmax(-1)).sum(-1)


def presence(logits: Tensor, present: Tensor) -> Tensor:
    """Cross-entropy of the heatmap's total, as the odds that the thing is there at all."""
    return functional.binary_cross_entropy_with_logits(logits.logsumexp(-1), present.float(), reduction="none")


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum() / mask.sum().clamp(min=1)


def quality_focal(logits: Tensor, target: Tensor) -> Tensor:
    """For each cell. A score learns how well its answer fits, and the many easy cells count for little."""
    return _QualityFocal.apply(logits, target)


class _QualityFocal(torch.autograd.Function):
    """Cross-entropy times the squared error. PyTorch's `softplus` alone takes longer than this and its gradient."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor) -> Tensor:
        scores = logits.sigmoid()
        entropy = logits.relu().addcmul_(logits, target, value=-1).sub_(logits.abs().sigmoid_().log_())
        error = scores - target
        focus = error.square()
        ctx.save_for_backward(focus.addcmul(scores.addcmul_(scores, scores, value=-1), entropy, value=2).mul_(error))
        return entropy.mul_(focus)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * ctx.saved_tensors[0], None
