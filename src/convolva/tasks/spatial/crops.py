"""Training on crops of images that are seen in tiles: where each crop lies."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from convolva.data.augment import Warp
    from convolva.data.records import Sample
    from convolva.data.resize import Placement
    from convolva.tasks.spatial.cells import Size

ON_A_LABEL = 0.7  # the share of the crops that hold a label, where their image has one. The rest lie anywhere.
OVERHANG = 1 / 16  # of a crop's side, so that the network meets the grey beyond an image, as it will in a tile


def cropped(
    warp: Warp, window: Size, samples: Sequence[Sample], places: Sequence[Placement], seed: Sequence[int]
) -> Warp:
    """The warp, with each image moved so that a crop of it fills the window."""
    rng, linear, half = np.random.default_rng((*seed, 1)), warp.matrices[:, :, :2], np.array(window[::-1]) / 2
    reach = abs(np.linalg.inv(linear)) @ half  # from a crop's middle, in the image
    sizes = np.array([place.inner_size for place in places])
    middles = rng.random(sizes.shape) * sizes
    for row, (sample, place) in enumerate(zip(samples, places, strict=True)):
        if (objects := sample.objects) and rng.random() < ON_A_LABEL:
            label = rng.choice(sorted(set(sample.classes)))  # so that a rare class is seen as often as a common one
            own = [one for one in objects if one.label == label]
            one = own[rng.integers(len(own))]
            region = one.mask.region(place.width, place.height) if one.mask else None
            if region:
                x, *ends = region.runs[rng.integers(len(region.runs))]
                point = x + 0.5, rng.uniform(*ends)
            else:
                point = np.reshape(one.box or (), (2, 2)).mean(0)
            middles[row] = place.to_network(point) + rng.uniform(-0.8, 0.8, 2) * reach[row]
    inset = (1 - 2 * OVERHANG) * reach
    middles = middles.clip(np.minimum(inset, sizes - inset), np.maximum(inset, sizes - inset))
    offsets = np.rint(half - np.einsum("nij,nj->ni", linear, middles))
    return replace(warp, matrices=np.concatenate([linear, offsets[..., None]], 2), out_size=window)
