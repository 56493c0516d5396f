import json
from dataclasses import replace

import pytest
import torch
from spatial_cases import blank_maps, config, dataset, sample

from convolva import tasks
from convolva.data.resize import Resize
from convolva.errors import InputError
from convolva.tasks.choices import Choices
from convolva.tasks.options import Options


def propose(task, samples, choices=None, **options):
    return tasks.named(task).learner.propose(dataset(samples), None, Options(**options), choices or Choices())


def with_squares(side, size=(900, 1200), count=20):
    return [sample(boxes=[("a", 0, 0, side, side)], size=size) for _ in range(count)]


@pytest.mark.parametrize("task", ["detect", "localize"])
def test_small_objects_get_a_larger_input_and_finer_maps(task):
    small, large = propose(task, with_squares(10, (750, 1000))), propose(task, with_squares(800))
    assert max(small.size) >= 2 * max(large.size)
    assert min(small.settings["strides"]) < min(large.settings["strides"])
    assert 32 in large.settings["strides"]
    assert json.loads(json.dumps(small.settings)) == small.settings


def test_objects_too_small_for_any_input_get_tiles():
    recipe = propose("detect", with_squares(12, (3000, 4000)))
    assert (recipe.fit, recipe.tiling.scale) == ("tiles", 1)


def test_tiles_hold_a_few_large_objects_among_many_small_ones():
    boxes = [("a", 20 * n, 0, 20 * n + 14, 14) for n in range(70)] + [("b", 100, 100, 400, 400)]
    recipe = propose("detect", [sample(boxes=boxes, size=(1500, 2000))] * 4)
    assert (
        recipe.tiling.scale + 0.01 >= 12 / 14
        and 300 * recipe.tiling.scale <= recipe.tiling.overlap <= recipe.size[0] / 2
    )
    assert 32 in recipe.settings["strides"]


def test_a_rare_small_class_sets_the_size():
    common = with_squares(400)
    rare = sample(boxes=[("b", 0, 0, 60, 60)], size=(900, 1200))
    assert max(propose("detect", [*common, rare]).size) > max(propose("detect", common).size)


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ([(480, 640)], (384, 512)),
        ([(1920, 1080)], (512, 288)),
        ([(480, 640), (640, 480)], (512, 512)),
        ([(20, 4000)], (64, 512)),
    ],
)
def test_the_input_has_the_images_shape(sizes, expected):
    samples = [one for size in sizes for one in with_squares(10, size)]
    assert propose("detect", samples, size=512).size == expected


def test_tiny_images_are_not_blown_up():
    assert propose("detect", with_squares(3, (40, 40))).size == (128, 128)


def test_a_trial_enlarges_the_input_no_further_than_the_images():
    sides = [max(propose("detect", with_squares(90, (480, 640)), Choices(factor)).size) for factor in (1, 1.4, 2.8)]
    assert sides[0] < sides[1] < sides[2] == 640


def test_more_images_get_fewer_epochs_and_more_steps():
    few, many = (propose("detect", with_squares(100, count=count)) for count in (50, 800))
    assert many.epochs < few.epochs
    assert 800 * many.epochs > 50 * few.epochs


def test_a_localizer_says_when_it_cannot_learn_absence():
    assert "absent" in propose("localize", with_squares(100)).reasons["loss"]
    assert "loss" not in propose("localize", [*with_squares(100), sample()]).reasons


def test_labels_without_boxes_are_refused():
    with pytest.raises(InputError, match="no readable training image with boxes"):
        propose("detect", [sample(boxes=[("a", 0, 0, 9, 9, True)]), sample()])


def test_a_network_without_maps_is_refused():
    with pytest.raises(InputError, match="no feature maps"):
        tasks.named("detect").learner.build(replace(config("detect"), network="flatten, dense 8, relu, dense 2"))


@pytest.mark.parametrize("network", ["lenet", "alexnet", "mobilenet_v2"])
def test_any_backbone_carries_a_pyramid(network):
    """AlexNet's maps do not halve evenly, and LeNet has none as coarse as those asked for."""
    settled = replace(config("detect", strides=[8, 16, 32]), network=network, resize=Resize(96, 128, "letterbox"))
    maps = blank_maps(settled, 1)
    assert {one.shape[1] for one in maps[::2]} == {2}
    assert tasks.named("detect").decoder(settled).decode(torch, maps)["boxes"].shape == (1, 20, 4)
