import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from spatial_cases import SETTINGS, SIZE, blank_maps, config

from convolva.tasks.detect.assignment import CELLS_PER_OBJECT, WINDOW, GroundTruth, assign, candidates
from convolva.tasks.detect.decoder import BINS, proposed_boxes, score_logits
from convolva.tasks.detect.loss import loss
from convolva.tasks.detect.settings import DetectSettings

PLAIN = DetectSettings(**SETTINGS["detect"])
GRIDS = [(8, 12), (4, 6)]


def assigned(boxes, images):
    maps = [torch.zeros(max(images) + 1, channels, *grid) for grid in GRIDS for channels in (2, 4)]
    objects = GroundTruth(torch.tensor(images), torch.zeros(len(boxes), dtype=torch.long), torch.tensor(boxes).float())
    near = candidates(objects.box, GRIDS, SIZE)
    boxes = proposed_boxes(torch, maps, SIZE, PLAIN, at=(objects.image[:, None], near.cell))
    return assign(objects, score_logits(torch, maps, PLAIN), boxes, near, sharpness=6)


@given(st.floats(0, 95), st.floats(0, 63), st.floats(1, 96), st.floats(1, 64))
def test_any_object_gets_a_cell(x, y, width, height):
    chosen = assigned([[x, y, min(x + width, 96), min(y + height, 64)]], [0])
    assert 1 <= len(chosen.cell) == len(set(chosen.cell.tolist())) <= CELLS_PER_OBJECT
    assert 0 < chosen.quality.max() <= 1


def test_small_objects_go_to_the_fine_level_and_large_ones_to_the_coarse():
    chosen = assigned([[20, 20, 50, 50], [10, 0, 80, 64]], [0, 1])
    best = [chosen.cell[(chosen.quality * (chosen.owner == owner)).argmax()] for owner in (0, 1)]
    assert best[0] < 8 * 12 <= best[1]


def test_objects_share_no_cell_within_an_image_but_may_across_images():
    boxes = [[20, 20, 51, 53], [25, 23, 58, 56]]
    together, apart = assigned(boxes, [0, 0]), assigned(boxes, [0, 1])
    assert set(together.owner.tolist()) == {0, 1}
    assert len(set(together.cell.tolist())) == len(together.cell) < len(apart.cell)


def test_a_crowd_counts_neither_as_an_object_nor_as_background():
    maps = [one.requires_grad_() for one in blank_maps(config("detect"), 2)]
    targets = {
        "boxes": torch.tensor([[[0.0, 0, 48, 64]], [[0, 0, 0, 0]]]),
        "classes": torch.tensor([[0], [-1]]),
        "ignore": torch.tensor([[True], [False]]),
    }
    loss(maps, targets, SIZE, PLAIN).backward()
    pushed_down = (maps[0].grad > 0).all(1).all(1)
    np.testing.assert_array_equal(pushed_down, [[False] * 6 + [True] * 6, [True] * 12])
    assert not maps[1].grad.any()


def test_a_factorised_head_learns_a_box_at_every_cell_near_its_middle():
    settings = DetectSettings(**SETTINGS["detect"], factorised=True)
    shapes = [(1 + 4 * BINS, *grid) for grid in GRIDS] + [(2, *grid) for grid in GRIDS]
    maps = [torch.zeros(1, *shape, requires_grad=True) for shape in shapes]
    targets = {
        "boxes": torch.tensor([[[16.0, 0, 80, 64]]]),
        "classes": torch.tensor([[0]]),
        "ignore": torch.tensor([[False]]),
    }
    loss(maps, targets, SIZE, settings).backward()
    for level in maps[:2]:
        rows, columns = level.grad[0, 1:].any(0).nonzero().T
        assert len(rows) == WINDOW**2
        assert (rows.float().mean() + 0.5, columns.float().mean() + 0.5) == (level.shape[2] / 2, level.shape[3] / 2)
