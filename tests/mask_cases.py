"""What the tests of semantic and segment build their cases from."""

import json
import runpy
from pathlib import Path

import numpy as np
import spatial_cases
from PIL import Image
from scipy import ndimage
from sklearn.metrics.cluster import contingency_matrix

import convolva
from convolva import tasks
from convolva.data.records import Box, Instance, Mask, Sample
from convolva.data.regions import LabelImage
from convolva.tasks.segment.targets import centre_targets

NAMES = {"semantic": ("background", "a", "b"), "segment": ("a", "b")}


def cells(rng, shape, count, radius=9):
    """A label image of discs that are pressed against one another, as cells are."""
    seeds = np.zeros(shape, np.int32)
    grid = np.mgrid[2 : shape[0] - 2 : radius + 3, 2 : shape[1] - 2 : radius + 3].reshape(2, -1).T
    places = rng.permutation(grid)[:count]
    seeds[tuple((places + rng.integers(-1, 2, places.shape)).T)] = 1 + np.arange(len(places))
    distances, nearest = ndimage.distance_transform_edt(seeds == 0, return_indices=True)
    return seeds[tuple(nearest)] * (distances <= radius)


def sample(numbers, name="x.png"):
    """Odd objects are of the class a and even ones of b. Pixels of -1 are void."""
    instances = tuple(
        Instance("" if number < 0 else "ba"[number % 2], Box(*one.box), mask=Mask.covering(one), ignore=number < 0)
        for number, one in LabelImage.of(numbers).regions().items()
        if number
    )
    return Sample(name, np.broadcast_to(np.uint8(0), (*numbers.shape, 3)), instances=instances)


def classes(numbers):
    return np.where(numbers > 0, 2 - numbers % 2, numbers)


def perfect(task, numbers):
    """The map of a network that is right about a label image, at its size."""
    logits = 4.0 * (classes(numbers) == np.arange(3)[:, None, None])
    if task == "semantic":
        return logits.astype(np.float32)
    offsets, radii = centre_targets(numbers)
    return np.float32([np.where(numbers > 0, 4, -4), *offsets, np.log(radii.clip(1) / 8), *logits[1:]])


def noisy(task, count, rng):
    """Images with void corners, and predictions that are near their labels more often than not."""
    config, samples, maps = spatial_cases.config(task, NAMES[task]), [], []
    for row in range(count):
        numbers = cells(rng, spatial_cases.SIZE, 3 * (row % 4))
        exact = perfect(task, np.roll(numbers, rng.integers(-5, 6, 2), (0, 1)))
        blotches = ndimage.gaussian_filter(rng.normal(size=exact.shape), (0, 4, 4))
        maps.append(exact + blotches * ([[[30]], *[[[3]]] * 3, [[25]], [[25]]] if task == "segment" else 25))
        numbers[:20, :20][numbers[:20, :20] == 0] = -1
        samples.append(sample(numbers, f"{row}.png"))
    placements = [config.resize.place(*spatial_cases.SIZE[::-1])] * count
    return (
        config,
        samples,
        tasks.named(task)
        .decoder(config)
        .predictions([s.name for s in samples], [np.float32(maps) / 2] * 2, placements),
    )


def same_masks(session, folder, images):
    """ONNX Runtime and the example that follows the file's metadata, against `predict`."""
    mask_of = runpy.run_path(Path(__file__).parents[1] / "examples" / "segment_with_onnx.py")["mask_of"]
    ours = [result.mask for result in convolva.load(folder, precision="float32").predict(images)]
    theirs = [mask_of(session, image) for image in images]
    assert [mask.shape[::-1] for mask in theirs] == [Image.open(image).size for image in images]
    if json.loads(session.get_modelmeta().custom_metadata_map["task"]) == "segment":  # near ties may swap numbers
        theirs = [contingency_matrix(b.ravel(), a.ravel()).argmax(1)[b] for a, b in zip(ours, theirs, strict=True)]
    differing = sum(np.count_nonzero(a != b) for a, b in zip(ours, theirs, strict=True))
    assert differing < 0.005 * sum(map(np.count_nonzero, ours))
