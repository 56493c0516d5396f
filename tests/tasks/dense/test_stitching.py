"""Tiles and strips give what one pass over the whole map would."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from convolva.data.resize import Placement, Resize, Tiling
from convolva.data.tiles import Layout
from convolva.tasks.dense.cells import pixels_of
from convolva.tasks.dense.stitching import at_original_size, stitched

sides = st.integers(1, 400)


def layout_of(width, height, side=96, overlap=32):
    return Layout.of(Resize(side, side + 32, "tiles", tiling=Tiling(1, overlap)), width, height)


@given(sides, sides, st.sampled_from([64, 96]), st.sampled_from([0, 32]))
def test_the_tiles_of_a_map_give_it_back(width, height, side, overlap):
    whole, layout = np.random.default_rng(0).random((2, 600, 600), np.float32), layout_of(width, height, side, overlap)
    tiles = (whole[:, top : top + side, left : left + side + 32] for left, top in layout.corners)
    np.testing.assert_allclose(np.concatenate(list(stitched(layout, tiles)), 1), whole[:, :height, :width], atol=1e-6)


def test_tiles_that_disagree_leave_no_step():
    layout = layout_of(500, 400)
    tiles = (np.full((1, *layout.size), index % 2, np.float32) for index in range(len(layout.corners)))
    (joined,) = np.concatenate(list(stitched(layout, tiles)), 1)
    assert np.ptp(joined) == 1 and max(abs(np.diff(joined, axis=axis)).max() for axis in (0, 1)) < 0.07


@given(sides, sides, st.floats(0.1, 2), st.sets(st.integers(1, 300), max_size=4))
def test_strips_are_resized_as_pytorch_resizes_the_whole(width, height, scale, cuts):
    inner = [max(round(side * scale), 1) for side in (width, height)]
    whole = np.random.default_rng(0).random((3, *inner[::-1]), np.float32)
    strips = np.split(whole, sorted(cut for cut in cuts if cut < inner[1]), 1)
    ours = np.concatenate(list(at_original_size(strips, Placement(width, height, 0, 0, *inner))), 1)
    theirs = functional.interpolate(torch.from_numpy(whole).double()[None], (height, width), mode="bilinear")
    np.testing.assert_allclose(ours, theirs[0], atol=1e-5)


def test_cells_become_pixels_as_in_pixel_shuffle():
    maps = torch.rand(2, 3, 20, 28), torch.rand(2, 3 * 16, 5, 7)
    for found in (pixels_of(torch, maps), pixels_of(np, [one.numpy() for one in maps])):
        np.testing.assert_array_equal(found, maps[0] + torch.pixel_shuffle(maps[1], 4))
