"""A backbone's stages with a task's head on them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from convolva.engine.activations import require_forward
from convolva.nets.blocks import GlobalAveragePool

Maps = Tensor | tuple[Tensor, ...]

_GRID = 4  # cells a side, to which a map that a classifier takes whole is averaged


class Head(nn.Module):
    """`forward` takes the outputs of the stages in `taps`, one argument each, and returns raw maps."""

    taps: tuple[int, ...]

    def adapt(self, batches: Iterable[Sequence[Tensor]]) -> None:
        """Before the first step, it may measure what it takes of some training images."""

    def slow(self) -> Iterable[nn.Parameter]:
        """Those of its weights that learn at the backbone's rate."""
        return ()

    def hidden(self) -> Iterable[nn.Parameter]:
        """The filters that Muon may train: of convolutions that have one width, and a batch norm after them."""
        return ()

    def pooling(self) -> nn.Module:
        """From the deepest map to a vector."""
        return GlobalAveragePool()

    def with_features(self, *tapped: Tensor) -> tuple[Maps, Tensor]:
        """The raw maps, and a feature vector for each image: the mean of each channel of the deepest stage."""
        return self(*tapped), tapped[self.taps.index(max(self.taps))].mean((2, 3))


class _Tapped(Head):
    def __init__(self, taps: Iterable[int]) -> None:
        super().__init__()
        self.taps = tuple(taps)

    def forward(self, *maps: Tensor) -> Maps:
        return maps


class TaskNetwork(nn.Module):
    """From normalised images, channels first, to the raw maps that the task's decoder reads."""

    def __init__(self, stages: Iterable[nn.Module], head: Head, first: int = 0) -> None:
        super().__init__()
        self.stages = nn.Sequential(*list(stages)[: max(head.taps) + 1 - first])
        self.head = head
        self.first = first

    def forward(self, *inputs: Tensor) -> Maps:
        return self.head(*self.tapped(*inputs))

    def tapped(self, *inputs: Tensor) -> list[Tensor]:
        """What the head takes."""
        maps = dict(zip(self._crossing(self.first), inputs, strict=True))
        for index, stage in enumerate(self.stages, self.first):
            maps[index] = stage(maps[index - 1])
        return [maps[index] for index in self.head.taps]

    def before(self, stages: int) -> TaskNetwork:
        """The first `stages` of this network, with the same weights. It gives the maps that `after` takes."""
        return TaskNetwork(self.stages, _Tapped(self._crossing(stages)))

    def after(self, stages: int) -> TaskNetwork:
        """The rest of this network, with the same weights."""
        return TaskNetwork(self.stages[stages:], self.head, stages)

    def embedding(self) -> nn.Module:
        """From images to feature vectors, with the same weights."""
        return nn.Sequential(self.stages, self.head.pooling())

    def _crossing(self, stages: int) -> list[int]:
        """Those of the first `stages` whose outputs are needed after them. The images count as stage -1."""
        return [*sorted(tap for tap in self.head.taps if tap < stages - 1), stages - 1]

    @torch.no_grad()
    def feature_maps(self, x: Tensor) -> dict[int, Tensor]:
        """By stage, the outputs that are maps."""
        if x.is_cpu:
            require_forward(self.stages, x.shape[1:])
        outputs = {}
        for index, stage in enumerate(self.stages):
            x = stage(x.clone())  # a stage may begin with a layer that works in place
            if x.ndim == 4:
                outputs[index] = x
        return outputs


class WithFeatures(nn.Module):
    """A network's raw maps and then its feature vectors, from one pass."""

    def __init__(self, network: TaskNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        maps, features = self.network.head.with_features(*self.network.tapped(x))
        return *(maps if isinstance(maps, tuple) else [maps]), features


@dataclass(frozen=True)
class ProbeSite:
    """A network in two parts, with its own weights: from images to feature vectors, and the last layer."""

    features: nn.Module
    dense: nn.Linear


class LinearHead(Head):
    """A feature vector and one dense layer. On pretrained features, that layer is a linear probe."""

    def __init__(self, tap: int, pool: nn.Module, dense: nn.Linear) -> None:
        super().__init__()
        self.taps = (tap,)
        self.pool = pool
        self.dropout = nn.Dropout(0.0)
        self.dense = dense

    def forward(self, x: Tensor) -> Tensor:
        return self.dense(self.dropout(self.pool(x)))

    def pooling(self) -> nn.Module:
        return self.pool

    def with_features(self, *tapped: Tensor) -> tuple[Maps, Tensor]:
        """What the dense layer takes. A flattened map is blurred first, because statistics of it would show images."""
        (x,) = tapped
        features = self.pool(x)
        logits = self.dense(self.dropout(features))
        if x.ndim == 4 and features.shape[1] == x.shape[1:].numel() and max(x.shape[2:]) > _GRID:
            features = functional.avg_pool2d(x, [max(side // _GRID, 1) for side in x.shape[2:]]).flatten(1)
        return logits, features
