"""Circles, squares and triangles, with a mask of class indices for each image and a file that names them."""

from pathlib import Path

import numpy as np
from PIL import Image

from convolva.tasks.recipe import Demo
from convolva.tasks.spatial import shapes
from convolva.tasks.spatial.shapes import SHAPES, SIDE, Canvas, demo, scatter


def write(folder: Path) -> Demo:
    rng = np.random.default_rng(0)
    for split, images in shapes.IMAGES.items():
        (folder / split / "masks").mkdir(parents=True)
        for index in range(images):
            canvas, mask = Canvas(rng), np.zeros((SIDE, SIDE), np.uint8)
            for label, vertices in scatter(canvas, rng, int(rng.integers(1, 6)), (13, 24)):
                shapes.covered(vertices).paint(mask, 1 + label)
            canvas.save(folder / split / f"{index:04}.png")
            Image.fromarray(mask).save(folder / split / "masks" / f"{index:04}.png")
    (folder / "labels.txt").write_text("\n".join(["background", *SHAPES]), encoding="utf-8")
    return demo(folder)
