"""The recipe of a task that answers for every pixel: the scale that its labels need, and whole images or tiles."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from convolva.data.augment import Augmentation
from convolva.data.records import counted
from convolva.data.resize import Resize, Tiling
from convolva.tasks.recipe import Recipe
from convolva.tasks.spatial.recipes import STEP, LabelSizes, multiple

if TYPE_CHECKING:
    from convolva.data.records import Dataset
    from convolva.tasks.choices import Choices
    from convolva.tasks.options import Options
    from convolva.tasks.spatial.cells import Size

WHOLE = 320, 512  # the least and the most of the longer side, where an image is seen whole
TILES = 256, 512  # likewise, of a tile
OVERLAP = 64  # pixels, at least
CROWDED = 20  # things in an image, from which it is a field of them and not a picture of some
COARSE, CLOSE_UP = 0.5, 160  # a picture of things could be shrunk to this scale, or to this side, and still show them
STEP_PIXELS = 4 * 256 * 256  # in a batch
BATCHES, STEPS, FEW = (4, 8), (300, 4000), 8
UPRIGHT = 0.1  # of an image's height, by which a class that has its place lies off the middle


@dataclass(frozen=True)
class Needs:
    """What the labels ask of the input."""

    measured: LabelSizes
    scales: np.ndarray  # for each measured image, the least at which its labels are well resolved
    scale: float  # for all of them together
    things: float  # in the median image
    context: float  # pixels of the original that a crop would best span,
    whole: float  # and that it has to
    effort: float  # steps, for the square root of the images' area in small tiles
    words: str  # the reason for the scale, with a place for `size` at that scale
    size: float  # in pixels of the original

    def spanned(self, scale: float) -> float:
        """`context` in pixels of the input, as far as a crop affords it."""
        return min(max(min(self.context * scale, TILES[0] - STEP / 2), self.whole * scale), TILES[1] - STEP / 2)

    @property
    def framed(self) -> bool:
        """Whether things have their size from how each picture was framed, and not from a fixed magnification."""
        sides = self.measured.sizes.max(1)
        side = np.median(sides) * self.scale
        if self.things >= CROWDED or (self.scale >= COARSE and side > CLOSE_UP):
            return False
        if np.log(sides).std() > 0.15 and len(sides) >= 10:  # then the images show which is the steadier
            return bool(np.log(self.scales * sides).std() < np.log(self.scales).std() and side <= 2 * WHOLE[1])
        return bool(side <= WHOLE[1])


def dense_recipe(
    dataset: Dataset, options: Options, choices: Choices, needs: Needs, model: str, loss: str, lr: float
) -> tuple[Recipe, list[int] | None]:
    """And the height and width of the crops that it trains on, if those are not the whole input."""
    measured, kept, count = needs.measured, choices.kept, len(dataset.samples)
    side, scratch = float(np.median(measured.sizes.max(1))), options.transfer == "none"
    if tiled := kept.tiled if kept else not needs.framed:
        scale = kept.tiling.scale if kept and kept.tiling else _scale(needs.scale, side)
        size, crop = _tile(measured, scale, options, kept), max(multiple(needs.spanned(scale) + STEP / 2), 4 * STEP)
        window = min(crop, size[0]), min(crop, size[1])
        pixels = max(float(measured.sizes.prod(1).mean()) * scale**2, math.prod(window))
    else:
        size = window = measured.shape(options.size or measured.longer_side(side * needs.scale, *WHOLE))
        scale, pixels = max(size) / side, math.prod(size)
    batch = int(np.clip(STEP_PIXELS // math.prod(window), *BATCHES))
    seen = batch * np.clip(needs.effort * math.sqrt(count * pixels) / TILES[0], *STEPS) * (3 if scratch else 1)
    if tiled:  # large crops show more at each step
        seen /= max(math.prod(window) * batch / STEP_PIXELS, 1) ** 0.75
    # An epoch covers the images once, unless that would leave it few steps, or the run few epochs.
    crops = min(max(round(pixels / math.prod(window)), math.ceil(FEW * batch / count)), int(seen / (FEW * count)) or 1)
    usual = max(round(seen / (count * crops if tiled else count)), 3)
    epochs = options.epochs or usual
    turned = tiled and not _have_their_place(measured)
    recipe = Recipe(
        model=model,
        size=size,
        fit="tiles" if tiled else "letterbox",
        tiling=Tiling(round(scale, 4), min(max(multiple(needs.spanned(scale) / 3), OVERLAP), min(size) // 2)),
        crops=crops if tiled else 0,
        transfer="partial",
        frozen=2,
        epochs=epochs,
        usual_epochs=usual,
        batch=batch,
        loss=loss,
        lr=lr,
        backbone_lr=1.0 if scratch else 0.25,
        weight_decay=0.05,
        warmup=0.05,
        clip=10.0,
        ema=0.1,
        augmentation=Augmentation(
            mirror=True,
            flip_vertical=turned,  # but no turns: a surface has its grain, and a lamp its side
            scale=(0.75, 1.33),
            stretch=0.2,
            shift=0 if tiled else 0.05,
            brightness=0.3,
            contrast=0.1,
            saturation=0.3,
            border="grey",
        ),
        validation=min(0.2, max(0.1, 10 / count)),
        validate_every=1 if options.minutes is not None else math.ceil(epochs / 3),
        reasons={
            "size": needs.words.format(needs.size * scale),
            "epochs": f"for {counted(count, 'image')}",
            "transfer": "edges and textures are learned already",
            "augmentation": "nothing shows which way is up" if turned else "the images may have a way up",
        },
    )
    return recipe, list(window) if window != size else None


def _tile(measured: LabelSizes, scale: float, options: Options, kept: Resize | None) -> Size:
    """By default, one that holds the median image."""
    if kept and options.size == max(kept.shape):
        return kept.height, kept.width
    if options.size:
        return (max(multiple(options.size), 2 * STEP),) * 2
    width, height = (STEP * np.ceil(np.median(measured.sizes, 0) * scale / STEP)).clip(*TILES).astype(int).tolist()
    return height, width


def _scale(needed: float, side: float) -> float:
    """A little shrinking would blur for little gain, and an image that fills a tile gains nothing by more."""
    scale = min(max(needed, min(TILES[0] / side, 1)), 2)
    return 1.0 if 0.7 < scale < 1.4 else round(float(scale), 2)


def _have_their_place(measured: LabelSizes) -> bool:
    """Whether some class keeps to the top or the bottom, as sky and road do."""
    heights: dict[str, list[float]] = {}
    for sample, (_, height) in zip(measured.samples, measured.sizes, strict=True):
        for one in sample.objects:
            heights.setdefault(one.label, []).append(np.mean((one.box or ())[1::2]) / height - 0.5)
    return any(
        abs(np.mean(own)) > max(UPRIGHT, 3 * np.std(own) / len(own) ** 0.5) for own in heights.values() if len(own) >= 8
    )
