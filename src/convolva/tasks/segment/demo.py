"""Circles, squares and triangles that touch and hide one another, with what is left of each as COCO's RLE."""

from pathlib import Path

import numpy as np

from convolva.data.regions import LabelImage
from convolva.tasks.recipe import Demo
from convolva.tasks.spatial.shapes import SIDE, Canvas, covered, demo, scatter, write_coco


def write(folder: Path) -> Demo:
    write_coco(folder, _draw)
    return demo(folder)


def _draw(canvas: Canvas, rng: np.random.Generator) -> list[dict[str, object]]:
    drawn, numbers = scatter(canvas, rng, int(rng.integers(1, 8)), (12, 21), overlap=0.15), np.zeros((SIDE, SIDE), int)
    for number, (_, vertices) in enumerate(drawn, 1):
        covered(vertices).paint(numbers, number)
    regions = LabelImage.of(numbers).regions().items()
    return [{"category_id": drawn[n - 1][0], "segmentation": region.rle(SIDE, SIDE)} for n, region in regions if n]
