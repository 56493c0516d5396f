"""One step of gradient descent, and all the state that steps build up."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from convolva.graph.modules import evaluating
from convolva.inference.backend import float_maps
from convolva.tasks.learner import Learner
from convolva.tasks.network import TaskNetwork
from convolva.tasks.recipe import Recipe
from convolva.training.checkpoint import prefixed, under
from convolva.training.loader import Batch, Loader
from convolva.training.optimizers import optimizers_for
from convolva.training.run import TrainingRun

_ADAPTED = 24  # images


def learning_rate(recipe: Recipe, progress: float) -> float:
    """The rate when `progress`, from 0 to 1, of the run is done."""
    if progress < recipe.warmup:
        return recipe.lr * progress / recipe.warmup
    decayed = min((progress - recipe.warmup) / (1 - recipe.warmup), 1.0)
    factors = {"cosine": (1 + math.cos(math.pi * decayed)) / 2, "linear": 1 - decayed, "constant": 1.0}
    return recipe.lr * factors[recipe.schedule]


class Trainer:
    """Trains `network`, but for its first `frozen` stages.

    `kept` is the network to validate and keep: the EMA of the weights, where the recipe has one.
    """

    def __init__(
        self, network: TaskNetwork, frozen: int, learner: Learner[Any], loader: Loader, run: TrainingRun
    ) -> None:
        backend, group = run.backend, run.group
        self.network, self.learner, self.backend, self.recipe = network, learner, backend, learner.recipe
        network.stages[frozen:].requires_grad_(True)
        self._frozen = network.stages[:frozen].requires_grad_(False)
        self._placed = backend.place(network)
        pairs = np.linspace(0, len(loader) - 1, _ADAPTED).astype(int).reshape(-1, 2)
        with evaluating(network), torch.no_grad(), backend.forward_pass():
            network.head.adapt(network.tapped(*loader.batch(pair).inputs) for pair in pairs)
        self._trained = group.wrap(self._placed)
        self.kept = copy.deepcopy(network) if self.recipe.ema else network
        self._kept_placed = backend.place(self.kept) if self.recipe.ema else self._placed
        self._optimizers = optimizers_for(network, self.recipe)
        self._owners = {p: one for one in self._optimizers for group in one.param_groups for p in group["params"]}
        self._scaler = torch.amp.GradScaler(backend.device.type, enabled=backend.half_type == torch.float16)
        self._parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        self._averaged = list(zip(_floats(self.kept), _floats(network), strict=True))
        self.begin_training()

    def begin_training(self) -> None:
        self._trained.train()
        self._frozen.eval()  # which leaves their batch-norm statistics as they are
        if self.recipe.freeze_batch_norm and self.recipe.transfer != "none":
            for layer in self.network.stages.modules():
                if isinstance(layer, nn.BatchNorm2d):
                    layer.eval()

    def begin_validating(self) -> nn.Module:
        return self._kept_placed.eval()

    def step(self, batch: Batch, lr: float) -> dict[str, Tensor]:
        """Returns the batch's loss and metrics, without waiting for a GPU to compute them."""
        for group in chain.from_iterable(optimizer.param_groups for optimizer in self._optimizers):
            group["lr"] = lr * group["factor"]
        with self.backend.forward_pass():
            outputs = self._trained(*batch.inputs)
        maps = float_maps(outputs)
        loss = self.learner.loss(maps, batch.targets)
        self._scaler.scale(loss).backward()
        if self.recipe.clip:
            for optimizer in self._optimizers:
                self._scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(self._parameters, self.recipe.clip)
        for optimizer in self._optimizers:
            self._scaler.step(optimizer)
            optimizer.zero_grad()
        self._scaler.update()
        with torch.no_grad():
            return {"loss": loss.detach(), **self.learner.batch_metrics(maps, batch.targets)}

    def update_ema(self, step: int, stride: float) -> None:
        """Move the EMA towards the weights, after a step that was `stride` of the whole run."""
        if self.kept is self.network:
            return
        weight = min(1.0, max(stride / self.recipe.ema, 9 / (10 + step)))  # early weights are soon forgotten
        with torch.no_grad():
            for mean, now in self._averaged:
                mean.lerp_(now, weight)

    def state(self) -> dict[str, Tensor]:
        tensors = prefixed("network", self.network.state_dict())
        if self.kept is not self.network:
            tensors |= prefixed("average", self.kept.state_dict())
        for index, parameter in enumerate(self._parameters):
            tensors |= prefixed(f"optimizer{index}", self._optimizer_state(parameter))
        scaler = {name: torch.tensor(value) for name, value in self._scaler.state_dict().items()}
        return tensors | prefixed("scaler", scaler)

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        self.network.load_state_dict(under("network", tensors))
        if self.kept is not self.network:
            self.kept.load_state_dict(under("average", tensors))
        for index, parameter in enumerate(self._parameters):
            for name, saved in under(f"optimizer{index}", tensors).items():
                # Fused optimisers walk memory in order, so their state must be laid out as the parameter is.
                blank = torch.empty_like(parameter) if saved.ndim else torch.empty_like(saved, device=parameter.device)
                self._optimizer_state(parameter)[name] = blank.copy_(saved)
        if scaler := under("scaler", tensors):
            self._scaler.load_state_dict({name: value.item() for name, value in scaler.items()})

    def _optimizer_state(self, parameter: Tensor) -> dict[str, Tensor]:
        return self._owners[parameter].state[parameter]


def _floats(network: nn.Module) -> list[Tensor]:
    """Everything that training changes: batch-norm statistics as well as weights."""
    trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
    return trained + [buffer for buffer in network.buffers() if buffer.is_floating_point()]
