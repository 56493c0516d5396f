"""The labels choose the scale, and whole images or tiles."""

import mask_cases
import numpy as np
import pytest
import spatial_cases
import torch

from convolva import tasks
from convolva.data.augment import Augmentation
from convolva.data.records import Dataset
from convolva.errors import InputError
from convolva.tasks.choices import Choices
from convolva.tasks.dense.cells import pixels_of
from convolva.tasks.options import Options


def dataset(task, *images):
    samples = tuple(mask_cases.sample(numbers, f"{row}.png") for row, numbers in enumerate(images))
    return Dataset("drawn", "drawn", tasks.named(task).labels, mask_cases.NAMES[task], samples)


def proposed(task, *images, **options):
    return tasks.named(task).learner.propose(dataset(task, *images), None, Options(**options), Choices())


def squares(shape, side, count):
    numbers, across = np.zeros(shape, np.int32), shape[1] // (2 * side)
    for n in range(count):
        numbers[2 * side * (n // across) :, 2 * side * (n % across) :][:side, :side] = n + 1
    return numbers


@pytest.mark.parametrize(
    ("task", "shape", "side", "count", "fit", "scale"),
    [
        ("segment", (256, 256), 16, 30, "tiles", 1),  # a field of view, which a whole slide may follow
        ("segment", (256, 256), 30, 3, "tiles", 1),
        ("segment", (600, 600), 5, 40, "tiles", 2),
        ("segment", (1500, 2000), 90, 50, "tiles", 0.32),
        ("segment", (1500, 2000), 400, 3, "letterbox", 0.16),  # a photo, which may come at another resolution
        ("semantic", (900, 1200), 6, 9, "tiles", 1),
        ("semantic", (900, 1200), 300, 2, "letterbox", 0.27),
        ("detect", (1500, 2000), 20, 50, "tiles", 1),
        ("detect", (1500, 2000), 100, 50, "letterbox", 0.29),
    ],
)
def test_the_scale_and_the_fit(task, shape, side, count, fit, scale, monkeypatch):
    monkeypatch.setitem(mask_cases.NAMES, "detect", ("a", "b"))
    recipe = proposed(task, *[squares(shape, side, count)] * 2)
    assert (recipe.fit, recipe.tiling.scale) == (fit, pytest.approx(scale, abs=0.01))
    assert {type(value) for value in recipe.settings.values()} <= {int, float, bool, list, type(None)}  # as stored


@pytest.mark.parametrize("cracked", [4, 20])
def test_cracks_keep_their_pixels_beside_stains_of_their_class(cracked):
    stain = squares((600, 800), 150, 1)
    both = stain.copy()
    both[300:303, 50:750] = 1
    assert proposed("semantic", *[both] * cracked, *[stain] * (20 - cracked)).tiling.scale == 1


def test_a_crop_holds_a_few_large_objects_among_many_small_ones():
    numbers = squares((1200, 1600), 14, 70)
    numbers[500:800, 500:800] = 71
    recipe = proposed("segment", numbers, numbers)
    assert (
        min(recipe.settings["crop"] or recipe.size) >= 300 * recipe.tiling.scale and recipe.settings["coarsest"] == 32
    )


def test_images_of_many_sizes_show_whether_things_keep_their_pixels_or_their_share():
    sides = range(300, 900, 50)
    assert proposed("segment", *(squares((side, side), side // 5, 2) for side in sides)).fit == "letterbox"
    assert proposed("segment", *(squares((side, side), 100, 1) for side in sides)).fit == "tiles"


def test_a_class_that_keeps_to_the_top_is_never_turned_over():
    sky = squares((256, 256), 4, 1)
    assert not proposed("semantic", *[sky] * 10).augmentation.flip_vertical
    assert proposed("semantic", *[sky, sky[::-1]] * 5).augmentation.flip_vertical


@pytest.mark.parametrize("task", ["semantic", "segment"])
def test_the_loss_is_least_at_the_labels_and_blind_to_void_pixels(task):
    numbers = mask_cases.cells(np.random.default_rng(0), spatial_cases.SIZE, 12)
    numbers[:, 80:] = -1
    data, config = dataset(task, numbers), spatial_cases.config(task, mask_cases.NAMES[task])
    learner = tasks.named(task).learner(config, proposed(task, numbers), data)
    warp = Augmentation().draw(0, 1, spatial_cases.SIZE)
    targets = learner.targets(data.samples, [config.resize.place(96, 64)], warp)
    np.testing.assert_array_equal(targets["classes"][0], mask_cases.classes(numbers))

    def loss_and_gradient(answer):
        pixels = torch.tensor(mask_cases.perfect(task, answer)[None], requires_grad=True)
        loss = learner.loss([pixels, 0 * pixels], {k: torch.from_numpy(v) for k, v in targets.items()})
        return loss.item(), torch.autograd.grad(loss, pixels)[0]

    (right, _), (wrong, gradient) = loss_and_gradient(numbers), loss_and_gradient(np.roll(numbers, 4, 0))
    assert right < wrong / 4 and gradient[..., :80].any() and not gradient[..., 80:].any()


@pytest.mark.parametrize("network", ["unet", "resnet18", "mobilenet_v2", "convnext_tiny"])
def test_every_backbone_answers_for_every_pixel(network):
    config = spatial_cases.config("semantic", "abc", coarsest=32)
    built = tasks.named("semantic").learner.outline(type(config)(**vars(config) | {"network": network})).to("meta")
    assert pixels_of(torch, built(torch.empty(2, *config.shape, device="meta"))).shape == (2, 3, *spatial_cases.SIZE)


def test_a_network_that_trims_its_maps_is_refused():
    config = spatial_cases.config("semantic")
    with pytest.raises(InputError, match="padded convolutions"):
        tasks.named("semantic").learner.build(type(config)(**vars(config) | {"network": "conv 4 5x5, relu, maxpool 2"}))
