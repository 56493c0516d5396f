"""Batches to train on. Each follows from the seed and its place in the run, so a resumed run gets the same."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from convolva.data.augment import Augmentation, Warp
from convolva.data.spill import SpillingArray
from convolva.host.threads import torch_threads
from convolva.inference.batches import batch_size, in_batches

if TYPE_CHECKING:
    from convolva.data.records import Sample
    from convolva.data.resize import Placement
    from convolva.inference.backend import Backend, Forward
    from convolva.training.setup import Setup

Seed = tuple[int, ...]


@dataclass(frozen=True)
class Batch:
    inputs: Sequence[Tensor]  # the images, or the maps that frozen stages made of them
    targets: Mapping[str, Tensor]


@dataclass(frozen=True)
class ImageLoader:
    """Some of the setup's images: augmented anew when they are taken with a seed, and as they are without one.

    Of an image that is seen in tiles it gives a crop, and without a seed always the same.
    """

    setup: Setup
    indices: np.ndarray
    backend: Backend

    def __len__(self) -> int:
        return len(self.indices)

    def batch(self, positions: np.ndarray, epoch: int = 0, seed: Seed | None = None) -> Batch:
        pixels, targets = self.draw(positions, seed)
        return Batch([self.backend.normalise(pixels, self.setup.config)], tensors(targets, self.backend.device))

    def draw(
        self, positions: Sequence[int] | np.ndarray, seed: Seed | None = None
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        warp = self.warp(positions, seed)
        return self.pixels(positions, warp, bool(seed)), self.targets(positions, warp)

    def warp(self, positions: Sequence[int] | np.ndarray, seed: Seed | None) -> Warp:
        learner, (samples, placements) = self.setup.learner, self._placed(positions)
        size = learner.config.shape[1:]
        if seed is None:
            warp = Augmentation().draw(0, len(samples), size)
            return (
                learner.crop(samples, placements, warp, (int(positions[0]),)) if learner.config.resize.tiled else warp
            )
        unflipped = set(learner.recipe.unflipped)
        flippable = [unflipped.isdisjoint(sample.classes) for sample in samples]
        warp = learner.recipe.augmentation.draw(seed, len(samples), size, flippable)
        return learner.crop(samples, placements, warp, seed)

    def pixels(self, positions: Sequence[int] | np.ndarray, warp: Warp, augmented: bool) -> np.ndarray:
        store, chosen = self.setup.images.store, self.indices[positions]
        if store.scenes:
            return store.scenes.warped(chosen, warp, augmented and self.setup.learner.mosaic)
        return warp.images(store.take(chosen)) if augmented else store.take(chosen)

    def targets(self, positions: Sequence[int] | np.ndarray, warp: Warp) -> dict[str, np.ndarray]:
        return self.setup.learner.targets(*self._placed(positions), warp)

    def _placed(self, positions: Sequence[int] | np.ndarray) -> tuple[list[Sample], list[Placement]]:
        store, chosen = self.setup.images.store, self.indices[positions]
        return store.samples_at(chosen), [(store.scenes or store).placements[index] for index in chosen]


class FeatureLoader:
    """What the frozen stages make of a few views of each image, worked out once.

    A view is augmented by its seed, or with None is the image as it is. All of them have one size.
    """

    def __init__(
        self, images: ImageLoader, frozen: Forward, views: Sequence[Seed | None], advance: Callable[[int], None]
    ) -> None:
        self._images, self._views = images, len(views)
        size, half = batch_size(images.setup.config, images.backend), images.backend.precision == "fast"

        def work(view: Seed | None, positions: list[int], threads: int | None) -> tuple[Warp, list[np.ndarray]]:
            warp = images.warp(positions, view and (*view, positions[0]))
            maps = map(torch.from_numpy, frozen(images.pixels(positions, warp, bool(view)), threads))
            with torch_threads(threads):
                kept = [one.clamp_(-_LARGEST_HALF, _LARGEST_HALF).half() if half else one for one in maps]
            return warp, [one.movedim(1, -1).numpy() for one in kept]

        self._maps: list[SpillingArray] = []
        warps, pooled, start, rows = [], [], 0, len(views) * len(images)
        for view in views:
            for warp, maps in in_batches(partial(work, view), range(len(images)), size):
                self._maps = self._maps or [SpillingArray(rows, one.shape[1:], one.dtype) for one in maps]
                for kept, one in zip(self._maps, maps, strict=True):
                    kept.write(start, one)
                warps.append(warp)
                if start < len(images):
                    pooled.append(maps[-1].reshape(len(maps[-1]), -1, maps[-1].shape[-1]).mean(1, np.float32))
                start += len(maps[0])
                advance(len(maps[0]))
        self._warp = Warp.joined(warps)
        self.pooled = np.concatenate(pooled)  # the mean of each channel of the first view's last map

    def __len__(self) -> int:
        return len(self._images)

    def batch(self, positions: np.ndarray, epoch: int = 0, seed: Seed | None = None) -> Batch:
        # Staggered, so that every batch mixes the views.
        rows, backend = (positions + epoch) % self._views * len(self) + positions, self._images.backend
        maps = (torch.from_numpy(kept.take(rows)).to(backend.device).float().movedim(-1, 1) for kept in self._maps)
        targets = self._images.targets(positions, self._warp[rows])
        return Batch(list(map(backend.laid_out, maps)), tensors(targets, backend.device))


_LARGEST_HALF = torch.finfo(torch.float16).max

Loader = ImageLoader | FeatureLoader


def tensors(arrays: Mapping[str, np.ndarray], device: torch.device) -> dict[str, Tensor]:
    """In single precision, because Apple's GPUs have no double."""
    return {
        name: torch.from_numpy(array).to(device, torch.float32 if array.dtype == np.float64 else None)
        for name, array in arrays.items()
    }


def steps_per_epoch(count: int, batch: int, processes: int) -> int:
    """Batches are evened out, so that none is a short remainder and every process gets two images or more."""
    return max(1, min(math.ceil(count / batch), count // (2 * processes)))
