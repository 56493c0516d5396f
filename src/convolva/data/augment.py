"""Data augmentation: random changes to a batch of images, which carry its instances along."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from convolva.data.instances import SPARE, Instances
from convolva.data.regions import inverse_map
from convolva.data.resample import resample
from convolva.data.resize import PADDING
from convolva.errors import InputError

IN_VIEW = 0.3  # an object with less of its box in the image is ignored

_LUMA = np.array([0.299, 0.587, 0.114])
_MID_GREY = 127.5


@dataclass(frozen=True, slots=True)
class Augmentation:
    """How far images may change. The default changes nothing.

    >>> warp = Augmentation(mirror=True, rotate=10).draw((seed, step), len(batch), (224, 224))
    >>> batch, instances = warp.images(batch), warp.instances(instances)
    """

    mirror: bool = False
    flip_vertical: bool = False
    quarter_turns: bool = False
    rotate: float = 0.0  # degrees, either way
    scale: tuple[float, float] = (1.0, 1.0)  # above 1 zooms in
    stretch: float = 0.0  # 0.2 makes an image up to 1.2 times as wide for its height, or as narrow
    shift: float = 0.0  # a fraction of each side, beyond the slack that zooming leaves
    brightness: float = 0.0  # these three multiply by 1 plus or minus this much
    contrast: float = 0.0
    saturation: float = 0.0
    hue: float = 0.0  # a fraction of the colour wheel, either way
    erase: float = 0.0  # the chance that a rectangle, of up to a quarter of the image, turns grey
    border: Literal["edge", "grey", "black"] = "edge"  # what shows where the image has moved away

    def __post_init__(self) -> None:
        if not 0 <= self.rotate <= 360:
            raise InputError(f"--rotate {self.rotate:g}: give degrees from 0 to 180")
        if not 0 < self.scale[0] <= self.scale[1] < np.inf:
            raise InputError(f"scale {self.scale}: give the least and the greatest zoom, such as (0.8, 1.2)")
        for name in ("stretch", "shift", "brightness", "contrast", "saturation", "hue", "erase"):
            if not 0 <= getattr(self, name) <= 1:
                raise InputError(f"{name} {getattr(self, name):g}: give a fraction from 0 to 1")

    def draw(self, seed: int | Sequence[int], count: int, size: tuple[int, int], flippable: ArrayLike = True) -> Warp:
        """The changes to `count` images of `size` (height, width), as a function of `seed` alone.

        An image that is not `flippable` gets neither a flip nor a quarter turn.
        """
        rng = np.random.default_rng(seed)
        linear, offset = self._geometry(rng, np.broadcast_to(flippable, count), np.array(size[::-1]))
        matrices = np.concatenate([linear, offset[..., None]], axis=2)
        fill = {"edge": None, "grey": PADDING, "black": 0}[self.border]
        return Warp(matrices, self._colours(rng, count), self._holes(rng, count, size), size, fill)

    def _geometry(
        self, rng: np.random.Generator, flippable: np.ndarray, size: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        count = len(flippable)
        signs = np.where((rng.random((count, 2)) < 0.5) & (self.mirror, self.flip_vertical) & flippable[:, None], -1, 1)
        zoom = np.exp(rng.uniform(np.log(self.scale[0]), np.log(self.scale[1]), (count, 1)))
        zoom = zoom * (1 + self.stretch) ** (rng.uniform(-0.5, 0.5, (count, 1)) * (1, -1))
        degrees = rng.uniform(-self.rotate, self.rotate, count)
        degrees += 90 * rng.integers(4, size=count) * (flippable & self.quarter_turns)
        cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
        turn = np.stack([cos, -sin, sin, cos], axis=1).reshape(count, 2, 2)
        linear = turn * (zoom * signs)[:, None, :]
        offset = size / 2 - linear @ (size / 2)
        shift = rng.uniform(-1, 1, (count, 2)) * (np.abs(zoom - 1) / 2 + self.shift) * size
        return linear, offset + np.rint(shift)  # whole pixels, so that shifting alone blurs nothing

    def _colours(self, rng: np.random.Generator, count: int) -> np.ndarray:
        amounts = np.array([self.brightness, self.contrast, self.saturation])
        brightness, contrast, saturation = (1 + rng.uniform(-1, 1, (count, 3)) * amounts).T[..., None, None]
        angle = rng.uniform(-self.hue, self.hue, (count, 1, 1)) * 2 * np.pi
        # Colour is what is left of a pixel without its grey; hue turns that around the grey axis.
        grey = np.tile(_LUMA, (3, 1))
        colour = np.eye(3) - grey
        across = colour @ np.cross(np.eye(3), np.full(3, 3**-0.5))
        mix = grey + saturation * (np.cos(angle) * colour + np.sin(angle) * across)
        lift = np.broadcast_to(_MID_GREY * (1 - contrast), (count, 3, 1))
        return brightness * np.concatenate([contrast * mix, lift], axis=2)

    def _holes(self, rng: np.random.Generator, count: int, size: tuple[int, int]) -> np.ndarray:
        sides = rng.uniform(0.15, 0.5, (count, 2)) * (rng.random((count, 1)) < self.erase)
        corners = rng.random((count, 2)) * (1 - sides)
        return np.rint(np.concatenate([corners, corners + sides], axis=1) * (size[::-1] * 2)).astype(np.int32)


@dataclass(frozen=True, slots=True, eq=False)
class Warp:
    """The changes drawn for one batch. Coordinates are continuous pixels, and NaN where there is no label."""

    matrices: np.ndarray  # n x 2 x 3, from (x, y, 1) in the input to the output
    colours: np.ndarray  # n x 3 x 4, from (r, g, b, 1)
    holes: np.ndarray  # n x 4 boxes to erase
    out_size: tuple[int, int]
    fill: int | None  # None repeats the edge

    @classmethod
    def joined(cls, warps: Sequence[Warp]) -> Warp:
        """Of batches of one size, as one batch."""
        arrays = zip(*((warp.matrices, warp.colours, warp.holes) for warp in warps), strict=True)
        matrices, colours, holes = map(np.concatenate, arrays)
        return cls(matrices, colours, holes, warps[0].out_size, warps[0].fill)

    def __getitem__(self, rows: np.ndarray) -> Warp:
        return replace(self, matrices=self.matrices[rows], colours=self.colours[rows], holes=self.holes[rows])

    @property
    def mirrored(self) -> np.ndarray:
        """For each image, whether left and right have changed places. Two flips are only a half turn."""
        return np.linalg.det(self.matrices[:, :, :2]) < 0

    def images(self, pixels: np.ndarray) -> np.ndarray:
        """Change a uint8 batch, n x height x width x 1 or 3."""
        colours = self.colours
        if pixels.shape[3] == 1:
            colours = np.stack([colours[:, :1, :3].sum(2), colours[:, :1, 3]], axis=2)
        changed = resample(pixels, inverse_map(self.matrices), colours, self.out_size, self.fill)
        for index in np.flatnonzero(self.holes[:, 2] > self.holes[:, 0]):
            x0, y0, x1, y1 = self.holes[index]
            changed[index, y0:y1, x0:x1] = PADDING
        return changed

    def instances(self, instances: Instances, mirror: Sequence[int] = ()) -> Instances:
        """Move boxes and keypoints as the pixels move. An object that leaves the image becomes a spare row."""
        whole, boxes = self.whole_boxes(instances.boxes), self.boxes(instances.boxes)
        in_view = np.where(np.isnan(whole[..., 0]), 1, np.nan_to_num(_sides(boxes).prod(-1) / _sides(whole).prod(-1)))
        present = (instances.classes != SPARE) & (in_view > 0)
        return replace(
            instances,
            classes=np.where(present, instances.classes, SPARE),
            ignore=(instances.ignore | (in_view < IN_VIEW)) & present,
            boxes=boxes,
            points=self.points(instances.points, mirror),
        )

    def points(self, points: np.ndarray, mirror: Sequence[int] = (), anywhere: bool = False) -> np.ndarray:
        """Move keypoints, n x k x 2 or n x m x k x 2. Further columns, such as visibility, stay with their point.

        In a mirrored image, keypoint i takes the place of keypoint `mirror[i]`. One that is pushed off becomes NaN,
        unless they may be `anywhere`.
        """
        moved, each_image = np.array(points, np.float32), (-1,) + (1,) * (points.ndim - 3)
        moved[..., :2] = _move(self.matrices.reshape(*each_image, 2, 3), points[..., :2])
        if not anywhere:
            moved[((moved[..., :2] < 0) | (moved[..., :2] > self.out_size[::-1])).any(-1)] = np.nan
        if not len(mirror):
            return moved
        return np.where(self.mirrored.reshape(*each_image, 1, 1), moved[..., list(mirror), :], moved)

    def boxes(self, boxes: np.ndarray) -> np.ndarray:
        """Move n x m x 4 boxes and clip them. One that is cut to less than a pixel becomes NaN."""
        whole = self.whole_boxes(boxes)
        clipped = whole.clip(0, self.out_size[::-1] * 2)
        clipped[~(_sides(clipped) >= np.minimum(_sides(whole), 1)).all(-1)] = np.nan
        return clipped.astype(np.float32)

    def whole_boxes(self, boxes: np.ndarray) -> np.ndarray:
        """Likewise, without clipping."""
        # The box around the ellipse that fills a box: objects seldom reach their corners, and the box around those
        # would grow by up to 41% as the image turns. Without a turn the two are the same.
        centres = _move(self.matrices, (boxes[..., :2] + boxes[..., 2:]) / 2)
        halves = _sides(boxes) / 2
        reach = np.sqrt(np.square(halves) @ np.square(self.matrices[:, :, :2]).swapaxes(1, 2))
        return np.concatenate([centres - reach, centres + reach], axis=-1)


def _move(matrices: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Points (..., k, 2) through affine maps (..., 2, 3)."""
    return points @ matrices[..., :2].swapaxes(-1, -2) + matrices[..., None, :, 2]


def _sides(boxes: np.ndarray) -> np.ndarray:
    return boxes[..., 2:] - boxes[..., :2]
