"""Paper darts that point every way. A grey disc lies in each image, and now and then it hides a corner."""

import csv
from pathlib import Path

import numpy as np

from convolva.tasks.recipe import Demo
from convolva.tasks.spatial import shapes
from convolva.tasks.spatial.shapes import DART, SIDE, Canvas, demo, placed, regular


def write(folder: Path) -> Demo:
    rng = np.random.default_rng(0)
    for split, images in shapes.IMAGES.items():
        rows = [["image", *(f"{name}_{axis}" for name in DART for axis in "xy")]]
        for index in range(images):
            canvas = Canvas(rng)
            rows.append([f"{index:04}.png", *_draw_dart(canvas, rng)])
            canvas.save(folder / split / f"{index:04}.png")
        with (folder / split / "labels.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(rows)
    return demo(folder)


def _draw_dart(canvas: Canvas, rng: np.random.Generator) -> list[str]:
    """Returns an x and a y for each corner, empty for a hidden one."""
    points = placed(DART, rng, (20, 34))
    canvas.polygon(points)
    centre = rng.choice(points) + rng.uniform(-3, 3, 2) if rng.random() < 0.4 else rng.uniform(0, SIDE, 2)
    reach = rng.uniform(7, 11)
    canvas.polygon(regular(48, centre, reach), (128, 128, 128))
    return ["" if np.linalg.norm(point - centre) < reach else f"{value:.2f}" for point in points for value in point]
