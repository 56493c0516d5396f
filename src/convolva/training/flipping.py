"""Flips that change no label. A mirror turns b into d and one arrow into the other, so each class is tested.

A class that looks the same either way round loses nothing by a flip. One that faces one way might become another.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from convolva.data.augment import Augmentation
from convolva.data.regions import inverse_map, shifted_map
from convolva.data.resample import resample
from convolva.data.sides import opposites
from convolva.tasks.recipe import Recipe
from convolva.training import descriptors
from convolva.training.handedness import Handedness, handedness
from convolva.training.setup import Setup

_EXAMPLES = 64  # of a class
FEWEST_EXAMPLES = 12  # that tell
_IN_ALL = 16_000  # with many classes there are fewer of each
_BATCH = 16
_WINDOWS = 1.3, 3.0  # sides, in boxes: an object, and what it is left or right of
_JITTER = 0.03  # of a window, and a pixel more, so that a box or a crop that is a little off centre is no direction

Turn = Callable[[Tensor], Tensor]  # of (..., height, width)


@dataclass(frozen=True)
class Flip:
    words: str
    turn: Turn

    def undo(self, x: Tensor) -> Tensor:
        return self.turn(self.turn(self.turn(x)))


FLIPS = {  # by their fields in `Augmentation`
    "mirror": Flip("horizontal flips", lambda x: x.flip(-1)),
    "flip_vertical": Flip("vertical flips", lambda x: x.flip(-2)),
    "quarter_turns": Flip("quarter turns", lambda x: x.rot90(1, (-2, -1))),
}


@dataclass(frozen=True)
class _Example:
    label: int
    position: int  # in `FlipTrial._images`
    box: tuple[float, ...] | None  # in the original's pixels, or None for the whole image


class FlipTrial:
    """On the training and validation images. Horizontal flips stay as they are where the user `insisted` on them."""

    def __init__(self, setup: Setup, insisted: bool) -> None:
        self._setup, self._insisted = setup, insisted
        self._images = np.concatenate([setup.images.train, setup.images.val])

    def keeping_labels(self, recipe: Recipe) -> Recipe:
        """The recipe without the flips that could change a label: for the classes concerned, or for all."""
        insisted, names = self._insisted, self._setup.config.names
        flips = [name for name in FLIPS if getattr(recipe.augmentation, name) and not (name == "mirror" and insisted)]
        if not flips or not self._classes:
            return recipe
        dropped, spared, reasons = dict[str, Any](), set(), []
        for flip, found in self._measure(flips).items():
            handed = [names[label] for label, level in sorted(found.items()) if level]
            # With no class of its own, the mirror image may lie unlabelled in any other image.
            unlabelled = self._setup.learner.learns_absence and Handedness.ALONE in found.values()
            if handed and (unlabelled or insisted or 2 * len(handed) > len(found)):
                dropped[flip] = False
                reasons.append(f"no {FLIPS[flip].words}, because {_face_one_way(handed)}")
            else:
                spared.update(handed)
        unflipped = tuple(name for name in names if name in spared)
        if unflipped:
            reasons.append(f"{_face_one_way(unflipped)}, so those images are never flipped")
        if not reasons:
            return recipe
        why = "; ".join(filter(None, [recipe.reasons.get("augmentation"), *reasons]))
        return replace(recipe.but(why, augmentation=replace(recipe.augmentation, **dropped)), unflipped=unflipped)

    @cached_property
    def _classes(self) -> list[list[_Example]]:
        """The examples of each class that has any."""
        index = {name: label for label, name in enumerate(self._setup.config.names)}
        classes = defaultdict(list)
        for position, sample in enumerate(self._setup.images.store.samples_at(self._images)):
            for one in self._setup.learner.classified(sample):
                if one.label in index:
                    classes[one.label].append(_Example(index[one.label], position, one.box))
        most = min(max(_IN_ALL // max(len(classes), 1), FEWEST_EXAMPLES), _EXAMPLES)
        return [_spread(examples, most) for examples in classes.values()]

    def _measure(self, flips: Sequence[str]) -> dict[str, dict[int, Handedness]]:
        """By flip and class, the most that any kind of features shows."""
        found = {flip: {examples[0].label: Handedness.NONE for examples in self._classes} for flip in flips}
        turns = [FLIPS[flip].turn for flip in flips]
        examples = [one for members in self._classes for one in members]
        labels, images = torch.tensor([(one.label, one.position) for one in examples]).T
        for plain, *turned in self._features(examples, turns):
            for levels, flipped in zip(found.values(), turned, strict=True):
                for label, level in handedness(plain, flipped, labels, images).items():
                    levels[label] = max(levels[label], level)
        # Names can tell what no quick look does, as with a left and a right hand in any pose.
        for name in opposites(self._setup.config.names) if "mirror" in found else ():
            found["mirror"][self._setup.config.names.index(name)] = Handedness.TWIN
        return found

    def _features(self, examples: Sequence[_Example], turns: Sequence[Turn]) -> Iterator[list[Tensor]]:
        """Each kind of features, of the examples as they are and then after each turn.

        Not a pretrained network's: it was trained to overlook flips, and shows them far less than edges do.
        """
        rng, boxed = np.random.default_rng(0), examples[0].box is not None
        for scale in _WINDOWS if boxed else (1.0,):
            centres, sides = self._windows(examples, scale, rng)
            batches = []
            for start in range(0, len(examples), _BATCH):
                rows = slice(start, start + _BATCH)
                patches = self._patches(examples[rows], centres[rows], sides[rows])
                batches.append([descriptors.describe(one) for one in (patches, *(turn(patches) for turn in turns))])
            for kind in range(len(batches[0][0])):
                yield [torch.cat([ways[way][kind] for ways in batches]) for way in range(1 + len(turns))]
        if boxed and not self._setup.config.resize.tiled:  # look-alikes may be told apart by their side of the image
            x, y = torch.from_numpy(centres / self._setup.config.shape[:0:-1]).float().T
            quarters = torch.stack([1 - y, y], 1)[:, :, None] * torch.stack([1 - x, x], 1)[:, None]
            yield [one.flatten(1) for one in (quarters, *(turn(quarters) for turn in turns))]

    def _windows(
        self, examples: Sequence[_Example], scale: float, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """The centre and the sides (x, y) of each example's window in the network's input."""
        placements, (_, height, width) = self._setup.images.store.placements, self._setup.config.shape
        centres, sides = np.tile([width / 2, height / 2], (len(examples), 1)), np.empty((len(examples), 2))
        for row, one in enumerate(examples):
            sides[row] = width, height
            if one.box:
                low, high = placements[self._images[one.position]].to_network(one.box).reshape(2, 2)
                centres[row], sides[row] = (low + high) / 2, scale * max(high - low)
        pixel = 1 / np.array([self._zoom(one) for one in examples])[:, None]
        return centres + rng.uniform(-1, 1, sides.shape) * (_JITTER * sides + pixel), sides

    def _zoom(self, example: _Example) -> float:
        """How many times as large as the store has it the network sees its image, which is more than once in tiles."""
        store, index = self._setup.images.store, self._images[example.position]
        return (store.scenes or store).placements[index].inner_width / store.placements[index].inner_width

    def _patches(self, examples: Sequence[_Example], centres: np.ndarray, sides: np.ndarray) -> Tensor:
        pixels = self._setup.images.store.take(self._images[[one.position for one in examples]])
        count, height, width, channels = pixels.shape
        side = next((side for side in (32, 64) if max(height, width) < 1.5 * side), 2 * descriptors.SIDE)
        backward = np.concatenate([np.eye(2) * sides[:, None] / side, (centres - sides / 2)[..., None]], 2)
        colours = np.tile(np.eye(channels, channels + 1), (count, 1, 1))
        patches, store = resample(pixels, backward, colours, (side, side), None), self._setup.images.store
        for row, one in enumerate(examples):
            if store.scenes and sides[row].max() < side:  # too small to make out in an overview
                overview = store.placements[index := self._images[one.position]]
                in_scene = self._zoom(one) * shifted_map(backward[row], (0, 0), (overview.left, overview.top))
                warp = replace(Augmentation().draw(0, 1, (side, side)), matrices=inverse_map(in_scene)[None])
                patches[row] = store.scenes.warped([index], warp)[0]
        return torch.from_numpy(patches).movedim(3, 1).contiguous().float()


def _spread(examples: Sequence[_Example], most: int) -> list[_Example]:
    count = min(len(examples), most)
    return [examples[step * len(examples) // count] for step in range(count)]


def _face_one_way(names: Sequence[str]) -> str:
    shown = ", ".join(names[:5]) + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")
    return f"the class {shown} faces one way" if len(names) == 1 else f"the classes {shown} face one way"
