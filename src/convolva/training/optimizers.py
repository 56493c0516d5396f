"""The optimisers of a recipe. Each group of parameters has a `factor`, its learning rate as a multiple of the run's."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer

from convolva.tasks.network import TaskNetwork
from convolva.tasks.recipe import Recipe

MOMENTUM = 0.9
MUON_RATE = 10  # times AdamW's
_QUINTIC = 3.4445, -4.775, 2.0315  # takes singular values to about 1 in five steps of Newton-Schulz (Keller Jordan's)


class Muon(Optimizer):
    """Nesterov momentum, orthogonalised, for convolutions that a batch norm follows.

    Their scale is free, so it is held at that of orthonormal filters, and the learning rate is an angle. PyTorch's own
    takes only matrices, and computes in bfloat16, which is slow on most processors.
    """

    def __init__(self, parameters: Iterable[nn.Parameter], lr: float) -> None:
        super().__init__(parameters, {"lr": lr * MUON_RATE, "factor": MUON_RATE})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        updates = []
        for weight in group["params"]:
            velocity = self.state[weight].setdefault("momentum_buffer", torch.zeros_like(weight))
            velocity.mul_(MOMENTUM).add_(weight.grad)
            updates.append(weight.grad.add(velocity, alpha=MOMENTUM).flatten(1))
        for weight, update in zip(group["params"], orthogonalised(updates), strict=True):
            weight.mul_(math.sqrt(len(weight)) / weight.norm()).sub_(update.view_as(weight), alpha=group["lr"])


def orthogonalised(matrices: Sequence[Tensor]) -> list[Tensor]:
    """Each with the same singular vectors, and singular values of roughly 1. They have equally many rows.

    A step multiplies a matrix by a polynomial of its Gram matrix, so the steps need only those, which make one batch.
    """
    grams = torch.stack([matrix @ matrix.T for matrix in matrices])
    identity = torch.eye(grams.shape[1], device=grams.device)
    squared_norms = (grams * identity).sum((1, 2), keepdim=True) + 1e-14
    (a, b, c), grams, factors = _QUINTIC, grams / squared_norms, identity * squared_norms.rsqrt()
    for _ in range(5):
        polynomials = torch.baddbmm(grams, grams, grams, beta=b, alpha=c).add_(identity, alpha=a)
        grams, factors = polynomials @ grams @ polynomials, polynomials @ factors
    return [factor @ matrix for factor, matrix in zip(factors, matrices, strict=True)]


def optimizers_for(network: TaskNetwork, recipe: Recipe) -> list[Optimizer]:
    """Each parameter that is trained has one. Muon leaves all but the head's hidden layers to AdamW."""
    hidden = list(network.head.hidden()) if recipe.optimizer == "muon" else []
    slow, taken = {*network.stages.parameters(), *network.head.slow()}, set(hidden)
    rest = [parameter for parameter in network.parameters() if parameter.requires_grad and parameter not in taken]
    groups = [
        {"params": parameters, "factor": factor, "weight_decay": recipe.weight_decay if decays else 0.0}
        for is_slow, factor in ((True, recipe.backbone_lr), (False, 1.0))
        for decays in (True, False)
        if (parameters := [p for p in rest if (p in slow, p.ndim > 1) == (is_slow, decays)])
    ]
    if recipe.optimizer == "sgd":
        return [SGD(groups, recipe.lr, momentum=MOMENTUM, nesterov=True, fused=True)]
    adamw = AdamW(groups, recipe.lr, fused=True)
    # Even for weights on the CPU, each step would ask the GPU whether a graph is being captured. That fails on a GPU
    # that is full or broken, which may be why the run is not there. No graph ever is. The name depends on the release.
    for name in ("_cuda_graph_capture_health_check", "_accelerator_graph_capture_health_check"):
        setattr(adamw, name, lambda: None)
    return [adamw, Muon(hidden, recipe.lr)] if hidden else [adamw]
