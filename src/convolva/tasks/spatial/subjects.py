"""What the recipes for keypoints share: windows around small subjects, and the augmentation that their poses allow."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

import numpy as np

from convolva.data.augment import Augmentation, Warp
from convolva.data.sides import unpartnered
from convolva.errors import InputError
from convolva.tasks.spatial.recipes import STEP
from convolva.tasks.spatial.symmetry import symmetry

if TYPE_CHECKING:
    from convolva.tasks.options import Options
    from convolva.tasks.spatial.cells import Size

SUBJECT = 90  # pixels across that the input gives a subject's points together, if it can
ROOM = 1.6  # a training window's side, in subjects
ELSEWHERE = 0.15  # the share of the windows that lie anywhere, to train on the background too
TRIAL_SPREAD = 0.012  # of the heatmaps that a trial regresses, as a share of the input's longer side
AUGMENTATION = Augmentation(scale=(0.85, 1.18), shift=0.05, brightness=0.2, contrast=0.2, saturation=0.2, border="grey")


def augmentation_for(
    points: np.ndarray, names: Sequence[str], mirror: Sequence[int], options: Options
) -> tuple[Augmentation, str]:
    """From the labelled poses, (subjects, names, 2). It comes with its reason."""
    lone = unpartnered(names, mirror)
    if lone and options.flip:
        raise InputError(
            f"--flip would put the keypoint {lone[0]} on the other side of the body, because it has no partner "
            "to change places with. Leave --flip out, or label the partner too."
        )
    found = symmetry(points, () if lone else mirror)
    if lone:
        flips = f"; no flips, because {lone[0]} has no partner on the other side"
    elif not mirror:
        flips = ", and name no left and right pairs"
    else:
        flips = f", and {'look' if found.mirror or found.flip_vertical else 'do not look'} the same when flipped"
    turns = "could face any way" if found.rotate == 180 else "turn about this far"
    return replace(AUGMENTATION, **asdict(found)), f"the labels {turns}{flips}"


def window_for(size: Size, subject: float, options: Options) -> list[int] | None:
    """The height and width of a window that holds the subject with room around it, if that saves half of the work.

    Dense layers need the whole image, and so may a network of the user's choice: many pool over all of it. A lone
    point does not tell how much of the image it takes to find it.
    """
    side = max(4 * STEP, STEP * math.ceil(ROOM * subject / STEP))
    window = [min(side, length) for length in size]
    possible = subject > 0 and options.loss != "squared" and options.model is None
    return window if possible and 2 * math.prod(window) <= math.prod(size) else None


def windowed(warp: Warp, window: Size, middles: np.ndarray, rng: np.random.Generator) -> Warp:
    """The warp, narrowed to a window around each of these places in the input, and now and then elsewhere."""
    anywhere = rng.uniform(0, 1, middles.shape) * warp.out_size[::-1]
    middles = np.where(np.isnan(middles) | (rng.random((len(middles), 1)) < ELSEWHERE), anywhere, middles)
    linear = warp.matrices[:, :, :2]
    offset = window[::-1] * rng.uniform(0.35, 0.65, middles.shape) - np.einsum("nij,nj->ni", linear, middles)
    return replace(warp, matrices=np.concatenate([linear, offset[..., None]], axis=2), out_size=window)
